//! The paced queue.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::time::{sleep, timeout};
use tokio_shaper::queue::{self, TryRecvError, TrySendError};
use tokio_shaper::test::Timeline;

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn full_or_closed_queue_returns_item() {
    let (sender, mut receiver) = queue::channel(new_drained_bucket(1, 1), 2);
    assert_eq!([sender.try_send(1), sender.try_send(2)], [Ok(()), Ok(())]);
    assert!(receiver.recv().now_or_never().is_none());
    assert_eq!(sender.try_send(3), Err(TrySendError::Full(3)));
    assert_eq!(receiver.len(), 2);
    assert_eq!(tokio::join!(measure_duration(sender.send(3)), receiver.recv()), (secs(1), Some(1)));
    receiver.close();
    assert_eq!(sender.try_send(4), Err(TrySendError::Closed(4)));
    assert_eq!(
        measure_duration(async { assert_eq!(receiver.collect::<Vec<_>>().await, [2, 3]) }).await,
        secs(2)
    );
    assert!(catch_panic_message(|| queue::channel::<()>(new_bucket(1, 1), 0)).contains("greater than 0"));
}

#[tokio::test(start_paused = true)]
async fn multiple_senders_keep_order_and_cancelled_recv_loses_no_items() {
    for uses_cost in [false, true] {
        let limiter = new_bucket(100, 1);
        let (sender, mut receiver) =
            if uses_cost { queue::channel_by(limiter, 3, |_| 1) } else { queue::channel(limiter, 3) };
        for (sender_index, sender) in std::iter::repeat_n(sender, 4).enumerate() {
            tokio::spawn(async move {
                for sequence in 0..50 {
                    sender.send((sender_index, sequence)).await.unwrap();
                }
            });
        }
        let mut next_sequences = [0; 4];
        let receive_all = measure_duration(async {
            loop {
                match timeout(ms(3), receiver.recv()).await {
                    Ok(Some((sender_index, sequence))) => {
                        assert_eq!(next_sequences[sender_index], sequence);
                        next_sequences[sender_index] = sequence + 1;
                    }
                    Ok(None) => break,
                    Err(_) => {}
                }
            }
        });
        assert_eq!(receive_all.await, ms(1_990));
        assert_eq!(next_sequences, [50; 4]);
    }
}

#[tokio::test(start_paused = true)]
async fn idle_receiver_receives_only_burst() {
    let (sender, receiver) = queue::channel(new_bucket(10, 2), 100);
    let timeline = Timeline::new();
    for item in 0..100 {
        sender.try_send(item).unwrap();
    }
    let mut receiver = timeline.watch(receiver);
    assert!(timeout(ms(50), receiver.by_ref().count()).await.is_err());
    sleep(ms(59_950)).await;
    receiver.take(3).count().await;
    assert_eq!(event_times_ms(&timeline), [0, 0, 60_000, 60_000, 60_100]);
}

#[tokio::test(start_paused = true)]
async fn recv_many_returns_only_items_with_available_tokens() {
    for (sender, mut receiver) in
        [queue::channel(new_bucket(1, 5), 10), queue::channel_by(new_bucket(2, 10), 10, |_| 2)]
    {
        for item in 0..7 {
            sender.try_send(item).unwrap();
        }
        drop(sender);
        let mut items = Vec::new();
        let start = tokio::time::Instant::now();
        for (limit, expected_count, expected_seconds) in
            [(0, 0, 0), (3, 3, 0), (9, 2, 0), (9, 1, 1), (9, 1, 2), (9, 0, 2)]
        {
            assert_eq!(receiver.recv_many(&mut items, limit).await, expected_count);
            assert_eq!(start.elapsed(), secs(expected_seconds));
        }
        assert_eq!(items, [0, 1, 2, 3, 4, 5, 6]);
    }
}

#[tokio::test(start_paused = true)]
async fn try_recv_distinguishes_empty_denied_and_disconnected() {
    for (sender, mut receiver) in
        [queue::channel(new_bucket(1, 1), 10), queue::channel_by(new_bucket(5, 5), 10, |_| 5)]
    {
        assert_eq!(receiver.try_recv(), Err(TryRecvError::Empty));
        for item in 0..2 {
            sender.try_send(item).unwrap();
        }
        drop(sender);
        assert_eq!(receiver.try_recv(), Ok(0));
        assert!(receiver.recv().now_or_never().is_none());
        assert!(
            matches!(receiver.try_recv(), Err(TryRecvError::Denied(denied)) if denied.retry_after() == Some(secs(1)))
        );
        assert!(receiver.recv().now_or_never().is_none());
        sleep(secs(1)).await;
        assert_eq!([receiver.try_recv(), receiver.try_recv()], [Ok(1), Err(TryRecvError::Disconnected)]);
    }
}

#[tokio::test(start_paused = true)]
async fn queue_with_byte_cost_drains_at_byte_rate() {
    let (sender, receiver) = queue::channel_by(new_bucket(100, 100), 10, |line: &String| line.len() as u64);
    for len in [100, 0, 350, 50] {
        sender.try_send("x".repeat(len)).unwrap();
    }
    drop(sender);
    let timeline = Timeline::new();
    assert_eq!(measure_duration(timeline.watch(receiver).count()).await, Duration::from_secs(4));
    assert_eq!(event_times_ms(&timeline), [0, 0, 3_500, 4_000]);
}

#[tokio::test(start_paused = true)]
async fn try_recv_preserves_accumulated_tokens_for_item_above_burst() {
    let (sender, mut receiver) = queue::channel_by(new_bucket(1, 1), 1, |&cost| cost);
    sender.try_send(10).unwrap();
    for _ in 0..4 {
        assert!(timeout(secs(2), receiver.recv()).await.is_err());
        assert!(receiver.try_recv().is_err());
    }
    assert_eq!(measure_duration(receiver.recv()).await, secs(1));
}
