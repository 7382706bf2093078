//! The keys of one shard: their insertion, materialization, compaction and eviction.
//!
//! A key starts *compact*, as a state in a table. It is *materialized* into a [`Limiter`] when it needs a waiter, a
//! handle, or its own policy or share. A sweep compacts it again once nothing requires the limiter, and removes a
//! compact key that is full.

use std::borrow::Borrow;
use std::hash::Hash;
use std::mem;

use super::compact_entry::MAX_DENIAL_COUNT;
use super::compact_table::CompactTable;
use super::context::KeyedContext;
use super::cursor_table::{CursorTable, HashedKey};
use super::state_table::{EVICTION_SAMPLE_SIZE, EvictionResult, MigratingEntry};
use crate::denied::DeniedKind;
use crate::limiter::{CompactedState, Limiter, RetentionReason};
use crate::meter::{Meter, RestoredState};
use crate::policy::Policy;
use crate::stats::Stats;
use crate::time::Nanos;

/// From this number of compact keys, each insertion sweeps [`INSERTION_SWEEP_SIZE`] others, so that a flood of new
/// keys removes its own expired entries. Below it, a few active keys would be removed and reinserted constantly.
const COMPACT_SWEEP_THRESHOLD: usize = 400;

/// The equivalent of [`COMPACT_SWEEP_THRESHOLD`] for materialized keys.
const MATERIALIZED_SWEEP_THRESHOLD: usize = 32;

/// The number of keys that an insertion sweeps.
const INSERTION_SWEEP_SIZE: usize = 2;

/// The maximum numbers of keys that one periodic sweep visits. They limit it to a fraction of a millisecond.
const MAX_COMPACT_SWEEP_SIZE: usize = 4_096;
const MAX_MATERIALIZED_SWEEP_SIZE: usize = 256;

/// The number of materialized keys that an eviction samples if there are too few compact keys for a sample.
const MATERIALIZED_SAMPLE_SIZE: usize = 128;

/// The result of an operation on a key.
pub(super) enum KeyLookup<T> {
    /// The key is compact or absent, and the shard has computed the result.
    Compact(T),
    /// The caller must perform the operation on this limiter, after it unlocks the shard.
    Materialized(Limiter),
}

struct MaterializedEntry {
    limiter: Limiter,
    /// The key's denial count at the time of materialization.
    denial_count: u8,
}

/// The state of one key, as a snapshot records it.
pub(super) struct KeyState<'a> {
    pub(super) policy: &'a Policy,
    pub(super) meter: &'a Meter,
    pub(super) paused_until: Nanos,
    pub(super) now: Nanos,
}

/// The result of a periodic sweep of one shard.
pub(super) struct SweepResult {
    /// The cost of the sweep, as the number of compact keys that take the same time to visit.
    pub(super) cost: usize,
    /// Whether keys remain unvisited, and the sweep removed over a quarter of those that it visited.
    pub(super) should_continue: bool,
}

// `repr(C)` keeps the fields that every call accesses at the start.
#[repr(C)]
pub(super) struct ShardEntries<K> {
    /// The latest time that the shard has observed. It never decreases.
    pub(super) now: Nanos,
    /// The burst of `policy`.
    pub(super) burst: u64,
    pub(super) compact: CompactTable<K>,
    materialized: CursorTable<K, MaterializedEntry>,
    /// This shard's contribution to [`KeyedContext::key_count`].
    reported_key_count: usize,
    /// See [`KeyedStats::overflowed`](crate::KeyedStats::overflowed).
    pub(super) overflow_count: u64,
    /// The default policy, for keys that have none of their own.
    pub(super) policy: Policy,
    /// The start of the first window.
    pub(super) origin: Nanos,
    /// The total statistics of the limiters that have been compacted or evicted.
    removed_limiter_stats: Stats,
}

impl<K: Hash + Eq> ShardEntries<K> {
    pub(super) fn new(policy: Policy, origin: Nanos) -> Self {
        Self {
            now: origin,
            burst: policy.burst(),
            compact: CompactTable::new(&policy, origin, origin),
            materialized: CursorTable::new(),
            reported_key_count: 0,
            overflow_count: 0,
            policy,
            origin,
            removed_limiter_stats: Stats::default(),
        }
    }

    #[inline]
    fn len(&self) -> usize {
        self.compact.len() + self.materialized.len()
    }

    /// Updates the key count in `context` with this shard's insertions and removals.
    #[inline]
    pub(super) fn report_key_count(&mut self, context: &KeyedContext) {
        let key_count = self.len();
        context.adjust_key_count(self.reported_key_count, key_count);
        self.reported_key_count = key_count;
    }

