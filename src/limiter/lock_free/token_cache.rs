//! Thread-local token caches, from which a hot thread debits with no clock read and no shared write.
//!
//! Cached tokens are held, not debited: they stay in the root's bucket until their thread next takes the lock and
//! settles its cache. A late debit can only lower the number of tokens granted. Another thread cannot safely read what
//! remains in a cache, so invalidation debits every cache in full. All caches together hold at most 1/256 of the burst.

use std::sync::atomic::Ordering::Relaxed;

use super::sys::{AtomicBool, AtomicU64, ThreadLocal};
use crate::denied::DeniedKind;
use crate::scheduler::Node;
use crate::stats::Stats;
use crate::time::{Nanos, TICK};

/// A thread that takes this long to use up its cache is no longer hot. A cache holds at most the tokens that accrue in
/// half this time.
const MAX_CACHE_AGE: Nanos = 20 * TICK;

/// The bounds on the size of a cache, as multiples of the request that fills it.
const MIN_REQUESTS_PER_CACHE: u64 = 4;
const MAX_REQUESTS_PER_CACHE: u64 = 4_096;

/// One in this many calls consumes Tokio's cooperative budget. A yield after every 128 calls would cost three times as
/// much as the calls themselves.
const CALLS_PER_COOP_UNIT: u64 = 16;

/// The token caches of all threads for one root. Every field but `threads` is written only under the tree's lock.
#[derive(Debug, Default)]
pub(crate) struct TokenCaches {
    /// The number of invalidations. A cache that was filled in an earlier generation is invalid.
    generation: AtomicU64,
    /// The total size of the valid caches.
    cached_tokens: AtomicU64,
    /// Set by an invalidation. No cache is filled until the bucket is full again, so that losses do not accumulate.
    is_recovering: AtomicBool,
    threads: ThreadLocal<ThreadCache>,
}

/// One thread's cache and counters, on their own cache line.
///
/// Only that thread writes them. A new thread may inherit the entry of one that has exited.
#[derive(Debug, Default)]
#[repr(align(64))]
struct ThreadCache {
    remaining_tokens: AtomicU64,
    /// The number of tokens that the cache was filled with, or zero once it is settled.
    filled_tokens: AtomicU64,
    generation: AtomicU64,
    filled_at: AtomicU64,
    /// The number of the thread's calls that can wait.
    async_call_count: AtomicU64,
    /// The number of the thread's denials by the atomic bucket.
    denial_count: AtomicU64,
    denied_tokens: AtomicU64,
}

/// The calling thread's cache.
#[derive(Clone, Copy)]
pub(crate) struct LocalTokenCache<'a> {
    caches: &'a TokenCaches,
    thread: &'a ThreadCache,
}

/// Adds `amount` to a `counter` that has no concurrent writer, without an atomic read-modify-write. Returns the sum.
#[inline]
fn add_exclusive(counter: &AtomicU64, amount: u64) -> u64 {
    let sum = counter.load(Relaxed).wrapping_add(amount);
    counter.store(sum, Relaxed);
    sum
}

impl ThreadCache {
    /// The tokens that were spent from this cache and are not in the root's counters yet.
    #[inline]
    fn spent_tokens(&self) -> u64 {
        self.filled_tokens.load(Relaxed).saturating_sub(self.remaining_tokens.load(Relaxed))
    }
}

