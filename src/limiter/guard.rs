//! The guard of a tree's lock, which is the only access to its scheduler.
//!
//! Locking disables the atomic bucket, settles the calling thread's token cache and advances the scheduler's time.
//! Unlocking dispatches the waiters that are due, sets the timers and enables the atomic bucket again. Wakers run
//! arbitrary code, so they are woken and dropped only after the lock is released.
//!
//! Other threads spend their token caches without the lock, so a change such as a new policy or a pause must invalidate
//! the caches first. [`TreeGuard::scheduler_mut`], the only general mutable access, always does. The operations that
//! are valid while caches are filled are named methods of the guard.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use smallvec::SmallVec;

use super::shared::{LimiterShared, TreeState};
use super::sys::{
    DeferredWaker, MutexGuard, Timer, TimerDeadline, TimerTarget, current_runtime_id, get_or_spawn_timer,
    lock,
};
use crate::denied::Denied;
use crate::meter::Meter;
use crate::policy::Share;
use crate::scheduler::{
    AcquireMode, Debit, ExtendedOfferAction, Node, NodeId, PathSegment, Promoted, Scheduler, TokenRequest,
    WaiterHandle, WaiterKind,
};
use crate::stats::Stats;
use crate::sys::WakeList;
use crate::time::{NEVER, Nanos};

/// Fields drop in declaration order, so `state` releases the lock before `wakers` runs any waker.
pub(super) struct TreeGuard<'a> {
    state: MutexGuard<'a, TreeState>,
    wakers: Option<PendingWakers>,
    shared: &'a Arc<LimiterShared>,
    /// The node that methods without a node parameter act on. A child cannot use the atomic bucket, so its guard
    /// leaves that disabled.
    node: NodeId,
    /// `Some` if the calling thread is hot: the size of its latest granted request, which sizes its next token cache.
    hot_request_tokens: Option<u64>,
    /// Whether a waiter has stored its waker. If it is the inline waiter, its wake must be scheduled again.
    has_stored_waker: bool,
}

/// Wakers to wake or drop after the unlock.
#[derive(Default)]
struct PendingWakers {
    to_wake: WakeList,
    /// The caller's previous waker.
    to_drop: Option<Waker>,
    /// The wakers of cancelled timer entries.
    cancelled: SmallVec<[Waker; 1]>,
}

fn wake_after_unlock(pending: &mut Option<PendingWakers>, wakers: impl IntoIterator<Item = Waker>) {
    pending.get_or_insert_default().to_wake.extend(wakers);
}

#[inline(never)]
fn defer_until_unlock(pending: &mut Option<PendingWakers>, deferred: DeferredWaker) {
    match deferred {
        DeferredWaker::Wake(waker) => wake_after_unlock(pending, [waker]),
        DeferredWaker::Drop(waker) => pending.get_or_insert_default().cancelled.push(waker),
    }
}

/// Moves the lock-free state into `scheduler`, ends expired leases, and advances to the current time.
///
/// Returns whether the calling thread is hot.
#[inline(never)]
fn sync_lock_free_state(shared: &LimiterShared, scheduler: &mut Scheduler<Waker>) -> bool {
    shared.atomic_bucket.disable(scheduler.root_mut());
    let now = shared.now();
    // A lease ends at its own deadline, however much later the lock is next taken.
    while scheduler.lease_deadline() <= now && scheduler.lease_deadline() != NEVER {
        scheduler.set_time(scheduler.lease_deadline());
        invalidate_token_caches(shared, scheduler);
        scheduler.promote_inline_waiter(NodeId::ROOT).advance_lease();
    }
    scheduler.set_time(now);
    let now = scheduler.now();
    let is_still_hot = match shared.local_cache() {
        Some(cache) if cache.needs_settling() => cache.settle(scheduler.root_mut(), now),
        _ => false,
    };
    let has_become_hot = shared.atomic_bucket.sample_call_rate(now);
    has_become_hot || is_still_hot
}

