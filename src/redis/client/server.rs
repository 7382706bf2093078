//! `ServerHandle`, which maintains one connection to one server and replaces it after a failure.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use super::address::Address;
use super::connector::Connector;
use super::failure::{Failure, FailureKind};
use super::timeout::run_with_timeout;
use crate::sys::lock;

/// Long enough for a TLS handshake over a high-latency network.
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// After a failed connection attempt, calls fail immediately for this long.
pub(super) const RECONNECT_DELAY: Duration = Duration::from_millis(100);

/// A connection that has been idle for this long is probed before use. Redis may close an idle connection after 1 s,
/// and a firewall may drop it silently.
const IDLE_PROBE_DELAY: Duration = Duration::from_millis(900);

/// A younger connection is not replaced immediately when the server closes it or is not serving, which prevents a
/// reconnect loop.
const MIN_RECONNECT_AGE: Duration = Duration::from_millis(900);

struct Connection {
    multiplexed: MultiplexedConnection,
    opened_at: Instant,
    /// How long connecting took, which is several round trips.
    connect_duration: Duration,
    last_reply_at: Mutex<Instant>,
    driver_task: AbortHandle,
}

impl Connection {
    fn record_reply(&self) {
        *lock(&self.last_reply_at) = Instant::now();
    }

    fn is_idle(&self) -> bool {
        lock(&self.last_reply_at).elapsed() >= IDLE_PROBE_DELAY
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.driver_task.abort();
    }
}

#[derive(Clone)]
enum ConnectionState {
    Closed,
    Connecting,
    Open(Arc<Connection>),
    Failed { failed_at: Instant, failure: Failure },
}

/// The effect of a failed connection attempt on later calls.
#[derive(Clone, Copy)]
enum OnConnectFailure {
    /// Calls receive the failure for `RECONNECT_DELAY`.
    FailCalls,
    /// The next call makes its own attempt.
    StayClosed,
}

pub(super) struct ServerHandle {
    pub(super) address: Address,
    /// The hostname that the server announces, for which its TLS certificate may be issued.
    hostname: Mutex<Option<Arc<str>>>,
    connector: Connector,
    runtime: Handle,
    state: watch::Sender<ConnectionState>,
}

impl ServerHandle {
    pub(super) fn new(address: Address, connector: Connector, runtime: Handle) -> Arc<Self> {
        let state = watch::Sender::new(ConnectionState::Closed);
        Arc::new(Self { address, hostname: Mutex::default(), connector, runtime, state })
    }

    /// Returns a handle on the same server that opens a connection of its own.
    #[cfg(feature = "config")]
    pub(super) fn clone_unconnected(&self) -> Arc<Self> {
        let server = Self::new(self.address.clone(), self.connector.clone(), self.runtime.clone());
        server.set_hostname(lock(&self.hostname).clone());
        server
    }

    pub(super) fn set_hostname(&self, hostname: Option<Arc<str>>) {
        *lock(&self.hostname) = hostname;
    }

    /// Waits up to `timeout` for a connection, and then up to `timeout` for `call`. Replaces the connection if the
    /// result shows that it is unusable.
    pub(super) async fn run_call<T, F: Future<Output = Result<T, Failure>>>(
        self: &Arc<Self>,
        timeout: Duration,
        call: impl FnOnce(MultiplexedConnection) -> F,
    ) -> Result<T, Failure> {
        let connection = run_with_timeout(timeout, self.wait_for_connection(timeout)).await?;
        let result = run_with_timeout(timeout, call(connection.multiplexed.clone())).await;
        match result.as_ref().err().map(|failure| failure.kind) {
            Some(FailureKind::Timeout | FailureKind::Unreachable) => self.replace_connection(&connection),
            // After a failover, the host name may resolve to another server.
            Some(FailureKind::NotServing) if connection.opened_at.elapsed() > MIN_RECONNECT_AGE => {
                self.replace_connection(&connection);
            }
            _ => connection.record_reply(),
        }
        result
    }

    /// Returns a connection that has replied recently. An idle one is probed with `PING` first, because a script that
    /// is sent on a broken connection cannot be resent.
    async fn wait_for_connection(self: &Arc<Self>, timeout: Duration) -> Result<Arc<Connection>, Failure> {
        loop {
            self.start_connecting();
            let state = self
                .state
                .subscribe()
                .wait_for(|state| !matches!(state, ConnectionState::Connecting))
                .await
                .map(|state| state.clone());
            match state {
                Ok(ConnectionState::Open(connection)) if !connection.is_idle() => return Ok(connection),
                Ok(ConnectionState::Open(connection)) => self.probe_connection(&connection, timeout).await,
                Ok(ConnectionState::Failed { failure, .. }) => return Err(failure),
                _ => {}
            }
        }
    }

