//! The public receiver of a fair queue with an in-flight limit, and its permits.

use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_core::Stream;

use super::receiver::{FairReceiver, RecvGuard};
use super::recv::Dequeued;
use super::shared::QueueShared;

/// The receiver returned by [`Builder::fair_with_permits`](crate::queue::Builder::fair_with_permits).
///
/// It is a [`FairReceiver`] that returns a [`Permit`] with each item. Give each worker a clone, or spawn a task for each
/// item and move the permit into it. It also implements [`Stream`].
pub struct PermitReceiver<K, T> {
    pub(super) inner: FairReceiver<K, T>,
}

/// Counts a received item as in flight, until it is dropped.
///
/// A task that panics or is cancelled drops its permit too. Bind it to a name such as `_permit`: the pattern `_` does
/// not keep it.
///
/// To retry an item, drop its permit before calling `send`. If the key is full, `send` waits for a worker to receive one
/// of its items, which needs a free permit.
#[must_use = "the item counts as in flight only until the permit is dropped"]
pub struct Permit {
    queue: Arc<dyn PermitSource>,
    queue_index: usize,
}

/// A queue, without its type parameters.
trait PermitSource: Send + Sync {
    fn end_flight(&self, queue_index: usize);
}

impl<K: Hash + Eq + Clone + Send, T: Send> PermitSource for QueueShared<K, T> {
    fn end_flight(&self, queue_index: usize) {
        self.with_state(|state| state.end_flight(queue_index));
    }
}

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        self.queue.end_flight(self.queue_index);
    }
}

impl fmt::Debug for Permit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Permit").finish_non_exhaustive()
    }
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> PermitReceiver<K, T> {
    /// Waits for the next item whose key has tokens and a free permit, and acquires both.
    ///
    /// Returns `None` once the queue is closed and empty, even if items are still in flight.
    ///
    /// # Cancel safety
    ///
    /// The same as for [`FairReceiver::recv`]. A cancelled call holds no permit.
    ///
    /// # Panics
    ///
    /// The same as for [`FairReceiver::recv`].
    #[inline]
    pub async fn recv(&self) -> Option<(K, T, Permit)> {
        let mut guard = RecvGuard::new(&self.inner);
        poll_fn(|cx| guard.poll_recv(cx)).await.map(|dequeued| self.attach_permit(dequeued))
    }

    /// Closes the queue to new items. Queued items can still be received, at the limiters' rates.
    pub fn close(&self) {
        self.inner.close();
    }

    #[inline]
    fn attach_permit(&self, dequeued: Dequeued<K, T>) -> (K, T, Permit) {
        let Dequeued { key, item, queue_index } = dequeued;
        (key, item, Permit { queue: Arc::clone(&self.inner.shared) as _, queue_index })
    }
}

impl<K: Hash + Eq + Clone + Send + 'static, T: Send + 'static> Stream for PermitReceiver<K, T> {
    type Item = (K, T, Permit);

    #[inline]
    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.inner.poll_stream(cx).map(|next| next.map(|dequeued| self.attach_permit(dequeued)))
    }
}

impl<K, T> Clone for PermitReceiver<K, T> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone() }
    }
}
