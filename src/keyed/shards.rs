//! The array of shards, their locks, and the periodic sweep, which callers run in place of a background task.
//!
//! Lock order: a shard's lock is acquired before a limiter tree's. No waker runs while a shard is locked.

use std::hash::Hash;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use super::context::KeyedContext;
use super::cursor_table::HashedKey;
use super::shard::Shard;
use crate::limiter::Limiter;
use crate::policy::Policy;
use crate::sys::{CachePadded, DeferredWakes, MutexGuard, lock};
use crate::time::{NEVER, Nanos};

/// Each shard is swept once in this interval, provided that there are calls.
const SWEEP_INTERVAL: Nanos = 1_000_000_000;

/// A call stops sweeping further shards once the sum of `SweepResult::cost` reaches this value.
const MAX_SWEEP_COST_PER_CALL: usize = 4_096;

/// Returns the number of shards, a power of two up to 1,024.
///
/// Many shards make lock contention rare, and limit the growth of one table to a fraction of a millisecond. But a new
/// key can evict only from its own shard, so a low `max_keys` gets fewer shards, with at least 128 keys each.
fn compute_shard_count(max_keys: usize) -> usize {
    1 << (max_keys / 128).clamp(1, 256).max(max_keys / 8_192).min(1_024).ilog2()
}

/// Returns the middle bits of `hash`, which select the shard. The hash table uses the lowest and the highest bits.
#[inline(always)]
fn extract_shard_bits(hash: u64) -> usize {
    (hash >> 32) as usize
}

pub(super) struct Shards<K> {
    pub(super) context: KeyedContext,
    shards: Box<[CachePadded<Mutex<Shard<K>>>]>,
    next_sweep_at: AtomicU64,
    /// The index of the next shard to sweep, modulo the number of shards.
    next_sweep_index: AtomicUsize,
    /// Serializes policy changes, so that all shards end with the same policy.
    policy_change_lock: Mutex<()>,
}

/// A locked shard on which every operation is allowed, including insertions, removals and calls to limiters.
///
/// On drop, it reports the shard's key count, releases the lock, and then runs the deferred wakers. The field order
/// ensures the last two steps.
pub(super) struct ShardGuard<'a, K: Hash + Eq> {
    shard: MutexGuard<'a, Shard<K>>,
    _deferred_wakes: DeferredWakes,
    context: &'a KeyedContext,
}

impl<K: Hash + Eq> Shards<K> {
    pub(super) fn new(policy: &Policy, parent: Option<Limiter>, max_keys: usize) -> Self {
        let context = KeyedContext::new(parent, max_keys);
        let now = context.clock.now();
        let create_shard = |_| CachePadded(Mutex::new(Shard::new(policy.clone(), now)));
        Self {
            shards: (0..compute_shard_count(max_keys)).map(create_shard).collect(),
            next_sweep_at: AtomicU64::new(now),
            next_sweep_index: AtomicUsize::new(0),
            policy_change_lock: Mutex::new(()),
            context,
        }
    }

    pub(super) fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// Returns the index of the shard that stores `key`.
    pub(super) fn shard_index(&self, key: &K) -> usize {
        extract_shard_bits(self.context.hasher.hash_one(key)) % self.shard_count()
    }

