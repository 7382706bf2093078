//! The limit on each key's items in flight.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::time::{sleep, timeout};
use tokio_shaper::queue::{Builder, PermitReceiver};
use tokio_shaper::test::{Timeline, assert_fair_shares};
use tokio_shaper::{Keyed, Policy, Rate, Share};

use super::load::*;
use test_support::paused::*;

/// Spawns workers for which an item is its service time in milliseconds. Returns each key's timeline of completions.
fn spawn_workers(
    receiver: &PermitReceiver<u32, u64>,
    worker_count: usize,
    key_count: usize,
) -> Vec<Timeline> {
    let timelines = Vec::from_iter((0..key_count).map(|_| Timeline::new()));
    for (receiver, timelines) in vec![(receiver.clone(), timelines.clone()); worker_count] {
        tokio::spawn(async move {
            while let Some((key, service_ms, _permit)) = receiver.recv().await {
                sleep(Duration::from_millis(service_ms)).await;
                timelines[key as usize].record(1);
            }
        });
    }
    timelines
}

#[tokio::test(start_paused = true)]
async fn slow_key_does_not_occupy_all_workers() {
    let (sender, receiver) =
        Builder::new(1_000).fair_with_permits(Keyed::new("10/s,burst=1".parse().unwrap()), 4);
    let timelines = spawn_workers(&receiver, 8, 2);
    spawn_busy_sender(&sender, 0, 5_000);
    spawn_busy_sender(&sender, 1, 10);
    sleep(ms(59_950)).await;
    assert_eq!([timelines[0].total(), timelines[1].total()], [44, 600]);
}

#[tokio::test(start_paused = true)]
async fn key_without_free_permit_takes_no_tokens_and_delays_no_key() {
    let parent = new_bucket(10, 1);
    let keyed = Keyed::builder(Policy::unlimited()).parent(parent.clone()).build().unwrap();
    keyed.set_key_share(&0, Share::default().priority(1));
    let (sender, receiver) = Builder::new(99).fair_with_permits(keyed, 2);
    fill_key(&sender, 0, 0);
    let permits = [receiver.recv().await, receiver.recv().await];
    assert!(timeout(secs(5), receiver.recv()).await.is_err());
    assert_eq!((parent.stats().granted, parent.stats().waiters, sender.stats().in_flight), (2, 0, 2));

    spawn_busy_sender(&sender, 1, 0);
    assert_eq!(receiver.clone().take_until(sleep(ms(950))).count().await, 10);
    drop(permits);
    assert_eq!(sender.stats().in_flight, 0);
    assert_eq!(receiver.recv().await.unwrap().0, 0);
}

#[tokio::test(start_paused = true)]
async fn one_permit_completes_items_of_each_key_in_order() {
    let (sender, receiver) = Builder::new(999).fair_with_permits(new_keyed("unlimited", "unlimited"), 1);
    let completed = Arc::new(Mutex::new([vec![], vec![], vec![]]));
    let worker = receiver.for_each_concurrent(8, |(key, sequence, permit): (usize, u64, _)| {
        let completed = Arc::clone(&completed);
        async move {
            sleep(ms(sequence * 7 % 11)).await;
            completed.lock().unwrap()[key].push(sequence);
            drop(permit);
        }
    });
    let send_all = async move {
        for index in 0..150 {
            sender.send(index % 3, index as u64 / 3).await.unwrap();
            sleep(ms(index as u64 % 4)).await;
        }
    };
    tokio::join!(worker, send_all);
    assert_eq!(*completed.lock().unwrap(), [(); 3].map(|()| Vec::from_iter(0..50)));
}

#[tokio::test(start_paused = true)]
async fn panicked_or_cancelled_worker_returns_permit() {
    let (sender, receiver) = Builder::new(9).fair_with_permits(new_keyed("unlimited", "unlimited"), 1);
    for item in 0..3 {
        sender.try_send(0_u32, item).unwrap();
    }
    let [panicking_worker, cancelled_worker] = [receiver.clone(), receiver.clone()].map(|receiver| {
        tokio::spawn(async move {
            let (_, item, _permit) = receiver.recv().await.unwrap();
            sleep(secs(1)).await;
            assert_ne!(item, 0, "deliberate panic of a worker");
        })
    });
    assert!(panicking_worker.await.unwrap_err().is_panic());
    sleep(ms(1)).await;
    assert!(receiver.recv().now_or_never().is_none());
    cancelled_worker.abort();
    assert_eq!(timeout(ms(1), receiver.recv()).await.unwrap().unwrap().1, 2);
}

#[tokio::test(start_paused = true)]
async fn permit_counts_after_key_is_emptied_and_outlives_queue() {
    let (sender, receiver) =
        Builder::new(9).max_age(secs(1)).fair_with_permits(new_keyed("unlimited", "unlimited"), 1);
    sender.try_send(0_u32, 0).unwrap();
    let (_, _, permit) = receiver.recv().await.unwrap();
    for item in 1..4 {
        sender.try_send(0, item).unwrap();
        assert!(timeout(ms(600), receiver.recv()).await.is_err());
    }
    assert_eq!(sender.drain_key(&0), [3]);
    sender.try_send(0, 4).unwrap();
    assert!(receiver.recv().now_or_never().is_none());
    let monitor = sender.monitor();
    drop((sender, receiver));
    assert_eq!(monitor.stats().in_flight, 1);
    drop(permit);
    assert_eq!(monitor.stats(), Default::default());
}

#[tokio::test(start_paused = true)]
async fn weights_and_priorities_hold_with_permits() {
    for (parent_policy, worker_count, service_ms, max_in_flight) in [
        ("100/s,burst=1", 8, 1, 1),
        ("100/s,burst=10", 8, 5, 2),
        ("unlimited", 1, 10, 1),
        ("unlimited", 4, 40, 3),
    ] {
        let keyed = new_keyed("unlimited", parent_policy);
        keyed.set_key_share(&0, Share::default().weight(3));
        keyed.set_key_share(&1, Share::default().weight(2));
        keyed.set_key_share(&3, Share::default().priority(1));
        keyed.set_key_policy(&3, bucket_policy(10, 2)).unwrap();
        let (sender, receiver) = Builder::new(99).capacity_a_key(9).fair_with_permits(keyed, max_in_flight);
        let timelines = spawn_workers(&receiver, worker_count, 4);
        (0..4).for_each(|key| spawn_busy_sender(&sender, key, service_ms));
        sleep(secs(8)).await;
        assert_fair_shares(timelines.iter().zip([3, 2, 1]), 0.05);
        timelines[3].assert_rate(Rate::per_second(10), 0.05);
        Timeline::merge(&timelines).assert_rate(Rate::per_second(100), 0.02);
        receiver.close();
        receiver.drain();
    }
}

#[test]
fn zero_permits_panic_with_parameter_name() {
    let message = catch_panic_message(|| {
        Builder::<()>::new(1).fair_with_permits(Keyed::<u8>::new(Policy::unlimited()), 0)
    });
    assert_eq!(message, "`max_in_flight_per_key` must be greater than 0");
}
