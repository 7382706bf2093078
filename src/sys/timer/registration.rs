//! The registrations of one target, a limiter tree or a queue, with the timers of its waiters.
//!
//! The deadline is set in the timer of every runtime that has a waiter, since any runtime may stall or shut down.
//! Among the timers of parked threads, it is set only in the first. A tree's only waiter is woken by its own timer
//! directly, without firing the target.

use std::sync::Arc;
use std::task::Waker;

use smallvec::SmallVec;

use super::primitives::{Clock, RuntimeId};
use super::shared_timer::{Timer, TimerAction, TimerClosed, TimerDeadline, TimerTarget};
use crate::deadline_queue::DeadlineKey;
use crate::time::{NEVER, Nanos};

/// A waker that the caller must wake or drop after it has released the target's lock.
pub(crate) enum DeferredWaker {
    Wake(Waker),
    Drop(Waker),
}

/// The result of [`TimerRegistrations::try_schedule_sole_wake`].
pub(crate) struct ScheduledWake {
    /// The timer's runtime.
    pub(crate) runtime: Option<RuntimeId>,
    /// To wake after the target's lock is released.
    pub(crate) driver_waker: Option<Waker>,
}

/// The timers with which a target is registered.
#[derive(Debug, Default)]
pub(crate) struct TimerRegistrations(SmallVec<[TimerRegistration; 1]>);

#[derive(Debug)]
struct TimerRegistration {
    timer: Arc<Timer>,
    key: DeadlineKey,
    /// The deadline that is set in `timer`, on the target's clock, or [`NEVER`] if there is none.
    deadline: Nanos,
    /// Whether the entry is a [`TimerAction::Wake`]. Its expiry is not reported, so `deadline` may have passed.
    is_direct_wake: bool,
}

impl TimerRegistration {
    /// Replaces the timer's entry for `target`. `deadline` is on `target_clock`.
    #[inline(always)]
    fn replace_entry<T>(
        &mut self,
        target: &Arc<T>,
        target_clock: &Clock,
        deadline: TimerDeadline,
        create_action: impl FnOnce() -> TimerAction,
        defer: &mut impl FnMut(DeferredWaker),
    ) -> Result<(), TimerClosed> {
        self.deadline = deadline.at;
        let deadline =
            TimerDeadline { at: self.timer.clock.convert_time(deadline.at, target_clock), ..deadline };
        let replacement =
            self.timer.replace_entry(&mut self.key, Arc::as_ptr(target).addr(), deadline, create_action)?;
        // A removed target is dropped here, which is safe under its lock, because `target` keeps it alive.
        if let Some(TimerAction::Wake(waker)) = replacement.removed_action {
            defer(DeferredWaker::Drop(waker));
        }
        if let Some(waker) = replacement.driver_waker {
            defer(DeferredWaker::Wake(waker));
        }
        Ok(())
    }

    /// Makes the timer fire `target` at `deadline`, or removes its entry if that is [`NEVER`].
    fn set_target_deadline(
        &mut self,
        target: &Arc<impl TimerTarget + 'static>,
        target_clock: &Clock,
        deadline: TimerDeadline,
        defer: &mut impl FnMut(DeferredWaker),
    ) -> Result<(), TimerClosed> {
        self.is_direct_wake = false;
        self.replace_entry(
            target,
            target_clock,
            deadline,
            || TimerAction::Fire(Arc::clone(target) as _),
            defer,
        )
    }

    /// Records that the entry has expired or is about to, and so must not be removed.
    #[inline]
    fn forget_entry(&mut self) {
        self.key = DeadlineKey::NONE;
        self.deadline = NEVER;
        self.is_direct_wake = false;
    }
}

impl TimerRegistrations {
    /// Returns `true` if any registered timer satisfies `predicate`.
    #[inline]
    pub(crate) fn has_timer(&self, predicate: impl Fn(&Timer) -> bool) -> bool {
        self.0.iter().any(|registration| predicate(&registration.timer))
    }

    /// The greatest [lag](Timer::read_lag) of the registered timers, or zero if there is only one. `now` is on
    /// `target_clock`.
    pub(crate) fn compute_max_lag(&self, target_clock: &Clock, now: Nanos) -> Nanos {
        if self.0.len() < 2 {
            return 0;
        }
        let timers = self.0.iter().map(|registration| &registration.timer);
        timers.map(|timer| timer.read_lag(timer.clock.convert_time(now, target_clock))).max().unwrap_or(0)
    }

    /// The runtime of the first registered timer, if it has one.
    #[inline(always)]
    pub(crate) fn first_runtime(&self) -> Option<RuntimeId> {
        self.0.first()?.timer.runtime
    }

    /// If the only registered timer has a direct wake that is due at `now`, leaves it to that timer and returns `true`.
    #[inline(always)]
    pub(crate) fn forget_sole_due_wake(&mut self, now: Nanos) -> bool {
        let [registration] = &mut self.0[..] else { return false };
        let is_due = registration.is_direct_wake && registration.deadline <= now;
        if is_due {
            registration.forget_entry();
        }
        is_due
    }

