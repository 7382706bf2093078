//! Grants that are reserved for an estimate and settled later, and debts from `charge`.

use std::time::Duration;

use tokio::time::sleep;
use tokio_shaper::Rate;
use tokio_shaper::test::Timeline;

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn reserve_waits_for_minimum_and_takes_up_to_maximum() {
    let limiter = new_bucket(10, 100);
    assert_eq!(limiter.reserve(1..=30).await.amount(), 30);
    assert_eq!(limiter.reserve(1..).await.amount(), 70);
    assert_eq!(
        measure_duration(async { assert_eq!(limiter.reserve(5..500).await.amount(), 5) }).await,
        ms(500)
    );
    assert_eq!(
        measure_duration(async { assert_eq!(limiter.reserve(200..=300).await.amount(), 200) }).await,
        secs(20)
    );
    let remaining_tokens = 0;
    assert_eq!(limiter.reserve(1..=remaining_tokens).await.amount(), 0);
}

#[tokio::test(start_paused = true)]
async fn settle_refunds_or_charges_difference() {
    let limiter = new_bucket(10, 100);
    limiter.reserve(50..=50).await.settle(20);
    assert_eq!(limiter.available(), 80);
    limiter.reserve(10..=10).await.settle(70);
    assert_eq!(limiter.available(), 10);
    drop(limiter.reserve(4..=4).await);
    assert_eq!((limiter.available(), limiter.stats().granted), (6, 94));
}

#[tokio::test(start_paused = true)]
async fn refund_wakes_waiter() {
    let limiter = new_bucket(1, 100);
    let grant = limiter.reserve(100..=100).await;
    let waiter = spawn_waiter(&limiter, 50).await;
    sleep(secs(1)).await;
    grant.settle(0);
    assert_eq!(waiter.await.unwrap(), secs(1));
}

#[tokio::test(start_paused = true)]
async fn clamped_refund_retains_fractional_tokens_across_policy_change() {
    for rate in [10, 7] {
        let limiter = new_bucket(10, 5);
        let grant = limiter.reserve(1..=1).await;
        tokio::time::advance(ms(25)).await;
        limiter.try_acquire(1).unwrap();
        limiter.set_policy(bucket_policy(rate, 5));
        grant.settle(0);
        assert_eq!(limiter.available(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn late_refund_excludes_tokens_that_would_have_overflowed() {
    for (idle_seconds, expected_balance) in [(0, 60), (2, 60), (6, 40), (20, 0)] {
        let limiter = new_bucket(10, 100);
        let grant = limiter.reserve(100..=100).await;
        sleep(secs(idle_seconds)).await;
        limiter.try_acquire(limiter.available()).unwrap();
        grant.settle(40);
        assert_eq!(limiter.available(), expected_balance, "after {idle_seconds} s");
    }
}

#[tokio::test(start_paused = true)]
async fn overestimated_grants_settled_late_get_full_rate() {
    let limiter = new_bucket(100, 2_000);
    let usage = Timeline::new();
    for worker_index in 0..40 {
        let limiter = limiter.clone();
        let usage = usage.clone();
        tokio::spawn(async move {
            loop {
                let grant = limiter.reserve(50..=50).await;
                usage.record(10);
                sleep(ms(1_000 + 37 * worker_index)).await;
                grant.settle(10);
            }
        });
    }
    sleep(secs(600)).await;
    usage.during(secs(100)..).assert_rate(Rate::per_second(100), 0.02);
    usage.assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn debt_blocks_all_callers_until_repaid() {
    let limiter = new_bucket(10, 10);
    assert_eq!(limiter.charge(10), Duration::ZERO);
    assert_eq!(measure_duration(limiter.ready()).await, Duration::ZERO);
    assert_eq!(limiter.charge(25), ms(2_500));
    assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(ms(2_600)));
    assert_eq!(measure_duration(limiter.ready()).await, ms(2_500));
    assert_eq!(new_bucket(0, 1).charge(2), Duration::MAX);
}

#[tokio::test(start_paused = true)]
async fn grant_from_unlimited_policy_or_before_reset_is_not_refunded() {
    for policy in algorithm_policies(Rate::per_minute(10)) {
        let keyed = tokio_shaper::Keyed::new(tokio_shaper::Policy::unlimited());
        let limiter = keyed.limiter(&0);
        let unlimited_grant = limiter.reserve(10..=10).await;
        keyed.set_policy(policy.clone()).unwrap();
        let pre_reset_grant = limiter.reserve(1..).await;
        keyed.reset(&0);
        let current_grant = limiter.reserve(1..).await;
        unlimited_grant.settle(0);
        pre_reset_grant.settle(0);
        assert_eq!(limiter.available(), 0, "{policy}");
        current_grant.settle(0);
        assert_eq!(limiter.available(), policy.burst(), "{policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn grant_settled_in_next_window_counts_as_used_amount() {
    for policy in window_policies(Rate::per_minute(10_000)) {
        let [limiter, reference] = [(); 2].map(|()| tokio_shaper::Limiter::new(policy.clone()));
        sleep(secs(59)).await;
        let grant = limiter.reserve(8_000..=8_000).await;
        reference.try_acquire(100).unwrap();
        sleep(secs(2)).await;
        grant.settle(100);
        assert_eq!(limiter.available(), reference.available(), "{policy}");
        assert!(limiter.available() >= 9_900, "{policy}");
    }
}
