//! The remote rules, whose limits are on Redis. They are charged after the local rules, in one atomic step.
//!
//! `disabled.rs` replaces this module in a build without the `redis` feature, and must have the same interface.

use std::time::Duration;

use super::pending_grants::RuleGrant;
use super::rule_limiter::Charge;
use super::rules::{MergedDenial, Rules};
use crate::client_key::ClientKey;
use crate::denied::Denied;
use crate::limiter::QuotaStatus;
use crate::redis::ExactGrant;
use crate::redis::multi_limit::RemoteCharges;
pub(super) use crate::redis::multi_limit::RemoteWaiters;

/// The grants that the remote rules issued to one request.
pub(super) struct RemoteGrants(Vec<RuleGrant<ExactGrant>>);

impl RemoteGrants {
    /// Refunds each grant whose rule index satisfies `should_refund`. If Redis is unavailable, it stays charged.
    pub(super) async fn refund_if(self, should_refund: impl Fn(usize) -> bool) {
        for RuleGrant { rule_index, grant } in self.0 {
            if should_refund(rule_index) {
                _ = grant.settle(0).await;
            }
        }
    }
}

/// The remote rules for which a request has a nonzero cost. Both fields are in the order of the rules.
struct RemoteSelection {
    rule_indices: Vec<usize>,
    charges: RemoteCharges,
}

impl Rules {
    /// Panics unless one atomic step can charge all of the remote rules.
    #[track_caller]
    pub(super) fn assert_single_remote_group(&self) {
        let unit_charges = vec![Charge { key: ClientKey::MISSING, cost: 1 }; self.as_slice().len()];
        self.select_remote(&unit_charges).charges.assert_same_group();
    }

    fn select_remote(&self, charges: &[Charge]) -> RemoteSelection {
        let mut rule_indices = Vec::new();
        let mut remote_charges = Vec::new();
        for (rule_index, (rule, charge)) in self.as_slice().iter().zip(charges).enumerate() {
            if charge.cost == 0 {
                continue;
            }
            if let Some(limiter) = rule.limiter.resolve_remote(charge.key) {
                let limiter = if rule.has_response_predicate() { limiter.into_refundable() } else { limiter };
                rule_indices.push(rule_index);
                remote_charges.push((limiter, charge.cost));
            }
        }
        RemoteSelection { rule_indices, charges: RemoteCharges(remote_charges) }
    }

    /// Charges all of the remote rules or none. If only one applies, the request waits in its queue for up to
    /// `max_wait`.
    pub(super) async fn charge_remote(
        &self,
        charges: &[Charge],
        max_wait: Option<Duration>,
    ) -> Result<RemoteGrants, Denied> {
        let selection = self.select_remote(charges);
        let grants = selection.charges.acquire_all(max_wait).await?;
        let indexed_grants = selection.rule_indices.into_iter().zip(grants);
        Ok(RemoteGrants(indexed_grants.map(|(rule_index, grant)| RuleGrant { rule_index, grant }).collect()))
    }

    /// Registers a request that will retry as a waiter of each remote limit that denied it, unless `waiters` shows that
    /// it is registered. Fails if a queue is too long for the request to be served within `max_wait`.
    pub(super) fn join_remote_queues(
        &self,
        charges: &[Charge],
        waiters: &mut RemoteWaiters,
        max_wait: Duration,
    ) -> Result<(), Denied> {
        self.select_remote(charges).charges.join_wait_queues(waiters, max_wait)
    }

    /// Returns the longest of `denied` and the cached denials of the remote rules. It does not call Redis.
    pub(super) fn merge_cached_denials(&self, charges: &[Charge], denied: Denied) -> MergedDenial {
        match self.select_remote(charges).charges.find_local_denial() {
            Some((cached, remote_quota)) => {
                MergedDenial { denied: denied.max_by_retry_delay(cached), remote_quota }
            }
            None => MergedDenial { denied, remote_quota: None },
        }
    }

    /// Returns the quota of the most restrictive remote rule, at the cost of one round trip per rule.
    pub(super) async fn fetch_remote_quota(&self, charges: &[Charge]) -> Option<QuotaStatus> {
        self.select_remote(charges).charges.fetch_quota_status().await
    }
}
