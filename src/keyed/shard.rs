//! The keys under one lock: decides requests for compact keys, and counts the results.

use std::borrow::Borrow;
use std::hash::Hash;

use super::context::KeyedContext;
use super::cursor_table::HashedKey;
use super::entries::{KeyLookup, ShardEntries};
use crate::denied::{Denied, DeniedKind};
use crate::limiter::AcquireMode;
use crate::policy::Policy;
use crate::stats::{Counters, Stats};
use crate::time::{NEVER, Nanos};

// `repr(C)` keeps the fields that every call accesses at the start.
#[repr(C)]
pub(super) struct Shard<K> {
    /// The wrapping sum of the tokens granted to compact keys. A materialized key's limiter counts its own.
    granted_tokens: u64,
    pub(super) entries: ShardEntries<K>,
    /// The denials of compact keys.
    counters: Counters,
}

impl<K: Hash + Eq> Shard<K> {
    pub(super) fn new(policy: Policy, origin: Nanos) -> Self {
        Self { granted_tokens: 0, entries: ShardEntries::new(policy, origin), counters: Counters::default() }
    }

    /// The fast path, for a `Keyed` with no parent: decides a request within the burst for a stored compact key.
    /// Returns `None` in any other case, which [`try_debit`](Self::try_debit) handles.
    #[inline(always)]
    pub(super) fn try_debit_fast<Q>(
        &mut self,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
        mode: AcquireMode,
    ) -> Option<Result<(), Denied>>
    where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        let ShardEntries { now, burst, compact, .. } = &mut self.entries;
        if tokens > *burst {
            return None;
        }
        let result = compact.try_debit(hashed_key, tokens, *now)?;
        self.record_result(result, tokens, mode);
        Some(result)
    }

    /// Updates the statistics. A denial in [`AcquireMode::Wait`] is not counted, because the caller then waits.
    #[inline(always)]
    fn record_result(&mut self, result: Result<(), Denied>, tokens: u64, mode: AcquireMode) {
        match (result, mode) {
            (Ok(()), _) => self.granted_tokens = self.granted_tokens.wrapping_add(tokens),
            (Err(denied), AcquireMode::Try) => self.counters.record_denials(denied.kind(), 1, tokens),
            (Err(_), AcquireMode::Wait) => {}
        }
    }

    /// Returns the denial of `tokens` by a compact key's own balance, if any. `available_at` is `None` for an
    /// absent key, which is full.
    #[inline]
    fn compute_denial(&self, tokens: u64, available_at: Option<Nanos>) -> Option<Denied> {
        let ShardEntries { now, burst, .. } = self.entries;
        if tokens > burst {
            let kind = if burst == 0 { DeniedKind::Blocked } else { DeniedKind::TooLarge };
            return Some(Denied::new(kind, NEVER, 0));
        }
        match available_at {
            Some(available_at) if available_at > now => {
                Some(Denied::new(DeniedKind::Exhausted, available_at, now))
            }
            _ => None,
        }
    }

    /// Debits `tokens` from both the key and the parent, or from neither. An absent key is inserted only if the
    /// request is granted. For a materialized key, it debits nothing and returns the limiter.
    #[inline]
    pub(super) fn try_debit<Q>(
        &mut self,
        context: &KeyedContext,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
        mode: AcquireMode,
    ) -> KeyLookup<Result<(), Denied>>
    where
        K: Borrow<Q>,
        Q: Eq + ToOwned<Owned = K> + ?Sized,
    {
        let available_at = match self.entries.available_at(hashed_key, tokens) {
            KeyLookup::Compact(available_at) => available_at,
            KeyLookup::Materialized(limiter) => return KeyLookup::Materialized(limiter),
        };
        let key_denial = self.compute_denial(tokens, available_at);
        let result = match (key_denial, &context.parent, mode) {
            (None, None, _) => Ok(()),
            (None, Some(parent), AcquireMode::Try) => parent.try_acquire(tokens),
            (None, Some(parent), AcquireMode::Wait) => {
                // A caller that waits does not read the retry time of the denial.
                if parent.try_debit_uncontended(tokens) {
                    Ok(())
                } else {
                    Err(Denied::new(DeniedKind::Exhausted, 0, 0))
                }
            }
            (Some(key_denial), Some(parent), AcquireMode::Try) => Err(parent
                .find_denial(tokens)
                .map_or(key_denial, |parent_denial| key_denial.max_by_retry_delay(parent_denial))),
            (Some(key_denial), ..) => Err(key_denial),
        };

        let is_stored = available_at.is_some();
        match result {
            Ok(()) if is_stored => {
                // This succeeds, because the balance was checked above under the same lock.
                self.entries.compact.try_debit(hashed_key, tokens, self.entries.now);
            }
            Ok(()) => self.entries.insert_debited(context, hashed_key, tokens),
            Err(_) if key_denial.is_some_and(|denied| denied.kind() == DeniedKind::Exhausted) => {
                self.entries.compact.record_denial(hashed_key);
            }
            Err(_) => {}
        }
        self.record_result(result, tokens, mode);
        KeyLookup::Compact(result)
    }

    /// Refunds `tokens` to the key and the parent. They were debited at or after `debited_at`, while the key was
    /// compact. It may have been materialized since.
    pub(super) fn refund<Q>(
        &mut self,
        context: &KeyedContext,
        hashed_key: &HashedKey<'_, Q>,
        tokens: u64,
        debited_at: Nanos,
    ) where
        K: Borrow<Q>,
        Q: Eq + ?Sized,
    {
        self.granted_tokens = self.granted_tokens.wrapping_sub(tokens);
        if let Some(limiter) = self.entries.find_limiter(hashed_key) {
            limiter.refund_compact_debit(tokens, debited_at);
            return;
        }
        self.entries.compact.refund(hashed_key, tokens, debited_at, self.entries.now);
        if let Some(parent) = &context.parent {
            parent.refund_cancelled(tokens, debited_at);
        }
    }

    /// Returns the denial that the key's own balance would give a request for `tokens`, if any. Debits nothing.
    #[inline]
    pub(super) fn find_denial(
        &mut self,
        hashed_key: &HashedKey<'_, K>,
        tokens: u64,
    ) -> KeyLookup<Option<Denied>> {
        match self.entries.available_at(hashed_key, tokens) {
            KeyLookup::Compact(available_at) => KeyLookup::Compact(self.compute_denial(tokens, available_at)),
            KeyLookup::Materialized(limiter) => KeyLookup::Materialized(limiter),
        }
    }

    /// Adds the statistics of all keys in the shard to `total`.
    pub(super) fn add_stats_to(&self, total: &mut Stats) {
        total.merge(&self.counters.to_stats(self.granted_tokens, 0));
        self.entries.add_stats_to(total);
    }
}
