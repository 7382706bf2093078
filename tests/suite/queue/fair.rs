//! The fair queue, and the queue options that drop items.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::queue::{self, Builder, FairReceiver, FairSender, RejectedKind};
use tokio_shaper::test::{Timeline, assert_fair_shares};
use tokio_shaper::{Keyed, Limiter, Policy, Rate, Share};

use test_support::paused::*;

fn new_keyed(key_policy: &str, parent_policy: &str) -> Keyed<u8> {
    Keyed::builder(key_policy.parse().unwrap())
        .parent(Limiter::new(parent_policy.parse().unwrap()))
        .build()
        .unwrap()
}

/// Spawns a task that sends consecutive sequence numbers for `key` indefinitely.
fn spawn_sender(sender: &FairSender<u8, u64>, key: u8) {
    let sender = sender.clone();
    tokio::spawn(async move {
        for sequence in 0.. {
            sender.send(key, sequence).await.unwrap();
        }
    });
}

/// Spawns `worker_count` workers that spend `service_time` on each item, and returns one timeline per key. An
/// item that is out of order is recorded as 2^40 tokens, so that any assertion on the timeline fails.
fn spawn_workers(
    receiver: &FairReceiver<u8, u64>,
    worker_count: usize,
    service_time: Duration,
    key_count: u8,
) -> Vec<Timeline> {
    let timelines = Vec::from_iter((0..key_count).map(|_| Timeline::new()));
    let next_sequences = Arc::new(Mutex::new(HashMap::new()));
    for (mut receiver, timelines, next_sequences) in
        vec![(receiver.clone(), timelines.clone(), next_sequences); worker_count]
    {
        tokio::spawn(async move {
            while let Some((key, sequence)) = receiver.next().await {
                let expected_sequence = next_sequences.lock().unwrap().insert(key, sequence + 1).unwrap_or(0);
                let is_in_order = sequence == expected_sequence;
                timelines[usize::from(key)].record(if is_in_order { 1 } else { 1 << 40 });
                if !service_time.is_zero() {
                    sleep(service_time).await;
                }
            }
        });
    }
    timelines
}

#[tokio::test(start_paused = true)]
async fn sparse_key_is_served_immediately_beside_backlogged_key() {
    let (sender, receiver) = queue::fair(Keyed::new("10/s".parse().unwrap()), 100, 1_000);
    let timelines = spawn_workers(&receiver, 8, ms(20), 2);
    spawn_sender(&sender, 0);
    for sequence in 0..40 {
        sleep(ms(500)).await;
        sender.send(1, sequence).await.unwrap();
        sleep(ms(1)).await;
        assert_eq!(timelines[1].total(), sequence + 1);
    }
    assert_eq!(timelines[0].total(), 210);
}

/// The share of one key. `guaranteed_rate` is in items per second.
#[derive(Debug)]
struct KeyShare {
    priority: i16,
    weight: u32,
    guaranteed_rate: f64,
}

/// Divides `total_rate` among the keys by guarantee, then priority, then weight, with at most `max_key_rate`
/// for each. All rates are in items per second.
fn compute_expected_rates(shares: &[KeyShare], total_rate: f64, max_key_rate: f64) -> Vec<f64> {
    let mut rates = Vec::from_iter(shares.iter().map(|share| share.guaranteed_rate));
    for priority in [1, 0] {
        for rate_step in 0..100_000 {
            let raise_rate = |(share, &rate): (&KeyShare, &f64)| {
                if share.priority == priority {
                    (f64::from(rate_step * share.weight) / 100.0).min(max_key_rate).max(rate)
                } else {
                    rate
                }
            };
            let raised_rates = Vec::from_iter(shares.iter().zip(&rates).map(raise_rate));
            if raised_rates.iter().sum::<f64>() > total_rate {
                return rates;
            }
            rates = raised_rates;
        }
    }
    rates
}

