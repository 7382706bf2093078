//! Dequeueing: the selection of the key queue whose item a worker receives.

use std::borrow::Borrow;
use std::hash::Hash;
use std::task::{Poll, Waker};

use super::key_queue::KeyQueues;
use super::key_requester::KeyRequester;
use super::state::{QueueState, ShareRefresh};
use crate::time::NEVER;

/// The maximum number of key queues that one poll examines before it yields to other tasks.
const MAX_QUEUES_PER_POLL: usize = 64;

/// The number of slab slots whose shares each poll refreshes, after any share has changed.
const SHARE_REFRESH_BATCH_SIZE: usize = 64;

/// The state of one call to `recv`, or of one receiver that is polled as a stream.
#[derive(Default)]
pub(super) struct Worker {
    /// Its slot in `IdleWorkers`, while it is waiting.
    pub(super) slot_index: Option<usize>,
    /// The queue's `dequeue_count` when this worker last yielded to a woken sender.
    dequeue_count_at_yield: Option<u64>,
}

/// A received item. If the queue has permits, the item is in flight until `end_flight` is called with `queue_index`.
pub(super) struct Dequeued<K, T> {
    pub(super) key: K,
    pub(super) item: T,
    pub(super) queue_index: usize,
}

impl<K: Hash + Eq + Clone, T> QueueState<K, T> {
    /// Dequeues an item, or registers `worker` as idle with `waker`.
    ///
    /// `create_waker` returns the waker that schedules the key queue with the given index again.
    #[inline]
    pub(super) fn poll_recv(
        &mut self,
        worker: &mut Worker,
        waker: &Waker,
        create_waker: impl Fn(usize) -> Waker,
    ) -> Poll<Option<Dequeued<K, T>>> {
        self.wakeups.retry_deadline = NEVER;
        let result = self.poll_dequeue(&mut worker.dequeue_count_at_yield, create_waker);
        if result.is_pending() {
            self.workers.register_waker(&mut worker.slot_index, waker);
            self.wakeups.has_worker_outside_runtime |= !self.record_current_runtime();
        } else {
            self.workers.free_slot(&mut worker.slot_index);
        }
        if self.queues.has_scheduled_queue() {
            self.notify_workers();
        }
        result
    }

    /// Dequeues the next item whose key has tokens. It may return `Pending` to yield, although a key queue is scheduled.
    #[inline]
    fn poll_dequeue(
        &mut self,
        dequeue_count_at_yield: &mut Option<u64>,
        create_waker: impl Fn(usize) -> Waker,
    ) -> Poll<Option<Dequeued<K, T>>> {
        self.promote_due_guarantees();
        self.refresh_shares();
        for _ in 0..MAX_QUEUES_PER_POLL {
            let Some(queue_index) = self.queues.share_queue.first() else {
                return if self.is_finished() { Poll::Ready(None) } else { Poll::Pending };
            };
            if self.queues.slab[queue_index].items.is_empty() {
                // If its sender has been woken, yield so that the sender can run before another key is served. If no
                // item has been dequeued since this worker last yielded, the sender is unresponsive and is skipped.
                if self.queues.share_queue.len() > 1
                    && self.senders.has_permit(queue_index)
                    && *dequeue_count_at_yield != Some(self.dequeue_count)
                {
                    *dequeue_count_at_yield = Some(self.dequeue_count);
                    break;
                }
            } else if self.acquire_or_wait(queue_index, &create_waker) {
                return Poll::Ready(self.dequeue_item(queue_index));
            } else {
                // The wait depends on this runtime's timer, so the queue must detect a stall of this runtime.
                self.record_current_runtime();
            }
            self.queues.share_queue.dequeue(&mut self.queues.slab[queue_index].share_entry);
        }
        Poll::Pending
    }

    /// Acquires the tokens of a key queue's front item and returns `true`, or makes it wait and returns `false`.
    #[inline]
    fn acquire_or_wait(&mut self, queue_index: usize, create_waker: impl Fn(usize) -> Waker) -> bool {
        let queue = &mut self.queues.slab[queue_index];
        let cost = queue.items[0].cost;
        if let Some(requester) = &mut queue.requester {
            return requester.acquire_or_wait(cost);
        }
        // `None` means that the tokens were debited without materializing the key.
        let Some(limiter) = self.keyed.debit_or_materialize(&queue.key, cost, self.now) else { return true };
        let requester =
            queue.requester.insert(Box::new(KeyRequester::new(limiter, create_waker(queue_index))));
        requester.acquire_or_wait(cost)
    }

