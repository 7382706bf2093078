//! Offers that cover several consecutive calls of one adapter.
//!
//! A wake costs far more than a call. So on a shared limiter, an adapter whose calls are smaller than its quantum
//! is offered the tokens of several calls. The claim debits the first call, and the *remainder* stays held. Each later
//! call is debited from the remainder when it is made, so promise 1 holds. A remainder that is not spent expires.
//!
//! An offer covers as many calls as the previous one served, or twice as many if the adapter made another request
//! immediately. An adapter that makes isolated calls therefore has no remainder.

use super::dispatcher::Dispatcher;
use super::waiter::{Responsiveness, Waiter, WaiterKind};
use crate::scheduler::ids::WaiterId;
use crate::scheduler::quantum::compute_round_share;
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::Tree;
use crate::time::{Nanos, TICK, TimerResolution};

/// Tokio's cooperative budget ends a task's poll after this many operations.
const MAX_CALLS_PER_OFFER: u16 = 128;

impl<W> Dispatcher<W> {
    /// Sets the number of calls that a waiter's next offer covers. Call this when it begins a request.
    #[inline]
    pub(super) fn update_calls_per_offer(&mut self, id: WaiterId, now: Nanos) {
        let Waiter { flow: flow_id, kind, .. } = self.waiters[id];
        if kind != WaiterKind::Adapter {
            return;
        }
        let flow = &mut self.hierarchy[flow_id];
        let growth_factor = if now < flow.entry.busy_until { 2 } else { 1 };
        flow.state.calls_per_offer =
            (flow.state.served_call_count * growth_factor).clamp(1, MAX_CALLS_PER_OFFER);
        // This counts the call that is beginning.
        flow.state.served_call_count = 1;
    }

    /// Returns the tokens of an offer for several calls like the waiter's request, or `None` if it gets one call.
    ///
    /// The amount is within the flow's share of a round at every node, and adds at most one tick to the wait.
    #[inline]
    pub(super) fn compute_multi_call_tokens(&self, tree: &Tree, id: WaiterId, now: Nanos) -> Option<u64> {
        let Waiter { node: node_id, flow: flow_id, request, responsiveness, .. } = self.waiters[id];
        let flow = &self.hierarchy[flow_id];
        if flow.state.calls_per_offer == 1
            || responsiveness > Responsiveness::Responsive
            || tree.path_timer_resolution(node_id) == TimerResolution::High
        {
            return None;
        }
        let mut max_tokens = u64::MAX;
        let mut is_shared = false;
        for (_, class) in self.hierarchy.path(flow.class) {
            let node = &tree[class.node];
            let unheld_tokens = node.unheld_tokens(now).clamp(0, u64::MAX.into()) as u64;
            let flow_count = class.contender_count.max(class.queue.len());
            max_tokens = max_tokens
                .min(compute_round_share(node.meter.size_limits().capacity, flow_count))
                .min(node.meter.tokens_accrued_in(TICK).max(unheld_tokens));
            is_shared |= class.queue.len() > 1;
        }
        let call_count = max_tokens.checked_div(request.max_tokens)?.min(flow.state.calls_per_offer.into());
        (is_shared && call_count > 1).then(|| call_count * request.max_tokens)
    }

    /// Debits all of `request` from an idle waiter's remainder, and returns the tokens.
    ///
    /// Returns `None` if the waiter has no remainder or the request cannot be debited from it, which releases it.
    #[inline(always)]
    pub(crate) fn spend_remainder(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<u64> {
        let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
        let remainder_tokens = self.hierarchy[flow_id].state.remainder_tokens;
        if remainder_tokens == 0 {
            return None;
        }
        let tokens = request.max_tokens;
        if (1..=remainder_tokens).contains(&tokens) {
            tree.for_each_in_path(node_id, |node| node.held_tokens -= tokens);
            if self.try_debit_offered_tokens(tree, node_id, tokens, now) {
                let flow_state = &mut self.hierarchy[flow_id].state;
                flow_state.remainder_tokens -= tokens;
                flow_state.served_call_count = MAX_CALLS_PER_OFFER.min(flow_state.served_call_count + 1);
                if flow_state.remainder_tokens == 0 {
                    self.end_remainder(now);
                    self.hierarchy.mark_busy(flow_id, now);
                }
                return Some(tokens);
            }
            tree.for_each_in_path(node_id, |node| node.held_tokens += tokens);
        }
        self.release_remainder(tree, id, now);
        None
    }
}