#[test]
fn order_capacity_and_shares_hold_for_any_bottleneck() {
    // With the extra seeds, the workers' throughput is near the parent's rate, or one backlog fills the
    // queue.
    for seed in seed_range(96).chain([155, 199, 439, 511, 527, 981, 1_447]) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let shares = Vec::from_iter((0..rng.u8(2..6)).map(|_| KeyShare {
            priority: rng.i16(0..2),
            weight: rng.u32(1..5),
            guaranteed_rate: if rng.u8(..4) == 0 { 15.0 } else { 0.0 },
        }));
        let max_key_rate = [40, 1_000][rng.usize(..2)];
        let burst = [1, 10][rng.usize(..2)];
        let (parent_rate, worker_count, service_ms) = [
            (100, 8, 0),
            (100, 8, 40),
            (100, 1, 5),
            (1_000, 4, 40),
            (200, 1, 10),
            (100_000, 3, 30),
            (100, 1, 9),
            (100, 2, 21),
        ][seed as usize % 8];
        let capacity_per_key = rng.usize(worker_count..99);
        let total_capacity = [1_000, 50][rng.usize(..2)];
        let capacity_per_key = if seed % 7 == 6 { 1 } else { capacity_per_key };
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        runtime.block_on(async {
            let keyed =
                new_keyed(&format!("{max_key_rate}/s,burst=10"), &format!("{parent_rate}/s,burst={burst}"));
            let (sender, receiver) = queue::fair(keyed.clone(), capacity_per_key, total_capacity);
            let timelines = spawn_workers(&receiver, worker_count, ms(service_ms), shares.len() as u8);
            for (key, &KeyShare { priority, weight, guaranteed_rate }) in (0..).zip(&shares) {
                spawn_sender(&sender, key);
                sleep(ms(100)).await;
                let share = Share::default()
                    .priority(priority)
                    .weight(weight)
                    .guaranteed(Rate::per_second(guaranteed_rate as u64));
                keyed.set_key_share(&key, share);
            }
            for _ in 0..64 {
                sleep(secs(1)).await;
                assert!(sender.stats().depth <= total_capacity.min(capacity_per_key * shares.len()));
            }
            Timeline::merge(&timelines).assert_obeys(&bucket_policy(parent_rate, burst));
            for timeline in &timelines {
                timeline.assert_obeys(&bucket_policy(max_key_rate, 10));
            }
            let rates = Vec::from_iter(
                timelines.iter().map(|timeline| timeline.during(secs(4)..secs(64)).total() as f64 / 60.0),
            );
            let total_rate = (parent_rate as f64).min(worker_count as f64 * 1e3 / service_ms as f64);
            let expected = compute_expected_rates(&shares, total_rate, max_key_rate as f64);
            let is_close = rates.iter().zip(&expected).all(|(rate, expected)| (rate - expected).abs() <= 3.0);
            assert!(is_close, "seed {seed}: rates {rates:.1?}, expected {expected:.1?}, shares {shares:?}");
        });
    }
}

#[tokio::test(start_paused = true)]
async fn idle_receiver_receives_only_burst_and_policy_change_applies_immediately() {
    let keyed = Keyed::new("1/s,burst=3".parse().unwrap());
    let (sender, receiver) = queue::fair(keyed.clone(), 100, 100);
    spawn_sender(&sender, 0);
    assert_eq!(receiver.clone().take(4).count().await, 4);
    sleep(secs(60)).await;
    assert_eq!(std::iter::from_fn(|| receiver.recv().now_or_never()).count(), 3);
    let raise_rate = async {
        sleep(ms(100)).await;
        keyed.set_policy("100/s".parse().unwrap()).unwrap();
    };
    assert_duration_near(measure_duration(async { tokio::join!(receiver.recv(), raise_rate) }).await, 109, 1);
}

#[tokio::test(start_paused = true)]
async fn full_key_blocks_no_other_key_and_reports_retry_after() {
    let (sender, receiver) = queue::fair(Keyed::new("1/s".parse().unwrap()), 2, 3);
    for item in [1, 2] {
        sender.try_send(0_u8, item).unwrap();
    }
    assert_eq!(receiver.recv().await, Some((0, 1)));
    assert_eq!(sender.try_send(0, 3), Ok(()));
    let rejected = sender.try_send(0, 4).unwrap_err();
    assert_eq!(rejected.kind(), RejectedKind::Full);
    assert_eq!(rejected.retry_after(), Some(secs(1)));
    assert_eq!(rejected.into_inner(), 4);

    let mut blocked_send = Box::pin(sender.send(0, 4));
    assert!(blocked_send.as_mut().now_or_never().is_none());
    sender.send(1, 10).await.unwrap();
    let mut cancelled_send = Box::pin(sender.send(2, 20));
    assert!(cancelled_send.as_mut().now_or_never().is_none());
    assert!(sender.try_send(3, 30).is_err());
    let mut next_send = Box::pin(sender.send(3, 30));
    assert!(next_send.as_mut().now_or_never().is_none());
    assert_eq!(receiver.recv().await, Some((1, 10)));
    drop(cancelled_send);
    next_send.await.unwrap();
    assert_eq!([receiver.recv().await, receiver.recv().await], [Some((3, 30)), Some((0, 2))]);
    blocked_send.await.unwrap();
    assert_eq!(receiver.drain(), vec![(0, 3), (0, 4)]);
    assert_eq!(sender.stats().keys, 0);
    assert_eq!(sender.stats().rejected, 2);
}

