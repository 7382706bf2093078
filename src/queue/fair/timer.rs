//! The timer of a queue: one entry in the timer of each runtime that uses the queue, since any of them may stall.
//!
//! A key queue waits on its limiter with the timer of the runtime that last polled it. If that runtime stalls, the
//! workers of the others must poll the key queue again. So while several runtimes use a queue that has items, each of
//! their entries fires periodically, and one that is overdue reveals a stall.

use std::sync::Arc;
use std::task::Waker;

use tokio::runtime::Id as RuntimeId;

use crate::sys::{Clock, DeferredWaker, Timer, TimerDeadline, TimerRegistrations, TimerTarget, WakeList};
use crate::time::{NEVER, Nanos, TICK};

/// The interval between checks for a stalled runtime, and the lateness at which a runtime counts as stalled.
pub(super) const STALL_CHECK_INTERVAL: Nanos = 50 * TICK;

pub(super) struct QueueTimer {
    pub(super) clock: Clock,
    runtimes: Vec<RuntimeEntry>,
}

struct RuntimeEntry {
    runtime: RuntimeId,
    /// `None` until a task on the runtime has looked up its timer, which fails if it has no time driver.
    target: Option<RegisteredTarget>,
    /// When the runtime is due to run the callback, or that task. It is never postponed, because a spurious timer event
    /// costs less than an update per item.
    deadline: Nanos,
    is_stalled: bool,
}

struct RegisteredTarget {
    callback: Arc<TimerCallback>,
    registrations: TimerRegistrations,
}

struct TimerCallback(Box<dyn Fn(&Timer) + Send + Sync>);

impl TimerTarget for TimerCallback {
    fn fire(self: Arc<Self>, timer: &Timer) {
        self.0(timer);
    }
}

impl QueueTimer {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, runtimes: Vec::new() }
    }

    fn find_entry(&mut self, runtime: RuntimeId) -> Option<&mut RuntimeEntry> {
        self.runtimes.iter_mut().find(|entry| entry.runtime == runtime)
    }

    /// Returns `true` if a runtime is expected to run the callback at a deadline.
    #[inline]
    pub(super) fn can_fire(&self) -> bool {
        self.runtimes.iter().any(|entry| entry.target.is_some() && !entry.is_stalled)
    }

    /// Returns `true` if more than one runtime uses the queue and is not known to have stalled.
    #[inline]
    pub(super) fn has_several_runtimes(&self) -> bool {
        self.runtimes.len() > 1 && self.runtimes.iter().filter(|entry| !entry.is_stalled).count() > 1
    }

    /// Records that `runtime` uses the queue at `now`. Returns `true` if it is new, in which case the caller must arrange
    /// a call to [`register_timer`](Self::register_timer) or [`remove_runtime`](Self::remove_runtime).
    #[inline]
    pub(super) fn record_runtime(&mut self, runtime: RuntimeId, now: Nanos) -> bool {
        if let Some(entry) = self.find_entry(runtime) {
            entry.is_stalled = false;
            return false;
        }
        self.runtimes.push(RuntimeEntry { runtime, target: None, deadline: now, is_stalled: false });
        true
    }

    pub(super) fn remove_runtime(&mut self, runtime: RuntimeId) {
        self.runtimes.retain(|entry| entry.runtime != runtime);
    }

    /// Makes `timer`, which belongs to `runtime`, run `callback` at the deadlines that are scheduled from now on.
    pub(super) fn register_timer(
        &mut self,
        runtime: RuntimeId,
        timer: Arc<Timer>,
        callback: impl Fn(&Timer) + Send + Sync + 'static,
    ) {
        let Some(entry) = self.find_entry(runtime) else { return };
        let mut registrations = TimerRegistrations::default();
        registrations.add_timer(timer);
        let target =
            RegisteredTarget { callback: Arc::new(TimerCallback(Box::new(callback))), registrations };
        *entry = RuntimeEntry { runtime, target: Some(target), deadline: NEVER, is_stalled: false };
    }

    /// Records that `timer` has fired, so that the next call to [`schedule_by`](Self::schedule_by) sets its deadline.
    pub(super) fn record_fired(&mut self, timer: &Timer) {
        let Some(entry) = timer.runtime.and_then(|runtime| self.find_entry(runtime)) else { return };
        entry.deadline = NEVER;
        entry.is_stalled = false;
        if let Some(target) = &mut entry.target {
            target.registrations.record_fired(timer);
        }
    }

    /// Marks the runtimes that are overdue at `now` as stalled. Returns `true` if any was not marked already.
    pub(super) fn detect_stalls(&mut self, now: Nanos) -> bool {
        let mut has_new_stall = false;
        for entry in &mut self.runtimes {
            if !entry.is_stalled && entry.deadline.saturating_add(STALL_CHECK_INTERVAL) <= now {
                entry.is_stalled = true;
                has_new_stall = true;
            }
        }
        has_new_stall
    }

    /// Schedules the callback to run no later than `deadline`. `wakers` receives the timer drivers to wake.
    ///
    /// Returns `false` if a runtime has shut down. That runtime is removed.
    #[inline]
    pub(super) fn schedule_by(&mut self, deadline: Nanos, wakers: &mut impl Extend<Waker>) -> bool {
        self.runtimes.iter().all(|entry| entry.deadline <= deadline)
            || self.set_deadlines(deadline, |entry_deadline| deadline < entry_deadline, wakers)
    }

    /// Sets `deadline` for each runtime whose current deadline satisfies `should_replace`.
    #[inline(never)]
    fn set_deadlines(
        &mut self,
        deadline: Nanos,
        should_replace: impl Fn(Nanos) -> bool,
        wakers: &mut impl Extend<Waker>,
    ) -> bool {
        let runtime_count = self.runtimes.len();
        self.runtimes.retain_mut(|entry| {
            let Some(target) = entry.target.as_mut().filter(|_| should_replace(entry.deadline)) else {
                return true;
            };
            entry.deadline = deadline;
            let defer = |deferred| match deferred {
                DeferredWaker::Wake(waker) => wakers.extend([waker]),
                DeferredWaker::Drop(_) => unreachable!("a queue schedules no direct wake"),
            };
            target.registrations.set_deadline(
                &target.callback,
                &self.clock,
                TimerDeadline::new(deadline),
                defer,
            )
        });
        self.runtimes.len() == runtime_count
    }
}

impl Drop for QueueTimer {
    /// Removes the timers' entries, which would otherwise keep the queue's allocation until their deadlines.
    fn drop(&mut self) {
        let mut driver_wakers: WakeList = WakeList::default();
        self.set_deadlines(NEVER, |entry_deadline| entry_deadline != NEVER, &mut driver_wakers);
    }
}
