//! The order of waiters, and waiters that are cancelled, time out or are never polled again.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, poll, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{DeniedKind, Limiter, Policy, Rate, ShapeStreamExt, Throttled, acquire_all};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn queue_of_1000_waiters_completes_in_order_with_two_polls_each() {
    let limiter = new_bucket(100, 1);
    let started_at = Instant::now();
    let poll_count = Arc::new(AtomicUsize::new(0));
    let tasks: Vec<_> = (0..1_000)
        .map(|_| {
            let limiter = limiter.clone();
            let poll_count = poll_count.clone();
            tokio::spawn(async move {
                let mut acquire = pin!(limiter.acquire(1));
                std::future::poll_fn(|cx| {
                    poll_count.fetch_add(1, Relaxed);
                    acquire.as_mut().poll(cx)
                })
                .await;
                started_at.elapsed()
            })
        })
        .collect();
    for (index, task) in tasks.into_iter().enumerate() {
        assert_eq!(task.await.unwrap(), ms(10 * index as u64));
    }
    assert_eq!(poll_count.load(Relaxed), 1_999);
}

#[tokio::test(start_paused = true)]
async fn small_requests_do_not_overtake_large_waiter() {
    let limiter = new_drained_bucket(10, 10);
    let large_waiter = spawn_waiter(&limiter, 10).await;
    let small_waiter = spawn_waiter(&limiter, 1).await;
    sleep(ms(500)).await;
    let denied = limiter.try_acquire(1).unwrap_err();
    assert_eq!((denied.kind(), denied.retry_after()), (DeniedKind::Queued, Some(ms(700))));
    assert_eq!(limiter.available(), 0);
    assert_eq!((large_waiter.await.unwrap(), small_waiter.await.unwrap()), (ms(1_000), ms(1_100)));
}

