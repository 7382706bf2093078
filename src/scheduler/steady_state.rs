//! The polls that make up nearly all of a busy limiter's calls, decided without the general machinery.
//!
//! | Steady state | Polls |
//! |---|---|
//! | the only waiter on a root's bucket | sleeps, claims, or is granted at once |
//! | the only waiter on a leaf's bucket, in a tree with no contention | the same |
//! | a backlog of direct acquires on a root | joins or leaves it |
//! | an adapter that has a remainder | spends it |
//!
//! Every other poll is left to [`Scheduler::acquire_or_enqueue`].

use super::debit::Debit;
use super::ids::WaiterId;
use super::request::TokenRequest;
use super::state::Scheduler;
use super::tree::{DebitOptions, NodeId, SleeperSlot, SoleDecision, Tree};
use super::wait::{Dispatcher, InlineWaiter, WaitState, WaiterHandle, WaiterKind};
use crate::time::{NEVER, Nanos};

/// The arguments of one poll.
pub(crate) struct CallerPoll<'a> {
    pub(crate) node: NodeId,
    pub(crate) kind: WaiterKind,
    pub(crate) handle: &'a mut WaiterHandle,
    pub(crate) request: TokenRequest,
}

/// The result of a poll in a steady state, which also says what the timers need. `W` is the waker type.
pub(crate) enum SteadyPoll<W> {
    /// The caller has the result `debit`, and is pending without one.
    Decided { debit: Option<Debit>, needs_flush: bool },
    /// The inline waiter has claimed its tokens. The waker is the one that it had stored.
    Claimed(Debit, Option<W>),
    /// The caller is now the inline waiter, and its timer must wake it at this time.
    WakeAt(Nanos),
}

impl<W> Scheduler<W> {
    /// Advances the time to `now`, and polls a caller. Returns `None` unless the caller is in a steady state.
    ///
    /// It replaces [`set_time`](Self::set_time) and [`acquire_or_enqueue`](Self::acquire_or_enqueue), and stores the waker.
    /// The result of `uses_lock_free_paths` may become `true` only after a call to `set_time`.
    #[inline(always)]
    pub(crate) fn poll_steady_state(
        &mut self,
        poll: &mut CallerPoll<'_>,
        clone_waker: impl FnOnce() -> W,
        uses_lock_free_paths: impl Fn() -> bool,
        now: Nanos,
    ) -> Option<SteadyPoll<W>> {
        let now = self.now.max(now);
        if poll.node != NodeId::ROOT && poll.kind.can_sleep() && !poll.handle.has_waiter_id() {
            if !self.check_uncontended(uses_lock_free_paths, now) {
                return None;
            }
            self.now = now;
            return self.wait_state.dispatcher_mut()?.poll_sole_leaf_waiter(
                &mut self.tree,
                poll,
                clone_waker,
                now,
            );
        }
        if uses_lock_free_paths() || self.needs_synchronization(now) {
            return None;
        }
        self.now = now;
        let tree = &mut self.tree;
        match &mut self.wait_state {
            WaitState::Dispatching(dispatcher) if dispatcher.is_steady(now) => {
                dispatcher.poll_steady_state(tree, poll, clone_waker, now)
            }
            _ if poll.node != NodeId::ROOT => None,
            WaitState::Empty => match tree.root.decide_sole_request(poll.request, now)? {
                // Once the slack has expired, the flush enables the lock-free paths.
                SoleDecision::Granted(tokens) => Some(SteadyPoll::Decided {
                    debit: Some(Debit::immediate(tokens, now)),
                    needs_flush: tree.root.meter.supports_wrapping_tat(now),
                }),
                SoleDecision::SleepUntil(wake_at) => {
                    self.wait_state =
                        WaitState::Inline(InlineWaiter::on_root(poll.kind, poll.request, clone_waker(), now));
                    *poll.handle = WaiterHandle::pending(WaiterId::FIRST);
                    Some(SteadyPoll::WakeAt(wake_at))
                }
            },
            WaitState::Inline(inline)
                if poll.handle.is_pending() && inline.can_claim_directly(tree, poll.request, now) =>
            {
                let tokens = tree.root.claim_sole_request(poll.request, inline.started_at, now)?;
                let waker = inline.waker.take();
                self.wait_state = WaitState::Empty;
                *poll.handle = WaiterHandle::NONE;
                Some(SteadyPoll::Claimed(Debit::immediate(tokens, now), waker))
            }
            _ => None,
        }
    }

    /// Whether a poll at `now` needs the guard, to apply the wall clock or a lease.
    #[inline(always)]
    fn needs_synchronization(&self, now: Nanos) -> bool {
        self.uses_wall_clock() || self.lease_deadline() != NEVER || now == NEVER
    }