    /// Returns the limiters of the materialized keys.
    pub(super) fn limiters(&self) -> impl Iterator<Item = &Limiter> {
        self.materialized.values().map(|entry| &entry.limiter)
    }

    /// Adds the statistics of all current and removed limiters to `total`.
    pub(super) fn add_stats_to(&self, total: &mut Stats) {
        total.merge(&self.removed_limiter_stats);
        for limiter in self.limiters() {
            total.merge(&limiter.stats());
        }
    }

    /// Returns the key's limiter if the key is materialized.
    #[inline]
    pub(super) fn find_limiter<Q: Eq + ?Sized>(&mut self, hashed_key: &HashedKey<'_, Q>) -> Option<&Limiter>
    where
        K: Borrow<Q>,
    {
        self.materialized.get_mut(hashed_key).map(|entry| &entry.limiter)
    }

    /// Runs `query` on the compact table, and searches the materialized keys if it returns `None`.
    /// The result for an absent key is `Compact(None)`.
    #[inline]
    fn query_key<Q: Eq + ?Sized, T>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
        query: impl FnOnce(&mut CompactTable<K>) -> Option<T>,
    ) -> KeyLookup<Option<T>>
    where
        K: Borrow<Q>,
    {
        if let Some(result) = query(&mut self.compact) {
            return KeyLookup::Compact(Some(result));
        }
        match self.find_limiter(hashed_key) {
            Some(limiter) => KeyLookup::Materialized(limiter.clone()),
            None => KeyLookup::Compact(None),
        }
    }

