//! Waiters that only their own child limits, and offers that cover several calls.

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt, poll};
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;
use tokio_shaper::{DeniedKind, Limiter, Policy, Rate, Throttled};

use test_support::paused::*;

/// Returns a drained child of 10 per second, and its parent, which already has a waiter on another child.
async fn new_child_beside_waiter() -> (Limiter, Limiter) {
    let parent = new_bucket(1_000, 1_000);
    spawn_waiter(&parent.child(parse_limiter("1/h,initial=0").policy()), 1).await;
    sleep(ms(1)).await;
    (parent.child(bucket_policy(10, 1).initial(0)), parent)
}

#[tokio::test(start_paused = true)]
async fn later_calls_on_child_do_not_overtake_first_waiter() {
    let (child, parent) = new_child_beside_waiter().await;
    let first = spawn_waiter(&child, 1).await;
    assert_eq!((child.stats().waiters, parent.stats().waiters), (1, 2));
    sleep(ms(50)).await;
    let second = spawn_waiter(&child, 1).await;
    assert_eq!(child.try_acquire(1).unwrap_err().kind(), DeniedKind::Queued);
    assert_eq!((first.await.unwrap(), second.await.unwrap()), (ms(100), ms(150)));
}

#[tokio::test(start_paused = true)]
async fn small_call_on_child_does_not_take_tokens_that_accrued_for_first_waiter() {
    let parent = new_bucket(10_000, 10_000);
    // After their first waits these are sleepers too, so the tree has no queued waiter.
    for rate in [7, 11] {
        spawn_acquire_loops(&parent.child(bucket_policy(rate, 1)), 1, 1);
    }
    sleep(ms(500)).await;
    let child = parent.child(bucket_policy(1_000, 100).initial(0));
    let first = spawn_waiter(&child, 100).await;
    sleep(ms(50)).await;
    let second = spawn_waiter(&child, 1).await;
    assert_eq!((first.await.unwrap(), second.await.unwrap()), (ms(100), ms(51)));
}

#[tokio::test(start_paused = true)]
async fn change_to_child_applies_to_its_waiter_immediately() {
    let (child, _parent) = new_child_beside_waiter().await;
    let waiter = spawn_waiter(&child, 1).await;
    sleep(ms(10)).await;
    child.set_policy(Policy::unlimited());
    assert_eq!(waiter.await.unwrap(), ms(10));
}

#[tokio::test(start_paused = true)]
async fn waiter_on_child_respects_later_pause_of_parent() {
    let (child, parent) = new_child_beside_waiter().await;
    let waiter = spawn_waiter(&child, 1).await;
    parent.pause_for(ms(300));
    assert_eq!(waiter.await.unwrap(), ms(300));
    assert_eq!((child.stats().granted, parent.stats().granted), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn unresponsive_waiter_on_child_does_not_block_later_calls() {
    let (child, parent) = new_child_beside_waiter().await;
    let mut abandoned = Box::pin(child.acquire(1));
    assert!(poll!(&mut abandoned).is_pending());
    sleep(ms(200)).await;
    assert_eq!(parent.stats().waiters, 1);
    assert_eq!(child.try_acquire(1), Ok(()));
    // The slack lasts until a waiter is 100 ms late, so it has added 10 ms of tokens.
    assert_eq!(measure_duration(abandoned).await, ms(90));
}

#[tokio::test(start_paused = true)]
async fn cancelled_waiter_on_child_is_removed() {
    let (child, parent) = new_child_beside_waiter().await;
    assert!(tokio::time::timeout(ms(50), child.acquire(1)).await.is_err());
    assert_eq!((child.stats().waiters, parent.stats().waiters), (0, 1));
    assert_eq!(measure_duration(child.acquire(1)).await, ms(50));
}

#[tokio::test(start_paused = true)]
async fn unspent_offers_are_released_when_writers_stop() {
    for should_drop_sockets in [false, true] {
        let limiter = new_drained_bucket(100 * MB, MB);
        let writers = Vec::from_iter((1..20).map(|index| {
            let mut socket = Throttled::new(tokio::io::sink()).limit_writes(limiter.clone());
            tokio::spawn(async move {
                for _ in 0..100 + 7 * index {
                    socket.write_all(&[0; 500]).await.unwrap();
                }
                (!should_drop_sockets).then_some(socket)
            })
        }));
        let _sockets = futures_util::future::join_all(writers).await;
        sleep(ms(50)).await;
        assert_eq!(limiter.available(), MB);
        assert_eq!(limiter.stats().granted, 500 * (1_900 + 7 * 190));
    }
}

#[tokio::test(start_paused = true)]
async fn larger_burst_gives_sole_writer_writes_of_nearly_that_size() {
    let cases = [
        ("10kB/s", 16_000, 400),
        ("10kB/s,burst=17kB", 16_000, 15_900),
        ("10kB/s,burst=16kB", 1_550_000, 15_300),
    ];
    for (policy, buffer_size, min_write_size) in cases {
        let policy = Policy::from_bwlimit(policy).unwrap();
        let timeline = spawn_writer(&Limiter::new(policy.clone()), buffer_size);
        sleep(secs(160)).await;
        let mean_write_size = timeline.total() / timeline.events().len() as u64;
        assert!(mean_write_size >= min_write_size, "{policy}: {mean_write_size} bytes");
        assert!(timeline.total() >= 1_598_000, "{policy}: {} bytes", timeline.total());
        timeline.assert_obeys(&policy);
    }
}

#[tokio::test(start_paused = true)]
async fn burst_of_one_buffer_plus_50_ms_does_not_split_buffers() {
    for rate in [10_000, 100_000] {
        let timeline = spawn_writer(&new_drained_bucket(rate, 16_000 + rate / 20), 16_000);
        sleep(secs(161)).await;
        assert!(timeline.events().iter().all(|event| event.amount == 16_000), "rate {rate}");
        assert!(timeline.total() >= 160 * rate, "rate {rate}: {} bytes", timeline.total());
    }
}

#[tokio::test(start_paused = true)]
async fn every_ancestor_counts_waiters_on_grandchildren() {
    let (tenant, root) = new_child_beside_waiter().await;
    tenant.set_policy(Policy::unlimited());
    let connections = [(); 3].map(|()| tenant.child(bucket_policy(10, 1).initial(0)));
    for connection in &connections {
        spawn_waiter(connection, 1).await;
    }
    let count_waiters = || [&connections[0], &tenant, &root].map(|limiter| limiter.stats().waiters);
    assert_eq!(count_waiters(), [1, 3, 4]);
    sleep(ms(101)).await;
    assert_eq!(count_waiters(), [0, 0, 1]);
    assert_eq!((tenant.stats().granted, tenant.stats().waited), (3, ms(300)));
}

/// Each call is polled 20 ms after it is woken, as on a busy `LocalSet`, which the timer task does not pass through.
#[tokio::test(start_paused = true)]
async fn calls_that_are_all_polled_late_complete_in_order() {
    for rate in [10, 30, 100] {
        let limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(rate)).initial(0));
        let mut calls =
            FuturesUnordered::from_iter((0..30).map(|index| limiter.acquire(1).map(move |()| index)));
        let mut order = Vec::new();
        let start = tokio::time::Instant::now();
        while !calls.is_empty() {
            sleep(ms(20)).await;
            for _ in 0..30 {
                order.extend(tokio::task::unconstrained(calls.next()).now_or_never().flatten());
            }
        }
        assert!(order.is_sorted(), "rate {rate}: {order:?}");
        assert!(start.elapsed() <= ms(30_000 / rate * 13 / 10 + 40), "rate {rate}: {:?}", start.elapsed());
    }
}
