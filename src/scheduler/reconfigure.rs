//! The operations that read and change the settings of a node, and that add and remove nodes.

use super::state::Scheduler;
use super::tree::{Node, NodeId, NodeRateCaps};
use crate::meter::{Meter, RestoredState};
use crate::policy::{CapKind, LeaseCap, Policy, PolicyKind, Share, clamp_policy};
use crate::time::{NEVER, Nanos, WallClockOffset};

// Policies and balances.
impl<W> Scheduler<W> {
    fn request_dispatch(&mut self, id: NodeId) {
        if let Some(dispatcher) = self.wait_state.dispatcher_mut() {
            dispatcher.request_dispatch(&self.tree, id);
        }
    }

    /// The configured policy of the node `id`, before any rate caps.
    pub(crate) fn policy(&self, id: NodeId) -> &Policy {
        self.node_rate_caps(id).map_or(&self.tree[id].policy, |node_caps| &node_caps.configured_policy)
    }

    /// The policy of the node `id` after all its rate caps, including that of its secondary meter.
    pub(crate) fn effective_policy(&self, id: NodeId) -> Policy {
        let primary_policy = self.tree[id].policy.clone();
        match self.node_rate_caps(id).and_then(NodeRateCaps::compute_secondary_policy) {
            Some(secondary_policy) => clamp_policy(primary_policy, &secondary_policy),
            None => primary_policy,
        }
    }

    /// Sets the configured policy of the node `id`. A leased node rejects a window policy, and stores it for
    /// [`take_rejected_policy`](Self::take_rejected_policy).
    pub(super) fn set_policy(&mut self, id: NodeId, policy: Policy) {
        let is_leased = self.node_rate_caps(id).is_some_and(|node_caps| node_caps.lease.is_some());
        match &mut self.rate_caps {
            Some(rate_caps) if is_leased && matches!(policy.kind, PolicyKind::Window { .. }) => {
                rate_caps.rejected_policy = Some(policy);
            }
            Some(_) => self.update_rate_caps(id, |node_caps| node_caps.configured_policy = policy),
            None => self.apply_policy(id, policy),
        }
    }

    /// Reconfigures the primary meter of the node `id` for `policy`, to which the rate caps have been
    /// applied.
    fn apply_policy(&mut self, id: NodeId, policy: Policy) {
        let node = &mut self.tree[id];
        let old_policy = std::mem::replace(&mut node.policy, policy);
        if node.policy.kind == old_policy.kind {
            return;
        }
        let accrual_duration = |node: &Node| node.meter.accrual_duration(1_000);
        let capacity =
            |node: &Node| if node.meter.is_blocked() { 0 } else { node.meter.size_limits().capacity };
        let old_accrual_duration = accrual_duration(node);
        let old_capacity = capacity(node);
        if node.meter.is_empty_after_pause() && self.now < node.paused_until {
            node.meter.change_policy_while_drained(
                &node.policy,
                node.created_at,
                node.paused_until,
                self.now,
            );
        } else {
            node.meter.change_policy(&node.policy, node.created_at, self.now);
        }
        // A larger burst or slack adds capacity, but no tokens. Recording the added capacity as debited and
        // refunded prevents a cancelled waiter from filling it with tokens that it accumulated under the old
        // policy.
        let added_capacity = capacity(node).saturating_sub(old_capacity);
        node.debited_tokens += added_capacity;
        node.refunded_tokens += added_capacity;
        if let Some(dispatcher) = self.wait_state.dispatcher_mut() {
            let has_rate_doubled = accrual_duration(node) < old_accrual_duration / 2;
            dispatcher.shorten_offers(has_rate_doubled, self.now);
        }
        self.handle_meter_change(id);
    }

    /// Resets the node `id` to a full balance, which discards its usage and its debt.
    pub(super) fn refill(&mut self, id: NodeId) {
        let node = &mut self.tree[id];
        node.meter.refill(&node.policy, node.created_at, self.now);
        self.handle_meter_change(id);
    }

    /// Replaces the meter of the node `id` by `restored`, converted to the node's policy. The later pause
    /// applies.
    pub(super) fn restore(&mut self, id: NodeId, mut restored: RestoredState) {
        let node = &mut self.tree[id];
        restored.change_policy(&node.policy, self.now);
        node.meter.set_empty_after_pause(restored.is_empty_after_pause(self.now));
        node.meter.replace_state(restored.meter, self.now);
        node.created_at = restored.origin;
        node.paused_until = node.paused_until.max(restored.paused_until);
        self.handle_meter_change(id);
    }

    /// Discards the balance of the node `id` above `max_tokens`.
    pub(super) fn clamp_balance(&mut self, id: NodeId, max_tokens: u64) {
        self.tree[id].meter.clamp_balance(max_tokens, self.now);
        self.request_dispatch(id);
    }

