//! `Aimd`: a controller with additive increase and multiplicative decrease.

use std::cmp::Ordering;
use std::time::Duration;

use super::bounds::{RateBounds, to_rate};
use crate::limiter::{Limiter, RateCap};
use crate::policy::{CapKind, Rate};

/// One sample of a load signal, such as CPU usage, memory usage, queue depth, latency or downstream errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Load {
    /// There is spare capacity, so the rate increases.
    Light,
    /// The rate is unchanged. Use this if no sample is available.
    Steady,
    /// The system is overloaded, so the rate decreases.
    Heavy,
}

impl Load {
    /// Returns `Heavy` if `sample` exceeds `threshold`, `Steady` if they are unordered (as with NaN), and
    /// otherwise `Light`.
    pub fn above<T: PartialOrd>(sample: T, threshold: T) -> Self {
        match sample.partial_cmp(&threshold) {
            Some(Ordering::Greater) => Self::Heavy,
            Some(Ordering::Less | Ordering::Equal) => Self::Light,
            None => Self::Steady,
        }
    }
}

/// Increases a rate by a step while the load is light, and decreases it by a fraction while the load is heavy.
#[derive(Clone, Debug)]
pub struct Aimd {
    bounds: RateBounds,
    /// In tokens per second. `None` selects the default, which depends on the current rate.
    increase_step: Option<f64>,
    decrease_fraction: f64,
    tokens_per_second: f64,
}

impl Aimd {
    /// Creates a controller that starts at `ceiling`, and keeps the rate between `floor` and `ceiling`.
    ///
    /// By default a decrease is 10%, and an increase is the lesser of 1% of `ceiling` and 10% of the current rate.
    ///
    /// # Panics
    ///
    /// Panics if `floor` is zero or greater than `ceiling`.
    #[track_caller]
    pub fn new(floor: Rate, ceiling: Rate) -> Self {
        let bounds = RateBounds::new(floor, ceiling);
        Self { bounds, increase_step: None, decrease_fraction: 0.1, tokens_per_second: bounds.ceiling }
    }

    /// Sets the `fraction` by which each heavy sample decreases the rate.
    ///
    /// # Panics
    ///
    /// Panics unless `fraction` is strictly between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn cut(self, fraction: f64) -> Self {
        assert!(
            0.0 < fraction && fraction < 1.0,
            "`fraction` must be strictly between 0 and 1, such as 0.2 for 20%, got {fraction}"
        );
        Self { decrease_fraction: fraction, ..self }
    }

    /// Sets the `step` by which each light sample increases the rate.
    #[must_use]
    pub fn step(self, step: Rate) -> Self {
        Self { increase_step: Some(step.as_per_second()), ..self }
    }

    /// Applies one `load` sample, and returns the new rate.
    ///
    /// This is the whole control algorithm. [`steer`](Self::steer) calls it periodically.
    pub fn update(&mut self, load: Load) -> Rate {
        let current_rate = self.tokens_per_second;
        let unclamped_rate = match load {
            Load::Light => {
                let default_step = (self.bounds.ceiling / 100.0).min(current_rate / 10.0);
                current_rate + self.increase_step.unwrap_or(default_step)
            }
            Load::Steady => current_rate,
            Load::Heavy => current_rate * (1.0 - self.decrease_fraction),
        };
        self.tokens_per_second = unclamped_rate.clamp(self.bounds.floor, self.bounds.ceiling);
        to_rate(self.tokens_per_second)
    }

    /// Caps `limiter` immediately, and returns a future that samples `signal` and updates the rate cap after each
    /// `period`. Spawn the future.
    ///
    /// `period` should be long enough for `signal` to reflect the previous update. The future completes once
    /// `limiter` has no other handle and no child.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future removes the rate cap.
    ///
    /// # Panics
    ///
    /// Panics if `period` is zero.
    #[doc(alias = "control")]
    #[track_caller]
    pub fn steer(
        mut self,
        limiter: Limiter,
        period: Duration,
        mut signal: impl FnMut() -> Load,
    ) -> impl Future<Output = ()> {
        assert!(!period.is_zero(), "`period` must be greater than zero");
        let mut rate_cap = RateCap::new(limiter, CapKind::Rate(to_rate(self.tokens_per_second)));
        async move {
            while rate_cap.is_limiter_in_use() {
                tokio::time::sleep(period).await;
                let rate = self.update(signal());
                rate_cap.set_cap(Some(CapKind::Rate(rate)));
            }
        }
    }
}
