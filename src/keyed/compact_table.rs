//! The compact keys of one shard: a [`StateTable`] for the algorithm that the policy selects.

use std::borrow::Borrow;
use std::hash::Hash;
use std::marker::PhantomData;

use ahash::RandomState;

use super::compact_entry::{CompactEntry, UnpackedEntry};
use super::cursor_table::HashedKey;
use super::state_table::{EvictionResult, MigratingEntry, StateTable};
use crate::denied::Denied;
use crate::meter::{
    Algorithm, AnyWindow, BucketParams, Meter, PackedTat, PackedTatParams, Tat, WindowContainer,
    WindowParams, WindowVariant, dispatch_window,
};
use crate::policy::{Policy, PolicyKind};
use crate::time::{Nanos, WallClockOffset};

/// The number of keys for which a periodic sweep advances the cursor at a time.
const SWEEP_BATCH_SIZE: usize = 64;

pub(super) enum CompactTable<K> {
    PackedBucket(StateTable<K, PackedTat>),
    /// A bucket whose burst or rate needs too many bits for a [`PackedTat`].
    UnpackedBucket(StateTable<K, UnpackedEntry<Tat>>),
    Window(AnyWindow<WindowTables<K>>),
    /// The policy is unlimited or blocked, so keys have no state.
    Stateless,
}

/// Makes an [`AnyWindow`] store a [`StateTable`] with keys of type `K`.
pub(super) struct WindowTables<K>(PhantomData<K>);

impl<K> WindowContainer for WindowTables<K> {
    type Storage<W: WindowVariant> = StateTable<K, UnpackedEntry<W>>;

    fn create_storage<W: WindowVariant>(params: &WindowParams) -> Self::Storage<W> {
        StateTable::new(*params)
    }
}

/// Evaluates `$body` with `$table` bound to the [`StateTable`] in `$compact_table`, or `$stateless` if it has none.
macro_rules! dispatch_table {
    ($compact_table:expr, $table:ident => $body:expr, Stateless => $stateless:expr) => {
        match $compact_table {
            CompactTable::PackedBucket($table) => $body,
            CompactTable::UnpackedBucket($table) => $body,
            CompactTable::Window(window) => dispatch_window!(window, $table => $body),
            CompactTable::Stateless => $stateless,
        }
    };
}

impl<K: Hash> CompactTable<K> {
    /// Creates an empty table for `policy`. The first window starts at `origin`.
    pub(super) fn new(policy: &Policy, origin: Nanos, now: Nanos) -> Self {
        match policy.kind {
            PolicyKind::Bucket { rate, burst: burst @ 1.., slack } => {
                let params = BucketParams::new(rate, burst, slack);
                match PackedTatParams::new(params, now) {
                    Some(packed_params) => Self::PackedBucket(StateTable::new(packed_params)),
                    None => Self::UnpackedBucket(StateTable::new(params)),
                }
            }
            PolicyKind::Window { rate, kind } if rate.amount() > 0 => {
                Self::Window(AnyWindow::new(kind, &WindowParams::new(rate, kind, origin)))
            }
            _ => Self::Stateless,
        }
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        dispatch_table!(self, table => table.entries.len(), Stateless => 0)
    }

    /// Returns `true` if the policy is a calendar window.
    #[inline(always)]
    pub(super) fn uses_wall_clock(&self) -> bool {
        matches!(self, Self::Window(AnyWindow::Fixed(table)) if table.params.uses_wall_clock())
    }

    /// Aligns a calendar window, and the state of every key, with the wall clock at `offset`.
    #[inline]
    pub(super) fn set_wall_clock_offset(&mut self, offset: WallClockOffset, now: Nanos) {
        let Self::Window(AnyWindow::Fixed(StateTable { entries, params })) = self else { return };
        if let Some(ended_window_count) = params.set_wall_clock_offset(offset, now) {
            for (_, entry) in entries.iter_mut() {
                entry.state_mut().realign_window(params, ended_window_count, now);
            }
        }
    }

    /// Creates the meter of a key with no usage. Returns `None` if the table is stateless.
    pub(super) fn create_full_meter(&self, now: Nanos) -> Option<Meter> {
        dispatch_table!(self, table => Some(table.create_full_meter(now)), Stateless => None)
    }

    /// Calls `visit` for each key that is not full.
    pub(super) fn for_each_used(&mut self, now: Nanos, mut visit: impl FnMut(&K, &Meter)) {
        dispatch_table!(self, table => table.for_each_used(now, &mut visit), Stateless => ())
    }

    /// Returns `true` if the packed parameters have expired, so that the table must be rebuilt before any debit.
    #[inline]
    pub(super) fn has_expired(&self, now: Nanos) -> bool {
        matches!(self, Self::PackedBucket(table) if now >= table.params.expires_at)
    }

