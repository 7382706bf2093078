//! Buckets: the upper bound, the lower bound and requests of any size (promises 1, 2 and 3).

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{advance, sleep, timeout};
use tokio_shaper::test::Timeline;
use tokio_shaper::{DeniedKind, Limiter, Policy, Rate, ShapeStreamExt};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn idle_bucket_grants_exactly_its_burst() {
    let limiter = new_drained_bucket(5, 5);
    sleep(secs(2)).await;
    assert_eq!(count_grants(&limiter, 10), 5);
}

#[tokio::test(start_paused = true)]
async fn fractional_tokens_accumulate_without_loss() {
    let limiter = new_drained_bucket(10, 10);
    let mut grant_count = 0;
    for _ in 0..10_000 {
        advance(ms(1)).await;
        grant_count += count_grants(&limiter, 1);
    }
    assert_eq!(grant_count, 100);
}

#[tokio::test(start_paused = true)]
async fn draining_balance_every_millisecond_yields_exact_rate() {
    for (rate, burst) in [(80_000, 1_000), (300 * MB, MB), (2_000 * MB, 10 * MB), (99_999_999_977, 200 * MB)]
    {
        let limiter = new_drained_bucket(rate, burst);
        let mut total_tokens = 0;
        for _ in 0..10_000 {
            advance(ms(1)).await;
            let available_tokens = limiter.available();
            limiter.try_acquire(available_tokens).unwrap();
            total_tokens += available_tokens;
        }
        assert_eq!(total_tokens, rate * 10);
    }
}

#[tokio::test(start_paused = true)]
async fn zero_rate_accrues_no_tokens() {
    let limiter = new_bucket(0, 1);
    limiter.try_acquire(1).unwrap();
    for _ in 0..100 {
        sleep(secs(3_600)).await;
        assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), None);
    }
    let leaky_bucket = Limiter::new(Policy::leaky_bucket(Rate::per_second(0)));
    assert_eq!(leaky_bucket.try_acquire(1).unwrap_err().kind(), DeniedKind::Blocked);
}

