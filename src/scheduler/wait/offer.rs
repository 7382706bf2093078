//! The life cycle of an offer: it is made, and then claimed, expired or withdrawn.
//!
//! Tokens count towards the limit when they are used, and a woken future may never be polled. So a dispatch
//! does not debit tokens. It *holds* them, which leaves them in the balance but unavailable to new requests,
//! until the waiter is polled or the offer expires.
//!
//! ```text
//!              make_*                     claim_offer: tokens debited
//!    Queued ───────────▶ Offered(kind) ─────────────────────────────────▶ Idle
//!      ▲                   │   │   │
//!      ├───────────────────┘   │   │ expire_offer, except for `Backoff`;
//!      │ claim_offer: too few  │   │ or withdrawn by its caller
//!      │ tokens;               │   ▼
//!      │ `Probe`: polled       │  Detached ─── polled, enough tokens ───▶ Idle
//!      │                       │   │
//!      ├───────────────────────┘   │ polled, too few tokens
//!      │ `Backoff`: expire_offer   │
//!      └───────────────────────────┘
//! ```
//!
//! Every offer begins in `begin_offer`. `end_offer` ends it and releases what it held, unless `direct_backlog` does. A waiter
//! that is polled during a `Backoff` is treated as `Detached`.
//!
//! | Kind | Wakes | Holds | Share is charged | On expiry |
//! |---|---|---|---|---|
//! | `Held` | yes | the offered tokens | when made | counts as a miss; other waiters are probed |
//! | `Extended` | yes | the offered tokens | when made | counts as a miss; ranks last among the slow pollers |
//! | `Unbacked` | yes | nothing | when claimed | counts as a miss |
//! | `Probe` | yes | the tokens accrued so far | never | counts as a miss; other waiters are probed |
//! | `Pooled` | yes | tokens in the pools | in parts, and when claimed | counts as a miss |
//! | `Backoff` | no | nothing | never | is queued again |

use super::dispatcher::{Dispatcher, EnqueuePosition, MAX_RETAINED_CAPACITY, OfferExpiry};
use super::waiter::{Offer, Responsiveness, STALL_TIMEOUT, Waiter, WaiterKind, WaiterState};
use crate::scheduler::fairness::{MAX_WAKE_DELAY, Member, ROOT_CLASS};
use crate::scheduler::ids::{FlowId, WaiterId};
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::{DebitOptions, Node, NodeId, Tree};
use crate::time::{NEVER, Nanos, TICK};

/// The number of waiters to probe for each expired offer or probe. Each round wakes about three times as many
/// waiters as the last, so a thousand unresponsive waiters are all woken within seven rounds.
const PROBES_PER_EXPIRY: usize = 3;

/// The maximum time for which a remainder is held. It exceeds the interval between two batches of dispatches, so
/// that its expiry normally needs no timer event of its own.
const MAX_REMAINDER_TIMEOUT: Nanos = 5 * TICK;

/// Returns how long to hold tokens for a woken waiter on the path of `node_id`.
///
/// That is half the time until a node would begin to lose tokens, rounded down to whole ticks. It is at least
/// one tick, and at most `MAX_WAKE_DELAY` even if a longer hold would cost no throughput.
pub(super) fn compute_offer_timeout(tree: &Tree, node_id: NodeId, now: Nanos) -> Nanos {
    let headroom = tree.path_nodes(node_id).map(|node| node.meter.max_idle_duration(now)).min().unwrap_or(0);
    (headroom / 2 / TICK * TICK).clamp(TICK, MAX_WAKE_DELAY)
}

struct OfferBatch {
    offer_count: usize,
    tokens: u64,
}

// Making an offer. The waiter must be `Queued`.
impl<W> Dispatcher<W> {
    /// Moves a waiter to `Offered`, registers the `deadline`, and wakes the waiter unless `offer` is
    /// `Backoff`.
    ///
    /// It neither holds the tokens, counts a held offer, nor charges the flow's share.
    #[inline(always)]
    pub(super) fn begin_offer(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        offer: Offer,
        tokens: u64,
        deadline: Nanos,
        now: Nanos,
    ) {
        self.dequeue_waiter(tree, id, WaiterState::Offered(offer), now);
        let waiter = &mut self.waiters[id];
        waiter.offered_tokens = tokens;
        if offer != Offer::Backoff {
            if let Some(waker) = waiter.waker.take() {
                self.pending_wakers.push(waker);
            }
        }
        self.register_expiry(id, deadline);
    }

