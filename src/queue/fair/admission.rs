//! Admission: whether an item may be enqueued, and which waiting sender receives capacity that becomes free.

use std::hash::Hash;

use super::overtakers::OvertakingItem;
use super::state::QueueState;
use super::threshold::is_below_threshold;
use super::waiting_senders::{PermitCandidate, SenderId};
use crate::queue::options::{CapacitySharing, Occupancy};

impl<K: Hash + Eq + Clone, T> QueueState<K, T> {
    /// Claims capacity for a new item of `cost`, unless there is none or a waiting sender has precedence.
    #[inline]
    pub(super) fn try_claim_capacity(&mut self, queue_index: usize, cost: u64) -> bool {
        let queue = &self.queues.slab[queue_index];
        let has_sender_ahead = queue.sender_count > 0 && self.senders.first_request(queue_index).is_some();
        let is_admitted = !has_sender_ahead
            && queue.occupancy.has_capacity(cost, self.options.per_key)
            && self.has_total_capacity(queue_index, cost);
        if is_admitted {
            self.claim_capacity(queue_index, cost);
        }
        is_admitted
    }

    /// Returns `true` if the total capacity admits an item of `cost`, given these occupancies.
    #[inline]
    pub(super) fn fits_total_capacity(
        &self,
        key_occupancy: Occupancy,
        total_occupancy: Occupancy,
        cost: u64,
    ) -> bool {
        match self.options.sharing {
            CapacitySharing::DynamicThreshold => {
                is_below_threshold(key_occupancy, total_occupancy, self.options.total, cost)
            }
            CapacitySharing::Complete | CapacitySharing::DropOldest => {
                total_occupancy.has_capacity(cost, self.options.total)
            }
        }
    }

    /// Returns `true` if the total capacity admits an item of `cost`, and the item may overtake the waiting senders.
    #[inline]
    fn has_total_capacity(&self, queue_index: usize, cost: u64) -> bool {
        self.fits_total_capacity(self.queues.slab[queue_index].occupancy, self.queues.occupancy, cost)
            && self.can_overtake_senders(queue_index, cost)
    }

    /// Returns `true` if a waiting sender may use the dynamic threshold's headroom for an item of `cost`.
    ///
    /// It may until the first worker polls. Otherwise a program that fills the queue before it starts its workers would
    /// deadlock.
    pub(super) fn can_use_headroom(&self, queue_index: usize, cost: u64) -> bool {
        self.dequeue_count == 0
            && !self.workers.has_ever_waited()
            && self.queues.slab[queue_index].occupancy.has_capacity(cost, self.options.per_key)
            && self.queues.occupancy.has_capacity(cost, self.options.total)
            && self.can_overtake_senders(queue_index, cost)
    }

    #[inline]
    fn can_overtake_senders(&self, queue_index: usize, cost: u64) -> bool {
        !self.senders.is_overtaken_by(queue_index)
            || self.overtakers.admits(self.describe_item(queue_index, cost), self.options.total.cost)
    }

    fn describe_item(&self, queue_index: usize, cost: u64) -> OvertakingItem {
        OvertakingItem { queue_index, key_occupancy: self.queues.slab[queue_index].occupancy, cost }
    }

    #[inline]
    fn claim_capacity(&mut self, queue_index: usize, cost: u64) {
        if self.senders.is_overtaken_by(queue_index) {
            self.overtakers.record_item(self.describe_item(queue_index, cost), self.options.total.cost);
        }
        self.queues.claim_capacity(queue_index, cost);
    }

    /// Removes the permit of `sender` and releases its capacity. Returns `false` if it had no permit.
    pub(super) fn revoke_permit(&mut self, sender: SenderId) -> bool {
        let Some(cost) = self.senders.remove_permit(sender) else { return false };
        self.queues.release_capacity(sender.queue_index, cost);
        true
    }

    /// Grants permits to queued senders and wakes them, while there is capacity.
    pub(super) fn grant_permits(&mut self, changed_queue_index: usize) {
        self.update_candidate(changed_queue_index);
        while let Some(candidate) = self.find_grantable_candidate(changed_queue_index) {
            self.claim_capacity(candidate.queue_index, candidate.request_cost);
            self.deferred.wakers.extend(self.senders.grant_permit(candidate, self.now));
            self.update_candidate(candidate.queue_index);
        }
    }

    /// Returns a candidate that the total capacity admits. The shortest key queue is preferred, so that a backlogged
    /// key cannot deprive another of its share.
    ///
    /// The other two choices keep a large item that does not fit from blocking the senders behind it.
    fn find_grantable_candidate(&self, changed_queue_index: usize) -> Option<PermitCandidate> {
        let changed_candidate = self.queues.slab[changed_queue_index].permit_candidate.as_deref().copied();
        [self.senders.shortest_candidate(), self.senders.cheapest_empty_candidate(), changed_candidate]
            .into_iter()
            .flatten()
            .find(|&PermitCandidate { queue_index, request_cost, .. }| {
                self.has_total_capacity(queue_index, request_cost)
                    || self.can_use_headroom(queue_index, request_cost)
            })
    }

    /// Recomputes the [`PermitCandidate`] of a key queue, and its part in `overtakers`.
    fn update_candidate(&mut self, queue_index: usize) {
        let queue = &mut self.queues.slab[queue_index];
        if let Some(previous) = queue.permit_candidate.take() {
            self.senders.remove_candidate(*previous);
        }
        let request = self.senders.first_request(queue_index);
        if let Some(request) =
            request.filter(|request| queue.occupancy.has_capacity(request.cost, self.options.per_key))
        {
            let candidate = PermitCandidate::new(request, queue.occupancy);
            queue.permit_candidate = Some(Box::new(candidate));
            self.senders.insert_candidate(candidate);
        }
        self.overtakers.record_queue_cost(queue_index, queue.occupancy.cost);
        let overtaken_sequence = self.senders.earliest_empty_candidate().map(|candidate| candidate.sequence);
        self.overtakers.update_round(overtaken_sequence, self.queues.occupancy.cost);
    }
}
