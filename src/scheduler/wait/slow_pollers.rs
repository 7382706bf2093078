//! One node's state for *slow pollers*: waiters that miss their offers, and are polled later.
//!
//! Responsive waiters would consume every token before such a poll. So while slow pollers keep finding too
//! few tokens, responsive waiters are served only from the balance above a *low watermark*, which costs no
//! throughput.
//!
//! If the burst is too small for a low watermark, the node makes an *extended offer* to one slow poller at a
//! time, lowest arrival rank first. That can cost throughput, so a budget limits it.

use std::num::Wrapping;

use crate::scheduler::tree::Node;
use crate::time::{Nanos, TICK};

/// Extended offers may cost at most 1/32 of the rate. Responsive waiters are promised 95% of the rate
/// (docs/promises.md, promise 5), so this leaves about 2% for all other losses.
const BUDGET_DIVISOR: u64 = 32;

/// The maximum poll delay for which an extended offer may overdraw the budget. A longer delay requires
/// accrued budget for the excess.
const MAX_OVERDRAFT_DURATION: Nanos = 1_000 * TICK;

#[derive(Debug)]
pub(super) struct SlowPollers {
    /// Valid before `low_watermark_deadline`.
    low_watermark_tokens: u64,
    low_watermark_deadline: Nanos,
    /// The arrival rank of the slow poller that receives the next extended offer. Valid before
    /// `candidate_deadline`.
    candidate_rank: u64,
    candidate_deadline: Nanos,
    extended_offer: Option<ExtendedOffer>,
    /// Whether the node has ever been exhausted. Until then an extended offer costs no throughput.
    pub(super) was_exhausted: bool,
    /// When the budget is out of debt. The budget accrues from then on.
    budget_repaid_at: Nanos,
    /// When an immediate call last outranked the waiters, or when this was created.
    last_immediate_call_at: Nanos,
}

#[derive(Debug)]
struct ExtendedOffer {
    tokens: u64,
    started_at: Nanos,
    /// The budget that has accrued since this time pays for the offer.
    saved_since: Nanos,
    /// The node's `net_debited_tokens` at `started_at`.
    initial_net_tokens: Wrapping<u64>,
}

/// Returns the time by which to expect the next poll of a slow poller that was just polled after
/// `poll_delay`.
pub(super) fn compute_next_poll_deadline(poll_delay: Nanos, now: Nanos) -> Nanos {
    now.saturating_add(MAX_OVERDRAFT_DURATION).saturating_add(poll_delay.saturating_mul(4))
}

/// Returns how long the budget must accrue before an extended offer for `poll_delay`.
fn compute_saving_duration(poll_delay: Nanos) -> Nanos {
    poll_delay.saturating_sub(MAX_OVERDRAFT_DURATION).saturating_mul(BUDGET_DIVISOR)
}

impl SlowPollers {
    pub(super) fn new(now: Nanos) -> Self {
        Self {
            low_watermark_tokens: 0,
            low_watermark_deadline: 0,
            candidate_rank: 0,
            candidate_deadline: 0,
            extended_offer: None,
            was_exhausted: false,
            budget_repaid_at: now,
            last_immediate_call_at: now,
        }
    }

    /// The tokens that a responsive waiter for `required_tokens` must leave in the balance of `node`.
    #[inline]
    pub(super) fn low_watermark(&self, node: &Node, required_tokens: u64, now: Nanos) -> u64 {
        if self.has_low_watermark(now) {
            self.low_watermark_tokens.min(node.meter.max_low_watermark(required_tokens))
        } else {
            0
        }
    }

    #[inline]
    pub(super) fn has_low_watermark(&self, now: Nanos) -> bool {
        now < self.low_watermark_deadline
    }

    /// Records that a slow poller found fewer than `required_tokens`, and is expected again by
    /// `poll_deadline`.
    pub(super) fn record_starvation(
        &mut self,
        required_tokens: u64,
        arrival_rank: u64,
        poll_deadline: Nanos,
        now: Nanos,
    ) {
        self.low_watermark_tokens = if self.has_low_watermark(now) {
            self.low_watermark_tokens.max(required_tokens)
        } else {
            required_tokens
        };
        self.low_watermark_deadline = self.low_watermark_deadline.max(poll_deadline);
        self.was_exhausted = true;
        if self.is_eligible(arrival_rank, now) {
            self.candidate_rank = arrival_rank;
            self.candidate_deadline = poll_deadline;
        }
    }

