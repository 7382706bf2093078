//! The handles of a queue with a single limiter, which is implemented as a fair queue with one key.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;

use super::fair::{FairReceiver, FairSender};
use super::rejected::Rejected;
use super::stats::{Monitor, QueueStats};

/// The sender returned by [`Builder::paced`](super::Builder::paced).
///
/// It has the methods of [`FairSender`], without the key.
#[derive(Debug)]
pub struct PacedSender<T>(pub(super) FairSender<(), T>);

/// The receiver returned by [`Builder::paced`](super::Builder::paced).
///
/// It has the methods of [`FairReceiver`], without the key.
#[derive(Debug)]
pub struct PacedReceiver<T>(pub(super) FairReceiver<(), T>);

impl<T: Send + 'static> PacedSender<T> {
    /// Waits for capacity, and enqueues `item`.
    ///
    /// # Errors
    ///
    /// The same as for [`FairSender::send`].
    ///
    /// # Cancel safety
    ///
    /// The same as for [`FairSender::send`].
    pub fn send(&self, item: T) -> impl Future<Output = Result<(), Rejected<T>>> {
        self.0.send((), item)
    }

    /// Enqueues `item` if there is capacity, without waiting.
    ///
    /// # Errors
    ///
    /// The same as for [`FairSender::try_send`].
    pub fn try_send(&self, item: T) -> Result<(), Rejected<T>> {
        self.0.try_send((), item)
    }

    /// Waits until the queue has capacity for `item_count` more items, is empty, or is closed. See
    /// [`FairSender::wait_for_capacity`].
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe.
    pub async fn wait_for_capacity(&self, item_count: usize) {
        self.0.wait_for_capacity(&(), item_count).await;
    }
}

impl<T: Send + 'static> PacedReceiver<T> {
    /// Waits for the next item and its tokens. Returns `None` once the queue is closed and empty.
    ///
    /// # Cancel safety
    ///
    /// The same as for [`FairReceiver::recv`].
    pub async fn recv(&self) -> Option<T> {
        self.0.recv().await.map(|((), item)| item)
    }

    /// Closes the queue to new items. Queued items can still be received, at the limiter's rate.
    pub fn close(&self) {
        self.0.close();
    }
}

macro_rules! impl_common_methods {
    ($($handle:ident),*) => {$(
        impl<T: Send + 'static> $handle<T> {
            /// Removes and returns all queued items immediately, without consuming tokens.
            pub fn drain(&self) -> Vec<T> {
                self.0.drain().into_iter().map(|((), item)| item).collect()
            }

            /// Returns the queue's current statistics.
            pub fn stats(&self) -> QueueStats {
                self.0.stats()
            }

            /// Returns a handle that can only read the statistics.
            pub fn monitor(&self) -> Monitor {
                self.0.monitor()
            }
        }

        impl<T> Clone for $handle<T> {
            fn clone(&self) -> Self {
                Self(self.0.clone())
            }
        }
    )*};
}
impl_common_methods!(PacedSender, PacedReceiver);

impl<T: Send + 'static> Stream for PacedReceiver<T> {
    type Item = T;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        Pin::new(&mut self.0).poll_next(cx).map(|next| next.map(|((), item)| item))
    }
}
