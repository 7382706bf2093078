//! Parses URLs and opens authenticated connections.

use std::fmt;
use std::pin::{Pin, pin};
use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisError, Value,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::TlsConnector;

use super::address::Address;
use super::failure::{Failure, FailureKind};
use super::role::check_role;
use super::tls::{Certificates, connect_tls};
use crate::redis::error::{Error, ErrorKind};

/// The future that performs a connection's I/O. It completes when the connection closes.
pub(super) type ConnectionDriver = Pin<Box<dyn Future<Output = ()> + Send>>;

/// The user and password for the Sentinels.
pub(crate) struct SentinelCredentials(RedisConnectionInfo);

impl SentinelCredentials {
    pub(crate) fn new(user: &str, password: &str) -> Self {
        Self(RedisConnectionInfo::default().set_username(user).set_password(password))
    }
}

impl fmt::Debug for SentinelCredentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SentinelCredentials").finish_non_exhaustive()
    }
}

/// What a connection is used for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ServerKind {
    Data,
    Sentinel,
}

#[derive(Clone)]
pub(crate) struct Connector {
    server_kind: ServerKind,
    /// The addresses of the URLs. Never empty.
    pub(super) seeds: Arc<[Address]>,
    /// The credentials to try in order, until the server accepts one. Never empty.
    logins: Vec<RedisConnectionInfo>,
    tls: Option<TlsConnector>,
}

impl Connector {
    /// Returns a connector with the credentials and the TLS setting of the first of `urls`.
    pub(crate) fn from_urls(urls: &[String], certificates: &Certificates) -> Result<Self, Error> {
        let parsed_urls =
            urls.iter().map(|url| parse_url(url)).collect::<Option<Vec<_>>>().unwrap_or_default();
        let Some(first_url) = parsed_urls.first() else {
            // The message omits the URL and the parser's error, because either may contain a password.
            return Err(Error::new(
                ErrorKind::InvalidUrl,
                "cannot parse the Redis URL: expected redis://HOST:PORT or rediss://USER:PASSWORD@HOST:PORT/DB",
            ));
        };
        let tls = if first_url.uses_tls {
            let connector = certificates.build_connector();
            Some(connector.map_err(|error| error.with_context("cannot configure TLS for Redis"))?)
        } else {
            None
        };
        let logins = vec![first_url.login.clone()];
        let seeds = parsed_urls.into_iter().map(|url| url.address).collect();
        Ok(Self { server_kind: ServerKind::Data, seeds, logins, tls })
    }

    /// Returns a connector for Sentinels, which selects no database. Without `credentials`, it sends those of the URL
    /// only to a Sentinel that rejects an anonymous connection.
    pub(super) fn to_sentinel_connector(&self, credentials: Option<&SentinelCredentials>) -> Self {
        let logins = match credentials {
            Some(SentinelCredentials(login)) => vec![login.clone()],
            None => vec![RedisConnectionInfo::default(), self.logins[0].clone().set_db(0)],
        };
        Self { server_kind: ServerKind::Sentinel, logins, ..self.clone() }
    }

    /// Adds `address` to the message of `failure`, unless it is the first seed, which the caller's context names.
    pub(super) fn name_discovered_server(&self, address: &Address, failure: Failure) -> Failure {
        if *address == self.seeds[0] {
            failure
        } else {
            failure.with_context(format!("the server at {address}"))
        }
    }

    /// Opens a connection to `address`, and returns it once the server has replied to a `PING`. `hostname` is the one
    /// that the server announces.
    pub(super) async fn connect(
        &self,
        address: &Address,
        hostname: Option<Arc<str>>,
    ) -> Result<(MultiplexedConnection, ConnectionDriver), Failure> {
        let tls_names = self.list_tls_names(address, hostname);
        let mut result = self.connect_with_login(address, &tls_names, &self.logins[0]).await;
        for login in &self.logins[1..] {
            if result.as_ref().is_err_and(|failure| failure.kind == FailureKind::ErrorReply) {
                result = self.connect_with_login(address, &tls_names, login).await;
            }
        }
        result
    }

    /// Returns the names for which the certificate of the server at `address` may be issued.
    ///
    /// Clusters and Sentinels report IP addresses by default, which certificates seldom contain. So a discovered server
    /// may also use the first seed's name: the holder of such a certificate could report any other server anyway.
    fn list_tls_names(&self, address: &Address, hostname: Option<Arc<str>>) -> Vec<Arc<str>> {
        let seed_host = self.seeds[0].host().filter(|_| !self.seeds.contains(address));
        let mut names = Vec::from_iter(hostname.iter().chain(address.host()).chain(seed_host).cloned());
        names.dedup();
        names
    }

