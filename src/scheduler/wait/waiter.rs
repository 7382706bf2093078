//! The state of one caller in a dispatcher.
//!
//! ```text
//!                      dispatched             claimed
//! Idle ──▶ Queued ─────────────────▶ Offered ─────────────────────────▶ Idle
//!              ▲                        │ expired
//!              │ polled, too few tokens ▼        polled, enough tokens
//!              └──────────────────── Detached ────────────────────────▶ Idle
//! ```
//!
//! `Detached` is also the intermediate state of a transition: a request begins in it, and an offer ends in
//! it. The `offer` module shows the transitions of each kind of offer.

use crate::scheduler::id_slab::IdSlab;
use crate::scheduler::ids::{FlowId, WaiterId};
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::NodeId;
use crate::time::{Nanos, TICK};

/// A runtime is considered stalled once it is this late in expiring an offer or in polling the inline waiter.
pub(crate) const STALL_TIMEOUT: Nanos = 100 * TICK;

/// The kind of a caller, which determines the flow that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaiterKind {
    /// An I/O or stream adapter, which has its own flow.
    Adapter,
    /// One key of a fair work queue, which has its own flow.
    ///
    /// It misses an offer only because the workers are busy, so it is never treated as a slow poller. When a
    /// worker is free, the work queue selects a key itself, and that key may use tokens that are held for
    /// another.
    KeyQueue,
    /// An `acquire` on one limiter. All those on a node share one flow, and are served in order of arrival.
    DirectAcquire,
    /// Like `DirectAcquire`, but it needs tokens from other limiters too, and so may roll back its debit.
    MultiAcquire,
}

impl WaiterKind {
    #[inline]
    pub(in crate::scheduler) fn has_own_flow(self) -> bool {
        matches!(self, Self::Adapter | Self::KeyQueue)
    }

    /// Whether it may be a sleeper. The other kinds depend on offers.
    #[inline]
    pub(in crate::scheduler) fn can_sleep(self) -> bool {
        matches!(self, Self::Adapter | Self::DirectAcquire)
    }
}

/// A waiter is *pending* in every state but `Idle`, and *active* in `Queued` and `Offered`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaiterState {
    /// It has no request.
    Idle,
    /// It is in the wait list of its flow.
    Queued,
    /// It is out of the wait list until it is polled or the offer expires.
    Offered(Offer),
    /// It is out of the wait list, has no offer, and is not woken again. If it is polled and finds too few
    /// tokens, it returns to its original position.
    Detached,
}

/// The kind of an offer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Offer {
    /// The waiter was woken, and tokens are held for it until its runtime has had time to poll it.
    Held,
    /// Like `Held`, but for a slow poller, with a timeout that covers its expected poll delay.
    Extended,
    /// A demoted waiter was woken with no tokens held. Dispatching continues with the next waiter, and
    /// whichever of the two is polled first receives the tokens.
    Unbacked,
    /// The waiter was woken before its tokens were available, to detect whether it is unresponsive.
    Probe,
    /// The waiter was woken, and the tokens of its request above the burst are reserved in the pools on its path.
    Pooled,
    /// The waiter cannot use a dispatch yet. It is not woken, and is queued again when this expires.
    Backoff,
}

/// How a waiter responded to its recent offers, ordered from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Responsiveness {
    /// It is being polled during the current dispatch.
    Polling,
    /// It responded to a probe, and has had no offer since.
    Probed,
    Responsive,
    /// Its last offer expired. That also happens to ordinary callers, which usually claim the next one.
    MissedOnce,
    /// Twice in a row, its offer expired or it used none of the tokens.
    Demoted,
}

/// For each of a waiter's last two dispatches, whether it refunded all the tokens.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct UnusedDispatches {
    pub(super) is_latest_unused: bool,
    pub(super) is_previous_unused: bool,
}

/// A dispatcher's waiters. A page of them is about 100 kB.
pub(crate) type Waiters<W> = IdSlab<WaiterId, Waiter<W>, 1_024>;