    /// See [`StateTable::try_debit`]. Also returns `None` if the table [has expired](Self::has_expired).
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
        match self {
            Self::PackedBucket(table) if now < table.params.expires_at => {
                table.try_debit(hashed_key, tokens, now)
            }
            Self::PackedBucket(_) => None,
            _ => self.try_debit_unpacked(hashed_key, tokens, now),
        }
    }

    /// Not inlined, so that the code for a packed bucket stays small at each call site.
    #[inline(never)]
    fn try_debit_unpacked<Q>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
        now: Nanos,
    ) -> Option<Result<(), Denied>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        dispatch_table!(self, table => table.try_debit(hashed_key, tokens, now), Stateless => None)
    }

    /// Returns the key's balance in whole tokens, which is 0 in debt, or `None` if the key is absent.
    pub(super) fn balance<Q: Eq + ?Sized>(&mut self, hashed_key: &HashedKey<'_, Q>, now: Nanos) -> Option<u64>
    where
        K: Borrow<Q>,
    {
        dispatch_table!(self, table => {
            let state = table.entries.get_mut(hashed_key)?.state_mut();
            Some(Algorithm::balance(state, &table.params, now).max(0) as u64)
        }, Stateless => None)
    }

    /// Returns the earliest time at which the key has `tokens`, which must not exceed the burst, or `None` if the
    /// key is absent.
    #[inline]
    pub(super) fn available_at<Q: Eq + ?Sized>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
        now: Nanos,
    ) -> Option<Nanos>
    where
        K: Borrow<Q>,
    {
        dispatch_table!(self, table => {
            let state = table.entries.get_mut(hashed_key)?.state_mut();
            Some(state.available_at(&table.params, tokens, now))
        }, Stateless => None)
    }

    /// Increments the key's denial count. Does nothing if the key is absent.
    pub(super) fn record_denial<Q: Eq + ?Sized>(&mut self, hashed_key: &HashedKey<'_, Q>)
    where
        K: Borrow<Q>,
    {
        dispatch_table!(self, table => if let Some(entry) = table.entries.get_mut(hashed_key) {
            entry.record_denial();
        }, Stateless => ())
    }

    /// Refunds `tokens` that were debited at or after `debited_at`. Does nothing if the key is absent.
    pub(super) fn refund<Q: Eq + ?Sized>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
        debited_at: Nanos,
        now: Nanos,
    ) where
        K: Borrow<Q>,
    {
        dispatch_table!(self, table => if let Some(entry) = table.entries.get_mut(hashed_key) {
            entry.state_mut().refund(&table.params, tokens, debited_at, now);
        }, Stateless => ())
    }

    /// See [`StateTable::insert_debited`].
    #[inline]
    pub(super) fn insert_debited(
        &mut self,
        key: K,
        hash: u64,
        tokens: u64,
        hasher: &RandomState,
        now: Nanos,
    ) {
        dispatch_table!(self, table => table.insert_debited(key, hash, tokens, hasher, now), Stateless => ())
    }

    /// Returns `true` if `meter` can be stored as a compact key without loss of information.
    pub(super) fn can_store(&self, meter: &Meter, now: Nanos) -> bool {
        meter.fits_compact_state(now)
            && dispatch_table!(self, table => table.can_store(meter), Stateless => true)
    }

    /// See [`StateTable::insert`].
    pub(super) fn insert(&mut self, migrating: MigratingEntry<K>, hasher: &RandomState) {
        dispatch_table!(self, table => table.insert(migrating, hasher), Stateless => ())
    }

    pub(super) fn remove<Q: Eq + ?Sized>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
    ) -> Option<MigratingEntry<K>>
    where
        K: Borrow<Q>,
    {
        dispatch_table!(self, table => table.remove(hashed_key), Stateless => None)
    }

    /// Passes each key that is not full to `consume`, and drops the others.
    pub(super) fn drain_used(self, now: Nanos, consume: impl FnMut(MigratingEntry<K>)) {
        dispatch_table!(self, table => table.into_used_entries(now).for_each(consume), Stateless => ())
    }

    /// See [`StateTable::sweep_batch`].
    #[inline]
    pub(super) fn sweep_batch<const N: usize>(&mut self, now: Nanos) {
        dispatch_table!(self, table => table.sweep_batch::<N>(now), Stateless => ())
    }

    /// Sweeps `key_count` keys, rounded up to whole batches, and then releases unused memory.
    pub(super) fn sweep_and_shrink(&mut self, key_count: usize, hasher: &RandomState, now: Nanos) {
        dispatch_table!(self, table => {
            for _ in 0..key_count.div_ceil(SWEEP_BATCH_SIZE) {
                table.sweep_batch::<SWEEP_BATCH_SIZE>(now);
            }
            table.entries.shrink_if_sparse(hasher);
        }, Stateless => ())
    }

    /// See [`StateTable::evict_key`].
    #[inline]
    pub(super) fn evict_key(&mut self, now: Nanos) -> Option<EvictionResult> {
        dispatch_table!(self, table => table.evict_key(now), Stateless => None)
    }
}