    /// Keeps a low watermark for immediate calls of `tokens`, and doubles it if `should_grow`. Returns its deadline, which
    /// covers the interval between those calls.
    pub(super) fn record_immediate_call(&mut self, tokens: u64, should_grow: bool, now: Nanos) -> Nanos {
        let current_tokens = if self.has_low_watermark(now) { self.low_watermark_tokens } else { 0 };
        self.low_watermark_tokens =
            current_tokens.max(tokens).saturating_mul(if should_grow { 2 } else { 1 });
        let next_call_deadline = compute_next_poll_deadline(now - self.last_immediate_call_at, now);
        self.last_immediate_call_at = now;
        self.low_watermark_deadline = self.low_watermark_deadline.max(next_call_deadline);
        self.low_watermark_deadline
    }

    /// Clears the candidate for the next extended offer, if it is the slow poller with `arrival_rank`.
    pub(super) fn clear_candidate(&mut self, arrival_rank: u64) {
        if self.candidate_rank == arrival_rank {
            self.candidate_deadline = 0;
        }
    }

    /// Extends an unexpired low watermark to at least `deadline`. Returns the low watermark's deadline.
    pub(super) fn renew_low_watermark(&mut self, deadline: Nanos, now: Nanos) -> Nanos {
        if self.has_low_watermark(now) {
            self.low_watermark_deadline = self.low_watermark_deadline.max(deadline);
        }
        self.low_watermark_deadline
    }

    /// Whether no valid candidate has a lower rank than `arrival_rank`.
    fn is_eligible(&self, arrival_rank: u64, now: Nanos) -> bool {
        arrival_rank <= self.candidate_rank || now >= self.candidate_deadline
    }

    /// The tokens of the node's current extended offer, if it has one.
    pub(super) fn extended_offer_tokens(&self) -> Option<u64> {
        self.extended_offer.as_ref().map(|offer| offer.tokens)
    }

    /// Whether the slow poller with `arrival_rank` is eligible, and the budget covers its `poll_delay`.
    pub(super) fn can_start_extended_offer(&self, arrival_rank: u64, poll_delay: Nanos, now: Nanos) -> bool {
        let affordable_at = self.budget_repaid_at.saturating_add(compute_saving_duration(poll_delay));
        self.is_eligible(arrival_rank, now) && (now >= affordable_at || !self.was_exhausted)
    }

    pub(super) fn start_extended_offer(&mut self, node: &Node, tokens: u64, poll_delay: Nanos, now: Nanos) {
        debug_assert!(self.extended_offer.is_none(), "a node must have at most one extended offer");
        self.extended_offer = Some(ExtendedOffer {
            tokens,
            started_at: now,
            saved_since: now.saturating_sub(compute_saving_duration(poll_delay)),
            initial_net_tokens: node.net_debited_tokens(),
        });
    }

    /// Ends the extended offer. Charges the budget for the offer's duration, less the accrual time of the
    /// tokens that other callers received meanwhile.
    pub(super) fn end_extended_offer(&mut self, node: &Node, now: Nanos) {
        let Some(offer) = self.extended_offer.take() else { return };
        if !self.was_exhausted {
            return;
        }
        let served_tokens = ((node.net_debited_tokens() - offer.initial_net_tokens).0 as i64).max(0) as u64;
        let mut lost_duration =
            (now - offer.started_at).saturating_sub(node.meter.accrual_duration(served_tokens));
        if node.meter.has_window() {
            // A window also lost about as many tokens as it left unused in order to make the offer.
            lost_duration =
                lost_duration.saturating_add(node.meter.accrual_duration(offer.tokens.saturating_sub(1)));
        }
        let repayment_duration = lost_duration.saturating_mul(BUDGET_DIVISOR);
        self.budget_repaid_at =
            self.budget_repaid_at.max(offer.saved_since).saturating_add(repayment_duration);
    }
}
