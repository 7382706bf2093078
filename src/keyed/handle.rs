//! The [`Keyed`] handle, with the methods that configure and inspect its keys.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use super::entries::KeyLookup;
use super::error::{InitialBalanceError, validate_key_policy};
use super::shards::Shards;
use crate::limiter::Limiter;
use crate::policy::{Policy, Share};
use crate::stats::Stats;
use crate::sys::Clock;
use crate::time::Nanos;

/// A separate limit for each key, under any algorithm. Clones share the same keys.
///
/// It has the methods of a [`Limiter`], each with an additional `key` parameter. A key starts full, and the first window
/// starts when the `Keyed` is created. Calls incrementally remove the keys that are full again, so no cleanup is needed.
///
/// Keys can be untrusted input. They are hashed with a random seed, unless time is paused, and their number is limited to
/// [`max_keys`](crate::KeyedBuilder::max_keys). At that limit, a new key evicts the key with the lowest usage in a sample
/// of eight or more. An evicted key starts full if it is used again. Keys that were recently denied, are paused or are
/// in debt are evicted last. A key with a waiter, a [`Limiter`] handle, or its own policy or share is never evicted.
///
/// ```
/// use tokio_shaper::{Keyed, Policy, Rate};
///
/// let codes = Keyed::<String>::new(Policy::sliding_log(Rate::per_minute(2)));
/// assert!(codes.try_acquire("ada", 2).is_ok());
/// assert!(codes.try_acquire("ada", 1).is_err());
/// assert!(codes.try_acquire("grace", 1).is_ok());
/// ```
pub struct Keyed<K> {
    pub(super) shards: Arc<Shards<K>>,
}

/// The statistics of a [`Keyed`] since its creation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyedStats {
    /// The sum over all keys. [`Stats::ran_dry`] counts a key only while it has a waiter or a [`Limiter`] handle.
    pub total: Stats,
    /// The number of keys that are currently stored.
    pub keys: usize,
    /// The number of new keys that found no free capacity under `max_keys`. Each one either evicted a key that was
    /// not full, or was stored in excess of `max_keys`.
    pub overflowed: u64,
}

