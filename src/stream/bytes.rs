//! The stream adapter that charges one token per byte.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_core::{FusedStream, Stream};
use futures_sink::Sink;
use pin_project_lite::pin_project;

use super::split::poll_split_chunk;
use crate::limiter::{Limiter, Requester};

pin_project! {
    /// The stream returned by [`throttled_bytes`](super::ShapeStreamExt::throttled_bytes).
    #[derive(Debug)]
    #[must_use = "streams do nothing unless polled"]
    pub struct ThrottledBytes<S> {
        #[pin]
        inner: S,
        requester: Requester,
        // The part of the current chunk that has not been yielded yet.
        remainder: Bytes,
    }
}

impl<S> ThrottledBytes<S> {
    pub(super) fn new(inner: S, limiter: Limiter) -> Self {
        Self { inner, requester: Requester::new(limiter), remainder: Bytes::new() }
    }

    crate::accessors::impl_accessors!(S);

    /// Returns the source stream and the remainder of the current chunk, which precedes the source's remaining chunks.
    pub fn into_parts(self) -> (S, Bytes) {
        (self.inner, self.remainder)
    }
}

impl<S: Stream<Item = Result<Bytes, E>>, E> Stream for ThrottledBytes<S> {
    type Item = S::Item;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        if this.remainder.is_empty() {
            match ready!(this.inner.poll_next(cx)) {
                Some(Ok(chunk)) if !chunk.is_empty() => *this.remainder = chunk,
                // An empty chunk, an error and the end of the stream cost no tokens.
                uncharged => return Poll::Ready(uncharged),
            }
        }
        let prefix = ready!(poll_split_chunk(this.requester, cx, this.remainder));
        Poll::Ready(Some(Ok(prefix)))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let (lower, upper) = self.inner.size_hint();
        let has_remainder = !self.remainder.is_empty();
        // A chunk can be split into any number of items, so an upper bound exists only if no chunk is left.
        let is_finished = upper == Some(0) && !has_remainder;
        (lower.saturating_add(has_remainder.into()), is_finished.then_some(0))
    }
}

impl<S: FusedStream<Item = Result<Bytes, E>>, E> FusedStream for ThrottledBytes<S> {
    fn is_terminated(&self) -> bool {
        self.remainder.is_empty() && self.inner.is_terminated()
    }
}

impl<S: Sink<T>, T> Sink<T> for ThrottledBytes<S> {
    super::sink::forward_sink!();
}
