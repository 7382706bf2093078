//! [`ShapedListener`], a listener for `axum::serve` that throttles whole connections.

use std::fmt;
use std::io;

use axum::serve::{Listener, ListenerExt, TapIo};

use crate::io::Throttled;
use crate::limiter::Limiter;
use crate::policy::Policy;

/// A listener that limits the accept rate, and throttles each connection under a shared parent limiter.
///
/// All bytes of a connection are charged, including the HTTP headers.
///
/// ```no_run
/// # async fn run(app: axum::Router) -> Result<(), Box<dyn std::error::Error>> {
/// use std::net::SocketAddr;
/// use tokio_shaper::Limiter;
/// use tokio_shaper::http::ShapedListener;
///
/// let listener = ShapedListener::new(tokio::net::TcpListener::bind("127.0.0.1:3000").await?)
///     .accepts(Limiter::new("500/s".parse()?))
///     .writes(Limiter::new("100MB/s".parse()?), "5MB/s".parse()?)
///     .with_connect_info();
/// axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
/// # Ok(()) }
/// ```
pub struct ShapedListener<L: Listener> {
    inner: L,
    accept_limiter: Option<Limiter>,
    read_limits: Option<ConnectionLimits>,
    write_limits: Option<ConnectionLimits>,
    /// An accepted connection that is waiting for its token. It is stored here so that cancelling `accept` does not
    /// drop it.
    pending_connection: Option<(L::Io, L::Addr)>,
}

/// The bandwidth limits for one direction.
struct ConnectionLimits {
    parent: Limiter,
    per_connection: Policy,
}

impl ConnectionLimits {
    fn create_limiter(&self) -> Limiter {
        self.parent.child(self.per_connection.clone())
    }
}

type TapFn<Io> = fn(&mut Throttled<Io>);

impl<L: Listener> ShapedListener<L> {
    /// Wraps `inner` without any limits.
    pub fn new(inner: L) -> Self {
        Self { inner, accept_limiter: None, read_limits: None, write_limits: None, pending_connection: None }
    }

    /// Charges `limiter` one token per connection. Excess connections wait in the operating system's listen backlog.
    #[must_use]
    pub fn accepts(self, limiter: Limiter) -> Self {
        Self { accept_limiter: Some(limiter), ..self }
    }

    /// Limits the bytes read from each connection by `per_connection`, and their total by `parent`.
    #[must_use]
    pub fn reads(self, parent: Limiter, per_connection: Policy) -> Self {
        Self { read_limits: Some(ConnectionLimits { parent, per_connection }), ..self }
    }

    /// Limits the bytes written to each connection by `per_connection`, and their total by `parent`.
    #[must_use]
    pub fn writes(self, parent: Limiter, per_connection: Policy) -> Self {
        Self { write_limits: Some(ConnectionLimits { parent, per_connection }), ..self }
    }

    /// Wraps the listener so that axum can provide `ConnectInfo` for its connections.
    ///
    /// `TapIo` is the only wrapper for which axum does so with any address type.
    pub fn with_connect_info(self) -> TapIo<Self, TapFn<L::Io>> {
        self.tap_io((|_| {}) as TapFn<L::Io>)
    }
}

impl<L: Listener> Listener for ShapedListener<L> {
    type Io = Throttled<L::Io>;
    type Addr = L::Addr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            if let (Some(limiter), Some(_)) = (&self.accept_limiter, &self.pending_connection) {
                limiter.acquire(1).await;
            }
            if let Some((io, address)) = self.pending_connection.take() {
                let mut io = Throttled::new(io);
                io.set_read_limiter(self.read_limits.as_ref().map(ConnectionLimits::create_limiter));
                io.set_write_limiter(self.write_limits.as_ref().map(ConnectionLimits::create_limiter));
                return (io, address);
            }
            self.pending_connection = Some(self.inner.accept().await);
        }
    }

    fn local_addr(&self) -> io::Result<Self::Addr> {
        self.inner.local_addr()
    }
}

impl<L: Listener + fmt::Debug> fmt::Debug for ShapedListener<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShapedListener").field("inner", &self.inner).finish_non_exhaustive()
    }
}
