//! Saving and restoring limiter state. `docs/snapshot-format.md` specifies the format.

mod definition;
mod error;
mod file;
mod format;
mod limiter;
mod reader;
mod records;
mod restorer;
mod stamp;
mod writer;

pub use self::definition::Snapshot;
pub use self::error::{SnapshotError, SnapshotErrorKind};
pub(crate) use self::format::SnapshotKind;
pub(crate) use self::restorer::Restorer;
pub(crate) use self::writer::SnapshotWriter;
