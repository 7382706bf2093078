//! The operations that adjust a balance without waiting: charges, settlements, rollbacks and refunds.

use std::time::Duration;

use super::debit::Debit;
use super::state::Scheduler;
use super::tree::{Node, NodeId};
use super::wait::{WaiterHandle, WaiterKind};
use crate::time::{NEVER, Nanos};

impl<W> Scheduler<W> {
    /// Debits `tokens` from the path of `id` unconditionally. Returns the time until no node on it is in
    /// debt.
    pub(super) fn charge(&mut self, id: NodeId, tokens: u64) -> Duration {
        let now = self.now;
        self.tree.for_each_in_path(id, |node| node.debit(tokens, now));
        self.adjust_direct_share(id, tokens.into());
        match self.tree.path_nodes(id).map(|node| node.meter.available_at(0, now)).max() {
            Some(NEVER) | None => Duration::MAX,
            Some(repaid_at) => Duration::from_nanos(repaid_at - now),
        }
    }

    /// Charges `tokens` to the share of the direct acquires on the node `id`. A negative amount is a credit.
    #[inline]
    pub(super) fn adjust_direct_share(&mut self, id: NodeId, tokens: i128) {
        if let Some(dispatcher) = self.wait_state.dispatcher_mut() {
            dispatcher.adjust_direct_share(&self.tree, id, tokens, self.now);
        }
    }

    /// Opens a grant of `tokens` on the path of `id`. Until it is closed, the meters keep the history that
    /// they need to refund a debit from now on exactly, however late the refund is.
    pub(super) fn open_grant(&mut self, id: NodeId, tokens: u64) {
        self.tree.for_each_in_path(id, |node| {
            node.meter.open_grant(self.now);
            node.meter.record_unsettled(tokens);
        });
    }

    /// Closes a grant. `tokens` must be the amount that it was opened with.
    pub(super) fn close_grant(&mut self, id: NodeId, tokens: u64) {
        self.tree.for_each_in_path(id, |node| {
            node.meter.close_grant();
            node.meter.record_settled(tokens);
        });
    }

    /// Settles `debit` for `used_tokens`: refunds the unused part, or debits the excess.
    ///
    /// `debit` must have been made in the current poll, or under a grant that is still open.
    pub(super) fn settle(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &WaiterHandle,
        debit: Debit,
        used_tokens: u64,
    ) {
        let now = self.now;
        match debit.tokens.checked_sub(used_tokens) {
            Some(unused_tokens) => {
                self.tree.for_each_in_path(id, |node| node.refund(unused_tokens, debit.debited_at(), 0, now));
            }
            None => self.tree.for_each_in_path(id, |node| node.debit(used_tokens - debit.tokens, now)),
        }
        self.settle_share(id, kind, handle, debit, used_tokens);
    }

    /// Refunds all of an adapter's `debit`, and debits `used_tokens` at the current time.
    pub(super) fn settle_at_current_time(
        &mut self,
        id: NodeId,
        handle: &WaiterHandle,
        debit: Debit,
        used_tokens: u64,
    ) {
        self.tree.for_each_in_path(id, |node| {
            node.refund(debit.tokens, debit.debited_at(), 0, self.now);
            node.debit(used_tokens, self.now);
        });
        self.settle_share(id, WaiterKind::Adapter, handle, debit, used_tokens);
    }

    /// Corrects the share of the caller's flow for the difference between `debit` and `used_tokens`.
    #[inline]
    fn settle_share(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &WaiterHandle,
        debit: Debit,
        used_tokens: u64,
    ) {
        let now = self.now;
        let Some(dispatcher) = self.wait_state.dispatcher_mut() else { return };
        if !debit.was_dispatched() && dispatcher.is_idle(now) {
            return;
        }
        // An immediate debit was not charged to the share, so its unused part is not credited.
        let accounted_tokens =
            if debit.was_dispatched() { debit.tokens } else { debit.tokens.min(used_tokens) };
        let share_delta = i128::from(used_tokens) - i128::from(accounted_tokens);
        if !kind.has_own_flow() {
            dispatcher.adjust_direct_share(&self.tree, id, share_delta, now);
            return;
        }
        if let Some(waiter_id) = handle.resolve_id(dispatcher.generation) {
            dispatcher.record_settlement(&mut self.tree, waiter_id, used_tokens, share_delta, now);
        }
        if used_tokens == 0 {
            dispatcher.record_collision(&mut self.tree, debit.tokens, now);
        }
        dispatcher.request_dispatch(&self.tree, id);
    }

    /// Refunds a `debit` that was made in the current poll, because another limiter of the call had too few
    /// tokens.
    ///
    /// If the debit was dispatched, `handle` becomes pending again and retains its queue position.
    /// `expected_delay` is the caller's estimate of its wait at the other limiters. The tokens may be held
    /// for it during that wait.
    pub(super) fn roll_back_debit(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &mut WaiterHandle,
        debit: Debit,
        expected_delay: Nanos,
    ) {
        if self.try_return_to_pools(id, kind, handle, debit) {
            return;
        }
        let tree = &mut self.tree;
        let now = self.now;
        tree.for_each_in_path(id, |node| node.refund(debit.tokens, debit.debited_at(), 0, now));
        let Some(dispatcher) = self.wait_state.dispatcher_mut() else { return };
        if debit.was_dispatched() {
            if let Some(waiter_id) = handle.resolve_id(dispatcher.generation) {
                dispatcher.reopen_request(tree, waiter_id, debit.tokens, expected_delay, now);
                *handle = WaiterHandle::pending(waiter_id);
            }
        }
        // The segments of a multi-acquire are disjoint, but the paths of an adapter's two limiters may
        // overlap.
        if kind == WaiterKind::Adapter {
            dispatcher.record_collision(tree, debit.tokens, now);
        }
        dispatcher.request_dispatch(tree, id);
    }

    /// If `debit` from the current poll is above the burst, returns it to the pools on the path of `id`, makes `handle`
    /// pending again, and returns `true`.
    pub(super) fn try_return_to_pools(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &mut WaiterHandle,
        debit: Debit,
    ) -> bool {
        let is_above_burst = |node: &Node| {
            debit.tokens > node.meter.size_limits().max_atomic_tokens.max(node.meter.max_immediate_tokens())
        };
        if !self.tree.path_nodes(id).any(is_above_burst) {
            return false;
        }
        let dispatcher = self.wait_state.get_or_create_dispatcher();
        let waiter_id = handle
            .resolve_id(dispatcher.generation)
            .unwrap_or_else(|| dispatcher.add_waiter(&mut self.tree, id, kind, self.now));
        dispatcher.reopen_large_request(&mut self.tree, waiter_id, debit, self.now);
        *handle = WaiterHandle::pending(waiter_id);
        true
    }

    /// Refunds the `debit` of a cancelled direct acquire, which was made earlier with no open grant.
    ///
    /// The meters have no history for the time since the debit, so they may restore fewer tokens.
    pub(super) fn refund_cancelled(&mut self, id: NodeId, debit: Debit) {
        let now = self.now;
        let debited_at = debit.debited_at();
        let untracked_duration = now.saturating_sub(debited_at);
        self.tree.for_each_in_path(id, |node| node.refund(debit.tokens, debited_at, untracked_duration, now));
        let share_delta = if debit.was_dispatched() { -i128::from(debit.tokens) } else { 0 };
        self.adjust_direct_share(id, share_delta);
    }
}
