//! A wrapper that records the transfers of an I/O object, a stream or a sink in a timeline.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;
use pin_project_lite::pin_project;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::timeline::Timeline;

pin_project! {
    /// A reader, a writer, a stream or a sink that records its transfers in a [`Timeline`].
    ///
    /// See [`Timeline::watch`].
    #[derive(Debug)]
    pub struct Watched<T, C = ()> {
        #[pin]
        inner: T,
        timeline: Timeline,
        cost: C,
        recorded_directions: RecordedDirections,
    }
}

/// The directions whose transfers are recorded. A stream's items count as reads, and a sink's as writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RecordedDirections {
    Reads,
    Writes,
    Both,
}

impl Timeline {
    /// Wraps `inner` so that it records its transfers in both directions in this timeline: bytes for a reader or a
    /// writer, and one token per item for a stream or a sink.
    ///
    /// To observe what reaches a socket, put this wrapper inside the [`Throttled`](crate::Throttled). To observe what a
    /// paced stream yields, put it outside.
    pub fn watch<T>(&self, inner: T) -> Watched<T> {
        Watched::new(inner, self.clone(), (), RecordedDirections::Both)
    }

    /// Like [`watch`](Self::watch), but records only the bytes that are read, or the items of a stream.
    pub fn watch_reads<T>(&self, inner: T) -> Watched<T> {
        Watched::new(inner, self.clone(), (), RecordedDirections::Reads)
    }

    /// Like [`watch`](Self::watch), but records only the bytes that are written, or the items of a sink.
    pub fn watch_writes<T>(&self, inner: T) -> Watched<T> {
        Watched::new(inner, self.clone(), (), RecordedDirections::Writes)
    }

    /// Wraps `stream` so that it records `cost(&item)` tokens for each item, such as the length of a chunk.
    pub fn watch_by<S: Stream>(
        &self,
        stream: S,
        cost: fn(&S::Item) -> u64,
    ) -> Watched<S, fn(&S::Item) -> u64> {
        Watched::new(stream, self.clone(), cost, RecordedDirections::Reads)
    }

    /// Wraps `sink` so that it records `cost(&item)` tokens for each item that it accepts.
    pub fn watch_sink_by<S: Sink<I>, I>(&self, sink: S, cost: fn(&I) -> u64) -> Watched<S, fn(&I) -> u64> {
        Watched::new(sink, self.clone(), cost, RecordedDirections::Writes)
    }
}

impl<T, C> Watched<T, C> {
    fn new(inner: T, timeline: Timeline, cost: C, recorded_directions: RecordedDirections) -> Self {
        Self { inner, timeline, cost, recorded_directions }
    }

    fn record_transfer(&self, direction: RecordedDirections, amount: u64) {
        if self.recorded_directions == direction || self.recorded_directions == RecordedDirections::Both {
            self.timeline.record(amount);
        }
    }

    crate::accessors::impl_accessors!(T);

    /// Consumes the wrapper, and returns the inner value.
    pub fn into_inner(self) -> T {
        self.inner
    }

    /// Polls `inner` with `poll_inner`, and records the number of bytes that it returns.
    fn poll_transfer(
        mut self: Pin<&mut Self>,
        direction: RecordedDirections,
        poll_inner: impl FnOnce(Pin<&mut T>) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let byte_count = ready!(poll_inner(self.as_mut().project().inner))?;
        self.record_transfer(direction, byte_count as u64);
        Poll::Ready(Ok(byte_count))
    }
}

impl<T: AsyncRead> AsyncRead for Watched<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let initial_capacity = buf.remaining();
        self.poll_transfer(RecordedDirections::Reads, |inner| {
            inner.poll_read(cx, buf).map_ok(|()| initial_capacity - buf.remaining())
        })
        .map_ok(drop)
    }
}

impl<T: AsyncBufRead> AsyncBufRead for Watched<T> {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        self.project().inner.poll_fill_buf(cx)
    }

    fn consume(self: Pin<&mut Self>, amount: usize) {
        self.record_transfer(RecordedDirections::Reads, amount as u64);
        self.project().inner.consume(amount);
    }
}

impl<T: AsyncWrite> AsyncWrite for Watched<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_transfer(RecordedDirections::Writes, |inner| inner.poll_write(cx, buf))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_transfer(RecordedDirections::Writes, |inner| inner.poll_write_vectored(cx, bufs))
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().inner.poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.project().inner.poll_shutdown(cx)
    }
}

impl<T: Stream, C> Watched<T, C> {
    fn poll_item(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        cost: impl FnOnce(&T::Item) -> u64,
    ) -> Poll<Option<T::Item>> {
        let item = ready!(self.as_mut().project().inner.poll_next(cx));
        self.record_transfer(RecordedDirections::Reads, item.as_ref().map_or(0, cost));
        Poll::Ready(item)
    }
}

impl<T: Stream> Stream for Watched<T> {
    type Item = T::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T::Item>> {
        self.poll_item(cx, |_| 1)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.size_hint()
    }
}

impl<T: Stream> Stream for Watched<T, fn(&T::Item) -> u64> {
    type Item = T::Item;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<T::Item>> {
        let cost = self.cost;
        self.poll_item(cx, cost)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.inner.size_hint()
    }
}

macro_rules! impl_sink {
    ($($cost:ty => $compute_cost:expr),*) => {$(
        impl<T: Sink<I>, I> Sink<I> for Watched<T, $cost> {
            type Error = T::Error;

            fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), T::Error>> {
                self.project().inner.poll_ready(cx)
            }

            fn start_send(mut self: Pin<&mut Self>, item: I) -> Result<(), T::Error> {
                let cost = $compute_cost(self.cost, &item);
                self.as_mut().project().inner.start_send(item)?;
                self.record_transfer(RecordedDirections::Writes, cost);
                Ok(())
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), T::Error>> {
                self.project().inner.poll_flush(cx)
            }

            fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<(), T::Error>> {
                self.project().inner.poll_close(cx)
            }
        }
    )*};
}
impl_sink!(() => |(), _| 1, fn(&I) -> u64 => |cost: fn(&I) -> u64, item| cost(item));
