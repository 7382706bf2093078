//! `AsyncRead` and `AsyncBufRead` for `Throttled`.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, ReadBuf};

use super::throttled::Throttled;

impl<T: AsyncRead> AsyncRead for Throttled<T> {
    #[inline(always)]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (inner, limits) = self.project_parts();
        let capacity = buf.remaining();
        let result = limits.poll_read(cx, capacity, |cx: &mut Context<'_>, allowed_len| {
            let result = if allowed_len == capacity {
                inner.poll_read(cx, buf)
            } else {
                pin!(inner.take(allowed_len as u64)).poll_read(cx, buf)
            };
            result.map_ok(|()| capacity - buf.remaining())
        });
        result.map_ok(drop)
    }
}

/// `fill_buf` returns only as many bytes as it has acquired tokens for, and `consume` charges for the bytes consumed.
///
/// Bytes count against the limit from the first `fill_buf` that returns them. They remain available until they are
/// consumed, however late that is.
impl<T: AsyncBufRead> AsyncBufRead for Throttled<T> {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let (inner, limits) = self.project_parts();
        let bytes = ready!(inner.poll_fill_buf(cx))?;
        limits.poll_peek(cx, bytes.len()).map(|allowed_len| Ok(&bytes[..allowed_len]))
    }

    fn consume(self: Pin<&mut Self>, amount: usize) {
        let (inner, limits) = self.project_parts();
        inner.consume(amount);
        limits.consume(amount);
    }
}
