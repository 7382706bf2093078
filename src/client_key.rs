//! [`ClientKey`], the client identifier that the HTTP layers, Redis and configuration overrides share.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::policy::ParseError;

// The lowest byte of a key is one of these tags. Redis keys and snapshots depend on their values.
const TEXT_TAG: u8 = 1;
const PAIR_TAG: u8 = 2;
const IPV4_TAG: u8 = 4;
const IPV6_NETWORK_TAG: u8 = 6;
const LOCAL_NAT64_TAG: u8 = 7;

/// A 16-byte client identifier, derived from an address or from text of any length.
///
/// Text is stored only as a hash, so a secret such as an API key never appears in a log, a response or a store. Create
/// a key to set the policy of one client, as in `keyed.set_key_policy(&ClientKey::of("premium-key"), policy)`. Text,
/// numbers and addresses also convert with `into`.
#[derive(Clone, Copy, PartialEq, Eq)]
// The low and the high 64 bits. Two integers stay in registers, whereas a byte array is copied through memory in parts.
pub struct ClientKey(u64, u64);

impl ClientKey {
    /// The key that is shared by all requests that have no key of their own.
    pub const MISSING: Self = Self(0, 0);

    /// Returns the key for `text`, such as a header value or a route.
    pub fn of(text: impl AsRef<[u8]>) -> Self {
        Self::from_hash_of(TEXT_TAG, text.as_ref())
    }

    /// Combines this key with `other`, as `KeyBy::and` does.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self::from_hash_of(PAIR_TAG, [self.to_bytes(), other.to_bytes()].as_flattened())
    }

    /// The maximum, and the default, number of leading bits that identify an IPv6 client.
    pub(crate) const MAX_IPV6_PREFIX_LEN: u8 = 64;

    #[inline(always)]
    pub(crate) fn from_ipv4(address: Ipv4Addr) -> Self {
        Self::from_tagged_bits(IPV4_TAG, address.to_bits().into())
    }

    /// Returns the key of the first address in the network of `address`. `prefix_len` must be in `1..=64`.
    pub(crate) fn from_ipv6(address: Ipv6Addr, prefix_len: u8) -> Self {
        match (extract_embedded_ipv4(address), address.segments()) {
            (Some(address), _) => Self::from_ipv4(address),
            // A local-use NAT64 address embeds an IPv4 address at an unknown offset. The client controls none of the
            // other bits, so the address is not truncated to a network.
            (None, [0x64, 0xff9b, 1, ..]) => Self::from_tagged_bits(LOCAL_NAT64_TAG, address.to_bits()),
            (None, _) => {
                let network_bits = address.to_bits() >> (128 - prefix_len);
                Self::from_tagged_bits(IPV6_NETWORK_TAG, network_bits << (64 - prefix_len))
            }
        }
    }

    /// Packs `tag` into the lowest byte, and the lowest 120 of `bits` above it.
    #[inline(always)]
    fn from_tagged_bits(tag: u8, bits: u128) -> Self {
        Self((bits << 8) as u64 | u64::from(tag), (bits >> 56) as u64)
    }

    #[inline(always)]
    fn to_bits(self) -> u128 {
        u128::from(self.1) << 64 | u128::from(self.0)
    }

    /// The little-endian bytes, from which the names of Redis keys are derived.
    pub(crate) fn to_bytes(self) -> [u8; 16] {
        self.to_bits().to_le_bytes()
    }

    /// Creates a key from 120 bits of the SHA-256 hash of `bytes`.
    fn from_hash_of(tag: u8, bytes: &[u8]) -> Self {
        let hash = Sha256::digest(bytes);
        Self::from_tagged_bits(tag, u128::from_le_bytes(std::array::from_fn(|index| hash[index])) >> 8)
    }
}

/// Returns the IPv4 address that is embedded in `address`, if its prefix belongs to a transition mechanism.
pub(crate) fn extract_embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let bits = address.to_bits();
    let embedded = match address.segments() {
        // IPv4-mapped, IPv4-translated (RFC 2765), and the NAT64 well-known prefix (RFC 6052).
        [0, 0, 0, 0, 0, 0xffff, ..] | [0, 0, 0, 0, 0xffff, 0, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => bits,
        // IPv4-compatible, but not `::1`.
        [0, 0, 0, 0, 0, 0, (1..), _] => bits,
        // The NAT64 local-use prefix (RFC 8215), used as a /96. With a shorter prefix, the last 24 bits are zero.
        [0x64, 0xff9b, 1, ..] if bits & 0xff_ffff != 0 => bits,
        // 6to4 (RFC 3056) assigns a whole /48 to each IPv4 address.
        [0x2002, ..] => bits >> 80,
        // All clients of a Teredo server share a /64. The client's address is stored inverted (RFC 4380).
        [0x2001, 0, ..] => !bits,
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(embedded as u32))
}

/// An IPv6 client is keyed by its /64, because it can use any address in that network. An IPv6 address that embeds an
/// IPv4 address, as with NAT64, 6to4 and Teredo, has the key of that IPv4 address.
impl From<IpAddr> for ClientKey {
    #[inline]
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::from_ipv4(address),
            IpAddr::V6(address) => Self::from_ipv6(address, Self::MAX_IPV6_PREFIX_LEN),
        }
    }
}

impl<T: AsRef<[u8]> + ?Sized> From<&T> for ClientKey {
    fn from(text: &T) -> Self {
        Self::of(text)
    }
}

impl From<String> for ClientKey {
    fn from(text: String) -> Self {
        Self::of(text)
    }
}

/// A number has the same key as its decimal text in a header or a configuration document.
impl From<u64> for ClientKey {
    fn from(id: u64) -> Self {
        Self::of(id.to_string())
    }
}

impl Hash for ClientKey {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u128(self.to_bits());
    }
}

/// Writes `key:` and the 16 bytes in hexadecimal, as a [`Snapshot`](crate::Snapshot) stores them. An address is not
/// hashed, so it can be recovered from the output.
impl fmt::Display for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "key:{:032x}", self.to_bits().swap_bytes())
    }
}

/// Parses the output of `Display`. To derive a key from a client's name, use [`of`](Self::of).
impl FromStr for ClientKey {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let digits = text.strip_prefix("key:").filter(|digits| digits.len() == 32);
        let bits = digits.and_then(|digits| u128::from_str_radix(digits, 16).ok()).map(u128::swap_bytes);
        let cause =
            "expected `key:` followed by 32 hexadecimal digits; for a client's name, use `ClientKey::of`";
        bits.map(|bits| Self(bits as u64, (bits >> 64) as u64))
            .ok_or_else(|| ParseError::invalid_client_key(cause))
    }
}

impl fmt::Debug for ClientKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClientKey(..)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_bytes_match_redis_format_1() {
        let parse_address_key = |text: &str| ClientKey::from(text.parse::<IpAddr>().unwrap());
        let text_key = ClientKey::of("ada");
        let ipv4_key = parse_address_key("192.0.2.1");
        let ipv6_key = parse_address_key("2001:db8:1:2::3");
        assert_eq!(
            [text_key, ipv4_key, ipv6_key, text_key.and(ipv4_key)]
                .map(|key| u128::from_be_bytes(key.to_bytes())),
            [
                0x01ee430d40bd57deeac186cd9790033d,
                0x04010200c00000000000000000000000,
                0x0602000100b80d012000000000000000,
                0x02008735bffecbef63b7bac491a3cd80
            ]
        );
    }
}
