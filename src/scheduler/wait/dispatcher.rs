//! The state of a tree that has several waiters, and the bookkeeping for moving a waiter in and out of its
//! queue.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::class_state::{ClassWaitState, FlowWaitState};
use super::sleeper_queue::SleeperQueue;
use super::slow_pollers::SlowPollers;
use super::wait_list::WaitListLinks;
use super::waiter::{STALL_TIMEOUT, Waiter, WaiterKind, WaiterState, Waiters};
use super::waiter_handle::WaiterHandle;
use crate::scheduler::fairness::{Hierarchy, Member, ROOT_CLASS};
use crate::scheduler::ids::{ClassId, FlowId, WaiterId};
use crate::scheduler::quantum::{compute_min_quantum, compute_quantum};
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::{Node, NodeId, Tree};
use crate::time::{NEVER, Nanos, TimerResolution};

/// The capacity that a dispatcher's buffers retain when they are empty.
pub(crate) const MAX_RETAINED_CAPACITY: usize = 1_024;

/// `W` is the waker type. The fields that every request writes are first, so that they share a cache line.
#[derive(Debug)]
#[repr(C, align(64))]
pub(crate) struct Dispatcher<W> {
    /// The number of waiters that are not `Idle` or have a remainder, plus the number of sleepers.
    pub(crate) pending_count: usize,
    pub(super) last_request_ended_at: Nanos,
    /// The last sequence number that was assigned. Arrivals and offers share one sequence.
    pub(super) last_sequence: u64,
    /// The number of offers of all kinds, and of remainders.
    pub(super) offer_count: usize,
    /// The waiter whose poll most recently found too few tokens, unless a later request was granted.
    pub(crate) last_denied_waiter: Option<WaiterId>,
    /// An `Idle` waiter of the root's direct flow that has no caller. See `direct_backlog`.
    pub(super) spare_waiter: Option<WaiterId>,
    /// Whether `pending_count` has ever exceeded 1, or an immediate call on a child has found too few tokens.
    pub(super) was_contended: bool,
    pub(crate) sleepers: SleeperQueue<W>,
    pub(crate) hierarchy: Hierarchy<ClassWaitState, FlowWaitState>,
    pub(crate) waiters: Waiters<W>,
    pub(super) links: WaitListLinks,
    /// Distinguishes this dispatcher from the tree's earlier ones.
    pub(crate) generation: u32,
    /// The highest resolution that any wait has required.
    pub(crate) resolution: TimerResolution,
    /// Until this time, the polls of leaves need not check for contention. Only a steady state retains it:
    /// `Scheduler::set_time`, which precedes every other operation, sets it to zero.
    pub(crate) uncontended_until: Nanos,
    /// The earliest time at which a dispatch may be possible. A change that may advance it sets it to zero.
    pub(crate) next_dispatch_at: Nanos,
    /// One entry per offer, in no particular order, and stale entries for offers that have ended.
    pub(super) offer_expiries: Vec<OfferExpiry>,
    /// The minimum deadline in `offer_expiries`, or `NEVER`.
    pub(crate) next_expiry_at: Nanos,
    /// The number of `Offer::Held` offers to waiters of kind `KeyQueue`.
    pub(super) key_queue_offer_count: u32,
    /// The value of `last_sequence` at the end of the previous timer event.
    pub(super) sequence_at_last_timer: u64,
    /// An upper bound on the low watermark deadlines of all classes.
    pub(super) low_watermark_deadline: Nanos,
    /// The minimum timeout of an offer, which covers the slowest of several runtimes. Zero if the waiters share one runtime.
    pub(crate) min_offer_timeout: Nanos,
    /// A lower bound on the arrival sequence numbers of the waiters that have an `Offer::Held`, if there are any.
    pub(super) min_held_arrival: u64,
    /// The number of waiters that are members of pools.
    pub(super) member_count: usize,
    /// Whether a member may be in a backoff until a reservation ends.
    pub(super) has_blocked_members: bool,
    /// The wakers to wake after the lock is released.
    pub(crate) pending_wakers: Vec<W>,
}

