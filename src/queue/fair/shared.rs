//! The queue's lock, and the wakers and timer callback that acquire it.

use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker, ready};

use tokio::runtime::Id as RuntimeId;

use super::recv::{Dequeued, Worker};
use super::state::QueueState;
use super::sys::{Mutex, lock};
use crate::keyed::Keyed;
use crate::queue::dropped::DropCause;
use crate::queue::options::{ItemCallbacks, QueueOptions};
use crate::queue::stats::{Monitor, QueueStats};
use crate::sys::{Clock, DeferredWakes, Timer, get_or_spawn_timer};

/// The data that all senders and receivers of a queue share.
pub(super) struct QueueShared<K, T> {
    state: Mutex<QueueState<K, T>>,
    clock: Clock,
    pub(super) callbacks: ItemCallbacks<T>,
    /// The number of live `FairSender` handles.
    pub(super) sender_count: AtomicUsize,
    /// The number of live `FairReceiver` handles.
    pub(super) receiver_count: AtomicUsize,
}

impl<K, T> QueueShared<K, T> {
    /// Runs `operation` under the lock and schedules the timer. Tasks are woken and items are dropped after the unlock.
    #[inline]
    pub(super) fn with_state<R>(&self, operation: impl FnOnce(&mut QueueState<K, T>) -> R) -> R {
        // A limiter that is called under this lock may wake a `KeyQueueWaker`, which takes this lock.
        let deferred_wakes = DeferredWakes::new();
        let mut state = lock(&self.state);
        let result = operation(&mut state);
        state.schedule_timer();
        if !state.deferred.wakers.is_empty() || !state.deferred.dropped_items.is_empty() {
            let wakers = std::mem::take(&mut state.deferred.wakers);
            let dropped_items = std::mem::take(&mut state.deferred.dropped_items);
            drop(state);
            // Dropping the list would move its wakers to the thread's deferred list, which allocates.
            wakers.wake_without_deferral();
            drop(deferred_wakes);
            for (item, cause) in dropped_items {
                self.drop_item(item, cause);
            }
        }
        result
    }

    /// Passes `item` to the `on_drop` callback, if there is one. The lock must not be held.
    ///
    /// A panic is contained, because the caller may hold other items, or may be the timer task of a whole runtime.
    #[inline(never)]
    pub(super) fn drop_item(&self, item: T, cause: DropCause) {
        if let Some(on_drop) = &self.callbacks.on_drop {
            _ = catch_unwind(AssertUnwindSafe(|| on_drop(item, cause)));
        }
    }

    /// Frees the slot of a `worker` that will not poll again, and passes on the wake that it may have received.
    #[inline]
    pub(super) fn cancel_recv(&self, worker: &mut Worker) {
        if worker.slot_index.is_some() {
            self.with_state(|state| {
                state.workers.free_slot(&mut worker.slot_index);
                if state.queues.has_scheduled_queue() {
                    state.notify_workers();
                }
            });
        }
    }
}

impl<K, T> Drop for QueueShared<K, T> {
    fn drop(&mut self) {
        if self.callbacks.on_drop.is_some() {
            let queues = std::mem::take(&mut lock(&self.state).queues.slab);
            for queued in queues.into_iter().flat_map(|(_, queue)| queue.items) {
                self.drop_item(queued.item, DropCause::QueueDropped);
            }
        }
    }
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> QueueShared<K, T> {
    /// Creates a queue that counts one sender and one receiver.
    pub(super) fn new(keyed: Keyed<K>, options: QueueOptions, callbacks: ItemCallbacks<T>) -> Self {
        let clock = keyed.clock().clone();
        let state = Mutex::new(QueueState::new(keyed, options));
        Self { state, clock, callbacks, sender_count: 1.into(), receiver_count: 1.into() }
    }

    /// Like [`with_state`](Self::with_state), but first advances the state to the current time. Only `operation`s that
    /// run here may call `record_current_runtime`.
    #[inline]
    pub(super) fn with_current_state<R>(
        self: &Arc<Self>,
        operation: impl FnOnce(&mut QueueState<K, T>) -> R,
    ) -> R {
        let now = self.clock.now();
        let mut new_runtime = None;
        let result = self.with_state(|state| {
            state.advance_time(now);
            let result = operation(state);
            new_runtime = state.deferred.new_runtime.take();
            result
        });
        if let Some(runtime) = new_runtime {
            self.spawn_timer_registration(runtime);
        }
        result
    }

    /// Dequeues an item, or registers `worker` as idle with the waker of `cx`.
    #[inline]
    pub(super) fn poll_recv(
        self: &Arc<Self>,
        worker: &mut Worker,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Dequeued<K, T>>> {
        let coop_budget = ready!(tokio::task::coop::poll_proceed(cx));
        let create_waker =
            |queue_index| Waker::from(Arc::new(KeyQueueWaker { shared: Arc::downgrade(self), queue_index }));
        let result = self.with_current_state(|state| state.poll_recv(worker, cx.waker(), create_waker));
        if result.is_ready() {
            coop_budget.made_progress();
        }
        result
    }

    pub(super) fn create_monitor(self: &Arc<Self>) -> Monitor {
        let weak_shared = Arc::downgrade(self);
        Monitor(Arc::new(move || match weak_shared.upgrade() {
            Some(shared) => shared.with_current_state(|state| state.compute_stats()),
            None => QueueStats::default(),
        }))
    }

    /// Registers the timer of `runtime`, which is the current one, from a new task.
    ///
    /// The lookup of the timer panics if the runtime has no time driver or is shutting down, and Tokio offers no check
    /// for either. A runtime that is shutting down never runs the task, and any other panic ends only the task.
    #[cold]
    fn spawn_timer_registration(self: &Arc<Self>, runtime: RuntimeId) {
        let registration = PendingRegistration { shared: Arc::downgrade(self), runtime };
        tokio::spawn(async move { registration.complete() });
    }
}

/// A runtime whose timer is not registered yet. Dropping it removes the runtime from the queue.
struct PendingRegistration<K, T> {
    /// Dangling once the registration has begun. A runtime with no time driver then stays recorded, and is not retried.
    shared: Weak<QueueShared<K, T>>,
    runtime: RuntimeId,
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> PendingRegistration<K, T> {
    fn complete(mut self) {
        let weak_shared = std::mem::take(&mut self.shared);
        let Some(shared) = weak_shared.upgrade() else { return };
        let runtime_timer = get_or_spawn_timer();
        let callback = move |fired_timer: &Timer| {
            if let Some(shared) = weak_shared.upgrade() {
                shared.with_current_state(|state| state.handle_timer_event(fired_timer));
            }
        };
        shared.with_current_state(|state| {
            state.timer.register_timer(self.runtime, runtime_timer, callback);
            state.handle_new_runtime();
        });
    }
}

impl<K, T> Drop for PendingRegistration<K, T> {
    fn drop(&mut self) {
        if let Some(shared) = self.shared.upgrade() {
            shared.with_state(|state| state.timer.remove_runtime(self.runtime));
        }
    }
}

/// The waker of a key queue that is waiting for tokens.
///
/// `queue_index` may since have been reused. Scheduling the other key queue is harmless.
struct KeyQueueWaker<K, T> {
    shared: Weak<QueueShared<K, T>>,
    queue_index: usize,
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> Wake for KeyQueueWaker<K, T> {
    fn wake(self: Arc<Self>) {
        if let Some(shared) = self.shared.upgrade() {
            shared.with_state(|state| state.reschedule_queue(self.queue_index));
        }
    }
}