#[inline]
fn invalidate_token_caches(shared: &LimiterShared, scheduler: &mut Scheduler<Waker>) {
    if let Some(caches) = shared.filled_caches() {
        let now = scheduler.now();
        caches.invalidate_all(scheduler.root_mut(), now);
    }
}

/// Locking, and general access to the scheduler.
impl<'a> TreeGuard<'a> {
    #[inline(always)]
    pub(super) fn new(shared: &'a Arc<LimiterShared>, node: NodeId) -> Self {
        let now = shared.now();
        Self::from_locked(shared, node, lock(&shared.state), now)
    }

    /// Takes over the lock's guard `state`. `now` was read just before it was locked.
    #[inline(always)]
    pub(super) fn from_locked(
        shared: &'a Arc<LimiterShared>,
        node: NodeId,
        mut state: MutexGuard<'a, TreeState>,
        now: Nanos,
    ) -> Self {
        if state.scheduler.uses_wall_clock() {
            state.scheduler.set_wall_clock_offset(shared.clock.wall_clock_offset(now));
        }
        let needs_sync = shared.atomic_bucket.needs_sync()
            || shared.token_caches.get().is_some()
            || state.scheduler.lease_deadline() <= now;
        let is_hot = if needs_sync {
            sync_lock_free_state(shared, &mut state.scheduler)
        } else {
            state.scheduler.set_time(now);
            false
        };
        Self {
            state,
            wakers: None,
            shared,
            node,
            hot_request_tokens: is_hot.then_some(0),
            has_stored_waker: false,
        }
    }

    /// The scheduler, for reading its configuration. For balances, use [`Self::scheduler_for_query`].
    #[inline]
    pub(super) fn scheduler(&self) -> &Scheduler<Waker> {
        &self.state.scheduler
    }

    /// The scheduler, for reading balances. Tokens in other threads' caches count as held.
    #[inline]
    pub(super) fn scheduler_for_query(&mut self) -> Promoted<&Scheduler<Waker>> {
        self.scheduler_retaining_caches().into_shared()
    }

    /// The scheduler, for any change. Invalidates the token caches first.
    #[inline]
    pub(super) fn scheduler_mut(&mut self) -> Promoted<&mut Scheduler<Waker>> {
        invalidate_token_caches(self.shared, &mut self.state.scheduler);
        self.scheduler_retaining_caches()
    }

    /// Promotes the inline waiter, if any, and leaves the token caches filled. It must stay private to this file.
    #[inline(always)]
    fn scheduler_retaining_caches(&mut self) -> Promoted<&mut Scheduler<Waker>> {
        self.state.scheduler.promote_inline_waiter(self.node)
    }

    /// The node's statistics. A root's include what the token caches have granted and denied.
    #[inline]
    pub(super) fn collect_stats(&self) -> Stats {
        let mut stats = self.state.scheduler.stats(self.node);
        if self.node == NodeId::ROOT {
            if let Some(caches) = self.shared.token_caches.get() {
                caches.add_to_stats(&mut stats);
            }
        }
        stats
    }
}

