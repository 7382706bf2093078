//! The public receiver of a fair queue.

use std::future::poll_fn;
use std::hash::Hash;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::task::{Context, Poll};

use futures_core::Stream;

use super::recv::{Dequeued, Worker};
use super::shared::QueueShared;
use super::state::QueueState;

/// The receiver of a [`fair`](crate::queue::fair) queue. Give each worker a clone. It also implements [`Stream`].
///
/// After all senders are dropped, the queued items are still received at the limiters' rates, and the end of the queue
/// is reported without waiting for tokens. After all receivers are dropped, the items stay queued, so that a sender
/// can [`drain`](crate::queue::FairSender::drain) them.
pub struct FairReceiver<K, T> {
    pub(super) shared: Arc<QueueShared<K, T>>,
    /// Used only by `poll_next`. Each call to `recv` has its own.
    stream_worker: Worker,
}

impl<K, T> FairReceiver<K, T> {
    /// Creates a handle that `shared` has already counted.
    pub(super) fn new(shared: Arc<QueueShared<K, T>>) -> Self {
        Self { shared, stream_worker: Worker::default() }
    }
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> FairReceiver<K, T> {
    /// Waits for the next item whose key has tokens, and acquires those tokens.
    ///
    /// Returns `None` once the queue is closed and empty.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe: a future that is dropped or no longer polled loses no item or tokens, and does not
    /// block other workers.
    ///
    /// # Panics
    ///
    /// If it has to wait for tokens outside a Tokio runtime, or in one with no time driver.
    #[inline]
    pub async fn recv(&self) -> Option<(K, T)> {
        let mut guard = RecvGuard::new(self);
        poll_fn(|cx| guard.poll_recv(cx)).await.map(|dequeued| (dequeued.key, dequeued.item))
    }

    /// Closes the queue to new items. Queued items can still be received, at the limiters' rates.
    pub fn close(&self) {
        self.shared.with_state(QueueState::close);
    }

    #[inline]
    pub(super) fn poll_stream(&mut self, cx: &mut Context<'_>) -> Poll<Option<Dequeued<K, T>>> {
        self.shared.poll_recv(&mut self.stream_worker, cx)
    }
}

/// The state of a call to `recv`. Dropping it deregisters a waiting worker.
pub(super) struct RecvGuard<'a, K, T> {
    shared: &'a Arc<QueueShared<K, T>>,
    worker: Worker,
}

impl<'a, K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> RecvGuard<'a, K, T> {
    #[inline]
    pub(super) fn new(receiver: &'a FairReceiver<K, T>) -> Self {
        Self { shared: &receiver.shared, worker: Worker::default() }
    }

    #[inline]
    pub(super) fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Option<Dequeued<K, T>>> {
        self.shared.poll_recv(&mut self.worker, cx)
    }
}

impl<K, T> Drop for RecvGuard<'_, K, T> {
    #[inline]
    fn drop(&mut self) {
        self.shared.cancel_recv(&mut self.worker);
    }
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> Stream for FairReceiver<K, T> {
    type Item = (K, T);

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<(K, T)>> {
        self.get_mut().poll_stream(cx).map(|next| next.map(|dequeued| (dequeued.key, dequeued.item)))
    }
}

impl<K, T> Clone for FairReceiver<K, T> {
    fn clone(&self) -> Self {
        self.shared.receiver_count.fetch_add(1, Relaxed);
        Self::new(Arc::clone(&self.shared))
    }
}

impl<K, T> Drop for FairReceiver<K, T> {
    fn drop(&mut self) {
        self.shared.cancel_recv(&mut self.stream_worker);
        if self.shared.receiver_count.fetch_sub(1, AcqRel) == 1 {
            self.shared.with_state(QueueState::close);
        }
    }
}
