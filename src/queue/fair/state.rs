//! The state that the queue's lock guards, and the operations that sending, receiving and expiry all use.

use std::hash::Hash;
use std::time::Duration;

use tokio::runtime::Id as RuntimeId;

use super::capacity_waiters::CapacityWaiters;
use super::idle_workers::IdleWorkers;
use super::key_queue::KeyQueues;
use super::overtakers::Overtakers;
use super::timer::QueueTimer;
use super::waiting_senders::WaitingSenders;
use crate::keyed::Keyed;
use crate::queue::dropped::DropCause;
use crate::queue::options::QueueOptions;
use crate::queue::stats::QueueStats;
use crate::sys::WakeList;
use crate::time::{NEVER, Nanos};

/// The number of idle workers that are woken together if one of them may be unresponsive.
pub(super) const WAKE_BATCH_SIZE: usize = 8;

/// Work that runs user code, and so must be done after the lock is released.
pub(super) struct DeferredActions<T> {
    pub(super) wakers: WakeList<WAKE_BATCH_SIZE>,
    pub(super) dropped_items: Vec<(T, DropCause)>,
    /// The current runtime, if its timer has to be registered.
    pub(super) new_runtime: Option<RuntimeId>,
}

/// The state of the `wakeups` module.
pub(super) struct WakeupState {
    /// When to wake more workers if none has polled, or [`NEVER`].
    pub(super) retry_deadline: Nanos,
    /// The number of workers to wake at `retry_deadline`.
    pub(super) retry_worker_count: usize,
    /// When new work last found several workers idle.
    pub(super) last_notified_at: Nanos,
    /// Whether a worker has ever waited outside a runtime. It must not depend on the timer of a runtime that may stall.
    pub(super) has_worker_outside_runtime: bool,
}

/// The progress of the incremental pass that copies changed shares from `keyed` to the key queues.
pub(super) struct ShareRefresh {
    /// The parent limiter's count of share changes when the latest pass started.
    pub(super) change_count: u64,
    /// The next slab index to refresh, or [`IDLE`](Self::IDLE).
    pub(super) next_index: usize,
}

impl ShareRefresh {
    /// The value of `next_index` while no pass is in progress.
    pub(super) const IDLE: usize = usize::MAX;
}

pub(super) struct QueueState<K, T> {
    pub(super) keyed: Keyed<K>,
    pub(super) options: QueueOptions,
    pub(super) queues: KeyQueues<K, T>,
    /// The latest time that any operation has observed. It never decreases.
    pub(super) now: Nanos,
    pub(super) is_closed: bool,
    pub(super) workers: IdleWorkers,
    pub(super) wakeups: WakeupState,
    pub(super) timer: QueueTimer,
    pub(super) senders: WaitingSenders,
    pub(super) overtakers: Overtakers,
    pub(super) capacity_waiters: CapacityWaiters,
    pub(super) share_refresh: ShareRefresh,
    pub(super) last_dequeue_at: Nanos,
    /// The time between the last two received items.
    pub(super) last_dequeue_interval: Nanos,
    /// The number of items that workers have received.
    pub(super) dequeue_count: u64,
    /// Only `in_flight` and the cumulative counters are maintained. [`compute_stats`](Self::compute_stats) fills in the other fields.
    pub(super) stats: QueueStats,
    pub(super) deferred: DeferredActions<T>,
}

impl<K: Hash + Eq + Clone, T> QueueState<K, T> {
    pub(super) fn new(keyed: Keyed<K>, options: QueueOptions) -> Self {
        let now = keyed.clock().now();
        Self {
            share_refresh: ShareRefresh {
                change_count: keyed.share_change_count(),
                next_index: ShareRefresh::IDLE,
            },
            timer: QueueTimer::new(keyed.clock().clone()),
            keyed,
            options,
            queues: KeyQueues::new(&options),
            now,
            is_closed: false,
            workers: IdleWorkers::default(),
            wakeups: WakeupState {
                retry_deadline: NEVER,
                retry_worker_count: 0,
                last_notified_at: 0,
                has_worker_outside_runtime: false,
            },
            senders: WaitingSenders::default(),
            overtakers: Overtakers::default(),
            capacity_waiters: CapacityWaiters::default(),
            last_dequeue_at: now,
            last_dequeue_interval: 0,
            dequeue_count: 0,
            stats: QueueStats::default(),
            deferred: DeferredActions {
                wakers: WakeList::default(),
                dropped_items: Vec::new(),
                new_runtime: None,
            },
        }
    }

    /// See [`KeyQueues::find_or_insert`].
    #[inline]
    pub(super) fn find_or_insert_queue(&mut self, key: K) -> usize {
        self.queues.find_or_insert(key, |key| self.keyed.key_share(key).unwrap_or_default(), self.now)
    }

    /// Removes the oldest item of a key queue. The item is dropped after the unlock.
    pub(super) fn discard_front_item(&mut self, queue_index: usize, cause: DropCause) {
        self.deferred.dropped_items.extend(self.queues.pop_front(queue_index).map(|item| (item, cause)));
        // The key queue may be waiting for the tokens of the discarded item, and the next item's cost may differ.
        self.reschedule_queue(queue_index);
    }

    /// Schedules a key queue again and wakes workers for it, unless it has no item that may be received.
    pub(super) fn reschedule_queue(&mut self, queue_index: usize) {
        if self.queues.try_reschedule(queue_index) {
            self.notify_workers();
        }
    }

    pub(super) fn compute_stats(&self) -> QueueStats {
        let queues = self.queues.slab.iter().map(|(_, queue)| queue);
        let front_items = queues.clone().filter_map(|queue| queue.items.front());
        let oldest_age = front_items.map(|front| self.now - front.enqueued_at).max().unwrap_or(0);
        QueueStats {
            depth: self.queues.item_count,
            cost: self.queues.item_cost,
            keys: queues.filter(|queue| !queue.items.is_empty() || queue.sender_count > 0).count(),
            age: Duration::from_nanos(oldest_age),
            ..self.stats
        }
    }

    /// Returns `true` if the queue is closed and has no items, so that `recv` returns `None`.
    #[inline]
    pub(super) fn is_finished(&self) -> bool {
        self.is_closed && self.queues.item_count == 0
    }
}
