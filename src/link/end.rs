//! One end of a connection over a link, and the handle that cuts that connection.

use std::fmt;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connection::Connection;
use super::direction::{DOWN, Direction, UP, reverse_direction};
use super::shared::{LinkShared, RetryTimer};
use super::state::{ConnectionId, LinkState};
use super::stream_queue::StreamEnd;
use super::transmitter::Transmitter;

/// One end of a connection over a [`Link`](super::Link). It is read and written like a TCP socket.
///
/// A write completes once the link has accepted the bytes, and a flush does nothing.
///
/// # Closing
///
/// An end closes as a TCP socket does on Linux. The other end can always read the bytes that were written first.
///
/// | This end is | The other end then reads | The other end's writes |
/// |---|---|---|
/// | shut down | end of file | succeed |
/// | dropped | end of file | fail with `BrokenPipe`, from one round trip after the first |
/// | dropped with bytes unread, including those in transit | `ConnectionReset` | fail from one latency after the drop |
///
/// `ConnectionReset` is reported once, by a read or a write, and not at all if this end was shut down before the drop.
/// Otherwise reads return end of file, and writes fail with `BrokenPipe`.
///
/// # Cancel safety
///
/// A read or write that is cancelled while it is pending has transferred no bytes, and blocks no other connection.
///
/// # Panics
///
/// If a read or write has to wait outside a Tokio runtime, or in one with no time driver.
pub struct End {
    connection: ConnectionHandle,
    write_direction: Direction,
    read_timer: RetryTimer,
    write_timer: RetryTimer,
}

/// Cuts one connection, from [`End::connection`] or [`Link::connections`](super::Link::connections).
///
/// It does not keep the connection open.
#[derive(Clone)]
pub struct ConnectionHandle {
    link: Arc<LinkShared>,
    id: ConnectionId,
}

impl ConnectionHandle {
    pub(super) fn new(link: &Arc<LinkShared>, id: ConnectionId) -> Self {
        Self { link: Arc::clone(link), id }
    }

    /// Breaks this connection as [`Handle::cut`](super::Handle::cut) breaks all. It does nothing if both ends have been
    /// dropped.
    #[doc(alias = "disconnect")]
    pub fn cut(&self, kind: ErrorKind) {
        self.update_connection(|connection, transmitters| connection.disconnect(transmitters, kind));
    }

    fn update_connection(&self, update: impl FnOnce(&mut Connection, &mut [Transmitter; 2])) {
        self.link.with_state(|state| state.update_connection(self.id, update));
    }
}

impl End {
    /// Creates the ends of a new connection. The first writes up, and the second down.
    pub(super) fn new_pair(link: &Arc<LinkShared>, connection_id: ConnectionId) -> (Self, Self) {
        let create_end = |write_direction| Self {
            connection: ConnectionHandle::new(link, connection_id),
            write_direction,
            read_timer: RetryTimer::default(),
            write_timer: RetryTimer::default(),
        };
        (create_end(UP), create_end(DOWN))
    }

    /// Returns a handle that can cut this connection, even after this end has been moved elsewhere.
    pub fn connection(&self) -> ConnectionHandle {
        self.connection.clone()
    }

    #[cfg(feature = "axum")]
    pub(super) fn serial_number(&self) -> u64 {
        self.connection.id.serial_number
    }

    /// Returns `Ready` once the other end can no longer receive. It must not be called while a write is pending.
    pub(super) fn poll_peer_closed(&self, cx: &mut Context<'_>) -> Poll<()> {
        let ConnectionHandle { link, id } = &self.connection;
        let is_open = link.with_state(|state| state.check_peer_open(*id, self.write_direction, cx.waker()));
        if is_open { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Closes the write side. The other end reads `end` after the bytes that have been written.
    pub(super) fn close_writer(&self, end: StreamEnd) {
        self.connection.update_connection(|connection, transmitters| {
            connection.close_writer(transmitters, self.write_direction, end);
        });
    }

    /// Closes the read side, so that the other end's writes fail with `kind`.
    pub(super) fn abort_reader(&self, kind: ErrorKind) {
        self.connection.update_connection(|connection, transmitters| {
            connection.abort_reader(transmitters, reverse_direction(self.write_direction), kind);
        });
    }

    /// Closes this end with a reset, even if it has no unread bytes.
    pub(super) fn reset(self) {
        self.connection.update_connection(|connection, transmitters| {
            connection.reset_end(transmitters, self.write_direction)
        });
    }
}

impl AsyncRead for End {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { connection, write_direction, read_timer, .. } = self.get_mut();
        let (direction, max_len) = (reverse_direction(*write_direction), buf.remaining());
        let needs_time = |state: &LinkState| state.arrived_bytes(connection.id, direction) < max_len;
        connection.link.poll_io(cx, read_timer, needs_time, |state, waker| {
            state.try_read(connection.id, direction, buf, waker)
        })
    }
}

impl AsyncWrite for End {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        let Self { connection, write_direction, write_timer, .. } = self.get_mut();
        connection.link.poll_io(
            cx,
            write_timer,
            |_| true,
            |state, waker| state.try_write(connection.id, *write_direction, buf, waker),
        )
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close_writer(StreamEnd::Eof);
        Poll::Ready(Ok(()))
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.connection.update_connection(|connection, transmitters| {
            connection.close_end(transmitters, self.write_direction);
            connection.end_count -= 1;
        });
    }
}

/// Lets hyper-util's pooled client connect over a link. It requires the `hyper` feature.
#[cfg(feature = "hyper")]
impl hyper_util::client::legacy::connect::Connection for End {
    fn connected(&self) -> hyper_util::client::legacy::connect::Connected {
        hyper_util::client::legacy::connect::Connected::new()
    }
}

impl fmt::Debug for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("End").field("connection", &self.connection.id.serial_number).finish_non_exhaustive()
    }
}

impl fmt::Debug for ConnectionHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ConnectionHandle").field(&self.id.serial_number).finish()
    }
}
