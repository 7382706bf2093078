//! `ExactLimiter` and `ExactGrant`, the public handles on one key of an exact limit.

use std::fmt;
use std::ops::RangeBounds;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::limit::{EncodedPolicy, ExactLimit, ExactOutcome, RedisKey, unavailable_denial};
use super::script::{DebitKind, MAX_SCRIPT_INTEGER, Operation};
use super::wait_queue::estimate_accrual_time;
use super::waiter::RemoteWaiter;
use crate::denied::{Denied, DeniedKind};
use crate::limiter::{Grant, resolve_range};
use crate::policy::Policy;
use crate::redis::error::Error;
use crate::stats::Stats;
use crate::time::to_nanos;

/// How long a waiter waits on a fallback limiter before it tries Redis again, so that it detects a recovery soon.
const MAX_FALLBACK_WAIT: Duration = Duration::from_secs(1);

/// A limit that all instances share, or one key of an [`ExactKeyed`](crate::redis::ExactKeyed).
///
/// Its methods are async versions of those of [`Limiter`](crate::Limiter). Redis decides each call atomically by its
/// own clock. If it does not reply within the timeout, the [`Outage`](crate::redis::Outage) policy decides. There is
/// no slack, and windows are aligned to the Unix epoch. The policies `unlimited` and `blocked` are decided without
/// Redis, and cannot be paused.
///
/// The waiters of one process are served in FIFO order. Between processes, and between a waiter and `try_acquire`, the
/// first request to reach Redis is served first.
///
/// # Cancel safety
///
/// A call that is dropped or that times out may still have been debited, but never twice. The same applies to the parts
/// that a request above the burst has accumulated. Tokens are never granted without being debited.
#[derive(Clone)]
pub struct ExactLimiter {
    pub(in crate::redis) limit: Arc<ExactLimit>,
    pub(in crate::redis) key: RedisKey,
    /// The kind of every debit through this handle. It is `Final` in the handles that users hold.
    pub(super) debit_kind: DebitKind,
}

// No caller code runs while the shared state is being modified, so a caller's panic cannot leave it inconsistent.
impl UnwindSafe for ExactLimiter {}
impl RefUnwindSafe for ExactLimiter {}

/// Tokens from [`ExactLimiter::reserve`]. [`settle`](Self::settle) corrects the amount once the actual cost is known.
#[derive(Debug)]
#[must_use = "the grant reports how many tokens were debited"]
pub struct ExactGrant {
    limiter: ExactLimiter,
    amount: u64,
    /// `None` once `settle` has started the refund.
    source: Option<DebitSource>,
}

/// Tokens that have been debited but not yet recorded in the statistics.
pub(crate) struct RemoteDebit {
    pub(super) tokens: u64,
    pub(super) source: DebitSource,
}

/// Where tokens were debited, which is where a refund must go.
#[derive(Debug)]
pub(crate) enum DebitSource {
    /// `debited_at` is the key's time, in microseconds since the Unix epoch.
    Redis { debited_at: u64 },
    /// A fallback limiter, or the unlimited one.
    Local(Grant),
}

/// The result of a successful [`ExactLimiter::attempt_debit`].
struct DebitAttempt {
    debit: RemoteDebit,
    /// The balance after the debit.
    available_tokens: u64,
}

impl ExactLimiter {
    pub(in crate::redis) fn new(limit: Arc<ExactLimit>, key: RedisKey) -> Self {
        Self { limit, key, debit_kind: DebitKind::Final }
    }

    /// Returns a handle to the same key whose debits can be refunded exactly.
    pub(crate) fn into_refundable(self) -> Self {
        Self { debit_kind: DebitKind::Refundable, ..self }
    }

    /// Acquires `tokens` if they are available now. Otherwise it debits nothing.
    ///
    /// A denial is [cached briefly](crate::guide::fleet#exact-limits-and-leases), or until a policy change. If it is
    /// repeated for a larger request, its retry time is a lower bound.
    ///
    /// # Errors
    ///
    /// - The errors of [`Limiter::try_acquire`](crate::Limiter::try_acquire).
    /// - [`DeniedKind::Unavailable`], if Redis is unavailable and the outage policy denies the call.
    /// - [`DeniedKind::Overloaded`], if the [local backlog](crate::guide::fleet#when-redis-fails) is full or has
    ///   delayed this call for too long. The methods that wait retry instead.
    pub async fn try_acquire(&self, tokens: u64) -> Result<(), Denied> {
        if tokens > 0 {
            let debit = self.try_debit(tokens).await?;
            self.commit_debit(debit);
        }
        Ok(())
    }

