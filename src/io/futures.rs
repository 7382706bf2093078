//! The `futures-io` trait implementations for `Throttled`.

use std::io::{self, IoSlice, SeekFrom};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncBufRead, AsyncRead, AsyncSeek, AsyncWrite};

use super::throttled::Throttled;
use super::vectored;

impl<T: AsyncRead> AsyncRead for Throttled<T> {
    #[inline]
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        let (inner, limits) = self.project_parts();
        limits.poll_read(cx, buf.len(), |cx: &mut Context<'_>, allowed_len| {
            inner.poll_read(cx, &mut buf[..allowed_len])
        })
    }
}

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

impl<T: AsyncWrite> AsyncWrite for Throttled<T> {
    #[inline]
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let (inner, limits) = self.project_parts();
        limits.poll_write(cx, buf.len(), |cx: &mut Context<'_>, allowed_len| {
            inner.poll_write(cx, &buf[..allowed_len])
        })
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let (inner, limits) = self.project_parts();
        let len = vectored::total_len(bufs);
        limits.poll_write(cx, len, |cx: &mut Context<'_>, allowed_len| {
            vectored::write_prefix(allowed_len, len, bufs, |bufs| inner.poll_write_vectored(cx, bufs))
        })
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_pin_mut().poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_pin_mut().poll_close(cx)
    }
}

impl<T: AsyncSeek> AsyncSeek for Throttled<T> {
    fn poll_seek(self: Pin<&mut Self>, cx: &mut Context<'_>, position: SeekFrom) -> Poll<io::Result<u64>> {
        let (inner, limits) = self.project_parts();
        limits.refund_peeked();
        inner.poll_seek(cx, position)
    }
}
