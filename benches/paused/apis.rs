//! Compares the client of the `api_client` example with a governor client that obeys `Retry-After`.

use std::num::NonZeroU32;
use std::time::Duration;

use governor::clock::Clock;
use governor::nanos::Nanos;
use governor::{Quota, RateLimiter};
use tokio::time::{Instant, sleep};

use api_client::ApiLimits;
use api_client::Client;
use test_support::api_simulation::{CallCounts, MAX_CALL_COST, Network};

const SIMULATED_HOURS: u64 = 6;

#[derive(Clone)]
struct TokioClock(Instant);

impl Clock for TokioClock {
    type Instant = Nanos;

    fn now(&self) -> Nanos {
        self.0.elapsed().into()
    }
}

async fn run_shaper_client(plan: ApiLimits, competitor_percent: u64) -> CallCounts {
    let network = Network::new(plan);
    let client = Client::new(plan).unwrap();
    network
        .run(SIMULATED_HOURS, competitor_percent, async || {
            _ = client.send_with_retry(MAX_CALL_COST, || network.send()).await.unwrap()
        })
        .await
}

/// Runs the governor client. governor cannot settle an estimate, so each call is charged the true mean cost
/// of 300 tokens.
async fn run_governor_client(plan: ApiLimits, competitor_percent: u64) -> CallCounts {
    let network = Network::new(plan);
    let clock = TokioClock(Instant::now());
    let to_nonzero = |value: u64| NonZeroU32::new(value as u32).unwrap();
    let limiters = [(plan.requests_per_minute, 1), (plan.tokens_per_minute, 300)].map(|(limit, cost)| {
        (
            RateLimiter::direct_with_clock(Quota::per_minute(to_nonzero(limit)), clock.clone()),
            to_nonzero(cost),
        )
    });
    let call = async || {
        for (limiter, cost) in &limiters {
            while let Err(not_until) = limiter.check_n(*cost).unwrap() {
                sleep(not_until.wait_time_from(clock.now())).await;
            }
        }
        if let Some(retry_after) = network.send().await.unwrap().1.get("retry-after") {
            sleep(Duration::from_secs(retry_after.to_str().unwrap().parse().unwrap())).await;
        }
    };
    network.run(SIMULATED_HOURS, competitor_percent, call).await
}

pub fn run() {
    for (name, requests_per_minute, tokens_per_minute) in
        [("100 requests", 100, 1_000_000), ("30,000 tokens", 1_000, 30_000)]
    {
        let plan = ApiLimits { requests_per_minute, tokens_per_minute, requests_per_day: 1_000_000 };
        for (scenario, competitor_percent) in
            [("alone", 0), ("with a competing client that requests 40%", 40)]
        {
            let [ours, theirs] = [
                crate::run_paused(run_shaper_client(plan, competitor_percent)),
                crate::run_paused(run_governor_client(plan, competitor_percent)),
            ]
            .map(|counts| {
                let to_percent =
                    |usage: u64, limit: u64| usage as f64 * 100.0 / (limit * 60 * SIMULATED_HOURS) as f64;
                let usage = to_percent(counts.success_count, requests_per_minute)
                    .max(to_percent(counts.tokens, tokens_per_minute));
                format!(
                    "{usage:.1}% used, and {} of {} calls denied",
                    counts.denial_count,
                    counts.success_count + counts.denial_count
                )
            });
            println!("| an API of {name} per minute, {scenario} | {ours} | governor | {theirs} | |");
        }
    }
}
