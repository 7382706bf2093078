//! A hash map for Redis keys, which are long enough for SipHash to dominate a look-up.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, LazyLock};

pub(super) type KeyMap<V> = HashMap<Arc<[u8]>, V, ahash::RandomState>;

/// Seeded by the operating system, because a client can influence its key.
static HASHER: LazyLock<ahash::RandomState> = LazyLock::new(|| {
    let random_state = std::hash::RandomState::new();
    let seeds = [0, 1, 2, 3].map(|index: u8| random_state.hash_one(index));
    ahash::RandomState::with_seeds(seeds[0], seeds[1], seeds[2], seeds[3])
});

pub(super) fn create_key_map<V>(capacity: usize) -> KeyMap<V> {
    KeyMap::with_capacity_and_hasher(capacity, HASHER.clone())
}
