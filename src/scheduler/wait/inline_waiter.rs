//! The only waiter of a tree. It needs no queue and no offer, and so allocates nothing.
//!
//! Invariant: while a tree has an inline waiter, no other caller uses its balances or changes its nodes. Any
//! such operation first promotes the inline waiter into a dispatcher.
//!
//! The timer wakes it directly, without locking the tree. So the scheduler does not observe the wake, but the
//! invariant lets it compute the wake time again.

use super::waiter::{STALL_TIMEOUT, WaiterKind};
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::{DebitOptions, Node, NodeId, Tree};
use crate::time::Nanos;

/// `W` is the waker type.
#[derive(Debug)]
pub(crate) struct InlineWaiter<W> {
    pub(crate) waker: Option<W>,
    pub(crate) request: TokenRequest,
    pub(crate) started_at: Nanos,
    node_index: u32,
    pub(super) kind: WaiterKind,
    /// Whether its request is above the burst. It is then entitled to every token that accrues while it
    /// waits, and is debited once at the end, so it needs no timer event for each part.
    pub(crate) is_accumulating: bool,
}

impl<W> InlineWaiter<W> {
    /// Starts a wait for `request` on the path of `node_id`, or returns `None` if that requires a dispatcher.
    #[inline(always)]
    pub(crate) fn try_new(
        tree: &mut Tree,
        node_id: NodeId,
        kind: WaiterKind,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<Self> {
        if !node_id.has_full_path() {
            return None;
        }
        let is_accumulating = tree.must_accumulate(node_id, request);
        // A node may accrue beyond its burst only if all the other nodes supply tokens continuously. A window
        // does not, and neither does a node that is paused, blocked or in debt.
        if is_accumulating
            && (tree.path_size_limits(node_id).granularity != u64::MAX
                || tree.min_unheld_tokens(node_id, now) < 0)
        {
            return None;
        }
        tree.for_each_in_path(node_id, |node| node.meter.start_waiting(now));
        Some(Self { waker: None, request, started_at: now, node_index: node_id.index, kind, is_accumulating })
    }

    /// Creates the waiter for a `request` on the root that is within the burst. The caller activates the root's slack.
    #[inline(always)]
    pub(crate) fn on_root(kind: WaiterKind, request: TokenRequest, waker: W, now: Nanos) -> Self {
        Self {
            waker: Some(waker),
            request,
            started_at: now,
            node_index: NodeId::ROOT.index,
            kind,
            is_accumulating: false,
        }
    }

    /// Whether a poll for `request` needs only a debit: it is the same request, within the burst, and not late.
    #[inline(always)]
    pub(crate) fn can_claim_directly(&self, tree: &Tree, request: TokenRequest, now: Nanos) -> bool {
        !self.is_accumulating
            && self.request.min_tokens() == request.min_tokens()
            && self.find_missed_wake(tree, now).is_none()
    }

    #[inline]
    pub(crate) fn node_id(&self) -> NodeId {
        NodeId::with_full_path(self.node_index)
    }

    /// Returns its wake time if that was at least `STALL_TIMEOUT` ago, which makes it *unresponsive*.
    #[inline]
    pub(crate) fn find_missed_wake(&self, tree: &Tree, now: Nanos) -> Option<Nanos> {
        if now - self.started_at < STALL_TIMEOUT {
            return None;
        }
        let wake_at = self.compute_wake_time(tree, self.started_at);
        (now.saturating_sub(wake_at) >= STALL_TIMEOUT).then_some(wake_at)
    }

    /// The tokens that have accrued for it, up to its minimum, or `None` if its request is within the burst.
    #[inline]
    pub(super) fn accumulated_tokens(&self, tree: &Tree, now: Nanos) -> Option<u64> {
        if !self.is_accumulating {
            return None;
        }
        let min_tokens = self.request.min_tokens()?;
        let balance = tree
            .path_nodes(self.node_id())
            .map(|node| node.meter.accumulated_balance(now))
            .min()
            .unwrap_or(0);
        Some(balance.clamp(0, min_tokens.into()) as u64)
    }

    #[inline(always)]
    fn compute_node_wake_time(&self, node: &Node, required_tokens: u64, now: Nanos) -> Nanos {
        if self.is_accumulating {
            node.meter.accumulated_available_at(required_tokens, now)
        } else {
            node.compute_wake_time(self.request, required_tokens, now)
        }
    }

    /// Returns when to wake it, which is at least `now`.
    pub(crate) fn compute_wake_time(&self, tree: &Tree, now: Nanos) -> Nanos {
        let required_tokens = tree.required_tokens(self.node_id(), self.request, now);
        let nodes = tree.path_nodes(self.node_id());
        nodes.map(|node| self.compute_node_wake_time(node, required_tokens, now)).fold(now, Nanos::max)
    }

    /// Like [`compute_wake_time`](Self::compute_wake_time), and records an exhaustion in the statistics of the
    /// deepest node that delays it.
    #[inline(always)]
    pub(crate) fn schedule_wake(&self, tree: &mut Tree, now: Nanos) -> Nanos {
        let required_tokens = tree.required_tokens(self.node_id(), self.request, now);
        let mut wake_at = now;
        tree.for_each_in_path(self.node_id(), |node| {
            let ready_at = self.compute_node_wake_time(node, required_tokens, now);
            if ready_at > now && wake_at == now {
                node.counters.record_exhaustion();
            }
            wake_at = wake_at.max(ready_at);
        });
        wake_at
    }

    /// Debits its tokens if they are available, and returns their number.
    #[inline(always)]
    pub(crate) fn try_claim(&self, tree: &mut Tree, now: Nanos) -> Option<u64> {
        let Some(accumulated_tokens) = self.accumulated_tokens(tree, now) else {
            return tree.try_debit_request(self.node_id(), self.request, DebitOptions::WAITER, now);
        };
        if Some(accumulated_tokens) != self.request.min_tokens() {
            return None;
        }
        tree.for_each_in_path(self.node_id(), |node| node.debit_accumulated(accumulated_tokens, now));
        Some(accumulated_tokens)
    }

    /// Records the duration of its wait, and lets the slack of its path expire.
    ///
    /// `missed_wake_at` is the result of [`find_missed_wake`](Self::find_missed_wake). The wait of an unresponsive
    /// waiter ended at that time, and its slack `STALL_TIMEOUT` later.
    #[inline(always)]
    pub(crate) fn end_wait(&self, tree: &mut Tree, missed_wake_at: Option<Nanos>, now: Nanos) {
        let wait_duration = missed_wake_at.unwrap_or(now) - self.started_at;
        let ended_at = missed_wake_at.map_or(now, |wake_at| wake_at + STALL_TIMEOUT);
        tree.for_each_in_path(self.node_id(), |node| {
            node.counters.record_wait(wait_duration);
            node.meter.stop_waiting(ended_at);
        });
    }
}