    /// Returns the earliest time at which the key has `min(tokens, burst)`, or `Compact(None)` if it is absent.
    #[inline]
    pub(super) fn available_at<Q: Eq + ?Sized>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
    ) -> KeyLookup<Option<Nanos>>
    where
        K: Borrow<Q>,
    {
        let tokens = tokens.min(self.burst);
        let now = self.now;
        self.query_key(hashed_key, |compact| compact.available_at(hashed_key, tokens, now))
    }

    /// Returns the key's balance in whole tokens, or `Compact(None)` if it is absent.
    #[inline]
    pub(super) fn balance<Q: Eq + ?Sized>(&mut self, hashed_key: &HashedKey<'_, Q>) -> KeyLookup<Option<u64>>
    where
        K: Borrow<Q>,
    {
        let now = self.now;
        self.query_key(hashed_key, |compact| compact.balance(hashed_key, now))
    }

    /// Inserts an absent key as a compact key from which `tokens` are debited. Does nothing if keys have no state.
    #[inline]
    pub(super) fn insert_debited<Q: ToOwned<Owned = K> + ?Sized>(
        &mut self,
        context: &KeyedContext,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
    ) {
        if !matches!(self.compact, CompactTable::Stateless) {
            let key = hashed_key.key.to_owned();
            self.ensure_capacity(context);
            self.compact.insert_debited(key, hashed_key.hash, tokens, &context.hasher, self.now);
        }
    }

    /// Returns the key's limiter, and creates it first if the key is compact or absent.
    pub(super) fn materialize_key<Q>(
        &mut self,
        context: &KeyedContext,
        hashed_key: &HashedKey<'_, Q>,
    ) -> Limiter
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(limiter) = self.find_limiter(hashed_key) {
            return limiter.clone();
        }
        let migrating = match self.compact.remove(hashed_key) {
            Some(migrating) => migrating,
            None => {
                let key = hashed_key.key.to_owned();
                self.ensure_capacity(context);
                MigratingEntry { key, meter: self.create_full_meter(), denial_count: 0 }
            }
        };
        if self.materialized.len() >= MATERIALIZED_SWEEP_THRESHOLD {
            self.sweep_materialized::<INSERTION_SWEEP_SIZE>(context);
        }
        self.insert_materialized(context, migrating)
    }

    fn create_full_meter(&self) -> Meter {
        self.compact
            .create_full_meter(self.now)
            .unwrap_or_else(|| Meter::full(&self.policy, self.origin, self.now))
    }

    /// Creates a limiter from `migrating`, stores it, and returns a handle to it.
    fn insert_materialized(&mut self, context: &KeyedContext, migrating: MigratingEntry<K>) -> Limiter {
        let MigratingEntry { key, meter, denial_count } = migrating;
        let KeyedContext { parent, clock, hasher, .. } = context;
        let limiter =
            Limiter::for_key(parent.as_ref(), clock, self.policy.clone(), meter, self.origin, self.now);
        let hash = hasher.hash_one(&key);
        let entry = MaterializedEntry { limiter: limiter.clone(), denial_count };
        self.materialized.insert_unique(key, hash, entry, hasher);
        limiter
    }

    /// Calls `visit` for each key that is paused or not full.
    pub(super) fn for_each_used(&mut self, mut visit: impl FnMut(&K, KeyState<'_>)) {
        self.compact.for_each_used(self.now, |key, meter| {
            visit(key, KeyState { policy: &self.policy, meter, paused_until: 0, now: self.now });
        });
        for (key, entry) in self.materialized.iter_mut() {
            entry.limiter.visit_state(|state| {
                if !state.is_full || state.now < state.paused_until {
                    let key_state = KeyState {
                        policy: state.policy,
                        meter: state.meter,
                        paused_until: state.paused_until,
                        now: state.now,
                    };
                    visit(key, key_state);
                }
            });
        }
    }

    /// Replaces the state of `key` with `restored`. The key is materialized only if that state requires a limiter.
    pub(super) fn restore_key(
        &mut self,
        context: &KeyedContext,
        key: K,
        hash: u64,
        mut restored: RestoredState,
    ) {
        let hashed_key = HashedKey { key: &key, hash };
        if let Some(limiter) = self.find_limiter(&hashed_key) {
            limiter.apply_restored_state(restored);
            return;
        }
        let was_stored = self.compact.remove(&hashed_key).is_some();
        let is_paused = self.now < restored.paused_until;
        if !is_paused && restored.meter.balance(self.now) >= restored.policy.burst().into() {
            return;
        }
        if !was_stored {
            self.ensure_capacity(context);
        }
        restored.change_policy(&self.policy, self.now);
        if self.compact.uses_wall_clock() {
            restored.meter.set_wall_clock_offset(context.clock.wall_clock_offset(self.now), self.now);
        }
        if !is_paused && self.compact.can_store(&restored.meter, self.now) {
            self.compact
                .insert(MigratingEntry { key, meter: restored.meter, denial_count: 0 }, &context.hasher);
        } else {
            let migrating = MigratingEntry { key, meter: self.create_full_meter(), denial_count: 0 };
            self.insert_materialized(context, migrating).apply_restored_state(restored);
        }
    }

    /// Restores the key's full balance and clears its denial count.
    pub(super) fn reset_key<Q: Eq + ?Sized>(&mut self, hashed_key: &HashedKey<'_, Q>)
    where
        K: Borrow<Q>,
    {
        if let Some(entry) = self.materialized.get_mut(hashed_key) {
            entry.denial_count = 0;
            entry.limiter.reset();
        } else {
            self.compact.remove(hashed_key);
        }
    }

    /// Sets the default policy, and applies it to every key that has no policy of its own.
    pub(super) fn set_policy(&mut self, context: &KeyedContext, policy: &Policy) {
        if *policy == self.policy {
            return;
        }
        for limiter in self.limiters() {
            limiter.apply_common_policy(policy);
        }
        self.burst = policy.burst();
        self.policy = policy.clone();
        self.rebuild_compact_table(context);
    }

    /// Moves the compact keys to a new table for the current `policy` and `origin`, and converts each state as a
    /// limiter's policy change would. A key whose state does not fit in the new table is materialized.
    #[cold]
    pub(super) fn rebuild_compact_table(&mut self, context: &KeyedContext) {
        let Self { origin, now, .. } = *self;
        let offset = context.clock.wall_clock_offset(now);
        let old_table = mem::replace(&mut self.compact, CompactTable::new(&self.policy, origin, now));
        self.compact.set_wall_clock_offset(offset, now);
        old_table.drain_used(now, |mut migrating| {
            migrating.meter.change_policy(&self.policy, origin, now);
            migrating.meter.set_wall_clock_offset(offset, now);
            if self.compact.can_store(&migrating.meter, now) {
                self.compact.insert(migrating, &context.hasher);
            } else {
                self.insert_materialized(context, migrating);
            }
        });
    }

    /// Prepares for the insertion of one key. Evicts one key at `max_keys`, and two above it.
    #[inline]
    fn ensure_capacity(&mut self, context: &KeyedContext) {
        match context.try_increment_key_count() {
            Ok(_) => {
                self.reported_key_count += 1;
                if self.compact.len() >= COMPACT_SWEEP_THRESHOLD {
                    self.compact.sweep_batch::<INSERTION_SWEEP_SIZE>(self.now);
                }
            }
            Err(key_count) => {
                let result = self.evict_key(context);
                self.overflow_count += u64::from(result != Some(EvictionResult::Freed));
                if key_count > context.max_keys {
                    self.evict_key(context);
                }
            }
        }
    }

    /// Removes a key. Returns `None` if every sampled key is in use.
    #[inline]
    fn evict_key(&mut self, context: &KeyedContext) -> Option<EvictionResult> {
        if self.materialized.len() == 0 {
            self.compact.evict_key(self.now)
        } else {
            self.evict_from_either_table(context)
        }
    }

    #[inline(never)]
    fn evict_from_either_table(&mut self, context: &KeyedContext) -> Option<EvictionResult> {
        let initial_key_count = self.len();
        // Compact some materialized keys first, so that they are ranked with the other compact keys.
        let evictable_index = if self.compact.len() < EVICTION_SAMPLE_SIZE {
            self.sweep_materialized::<MATERIALIZED_SAMPLE_SIZE>(context)
        } else {
            self.sweep_materialized::<EVICTION_SAMPLE_SIZE>(context)
        };
        if self.len() < initial_key_count {
            return Some(EvictionResult::Freed);
        }
        // If materialized keys left capacity for only one or two compact keys, those would keep evicting each other
        // and never be limited.
        let protects_compact_keys =
            self.compact.len() < EVICTION_SAMPLE_SIZE && self.materialized.len() >= EVICTION_SAMPLE_SIZE;
        if !protects_compact_keys {
            if let Some(result) = self.compact.evict_key(self.now) {
                return Some(result);
            }
        }
        let (_, entry) = self.materialized.remove_at(evictable_index?)?;
        self.removed_limiter_stats.merge(&entry.limiter.stats());
        Some(EvictionResult::Evicted)
    }

    /// Advances the cursor over `N` materialized keys, and compacts those that no longer need a limiter. Returns the
    /// index of a visited key that is not in use but cannot be compacted, which the caller may evict.
    fn sweep_materialized<const N: usize>(&mut self, context: &KeyedContext) -> Option<usize> {
        let mut evictable_index = None;
        for index in self.materialized.advance_cursor::<N>() {
            let limiter = &mut self.materialized.value_mut(index)?.limiter;
            match limiter.try_compact(|meter, now| self.compact.can_store(meter, now)) {
                Ok(compacted) => {
                    let (key, MaterializedEntry { denial_count, .. }) = self.materialized.remove_at(index)?;
                    self.insert_compacted(context, key, denial_count, compacted);
                }
                Err(RetentionReason::NotCompactable) => evictable_index = Some(index),
                Err(RetentionReason::InUse) => {}
            }
        }
        evictable_index
    }

    /// Stores the state of a compacted limiter as a compact key, unless it is full. Each exhaustion of the limiter
    /// adds to `previous_denial_count`, and a key in debt gets the maximum count.
    fn insert_compacted(
        &mut self,
        context: &KeyedContext,
        key: K,
        previous_denial_count: u8,
        compacted: CompactedState,
    ) {
        let CompactedState { meter, stats, now } = compacted;
        self.now = self.now.max(now);
        self.removed_limiter_stats.merge(&stats);
        let balance = meter.balance(self.now);
        if balance >= self.burst.into() {
            return;
        }
        let denial_count = if balance < 0 {
            MAX_DENIAL_COUNT
        } else {
            let exhaustion_count = stats.ran_dry.max(stats.refusals_of(DeniedKind::Exhausted));
            exhaustion_count.saturating_add(previous_denial_count.into()).min(MAX_DENIAL_COUNT.into()) as u8
        };
        self.compact.insert(MigratingEntry { key, meter, denial_count }, &context.hasher);
    }

    /// Runs this shard's periodic sweep: compacts materialized keys, removes full keys and releases unused memory.
    pub(super) fn sweep_keys(&mut self, context: &KeyedContext) -> SweepResult {
        let materialized_count = self.materialized.len();
        let compact_sweep_size = self.compact.len().min(MAX_COMPACT_SWEEP_SIZE);
        self.sweep_materialized::<MAX_MATERIALIZED_SWEEP_SIZE>(context);
        self.materialized.shrink_if_sparse(&context.hasher);
        // This count includes the keys that were just compacted.
        let compact_count = self.compact.len();
        self.compact.sweep_and_shrink(compact_sweep_size, &context.hasher, self.now);

        let needs_another_sweep = |old_count: usize, new_count: usize, max_sweep_size: usize| {
            old_count > max_sweep_size && old_count - new_count > max_sweep_size / 4
        };
        let materialized_key_cost = MAX_COMPACT_SWEEP_SIZE / MAX_MATERIALIZED_SWEEP_SIZE;
        SweepResult {
            cost: compact_sweep_size
                + materialized_count.min(MAX_MATERIALIZED_SWEEP_SIZE) * materialized_key_cost,
            should_continue: needs_another_sweep(
                materialized_count,
                self.materialized.len(),
                MAX_MATERIALIZED_SWEEP_SIZE,
            ) || needs_another_sweep(
                compact_count,
                self.compact.len(),
                MAX_COMPACT_SWEEP_SIZE,
            ),
        }
    }
}