#[tokio::test(start_paused = true)]
async fn acquire_yielding_to_coop_budget_retains_its_tokens() {
    let limiter = new_bucket(1, 1);
    let mut acquire = pin!(limiter.acquire(1));
    while tokio::task::coop::has_budget_remaining() {
        tokio::task::coop::consume_budget().await;
    }
    assert!(poll!(&mut acquire).is_pending());
    assert!(limiter.try_acquire(1).is_err());
    assert_eq!(measure_duration(acquire).await, Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn ready_acquire_loop_yields_and_dropped_acquire_is_refunded() {
    let limiter = new_bucket(1, 1_000);
    let completed_count =
        (0..1_000).take_while(|_| limiter.acquire(1).now_or_never().is_some()).count() as u64;
    assert!(completed_count <= 128);
    assert_eq!(limiter.available(), 1_000 - completed_count);
}

#[tokio::test(start_paused = true)]
async fn dropped_waiter_unblocks_next_waiter() {
    let limiter = new_drained_bucket(1, 10);
    let first_waiter = spawn_waiter(&limiter, 10).await;
    let second_waiter = spawn_waiter(&limiter, 1).await;
    sleep(ms(500)).await;
    first_waiter.abort();
    assert_eq!(second_waiter.await.unwrap(), secs(1));
}

#[tokio::test(start_paused = true)]
async fn dropped_oversized_waiter_refunds_up_to_burst() {
    let limiter = new_drained_bucket(100, 100);
    assert!(timeout(ms(600), limiter.acquire(1_000)).await.is_err());
    assert_eq!(limiter.available(), 60);
    assert!(timeout(secs(5), limiter.acquire(1_000)).await.is_err());
    assert_eq!((limiter.available(), limiter.stats().granted), (100, 0));
}

#[tokio::test(start_paused = true)]
async fn dropping_oversized_waiters_never_creates_second_burst() {
    let limiter = new_bucket(1_000, 1_000);
    let timeline = spawn_writer(&limiter, 10_000);
    for _ in 0..20 {
        let _ = timeout(secs(4), limiter.acquire(MB)).await;
    }
    timeline.assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn abandoned_waiter_delays_others_by_at_most_one_dispatch() {
    for (rate, burst) in [(10, 1), (100, 1), (10_000, 1), (10, 10)] {
        let limiter = new_drained_bucket(rate, burst);
        let mut abandoned_acquires: Vec<_> = (0..5).map(|_| Box::pin(limiter.acquire(burst))).collect();
        for acquire in &mut abandoned_acquires {
            assert!(poll!(acquire).is_pending());
        }
        let elapsed = measure_duration(limiter.acquire(burst)).await;
        assert!(elapsed <= ms((6_000 * burst).div_ceil(rate)), "{elapsed:?} at {rate}/s");
    }
}

#[tokio::test(start_paused = true)]
async fn timed_out_reads_hold_no_tokens() {
    let limiter = new_drained_bucket(10_000, 1_000);
    let mut sockets: Vec<_> =
        (0..50).map(|_| Throttled::new(Mock::new()).limit_reads(limiter.clone())).collect();
    for socket in &mut sockets {
        assert!(socket.read(&mut [0; 500]).now_or_never().is_none());
    }
    sleep(secs(2)).await;
    assert_eq!((limiter.available(), limiter.stats().waiters), (1_000, 0));
    assert_eq!(sockets[7].read(&mut [0; 500]).now_or_never().unwrap().unwrap(), 500);
}

#[tokio::test(start_paused = true)]
async fn idle_connections_hold_no_tokens() {
    let limiter = new_bucket(1_000, 1_000);
    let mut peers = Vec::new();
    for _ in 0..100 {
        let (local, peer) = tokio::io::duplex(64);
        let mut local = Throttled::new(local).limit_reads(limiter.clone());
        tokio::spawn(async move { local.read(&mut [0; 8_192]).await });
        peers.push(peer);
    }
    sleep(ms(1)).await;
    assert_eq!(limiter.try_acquire(1_000), Ok(()));
}

/// `join!` polls every branch on any wakeup, in rotating order.
#[tokio::test(start_paused = true)]
async fn idle_flows_in_one_task_do_not_livelock() {
    let limiter = new_drained_bucket(1, 1);
    let blocked_limiter = Limiter::new(Policy::blocked());
    let poll_count = std::cell::Cell::new(0);
    let count_idle_stream = || stream::pending::<()>().throttled(limiter.clone()).count();
    let nested_stream = stream::repeat(()).throttled(limiter.clone()).throttled(limiter.clone()).count();
    let (local, _peer) = tokio::io::duplex(1);
    let mut idle_reader = Throttled::new(local).limit_reads(limiter.clone());
    let mut blocked_writer =
        Throttled::new(Mock::new()).limit_write_ops(limiter.clone()).limit_writes(blocked_limiter.clone());
    let costs = [(&limiter, 1), (&blocked_limiter, 1)];
    let poll_counter = std::future::poll_fn(|_| {
        assert!(poll_count.get() < 1_000, "livelock: the task was polled over 1,000 times");
        poll_count.set(poll_count.get() + 1);
        std::task::Poll::<()>::Pending
    });
    let joined_flows = async {
        tokio::join!(
            poll_counter,
            count_idle_stream(),
            count_idle_stream(),
            count_idle_stream(),
            nested_stream,
            idle_reader.read_u8(),
            blocked_writer.write_u8(0),
            acquire_all(&costs)
        )
    };
    assert!(timeout(secs(3_600), joined_flows).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn slowly_polled_waiter_acquires_tokens() {
    let limiter = new_drained_bucket(10, 1);
    let timeline = spawn_acquire_loops(&limiter, 5, 1);
    let mut acquire = pin!(limiter.acquire(1));
    let mut poll_count = 0;
    while poll!(&mut acquire).is_pending() {
        poll_count += 1;
        assert!(poll_count < 12, "slow poller is still pending after {poll_count} polls");
        sleep(secs(1)).await;
    }
    timeline.record(1);
    timeline.assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn unresponsive_writers_resuming_together_do_not_exceed_burst() {
    let limiter = new_drained_bucket(1_000, 100);
    let timeline = Timeline::new();
    let new_socket = || Throttled::new(timeline.watch(Mock::new())).limit_writes(limiter.clone());
    let mut sockets: Vec<_> = (0..40).map(|_| new_socket()).collect();
    for _ in 0..3 {
        for socket in &mut sockets {
            let _ = socket.write(&[0; 100]).now_or_never();
        }
        sleep(secs(10)).await;
    }
    assert!(timeline.total() >= 200);
    timeline.assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn acquire_within_succeeds_or_is_denied_immediately() {
    let limiter = new_drained_bucket(10, 10);
    assert_eq!(measure_duration(async { limiter.acquire_within(5, ms(500)).await.unwrap() }).await, ms(500));

    let _earlier_waiter = spawn_waiter(&limiter, 10).await;
    let denied = limiter.acquire_within(1, secs(1)).now_or_never().unwrap().unwrap_err();
    assert_eq!((denied.kind(), denied.retry_after()), (DeniedKind::TimedOut, Some(ms(1_100))));
    assert_eq!(limiter.acquire_within(30, Duration::MAX).await, Ok(()));

    let blocked = Limiter::new(Policy::blocked()).acquire_within(1, Duration::MAX).await.unwrap_err();
    assert_eq!((blocked.kind(), blocked.retry_after()), (DeniedKind::Blocked, None));
}

#[tokio::test(start_paused = true)]
async fn acquire_within_times_out_at_deadline_after_rate_reduction() {
    let limiter = new_drained_bucket(10, 10);
    let reduce_rate = async {
        sleep(ms(100)).await;
        limiter.set_policy(Policy::token_bucket(Rate::per_hour(1), 10));
    };
    let acquire = async {
        assert_eq!(limiter.acquire_within(5, secs(1)).await.unwrap_err().kind(), DeniedKind::TimedOut)
    };
    let (elapsed, ()) = tokio::join!(measure_duration(acquire), reduce_rate);
    assert_eq!(elapsed, secs(1));
    assert_eq!(limiter.available(), 1);
}

/// Exhausts the task's cooperative budget, so that the next acquire yields after it has debited its tokens.
async fn exhaust_coop_budget() {
    while tokio::task::coop::has_budget_remaining() {
        tokio::task::coop::consume_budget().await;
    }
}

#[tokio::test(start_paused = true)]
async fn yielding_acquire_dropped_late_creates_no_second_burst() {
    let limiter = new_bucket(100, 100);
    let keyed = tokio_shaper::Keyed::new(bucket_policy(100, 100));
    for drop_delay_ms in [0, 200, 5_000] {
        sleep(secs(5)).await;
        exhaust_coop_budget().await;
        let mut limiter_acquire = Box::pin(limiter.acquire(60));
        let mut keyed_acquire = Box::pin(keyed.acquire(&0, 60));
        assert!(limiter_acquire.as_mut().now_or_never().is_none());
        assert!(keyed_acquire.as_mut().now_or_never().is_none());
        tokio::time::advance(ms(drop_delay_ms)).await;
        let acquired_tokens = [limiter.available(), keyed.available(&0)];
        limiter.try_acquire(acquired_tokens[0]).unwrap();
        keyed.try_acquire(&0, acquired_tokens[1]).unwrap();
        drop(limiter_acquire);
        drop(keyed_acquire);
        assert_eq!(
            [limiter.available() + acquired_tokens[0], keyed.available(&0) + acquired_tokens[1]],
            [100; 2]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn acquire_after_wait_does_not_yield_to_coop_budget() {
    let limiter = new_drained_bucket(100, 100);
    let mut acquire = Box::pin(limiter.acquire(1));
    assert!(acquire.as_mut().now_or_never().is_none());
    sleep(ms(10)).await;
    exhaust_coop_budget().await;
    assert!(acquire.now_or_never().is_some());
}

#[tokio::test(start_paused = true)]
async fn request_with_zero_minimum_takes_balance_without_waiting() {
    assert_eq!(new_bucket(1, 7).reserve(..).await.amount(), 7);
    Limiter::new(Policy::blocked()).blocking_acquire(0);
}

#[tokio::test(start_paused = true)]
async fn tasks_charging_after_ready_get_full_rate_with_bounded_poll_count() {
    let limiter = new_drained_bucket(1_000, 10);
    let poll_count = Arc::new(AtomicUsize::new(0));
    for _ in 0..500 {
        let limiter = limiter.clone();
        let poll_count = Arc::clone(&poll_count);
        let mut charge_loop = Box::pin(async move {
            loop {
                limiter.ready().await;
                limiter.charge(2);
            }
        });
        tokio::spawn(std::future::poll_fn::<(), _>(move |cx| {
            poll_count.fetch_add(1, Relaxed);
            charge_loop.as_mut().poll(cx)
        }));
    }
    sleep(secs(2)).await;
    assert!(limiter.stats().granted.abs_diff(2_000) <= 2);
    assert!(poll_count.load(Relaxed) <= 500 + 4 * 1_000, "{poll_count:?} polls");
}

#[tokio::test(start_paused = true)]
async fn loop_of_denied_or_empty_requests_yields_to_other_tasks() {
    let drained = new_drained_bucket(1, 1);
    let keyed = tokio_shaper::Keyed::new(Policy::blocked());
    assert_loop_yields(async || drained.acquire_within(1, ms(1)).await.unwrap_err()).await;
    assert_loop_yields(async || drained.reserve(..).await).await;
    assert_loop_yields(async || keyed.acquire_within(&0, 1, ms(1)).await.unwrap_err()).await;
    assert_loop_yields(async || acquire_all(&[(&drained, 2)]).await.unwrap_err()).await;
    assert_loop_yields(async || tokio_shaper::acquire_all_within(&[(&drained, 1)], ms(1)).await.unwrap_err())
        .await;
}
