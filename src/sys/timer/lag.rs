//! An estimate of how late a runtime polls its timer task, which is about the length of its run queue.

use crate::time::{Nanos, TICK};

/// The lateness that an idle runtime also has, because Tokio rounds deadlines up to ticks.
const IDLE_LATENESS: Nanos = 2 * TICK;

/// A runtime that is later than this has stalled, and other runtimes should not wait for it.
const MAX_LAG: Nanos = 100 * TICK;

/// How long the estimate lasts without a new sample.
const SAMPLE_LIFETIME: Nanos = 10_000 * TICK;

#[derive(Debug, Default)]
pub(crate) struct LagEstimate {
    /// The greatest recent sample. It decays by a quarter with each new one.
    lag: Nanos,
    expires_at: Nanos,
}

impl LagEstimate {
    /// Records a poll at `now` of a timer task that was sleeping until `deadline`.
    pub(crate) fn record_poll(&mut self, deadline: Nanos, now: Nanos) {
        if let Some(lateness @ ..MAX_LAG) = now.checked_sub(deadline) {
            let sample = if lateness > IDLE_LATENESS { lateness } else { 0 };
            self.lag = sample.max(self.read(now) / 4 * 3);
            self.expires_at = now.saturating_add(SAMPLE_LIFETIME);
        }
    }

    pub(crate) fn read(&self, now: Nanos) -> Nanos {
        if now < self.expires_at { self.lag } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_ignores_stalls_and_then_decays_and_expires() {
        let mut estimate = LagEstimate::default();
        for (lateness_ms, expected_ms) in [(2, 0), (20, 20), (500, 20), (1, 15)] {
            estimate.record_poll(0, lateness_ms * TICK);
            assert_eq!(estimate.read(500 * TICK), expected_ms * TICK);
        }
        assert_eq!(estimate.read(11_000 * TICK), 0);
    }
}
