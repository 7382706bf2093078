//! The error for a document that cannot be loaded or applied.

use std::error::Error;
use std::fmt;

use crate::error_source::ErrorSource;

/// An error from loading or applying a [`Document`](crate::config::Document), or from looking up a name.
///
/// The message has the form `location: cause`. Two errors are equal if their kinds and messages are equal.
///
/// ```
/// use tokio_shaper::config::{ConfigErrorKind, Document};
///
/// let error = Document::from_toml("limiters.a = { policy = '5/s', parent = 'b' }").unwrap_err();
/// assert_eq!(error.kind(), ConfigErrorKind::Invalid);
/// assert_eq!(error.to_string(), r#"limiters.a.parent: there is no limiter named "b""#);
/// ```
#[derive(Clone)]
pub struct ConfigError {
    kind: ConfigErrorKind,
    message: String,
    source: Option<ErrorSource>,
}

/// The category of a [`ConfigError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConfigErrorKind {
    /// The file or Redis key could not be read, in which case the [source](Error::source) is the underlying
    /// error, or the task that watches it has stopped.
    Io,
    /// The text is not UTF-8 or not TOML, or has an unknown field, a missing field or a malformed value.
    ///
    /// The TOML parser's error is not available as the source, because it quotes text that may be a secret key.
    Syntax,
    /// The document exceeds a limit on its size, its entry count or its depth.
    TooLarge,
    /// The document is well-formed but invalid. For example, it is empty, has an unsupported version, or names
    /// a parent that does not exist.
    Invalid,
    /// The document changes a `parent` or a `max_keys`, which cannot change on reload.
    ImmutableField,
    /// The active document has no entry with the requested name.
    NotFound,
    /// The error was created with [`ConfigError::new`].
    Other,
}

impl ConfigError {
    /// Creates an error for a custom source, such as one that failed to fetch or parse its document.
    ///
    /// Its kind is [`ConfigErrorKind::Other`].
    pub fn new(location: impl fmt::Display, cause: impl fmt::Display) -> Self {
        Self::from_kind(ConfigErrorKind::Other, location, cause)
    }

    /// Returns the category of this error.
    pub fn kind(&self) -> ConfigErrorKind {
        self.kind
    }

    pub(super) fn from_kind(
        kind: ConfigErrorKind,
        location: impl fmt::Display,
        cause: impl fmt::Display,
    ) -> Self {
        Self { kind, message: format!("{location}: {cause}"), source: None }
    }

    /// Creates an error of kind `Io`, with `source` as both its cause and its source.
    pub(super) fn from_io(location: impl fmt::Display, source: impl Error + Send + Sync + 'static) -> Self {
        Self::from_kind(ConfigErrorKind::Io, location, &source).with_source(source)
    }

    /// Attaches `source`, which must contain no key or password that the message does not.
    pub(super) fn with_source(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(ErrorSource::new(source)), ..self }
    }

    /// Prefixes the message with an enclosing `location`, such as the path of the file.
    pub(super) fn with_location(self, location: impl fmt::Display) -> Self {
        Self { message: format!("{location}: {}", self.message), ..self }
    }
}

impl PartialEq for ConfigError {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for ConfigError {}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConfigError({})", self.message)
    }
}

impl Error for ConfigError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_ref().map(ErrorSource::as_error)
    }
}
