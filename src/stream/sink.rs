//! The sink adapter, and forwarding of `Sink` for the stream adapters.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};
use futures_sink::Sink;
use pin_project_lite::pin_project;

use super::held_item::HeldItem;
use crate::limiter::{Limiter, Requester, TokenRequest};

/// Paces any [`Sink`] with a [`Limiter`].
///
/// An adapter holds one item until it has acquired that item's tokens, and flushes the earlier items while it waits.
/// Flushing and closing send the held item first. The stream side of a `Framed` or a WebSocket is forwarded, so
/// [`ShapeStreamExt`](crate::ShapeStreamExt) can pace that side too.
///
/// # Cancel safety
///
/// A cancelled `send` may leave its item in the adapter. The next call sends that item first.
///
/// # Panics
///
/// An adapter panics if it has to wait outside a Tokio runtime, or in one with no time driver.
pub trait ShapeSinkExt<T>: Sink<T> + Sized {
    /// Charges `limiter` one token per item.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use futures_util::SinkExt;
    /// use tokio_shaper::{Limiter, Policy, Rate, ShapeSinkExt};
    ///
    /// let mut sink = Vec::new().throttled_sink(Limiter::new(Policy::leaky_bucket(Rate::per_second(2))));
    /// let start = tokio::time::Instant::now();
    /// for line in ["one", "two", "three"] {
    ///     sink.send(line).await.unwrap();
    /// }
    /// assert_eq!(start.elapsed().as_secs(), 1);
    /// # }
    /// ```
    fn throttled_sink(self, limiter: Limiter) -> ThrottledSink<Self, T> {
        self.throttled_sink_by(limiter, (|_| 1) as fn(&T) -> u64)
    }

    /// Charges `limiter` the tokens that `cost` returns for each item, which may exceed the burst.
    fn throttled_sink_by<F: FnMut(&T) -> u64>(self, limiter: Limiter, cost: F) -> ThrottledSink<Self, T, F> {
        ThrottledSink { inner: self, requester: Requester::new(limiter), compute_cost: cost, held: None }
    }
}

impl<S: Sink<T>, T> ShapeSinkExt<T> for S {}

pin_project! {
    /// The sink returned by [`ShapeSinkExt`].
    #[must_use = "sinks do nothing unless polled"]
    pub struct ThrottledSink<S, T, F = fn(&T) -> u64> {
        #[pin]
        inner: S,
        requester: Requester,
        compute_cost: F,
        held: Option<HeldItem<T>>,
    }
}

impl<S, T, F> ThrottledSink<S, T, F> {
    crate::accessors::impl_accessors!(S);

    /// Returns the inner sink and the item that has not been sent to it yet.
    pub fn into_parts(self) -> (S, Option<T>) {
        (self.inner, self.held.map(|held| held.item))
    }
}

impl<S: Sink<T>, T, F> ThrottledSink<S, T, F> {
    /// Waits for the inner sink and for the tokens of the held item, if there is one, and sends that item.
    #[inline]
    fn poll_send_held(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let mut this = self.project();
        let Some(HeldItem { cost, .. }) = *this.held else { return Poll::Ready(Ok(())) };
        ready!(this.inner.as_mut().poll_ready(cx))?;
        let debit = if cost == 0 {
            None
        } else if let Poll::Ready(debit) = this.requester.poll_acquire(cx, TokenRequest::exactly(cost)) {
            Some(debit)
        } else {
            // Items that stayed in the inner sink's buffer during the wait would later leave it in one burst.
            ready!(this.inner.poll_flush(cx))?;
            return Poll::Pending;
        };
        let result = match this.held.take() {
            Some(held) => this.inner.start_send(held.item),
            None => Ok(()),
        };
        if let (Err(_), Some(debit)) = (&result, debit) {
            this.requester.settle(debit, 0);
        }
        Poll::Ready(result)
    }
}

impl<S: Sink<T>, T, F: FnMut(&T) -> u64> Sink<T> for ThrottledSink<S, T, F> {
    type Error = S::Error;

    #[inline]
    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.poll_send_held(cx)
    }

    #[inline]
    fn start_send(self: Pin<&mut Self>, item: T) -> Result<(), S::Error> {
        let this = self.project();
        assert!(this.held.is_none(), "`start_send` was called without `poll_ready`");
        let cost = (this.compute_cost)(&item);
        *this.held = Some(HeldItem { item, cost });
        Ok(())
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        ready!(self.as_mut().poll_send_held(cx))?;
        self.project().inner.poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        ready!(self.as_mut().poll_send_held(cx))?;
        self.project().inner.poll_close(cx)
    }
}

impl<S: Stream, T, F> Stream for ThrottledSink<S, T, F> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        self.project().inner.poll_next(cx)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.size_hint()
    }
}

impl<S: FusedStream, T, F> FusedStream for ThrottledSink<S, T, F> {
    fn is_terminated(&self) -> bool {
        self.inner.is_terminated()
    }
}

impl<S: fmt::Debug, T, F> fmt::Debug for ThrottledSink<S, T, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottledSink")
            .field("inner", &self.inner)
            .field("requester", &self.requester)
            .finish_non_exhaustive()
    }
}

/// Expands to the body of a `Sink` impl that forwards every call to the pinned field `inner`.
macro_rules! forward_sink {
    () => {
        type Error = S::Error;

        fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
            self.project().inner.poll_ready(cx)
        }

        fn start_send(self: Pin<&mut Self>, item: T) -> Result<(), S::Error> {
            self.project().inner.start_send(item)
        }

        fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
            self.project().inner.poll_flush(cx)
        }

        fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
            self.project().inner.poll_close(cx)
        }
    };
}
pub(super) use forward_sink;
