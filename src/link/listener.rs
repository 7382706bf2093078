//! The listener and the connector, which open connections with TCP's three-way handshake.

use std::fmt;
use std::io::{self, ErrorKind};
#[cfg(feature = "axum")]
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};

use super::direction::{DOWN, UP};
use super::end::End;
use super::shared::LinkShared;
use super::transmitter::Transmitter;
use crate::time::Nanos;

/// Opens connections to one [`Listener`], from [`Link::listen`](super::Link::listen). Clones refer to the same listener.
///
/// With the `hyper` feature, it is a connector for hyper-util's client and for tonic's `connect_with_connector`.
#[derive(Clone)]
pub struct Connector {
    link: Arc<LinkShared>,
    sender: mpsc::UnboundedSender<Handshake>,
}

/// Accepts the connections of a [`Connector`], from [`Link::listen`](super::Link::listen).
///
/// With the `axum` feature, it is a listener for `axum::serve`. Dropping it resets the connections that it has not
/// accepted, and later connections are refused.
pub struct Listener {
    link: Arc<LinkShared>,
    backlog: Mutex<Backlog>,
}

struct Backlog {
    receiver: mpsc::UnboundedReceiver<Handshake>,
    /// The handshake that `accept` is waiting for. It is stored here so that it survives a cancellation.
    first: Option<Handshake>,
}

/// A connection that is established at the client.
struct Handshake {
    server_end: End,
    /// The local time of [`UP`] at which the client's acknowledgement arrives.
    completes_at: Nanos,
}

pub(super) fn create_listener(link: &Arc<LinkShared>) -> (Connector, Listener) {
    let (sender, receiver) = mpsc::unbounded_channel();
    let backlog = Mutex::new(Backlog { receiver, first: None });
    (Connector { link: Arc::clone(link), sender }, Listener { link: Arc::clone(link), backlog })
}

impl Connector {
    /// Opens a connection, and returns the end that writes [up](super::Link::up).
    ///
    /// It takes one round trip, and waits through a stall. As in TCP, it does not wait for [`Listener::accept`].
    ///
    /// # Errors
    ///
    /// [`ErrorKind::ConnectionRefused`], after the round trip, if the listener has been dropped.
    ///
    /// # Cancel safety
    ///
    /// A cancelled call opens no connection.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a Tokio runtime, or in one with no time driver.
    pub async fn connect(&self) -> io::Result<End> {
        tokio::task::coop::consume_budget().await;
        for direction in [UP, DOWN] {
            self.link.wait_until(direction, Transmitter::compute_signal_arrival).await;
        }
        let (connection_id, completes_at) = self
            .link
            .with_state(|state| (state.add_connection(), state.transmitters[UP].compute_signal_arrival()));
        let (client_end, server_end) = End::new_pair(&self.link, connection_id);
        match self.sender.send(Handshake { server_end, completes_at }) {
            Ok(()) => Ok(client_end),
            Err(_) => {
                Err(io::Error::new(ErrorKind::ConnectionRefused, "the link's listener has been dropped"))
            }
        }
    }
}

impl Listener {
    /// Waits for a connection, and returns the end that writes [down](super::Link::down).
    ///
    /// As in TCP, a connection is ready one latency after [`Connector::connect`] has returned, together with the
    /// client's first bytes. The call never fails. If no connector remains, it waits indefinitely.
    ///
    /// # Cancel safety
    ///
    /// A cancelled call loses no connection.
    ///
    /// # Panics
    ///
    /// If it has to wait outside a Tokio runtime, or in one with no time driver.
    pub async fn accept(&self) -> io::Result<End> {
        Ok(self.wait_for_connection().await)
    }

    async fn wait_for_connection(&self) -> End {
        let mut backlog = self.backlog.lock().await;
        if backlog.first.is_none() {
            backlog.first = backlog.receiver.recv().await;
        }
        if let Some(handshake) = &backlog.first {
            self.link.wait_until(UP, |_| handshake.completes_at).await;
        }
        match backlog.first.take() {
            Some(handshake) => handshake.server_end,
            None => std::future::pending().await,
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let Backlog { receiver, first } = self.backlog.get_mut();
        receiver.close();
        while let Some(handshake) = first.take().or_else(|| receiver.try_recv().ok()) {
            handshake.server_end.reset();
        }
    }
}

/// Connects to the listener, whatever the destination is. It requires the `hyper` feature.
#[cfg(feature = "hyper")]
impl<Destination> tower_service::Service<Destination> for Connector {
    type Response = hyper_util::rt::TokioIo<End>;
    type Error = io::Error;
    type Future = std::pin::Pin<Box<dyn Future<Output = io::Result<Self::Response>> + Send>>;

    fn poll_ready(&mut self, _: &mut std::task::Context<'_>) -> std::task::Poll<io::Result<()>> {
        std::task::Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Destination) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { connector.connect().await.map(hyper_util::rt::TokioIo::new) })
    }
}

/// Reports `127.0.0.1:80` as its own address, and an ephemeral port of `127.0.0.1` as each peer's. It requires the
/// `axum` feature.
#[cfg(feature = "axum")]
impl axum::serve::Listener for Listener {
    type Io = End;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (End, SocketAddr) {
        const FIRST_EPHEMERAL_PORT: u16 = 49_152;
        let end = self.wait_for_connection().await;
        let port_offset = end.serial_number() as u16 % (u16::MAX - FIRST_EPHEMERAL_PORT + 1);
        (end, (Ipv4Addr::LOCALHOST, FIRST_EPHEMERAL_PORT + port_offset).into())
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok((Ipv4Addr::LOCALHOST, 80).into())
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector").finish_non_exhaustive()
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener").finish_non_exhaustive()
    }
}
