//! The dispatch loop: selects the next flow, and offers it tokens or computes when they will be available.
//!
//! Each iteration descends from the root's class to the first flow. A class below the root that has to wait
//! is throttled, and the loop continues with its siblings. The loop ends when the root has to wait or has no
//! members.

use std::ops::ControlFlow::{self, Break, Continue};

use super::accumulation::AccumulationStep;
use super::class_state::ClassWaitState;
use super::dispatcher::Dispatcher;
use super::offer::compute_offer_timeout;
use super::waiter::{Responsiveness, Waiter};
use crate::scheduler::fairness::{Class, Member, ROOT_CLASS};
use crate::scheduler::ids::{ClassId, FlowId, WaiterId};
use crate::scheduler::tree::Tree;
use crate::time::{NEVER, Nanos, TICK, TimerResolution};

/// `Continue` selects the next flow. `Break` ends the loop, with the time at which to run it again.
type DispatchStep = ControlFlow<Nanos>;

/// The maximum delay that batching adds to a wake. With a timer that fires 2 ms late, it is within the
/// default slack.
const MAX_BATCH_DELAY: Nanos = 4 * TICK;

impl<W> Dispatcher<W> {
    /// Makes every offer that is possible at `now`.
    #[inline]
    pub(crate) fn dispatch_due(&mut self, tree: &mut Tree, now: Nanos) {
        if now >= self.next_dispatch_at {
            self.run_dispatch_loop(tree, now);
        }
    }

    /// Handles a timer event: expires the offers that are due, and dispatches.
    #[inline]
    pub(crate) fn handle_timer_event(&mut self, tree: &mut Tree, now: Nanos) {
        self.expire_offers_on_timer(tree, now);
        self.dispatch_due(tree, now);
        self.sequence_at_last_timer = self.last_sequence;
    }

    #[inline(never)]
    fn run_dispatch_loop(&mut self, tree: &mut Tree, now: Nanos) {
        self.hierarchy.process_deadlines(tree, now);
        let root_deadline = loop {
            let Some(flow_id) = self.select_flow(tree, now) else { break NEVER };
            let step = match self.hierarchy[flow_id].state.wait_list.first() {
                Some(id) => self.dispatch_waiter(tree, id, now),
                None => self.anticipate_flow(tree, flow_id, now),
            };
            if let Break(deadline) = step {
                break deadline;
            }
        };
        self.next_dispatch_at = root_deadline.min(self.hierarchy.next_deadline());
    }

    /// Returns the flow to dispatch next. At each class, a starved window request precedes the fair queue.
    #[inline]
    fn select_flow(&self, tree: &Tree, now: Nanos) -> Option<FlowId> {
        let mut class = &self.hierarchy[ROOT_CLASS];
        loop {
            if let Some(request) = class.state.largest_window_request {
                if let Some(flow_id) = self.find_starved_flow(&tree[class.node], request, now) {
                    return Some(flow_id);
                }
            }
            match class.queue.first()? {
                Member::Flow(flow_id) => return Some(flow_id),
                Member::Class(child_id) => class = &self.hierarchy[child_id],
            }
        }
    }

