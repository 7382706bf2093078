//! Waiters that only their own node limits.
//!
//! A cap for each connection under a parent that has tokens involves no contention, so it needs no fair queue. The only
//! waiter on such a leaf is a *sleeper*. It is stored in its node, and has no waiter, flow or class. It sleeps until its
//! own tokens are available, and then arrives at its ancestors like a new request.
//!
//! ```text
//!          try_sleep                promote_sleeper
//! Vacant ─────────────▶ Sleeping ─────────────────▶ Promoted
//!   ▲                      │ end_sleep                 │ its caller's next operation
//!   └──────────────────────┴───────────────────────────┘
//! ```
//!
//! Invariant: while a node has a sleeper, no other caller uses or changes that node. Any such operation first promotes
//! the sleeper. A change to an ancestor needs no promotion, because the wake time does not depend on it.

use std::ops::Range;

use super::dispatcher::Dispatcher;
use super::sleeper_queue::SleeperEntry;
use super::waiter::{STALL_TIMEOUT, WaiterKind};
use crate::prefetch::WakeOrder;
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::{ChildNode, NodeId, Sleeper, SleeperSlot, Tree};
use crate::time::{NEVER, Nanos, TimerResolution};

impl Sleeper {
    /// Returns its wake time if that was at least `STALL_TIMEOUT` ago, which makes it *unresponsive*.
    #[inline]
    fn find_missed_wake(&self, now: Nanos) -> Option<Nanos> {
        (now.saturating_sub(self.wake_at) >= STALL_TIMEOUT).then_some(self.wake_at)
    }
}

impl<W> Dispatcher<W> {
    /// Whether no waiter or slow poller contends for the tokens of any node on the path of `node_id`.
    ///
    /// Under an exhausted ancestor, a sleeper's own bucket would overflow while it queues after its sleep.
    #[inline(always)]
    fn is_path_uncontended(&self, tree: &Tree, node_id: NodeId, now: Nanos) -> bool {
        tree[node_id].class.is_none_or(|class_id| self.hierarchy[class_id].state.active_waiter_count == 0)
            && tree.path_nodes(node_id).filter_map(|node| node.class).all(|class_id| {
                let class = &self.hierarchy[class_id];
                class.queue.is_empty()
                    && !class.state.exhaustion.was_exhausted
                    && class.state.slow_pollers.as_ref().is_none_or(|pollers| !pollers.has_low_watermark(now))
            })
    }

    /// Makes a caller that has no pending request sleep until `node_id` has the tokens for `request`.
    ///
    /// Returns `false` if the caller must be enqueued instead.
    #[inline(always)]
    pub(crate) fn try_sleep(
        &mut self,
        tree: &mut Tree,
        node_id: NodeId,
        kind: WaiterKind,
        request: TokenRequest,
        now: Nanos,
    ) -> bool {
        if !kind.can_sleep()
            || !matches!(tree.sleeper_slot(node_id), Some(SleeperSlot::Vacant))
            || !self.is_path_uncontended(tree, node_id, now)
            || tree.must_accumulate(node_id, request)
        {
            return false;
        }
        let required_tokens = tree.required_tokens(node_id, request, now);
        let Some(leaf) = tree.leaf_mut(node_id) else { return false };
        let wake_at = leaf.node.compute_wake_time(request, required_tokens, now);
        if wake_at <= now || wake_at == NEVER {
            return false;
        }
        leaf.node.counters.record_exhaustion();
        leaf.node.meter.start_waiting(now);
        self.begin_sleep(leaf, node_id, kind, request, None, now..wake_at);
        let parent_id = leaf.node.parent_id();
        tree.adjust_sleeper_count(parent_id, 1);
        true
    }

