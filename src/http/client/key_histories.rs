//! The table of response histories for a layer that has one limit per key.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use super::response_history::ResponseHistory;
use crate::sys::lock;

/// If the table has more keys than this, a sweep also discards the denial counts of keys with no request in flight.
const MAX_KEY_COUNT: usize = 10_000;

/// It does not implement `Debug`, because a key may be a secret.
pub(super) struct KeyHistories<K> {
    by_key: HashMap<K, Arc<Mutex<ResponseHistory>>>,
    /// A lookup sweeps the table if it has more entries than this.
    sweep_threshold: usize,
}

impl<K: Hash + Eq> KeyHistories<K> {
    pub(super) fn new() -> Self {
        Self { by_key: HashMap::new(), sweep_threshold: 0 }
    }

    pub(super) fn get_or_insert(&mut self, key: K) -> Arc<Mutex<ResponseHistory>> {
        if self.by_key.len() > self.sweep_threshold {
            self.sweep_idle_keys();
        }
        Arc::clone(self.by_key.entry(key).or_default())
    }

    /// Removes the keys that have no request in flight and no backoff to retain.
    fn sweep_idle_keys(&mut self) {
        let has_capacity = self.by_key.len() <= MAX_KEY_COUNT;
        self.by_key.retain(|_, history| {
            let is_in_flight = Arc::strong_count(history) > 1;
            is_in_flight || (has_capacity && lock(history).is_backing_off())
        });
        // Doubling the threshold amortizes a sweep to constant time per lookup.
        self.sweep_threshold = 2 * self.by_key.len() + 16;
    }
}