/// The operations that are valid while token caches are filled.
///
/// They move tokens, update counters, or add or remove a child. If one leaves a waiter queued or the root's unheld
/// balance negative, the unlock invalidates the caches.
impl TreeGuard<'_> {
    /// Records the result of a request for `tokens`. A failure invalidates the caches, which may hold the missing tokens.
    #[inline(always)]
    fn record_acquire_result(&mut self, tokens: u64, is_granted: bool) {
        if !is_granted {
            invalidate_token_caches(self.shared, &mut self.state.scheduler);
        } else if let Some(hot_request_tokens) = &mut self.hot_request_tokens {
            *hot_request_tokens = tokens;
        }
    }

    /// Debits `tokens` for a caller that does not wait, or counts and returns the denial.
    #[inline(always)]
    pub(super) fn debit_or_deny(&mut self, tokens: u64) -> Result<Debit, Denied> {
        let node = self.node;
        let now = self.state.scheduler.now();
        let result = self.scheduler_retaining_caches().try_debit(node, tokens);
        self.record_acquire_result(tokens, result.is_ok());
        result.map(|()| Debit::immediate(tokens, now))
    }

    /// Debits `request` if the tokens are available and no waiter is ahead. A failure is not counted as a denial.
    #[inline(always)]
    pub(super) fn try_debit(&mut self, request: TokenRequest) -> Option<Debit> {
        let node = self.node;
        let debit = self.scheduler_retaining_caches().try_debit_request(node, request);
        self.record_acquire_result(request.max_tokens, debit.is_some());
        debit
    }

    /// Returns the longest denial on the path of `node`, where `cost_at` gives each node's cost. Does not count it.
    pub(super) fn find_denial(
        &mut self,
        node: NodeId,
        cost_at: impl Fn(NodeId) -> u64,
        mode: AcquireMode,
    ) -> Option<Denied> {
        let denied = self.state.scheduler.promote_inline_waiter(node).find_denial(node, cost_at, mode);
        self.record_acquire_result(0, denied.is_none_or(|denied| denied.available_at(0) == 0));
        denied
    }

    /// Counts `denied`, for a request of `tokens`, in the statistics of the node's path, and returns it.
    #[inline]
    pub(super) fn record_denial(&mut self, tokens: u64, denied: Denied) -> Denied {
        let node = self.node;
        self.scheduler_retaining_caches().record_denial(node, tokens, denied)
    }

    /// Debits `tokens` unconditionally, and returns the time until the node's path is out of debt.
    #[inline]
    pub(super) fn charge(&mut self, tokens: u64) -> Duration {
        let node = self.node;
        self.scheduler_retaining_caches().charge(node, tokens)
    }

    /// Refunds the part of `debit` above `used_tokens`, or charges the excess.
    ///
    /// `debit` must be from the current poll, or belong to an open grant.
    #[inline]
    pub(super) fn settle(&mut self, kind: WaiterKind, waiter: &WaiterHandle, debit: Debit, used_tokens: u64) {
        let node = self.node;
        self.scheduler_retaining_caches().settle(node, kind, waiter, debit, used_tokens);
    }

    /// Refunds all of an adapter's `debit`, and charges `used_tokens` at the current time.
    #[inline]
    pub(super) fn settle_at_current_time(&mut self, waiter: &WaiterHandle, debit: Debit, used_tokens: u64) {
        let node = self.node;
        self.scheduler_retaining_caches().settle_at_current_time(node, waiter, debit, used_tokens);
    }

    /// Refunds a `debit` from an earlier poll. Tokens that may have overflowed the bucket since then are not refunded.
    #[inline]
    pub(super) fn refund_cancelled(&mut self, debit: Debit) {
        let node = self.node;
        self.scheduler_retaining_caches().refund_cancelled(node, debit);
    }

    /// Refunds a `debit` from the current poll because another limiter is exhausted.
    ///
    /// A caller that waited for `debit` retains its queue position. `expected_delay` estimates when it will request the
    /// tokens again, and is zero if unknown.
    #[inline]
    pub(super) fn roll_back(
        &mut self,
        kind: WaiterKind,
        waiter: &mut WaiterHandle,
        debit: Debit,
        expected_delay: Nanos,
    ) {
        let node = self.node;
        self.scheduler_retaining_caches().roll_back_debit(node, kind, waiter, debit, expected_delay);
    }

    /// Refunds a `debit` from the current poll, for which the caller will make the same request again.
    pub(super) fn refund_for_retry(&mut self, kind: WaiterKind, waiter: &mut WaiterHandle, debit: Debit) {
        let node = self.node;
        if !self.scheduler_retaining_caches().try_return_to_pools(node, kind, waiter, debit) {
            self.settle(kind, waiter, debit, 0);
        }
    }

    /// Closes an open grant of `tokens`. Only `GrantSlot` calls this.
    #[inline]
    pub(super) fn close_grant(&mut self, tokens: u64) {
        let node = self.node;
        self.scheduler_retaining_caches().close_grant(node, tokens);
    }

    /// Adds `tokens` to the granted count of this node alone, without changing its balance.
    pub(super) fn record_granted_tokens(&mut self, tokens: u64) {
        let node = self.node;
        self.scheduler_retaining_caches().add_debited_tokens(node, tokens);
    }

    /// Advances the time to at least `not_before`, and adds the child that `build_node` returns for that time.
    #[inline]
    pub(super) fn add_child(
        &mut self,
        share: Share,
        not_before: Nanos,
        build_node: impl FnOnce(Nanos) -> Node,
    ) -> NodeId {
        let parent = self.node;
        let mut scheduler = self.scheduler_retaining_caches();
        scheduler.set_time(not_before);
        let child = build_node(scheduler.now());
        scheduler.add_child(parent, child, share)
    }

    /// Releases one reference to the node, which is a child. It is removed once it has no references and no children.
    #[inline]
    pub(super) fn release_child(&mut self) {
        let node = self.node;
        self.scheduler_retaining_caches().remove_child(node);
    }

    /// Splits the paths of `costs` into disjoint segments. Each segment holds one reference to its node.
    pub(super) fn split_into_segments(&mut self, costs: &[(NodeId, u64)]) -> Vec<PathSegment> {
        self.scheduler_retaining_caches().split_into_segments(costs)
    }

    /// Moves the meter out of a node that is about to be dropped, unless `validate` fails.
    ///
    /// The token caches hold only the root's tokens, so they are invalidated only for the root.
    #[inline(always)]
    pub(super) fn try_take_meter<E>(
        &mut self,
        validate: impl FnOnce(&Scheduler<Waker>) -> Result<(), E>,
    ) -> Result<Meter, E> {
        let node = self.node;
        if node == NodeId::ROOT {
            invalidate_token_caches(self.shared, &mut self.state.scheduler);
        }
        validate(&self.scheduler_for_query())?;
        Ok(self.scheduler_retaining_caches().take_meter(node))
    }
}

