//! Requests above the burst, whose tokens are debited in parts as they accrue.
//!
//! Such a waiter stays `Queued`, and the fair queues dispatch it like any other. Each dispatch moves one *part* into the
//! [pools](super::pool) on its path, and adds it to the waiter's *credit*. A request completes when every pool has its
//! tokens, and either its credit covers it or a pool is full. So when many accumulate together, one of them completes early
//! with the parts of the others. Its flow is charged the difference, which keeps the shares exact.

use super::dispatcher::{Dispatcher, EnqueuePosition};
use super::offer::compute_offer_timeout;
use super::waiter::{Offer, Responsiveness, Waiter, WaiterState};
use crate::scheduler::debit::Debit;
use crate::scheduler::fairness::{Member, ROOT_CLASS};
use crate::scheduler::ids::WaiterId;
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::Tree;
use crate::time::{Nanos, TICK};

/// A member is probed before it takes a part, if it has not been polled for this long.
const PROBE_INTERVAL: Nanos = 500 * TICK;

/// How far behind a large request to search for a call that fits the burst.
const MAX_SEARCHED_WAITERS: usize = 64;

/// The result of dispatching a member.
pub(super) enum AccumulationStep {
    Continue,
    /// It needs this many tokens on its path.
    WaitFor(u64),
}

impl<W> Dispatcher<W> {
    /// Dispatches a queued waiter whose request is above the burst.
    pub(super) fn dispatch_large_request(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        now: Nanos,
    ) -> AccumulationStep {
        if let Some(deadline) = self.find_deferral_deadline(tree, id, now) {
            if let Some(accumulation) = self.waiters[id].accumulation_mut() {
                accumulation.leading_since = None;
            }
            self.make_backoff_offer(tree, id, deadline, now);
            return AccumulationStep::Continue;
        }
        let Waiter { node: node_id, state_entered_at, .. } = self.waiters[id];
        if self.waiters[id].accumulation().is_none() {
            self.join_pools(tree, id, state_entered_at, now);
        }
        if self.try_complete_member(tree, id, now) {
            return AccumulationStep::Continue;
        }
        let Some(required_tokens) = self.compute_part_tokens(tree, id, now) else {
            // The end of the reservation ends this backoff earlier.
            self.has_blocked_members = true;
            self.make_backoff_offer(tree, id, now.saturating_add(PROBE_INTERVAL), now);
            return AccumulationStep::Continue;
        };
        let path_tokens = tree
            .path_nodes(node_id)
            .map(|node| self.dispatchable_tokens(node, required_tokens, now))
            .min()
            .unwrap_or(0);
        let has_tokens = path_tokens >= required_tokens.into();
        if self.decide_member_probe(id, has_tokens, now) {
            self.make_probe_offer(tree, id, now);
        } else if has_tokens {
            // Initial credit can be any number of quanta. Taking at least 1/64 of it bounds the iterations.
            let part_tokens = required_tokens
                .max((path_tokens / 64).min(self.waiters[id].remaining_tokens().into()) as u64);
            self.for_each_pool(tree, node_id, now, |node, pool| {
                let tokens = part_tokens.min(pool.compute_room(node));
                node.debit(tokens, now);
                pool.add_debited(node, tokens, now, now);
            });
            self.add_credit(tree, id, part_tokens, now);
            self.try_complete_member(tree, id, now);
        } else {
            return AccumulationStep::WaitFor(required_tokens);
        }
        AccumulationStep::Continue
    }

    /// If the calls of the waiter's flow that fit the burst go first, and one is queued, returns when it can be served.
    fn find_deferral_deadline(&self, tree: &Tree, id: WaiterId, now: Nanos) -> Option<Nanos> {
        let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
        let flow_state = &self.hierarchy[flow_id].state;
        if now >= flow_state.large_requests_deferred_until {
            return None;
        }
        let mut later_waiters =
            flow_state.wait_list.iter(&self.links).take(MAX_SEARCHED_WAITERS).map(|id| &self.waiters[id]);
        let small_waiter = later_waiters.find(|waiter| {
            waiter.accumulation().is_none() && !tree.must_accumulate(node_id, waiter.request)
        })?;
        let ready_at = tree
            .path_nodes(node_id)
            .map(|node| node.available_at(small_waiter.remaining_tokens(), now))
            .max()?;
        Some(ready_at.min(flow_state.large_requests_deferred_until).max(now.saturating_add(TICK)))
    }

