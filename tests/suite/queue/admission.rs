//! The division of a fair queue's capacity among its keys.

use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::queue::{self, Builder};
use tokio_shaper::{Keyed, Policy, Share};

use super::load::*;
use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn flooding_key_leaves_capacity_for_other_keys() {
    for capacity in [2, 3, 10, 10_000] {
        let (sender, receiver) =
            Builder::new(capacity).fair(Keyed::new("1000/day,fixed-window".parse().unwrap()));
        let timeline = spawn_observing_workers(&receiver, 1, ms(0), 1);
        spawn_busy_sender(&sender, 0, 0);
        sleep(secs(1)).await;
        assert!(sender.stats().depth >= capacity / 2);
        assert_eq!(sender.try_send(1, 0), Ok(()), "capacity {capacity}");
        sleep(ms(1)).await;
        assert_eq!(timeline.total(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn flooding_key_leaves_cost_for_other_keys() {
    for flood_cost in [0, 1, 100, 5_000] {
        let builder = Builder::new(1_000).cost(|&cost| cost).max_cost(10_000);
        let (sender, receiver) = builder.fair(new_keyed("blocked", "unlimited"));
        assert_eq!(receiver.recv().now_or_never(), None);
        assert!(fill_key(&sender, 0, flood_cost) > 0);
        spawn_busy_sender(&sender, 0, flood_cost);
        sleep(ms(10)).await;
        assert!(fill_key(&sender, 1, 100) >= 10, "flood cost {flood_cost}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_key_fills_seven_tenths_of_fair_queue_and_all_of_paced_queue() {
    let (sender, _receiver) = Builder::new(1_000).fair(new_keyed("blocked", "unlimited"));
    assert_eq!(fill_key(&sender, 0, 0), 700);
    let (sender, _receiver) = Builder::new(1_000).paced(parse_limiter("blocked"));
    assert_eq!(std::iter::from_fn(|| sender.try_send(()).ok()).count(), 1_000);
}

#[tokio::test(start_paused = true)]
async fn send_fills_total_capacity_before_first_recv() {
    let cases = [
        (1, 1_000, Builder::new(1_000)),
        (1, 2, Builder::new(2)),
        (10, 1_000, Builder::new(1_000).capacity_a_key(100)),
        (1, 100, Builder::new(1_000).cost(|_| 10).max_cost(1_000)),
    ];
    for (key_count, item_count, builder) in cases {
        let (sender, receiver) = builder.fair(new_keyed("unlimited", "unlimited"));
        let start = Instant::now();
        for item in 0..item_count {
            assert_eq!(
                timeout(secs(1), sender.send(item % key_count, item)).await,
                Ok(Ok(())),
                "item {item}"
            );
        }
        assert_eq!(start.elapsed(), ms(0));
        assert!(timeout(secs(1), sender.send(key_count, 0)).await.is_err());
        drop(sender);
        assert_eq!(receiver.count().await, item_count);
    }
}

#[tokio::test(start_paused = true)]
async fn send_leaves_headroom_if_worker_is_spawned_or_busy() {
    for (key_policy, service_time) in [("blocked", ms(0)), ("unlimited", secs(60))] {
        let (sender, receiver) = Builder::new(28).fair(new_keyed(key_policy, "unlimited"));
        spawn_busy_sender(&sender, 0, 0);
        spawn_observing_workers(&receiver, 1, service_time, 0);
        sleep(secs(1)).await;
        assert_eq!(sender.stats().depth, 20, "{key_policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn priority_key_is_admitted_beside_120_busy_keys() {
    let keyed = new_keyed("10/s", "500/s");
    keyed.set_key_share(&120, Share::default().priority(1));
    let (sender, receiver) = queue::fair(keyed, 100, 10_000);
    let timeline = spawn_observing_workers(&receiver, 8, ms(0), 120);
    (0..120).for_each(|key| spawn_busy_sender(&sender, key, 0));
    for _ in 0..25 {
        sleep(ms(200)).await;
        sender.try_send(120, 0).unwrap();
    }
    sleep(ms(10)).await;
    assert_eq!(timeline.total(), 25);
}

#[tokio::test(start_paused = true)]
async fn blocked_keys_leave_capacity_for_another_key() {
    for blocked_key_count in [100, 600] {
        let keyed = new_keyed("blocked", "500/s");
        keyed.set_key_policy(&9_999, "10/s".parse().unwrap()).unwrap();
        let (sender, receiver) = queue::fair(keyed, 100, 10_000);
        for key in 0..blocked_key_count {
            assert!(fill_key(&sender, key, 0) > 0);
        }
        assert_eq!(sender.send(9_999, 7).now_or_never(), Some(Ok(())));
        assert_eq!(receiver.recv().await, Some((9_999, 7)));
    }
}

#[tokio::test(start_paused = true)]
async fn large_item_is_admitted_beside_100_keys_with_small_items() {
    let bottlenecks =
        [("1000/s", "unlimited", 0), ("unlimited", "50000/s,burst=5000", 0), ("unlimited", "unlimited", 20)];
    for (key_policy, parent_policy, service_ms) in bottlenecks {
        for (uses_try_send, large_cost) in [(false, 5_000), (true, 5_000), (false, 50_000)] {
            // An item as large as the queue waits for every earlier item, so the backlogs must be short.
            let capacity_per_key = if large_cost == 50_000 { 2 } else { 10_000 };
            let builder =
                Builder::new(10_000).capacity_a_key(capacity_per_key).cost(|&cost| cost).max_cost(50_000);
            let (sender, receiver) = builder.fair(new_keyed(key_policy, parent_policy));
            spawn_observing_workers(&receiver, 1, ms(service_ms), 0);
            if uses_try_send {
                let sender = sender.clone();
                tokio::spawn(async move {
                    for key in (0..100).cycle().take(10_000) {
                        if sender.try_send(key, 1_000).is_err() && key % 10 == 0 {
                            sleep(ms(10)).await;
                        }
                    }
                });
            } else {
                (0..100).for_each(|key| spawn_busy_sender(&sender, key, 1_000));
            }
            sleep(ms(500)).await;
            let result =
                timeout(secs(if large_cost == 5_000 { 5 } else { 9 }), sender.send(100, large_cost)).await;
            assert_eq!(result, Ok(Ok(())), "{key_policy}, {parent_policy}, {uses_try_send}, {large_cost}");
            receiver.close();
            receiver.drain();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn large_items_that_never_fit_do_not_reduce_rate_of_other_keys() {
    let keyed = new_keyed("1000/s,burst=100", "unlimited");
    keyed.set_key_policy(&0, Policy::blocked()).unwrap();
    let (sender, receiver) = Builder::new(99).cost(|&cost| cost).max_cost(10_000).fair(keyed);
    let timeline = spawn_observing_workers(&receiver, 1, ms(0), 1);
    sender.try_send(0, 2_900).unwrap();
    (100..130).for_each(|key| spawn_busy_sender(&sender, key, 8_000));
    sleep(ms(10)).await;
    (1..4).for_each(|key| spawn_busy_sender(&sender, key, 100));
    sleep(ms(10_050)).await;
    assert_eq!(timeline.total(), 101);
    assert_eq!([sender.try_send(4, 10), sender.try_send(4, 10)], [Ok(()), Ok(())]);
}

#[tokio::test(start_paused = true)]
async fn blocked_item_that_overtakes_waiting_sender_blocks_no_other_key() {
    let keyed = new_keyed("blocked", "unlimited");
    keyed.set_key_policy(&3, "1000/s,burst=100".parse().unwrap()).unwrap();
    let (sender, receiver) = Builder::new(99).cost(|&cost| cost).max_cost(10_000).fair(keyed);
    let timeline = spawn_observing_workers(&receiver, 1, ms(0), 3);
    sender.try_send(0, 5_000).unwrap();
    spawn_busy_sender(&sender, 1, 6_000);
    sleep(ms(10)).await;
    // This item costs more than the allowance for items that overtake.
    sender.try_send(2, 1_300).unwrap();
    spawn_busy_sender(&sender, 3, 100);
    sleep(ms(10_050)).await;
    assert_eq!(timeline.total(), 101);
}

#[tokio::test(start_paused = true)]
async fn backlogged_key_is_not_starved_by_keys_with_one_item() {
    let bottlenecks =
        [("100/s,burst=1", 8, 0), ("100/s,burst=1", 1, 0), ("100/s", 8, 0), ("unlimited", 1, 10)];
    for (parent_policy, worker_count, service_ms) in bottlenecks {
        for phase_ms in [0, 3] {
            let (sender, receiver) = queue::fair(new_keyed("unlimited", parent_policy), 100, 10_000);
            let timeline = spawn_observing_workers(&receiver, worker_count, ms(service_ms), 0);
            spawn_busy_sender(&sender, 0, 0);
            sleep(ms(100 + phase_ms)).await;
            let initial_count = timeline.total();
            // A round serves each queued key once, so each item is this fraction of a round.
            let mut round_count = 0.0;
            for key in 1..=500 {
                sender.try_send(key, 0).unwrap();
                round_count += 1.0 / sender.stats().keys as f64;
                sleep(ms(10)).await;
            }
            let served_count = timeline.total() - initial_count;
            assert!(
                served_count as f64 >= 0.7 * round_count,
                "{served_count} items in {round_count} rounds: {parent_policy}, {worker_count}, {phase_ms}"
            );
            receiver.close();
            receiver.drain();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn stats_count_key_with_only_waiting_sender() {
    let (sender, _receiver) = queue::fair(new_keyed("blocked", "unlimited"), 1, 1);
    sender.try_send(0_u32, ()).unwrap();
    let mut waiting_send = Box::pin(sender.send(1, ()));
    assert!(waiting_send.as_mut().now_or_never().is_none());
    assert_eq!(sender.stats().keys, 2);
    drop(waiting_send);
    assert_eq!(sender.stats().keys, 1);
}