impl<K: Hash + Eq> Keyed<K> {
    /// Returns a [`Limiter`] handle to the balance of `key`, for example to share it among all of a user's sockets.
    ///
    /// The key stays stored while any handle exists. A policy or a share that is set through a handle belongs to the key,
    /// and persists like one from [`set_key_policy`](Self::set_key_policy) or [`set_key_share`](Self::set_key_share).
    /// Unlike `set_key_policy`, the handle's `set_policy` keeps the balance even if the key is full. The handle's
    /// statistics cover only the time for which the key has had handles.
    pub fn limiter<Q>(&self, key: &Q) -> Limiter
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let (mut shard, hashed_key) = self.shards.lock_key(key);
        shard.entries.materialize_key(&self.shards.context, &hashed_key)
    }

    /// Returns the limiter of `key` if the key is materialized.
    pub(crate) fn find_limiter<Q>(&self, key: &Q) -> Option<Limiter>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (mut shard, hashed_key) = self.shards.lock_key(key);
        shard.entries.find_limiter(&hashed_key).cloned()
    }

    /// Returns the tokens that are available to `key`, like [`Limiter::available`]. It does not insert the key.
    pub fn available<Q>(&self, key: &Q) -> u64
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (mut shard, hashed_key) = self.shards.lock_key(key);
        let lookup = shard.entries.balance(&hashed_key);
        let burst = shard.entries.burst;
        drop(shard);
        match lookup {
            KeyLookup::Materialized(limiter) => limiter.available(),
            KeyLookup::Compact(balance) => {
                let parent_balance = self.shards.context.parent.as_ref().map_or(u64::MAX, Limiter::available);
                balance.unwrap_or(burst).min(parent_balance)
            }
        }
    }

    /// Restores the full balance of `key`, for example after a successful login. Its handles stay valid.
    pub fn reset<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (mut shard, hashed_key) = self.shards.lock_key(key);
        shard.entries.reset_key(&hashed_key);
    }

    /// Clamps the balance of `key` to `max_tokens`, like [`Limiter::lower_to`].
    #[doc(alias = "clamp_balance")]
    pub fn lower_to<Q>(&self, key: &Q, max_tokens: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.limiter(key).lower_to(max_tokens);
    }

    /// Pauses `key` for `duration`, like [`Limiter::pause_for`].
    pub fn pause_for<Q>(&self, key: &Q, duration: Duration)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.limiter(key).pause_for(duration);
    }

    /// Sets the default policy, which applies to every key that has no policy of its own, including its current waiters.
    ///
    /// A key that is full or blocked starts full under `policy`. Any other key changes as in [`Limiter::set_policy`].
    /// This visits every stored key, but locks only one shard at a time, which is about 8,000 keys at the default `max_keys`.
    ///
    /// # Errors
    ///
    /// Returns an error if `policy` has an [`initial`](Policy::initial) balance.
    pub fn set_policy(&self, policy: Policy) -> Result<(), InitialBalanceError> {
        validate_key_policy(&policy)?;
        self.shards.set_policy(&policy);
        Ok(())
    }

    /// Overrides the default policy for `key`. The key stays stored until the override is [cleared](Self::clear_key_policy).
    ///
    /// A key that is full or blocked starts full under `policy`. Any other key changes as in [`Limiter::set_policy`].
    ///
    /// # Errors
    ///
    /// Returns an error if `policy` has an [`initial`](Policy::initial) balance.
    pub fn set_key_policy<Q>(&self, key: &Q, policy: Policy) -> Result<(), InitialBalanceError>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        validate_key_policy(&policy)?;
        self.limiter(key).set_key_policy(policy);
        Ok(())
    }

    /// Removes the policy override of `key`, so that the default policy applies to it again.
    pub fn clear_key_policy<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        // The shard stays locked, so that the default policy cannot change before it is applied.
        let (mut shard, hashed_key) = self.shards.lock_key(key);
        if let Some(limiter) = shard.entries.find_limiter(&hashed_key).cloned() {
            limiter.clear_key_policy(&shard.entries.policy);
        }
    }

    /// Returns the default policy, which applies to every key that has no policy of its own.
    pub fn policy(&self) -> Policy {
        self.shards.lock_any_shard().entries.policy.clone()
    }

    /// Returns the policy of `key`: its override if it has one, and otherwise the default policy.
    pub fn key_policy<Q>(&self, key: &Q) -> Policy
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.find_limiter(key).map_or_else(|| self.policy(), |limiter| limiter.policy())
    }

    /// Sets the weight, priority and guarantee of `key` among the children of the [parent](crate::KeyedBuilder::parent).
    ///
    /// The key stays stored until it has the default share again. This does nothing if there is no parent.
    ///
    /// ```
    /// use tokio_shaper::{Keyed, Limiter, Share};
    ///
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let link = Limiter::new("100MB/s".parse()?);
    /// let tenants = Keyed::<String>::builder("50MB/s".parse()?).parent(link).build()?;
    /// tenants.set_key_share("premium", Share::default().weight(3));
    /// # Ok(()) }
    /// ```
    pub fn set_key_share<Q>(&self, key: &Q, share: Share)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if self.key_share(key).is_some_and(|current_share| current_share != share) {
            self.limiter(key).set_share(share);
        }
    }

    /// Returns the share of `key`, or `None` if there is no parent.
    pub fn key_share<Q>(&self, key: &Q) -> Option<Share>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.shards.context.parent.as_ref()?;
        self.find_limiter(key).map_or(Some(Share::default()), |limiter| limiter.share())
    }

    /// Returns the number of stored keys, including those that are full but have not been removed yet.
    pub fn len(&self) -> usize {
        self.shards.context.key_count()
    }

    /// Returns `true` if no key is stored.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns `true` if a clone of this `Keyed`, or a handle to one of its keys, exists.
    #[cfg(feature = "config")]
    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.shards) > 1
            || self.shards.lock_each_shard().any(|shard| shard.entries.limiters().any(Limiter::is_shared))
    }

    /// Returns the statistics of grants, denials and waits, summed over all keys.
    pub fn stats(&self) -> KeyedStats {
        let mut stats = KeyedStats { keys: self.len(), ..KeyedStats::default() };
        for shard in self.shards.lock_each_shard() {
            shard.add_stats_to(&mut stats.total);
            stats.overflowed += shard.entries.overflow_count;
        }
        stats
    }

    /// Returns the clock that all keys use.
    #[inline(always)]
    pub(crate) fn clock(&self) -> &Clock {
        &self.shards.context.clock
    }

    #[inline(always)]
    pub(super) fn now(&self) -> Nanos {
        self.clock().now()
    }
}

impl<K> Clone for Keyed<K> {
    fn clone(&self) -> Self {
        Self { shards: Arc::clone(&self.shards) }
    }
}

impl<K: Hash + Eq> fmt::Debug for Keyed<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keyed")
            .field("policy", &self.policy())
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}