/// The deadline of an offer or a remainder. It is stale unless the waiter has the same `offer_sequence`, and is `Offered` or has a remainder.
#[derive(Clone, Copy, Debug)]
pub(super) struct OfferExpiry {
    pub(super) deadline: Nanos,
    pub(super) waiter_id: WaiterId,
    pub(super) offer_sequence: u64,
}

/// Where a waiter is inserted into the wait list of its flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum EnqueuePosition {
    /// At the back, for a new request.
    Back,
    /// At the position that its arrival sequence number gives it, for a request that was queued before.
    Original,
}

impl<W> Dispatcher<W> {
    /// The caller must add a waiter before any other use, which creates the root's class.
    pub(crate) fn new() -> Self {
        static CREATED_COUNT: AtomicU32 = AtomicU32::new(0);
        Self {
            hierarchy: Hierarchy::default(),
            waiters: Waiters::default(),
            links: WaitListLinks::default(),
            generation: CREATED_COUNT.fetch_add(1, Relaxed) & WaiterHandle::MAX_GENERATION,
            last_sequence: 0,
            pending_count: 0,
            last_request_ended_at: 0,
            was_contended: false,
            resolution: TimerResolution::Tick,
            uncontended_until: 0,
            next_dispatch_at: NEVER,
            offer_expiries: Vec::new(),
            next_expiry_at: NEVER,
            offer_count: 0,
            key_queue_offer_count: 0,
            sequence_at_last_timer: 0,
            low_watermark_deadline: 0,
            last_denied_waiter: None,
            spare_waiter: None,
            sleepers: SleeperQueue::new(),
            pending_wakers: Vec::new(),
            min_offer_timeout: 0,
            min_held_arrival: 0,
            member_count: 0,
            has_blocked_members: false,
        }
    }

    /// When the next timer event is needed.
    #[inline]
    pub(crate) fn next_deadline(&self) -> Nanos {
        self.next_dispatch_at.min(self.next_expiry_at).min(self.sleepers.next_wake_at())
    }

    /// Whether no dispatch and no expiry is due at `now`.
    #[inline(always)]
    pub(crate) fn has_nothing_due(&self, now: Nanos) -> bool {
        now < self.next_dispatch_at && now.saturating_sub(STALL_TIMEOUT) < self.next_expiry_at
    }

    pub(super) fn allocate_sequence(&mut self) -> u64 {
        self.last_sequence += 1;
        self.last_sequence
    }

    /// Whether there is no active waiter and no low watermark. There may still be detached waiters.
    #[inline]
    pub(crate) fn is_idle(&self, now: Nanos) -> bool {
        self.hierarchy[ROOT_CLASS].state.active_waiter_count == 0 && now >= self.low_watermark_deadline
    }

    /// Whether it [is idle](Self::is_idle), and no flow is queued or anticipated.
    #[inline(always)]
    pub(crate) fn has_no_contention(&self, now: Nanos) -> bool {
        self.is_idle(now) && self.hierarchy[ROOT_CLASS].queue.is_empty()
    }

    /// Whether a new request on the path of `node_id` must wait even if its tokens are unheld.
    ///
    /// It must if any class on the path has a queued member or a pending contender. It must also respect a
    /// low watermark, unless its minimum is zero, because such a request never waits.
    #[inline(always)]
    pub(crate) fn must_enqueue(
        &self,
        tree: &Tree,
        node_id: NodeId,
        request: TokenRequest,
        now: Nanos,
    ) -> bool {
        let can_wait = request.min_tokens() != Some(0);
        for class_id in tree.path_nodes(node_id).filter_map(|node| node.class) {
            let class = &self.hierarchy[class_id];
            if !class.queue.is_empty() || class.state.has_pending_contender() {
                return true;
            }
            if can_wait
                && class.state.slow_pollers.as_ref().is_some_and(|pollers| pollers.has_low_watermark(now))
            {
                return true;
            }
        }
        false
    }

    /// Returns the quantum of a flow in `class_id`: the minimum over the path, given each class's contention.
    pub(super) fn compute_flow_quantum(&self, tree: &Tree, class_id: ClassId) -> u64 {
        let quanta = self.hierarchy.path(class_id).map(|(_, class)| {
            let flow_count = class.contender_count.max(class.queue.len());
            compute_quantum(tree[class.node].meter.size_limits().capacity, flow_count)
        });
        quanta.min().unwrap_or(1)
    }

