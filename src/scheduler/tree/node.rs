//! One limiter in a tree: its meter, its held tokens, its pause and its counters.

use std::num::Wrapping;

use super::node_id::NodeId;
use super::wake_time::compute_wake_time;
use crate::meter::{Accrual, Meter, WrappingTatParams};
use crate::policy::Policy;
use crate::scheduler::ids::ClassId;
use crate::scheduler::request::TokenRequest;
use crate::stats::{Counters, Stats};
use crate::time::{Nanos, TimerResolution};

/// The fields from `policy` on are last, because a grant or a wait does not access them.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Node {
    /// The root is its own parent.
    pub(super) parent_index: u32,
    /// The node's class in the fair queueing hierarchy, if it has one. This layer only stores it.
    pub(in crate::scheduler) class: Option<ClassId>,
    pub(crate) paused_until: Nanos,
    pub(crate) meter: Meter,
    /// The tokens in offers and in thread-local token caches. They stay in the balance, and so count towards
    /// the burst, until they are debited. This can wrap only on an unlimited node.
    pub(crate) held_tokens: Wrapping<u64>,
    /// The total of all debits. A refund does not decrease it.
    pub(crate) debited_tokens: Wrapping<u64>,
    pub(crate) counters: Counters,
    /// The policy of `meter`, after any rate caps.
    pub(crate) policy: Policy,
    /// The total of all refunds.
    pub(crate) refunded_tokens: Wrapping<u64>,
    /// The origin from which the meter's windows are counted.
    pub(crate) created_at: Nanos,
}

impl Node {
    pub(crate) fn new(policy: Policy, now: Nanos) -> Self {
        let meter = Meter::new(&policy, now);
        Self::with_meter(policy, meter, now)
    }

    /// Creates a node from an existing `meter`, whose windows are counted from `created_at`.
    #[inline]
    pub(crate) fn with_meter(policy: Policy, meter: Meter, created_at: Nanos) -> Self {
        Self {
            policy,
            meter,
            held_tokens: Wrapping(0),
            debited_tokens: Wrapping(0),
            refunded_tokens: Wrapping(0),
            paused_until: 0,
            created_at,
            counters: Counters::default(),
            parent_index: NodeId::ROOT.index,
            class: None,
        }
    }

    /// The parent, with all its ancestors. The root is its own parent.
    #[inline]
    pub(in crate::scheduler) fn parent_id(&self) -> NodeId {
        NodeId::with_full_path(self.parent_index)
    }

    /// Whether the primary balance has reached the burst. A blocked node counts as full.
    pub(crate) fn is_full(&self, now: Nanos) -> bool {
        self.meter.is_blocked() || self.meter.primary_balance(now) >= self.policy.burst().into()
    }

    /// Whether it is paused or blocked.
    pub(in crate::scheduler) fn is_halted(&self, now: Nanos) -> bool {
        now < self.paused_until || self.meter.is_either_blocked()
    }

    /// The total of all debits, less all refunds.
    pub(crate) fn net_debited_tokens(&self) -> Wrapping<u64> {
        self.debited_tokens - self.refunded_tokens
    }

    pub(in crate::scheduler) fn stats(&self, waiter_count: usize) -> Stats {
        Stats {
            unsettled: self.meter.unsettled_tokens(),
            ..self.counters.to_stats(self.net_debited_tokens().0, waiter_count)
        }
    }

    /// Debits `tokens` if the node is not paused and has that many unheld. Returns whether it did.
    #[inline(always)]
    pub(super) fn try_debit(&mut self, tokens: u64, now: Nanos) -> bool {
        let is_debited = now >= self.paused_until && self.meter.try_debit(tokens, self.held_tokens.0, now);
        self.debited_tokens += if is_debited { tokens } else { 0 };
        is_debited
    }

    /// Debits `tokens` unconditionally, which may leave the meter in debt.
    pub(crate) fn debit(&mut self, tokens: u64, now: Nanos) {
        self.meter.debit(tokens, now);
        self.debited_tokens += tokens;
    }

    /// Adds the lock-free debits less the lock-free refunds to the totals. The meter is unchanged.
    #[inline]
    pub(crate) fn record_lock_free_tokens(&mut self, net_tokens: i64) {
        let total = if net_tokens >= 0 { &mut self.debited_tokens } else { &mut self.refunded_tokens };
        *total += net_tokens.unsigned_abs();
    }

    /// Debits `tokens` that accrued for a request above the burst, and so may exceed the meter's capacity.
    pub(in crate::scheduler) fn debit_accumulated(&mut self, tokens: u64, now: Nanos) {
        self.meter.debit_accumulated(tokens, now);
        self.debited_tokens += tokens;
    }

    /// Refunds `tokens` that were debited at `debited_at`. See [`Meter::refund`] for `untracked_duration`.
    #[inline]
    pub(in crate::scheduler) fn refund(
        &mut self,
        tokens: u64,
        debited_at: Nanos,
        untracked_duration: Nanos,
        now: Nanos,
    ) {
        self.meter.refund(tokens, debited_at, untracked_duration, now);
        self.refunded_tokens += tokens;
    }

    /// Exports the unheld balance as one word for the atomic bucket. Returns `None` if the node is paused, or
    /// if its meter has no such representation.
    #[inline]
    pub(crate) fn export_wrapping_tat(&mut self, now: Nanos) -> Option<(WrappingTatParams, u64)> {
        if now >= self.paused_until { self.meter.export_wrapping_tat(self.held_tokens.0, now) } else { None }
    }

    /// The balance, including held tokens. It is negative if the node is in debt, paused or blocked.
    #[inline]
    pub(in crate::scheduler) fn balance(&self, now: Nanos) -> i128 {
        if now < self.paused_until { -1 } else { self.meter.balance(now) }
    }

    /// The balance less the held tokens.
    #[inline]
    pub(crate) fn unheld_tokens(&self, now: Nanos) -> i128 {
        self.balance(now) - i128::from(self.held_tokens.0)
    }

    /// The earliest time at which the node has `tokens` unheld and is not paused.
    #[inline(always)]
    pub(in crate::scheduler) fn available_at(&self, tokens: u64, now: Nanos) -> Nanos {
        self.meter.available_at(tokens.saturating_add(self.held_tokens.0), now).max(self.paused_until)
    }

    /// The timer resolution that the meter requires.
    #[inline(always)]
    pub(crate) fn timer_resolution(&self) -> TimerResolution {
        if self.meter.needs_high_resolution_timer() { TimerResolution::High } else { TimerResolution::Tick }
    }

    /// Returns when to wake this node's only waiter, whose `request` needs `required_tokens`.
    #[inline]
    pub(in crate::scheduler) fn compute_wake_time(
        &self,
        request: TokenRequest,
        required_tokens: u64,
        now: Nanos,
    ) -> Nanos {
        compute_wake_time(self, request, required_tokens, now)
    }
}

impl Accrual for Node {
    #[inline]
    fn available_at(&self, tokens: u64, now: Nanos) -> Nanos {
        Node::available_at(self, tokens, now)
    }

    #[inline]
    fn compute_wake_balance(&self) -> Option<u64> {
        self.meter.compute_wake_balance()
    }

    #[inline]
    fn accrues_within(&self, tokens: u64, duration: Nanos) -> bool {
        self.meter.accrues_within(tokens, duration)
    }
}
