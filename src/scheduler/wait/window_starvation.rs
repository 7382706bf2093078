//! Prevents the starvation of a large request on a window.
//!
//! A guarantee or a higher priority may use enough of every window that a large request never fits, while the
//! rest of each window expires unused. So each class tracks its largest waiting request, and dispatches it
//! ahead of the fair queue once the window has lost as many tokens as the request needs.

use std::num::Wrapping;

use super::class_state::LargestWindowRequest;
use super::dispatcher::Dispatcher;
use super::waiter::Waiter;
use crate::scheduler::ids::{ClassId, FlowId, WaiterId};
use crate::scheduler::tree::{Node, Tree};
use crate::time::Nanos;

impl<W> Dispatcher<W> {
    /// Returns the flow of `request` if the window of `node` has lost `required_tokens` since the request was
    /// recorded.
    pub(super) fn find_starved_flow(
        &self,
        node: &Node,
        request: LargestWindowRequest,
        now: Nanos,
    ) -> Option<FlowId> {
        let waiter = self.find_tracked_waiter(request)?;
        // Of the tokens that have accrued since `started_at`, those that were debited or are still in the
        // balance.
        let retained_tokens =
            i128::from((node.net_debited_tokens() - request.initial_supply_tokens).0 as i64)
                + node.balance(now);
        let threshold_tokens =
            (retained_tokens + i128::from(request.required_tokens)).clamp(0, u64::MAX.into()) as u64;
        (now - request.started_at >= node.meter.accrual_duration(threshold_tokens)).then_some(waiter.flow)
    }

    /// Returns the waiter of `request`, if that request is still first in its flow's wait list.
    fn find_tracked_waiter(&self, request: LargestWindowRequest) -> Option<&Waiter<W>> {
        let waiter = self.waiters.get(request.waiter_id)?;
        let is_first = self.hierarchy[waiter.flow].state.wait_list.first() == Some(request.waiter_id);
        (is_first && waiter.arrival_sequence == request.arrival_sequence).then_some(waiter)
    }

    /// Records that `flow_id` is waiting at the class `exhausted_id`, and therefore at no other class on its
    /// path.
    ///
    /// `waiter_id` is the waiter that needs all its tokens at once, if there is one. It is tracked if it
    /// needs more than one token from a window, unless the class already tracks a request that is at least as
    /// large.
    pub(super) fn track_window_request(
        &mut self,
        tree: &Tree,
        exhausted_id: ClassId,
        flow_id: FlowId,
        waiter_id: Option<WaiterId>,
        now: Nanos,
    ) {
        let first_id = self.hierarchy[flow_id].state.wait_list.first();
        let previous_request = self.hierarchy[exhausted_id].state.largest_window_request;
        self.hierarchy.for_each_in_path(self.hierarchy[flow_id].class, |class| {
            class.state.largest_window_request.take_if(|request| Some(request.waiter_id) == first_id);
        });

        let Some(waiter_id) = waiter_id else { return };
        let node = &tree[self.hierarchy[exhausted_id].node];
        let required_tokens = self.waiters[waiter_id].remaining_tokens();
        if required_tokens <= 1 || !node.meter.has_window() {
            return;
        }
        let largest_request = match previous_request {
            Some(request)
                if request.required_tokens >= required_tokens
                    && self.find_tracked_waiter(request).is_some() =>
            {
                request
            }
            _ => LargestWindowRequest {
                waiter_id,
                arrival_sequence: self.waiters[waiter_id].arrival_sequence,
                required_tokens,
                started_at: now,
                initial_supply_tokens: node.net_debited_tokens() + Wrapping(node.balance(now).max(0) as u64),
            },
        };
        self.hierarchy[exhausted_id].state.largest_window_request = Some(largest_request);
    }
}