    #[inline]
    pub(super) fn slow_pollers(&self, node: &Node) -> Option<&SlowPollers> {
        self.hierarchy[node.class?].state.slow_pollers.as_deref()
    }

    /// Calls `visit` for each node on the path of `node_id` that has [`SlowPollers`].
    pub(super) fn for_each_slow_pollers(
        &mut self,
        tree: &Tree,
        node_id: NodeId,
        mut visit: impl FnMut(&mut SlowPollers, &Node),
    ) {
        for node in tree.path_nodes(node_id) {
            let Some(class_id) = node.class else { continue };
            if let Some(pollers) = &mut self.hierarchy[class_id].state.slow_pollers {
                visit(pollers, node);
            }
        }
    }

    /// Returns the [`SlowPollers`] of `node`, which are created on first use, or `None` if it has no class.
    pub(super) fn get_or_create_slow_pollers(&mut self, node: &Node, now: Nanos) -> Option<&mut SlowPollers> {
        let pollers = &mut self.hierarchy[node.class?].state.slow_pollers;
        Some(pollers.get_or_insert_with(|| Box::new(SlowPollers::new(now))))
    }

    /// Unthrottles the path of `node_id` and makes a dispatch due. Call this after any change to the path's
    /// tokens, queues or settings that may make a computed deadline too late.
    pub(crate) fn request_dispatch(&mut self, tree: &Tree, node_id: NodeId) {
        if let Some(class_id) = tree.path_nodes(node_id).find_map(|node| node.class) {
            self.hierarchy.unthrottle(tree, class_id);
        }
        self.next_dispatch_at = 0;
    }

    /// Adds an `Idle` waiter, and its flow and classes if they do not exist.
    #[inline]
    pub(crate) fn add_waiter(
        &mut self,
        tree: &mut Tree,
        node_id: NodeId,
        kind: WaiterKind,
        now: Nanos,
    ) -> WaiterId {
        let flow_id = if kind.has_own_flow() {
            self.hierarchy.add_flow(tree, node_id, now)
        } else {
            self.hierarchy.get_or_create_direct_flow(tree, node_id, now)
        };
        self.waiters.insert(Waiter::new(node_id, flow_id, kind))
    }

    /// Removes an `Idle` waiter, and its flow if it has its own. Returns its waker.
    #[inline]
    pub(crate) fn remove_waiter(&mut self, tree: &Tree, id: WaiterId) -> Option<W> {
        let waiter = self.waiters.remove(id);
        // The last waiter of a backlog is removed here, so the spare does not keep its page allocated afterwards.
        if let Some(spare_id) = self.spare_waiter.take() {
            self.waiters.remove(spare_id);
        }
        if waiter.kind.has_own_flow() {
            self.remove_flow(waiter.flow);
            self.request_dispatch(tree, waiter.node);
        }
        waiter.waker
    }

    fn remove_flow(&mut self, flow_id: FlowId) {
        let flow_state = self.hierarchy.remove_flow(flow_id);
        debug_assert!(flow_state.is_inactive());
    }

    /// Removes the class of an unreferenced node, which can have no flow other than its direct flow.
    pub(crate) fn remove_class(&mut self, class_id: ClassId) {
        if let Some(flow_id) = self.hierarchy[class_id].direct_flow {
            self.remove_flow(flow_id);
        }
        let class_state = self.hierarchy.remove_class(class_id);
        debug_assert_eq!(class_state.active_waiter_count, 0);
    }

    #[inline(always)]
    pub(super) fn count_new_request(&mut self) {
        self.was_contended |= self.pending_count > 0;
        self.pending_count += 1;
    }

    #[inline(always)]
    pub(crate) fn count_ended_request(&mut self, now: Nanos) {
        self.pending_count -= 1;
        self.last_request_ended_at = now;
    }

