//! The state that the dispatcher stores in each class and each flow of the fair queueing hierarchy.

use std::num::Wrapping;

use super::pool::Pool;
use super::slow_pollers::SlowPollers;
use super::wait_list::WaitList;
use crate::scheduler::fairness::ClassObserver;
use crate::scheduler::ids::WaiterId;
use crate::time::Nanos;

#[derive(Debug, Default)]
pub(crate) struct ClassWaitState {
    /// The number of waiters at or below the class that are queued or have an offer.
    pub(crate) active_waiter_count: usize,
    /// The number of `Offer::Held` offers at or below the class.
    pub(super) held_offer_count: u32,
    pub(super) exhaustion: ExhaustionState,
    pub(super) slow_pollers: Option<Box<SlowPollers>>,
    pub(super) pool: Option<Box<Pool>>,
    pub(super) largest_window_request: Option<LargestWindowRequest>,
}

impl ClassWaitState {
    /// Whether the node has been exhausted, and a woken task that has not run yet is likely to request more
    /// tokens.
    #[inline]
    pub(super) fn has_pending_contender(&self) -> bool {
        self.exhaustion.was_exhausted && self.held_offer_count > 0
    }

    /// Whether the node has unheld tokens only because a pending contender leaves them below a low watermark.
    #[inline]
    pub(crate) fn is_keeping_low_watermark(&self, now: Nanos) -> bool {
        self.has_pending_contender()
            && self.slow_pollers.as_ref().is_some_and(|pollers| pollers.has_low_watermark(now))
    }
}

impl ClassObserver for ClassWaitState {
    #[inline]
    fn handle_empty_queue(&mut self) {
        if self.held_offer_count == 0 {
            self.exhaustion = ExhaustionState::default();
        }
    }

    #[inline]
    fn handle_dispatch(&mut self, tokens: u64) {
        self.exhaustion.anticipated_tokens = self.exhaustion.anticipated_tokens.saturating_sub(tokens);
    }
}

/// What a class has recorded since it last had an empty queue and no held offers.
#[derive(Debug, Default)]
pub(super) struct ExhaustionState {
    /// Whether a dispatch has had to wait for the tokens of the class's own node.
    pub(super) was_exhausted: bool,
    /// The tokens that were unheld at `anticipation_started_at`, less those dispatched since. They are left
    /// unused for an anticipated flow. Zero if no anticipation timeout is running.
    pub(super) anticipated_tokens: u64,
    pub(super) anticipation_started_at: Nanos,
    /// The number of waiters still to probe because offers have expired.
    pub(super) pending_probe_count: usize,
}

/// The largest request that is waiting for the tokens of a class's window.
#[derive(Clone, Copy, Debug)]
pub(super) struct LargestWindowRequest {
    pub(super) waiter_id: WaiterId,
    /// Distinguishes the request from a later one with the same `waiter_id`.
    pub(super) arrival_sequence: u64,
    pub(super) required_tokens: u64,
    pub(super) started_at: Nanos,
    /// The node's `net_debited_tokens` plus its balance, if positive, at `started_at`.
    pub(super) initial_supply_tokens: Wrapping<u64>,
}

#[derive(Debug)]
pub(crate) struct FlowWaitState {
    pub(super) wait_list: WaitList,
    /// The number of its waiters that have an `Offer::Held` offer.
    pub(super) held_offer_count: u32,
    /// How many more requests for zero tokens may be woken before one of them has run.
    ///
    /// Each such caller may go on to `charge` the limiter into debt, which would queue the others again. So a
    /// wait for tokens resets this to 1, and the end of each offer of zero tokens adds 2.
    pub(super) zero_cost_wake_budget: u32,
    /// The tokens of its last offer that are still held for its next calls.
    pub(super) remainder_tokens: u64,
    /// The number of calls that its last offer served.
    pub(super) served_call_count: u16,
    /// The number of calls that its next offer should cover. It is at least 1.
    pub(super) calls_per_offer: u16,
    /// Until this time its calls that fit the burst precede those above it, because one of those wasted tokens.
    pub(super) large_requests_deferred_until: Nanos,
}

impl Default for FlowWaitState {
    fn default() -> Self {
        Self {
            wait_list: WaitList::default(),
            held_offer_count: 0,
            zero_cost_wake_budget: 1,
            remainder_tokens: 0,
            served_call_count: 0,
            calls_per_offer: 1,
            large_requests_deferred_until: 0,
        }
    }
}

impl FlowWaitState {
    /// Whether the flow has no queued waiter and no held offer.
    #[inline]
    pub(super) fn is_inactive(&self) -> bool {
        self.wait_list.is_empty() && self.held_offer_count == 0
    }
}
