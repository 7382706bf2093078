//! Policy changes and pauses (promise 7).

use std::time::Duration;

use futures_util::poll;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;
use tokio_shaper::test::Mock;
use tokio_shaper::{DeniedKind, Limiter, Policy, Rate, Throttled};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn change_from_unlimited_starts_with_full_burst() {
    let limiter = Limiter::new(Policy::unlimited());
    limiter.acquire(u64::MAX).await;
    sleep(secs(10)).await;
    limiter.set_policy(bucket_policy(1_000, 1_000));
    let elapsed = measure_duration(async {
        for _ in 0..110 {
            limiter.acquire(100).await;
        }
    })
    .await;
    assert_eq!(elapsed, secs(10));
}

#[tokio::test(start_paused = true)]
async fn change_from_blocked_starts_with_zero_balance() {
    let limiter = new_bucket(10, 10);
    limiter.set_policy(Policy::blocked());
    let waiter = spawn_waiter(&limiter, 1).await;
    sleep(secs(10)).await;
    limiter.set_policy(bucket_policy(10, 10).initial(10));
    assert_eq!(waiter.await.unwrap(), ms(10_100));
}

#[tokio::test(start_paused = true)]
async fn policy_change_clamps_balance_to_new_burst() {
    let limiter = Limiter::new(Policy::token_bucket(Rate::new(1, secs(2)), 16));
    limiter.try_acquire(2).unwrap();
    limiter.set_policy(bucket_policy(50, 16));
    limiter.try_acquire(1).unwrap();
    assert_eq!(limiter.available(), 13);
    limiter.set_policy(bucket_policy(50, 4));
    limiter.set_policy(bucket_policy(50, 100));
    assert_eq!((limiter.available(), limiter.policy()), (4, bucket_policy(50, 100)));
}

#[tokio::test(start_paused = true)]
async fn policy_change_retains_fractional_tokens_and_debt() {
    let limiter = new_drained_bucket(1, 5);
    for round in 0..1_000 {
        sleep(ms(1)).await;
        limiter.set_policy(bucket_policy(3 - 2 * (round % 2), 5));
    }
    assert_eq!(limiter.available(), 2);
    limiter.charge(12);
    limiter.set_policy(bucket_policy(10, 5));
    assert_eq!(limiter.charge(0), secs(1));
}

#[tokio::test(start_paused = true)]
async fn rate_reduction_leaves_no_debt_from_earlier_writes() {
    let limiter = Limiter::new("10MB/s".parse().unwrap());
    let mut socket = Throttled::new(Mock::new()).limit_writes(limiter.clone());
    assert_eq!(measure_duration(socket.write_all(&vec![0; 21_000_000])).await, secs(2));
    limiter.set_policy(bucket_policy(10_000, 10_000));
    assert_eq!(measure_duration(socket.write_all(&[0; 10_000])).await, secs(1));
}

#[tokio::test(start_paused = true)]
async fn policy_change_reschedules_waiters() {
    for (new_policy, expected_ms) in
        [(bucket_policy(100, 10), 1_090), (bucket_policy(1, 2), 10_000), (Policy::unlimited(), 1_000)]
    {
        let limiter = new_drained_bucket(1, 10);
        let waiter = spawn_waiter(&limiter, 10).await;
        sleep(secs(1)).await;
        limiter.set_policy(new_policy);
        assert_eq!(waiter.await.unwrap(), ms(expected_ms));
    }
}

#[tokio::test(start_paused = true)]
async fn setting_same_policy_has_no_effect() {
    let policy = Policy::leaky_bucket(Rate::per_second(10_000)).initial(500);
    let limiter = Limiter::new(policy.clone());
    let timeline = spawn_acquire_loops(&limiter, 2, 1);
    for _ in 0..1_001 {
        limiter.set_policy(policy.clone());
        sleep(ms(1)).await;
    }
    assert_eq!(timeline.during(..=secs(1)).total(), 10_500);
}

#[tokio::test(start_paused = true)]
async fn reconfiguration_applies_to_woken_waiter_before_its_poll() {
    let changes: [fn(&Limiter); 2] =
        [|limiter| limiter.set_policy(Policy::blocked()), |limiter| limiter.pause_for(secs(5))];
    for apply_change in changes {
        let limiter = new_drained_bucket(10, 1);
        let mut acquire = std::pin::pin!(limiter.acquire(1));
        assert!(poll!(&mut acquire).is_pending());
        sleep(ms(101)).await;
        apply_change(&limiter);
        assert!(poll!(&mut acquire).is_pending());
    }
}

#[tokio::test(start_paused = true)]
async fn pause_persists_across_policy_change() {
    let limiter = new_bucket(10, 10);
    limiter.pause_for(secs(5));
    limiter.pause_for(secs(1));
    limiter.set_policy(Policy::unlimited());
    let denied = limiter.try_acquire(1).unwrap_err();
    assert_eq!((denied.kind(), denied.retry_after()), (DeniedKind::Paused, Some(secs(5))));
    assert_eq!(measure_duration(limiter.acquire(1)).await, secs(5));
    limiter.pause_for(Duration::MAX);
    assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), None);
}

#[tokio::test(start_paused = true)]
async fn oversized_waiter_accumulates_no_tokens_during_pause() {
    let limiter = Limiter::new(bucket_policy(10, 10).initial(0).slack(Duration::ZERO));
    let waiter = spawn_waiter(&limiter, 100).await;
    sleep(secs(3)).await;
    limiter.pause_for(secs(60));
    assert_eq!(waiter.await.unwrap(), secs(3 + 60 + 6));
}

