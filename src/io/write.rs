//! `AsyncWrite` for `Throttled`.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::AsyncWrite;

use super::throttled::Throttled;
use super::vectored;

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

    fn is_write_vectored(&self) -> bool {
        self.get_ref().is_write_vectored()
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_pin_mut().poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_pin_mut().poll_shutdown(cx)
    }
}