    /// Counts a waiter's new offer or remainder, which expires at `deadline`.
    #[inline(always)]
    pub(super) fn register_expiry(&mut self, id: WaiterId, deadline: Nanos) {
        let offer_sequence = self.allocate_sequence();
        self.waiters[id].offer_sequence = offer_sequence;
        self.offer_expiries.push(OfferExpiry { deadline, waiter_id: id, offer_sequence });
        self.offer_count += 1;
        self.next_expiry_at = self.next_expiry_at.min(deadline);
    }

    /// Counts the end of an offer or a remainder. Its expiry becomes stale.
    #[inline(always)]
    pub(super) fn deregister_expiry(&mut self) {
        self.offer_count -= 1;
        if self.offer_count == 0 {
            self.offer_expiries.clear();
            self.offer_expiries.shrink_to(MAX_RETAINED_CAPACITY);
            self.next_expiry_at = NEVER;
        }
    }

    #[inline]
    fn adjust_held_offer_count(&mut self, flow_id: FlowId, delta: i32) {
        let flow = &mut self.hierarchy[flow_id];
        flow.state.held_offer_count = flow.state.held_offer_count.wrapping_add_signed(delta);
        let class_id = flow.class;
        self.hierarchy.for_each_in_path(class_id, |class| {
            class.state.held_offer_count = class.state.held_offer_count.wrapping_add_signed(delta);
        });
    }

    /// Makes an [`Offer::Held`] of `tokens`.
    ///
    /// The requests for exact amounts that follow it in its flow receive offers in the same dispatch, up to a
    /// total of `max_batch_tokens`. That saves a fifth of the CPU time with many waiters. `max_batch_tokens`
    /// must be zero if another flow is queued.
    pub(super) fn make_held_offers(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        tokens: u64,
        max_batch_tokens: u64,
        deadline: Nanos,
        now: Nanos,
    ) {
        let Waiter { flow: flow_id, node: node_id, kind, arrival_sequence, .. } = self.waiters[id];
        let has_held_offers = self.hierarchy[ROOT_CLASS].state.held_offer_count > 0;
        self.min_held_arrival =
            if has_held_offers { self.min_held_arrival.min(arrival_sequence) } else { arrival_sequence };
        self.begin_offer(tree, id, Offer::Held, tokens, deadline, now);
        let batch = self.offer_to_backlog(tree, flow_id, max_batch_tokens, deadline, now);
        let batch_tokens = batch.tokens;
        self.adjust_held_offer_count(flow_id, 1 + batch.offer_count as i32);
        self.key_queue_offer_count += u32::from(kind == WaiterKind::KeyQueue);
        tree.for_each_in_path(node_id, |node| node.held_tokens += tokens + batch_tokens);
        if batch_tokens > 0 {
            self.hierarchy.adjust_charge(tree, Member::Flow(flow_id), batch_tokens.into(), now);
        }
        self.hierarchy.charge_dispatch(tree, flow_id, tokens, now);
    }

    /// Moves the first waiters of a flow on the root to `Offer::Held`, while they request exact amounts that total at most
    /// `max_tokens`. It is [`begin_offer`](Self::begin_offer) for each, with the flow looked up once.
    #[inline]
    fn offer_to_backlog(
        &mut self,
        tree: &mut Tree,
        flow_id: FlowId,
        max_tokens: u64,
        deadline: Nanos,
        now: Nanos,
    ) -> OfferBatch {
        let mut batch = OfferBatch { offer_count: 0, tokens: 0 };
        let flow = &mut self.hierarchy[flow_id];
        while let Some(id) = flow.state.wait_list.first() {
            let waiter = &mut self.waiters[id];
            let tokens = waiter.request.max_tokens;
            let fits_batch = waiter.request == TokenRequest::exactly(tokens)
                && (1..=max_tokens - batch.tokens).contains(&tokens);
            if !fits_batch || waiter.responsiveness == Responsiveness::Demoted || waiter.history.is_some() {
                break;
            }
            tree.root.counters.record_wait(now - waiter.state_entered_at);
            self.last_sequence += 1;
            waiter.enter_state(WaiterState::Offered(Offer::Held), now);
            waiter.offered_tokens = tokens;
            waiter.offer_sequence = self.last_sequence;
            self.offer_expiries.push(OfferExpiry {
                deadline,
                waiter_id: id,
                offer_sequence: self.last_sequence,
            });
            if let Some(waker) = waiter.waker.take() {
                self.pending_wakers.push(waker);
            }
            flow.state.wait_list.remove(&mut self.links, id, waiter.arrival_sequence);
            batch.offer_count += 1;
            batch.tokens += tokens;
        }
        flow.backlog_tokens -= u128::from(batch.tokens);
        if batch.offer_count > 0 && flow.state.wait_list.is_empty() {
            self.hierarchy.adjust_contender_count(Some(ROOT_CLASS), -1);
        }
        self.offer_count += batch.offer_count;
        batch
    }

