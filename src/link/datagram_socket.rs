//! One socket of a datagram pair over a link.

use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use tokio::io::ReadBuf;

use super::direction::{DOWN, Direction, UP, reverse_direction};
use super::io_attempt::IoAttempt;
use super::shared::{LinkShared, RetryTimer};
use super::state::LinkState;
use crate::sys::lock;

/// The maximum payload of UDP over IPv4.
const MAX_DATAGRAM_LEN: usize = 65_507;

/// One socket of a [datagram pair](super::Link::datagram_pair). It is used like a connected `tokio::net::UdpSocket`.
///
/// Datagrams keep their boundaries. The rate counts their payload, with no headers. A socket buffers 64 MiB of unread
/// datagrams, or the [queue limit](super::Link::queue_limit) if that is more, and drops those that arrive beyond it.
///
/// Dropping a socket sends nothing to its peer. The datagrams that it has sent are still delivered.
///
/// # Cancel safety
///
/// A send or receive that is cancelled while it is pending has transferred no datagram.
///
/// # Panics
///
/// If a receive has to wait outside a Tokio runtime, or in one with no time driver.
pub struct DatagramSocket {
    link: Arc<LinkShared>,
    pair_id: usize,
    send_direction: Direction,
    /// The timer of [`poll_recv`](Self::poll_recv). Each call of [`recv`](Self::recv) has its own.
    poll_timer: Mutex<RetryTimer>,
}

impl DatagramSocket {
    /// Creates a pair. The first socket sends up, and the second down.
    pub(super) fn new_pair(link: &Arc<LinkShared>) -> (Self, Self) {
        let pair_id = link.with_state(LinkState::add_datagram_pair);
        let create_socket = |send_direction| Self {
            link: Arc::clone(link),
            pair_id,
            send_direction,
            poll_timer: Mutex::default(),
        };
        (create_socket(UP), create_socket(DOWN))
    }

    /// Sends `buf` as one datagram, and returns its length, even if the link loses or drops it.
    ///
    /// It never waits for the link. Like Tokio's sockets, it yields when the task has used its cooperative budget.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if `buf` is longer than UDP's maximum of 65,507 bytes.
    pub async fn send(&self, buf: &[u8]) -> io::Result<usize> {
        poll_fn(|cx| self.poll_send(cx, buf)).await
    }

    /// The poll form of [`send`](Self::send).
    pub fn poll_send(&self, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        Poll::Ready(self.try_send(buf))
    }

    /// The synchronous form of [`send`](Self::send). It never returns [`ErrorKind::WouldBlock`].
    pub fn try_send(&self, buf: &[u8]) -> io::Result<usize> {
        if buf.len() > MAX_DATAGRAM_LEN {
            let message =
                format!("a datagram must be at most {MAX_DATAGRAM_LEN} bytes, got {} bytes", buf.len());
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        self.link.with_state(|state| {
            let (datagrams, transmitters, wakers) = state.borrow_datagrams();
            datagrams.send_datagram(transmitters, self.pair_id, self.send_direction, buf, wakers);
        });
        Ok(buf.len())
    }

    /// Waits for a datagram, copies it to `buf`, and returns the number of bytes copied.
    ///
    /// The part of the datagram that does not fit is discarded. Several tasks may wait at once.
    pub async fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        let mut buf = ReadBuf::new(buf);
        let mut timer = RetryTimer::default();
        poll_fn(|cx| self.poll_with_timer(cx, &mut timer, &mut buf)).await?;
        Ok(buf.filled().len())
    }

    /// The poll form of [`recv`](Self::recv). Only the waker of the latest call is certain to be woken.
    pub fn poll_recv(&self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.poll_with_timer(cx, &mut lock(&self.poll_timer), buf)
    }

    /// Receives a datagram that has already arrived, as [`recv`](Self::recv) does.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WouldBlock`] if there is none.
    pub fn try_recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        let mut buf = ReadBuf::new(buf);
        match self.link.with_state(|state| self.try_receive(state, &mut buf, None)) {
            IoAttempt::Ready(result) => result.map(|()| buf.filled().len()).map_err(io::Error::from),
            IoAttempt::RetryAt(_) => Err(ErrorKind::WouldBlock.into()),
        }
    }

    fn poll_with_timer(
        &self,
        cx: &mut Context<'_>,
        timer: &mut RetryTimer,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let direction = reverse_direction(self.send_direction);
        let needs_time = |state: &LinkState| !state.has_received_datagram(self.pair_id, direction);
        self.link.poll_io(cx, timer, needs_time, |state, waker| self.try_receive(state, buf, Some(waker)))
    }

    fn try_receive(
        &self,
        state: &mut LinkState,
        buf: &mut ReadBuf<'_>,
        waker: Option<&Waker>,
    ) -> IoAttempt<()> {
        let (datagrams, transmitters, _) = state.borrow_datagrams();
        datagrams.try_receive(transmitters, self.pair_id, reverse_direction(self.send_direction), buf, waker)
    }
}

impl Drop for DatagramSocket {
    fn drop(&mut self) {
        self.link.with_state(|state| {
            let (datagrams, transmitters, _) = state.borrow_datagrams();
            datagrams.close_receiver(transmitters, self.pair_id, reverse_direction(self.send_direction));
        });
    }
}

impl fmt::Debug for DatagramSocket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DatagramSocket").field("pair", &self.pair_id).finish_non_exhaustive()
    }
}
