//! A poll under a tree's lock, which skips the guard's work if the caller is in a steady state.
//!
//! [`TreeGuard`] synchronizes the lock-free paths, the lease and the wall clock, and collects wakers. The polls in
//! `scheduler::steady_state` need none of that, and it would double their cost.

use std::sync::Arc;
use std::task::{Poll, Waker};

use super::guard::TreeGuard;
use super::shared::{LimiterShared, TreeState};
use super::sys::{self, MutexGuard, RuntimeId, TimerDeadline, lock};
use crate::prefetch::{prefetch_next_task, prefetch_successor};
use crate::scheduler::{CallerPoll, Debit, NodeId, SteadyPoll};
use crate::sys::WakeList;
use crate::time::Nanos;

type StateGuard<'a> = MutexGuard<'a, TreeState>;

/// The bytes at the start of a `LimiterShared` that its inline waiter accesses.
const INLINE_WAIT_PREFIX_SIZE: usize = 368;

/// Polls a caller that waits on a Tokio runtime's timer.
#[inline(always)]
pub(super) fn poll_locked(
    shared: &Arc<LimiterShared>,
    mut poll: CallerPoll<'_>,
    waker: &Waker,
) -> Poll<Debit> {
    let now = shared.now();
    if poll.handle.is_pending() {
        prefetch_next_task(waker);
    }
    let mut state = lock(&shared.state);
    let node = poll.node;
    let TreeState { scheduler, timers } = &mut *state;
    let uses_lock_free_paths = || shared.atomic_bucket.is_enabled() || shared.filled_caches().is_some();
    match scheduler.poll_steady_state(&mut poll, || waker.clone(), uses_lock_free_paths, now) {
        // Rebuilding `poll` here keeps its fields in registers on the other paths.
        None => poll_with_guard(shared, state, CallerPoll { ..poll }, waker, now),
        Some(SteadyPoll::Decided { debit, needs_flush: true }) => {
            unlock_with_guard(shared, node, state, debit.is_none());
            debit.map_or(Poll::Pending, Poll::Ready)
        }
        Some(SteadyPoll::Decided { debit: Some(debit), .. }) => Poll::Ready(debit),
        Some(SteadyPoll::Decided { debit: None, .. }) => {
            let timer_runtime = timers.first_runtime();
            drop(state);
            ensure_timer(shared, node, timer_runtime);
            Poll::Pending
        }
        Some(SteadyPoll::Claimed(debit, previous_waker)) => {
            prefetch_successor(Arc::as_ptr(shared).addr(), INLINE_WAIT_PREFIX_SIZE);
            if timers.forget_sole_due_wake(now) {
                drop(state);
            } else {
                unlock_with_guard(shared, node, state, false);
            }
            drop(previous_waker);
            Poll::Ready(debit)
        }
        Some(SteadyPoll::WakeAt(at)) => {
            let resolution = scheduler.node(NodeId::ROOT).timer_resolution();
            let deadline = TimerDeadline { at, resolution, uses_wall_clock: false };
            let Some(scheduled) = timers.try_schedule_sole_wake(shared, &shared.clock, deadline, waker)
            else {
                unlock_with_guard(shared, node, state, true);
                return Poll::Pending;
            };
            drop(state);
            if let Some(driver_waker) = scheduled.driver_waker {
                <WakeList>::default().push(driver_waker);
            }
            ensure_timer(shared, node, scheduled.runtime);
            Poll::Pending
        }
    }
}

#[inline(never)]
fn poll_with_guard<'a>(
    shared: &'a Arc<LimiterShared>,
    state: StateGuard<'a>,
    poll: CallerPoll<'_>,
    waker: &Waker,
    now: Nanos,
) -> Poll<Debit> {
    let mut guard = TreeGuard::from_locked(shared, poll.node, state, now);
    let Some(debit) = guard.acquire_or_enqueue(poll.kind, poll.handle, poll.request, waker) else {
        guard.register_runtime_timer();
        return Poll::Pending;
    };
    Poll::Ready(debit)
}

/// Does the guard's work at unlock. If `is_pending`, also registers the current runtime's timer.
#[inline(never)]
fn unlock_with_guard<'a>(
    shared: &'a Arc<LimiterShared>,
    node: NodeId,
    state: StateGuard<'a>,
    is_pending: bool,
) {
    let now = state.scheduler.now();
    let guard = TreeGuard::from_locked(shared, node, state, now);
    if is_pending {
        guard.register_runtime_timer();
    }
}

/// Registers the current runtime's timer, unless that runtime is `timer_runtime`. The lock must not be held.
#[inline(always)]
fn ensure_timer(shared: &Arc<LimiterShared>, node: NodeId, timer_runtime: Option<RuntimeId>) {
    if timer_runtime.is_none() || sys::current_runtime_id() != timer_runtime {
        unlock_with_guard(shared, node, lock(&shared.state), true);
    }
}
