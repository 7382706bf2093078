//! Conversion of a snapshot's records to meters.

use super::definition::Snapshot;
use super::error::{SnapshotError, SnapshotErrorKind};
use super::format::MAX_RECORD_NUMBER_COUNT;
use super::records::{RecordContext, StateRecord};
use crate::meter::RestoredState;
use crate::time::{Nanos, WallClockOffset};

/// Converts the records of one snapshot to meters, on a clock that reads `now`.
pub(crate) struct Restorer {
    /// The offset that converts the snapshot's Unix times to clock times. It exceeds the clock's own only if the wall
    /// clock is behind the snapshot's latest time, which then maps to `now`, so that no time has elapsed.
    snapshot_offset: WallClockOffset,
    /// The clock time at which the first window started.
    pub(crate) origin: Nanos,
    now: Nanos,
    /// Reused for the numbers of each record, to avoid an allocation per record.
    number_buffer: Vec<i128>,
}

impl Restorer {
    pub(crate) fn new(snapshot: &Snapshot, clock_offset: WallClockOffset, now: Nanos) -> Self {
        let min_offset = snapshot.latest_unix_nanos - i128::from(now);
        let snapshot_offset =
            WallClockOffset(min_offset.clamp(clock_offset.0.into(), i64::MAX.into()) as i64);
        let origin = snapshot_offset.to_monotonic_time(snapshot.origin_unix_nanos).min(now);
        Self { snapshot_offset, origin, now, number_buffer: Vec::new() }
    }

    /// Returns `None` if the numbers of `record` are invalid for its policy. Parsing a `Snapshot` checks every
    /// record with this function, so later calls cannot fail.
    pub(crate) fn restore_record(&mut self, record: &StateRecord<'_>) -> Option<RestoredState> {
        self.number_buffer.clear();
        for field in record.number_fields() {
            if self.number_buffer.len() == MAX_RECORD_NUMBER_COUNT {
                return None;
            }
            // Most numbers fit an `i64`, which parses faster than an `i128`.
            let number = field.parse::<i64>().map(i128::from).or_else(|_| field.parse()).ok()?;
            self.number_buffer.push(number);
        }
        let RecordContext { policy, saved_unix_nanos } = &*record.context;
        let saved_at = self.snapshot_offset.to_monotonic_time(*saved_unix_nanos).min(self.now);
        RestoredState::new(policy, &self.number_buffer, self.origin, self.snapshot_offset, saved_at)
    }
}

impl Snapshot {
    /// Calls `apply` with the restored state of each record, for a clock that has `clock_offset` and reads `now`.
    pub(super) fn restore_records(
        &self,
        clock_offset: WallClockOffset,
        now: Nanos,
        mut apply: impl FnMut(RestoredState),
    ) -> Result<(), SnapshotError> {
        let mut restorer = Restorer::new(self, clock_offset, now);
        let error_message =
            "invalid `state` record: expected a key and numbers for the preceding `policy` and `date`";
        self.visit_records(SnapshotErrorKind::InvalidRecord, error_message, |record| {
            // The key is decoded only to validate it.
            record.key()?;
            apply(restorer.restore_record(&record)?);
            Some(())
        })
    }
}
