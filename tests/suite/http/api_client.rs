//! The client of the `api-client` example, run against a simulation of its server.

use api_client::{ApiLimits, Client};
use test_support::api_simulation::{CallCounts, MAX_CALL_COST, Network};
use test_support::paused::*;

/// Simulates `duration_hours` of traffic, during which another client sends `competing_requests_per_minute` against the same quota.
async fn run_simulation(
    [requests_per_minute, tokens_per_minute, requests_per_day]: [u64; 3],
    duration_hours: u64,
    competing_requests_per_minute: u64,
) -> CallCounts {
    let plan = ApiLimits { requests_per_minute, tokens_per_minute, requests_per_day };
    let network = Network::new(plan);
    let client = Client::new(plan).unwrap();
    let counts = network
        .run(duration_hours, competing_requests_per_minute, async || {
            _ = client.send_with_retry(MAX_CALL_COST, || network.send()).await.unwrap()
        })
        .await;
    assert!(client.daily.stats().granted >= counts.success_count);
    counts
}

#[tokio::test(start_paused = true)]
async fn sole_client_uses_full_quota_without_denials() {
    let counts = [
        run_simulation([100, MB, MB], 2, 0).await,
        run_simulation([999, 30_000, MB], 2, 0).await,
        run_simulation([100, MB, 1_000], 50, 0).await,
    ];
    assert_eq!(counts.map(|run_counts| run_counts.denial_count), [0; 3]);
    assert!(
        counts[0].success_count >= 11_640
            && counts[1].tokens >= 3_492_000
            && counts[2].success_count == 3_000,
        "{counts:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn client_with_competing_traffic_uses_remaining_quota_with_few_denials() {
    for plan in [[100, MB, MB], [999, 30_000, MB]] {
        let counts = run_simulation(plan, 2, 40).await;
        assert!(
            counts.success_count >= 120 * 60 && counts.denial_count * 100 < counts.success_count,
            "{counts:?}"
        );
    }
}