    /// Returns whether the tree has a steady dispatcher with no contention. The dispatcher caches the result.
    #[inline(always)]
    fn check_uncontended(&mut self, uses_lock_free_paths: impl Fn() -> bool, now: Nanos) -> bool {
        let Some(dispatcher) = self.wait_state.dispatcher() else { return false };
        let evaluate_conditions = || {
            !uses_lock_free_paths()
                && !self.needs_synchronization(now)
                && dispatcher.is_steady(now)
                && dispatcher.has_no_contention(now)
        };
        if now < dispatcher.uncontended_until {
            debug_assert!(evaluate_conditions(), "`uncontended_until` is stale");
            return true;
        }
        let is_uncontended = evaluate_conditions();
        if let (true, Some(dispatcher)) = (is_uncontended, self.wait_state.dispatcher_mut()) {
            dispatcher.uncontended_until = dispatcher.next_dispatch_at.min(dispatcher.next_expiry_at);
        }
        is_uncontended
    }
}

/// Each poll returns `None` unless the caller is in a steady state.
impl<W> Dispatcher<W> {
    /// Whether no dispatch or expiry is due at `now`, and the dispatcher is not about to be released.
    #[inline(always)]
    fn is_steady(&self, now: Nanos) -> bool {
        self.has_nothing_due(now) && self.pending_count > 0
    }

    #[inline(always)]
    fn poll_steady_state(
        &mut self,
        tree: &mut Tree,
        poll: &mut CallerPoll<'_>,
        clone_waker: impl FnOnce() -> W,
        now: Nanos,
    ) -> Option<SteadyPoll<W>> {
        let request = poll.request;
        let is_direct_on_root = poll.node == NodeId::ROOT && poll.kind == WaiterKind::DirectAcquire;
        let tokens = match poll.handle.resolve_id(self.generation) {
            Some(waiter_id) if is_direct_on_root => {
                if !self.try_leave_backlog(tree, waiter_id, request.max_tokens, now) {
                    return None;
                }
                *poll.handle = WaiterHandle::NONE;
                request.max_tokens
            }
            None if is_direct_on_root => {
                *poll.handle = WaiterHandle::pending(self.try_join_backlog(request, clone_waker, now)?);
                return Some(SteadyPoll::Decided { debit: None, needs_flush: false });
            }
            Some(waiter_id) if !poll.handle.is_pending() => {
                self.spend_remainder(tree, waiter_id, request, now)?
            }
            _ => return None,
        };
        // The end of the last offer cancels the deadline of the expiries.
        let needs_flush = self.next_expiry_at == NEVER;
        Some(SteadyPoll::Decided { debit: Some(Debit::dispatched(tokens, now)), needs_flush })
    }

    #[inline(always)]
    fn poll_sole_leaf_waiter(
        &mut self,
        tree: &mut Tree,
        poll: &mut CallerPoll<'_>,
        clone_waker: impl FnOnce() -> W,
        now: Nanos,
    ) -> Option<SteadyPoll<W>> {
        let CallerPoll { node: id, kind, request, .. } = *poll;
        let leaf = tree.leaf_mut(id)?;
        let parent_id = leaf.node.parent_id();
        let (tokens, options) = match &leaf.sleeper_slot {
            SleeperSlot::Vacant => match leaf.node.decide_sole_request(request, now)? {
                SoleDecision::Granted(tokens) => (tokens, DebitOptions::NEW_REQUEST),
                SoleDecision::SleepUntil(wake_at) => {
                    let needs_flush = wake_at < self.next_deadline();
                    self.begin_sleep(leaf, id, kind, request, Some(clone_waker()), now..wake_at);
                    tree.adjust_sleeper_count(parent_id, 1);
                    *poll.handle = WaiterHandle::sleeping(id);
                    return Some(SteadyPoll::Decided { debit: None, needs_flush });
                }
            },
            SleeperSlot::Sleeping(sleeper)
                if poll.handle.is_pending() && self.is_newly_woken(sleeper, now) =>
            {
                let started_at = sleeper.started_at;
                leaf.prefetch_successor();
                let tokens = leaf.node.claim_sole_request(request, started_at, now)?;
                leaf.sleeper_slot = SleeperSlot::Vacant;
                tree.for_each_in_path(parent_id, |node| node.counters.record_wait(now - started_at));
                self.count_ended_request(now);
                poll.handle.end_sleep();
                (tokens, DebitOptions::WAITER)
            }
            _ => return None,
        };
        if !tree.try_debit(parent_id, tokens, options.limit_to_burst(), now) {
            tree[id].refund(tokens, now, 0, now);
            return None;
        }
        Some(SteadyPoll::Decided {
            debit: Some(Debit::immediate(tokens, now)),
            needs_flush: self.pending_count == 0,
        })
    }
}
