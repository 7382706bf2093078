//! Redis Cluster.

use std::ops::Range;

use futures_util::future::join_all;
use tokio_shaper::DeniedKind;
use tokio_shaper::redis::{ErrorKind, ExactKeyed, Store};

use super::connections::read_documented_acl;
use super::leases::{lease_link, wait_for_shares};
use super::relay::Relay;
use super::{assert_within, connect_store, count_grants, new_exact_limiter, wait_for_replication};
use test_support::paused::{KIB, ms, secs, spawn_writer};
use test_support::redis_server::{Server, find_free_port, wait_until};

const ALL_SLOTS: Range<u16> = 0..16_384;
const THREE_SLOT_RANGES: [Range<u16>; 3] = [0..5_461, 5_461..10_923, 10_923..16_384];

async fn start_cluster_server() -> Server {
    Server::start(&["cluster-enabled yes", "repl-diskless-sync-delay 0"]).await
}

pub(super) async fn add_slots(server: &Server, slots: impl IntoIterator<Item = u16>) {
    server.send::<()>(redis::cmd("CLUSTER").arg("ADDSLOTS").arg(Vec::from_iter(slots))).await.unwrap();
}

/// Introduces all `servers` to the one at `first_port`, and waits until each knows the whole cluster.
pub(super) async fn join_cluster(servers: &[Server], first_port: u16) {
    for server in servers {
        server.run::<()>(&format!("CLUSTER MEET 127.0.0.1 {first_port}")).await;
    }
    for server in servers {
        wait_until("the cluster is up", async || {
            let nodes = server.run::<String>("CLUSTER NODES").await;
            nodes.lines().count() == servers.len()
                && !nodes.contains("handshake")
                && server.run::<String>("CLUSTER INFO").await.contains("state:ok")
        })
        .await;
    }
}

/// Starts a cluster with one server for each of `slot_ranges`.
async fn start_cluster(slot_ranges: &[Range<u16>]) -> Vec<Server> {
    let servers = join_all(slot_ranges.iter().map(|_| start_cluster_server())).await;
    for (server, slots) in servers.iter().zip(slot_ranges).filter(|(_, slots)| !slots.is_empty()) {
        add_slots(server, slots.clone()).await;
    }
    join_cluster(&servers, servers[0].port).await;
    servers
}

/// Starts a cluster of one server, which announces `port` instead of its own.
async fn start_cluster_announcing(port: u16) -> Server {
    let server = Server::start(&["cluster-enabled yes", &format!("cluster-announce-port {port}")]).await;
    add_slots(&server, ALL_SLOTS).await;
    wait_until("the cluster is up", async || server.run::<String>("CLUSTER INFO").await.contains("state:ok"))
        .await;
    server
}

async fn attach_replica(replica: &Server, primary: &Server) {
    replica.run::<()>(&format!("CLUSTER REPLICATE {}", primary.run::<String>("CLUSTER MYID").await)).await;
    wait_for_replication(replica).await;
}

/// Returns whether Redis decides a call for each of 200 keys, which are spread over all servers.
async fn are_all_keys_served(keyed: &ExactKeyed) -> bool {
    join_all((0..200).map(|key| keyed.available(key))).await.iter().all(Result::is_ok)
}

#[tokio::test]
async fn three_server_cluster_supports_exact_keyed_group_and_lease_limits() {
    let servers = start_cluster(&THREE_SLOT_RANGES).await;
    let store = Store::cluster([servers[0].url()]).deadline(secs(30)).connect().await.unwrap();
    assert_eq!(count_grants(&new_exact_limiter(&store, "a", "1/min,burst=5"), 10).await, 5);

    let codes = store.keyed("codes", "2/day,sliding-log".parse().unwrap()).unwrap();
    let results =
        join_all((0..900).map(|index| codes.try_acquire(format!("{{same}}{}", index % 300), 1))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 600);
    assert_eq!(codes.stats().refusals_of(DeniedKind::Exhausted), 300);
    for server in &servers {
        assert!(server.run::<u64>("DBSIZE").await > 50);
    }
    codes.limiter("grant").reserve(2..=2).await.unwrap().settle(1).await.unwrap();

    let group = store.group("api");
    let global_limiter = new_exact_limiter(&group, "all", "5/day");
    let per_user = group.keyed("each", "1/day".parse().unwrap()).unwrap();
    let users = Vec::from_iter((0..9).map(|user| per_user.limiter(user)));
    let results = join_all(
        users.iter().map(async |user| group.try_acquire_all(&[(&global_limiter, 1), (user, 1)]).await),
    )
    .await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 5);
    wait_for_shares(&[spawn_writer(&lease_link(&store).await, KIB)], &[1.0]).await;
    assert_eq!(store.stats().failures, 0);
}

