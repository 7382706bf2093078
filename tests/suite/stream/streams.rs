//! The stream adapters.

use std::cell::Cell;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, stream};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, ShapeStreamExt};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn stream_polls_source_only_when_item_can_be_yielded() {
    let polled_count = Cell::new(0);
    let mut items =
        stream::iter(0..5).inspect(|_| polled_count.set(polled_count.get() + 1)).throttled(new_bucket(1, 1));
    let mut received = Vec::new();
    while received.len() < 5 {
        received.extend(timeout(ms(70), items.next()).await.ok().flatten());
        assert_eq!(polled_count.get(), received.len());
    }
    assert_eq!(received, [0, 1, 2, 3, 4]);
    assert_eq!(items.next().now_or_never(), Some(None));
}

#[tokio::test(start_paused = true)]
async fn pending_or_ended_source_consumes_no_tokens() {
    let limiter = new_bucket(1, 3);
    let mut pending = stream::pending::<()>().throttled(limiter.clone());
    assert!(pending.next().now_or_never().is_none());
    assert!(Mock::new().end_after(0).throttled(limiter.clone()).next().await.is_none());
    assert_eq!(limiter.available(), 3);
}

#[tokio::test(start_paused = true)]
async fn idle_consumer_receives_only_burst() {
    let limiter = new_bucket(10, 3);
    let timeline = Timeline::new();
    let mut items = timeline.watch(stream::repeat(()).throttled(limiter));
    items.by_ref().take(4).count().await;
    assert!(items.next().now_or_never().is_none());
    sleep(ms(9_900)).await;
    items.take(4).count().await;
    assert_eq!(event_times_ms(&timeline), [0, 0, 0, 100, 10_000, 10_000, 10_000, 10_100]);
}

#[tokio::test(start_paused = true)]
async fn items_above_burst_are_yielded_at_rate() {
    let items = stream::iter(0..10).throttled_by(new_bucket(1_000, 1_000), |_| 5_000);
    assert_eq!(measure_duration(items.count()).await, secs(49));
}

#[tokio::test(start_paused = true)]
async fn buffered_item_survives_cancellation_and_is_returned() {
    let limiter = new_drained_bucket(10, 10);
    let mut items = stream::iter([0, 25, 7, 3]).throttled_by(limiter.clone(), |&cost| cost);
    assert_eq!(items.next().now_or_never(), Some(Some(0)));
    assert!(timeout(secs(2), items.next()).await.is_err());
    assert_eq!(measure_duration(async { assert_eq!(items.next().await, Some(25)) }).await, ms(500));
    assert!(items.next().now_or_never().is_none());
    assert_eq!(items.size_hint(), (2, Some(2)));
    let (source, buffered_item) = items.into_parts();
    assert_eq!(buffered_item, Some(7));
    assert_eq!(source.collect::<Vec<_>>().await, vec![3]);
    assert_eq!(limiter.stats().waiters, 0);
}

#[tokio::test(start_paused = true)]
async fn byte_chunks_are_split_without_copying() {
    let data = Bytes::from(random_bytes(101_000));
    let limiter = new_bucket(10_000, 1_000);
    let timeline = Timeline::new();
    let mut chunks = stream::iter([Ok::<_, ()>(data.clone())]).throttled_bytes(limiter.clone());
    while let Some(Ok(chunk)) = chunks.next().await {
        assert_eq!(chunk.as_ptr(), data[timeline.total() as usize..].as_ptr());
        timeline.record(chunk.len() as u64);
    }
    assert_eq!(timeline.total(), 101_000);
    assert_eq!(timeline.end(), secs(10));
    timeline.assert_obeys(&limiter.policy());
    timeline.assert_longest_gap(ms(30));
}

#[tokio::test(start_paused = true)]
async fn errors_and_empty_chunks_are_yielded_in_order_without_tokens() {
    let items = [Err("first"), Ok(Bytes::new()), Ok(Bytes::from("held")), Err("last")];
    let mut chunks = stream::iter(items.clone()).throttled_bytes(Limiter::new(Policy::blocked()));
    assert_eq!(
        measure_duration(async { assert_eq!(chunks.by_ref().take(2).collect::<Vec<_>>().await, items[..2]) })
            .await,
        Duration::ZERO
    );
    assert!(chunks.next().now_or_never().is_none());
    assert_eq!(chunks.into_parts().1, "held");
}

#[tokio::test(start_paused = true)]
async fn timeline_watch_by_counts_stream_bytes() {
    let timeline = Timeline::new();
    let chunk = std::io::Result::Ok(Bytes::from(random_bytes(50_000)));
    let paced = stream::iter([chunk]).throttled_bytes(new_drained_bucket(10_000, 1_000));
    timeline.watch_by(paced, |chunk| chunk.as_ref().unwrap().len() as u64).count().await;
    assert_eq!(timeline.total(), 50_000);
    assert_eq!(timeline.end(), secs(5));
}