#[tokio::test(start_paused = true)]
async fn unresponsive_receivers_lose_no_items_and_observe_close_immediately() {
    let (sender, receiver) = queue::fair(Keyed::new("1/h".parse().unwrap()), 9, 9);
    let mut stream = receiver.clone();
    let mut pending_recv = Box::pin(receiver.recv());
    assert!(stream.next().now_or_never().is_none());
    assert!(pending_recv.as_mut().now_or_never().is_none());
    let timelines = spawn_workers(&receiver, 2, ms(0), 1);
    let start = Instant::now();
    for sequence in 0..3 {
        assert!(timeout(ms(5), receiver.recv()).await.is_err());
        sender.send(0, sequence).await.unwrap();
        sleep(ms(1)).await;
    }
    drop(sender);
    sleep(secs(7_201)).await;
    assert_eq!(timelines[0].total(), 3);
    assert_eq!(pending_recv.await, None);
    assert_eq!(stream.next().await, None);
    assert_eq!(start.elapsed().as_secs(), 7_201);
}

#[tokio::test(start_paused = true)]
async fn remaining_items_can_be_drained_after_close() {
    let (sender, receiver) = queue::fair(new_keyed("blocked", "unlimited"), 1, 9);
    sender.send(0, 1).await.unwrap();
    assert!(timeout(secs(1), receiver.recv()).await.is_err());
    assert_eq!(sender.try_send(0, 2).unwrap_err().retry_after(), None);
    let (send_result, ()) = tokio::join!(sender.send(0, 2), async { drop(receiver) });
    assert_eq!(send_result.unwrap_err().into_inner(), 2);
    assert_eq!(sender.try_send(1, 3).unwrap_err().kind(), RejectedKind::Closed);
    assert_eq!(sender.drain(), [(0, 1)]);
}

#[tokio::test(start_paused = true)]
async fn item_costs_are_charged_bounded_and_shared_equally() {
    let (sender, receiver) =
        Builder::new(99).cost(|&size| size).max_cost(5_000).paced(new_drained_bucket(1_000, 100));
    for size in [0, 3_000, 2_000] {
        sender.try_send(size).unwrap();
    }
    assert_eq!(
        [1, 5_001].map(|size| sender.try_send(size).unwrap_err().kind()),
        [RejectedKind::Full, RejectedKind::TooLarge]
    );
    drop(sender);
    assert_duration_near(measure_duration(receiver.count()).await, 5_000, 1);

    let (sender, receiver) = Builder::new(9_999).cost(|&size| size).fair(new_keyed("unlimited", "unlimited"));
    for index in 0..2_000 {
        sender.try_send(index as u8 % 2, [100, 1_500][index % 2]).unwrap();
    }
    assert_eq!(receiver.take(320).filter(|&(key, _)| async move { key == 1 }).count().await, 20);
}

#[tokio::test(start_paused = true)]
async fn expired_items_consume_no_tokens_free_capacity_and_end_closed_queue() {
    let limiter = new_bucket(1, 1);
    let (sender, receiver) = Builder::new(2).max_age(ms(300)).paced(limiter.clone());
    for item in [1, 2] {
        sender.try_send(item).unwrap();
    }
    assert_eq!(receiver.recv().await, Some(1));
    assert_eq!(sender.send(3).await, Ok(()));
    sleep(ms(100)).await;
    assert_eq!(sender.stats().age, ms(100));
    assert_duration_near(measure_duration(sender.send(4)).await, 200, 1);
    drop(sender);
    assert_duration_near(measure_duration(async { assert_eq!(receiver.recv().await, None) }).await, 300, 1);
    assert_eq!(receiver.stats().expired, 3);
    assert_eq!(limiter.stats().granted, 1);
    assert_eq!(limiter.stats().waiters, 0);
}