/// A waiter's own operations, which do not require the inline waiter to be promoted.
impl TreeGuard<'_> {
    /// Debits `request`, or enqueues `waiter` and stores `waker`, which is woken when the caller should poll again.
    #[inline(always)]
    pub(super) fn acquire_or_enqueue(
        &mut self,
        kind: WaiterKind,
        waiter: &mut WaiterHandle,
        request: TokenRequest,
        waker: &Waker,
    ) -> Option<Debit> {
        self.remove_waker(waiter);
        let debit = self.state.scheduler.acquire_or_enqueue(self.node, kind, waiter, request);
        self.store_waker(waiter, waker);
        self.record_acquire_result(request.max_tokens, debit.is_some());
        debit
    }

    /// Enqueues a direct acquire whose task must yield although its tokens are available, if they are scarce.
    ///
    /// Returns `false`, and does nothing, if the tokens are not available.
    pub(super) fn enqueue_if_scarce(
        &mut self,
        waiter: &mut WaiterHandle,
        request: TokenRequest,
        waker: &Waker,
    ) -> bool {
        let node = self.node;
        let is_available = self.scheduler_retaining_caches().enqueue_if_scarce(node, waiter, request);
        self.store_waker(waiter, waker);
        is_available
    }

    /// Replaces the waker of `waiter`, and returns whether it is still waiting to be dispatched.
    pub(super) fn update_waker_and_check_queued(&mut self, waiter: &WaiterHandle, waker: &Waker) -> bool {
        self.remove_waker(waiter);
        self.store_waker(waiter, waker);
        self.state.scheduler.is_waiter_queued(self.node, waiter)
    }

    #[inline(always)]
    fn remove_waker(&mut self, waiter: &WaiterHandle) {
        let previous_waker = self.state.scheduler.waker_slot(self.node, waiter).and_then(Option::take);
        self.drop_after_unlock(previous_waker);
    }

    /// Stores `waker` if `waiter` is pending. Reuses the removed waker if it is equivalent, which avoids a clone.
    #[inline(always)]
    fn store_waker(&mut self, waiter: &WaiterHandle, waker: &Waker) {
        if let Some(slot) = self.state.scheduler.waker_slot(self.node, waiter) {
            let reusable_waker = match &mut self.wakers {
                Some(pending) => pending.to_drop.take_if(|previous| previous.will_wake(waker)),
                None => None,
            };
            *slot = Some(reusable_waker.unwrap_or_else(|| waker.clone()));
            self.has_stored_waker = true;
        }
    }

    #[inline(always)]
    fn drop_after_unlock(&mut self, waker: Option<Waker>) {
        if waker.is_some() {
            self.wakers.get_or_insert_default().to_drop = waker;
        }
    }

    /// Releases the offer of `waiter`, if it has one. The waiter retains its queue position.
    pub(super) fn release_offer(&mut self, waiter: &mut WaiterHandle, action: ExtendedOfferAction) {
        let waker = self.state.scheduler.release_offer(self.node, waiter, action);
        self.drop_after_unlock(waker);
    }

    /// Removes `waiter`, and refunds the tokens that it has accumulated.
    pub(super) fn cancel_waiter(&mut self, waiter: &mut WaiterHandle) {
        let waker = self.state.scheduler.cancel_waiter(self.node, waiter);
        self.drop_after_unlock(waker);
    }
}

