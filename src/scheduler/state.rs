//! The [`Scheduler`] type: its time, its timer events, and the queries that do not depend on the balances.

use super::tree::{Node, NodeCosts, NodeId, PathSegment, RateCaps, SleeperSlot, Tree};
use super::wait::{MAX_RETAINED_CAPACITY, WaitState};
use super::wall_clock_sync::WallClockSlot;
use crate::stats::Stats;
use crate::time::{NEVER, Nanos, TimerResolution};

/// The limiters and the waiters of one tree. `W` is the waker type.
///
/// The holder of the lock calls [`set_time`](Self::set_time), performs its operations, and then calls
/// [`flush_wakers`](Self::flush_wakers). Every operation on the balances or the nodes, except those of the
/// inline waiter itself and of the timer, is called through the view that
/// [`promote_inline_waiter`](Self::promote_inline_waiter) returns.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Scheduler<W> {
    /// The current time. It never decreases, even if the clock does, and it is less than `NEVER`.
    pub(super) now: Nanos,
    pub(super) wait_state: WaitState<W>,
    /// `None` if no node has a rate cap.
    pub(super) rate_caps: Option<Box<RateCaps>>,
    pub(super) wall_clock: WallClockSlot,
    /// It is last, so that the root's rarely used fields are.
    pub(super) tree: Tree,
}

impl<W> Scheduler<W> {
    #[inline(always)]
    pub(crate) fn new(root: Node, now: Nanos) -> Self {
        let mut tree = Tree::new(root);
        let mut wall_clock = WallClockSlot::default();
        wall_clock.register_meter(&mut tree.root.meter, now);
        Self { tree, wait_state: WaitState::Empty, rate_caps: None, wall_clock, now }
    }

    /// Advances the time to `now`, expires the offers of a stalled runtime, and makes the offers that are
    /// due.
    #[inline(always)]
    pub(crate) fn set_time(&mut self, now: Nanos) {
        self.now = self.now.max(now.min(NEVER - 1));
        if let WaitState::Dispatching(dispatcher) = &mut self.wait_state {
            dispatcher.uncontended_until = 0;
            dispatcher.expire_stalled_offers(&mut self.tree, self.now);
            dispatcher.dispatch_due(&mut self.tree, self.now);
        }
    }

    /// Moves the inline waiter, if any, into a new dispatcher. Enqueues the sleeper of the node `id`, if any.
    #[inline(always)]
    pub(super) fn enqueue_sole_waiter(&mut self, id: NodeId) {
        match &mut self.wait_state {
            WaitState::Empty => {}
            WaitState::Inline(_) => self.wait_state.create_dispatcher(&mut self.tree, self.now),
            WaitState::Dispatching(dispatcher) => dispatcher.promote_sleeper(&mut self.tree, id, self.now),
        }
    }

    /// Makes new offers last for twice `lag`, the longest time that any of several runtimes takes to poll a woken task.
    ///
    /// With one runtime that is unnecessary, because its timer passes through the same run queue as the woken tasks.
    pub(crate) fn set_runtime_lag(&mut self, lag: Nanos) {
        if let WaitState::Dispatching(dispatcher) = &mut self.wait_state {
            dispatcher.min_offer_timeout = lag.saturating_mul(2);
        }
    }

    /// Handles a timer event. [`flush_wakers`](Self::flush_wakers) returns the wakers to wake.
    pub(crate) fn handle_timer(&mut self) {
        if let WaitState::Dispatching(dispatcher) = &mut self.wait_state {
            dispatcher.wake_sleepers(&mut self.tree, self.now);
            dispatcher.handle_timer_event(&mut self.tree, self.now);
        }
    }

    /// Returns the inline waiter's waker and when to wake it, or `None` if there is no such waker.
    ///
    /// The caller's timer must wake it. A timer event does not.
    #[inline(always)]
    pub(crate) fn schedule_inline_wake(&mut self) -> Option<(&W, Nanos)> {
        let lease_deadline = self.lease_deadline();
        let WaitState::Inline(inline) = &self.wait_state else { return None };
        Some((inline.waker.as_ref()?, inline.schedule_wake(&mut self.tree, self.now).min(lease_deadline)))
    }

    /// Makes the offers that the preceding operations have made possible, and returns the next timer
    /// deadline.
    ///
    /// If any waiters must be woken, passes their wakers to `drain_wakers`.
    #[inline]
    pub(crate) fn flush_wakers(&mut self, drain_wakers: impl FnOnce(&mut Vec<W>)) -> Nanos {
        let tree = &mut self.tree;
        let now = self.now;
        let deadline = match &mut self.wait_state {
            WaitState::Empty | WaitState::Inline(_) => return NEVER,
            WaitState::Dispatching(dispatcher) => {
                dispatcher.dispatch_due(tree, now);
                if !dispatcher.pending_wakers.is_empty() {
                    drain_wakers(&mut dispatcher.pending_wakers);
                    dispatcher.pending_wakers.shrink_to(MAX_RETAINED_CAPACITY);
                }
                if dispatcher.pending_count == 0 {
                    return self.wait_state.release_idle_dispatcher(tree, now);
                }
                dispatcher.next_deadline()
            }
        };
        deadline.min(self.lease_deadline())
    }

