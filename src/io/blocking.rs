//! Bandwidth limits for blocking `std::io` readers and writers.

use std::io::{self, BufRead, IoSlice, Read, Seek, SeekFrom, Write};
use std::task::{Context, Poll, Waker};

use super::limits::{Direction, IoLimits};
use super::vectored;
use crate::limiter::{BlockingRef, Limiter};
use crate::time::NEVER;

/// Limits the bandwidth of a blocking file, socket or pipe. No runtime is needed.
///
/// This is [`Throttled`](crate::Throttled) for `std::io`. Each direction is a flow, so it receives the same share of a
/// limiter as an async connection. Do not use it in async code, where it would stall the thread's other tasks.
///
/// A write acquires its tokens first. A read acquires them after the inner reader returns, and before it returns the bytes,
/// so an idle reader holds none. At the inner object, each concurrent call may therefore exceed the rate bound by its own
/// size. A call that is blocked in the inner object does not delay other callers.
///
/// # Panics
///
/// If it has to wait under a paused clock, because the thread parks in real time.
///
/// ```
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use std::io::Write;
/// use tokio_shaper::{Limiter, Policy, blocking};
///
/// let link = Limiter::new(Policy::from_bwlimit("1M")?);
/// let mut archive = blocking::Throttled::new(Vec::new()).limit_writes(link);
/// archive.write_all(&[0; 200_000])?;
/// # Ok(()) }
/// ```
#[derive(Debug)]
pub struct Throttled<T> {
    inner: T,
    limits: IoLimits<BlockingRef<Limiter>>,
}

impl<T> Throttled<T> {
    /// Wraps `inner`. Neither direction is limited until a limiter is set.
    pub fn new(inner: T) -> Self {
        Self { inner, limits: IoLimits::new() }
    }

    limiter_settings!();

    /// Returns a reference to the inner object.
    pub fn get_ref(&self) -> &T {
        &self.inner
    }

    /// Returns a mutable reference to the inner object. I/O through it bypasses the limits.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.inner
    }

    /// Returns the inner object. No data is lost, because the wrapper buffers none.
    pub fn into_inner(self) -> T {
        self.inner
    }

    /// Waits for tokens, and calls `write` with the inner writer and as many of `len` bytes as the tokens cover.
    #[inline(always)]
    fn write_limited(
        &mut self,
        len: usize,
        mut write: impl FnMut(&mut T, usize) -> io::Result<usize>,
    ) -> io::Result<usize> {
        block_until_ready(&mut self.limits, Direction::Write, |limits, cx| {
            // `WouldBlock` is reported to the limits as `Pending`, so that they do not shorten the retry.
            let mut would_block_error = None;
            let result = limits.poll_write(cx, len, |_: &mut Context<'_>, allowed_len| {
                match write(&mut self.inner, allowed_len) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                        would_block_error = Some(error);
                        Poll::Pending
                    }
                    result => Poll::Ready(result),
                }
            });
            match would_block_error {
                Some(error) => Poll::Ready(Err(error)),
                None => result,
            }
        })
    }
}

/// Calls `poll` until it is ready, parking the thread while it waits for the byte limiters of `direction`.
#[inline(always)]
fn block_until_ready<R>(
    limits: &mut IoLimits<BlockingRef<Limiter>>,
    direction: Direction,
    mut poll: impl FnMut(&mut IoLimits<BlockingRef<Limiter>>, &mut Context<'_>) -> Poll<R>,
) -> R {
    if let Poll::Ready(output) = poll(limits, &mut Context::from_waker(Waker::noop())) {
        return output;
    }
    let limiters = Vec::from_iter(limits.byte_limiters(direction).cloned());
    let (first, others) =
        limiters.split_first().expect("`poll` is pending only while it waits for a byte limiter");
    first
        .park_until(others, NEVER, |cx| poll(limits, cx))
        .expect("a wait with the deadline `NEVER` cannot time out")
}

impl<T: Read> Read for Throttled<T> {
    fn read(&mut self, buf: &mut [u8]) -> io::Result<usize> {
        // A read may block indefinitely, so it pays afterwards, and holds no tokens meanwhile.
        self.limits.refund_peeked();
        let allowed_len = self.limits.compute_read_len(buf.len());
        let read_len = self.inner.read(&mut buf[..allowed_len])?;
        block_until_ready(&mut self.limits, Direction::Read, |limits, cx| {
            limits.poll_pay_for_read(cx, read_len)
        });
        Ok(read_len)
    }
}

/// `fill_buf` returns only as many bytes as it has acquired tokens for, and `consume` charges for the bytes consumed.
impl<T: BufRead> BufRead for Throttled<T> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let bytes = self.inner.fill_buf()?;
        let allowed_len = block_until_ready(&mut self.limits, Direction::Read, |limits, cx| {
            limits.poll_peek(cx, bytes.len())
        });
        Ok(&bytes[..allowed_len])
    }

    fn consume(&mut self, amount: usize) {
        self.inner.consume(amount);
        self.limits.consume(amount);
    }
}

impl<T: Write> Write for Throttled<T> {
    #[inline]
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        self.write_limited(buf.len(), |inner, allowed_len| inner.write(&buf[..allowed_len]))
    }

    fn write_vectored(&mut self, bufs: &[IoSlice<'_>]) -> io::Result<usize> {
        let len = vectored::total_len(bufs);
        self.write_limited(len, |inner, allowed_len| {
            vectored::write_prefix(allowed_len, len, bufs, |bufs| inner.write_vectored(bufs))
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        self.inner.flush()
    }
}

impl<T: Seek> Seek for Throttled<T> {
    fn seek(&mut self, position: SeekFrom) -> io::Result<u64> {
        self.limits.refund_peeked();
        self.inner.seek(position)
    }

    fn stream_position(&mut self) -> io::Result<u64> {
        self.inner.stream_position()
    }
}