/// Timers, and the work at unlock.
impl TreeGuard<'_> {
    /// Returns whether the timer of a waiting caller, which `is_callers_timer` identifies, is registered with the tree.
    ///
    /// If the caller is the inline waiter, no other timer is needed, so the others are unregistered.
    #[inline(always)]
    pub(super) fn has_timer(&mut self, is_callers_timer: impl Fn(&Timer) -> bool) -> bool {
        if self.state.scheduler.has_inline_waiter() {
            self.retain_timers(&is_callers_timer);
        }
        self.state.timers.has_timer(is_callers_timer)
    }

    /// Registers the current runtime's timer with the tree, unless it is registered already, and releases the lock.
    #[inline(always)]
    pub(super) fn register_runtime_timer(mut self) {
        let runtime = current_runtime_id();
        if !self.has_timer(|timer| timer.runtime == runtime && runtime.is_some()) {
            let Self { shared, node, .. } = self;
            // The lookup panics without a runtime or a time driver, so it must not run under the lock.
            drop(self);
            let timer = get_or_spawn_timer();
            TreeGuard::new(shared, node).add_timer(timer);
        }
    }

    pub(super) fn add_timer(&mut self, timer: Arc<Timer>) {
        self.state.timers.add_timer(timer);
    }

    #[inline(always)]
    pub(super) fn retain_timers(&mut self, should_retain: impl Fn(&Timer) -> bool) {
        let defer = |deferred| defer_until_unlock(&mut self.wakers, deferred);
        self.state.timers.retain(self.shared, &self.shared.clock, should_retain, defer);
    }

    /// Makes the timer wake the inline waiter, unless that wake is already scheduled.
    #[inline(never)]
    fn schedule_inline_wake(&mut self) {
        let shared = self.shared;
        let TreeState { scheduler, timers } = &mut *self.state;
        if !self.has_stored_waker && timers.has_direct_wake() {
            return;
        }
        // Cached tokens would let their threads overtake the waiter.
        invalidate_token_caches(shared, scheduler);
        let resolution = scheduler.timer_resolution();
        let uses_wall_clock = scheduler.uses_wall_clock();
        let Some((waker, at)) = scheduler.schedule_inline_wake() else { return };
        let deadline = TimerDeadline { at, resolution, uses_wall_clock };
        let defer = |deferred| defer_until_unlock(&mut self.wakers, deferred);
        if !timers.schedule_direct_wake(shared, &shared.clock, deadline, waker, defer) {
            // Its runtime has shut down, so it must register a timer again.
            wake_after_unlock(&mut self.wakers, scheduler.take_wakers());
        }
    }

    /// Makes the offers that are due, and sets the timers to the next deadline.
    #[inline(never)]
    fn dispatch_waiters(&mut self) {
        let shared = self.shared;
        let TreeState { scheduler, timers } = &mut *self.state;
        let wakers = &mut self.wakers;
        // Cached tokens would let their threads overtake a waiter, or pass while the root is in debt.
        if shared.filled_caches().is_some()
            && (!scheduler.is_idle() || scheduler.node(NodeId::ROOT).unheld_tokens(scheduler.now()) < 0)
        {
            invalidate_token_caches(shared, scheduler);
        }
        let at = scheduler.flush_wakers(|woken| wake_after_unlock(wakers, woken.drain(..)));
        let deadline = TimerDeadline {
            at,
            resolution: scheduler.timer_resolution(),
            uses_wall_clock: scheduler.uses_wall_clock(),
        };
        if !timers
            .set_deadline(shared, &shared.clock, deadline, |deferred| defer_until_unlock(wakers, deferred))
        {
            // A runtime has shut down, so every waiter must register a timer again.
            wake_after_unlock(wakers, scheduler.take_wakers());
        }
    }

    /// If no waiter is queued, fills the token cache of a hot thread and enables the atomic bucket.
    #[inline(never)]
    fn enable_fast_paths(&mut self) {
        let shared = self.shared;
        let scheduler = &mut self.state.scheduler;
        if !scheduler.is_idle() {
            return;
        }
        let now = scheduler.now();
        let lease_deadline = scheduler.lease_deadline();
        if let Some(request_tokens) = self.hot_request_tokens {
            if shared.is_caching_enabled() {
                let caches = shared.token_caches.get_or_init(Box::default);
                caches.fill_local_cache(scheduler.root_mut(), request_tokens, now);
            }
        }
        shared.atomic_bucket.enable(scheduler.root_mut(), lease_deadline, now);
    }
}

