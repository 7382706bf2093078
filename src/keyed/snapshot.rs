//! Saves the state of all keys to a [`Snapshot`], and restores it.

use std::collections::VecDeque;
use std::fmt::Display;
use std::hash::Hash;
use std::str::FromStr;

use super::handle::Keyed;
use crate::meter::RestoredState;
use crate::snapshot::{Restorer, Snapshot, SnapshotError, SnapshotKind, SnapshotWriter};
use crate::time::Nanos;

impl<K: Hash + Eq + Display + FromStr> Keyed<K> {
    /// Takes a [snapshot](crate::Limiter::snapshot) of each key that is paused or not full. The snapshot contains
    /// the keys as text.
    ///
    /// The running time is proportional to the number of keys, but only one shard is locked at a time.
    pub fn snapshot(&self) -> Snapshot {
        let origin = self.shards.lock_any_shard().entries.origin;
        let now = self.now();
        let mut writer = SnapshotWriter::new(
            SnapshotKind::Keyed,
            origin,
            self.shards.context.clock.wall_clock_offset(now),
            now,
        );
        for mut shard in self.shards.lock_each_shard() {
            shard.entries.for_each_used(|key, state| {
                writer.write_record(Some(key), state.policy, state.meter, state.paused_until, state.now)
            });
            drop(shard);
            writer.reserve_capacity();
        }
        writer.finish()
    }

    /// [Restores](crate::Limiter::restore) each key in `snapshot`. Other keys do not change.
    ///
    /// Policies and shares are not restored. Set any per-key policies first, or the balances of those keys are clamped
    /// to the burst of the default policy.
    ///
    /// # Errors
    ///
    /// Returns an error, and changes nothing, if `snapshot` is of a single limiter or has a key that does not parse as `K`.
    pub fn restore(&self, snapshot: &Snapshot) -> Result<(), SnapshotError> {
        snapshot.check_kind(SnapshotKind::Keyed)?;
        // Restoring shard by shard keeps each table in the CPU cache, which is several times faster than snapshot order.
        let mut records_by_shard = Vec::from_iter((0..self.shards.shard_count()).map(|_| VecDeque::new()));
        snapshot.try_for_each_record("the key is of another type: `K::from_str` rejected it", |record| {
            let shard_index = self.shards.shard_index(&record.key()?.parse::<K>().ok()?);
            records_by_shard[shard_index].push_back(record);
            Some(())
        })?;

        let context = &self.shards.context;
        let now = self.now();
        let mut restorer = Restorer::new(snapshot, context.clock.wall_clock_offset(now), now);
        for mut shard in self.shards.lock_each_shard() {
            shard.entries.origin = restorer.origin;
            shard.entries.rebuild_compact_table(context);
        }

        // Each pass restores at most a shard's fraction of `max_keys`, so that the first shards leave capacity for the last.
        let max_batch_size = context.max_keys.div_ceil(records_by_shard.len()).max(1);
        while records_by_shard.iter().any(|records| !records.is_empty()) {
            for records in &mut records_by_shard {
                let batch_size = max_batch_size.min(records.len());
                for record in records.drain(..batch_size) {
                    let key = record.key().and_then(|key| key.parse::<K>().ok());
                    if let Some((key, restored)) = key.zip(restorer.restore_record(&record)) {
                        self.restore_key(key, restored, now);
                    }
                }
            }
        }
        Ok(())
    }

    fn restore_key(&self, key: K, mut restored: RestoredState, now: Nanos) {
        let (shard, hashed_key) = self.shards.lock_key_fast(&key, now);
        let entries = &mut self.shards.upgrade_guard(shard).entries;
        if entries.find_limiter(&hashed_key).is_none() {
            // The shard skips a key that is full, and usage that has expired may still count in the new window.
            restored.change_window_policy(&entries.policy);
        }
        let hash = hashed_key.hash;
        entries.restore_key(&self.shards.context, key, hash, restored);
    }

    /// Returns `true` if a [snapshot](Self::snapshot) would contain any key.
    #[cfg(feature = "config")]
    pub(crate) fn has_used_key(&self) -> bool {
        self.shards.lock_each_shard().any(|mut shard| {
            let mut has_used_key = false;
            shard.entries.for_each_used(|_, _| has_used_key = true);
            has_used_key
        })
    }
}
