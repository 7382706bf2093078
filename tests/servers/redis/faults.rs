//! Outages, restarts and network partitions.

use std::time::Instant;

use tokio::time::sleep;
use tokio_shaper::DeniedKind;
use tokio_shaper::redis::{Outage, Store};

use super::leases::{assert_fleet_within_limit, lease_link, link_policy, wait_for_shares};
use super::relay::Relay;
use super::{connect_store, count_grants, new_exact_limiter};
use test_support::paused::{KIB, ms, secs, spawn_writer};
use test_support::redis_server::{Server, find_free_port, wait_until};

pub(super) async fn connect_with_timeout(timeout_ms: u64, url: &str) -> Store {
    Store::server(url).deadline(ms(timeout_ms)).connect().await.unwrap()
}

#[tokio::test]
async fn stopped_server_triggers_outage_policy() {
    let server = Server::start(&[]).await;
    let store = connect_with_timeout(100, &server.url()).await;
    let denying_limiter = new_exact_limiter(&store, "a", "100/day");
    let allowing_limiter = new_exact_limiter(&store.on_outage(Outage::Allow), "b", "1/day");
    let fallback_limiter =
        new_exact_limiter(&store.on_outage(Outage::Local("2/day".parse().unwrap())), "c", "100/day");
    server.send_signal("STOP");

    let start = Instant::now();
    let (try_result, acquire_result) =
        tokio::join!(denying_limiter.try_acquire(1), denying_limiter.acquire(1));
    assert!((ms(100)..secs(3)).contains(&start.elapsed()), "{:?}", start.elapsed());
    assert_eq!(
        [try_result, acquire_result].map(|result| result.unwrap_err().kind()),
        [DeniedKind::Unavailable; 2]
    );
    assert_eq!(count_grants(&allowing_limiter, 4).await, 4);
    assert_eq!(count_grants(&fallback_limiter, 4).await, 2);
    assert!(!store.stats().healthy);
    assert!(store.stats().failures > 0);

    server.send_signal("CONT");
    wait_until("a request is granted again", async || denying_limiter.try_acquire(1).await.is_ok()).await;
    wait_until("the store reports that it is healthy", async || {
        denying_limiter.available().await.is_ok() && store.stats().healthy
    })
    .await;
}

#[tokio::test]
async fn queued_waiters_fail_together_on_outage() {
    let server = Server::start(&[]).await;
    let limiter = new_exact_limiter(&connect_with_timeout(100, &server.url()).await, "a", "1/2s");
    wait_until("the only token is consumed", async || limiter.try_acquire(1).await.is_ok()).await;
    server.send_signal("STOP");
    let start = Instant::now();
    let results = futures_util::future::join_all((0..300).map(|_| limiter.acquire(1))).await;
    assert!(
        results.iter().all(|result| result.is_err_and(|denied| denied.kind() == DeniedKind::Unavailable))
    );
    assert!(start.elapsed() < secs(15), "took {:?}; sequential timeouts would take 30 s", start.elapsed());
}

#[tokio::test]
async fn server_restart_grants_one_new_burst_and_client_reconnects() {
    let mut server = Server::start(&[]).await;
    let store = connect_with_timeout(700, &server.url()).await;
    let count_until_exhausted = async || {
        let mut grant_count = 0;
        wait_until("the limit is reached", async || {
            match new_exact_limiter(&store, "a", "5/day").try_acquire(1).await {
                Ok(()) => {
                    grant_count += 1;
                    false
                }
                Err(denied) => denied.kind() == DeniedKind::Exhausted,
            }
        })
        .await;
        grant_count
    };
    assert!((1..=5).contains(&count_until_exhausted().await));
    server.kill();
    assert_eq!(
        new_exact_limiter(&store, "a", "5/day").try_acquire(1).await.unwrap_err().kind(),
        DeniedKind::Unavailable
    );
    server.restart().await;
    assert!((1..=5).contains(&count_until_exhausted().await));
}

#[tokio::test]
async fn call_with_dropped_reply_is_denied_and_charged_at_most_once() {
    let server = Server::start(&[]).await;
    let relay = Relay::start(&server).await;
    let limiter = new_exact_limiter(
        &Store::server(&relay.url()).deadline(secs(30)).connect().await.unwrap(),
        "a",
        "10/day",
    );
    limiter.try_acquire(1).await.unwrap();
    relay.drop_replies();
    assert_eq!(limiter.try_acquire(4).await.unwrap_err().kind(), DeniedKind::Unavailable);
    relay.forward_replies();
    wait_until("the balance is 5", async || limiter.available().await == Ok(5)).await;
}

