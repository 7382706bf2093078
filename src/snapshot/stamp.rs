//! The stamp that orders snapshots, so that a save can tell whether the file is newer.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::AcqRel};

use super::format::parse_unix_nanos;

/// When a snapshot was taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Stamp {
    unix_nanos: i128,
    /// `None` for a snapshot from a release that wrote no stamp.
    position: Option<SequencePosition>,
}

/// The position of a snapshot among those of one process. Unlike a Unix time, it never goes back.
#[derive(Clone, Copy, PartialEq, Eq)]
struct SequencePosition {
    /// Random, because the operating system reuses its process IDs.
    process_id: u64,
    sequence_number: u64,
}

impl Stamp {
    /// Creates this process's next stamp. Call this before reading any state: a snapshot then contains all that
    /// preceded any earlier stamp, even if the two snapshots read their shards concurrently.
    pub(super) fn allocate(unix_nanos: i128) -> Self {
        static PROCESS_ID: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));
        static NEXT_SEQUENCE_NUMBER: AtomicU64 = AtomicU64::new(0);
        let sequence_number = NEXT_SEQUENCE_NUMBER.fetch_add(1, AcqRel);
        Self { unix_nanos, position: Some(SequencePosition { process_id: *PROCESS_ID, sequence_number }) }
    }

    pub(super) fn from_unix_nanos(unix_nanos: i128) -> Self {
        Self { unix_nanos, position: None }
    }

    /// Parses the output of `Display`. Returns `None` unless `text` has all three fields.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(3, ' ');
        let unix_nanos = parse_unix_nanos(fields.next()?)?;
        let process_id = u64::from_str_radix(fields.next()?, 16).ok()?;
        let sequence_number = fields.next()?.parse().ok()?;
        Some(Self { unix_nanos, position: Some(SequencePosition { process_id, sequence_number }) })
    }

    /// Returns `true` if this stamp is known to be later than `other`.
    ///
    /// Stamps of different processes are compared by Unix time. A time after `now_unix_nanos` is from before the
    /// clock was set back. It does not count as later, or nothing could be saved until the clock reached it.
    pub(super) fn is_later_than(self, other: Self, now_unix_nanos: i128) -> bool {
        match self.position.zip(other.position) {
            Some((position, other_position)) if position.process_id == other_position.process_id => {
                position.sequence_number > other_position.sequence_number
            }
            _ => other.unix_nanos < self.unix_nanos && self.unix_nanos <= now_unix_nanos,
        }
    }
}

impl fmt::Display for Stamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.unix_nanos)?;
        if let Some(SequencePosition { process_id, sequence_number }) = self.position {
            write!(f, " {process_id:016x} {sequence_number}")?;
        }
        Ok(())
    }
}