    /// Makes an [`Offer::Extended`] of `tokens`. The caller has checked
    /// [`can_extend_offer`](Self::can_extend_offer).
    pub(super) fn make_extended_offer(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        tokens: u64,
        deadline: Nanos,
        now: Nanos,
    ) {
        let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
        let poll_delay = self.waiters[id].poll_delay();
        self.begin_offer(tree, id, Offer::Extended, tokens, deadline, now);
        self.waiters[id].history.get_or_insert_default().extended_offer_deadline = deadline;
        tree.for_each_in_path(node_id, |node| node.held_tokens += tokens);
        for node in tree.path_nodes(node_id) {
            if let Some(pollers) = self.get_or_create_slow_pollers(node, now) {
                pollers.start_extended_offer(node, tokens, poll_delay, now);
            }
        }
        self.hierarchy.charge_dispatch(tree, flow_id, tokens, now);
        self.dequeue_flow_if_inactive(flow_id);
    }

    /// Whether every node on a waiter's path allows it an extended offer.
    ///
    /// No node may have one already. For a new offer, `poll_delay` is the delay that each node's budget must
    /// cover. `None` resumes the waiter's previous offer, and skips the checks of the budget and the arrival
    /// rank.
    pub(super) fn can_extend_offer(
        &self,
        tree: &Tree,
        id: WaiterId,
        poll_delay: Option<Nanos>,
        now: Nanos,
    ) -> bool {
        let waiter = &self.waiters[id];
        tree.path_nodes(waiter.node).filter_map(|node| self.slow_pollers(node)).all(|pollers| {
            pollers.extended_offer_tokens().is_none()
                && poll_delay
                    .is_none_or(|delay| pollers.can_start_extended_offer(waiter.arrival_rank(), delay, now))
        })
    }

    /// Makes an [`Offer::Unbacked`] of `tokens`.
    pub(super) fn make_unbacked_offer(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        tokens: u64,
        deadline: Nanos,
        now: Nanos,
    ) {
        let flow_id = self.waiters[id].flow;
        self.begin_offer(tree, id, Offer::Unbacked, tokens, deadline, now);
        // A dispatch of zero tokens advances the virtual clocks. The tokens are charged if they are claimed.
        let last_used_tokens = self.hierarchy[flow_id].last_used_tokens;
        self.hierarchy.charge_dispatch(tree, flow_id, 0, now);
        self.hierarchy[flow_id].last_used_tokens = last_used_tokens;
        self.dequeue_flow_if_inactive(flow_id);
    }

    /// Makes an [`Offer::Probe`]. It holds the tokens that have accrued for the waiter, so that no later
    /// waiter uses them.
    pub(super) fn make_probe_offer(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) {
        let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
        let requested_tokens = self.waiters[id].request.min_tokens().unwrap_or(1);
        let timeout = compute_offer_timeout(tree, node_id, now).max(self.min_offer_timeout);
        // A large request is probed regularly, and must not be overtaken each time.
        let lead_tokens = match self.waiters[id].accumulation() {
            Some(_) => {
                tree.path_nodes(node_id).map(|node| node.meter.tokens_accrued_in(timeout)).min().unwrap_or(0)
            }
            None => 0,
        };
        let accrued_tokens = (tree.min_unheld_tokens(node_id, now) + i128::from(lead_tokens))
            .clamp(0, requested_tokens.into()) as u64;
        let deadline = now.saturating_add(timeout);
        self.begin_offer(tree, id, Offer::Probe, accrued_tokens, deadline, now);
        tree.for_each_in_path(node_id, |node| node.held_tokens += accrued_tokens);
        self.dequeue_flow_if_inactive(flow_id);
    }

