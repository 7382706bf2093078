//! The throughput of callers that reserve an estimate, and settle it for less after a long call.

use tokio::time::sleep;
use tokio_shaper::Limiter;
use tokio_shaper::adaptive::Timetable;
use tokio_shaper::test::Timeline;

use test_support::paused::*;

/// Runs 24 loops of 10 s calls that each reserve `estimated_tokens` and use an eighth of them. Returns the tokens used
/// per minute in the steady state, as a percentage of 30,000.
async fn measure_utilization(limiter: &Limiter, estimated_tokens: u64) -> u64 {
    let usage = Timeline::new();
    let mut workers = tokio::task::JoinSet::new();
    for _ in 0..24 {
        let limiter = limiter.clone();
        let usage = usage.clone();
        workers.spawn(async move {
            loop {
                let grant = limiter.reserve(estimated_tokens..=estimated_tokens).await;
                usage.record(estimated_tokens / 8);
                sleep(secs(10)).await;
                grant.settle(estimated_tokens / 8);
            }
        });
    }
    sleep(secs(900)).await;
    usage.assert_obeys(&limiter.policy());
    usage.during(secs(300)..secs(900)).total() / 10 * 100 / 30_000
}

/// This is the table in docs/algorithms.md. A window's values are the most that keeps its bound if the calls in flight
/// use their whole estimates. For example, a third estimate of 8,000 fits in a log only beside at most six settled calls,
/// so two calls per 10 s are optimal.
#[tokio::test(start_paused = true)]
async fn overestimated_grants_get_maximum_rate_that_bound_allows() {
    for (algorithm, expected_percentages) in [
        ("burst=60000", [100, 100]),
        ("burst=30000", [85, 80]),
        ("fixed-window", [53, 50]),
        ("segmented-window,segments=6", [45, 40]),
        ("sliding-window", [45, 40]),
        ("sliding-log", [45, 40]),
    ] {
        let policy = format!("30000/min,{algorithm}");
        for (estimated_tokens, expected) in [2_000, 8_000].into_iter().zip(expected_percentages) {
            let actual = measure_utilization(&parse_limiter(&policy), estimated_tokens).await;
            assert_eq!(actual, expected, "{policy}, with estimates of {estimated_tokens}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn overestimated_grants_get_full_rate_of_timetable() {
    let limiter = parse_limiter("unlimited");
    let timetable: Timetable = "00:00,30000/min,burst=60000 zone=UTC".parse().unwrap();
    tokio::spawn(timetable.steer(limiter.clone()));
    let utilization = measure_utilization(&limiter, 4_000).await;
    assert!((99..=100).contains(&utilization), "{utilization}");
}

#[tokio::test(start_paused = true)]
async fn timetable_refunds_only_its_own_debits_that_have_not_overflowed() {
    for (policy, expected_balance) in [("10/s,burst=100", 40), ("100/min,sliding-log", 60)] {
        let limiter = parse_limiter("unlimited");
        let earlier_grant = limiter.reserve(50..=50).await;
        let timetable: Timetable = format!("00:00,{policy} zone=UTC").parse().unwrap();
        tokio::spawn(timetable.steer(limiter.clone()));
        sleep(secs(1)).await;
        let grant = limiter.reserve(100..=100).await;
        sleep(secs(6)).await;
        limiter.try_acquire(limiter.available()).unwrap();
        earlier_grant.settle(0);
        assert_eq!(limiter.available(), 0, "{policy}");
        grant.settle(40);
        assert_eq!(limiter.available(), expected_balance, "{policy}");
    }
}