#[tokio::test(start_paused = true)]
async fn drop_oldest_displaces_items_of_largest_key() {
    let (sender, receiver) =
        Builder::new(60).capacity_a_key(50).drop_oldest().fair(new_keyed("1/s", "unlimited"));
    for sequence in 0..1_000 {
        sender.send(0, sequence).await.unwrap();
    }
    for key in 1..=40 {
        sender.try_send(key, 0).unwrap();
    }
    let stats = sender.stats();
    let remaining = receiver.drain();
    assert_eq!(stats.depth, 60);
    assert_eq!(stats.keys, 41);
    assert_eq!(stats.displaced, 980);
    assert!(remaining.iter().filter(|&&(key, _)| key == 0).map(|&(_, sequence)| sequence).eq(980..1_000));
}

#[tokio::test(start_paused = true)]
async fn empty_keys_retain_no_task_or_key_queue() {
    let (sender, receiver) = queue::fair(Keyed::new(Policy::leaky_bucket(Rate::per_second(1))), 2, 99_999);
    for index in 0..20_000_u32 {
        sender.try_send(index / 2, index).unwrap();
    }
    assert_duration_near(measure_duration(receiver.clone().take(20_000).count()).await, 1_000, 1);
    assert_eq!(sender.stats().keys, 0);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 1);
}

#[tokio::test(start_paused = true)]
async fn keys_share_parent_with_sibling_limiter_by_weight() {
    for (worker_count, service_ms) in [(8, 0), (8, 40), (2, 21)] {
        let parent = new_bucket(100, 1);
        let keyed = Keyed::builder(Policy::unlimited()).parent(parent.clone()).build().unwrap();
        keyed.set_key_share(&0, Share::default().weight(5));
        let (sender, receiver) = queue::fair(keyed, 50, 1_000);
        let mut timelines = spawn_workers(&receiver, worker_count, ms(service_ms), 3);
        for key in 0..3 {
            spawn_sender(&sender, key);
        }
        timelines.push(spawn_acquire_loops(
            &parent.child_with(Policy::unlimited(), Share::default().weight(3)),
            1,
            1,
        ));
        sleep(secs(60)).await;
        assert_fair_shares(timelines.iter().zip([5, 1, 1, 3]), 0.05);
        Timeline::merge(&timelines).assert_rate(Rate::per_second(100), 0.01);
    }
}

