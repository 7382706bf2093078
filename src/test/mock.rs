//! A mock I/O object with configurable delays, short transfers and errors.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_core::Stream;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Sleep;

/// The size in bytes of the stream's chunks, unless [`Mock::at_most`] sets a smaller one.
const CHUNK_SIZE: usize = 8 * 1024;

/// A reader that returns zeros, a writer that discards its input, and a stream of chunks of zeros.
///
/// By default it is always ready and never ends. Reads, writes and stream items all count towards the same limits.
#[derive(Debug)]
pub struct Mock {
    max_bytes_per_call: usize,
    delay: Duration,
    /// The delay of a pending read or stream item.
    read_sleep: Option<Pin<Box<Sleep>>>,
    /// The delay of a pending write, which may belong to another task.
    write_sleep: Option<Pin<Box<Sleep>>>,
    /// The number of bytes until the end.
    remaining_bytes: u64,
    /// The error that is returned at the end, instead of end of file.
    error: Option<ErrorKind>,
}

#[derive(Clone, Copy)]
enum Operation {
    Read,
    Write,
}

impl Mock {
    /// Creates a mock that is always ready.
    pub fn new() -> Self {
        Self {
            max_bytes_per_call: usize::MAX,
            delay: Duration::ZERO,
            read_sleep: None,
            write_sleep: None,
            remaining_bytes: u64::MAX,
            error: None,
        }
    }

    /// Limits each call to transferring at most `max_bytes`.
    #[must_use]
    pub fn at_most(self, max_bytes: usize) -> Self {
        Self { max_bytes_per_call: max_bytes, ..self }
    }

    /// Makes each call pending for `delay` before it completes. A read and a write may be pending at once.
    #[must_use]
    pub fn delay(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    /// After `byte_count` bytes, reads return end of file, the stream ends, and writes accept zero bytes.
    #[must_use]
    pub fn end_after(self, byte_count: u64) -> Self {
        Self { remaining_bytes: byte_count, error: None, ..self }
    }

    /// After `byte_count` bytes, every read, write and stream item is an error of `kind`.
    #[must_use]
    pub fn fail_after(self, byte_count: u64, kind: ErrorKind) -> Self {
        Self { remaining_bytes: byte_count, error: Some(kind), ..self }
    }

    /// Waits for the delay, and returns how many of `requested_len` bytes are transferred.
    fn poll_transfer(
        &mut self,
        cx: &mut Context<'_>,
        operation: Operation,
        requested_len: usize,
    ) -> Poll<io::Result<usize>> {
        // Consume Tokio's cooperative budget as a socket does, so that other tasks run and a paused clock can advance.
        let coop_budget = ready!(tokio::task::coop::poll_proceed(cx));
        if !self.delay.is_zero() {
            let sleep = match operation {
                Operation::Read => &mut self.read_sleep,
                Operation::Write => &mut self.write_sleep,
            };
            ready!(sleep.get_or_insert_with(|| Box::pin(tokio::time::sleep(self.delay))).as_mut().poll(cx));
            *sleep = None;
        }
        coop_budget.made_progress();
        if let (0, Some(kind)) = (self.remaining_bytes, self.error) {
            return Poll::Ready(Err(kind.into()));
        }
        let transferred_len = self.remaining_bytes.min(requested_len.min(self.max_bytes_per_call) as u64);
        self.remaining_bytes -= transferred_len;
        Poll::Ready(Ok(transferred_len as usize))
    }
}

impl Default for Mock {
    fn default() -> Self {
        Self::new()
    }
}

impl AsyncRead for Mock {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_transfer(cx, Operation::Read, buf.remaining()).map_ok(|transferred_len| {
            buf.initialize_unfilled_to(transferred_len).fill(0);
            buf.advance(transferred_len);
        })
    }
}

impl AsyncWrite for Mock {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_transfer(cx, Operation::Write, buf.len())
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_transfer(cx, Operation::Write, bufs.iter().map(|buf| buf.len()).sum())
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Stream for Mock {
    type Item = io::Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        static ZEROS: [u8; CHUNK_SIZE] = [0; CHUNK_SIZE];
        let transferred_len = ready!(self.poll_transfer(cx, Operation::Read, CHUNK_SIZE))?;
        Poll::Ready((transferred_len > 0).then(|| Ok(Bytes::from_static(&ZEROS[..transferred_len]))))
    }
}
