//! The stream adapter that charges each item a computed cost.

use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::{FusedStream, Stream};
use futures_sink::Sink;
use pin_project_lite::pin_project;

use super::held_item::HeldItem;
use crate::limiter::{Limiter, Requester, TokenRequest};

pin_project! {
    /// The stream returned by [`throttled_by`](super::ShapeStreamExt::throttled_by).
    #[must_use = "streams do nothing unless polled"]
    pub struct ThrottledBy<S: Stream, F> {
        #[pin]
        inner: S,
        requester: Requester,
        compute_cost: F,
        held: Option<HeldItem<S::Item>>,
    }
}

impl<S: Stream, F> ThrottledBy<S, F> {
    pub(super) fn new(inner: S, limiter: Limiter, compute_cost: F) -> Self {
        Self { inner, requester: Requester::new(limiter), compute_cost, held: None }
    }

    crate::accessors::impl_accessors!(S);

    /// Returns the source stream and the item that was waiting for tokens, which precedes the source's remaining items.
    pub fn into_parts(self) -> (S, Option<S::Item>) {
        (self.inner, self.held.map(|held| held.item))
    }
}

impl<S: Stream, F: FnMut(&S::Item) -> u64> Stream for ThrottledBy<S, F> {
    type Item = S::Item;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        let cost = match this.held {
            Some(held) => held.cost,
            None => {
                let Some(item) = ready!(this.inner.poll_next(cx)) else { return Poll::Ready(None) };
                let cost = (this.compute_cost)(&item);
                *this.held = Some(HeldItem { item, cost });
                cost
            }
        };
        if cost > 0 {
            ready!(this.requester.poll_acquire(cx, TokenRequest::exactly(cost)));
        }
        Poll::Ready(this.held.take().map(|held| held.item))
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let (lower, upper) = self.inner.size_hint();
        let held_count = usize::from(self.held.is_some());
        (lower.saturating_add(held_count), upper.and_then(|upper| upper.checked_add(held_count)))
    }
}

impl<S: FusedStream, F: FnMut(&S::Item) -> u64> FusedStream for ThrottledBy<S, F> {
    fn is_terminated(&self) -> bool {
        self.held.is_none() && self.inner.is_terminated()
    }
}

impl<S: Stream + fmt::Debug, F> fmt::Debug for ThrottledBy<S, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThrottledBy")
            .field("inner", &self.inner)
            .field("requester", &self.requester)
            .finish_non_exhaustive()
    }
}

impl<S: Stream + Sink<T>, T, F> Sink<T> for ThrottledBy<S, F> {
    super::sink::forward_sink!();
}