    /// Moves a waiter from `Idle` to `Detached`.
    #[inline]
    pub(super) fn begin_request(&mut self, id: WaiterId, now: Nanos) {
        self.count_new_request();
        let waiter = &mut self.waiters[id];
        debug_assert_eq!(waiter.state, WaiterState::Idle);
        waiter.enter_state(WaiterState::Detached, now);
    }

    /// Moves a new waiter from `Idle` to `Detached`, for a `request` that has been waiting outside the dispatcher.
    pub(crate) fn adopt_request(
        &mut self,
        id: WaiterId,
        request: TokenRequest,
        waker: Option<W>,
        detached_at: Nanos,
    ) {
        self.begin_request(id, detached_at);
        let arrival_sequence = self.allocate_sequence();
        let waiter = &mut self.waiters[id];
        waiter.arrival_sequence = arrival_sequence;
        waiter.request = request;
        waiter.waker = waker;
    }

    /// Enqueues the request of [`adopt_request`](Self::adopt_request).
    pub(crate) fn enqueue_adopted_request(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) {
        self.enqueue_waiter(tree, id, self.waiters[id].request, EnqueuePosition::Back, now);
        self.last_denied_waiter = Some(id);
    }

    /// Moves a waiter from `Detached` to `Idle`.
    #[inline]
    pub(crate) fn end_request(&mut self, tree: &Tree, id: WaiterId, now: Nanos) {
        let waiter = &mut self.waiters[id];
        debug_assert_eq!(waiter.state, WaiterState::Detached);
        waiter.state = WaiterState::Idle;
        self.count_ended_request(now);
        let waiter = &self.waiters[id];
        if waiter.poll_delay() > 0 {
            let node_id = waiter.node;
            let arrival_rank = waiter.arrival_rank();
            self.for_each_slow_pollers(tree, node_id, |pollers, _| pollers.clear_candidate(arrival_rank));
        }
    }

    /// Moves a waiter from `Detached` to `Queued` with `request`, and activates the slack of its path.
    #[inline(always)]
    pub(super) fn enqueue_waiter(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        request: TokenRequest,
        position: EnqueuePosition,
        now: Nanos,
    ) {
        let waiter = &mut self.waiters[id];
        debug_assert_eq!(waiter.state, WaiterState::Detached);
        waiter.enter_state(WaiterState::Queued, now);
        waiter.request = request;
        let Waiter { flow: flow_id, node: node_id, .. } = *waiter;
        let flow = &mut self.hierarchy[flow_id];
        let class_id = flow.class;
        let last_used_tokens = flow.last_used_tokens;
        flow.backlog_tokens += u128::from(waiter.remaining_tokens());

        let wait_list = &mut flow.state.wait_list;
        let was_empty = wait_list.is_empty();
        // A waiter with its own flow is the only one in its list, so it can avoid the allocation of
        // `requeue`.
        if position == EnqueuePosition::Back || (was_empty && waiter.kind.has_own_flow()) {
            wait_list.push_back(&mut self.links, id);
        } else {
            wait_list.requeue(id, waiter.arrival_sequence);
        }
        // Only a flow's first waiter affects the fair queues.
        if wait_list.first() == Some(id) {
            if was_empty {
                self.hierarchy.adjust_contender_count(Some(class_id), 1);
            }
            let min_quantum = compute_min_quantum(tree.path_size_limits(node_id).capacity);
            let size = request.max_tokens.min(last_used_tokens.max(1)).min(min_quantum);
            self.hierarchy.enqueue_flow(tree, flow_id, size, now);
            self.next_dispatch_at = 0;
        } else if self.member_count > 0 {
            // A large request ahead of it may now have to be probed or deferred.
            self.request_dispatch(tree, node_id);
        }
        self.increment_active_waiters(tree, class_id, now);
    }

    /// Records that a waiter in `class_id` has become active, and activates the slack of its path.
    #[inline(always)]
    pub(super) fn increment_active_waiters(&mut self, tree: &mut Tree, class_id: ClassId, now: Nanos) {
        self.hierarchy.for_each_in_path(class_id, |class| {
            class.state.active_waiter_count += 1;
            if class.state.active_waiter_count == 1 {
                tree[class.node].meter.start_waiting(now);
            }
        });
    }

