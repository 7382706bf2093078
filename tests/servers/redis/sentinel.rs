//! Redis Sentinel.

use tokio_shaper::DeniedKind;
use tokio_shaper::redis::{ErrorKind, Store};

use super::connections::read_documented_acl;
use super::leases::{assert_fleet_within_limit, lease_link, wait_for_shares};
use super::{assert_within, connect_store, count_grants, new_exact_limiter, start_replica};
use test_support::paused::{KIB, secs, spawn_writer};
use test_support::redis_server::{Server, find_free_port, wait_until};

/// Starts a Sentinel that always reports the server at `port`, because it can never reach its quorum.
async fn start_fixed_sentinel(port: u16, extra_config: &str) -> Server {
    Server::start(&[&format!("sentinel monitor main 127.0.0.1 {port} 9"), extra_config]).await
}

/// Starts a primary, its replica and a Sentinel, and returns them in that order.
async fn start_sentinel_deployment() -> [Server; 3] {
    let primary = Server::start(&[]).await;
    let replica = start_replica(&primary, "").await;
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 1", primary.port);
    let sentinel = Server::start(&[
        &monitor,
        "sentinel down-after-milliseconds main 1000",
        "sentinel failover-timeout main 3000",
    ])
    .await;
    wait_until("the Sentinel has discovered the replica", async || {
        sentinel.run::<String>("INFO sentinel").await.contains("slaves=1")
    })
    .await;
    [primary, replica, sentinel]
}

#[tokio::test]
async fn planned_failover_moves_instances_to_new_primary_within_2_s() {
    let [_primary, replica, sentinel] = start_sentinel_deployment().await;
    let store = Store::sentinel([sentinel.url()], "main").deadline(secs(30)).connect().await.unwrap();
    let limiter = new_exact_limiter(&store, "a", "5/day");
    wait_until("the Sentinel accepts the failover command", async || {
        sentinel.try_run::<()>("SENTINEL FAILOVER main").await.is_ok()
    })
    .await;
    let fetch_primary_port =
        async || sentinel.run::<(String, u16)>("SENTINEL GET-MASTER-ADDR-BY-NAME main").await.1;
    wait_until("the failover is complete", async || fetch_primary_port().await == replica.port).await;
    let start = std::time::Instant::now();
    new_exact_limiter(&connect_store(&replica).await, "a", "5/day").try_acquire(5).await.unwrap();
    wait_until("the first instance reads the balance from the new primary", async || {
        limiter.available().await == Ok(0)
    })
    .await;
    assert!(start.elapsed() < secs(2), "{:?}", start.elapsed());
}

#[tokio::test]
async fn sentinel_receives_password_only_if_required_and_unreachable_sentinel_is_skipped() {
    let primary = Server::start(&["requirepass hunter2"]).await;
    let monitor = format!("sentinel monitor main 127.0.0.1 {} 1", primary.port);
    for extra_config in ["", "requirepass hunter2"] {
        let sentinel = Server::start(&[&monitor, extra_config]).await;
        let urls =
            [find_free_port(), sentinel.port].map(|port| format!("redis://:hunter2@127.0.0.1:{port}/1"));
        let store = Store::sentinel(urls.clone(), "main").deadline(secs(30)).connect().await.unwrap();
        assert_eq!(
            count_grants(&new_exact_limiter(&store, &format!("a{extra_config}"), "5/day"), 9).await,
            5
        );
        let message = Store::sentinel([&urls[1]], "mian").connect().await.unwrap_err().to_string();
        assert!(message.contains("no Sentinel monitors a service named \"mian\""), "{message}");
    }
}

#[tokio::test]
async fn sentinel_failover_preserves_state() {
    let [mut primary, replica, sentinel] = start_sentinel_deployment().await;
    let connect =
        async || Store::sentinel([sentinel.url()], "main").deadline(secs(1)).connect().await.unwrap();
    let stores = [connect().await, connect().await];
    let limiter = new_exact_limiter(&stores[0], "a", "5/day");
    let flows =
        [spawn_writer(&lease_link(&stores[0]).await, KIB), spawn_writer(&lease_link(&stores[1]).await, KIB)];
    limiter.try_acquire(3).await.unwrap();
    wait_until("the replica has both keys", async || replica.run::<u64>("DBSIZE").await == 2).await;
    wait_for_shares(&flows, &[0.5, 0.5]).await;

    primary.kill();
    assert_eq!(limiter.try_acquire(1).await.unwrap_err().kind(), DeniedKind::Unavailable);
    wait_until("the failover is complete", async || limiter.available().await == Ok(2)).await;
    assert_eq!(count_grants(&limiter, 9).await, 2);
    wait_for_shares(&flows, &[0.5, 0.5]).await;
    assert_fleet_within_limit(&flows, 2.0);
}

