//! An instance that receives its demand can grant its callers' requests, and demands little more than they use.

use std::time::Duration;

use test_support::paused::ms;

use crate::policy::{LeaseCap, PARTS_PER_MILLION};
use crate::redis::lease::demand::{DemandEstimator, IntervalTiming};
use crate::redis::lease::state::{LeaseDemand, LeaseFractions};
use crate::{Limiter, Policy, Stats};

const RENEWAL_INTERVAL: IntervalTiming = IntervalTiming { elapsed: ms(200), timer_delay: Duration::ZERO };

/// The calls of one millisecond.
struct Calls {
    count: u64,
    cost: u64,
}

struct SimulationResult {
    /// The fraction of the calls after the first 5 s that were granted.
    grant_ratio: f64,
    /// The demand at each renewal.
    demands: Vec<LeaseDemand>,
}

/// Simulates 40 s of an instance that competes with a saturated one. `generate_calls` receives the time in milliseconds.
async fn simulate_with_saturated_peer(
    policy: &str,
    mut generate_calls: impl FnMut(u64) -> Calls,
) -> SimulationResult {
    let policy = policy.parse::<Policy>().unwrap();
    let limiter = Limiter::new(policy.clone());
    let mut estimator = DemandEstimator::default();
    let mut fractions = LeaseFractions::default();
    let mut demands = Vec::new();
    let mut grant_count = 0;
    let mut attempt_count = 0;
    limiter.set_lease(LeaseCap::Ended, []);
    for now_ms in 0..40_000 {
        if now_ms % 200 == 0 {
            let demand = estimator.estimate_demand(
                limiter.stats(),
                limiter.is_contended(),
                &policy,
                fractions,
                RENEWAL_INTERVAL,
            );
            // Between the minimum fraction and an equal share, as renew.lua grants to one of two instances.
            let [rate, burst] =
                [demand.rate, demand.burst].map(|ppm| ppm.clamp(2_500, PARTS_PER_MILLION / 2));
            fractions = LeaseFractions { rate, burst: (7 * burst + rate) / 8, fallback: 0 };
            limiter.set_lease(LeaseCap::Fraction { rate, burst: fractions.burst }, []);
            demands.push(demand);
        }
        let calls = generate_calls(now_ms);
        for _ in 0..calls.count {
            let is_granted = limiter.try_acquire(calls.cost).is_ok();
            if now_ms >= 5_000 {
                grant_count += u64::from(is_granted);
                attempt_count += 1_u64;
            }
        }
        tokio::time::advance(ms(1)).await;
    }
    SimulationResult { grant_ratio: grant_count as f64 / attempt_count as f64, demands }
}

#[tokio::test(start_paused = true)]
async fn lightly_loaded_instance_grants_calls_with_little_excess_demand() {
    type CallGenerator = Box<dyn FnMut(u64) -> Calls>;
    let periodic_calls = |interval_ms: u64, count: u64, cost: u64| -> CallGenerator {
        Box::new(move |now_ms| Calls { count: if now_ms % interval_ms == 70 { count } else { 0 }, cost })
    };
    let random_calls = |calls_per_second| -> CallGenerator {
        let mut rng = fastrand::Rng::with_seed(1);
        Box::new(move |_| Calls { count: u64::from(rng.u64(..1_000) < calls_per_second), cost: 1 })
    };
    for policy in ["1000/s", "1000/s,burst=200"] {
        let patterns = [
            (periodic_calls(1_000, 1, 50), 50),
            (periodic_calls(1_000, 50, 1), 50),
            (periodic_calls(4_000, 1, 60), 15),
            (random_calls(20), 20),
            (random_calls(300), 300),
        ];
        for (index, (generate_calls, tokens_per_second)) in patterns.into_iter().enumerate() {
            let SimulationResult { grant_ratio, demands } =
                simulate_with_saturated_peer(policy, generate_calls).await;
            let steady_demands = &demands[25..];
            let mean_rate = steady_demands.iter().map(|demand| demand.rate / 1_000).sum::<u32>()
                / steady_demands.len() as u32;
            assert!(
                grant_ratio >= 0.97 && mean_rate <= tokens_per_second * 11 / 10 + 50,
                "{policy}, pattern {index}: grant ratio {grant_ratio} at a mean demand of {mean_rate}/s"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn saturated_instance_releases_whole_share_when_traffic_stops() {
    let generate_calls = |now_ms| Calls { count: if now_ms < 6_000 { 3 } else { 0 }, cost: 1 };
    let demands = simulate_with_saturated_peer("1000/s", generate_calls).await.demands;
    assert_eq!(demands[30].rate, PARTS_PER_MILLION);
    assert_eq!(demands[31], LeaseDemand::default());
}

/// An instance with a tenth of `1000/s`, whose statistics the test sets. A saturated interval grants 20 tokens.
#[derive(Default)]
struct ScriptedInstance {
    estimator: DemandEstimator,
    stats: Stats,
}

impl ScriptedInstance {
    /// Returns an instance that has been saturated for 2 s, and has had `record_traffic` applied in each interval.
    fn saturate(record_traffic: fn(&mut Stats)) -> Self {
        let mut instance = Self::default();
        for _ in 0..10 {
            record_traffic(&mut instance.stats);
            instance.estimate_rate(RENEWAL_INTERVAL);
        }
        instance
    }

    fn with_waiter() -> Self {
        Self::saturate(|stats| {
            stats.granted += 20;
            stats.waited += ms(200);
            stats.waiters = 1;
        })
    }

    fn estimate_rate(&mut self, timing: IntervalTiming) -> u32 {
        let fractions = LeaseFractions { rate: 100_000, burst: 100_000, fallback: 100_000 };
        self.estimator.estimate_demand(self.stats, false, &"1000/s".parse().unwrap(), fractions, timing).rate
    }
}

#[test]
fn instance_with_waiters_keeps_demand_when_process_is_descheduled() {
    for granted_tokens in [0, 4, 15] {
        let mut instance = ScriptedInstance::with_waiter();
        instance.stats.granted += granted_tokens;
        assert_eq!(instance.estimate_rate(RENEWAL_INTERVAL), PARTS_PER_MILLION);
        instance.stats.granted += 20;
        instance.stats.waited += ms(400);
        assert_eq!(instance.estimate_rate(RENEWAL_INTERVAL), PARTS_PER_MILLION);
    }
}

#[test]
fn instance_with_denials_keeps_demand_when_process_is_descheduled() {
    let mut instance = ScriptedInstance::saturate(|stats| {
        stats.granted += 20;
        stats.refused += 80;
    });
    let late_interval = IntervalTiming { elapsed: ms(500), timer_delay: ms(300) };
    assert!(instance.estimate_rate(late_interval) >= 500_000);
    instance.stats.granted += 20;
    instance.stats.refused += 80;
    assert!(instance.estimate_rate(RENEWAL_INTERVAL) >= 500_000);
}

#[test]
fn instance_with_waiters_releases_share_that_is_unused_for_one_second() {
    let mut instance = ScriptedInstance::with_waiter();
    let rates = [(); 7].map(|()| {
        instance.stats.granted += 4;
        instance.estimate_rate(RENEWAL_INTERVAL)
    });
    assert!(rates[5..].iter().all(|&rate| rate < 30_000), "{rates:?}");
}

#[test]
fn instance_releases_share_when_last_waiter_has_finished() {
    let mut instance = ScriptedInstance::with_waiter();
    instance.stats.waiters = 0;
    assert_eq!(instance.estimate_rate(RENEWAL_INTERVAL), 0);
}