    /// Returns the result of [`flush_wakers`](Self::flush_wakers) if that call would have no effect.
    #[inline(always)]
    pub(crate) fn flushed_deadline(&self) -> Option<Nanos> {
        match &self.wait_state {
            WaitState::Empty => Some(NEVER),
            WaitState::Inline(_) => None,
            WaitState::Dispatching(dispatcher) => {
                let is_flushed = dispatcher.pending_count > 0
                    && self.now < dispatcher.next_dispatch_at
                    && dispatcher.pending_wakers.is_empty();
                is_flushed.then(|| dispatcher.next_deadline().min(self.lease_deadline()))
            }
        }
    }

    /// The timer resolution that the waiters require.
    #[inline]
    pub(crate) fn timer_resolution(&self) -> TimerResolution {
        match &self.wait_state {
            WaitState::Empty => TimerResolution::Tick,
            WaitState::Inline(inline) => self.tree.path_timer_resolution(inline.node_id()),
            WaitState::Dispatching(dispatcher) => dispatcher.resolution,
        }
    }

    /// The time of the next change to the root's lease, or `NEVER`.
    #[inline]
    pub(crate) fn lease_deadline(&self) -> Nanos {
        self.rate_caps.as_ref().map_or(NEVER, |rate_caps| rate_caps.lease_deadline())
    }

    /// Removes and returns the wakers of all the waiters.
    pub(crate) fn take_wakers(&mut self) -> Vec<W> {
        match &mut self.wait_state {
            WaitState::Empty => Vec::new(),
            WaitState::Inline(inline) => Vec::from_iter(inline.waker.take()),
            WaitState::Dispatching(dispatcher) => {
                let waiter_wakers = dispatcher.waiters.iter_mut().filter_map(|waiter| waiter.waker.take());
                waiter_wakers.chain(dispatcher.sleepers.take_wakers()).collect()
            }
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        self.now
    }

    #[inline]
    pub(crate) fn node(&self, id: NodeId) -> &Node {
        &self.tree[id]
    }

    /// The root, for synchronizing the lock-free paths. They are enabled only while the tree [is
    /// idle](Self::is_idle).
    #[inline]
    pub(crate) fn root_mut(&mut self) -> &mut Node {
        &mut self.tree.root
    }

    /// The nodes on the path of `id`, from `id` towards the root.
    pub(crate) fn path_nodes(&self, id: NodeId) -> impl Iterator<Item = &Node> {
        self.tree.path_nodes(id)
    }

    /// The maximum request on the path of `id` that is debited at once after a wait. A larger one is
    /// accumulated.
    pub(crate) fn max_atomic_tokens(&self, id: NodeId) -> u64 {
        self.tree.path_size_limits(id).max_atomic_tokens
    }

    /// The maximum request on the path of `id` that can be granted without a wait.
    #[inline]
    pub(crate) fn max_immediate_tokens(&self, id: NodeId) -> u64 {
        self.tree
            .path_nodes(id)
            .fold(u64::MAX, |max_tokens, node| max_tokens.min(node.meter.max_immediate_tokens()))
    }

    /// See [`Tree::sum_node_costs`].
    pub(crate) fn sum_node_costs(&self, costs: impl Iterator<Item = (NodeId, u64)>) -> NodeCosts {
        self.tree.sum_node_costs(costs)
    }

    /// See [`Tree::split_into_segments`].
    pub(super) fn split_into_segments(&mut self, costs: &[(NodeId, u64)]) -> Vec<PathSegment> {
        self.tree.split_into_segments(costs)
    }

    /// Whether there is no inline waiter, active waiter or low watermark, so that requests may be granted in
    /// any order. There may be sleepers.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        match &self.wait_state {
            WaitState::Empty => true,
            WaitState::Inline(_) => false,
            WaitState::Dispatching(dispatcher) => dispatcher.is_idle(self.now),
        }
    }

    #[inline]
    pub(crate) fn has_inline_waiter(&self) -> bool {
        matches!(self.wait_state, WaitState::Inline(_))
    }

    /// The number of waiters at or below the node `id` that are queued or have an offer. The inline waiter
    /// counts unless it is unresponsive.
    pub(super) fn count_active_waiters(&self, id: NodeId) -> usize {
        match &self.wait_state {
            WaitState::Empty => 0,
            WaitState::Inline(inline) => usize::from(
                inline.find_missed_wake(&self.tree, self.now).is_none()
                    && self.tree.path_ids(inline.node_id()).any(|path_id| path_id == id),
            ),
            WaitState::Dispatching(dispatcher) => self.tree[id]
                .class
                .map_or(0, |class_id| dispatcher.hierarchy[class_id].state.active_waiter_count),
        }
    }

    /// The number of sleepers at or below the node `id` that have not been woken yet.
    fn count_sleepers(&self, id: NodeId) -> usize {
        let Some(dispatcher) = self.wait_state.dispatcher() else { return 0 };
        match self.tree.sleeper_slot(id) {
            Some(SleeperSlot::Sleeping(sleeper)) => dispatcher.sleepers.contains(sleeper).into(),
            _ => self.tree.sleeper_count(id).unwrap_or(dispatcher.sleepers.len()),
        }
    }

    pub(crate) fn stats(&self, id: NodeId) -> Stats {
        self.tree[id].stats(self.count_active_waiters(id) + self.count_sleepers(id))
    }
}
