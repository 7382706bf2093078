//! When workers are woken, and when the queue's timer fires.
//!
//! New work wakes one idle worker. That worker may be unresponsive, so if no worker has polled a tick later, the timer
//! wakes more, and multiplies their number at each further tick.

use super::state::{QueueState, WAKE_BATCH_SIZE};
use super::timer::STALL_CHECK_INTERVAL;
use crate::sys::current_runtime_id;
use crate::time::{NEVER, Nanos, TICK};

/// A timer event costs about as much as waking [`WAKE_BATCH_SIZE`] workers this often during its tick.
const FREQUENT_WORK_INTERVAL: Nanos = TICK / 8;

impl<K, T> QueueState<K, T> {
    /// Wakes a worker for a key queue that is scheduled.
    #[inline]
    pub(super) fn notify_workers(&mut self) {
        match self.workers.idle_count() {
            0 => {}
            1 => self.wake_workers(1),
            _ => self.notify_one_of_several_workers(),
        }
    }

    /// Wakes one worker and sets the deadline for more, or wakes all if the timer is unusable or would cost more.
    fn notify_one_of_several_workers(&mut self) {
        // `self.now` is stale when a waker or a permit calls this.
        let now = self.timer.clock.now();
        let is_frequent = now < self.wakeups.last_notified_at + FREQUENT_WORK_INTERVAL;
        self.wakeups.last_notified_at = now;
        let is_timer_cheaper = is_frequent || self.workers.idle_count() > WAKE_BATCH_SIZE;
        if !is_timer_cheaper || self.wakeups.has_worker_outside_runtime || !self.timer.can_fire() {
            return self.wake_all_workers();
        }
        self.wake_workers(1);
        if self.wakeups.retry_deadline == NEVER {
            self.wakeups.retry_deadline = now + TICK;
            self.wakeups.retry_worker_count = WAKE_BATCH_SIZE;
        }
    }

    /// Wakes more workers if none has polled by the deadline, and work remains.
    pub(super) fn retry_wake_if_due(&mut self) {
        if self.wakeups.retry_deadline > self.now {
            return;
        }
        self.wakeups.retry_deadline = NEVER;
        if self.queues.has_scheduled_queue() && self.workers.idle_count() > 0 {
            let worker_count = self.wakeups.retry_worker_count;
            self.wake_workers(worker_count);
            self.wakeups.retry_deadline = self.now + TICK;
            self.wakeups.retry_worker_count = worker_count.saturating_mul(WAKE_BATCH_SIZE);
        }
    }

    #[inline]
    fn wake_workers(&mut self, max_count: usize) {
        for waker in std::iter::from_fn(|| self.workers.pop_waker()).take(max_count) {
            self.deferred.wakers.push(waker);
        }
    }

    #[inline]
    pub(super) fn wake_all_workers(&mut self) {
        self.wake_workers(usize::MAX);
    }

    /// Closes the queue to new items, and wakes every waiting call.
    pub(super) fn close(&mut self) {
        self.is_closed = true;
        self.wake_all_workers();
        self.deferred.wakers.extend(self.senders.wait_queue.values().map(|sender| sender.waker.clone()));
        self.deferred.wakers.extend(self.capacity_waiters.take_wakers());
    }

    /// Makes the current runtime drive the queue's timer too. Returns `false` outside a runtime.
    #[inline]
    pub(super) fn record_current_runtime(&mut self) -> bool {
        let Some(runtime) = current_runtime_id() else { return false };
        if self.timer.record_runtime(runtime, self.now) {
            self.deferred.new_runtime = Some(runtime);
        }
        true
    }

    /// Schedules the timer for the earliest deadline: of a wake, an item, a send permit or a check for stalls.
    #[inline]
    pub(super) fn schedule_timer(&mut self) {
        let item_deadline = self.queues.next_expiry().map_or(NEVER, |expiry| expiry.deadline);
        let permit_deadline = self.senders.next_permit_deadline().unwrap_or(NEVER);
        let mut deadline = self.wakeups.retry_deadline.min(item_deadline).min(permit_deadline);
        if self.timer.has_several_runtimes() && self.queues.item_count > 0 {
            deadline = deadline.min(self.now + STALL_CHECK_INTERVAL);
        }
        if deadline != NEVER {
            self.schedule_timer_by(deadline);
        }
    }

    #[inline]
    pub(super) fn schedule_timer_by(&mut self, deadline: Nanos) {
        if !self.timer.schedule_by(deadline, &mut self.deferred.wakers) {
            // A runtime has shut down, and it may have been the only one that could retry a wake.
            self.wake_all_workers();
        }
    }
}