    /// Stores a sleeper in `leaf`, for the time `interval` that starts now. The caller has started the
    /// wait on its node, and counts it in the ancestors.
    #[inline(always)]
    pub(crate) fn begin_sleep(
        &mut self,
        leaf: &mut ChildNode,
        node_id: NodeId,
        kind: WaiterKind,
        request: TokenRequest,
        waker: Option<W>,
        interval: Range<Nanos>,
    ) {
        let Range { start: started_at, end: wake_at } = interval;
        if leaf.node.timer_resolution() == TimerResolution::High {
            self.resolution = TimerResolution::High;
        }
        let key = self.sleepers.insert(SleeperEntry::new(leaf, node_id, waker), wake_at);
        let is_adapter = kind == WaiterKind::Adapter;
        leaf.sleeper_slot = SleeperSlot::Sleeping(Sleeper { request, started_at, wake_at, key, is_adapter });
        self.count_new_request();
    }

    /// Whether `sleeper` has been woken, and is not unresponsive.
    #[inline(always)]
    pub(crate) fn is_newly_woken(&self, sleeper: &Sleeper, now: Nanos) -> bool {
        !self.sleepers.contains(sleeper) && sleeper.find_missed_wake(now).is_none()
    }

    /// Wakes each sleeper whose wake time has been reached. It does not access their nodes.
    pub(crate) fn wake_sleepers(&mut self, tree: &mut Tree, now: Nanos) {
        let mut wake_order = WakeOrder::default();
        self.sleepers.take_expired(now, |entry| {
            wake_order.push(entry.node_address);
            tree.adjust_sleeper_count(entry.parent_id(), -1);
            self.pending_wakers.extend(entry.waker);
        });
    }

    /// Ends the request of `sleeper`, which the caller has removed from the slot of `node_id`. Returns its waker, unless
    /// it has been woken.
    ///
    /// The wait of an unresponsive sleeper ended at its wake time, and its slack `STALL_TIMEOUT` later.
    #[inline(always)]
    pub(crate) fn end_sleep(
        &mut self,
        tree: &mut Tree,
        node_id: NodeId,
        sleeper: &Sleeper,
        now: Nanos,
    ) -> Option<W> {
        let missed_wake_at = sleeper.find_missed_wake(now);
        let wait_duration = missed_wake_at.unwrap_or(now) - sleeper.started_at;
        tree[node_id].meter.stop_waiting(missed_wake_at.map_or(now, |wake_at| wake_at + STALL_TIMEOUT));
        tree.for_each_in_path(node_id, |node| node.counters.record_wait(wait_duration));
        self.count_ended_request(now);
        let entry = self.sleepers.remove(sleeper)?;
        tree.adjust_sleeper_count(entry.parent_id(), -1);
        entry.waker
    }

    /// Makes the sleeper of `node_id`, if it has one, a waiter of the dispatcher, so that another caller can use the node.
    #[inline(always)]
    pub(crate) fn promote_sleeper(&mut self, tree: &mut Tree, node_id: NodeId, now: Nanos) {
        if let Some(&SleeperSlot::Sleeping(sleeper)) = tree.sleeper_slot(node_id) {
            self.convert_to_waiter(tree, NodeId::with_full_path(node_id.index), &sleeper, now);
        }
    }

    #[cold]
    fn convert_to_waiter(&mut self, tree: &mut Tree, node_id: NodeId, sleeper: &Sleeper, now: Nanos) {
        let waker = self.end_sleep(tree, node_id, sleeper, now);
        let kind = if sleeper.is_adapter { WaiterKind::Adapter } else { WaiterKind::DirectAcquire };
        let id = self.add_waiter(tree, node_id, kind, now);
        tree.replace_sleeper_slot(node_id, SleeperSlot::Promoted(id));
        // A sleeper that still has its waker is late only because the timer is.
        let missed_wake_at = if waker.is_some() { None } else { sleeper.find_missed_wake(now) };
        self.adopt_request(id, sleeper.request, waker, missed_wake_at.unwrap_or(now));
        match missed_wake_at {
            Some(_) => self.waiters[id].record_missed_offer(),
            None => {
                self.enqueue_adopted_request(tree, id, now);
                self.dispatch_due(tree, now);
            }
        }
    }
}