#[tokio::test]
async fn sentinel_and_primary_have_separate_credentials() {
    let primary = Server::start(&["requirepass hunter2"]).await;
    let user_rule = "user default off\nuser shaper on >hunter3 +ping +sentinel|get-master-addr-by-name";
    for (config, user) in [("requirepass hunter3", "default"), (user_rule, "shaper")] {
        let sentinel = start_fixed_sentinel(primary.port, config).await;
        let new_builder =
            || Store::sentinel([format!("redis://:hunter2@127.0.0.1:{}", sentinel.port)], "main");
        let error = new_builder().connect().await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        assert!(error.to_string().contains("Sentinel"), "{error}");

        let builder = new_builder().deadline(secs(30)).sentinel_credentials(user, "hunter3");
        assert!(!format!("{builder:?}").contains("hunter"));
        let limiter = new_exact_limiter(&builder.connect().await.unwrap(), user, "5/day");
        assert_eq!(count_grants(&limiter, 9).await, 5);
    }
}

#[tokio::test]
async fn store_leaves_dead_or_demoted_primary_when_sentinels_disagree() {
    for is_killed in [true, false] {
        let mut old_primary = Server::start(&[]).await;
        let new_primary = Server::start(&[]).await;
        for server in [&old_primary, &new_primary] {
            server.run::<()>(&read_documented_acl().join(" ")).await;
        }
        let sentinels = [
            start_fixed_sentinel(old_primary.port, "").await,
            start_fixed_sentinel(old_primary.port, "").await,
        ];
        let urls =
            sentinels.iter().map(|sentinel| format!("redis://shaper:PASSWORD@127.0.0.1:{}", sentinel.port));
        let store = Store::sentinel(urls, "main").connect().await.unwrap();
        sentinels[1].run::<()>("SENTINEL REMOVE main").await;
        sentinels[1].run::<()>(&format!("SENTINEL MONITOR main 127.0.0.1 {} 9", new_primary.port)).await;
        if is_killed {
            old_primary.kill();
        } else {
            old_primary.run::<()>("CONFIG SET replica-read-only no").await;
            old_primary.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", new_primary.port)).await;
        }
        let limiter = new_exact_limiter(&store, "a", "1000/day");
        assert_within(secs(2), "the new primary has the key", async || {
            limiter.try_acquire(1).await.is_ok() && new_primary.run::<u64>("DBSIZE").await == 1
        })
        .await;
    }
}

#[tokio::test]
async fn connect_fails_if_sentinel_reports_replica_or_is_used_as_server() {
    let primary = Server::start(&[]).await;
    let replica = start_replica(&primary, "").await;
    let sentinel = start_fixed_sentinel(replica.port, "").await;
    for (builder, expected_text) in [
        (Store::sentinel([sentinel.url()], "main"), "is a replica"),
        (Store::server(&sentinel.url()), "`Store::sentinel`"),
        (Store::sentinel([format!("redis://127.0.0.1:{}", find_free_port())], "main"), "Sentinel"),
    ] {
        let message = builder.connect().await.unwrap_err().to_string();
        assert!(message.contains(expected_text), "{message}");
    }
}

#[tokio::test]
async fn frozen_sentinel_delays_connect_by_less_than_connect_timeout() {
    let primary = Server::start(&[]).await;
    let sentinels =
        [start_fixed_sentinel(primary.port, "").await, start_fixed_sentinel(primary.port, "").await];
    sentinels[0].send_signal("STOP");
    let connect = Store::sentinel(sentinels.iter().map(Server::url), "main").connect();
    tokio::time::timeout(secs(2), connect).await.unwrap().unwrap();
}