    /// Moves a waiter from `Queued` to `new_state`, and records the duration of its wait.
    ///
    /// Its flow stays in the fair queue. Unless `new_state` is `Offered`, the caller must also call
    /// [`decrement_active_waiters`](Self::decrement_active_waiters).
    #[inline(always)]
    pub(super) fn dequeue_waiter(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        new_state: WaiterState,
        now: Nanos,
    ) {
        let waiter = &mut self.waiters[id];
        debug_assert_eq!(waiter.state, WaiterState::Queued);
        let flow = &mut self.hierarchy[waiter.flow];
        flow.backlog_tokens -= u128::from(waiter.remaining_tokens());
        tree.for_each_in_path(waiter.node, |node| node.counters.record_wait(now - waiter.state_entered_at));
        waiter.enter_state(new_state, now);
        let Waiter { node: node_id, flow: flow_id, arrival_sequence, .. } = *waiter;
        if waiter.accumulation().is_some() {
            self.remove_overdue_member(tree, node_id, arrival_sequence);
        }
        let flow = &mut self.hierarchy[flow_id];
        flow.state.wait_list.remove(&mut self.links, id, arrival_sequence);
        if flow.state.wait_list.is_empty() {
            debug_assert_eq!(flow.backlog_tokens, 0);
            let class_id = flow.class;
            self.hierarchy.adjust_contender_count(Some(class_id), -1);
        }
    }

    #[cold]
    fn remove_overdue_member(&mut self, tree: &Tree, node_id: NodeId, arrival_sequence: u64) {
        for class_id in tree.path_nodes(node_id).filter_map(|node| node.class) {
            if let Some(pool) = &mut self.hierarchy[class_id].state.pool {
                pool.overdue_members.remove(&arrival_sequence);
            }
        }
    }

    /// Records that a waiter of `flow_id` ceased to be active at `ended_at`. At each node that then has no
    /// active waiter, the slack begins to expire.
    #[inline]
    pub(super) fn decrement_active_waiters(&mut self, tree: &mut Tree, flow_id: FlowId, ended_at: Nanos) {
        self.hierarchy.for_each_in_path(self.hierarchy[flow_id].class, |class| {
            class.state.active_waiter_count -= 1;
            if class.state.active_waiter_count == 0 {
                tree[class.node].meter.stop_waiting(ended_at);
            }
        });
    }

    /// Removes a flow from the fair queues if it has no queued waiter and no held offer.
    pub(super) fn dequeue_flow_if_inactive(&mut self, flow_id: FlowId) {
        if self.hierarchy[flow_id].state.is_inactive() {
            self.hierarchy.dequeue_flow(flow_id);
            self.next_dispatch_at = 0;
        }
    }

    /// Credits the share of a waiter's flow with `unused_tokens`, and requests a dispatch so that others can
    /// use them.
    pub(super) fn credit_share(&mut self, tree: &Tree, id: WaiterId, unused_tokens: u64, now: Nanos) {
        self.hierarchy.adjust_charge(
            tree,
            Member::Flow(self.waiters[id].flow),
            -i128::from(unused_tokens),
            now,
        );
        self.request_dispatch(tree, self.waiters[id].node);
    }

    /// Charges `tokens` that were debited outside a dispatch to the direct flow of `node_id`. If it has none,
    /// they are charged to the deepest class on its path. A negative amount is a credit.
    pub(crate) fn adjust_direct_share(&mut self, tree: &Tree, node_id: NodeId, tokens: i128, now: Nanos) {
        let member = match tree[node_id].class.and_then(|class_id| self.hierarchy[class_id].direct_flow) {
            Some(flow_id) => Some(Member::Flow(flow_id)),
            None => tree.path_nodes(node_id).find_map(|node| node.class).map(Member::Class),
        };
        if let Some(member) = member {
            // Tokens that no other flow was waiting for are charged to no share.
            if tokens.is_negative() || self.hierarchy[ROOT_CLASS].contender_count > 0 {
                self.hierarchy.adjust_charge(tree, member, tokens, now);
            }
        }
        self.request_dispatch(tree, node_id);
    }
}