    /// Dispatches the first waiter of the selected flow: makes an offer, accumulates a part, or waits for
    /// tokens.
    fn dispatch_waiter(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) -> DispatchStep {
        let waiter = &self.waiters[id];
        let Waiter { node: node_id, request, flow: flow_id, .. } = *waiter;
        let class_id = self.hierarchy[flow_id].class;

        let exceeds_burst = |min_tokens: u64| {
            min_tokens > tree.path_size_limits(node_id).max_atomic_tokens
                && tree.min_unheld_tokens(node_id, now) < min_tokens.into()
        };
        if waiter.accumulation().is_some() || request.min_tokens().is_some_and(exceeds_burst) {
            return match self.dispatch_large_request(tree, id, now) {
                AccumulationStep::Continue => Continue(()),
                // A part is debited without a wake, so it is not batched and has no claimant.
                AccumulationStep::WaitFor(tokens) => {
                    self.wait_for_tokens(tree, flow_id, tokens, None, NEVER, now)
                }
            };
        }
        let multi_call_tokens = self.compute_multi_call_tokens(tree, id, now);
        let required_tokens = multi_call_tokens.or(request.min_tokens()).unwrap_or_else(|| {
            let quantum_tokens = request.max_tokens.min(self.compute_flow_quantum(tree, class_id));
            tree.clamp_to_granularity(node_id, quantum_tokens, |node| self.dispatchable_tokens(node, 1, now))
        });

        let path_tokens = tree
            .path_nodes(node_id)
            .map(|node| self.dispatchable_tokens(node, required_tokens, now))
            .min()
            .unwrap_or(0);
        if path_tokens < required_tokens.into() {
            self.hierarchy[flow_id].state.zero_cost_wake_budget = 1;
            let batch_tokens = self.compute_batch_tokens(tree, id, required_tokens);
            return self.wait_for_tokens(tree, flow_id, batch_tokens, Some(id), NEVER, now);
        }
        let path_tokens = path_tokens.min(u64::MAX.into()) as u64;

        let mut offer_tokens = path_tokens.min(tree.max_grant_tokens(node_id, request));
        if self.hierarchy.path(class_id).any(|(_, class)| class.queue.len() > 1) {
            offer_tokens = offer_tokens.min(self.compute_flow_quantum(tree, class_id));
        }
        let offer_tokens = offer_tokens.max(required_tokens);
        let deadline =
            now.saturating_add(compute_offer_timeout(tree, node_id, now).max(self.min_offer_timeout));
        if waiter.responsiveness == Responsiveness::Demoted {
            self.dispatch_demoted_waiter(tree, id, offer_tokens, deadline, now);
            return Continue(());
        }
        if request.max_tokens == 0 {
            let flow_state = &mut self.hierarchy[flow_id].state;
            if flow_state.zero_cost_wake_budget == 0 {
                return self.throttle_until(class_id, NEVER, now);
            }
            flow_state.zero_cost_wake_budget -= 1;
        }
        let is_only_flow = class_id == ROOT_CLASS && self.hierarchy[ROOT_CLASS].queue.len() == 1;
        let max_batch_tokens = if is_only_flow { path_tokens - offer_tokens } else { 0 };
        self.make_held_offers(tree, id, offer_tokens, max_batch_tokens, deadline, now);
        Continue(())
    }

    /// Returns how many tokens to wait for, if the waiter `id` is the first of its flow and needs `required_tokens`.
    ///
    /// Waking the thread is most of the cost of a grant. So a backlog is granted in batches, unless the path has a short
    /// slack, which requires evenly spaced grants.
    fn compute_batch_tokens(&self, tree: &Tree, id: WaiterId, required_tokens: u64) -> u64 {
        let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
        let flow = &self.hierarchy[flow_id];
        let class = &self.hierarchy[flow.class];
        // An adapter that makes consecutive calls is backlogged. The other flows of its class are assumed to need as much.
        let is_backlogged_adapter = flow.state.calls_per_offer > 1;
        let backlog_tokens = if is_backlogged_adapter {
            u128::from(required_tokens) * class.contender_count as u128
        } else {
            flow.backlog_tokens
        };
        if backlog_tokens <= required_tokens.into()
            || tree.path_timer_resolution(node_id) == TimerResolution::High
        {
            return required_tokens;
        }
        let accrued_tokens = tree
            .path_nodes(node_id)
            .map(|node| node.meter.tokens_accrued_in(MAX_BATCH_DELAY))
            .min()
            .unwrap_or(0);
        let batch_tokens = accrued_tokens.min(tree.path_size_limits(node_id).capacity / 5);
        // Other callers are batched only if their grants would be less than a tick apart.
        let may_batch = is_backlogged_adapter || accrued_tokens / (MAX_BATCH_DELAY / TICK) > required_tokens;
        if may_batch && backlog_tokens >= batch_tokens.into() {
            batch_tokens.max(required_tokens)
        } else {
            required_tokens
        }
    }

