//! `connect` and `StoreStats::healthy` report whether Redis can decide a call.

use tokio::time::sleep;
use tokio_shaper::redis::{ErrorKind, Store};

use super::connections::read_documented_acl;
use super::relay::Relay;
use super::{assert_within, new_exact_limiter, start_replica};
use test_support::paused::{ms, secs};
use test_support::redis_server::Server;

/// Asserts that `connect` fails with `expected_text`, and that a lazy store is never healthy.
async fn assert_unusable(url: &str, expected_kind: ErrorKind, expected_text: &str) {
    let error = Store::connect(url).await.unwrap_err();
    assert!(error.to_string().contains(expected_text), "{error}");
    assert_eq!(error.kind(), expected_kind, "{error}");
    let store = Store::server(url).connect_lazily().unwrap();
    let limiter = new_exact_limiter(&store, "a", "5/day");
    for _ in 0..10 {
        assert!(limiter.try_acquire(1).await.is_err());
        assert!(!store.stats().healthy, "{error}");
        sleep(ms(20)).await;
    }
}

#[tokio::test]
async fn replica_is_unusable_even_if_writable() {
    let primary = Server::start(&[]).await;
    for config in ["", "replica-read-only no"] {
        let replica = start_replica(&primary, config).await;
        replica.run::<()>(&read_documented_acl().join(" ")).await;
        let url = format!("redis://shaper:PASSWORD@127.0.0.1:{}", replica.port);
        assert_unusable(&url, ErrorKind::Unavailable, "is a replica").await;
    }
    let replica = start_replica(&primary, "rename-command HELLO \"\"").await;
    assert_unusable(&replica.url(), ErrorKind::Unavailable, "read only replica").await;
}

#[tokio::test]
async fn server_that_fails_every_call_is_unusable() {
    for (config, expected_kind, expected_text) in [
        ("maxmemory 1", ErrorKind::ErrorReply, "maxmemory"),
        ("rename-command TIME \"\"", ErrorKind::ErrorReply, "TIME"),
        ("rename-command EVALSHA \"\"", ErrorKind::ErrorReply, "EVALSHA"),
        ("user default on nopass ~* +@all -mget", ErrorKind::PermissionDenied, "MGET"),
        ("cluster-enabled yes", ErrorKind::Unavailable, "slot"),
    ] {
        assert_unusable(&Server::start(&[config]).await.url(), expected_kind, expected_text).await;
    }
}

#[tokio::test]
async fn server_that_accepts_writes_without_hello_is_usable() {
    let server = Server::start(&["rename-command HELLO \"\""]).await;
    assert!(Store::connect(&server.url()).await.unwrap().stats().healthy);
    assert_eq!(server.run::<u64>("DBSIZE").await, 0);
}

#[tokio::test]
async fn idle_store_becomes_healthy_after_pause() {
    let server = Server::start(&[]).await;
    let store = Store::connect(&server.url()).await.unwrap();
    server.send_signal("STOP");
    new_exact_limiter(&store, "a", "5/day").try_acquire(1).await.unwrap_err();
    server.send_signal("CONT");
    assert!(!store.stats().healthy);
    assert_within(secs(5), "the store is healthy", async || store.stats().healthy).await;
    assert_eq!(store.stats().calls, 1);
}

#[tokio::test]
async fn store_reconnects_when_endpoint_moves_and_old_primary_is_demoted() {
    let old_primary = Server::start(&[]).await;
    let new_primary = Server::start(&[]).await;
    let endpoint = Relay::start(&old_primary).await;
    let store = Store::connect(&endpoint.url()).await.unwrap();
    let limiter = new_exact_limiter(&store, "a", "1000/day");
    endpoint.set_server(&new_primary);
    old_primary.run::<()>(&format!("REPLICAOF 127.0.0.1 {}", new_primary.port)).await;
    limiter.try_acquire(1).await.unwrap_err();
    assert!(!store.stats().healthy);
    assert_within(secs(2), "a call is granted", async || limiter.try_acquire(1).await.is_ok()).await;
}

#[tokio::test]
async fn connect_fails_if_every_reply_exceeds_timeout() {
    let server = Server::start(&[]).await;
    let relay = Relay::start(&server).await;
    relay.set_reply_delay(ms(400));
    let message = Store::server(&relay.url()).deadline(ms(10)).connect().await.unwrap_err().to_string();
    assert!(message.contains("no reply within 10ms"), "{message}");
}