    /// Waits for `tokens` and acquires them. `tokens` may exceed the burst.
    ///
    /// # Errors
    ///
    /// [`DeniedKind::Unavailable`], if Redis is unavailable and the outage policy denies the call. A caller that is
    /// queued behind others receives this error within two timeouts.
    pub async fn acquire(&self, tokens: u64) -> Result<(), Denied> {
        if tokens > 0 {
            let debit = self.wait_and_debit(tokens, tokens, None).await?;
            self.commit_debit(debit);
        }
        Ok(())
    }

    /// Waits up to `max_wait` for `tokens` and acquires them.
    ///
    /// # Errors
    ///
    /// The error of [`acquire`](Self::acquire), or [`DeniedKind::TimedOut`] as soon as the wait is known to exceed
    /// `max_wait`. A Redis call that is in flight at that time may continue until its timeout.
    pub async fn acquire_within(&self, tokens: u64, max_wait: Duration) -> Result<(), Denied> {
        if tokens > 0 {
            let debit = self.wait_and_debit(tokens, tokens, Some(max_wait)).await?;
            self.commit_debit(debit);
        }
        Ok(())
    }

    /// Waits for the minimum of `range`, and acquires as many tokens as are available up to its maximum.
    ///
    /// # Errors
    ///
    /// The same as for [`acquire`](Self::acquire).
    pub async fn reserve(&self, range: impl RangeBounds<u64>) -> Result<ExactGrant, Denied> {
        let empty_debit = RemoteDebit { tokens: 0, source: DebitSource::Redis { debited_at: 0 } };
        let limiter = self.clone().into_refundable();
        let debit = match resolve_range(range) {
            (_, 0) => empty_debit,
            (0, max_tokens) => match limiter.attempt_debit(1, max_tokens, Duration::ZERO).await {
                Ok(attempt) => attempt.debit,
                Err(denied) if denied.kind() == DeniedKind::Unavailable => {
                    return Err(self.limit.record_denial(0, denied));
                }
                Err(_) => empty_debit,
            },
            (min_tokens, max_tokens) => limiter.wait_and_debit(min_tokens, max_tokens, None).await?,
        };
        Ok(self.create_grant(debit))
    }

    /// Waits until the limit is not in debt, paused or blocked. It debits no tokens.
    ///
    /// # Errors
    ///
    /// The same as for [`acquire`](Self::acquire).
    pub async fn ready(&self) -> Result<(), Denied> {
        let debit = self.wait_and_debit(0, 0, None).await?;
        self.commit_debit(debit);
        Ok(())
    }

    /// Debits `tokens` that were already used, even if that causes debt. Returns the time until the debt is repaid.
    ///
    /// # Errors
    ///
    /// The same as for [`acquire`](Self::acquire).
    pub async fn charge(&self, tokens: u64) -> Result<Duration, Denied> {
        let debt_duration = match self.limit.execute(&self.key, Operation::Charge(tokens)).await {
            ExactOutcome::Redis(reply) => {
                reply.next_denial.and_then(|denied| denied.retry_after()).unwrap_or(Duration::MAX)
            }
            ExactOutcome::Local(limiter) => limiter.charge(tokens),
            ExactOutcome::Denied(denied) if denied.kind() == DeniedKind::Blocked => Duration::MAX,
            ExactOutcome::Denied(denied) => return Err(self.limit.record_denial(tokens, denied)),
        };
        self.limit.record_grant(tokens, 0);
        Ok(debt_duration)
    }

    /// Denies all requests on every instance for `duration`.
    ///
    /// # Errors
    ///
    /// [`DeniedKind::Unavailable`], if Redis is unavailable.
    pub async fn pause_for(&self, duration: Duration) -> Result<(), Denied> {
        self.update_remote_state(Operation::Pause { micros: to_nanos(duration).div_ceil(1_000) }).await
    }