    /// Returns the minimum size of a member's next part, or `None` if a reservation leaves no room for the tokens that it lacks.
    fn compute_part_tokens(&self, tree: &Tree, id: WaiterId, now: Nanos) -> Option<u64> {
        let waiter = &self.waiters[id];
        let request_tokens = waiter.accumulation()?.request_tokens;
        let mut missing_tokens = waiter.remaining_tokens().max(1);
        let mut max_shortfall = 0;
        for (node, pool) in self.path_pools(tree, waiter.node) {
            let shortfall = request_tokens.saturating_sub(pool.free_tokens());
            if shortfall > 0 && pool.compute_room(node) == 0 {
                return None;
            }
            max_shortfall = max_shortfall.max(shortfall);
        }
        missing_tokens = missing_tokens.max(max_shortfall);
        let flow = &self.hierarchy[waiter.flow];
        let mut tokens = missing_tokens.min(self.compute_flow_quantum(tree, flow.class));
        if flow.state.wait_list.iter(&self.links).nth(1).is_some() {
            // A quantum may take hours to accrue, and the later calls depend on a probe before each part.
            let accrued_tokens = tree
                .path_nodes(waiter.node)
                .map(|node| node.meter.tokens_accrued_in(PROBE_INTERVAL / 2))
                .min();
            tokens = tokens.min(accrued_tokens.unwrap_or(0).max(1));
        }
        Some(tree.clamp_to_granularity(waiter.node, tokens, |node| self.dispatchable_tokens(node, 1, now)))
    }

    /// Returns whether to probe a member instead of giving it a part. `has_tokens` is whether a part is available.
    fn decide_member_probe(&mut self, id: WaiterId, has_tokens: bool, now: Nanos) -> bool {
        let waiter = &self.waiters[id];
        let is_stale =
            waiter.accumulation().is_some_and(|accumulation| now - accumulation.polled_at >= PROBE_INTERVAL);
        if !is_stale || waiter.responsiveness == Responsiveness::Polling {
            return false;
        }
        // After an expiry, more waiters are likely to be unresponsive.
        let pending_probe_count = &mut self.hierarchy[ROOT_CLASS].state.exhaustion.pending_probe_count;
        let should_probe = has_tokens || *pending_probe_count > 0;
        *pending_probe_count = pending_probe_count.saturating_sub(1);
        should_probe
    }

    /// Adds `tokens` to a queued member's credit, and charges its flow.
    fn add_credit(&mut self, tree: &Tree, id: WaiterId, tokens: u64, now: Nanos) {
        let waiter = &mut self.waiters[id];
        let flow_id = waiter.flow;
        self.hierarchy[flow_id].backlog_tokens -= u128::from(tokens.min(waiter.remaining_tokens()));
        if let Some(accumulation) = waiter.accumulation_mut() {
            accumulation.credit_tokens = accumulation.credit_tokens.saturating_add(tokens);
            accumulation.leading_since.get_or_insert(now);
        }
        self.hierarchy.charge_dispatch(tree, flow_id, tokens, now);
    }

    /// Whether each node on a member's path has its tokens, in the pool and the unheld balance together.
    fn has_all_tokens(&self, tree: &Tree, id: WaiterId, now: Nanos) -> bool {
        let waiter = &self.waiters[id];
        let Some(accumulation) = waiter.accumulation() else { return false };
        self.path_pools(tree, waiter.node).all(|(node, pool)| {
            let shortfall = accumulation.request_tokens.saturating_sub(pool.free_tokens());
            !node.is_halted(now) && (shortfall == 0 || node.unheld_tokens(now) >= shortfall.into())
        })
    }

    /// Makes an offer to an overdue member of the pools on the path of `id`, or else to `id`, if one can complete.
    fn try_complete_member(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) -> bool {
        let waiter = &self.waiters[id];
        let Waiter { node: node_id, arrival_sequence, .. } = *waiter;
        let has_full_credit = waiter.remaining_tokens() == 0;
        let has_credit = waiter.accumulation().is_some_and(|accumulation| accumulation.credit_tokens > 0);
        let overdue_id = self
            .path_pools(tree, node_id)
            .filter_map(|(_, pool)| pool.overdue_members.values().next().copied())
            .find(|&member_id| self.has_all_tokens(tree, member_id, now));
        let is_next =
            has_full_credit || (has_credit && self.path_pools(tree, node_id).any(|(_, pool)| pool.is_full()));
        let is_only_member = self.member_count == 1 && self.hierarchy[ROOT_CLASS].contender_count <= 1;
        match overdue_id {
            Some(overdue_id) => self.make_pooled_offer(tree, overdue_id, now),
            None if (is_next || is_only_member) && self.has_all_tokens(tree, id, now) => {
                self.make_pooled_offer(tree, id, now)
            }
            None => {
                if has_full_credit {
                    self.for_each_pool(tree, node_id, now, |_, pool| {
                        _ = pool.overdue_members.insert(arrival_sequence, id)
                    });
                }
                return false;
            }
        }
        true
    }

