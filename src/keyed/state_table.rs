//! A table of compact keys under one algorithm, with its eviction policy.
//!
//! Each denial increments a key's denial count. An eviction samples some keys, and removes the one with the lowest
//! denial count and then the lowest usage. If every sampled key has a denial, each count in the sample is
//! decremented, so that old denials lose their effect.

use std::borrow::Borrow;
use std::hash::Hash;

use ahash::RandomState;

use super::compact_entry::CompactEntry;
use super::cursor_table::{CursorTable, HashedKey};
use crate::denied::{Denied, DeniedKind};
use crate::meter::{Algorithm, CompactState, Meter};
use crate::time::Nanos;

/// The number of keys in one eviction sample.
pub(super) const EVICTION_SAMPLE_SIZE: usize = 8;

/// The maximum number of samples in one eviction, which continues while every sampled key has a denial. If half of
/// all keys have denials, one eviction in four billion removes such a key.
const MAX_SAMPLE_COUNT: usize = 4;

/// A key in transit between two tables.
pub(super) struct MigratingEntry<K> {
    pub(super) key: K,
    pub(super) meter: Meter,
    pub(super) denial_count: u8,
}

impl<K> MigratingEntry<K> {
    fn from_entry<E: CompactEntry>(key: K, entry: E, params: &EntryParams<E>) -> Self {
        Self { key, denial_count: entry.denial_count(), meter: entry.into_state().into_meter(params) }
    }
}

/// The kind of key that an eviction removed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum EvictionResult {
    /// The key was full, so no state was lost.
    Freed,
    /// The key was not full, so its usage was lost.
    Evicted,
}

/// A sampled key.
#[derive(Clone, Copy)]
struct EvictionCandidate {
    /// The denial count in the high 64 bits and the usage rank in the low 64 bits. The lowest rank is evicted.
    rank: u128,
    index: usize,
}

impl EvictionCandidate {
    /// Ranks above every key, and counts as having denials.
    const NONE: Self = Self { rank: u128::MAX, index: 0 };

    #[inline]
    fn new(index: usize, denial_count: u8, usage_rank: u64) -> Self {
        Self { rank: u128::from(denial_count) << u64::BITS | u128::from(usage_rank), index }
    }

    #[inline]
    fn has_denials(self) -> bool {
        self.rank >> u64::BITS > 0
    }
}

type EntryParams<E> = <<E as CompactEntry>::State as Algorithm>::Params;

/// The states of compact keys, and the parameters that they share.
pub(super) struct StateTable<K, E: CompactEntry> {
    pub(super) entries: CursorTable<K, E>,
    pub(super) params: EntryParams<E>,
}

impl<K, E: CompactEntry> StateTable<K, E> {
    pub(super) fn new(params: EntryParams<E>) -> Self {
        Self { entries: CursorTable::new(), params }
    }
}