    /// Updates the state that depends on the meter of the node `id`, after the meter was replaced or
    /// reconfigured.
    fn handle_meter_change(&mut self, id: NodeId) {
        self.wall_clock.register_meter(&mut self.tree[id].meter, self.now);
        // The meter uses the time of a debit to tell whether it preceded the change, so a later debit must
        // have a later time, even if the clock has not advanced.
        self.now = self.now.max(self.tree[id].meter.refund_cutoff_at().min(NEVER - 1));
        if self.count_active_waiters(id) > 0 {
            self.tree[id].meter.start_waiting(self.now);
        }
        self.request_dispatch(id);
    }

    /// Removes and returns the meter of the node `id`, which is about to be dropped. The node is left
    /// blocked.
    pub(super) fn take_meter(&mut self, id: NodeId) -> Meter {
        std::mem::replace(&mut self.tree[id].meter, Meter::new(&Policy::blocked(), self.now))
    }

    /// Adds `tokens` to the debit total of the node `id`. Its meter and its ancestors are unchanged.
    pub(super) fn add_debited_tokens(&mut self, id: NodeId, tokens: u64) {
        self.tree[id].debited_tokens += tokens;
    }
}

// Pauses.
impl<W> Scheduler<W> {
    pub(crate) fn is_paused(&self, id: NodeId) -> bool {
        self.now < self.tree[id].paused_until
    }

    /// Pauses the node `id` for `duration` from now. A pause that ends later is not shortened.
    pub(super) fn pause_for(&mut self, id: NodeId, duration: Nanos) {
        let node = &mut self.tree[id];
        node.meter.set_empty_after_pause(node.meter.is_empty_after_pause() && self.now < node.paused_until);
        node.paused_until = node.paused_until.max(self.now.saturating_add(duration));
        self.request_dispatch(id);
    }

    /// Limits a paused bucket to one token at the end of its pause, so that its callers resume at its rate.
    pub(super) fn drain_until_pause_ends(&mut self, id: NodeId) {
        let node = &mut self.tree[id];
        node.meter.set_empty_after_pause(true);
        node.meter.drain_until(1, node.paused_until, self.now);
    }

    /// Suspends the balance of the node `id` above `max_tokens` for `duration`, starting at the end of any
    /// pause.
    pub(super) fn suspend_tokens(&mut self, id: NodeId, max_tokens: u64, duration: Nanos) {
        let node = &mut self.tree[id];
        let starts_at = node.paused_until.max(self.now);
        node.meter.suspend_excess_tokens(max_tokens, starts_at, starts_at.saturating_add(duration));
        self.request_dispatch(id);
    }
}

// Rate caps and leases.
impl<W> Scheduler<W> {
    fn node_rate_caps(&self, id: NodeId) -> Option<&NodeRateCaps> {
        self.rate_caps.as_ref()?.nodes.get(&id)
    }

    /// Applies `update` to the rate caps of the node `id`, and reconfigures its primary and secondary meters.
    fn update_rate_caps(&mut self, id: NodeId, update: impl FnOnce(&mut NodeRateCaps)) {
        let uncapped = NodeRateCaps {
            configured_policy: self.tree[id].policy.clone(),
            lease: None,
            controller_caps: Vec::new(),
        };
        let rate_caps = self.rate_caps.get_or_insert_default();
        let node_caps = rate_caps.nodes.entry(id).or_insert(uncapped);
        let old_secondary_policy = node_caps.compute_secondary_policy();
        update(node_caps);
        let primary_policy = node_caps.compute_primary_policy();
        let secondary_policy = node_caps.compute_secondary_policy();
        if node_caps.lease.is_none() && node_caps.controller_caps.is_empty() {
            rate_caps.nodes.remove(&id);
        }
        if rate_caps.nodes.is_empty() {
            self.rate_caps = None;
        }
        self.apply_policy(id, primary_policy);
        if secondary_policy != old_secondary_policy {
            let node = &mut self.tree[id];
            node.meter.set_secondary_policy(secondary_policy.as_ref(), node.created_at, self.now);
            if let Some(dispatcher) = self.wait_state.dispatcher_mut() {
                dispatcher.shorten_offers(true, self.now);
            }
            self.handle_meter_change(id);
        }
    }

    /// Sets the rate cap of `controller_id` on the node `id`, or removes it if `cap` is `None`.
    pub(super) fn set_rate_cap(&mut self, id: NodeId, controller_id: u64, cap: Option<CapKind>) {
        self.update_rate_caps(id, |node_caps| {
            node_caps.controller_caps.retain(|&(other_id, _)| other_id != controller_id);
            if let Some(cap) = cap {
                node_caps.controller_caps.push((controller_id, cap));
            }
        });
    }

    /// The number of controllers that have a rate cap on the node `id`.
    pub(crate) fn controller_count(&self, id: NodeId) -> usize {
        self.node_rate_caps(id).map_or(0, |node_caps| node_caps.controller_caps.len())
    }

