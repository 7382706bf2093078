//! `Snapshot`: serialized limiter state.

use std::fmt;

use super::error::{SnapshotError, SnapshotErrorKind};
use super::format::SnapshotKind;
use super::stamp::Stamp;

/// The saved state of a [`Limiter`](crate::Limiter) or a [`Keyed`](crate::Keyed), so that a restart does not
/// reset a quota.
///
/// A snapshot is text, in a format that later releases will accept. `Display` formats it and `FromStr` parses
/// it. With the `serde` feature it serializes as a string. Parsing rejects text that is truncated or corrupt, is
/// not a snapshot, or has a newer format version.
///
/// The size limit is 2 GiB. Loading a file takes about as much memory as the file's size.
///
/// ```
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let directory = tempfile::tempdir()?;
/// # let path = directory.path().join("quota");
/// use tokio_shaper::{Limiter, Snapshot};
///
/// let quota = Limiter::new("1000/day".parse()?);
/// quota.try_acquire(900)?;
/// quota.snapshot().save(&path)?;
///
/// // After a restart:
/// let quota = Limiter::new("1000/day".parse()?);
/// if let Some(snapshot) = Snapshot::load(&path)? {
///     quota.restore(&snapshot)?;
/// }
/// assert_eq!(quota.available(), 100);
/// # Ok(()) }
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Snapshot {
    /// The complete, valid text, without carriage returns.
    pub(super) text: String,
    pub(super) kind: SnapshotKind,
    /// The start of the first window.
    pub(super) origin_unix_nanos: i128,
    /// The maximum of the origin and all `date` lines.
    pub(super) latest_unix_nanos: i128,
    pub(super) stamp: Stamp,
}

impl Snapshot {
    /// Fails unless this snapshot is of `expected_kind`.
    pub(crate) fn check_kind(&self, expected_kind: SnapshotKind) -> Result<(), SnapshotError> {
        if self.kind == expected_kind {
            return Ok(());
        }
        let message = format!(
            "expected a snapshot of a {}, found one of a {}",
            expected_kind.as_str(),
            self.kind.as_str()
        );
        Err(SnapshotError::new(SnapshotErrorKind::TypeMismatch, message))
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Snapshot {
    /// Omits the keys, which may be secrets.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("of", &self.kind).field("bytes", &self.text.len()).finish()
    }
}