    /// Makes a demoted waiter an extended offer if it is a slow poller that qualifies, and otherwise an
    /// unbacked one.
    ///
    /// `deadline` is that of an ordinary offer. An extended offer lasts longer by twice the waiter's poll
    /// delay.
    fn dispatch_demoted_waiter(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        tokens: u64,
        deadline: Nanos,
        now: Nanos,
    ) {
        let poll_delay = self.waiters[id].poll_delay();
        if poll_delay > 0 && tokens > 0 && self.can_extend_offer(tree, id, Some(poll_delay), now) {
            let extended_deadline = deadline.saturating_add(poll_delay.saturating_mul(2));
            self.make_extended_offer(tree, id, tokens, extended_deadline, now);
        } else {
            self.make_unbacked_offer(tree, id, tokens, deadline, now);
        }
    }

    /// Waits until `tokens` are available for a flow, but no later than `max_deadline`.
    ///
    /// The wait is at the deepest class that has too few tokens, so that a child at its own limit blocks no
    /// sibling. `claimant_id` is the waiter that would have to claim the tokens, if any. It may be probed
    /// instead.
    fn wait_for_tokens(
        &mut self,
        tree: &mut Tree,
        flow_id: FlowId,
        tokens: u64,
        claimant_id: Option<WaiterId>,
        max_deadline: Nanos,
        now: Nanos,
    ) -> DispatchStep {
        let flow_class_id = self.hierarchy[flow_id].class;
        if tree.path_timer_resolution(self.hierarchy[flow_class_id].node) == TimerResolution::High {
            self.resolution = TimerResolution::High;
        }
        let exhausted_id = self
            .hierarchy
            .path(flow_class_id)
            .find(|(_, class)| self.dispatchable_tokens(&tree[class.node], tokens, now) < tokens.into())
            .map_or(ROOT_CLASS, |(class_id, _)| class_id);
        let node_id = self.hierarchy[exhausted_id].node;
        let target_tokens = tokens.saturating_add(self.low_watermark(&tree[node_id], tokens, now));
        if let Some(id) = claimant_id {
            if self.decide_probe(tree, exhausted_id, id, now) {
                self.make_probe_offer(tree, id, now);
                return Continue(());
            }
        }
        self.track_window_request(tree, exhausted_id, flow_id, claimant_id, now);

        let has_exhausted_ancestor = self
            .hierarchy
            .path(exhausted_id)
            .skip(1)
            .any(|(_, ancestor)| ancestor.state.exhaustion.was_exhausted);
        let class = &mut self.hierarchy[exhausted_id];
        let node = &mut tree[node_id];
        class.state.exhaustion.was_exhausted = true;
        class.state.exhaustion.anticipated_tokens = 0;
        if let Some(pollers) = &mut class.state.slow_pollers {
            pollers.was_exhausted = true;
        }
        if class.contender_count > 0 {
            node.counters.record_exhaustion();
        }
        // A class's only waiter may sleep longer, as its `Batching` allows. Under an exhausted ancestor it
        // may not, because its own bucket would then overflow while it waits for that ancestor.
        let can_delay_wake = !has_exhausted_ancestor
            && class.state.active_waiter_count == 1
            && class.queue.len() == 1
            && target_tokens == tokens;
        let ready_at = match claimant_id {
            Some(id) if can_delay_wake => node.compute_wake_time(self.waiters[id].request, tokens, now),
            _ => node.available_at(target_tokens, now),
        };
        self.throttle_until(exhausted_id, ready_at.min(max_deadline), now)
    }

