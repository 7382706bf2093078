//! `WarmUp`: a controller that ramps the rate up under sustained demand.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::bounds::{RateBounds, to_rate};
use crate::limiter::{Limiter, RateCap};
use crate::policy::{CapKind, Rate};

/// Ramps a new or long-idle limiter up to its rate over a set duration, so that caches and pools can fill.
///
/// The rate rises linearly while demand is at least half of it, and otherwise falls at the same slope. A burst
/// of demand counts as sustained demand for up to one fifth of the duration.
#[derive(Clone, Debug)]
pub struct WarmUp {
    bounds: RateBounds,
    ramp_duration: Duration,
    /// The position on the ramp, from 0 at the floor to 1 at the ceiling.
    ramp_fraction: f64,
    /// Past demand in excess of half the rate. It is carried over, so that gaps between requests do not count
    /// as idle time.
    surplus_tokens: f64,
}

impl WarmUp {
    /// Creates a controller that starts at `floor` and reaches `ceiling` after `duration` of sustained demand.
    ///
    /// # Panics
    ///
    /// Panics if `floor` is zero or greater than `ceiling`, or if `duration` is zero.
    #[track_caller]
    pub fn new(floor: Rate, ceiling: Rate, duration: Duration) -> Self {
        assert!(!duration.is_zero(), "`duration` must be greater than zero");
        Self {
            bounds: RateBounds::new(floor, ceiling),
            ramp_duration: duration,
            ramp_fraction: 0.0,
            surplus_tokens: 0.0,
        }
    }

    fn tokens_per_second(&self) -> f64 {
        self.bounds.floor + (self.bounds.ceiling - self.bounds.floor) * self.ramp_fraction
    }

    /// Records that callers requested `requested_tokens` during `elapsed`, and returns the new rate.
    ///
    /// This is the whole control algorithm. [`steer`](Self::steer) calls it periodically.
    pub fn update(&mut self, requested_tokens: u64, elapsed: Duration) -> Rate {
        let threshold_rate = self.tokens_per_second() / 2.0;
        let surplus_tokens =
            self.surplus_tokens + requested_tokens as f64 - threshold_rate * elapsed.as_secs_f64();
        let max_surplus_tokens = (threshold_rate * self.ramp_duration.as_secs_f64() / 5.0).max(2.0);
        self.surplus_tokens = surplus_tokens.clamp(0.0, max_surplus_tokens);

        let step = elapsed.div_duration_f64(self.ramp_duration);
        let signed_step = if surplus_tokens >= 0.0 { step } else { -step };
        self.ramp_fraction = (self.ramp_fraction + signed_step).clamp(0.0, 1.0);
        to_rate(self.tokens_per_second())
    }

    /// Caps `limiter` at the floor immediately, and returns a future that updates the rate cap. Spawn the future.
    ///
    /// The future completes once `limiter` has no other handle and no child.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future removes the rate cap.
    #[doc(alias = "control")]
    pub fn steer(mut self, limiter: Limiter) -> impl Future<Output = ()> {
        let mut rate_cap = RateCap::new(limiter, CapKind::Rate(to_rate(self.tokens_per_second())));
        let mut previous_stats = rate_cap.limiter().stats();
        let update_interval = (self.ramp_duration / 100).max(Duration::from_millis(1));
        async move {
            while rate_cap.is_limiter_in_use() {
                let started_at = Instant::now();
                sleep(update_interval).await;
                let stats = rate_cap.limiter().stats();
                let (granted_tokens, denied_tokens) = stats.tokens_since(&previous_stats);
                // A waiter counts as unbounded demand.
                let requested_tokens =
                    if stats.waiters > 0 { u64::MAX } else { granted_tokens.saturating_add(denied_tokens) };
                let rate = self.update(requested_tokens, started_at.elapsed());
                rate_cap.set_cap(Some(CapKind::Rate(rate)));
                previous_stats = stats;
            }
        }
    }
}
