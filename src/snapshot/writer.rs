//! Incremental construction of a snapshot.

use std::fmt::{Display, Write};

use super::definition::Snapshot;
use super::format::{KeyEscaper, MAGIC, SnapshotKind, VERSION, format_checksum_line};
use super::stamp::Stamp;
use crate::meter::Meter;
use crate::policy::Policy;
use crate::time::{Nanos, WallClockOffset};

/// Builds a [`Snapshot`] one record at a time.
pub(crate) struct SnapshotWriter {
    snapshot: Snapshot,
    clock_offset: WallClockOffset,
    /// The value of the most recent `policy` line.
    last_policy: Option<Policy>,
    /// The clock time of the most recent `date` line.
    last_saved_at: Option<Nanos>,
}

impl SnapshotWriter {
    /// Writes the header and the stamp. `origin` is the clock time at which the first window started.
    pub(crate) fn new(kind: SnapshotKind, origin: Nanos, clock_offset: WallClockOffset, now: Nanos) -> Self {
        let origin_unix_nanos = clock_offset.to_unix_time(origin);
        let stamp = Stamp::allocate(clock_offset.to_unix_time(now));
        let text =
            format!("{MAGIC}{VERSION}\nof {}\norigin {origin_unix_nanos}\ndate {stamp}\n", kind.as_str());
        let snapshot =
            Snapshot { text, kind, origin_unix_nanos, latest_unix_nanos: origin_unix_nanos, stamp };
        Self { snapshot, clock_offset, last_policy: None, last_saved_at: None }
    }

    /// Appends a `state` line for `meter` at `now`, preceded by `policy` and `date` lines if those changed.
    pub(crate) fn write_record(
        &mut self,
        key: Option<&dyn Display>,
        policy: &Policy,
        meter: &Meter,
        paused_until: Nanos,
        now: Nanos,
    ) {
        let Snapshot { text, latest_unix_nanos, .. } = &mut self.snapshot;
        if self.last_policy.as_ref() != Some(policy) {
            self.last_policy = Some(policy.clone());
            _ = writeln!(text, "policy {policy}");
        }
        if self.last_saved_at != Some(now) {
            self.last_saved_at = Some(now);
            let unix_nanos = self.clock_offset.to_unix_time(now);
            *latest_unix_nanos = unix_nanos.max(*latest_unix_nanos);
            _ = writeln!(text, "date {unix_nanos}");
        }
        text.push_str("state ");
        if let Some(key) = key {
            _ = write!(KeyEscaper(text), "{key}");
        }
        meter.encode_snapshot(paused_until, now, |number| _ = write!(text, " {number}"));
        text.push('\n');
    }

    /// Reserves a quarter of the current length. Call this while no lock is held, so that the buffer is rarely
    /// reallocated under a lock.
    pub(crate) fn reserve_capacity(&mut self) {
        self.snapshot.text.reserve(self.snapshot.text.len() / 4);
    }

    /// Appends the checksum line and returns the snapshot.
    pub(crate) fn finish(mut self) -> Snapshot {
        let checksum_line = format_checksum_line(&self.snapshot.text);
        _ = writeln!(self.snapshot.text, "{checksum_line}");
        self.snapshot
    }
}