    /// Like [`schedule_direct_wake`](Self::schedule_direct_wake), if the only registered timer is open and has no entry
    /// for `target`. Otherwise returns `None`, and changes nothing.
    #[inline(always)]
    pub(crate) fn try_schedule_sole_wake<T>(
        &mut self,
        target: &Arc<T>,
        target_clock: &Clock,
        deadline: TimerDeadline,
        waker: &Waker,
    ) -> Option<ScheduledWake> {
        let [
            TimerRegistration {
                timer,
                key: key @ DeadlineKey::NONE,
                deadline: stored_deadline,
                is_direct_wake,
            },
        ] = &mut self.0[..]
        else {
            return None;
        };
        let timer_deadline =
            TimerDeadline { at: timer.clock.convert_time(deadline.at, target_clock), ..deadline };
        let insertion = timer.insert_wake(Arc::as_ptr(target).addr(), timer_deadline, waker).ok()?;
        *key = insertion.key;
        *stored_deadline = deadline.at;
        *is_direct_wake = true;
        Some(ScheduledWake { runtime: timer.runtime, driver_waker: insertion.driver_waker })
    }

    /// Registers `timer` with no deadline, unless it is already registered.
    pub(crate) fn add_timer(&mut self, timer: Arc<Timer>) {
        if !self.has_timer(|registered| std::ptr::eq(registered, &*timer)) {
            self.0.push(TimerRegistration {
                timer,
                key: DeadlineKey::NONE,
                deadline: NEVER,
                is_direct_wake: false,
            });
        }
    }

    /// Deregisters `target` from every timer for which `should_retain` returns `false`.
    #[inline]
    pub(crate) fn retain(
        &mut self,
        target: &Arc<impl TimerTarget + 'static>,
        target_clock: &Clock,
        should_retain: impl Fn(&Timer) -> bool,
        mut defer: impl FnMut(DeferredWaker),
    ) {
        if self.has_timer(|timer| !should_retain(timer)) {
            self.0.retain(|registration| {
                if should_retain(&registration.timer) {
                    return true;
                }
                // A closed timer has no entry to remove.
                _ = registration.set_target_deadline(
                    target,
                    target_clock,
                    TimerDeadline::new(NEVER),
                    &mut defer,
                );
                false
            });
            self.0.shrink_to_fit();
        }
    }

    /// Records that `timer` has fired the target, and so no longer has a deadline for it.
    #[inline]
    pub(crate) fn record_fired(&mut self, timer: &Timer) {
        for registration in &mut self.0 {
            // A direct wake may have been scheduled after the target's entry expired.
            if std::ptr::eq(&*registration.timer, timer) && !registration.is_direct_wake {
                registration.deadline = NEVER;
            }
        }
    }

    /// Schedules `target` to fire when `target_clock` reaches `deadline`, and cancels any direct wake.
    ///
    /// Returns `false` if any timer has closed. Such a timer is deregistered.
    #[inline]
    pub(crate) fn set_deadline(
        &mut self,
        target: &Arc<impl TimerTarget + 'static>,
        target_clock: &Clock,
        deadline: TimerDeadline,
        mut defer: impl FnMut(DeferredWaker),
    ) -> bool {
        let mut index = 0;
        let mut has_seen_thread_timer = false;
        let mut are_all_open = true;
        while let Some(registration) = self.0.get_mut(index) {
            let is_thread_timer = registration.timer.runtime.is_none();
            let is_redundant = is_thread_timer && has_seen_thread_timer;
            has_seen_thread_timer |= is_thread_timer;
            let is_changed = registration.deadline != deadline.at || registration.is_direct_wake;
            if !is_redundant
                && is_changed
                && registration.set_target_deadline(target, target_clock, deadline, &mut defer).is_err()
            {
                self.0.remove(index);
                are_all_open = false;
            } else {
                index += 1;
            }
        }
        are_all_open
    }

    /// Whether every registered timer is set to fire the target at `deadline`.
    #[inline]
    pub(crate) fn is_deadline_set(&self, deadline: Nanos) -> bool {
        self.0.iter().all(|registration| registration.deadline == deadline && !registration.is_direct_wake)
    }

    /// Whether a direct wake has been scheduled in every registered timer.
    #[inline]
    pub(crate) fn has_direct_wake(&self) -> bool {
        self.0.iter().all(|registration| registration.is_direct_wake)
    }

    /// Makes every timer wake `waker` when `target_clock` reaches `deadline`, in place of its entry for `target`.
    ///
    /// Returns `false` if any timer has closed. Such a timer is deregistered.
    #[inline(always)]
    pub(crate) fn schedule_direct_wake<T>(
        &mut self,
        target: &Arc<T>,
        target_clock: &Clock,
        deadline: TimerDeadline,
        waker: &Waker,
        mut defer: impl FnMut(DeferredWaker),
    ) -> bool {
        for (index, registration) in self.0.iter_mut().enumerate() {
            registration.is_direct_wake = true;
            let create_action = || TimerAction::Wake(waker.clone());
            if registration.replace_entry(target, target_clock, deadline, create_action, &mut defer).is_err()
            {
                self.0.remove(index);
                return false;
            }
        }
        true
    }

    /// Leaves each direct wake whose deadline is at or before `now` to its timer, without taking the timer's lock.
    ///
    /// The wake has usually happened. If not, it is at worst spurious, and a waiter may still depend on it.
    #[inline(always)]
    pub(crate) fn forget_due_wakes(&mut self, now: Nanos) {
        for registration in &mut self.0 {
            if registration.is_direct_wake && registration.deadline <= now {
                registration.forget_entry();
            }
        }
    }
}