    /// Makes an [`Offer::Backoff`], which keeps the waiter out of its wait list until `deadline`.
    pub(super) fn make_backoff_offer(&mut self, tree: &mut Tree, id: WaiterId, deadline: Nanos, now: Nanos) {
        self.begin_offer(tree, id, Offer::Backoff, 0, deadline, now);
        self.dequeue_flow_if_inactive(self.waiters[id].flow);
    }
}

// Claiming an offer.
impl<W> Dispatcher<W> {
    /// Ends the `Held`, `Extended` or `Unbacked` offer of a waiter that is being polled, and debits its
    /// tokens.
    ///
    /// Returns `None` if the offer does not satisfy `request`, or if the tokens are no longer in the balance.
    /// A pause, a lower limit, a debt or another waiter's claim may have removed them. Either way the waiter
    /// is `Detached`.
    #[inline(always)]
    pub(super) fn claim_offer(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        offer: Offer,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<u64> {
        let waiter = &mut self.waiters[id];
        // An extended offer may be claimed long after the wake, so it does not show that the waiter is
        // responsive.
        if offer != Offer::Extended {
            waiter.responsiveness = Responsiveness::Responsive;
        }
        let Waiter { node: node_id, flow: flow_id, offered_tokens, .. } = *waiter;
        let tokens = offered_tokens.min(request.max_tokens);
        // The share stays charged for a remainder.
        let keeps_remainder = offer == Offer::Held
            && offered_tokens > tokens
            && self.hierarchy[flow_id].state.calls_per_offer > 1;
        let charged_tokens = if keeps_remainder { offered_tokens } else { tokens };
        self.end_offer(tree, id, charged_tokens, now, now);
        let satisfies_request = tokens >= request.min_tokens().unwrap_or(1);
        if !satisfies_request || !self.try_debit_offered_tokens(tree, node_id, tokens, now) {
            self.credit_share(tree, id, if offer == Offer::Unbacked { 0 } else { charged_tokens }, now);
            return None;
        }
        if keeps_remainder {
            self.hold_remainder(tree, id, offered_tokens - tokens, now);
        }
        if offer == Offer::Unbacked {
            self.hierarchy.charge_dispatch(tree, flow_id, tokens, now);
            self.request_dispatch(tree, node_id);
        }
        Some(tokens)
    }

    /// The balance of `node`, less its extended offer. Other held tokens go to the first woken waiter that is
    /// polled.
    pub(super) fn claimable_tokens(&self, node: &Node, now: Nanos) -> i128 {
        let extended_tokens = self.slow_pollers(node).and_then(|pollers| pollers.extended_offer_tokens());
        node.balance(now) - i128::from(extended_tokens.unwrap_or(0))
    }

    /// Debits `tokens` from the path of `node_id` if they are [claimable](Self::claimable_tokens) at every
    /// node. The caller has just released its own hold on them.
    #[inline(always)]
    pub(super) fn try_debit_offered_tokens(
        &self,
        tree: &mut Tree,
        node_id: NodeId,
        tokens: u64,
        now: Nanos,
    ) -> bool {
        tree.try_debit(node_id, tokens, DebitOptions::WAITER, now)
            || self.try_debit_held_tokens(tree, node_id, tokens, now)
    }

    #[cold]
    fn try_debit_held_tokens(&self, tree: &mut Tree, node_id: NodeId, tokens: u64, now: Nanos) -> bool {
        let is_claimable =
            tree.path_nodes(node_id).all(|node| self.claimable_tokens(node, now) >= tokens.into());
        if is_claimable {
            tree.for_each_in_path(node_id, |node| node.debit(tokens, now));
        }
        is_claimable
    }

    /// Holds the `tokens` of a claimed offer that the claim did not use, for the waiter's next calls.
    fn hold_remainder(&mut self, tree: &mut Tree, id: WaiterId, tokens: u64, now: Nanos) {
        let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
        self.hierarchy[flow_id].state.remainder_tokens = tokens;
        tree.for_each_in_path(node_id, |node| node.held_tokens += tokens);
        self.pending_count += 1;
        self.register_expiry(
            id,
            now.saturating_add(compute_offer_timeout(tree, node_id, now).min(MAX_REMAINDER_TIMEOUT)),
        );
    }

    /// Releases a waiter's remainder, if it has one, and credits its share.
    pub(crate) fn release_remainder(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) {
        let Waiter { node: node_id, flow: flow_id, .. } = self.waiters[id];
        let tokens = std::mem::take(&mut self.hierarchy[flow_id].state.remainder_tokens);
        if tokens > 0 {
            tree.for_each_in_path(node_id, |node| node.held_tokens -= tokens);
            self.end_remainder(now);
            self.credit_share(tree, id, tokens, now);
        }
    }

    /// Counts the end of a remainder whose tokens have been spent or released.
    #[inline]
    pub(super) fn end_remainder(&mut self, now: Nanos) {
        self.deregister_expiry();
        self.count_ended_request(now);
    }

    /// Whether there are held offers, and all of them are for key queues.
    #[inline]
    pub(super) fn has_only_key_queue_offers(&self) -> bool {
        self.key_queue_offer_count > 0
            && self.key_queue_offer_count == self.hierarchy[ROOT_CLASS].state.held_offer_count
    }
}

// Expiring an offer.
impl<W> Dispatcher<W> {
    /// Expires the offers that are due, at the start of a timer event.
    ///
    /// Only offers that were made by the end of the previous timer event can expire. The timer task passes
    /// through the run queue between two events, so the tasks that those offers woke have had a chance to
    /// run.
    #[inline]
    pub(super) fn expire_offers_on_timer(&mut self, tree: &mut Tree, now: Nanos) {
        self.expire_offers(tree, self.sequence_at_last_timer, now, now);
    }

