//! Pacing for streams and sinks.

mod by_cost;
mod by_item;
mod bytes;
mod held_item;
mod sink;
mod split;

use ::bytes::Bytes;
use futures_core::Stream;

pub use self::by_cost::ThrottledBy;
pub use self::by_item::ThrottledStream;
pub use self::bytes::ThrottledBytes;
pub use self::sink::{ShapeSinkExt, ThrottledSink};
#[cfg(feature = "tower")]
pub(crate) use self::split::poll_split_chunk;
use crate::limiter::Limiter;

/// Paces any [`Stream`] with a [`Limiter`].
///
/// Each adapter is a flow, with a fair share of its limiter. The sink side of a `Framed` or a WebSocket is forwarded.
///
/// To limit both messages and bytes, write `.throttled_by(bytes, size).throttled(messages)`. Both limiters are then
/// charged when an item is yielded, and while the item waits for one of them it debits nothing from the other. An
/// ancestor that the two share is charged twice, and its burst must cover the sum. For nested limits, use one adapter
/// with a [child](Limiter::child) limiter.
///
/// # Cancel safety
///
/// A cancelled `next` loses no item, and does not delay other callers.
///
/// # Panics
///
/// An adapter panics if it has to wait outside a Tokio runtime, or in one with no time driver.
pub trait ShapeStreamExt: Stream + Sized {
    /// Charges `limiter` one token per item.
    ///
    /// The adapter polls its source only when it has a token, so a consumer holds no unacknowledged message while it
    /// waits. Unless the source's `size_hint` reports that it is empty, the end of the stream is detected only when
    /// the next token is available. That token is refunded.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use futures_util::{StreamExt, stream};
    /// use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt};
    ///
    /// let limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(10)));
    /// let start = tokio::time::Instant::now();
    /// assert_eq!(stream::iter(0..11).throttled(limiter).count().await, 11);
    /// assert_eq!(start.elapsed().as_millis(), 1_000);
    /// # }
    /// ```
    fn throttled(self, limiter: Limiter) -> ThrottledStream<Self> {
        ThrottledStream::new(self, limiter)
    }

    /// Charges `limiter` the tokens that `cost` returns for each item, which may exceed the burst.
    ///
    /// The adapter holds one item while it waits. [`into_parts`](ThrottledBy::into_parts) returns that item.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use futures_util::{StreamExt, stream};
    /// use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt};
    ///
    /// let limiter = Limiter::new(Policy::token_bucket(Rate::per_second(5), 5));
    /// let lines = stream::iter(["hello", "wide world"]).throttled_by(limiter, |line| line.len() as u64);
    /// let start = tokio::time::Instant::now();
    /// assert_eq!(lines.count().await, 2);
    /// assert_eq!(start.elapsed().as_secs(), 2);
    /// # }
    /// ```
    fn throttled_by<F>(self, limiter: Limiter, cost: F) -> ThrottledBy<Self, F>
    where
        F: FnMut(&Self::Item) -> u64,
    {
        ThrottledBy::new(self, limiter, cost)
    }

    /// Charges `limiter` one token per byte, and splits large chunks into paced parts without copying them.
    ///
    /// Errors and empty chunks cost no tokens, and are yielded in their original order.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use bytes::Bytes;
    /// use futures_util::{StreamExt, stream};
    /// use tokio_shaper::{Limiter, ShapeStreamExt};
    ///
    /// let body = stream::iter([std::io::Result::Ok(Bytes::from(vec![0; 110_000]))]);
    /// let start = tokio::time::Instant::now();
    /// assert!(body.throttled_bytes(Limiter::new("100kB/s".parse().unwrap())).count().await > 30);
    /// assert_eq!(start.elapsed().as_millis(), 1_000);
    /// # }
    /// ```
    fn throttled_bytes<E>(self, limiter: Limiter) -> ThrottledBytes<Self>
    where
        Self: Stream<Item = Result<Bytes, E>>,
    {
        ThrottledBytes::new(self, limiter)
    }
}

impl<S: Stream> ShapeStreamExt for S {}
