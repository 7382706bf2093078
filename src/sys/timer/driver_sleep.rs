//! The sleep of a driver task. It uses Tokio's timer, and a high-resolution timer where Tokio's is too coarse.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use super::high_resolution::HighResolutionTimer;
use super::shared_timer::NextDeadlines;
use crate::sys::clock::{Clock, HAS_PAUSABLE_CLOCK};
use crate::time::{NEVER, Nanos, TICK};

/// One year. Tokio's timing wheel spans about two years, so a longer wait consists of several sleeps.
const MAX_SLEEP_DURATION: Nanos = 365 * 86_400 * 1_000 * TICK;

/// A wakeup counts as late if it is at least this long after its deadline.
const LATE_WAKEUP_THRESHOLD: Nanos = 5 * TICK;

/// Tokio's timer is limited by the system's timer tick, which is assumed coarse after this many consecutive late wakeups.
const MAX_LATE_WAKEUPS: u8 = 3;

/// How long Tokio's timer is then bypassed. It is retried afterwards, since the cause may have been a busy machine.
const COARSE_TIMER_DURATION: Nanos = 10_000 * TICK;

/// The minimum delay of a reset. Tokio would fire an elapsed deadline at once, and so wake the task on the calling thread.
const MIN_RESET_DELAY: Nanos = 10_000;

pub(super) struct DriverSleep {
    clock: Clock,
    /// The waker of the driver task. `None` before its first sleep and after it is dropped.
    task_waker: Option<Waker>,
    tokio_sleep: Pin<Box<Option<Sleep>>>,
    /// The deadline for which only Tokio's timer is responsible, or [`NEVER`]. Lateness is measured against it.
    expected_wakeup_at: Nanos,
    /// The number of consecutive late wakeups.
    late_wakeup_count: u8,
    /// Until this time Tokio's timer is considered coarse, and all deadlines use the high-resolution timer.
    coarse_timer_deadline: Nanos,
    /// Started on first use.
    high_resolution_timer: Option<HighResolutionTimer>,
}

impl DriverSleep {
    pub(super) fn new(clock: Clock) -> Self {
        Self {
            clock,
            task_waker: None,
            tokio_sleep: Box::pin(None),
            expected_wakeup_at: NEVER,
            late_wakeup_count: 0,
            // The timer tick of Windows is 15.6 ms.
            coarse_timer_deadline: if cfg!(windows) { NEVER } else { 0 },
            high_resolution_timer: None,
        }
    }

    pub(super) fn task_waker(&self) -> Option<&Waker> {
        self.task_waker.as_ref()
    }

    /// Measures the lateness of Tokio's timer. Call this at the start of each poll of the driver task.
    pub(super) fn record_wakeup(&mut self) {
        let now = self.clock.now();
        let expected_wakeup_at = self.expected_wakeup_at;
        self.expected_wakeup_at = NEVER;
        let Some(lateness) = now.checked_sub(expected_wakeup_at) else { return };
        if lateness >= LATE_WAKEUP_THRESHOLD && !self.clock.is_paused() {
            self.late_wakeup_count += 1;
        } else {
            self.late_wakeup_count = 0;
        }
        if self.late_wakeup_count == MAX_LATE_WAKEUPS {
            self.late_wakeup_count = 0;
            self.coarse_timer_deadline = now + COARSE_TIMER_DURATION;
        }
    }

    /// Schedules the task to be woken at each of `deadlines`. Returns `Ready` if Tokio's sleep has already elapsed.
    ///
    /// If `is_resettable`, Tokio's sleep stays registered even without a deadline, so that [`reset`](Self::reset) works.
    /// That would auto-advance a paused clock, but only a current-thread runtime can be paused.
    pub(super) fn poll_until(
        &mut self,
        deadlines: NextDeadlines,
        is_resettable: bool,
        cx: &mut Context<'_>,
    ) -> Poll<()> {
        let now = self.clock.now();
        self.task_waker.get_or_insert_with(|| cx.waker().clone());
        let tokio_deadline = self.assign_deadlines(deadlines, now);
        if tokio_deadline == NEVER && !is_resettable {
            self.tokio_sleep.set(None);
            return Poll::Pending;
        }
        let wakeup_at = self.to_tokio_instant(tokio_deadline, now);
        match self.tokio_sleep.as_mut().as_pin_mut() {
            Some(sleep) => sleep.reset(wakeup_at),
            None => self.tokio_sleep.set(Some(tokio::time::sleep_until(wakeup_at))),
        }
        self.tokio_sleep.as_mut().as_pin_mut().map_or(Poll::Pending, |sleep| sleep.poll(cx))
    }