    /// Caps the root at `lease`. `changes` lists the caps that follow it, in ascending order of their start
    /// times.
    pub(super) fn set_lease(&mut self, lease: LeaseCap, mut changes: Vec<(Nanos, LeaseCap)>) {
        self.update_rate_caps(NodeId::ROOT, |node_caps| node_caps.lease = Some(lease));
        changes.reverse();
        self.rate_caps.get_or_insert_default().lease_changes = changes;
    }

    /// Applies the next change to the root's lease. Call this at the
    /// [`lease_deadline`](Self::lease_deadline).
    pub(super) fn advance_lease(&mut self) {
        let Some(rate_caps) = &mut self.rate_caps else { return };
        let Some((_, next_lease)) = rate_caps.lease_changes.pop() else { return };
        self.update_rate_caps(NodeId::ROOT, |node_caps| node_caps.lease = Some(next_lease));
    }

    /// Removes and returns the last window policy that [`set_policy`](Self::set_policy) rejected.
    pub(super) fn take_rejected_policy(&mut self) -> Option<Policy> {
        self.rate_caps.as_mut()?.rejected_policy.take()
    }
}

// Children and their shares.
impl<W> Scheduler<W> {
    pub(crate) fn has_children(&self, id: NodeId) -> bool {
        self.tree.has_children(id)
    }

    /// Adds `node` under `parent`. The caller owns one reference, which [`remove_child`](Self::remove_child)
    /// releases.
    pub(super) fn add_child(&mut self, parent: NodeId, node: Node, share: Share) -> NodeId {
        let id = self.tree.insert(parent, node, share);
        self.wall_clock.register_meter(&mut self.tree[id].meter, self.now);
        id
    }

    /// Releases one reference to the node `id`. Removes the node if that was the last, and then each ancestor
    /// that this leaves unreferenced.
    pub(super) fn remove_child(&mut self, id: NodeId) {
        let mut id = NodeId::with_full_path(id.index);
        let mut has_requested_dispatch = false;
        while let Some(parent_id) = self.tree.parent(id) {
            let is_unreferenced = self.tree.release_reference(id);
            if !is_unreferenced {
                break;
            }
            if let (Some(dispatcher), Some(class_id)) =
                (self.wait_state.dispatcher_mut(), self.tree[id].class)
            {
                dispatcher.remove_class(class_id);
                // One request covers all the ancestors. One for each would take quadratic time.
                if !has_requested_dispatch {
                    dispatcher.request_dispatch(&self.tree, parent_id);
                    has_requested_dispatch = true;
                }
            }
            self.tree.remove(id);
            id = parent_id;
        }
    }

    /// The node's share of its parent, or `None` for the root.
    pub(crate) fn share(&self, id: NodeId) -> Option<Share> {
        self.tree.share(id)
    }

    /// A counter that is incremented whenever the share of any node changes.
    pub(crate) fn share_change_count(&self) -> u64 {
        self.tree.share_change_count()
    }

    /// Sets the share of the node `id`, which also applies to its current waiters. Does nothing for the root.
    pub(super) fn set_share(&mut self, id: NodeId, share: Share) {
        let is_changed = self.tree.set_share(id, share);
        if !is_changed {
            return;
        }
        if let (Some(dispatcher), Some(class_id)) = (self.wait_state.dispatcher_mut(), self.tree[id].class) {
            dispatcher.hierarchy.set_share(class_id, share, self.now);
        }
        self.request_dispatch(id);
    }
}

// The wall clock.
impl<W> Scheduler<W> {
    /// Whether any node has had a calendar window. If so, the caller must set the wall-clock offset before
    /// the time.
    #[inline]
    pub(crate) fn uses_wall_clock(&self) -> bool {
        self.wall_clock.is_used()
    }

    /// Whether the tree has just received its first calendar window. If so, the caller must set the
    /// wall-clock offset before any other operation.
    #[inline]
    pub(crate) fn needs_wall_clock_offset(&self) -> bool {
        self.wall_clock.is_offset_required()
    }

    /// Sets the offset of the wall clock. A change takes effect as of the last [`set_time`](Self::set_time).
    #[inline]
    pub(crate) fn set_wall_clock_offset(&mut self, offset: WallClockOffset) {
        if !self.wall_clock.has_offset(offset) {
            self.apply_wall_clock_offset(offset);
        }
    }

    #[cold]
    fn apply_wall_clock_offset(&mut self, offset: WallClockOffset) {
        self.enqueue_sole_waiter(NodeId::ROOT);
        self.wall_clock.set_offset(offset);
        let changed_at = self.now;
        for node in self.tree.nodes_mut() {
            node.meter.set_wall_clock_offset(offset, changed_at);
            self.now = self.now.max(node.meter.refund_cutoff_at().min(NEVER - 1));
        }
        if let Some(dispatcher) = self.wait_state.dispatcher_mut() {
            let class_node_ids = dispatcher.hierarchy.classes_mut().map(|class| class.node);
            let node_ids = Vec::from_iter(class_node_ids.chain(dispatcher.sleepers.node_ids()));
            for id in node_ids {
                self.enqueue_sole_waiter(id);
                self.request_dispatch(id);
            }
        }
    }
}