    async fn connect_with_login(
        &self,
        address: &Address,
        tls_names: &[Arc<str>],
        login: &RedisConnectionInfo,
    ) -> Result<(MultiplexedConnection, ConnectionDriver), Failure> {
        match address {
            #[cfg(unix)]
            Address::Unix(path) => {
                run_handshake(tokio::net::UnixStream::connect(path).await?, login, self.server_kind).await
            }
            Address::Tcp { host, port } => {
                let open_socket = || async {
                    let socket = tokio::net::TcpStream::connect((&**host, *port)).await?;
                    socket.set_nodelay(true)?;
                    Ok(socket)
                };
                match &self.tls {
                    Some(tls) => {
                        run_handshake(
                            connect_tls(tls, tls_names, open_socket).await?,
                            login,
                            self.server_kind,
                        )
                        .await
                    }
                    None => run_handshake(open_socket().await?, login, self.server_kind).await,
                }
            }
        }
    }
}

struct ParsedUrl {
    address: Address,
    login: RedisConnectionInfo,
    uses_tls: bool,
}

/// Detects a TLS scheme, and leaves the rest of the parsing to the `redis` crate.
fn parse_url(url: &str) -> Option<ParsedUrl> {
    let (scheme, remainder) = url.trim().split_once(':')?;
    let uses_tls = ["rediss", "valkeys"].contains(&&*scheme.to_lowercase());
    let plain_scheme = if uses_tls { "redis" } else { scheme };
    let info = format!("{plain_scheme}:{remainder}").into_connection_info().ok()?;
    let address = match info.addr() {
        ConnectionAddr::Tcp(host, port) => Address::Tcp { host: host.as_str().into(), port: *port },
        #[cfg(unix)]
        ConnectionAddr::Unix(path) => Address::Unix(path.as_path().into()),
        _ => return None,
    };
    Some(ParsedUrl { address, login: info.redis_settings().clone(), uses_tls })
}

/// Authenticates, selects the database, waits for the reply to a `PING`, and checks the role of a data server.
async fn run_handshake(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    login: &RedisConnectionInfo,
    server_kind: ServerKind,
) -> Result<(MultiplexedConnection, ConnectionDriver), Failure> {
    let config = AsyncConnectionConfig::new().set_response_timeout(None);
    let (mut connection, driver) = MultiplexedConnection::new_with_config(login, stream, config)
        .await
        .map_err(|error| redact_login_error(error, login))?;
    let mut driver: Option<ConnectionDriver> = Some(Box::pin(driver));
    let replies = {
        // No task runs the driver yet, so poll it here. It must not be polled again after it completes.
        let pipeline = redis::pipe().cmd("PING").cmd("HELLO").clone();
        let mut reply = pin!(connection.send_packed_commands(&pipeline, 0, 2));
        std::future::poll_fn(|cx| {
            let reply_poll = reply.as_mut().poll(cx);
            if driver.as_mut().is_some_and(|driver| driver.as_mut().poll(cx).is_ready()) {
                driver = None;
            }
            reply_poll
        })
        .await?
    };
    let [ping_reply, hello_reply] = <[Value; 2]>::try_from(replies).unwrap_or_default();
    ping_reply.extract_error()?;
    if server_kind == ServerKind::Data {
        check_role(&hello_reply)?;
    }
    Ok((connection, driver.unwrap_or_else(|| Box::pin(async {}))))
}

/// Converts an error from the login commands, and discards its text and source if they may contain the password.
///
/// A server on which `AUTH` or `HELLO` is disabled quotes the command's arguments in its reply. It truncates long
/// arguments, so a search for the whole password is not sufficient.
fn redact_login_error(error: RedisError, login: &RedisConnectionInfo) -> Failure {
    let text = error.to_string();
    let is_unknown_command = text.contains("unknown command");
    let may_contain_password =
        login.password().is_some_and(|password| is_unknown_command || text.contains(password));
    let mut failure = Failure::from(error);
    if may_contain_password {
        let reason = if is_unknown_command {
            "the server does not support a login command"
        } else {
            "the login failed"
        };
        let message = format!("{reason} (details omitted because they may contain the password)");
        failure.error = Error::new(failure.error.kind(), message);
    }
    failure
}
