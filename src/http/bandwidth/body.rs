//! An HTTP body that is paced by a limiter.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::limiter::{Limiter, Requester};
use crate::stream::poll_split_chunk;

pin_project! {
    /// A request or response body that charges a limiter one token per byte.
    ///
    /// Large data frames are split into paced parts, without copying if they are `Bytes`. Trailers and errors cost no
    /// tokens, and are yielded in their original order. `size_hint` and `is_end_stream` account for a split frame.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a Tokio runtime, or in one with no time driver.
    pub struct ThrottledBody<B> {
        #[pin]
        inner: B,
        requester: Option<Requester>,
        // The part of the current data frame that has not been yielded yet.
        remainder: Bytes,
    }
}

impl<B> ThrottledBody<B> {
    /// Wraps `inner`. If `limiter` is `None`, the body is not paced.
    pub fn new(inner: B, limiter: impl Into<Option<Limiter>>) -> Self {
        Self { inner, requester: limiter.into().map(Requester::new), remainder: Bytes::new() }
    }

    crate::accessors::impl_accessors!(B);

    /// Returns the inner body and the remainder of the current frame, which precedes that body's remaining frames.
    pub fn into_parts(self) -> (B, Bytes) {
        (self.inner, self.remainder)
    }
}

impl<B: Default> Default for ThrottledBody<B> {
    fn default() -> Self {
        Self::new(B::default(), None)
    }
}

impl<B: Body> Body for ThrottledBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let this = self.project();
        if this.remainder.is_empty() {
            let Some(frame) = ready!(this.inner.poll_frame(cx)?) else { return Poll::Ready(None) };
            match frame.map_data(|mut data| data.copy_to_bytes(data.remaining())).into_data() {
                Ok(data) => *this.remainder = data,
                Err(trailers) => return Poll::Ready(Some(Ok(trailers))),
            }
        }
        let data = match this.requester {
            Some(requester) if !this.remainder.is_empty() => {
                ready!(poll_split_chunk(requester, cx, this.remainder))
            }
            _ => std::mem::take(this.remainder),
        };
        Poll::Ready(Some(Ok(Frame::data(data))))
    }

    fn is_end_stream(&self) -> bool {
        self.remainder.is_empty() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let inner_hint = self.inner.size_hint();
        let remainder_len = self.remainder.len() as u64;
        let mut hint = SizeHint::new();
        hint.set_lower(inner_hint.lower().saturating_add(remainder_len));
        if let Some(upper) = inner_hint.upper() {
            hint.set_upper(upper.saturating_add(remainder_len));
        }
        hint
    }
}

/// Omits the buffered data, which may contain a password.
impl<B: fmt::Debug> fmt::Debug for ThrottledBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottledBody")
            .field("inner", &self.inner)
            .field("remainder_len", &self.remainder.len())
            .finish_non_exhaustive()
    }
}
