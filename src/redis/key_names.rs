//! The names of Redis keys. docs/redis-format.md specifies the format.
//!
//! Redis computes a key's cluster slot from its hash tag, the text in the first pair of braces. User input cannot
//! change the hash tag, because names are percent-encoded and client keys are hashed.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sha2::{Digest, Sha256};

use crate::client_key::ClientKey;

/// The number of hash tags over which a keyed limit is distributed. It is small so that concurrent calls often
/// share a slot, and therefore a batch.
const PARTITION_COUNT: u8 = 64;

const ESCAPED_BYTES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

pub(super) fn escape_name(name: &str) -> String {
    utf8_percent_encode(name, ESCAPED_BYTES).to_string()
}

/// The escaped components of one limit's keys.
#[derive(Clone, Debug)]
pub(super) struct KeyNames {
    pub(super) prefix: String,
    pub(super) group: Option<String>,
    pub(super) name: String,
}

impl KeyNames {
    /// Formats `PREFIX:{TAG}:NAME`. In a group all keys have the same tag, so `partition` is ignored.
    fn format_stem(&self, partition: Option<u8>) -> Vec<u8> {
        let mut key = Vec::with_capacity(self.prefix.len() + 2 * self.name.len() + 48);
        key.extend_from_slice(self.prefix.as_bytes());
        if let Some(group) = &self.group {
            key.extend_from_slice(b":{g=");
            key.extend_from_slice(group.as_bytes());
        } else {
            key.extend_from_slice(b":{n=");
            key.extend_from_slice(self.name.as_bytes());
            if let Some(partition) = partition {
                key.extend([b'/', b'0' + partition / 10, b'0' + partition % 10]);
            }
        }
        key.extend_from_slice(b"}:");
        key.extend_from_slice(self.name.as_bytes());
        key
    }

    /// The key of an exact limit that is not keyed.
    pub(super) fn single_limit_key(&self) -> Vec<u8> {
        [&self.format_stem(None), &b":s"[..]].concat()
    }

    /// The key of the share list that versions 0.1 and 0.2 store for a lease.
    pub(super) fn legacy_share_list_key(&self) -> Vec<u8> {
        [&self.format_stem(None), &b":l"[..]].concat()
    }

    /// The key of a lease's ledger.
    pub(super) fn ledger_key(&self) -> Vec<u8> {
        [&self.format_stem(None), &b":m"[..]].concat()
    }

    /// The key of one client of a keyed limit. It contains only a hash of `client_key`, which may be a secret.
    pub(super) fn keyed_limit_key(&self, client_key: ClientKey) -> Vec<u8> {
        let hash = Sha256::digest(client_key.to_bytes());
        let mut key = self.format_stem(Some(hash[0] % PARTITION_COUNT));
        key.extend_from_slice(b":k:");
        key.extend(
            hash[..16]
                .iter()
                .flat_map(|byte| [byte >> 4, byte & 15])
                .map(|digit| b"0123456789abcdef"[usize::from(digit)]),
        );
        key
    }
}

/// Returns `key` up to and including the end of its hash tag. Keys with equal results are in the same slot.
pub(super) fn extract_slot_prefix(key: &[u8]) -> &[u8] {
    key.split_inclusive(|&byte| byte == b'}').next().unwrap_or(key)
}

/// Returns the key of a sliding log's sorted set, which is in the same slot as `state_key`.
///
/// It cannot collide with another key: those have a colon after the hash tag, and `signature` contains none.
pub(super) fn format_log_key(state_key: &[u8], signature: &str) -> Vec<u8> {
    let slot_prefix = extract_slot_prefix(state_key);
    [slot_prefix, signature.as_bytes(), &state_key[slot_prefix.len()..]].concat()
}