/// `W` is the waker type.
#[derive(Debug)]
pub(crate) struct Waiter<W> {
    pub(crate) waker: Option<W>,
    pub(super) request: TokenRequest,
    pub(super) node: NodeId,
    pub(super) flow: FlowId,
    pub(super) kind: WaiterKind,
    pub(crate) state: WaiterState,
    /// When it entered `state`. The end of an offer leaves this unchanged, so that a poll delay is measured
    /// from the wake.
    pub(super) state_entered_at: Nanos,
    /// The dispatcher's sequence number at the start of the current request.
    pub(super) arrival_sequence: u64,
    /// The tokens of its last offer.
    pub(super) offered_tokens: u64,
    /// The dispatcher's sequence number at its last offer.
    pub(super) offer_sequence: u64,
    pub(super) responsiveness: Responsiveness,
    pub(super) unused_dispatches: UnusedDispatches,
    pub(super) history: Option<Box<WaiterHistory>>,
}

/// The state that few requests need, which is allocated on first use and dropped when the next request
/// begins.
#[derive(Debug, Default)]
pub(super) struct WaiterHistory {
    pub(super) accumulation: Option<Accumulation>,
    /// The maximum delay from a wake to a late poll that found too few tokens. Zero if there was no such
    /// poll.
    pub(super) poll_delay: Nanos,
    /// Replaces `arrival_sequence` as its rank among the slow pollers, after an extended offer has expired.
    pub(super) arrival_rank: Option<u64>,
    /// The expiry time of its last extended offer, or zero.
    pub(super) extended_offer_deadline: Nanos,
    /// The number of times that it was denied while another flow had debited tokens that it then refunded in
    /// full.
    pub(super) collision_count: u32,
    pub(super) first_collision_at: Nanos,
}

/// The progress of a request above the burst.
#[derive(Clone, Copy, Debug)]
pub(super) struct Accumulation {
    pub(super) request_tokens: u64,
    /// The total of its parts, for which its flow has been charged.
    pub(super) credit_tokens: u64,
    pub(super) polled_at: Nanos,
    /// Since when it has been taking parts ahead of the other calls of its flow.
    pub(super) leading_since: Option<Nanos>,
    /// Whether it has had all its tokens before. It may then take them from the pools whenever it is polled.
    pub(super) was_completed: bool,
}

impl<W> Waiter<W> {
    pub(super) fn new(node: NodeId, flow: FlowId, kind: WaiterKind) -> Self {
        Self {
            waker: None,
            request: TokenRequest::exactly(0),
            node,
            flow,
            kind,
            state: WaiterState::Idle,
            state_entered_at: 0,
            arrival_sequence: 0,
            offered_tokens: 0,
            offer_sequence: 0,
            responsiveness: Responsiveness::Responsive,
            unused_dispatches: UnusedDispatches::default(),
            history: None,
        }
    }

    #[inline]
    pub(super) fn enter_state(&mut self, state: WaiterState, now: Nanos) {
        self.state = state;
        self.state_entered_at = now;
    }

    /// Records that it was woken and not polled in time.
    pub(super) fn record_missed_offer(&mut self) {
        self.responsiveness = if self.responsiveness <= Responsiveness::Responsive {
            Responsiveness::MissedOnce
        } else {
            Responsiveness::Demoted
        };
    }

    /// `Some` exactly when it is a member of the pools on its path.
    #[inline]
    pub(super) fn accumulation(&self) -> Option<&Accumulation> {
        self.history.as_ref()?.accumulation.as_ref()
    }

    #[inline]
    pub(super) fn accumulation_mut(&mut self) -> Option<&mut Accumulation> {
        self.history.as_mut()?.accumulation.as_mut()
    }

    /// The minimum number of tokens that its flow has yet to be dispatched for its request.
    #[inline]
    pub(super) fn remaining_tokens(&self) -> u64 {
        let credit_tokens = self.accumulation().map_or(0, |accumulation| accumulation.credit_tokens);
        self.request.min_tokens().map_or(1, |min_tokens| min_tokens.saturating_sub(credit_tokens))
    }

    /// Greater than zero exactly when the waiter is a slow poller.
    pub(super) fn poll_delay(&self) -> Nanos {
        self.history.as_ref().map_or(0, |history| history.poll_delay)
    }

    /// Its rank among the slow pollers. The lowest rank receives the next extended offer.
    pub(super) fn arrival_rank(&self) -> u64 {
        self.history.as_ref().and_then(|history| history.arrival_rank).unwrap_or(self.arrival_sequence)
    }
}
