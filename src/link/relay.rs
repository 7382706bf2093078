//! The task that copies bytes between the far end of a connection and a real stream.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::end::End;
use super::stream_queue::StreamEnd;

const READ_BUFFER_BYTES: usize = 16 << 10;

/// Copies bytes in both directions until both have ended. An error in one direction loses no bytes of the other.
pub(super) async fn relay_stream(mut far_end: End, stream: impl AsyncRead + AsyncWrite) {
    let mut stream = pin!(stream);
    // Each buffer becomes `None` when its direction has ended.
    let mut to_stream = Some(CopyBuffer::default());
    let mut from_stream = Some(CopyBuffer::default());
    poll_fn(|cx| {
        if let Some(buffer) = &mut to_stream {
            if let Poll::Ready(result) = buffer.poll_copy(cx, Pin::new(&mut far_end), stream.as_mut()) {
                to_stream = None;
                far_end.abort_reader(result.err().map_or(ErrorKind::BrokenPipe, |error| error.kind()));
            }
        }
        if let Some(buffer) = &mut from_stream {
            if let Poll::Ready(result) = buffer.poll_copy(cx, stream.as_mut(), Pin::new(&mut far_end)) {
                from_stream = None;
                far_end.close_writer(
                    result.map_or_else(|error| StreamEnd::Error(error.kind()), |()| StreamEnd::Eof),
                );
            } else if buffer.bytes.is_empty() && far_end.poll_peer_closed(cx).is_ready() {
                from_stream = None;
            }
        }
        // A peer that is blocked in a write may never read the remaining bytes, so its output is discarded.
        let is_blocked = |buffer: &CopyBuffer| !buffer.bytes.is_empty() || buffer.read_error.is_some();
        if from_stream.is_none() && to_stream.as_ref().is_some_and(is_blocked) {
            _ = CopyBuffer::default().poll_copy(cx, stream.as_mut(), pin!(tokio::io::sink()));
        }
        if to_stream.is_none() && from_stream.is_none() { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// The state of a copy in one direction.
///
/// `tokio::io::copy` is unsuitable: it keeps its buffer allocated while it is idle, and it borrows the reader and the
/// writer, which the other direction also needs.
#[derive(Default)]
struct CopyBuffer {
    bytes: Vec<u8>,
    /// The length of the prefix of `bytes` that has been written.
    written_len: usize,
    is_eof: bool,
    /// A read error that is returned once the preceding bytes have been flushed.
    read_error: Option<ErrorKind>,
}

impl CopyBuffer {
    /// Copies from `reader` to `writer` until end of file, and then shuts down `writer`. After a read error it only
    /// flushes `writer`.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        mut reader: Pin<&mut impl AsyncRead>,
        mut writer: Pin<&mut impl AsyncWrite>,
    ) -> Poll<io::Result<()>> {
        while !self.is_eof {
            if let Some(kind) = self.read_error {
                ready!(writer.poll_flush(cx))?;
                return Poll::Ready(Err(kind.into()));
            }
            while self.written_len < self.bytes.len() {
                match ready!(writer.as_mut().poll_write(cx, &self.bytes[self.written_len..]))? {
                    0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                    byte_count => self.written_len += byte_count,
                }
            }
            self.bytes = Vec::new();
            self.written_len = 0;
            let mut storage = [MaybeUninit::uninit(); READ_BUFFER_BYTES];
            let mut read_buf = ReadBuf::uninit(&mut storage);
            match reader.as_mut().poll_read(cx, &mut read_buf) {
                Poll::Pending => {
                    ready!(writer.poll_flush(cx))?;
                    return Poll::Pending;
                }
                Poll::Ready(Err(error)) => self.read_error = Some(error.kind()),
                Poll::Ready(Ok(())) => {
                    self.bytes = read_buf.filled().to_vec();
                    self.is_eof = self.bytes.is_empty();
                }
            }
        }
        writer.poll_shutdown(cx)
    }
}
