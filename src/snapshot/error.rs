//! The error for a snapshot that cannot be parsed, restored, loaded or saved.

use std::error::Error;
use std::{fmt, io};

use crate::error_source::ErrorSource;

/// An error from parsing, restoring, loading or saving a [`Snapshot`](crate::Snapshot).
///
/// The message states the cause. Neither it nor the [source](Error::source) contains a key. Two errors are
/// equal if their kinds and messages are equal.
///
/// ```
/// use tokio_shaper::{Snapshot, SnapshotErrorKind};
///
/// let error = "tokio-shaper snapshot 2".parse::<Snapshot>().unwrap_err();
/// assert_eq!(error.kind(), SnapshotErrorKind::UnsupportedVersion);
/// ```
#[derive(Clone)]
pub struct SnapshotError {
    kind: SnapshotErrorKind,
    message: String,
    source: Option<ErrorSource>,
}

/// The category of a [`SnapshotError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SnapshotErrorKind {
    /// The file could not be read or written. The [source](Error::source) is the [`io::Error`].
    Io,
    /// The text does not start with a snapshot header.
    NotASnapshot,
    /// The snapshot is truncated, or was changed after it was saved.
    Corrupt,
    /// The checksum matches, but a line is invalid. For example, a calendar policy is invalid without the
    /// `calendar` feature. For a policy, the [source](Error::source) is the [`ParseError`](crate::ParseError).
    InvalidRecord,
    /// The snapshot has a format version that is newer than this release supports.
    UnsupportedVersion,
    /// The snapshot is of a `Keyed` where a `Limiter` is expected or the reverse, or has keys of another type.
    TypeMismatch,
    /// The snapshot exceeds the size limit of 2 GiB.
    TooLarge,
}

impl SnapshotError {
    /// Returns the category of this error.
    pub fn kind(&self) -> SnapshotErrorKind {
        self.kind
    }

    pub(super) fn new(kind: SnapshotErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// Creates an error with `source` as both its message and its source.
    pub(super) fn from_source(kind: SnapshotErrorKind, source: impl Error + Send + Sync + 'static) -> Self {
        Self { kind, message: source.to_string(), source: Some(ErrorSource::new(source)) }
    }

    pub(super) fn from_io(error: io::Error) -> Self {
        Self::from_source(SnapshotErrorKind::Io, error)
    }

    /// Prefixes the message with `context`.
    pub(super) fn with_context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl PartialEq for SnapshotError {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for SnapshotError {}

impl fmt::Display for SnapshotError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for SnapshotError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SnapshotError({})", self.message)
    }
}

impl Error for SnapshotError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_ref().map(ErrorSource::as_error)
    }
}
