//! Idle connections, error replies and permissions.

use tokio::time::sleep;
use tokio_shaper::DeniedKind;
use tokio_shaper::redis::{Outage, Store};

use super::faults::connect_with_timeout;
use super::leases::lease_link;
use super::relay::Relay;
use super::{assert_within, connect_store, count_grants, new_exact_limiter};
use test_support::paused::{algorithm_policies, ms, secs};
use test_support::redis_server::Server;

/// Returns the arguments of the `ACL SETUSER` command in docs/fleet.md.
pub(super) fn read_documented_acl() -> Vec<&'static str> {
    let guide = include_str!("../../../docs/fleet.md");
    let rule = &guide[guide.find("ACL SETUSER").unwrap()..];
    rule[..rule.find("```").unwrap()].split_whitespace().collect()
}

async fn fetch_connection_count(server: &Server) -> u64 {
    server.fetch_info("total_connections_received").await
}

#[tokio::test]
async fn idle_connection_closed_or_blackholed_fails_no_call() {
    let mut server = Server::start(&["timeout 1"]).await;
    let relay = Relay::start(&server).await;
    let store = connect_with_timeout(2_000, &relay.url()).await;
    let limiter = new_exact_limiter(&store, "a", "9/day");
    sleep(secs(3)).await;
    limiter.try_acquire(1).await.unwrap();
    // Block the runtime, so that it cannot detect the closed connection before the next call.
    server.run::<()>("CLIENT KILL TYPE normal").await;
    std::thread::sleep(secs(1));
    limiter.try_acquire(1).await.unwrap();
    server.run::<()>("CONFIG SET timeout 0").await;
    sleep(secs(1)).await;
    relay.blackhole_open_connections();
    assert_eq!(limiter.available().await, Ok(7));
    server.restart().await;
    sleep(ms(20)).await;
    limiter.try_acquire(1).await.unwrap();
    assert_eq!(store.stats().failures, 0);
}

#[tokio::test]
async fn error_reply_keeps_connection_and_enforces_limit_locally() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    server.exhaust_memory().await;
    let denying_limiter = new_exact_limiter(&store, "a", "5/day");
    let initial_connection_count = fetch_connection_count(&server).await;
    for _ in 0..10 {
        assert_eq!(denying_limiter.try_acquire(1).await.unwrap_err().kind(), DeniedKind::Unavailable);
        sleep(ms(120)).await;
    }
    let stats = store.stats();
    assert_eq!(fetch_connection_count(&server).await - initial_connection_count, 1);
    assert!(!stats.healthy);
    assert_eq!(stats.failures, 10);

    let allowing_keyed = store.on_outage(Outage::Allow).keyed("b", "5/day".parse().unwrap()).unwrap();
    allowing_keyed.set_key_policy("premium", "7/day".parse().unwrap()).unwrap();
    assert_eq!(
        [
            count_grants(&allowing_keyed.limiter("ada"), 9).await,
            count_grants(&allowing_keyed.limiter("premium"), 9).await
        ],
        [5, 7]
    );
    server.run::<()>("CONFIG SET maxmemory 0").await;
    assert_within(secs(5), "the store is healthy", async || store.stats().healthy).await;
}

#[tokio::test]
async fn rejected_password_is_reported_as_outage() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    server.run::<()>("CLIENT KILL TYPE normal").await;
    server.run::<()>("CONFIG SET requirepass new").await;
    let limiter = new_exact_limiter(&store, "a", "5/day");
    assert_eq!(count_grants(&limiter, 3).await, 0);
    assert!(!store.stats().healthy);
}

#[tokio::test]
async fn infrequent_call_to_high_latency_server_gets_full_timeout() {
    let server = Server::start(&[]).await;
    let relay = Relay::start(&server).await;
    relay.set_reply_delay(ms(600));
    let limiter = new_exact_limiter(&connect_with_timeout(1_000, &relay.url()).await, "a", "5/day");
    // Load the script through another instance, so that the call under test needs one round trip.
    new_exact_limiter(&connect_store(&server).await, "a", "5/day").available().await.unwrap();
    sleep(secs(3)).await;
    limiter.try_acquire(1).await.unwrap();
}

#[tokio::test]
async fn config_key_of_wrong_type_is_not_outage() {
    let server = Server::start(&[]).await;
    let directory = tempfile::tempdir().unwrap();
    let store = connect_store(&server).await;
    server.run::<()>("RPUSH limits text").await;
    let mut changes = tokio_shaper::config::watch_redis(&store, "limits", directory.path().join("copy"));
    assert!(changes.recv().await.unwrap_err().to_string().contains("WRONGTYPE"));
    sleep(ms(100)).await;
    assert!(store.stats().healthy);
}

#[tokio::test]
async fn documented_acl_is_sufficient_and_missing_permission_is_reported() {
    let server = Server::start(&[]).await;
    let acl_args = read_documented_acl();
    let connect = async |acl_suffix: &str| {
        let rule = acl_args.join(" ").replace("shaper on", "shaper reset on") + " " + acl_suffix;
        server.run::<()>(rule.trim()).await;
        Store::server(&format!("redis://shaper:PASSWORD@127.0.0.1:{}/1", server.port))
            .deadline(secs(30))
            .connect()
            .await
    };
    let store = connect("").await.unwrap();
    for policy in algorithm_policies("5/day".parse().unwrap()) {
        let limiter = store.limiter(&policy.to_string(), policy).unwrap();
        limiter.reserve(1..=1).await.unwrap().settle(0).await.unwrap();
        limiter.charge(9).await.unwrap();
        limiter.reset().await.unwrap();
    }
    let _leased = lease_link(&store).await;
    store.leave().await;
    assert_eq!(store.stats().failures, 0);

    for command in acl_args
        .iter()
        .filter_map(|argument| argument.strip_prefix('+'))
        .filter(|argument| !["cluster|slots", "asking"].contains(argument))
    {
        let message = connect(&format!("-{command}")).await.unwrap_err().to_string();
        assert!(message.to_lowercase().contains(command), "{command}: {message}");
    }
    assert!(connect("resetkeys ~other:*").await.unwrap_err().to_string().contains("under shaper:*"));
}
