//! The tokens that one node has set aside for requests above the burst.
//!
//! If each such request kept its own tokens, a hundred of them could complete together. So they share one pool per node,
//! which holds no more than the largest of them needs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::meter::AccumulatedTokens;
use crate::scheduler::ids::WaiterId;
use crate::scheduler::tree::Node;
use crate::time::Nanos;

/// An extended reservation may hold up other large requests for at most one part in this many of the time.
const EXTENSION_BUDGET_DIVISOR: u64 = 32;

#[derive(Debug)]
pub(super) struct Pool {
    /// The tokens that have been debited from the node and not drawn yet. They count as unsettled.
    parts: AccumulatedTokens,
    /// The node's `debited_tokens` when the pool was last empty.
    initial_debited_tokens: u64,
    /// The part of the tokens that belongs to waiters that have been woken.
    reserved_tokens: u64,
    /// Whether a reservation is extended for a slow poller.
    is_extended: bool,
    next_extension_at: Nanos,
    /// The number of members, by the size of their requests.
    member_counts: BTreeMap<u64, usize>,
    /// The queued members that have been charged for their whole request and found too few tokens, by arrival sequence number.
    pub(super) overdue_members: BTreeMap<u64, WaiterId>,
}

impl Pool {
    pub(super) fn new(now: Nanos) -> Self {
        Self {
            parts: AccumulatedTokens::new(now),
            initial_debited_tokens: 0,
            reserved_tokens: 0,
            is_extended: false,
            next_extension_at: 0,
            member_counts: BTreeMap::new(),
            overdue_members: BTreeMap::new(),
        }
    }

    pub(super) fn add_member(&mut self, request_tokens: u64) {
        *self.member_counts.entry(request_tokens).or_default() += 1;
    }

    /// Removes a member. The last one refunds the pool to `node`, as far as the bound allows.
    pub(super) fn remove_member(&mut self, node: &mut Node, request_tokens: u64, now: Nanos) {
        if let Entry::Occupied(mut count) = self.member_counts.entry(request_tokens) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if self.is_unused() && self.parts.total_tokens > 0 {
            let tokens_since_start = node.debited_tokens.0.wrapping_sub(self.initial_debited_tokens);
            node.meter.refund_accumulated(
                &self.parts,
                tokens_since_start.wrapping_sub(self.parts.total_tokens),
                now,
            );
        }
        self.discard_excess(node);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.member_counts.is_empty()
    }

    fn largest_request_tokens(&self) -> u64 {
        self.member_counts.last_key_value().map_or(0, |(&tokens, _)| tokens)
    }

    /// The tokens that are not reserved.
    pub(super) fn free_tokens(&self) -> u64 {
        self.parts.total_tokens - self.reserved_tokens
    }

    /// Whether the free tokens cover the largest request.
    pub(super) fn is_full(&self) -> bool {
        self.free_tokens() >= self.largest_request_tokens()
    }

    /// Returns how many tokens may be added.
    ///
    /// The next request may accumulate while a woken one has yet to be polled, but for no more than the capacity of `node`,
    /// and not during an extended reservation.
    pub(super) fn compute_room(&self, node: &Node) -> u64 {
        let max_overlap = if self.is_extended { 0 } else { node.meter.size_limits().capacity };
        let max_tokens = self.largest_request_tokens().saturating_add(self.reserved_tokens.min(max_overlap));
        max_tokens.saturating_sub(self.parts.total_tokens)
    }

    /// Adds `tokens` that have been debited from `node`, and have accrued since `accrued_since`.
    pub(super) fn add_debited(&mut self, node: &mut Node, tokens: u64, accrued_since: Nanos, now: Nanos) {
        self.prepare_addition(node, tokens, accrued_since);
        self.parts.record_debit(tokens, now);
    }

    /// Takes back drawn `tokens` that their caller could not use. A window never refunds them, since their age is unknown.
    pub(super) fn add_returned(&mut self, node: &mut Node, tokens: u64, now: Nanos) {
        self.prepare_addition(node, tokens, now);
        self.parts.total_tokens += tokens;
    }

    fn prepare_addition(&mut self, node: &mut Node, tokens: u64, accrued_since: Nanos) {
        if self.parts.total_tokens == 0 {
            self.parts = AccumulatedTokens::new(accrued_since);
            self.initial_debited_tokens = node.debited_tokens.0.wrapping_sub(tokens);
        }
        node.meter.record_unsettled(tokens);
    }

    /// Drops the free tokens that no member can use. They count as refunded, but do not return to the balance.
    pub(super) fn discard_excess(&mut self, node: &mut Node) {
        let excess_tokens = self.free_tokens().saturating_sub(self.largest_request_tokens());
        if excess_tokens > 0 {
            self.draw(node, excess_tokens);
            node.refunded_tokens += excess_tokens;
        }
    }

    /// Removes free `tokens` for their caller.
    pub(super) fn draw(&mut self, node: &mut Node, tokens: u64) {
        self.parts.total_tokens -= tokens;
        node.meter.record_settled(tokens);
    }

    pub(super) fn reserve(&mut self, tokens: u64) {
        self.reserved_tokens += tokens;
    }

    pub(super) fn release_reservation(&mut self, tokens: u64) {
        self.reserved_tokens -= tokens;
        if self.reserved_tokens == 0 {
            self.is_extended = false;
        }
    }

    pub(super) fn can_extend_reservation(&self, now: Nanos) -> bool {
        now >= self.next_extension_at
    }

    /// Marks the current reservations as extended, for a slow poller that is expected after `poll_delay`.
    pub(super) fn extend_reservation(&mut self, poll_delay: Nanos, now: Nanos) {
        self.is_extended = true;
        self.next_extension_at = now.saturating_add(poll_delay.saturating_mul(EXTENSION_BUDGET_DIVISOR));
    }
}