    /// Removes the front item of a key queue, whose tokens have been acquired, and charges it to the key's share.
    #[inline]
    fn dequeue_item(&mut self, queue_index: usize) -> Option<Dequeued<K, T>> {
        let queue = &mut self.queues.slab[queue_index];
        self.queues.share_queue.charge_dispatch(
            queue_index,
            &mut queue.share_entry,
            queue.items[0].cost.max(1),
            self.now,
        );
        if self.options.max_in_flight_per_key.is_some() {
            self.stats.in_flight += 1;
            queue.in_flight_count += 1;
            if queue.in_flight_count == self.queues.max_in_flight_count {
                self.queues.share_queue.dequeue(&mut queue.share_entry);
            }
        }
        self.last_dequeue_interval = self.now - self.last_dequeue_at;
        self.last_dequeue_at = self.now;
        self.dequeue_count += 1;
        let item = self.queues.pop_front(queue_index)?;
        let key = self.queues.slab[queue_index].key.clone();
        self.handle_capacity_change(queue_index);
        Some(Dequeued { key, item, queue_index })
    }

    /// Ends the flight of one item of a key queue.
    #[inline]
    pub(super) fn end_flight(&mut self, queue_index: usize) {
        let queue = &mut self.queues.slab[queue_index];
        let was_at_limit = queue.in_flight_count == self.queues.max_in_flight_count;
        queue.in_flight_count -= 1;
        self.stats.in_flight -= 1;
        if queue.items.is_empty() {
            self.queues.remove_if_unused(queue_index, self.now);
        } else if was_at_limit {
            self.reschedule_queue(queue_index);
        }
    }

    /// Moves the key queues whose guarantees are due forward in the dispatch order.
    #[inline]
    fn promote_due_guarantees(&mut self) {
        let KeyQueues { slab, share_queue, .. } = &mut self.queues;
        while let Some(index) = share_queue.next_due_guarantee(self.now) {
            share_queue.update_guarantee(index, &mut slab[index].share_entry, self.now);
        }
    }

    /// Continues the pass that copies shares from `keyed`, or starts a new pass if any share has changed.
    #[inline]
    fn refresh_shares(&mut self) {
        let KeyQueues { slab, share_queue, .. } = &mut self.queues;
        let refresh = &mut self.share_refresh;
        if refresh.next_index >= slab.capacity() {
            refresh.next_index = ShareRefresh::IDLE;
            // Shares have no effect with a single key queue, and reading the count locks the parent limiter.
            if slab.len() <= 1 {
                return;
            }
            let change_count = self.keyed.share_change_count();
            if change_count == refresh.change_count {
                return;
            }
            refresh.change_count = change_count;
            refresh.next_index = 0;
        }
        for index in refresh.next_index..refresh.next_index + SHARE_REFRESH_BATCH_SIZE {
            if let Some(queue) = slab.get_mut(index) {
                let share = self.keyed.key_share(&queue.key).unwrap_or_default();
                share_queue.set_share(index, &mut queue.share_entry, share, self.now);
            }
            refresh.next_index += 1;
        }
    }

    /// Removes and returns all items, without acquiring tokens.
    pub(super) fn drain(&mut self) -> Vec<(K, T)> {
        let mut drained_items = Vec::with_capacity(self.queues.item_count);
        for queue_index in Vec::from_iter(self.queues.slab.iter().map(|(index, _)| index)) {
            // An earlier iteration may have removed this key queue, if it was a retained one.
            if self.queues.slab.contains(queue_index) {
                while let Some(item) = self.queues.pop_front(queue_index) {
                    drained_items.push((self.queues.slab[queue_index].key.clone(), item));
                }
                self.handle_capacity_change(queue_index);
            }
        }
        drained_items
    }

    /// Removes and returns the items of `key`, without acquiring tokens.
    pub(super) fn drain_key<Q: Hash + Eq + ?Sized>(&mut self, key: &Q) -> Vec<T>
    where
        K: Borrow<Q>,
    {
        let Some(queue_index) = self.queues.find(key) else { return Vec::new() };
        let drained_items = Vec::from_iter(std::iter::from_fn(|| self.queues.pop_front(queue_index)));
        self.handle_capacity_change(queue_index);
        drained_items
    }
}