    /// Restores the full balance. Other instances may briefly repeat a cached denial.
    ///
    /// # Errors
    ///
    /// [`DeniedKind::Unavailable`], if Redis is unavailable.
    pub async fn reset(&self) -> Result<(), Denied> {
        self.update_remote_state(Operation::Reset).await
    }

    /// Returns the maximum number of tokens that [`try_acquire`](Self::try_acquire) would grant now.
    ///
    /// # Errors
    ///
    /// The same as for [`acquire`](Self::acquire).
    pub async fn available(&self) -> Result<u64, Denied> {
        match self.limit.execute(&self.key, Operation::Peek(0)).await {
            ExactOutcome::Redis(reply) => Ok(reply.available_tokens),
            ExactOutcome::Local(limiter) => Ok(limiter.available()),
            ExactOutcome::Denied(denied) if denied.kind() == DeniedKind::Blocked => Ok(0),
            ExactOutcome::Denied(denied) => Err(denied),
        }
    }

    /// Changes the policy that this process applies. On a key of an `ExactKeyed`, it changes only that key's policy.
    ///
    /// The tokens already used count against the new policy. If instances have different policies, each counts the
    /// traffic of all instances against its own.
    ///
    /// # Errors
    ///
    /// Fails if `policy` cannot be stored in Redis. See [`Store::limiter`](crate::redis::Store::limiter).
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        let encoded_policy = EncodedPolicy::new(policy)?;
        self.limit.update_policies(|state| {
            state.key_policies.insert(Arc::clone(&self.key), encoded_policy);
        });
        Ok(())
    }

    /// Returns the policy that this process applies.
    pub fn policy(&self) -> Policy {
        self.limit.lock_state().resolve_policy(&self.key).policy.clone()
    }

    /// Returns the statistics of this process. On a key of an `ExactKeyed`, they cover all keys.
    pub fn stats(&self) -> Stats {
        let state = self.limit.lock_state();
        let stats = state.counters.to_stats(state.granted_tokens.0, state.waiter_count);
        Stats { unsettled: state.unsettled_tokens.0, ..stats }
    }

    /// Applies an operation for which a fallback limiter is no substitute. It succeeds without effect if the policy is
    /// unlimited or blocked, because those have no state.
    async fn update_remote_state(&self, operation: Operation) -> Result<(), Denied> {
        match self.limit.execute(&self.key, operation).await {
            ExactOutcome::Local(_) if self.policy().rate().is_some() => Err(unavailable_denial()),
            ExactOutcome::Denied(denied) if denied.kind() != DeniedKind::Blocked => Err(denied),
            _ => Ok(()),
        }
    }

    /// Records `debit` as a grant that cannot be refunded.
    fn commit_debit(&self, debit: RemoteDebit) {
        self.limit.record_grant(debit.tokens, 0);
    }

    /// Records `debit` as an unsettled grant.
    pub(crate) fn create_grant(&self, RemoteDebit { tokens, source }: RemoteDebit) -> ExactGrant {
        self.limit.record_grant(tokens, tokens);
        ExactGrant { limiter: self.clone(), amount: tokens, source: Some(source) }
    }

    /// Debits `tokens` without waiting. Records a denial in the statistics, and leaves recording a grant to the caller.
    pub(crate) async fn try_debit(&self, tokens: u64) -> Result<RemoteDebit, Denied> {
        let operation = Operation::debit_exactly(tokens, self.debit_kind);
        let result = match self.limit.execute(&self.key, operation).await {
            ExactOutcome::Redis(reply) => match reply.denial() {
                Some(denied) => Err(denied),
                None => Ok(DebitSource::Redis { debited_at: reply.decided_at }),
            },
            ExactOutcome::Local(limiter) => limiter.try_reserve(tokens).map(DebitSource::Local),
            ExactOutcome::Denied(denied) => Err(denied),
        };
        let source = result.map_err(|denied| self.limit.record_denial(tokens, denied))?;
        Ok(RemoteDebit { tokens, source })
    }

    /// Makes one attempt to debit, and records nothing in the statistics. If a fallback limiter decides, waits on it for
    /// up to `fallback_timeout`.
    async fn attempt_debit(
        &self,
        min_tokens: u64,
        max_tokens: u64,
        fallback_timeout: Duration,
    ) -> Result<DebitAttempt, Denied> {
        let max_tokens_per_call = max_tokens.min(MAX_SCRIPT_INTEGER);
        let operation =
            Operation::Debit { min_tokens, max_tokens: max_tokens_per_call, kind: self.debit_kind };
        match self.limit.execute(&self.key, operation).await {
            ExactOutcome::Redis(reply) => {
                if let Some(denied) = reply.denial() {
                    return Err(denied);
                }
                let source = DebitSource::Redis { debited_at: reply.decided_at };
                let debit = RemoteDebit { tokens: reply.granted_tokens, source };
                Ok(DebitAttempt { debit, available_tokens: reply.available_tokens })
            }
            ExactOutcome::Local(limiter) => {
                let grant = timeout(fallback_timeout, limiter.reserve(min_tokens..=max_tokens))
                    .await
                    .map_err(|_| Denied::new(DeniedKind::Exhausted, 0, 0))?;
                let debit = RemoteDebit { tokens: grant.amount(), source: DebitSource::Local(grant) };
                Ok(DebitAttempt { debit, available_tokens: limiter.available() })
            }
            ExactOutcome::Denied(denied) => Err(denied),
        }
    }

    /// Waits up to `max_wait` for `min_tokens`, and debits up to `max_tokens`. Records a denial in the statistics, and
    /// leaves recording a grant to the caller.
    pub(crate) async fn wait_and_debit(
        &self,
        min_tokens: u64,
        max_tokens: u64,
        max_wait: Option<Duration>,
    ) -> Result<RemoteDebit, Denied> {
        let policy = self.policy();
        let started_at = Instant::now();
        let record_denial = |denied| self.limit.record_denial(min_tokens, denied);
        let min_wait = estimate_accrual_time(min_tokens.saturating_sub(policy.burst()), &policy);
        if max_wait.is_some_and(|max_wait| min_wait > max_wait) {
            // Deny now, or the request would accumulate and waste tokens before it times out.
            tokio::task::coop::consume_budget().await;
            return Err(record_denial(Denied::new(DeniedKind::TimedOut, to_nanos(min_wait), 0)));
        }
        let has_waiters = self.limit.lock_state().wait_queues.contains_key(&self.key);
        if !has_waiters {
            match self.attempt_debit(min_tokens, max_tokens, Duration::ZERO).await {
                Ok(attempt) => return Ok(attempt.debit),
                Err(denied) if denied.kind() == DeniedKind::Unavailable => return Err(record_denial(denied)),
                Err(_) => {}
            }
        }
        let remaining_wait = || max_wait.map(|max_wait| max_wait.saturating_sub(started_at.elapsed()));
        self.wait_in_queue(min_tokens, max_tokens, remaining_wait).await.map_err(record_denial)
    }

    /// Joins the key's wait queue, waits for a permit, and retries at each retry time. A request above the burst is
    /// accumulated in parts of a quarter of the burst or more.
    async fn wait_in_queue(
        &self,
        min_tokens: u64,
        max_tokens: u64,
        remaining_wait: impl Fn() -> Option<Duration>,
    ) -> Result<RemoteDebit, Denied> {
        tokio::task::coop::consume_budget().await;
        let mut waiter = RemoteWaiter::enqueue(&self.limit, &self.key, min_tokens, remaining_wait())?;
        let queue = Arc::clone(&waiter.queue);
        let timed_out = Denied::new(DeniedKind::TimedOut, remaining_wait().map_or(0, to_nanos), 0);
        let mut accumulated_tokens = 0;
        let mut permit = None;
        loop {
            if permit.is_none() {
                let permit_timeout = remaining_wait().unwrap_or(Duration::MAX);
                permit = timeout(permit_timeout, queue.acquire_permit()).await.map_err(|_| timed_out)?;
            }
            // Subscribe before the attempt, so that a refund or a policy change during it is not missed.
            let retry_times_changed = pin!(self.limit.retry_times_changed.notified());
            let burst = self.policy().burst();
            let missing_tokens = min_tokens - accumulated_tokens;
            let (attempt_min, attempt_max) = if min_tokens > burst {
                (missing_tokens.min(burst.div_ceil(4)).max(1), missing_tokens)
            } else {
                (missing_tokens, max_tokens - accumulated_tokens)
            };
            let fallback_timeout = remaining_wait().unwrap_or(Duration::MAX).min(MAX_FALLBACK_WAIT);
            let result = self.attempt_debit(attempt_min, attempt_max, fallback_timeout).await;
            let available_tokens = match &result {
                Ok(attempt) => attempt.available_tokens,
                Err(denied) if denied.kind() == DeniedKind::Exhausted => 0,
                // The balance is unknown, so use its upper bound.
                Err(_) => burst,
            };
            queue.available_tokens.store(available_tokens, Relaxed);
            let denied = match result {
                Ok(DebitAttempt { debit, .. }) if debit.tokens >= missing_tokens => {
                    queue.increase_concurrency(available_tokens / attempt_max.max(1));
                    return Ok(RemoteDebit { tokens: accumulated_tokens + debit.tokens, ..debit });
                }
                Ok(_) if remaining_wait() == Some(Duration::ZERO) => return Err(timed_out),
                Ok(DebitAttempt { debit, .. }) => {
                    accumulated_tokens += debit.tokens;
                    waiter.reduce_request(debit.tokens);
                    continue;
                }
                Err(denied) if denied.kind() == DeniedKind::Unavailable => {
                    // Let all waiters fail concurrently, instead of one timeout after another.
                    queue.increase_concurrency(u64::MAX);
                    return Err(denied);
                }
                Err(denied) => denied,
            };
            let retry_delay = denied.retry_after().unwrap_or(Duration::MAX);
            if remaining_wait().is_some_and(|remaining| retry_delay >= remaining) {
                return Err(match denied.kind() {
                    DeniedKind::Blocked | DeniedKind::Overloaded => denied,
                    _ => Denied::new(DeniedKind::TimedOut, denied.available_at(0), 0),
                });
            }
            // Only one waiter sleeps until the retry time. The others discard their permits and queue again.
            let surplus_permit = permit.take_if(|_| queue.decrease_concurrency());
            match surplus_permit {
                Some(surplus_permit) => surplus_permit.forget(),
                None => {
                    // Another instance may refund tokens or reset the limit, which only a new call detects.
                    let time_until_stale =
                        self.limit.lock_state().denial_cache.compute_time_until_stale(&self.key);
                    _ = timeout(retry_delay.min(time_until_stale), retry_times_changed).await;
                }
            }
        }
    }
}