    /// Changes the deadlines of a resettable sleep, from any thread, without waking the task.
    pub(super) fn reset(&mut self, deadlines: NextDeadlines) {
        let now = self.clock.now();
        let tokio_deadline = self.assign_deadlines(deadlines, now);
        let wakeup_at = self.to_tokio_instant(tokio_deadline.max(now + MIN_RESET_DELAY), now);
        if let Some(sleep) = self.tokio_sleep.as_mut().as_pin_mut() {
            sleep.reset(wakeup_at);
        }
    }

    /// Releases Tokio's sleep and the high-resolution timer. A later [`reset`](Self::reset) does nothing.
    pub(super) fn close(&mut self) {
        self.task_waker = None;
        self.high_resolution_timer = None;
        self.tokio_sleep.set(None);
    }

    fn to_tokio_instant(&self, deadline: Nanos, now: Nanos) -> Instant {
        self.clock.to_instant(deadline.min(now.saturating_add(MAX_SLEEP_DURATION)))
    }

    /// Sets the high-resolution timer for the `deadlines` that need it, and returns the deadline for Tokio's timer.
    fn assign_deadlines(&mut self, deadlines: NextDeadlines, now: Nanos) -> Nanos {
        let Some(task_waker) = &self.task_waker else { return NEVER };
        let mut tokio_deadline = deadlines.tick;
        let mut high_resolution_deadline = deadlines.high_resolution;
        if now < self.coarse_timer_deadline && tokio_deadline != NEVER {
            // Round up to a whole tick, so that one wakeup still serves many limiters.
            let rounded_deadline = tokio_deadline.saturating_add(TICK - 1) / TICK * TICK;
            high_resolution_deadline = high_resolution_deadline.min(rounded_deadline);
            tokio_deadline = NEVER;
        }

        let high_resolution_delay = if high_resolution_deadline != NEVER && !self.clock.is_paused() {
            Some(Duration::from_nanos(high_resolution_deadline.saturating_sub(now).min(MAX_SLEEP_DURATION)))
        } else {
            None
        };
        if high_resolution_delay.is_some() && self.high_resolution_timer.is_none() {
            self.high_resolution_timer = HighResolutionTimer::spawn().ok();
        }
        if let Some(timer) = &self.high_resolution_timer {
            timer.schedule_wake(high_resolution_delay, task_waker);
        }

        self.expected_wakeup_at = tokio_deadline;
        // Tokio's timer covers both deadlines if there is no high-resolution timer. It also does if the clock can be
        // paused during the sleep, because a paused clock auto-advances only to Tokio's own deadlines.
        if HAS_PAUSABLE_CLOCK || self.high_resolution_timer.is_none() {
            tokio_deadline = deadlines.earliest();
        }
        tokio_deadline
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn high_resolution_timer_starts_after_three_late_wakeups() {
        let clock = Clock::new();
        let cx = &mut Context::from_waker(Waker::noop());
        let mut sleep = DriverSleep { coarse_timer_deadline: 0, ..DriverSleep::new(clock.clone()) };
        for iteration in 0..4 {
            _ = sleep.poll_until(
                NextDeadlines { tick: clock.now() + TICK, high_resolution: NEVER },
                false,
                cx,
            );
            assert_eq!(sleep.high_resolution_timer.is_some(), iteration == 3);
            std::thread::sleep(Duration::from_micros(15_600));
            sleep.record_wakeup();
        }
    }
}
