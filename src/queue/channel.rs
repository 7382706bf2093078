//! Tokio's `mpsc` channel, with a rate-limited receiver.

use std::error::Error;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use tokio::sync::mpsc;
use tokio::sync::mpsc::Sender;

use super::options::CostFn;
use crate::denied::Denied;
use crate::limiter::{Limiter, Requester, SettleMode, TokenRequest};

/// Creates a queue of at most `capacity` items. Receiving an item costs one token of `limiter`.
///
/// # Panics
///
/// If `capacity` is zero.
#[track_caller]
pub fn channel<T>(limiter: Limiter, capacity: usize) -> (Sender<T>, Receiver<T>) {
    assert!(capacity > 0, "queue `capacity` must be greater than 0");
    let (sender, items) = mpsc::channel(capacity.min(tokio::sync::Semaphore::MAX_PERMITS));
    (sender, Receiver { items, requester: Requester::new(limiter), cost_fn: None, pending_item: None })
}

/// Creates a queue of at most `capacity` items. Receiving an item costs `cost(&item)` tokens, such as its size in bytes.
///
/// A cost may exceed the burst. The item for whose tokens the receiver is waiting no longer counts
/// towards `capacity`.
///
/// # Panics
///
/// If `capacity` is zero.
#[track_caller]
pub fn channel_by<T>(
    limiter: Limiter,
    capacity: usize,
    cost: impl Fn(&T) -> u64 + Send + Sync + 'static,
) -> (Sender<T>, Receiver<T>) {
    let (sender, receiver) = channel(limiter, capacity);
    (sender, Receiver { cost_fn: Some(Box::new(cost)), ..receiver })
}

/// The rate-limited receiver of a [`channel`]. It also implements [`Stream`].
///
/// Items are received in the order in which they were sent. After all senders are dropped, the queued items are
/// still received at the limiter's rate, and the end of the queue is reported without waiting for tokens.
pub struct Receiver<T> {
    items: mpsc::Receiver<T>,
    requester: Requester,
    /// `None` if every item costs one token.
    cost_fn: Option<CostFn<T>>,
    pending_item: Option<PendingItem<T>>,
}

/// An item that has been removed from the channel, and whose tokens have not been acquired yet.
struct PendingItem<T> {
    item: T,
    cost: u64,
}

impl<T> Receiver<T> {
    /// Waits for the next item and for its tokens. Returns `None` once the queue is closed and empty.
    ///
    /// # Cancel safety
    ///
    /// This method is cancel safe: a cancelled call loses no item or tokens, and blocks no other waiter.
    ///
    /// # Panics
    ///
    /// If it has to wait for tokens outside a Tokio runtime, or in one with no time driver.
    #[inline]
    pub async fn recv(&mut self) -> Option<T> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// Waits for one item, and appends to `buffer` up to `limit` items that are queued and whose tokens are available.
    ///
    /// Returns the number of items appended, which is zero only if `limit` is zero or the queue is closed and empty.
    ///
    /// # Cancel safety
    ///
    /// The same as for [`recv`](Self::recv).
    ///
    /// # Panics
    ///
    /// The same as for [`recv`](Self::recv).
    pub async fn recv_many(&mut self, buffer: &mut Vec<T>, limit: usize) -> usize {
        if limit == 0 {
            return 0;
        }
        poll_fn(|cx| {
            if self.can_acquire_before_recv() {
                let request = TokenRequest::between(1, limit.min(self.items.len()).max(1) as u64);
                let debit = ready!(self.requester.poll_acquire(cx, request));
                let result = self.items.poll_recv_many(cx, buffer, debit.tokens as usize);
                let used_tokens = match result {
                    Poll::Ready(item_count) => item_count as u64,
                    Poll::Pending => 0,
                };
                self.requester.settle(debit, used_tokens);
                return result;
            }
            let initial_len = buffer.len();
            buffer.extend(ready!(self.poll_recv(cx)));
            while (1..limit).contains(&(buffer.len() - initial_len)) && self.try_acquire_next_item() {
                buffer.extend(self.take_pending_item());
            }
            Poll::Ready(buffer.len() - initial_len)
        })
        .await
    }

