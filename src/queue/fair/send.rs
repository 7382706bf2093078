//! Enqueueing: the operations behind `send` and `try_send`.

use std::hash::Hash;
use std::task::{Poll, Waker};

use super::key_queue::QueuedItem;
use super::state::QueueState;
use super::waiting_senders::{QueuedSender, SenderId};
use crate::queue::dropped::DropCause;
use crate::queue::options::{CapacitySharing, QueueOptions};
use crate::queue::rejected::{Rejected, RejectedKind};
use crate::time::{NEVER, Nanos, TICK};

/// The upper bound on a retry delay that is estimated from the workers' throughput, which predicts little beyond it.
const MAX_ESTIMATED_DELAY: Nanos = 1_000 * TICK;

/// The reason why [`QueueState::try_enqueue`] returned an item.
pub(super) enum EnqueueError<T> {
    /// The item must wait for capacity. The key queue may be new, so the caller must add a sender to it or call
    /// [`QueueState::record_full_rejection`].
    Full { item: T, queue_index: usize },
    /// The item can never be enqueued.
    Permanent { item: T, kind: RejectedKind },
}

/// An item that must wait for capacity, and the ID with which its sender polls.
pub(super) struct PendingSend<T> {
    pub(super) item: T,
    pub(super) sender: SenderId,
    /// Whether the item would be admitted only because no worker has polled yet.
    pub(super) needs_headroom: bool,
}

impl<K: Hash + Eq + Clone, T> QueueState<K, T> {
    /// Enqueues `item` if there is capacity for `cost` and no waiting sender has precedence.
    #[inline]
    pub(super) fn try_enqueue(&mut self, key: K, item: T, cost: u64) -> Result<(), EnqueueError<T>> {
        let QueueOptions { per_key, total, sharing, .. } = self.options;
        if self.is_closed {
            return Err(EnqueueError::Permanent { item, kind: RejectedKind::Closed });
        }
        if cost > per_key.cost.min(total.cost) {
            self.stats.rejected += 1;
            return Err(EnqueueError::Permanent { item, kind: RejectedKind::TooLarge });
        }
        let queue_index = self.find_or_insert_queue(key);
        if sharing == CapacitySharing::DropOldest {
            // Count this call as a sender, so that the key queue is not removed while it is empty.
            self.queues.slab[queue_index].sender_count += 1;
            self.displace_items(queue_index, cost);
            self.queues.slab[queue_index].sender_count -= 1;
        }
        if !self.try_claim_capacity(queue_index, cost) {
            return Err(EnqueueError::Full { item, queue_index });
        }
        self.push_item(queue_index, item, cost);
        Ok(())
    }

    /// Appends an item whose capacity has already been claimed.
    #[inline]
    fn push_item(&mut self, queue_index: usize, item: T, cost: u64) {
        let is_newly_scheduled =
            self.queues.push_back(queue_index, QueuedItem { item, cost, enqueued_at: self.now });
        if is_newly_scheduled {
            self.notify_workers();
        }
        if self.options.max_age != NEVER {
            self.record_current_runtime();
        }
    }

    /// Discards the oldest items until both the key queue and the whole queue have capacity for `cost`.
    fn displace_items(&mut self, queue_index: usize, cost: u64) {
        let QueueOptions { per_key, total, .. } = self.options;
        loop {
            let victim_index = if !self.queues.slab[queue_index].occupancy.has_capacity(cost, per_key) {
                queue_index
            } else if self.queues.occupancy.has_capacity(cost, total) {
                return;
            } else if self.queues.occupancy.item_count == total.item_count {
                self.queues.find_large_queue(queue_index, |occupancy| occupancy.item_count as u64)
            } else {
                self.queues.find_large_queue(queue_index, |occupancy| occupancy.cost)
            };
            self.discard_front_item(victim_index, DropCause::Displaced);
            self.stats.displaced += 1;
            if victim_index != queue_index {
                self.handle_capacity_change(victim_index);
            }
        }
    }

    /// Counts the rejection of an item after [`EnqueueError::Full`], and removes its key queue if that is unused.
    ///
    /// Returns the estimated delay until there is capacity, at least one tick, or `None` if there never will be.
    pub(super) fn record_full_rejection(&mut self, queue_index: usize, cost: u64) -> Option<Nanos> {
        let delay = self.estimate_retry_delay(queue_index, cost);
        self.stats.rejected += 1;
        self.queues.remove_if_unused(queue_index, self.now);
        (delay != NEVER).then_some(delay.max(TICK))
    }