impl ExactGrant {
    /// Returns the number of tokens that were debited.
    pub fn amount(&self) -> u64 {
        self.amount
    }

    /// Refunds the tokens above `used_tokens`, or charges the excess if `used_tokens` exceeds the grant.
    ///
    /// The resulting balance is the same as after [`Grant::settle`].
    ///
    /// # Errors
    ///
    /// [`DeniedKind::Unavailable`], if Redis is unavailable. The whole grant then remains debited.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the refund or the charge may or may not have been applied.
    pub async fn settle(mut self, used_tokens: u64) -> Result<(), Denied> {
        let Some(unused_tokens) = self.amount.checked_sub(used_tokens) else {
            return self.limiter.charge(used_tokens - self.amount).await.map(drop);
        };
        match self.source.take() {
            Some(DebitSource::Local(grant)) if unused_tokens > 0 => {
                // For an accumulated request, `grant` covers only the last part.
                let used_from_grant = grant.amount().saturating_sub(unused_tokens);
                grant.settle(used_from_grant);
            }
            Some(DebitSource::Redis { debited_at }) if unused_tokens > 0 => {
                self.limiter
                    .update_remote_state(Operation::Refund { tokens: unused_tokens, debited_at })
                    .await?;
            }
            _ => {}
        }
        let mut state = self.limiter.limit.lock_state();
        state.granted_tokens -= unused_tokens;
        state.unsettled_tokens -= self.amount;
        // Prevents `drop` from subtracting the amount again.
        self.amount = 0;
        Ok(())
    }
}

impl Drop for ExactGrant {
    fn drop(&mut self) {
        self.limiter.limit.lock_state().unsettled_tokens -= self.amount;
    }
}

impl fmt::Debug for ExactLimiter {
    /// Omits the key, which may be a secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExactLimiter")
            .field("name", &self.limit.key_names.name)
            .field("policy", &self.policy())
            .finish_non_exhaustive()
    }
}
