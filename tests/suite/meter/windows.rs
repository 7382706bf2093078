//! The window algorithms: fixed window, segmented window, sliding window and sliding log.

use std::time::Duration;

use tokio::time::{advance, sleep, timeout};
use tokio_shaper::test::Timeline;
use tokio_shaper::{DeniedKind, Keyed, Limiter, Policy, Rate};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn sliding_window_weights_previous_window_by_overlap() {
    let limiter = Limiter::new(Policy::sliding_window(Rate::per_minute(60)));
    limiter.try_acquire(60).unwrap();
    sleep(secs(72)).await;
    assert_eq!(count_grants(&limiter, 100), 12);
    assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(secs(1)));
}

#[tokio::test(start_paused = true)]
async fn usage_expires_after_two_idle_windows() {
    for policy in window_policies(Rate::per_second(10)) {
        let limiter = Limiter::new(policy);
        sleep(ms(999)).await;
        assert_eq!(count_grants(&limiter, 100), 10);
        sleep(secs(2)).await;
        assert_eq!(count_grants(&limiter, 100), 10);
        assert_eq!(limiter.try_acquire(11).unwrap_err().kind(), DeniedKind::TooLarge);
    }
}

#[tokio::test(start_paused = true)]
async fn refund_applies_only_until_debit_expires() {
    // At 1.1 s only the sliding window still counts the debit, since it overlaps 90% of the previous window.
    for (policy, expected_refund) in window_policies(Rate::per_second(10)).into_iter().zip([0, 0, 6, 0]) {
        let limiter = Limiter::new(policy);
        let early_grant = limiter.reserve(4..=4).await;
        let late_grant = limiter.reserve(6..=6).await;
        sleep(ms(900)).await;
        early_grant.settle(1);
        assert_eq!(limiter.available(), 3);
        sleep(ms(200)).await;
        limiter.try_acquire(limiter.available()).unwrap();
        late_grant.settle(0);
        assert_eq!(limiter.available(), expected_refund, "{limiter:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_window_reaches_its_upper_bound_and_sustains_its_lower_bound() {
    // For each policy: the maximum tokens in one period, the milliseconds in which they are granted, and the
    // tokens that a backlogged caller acquires in 100 periods.
    let expected = [(20, 1, 1_000), (20, 751, 1_000), (19, 901, 900), (10, 0, 1_000)];
    for (policy, (max_tokens, peak_duration_ms, sustained_tokens)) in
        window_policies(Rate::per_second(10)).into_iter().zip(expected)
    {
        let limiter = Limiter::new(policy.clone());
        sleep(ms(999)).await;
        let timeline = spawn_acquire_loops(&limiter, 1, 1);
        sleep(secs(111)).await;
        limiter.set_policy(Policy::blocked());
        assert_eq!(timeline.during(..=ms(peak_duration_ms)).total(), max_tokens, "{policy}");
        timeline.assert_most_in(secs(1), max_tokens);
        timeline.assert_obeys(&policy);
        assert_eq!(timeline.during(secs(10)..secs(110)).total(), sustained_tokens, "{policy}");
    }
}

/// One granted request in the reference model.
struct RecordedGrant {
    granted_at: u64,
    tokens: u64,
}

/// The reference model: computes the balance at `now` from the complete list of `grants`.
///
/// `policy_index` is an index into [`window_policies`]. All times are in nanoseconds.
fn compute_model_balance(
    policy_index: usize,
    limit: u64,
    period: u64,
    grants: &[RecordedGrant],
    now: u64,
) -> u64 {
    let sum_tokens = |is_counted: &dyn Fn(u64) -> bool| {
        grants.iter().filter(|grant| is_counted(grant.granted_at)).map(|grant| grant.tokens).sum::<u64>()
    };
    let used_tokens = match policy_index {
        // Fixed window.
        0 => sum_tokens(&|granted_at| granted_at / period == now / period),
        // Window of four segments.
        1 => sum_tokens(&|granted_at| now * 4 / period - granted_at * 4 / period < 4),
        // Sliding window.
        2 => {
            let previous_tokens = sum_tokens(&|granted_at| granted_at / period + 1 == now / period);
            let current_tokens = sum_tokens(&|granted_at| granted_at / period == now / period);
            current_tokens + (previous_tokens * (period - now % period)).div_ceil(period)
        }
        // Sliding log.
        _ => sum_tokens(&|granted_at| now - granted_at < period),
    };
    limit - used_tokens
}

#[tokio::test(start_paused = true)]
async fn each_window_matches_reference_model_and_reports_earliest_retry() {
    for seed in 0..400 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let policy_index = seed as usize % 4;
        let limit = rng.u64(1..10) << rng.u32(..12);
        let period = rng.u64(5..100) << rng.u32(..25);
        let limiter = Limiter::new(
            window_policies(Rate::new(limit, Duration::from_nanos(period)))[policy_index].clone(),
        );
        let mut grants = Vec::new();
        let mut now = 0;
        for _ in 0..200 {
            let step_nanos = rng.u64(..3 * period) >> rng.u32(..8);
            advance(Duration::from_nanos(step_nanos)).await;
            now += step_nanos;
            let tokens = rng.u64(1..=limit).div_ceil(1 << rng.u32(..4));
            let model_balance_at = |time| compute_model_balance(policy_index, limit, period, &grants, time);
            assert_eq!(limiter.available(), model_balance_at(now), "seed {seed}");
            match limiter.try_acquire(tokens) {
                Ok(()) => {
                    assert!(tokens <= model_balance_at(now), "seed {seed}");
                    grants.push(RecordedGrant { granted_at: now, tokens });
                }
                Err(denied) => {
                    let retry_at = now + denied.retry_after().unwrap().as_nanos() as u64;
                    assert!(retry_at > now, "seed {seed}");
                    assert!(model_balance_at(retry_at) >= tokens, "seed {seed}");
                    assert!(model_balance_at(retry_at - 1) < tokens, "seed {seed}");
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn sliding_log_is_exact_to_1024_entries_and_at_most_one_percent_late_above() {
    for (limit, max_lateness_ms) in [(1_024, 0), (20_000, 1_000)] {
        let limiter = Limiter::new(Policy::sliding_log(Rate::new(limit, secs(100))));
        let attempt_interval = ms(4);
        let timeline = Timeline::new();
        for _ in 0..75_000 {
            timeline.record(count_grants(&limiter, 1) as u64);
            advance(attempt_interval).await;
        }
        timeline.assert_obeys(&limiter.policy());
        let events = timeline.events();
        let mut gaps = events.iter().zip(&events[limit as usize..]).map(|(first, next)| next.at - first.at);
        assert!(events.len() as u64 > 2 * limit);
        assert!(gaps.all(|gap| gap <= ms(100_000 + max_lateness_ms)));
    }
}

#[tokio::test(start_paused = true)]
async fn policy_change_retains_usage_between_windows_and_balance_otherwise() {
    for (old_index, old_policy) in algorithm_policies(Rate::per_minute(10)).into_iter().enumerate() {
        for limit in [2, 8, 20] {
            for (new_index, new_policy) in algorithm_policies(Rate::per_minute(limit)).into_iter().enumerate()
            {
                let limiter = Limiter::new(old_policy.clone());
                let used_tokens = count_grants(&limiter, 4) as u64;
                limiter.set_policy(new_policy.clone());
                // The first two policies are buckets, and the others are windows.
                let expected_balance = if old_index >= 2 && new_index >= 2 {
                    limit.saturating_sub(used_tokens)
                } else {
                    (old_policy.burst() - used_tokens).min(new_policy.burst())
                };
                assert_eq!(limiter.available(), expected_balance, "{old_policy} to {new_policy}");
                let waiter = spawn_waiter(&limiter, new_policy.burst()).await;
                assert!(waiter.await.unwrap() <= secs(120), "{old_policy} to {new_policy}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn limit_change_retains_usage_timestamps() {
    for policy_index in 0..4 {
        let limiter = Limiter::new(window_policies(Rate::per_second(10))[policy_index].clone());
        limiter.try_acquire(10).unwrap();
        for limit in [9, 10].repeat(10) {
            sleep(ms(100)).await;
            limiter.set_policy(window_policies(Rate::per_second(limit))[policy_index].clone());
        }
        assert_eq!(limiter.available(), 10);
    }
}

/// Returns the tokens per second that `drain` obtains, once per 100 ms, while `set_policy` cycles through
/// `policies` every `ticks_per_policy` calls. The first 12 s, which include the initial burst, are excluded.
async fn measure_rate_during_changes(
    policies: &[Policy],
    ticks_per_policy: usize,
    set_policy: impl Fn(Policy),
    drain: impl Fn() -> u64,
) -> f64 {
    let mut total_tokens = 0;
    for tick in 0..1_320 {
        set_policy(policies[tick / ticks_per_policy % policies.len()].clone());
        let tokens = drain();
        total_tokens += if tick < 120 { 0 } else { tokens };
        advance(ms(100)).await;
    }
    total_tokens as f64 / 120.0
}

/// Returns whether `rate` is between the lowest and the highest rate of `policies`, with a tolerance of 10%.
/// The lower bound allows another 5%, because a sliding window loses tokens to a caller that polls this rarely.
fn is_between_rates(rate: f64, policies: &[Policy]) -> bool {
    let rates = || policies.iter().map(|policy| policy.rate().unwrap().as_per_second());
    rates().any(|policy_rate| rate >= 0.85 * policy_rate)
        && rates().any(|policy_rate| rate <= 1.1 * policy_rate)
}

#[tokio::test(start_paused = true)]
async fn rate_stays_between_policies_while_period_alternates() {
    let mut failures = Vec::new();
    for rates in [
        &["100/s", "1200/12s"][..],
        &["100/s", "150/1500ms"],
        &["100/s", "100/6s"],
        &["10/s", "600/6s"],
        &["100/s", "600/6s", "200/2s"],
    ] {
        for algorithm_indices in [[0, 0], [1, 1], [2, 2], [3, 3], [0, 3], [3, 0], [1, 2]] {
            let policies = Vec::from_iter(rates.iter().zip(algorithm_indices.iter().cycle()).map(
                |(rate, &algorithm_index)| window_policies(rate.parse().unwrap())[algorithm_index].clone(),
            ));
            for ticks_per_policy in [1, 13] {
                let limiter = Limiter::new(policies[0].clone());
                let drain = || {
                    let tokens = limiter.available();
                    limiter.try_acquire(tokens).map_or(0, |()| tokens)
                };
                let set_policy = |policy| limiter.set_policy(policy);
                let rate = measure_rate_during_changes(&policies, ticks_per_policy, set_policy, drain).await;
                if !is_between_rates(rate, &policies) {
                    failures.push(format!("{policies:?}, every {ticks_per_policy}00 ms: {rate:.1}/s"));
                }
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

#[tokio::test(start_paused = true)]
async fn rate_of_key_stays_between_policies_while_period_alternates() {
    let [short_policies, long_policies] =
        ["100/s", "1200/12s"].map(|rate| window_policies(rate.parse().unwrap()));
    for policies in short_policies.into_iter().zip(long_policies).map(<[Policy; 2]>::from) {
        for ticks_per_policy in [1, 10] {
            let keyed = Keyed::<u8>::new(policies[0].clone());
            let drain = || {
                let tokens = keyed.available(&0);
                keyed.try_acquire(&0, tokens).map_or(0, |()| tokens)
            };
            let set_policy = |policy| keyed.set_key_policy(&0, policy).unwrap();
            let rate = measure_rate_during_changes(&policies, ticks_per_policy, set_policy, drain).await;
            assert!(
                is_between_rates(rate, &policies),
                "{policies:?}, every {ticks_per_policy}00 ms: {rate}/s"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn key_retains_usage_when_default_policy_returns_to_earlier_period() {
    for daily_policy in window_policies(Rate::per_day(1_000)) {
        let keyed = Keyed::<u8>::new(daily_policy.clone());
        keyed.try_acquire(&0, 900).unwrap();
        keyed.set_policy(Policy::fixed_window(Rate::per_second(50))).unwrap();
        sleep(secs(60)).await;
        keyed.try_acquire(&0, 30).unwrap();
        sleep(secs(60)).await;
        keyed.set_policy(daily_policy.clone()).unwrap();
        assert_eq!(keyed.available(&0), 70, "{daily_policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn return_to_earlier_period_counts_all_traffic_in_it() {
    set_wall_clock("2027-01-04T01:00Z");
    let daily_policies =
        window_policies(Rate::per_day(1_000)).into_iter().chain(["1000/day,calendar".parse().unwrap()]);
    for daily_policy in daily_policies {
        let limiter = Limiter::new(daily_policy.clone());
        limiter.try_acquire(900).unwrap();
        limiter.set_policy(Policy::sliding_log(Rate::per_second(50)));
        sleep(secs(60)).await;
        limiter.reserve(50..=50).await.settle(30);
        sleep(secs(60)).await;
        limiter.set_policy(daily_policy.clone());
        assert_eq!(limiter.available(), 70, "{daily_policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn debts_and_oversized_requests_are_debited_from_later_windows() {
    for (policy, is_sliding_window) in
        window_policies(Rate::per_second(10)).into_iter().zip([false, false, true, false])
    {
        let limiter = Limiter::new(policy.clone());
        let debt_duration = limiter.charge(45);
        assert_eq!(debt_duration, secs(if is_sliding_window { 5 } else { 4 }), "{policy}");
        assert_eq!((measure_duration(limiter.ready()).await, limiter.available()), (debt_duration, 5));

        let limiter = Limiter::new(policy.clone());
        assert!(timeout(ms(500), limiter.acquire(45)).await.is_err());
        assert_eq!(limiter.available(), 10, "{policy}");
        let elapsed = measure_duration(limiter.acquire(45)).await;
        assert!((ms(3_500)..=ms(4_500)).contains(&elapsed), "{policy} took {elapsed:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn windows_handle_initial_balance_zero_rate_and_extreme_parameters() {
    for policy_index in 0..4 {
        let build_policy = |rate| window_policies(rate)[policy_index].clone();
        for initial_tokens in [0, 3, 25] {
            let limiter = Limiter::new(build_policy(Rate::per_second(10)).initial(initial_tokens));
            assert_eq!(count_grants(&limiter, 100) as u64, initial_tokens);
        }
        assert_eq!(
            Limiter::new(build_policy(Rate::per_second(0))).try_acquire(1).unwrap_err().retry_after(),
            None
        );
        let single_use_limiter = Limiter::new(build_policy(Rate::new(1, Duration::MAX)));
        assert_eq!(count_grants(&single_use_limiter, 2), 1);
    }
    for segment_count in [0, 1_025, u32::MAX] {
        assert!(
            catch_panic_message(|| Policy::segmented_window(Rate::per_second(1), segment_count))
                .contains("1 to 1024")
        );
    }
}
