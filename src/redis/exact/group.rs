//! All-or-nothing debits from several limits of one group.

use std::sync::Arc;

use super::batcher::{BatchError, KeyOperations, MAX_OPERATIONS_PER_CALL};
use super::limit::{LocalCheck, RemoteOperation, RevalidationGuard};
use super::limiter::{DebitSource, ExactLimiter, RemoteDebit};
use super::script::Operation;
use crate::denied::Denied;
use crate::limiter::debit_all_or_none;
use crate::redis::shared::StoreShared;

/// Panics unless one script call can debit all `limiters`, which requires that they belong to `store` and `group`.
#[track_caller]
pub(in crate::redis) fn assert_same_group<'a>(
    store: &Arc<StoreShared>,
    group: &Option<String>,
    mut limiters: impl ExactSizeIterator<Item = &'a ExactLimiter>,
) {
    assert!(
        limiters.len() <= MAX_OPERATIONS_PER_CALL,
        "at most {MAX_OPERATIONS_PER_CALL} limits can be checked together, got {}",
        limiters.len()
    );
    let is_same_group = group.is_some()
        && limiters.all(|limiter| {
            Arc::ptr_eq(&limiter.limit.store, store) && limiter.limit.key_names.group == *group
        });
    assert!(
        is_same_group,
        "Redis limits that are checked together must be created from the same `Store::group`"
    );
}

/// The total cost that a call debits from one key.
#[derive(Clone, Copy)]
struct KeyCost<'a> {
    limiter: &'a ExactLimiter,
    tokens: u64,
}

impl KeyCost<'_> {
    fn check_locally(self) -> LocalCheck {
        let ExactLimiter { limit, key, debit_kind } = self.limiter;
        limit.check_locally(key, Operation::debit_exactly(self.tokens, *debit_kind))
    }

    fn record_denial(self, denied: Denied) -> Denied {
        self.limiter.limit.record_denial(self.tokens, denied)
    }
}

/// Atomically debits each cost from its limit, or debits none, and returns one debit per entry of `costs`.
///
/// A denial is recorded in the statistics of the denying limit. The caller records a grant.
pub(crate) async fn try_debit_all(costs: &[(&ExactLimiter, u64)]) -> Result<Vec<RemoteDebit>, Denied> {
    tokio::task::coop::consume_budget().await;
    let _revalidation_guard = revalidate_stale_denial(costs).await;
    // `sent_costs[i]` corresponds to `operations[i]`.
    let mut operations = KeyOperations::new();
    let mut sent_costs = Vec::new();
    let mut longest_denial: Option<(KeyCost<'_>, Denied)> = None;
    for cost in sum_costs_by_key(costs) {
        match cost.check_locally() {
            LocalCheck::NeedsRedis(RemoteOperation { key_operation, .. }) => {
                operations.push(key_operation);
                sent_costs.push(cost);
            }
            LocalCheck::Denied(denied)
                if longest_denial.is_none_or(|(_, longest)| denied.is_more_restrictive_than(longest)) =>
            {
                longest_denial = Some((cost, denied));
            }
            LocalCheck::Denied(_) | LocalCheck::Unlimited => {}
        }
    }
    if let Some((cost, denied)) = longest_denial {
        return Err(cost.record_denial(denied));
    }
    if operations.is_empty() {
        return Ok(build_debits(costs, 0));
    }
    let reply = match costs[0].0.limit.store.batcher.submit_call(operations.clone()).await {
        Ok(reply) => reply,
        Err(error) => {
            return debit_fallbacks(costs, error).map_err(|denied| sent_costs[0].record_denial(denied));
        }
    };
    let denying_cost = sent_costs[reply.denying_index];
    if let Some(denied) = reply.next_denial {
        let KeyCost { limiter, tokens } = denying_cost;
        limiter.limit.cache_denial(&limiter.key, &operations[reply.denying_index].signature, tokens, denied);
    }
    match reply.denial() {
        Some(denied) => Err(denying_cost.record_denial(denied)),
        None => Ok(build_debits(costs, reply.decided_at)),
    }
}

/// Starts or awaits the revalidation of the first stale denial among `costs`, unless another limit denies the call.
async fn revalidate_stale_denial(costs: &[(&ExactLimiter, u64)]) -> Option<RevalidationGuard> {
    let mut stale_limiter = None;
    for cost in sum_costs_by_key(costs) {
        match cost.check_locally() {
            LocalCheck::Denied(_) => return None,
            LocalCheck::NeedsRedis(operation) if operation.has_stale_denial => {
                stale_limiter.get_or_insert(cost.limiter);
            }
            LocalCheck::NeedsRedis(_) | LocalCheck::Unlimited => {}
        }
    }
    let ExactLimiter { limit, key, .. } = stale_limiter?;
    limit.revalidate_denial(key).await
}

/// Yields each distinct key once with the sum of its costs, and skips the keys whose sum is zero.
fn sum_costs_by_key<'a>(costs: &'a [(&'a ExactLimiter, u64)]) -> impl Iterator<Item = KeyCost<'a>> {
    costs.iter().enumerate().filter_map(|(index, &(limiter, _))| {
        if costs[..index].iter().any(|(earlier, _)| earlier.key == limiter.key) {
            return None;
        }
        let tokens = costs
            .iter()
            .filter(|(other, _)| other.key == limiter.key)
            .fold(0, |sum: u64, (_, tokens)| sum.saturating_add(*tokens));
        (tokens > 0).then_some(KeyCost { limiter, tokens })
    })
}

fn build_debits(costs: &[(&ExactLimiter, u64)], debited_at: u64) -> Vec<RemoteDebit> {
    costs
        .iter()
        .map(|&(_, tokens)| RemoteDebit { tokens, source: DebitSource::Redis { debited_at } })
        .collect()
}

/// Decides a call that failed with `error` by the outage policies of its limits, all or none.
fn debit_fallbacks(costs: &[(&ExactLimiter, u64)], error: BatchError) -> Result<Vec<RemoteDebit>, Denied> {
    let mut fallbacks = Vec::with_capacity(costs.len());
    for &(limiter, tokens) in costs {
        let fallback = if tokens > 0 && limiter.policy().rate().is_some() {
            limiter.limit.select_fallback_limiter(&limiter.key, error)?
        } else {
            limiter.limit.store.unlimited_limiter.clone()
        };
        fallbacks.push((fallback, tokens));
    }
    let mut grants = Vec::from_iter(costs.iter().map(|_| None));
    let result = debit_all_or_none(
        fallbacks.iter().zip(&mut grants),
        |((fallback, tokens), slot)| {
            *slot = Some(fallback.try_reserve(*tokens)?);
            Ok(Some(slot))
        },
        |slot| {
            if let Some(grant) = slot.take() {
                grant.settle(0);
            }
        },
    );
    match result {
        Ok(()) => Ok(costs
            .iter()
            .zip(grants.into_iter().flatten())
            .map(|(&(_, tokens), grant)| RemoteDebit { tokens, source: DebitSource::Local(grant) })
            .collect()),
        // Report the longest retry time among all the limits.
        Err(denied) => Err(fallbacks
            .iter()
            .filter_map(|(fallback, tokens)| fallback.find_denial(*tokens))
            .fold(denied, Denied::max_by_retry_delay)),
    }
}
