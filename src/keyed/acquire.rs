//! The methods of [`Keyed`] that acquire, charge and refund a key's tokens.
//!
//! A request that a compact key can grant immediately is decided in its shard. A request that must wait materializes
//! the key, and is forwarded to the key's limiter.

use std::borrow::Borrow;
use std::cell::Cell;
use std::future::poll_fn;
use std::hash::Hash;
use std::ops::RangeBounds;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::task::coop;

use super::cursor_table::HashedKey;
use super::entries::KeyLookup;
use super::handle::Keyed;
use super::shard::Shard;
use crate::denied::Denied;
use crate::limiter::{AcquireMode, Grant, Limiter};
use crate::sys::{HAS_PAUSABLE_CLOCK, MutexGuard};
use crate::time::Nanos;

/// The minimum interval at which one thread's immediate grants consume Tokio's cooperative budget.
const MIN_COOP_INTERVAL: Nanos = 1_000;

impl<K: Hash + Eq> Keyed<K> {
    /// Acquires `tokens` for `key` without waiting, like [`Limiter::try_acquire`]. It does not allocate for a key that
    /// is already stored.
    ///
    /// # Errors
    ///
    /// Returns an error if the key or the parent denies the request. Neither is debited in that case.
    #[inline(always)]
    pub fn try_acquire<Q>(&self, key: &Q, tokens: u64) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match self.try_debit_compact(key, tokens, AcquireMode::Try, self.now()) {
            KeyLookup::Compact(result) => result,
            KeyLookup::Materialized(limiter) => try_acquire_materialized(limiter, tokens),
        }
    }

    /// Waits until `tokens` are acquired for `key`, like [`Limiter::acquire`].
    ///
    /// # Cancel safety
    ///
    /// The same as for [`Limiter::acquire`].
    ///
    /// # Panics
    ///
    /// Panics in the same cases as [`Limiter::acquire`].
    #[inline]
    pub async fn acquire<Q>(&self, key: &Q, tokens: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(limiter) = poll_fn(|cx| self.poll_debit(cx, key, tokens)).await {
            limiter.acquire(tokens).await;
        }
    }

    /// Waits at most `max_wait` to acquire `tokens` for `key`, like [`Limiter::acquire_within`].
    ///
    /// # Errors
    ///
    /// Returns an error if the wait for `tokens` exceeds `max_wait`.
    ///
    /// # Cancel safety
    ///
    /// The same as for [`Limiter::acquire`].
    ///
    /// # Panics
    ///
    /// Panics in the same cases as [`Limiter::acquire`].
    pub async fn acquire_within<Q>(&self, key: &Q, tokens: u64, max_wait: Duration) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match poll_fn(|cx| self.poll_debit(cx, key, tokens)).await {
            Some(limiter) => limiter.acquire_within(tokens, max_wait).await,
            None => Ok(()),
        }
    }

    /// Reserves an amount of tokens in `range` for `key`, like [`Limiter::reserve`]. The key stays stored until the
    /// grant is settled or dropped.
    ///
    /// # Cancel safety
    ///
    /// The same as for [`Limiter::acquire`].
    ///
    /// # Panics
    ///
    /// Panics in the same cases as [`Limiter::acquire`].
    pub async fn reserve<Q>(&self, key: &Q, range: impl RangeBounds<u64>) -> Grant
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.limiter(key).reserve(range).await
    }

    /// Debits `tokens` from `key` even if that causes a debt, like [`Limiter::charge`]. Returns the duration until the
    /// debt is repaid.
    ///
    /// ```
    /// use tokio_shaper::Keyed;
    ///
    /// let words = Keyed::<String>::new("1000/min".parse().unwrap());
    /// assert!(words.charge("ada", 3_000).as_secs() > 100);
    /// assert!(words.try_acquire("ada", 1).is_err());
    /// ```
    pub fn charge<Q>(&self, key: &Q, tokens: u64) -> Duration
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let limiter = if tokens > 0 {
            self.debit_or_materialize(key, tokens, self.now())
        } else {
            // A charge of 0 tokens still reports the duration of an existing debt.
            self.materialize_if_exhausted(key)
        };
        limiter.map_or(Duration::ZERO, |limiter| limiter.charge(tokens))
    }

    /// Waits until `key` is not in debt, paused or blocked, like [`Limiter::ready`]. It debits no tokens.
    ///
    /// # Cancel safety
    ///
    /// The same as for [`Limiter::ready`].
    ///
    /// # Panics
    ///
    /// Panics in the same cases as [`Limiter::acquire`].
    pub async fn ready<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match self.materialize_if_exhausted(key) {
            Some(limiter) => limiter.ready().await,
            None => coop::consume_budget().await,
        }
    }

    /// Blocks the thread until `tokens` are acquired for `key`, like [`Limiter::blocking_acquire`].
    ///
    /// # Panics
    ///
    /// Panics in the same cases as [`Limiter::blocking_acquire`].
    pub fn blocking_acquire<Q>(&self, key: &Q, tokens: u64)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if let Some(limiter) = self.debit_or_materialize(key, tokens, self.now()) {
            limiter.blocking_acquire(tokens);
        }
    }

    /// Blocks the thread for at most `max_wait` to acquire `tokens` for `key`, like [`Limiter::blocking_acquire_within`].
    ///
    /// # Errors
    ///
    /// Returns an error in the same cases as [`Limiter::blocking_acquire_within`].
    ///
    /// # Panics
    ///
    /// Panics in the same cases as [`Limiter::blocking_acquire_within`].
    pub fn blocking_acquire_within<Q>(&self, key: &Q, tokens: u64, max_wait: Duration) -> Result<(), Denied>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match self.debit_or_materialize(key, tokens, self.now()) {
            Some(limiter) => limiter.blocking_acquire_within(tokens, max_wait),
            None => Ok(()),
        }
    }

    /// Like [`try_acquire`](Self::try_acquire), with `now` as a recent reading of the [`clock`](Self::clock).
    ///
    /// If the key is materialized, returns its limiter, to which any refund must go. Otherwise returns `None`, and a
    /// refund must use [`refund`](Self::refund).
    #[cfg(feature = "tower")]
    #[inline(always)]
    pub(crate) fn try_acquire_at(&self, key: &K, tokens: u64, now: Nanos) -> Result<Option<Limiter>, Denied>
    where
        K: Clone,
    {
        match self.try_debit_compact(key, tokens, AcquireMode::Try, now) {
            KeyLookup::Compact(result) => result.map(|()| None),
            KeyLookup::Materialized(limiter) => limiter.try_acquire(tokens).map(|()| Some(limiter)),
        }
    }

    /// Debits `tokens` and returns `None` if the key is compact or absent and the request needs no wait. Otherwise
    /// debits nothing, and returns the key's limiter for the caller to wait on.
    #[inline(always)]
    pub(crate) fn debit_or_materialize<Q>(&self, key: &Q, tokens: u64, now: Nanos) -> Option<Limiter>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        match self.try_debit_compact(key, tokens, AcquireMode::Wait, now) {
            KeyLookup::Compact(Ok(())) => None,
            KeyLookup::Compact(Err(_)) => Some(self.limiter(key)),
            KeyLookup::Materialized(limiter) => Some(limiter),
        }
    }

    /// Refunds `tokens` that were debited at or after `debited_at`, while `key` was compact.
    #[cold]
    #[cfg_attr(
        not(feature = "tower"),
        expect(dead_code, reason = "only the HTTP layer refunds a compact key")
    )]
    pub(crate) fn refund<Q>(&self, key: &Q, tokens: u64, debited_at: Nanos)
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        let (mut shard, hashed_key) = self.shards.lock_key(key);
        shard.refund(&self.shards.context, &hashed_key, tokens, debited_at);
    }

    /// Returns the key's limiter if no token is available. A key with an available token has no debt or pause.
    fn materialize_if_exhausted<Q>(&self, key: &Q) -> Option<Limiter>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        (self.available(key) == 0).then(|| self.limiter(key))
    }

    /// Like [`debit_or_materialize`](Self::debit_or_materialize), and consumes Tokio's cooperative budget. Without budget it
    /// yields with nothing debited, or returns the key's limiter, which does.
    #[inline(always)]
    fn poll_debit<Q>(&self, cx: &mut Context<'_>, key: &Q, tokens: u64) -> Poll<Option<Limiter>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let now = self.now();
        if tokens > 0 && try_start_coop_interval(now) && poll_budget(cx).is_pending() {
            return self
                .materialize_if_scarce(key, tokens)
                .map_or(Poll::Pending, |limiter| Poll::Ready(Some(limiter)));
        }
        Poll::Ready(self.debit_or_materialize(key, tokens, now))
    }

    /// Returns the key's limiter if it has one, or if a debit of `tokens` would leave at most half of the burst. Only a
    /// limiter can keep a call's position while it yields, but it makes the key's later calls slower.
    #[cold]
    fn materialize_if_scarce<Q>(&self, key: &Q, tokens: u64) -> Option<Limiter>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.find_limiter(key).or_else(|| {
            let remaining_tokens = self.available(key).saturating_sub(tokens);
            (remaining_tokens <= self.policy().burst() / 2).then(|| self.limiter(key))
        })
    }

    /// Decides a request for a compact or absent key. For a materialized key, debits nothing and returns the limiter.
    /// A request for 0 tokens is always granted.
    #[inline(always)]
    fn try_debit_compact<Q>(
        &self,
        key: &Q,
        tokens: u64,
        mode: AcquireMode,
        now: Nanos,
    ) -> KeyLookup<Result<(), Denied>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        if tokens == 0 {
            return KeyLookup::Compact(Ok(()));
        }
        let (mut shard, hashed_key) = self.shards.lock_key_fast(key, now);
        if self.shards.context.parent.is_none() {
            if let Some(result) = shard.try_debit_fast(&hashed_key, tokens, mode) {
                return KeyLookup::Compact(result);
            }
        }
        self.try_debit_slow(shard, hashed_key, tokens, mode)
    }

    #[inline(never)]
    fn try_debit_slow<Q>(
        &self,
        shard: MutexGuard<'_, Shard<K>>,
        hashed_key: HashedKey<'_, Q>,
        tokens: u64,
        mode: AcquireMode,
    ) -> KeyLookup<Result<(), Denied>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.shards.upgrade_guard(shard).try_debit(&self.shards.context, &hashed_key, tokens, mode)
    }
}