    /// Estimates the delay until an item leaves the queue and frees capacity for `cost`.
    fn estimate_retry_delay(&self, queue_index: usize, cost: u64) -> Nanos {
        let queue = &self.queues.slab[queue_index];
        let worker_delay =
            self.last_dequeue_interval.max(self.now - self.last_dequeue_at).min(MAX_ESTIMATED_DELAY);
        let Some(front) = queue.items.front() else { return worker_delay };
        let fits_alone = queue.occupancy.has_capacity(cost, self.options.per_key)
            && self.fits_total_capacity(queue.occupancy, queue.occupancy, cost);
        if fits_alone {
            return worker_delay;
        }
        // The removal of other keys' items cannot help, so its front item must be received or expire.
        let token_delay = self.keyed.estimate_wait(&queue.key, front.cost, self.now);
        let last_valid_at = front.enqueued_at.saturating_add(self.options.max_age);
        let expiry_delay = if last_valid_at == NEVER { NEVER } else { last_valid_at - self.now + 1 };
        token_delay.unwrap_or(worker_delay).min(expiry_delay)
    }

    /// Enqueues `item` and returns `None`, or registers a waiting sender and returns the item with that sender's ID.
    ///
    /// The ID fixes the sender's position, but it enters the wait queue only in [`poll_send`](Self::poll_send).
    #[inline]
    pub(super) fn start_send(
        &mut self,
        key: K,
        item: T,
        cost: u64,
    ) -> Result<Option<PendingSend<T>>, Rejected<T>> {
        match self.try_enqueue(key, item, cost) {
            Ok(()) => Ok(None),
            Err(EnqueueError::Permanent { item, kind }) => Err(Rejected { item, kind, retry_after: None }),
            Err(EnqueueError::Full { item, queue_index }) => {
                let sender = self.senders.allocate_id(queue_index);
                self.queues.slab[queue_index].sender_count += 1;
                Ok(Some(PendingSend {
                    item,
                    sender,
                    needs_headroom: self.can_use_headroom(queue_index, cost),
                }))
            }
        }
    }

    /// Takes and enqueues `item` if `sender` holds a permit, and otherwise stores `waker`.
    ///
    /// After a `Ready` result the sender is no longer registered.
    pub(super) fn poll_send(
        &mut self,
        sender: SenderId,
        item: &mut Option<T>,
        cost: u64,
        waker: &Waker,
    ) -> Poll<Result<(), RejectedKind>> {
        if self.is_closed {
            self.cancel_send(sender);
            return Poll::Ready(Err(RejectedKind::Closed));
        }
        if !self.senders.send_permits.contains_key(&sender) && !self.senders.wait_queue.contains_key(&sender)
        {
            // The no-op waker prevents a spurious wake if the permit is granted immediately.
            self.senders.wait_queue.insert(sender, QueuedSender { cost, waker: Waker::noop().clone() });
            self.handle_capacity_change(sender.queue_index);
        }
        if let Some(queued) = self.senders.wait_queue.get_mut(&sender) {
            queued.waker.clone_from(waker);
            self.record_current_runtime();
            return Poll::Pending;
        }
        // The item takes over the capacity of the permit.
        self.senders.remove_permit(sender);
        self.queues.slab[sender.queue_index].sender_count -= 1;
        if let Some(item) = item.take() {
            self.push_item(sender.queue_index, item, cost);
        }
        self.handle_capacity_change(sender.queue_index);
        Poll::Ready(Ok(()))
    }

    /// Deregisters a waiting sender. The capacity of its permit, if any, becomes available to other senders.
    pub(super) fn cancel_send(&mut self, sender: SenderId) {
        self.senders.wait_queue.remove(&sender);
        self.revoke_permit(sender);
        self.queues.slab[sender.queue_index].sender_count -= 1;
        self.handle_capacity_change(sender.queue_index);
    }

    /// Wakes the calls that wait for capacity, wakes all workers if the queue is finished, and removes the key queue if it is unused.
    ///
    /// Call this whenever the key queue may have gained capacity or its senders have changed.
    #[inline]
    pub(super) fn handle_capacity_change(&mut self, queue_index: usize) {
        // This precedes the permits, which may claim all the free capacity each time.
        if !self.capacity_waiters.is_empty() {
            self.wake_capacity_waiters(queue_index);
        }
        if self.senders.has_queued_sender() {
            self.grant_permits(queue_index);
        }
        if self.is_finished() {
            self.wake_all_workers();
        }
        self.queues.remove_if_unused(queue_index, self.now);
    }
}
