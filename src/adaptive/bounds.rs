//! The range of rates that a controller may set, and their conversion from `f64`.

use std::time::Duration;

use crate::policy::Rate;

/// The inclusive range of a controller's rate, in tokens per second.
#[derive(Clone, Copy, Debug)]
pub(super) struct RateBounds {
    pub(super) floor: f64,
    pub(super) ceiling: f64,
}

impl RateBounds {
    /// Panics unless `0 < floor <= ceiling`.
    #[track_caller]
    pub(super) fn new(floor: Rate, ceiling: Rate) -> Self {
        let floor = floor.as_per_second();
        let ceiling = ceiling.as_per_second();
        assert!(
            0.0 < floor && floor <= ceiling,
            "`floor` must be greater than 0 and at most `ceiling`, got floor = {floor}/s and ceiling = {ceiling}/s"
        );
        Self { floor, ceiling }
    }
}

/// Converts `tokens_per_second` to a `Rate` with the shortest period that preserves about six significant digits.
pub(super) fn to_rate(tokens_per_second: f64) -> Rate {
    let period_seconds = [1, 1_000, 1_000_000]
        .into_iter()
        .find(|&seconds| tokens_per_second * seconds as f64 >= 1e5)
        .unwrap_or(1_000_000_000);
    Rate::new((tokens_per_second * period_seconds as f64).round() as u64, Duration::from_secs(period_seconds))
}
