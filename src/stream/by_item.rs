//! The stream adapter that charges one token per item.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};
use futures_sink::Sink;
use pin_project_lite::pin_project;

use crate::limiter::{Debit, Limiter, Requester, TokenRequest};

pin_project! {
    /// The stream returned by [`throttled`](super::ShapeStreamExt::throttled).
    #[derive(Debug)]
    #[must_use = "streams do nothing unless polled"]
    pub struct ThrottledStream<S> {
        #[pin]
        inner: S,
        requester: Requester,
    }
}

impl<S> ThrottledStream<S> {
    pub(super) fn new(inner: S, limiter: Limiter) -> Self {
        Self { inner, requester: Requester::new(limiter) }
    }

    crate::accessors::impl_accessors!(S);

    /// Returns the source stream. No item is lost, because the adapter holds none.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S: Stream> Stream for ThrottledStream<S> {
    type Item = S::Item;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        // The token is acquired before the source is polled, and refunded if the source yields no item.
        let debit = match this.requester.try_acquire_lock_free(TokenRequest::exactly(1)) {
            Some(debit) => debit,
            // A source that has no items left reports its end without waiting for a token.
            None if this.inner.size_hint().1 == Some(0) => {
                this.requester.cancel_request();
                Debit::ZERO
            }
            None => {
                ready!(this.requester.poll_acquire(cx, TokenRequest::exactly(1)))
            }
        };
        let next = this.inner.poll_next(cx);
        let has_item = matches!(next, Poll::Ready(Some(_)));
        this.requester.settle(debit, u64::from(has_item));
        next
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.size_hint()
    }
}

impl<S: FusedStream> FusedStream for ThrottledStream<S> {
    fn is_terminated(&self) -> bool {
        self.inner.is_terminated()
    }
}

impl<S: Sink<T>, T> Sink<T> for ThrottledStream<S> {
    super::sink::forward_sink!();
}
