//! `Limiter::snapshot` and `Limiter::restore`.

use super::definition::Snapshot;
use super::error::SnapshotError;
use super::format::SnapshotKind;
use super::writer::SnapshotWriter;
use crate::limiter::Limiter;

impl Limiter {
    /// Captures the balance, debt, pause and window phase, to [restore](Self::restore) after a restart.
    ///
    /// Reserved tokens count as consumed. The parent and children are not included, and need their own snapshots.
    pub fn snapshot(&self) -> Snapshot {
        self.visit_state(|state| {
            let mut writer = SnapshotWriter::new(
                SnapshotKind::Limiter,
                state.created_at,
                self.clock().wall_clock_offset(state.now),
                state.now,
            );
            writer.write_record(None, state.policy, state.meter, state.paused_until, state.now);
            writer.finish()
        })
    }

    /// Sets this limiter to the state that the limiter in `snapshot` would have if it had kept running.
    ///
    /// The time elapsed since the snapshot is measured on the wall clock, and is zero if that clock has been set
    /// back to before the snapshot. This limiter retains its policy, and the state is converted to that policy as
    /// in [`set_policy`](Self::set_policy). One window replaces another at the time of the snapshot, so the usage
    /// counts in the new policy's window that contains that time.
    ///
    /// # Errors
    ///
    /// Returns an error if `snapshot` is of a [`Keyed`](crate::Keyed).
    pub fn restore(&self, snapshot: &Snapshot) -> Result<(), SnapshotError> {
        snapshot.check_kind(SnapshotKind::Limiter)?;
        let now = self.visit_state(|state| state.now);
        snapshot.restore_records(self.clock().wall_clock_offset(now), now, |restored| {
            self.apply_restored_state(restored)
        })
    }
}
