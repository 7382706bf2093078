//! The public sender of a fair queue.

use std::borrow::Borrow;
use std::future::poll_fn;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::task::Poll;
use std::time::Duration;

use super::send::{EnqueueError, PendingSend};
use super::shared::QueueShared;
use super::state::QueueState;
use super::waiting_senders::SenderId;
use crate::queue::dropped::DropCause;
use crate::queue::rejected::{Rejected, RejectedKind};

/// The sender of a [`fair`](crate::queue::fair) queue. The queue closes when the last clone is dropped.
pub struct FairSender<K, T> {
    pub(super) shared: Arc<QueueShared<K, T>>,
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> FairSender<K, T> {
    /// Waits for capacity, and enqueues `item` for `key`. A sender whose key is full does not block other keys.
    ///
    /// # Errors
    ///
    /// If the queue is closed, or the item's cost exceeds the maximum cost of the queue or of one key.
    ///
    /// # Cancel safety
    ///
    /// A cancelled call has not enqueued `item`, and drops it or passes it to
    /// [`on_drop`](crate::queue::Builder::on_drop). To keep the item, use [`try_send`](Self::try_send). A future that is
    /// no longer polled does not block other senders.
    pub fn send(&self, key: K, item: T) -> impl Future<Output = Result<(), Rejected<T>>> {
        // The guard is created here, so that it also covers a future that is never polled.
        let guard = SendGuard { shared: &self.shared, unsent_item: Some(item), sender: None };
        guard.send(key)
    }

    /// Enqueues `item` for `key` without waiting, if there is capacity and no waiting sender has precedence.
    ///
    /// # Errors
    ///
    /// [`RejectedKind::Full`] otherwise, with the item and a retry delay. The errors of [`send`](Self::send) also apply.
    pub fn try_send(&self, key: K, item: T) -> Result<(), Rejected<T>> {
        let cost = self.shared.callbacks.compute_cost(&item);
        self.shared.with_current_state(|state| match state.try_enqueue(key, item, cost) {
            Ok(()) => Ok(()),
            Err(EnqueueError::Full { item, queue_index }) => {
                let retry_after = state.record_full_rejection(queue_index, cost).map(Duration::from_nanos);
                Err(Rejected { item, kind: RejectedKind::Full, retry_after })
            }
            Err(EnqueueError::Permanent { item, kind }) => Err(Rejected { item, kind, retry_after: None }),
        })
    }

    /// Waits until `key` has capacity for `item_count` more items, or the queue is closed.
    ///
    /// Use it to resume a paused source at a low watermark, or before fetching a batch. It claims no capacity, so another
    /// sender may use the capacity first. The items are assumed to have the mean cost of those that are queued.
    ///
    /// If the limits or the other keys do not leave `key` that much capacity, it completes once `key` has no queued item
    /// and the queue has capacity for one.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe.
    pub async fn wait_for_capacity<Q>(&self, key: &Q, item_count: usize)
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        tokio::task::coop::consume_budget().await;
        let key = key.to_owned();
        let id = self.shared.with_current_state(|state| state.start_capacity_wait(key, item_count));
        let _guard = CapacityWaitGuard { shared: &self.shared, id };
        poll_fn(|cx| {
            let is_pending =
                self.shared.with_state(|state| state.capacity_waiters.update_waker(id, cx.waker()));
            if is_pending { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }
}

/// The state of a call to `send`. Dropping it deregisters the sender, and drops the item if it was not sent.
struct SendGuard<'a, K: Hash + Eq + Clone, T> {
    shared: &'a Arc<QueueShared<K, T>>,
    unsent_item: Option<T>,
    /// `Some` while the call waits for capacity.
    sender: Option<SenderId>,
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> SendGuard<'_, K, T> {
    async fn send(mut self, key: K) -> Result<(), Rejected<T>> {
        tokio::task::coop::consume_budget().await;
        let shared = self.shared;
        let item = self.unsent_item.take().expect("a new `SendGuard` has an item");
        let cost = shared.callbacks.compute_cost(&item);
        let Some(PendingSend { item, sender, needs_headroom }) =
            shared.with_current_state(|state| state.start_send(key, item, cost))?
        else {
            return Ok(());
        };
        self.unsent_item = Some(item);
        self.sender = Some(sender);
        if needs_headroom {
            // Workers that have just been spawned poll first, so that the headroom stays free.
            tokio::task::yield_now().await;
        }
        let result = poll_fn(|cx| {
            shared
                .with_current_state(|state| state.poll_send(sender, &mut self.unsent_item, cost, cx.waker()))
        })
        .await;
        self.sender = None;
        match (result, self.unsent_item.take()) {
            (Err(kind), Some(item)) => Err(Rejected { item, kind, retry_after: None }),
            _ => Ok(()),
        }
    }
}

impl<K: Hash + Eq + Clone, T> Drop for SendGuard<'_, K, T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(sender) = self.sender {
            self.shared.with_state(|state| state.cancel_send(sender));
        }
        if let Some(item) = self.unsent_item.take() {
            self.shared.drop_item(item, DropCause::SendCancelled);
        }
    }
}

/// Deregisters a call to `wait_for_capacity` when it completes or is cancelled.
struct CapacityWaitGuard<'a, K: Hash + Eq + Clone, T> {
    shared: &'a QueueShared<K, T>,
    id: SenderId,
}

impl<K: Hash + Eq + Clone, T> Drop for CapacityWaitGuard<'_, K, T> {
    fn drop(&mut self) {
        self.shared.with_state(|state| state.end_capacity_wait(self.id));
    }
}

impl<K, T> Clone for FairSender<K, T> {
    fn clone(&self) -> Self {
        self.shared.sender_count.fetch_add(1, Relaxed);
        Self { shared: Arc::clone(&self.shared) }
    }
}

impl<K, T> Drop for FairSender<K, T> {
    fn drop(&mut self) {
        if self.shared.sender_count.fetch_sub(1, AcqRel) == 1 {
            self.shared.with_state(QueueState::close);
        }
    }
}