/// Returns the fraction of the rate that a backlogged caller acquires over 30 s, while the limiter alternates
/// between `policies` every `swap_interval_ms`.
async fn measure_utilization_during_swaps(policies: [&Policy; 2], swap_interval_ms: u64) -> f64 {
    let limiter = Limiter::new(policies[0].clone());
    let timeline = spawn_acquire_loops(&limiter, 1, 1);
    for round in 1..=33_000 / swap_interval_ms {
        sleep(ms(swap_interval_ms)).await;
        limiter.set_policy(policies[round as usize % 2].clone());
    }
    limiter.set_policy(Policy::blocked());
    timeline.during(secs(2)..secs(32)).total() as f64 / 30.0 / policies[0].rate().unwrap().as_per_second()
}

#[tokio::test(start_paused = true)]
async fn bucket_retains_slack_across_frequent_policy_changes() {
    let leaky_policies = [10_000, 10_001].map(|rate| Policy::leaky_bucket(Rate::per_second(rate)));
    let utilization = measure_utilization_during_swaps(leaky_policies.each_ref(), 1).await;
    assert!((0.999..=1.001).contains(&utilization), "utilization is {utilization}");
}

#[tokio::test(start_paused = true)]
async fn usage_continues_to_expire_across_algorithm_changes() {
    let windows = window_policies(Rate::per_second(100));
    let bucket = bucket_policy(100, 100);
    let mut failures = Vec::new();
    let pairs = windows.iter().flat_map(|first| windows.iter().map(move |second| (first, second)));
    // Skip the fixed window: after a bucket it refills at its next boundary, however soon that is.
    for (first, second) in pairs.chain(windows[1..].iter().map(|window| (window, &bucket))) {
        for swap_interval_ms in [70, 300, 500] {
            let utilization = measure_utilization_during_swaps([first, second], swap_interval_ms).await;
            if !(0.8..=1.005).contains(&utilization) {
                failures.push(format!("{first} and {second}, every {swap_interval_ms} ms: {utilization}"));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[tokio::test(start_paused = true)]
async fn window_debt_is_repaid_at_new_limit() {
    for (old_policy, new_policy) in
        window_policies(Rate::per_second(1)).into_iter().zip(window_policies(Rate::per_second(1_000)))
    {
        let limiter = Limiter::new(old_policy);
        limiter.charge(61);
        limiter.set_policy(new_policy);
        assert_eq!(measure_duration(limiter.acquire(900)).await, Duration::ZERO, "{limiter:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_on_parent_window_completes_after_child_burst_reduction() {
    let parent = Limiter::new(Policy::fixed_window(Rate::per_second(100)).initial(0));
    let child = parent.child(bucket_policy(1_000, 100));
    let waiter = spawn_waiter(&child, 60).await;
    sleep(ms(10)).await;
    child.set_policy(bucket_policy(10, 10));
    assert_duration_near(waiter.await.unwrap(), 6_000, 100);
}

#[tokio::test(start_paused = true)]
async fn limit_increase_applies_to_writer_throttled_twice() {
    let limiter = Limiter::new(Policy::leaky_bucket(Rate::per_minute(1)));
    let inner = Throttled::new(Mock::new()).limit_writes(limiter.clone());
    let mut socket = Throttled::new(inner).limit_writes(limiter.clone());
    let raise_limit = async {
        sleep(secs(20)).await;
        limiter.set_policy(Policy::unlimited());
    };
    let (elapsed, ()) = tokio::join!(measure_duration(socket.write_all(&[0; 100])), raise_limit);
    assert_duration_near(elapsed, 20_000, 30);
}

#[tokio::test(start_paused = true)]
async fn lower_to_applies_with_waiters_and_never_raises_balance() {
    let contended_limiter = parse_limiter("10000/min,initial=8000");
    let waiter = spawn_waiter(&contended_limiter, 9_000).await;
    contended_limiter.lower_to(100);
    assert_eq!(waiter.await.unwrap(), ms(53_400));
    for policy in algorithm_policies(Rate::per_hour(100)) {
        let limiter = Limiter::new(policy.clone().initial(500));
        let balances = [999, 150, 1, 50].map(|max_tokens| {
            limiter.lower_to(max_tokens);
            limiter.available()
        });
        assert_eq!((balances, limiter.stats().granted), ([500, 150, 1, 1], 0), "{policy}");
        limiter.charge(999);
        limiter.reset();
        assert_eq!(limiter.available(), policy.burst());
    }
}

#[tokio::test(start_paused = true)]
async fn raised_limit_grants_waiters_of_all_priorities_within_one_tick() {
    for policy in ["unlimited", "1000000/s"] {
        let root = Limiter::new(Policy::blocked());
        let tasks = Vec::from_iter((0..100).map(|priority| {
            let child =
                root.child_with(Policy::unlimited(), tokio_shaper::Share::default().priority(priority));
            tokio::spawn(async move { child.acquire(1).await })
        }));
        sleep(ms(100)).await;
        root.set_policy(policy.parse().unwrap());
        let start = tokio::time::Instant::now();
        for task in tasks {
            task.await.unwrap();
        }
        assert!(start.elapsed() <= ms(1), "{policy}: {:?}", start.elapsed());
    }
}
