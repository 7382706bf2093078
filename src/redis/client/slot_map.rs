//! `SlotMap`, which maps the slot of each key to the server that owns it. It does no I/O.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;
use std::sync::Arc;

use redis::{Value, from_redis_value_ref};

use super::address::Address;

const SLOT_COUNT: u16 = 16_384;

#[derive(PartialEq)]
struct SlotRange {
    slots: RangeInclusive<u16>,
    owner: Address,
}

/// A primary or a replica of a cluster.
pub(super) struct ClusterServer {
    pub(super) address: Address,
    /// The hostname that the server announces in addition to its address.
    pub(super) hostname: Option<Arc<str>>,
}

/// Two maps are equal if they assign the same owners. The default is empty.
#[derive(Default)]
pub(super) struct SlotMap {
    /// In ascending order.
    ranges: Vec<SlotRange>,
    /// Each server once. It is empty unless a cluster reported this map.
    pub(super) cluster_servers: Vec<ClusterServer>,
}

impl PartialEq for SlotMap {
    fn eq(&self, other: &Self) -> bool {
        self.ranges == other.ranges
    }
}

impl SlotMap {
    pub(super) fn with_single_owner(owner: Address) -> Self {
        Self { ranges: vec![SlotRange { slots: 0..=SLOT_COUNT - 1, owner }], cluster_servers: Vec::new() }
    }

    /// Parses the reply to `CLUSTER SLOTS`, whose elements are `[first slot, last slot, primary, replica..]`.
    pub(super) fn parse(queried_address: &Address, reply: &Value) -> Self {
        let mut cluster_servers = Vec::new();
        let mut known_addresses = HashSet::new();
        let parse_range = |range: &Value| {
            let [first_slot, last_slot, servers @ ..] = range.as_sequence()? else { return None };
            let servers = Vec::from_iter(servers.iter().map(|server| parse_server(queried_address, server)));
            let owner = servers.first()?.as_ref()?.address.clone();
            let servers = servers.into_iter().flatten();
            cluster_servers.extend(servers.filter(|server| known_addresses.insert(server.address.clone())));
            let slots = from_redis_value_ref(first_slot).ok()?..=from_redis_value_ref(last_slot).ok()?;
            Some(SlotRange { slots, owner })
        };
        let mut ranges = Vec::from_iter(reply.as_sequence().into_iter().flatten().filter_map(parse_range));
        ranges.retain(|range| !range.slots.is_empty() && *range.slots.end() < SLOT_COUNT);
        ranges.sort_by_key(|range| *range.slots.end());
        Self { ranges, cluster_servers }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub(super) fn collect_owners(&self) -> HashSet<&Address> {
        self.ranges.iter().map(|range| &range.owner).collect()
    }

    /// Returns the owner of `key`. For an unassigned slot it returns another owner, which redirects or rejects the call.
    pub(super) fn find_owner(&self, key: &[u8]) -> Option<&Address> {
        let slot = if self.ranges.len() > 1 { compute_slot(key) } else { 0 };
        self.find_range(slot).or(self.ranges.last()).map(|range| &range.owner)
    }

    /// Returns the first range that ends at or after `slot`.
    fn find_range(&self, slot: u16) -> Option<&SlotRange> {
        self.ranges.get(self.ranges.partition_point(|range| *range.slots.end() < slot))
    }

    /// Selects, for each owner, the first of `keys` that is in one of its slots.
    pub(super) fn select_key_per_owner(&self, keys: impl Iterator<Item = String>) -> Vec<String> {
        let mut remaining_owners = self.collect_owners();
        let owner_count = remaining_owners.len();
        let has_new_owner = |key: &String| {
            let slot = compute_slot(key.as_bytes());
            self.find_range(slot)
                .is_some_and(|range| range.slots.contains(&slot) && remaining_owners.remove(&range.owner))
        };
        keys.filter(has_new_owner).take(owner_count).collect()
    }
}

/// Parses `[endpoint, port, ID, metadata]`. Redis 6 sends no metadata.
fn parse_server(queried_address: &Address, server: &Value) -> Option<ClusterServer> {
    let [endpoint, port, other_fields @ ..] = server.as_sequence()? else { return None };
    let endpoint = from_redis_value_ref::<Option<String>>(endpoint).ok()?.unwrap_or_default();
    let port = from_redis_value_ref(port).ok()?;
    let metadata: HashMap<String, Value> =
        other_fields.get(1).and_then(|metadata| from_redis_value_ref(metadata).ok()).unwrap_or_default();
    let get_metadata = |name| from_redis_value_ref::<String>(metadata.get(name)?).ok();
    let address = queried_address
        .resolve_reported(&endpoint, port)
        .or_else(|| queried_address.resolve_reported(&get_metadata("ip")?, port))?;
    Some(ClusterServer { address, hostname: get_metadata("hostname").map(Into::into) })
}

/// Hashes the text in the first pair of braces, or the whole key if that text is missing or empty.
fn compute_slot(key: &[u8]) -> u16 {
    let after_brace = key.splitn(2, |&byte| byte == b'{').nth(1).unwrap_or_default();
    let hashed_bytes = match after_brace.iter().position(|&byte| byte == b'}') {
        Some(tag_length) if tag_length > 0 => &after_brace[..tag_length],
        _ => key,
    };
    crc16::State::<crc16::XMODEM>::calculate(hashed_bytes) % SLOT_COUNT
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_range(slot: i64, endpoint: Value, metadata: &[&str]) -> Value {
        let metadata = Value::Array(metadata.iter().map(|&text| Value::BulkString(text.into())).collect());
        let server = Value::Array(vec![endpoint, Value::Int(slot), Value::Nil, metadata]);
        Value::Array(vec![Value::Int(slot), Value::Int(slot), server])
    }

    #[test]
    fn missing_endpoint_is_queried_host_and_unknown_endpoint_is_not() {
        let reply = Value::Array(vec![
            build_range(1, Value::Nil, &[]),
            build_range(2, Value::BulkString("".into()), &[]),
            build_range(3, Value::BulkString("?".into()), &["ip", "127.0.0.3"]),
            build_range(4, Value::BulkString("?".into()), &[]),
        ]);
        let slot_map = SlotMap::parse(&Address::Tcp { host: "127.0.0.1".into(), port: 9 }, &reply);
        let owners = Vec::from_iter(slot_map.ranges.iter().map(|range| range.owner.to_string()));
        assert_eq!(owners, ["127.0.0.1:1", "127.0.0.1:2", "127.0.0.3:3"]);

        let keys = slot_map.select_key_per_owner((0..1_000_000).map(|index| index.to_string()));
        let slots = HashSet::<_>::from_iter(keys.iter().map(|key| compute_slot(key.as_bytes())));
        assert_eq!(slots, [1, 2, 3].into());
    }
}