    /// Receives the next item if one is queued and its tokens are available, without waiting.
    ///
    /// # Errors
    ///
    /// If no item is queued or its tokens are denied. An item whose cost exceeds the burst is always denied, and can be
    /// received only by a method that waits.
    pub fn try_recv(&mut self) -> Result<T, TryRecvError> {
        // Leave the wait queue, since a cancelled `recv` would otherwise count as a waiter ahead of this call. A
        // request above the burst stays queued: it is denied in any case, and must keep its accumulated tokens.
        if self
            .pending_item
            .as_ref()
            .is_none_or(|pending| pending.cost <= self.requester.limiter().policy().burst())
        {
            self.requester.cancel_request();
        }
        if self.can_acquire_before_recv() {
            self.requester.limiter().try_acquire(1).map_err(TryRecvError::Denied)?;
            return self.items.try_recv().map_err(|_| TryRecvError::Empty);
        }
        let cost = self.try_fill_pending_item()?;
        self.requester.limiter().try_acquire(cost).map_err(TryRecvError::Denied)?;
        self.take_pending_item().ok_or(TryRecvError::Empty)
    }

    /// Polls for the next item and its tokens. See [`recv`](Self::recv).
    #[inline]
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<Option<T>> {
        if self.can_acquire_before_recv() {
            let debit = ready!(self.requester.poll_acquire(cx, TokenRequest::exactly(1)));
            let item = self.items.poll_recv(cx);
            self.requester.settle(debit, matches!(item, Poll::Ready(Some(_))).into());
            return item;
        }
        let cost = match &self.pending_item {
            Some(pending) => pending.cost,
            None => match ready!(self.items.poll_recv(cx)) {
                Some(item) => self.set_pending_item(item),
                None => return Poll::Ready(None),
            },
        };
        if cost > 0 {
            ready!(self.requester.poll_acquire(cx, TokenRequest::exactly(cost)));
        }
        Poll::Ready(self.take_pending_item())
    }

    /// Closes the queue to new items. Queued items can still be received, at the limiter's rate.
    pub fn close(&mut self) {
        self.items.close();
    }

    /// Returns the number of items that have been sent and not yet received.
    pub fn len(&self) -> usize {
        self.items.len() + usize::from(self.pending_item.is_some())
    }

    /// Returns `true` if every item that was sent has been received.
    pub fn is_empty(&self) -> bool {
        self.pending_item.is_none() && self.items.is_empty()
    }

    /// Returns `true` if the next item is in the channel and costs one token, so its token can be acquired first.
    #[inline]
    fn can_acquire_before_recv(&self) -> bool {
        self.cost_fn.is_none() && self.pending_item.is_none() && !self.items.is_empty()
    }

    /// Stores `item` as the pending item, and returns its cost.
    fn set_pending_item(&mut self, item: T) -> u64 {
        let cost = self.cost_fn.as_ref().map_or(1, |cost_fn| cost_fn(&item));
        self.pending_item = Some(PendingItem { item, cost });
        cost
    }

    fn take_pending_item(&mut self) -> Option<T> {
        self.pending_item.take().map(|pending| pending.item)
    }

    /// Returns the cost of the pending item. If there is none, the channel's next item becomes pending.
    fn try_fill_pending_item(&mut self) -> Result<u64, TryRecvError> {
        if let Some(pending) = &self.pending_item {
            return Ok(pending.cost);
        }
        match self.items.try_recv() {
            Ok(item) => Ok(self.set_pending_item(item)),
            Err(mpsc::error::TryRecvError::Empty) => Err(TryRecvError::Empty),
            Err(mpsc::error::TryRecvError::Disconnected) => Err(TryRecvError::Disconnected),
        }
    }

    /// Makes the next item pending and acquires its tokens. Returns `false` if either would have to wait.
    fn try_acquire_next_item(&mut self) -> bool {
        self.try_fill_pending_item().is_ok_and(|cost| {
            cost == 0
                || self.requester.try_acquire(TokenRequest::exactly(cost), SettleMode::SamePoll).is_some()
        })
    }
}

// No field is structurally pinned.
impl<T> Unpin for Receiver<T> {}

impl<T> Stream for Receiver<T> {
    type Item = T;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T>> {
        self.get_mut().poll_recv(cx)
    }
}

impl<T> fmt::Debug for Receiver<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver")
            .field("len", &self.len())
            .field("limiter", self.requester.limiter())
            .finish()
    }
}

/// The reason why [`Receiver::try_recv`] returned no item.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TryRecvError {
    /// The queue is currently empty.
    Empty,
    /// The queue is closed and empty.
    Disconnected,
    /// An item is queued, but the limiter denied its tokens.
    Denied(Denied),
}

impl fmt::Display for TryRecvError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Empty => f.write_str("the queue is empty"),
            Self::Disconnected => f.write_str("the queue is closed and empty"),
            Self::Denied(denied) => denied.fmt(f),
        }
    }
}

impl Error for TryRecvError {}
