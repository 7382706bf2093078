//! The public methods that acquire tokens from one limiter.

use std::ops::RangeBounds;
use std::time::Duration;

use super::acquire_future::{Acquire, yield_if_denied};
use super::grant::Grant;
use super::grant_slot::{GrantSlot, SettleMode};
use super::handle::Limiter;
use super::lock_free::FastPathResult;
use crate::denied::{Denied, DeniedKind};
use crate::scheduler::{AcquireMode, TokenRequest, resolve_range};

impl Limiter {
    /// Acquires `tokens` without waiting, or acquires none and returns the reason.
    ///
    /// No runtime is needed. A request for zero tokens always succeeds.
    ///
    /// # Errors
    ///
    /// If the balance is below `tokens`, if other calls are waiting for the same tokens, or if `tokens` exceeds the
    /// burst. [`Denied`] reports the cause and the retry time.
    ///
    /// ```
    /// use tokio_shaper::{Limiter, Policy, Rate};
    ///
    /// let logins = Limiter::new(Policy::token_bucket(Rate::per_minute(5), 2));
    /// assert!(logins.try_acquire(2).is_ok());
    /// assert!(logins.try_acquire(1).is_err());
    /// ```
    #[inline(always)]
    pub fn try_acquire(&self, tokens: u64) -> Result<(), Denied> {
        match self.shared.try_debit_lock_free(self.node(), tokens, AcquireMode::Try) {
            FastPathResult::Granted => Ok(()),
            _ if tokens == 0 => Ok(()),
            FastPathResult::Denied(retry_delay) => Err(Denied::new(DeniedKind::Exhausted, retry_delay, 0)),
            FastPathResult::NeedsLock => self.try_acquire_locked(tokens),
        }
    }

    #[inline(never)]
    fn try_acquire_locked(&self, tokens: u64) -> Result<(), Denied> {
        self.lock().debit_or_deny(tokens).map(drop)
    }

    /// The fast path of a hot thread: debits `tokens` without the lock and without Tokio's cooperative budget.
    ///
    /// Returns `false` if it cannot, or if this is one of the calls that must consume budget.
    #[inline(always)]
    fn try_acquire_unbudgeted(&self, tokens: u64) -> bool {
        self.shared.local_cache().is_some_and(|cache| cache.try_skip_coop_budget())
            && self.shared.try_debit_lock_free(self.node(), tokens, AcquireMode::Wait)
                == FastPathResult::Granted
    }

    /// Denies a request for `tokens` if its minimum wait exceeds `max_wait`.
    pub(super) fn check_max_wait(&self, tokens: u64, max_wait: Duration) -> Result<(), Denied> {
        let denied = self.lock().scheduler_mut().compute_timeout_denial(self.node(), tokens);
        if denied.retry_after().is_some_and(|wait| wait <= max_wait) {
            Ok(())
        } else {
            Err(self.record_timeout(tokens))
        }
    }

    /// Counts and returns the denial of a request for `tokens` whose wait is too long.
    pub(super) fn record_timeout(&self, tokens: u64) -> Denied {
        let mut guard = self.lock();
        let denied = guard.scheduler_mut().compute_timeout_denial(self.node(), tokens);
        guard.record_denial(tokens, denied)
    }

    /// Waits until `tokens` are available, and acquires them.
    ///
    /// Calls are granted in the order of their first poll. `tokens` may exceed the burst, in which case the call
    /// accumulates tokens as they accrue. A request for zero tokens completes immediately.
    ///
    /// # Cancel safety
    ///
    /// A dropped call acquires nothing, and loses its queue position.
    ///
    /// If a call is kept but no longer polled, the tokens that are offered to it pass to the next caller. It retains
    /// its queue position until it is polled again. A call above the burst stops accumulating within a second.
    /// The tokens that it accumulated before it was dropped are refunded only up to the burst.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a Tokio runtime, or in one with no time driver.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tokio_shaper::{Limiter, Policy, Rate};
    ///
    /// let limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(10)));
    /// let start = tokio::time::Instant::now();
    /// for _ in 0..4 {
    ///     limiter.acquire(1).await;
    /// }
    /// assert_eq!(start.elapsed().as_millis(), 300);
    /// # }
    /// ```
    #[inline]
    pub async fn acquire(&self, tokens: u64) {
        if tokens > 0 && !self.try_acquire_unbudgeted(tokens) {
            Acquire::new(self, TokenRequest::exactly(tokens), SettleMode::SamePoll).await;
        }
    }