impl LocalTokenCache<'_> {
    #[inline]
    fn is_valid(self) -> bool {
        self.thread.generation.load(Relaxed) == self.caches.generation.load(Relaxed)
    }

    /// Whether the cache was filled and has not been settled. If such a cache cannot serve a request, the thread should
    /// take the lock, which settles and refills it.
    #[inline]
    pub(crate) fn needs_settling(self) -> bool {
        self.thread.filled_tokens.load(Relaxed) > 0
    }

    #[inline]
    pub(crate) fn try_debit(self, tokens: u64) -> bool {
        let remaining_tokens = self.thread.remaining_tokens.load(Relaxed);
        // Tests `1 <= tokens <= remaining_tokens`. A request for zero takes the lock, which checks for debts and pauses.
        let is_granted = tokens.wrapping_sub(1) < remaining_tokens && self.is_valid();
        if is_granted {
            self.thread.remaining_tokens.store(remaining_tokens - tokens, Relaxed);
        }
        is_granted
    }

    /// Returns `tokens` to the cache, if it is valid and at least that many were spent from it.
    #[inline]
    pub(crate) fn try_refund(self, tokens: u64) -> bool {
        let is_refunded = tokens <= self.thread.spent_tokens() && self.is_valid();
        if is_refunded {
            add_exclusive(&self.thread.remaining_tokens, tokens);
        }
        is_refunded
    }

    #[inline]
    pub(crate) fn record_denial(self, tokens: u64) {
        add_exclusive(&self.thread.denial_count, 1);
        add_exclusive(&self.thread.denied_tokens, tokens);
    }

    /// Counts a call that can wait, and returns whether it may skip the budget. See [`CALLS_PER_COOP_UNIT`].
    #[inline]
    pub(crate) fn try_skip_coop_budget(self) -> bool {
        add_exclusive(&self.thread.async_call_count, 1) % CALLS_PER_COOP_UNIT != 0
    }

    /// Empties the cache and debits its spent tokens from `root`, under the lock. Returns whether the thread is still hot.
    pub(crate) fn settle(self, root: &mut Node, now: Nanos) -> bool {
        let filled_tokens = self.thread.filled_tokens.load(Relaxed);
        let spent_tokens = self.thread.spent_tokens();
        self.thread.filled_tokens.store(0, Relaxed);
        self.thread.remaining_tokens.store(0, Relaxed);
        if filled_tokens == 0 || !self.is_valid() {
            // The invalidation has already debited the meter, so only the counter is missing.
            root.debited_tokens += spent_tokens;
            return false;
        }
        add_exclusive(&self.caches.cached_tokens, filled_tokens.wrapping_neg());
        root.held_tokens -= filled_tokens;
        root.debit(spent_tokens, now);
        now - self.thread.filled_at.load(Relaxed) < MAX_CACHE_AGE
    }
}

impl TokenCaches {
    #[inline]
    pub(crate) fn local_cache(&self) -> Option<LocalTokenCache<'_>> {
        Some(LocalTokenCache { caches: self, thread: self.threads.get()? })
    }

    /// Creates the calling thread's entry if necessary, and fills its cache for requests of `request_tokens` if at
    /// least half of the burst is unheld.
    pub(crate) fn fill_local_cache(&self, root: &mut Node, request_tokens: u64, now: Nanos) {
        // A new thread obtains its entry only here, and may inherit an unsettled cache from a thread that has exited.
        let thread = self.threads.get_or_default();
        LocalTokenCache { caches: self, thread }.settle(root, now);

        let burst = root.policy.burst();
        let unheld_tokens = root.unheld_tokens(now);
        let max_cached_tokens = burst / 256;
        let fill_tokens = (max_cached_tokens / 4)
            .min(max_cached_tokens.saturating_sub(self.cached_tokens.load(Relaxed)))
            .min(request_tokens.saturating_mul(MAX_REQUESTS_PER_CACHE))
            .min(root.meter.tokens_accrued_in(MAX_CACHE_AGE / 2));
        let min_fill_tokens = request_tokens.saturating_mul(MIN_REQUESTS_PER_CACHE).max(1);

        // The current request has already been debited, so it is added back to test whether the bucket was full.
        let is_recovering =
            self.is_recovering.load(Relaxed) && unheld_tokens + i128::from(request_tokens) < burst.into();
        self.is_recovering.store(is_recovering, Relaxed);
        if is_recovering || unheld_tokens < (burst / 2).into() || fill_tokens < min_fill_tokens {
            return;
        }
        add_exclusive(&self.cached_tokens, fill_tokens);
        root.held_tokens += fill_tokens;
        thread.generation.store(self.generation.load(Relaxed), Relaxed);
        thread.filled_at.store(now, Relaxed);
        thread.filled_tokens.store(fill_tokens, Relaxed);
        thread.remaining_tokens.store(fill_tokens, Relaxed);
    }

    #[inline]
    pub(crate) fn has_cached_tokens(&self) -> bool {
        self.cached_tokens.load(Relaxed) > 0
    }

    /// Invalidates every cache, and debits its full size from `root`.
    pub(crate) fn invalidate_all(&self, root: &mut Node, now: Nanos) {
        let cached_tokens = self.cached_tokens.swap(0, Relaxed);
        self.generation.fetch_add(1, Relaxed);
        self.is_recovering.store(true, Relaxed);
        root.held_tokens -= cached_tokens;
        root.meter.debit(cached_tokens, now);
    }

    /// Adds the grants and denials that only the threads' own counters contain to `stats`.
    pub(crate) fn add_to_stats(&self, stats: &mut Stats) {
        for thread in self.threads.iter() {
            stats.granted = stats.granted.wrapping_add(thread.spent_tokens());
            stats.refused = stats.refused.wrapping_add(thread.denied_tokens.load(Relaxed));
            stats.refusals[DeniedKind::Exhausted as usize] += thread.denial_count.load(Relaxed);
        }
    }
}