impl<K: Hash, E: CompactEntry> StateTable<K, E> {
    /// Debits `tokens`, which must not exceed the burst, or records a denial. Returns `None` if the key is absent.
    #[inline(always)]
    pub(super) fn try_debit<Q>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
        now: Nanos,
    ) -> Option<Result<(), Denied>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let entry = self.entries.get_mut(hashed_key)?;
        if entry.state_mut().try_debit(&self.params, tokens, tokens, now) {
            return Some(Ok(()));
        }
        entry.record_denial();
        let available_at = entry.state_mut().available_at(&self.params, tokens, now);
        Some(Err(Denied::new(DeniedKind::Exhausted, available_at, now)))
    }

    /// Inserts an absent key with a full state minus `tokens`, which must not exceed the burst.
    #[inline]
    pub(super) fn insert_debited(
        &mut self,
        key: K,
        hash: u64,
        tokens: u64,
        hasher: &RandomState,
        now: Nanos,
    ) {
        let mut state = E::State::full(&self.params, now);
        state.try_debit(&self.params, tokens, tokens, now);
        self.entries.insert_unique(key, hash, E::new(state, 0), hasher);
    }

    /// See [`CompactState::can_represent`].
    pub(super) fn can_store(&self, meter: &Meter) -> bool {
        E::State::can_represent(meter, &self.params)
    }

    /// Inserts an absent key. [`can_store`](Self::can_store) must hold for its meter, or the key is dropped.
    pub(super) fn insert(&mut self, migrating: MigratingEntry<K>, hasher: &RandomState) {
        let MigratingEntry { key, meter, denial_count } = migrating;
        if let Some(state) = E::State::from_meter(meter, &self.params) {
            let hash = hasher.hash_one(&key);
            self.entries.insert_unique(key, hash, E::new(state, denial_count), hasher);
        }
    }

    pub(super) fn remove<Q: Eq + ?Sized>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
    ) -> Option<MigratingEntry<K>>
    where
        K: Borrow<Q>,
    {
        let (key, entry) = self.entries.remove(hashed_key)?;
        Some(MigratingEntry::from_entry(key, entry, &self.params))
    }

    pub(super) fn create_full_meter(&self, now: Nanos) -> Meter {
        E::State::full(&self.params, now).into_meter(&self.params)
    }

    /// Calls `visit` for each key that is not full.
    pub(super) fn for_each_used(&mut self, now: Nanos, mut visit: impl FnMut(&K, &Meter)) {
        for (key, entry) in self.entries.iter_mut() {
            if !entry.state_mut().is_full(&self.params, now) {
                visit(key, &entry.state_mut().clone().into_meter(&self.params));
            }
        }
    }

    /// Returns the keys that are not full, and drops the others.
    pub(super) fn into_used_entries(self, now: Nanos) -> impl Iterator<Item = MigratingEntry<K>> {
        let Self { entries, params } = self;
        entries.into_entries().filter_map(move |(key, mut entry)| {
            if entry.state_mut().is_full(&params, now) {
                None
            } else {
                Some(MigratingEntry::from_entry(key, entry, &params))
            }
        })
    }

    /// Advances the cursor over `N` keys, and removes those that are full.
    #[inline]
    pub(super) fn sweep_batch<const N: usize>(&mut self, now: Nanos) {
        for index in self.entries.advance_cursor::<N>() {
            if self.entries.value_mut(index).is_some_and(|entry| entry.state_mut().is_full(&self.params, now))
            {
                self.entries.remove_at(index);
            }
        }
    }

    /// Removes the first sampled key that is full, or else the one with the lowest rank. Returns `None` if the
    /// table is empty.
    #[inline]
    pub(super) fn evict_key(&mut self, now: Nanos) -> Option<EvictionResult> {
        let mut sampled_indices = [0; EVICTION_SAMPLE_SIZE * MAX_SAMPLE_COUNT];
        let mut sampled_count = 0;
        let mut victim = EvictionCandidate::NONE;
        while victim.has_denials() && sampled_count < self.entries.len().min(sampled_indices.len()) {
            for index in self.entries.advance_cursor::<EVICTION_SAMPLE_SIZE>() {
                let entry = self.entries.value_mut(index)?;
                if entry.state_mut().is_full(&self.params, now) {
                    return self.entries.remove_at(index).map(|_| EvictionResult::Freed);
                }
                let usage_rank = entry.state_mut().usage_rank(&self.params, now);
                let candidate = EvictionCandidate::new(index, entry.denial_count(), usage_rank);
                victim = if candidate.rank < victim.rank { candidate } else { victim };
                sampled_indices[sampled_count] = index;
                sampled_count += 1;
            }
        }
        if victim.has_denials() {
            // In a small table the samples can wrap around. Only the first `len` indices are distinct.
            for &index in &sampled_indices[..sampled_count.min(self.entries.len())] {
                let entry = self.entries.value_mut(index)?;
                entry.set_denial_count(entry.denial_count() - 1);
            }
        }
        self.entries.remove_at(victim.index).map(|_| EvictionResult::Evicted)
    }
}
