//! The settings and the key count that all shards of a `Keyed` share.

use std::hash::BuildHasher;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use ahash::RandomState;

use crate::limiter::Limiter;
use crate::sys::{CachePadded, Clock};

pub(super) struct KeyedContext {
    pub(super) hasher: RandomState,
    pub(super) clock: Clock,
    pub(super) parent: Option<Limiter>,
    pub(super) max_keys: usize,
    /// The number of keys in all shards. It has its own cache line, because every new key writes to it.
    key_count: CachePadded<AtomicUsize>,
}

impl KeyedContext {
    pub(super) fn new(parent: Option<Limiter>, max_keys: usize) -> Self {
        let clock = parent.as_ref().map_or_else(Clock::new, |parent| parent.clock().clone());
        let hasher = create_hasher(clock.is_paused());
        Self { hasher, clock, parent, max_keys, key_count: CachePadded(0.into()) }
    }

    pub(super) fn key_count(&self) -> usize {
        self.key_count.0.load(Relaxed)
    }

    /// Increments the key count if it is below `max_keys`. Both variants contain the previous count.
    #[inline]
    pub(super) fn try_increment_key_count(&self) -> Result<usize, usize> {
        self.key_count.0.fetch_update(Relaxed, Relaxed, |count| (count < self.max_keys).then_some(count + 1))
    }

    /// Records that the number of keys in one shard has changed from `old_count` to `new_count`.
    #[inline]
    pub(super) fn adjust_key_count(&self, old_count: usize, new_count: usize) {
        if old_count != new_count {
            self.key_count.0.fetch_add(new_count.wrapping_sub(old_count), Relaxed);
        }
    }
}

/// Creates a hasher with random seeds, or with fixed seeds if `is_clock_paused`. Hashes determine the order of
/// sweeps and evictions, which must be reproducible under virtual time.
fn create_hasher(is_clock_paused: bool) -> RandomState {
    let random_state = std::hash::RandomState::new();
    let seeds = [0, 1, 2, 3].map(|index| if is_clock_paused { index } else { random_state.hash_one(index) });
    RandomState::with_seeds(seeds[0], seeds[1], seeds[2], seeds[3])
}
