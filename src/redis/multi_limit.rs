//! The operations with which the HTTP layer applies several exact limits to one request.

use std::time::Duration;

use super::exact::group;
use super::exact::limit::{ExactOutcome, LocalCheck};
use super::exact::limiter::{ExactGrant, ExactLimiter};
use super::exact::script::{DebitKind, Operation};
use super::exact::waiter::RemoteWaiter;
use crate::denied::Denied;
use crate::limiter::QuotaStatus;
use crate::time::NEVER;

/// The exact limits that apply to one request, each with the request's cost. No cost is zero.
pub(crate) struct RemoteCharges(pub(crate) Vec<(ExactLimiter, u64)>);

/// A request's entries in the wait queues of the limits that denied it. Dropping this removes them.
#[derive(Default)]
pub(crate) struct RemoteWaiters(Vec<RemoteWaiter>);

impl RemoteCharges {
    /// Panics if there are several limits and they cannot be debited in one script call.
    #[track_caller]
    pub(crate) fn assert_same_group(&self) {
        if let [(first, _), _, ..] = &self.0[..] {
            let limiters = self.0.iter().map(|(limiter, _)| limiter);
            group::assert_same_group(&first.limit.store, &first.limit.key_names.group, limiters);
        }
    }

    /// Debits every cost or none, and returns one grant per limit.
    ///
    /// With a single limit, the request waits in that limit's queue for up to `max_wait`. With several limits, or if
    /// `max_wait` is `None`, it makes one attempt.
    pub(crate) async fn acquire_all(&self, max_wait: Option<Duration>) -> Result<Vec<ExactGrant>, Denied> {
        match &self.0[..] {
            [] => Ok(Vec::new()),
            [(limiter, cost)] => {
                let debit = if max_wait.is_some() {
                    limiter.wait_and_debit(*cost, *cost, max_wait).await?
                } else {
                    limiter.try_debit(*cost).await?
                };
                Ok(vec![limiter.create_grant(debit)])
            }
            charges => {
                let costs = Vec::from_iter(charges.iter().map(|(limiter, cost)| (limiter, *cost)));
                let debits = group::try_debit_all(&costs).await?;
                Ok(charges
                    .iter()
                    .zip(debits)
                    .map(|((limiter, _), debit)| limiter.create_grant(debit))
                    .collect())
            }
        }
    }

    /// Enqueues a request that will retry, on each limit that is known to deny it. Does nothing if `waiters` is
    /// already populated. Fails if a queue is too long to be served within `max_wait`.
    pub(crate) fn join_wait_queues(
        &self,
        waiters: &mut RemoteWaiters,
        max_wait: Duration,
    ) -> Result<(), Denied> {
        if !waiters.0.is_empty() {
            return Ok(());
        }
        for (limiter, cost) in &self.0 {
            if limiter.find_local_denial(*cost).is_some() {
                let waiter = RemoteWaiter::enqueue(&limiter.limit, &limiter.key, *cost, Some(max_wait))
                    .map_err(|denied| limiter.limit.record_denial(*cost, denied))?;
                waiters.0.push(waiter);
            }
        }
        Ok(())
    }

    /// Returns the longest denial that is known without a Redis call. If the denied cost is 1, the limit must be
    /// empty, so its quota status is returned too.
    pub(crate) fn find_local_denial(&self) -> Option<(Denied, Option<QuotaStatus>)> {
        let denials = self.0.iter().filter_map(|&(ref limiter, cost)| {
            let denied = limiter.find_local_denial(cost)?;
            let status = (cost == 1).then(|| QuotaStatus::new(&limiter.policy(), cost, 0, NEVER, 0));
            Some((denied, status))
        });
        denials
            .reduce(|longest, next| if next.0.is_more_restrictive_than(longest.0) { next } else { longest })
    }

    /// Returns the status of the limit with the fewest remaining requests. Makes one round trip per limit.
    pub(crate) async fn fetch_quota_status(&self) -> Option<QuotaStatus> {
        let mut statuses = Vec::new();
        for (limiter, cost) in &self.0 {
            statuses.extend(limiter.fetch_quota_status(*cost).await);
        }
        statuses.into_iter().reduce(QuotaStatus::min_by_remaining)
    }
}

impl ExactLimiter {
    /// Queries the remaining quota. Returns `None` if the store is unhealthy or Redis does not decide the call.
    async fn fetch_quota_status(&self, cost: u64) -> Option<QuotaStatus> {
        let policy = self.policy();
        if !self.limit.store.client.lock_health().is_healthy() {
            return None;
        }
        let ExactOutcome::Redis(reply) = self.limit.execute(&self.key, Operation::Peek(policy.burst())).await
        else {
            return None;
        };
        let refill_nanos = reply.next_denial.map_or(0, |denied| denied.available_at(0));
        Some(QuotaStatus::new(&policy, cost, reply.available_tokens, refill_nanos, 0))
    }

    /// Returns the denial of a request for `tokens` that follows from the policy or the denial cache.
    fn find_local_denial(&self, tokens: u64) -> Option<Denied> {
        match self.limit.check_locally(&self.key, Operation::debit_exactly(tokens, DebitKind::Final)) {
            LocalCheck::Denied(denied) => Some(denied),
            LocalCheck::NeedsRedis(_) | LocalCheck::Unlimited => None,
        }
    }
}