    /// Expires the offers that are at least `STALL_TIMEOUT` overdue, because their timer's runtime has
    /// stalled.
    #[inline]
    pub(crate) fn expire_stalled_offers(&mut self, tree: &mut Tree, now: Nanos) {
        if now.saturating_sub(STALL_TIMEOUT) >= self.next_expiry_at {
            self.expire_offers(tree, u64::MAX, now - STALL_TIMEOUT, now);
        }
    }

    /// Expires each offer whose sequence number is at most `max_sequence` and whose deadline is at most
    /// `max_deadline`.
    #[inline(never)]
    fn expire_offers(&mut self, tree: &mut Tree, max_sequence: u64, max_deadline: Nanos, now: Nanos) {
        if max_deadline < self.next_expiry_at {
            return;
        }
        let mut due_expiries = Vec::new();
        self.offer_expiries.retain(|expiry| {
            let is_current = self.waiters.get(expiry.waiter_id).is_some_and(|waiter| {
                waiter.offer_sequence == expiry.offer_sequence
                    && (matches!(waiter.state, WaiterState::Offered(_))
                        || self.hierarchy[waiter.flow].state.remainder_tokens > 0)
            });
            let is_due = expiry.deadline <= max_deadline && expiry.offer_sequence <= max_sequence;
            if is_current && is_due {
                due_expiries.push(*expiry);
            }
            is_current && !is_due
        });
        self.next_expiry_at = self.offer_expiries.iter().map(|expiry| expiry.deadline).min().unwrap_or(NEVER);
        for expiry in due_expiries {
            self.expire_offer(tree, expiry.waiter_id, expiry.deadline, now);
        }
    }