#[tokio::test(start_paused = true)]
async fn one_token_per_max_duration_grants_only_once() {
    let limiter = Limiter::new(Policy::leaky_bucket(Rate::new(1, Duration::MAX)));
    let mut items = stream::iter([1, 2]).throttled(limiter);
    assert_eq!(items.next().now_or_never(), Some(Some(1)));
    assert!(timeout(secs(20 * 365 * 86_400), items.next()).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn extreme_amounts_and_durations_do_not_overflow() {
    let amounts = [0, 1, 7, u64::MAX - 1, u64::MAX];
    let durations = [Duration::from_nanos(1), secs(1), Duration::MAX];
    let mut policies = vec![Policy::unlimited(), Policy::blocked()];
    for (rate, burst) in amounts.into_iter().flat_map(|rate| amounts.map(|burst| (rate, burst))) {
        for (period, slack) in durations.into_iter().flat_map(|period| durations.map(|slack| (period, slack)))
        {
            policies.push(Policy::token_bucket(Rate::new(rate, period), burst).slack(slack));
            policies.push(
                window_policies(Rate::new(rate, period))[policies.len() / 3 % 4].clone().initial(burst),
            );
            policies.push(Policy::bandwidth(Rate::new(rate, period)).initial(burst));
        }
    }
    let mut rng = fastrand::Rng::with_seed(3);
    for policy in &policies {
        let limiter = Limiter::new(policy.clone());
        for _ in 0..60 {
            let tokens = amounts[rng.usize(..5)];
            let duration = durations[rng.usize(..3)];
            match rng.u8(..40) {
                0 => limiter.pause_for(duration),
                1..4 => limiter.set_policy(policies[rng.usize(..policies.len())].clone()),
                4..10 => drop(limiter.charge(tokens)),
                10..16 => drop(limiter.try_acquire(tokens)),
                16..22 => drop(timeout(secs(2), limiter.acquire(tokens)).await),
                22..28 => drop(timeout(ms(5), limiter.acquire_within(tokens, duration)).await),
                28..34 => limiter.reserve(..=tokens).await.settle(amounts[rng.usize(..5)]),
                _ => limiter.try_acquire(limiter.available()).unwrap(),
            }
        }
        assert_eq!(limiter.stats().waiters, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn leaky_bucket_reaches_rate_above_timer_tick_frequency() {
    let policy = Policy::leaky_bucket(Rate::per_second(10_000));
    let timeline = Timeline::new();
    timeline.watch(stream::iter(0..100_000).throttled(Limiter::new(policy.clone()))).count().await;
    assert_eq!(timeline.end(), secs(10));
    timeline.assert_obeys(&policy);
}

#[tokio::test(start_paused = true)]
async fn waiters_get_full_rate_from_one_per_day_to_100_gb_per_second() {
    let daily_limiter = Limiter::new(Policy::leaky_bucket(Rate::per_day(1)));
    assert_eq!(
        measure_duration(stream::iter(0..=365).throttled(daily_limiter).count()).await,
        secs(365 * 86_400)
    );

    for (rate, tokens) in [(3, 1), (7_001, 1), (999_983, 1_000), (100_000 * MB, 7 * MB)] {
        for burst in [1, tokens, 10 * tokens] {
            let limiter = new_drained_bucket(rate, burst);
            let call_count = rate * 3 / tokens;
            let elapsed = measure_duration(async {
                for _ in 0..call_count {
                    limiter.acquire(tokens).await;
                }
            })
            .await;
            assert_eq!(elapsed, ms((call_count * tokens * 1_000).div_ceil(rate)), "{rate}/s, burst {burst}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn stall_within_burst_and_slack_loses_no_tokens() {
    let limiter = new_drained_bucket(1_000, 20);
    let timeline = spawn_acquire_loops(&limiter, 3, 1);
    for _ in 0..10 {
        sleep(ms(71)).await;
        advance(ms(29)).await;
    }
    sleep(ms(1)).await;
    assert_eq!(timeline.during(..=secs(1)).total(), 1_000);
}

#[tokio::test(start_paused = true)]
async fn slack_accrues_after_wait_and_then_expires() {
    for (idle_ms, expected_grant_count) in [(9, 9), (10, 5), (1_000, 5)] {
        let limiter = new_drained_bucket(1_000, 5);
        limiter.acquire(1).await;
        sleep(ms(idle_ms)).await;
        assert_eq!(limiter.try_acquire(6).unwrap_err().kind(), DeniedKind::TooLarge);
        assert_eq!(count_grants(&limiter, 100), expected_grant_count);
    }
}

#[tokio::test(start_paused = true)]
async fn short_wait_has_no_minimum_sleep() {
    assert_eq!(measure_duration(new_drained_bucket(MB, 100_000).acquire(1_000)).await, ms(1));
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_earliest_successful_retry() {
    let limiter = new_drained_bucket(1, 1);
    sleep(ms(200)).await;
    assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(ms(800)));

    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..2_000 {
        let rate = Rate::new(rng.u64(1..10_000), ms(rng.u64(1..100_000)));
        let burst = rng.u64(1..1_000);
        let limiter = Limiter::new(Policy::token_bucket(rate, burst));
        let tokens = rng.u64(1..=burst);
        limiter.charge(burst + rng.u64(..100));
        limiter.pause_for(ms(rng.u64(..2) * rng.u64(..10_000)));
        let retry_after = limiter.try_acquire(tokens).unwrap_err().retry_after().unwrap();
        advance(retry_after - Duration::from_nanos(1)).await;
        assert!(limiter.try_acquire(tokens).is_err());
        advance(Duration::from_nanos(1)).await;
        assert_eq!(limiter.try_acquire(tokens), Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn request_above_burst_is_denied_by_try_acquire_and_accumulated_by_acquire() {
    let limiter = new_bucket(10, 10);
    let denied = limiter.try_acquire(11).unwrap_err();
    assert_eq!((denied.kind(), denied.retry_after()), (DeniedKind::TooLarge, None));
    assert_eq!(measure_duration(limiter.acquire(1_010)).await, secs(100));

    let zero_slack_limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(MB)).slack(Duration::ZERO));
    assert_eq!(measure_duration(zero_slack_limiter.acquire(3_600 * MB + 1)).await, secs(3_600));
}

#[tokio::test(start_paused = true)]
async fn zero_cost_request_is_granted_while_blocked_and_paused() {
    let limiter = Limiter::new(Policy::blocked());
    limiter.pause_for(secs(1));
    let _earlier_waiter = spawn_waiter(&limiter, 1).await;
    assert_eq!(limiter.try_acquire(0), Ok(()));
    assert_eq!(limiter.acquire(0).now_or_never(), Some(()));
    assert_eq!(limiter.acquire_within(0, Duration::ZERO).now_or_never(), Some(Ok(())));
    assert_eq!(limiter.reserve(0..=5).now_or_never().unwrap().amount(), 0);
}

#[test]
fn default_burst_of_byte_rate_fits_1500_byte_packet() {
    assert_eq!(Limiter::new("10MiB/s".parse().unwrap()).try_acquire(1_500), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn initial_balance_above_burst_is_not_replenished() {
    let limiter = Limiter::new(bucket_policy(10, 10).initial(100));
    sleep(secs(60)).await;
    assert_eq!(limiter.available(), 100);
    limiter.reserve(95..=95).await.settle(50);
    assert_eq!(limiter.try_acquire(50), Ok(()));
    sleep(secs(60)).await;
    assert_eq!(count_grants(&limiter, 100), 10);
}

#[tokio::test(start_paused = true)]
async fn bandwidth_writer_loses_no_tokens_to_stalls_under_50_ms() {
    for buffer_size in [100, 64 * KIB] {
        let limiter = Limiter::new("1MB/s,initial=0".parse().unwrap());
        let mut rng = fastrand::Rng::with_seed(7);
        let timeline = spawn_writer(&limiter, buffer_size);
        let started_at = tokio::time::Instant::now();
        for _ in 0..300 {
            sleep(ms(rng.u64(1..100))).await;
            advance(ms(49)).await;
        }
        sleep(ms(1)).await;
        let accrued_tokens = started_at.elapsed().as_millis() as u64 * 1_000;
        assert!(
            accrued_tokens - timeline.total() <= 50_000,
            "wrote {} bytes, accrued {accrued_tokens}",
            timeline.total()
        );
        limiter.set_policy(Policy::blocked());
    }
}
