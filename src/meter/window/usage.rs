//! A window's usage in a form that is independent of the algorithm, for transfer at a policy change.
//!
//! Each entry keeps its own expiry. If a policy change restarted the expiry of all usage, frequent changes would
//! prevent it from ever expiring.

use crate::meter::arithmetic::scale_by_ratio;
use crate::time::Nanos;

/// The maximum number of entries that approximate usage that expires linearly.
const MAX_LINEAR_STEPS: u64 = 32;

/// `tokens` that count against the limit for another `time_to_live`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UsageEntry {
    pub(super) time_to_live: Nanos,
    pub(super) tokens: u64,
}

impl UsageEntry {
    /// Splits `tokens` into entries that expire evenly over `duration`, starting after `delay`. The entries are in
    /// order of increasing time to live.
    pub(super) fn spread_linearly(tokens: u64, delay: Nanos, duration: Nanos) -> impl Iterator<Item = Self> {
        let step_count = tokens.min(MAX_LINEAR_STEPS);
        (1..=step_count).map(move |step| Self {
            time_to_live: delay.saturating_add(scale_by_ratio(duration, step, step_count)),
            tokens: scale_by_ratio(tokens, step, step_count) - scale_by_ratio(tokens, step - 1, step_count),
        })
    }

    /// Converts the entry from `old_period` to `new_period`. A longer period preserves its age. A shorter period
    /// preserves its time to live, up to `new_period`.
    pub(super) fn rebase_to_period(self, old_period: Nanos, new_period: Nanos) -> Self {
        let extension = new_period.saturating_sub(old_period);
        Self { time_to_live: self.time_to_live.saturating_add(extension).min(new_period), ..self }
    }

    /// Returns the saturating sum of the tokens in `entries`.
    pub(super) fn sum_tokens<'a>(entries: impl IntoIterator<Item = &'a Self>) -> u64 {
        entries.into_iter().fold(0, |sum, entry| sum.saturating_add(entry.tokens))
    }
}
