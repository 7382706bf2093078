//! Crate-internal queries on a key's limit, for the HTTP layer and the fair queue. None debits or inserts a key.

use std::hash::Hash;

use super::entries::KeyLookup;
use super::handle::Keyed;
use crate::denied::{Denied, DeniedKind};
#[cfg(feature = "tower")]
use crate::limiter::QuotaStatus;
use crate::time::Nanos;

impl<K: Hash + Eq + Clone> Keyed<K> {
    /// Returns a counter that increases whenever the share of a key changes.
    #[inline]
    pub(crate) fn share_change_count(&self) -> u64 {
        self.shards.context.parent.as_ref().map_or(0, |parent| parent.share_change_count())
    }

    /// Returns the duration until `key` has `tokens`, or `None` if it has them now or `tokens` exceeds the burst.
    /// The result is an estimate if the key has a waiter.
    pub(crate) fn estimate_wait(&self, key: &K, tokens: u64, now: Nanos) -> Option<Nanos> {
        let denied = self.find_denial(key, tokens, now)?;
        // A request above the burst can be accumulated, but its denial has no retry time.
        if denied.kind() == DeniedKind::TooLarge { None } else { Some(denied.available_at(0)) }
    }

    /// Returns the denial that [`try_acquire`](Self::try_acquire) would return, if any. `now` is a recent reading
    /// of the [`clock`](Self::clock).
    #[inline]
    pub(crate) fn find_denial(&self, key: &K, tokens: u64, now: Nanos) -> Option<Denied> {
        let (mut shard, hashed_key) = self.shards.lock_key_fast(key, now);
        let lookup = shard.find_denial(&hashed_key, tokens);
        drop(shard);
        match (lookup, &self.shards.context.parent) {
            (KeyLookup::Materialized(limiter), _) => limiter.find_denial(tokens),
            (KeyLookup::Compact(key_denial), None) => key_denial,
            (KeyLookup::Compact(key_denial), Some(parent)) => {
                key_denial.into_iter().chain(parent.find_denial(tokens)).reduce(Denied::max_by_retry_delay)
            }
        }
    }

    /// Returns the status of the most restrictive limit among `key` and its ancestors, for requests of `cost` tokens.
    #[cfg(feature = "tower")]
    pub(crate) fn quota_status(&self, key: &K, cost: u64) -> QuotaStatus {
        let (mut shard, hashed_key) = self.shards.lock_key_fast(key, self.now());
        let entries = &mut shard.entries;
        let remaining_tokens = match entries.balance(&hashed_key) {
            KeyLookup::Compact(balance) => balance.unwrap_or(entries.burst),
            KeyLookup::Materialized(limiter) => {
                drop(shard);
                return limiter.quota_status(cost);
            }
        };
        let full_at = match entries.compact.available_at(&hashed_key, entries.burst, entries.now) {
            Some(full_at) => full_at,
            // An absent key is full already, unless the policy is blocked.
            None if entries.burst == 0 => crate::time::NEVER,
            None => entries.now,
        };
        let key_status = QuotaStatus::new(&entries.policy, cost, remaining_tokens, full_at, entries.now);
        drop(shard);
        match &self.shards.context.parent {
            Some(parent) => key_status.min_by_remaining(parent.quota_status(cost)),
            None => key_status,
        }
    }
}