/// Returns `true` if the caller must consume Tokio's cooperative budget, and then restarts this thread's interval.
///
/// Consuming the budget takes half as long as a decision, so it is done at most once per [`MIN_COOP_INTERVAL`]. A loop
/// that only acquires tokens still yields within a fraction of a millisecond. A pausable clock may not advance, so
/// with one every call consumes the budget.
#[inline(always)]
fn try_start_coop_interval(now: Nanos) -> bool {
    thread_local!(static INTERVAL_STARTED_AT: Cell<Nanos> = const { Cell::new(0) });
    let is_due = HAS_PAUSABLE_CLOCK || now.wrapping_sub(INTERVAL_STARTED_AT.get()) >= MIN_COOP_INTERVAL;
    if is_due {
        INTERVAL_STARTED_AT.set(now);
    }
    is_due
}

/// Not inlined, so that the code for a compact key stays small at each call site.
#[inline(never)]
fn try_acquire_materialized(limiter: Limiter, tokens: u64) -> Result<(), Denied> {
    limiter.try_acquire(tokens)
}

/// Consumes one unit of Tokio's cooperative budget. If there is none, the task is woken after it has yielded.
#[inline(never)]
fn poll_budget(cx: &mut Context<'_>) -> Poll<()> {
    coop::poll_proceed(cx).map(|budget| budget.made_progress())
}