impl Drop for TreeGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let TreeState { scheduler, timers } = &mut *self.state;
        if scheduler.needs_wall_clock_offset() {
            scheduler.set_wall_clock_offset(self.shared.clock.wall_clock_offset(scheduler.now()));
        }
        self.shared.observe_time(scheduler.now());
        if scheduler.has_inline_waiter() {
            self.schedule_inline_wake();
            // The fast paths stay disabled while there is a waiter.
            return;
        }
        timers.forget_due_wakes(scheduler.now());
        let is_flushed =
            scheduler.flushed_deadline().is_some_and(|deadline| timers.is_deadline_set(deadline));
        if !is_flushed || self.shared.filled_caches().is_some() {
            self.dispatch_waiters();
        }
        let scheduler = &self.state.scheduler;
        if self.node == NodeId::ROOT
            && scheduler.node(NodeId::ROOT).meter.supports_wrapping_tat(scheduler.now())
        {
            self.enable_fast_paths();
        }
    }
}

impl TimerTarget for LimiterShared {
    fn fire(self: Arc<Self>, timer: &Timer) {
        let mut guard = TreeGuard::new(&self, NodeId::ROOT);
        guard.state.timers.record_fired(timer);
        let lag = guard.state.timers.compute_max_lag(&self.clock, guard.state.scheduler.now());
        guard.state.scheduler.set_runtime_lag(lag);
        guard.state.scheduler.handle_timer();
    }
}
