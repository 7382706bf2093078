//! Constructors and load generators that the queue tests share.

use std::time::Duration;

use tokio::runtime::Runtime;
use tokio_shaper::queue::{FairReceiver, FairSender};
use tokio_shaper::test::Timeline;
use tokio_shaper::{Keyed, Limiter};

pub(crate) fn new_keyed<K: std::hash::Hash + Eq>(key_policy: &str, parent_policy: &str) -> Keyed<K> {
    Keyed::builder(key_policy.parse().unwrap())
        .parent(Limiter::new(parent_policy.parse().unwrap()))
        .build()
        .unwrap()
}

pub(crate) fn new_paused_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

/// Spawns a task that sends `item` for `key` until the queue closes.
pub(crate) fn spawn_busy_sender(sender: &FairSender<u32, u64>, key: u32, item: u64) {
    let sender = sender.clone();
    tokio::spawn(async move { while sender.send(key, item).await.is_ok() {} });
}

/// Sends `item` for `key` until it is rejected, and returns the number of accepted items.
pub(crate) fn fill_key(sender: &FairSender<u32, u64>, key: u32, item: u64) -> usize {
    std::iter::from_fn(|| sender.try_send(key, item).ok()).count()
}

/// Spawns `worker_count` workers that spend `service_time` on each item, and returns the timeline of `observed_key`.
pub(crate) fn spawn_observing_workers(
    receiver: &FairReceiver<u32, u64>,
    worker_count: usize,
    service_time: Duration,
    observed_key: u32,
) -> Timeline {
    let timeline = Timeline::new();
    for (receiver, timeline) in vec![(receiver.clone(), timeline.clone()); worker_count] {
        tokio::spawn(async move {
            while let Some((key, _)) = receiver.recv().await {
                if key == observed_key {
                    timeline.record(1);
                }
                if !service_time.is_zero() {
                    tokio::time::sleep(service_time).await;
                }
            }
        });
    }
    timeline
}
