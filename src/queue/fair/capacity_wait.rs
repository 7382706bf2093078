//! The operations behind `wait_for_capacity`.

use std::hash::Hash;

use super::capacity_waiters::{CapacityRequest, CapacityStatus};
use super::state::QueueState;
use super::waiting_senders::SenderId;
use crate::queue::options::Occupancy;

impl<K: Hash + Eq + Clone, T> QueueState<K, T> {
    /// Registers a call that waits until `key` has capacity for `item_count` items. The caller must end it with
    /// [`end_capacity_wait`](Self::end_capacity_wait).
    pub(super) fn start_capacity_wait(&mut self, key: K, item_count: usize) -> SenderId {
        let queue_index = self.find_or_insert_queue(key);
        self.queues.slab[queue_index].sender_count += 1;
        let request = CapacityRequest { id: self.senders.allocate_id(queue_index), item_count };
        if item_count > 0 && !self.is_closed {
            self.capacity_waiters.insert(request);
            self.update_capacity_status(request);
        }
        request.id
    }

    pub(super) fn end_capacity_wait(&mut self, id: SenderId) {
        self.capacity_waiters.set_status(id, CapacityStatus::Available);
        self.queues.slab[id.queue_index].sender_count -= 1;
        self.queues.remove_if_unused(id.queue_index, self.now);
    }

    /// Completes the calls that have their capacity after a key queue has released some.
    pub(super) fn wake_capacity_waiters(&mut self, changed_queue_index: usize) {
        let mut start = SenderId { queue_index: changed_queue_index, sequence: 0 };
        while let Some(request) = self.capacity_waiters.find_request_from(start) {
            self.update_capacity_status(request);
            start.sequence = request.id.sequence + 1;
        }
        while let Some((request, previous_status)) = self.capacity_waiters.find_lowest_rank() {
            if self.update_capacity_status(request) == previous_status {
                break;
            }
        }
    }

    fn update_capacity_status(&mut self, request: CapacityRequest) -> CapacityStatus {
        let status = self.compute_capacity_status(request);
        self.deferred.wakers.extend(self.capacity_waiters.set_status(request.id, status));
        status
    }

    /// Checks whether the last of the requested items would be admitted after the others, if all have the mean cost.
    ///
    /// An empty key has nothing to release, so one item suffices for it.
    fn compute_capacity_status(&self, request: CapacityRequest) -> CapacityStatus {
        let key_occupancy = self.queues.slab[request.id.queue_index].occupancy;
        let total_occupancy = self.queues.occupancy;
        if key_occupancy.item_count == 0 {
            let is_available =
                self.fits_total_capacity(key_occupancy, total_occupancy, total_occupancy.mean_cost());
            return if is_available {
                CapacityStatus::Available
            } else {
                CapacityStatus::QueueFull { rank: 0 }
            };
        }
        let cost = key_occupancy.mean_cost();
        let earlier_count = request.item_count - 1;
        let earlier_items =
            Occupancy { item_count: earlier_count, cost: cost.saturating_mul(earlier_count as u64) };
        let key_occupancy = key_occupancy.saturating_add(earlier_items);
        if !key_occupancy.has_capacity(cost, self.options.per_key) {
            CapacityStatus::KeyFull
        } else if self.fits_total_capacity(key_occupancy, total_occupancy.saturating_add(earlier_items), cost)
        {
            CapacityStatus::Available
        } else {
            CapacityStatus::QueueFull { rank: key_occupancy.item_count }
        }
    }
}