    /// Waits up to `max_wait` until `tokens` are available, and acquires them.
    ///
    /// # Errors
    ///
    /// Immediately, if the rate and the queued calls imply a wait longer than `max_wait`. Otherwise after `max_wait`,
    /// if the tokens have not been granted by then. The retry time is the minimum wait of a new call.
    ///
    /// # Cancel safety
    ///
    /// As for [`acquire`](Self::acquire).
    ///
    /// # Panics
    ///
    /// As for [`acquire`](Self::acquire).
    pub async fn acquire_within(&self, tokens: u64, max_wait: Duration) -> Result<(), Denied> {
        if tokens == 0 || self.try_acquire_unbudgeted(tokens) {
            return Ok(());
        }
        self.acquire_with_timeout(tokens, max_wait, SettleMode::SamePoll).await
    }

    #[inline]
    pub(super) async fn acquire_with_timeout(
        &self,
        tokens: u64,
        max_wait: Duration,
        settle_mode: SettleMode<'_>,
    ) -> Result<(), Denied> {
        let mut acquire = Acquire::new(self, TokenRequest::exactly(tokens), settle_mode);
        if acquire.try_debit().await {
            return Ok(());
        }
        yield_if_denied(self.check_max_wait(tokens, max_wait)).await?;
        let result = tokio::time::timeout(max_wait, acquire).await;
        result.map_err(|_| self.record_timeout(tokens))
    }

    /// Waits for the minimum of `range`, and acquires as many tokens as are available, up to its maximum.
    ///
    /// Use it to size a batch, or to acquire an estimated cost and [settle](Grant::settle) it later. A range that
    /// starts at zero never waits. The grant never exceeds the end of the range, even if the range is empty.
    ///
    /// # Cancel safety
    ///
    /// As for [`acquire`](Self::acquire).
    ///
    /// # Panics
    ///
    /// As for [`acquire`](Self::acquire).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tokio_shaper::{Limiter, Policy, Rate};
    ///
    /// let limiter = Limiter::new(Policy::token_bucket(Rate::per_second(100), 100));
    /// let grant = limiter.reserve(1..=500).await;
    /// assert_eq!(grant.amount(), 100);
    ///
    /// let fetched_count = 30;
    /// grant.settle(fetched_count);
    /// assert_eq!(limiter.available(), 70);
    /// # }
    /// ```
    pub async fn reserve(&self, range: impl RangeBounds<u64>) -> Grant {
        let (min_tokens, max_tokens) = resolve_range(range);
        let request = TokenRequest::between(min_tokens, max_tokens);
        let mut slot = GrantSlot::new(self.clone());
        {
            let mut acquire = Acquire::new(self, request, SettleMode::Delayed(&mut slot));
            if min_tokens > 0 {
                acquire.await;
            } else {
                acquire.try_debit().await;
            }
        }
        Grant { slot }
    }

    /// Debits `tokens` unconditionally, going into debt if necessary, and returns the time until the debt is repaid.
    ///
    /// The result is zero if there is no debt, and [`Duration::MAX`] if the debt is never repaid. No request is granted
    /// during a debt. Use it with [`ready`](Self::ready) when a cost is known only after the work is done.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tokio_shaper::{Limiter, Policy, Rate};
    ///
    /// let limiter = Limiter::new(Policy::token_bucket(Rate::per_second(100), 100));
    /// assert_eq!(limiter.charge(300).as_secs(), 2);
    ///
    /// let start = tokio::time::Instant::now();
    /// limiter.ready().await;
    /// assert_eq!(start.elapsed().as_secs(), 2);
    /// # }
    /// ```
    pub fn charge(&self, tokens: u64) -> Duration {
        let has_tokens = tokens > 0
            && self.shared.try_debit_lock_free(self.node(), tokens, AcquireMode::Wait)
                == FastPathResult::Granted;
        if has_tokens { Duration::ZERO } else { self.lock().charge(tokens) }
    }

    /// Waits until the limiter is not in debt, paused or blocked. It acquires no tokens.
    ///
    /// The call is queued behind earlier calls.
    ///
    /// # Cancel safety
    ///
    /// A dropped call loses only its queue position.
    ///
    /// # Panics
    ///
    /// As for [`acquire`](Self::acquire).
    pub async fn ready(&self) {
        Acquire::new(self, TokenRequest::exactly(0), SettleMode::SamePoll).await;
    }
}