    /// Ends an offer that was not claimed by its `deadline`, with the effects in this module's table, or a remainder.
    fn expire_offer(&mut self, tree: &mut Tree, id: WaiterId, deadline: Nanos, now: Nanos) {
        let Waiter { state, node: node_id, flow: flow_id, request, .. } = self.waiters[id];
        if state == WaiterState::Idle {
            return self.release_remainder(tree, id, now);
        }
        self.end_offer(tree, id, 0, deadline, now);
        match state {
            WaiterState::Offered(Offer::Backoff) => {
                self.enqueue_waiter(tree, id, request, EnqueuePosition::Original, now);
                return;
            }
            WaiterState::Offered(Offer::Held | Offer::Probe) => {
                self.hierarchy.for_each_in_path(self.hierarchy[flow_id].class, |class| {
                    if class.contender_count > 0 {
                        class.state.exhaustion.pending_probe_count += PROBES_PER_EXPIRY;
                    }
                });
            }
            WaiterState::Offered(Offer::Extended) => {
                let old_rank = self.waiters[id].arrival_rank();
                let new_rank = self.allocate_sequence();
                self.for_each_slow_pollers(tree, node_id, |pollers, _| pollers.clear_candidate(old_rank));
                self.waiters[id].history.get_or_insert_default().arrival_rank = Some(new_rank);
            }
            _ => {}
        }
        if self.waiters[id].accumulation().is_some() {
            self.defer_large_requests(id, now);
            self.for_each_pool(tree, node_id, now, |node, pool| pool.discard_excess(node));
        }
        self.waiters[id].record_missed_offer();
        self.dequeue_flow_if_inactive(flow_id);
        self.request_dispatch(tree, node_id);
    }

    /// Advances the deadlines that were computed from a policy that has since changed.
    ///
    /// Each `Backoff` becomes due now. An `Extended` offer is shortened only if `shortens_extended_offers`,
    /// because a controller may make small changes to the policy continually.
    pub(crate) fn shorten_offers(&mut self, shortens_extended_offers: bool, now: Nanos) {
        for expiry in &mut self.offer_expiries {
            match self.waiters.get(expiry.waiter_id).map(|waiter| waiter.state) {
                Some(WaiterState::Offered(Offer::Backoff)) => expiry.deadline = now,
                Some(WaiterState::Offered(Offer::Extended)) if shortens_extended_offers => {
                    expiry.deadline = expiry.deadline.min(now.saturating_add(MAX_WAKE_DELAY));
                }
                _ => {}
            }
            self.next_expiry_at = self.next_expiry_at.min(expiry.deadline);
        }
    }
}

// Ending an offer.
impl<W> Dispatcher<W> {
    /// Moves a waiter from `Offered` to `Detached` as of `ended_at`, and releases the held tokens. Does
    /// nothing in any other state.
    ///
    /// If the flow's share was charged for the offer, it is credited with all but `claimed_tokens`.
    #[inline(always)]
    pub(super) fn end_offer(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        claimed_tokens: u64,
        ended_at: Nanos,
        now: Nanos,
    ) {
        let waiter = &mut self.waiters[id];
        let WaiterState::Offered(offer) = waiter.state else { return };
        let Waiter { node: node_id, flow: flow_id, offered_tokens, kind, .. } = *waiter;
        waiter.state = WaiterState::Detached;
        self.decrement_active_waiters(tree, flow_id, ended_at);
        self.deregister_expiry();
        match offer {
            Offer::Held => {
                self.adjust_held_offer_count(flow_id, -1);
                self.key_queue_offer_count -= u32::from(kind == WaiterKind::KeyQueue);
            }
            Offer::Extended => {
                self.for_each_slow_pollers(tree, node_id, |pollers, node| {
                    pollers.end_extended_offer(node, now)
                });
            }
            Offer::Probe => {}
            Offer::Pooled => return self.end_pooled_offer(tree, node_id, offered_tokens, now),
            Offer::Unbacked | Offer::Backoff => return,
        }
        tree.for_each_in_path(node_id, |node| node.held_tokens -= offered_tokens);
        if offer == Offer::Probe {
            self.request_dispatch(tree, node_id);
        } else if offered_tokens == 0 {
            let wake_budget = &mut self.hierarchy[flow_id].state.zero_cost_wake_budget;
            *wake_budget = wake_budget.saturating_add(2);
            self.request_dispatch(tree, node_id);
        } else if claimed_tokens < offered_tokens {
            self.credit_share(tree, id, offered_tokens - claimed_tokens, now);
        }
    }

    /// Releases a reservation of `tokens`, and resumes the members that it was blocking.
    #[cold]
    fn end_pooled_offer(&mut self, tree: &mut Tree, node_id: NodeId, tokens: u64, now: Nanos) {
        self.for_each_pool(tree, node_id, now, |_, pool| pool.release_reservation(tokens));
        self.request_dispatch(tree, node_id);
        if self.has_blocked_members {
            self.has_blocked_members = false;
            self.shorten_offers(false, now);
        }
    }
}
