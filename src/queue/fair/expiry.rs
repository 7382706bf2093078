//! The effects of elapsed time: expiry of items and send permits, and the events of the queue's timer.

use std::hash::Hash;

use super::state::QueueState;
use super::timer::STALL_CHECK_INTERVAL;
use crate::queue::dropped::DropCause;
use crate::sys::Timer;
use crate::time::Nanos;

impl<K: Hash + Eq + Clone, T> QueueState<K, T> {
    /// Advances the queue's time to `now`, unless it is already later, and expires the items and permits that are due.
    #[inline]
    pub(super) fn advance_time(&mut self, now: Nanos) {
        self.now = self.now.max(now);
        if self.queues.next_expiry().is_some() || self.senders.next_permit_deadline().is_some() {
            self.expire_items_and_permits();
        }
    }

    #[inline(never)]
    fn expire_items_and_permits(&mut self) {
        while let Some(expiry) = self.queues.next_expiry().filter(|expiry| expiry.deadline <= self.now) {
            self.discard_front_item(expiry.queue_index, DropCause::Expired);
            self.stats.expired += 1;
            self.handle_capacity_change(expiry.queue_index);
        }
        while let Some(sender) = self.senders.pop_expired_deadline(self.now) {
            let had_permit = self.revoke_permit(sender);
            if had_permit {
                self.handle_capacity_change(sender.queue_index);
            }
        }
    }

    pub(super) fn handle_timer_event(&mut self, timer: &Timer) {
        self.timer.record_fired(timer);
        self.retry_wake_if_due();
        if self.timer.detect_stalls(self.now) {
            self.reschedule_all_queues();
        }
    }

    /// Call this after a runtime's timer has been registered.
    pub(super) fn handle_new_runtime(&mut self) {
        if self.timer.has_several_runtimes() {
            // An earlier runtime may have stalled already. Setting a deadline also removes those that have shut down.
            self.reschedule_all_queues();
            self.schedule_timer_by(self.now + STALL_CHECK_INTERVAL);
        }
    }

    /// Makes the workers poll every key queue again, which registers their runtimes' timers with its limiter.
    fn reschedule_all_queues(&mut self) {
        for queue_index in 0..self.queues.slab.capacity() {
            self.queues.try_reschedule(queue_index);
        }
        if self.queues.has_scheduled_queue() {
            self.notify_workers();
        }
    }
}