#[tokio::test]
async fn single_server_url_detects_cluster() {
    for slot_ranges in [&[ALL_SLOTS][..], &THREE_SLOT_RANGES] {
        let servers = start_cluster(slot_ranges).await;
        let keyed = connect_store(&servers[0]).await.keyed("a", "1/day".parse().unwrap()).unwrap();
        let results = join_all((0..200).map(|key| keyed.try_acquire(key % 100, 1))).await;
        assert_eq!(results.iter().flatten().count(), 100);
        assert_eq!(keyed.stats().refusals_of(DeniedKind::Exhausted), 100);
    }
}

#[tokio::test]
async fn cluster_call_with_dropped_reply_is_charged_once() {
    let relay = Relay::listen().await;
    let server = start_cluster_announcing(relay.port).await;
    relay.set_server(&server);
    let limiter = new_exact_limiter(
        &Store::cluster([relay.url()]).deadline(secs(30)).connect().await.unwrap(),
        "a",
        "100/day",
    );
    wait_until("a script reply is dropped", async || {
        limiter.reset().await.unwrap();
        relay.drop_next_script_reply();
        limiter.try_acquire(10).await.is_err() || limiter.available().await != Ok(90)
    })
    .await;
    assert_eq!(limiter.available().await, Ok(90));
}

#[tokio::test]
async fn stopped_cluster_server_fails_only_its_own_keys() {
    let servers = start_cluster(&THREE_SLOT_RANGES).await;
    let store = Store::cluster([servers[0].url()]).deadline(secs(2)).connect().await.unwrap();
    let keyed = store.keyed("a", "9/day".parse().unwrap()).unwrap();
    join_all((0..3_000).map(|key| keyed.try_acquire(key, 1))).await.into_iter().for_each(Result::unwrap);
    let stopped_key_count = servers[0].run::<usize>("DBSIZE").await;
    servers[0].send_signal("STOP");
    let results = join_all((0..3_000).map(|key| keyed.try_acquire(key, 1))).await;
    assert_eq!(results.iter().flatten().count(), 3_000 - stopped_key_count);
}

#[tokio::test]
async fn calls_follow_redirects_during_slot_migration() {
    let servers = start_cluster(&[0..16_383, 16_383..16_384]).await;
    let connect = async |omitted_rule: &str| {
        let rules = Vec::from_iter(read_documented_acl().into_iter().filter(|&rule| rule != omitted_rule));
        for server in &servers {
            server.run::<()>(&rules.join(" ").replace("shaper on", "shaper reset on")).await;
        }
        Store::cluster([format!("redis://shaper:PASSWORD@127.0.0.1:{}", servers[0].port)])
            .deadline(secs(30))
            .connect()
            .await
    };
    for (rule, command) in [("+asking", "asking"), ("+cluster|slots", "cluster slots")] {
        let error = connect(rule).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        assert!(error.to_string().to_lowercase().contains(command), "{error}");
    }
    let store = connect("").await.unwrap();
    let keyed = store.group("g").keyed("a", "3/day".parse().unwrap()).unwrap();
    let count_granted_keys = async |key_count| {
        join_all((0..key_count).map(|key: u64| keyed.try_acquire(key, 1))).await.iter().flatten().count()
    };
    assert_eq!(count_granted_keys(10).await, 10);

    let slot = servers[0].run::<u16>("CLUSTER KEYSLOT {g=g}").await;
    let [source_id, target_id] =
        [servers[0].run::<String>("CLUSTER MYID").await, servers[1].run("CLUSTER MYID").await];
    servers[1].run::<()>(&format!("CLUSTER SETSLOT {slot} IMPORTING {source_id}")).await;
    servers[0].run::<()>(&format!("CLUSTER SETSLOT {slot} MIGRATING {target_id}")).await;
    let migrate_keys = async |max_keys: u32| {
        for key in servers[0].run::<Vec<String>>(&format!("CLUSTER GETKEYSINSLOT {slot} {max_keys}")).await {
            servers[0].run::<()>(&format!("MIGRATE 127.0.0.1 {} {key} 0 30000", servers[1].port)).await;
        }
    };
    migrate_keys(5).await;
    assert_eq!(count_granted_keys(20).await, 20);
    migrate_keys(99).await;
    for server in servers.iter().rev() {
        server.run::<()>(&format!("CLUSTER SETSLOT {slot} NODE {target_id}")).await;
    }
    assert_eq!(
        [count_granted_keys(20).await, count_granted_keys(20).await, count_granted_keys(20).await],
        [20, 10, 0]
    );
    assert_eq!(store.stats().failures, 0);
}

