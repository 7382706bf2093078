//! The error type for connecting to Redis and creating limits.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;

/// An error from connecting to Redis, or from creating or changing a limit.
///
/// The message is complete by itself: it includes the text of the [`source`](std::error::Error::source), if there
/// is one. Neither the message nor the source contains a password or a private key. Two errors are equal if their
/// kinds and messages are equal.
///
/// ```no_run
/// use tokio_shaper::redis::{ErrorKind, Store};
///
/// # async fn run() {
/// match Store::connect("redis://127.0.0.1").await {
///     Ok(store) => println!("connected: {store:?}"),
///     Err(error) if error.kind() == ErrorKind::Unavailable => println!("retry later: {error}"),
///     Err(error) => println!("fix the configuration: {error}"),
/// }
/// # }
/// ```
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

// The trait object prevents the automatic implementations. The source is never mutated, so a panic cannot leave it
// in an inconsistent state.
impl UnwindSafe for Error {}
impl RefUnwindSafe for Error {}

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No URL was given, a URL cannot be parsed, or it names a Sentinel where a server is expected.
    InvalidUrl,
    /// TLS cannot be configured: a certificate or private key is invalid, or rustls has no provider.
    InvalidTlsConfig,
    /// Redis is unreachable, timed out or is not serving requests, the server is a replica, the TLS handshake failed,
    /// or the store's runtime is not running.
    Unavailable,
    /// Redis rejected the credentials, or the user's ACL lacks a required command or key pattern.
    PermissionDenied,
    /// Redis replied with any other error, for example because it is out of memory.
    ErrorReply,
    /// The key of a watched document does not exist.
    KeyNotFound,
    /// The policy or the outage policy cannot be used for this kind of limit.
    UnsupportedPolicy,
    /// A lease was requested after [`Store::leave`](super::Store::leave).
    LeasesReleased,
}

impl Error {
    /// Returns the category of this error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(super) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// Wraps `source` and uses its text as the message. The caller ensures that `source` contains no secret.
    pub(super) fn from_source(
        kind: ErrorKind,
        source: impl std::error::Error + Send + Sync + 'static,
    ) -> Self {
        Self { kind, message: source.to_string(), source: Some(Arc::new(source)) }
    }

    /// Prefixes the message with `context`, which names the operation that failed.
    pub(super) fn with_context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for Error {}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Error({:?}: {})", self.kind, self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        let source = self.source.as_deref()?;
        Some(source)
    }
}