    /// Sends `PING`, and replaces `connection` unless it replies in time.
    async fn probe_connection(self: &Arc<Self>, connection: &Connection, call_timeout: Duration) {
        // Use half of the call's timeout, so that time remains to reconnect if a firewall dropped the connection.
        let probe_timeout = (call_timeout / 2).max(connection.connect_duration);
        let ping = redis::cmd("PING");
        let mut multiplexed = connection.multiplexed.clone();
        let guard = ReconnectGuard { server: self, unconfirmed_connection: Some(connection) };
        let reply = tokio::time::timeout(probe_timeout, ping.exec_async(&mut multiplexed)).await;
        if matches!(reply, Ok(Ok(()))) {
            guard.confirm_connection();
        }
    }

    /// Starts a connection attempt, unless a connection is open, is being opened or failed within `RECONNECT_DELAY`.
    pub(super) fn start_connecting(self: &Arc<Self>) {
        self.spawn_connect_task(OnConnectFailure::FailCalls);
    }

    fn spawn_connect_task(self: &Arc<Self>, on_failure: OnConnectFailure) {
        let should_connect = self.state.send_if_modified(|state| {
            let should_connect = match state {
                ConnectionState::Closed => true,
                ConnectionState::Failed { failed_at, .. } => failed_at.elapsed() >= RECONNECT_DELAY,
                ConnectionState::Connecting | ConnectionState::Open(_) => false,
            };
            if should_connect {
                *state = ConnectionState::Connecting;
            }
            should_connect
        });
        if should_connect {
            // This state is published if the runtime drops the task before it completes.
            let next_state =
                ConnectionState::Failed { failed_at: Instant::now(), failure: Failure::runtime_stopped() };
            self.runtime.spawn(ConnectTask { server: Arc::clone(self), next_state }.run(on_failure));
        }
    }

    /// Closes `connection` and reconnects immediately, because connecting may take longer than the next call's timeout.
    fn replace_connection(self: &Arc<Self>, connection: &Connection) {
        if self.close_connection(connection) {
            self.spawn_connect_task(OnConnectFailure::StayClosed);
        }
    }

    /// Stops new calls from using `connection`, and returns whether it was the current one. Calls in flight continue.
    fn close_connection(&self, connection: &Connection) -> bool {
        self.state.send_if_modified(|state| {
            let is_current =
                matches!(state, ConnectionState::Open(current) if std::ptr::eq(&**current, connection));
            if is_current {
                *state = ConnectionState::Closed;
            }
            is_current
        })
    }
}

/// Replaces a connection on drop unless it was confirmed, so that a cancelled probe also counts as failed.
struct ReconnectGuard<'a> {
    server: &'a Arc<ServerHandle>,
    unconfirmed_connection: Option<&'a Connection>,
}

impl ReconnectGuard<'_> {
    fn confirm_connection(mut self) {
        if let Some(connection) = self.unconfirmed_connection.take() {
            connection.record_reply();
        }
    }
}

impl Drop for ReconnectGuard<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.unconfirmed_connection {
            self.server.replace_connection(connection);
        }
    }
}

/// One connection attempt. The server's state is `Connecting` until this is dropped, and `next_state` afterwards.
struct ConnectTask {
    server: Arc<ServerHandle>,
    next_state: ConnectionState,
}

impl ConnectTask {
    /// Connects, publishes the result, and then waits for the connection to close.
    async fn run(mut self, on_failure: OnConnectFailure) {
        let started_at = Instant::now();
        let ServerHandle { address, hostname, connector, .. } = &*self.server;
        let hostname = lock(hostname).clone();
        let result = run_with_timeout(CONNECT_TIMEOUT, connector.connect(address, hostname)).await;
        let (multiplexed, driver) = match result {
            Ok(opened) => opened,
            Err(failure) => {
                self.next_state = match on_failure {
                    // A rejected login counts as an outage, because the server is equally unusable.
                    OnConnectFailure::FailCalls => ConnectionState::Failed {
                        failed_at: Instant::now(),
                        failure: connector.name_discovered_server(address, failure).into_unreachable(),
                    },
                    OnConnectFailure::StayClosed => ConnectionState::Closed,
                };
                return;
            }
        };
        let opened_at = Instant::now();
        let driver_task = tokio::spawn(driver);
        let connection = Arc::new(Connection {
            multiplexed,
            opened_at,
            connect_duration: opened_at - started_at,
            last_reply_at: opened_at.into(),
            driver_task: driver_task.abort_handle(),
        });
        let weak_server = Arc::downgrade(&self.server);
        let weak_connection = Arc::downgrade(&connection);
        self.next_state = ConnectionState::Open(connection);
        drop(self);

        _ = driver_task.await;
        if let Some((server, connection)) = weak_server.upgrade().zip(weak_connection.upgrade()) {
            if opened_at.elapsed() > MIN_RECONNECT_AGE {
                server.replace_connection(&connection);
            } else {
                server.close_connection(&connection);
            }
        }
    }
}

impl Drop for ConnectTask {
    fn drop(&mut self) {
        let next_state = std::mem::replace(&mut self.next_state, ConnectionState::Closed);
        self.server.state.send_replace(next_state);
    }
}
