//! The permit that bounds the number of delayed requests and the delay of each.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::time::Instant;

/// Allows one request to wait for up to `max_wait`. The request is included in `waiting_count` until this is dropped.
pub(super) struct DelayPermit<'a> {
    waiting_count: &'a AtomicUsize,
    acquired_at: Instant,
    max_wait: Duration,
}

impl<'a> DelayPermit<'a> {
    /// Increments `waiting_count`. Returns `None` if it has already reached `max_waiting`.
    pub(super) fn try_acquire(
        waiting_count: &'a AtomicUsize,
        max_waiting: usize,
        max_wait: Duration,
    ) -> Option<Self> {
        let increment = |count| if count < max_waiting { Some(count + 1) } else { None };
        waiting_count.fetch_update(Relaxed, Relaxed, increment).ok()?;
        Some(Self { waiting_count, acquired_at: Instant::now(), max_wait })
    }

    /// The part of `max_wait` that has not yet elapsed.
    pub(super) fn remaining_wait(&self) -> Duration {
        self.max_wait.saturating_sub(self.acquired_at.elapsed())
    }
}

impl Drop for DelayPermit<'_> {
    fn drop(&mut self) {
        self.waiting_count.fetch_sub(1, Relaxed);
    }
}
