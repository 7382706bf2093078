//! The async wrapper and its configuration.

use std::io::{self, SeekFrom};
use std::pin::Pin;
use std::task::{Context, Poll};

#[cfg(feature = "hyper")]
use hyper_util::client::legacy::connect::{Connected, Connection};
use pin_project_lite::pin_project;
use tokio::io::AsyncSeek;

use super::limits::{Direction, IoLimits};
use crate::limiter::Limiter;

pin_project! {
    /// Limits the bandwidth of a socket, a file or any other I/O object, at one token per byte.
    ///
    /// The wrapper buffers no data. It waits for tokens, shortens the call to the number acquired, and charges for the
    /// bytes that were transferred. Flush, shutdown and seek are forwarded without a wait. Any number of connections
    /// may share a limiter, and so may both directions of one connection. Backlogged connections receive equal shares,
    /// regardless of their buffer sizes.
    ///
    /// With the `futures-io` feature it also implements that crate's traits. For `std::io`, use
    /// [`blocking::Throttled`](crate::blocking::Throttled).
    ///
    /// Placed below TLS it counts the encrypted bytes, and above TLS the plaintext. After the inner writer was pending,
    /// the next write passes it at least as many bytes, up to 16 KiB, as OpenSSL requires.
    ///
    /// A writer that is the only user of a bucket sleeps until the bucket is 50 ms short of its burst, or half full if
    /// that is later. A larger burst therefore gives fewer, larger writes. It never waits more than 50 ms after the
    /// tokens for its whole buffer have accrued.
    ///
    /// # Cancel safety
    ///
    /// Each call is as cancel safe as it is on the inner object. A call that is cancelled while it waits has
    /// transferred no bytes, and does not delay other callers.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a Tokio runtime, or in one with no time driver.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// use tokio::io::AsyncWriteExt;
    /// use tokio_shaper::{Limiter, Throttled};
    ///
    /// let link = Limiter::new("1MB/s".parse()?);
    /// let mut socket = Throttled::new(tokio::io::sink()).limit_writes(link);
    ///
    /// let start = tokio::time::Instant::now();
    /// socket.write_all(&vec![0; 2_100_000]).await?;
    /// assert_eq!(start.elapsed().as_millis(), 2_000); // The first 100 kB are the burst.
    /// # Ok(()) }
    /// ```
    #[derive(Debug)]
    pub struct Throttled<T> {
        #[pin]
        inner: T,
        limits: IoLimits,
    }
}

impl<T> Throttled<T> {
    /// Wraps `inner`. Neither direction is limited until a limiter is set.
    pub fn new(inner: T) -> Self {
        Self { inner, limits: IoLimits::new() }
    }

    limiter_settings!();

    /// Charges `limiter` one token for each read, for example to limit a disk's IOPS in addition to its bandwidth.
    ///
    /// While a read waits for one of its two limiters, it debits nothing from the other. An ancestor that the two
    /// limiters share is charged for both the operation and the bytes.
    #[must_use]
    pub fn limit_read_ops(mut self, limiter: Limiter) -> Self {
        self.limits.set_op_limiter(Direction::Read, limiter);
        self
    }

    /// Charges `limiter` one token for each write. See [`limit_read_ops`](Self::limit_read_ops).
    #[must_use]
    pub fn limit_write_ops(mut self, limiter: Limiter) -> Self {
        self.limits.set_op_limiter(Direction::Write, limiter);
        self
    }

    crate::accessors::impl_accessors!(T);

    /// Returns the inner object. No data is lost, because the wrapper buffers none.
    pub fn into_inner(self) -> T {
        self.inner
    }

    #[inline(always)]
    pub(super) fn project_parts(self: Pin<&mut Self>) -> (Pin<&mut T>, &mut IoLimits) {
        let this = self.project();
        (this.inner, this.limits)
    }
}

impl<T: AsyncSeek> AsyncSeek for Throttled<T> {
    fn start_seek(self: Pin<&mut Self>, position: SeekFrom) -> io::Result<()> {
        let this = self.project();
        this.limits.refund_peeked();
        this.inner.start_seek(position)
    }

    fn poll_complete(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<u64>> {
        self.project().inner.poll_complete(cx)
    }
}

/// Lets the connector of a pooled client return throttled connections. Requires the `hyper` feature.
#[cfg(feature = "hyper")]
impl<T: Connection> Connection for Throttled<T> {
    fn connected(&self) -> Connected {
        self.inner.connected()
    }
}
