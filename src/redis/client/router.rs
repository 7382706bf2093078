//! `Router`, which maps keys to servers and keeps that map current by querying the Sentinels or the cluster.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::address::Address;
use super::connector::{Connector, SentinelCredentials};
use super::discovery::{fetch_primary, fetch_slot_map};
use super::failure::Failure;
use super::server::{RECONNECT_DELAY, ServerHandle};
use super::slot_map::SlotMap;
use crate::sys::lock;

/// The Sentinels are polled, because the old primary accepts writes for seconds after a failover and no call fails.
const SENTINEL_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// The timeout of each query of a background refresh.
const REFRESH_TIMEOUT: Duration = Duration::from_millis(500);

/// How many servers of a cluster are queried concurrently, so that two can outvote a stale or unreachable one.
const CONCURRENT_QUERY_COUNT: usize = 3;

#[derive(Debug)]
pub(crate) enum Topology {
    Server,
    Sentinel { service: String, credentials: Option<SentinelCredentials> },
    Cluster,
}

pub(super) struct Router {
    topology: Topology,
    sentinels: Vec<Arc<ServerHandle>>,
    pub(super) connector: Connector,
    pub(super) runtime: Handle,
    /// Whether the keys of one script call must be in one slot. It is also set when a single server turns out to
    /// belong to a cluster.
    pub(super) is_sharded: AtomicBool,
    table: Mutex<RoutingTable>,
    refresh_requested: Arc<Notify>,
}

#[derive(Default)]
struct RoutingTable {
    /// Empty until the topology is discovered.
    slot_map: Arc<SlotMap>,
    servers: HashMap<Address, Arc<ServerHandle>>,
    /// The index, among a cluster's servers, of the first one that the next refresh queries.
    next_query_index: usize,
}

impl Router {
    pub(super) fn new(topology: Topology, connector: Connector) -> Arc<Self> {
        let seeds = &connector.seeds;
        let runtime = Handle::current();
        let mut table = RoutingTable::default();
        let mut sentinels = Vec::new();
        match &topology {
            Topology::Server => table.slot_map = SlotMap::with_single_owner(seeds[0].clone()).into(),
            Topology::Sentinel { credentials, .. } => {
                for seed in seeds.iter() {
                    sentinels.push(ServerHandle::new(
                        seed.clone(),
                        connector.to_sentinel_connector(credentials.as_ref()),
                        runtime.clone(),
                    ));
                }
            }
            Topology::Cluster => {}
        }
        let router = Arc::new(Self {
            is_sharded: matches!(topology, Topology::Cluster).into(),
            topology,
            sentinels,
            connector,
            runtime,
            table: table.into(),
            refresh_requested: Arc::default(),
        });
        tokio::spawn(run_refresh_loop(Arc::downgrade(&router), Arc::clone(&router.refresh_requested)));
        router
    }

    /// Returns the address of the server that owns `key`, or `None` before the topology is discovered.
    pub(super) fn find_owner(&self, key: &[u8]) -> Option<Address> {
        lock(&self.table).slot_map.find_owner(key).cloned()
    }

    pub(super) fn slot_map(&self) -> Arc<SlotMap> {
        Arc::clone(&lock(&self.table).slot_map)
    }

    /// Returns the shared connection to `address`.
    pub(super) fn get_or_create_server(&self, address: Address) -> Arc<ServerHandle> {
        let create_server = |address: &Address| {
            ServerHandle::new(address.clone(), self.connector.clone(), self.runtime.clone())
        };
        Arc::clone(lock(&self.table).servers.entry(address).or_insert_with_key(create_server))
    }

    /// Returns the address of the server that owns `key`, and first discovers the topology if necessary.
    pub(super) async fn resolve_owner(&self, key: &[u8], timeout: Duration) -> Result<Address, Failure> {
        loop {
            match self.find_owner(key) {
                Some(address) => return Ok(address),
                None => self.refresh_topology(timeout).await?,
            }
        }
    }

    /// Schedules a background refresh. Call it after a failure or a `MOVED` redirect, which may indicate a new owner.
    pub(super) fn request_topology_refresh(&self) {
        if self.is_sharded.load(Relaxed) || !self.sentinels.is_empty() {
            self.refresh_requested.notify_one();
        }
    }

    /// Fetches the slot map, connects to its owners, and drops the servers that are neither in it nor seeds.
    pub(super) async fn refresh_topology(&self, timeout: Duration) -> Result<(), Failure> {
        let slot_map = match &self.topology {
            Topology::Sentinel { service, .. } => {
                let get_server = |address| self.get_or_create_server(address);
                let primary =
                    fetch_primary(&self.sentinels, service, self.find_owner(b""), get_server, timeout);
                SlotMap::with_single_owner(primary.await?)
            }
            _ if self.is_sharded.load(Relaxed) => {
                fetch_slot_map(&self.select_servers_to_query(), &self.slot_map(), timeout).await?
            }
            _ => return Ok(()),
        };
        let mut addresses = slot_map.collect_owners();
        for server in &slot_map.cluster_servers {
            self.get_or_create_server(server.address.clone()).set_hostname(server.hostname.clone());
        }
        for &owner in &addresses {
            self.get_or_create_server(owner.clone()).start_connecting();
        }
        addresses.extend(self.iterate_cluster_addresses(&slot_map));
        let mut table = lock(&self.table);
        table.servers.retain(|address, _| addresses.contains(address));
        table.slot_map = slot_map.into();
        Ok(())
    }

    /// Yields the seeds, and then the primaries and replicas of `slot_map`, which may repeat them.
    fn iterate_cluster_addresses<'a>(&'a self, slot_map: &'a SlotMap) -> impl Iterator<Item = &'a Address> {
        self.connector.seeds.iter().chain(slot_map.cluster_servers.iter().map(|server| &server.address))
    }

    /// Selects every seed until a slot map is known, and afterwards a rotating subset of all servers.
    fn select_servers_to_query(&self) -> Vec<Arc<ServerHandle>> {
        let slot_map = self.slot_map();
        let mut known_addresses = HashSet::new();
        let mut addresses = Vec::from_iter(self.iterate_cluster_addresses(&slot_map));
        addresses.retain(|&address| known_addresses.insert(address));
        if !slot_map.is_empty() {
            let mut table = lock(&self.table);
            let first_index = table.next_query_index % addresses.len();
            table.next_query_index = first_index + CONCURRENT_QUERY_COUNT;
            addresses.rotate_left(first_index);
            addresses.truncate(CONCURRENT_QUERY_COUNT);
        }
        addresses.into_iter().map(|address| self.get_or_create_server(address.clone())).collect()
    }
}

impl Drop for Router {
    fn drop(&mut self) {
        // Wake the refresh loop so that it exits.
        self.refresh_requested.notify_one();
    }
}

/// Refreshes the topology on request, and periodically if there are Sentinels, until the router is dropped.
async fn run_refresh_loop(router: Weak<Router>, refresh_requested: Arc<Notify>) {
    while let Some(has_sentinels) = router.upgrade().map(|router| !router.sentinels.is_empty()) {
        let poll_interval = if has_sentinels { SENTINEL_POLL_INTERVAL } else { Duration::MAX };
        _ = tokio::time::timeout(poll_interval, refresh_requested.notified()).await;
        if let Some(router) = router.upgrade() {
            // A failed refresh keeps the previous slot map. Only a failed script call reports an outage.
            _ = router.refresh_topology(REFRESH_TIMEOUT).await;
        }
        sleep(RECONNECT_DELAY).await;
    }
}
