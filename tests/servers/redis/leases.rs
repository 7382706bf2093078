//! Leases: how instances divide a limit.

use std::time::Instant;

use tokio::time::sleep;
use tokio_shaper::redis::Store;
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Policy, Rate};

use super::connect_store;
use test_support::paused::{KIB, MB, ms, secs, spawn_acquire_loops, spawn_writer};
use test_support::redis_server::{Server, wait_until};

pub(super) fn link_policy() -> Policy {
    Policy::bandwidth(Rate::per_second(MB))
}

pub(super) async fn lease_link(store: &Store) -> Limiter {
    store.lease("link", link_policy()).await.unwrap()
}

/// Asserts that `flows` together stay within `limit_multiple` times the documented bound. The slack allows 50
/// ms for a thread that is descheduled between acquiring tokens and recording them.
#[track_caller]
pub(super) fn assert_fleet_within_limit(flows: &[Timeline], limit_multiple: f64) {
    let [rate, burst] = [MB, link_policy().burst() + flows.len() as u64]
        .map(|amount| (amount as f64 * limit_multiple) as u64);
    Timeline::merge(flows).assert_obeys(&Policy::token_bucket(Rate::per_second(rate), burst).slack(ms(60)));
}

/// Waits for a 500 ms interval in which each of `flows` gets its entry of `expected_fractions` of the limit,
/// with a tolerance of 10% of the limit.
pub(super) async fn wait_for_shares(flows: &[Timeline], expected_fractions: &[f64]) {
    wait_until(&format!("the shares are {expected_fractions:?}"), async || {
        let start = Instant::now();
        let initial_total = Vec::from_iter(flows.iter().map(Timeline::total));
        sleep(ms(500)).await;
        let limit_tokens = MB as f64 * start.elapsed().as_secs_f64();
        flows.iter().zip(initial_total).zip(expected_fractions).all(
            |((flow, initial_total), expected_fraction)| {
                ((flow.total() - initial_total) as f64 / limit_tokens - expected_fraction).abs() < 0.1
            },
        )
    })
    .await;
}

#[tokio::test]
async fn lease_shares_follow_demand_within_total_limit() {
    let server = Server::start(&[]).await;
    let stores = [connect_store(&server).await, connect_store(&server).await, connect_store(&server).await];
    let limiters = [lease_link(&stores[0]).await, lease_link(&stores[1]).await, lease_link(&stores[2]).await];
    assert!(limiters[2].available() < 10_000);
    assert!(limiters[2].policy() == link_policy());

    let mut flows = vec![spawn_writer(&limiters[0], 8 * KIB)];
    wait_for_shares(&flows, &[1.0]).await;
    flows.push(spawn_writer(&limiters[1].child(Policy::unlimited()), KIB));
    wait_for_shares(&flows, &[0.5, 0.5]).await;
    flows.push(spawn_writer(&limiters[2].child("200kB/s".parse().unwrap()), KIB));
    wait_for_shares(&flows, &[0.4, 0.4, 0.2]).await;

    stores[0].leave().await;
    assert_eq!(limiters[0].available(), 0);
    assert_eq!(stores[0].stats().leases, 0);
    assert!(
        stores[0].lease("late", "1/s".parse().unwrap()).await.unwrap_err().to_string().contains("has left")
    );
    wait_for_shares(&flows, &[0.0, 0.8, 0.2]).await;
    assert_fleet_within_limit(&flows, 1.0);
}

#[tokio::test]
async fn reacquired_lease_gains_no_tokens_and_dropped_lease_leaves_no_keys() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let start = Instant::now();
    let mut available_tokens = 0;
    for _ in 0..20 {
        available_tokens +=
            store.lease("slow", "1/min,burst=1000".parse().unwrap()).await.unwrap().available();
    }
    assert!(available_tokens <= start.elapsed().as_secs() / 60);
    wait_until("all leases are released", async || store.stats().leases == 0).await;
    assert_eq!(server.run::<u64>("DBSIZE").await, 0);
    assert!(
        store
            .lease("a", "5/s,sliding-log".parse().unwrap())
            .await
            .unwrap_err()
            .to_string()
            .contains("requires a token-bucket")
    );
}

#[tokio::test]
async fn redis_call_count_is_independent_of_traffic_and_set_policy_keeps_rate_cap() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let other_store = connect_store(&server).await;
    let start = Instant::now();
    let limiters = [lease_link(&store).await, lease_link(&other_store).await];
    let flows = limiters.each_ref().map(|limiter| spawn_writer(limiter, 10));
    wait_for_shares(&flows, &[0.5, 0.5]).await;
    limiters[0].set_policy("400kB/s".parse().unwrap());
    wait_for_shares(&flows, &[0.2, 0.5]).await;
    limiters[0].set_policy(link_policy());
    sleep(secs(1)).await;
    assert!(store.stats().calls as f64 <= 2.0 + 10.0 * start.elapsed().as_secs_f64());
    assert_fleet_within_limit(&flows, 1.0);
}

#[tokio::test]
async fn two_proxies_share_rate_limits() {
    let server = Server::start(&[]).await;
    crate::examples::download_through_proxies(2, &["--redis", &server.url()]).await;
}

#[tokio::test]
async fn fleet_example_continues_after_process_is_killed() {
    let mut fleet = crate::examples::build_example_command("fleet");
    let text = crate::examples::expect_stdout(
        fleet.env_remove("REDIS_URL").args(["--seconds", "3"]).output().await.unwrap(),
    );
    let last_line_fields: Vec<_> = text.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(last_line_fields[2], "MB/s", "{text}");
    assert!(last_line_fields[1].parse::<f64>().unwrap() < 7.5, "{text}");
    assert_eq!(last_line_fields[3], "0", "{text}");
}

#[tokio::test]
async fn joining_instance_denial_always_has_retry_after() {
    let server = Server::start(&[]).await;
    let stores = [connect_store(&server).await, connect_store(&server).await];
    let mut limiters = Vec::new();
    for store in &stores {
        let limiter = store.lease("api", "50/s".parse().unwrap()).await.unwrap();
        assert!(limiter.try_acquire(1).err().is_none_or(|denied| denied.retry_after().is_some()));
        limiters.push(limiter);
    }
}

#[tokio::test]
async fn idle_instance_is_granted_request_above_its_share_after_retry_time() {
    let server = Server::start(&[]).await;
    let lease_api =
        async || connect_store(&server).await.lease("api", "1000/s".parse().unwrap()).await.unwrap();
    let idle_limiter = lease_api().await;
    spawn_acquire_loops(&lease_api().await, 4, 1);
    wait_until("the idle instance has a small burst", async || idle_limiter.effective_policy().burst() < 10)
        .await;
    let start = Instant::now();
    while let Err(denied) = idle_limiter.try_acquire(10) {
        assert!(start.elapsed() < secs(3), "{denied}");
        sleep(denied.retry_after().unwrap()).await;
    }
}