    /// Locks the shard at `index`, modulo the number of shards, and advances its time to `now`.
    #[inline(always)]
    fn lock_shard(&self, index: usize, now: Nanos) -> MutexGuard<'_, Shard<K>> {
        // Poisoning is ignored. A panic in a key's `Hash` or `Eq` can lose keys, but the shard stays usable.
        let mut shard = lock(&self.shards[index & (self.shards.len() - 1)].0);
        if shard.entries.compact.uses_wall_clock() {
            let last_access_at = shard.entries.now;
            shard
                .entries
                .compact
                .set_wall_clock_offset(self.context.clock.wall_clock_offset(now), last_access_at);
        }
        shard.entries.now = shard.entries.now.max(now);
        shard
    }

    /// Runs the periodic sweep if it is due, and locks the shard of `key`.
    ///
    /// The caller must [upgrade](Self::upgrade_guard) the guard before it inserts or removes a key, or calls a limiter.
    #[inline(always)]
    pub(super) fn lock_key_fast<'k, Q: Hash + ?Sized>(
        &self,
        key: &'k Q,
        now: Nanos,
    ) -> (MutexGuard<'_, Shard<K>>, HashedKey<'k, Q>) {
        let hash = self.context.hasher.hash_one(key);
        if now >= self.next_sweep_at.load(Relaxed) {
            self.sweep_due_shards(now);
        }
        (self.lock_shard(extract_shard_bits(hash), now), HashedKey { key, hash })
    }

    /// Starts to defer this thread's wakers, and rebuilds the shard's compact table if it has expired.
    #[inline(always)]
    pub(super) fn upgrade_guard<'a>(&'a self, shard: MutexGuard<'a, Shard<K>>) -> ShardGuard<'a, K> {
        let mut guard = ShardGuard { shard, _deferred_wakes: DeferredWakes::new(), context: &self.context };
        if guard.entries.compact.has_expired(guard.entries.now) {
            guard.entries.rebuild_compact_table(&self.context);
        }
        guard
    }

    /// Runs the periodic sweep if it is due, and locks the shard of `key` for any operation.
    #[inline(always)]
    pub(super) fn lock_key<'k, Q: Hash + ?Sized>(&self, key: &'k Q) -> (ShardGuard<'_, K>, HashedKey<'k, Q>) {
        let (shard, hashed_key) = self.lock_key_fast(key, self.context.clock.now());
        (self.upgrade_guard(shard), hashed_key)
    }

    /// Locks an arbitrary shard, to read a setting that all shards share.
    pub(super) fn lock_any_shard(&self) -> ShardGuard<'_, K> {
        self.lock_key(&()).0
    }

    /// Returns an iterator that locks each shard as it yields it.
    pub(super) fn lock_each_shard(&self) -> impl Iterator<Item = ShardGuard<'_, K>> {
        (0..self.shards.len())
            .map(|index| self.upgrade_guard(self.lock_shard(index, self.context.clock.now())))
    }

    /// Sets the default policy of every shard, one shard at a time.
    pub(super) fn set_policy(&self, policy: &Policy) {
        // A waker can call `set_policy` too, so wakers must run after `policy_change_lock` is released.
        let _deferred_wakes = DeferredWakes::new();
        let _policy_change_guard = self.policy_change_lock.lock();
        for mut shard in self.lock_each_shard() {
            shard.entries.set_policy(&self.context, policy);
        }
    }

    /// Sweeps the shards whose sweep is due at `now`, up to [`MAX_SWEEP_COST_PER_CALL`].
    #[cold]
    fn sweep_due_shards(&self, now: Nanos) {
        let shard_interval = SWEEP_INTERVAL / self.shards.len() as u64;
        // A thread claims one sweep by advancing `next_sweep_at`. The backlog is limited to one `SWEEP_INTERVAL`.
        let advance_deadline = |sweep_at: Nanos| {
            let is_due = sweep_at <= now.min(NEVER - shard_interval);
            is_due.then(|| sweep_at.max(now.saturating_sub(SWEEP_INTERVAL)) + shard_interval)
        };
        let mut total_cost = 0;
        while total_cost < MAX_SWEEP_COST_PER_CALL {
            if self.next_sweep_at.fetch_update(Relaxed, Relaxed, advance_deadline).is_err() {
                break;
            }
            let index = self.next_sweep_index.fetch_add(1, Relaxed);
            let result = self.upgrade_guard(self.lock_shard(index, now)).entries.sweep_keys(&self.context);
            total_cost += result.cost;
            if result.should_continue {
                // Undo the claim, so that the same shard is due again.
                self.next_sweep_index.fetch_sub(1, Relaxed);
                self.next_sweep_at.fetch_sub(shard_interval, Relaxed);
            }
        }
    }
}

impl<K: Hash + Eq> Drop for ShardGuard<'_, K> {
    #[inline]
    fn drop(&mut self) {
        self.shard.entries.report_key_count(self.context);
    }
}

impl<K: Hash + Eq> Deref for ShardGuard<'_, K> {
    type Target = Shard<K>;

    fn deref(&self) -> &Shard<K> {
        &self.shard
    }
}

impl<K: Hash + Eq> DerefMut for ShardGuard<'_, K> {
    fn deref_mut(&mut self) -> &mut Shard<K> {
        &mut self.shard
    }
}
