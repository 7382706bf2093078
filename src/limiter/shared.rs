//! The state that all handles on one tree share: the clock, the locked scheduler and the lock-free fast paths.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;

use super::lock_free::{AtomicBucket, FastPathResult, LocalTokenCache, TokenCaches};
use super::sys::{Clock, HAS_PAUSABLE_CLOCK, Mutex, TimerRegistrations};
use crate::scheduler::{AcquireMode, Node, NodeId, Scheduler};
use crate::time::Nanos;

/// The fields are laid out in the order in which a call reads them, so that a lock-free call touches few cache lines.
#[derive(Debug)]
#[repr(C)]
pub(super) struct LimiterShared {
    /// Allocated when the limiter first becomes hot.
    pub(super) token_caches: OnceLock<Box<TokenCaches>>,
    pub(super) atomic_bucket: AtomicBucket,
    /// Locked only by `TreeGuard`.
    pub(super) state: Mutex<TreeState>,
    pub(super) clock: Clock,
    /// The latest time observed, which keeps time monotonic across runtimes that each have a pausable clock. In other
    /// builds the array is empty.
    latest_time: [AtomicU64; HAS_PAUSABLE_CLOCK as usize],
    /// Lets a test enable the token caches although the clock is pausable.
    #[cfg(test)]
    pub(super) is_caching_enabled: std::sync::atomic::AtomicBool,
}

/// The state that the tree's lock protects.
#[derive(Debug)]
#[repr(C)]
pub(super) struct TreeState {
    pub(super) timers: TimerRegistrations,
    pub(super) scheduler: Scheduler<Waker>,
}

impl LimiterShared {
    #[inline(always)]
    pub(super) fn new(clock: Clock, mut root: Node, now: Nanos) -> Self {
        let atomic_bucket = AtomicBucket::new(now);
        atomic_bucket.enable(&mut root, Nanos::MAX, now);
        Self {
            token_caches: OnceLock::new(),
            atomic_bucket,
            state: Mutex::new(TreeState {
                scheduler: Scheduler::new(root, now),
                timers: TimerRegistrations::default(),
            }),
            clock,
            latest_time: std::array::from_fn(|_| now.into()),
            #[cfg(test)]
            is_caching_enabled: (!HAS_PAUSABLE_CLOCK).into(),
        }
    }

    /// Whether token caches may be filled. They make results depend on which thread runs a call, so they are disabled
    /// in builds with a pausable clock.
    pub(super) fn is_caching_enabled(&self) -> bool {
        #[cfg(test)]
        return self.is_caching_enabled.load(Relaxed);
        #[cfg(not(test))]
        return !HAS_PAUSABLE_CLOCK;
    }

    #[inline(always)]
    pub(super) fn now(&self) -> Nanos {
        self.observe_time(self.clock.now())
    }

    /// Records that `time` has been reached, and returns the latest time recorded.
    #[inline(always)]
    pub(super) fn observe_time(&self, time: Nanos) -> Nanos {
        match self.latest_time.first() {
            Some(latest_time) => latest_time.fetch_max(time, Relaxed).max(time),
            None => time,
        }
    }

    /// The calling thread's token cache, which may be empty, if the thread has one.
    #[inline(always)]
    pub(super) fn local_cache(&self) -> Option<LocalTokenCache<'_>> {
        self.token_caches.get()?.local_cache()
    }

    /// The token caches, if at least one of them holds tokens.
    #[inline(always)]
    pub(super) fn filled_caches(&self) -> Option<&TokenCaches> {
        self.token_caches.get().filter(|caches| caches.has_cached_tokens()).map(Box::as_ref)
    }

    /// Tries to debit `tokens` from the thread's token cache or the atomic bucket, which serve only the root.
    ///
    /// Returns `Denied` only for [`AcquireMode::Try`], and has then counted the denial.
    #[inline(always)]
    pub(super) fn try_debit_lock_free(&self, node: NodeId, tokens: u64, mode: AcquireMode) -> FastPathResult {
        if node != NodeId::ROOT {
            return FastPathResult::NeedsLock;
        }
        if let Some(cache) = self.filled_caches().and_then(TokenCaches::local_cache) {
            if cache.try_debit(tokens) {
                return FastPathResult::Granted;
            }
            if cache.needs_settling() {
                return FastPathResult::NeedsLock;
            }
        }
        let may_deny = matches!(mode, AcquireMode::Try) && tokens > 0;
        let result = self.atomic_bucket.try_debit(tokens, may_deny, || self.now());
        if let FastPathResult::Denied(_) = result {
            match self.local_cache() {
                Some(cache) => cache.record_denial(tokens),
                None => self.atomic_bucket.record_denial(tokens),
            }
        }
        result
    }

    /// Tries to refund `tokens` that were debited in the current poll. Returns `false` if the refund needs the lock.
    #[inline(always)]
    pub(super) fn try_refund_lock_free(&self, node: NodeId, tokens: u64) -> bool {
        if node != NodeId::ROOT {
            return false;
        }
        let cache = self.filled_caches().and_then(TokenCaches::local_cache);
        cache.is_some_and(|cache| cache.try_refund(tokens)) || self.atomic_bucket.try_refund(tokens)
    }
}