#[tokio::test]
async fn lazy_store_starts_while_redis_is_down() {
    let url = format!("redis://127.0.0.1:{}", find_free_port());
    assert!(
        Store::connect(&url).await.unwrap_err().to_string().contains("cannot connect to Redis at 127.0.0.1")
    );
    let store = Store::server(&url).connect_lazily().unwrap();
    assert!(store.lease("link", link_policy()).await.is_err());
    let limiter = lease_link(&store.on_outage(Outage::Local("300kB/s".parse().unwrap()))).await;
    wait_for_shares(&[spawn_writer(&limiter, KIB)], &[0.3]).await;
}

#[tokio::test]
async fn leases_keep_equal_shares_through_server_stop_restart_and_script_flush() {
    let mut server = Server::start(&[]).await;
    let stores =
        [connect_with_timeout(700, &server.url()).await, connect_with_timeout(700, &server.url()).await];
    let limiters = [lease_link(&stores[0]).await, lease_link(&stores[1]).await];
    let mut flows = vec![spawn_writer(&limiters[0], KIB)];
    wait_for_shares(&flows, &[1.0]).await;
    server.run::<()>("SCRIPT FLUSH").await;
    // The fallback fractions are provisional for the first 2 s.
    sleep(ms(1_600)).await;
    wait_for_shares(&flows, &[1.0]).await;
    assert_fleet_within_limit(&flows, 1.0);

    server.send_signal("STOP");
    flows.push(spawn_writer(&limiters[1], KIB));
    wait_for_shares(&flows, &[0.5, 0.5]).await;
    wait_until("both leases have expired", async || {
        stores.iter().all(|store| store.stats().lapsed_leases == 1)
    })
    .await;
    server.send_signal("CONT");
    wait_until("both leases are renewed", async || {
        stores.iter().all(|store| store.stats().lapsed_leases == 0)
    })
    .await;
    assert_fleet_within_limit(&flows, 1.0);

    server.restart().await;
    limiters[1].pause_for(secs(1_000));
    sleep(secs(2)).await;
    wait_until("both stores are healthy", async || stores.iter().all(|store| store.stats().healthy)).await;
    assert_fleet_within_limit(&flows, 1.0);
}

#[tokio::test]
async fn partitioned_instance_adds_fallback_fraction_or_nothing() {
    for (outage, fallback_fraction) in [(None, 0.5), (Some(Outage::Refuse), 0.0)] {
        let server = Server::start(&[]).await;
        let relay = Relay::start(&server).await;
        let store = connect_with_timeout(700, &relay.url()).await;
        let partitioned_store = match outage {
            Some(outage) => store.on_outage(outage),
            None => store,
        };
        let flows = [
            spawn_writer(&lease_link(&connect_store(&server).await).await, KIB),
            spawn_writer(&lease_link(&partitioned_store).await, KIB),
        ];
        sleep(ms(2_200)).await;
        wait_for_shares(&flows, &[0.5, 0.5]).await;
        relay.drop_replies();
        wait_for_shares(&flows, &[1.0, fallback_fraction]).await;
        assert_fleet_within_limit(&flows, 1.0 + fallback_fraction);
    }
}

/// A runtime that is not driven simulates a stopped process, and a runtime that shuts down simulates a killed
/// one.
#[test]
fn stopped_or_killed_instance_lease_expires_by_local_clock() {
    let new_runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let live_runtime = new_runtime();
    let stopped_runtime = new_runtime();
    let server = live_runtime.block_on(Server::start(&[]));
    let stopped_limiter = stopped_runtime.block_on(async {
        let limiter = lease_link(&connect_store(&server).await.on_outage(Outage::Refuse)).await;
        sleep(ms(300)).await;
        limiter
    });
    assert!(stopped_limiter.available() > 0);
    live_runtime.block_on(async {
        let flows = [spawn_writer(&lease_link(&connect_store(&server).await).await, KIB)];
        wait_for_shares(&flows, &[1.0]).await;
        assert_eq!(stopped_limiter.try_acquire(1).unwrap_err().kind(), DeniedKind::Blocked);
        stopped_runtime.shutdown_background();
        wait_for_shares(&flows, &[1.0]).await;
        assert_fleet_within_limit(&flows, 1.0);
    });
}
