//! The remaining quota of a limiter, for the HTTP layer's response headers.

use std::cmp::Reverse;
use std::time::Duration;

use super::super::handle::Limiter;
use crate::denied::{Denied, DeniedKind};
use crate::policy::{Policy, Rate};
use crate::scheduler::Node;
use crate::time::Nanos;

/// The size and the remaining tokens of one limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuotaStatus {
    /// The burst, which is `u64::MAX` if unlimited.
    pub(crate) limit: u64,
    pub(crate) rate: Option<Rate>,
    /// The tokens per request, which is greater than zero.
    pub(crate) cost: u64,
    pub(crate) remaining: u64,
    /// The time until the balance is full. `None` if that never happens or is unknown.
    pub(crate) reset_delay: Option<Duration>,
}

impl QuotaStatus {
    pub(crate) fn new(policy: &Policy, cost: u64, remaining: u64, full_at: Nanos, now: Nanos) -> Self {
        let reset_delay = Denied::new(DeniedKind::Exhausted, full_at, now).retry_after();
        Self { limit: policy.burst(), rate: policy.rate(), cost, remaining, reset_delay }
    }

    /// Returns the status with fewer remaining requests or, if those are equal, the one that takes longer to fill.
    pub(crate) fn min_by_remaining(self, other: Self) -> Self {
        std::cmp::min_by_key(self, other, |status| {
            let remaining_requests = status.remaining / status.cost;
            (remaining_requests, Reverse(status.reset_delay.unwrap_or(Duration::MAX)))
        })
    }
}

impl Limiter {
    /// The most restrictive status among this limiter and its ancestors, for requests of `cost` tokens.
    pub(crate) fn quota_status(&self, cost: u64) -> QuotaStatus {
        let mut guard = self.lock();
        let scheduler = guard.scheduler_for_query();
        let compute_status = |node: &Node| {
            let (remaining, full_at) = scheduler.compute_quota_status(node);
            QuotaStatus::new(&node.policy, cost, remaining, full_at, scheduler.now())
        };
        let own_status = compute_status(scheduler.node(self.node()));
        let ancestors = scheduler.path_nodes(self.node()).skip(1);
        ancestors.map(compute_status).fold(own_status, QuotaStatus::min_by_remaining)
    }
}
