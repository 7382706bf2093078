//! Handles a poll of a waiter in any state, and the withdrawal of its request.

use super::dispatcher::{Dispatcher, EnqueuePosition};
use super::waiter::{Offer, Responsiveness, UnusedDispatches, Waiter, WaiterKind, WaiterState};
use crate::scheduler::debit::Debit;
use crate::scheduler::fairness::ROOT_CLASS;
use crate::scheduler::ids::WaiterId;
use crate::scheduler::quantum::compute_min_quantum;
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::{Node, Tree};
use crate::time::Nanos;

/// The error of a claim that found fewer than `required_tokens`.
struct InsufficientTokens {
    required_tokens: u64,
}

impl<W> Dispatcher<W> {
    /// Polls a waiter for `request`. Returns the debit, which ends the request, or `None` if it must wait.
    #[inline(always)]
    pub(crate) fn poll_waiter(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<Debit> {
        if self.waiters[id].state == WaiterState::Idle {
            if let Some(tokens) = self.begin_new_request(tree, id, request, now) {
                self.last_denied_waiter = None;
                self.complete_request(tree, id, now);
                return Some(Debit::dispatched(tokens, now));
            }
            self.enqueue_waiter(tree, id, request, EnqueuePosition::Back, now);
        }
        let tokens = self.poll_queued_waiter(tree, id, request, now)?;
        Some(Debit::dispatched(tokens, now))
    }

    /// Moves an `Idle` waiter to `Detached`. Debits and returns its tokens if its request may bypass the queue.
    #[inline(always)]
    fn begin_new_request(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<u64> {
        self.begin_request(id, now);
        self.update_calls_per_offer(id, now);
        let arrival_sequence = self.allocate_sequence();
        let waiter = &mut self.waiters[id];
        waiter.arrival_sequence = arrival_sequence;
        waiter.history = None;
        // Two kinds of request may bypass the queue. A flow that was demoted for being idle retains the dispatch that it
        // could not use. A key queue may use the tokens that are held for other key queues.
        let has_unused_dispatch =
            waiter.unused_dispatches.is_latest_unused && waiter.responsiveness == Responsiveness::Demoted;
        if has_unused_dispatch || (waiter.kind == WaiterKind::KeyQueue && self.has_only_key_queue_offers()) {
            return self.claim_without_offer(tree, id, request, now).ok();
        }
        None
    }

    /// Polls a pending waiter. Returns the debited tokens, which ends the request.
    #[inline(always)]
    fn poll_queued_waiter(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<u64> {
        let mut tokens = self.claim_or_enqueue(tree, id, request, now);
        if tokens.is_none() {
            // Dispatch now, so that the waiter can claim an offer in this poll. It needs no probe meanwhile.
            let responsiveness = self.waiters[id].responsiveness;
            self.waiters[id].responsiveness = Responsiveness::Polling;
            self.dispatch_due(tree, now);
            self.waiters[id].responsiveness = responsiveness;

            // It may be unresponsive after this poll. A window must detect that before it leaves tokens
            // unused for the request, so request another dispatch, which may probe the waiter.
            let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
            let is_first = self.hierarchy[flow_id].state.wait_list.first() == Some(id);
            if is_first
                && request.min_tokens() > Some(1)
                && tree.path_nodes(node_id).any(|node| node.meter.has_window())
            {
                self.request_dispatch(tree, node_id);
            }
            if self.waiters[id].state != WaiterState::Queued {
                tokens = self.claim_or_enqueue(tree, id, request, now);
            }
        }
        if tokens.is_some() {
            self.last_denied_waiter = None;
            self.complete_request(tree, id, now);
        } else {
            self.last_denied_waiter = Some(id);
        }
        tokens
    }

    /// Returns the tokens that the waiter's state entitles it to. Otherwise leaves it `Queued` for `request`.
    #[inline(always)]
    fn claim_or_enqueue(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<u64> {
        if self.waiters[id].accumulation().is_some() && self.record_member_poll(tree, id, request, now) {
            return self.poll_member(tree, id, request, now);
        }
        match self.waiters[id].state {
            WaiterState::Idle => unreachable!("`poll_waiter` handles an idle waiter"),
            // With the same minimum it is the same request, although a different buffer may change
            // `max_tokens`.
            WaiterState::Queued if request.min_tokens() == self.waiters[id].request.min_tokens() => {
                if self.waiters[id].request != request {
                    self.waiters[id].request = request;
                    self.request_dispatch(tree, self.waiters[id].node);
                }
                return None;
            }
            WaiterState::Queued => self.detach_waiter(tree, id, now),
            WaiterState::Offered(Offer::Probe) => {
                self.end_offer(tree, id, 0, now, now);
                self.waiters[id].responsiveness = Responsiveness::Probed;
            }
            WaiterState::Offered(Offer::Backoff) | WaiterState::Detached => {
                self.end_offer(tree, id, 0, now, now);
                match self.claim_without_offer(tree, id, request, now) {
                    Ok(tokens) => return Some(tokens),
                    Err(_) if self.waiters[id].kind == WaiterKind::KeyQueue => {}
                    Err(InsufficientTokens { required_tokens }) => {
                        self.record_starvation(tree, id, required_tokens, now)
                    }
                }
            }
            WaiterState::Offered(offer) => {
                if let Some(tokens) = self.claim_offer(tree, id, offer, request, now) {
                    return Some(tokens);
                }
            }
        }
        self.enqueue_waiter(tree, id, request, EnqueuePosition::Original, now);
        None
    }

    /// Records a poll of a pool member, which leaves the pools if `request` is a different one. Returns whether it is still a
    /// member and is not queued.
    #[cold]
    fn record_member_poll(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> bool {
        match self.waiters[id].accumulation_mut() {
            Some(accumulation) if request.min_tokens() == Some(accumulation.request_tokens) => {
                accumulation.polled_at = now;
                self.waiters[id].state != WaiterState::Queued
            }
            _ => {
                self.detach_waiter(tree, id, now);
                self.leave_pools(tree, id, now);
                false
            }
        }
    }

    /// Debits tokens for a detached waiter ahead of the queue, typically after its offer has expired. It may
    /// use the tokens below the low watermark.
    ///
    /// A key queue may also use the tokens that are held for other waiters. So may a waiter that missed no
    /// offer, and is detached only because it needed another limiter. Otherwise two multi-acquires could each
    /// have one of two offers, and exchange them indefinitely. So may a direct acquire, if they are held only for later
    /// direct acquires. Calls on a thread that polls them all late then still complete in order.
    fn claim_without_offer(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        now: Nanos,
    ) -> Result<u64, InsufficientTokens> {
        let Waiter { node: node_id, flow: flow_id, state_entered_at, responsiveness, kind, .. } =
            self.waiters[id];
        let precedes_held_offers = kind == WaiterKind::DirectAcquire
            && self.waiters[id].arrival_sequence < self.min_held_arrival
            && self.hierarchy[flow_id].state.held_offer_count
                == self.hierarchy[ROOT_CLASS].state.held_offer_count;
        let can_use_held_tokens = responsiveness <= Responsiveness::Responsive
            || kind == WaiterKind::KeyQueue
            || precedes_held_offers;
        let usable_tokens = |node: &Node| {
            if can_use_held_tokens { self.claimable_tokens(node, now) } else { node.unheld_tokens(now) }
        };
        let required_tokens = request.min_tokens().unwrap_or_else(|| {
            let min_quantum = compute_min_quantum(tree.path_size_limits(node_id).capacity);
            tree.clamp_to_granularity(node_id, request.max_tokens.min(min_quantum), usable_tokens)
        });
        let path_tokens = match tree.path_nodes(node_id).map(usable_tokens).min() {
            Some(path_tokens) if path_tokens >= required_tokens.into() => path_tokens,
            _ => return Err(InsufficientTokens { required_tokens }),
        };

        let class_id = self.hierarchy[flow_id].class;
        let mut max_tokens = tree.max_grant_tokens(node_id, request);
        if self.hierarchy.path(class_id).any(|(_, class)| class.state.active_waiter_count > 0) {
            max_tokens = max_tokens.min(self.compute_flow_quantum(tree, class_id));
        }
        let tokens = path_tokens.min(max_tokens.max(required_tokens).into()) as u64;
        tree.for_each_in_path(node_id, |node| node.debit(tokens, now));
        self.hierarchy.charge_dispatch(tree, flow_id, tokens, now);
        self.request_dispatch(tree, node_id);
        self.renew_low_watermarks(tree, node_id, now - state_entered_at, now);
        Ok(tokens)
    }

    /// Ends the request of a waiter that has received its tokens.
    #[inline]
    fn complete_request(&mut self, tree: &Tree, id: WaiterId, now: Nanos) {
        self.end_request(tree, id, now);
        let waiter = &mut self.waiters[id];
        let flow_id = waiter.flow;
        waiter.unused_dispatches = UnusedDispatches {
            is_latest_unused: false,
            is_previous_unused: waiter.unused_dispatches.is_latest_unused,
        };
        self.hierarchy.mark_busy(flow_id, now);
        if !self.hierarchy[flow_id].state.wait_list.is_empty() {
            return;
        }
        // Without contention the flow needs no position, and dequeueing it lets its next request bypass the
        // dispatcher.
        let class_id = self.hierarchy[flow_id].class;
        if self
            .hierarchy
            .path(class_id)
            .all(|(_, class)| class.contender_count == 0 && !class.state.has_pending_contender())
        {
            self.dequeue_flow_if_inactive(flow_id);
        }
        // The claim shortens the anticipation timeout to one tick, so the deadline must be computed again.
        if self.hierarchy[flow_id].is_anticipated {
            self.hierarchy[flow_id].is_anticipated = false;
            self.request_dispatch(tree, self.waiters[id].node);
        }
    }

    /// Moves a pending waiter to `Detached`. Removes it from its wait list, and ends its offer.
    pub(crate) fn detach_waiter(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) {
        let Waiter { flow: flow_id, node: node_id, state, .. } = self.waiters[id];
        if state == WaiterState::Queued {
            self.dequeue_waiter(tree, id, WaiterState::Detached, now);
            self.decrement_active_waiters(tree, flow_id, now);
        }
        self.end_offer(tree, id, 0, now, now);
        self.waiters[id].enter_state(WaiterState::Detached, now);
        self.dequeue_flow_if_inactive(flow_id);
        self.request_dispatch(tree, node_id);
    }

    /// Detaches a waiter that declines its offer. A later rollback does not resume an extended offer.
    pub(crate) fn decline_offer(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) {
        let Waiter { state, request, .. } = self.waiters[id];
        self.detach_waiter(tree, id, now);
        if let (Some(accumulation), WaiterState::Offered(Offer::Probe)) =
            (self.waiters[id].accumulation_mut(), state)
        {
            // It has answered the probe, so it continues to accumulate.
            accumulation.polled_at = now;
            return self.enqueue_waiter(tree, id, request, EnqueuePosition::Original, now);
        }
        if let Some(history) = &mut self.waiters[id].history {
            history.extended_offer_deadline = 0;
        }
    }
}
