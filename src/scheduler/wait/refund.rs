//! Updates the shares and the waiters after a caller has settled or rolled back a debit.
//!
//! The caller of these methods has already refunded the tokens to the meters.

use super::dispatcher::{Dispatcher, EnqueuePosition};
use super::waiter::{Responsiveness, UnusedDispatches, Waiter, WaiterState};
use crate::scheduler::fairness::Member;
use crate::scheduler::ids::WaiterId;
use crate::scheduler::tree::Tree;
use crate::time::Nanos;

/// After this many collisions a waiter is assumed to be nested in the other flow. Threads can collide by
/// chance.
const NESTED_FLOW_COLLISION_COUNT: u32 = 3;

impl<W> Dispatcher<W> {
    /// Records that a waiter with its own flow settled a debit for `used_tokens`, and charges `share_delta`
    /// to the flow.
    pub(crate) fn record_settlement(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        used_tokens: u64,
        share_delta: i128,
        now: Nanos,
    ) {
        let flow_id = self.waiters[id].flow;
        self.hierarchy.adjust_charge(tree, Member::Flow(flow_id), share_delta, now);
        self.hierarchy[flow_id].last_used_tokens = used_tokens;
        if used_tokens > 0 {
            return;
        }
        self.release_remainder(tree, id, now);
        self.hierarchy[flow_id].state.served_call_count = 0;
        // One unused dispatch is normal for a file, or for a task that yields. After two in a row the flow is
        // idle, and was polled only because it shares a task. With held offers, two such flows would wake
        // each other indefinitely.
        let waiter = &mut self.waiters[id];
        let is_repeated =
            waiter.unused_dispatches.is_latest_unused || waiter.unused_dispatches.is_previous_unused;
        waiter.unused_dispatches = UnusedDispatches { is_latest_unused: true, is_previous_unused: false };
        if is_repeated {
            waiter.responsiveness = Responsiveness::Demoted;
            self.dequeue_flow_if_inactive(flow_id);
        }
    }

    /// Records a *collision* for the last denied waiter, after a flow has refunded a whole debit of
    /// `refund_tokens`.
    ///
    /// That waiter may be nested in the refunding flow, as when one tree throttles a stream twice. Waking it
    /// for the same tokens would repeat the collision indefinitely, so it backs off until there are enough
    /// tokens for both.
    pub(crate) fn record_collision(&mut self, tree: &mut Tree, refund_tokens: u64, now: Nanos) {
        let Some(id) = self.last_denied_waiter.take() else { return };
        let Some(waiter) = self.waiters.get(id) else { return };
        if waiter.state != WaiterState::Queued || waiter.accumulation().is_some() {
            return;
        }
        let Waiter { node: node_id, request, .. } = *waiter;
        let history = self.waiters[id].history.get_or_insert_default();
        history.collision_count += 1;
        if history.collision_count == 1 {
            history.first_collision_at = now;
        } else if history.collision_count >= NESTED_FLOW_COLLISION_COUNT {
            let deadline =
                match request.min_tokens().map(|min_tokens| min_tokens.saturating_add(refund_tokens)) {
                    Some(total_tokens) if total_tokens <= tree.path_size_limits(node_id).capacity => tree
                        .path_nodes(node_id)
                        .map(|node| node.available_at(total_tokens, now))
                        .max()
                        .unwrap_or(now),
                    // There may never be enough tokens for both, so back off exponentially.
                    _ => now.saturating_add(now - history.first_collision_at),
                };
            self.make_backoff_offer(tree, id, deadline.max(now + 1), now);
        }
    }

    /// Reopens the request of an idle waiter that has just refunded its `tokens`, because another limiter had
    /// none.
    ///
    /// The waiter keeps its arrival sequence number, and becomes `Detached`. If it is a slow poller, or has a
    /// nonzero `expected_delay` at the other limiters, it receives an extended offer instead, provided that
    /// the path allows one.
    pub(crate) fn reopen_request(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        tokens: u64,
        expected_delay: Nanos,
        now: Nanos,
    ) {
        self.release_remainder(tree, id, now);
        self.credit_share(tree, id, tokens, now);
        self.begin_request(id, now);
        let Waiter { request, flow: flow_id, .. } = self.waiters[id];
        match self.compute_rollback_offer_deadline(tree, id, tokens, expected_delay, now) {
            Some(deadline) => {
                self.enqueue_waiter(tree, id, request, EnqueuePosition::Original, now);
                self.make_extended_offer(tree, id, tokens, deadline, now);
            }
            None => self.dequeue_flow_if_inactive(flow_id),
        }
    }

    /// Returns the deadline of an extended offer for a waiter that has rolled back `tokens`, or `None` if it
    /// gets none.
    fn compute_rollback_offer_deadline(
        &self,
        tree: &Tree,
        id: WaiterId,
        tokens: u64,
        expected_delay: Nanos,
        now: Nanos,
    ) -> Option<Nanos> {
        let waiter = &self.waiters[id];
        let previous_deadline = waiter.history.as_ref().map_or(0, |history| history.extended_offer_deadline);
        if now < previous_deadline {
            return self.can_extend_offer(tree, id, None, now).then_some(previous_deadline);
        }
        // The later limiters were the faster ones when the call began, but may no longer be. So limit the
        // delay to twice this path's own wait.
        let own_wait_duration =
            tree.path_nodes(waiter.node).map(|node| node.meter.estimate_max_wait(tokens)).max().unwrap_or(0);
        let expected_delay = expected_delay.min(own_wait_duration.saturating_mul(2));
        let max_delay = waiter.poll_delay().max(expected_delay);
        if max_delay == 0 || !self.can_extend_offer(tree, id, Some(max_delay - expected_delay), now) {
            return None;
        }
        // The factor of 3 allows for waiters that precede it at the later limiters.
        Some(now.saturating_add(max_delay.saturating_mul(3)))
    }
}