#[tokio::test]
async fn connect_requires_one_reachable_slot_owner_and_health_requires_all() {
    let mut servers = start_cluster(&[0..0, 0..16_380, 16_380..16_384]).await;
    let builder = Store::cluster([servers[0].url()]);
    servers[1].kill();
    let store = builder.connect().await.unwrap();
    assert_within(secs(2), "the store is unhealthy", async || !store.stats().healthy).await;
    servers[2].kill();
    let error = Store::cluster([servers[0].url()]).connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable, "{error}");
}

#[tokio::test]
async fn connect_fails_if_slot_owner_announces_unreachable_address() {
    let closed_port = find_free_port();
    let server = start_cluster_announcing(closed_port).await;
    let message = Store::cluster([server.url()]).connect().await.unwrap_err().to_string();
    assert!(message.contains(&format!("127.0.0.1:{closed_port}")), "{message}");
}

#[tokio::test]
async fn store_follows_promotion_in_cluster_with_fragmented_slots() {
    let mut servers = join_all((0..3).map(|_| start_cluster_server())).await;
    for (index, server) in (0..2).zip(&servers) {
        add_slots(server, ALL_SLOTS.filter(|slot| slot / 16 % 2 == index)).await;
    }
    join_cluster(&servers, servers[0].port).await;
    attach_replica(&servers[2], &servers[0]).await;
    let store = Store::cluster([servers[1].url()]).connect().await.unwrap();
    let keyed = store.keyed("a", "9/day".parse().unwrap()).unwrap();
    wait_until("all keys are served", async || are_all_keys_served(&keyed).await).await;

    servers[0].kill();
    for _ in 0..5 {
        assert!(!are_all_keys_served(&keyed).await);
        tokio::time::sleep(ms(120)).await;
    }
    servers[2].run::<()>("CLUSTER FAILOVER TAKEOVER").await;
    assert_within(secs(2), "all keys are served again", async || are_all_keys_served(&keyed).await).await;
}

#[tokio::test]
async fn store_finds_promoted_replica_when_only_seed_and_primary_is_frozen() {
    let servers = start_cluster(&[ALL_SLOTS, 0..0]).await;
    attach_replica(&servers[1], &servers[0]).await;
    wait_until("the primary lists its replica", async || {
        // A server lists only the replicas that have replicated a write.
        servers[0].run::<()>("INCR counter").await;
        let slot_map = servers[0].run::<redis::Value>("CLUSTER SLOTS").await;
        format!("{slot_map:?}").contains(&format!("int({})", servers[1].port))
    })
    .await;
    let store = Store::cluster([servers[0].url()]).connect().await.unwrap();
    let keyed = store.keyed("a", "9/day".parse().unwrap()).unwrap();
    servers[0].send_signal("STOP");
    servers[1].run::<()>("CLUSTER FAILOVER TAKEOVER").await;
    assert_within(secs(3), "all keys are served again", async || are_all_keys_served(&keyed).await).await;
}