    /// Fills the pools on a member's path from the balances, up to its request. Returns the size of that request.
    fn fill_pools(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) -> u64 {
        let request_tokens =
            self.waiters[id].accumulation().map_or(0, |accumulation| accumulation.request_tokens);
        self.for_each_pool(tree, self.waiters[id].node, now, |node, pool| {
            let shortfall = request_tokens.saturating_sub(pool.free_tokens());
            if shortfall > 0 {
                node.debit(shortfall, now);
                pool.add_debited(node, shortfall, now, now);
            }
        });
        request_tokens
    }

    /// Makes an [`Offer::Pooled`]. A slow poller's lasts longer by twice its poll delay, if every pool's budget allows it.
    fn make_pooled_offer(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) {
        let tokens = self.fill_pools(tree, id, now);
        let node_id = self.waiters[id].node;
        let can_extend = self.path_pools(tree, node_id).all(|(_, pool)| pool.can_extend_reservation(now));
        let poll_delay = if can_extend { self.waiters[id].poll_delay() } else { 0 };
        self.for_each_pool(tree, node_id, now, |_, pool| {
            pool.reserve(tokens);
            if poll_delay > 0 {
                pool.extend_reservation(poll_delay, now);
            }
        });
        if let Some(accumulation) = self.waiters[id].accumulation_mut() {
            accumulation.was_completed = true;
        }
        let timeout = compute_offer_timeout(tree, node_id, now).max(self.min_offer_timeout);
        let deadline = now.saturating_add(timeout).saturating_add(poll_delay.saturating_mul(2));
        // The flow stays in the fair queue, where it is anticipated.
        self.begin_offer(tree, id, Offer::Pooled, tokens, deadline, now);
    }

    /// Polls a member that is not queued. Returns its tokens if it can complete, and otherwise enqueues it again.
    pub(super) fn poll_member(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<u64> {
        let Waiter { state, node: node_id, flow: flow_id, state_entered_at, .. } = self.waiters[id];
        self.end_offer(tree, id, 0, now, now);
        let accumulation = *self.waiters[id].accumulation()?;
        if state != WaiterState::Detached {
            self.waiters[id].responsiveness = Responsiveness::Responsive;
        }
        if !accumulation.was_completed || !self.has_all_tokens(tree, id, now) {
            if accumulation.was_completed && state == WaiterState::Detached {
                let history = self.waiters[id].history.get_or_insert_default();
                history.poll_delay = history.poll_delay.max(now - state_entered_at).max(TICK);
            }
            self.enqueue_waiter(tree, id, request, EnqueuePosition::Original, now);
            return None;
        }
        let tokens = self.fill_pools(tree, id, now);
        self.for_each_pool(tree, node_id, now, |node, pool| pool.draw(node, tokens));
        self.waiters[id].accumulation_mut()?.leading_since = None;
        self.leave_pools(tree, id, now);
        match tokens.checked_sub(accumulation.credit_tokens) {
            Some(0) => {}
            Some(borrowed_tokens) => self.hierarchy.charge_dispatch(tree, flow_id, borrowed_tokens, now),
            None => {
                let lent_tokens = accumulation.credit_tokens - tokens;
                self.hierarchy.adjust_charge(tree, Member::Flow(flow_id), -i128::from(lent_tokens), now);
            }
        }
        Some(tokens)
    }

    /// Makes a detached waiter a member and enqueues it, with the `tokens` that accrued for it since `started_at` while it was
    /// the inline waiter.
    pub(super) fn adopt_accumulation(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        tokens: u64,
        started_at: Nanos,
        now: Nanos,
    ) {
        self.join_pools(tree, id, started_at, now);
        // This debit must precede the enqueueing, which discards any balance above the meter's capacity.
        self.for_each_pool(tree, self.waiters[id].node, now, |node, pool| {
            node.debit_accumulated(tokens, now);
            pool.add_debited(node, tokens, started_at, now);
        });
        self.enqueue_adopted_request(tree, id, now);
        self.add_credit(tree, id, tokens, now);
    }

    /// Returns the `debit` of a large request that its idle waiter could not use to the pools, and reopens the request.
    ///
    /// A refund to the meters would lose its tokens. Other members may use them until the waiter is polled again.
    pub(crate) fn reopen_large_request(&mut self, tree: &mut Tree, id: WaiterId, debit: Debit, now: Nanos) {
        let tokens = debit.tokens;
        self.release_remainder(tree, id, now);
        self.adopt_request(id, TokenRequest::exactly(tokens), None, now);
        self.join_pools(tree, id, now, now);
        let waiter = &mut self.waiters[id];
        let Waiter { node: node_id, flow: flow_id, .. } = *waiter;
        if let Some(accumulation) = waiter.accumulation_mut() {
            accumulation.was_completed = true;
        }
        self.credit_share(tree, id, if debit.was_dispatched() { tokens } else { 0 }, now);
        self.for_each_pool(tree, node_id, now, |node, pool| {
            pool.add_returned(node, tokens, now);
            pool.discard_excess(node);
        });
        self.dequeue_flow_if_inactive(flow_id);
    }
}
