//! Resolves the address of a client that connects through trusted proxies.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use http::HeaderMap;
use ipnet::{IpNet, Ipv4Net};
use tokio::time::Instant;

use super::forwarded::{Forwarding, ForwardingHeader, Hop};

/// The minimum interval between two warnings about an invalid header.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// The proxies whose forwarding header is trusted.
#[derive(Debug)]
pub(super) struct TrustedProxies {
    header: ForwardingHeader,
    networks: Vec<IpNet>,
    pub(super) trusts_unix_sockets: bool,
    invalid_header_count: AtomicU64,
    last_warning_at: Mutex<Option<Instant>>,
}

impl TrustedProxies {
    pub(super) fn new(header: Forwarding, networks: impl IntoIterator<Item = IpNet>) -> Self {
        Self {
            header: header.into(),
            networks: networks.into_iter().map(canonicalize_network).collect(),
            trusts_unix_sockets: false,
            invalid_header_count: 0.into(),
            last_warning_at: None.into(),
        }
    }

    pub(super) fn invalid_header_count(&self) -> u64 {
        self.invalid_header_count.load(Relaxed)
    }

    #[inline(always)]
    fn is_trusted(&self, hop: Hop) -> bool {
        match hop {
            Hop::V4(bits) => self.networks.iter().any(
                |network| matches!(network, IpNet::V4(network) if network.contains(&Ipv4Addr::from(bits))),
            ),
            Hop::V6(bits) => self.networks.iter().any(
                |network| matches!(network, IpNet::V6(network) if network.contains(&Ipv6Addr::from(bits))),
            ),
            Hop::UnixSocket => self.trusts_unix_sockets,
        }
    }

    /// Returns the nearest hop that is not trusted, or the farthest hop if all are trusted.
    ///
    /// Entries are parsed from right to left, so only those that a trusted proxy wrote are parsed. If a trusted proxy
    /// wrote no address, the result is that proxy.
    #[inline(always)]
    pub(super) fn resolve_client(&self, peer: Hop, headers: &HeaderMap) -> Hop {
        if !self.is_trusted(peer) {
            return peer;
        }
        let mut trusted_hop = peer;
        let mut trusted_entry: &[u8] = &[];
        for entry in self.header.iter_entries_reversed(headers) {
            match self.header.parse_entry(entry) {
                Some(hop) if self.is_trusted(hop) => {
                    trusted_hop = hop;
                    trusted_entry = entry;
                }
                None | Some(Hop::UnixSocket) => {
                    self.record_invalid_header(trusted_hop, entry);
                    return trusted_hop;
                }
                Some(hop) => return hop,
            }
        }
        if trusted_entry.is_empty() || matches!(trusted_hop, Hop::UnixSocket) {
            self.record_invalid_header(trusted_hop, trusted_entry);
        }
        trusted_hop
    }

    /// Counts a request in which `proxy` supplied no client address, and logs it unless a warning was logged within
    /// [`WARNING_INTERVAL`]. The warning omits the text of `entry`, which may contain a secret.
    #[cold]
    fn record_invalid_header(&self, proxy: Hop, entry: &[u8]) {
        let total_count = self.invalid_header_count.fetch_add(1, Relaxed) + 1;
        // If another thread holds the lock, that thread logs any warning that is due.
        let Ok(mut last_warning_at) = self.last_warning_at.try_lock() else { return };
        if last_warning_at.is_some_and(|warned_at| warned_at.elapsed() < WARNING_INTERVAL) {
            return;
        }
        *last_warning_at = Some(Instant::now());
        drop(last_warning_at);
        tracing::warn!(
            %proxy,
            header = %self.header.name,
            entry_len = entry.len(),
            so_far = total_count,
            "a trusted proxy's header is missing or contains no address, so its clients share one limit"
        );
    }
}

/// Converts a network of IPv4-mapped addresses, as a dual-stack listener reports them, to the IPv4 network.
fn canonicalize_network(network: IpNet) -> IpNet {
    let IpNet::V6(ipv6_network) = network else { return network };
    let Some(address) = ipv6_network.addr().to_ipv4_mapped() else { return network };
    let Some(prefix_len) = ipv6_network.prefix_len().checked_sub(96) else { return network };
    Ipv4Net::new(address, prefix_len).map_or(network, IpNet::V4)
}