    /// Returns whether to probe a waiter before the class `exhausted_id` waits for its tokens, and updates
    /// the class's `pending_probe_count`.
    fn decide_probe(&mut self, tree: &Tree, exhausted_id: ClassId, id: WaiterId, now: Nanos) -> bool {
        let waiter = &self.waiters[id];
        let responsiveness = waiter.responsiveness;
        let poll_delay = waiter.poll_delay();
        let remaining_tokens = waiter.remaining_tokens();
        if responsiveness == Responsiveness::Demoted
            && poll_delay > 0
            && self.can_extend_offer(tree, id, Some(poll_delay), now)
        {
            // It will receive an extended offer, which does not require it to be responsive.
            return false;
        }
        let class = &mut self.hierarchy[exhausted_id];
        let pending_probe_count = &mut class.state.exhaustion.pending_probe_count;
        if responsiveness == Responsiveness::Polling {
            // The first waiter is responsive, which ends the search for one.
            *pending_probe_count = 0;
            return false;
        }
        if *pending_probe_count > 0 {
            *pending_probe_count -= 1;
            return true;
        }
        // The tokens that a window leaves unused for a large request are lost if the waiter is unresponsive.
        let meter = &tree[class.node].meter;
        responsiveness != Responsiveness::Probed
            && meter.has_window()
            && remaining_tokens > (meter.size_limits().capacity / 100).max(1)
    }

    /// Suspends dispatching at `class_id` until `deadline`, and for at least 1 ns. At the root's class that
    /// ends the loop.
    fn throttle_until(&mut self, class_id: ClassId, deadline: Nanos, now: Nanos) -> DispatchStep {
        let deadline = deadline.max(now.saturating_add(1));
        if class_id == ROOT_CLASS {
            return Break(deadline);
        }
        self.hierarchy.throttle(class_id, deadline);
        Continue(())
    }

    /// Handles a selected flow that has no queued waiter, because it was just served and its task has not run
    /// yet.
    ///
    /// If the flow lost its position, it would receive one request per batch of offers, however small its
    /// requests and however large its share. So a class that has been exhausted leaves its tokens unused
    /// until the flow's next request, as in anticipatory I/O scheduling. No token stays unused for longer
    /// than the offer timeout, or for longer than a tick once the flow has claimed its offer. After that the
    /// flow is dequeued.
    fn anticipate_flow(&mut self, tree: &mut Tree, flow_id: FlowId, now: Nanos) -> DispatchStep {
        let flow = &mut self.hierarchy[flow_id];
        let has_held_offer = flow.state.held_offer_count > 0;
        flow.is_anticipated = has_held_offer;
        let class_id = flow.class;
        let expected_tokens = flow.last_dispatch_tokens;
        let max_deadline = if has_held_offer { NEVER } else { flow.entry.busy_until };
        let node_id = self.hierarchy[class_id].node;
        let anticipation_timeout =
            if has_held_offer { compute_offer_timeout(tree, node_id, now) } else { TICK };

        let can_anticipate =
            |class: &Class<ClassWaitState>| class.state.exhaustion.was_exhausted && now < max_deadline;
        if self.hierarchy.path(class_id).any(|(_, class)| can_anticipate(class))
            && tree.min_unheld_tokens(node_id, now) < expected_tokens.into()
        {
            return self.wait_for_tokens(tree, flow_id, expected_tokens, None, max_deadline, now);
        }

        let is_within_timeout = |class: &Class<ClassWaitState>| {
            let exhaustion = &class.state.exhaustion;
            exhaustion.anticipated_tokens == 0
                || now - exhaustion.anticipation_started_at < anticipation_timeout
        };
        let highest_class = self
            .hierarchy
            .path(class_id)
            .filter(|(_, class)| can_anticipate(class) && is_within_timeout(class))
            .last();
        let Some((anticipating_id, _)) = highest_class else {
            self.hierarchy.dequeue_flow(flow_id);
            return Continue(());
        };
        let class = &mut self.hierarchy[anticipating_id];
        let exhaustion = &mut class.state.exhaustion;
        if exhaustion.anticipated_tokens == 0 {
            exhaustion.anticipated_tokens = tree[class.node].unheld_tokens(now).min(u64::MAX.into()) as u64;
            exhaustion.anticipation_started_at = now;
        }
        let deadline =
            max_deadline.min(exhaustion.anticipation_started_at.saturating_add(anticipation_timeout));
        self.throttle_until(anticipating_id, deadline, now)
    }
}
