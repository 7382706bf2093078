//! `KeyWaitQueue`, which orders the callers of one process that wait for one key.
//!
//! While the limit is exhausted, only the first waiter calls Redis, which prevents a retry storm. When there are
//! tokens for several waiters, or Redis is unavailable, that many call concurrently.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::policy::{Policy, PolicyKind};

pub(super) struct KeyWaitQueue {
    /// A waiter holds a permit while it calls Redis or sleeps until its retry time. The semaphore is FIFO.
    permits: Semaphore,
    /// The total number of permits, at least 1.
    concurrency: AtomicUsize,
    pub(super) waiter_count: AtomicUsize,
    /// The tokens that all waiters still require.
    pub(super) requested_tokens: AtomicU64,
    /// The largest request that has been enqueued, which is an upper bound for that of the first waiter.
    pub(super) max_request_tokens: AtomicU64,
    /// An upper bound on the balance at the latest reply.
    pub(super) available_tokens: AtomicU64,
}

impl KeyWaitQueue {
    pub(super) fn new() -> Self {
        Self {
            permits: Semaphore::new(1),
            concurrency: 1.into(),
            waiter_count: 0.into(),
            requested_tokens: 0.into(),
            max_request_tokens: 0.into(),
            available_tokens: 0.into(),
        }
    }

    pub(super) async fn acquire_permit(&self) -> Option<SemaphorePermit<'_>> {
        self.permits.acquire().await.ok()
    }

    /// Raises the number of permits to `concurrency`, but not above the number of waiters.
    pub(super) fn increase_concurrency(&self, concurrency: u64) {
        let concurrency = concurrency.min(self.waiter_count.load(Relaxed) as u64) as usize;
        let previous_concurrency = self.concurrency.fetch_max(concurrency, Relaxed);
        self.permits.add_permits(concurrency.saturating_sub(previous_concurrency));
    }

    /// Lowers the concurrency by one unless it is 1. If this returns `true`, the caller must forget its permit.
    pub(super) fn decrease_concurrency(&self) -> bool {
        self.concurrency
            .fetch_update(Relaxed, Relaxed, |concurrency| (concurrency > 1).then(|| concurrency - 1))
            .is_ok()
    }

    /// Returns a lower bound on the time from the first waiter's grant to that of a new request for `tokens`.
    pub(super) fn estimate_queue_delay(&self, tokens: u64, policy: &Policy) -> Duration {
        let missing_tokens = tokens
            .saturating_add(self.requested_tokens.load(Relaxed))
            .saturating_sub(self.max_request_tokens.load(Relaxed))
            .saturating_sub(self.available_tokens.load(Relaxed));
        estimate_accrual_time(missing_tokens, policy)
    }
}

/// Returns a lower bound on the time that a limit needs, directly after a grant, to grant `tokens` more.
pub(super) fn estimate_accrual_time(tokens: u64, policy: &Policy) -> Duration {
    let seconds = match policy.kind {
        PolicyKind::Bucket { rate, .. } if tokens > 0 => tokens as f64 / rate.as_per_second(),
        PolicyKind::Window { rate, .. } => {
            (tokens / rate.amount().max(1)) as f64 * rate.period().as_secs_f64()
        }
        _ => 0.0,
    };
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
