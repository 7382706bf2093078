//! Every combination of an algorithm and an adapter.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, SinkExt, StreamExt, sink, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, Rate, ShapeSinkExt, ShapeStreamExt, Throttled, acquire_all, queue};

use test_support::paused::*;

const TOTAL_TOKENS: usize = 10_000;

/// Transfers [`TOTAL_TOKENS`] tokens through an adapter, and records them in the timeline.
type AdapterDriver = fn(Limiter, Timeline) -> LocalBoxFuture<'static, ()>;

/// Builds an array of `(name, AdapterDriver)` pairs.
macro_rules! adapters {
    ($($name:literal => |$limiter:ident, $timeline:ident| $body:expr,)*) => {
        [$(($name, (|$limiter, $timeline| async move { _ = $body }.boxed_local()) as AdapterDriver)),*]
    };
}

/// Returns a sink that records each item in `timeline` as an amount of tokens.
fn new_recording_sink(timeline: Timeline) -> impl futures_util::Sink<u64, Error = ()> + Unpin {
    Box::pin(sink::unfold(timeline, |timeline, tokens| async move {
        timeline.record(tokens);
        Ok(timeline)
    }))
}

/// Sends items of `item_cost` that total [`TOTAL_TOKENS`], closes the queue and returns its receiver.
fn fill_queue(
    (sender, mut receiver): (queue::Sender<u64>, queue::Receiver<u64>),
    item_cost: u64,
) -> queue::Receiver<u64> {
    for _ in 0..TOTAL_TOKENS as u64 / item_cost {
        sender.try_send(item_cost).unwrap();
    }
    receiver.close();
    receiver
}

/// Checks the total, the duration and the upper bound of each adapter under each algorithm. Each combination uses
/// a new limiter from `build_limiter`.
pub(crate) async fn check_all_adapters(build_limiter: impl Fn(Policy) -> Limiter) {
    let adapters = adapters! {
        "writes" => |limiter, timeline| {
            let mut writer = Throttled::new(timeline.watch(Mock::new())).limit_writes(limiter);
            writer.write_all(&[0; TOTAL_TOKENS]).await
        },
        "reads" => |limiter, timeline| {
            let mut reader = Throttled::new(timeline.watch(Mock::new().at_most(70))).limit_reads(limiter);
            reader.read_exact(&mut [0; TOTAL_TOKENS]).await
        },
        "buffered reads" => |limiter, timeline| {
            let source = timeline.watch(BufReader::new(&[0; TOTAL_TOKENS][..]));
            let mut reader = Throttled::new(source).limit_reads(limiter);
            tokio::io::copy_buf(&mut reader, &mut Mock::new().at_most(70)).await
        },
        "operations" => |limiter, timeline| {
            let mut writer = Throttled::new(timeline.watch(Mock::new().at_most(1))).limit_write_ops(limiter);
            writer.write_all(&[0; TOTAL_TOKENS]).await
        },
        "items" => |limiter, timeline| {
            timeline.watch(stream::iter(0..TOTAL_TOKENS).throttled(limiter)).count().await
        },
        "costs" => |limiter, timeline| {
            let items = stream::iter(0..TOTAL_TOKENS / 5).throttled_by(limiter, |_| 5);
            items.map(|_| timeline.record(5)).count().await
        },
        "chunks" => |limiter, timeline| {
            let data = Bytes::from(random_bytes(TOTAL_TOKENS));
            let chunks = stream::iter([Ok::<_, ()>(data)]).throttled_bytes(limiter);
            chunks.map(|chunk| timeline.record(chunk.unwrap().len() as u64)).count().await
        },
        "sink" => |limiter, timeline| {
            let mut sink = new_recording_sink(timeline).throttled_sink(limiter);
            sink.send_all(&mut stream::repeat(Ok(1)).take(TOTAL_TOKENS)).await
        },
        "sink by cost" => |limiter, timeline| {
            let mut sink = new_recording_sink(timeline).throttled_sink_by(limiter, |&cost| cost);
            sink.send_all(&mut stream::repeat(Ok(5)).take(TOTAL_TOKENS / 5)).await
        },
        "queue" => |limiter, timeline| {
            let receiver = fill_queue(queue::channel(limiter, TOTAL_TOKENS), 1);
            timeline.watch(receiver).count().await
        },
        "queue by cost" => |limiter, timeline| {
            let receiver = fill_queue(queue::channel_by(limiter, TOTAL_TOKENS, |&cost| cost), 5);
            receiver.map(|cost| timeline.record(cost)).count().await
        },
        "acquire" => |limiter, timeline| {
            for _ in 0..TOTAL_TOKENS {
                limiter.acquire(1).await;
                timeline.record(1);
            }
        },
        "acquire_all" => |limiter, timeline| {
            let unlimited = Limiter::new(Policy::unlimited());
            for _ in 0..TOTAL_TOKENS {
                let result = acquire_all(&[(&unlimited, 1), (&limiter, 1)]).await;
                timeline.record(u64::from(result.is_ok()));
            }
        },
        "reserve" => |limiter, timeline| {
            while timeline.total() < TOTAL_TOKENS as u64 {
                let remaining_tokens = TOTAL_TOKENS as u64 - timeline.total();
                timeline.record(limiter.reserve(1..=remaining_tokens).await.amount());
            }
        },
    };
    for (name, drive_adapter) in adapters {
        for policy in algorithm_policies(Rate::per_second(1_000)) {
            let limiter = build_limiter(policy.clone());
            let timeline = Timeline::new();
            drive_adapter(limiter.clone(), timeline.clone()).await;
            let context = format!("{name} under {policy}");
            let elapsed = timeline.end();
            assert_eq!(
                (timeline.total(), limiter.stats().granted),
                (TOTAL_TOKENS as u64, TOTAL_TOKENS as u64),
                "{context}"
            );
            assert!((secs(9)..=ms(10_050)).contains(&elapsed), "{context} took {elapsed:?}");
            timeline.assert_obeys(&policy);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_adapter_obeys_every_algorithm() {
    check_all_adapters(Limiter::new).await;
}

#[tokio::test(start_paused = true)]
async fn flows_get_equal_shares_under_every_algorithm() {
    for policy in algorithm_policies(Rate::per_second(100_000)) {
        let limiter = Limiter::new(policy.clone().initial(0));
        let flows = [
            spawn_writer(&limiter, 100),
            spawn_writer(&limiter, 64 * KIB),
            spawn_acquire_loops(&limiter, 50, 10),
        ];
        tokio::time::sleep(ms(20_500)).await;
        limiter.set_policy(Policy::blocked());
        tokio_shaper::test::assert_fair_shares(flows.iter().map(|flow| (flow, 1)), 0.02);
        assert!(Timeline::merge(&flows).total() >= 1_940_000, "{policy}");
        Timeline::merge(&flows).assert_obeys(&policy);
    }
}