#[tokio::test(start_paused = true)]
async fn key_with_one_item_in_flight_receives_only_its_share() {
    let guaranteed_share = Share::default().priority(-1).guaranteed(Rate::per_second(1));
    for (share, backlog_weight, expected) in
        [(guaranteed_share, 1, 10), (Share::default(), 1, 500), (Share::default(), 9, 100)]
    {
        let keyed = new_keyed("unlimited", "unlimited");
        keyed.set_key_share(&0, Share::default().weight(backlog_weight));
        keyed.set_key_share(&1, share);
        let (sender, receiver) = queue::fair(keyed, 9_999, 9_999);
        let mut received_count = 0_u64;
        for index in 0..2_000 {
            let key = u8::from(index == 0);
            sender.try_send(key, ()).unwrap();
        }
        for _ in 0..1_000 {
            if receiver.recv().await == Some((1, ())) {
                received_count += 1;
                sender.try_send(1, ()).unwrap();
            }
            sleep(ms(10)).await;
        }
        assert!(received_count.abs_diff(expected) <= 2, "received {received_count} items with {share:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_queue_matches_rate_with_items_above_burst() {
    let builder = |capacity| Builder::new(capacity).cost(|&size| size);
    // With a capacity of 1, the queue is empty between items, so it accrues at most the burst.
    for (builder, tolerance) in [
        (builder(9).drop_oldest(), 0.01),
        (builder(1).drop_oldest(), 0.03),
        (builder(99).max_age(ms(500)), 0.01),
    ] {
        let (sender, receiver) = builder.paced(Limiter::new("5kB/s".parse().unwrap()));
        let timeline = Timeline::new();
        tokio::spawn(timeline.watch_by(receiver, |&size| size).count());
        for index in 0..3_000 {
            _ = sender.try_send(1_000 + index * 37 % 400);
            sleep(ms(20)).await;
        }
        timeline.assert_rate(Rate::per_second(5_000), tolerance);
    }
}

#[tokio::test(start_paused = true)]
async fn keys_with_capacity_one_and_drop_oldest_share_parent_equally() {
    let (sender, receiver) =
        Builder::new(99).capacity_a_key(1).drop_oldest().fair(new_keyed("unlimited", "20/s,burst=1"));
    let receive_task = tokio::spawn(receiver.map(|(key, ())| key).collect::<Vec<_>>());
    for tick in 0..3_000 {
        for key in 0..10 {
            if tick % (1 + u32::from(key)) == 0 {
                sender.try_send(key, ()).unwrap();
            }
        }
        sleep(ms(10)).await;
    }
    drop(sender);
    let received_keys = receive_task.await.unwrap();
    let counts = Vec::from_iter(
        (0..10).map(|key| received_keys.iter().filter(|&&received_key| received_key == key).count()),
    );
    assert!(counts.iter().all(|count| (58..=64).contains(count)), "{counts:?}");
}

#[tokio::test(start_paused = true)]
async fn unresponsive_or_oversized_sender_blocks_no_other_sender() {
    let (sender, receiver) = queue::fair(new_keyed("100/s", "unlimited"), 4, 16);
    let receive_task = tokio::spawn(receiver.count());
    let sends = futures_util::stream::iter(0..200).map(|key| sender.send(key, 0)).buffer_unordered(32);
    let send_all = sends.for_each(|_| async { sender.send(255, 0).await.unwrap() });
    timeout(secs(3), send_all).await.unwrap();
    drop(sender);
    assert_eq!(receive_task.await.unwrap(), 400);

    let (sender, _receiver) =
        Builder::new(99).cost(|&size| size).max_cost(10_000).fair(new_keyed("blocked", "unlimited"));
    sender.try_send(0, 2_900).unwrap();
    let mut large_send = Box::pin(sender.send(1, 8_000));
    assert!(large_send.as_mut().now_or_never().is_none());
    assert!(sender.try_send(2, 1).is_ok());
}

#[tokio::test(start_paused = true)]
async fn item_expires_at_max_age_without_queue_calls() {
    let (sender, _receiver) = Builder::new(9).max_age(secs(1)).paced(new_bucket(1, 1));
    let (reply_sender, reply_receiver) = tokio::sync::oneshot::channel::<()>();
    sender.try_send(reply_sender).unwrap();
    assert_duration_near(measure_duration(timeout(secs(9), reply_receiver)).await, 1_000, 1);
}

#[tokio::test(start_paused = true)]
async fn send_wakes_few_idle_receivers_and_unresponsive_receivers_delay_one_tick() {
    let (sender, receiver) = queue::fair(new_keyed("unlimited", "unlimited"), 999, 999);
    let polls = Timeline::new();
    let mut unresponsive_calls = Vec::from_iter((0..20).map(|_| Box::pin(receiver.recv())));
    assert!(unresponsive_calls.iter_mut().all(|call| call.as_mut().now_or_never().is_none()));
    let timelines = spawn_workers(&receiver, 1, ms(0), 1);
    for (mut receiver, polls) in vec![(receiver.clone(), polls.clone()); 500] {
        let counting_stream = futures_util::stream::poll_fn(move |cx| {
            polls.record(1);
            receiver.poll_next_unpin(cx)
        });
        tokio::spawn(counting_stream.count());
    }
    for sequence in 0..500 {
        sleep(ms(5)).await;
        sender.try_send(0, sequence).unwrap();
        sleep(ms(2)).await;
        assert_eq!(sender.stats().depth, 0);
    }
    assert!(polls.total() < 10_000, "{} polls, {} items", polls.total(), timelines[0].total());
}

#[tokio::test(start_paused = true)]
async fn queue_retains_bounded_number_of_emptied_keys() {
    let keyed = Keyed::<Arc<u32>>::new("1/s".parse().unwrap());
    let (sender, receiver) = queue::fair(keyed, 2, 9_999);
    let keys = Vec::from_iter((0..1_000).map(Arc::new));
    for key in keys.iter().chain(&keys[..500]) {
        sender.try_send(Arc::clone(key), ()).unwrap();
    }
    assert_eq!(receiver.clone().take(1_500).count().await, 1_500);
    let reference_count = keys.iter().map(|key| Arc::strong_count(key) - 1).sum::<usize>();
    // `keyed` has one reference to each key, and the queue caches at most 256 key queues.
    assert!(reference_count <= 1_000 + 256, "{reference_count} references");
}
