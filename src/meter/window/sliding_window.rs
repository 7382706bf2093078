//! The sliding window counter: the usage is the current window's count, plus the previous window's count weighted
//! by the fraction of that window that lies within one period of `now`.

use super::usage::UsageEntry;
use super::window_algorithm::WindowAlgorithm;
use super::window_params::WindowParams;
use crate::meter::algorithm::Algorithm;
use crate::meter::arithmetic::{divide_floor, scale_by_ratio};
use crate::meter::debit_record::DebitRecord;
use crate::time::{NEVER, Nanos};

/// The tokens debited in the window that ends at `ends_at`, and in the window before it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct SlidingWindow {
    ends_at: Nanos,
    current_tokens: u64,
    previous_tokens: u64,
}

impl SlidingWindow {
    /// Returns the equivalent state whose current window contains `now`.
    #[inline]
    fn advanced_to(&self, params: &WindowParams, now: Nanos) -> Self {
        if now < self.ends_at {
            return *self;
        }
        let previous_tokens = if now - self.ends_at < params.period { self.current_tokens } else { 0 };
        Self { ends_at: params.window_end(now), current_tokens: 0, previous_tokens }
    }

    /// Returns the previous window's weighted count multiplied by the period, which needs no division.
    #[inline]
    fn scaled_previous_tokens(&self, now: Nanos) -> u128 {
        u128::from(self.previous_tokens) * u128::from(self.ends_at - now)
    }

    /// Returns the previous window's weighted count, rounded up.
    fn weighted_previous_tokens(&self, params: &WindowParams, now: Nanos) -> u64 {
        divide_floor(self.scaled_previous_tokens(now) + u128::from(params.period - 1), params.period) as u64
    }
}

/// Returns the time at which `tokens`, whose weight falls to 0 over the period before `expires_at`, count as at
/// most `max_tokens`.
fn compute_decay_time(params: &WindowParams, tokens: u64, max_tokens: u64, expires_at: Nanos) -> Nanos {
    let lead_duration = divide_floor(u128::from(max_tokens) * u128::from(params.period), tokens) as u64;
    if expires_at == NEVER { NEVER } else { expires_at - lead_duration }
}

impl Algorithm for SlidingWindow {
    type Params = WindowParams;

    fn full(_: &WindowParams, _: Nanos) -> Self {
        Self::default()
    }

    fn balance(&self, params: &WindowParams, now: Nanos) -> i128 {
        let state = self.advanced_to(params, now);
        params.balance_after(state.current_tokens.saturating_add(state.weighted_previous_tokens(params, now)))
    }

    #[inline]
    fn try_debit(&mut self, params: &WindowParams, tokens: u64, min_balance: u64, now: Nanos) -> bool {
        if now >= self.ends_at {
            *self = self.advanced_to(params, now);
        }
        let max_previous_tokens = params
            .limit
            .checked_sub(self.current_tokens)
            .and_then(|remaining_tokens| remaining_tokens.checked_sub(min_balance));
        let is_granted = max_previous_tokens.is_some_and(|max_tokens| {
            self.scaled_previous_tokens(now) <= u128::from(max_tokens) * u128::from(params.period)
        });
        if is_granted {
            self.current_tokens += tokens;
        }
        is_granted
    }

    fn refund(&mut self, params: &WindowParams, tokens: u64, debited_at: Nanos, now: Nanos) {
        *self = self.advanced_to(params, now);
        if params.window_end(debited_at) == self.ends_at {
            self.current_tokens = self.current_tokens.saturating_sub(tokens);
        } else if params.window_end(debited_at) == params.window_start(now) {
            self.previous_tokens = self.previous_tokens.saturating_sub(tokens);
        }
    }

    fn available_at(&self, params: &WindowParams, tokens: u64, now: Nanos) -> Nanos {
        let state = self.advanced_to(params, now);
        let max_used_tokens = params.limit - tokens;
        let available_at = match max_used_tokens.checked_sub(state.current_tokens) {
            Some(max_previous_tokens) if max_previous_tokens >= state.previous_tokens => return now,
            Some(max_previous_tokens) => {
                compute_decay_time(params, state.previous_tokens, max_previous_tokens, state.ends_at)
            }
            // The current count alone is too large, and it decays only during the next window.
            None => {
                let next_window_end = state.ends_at.saturating_add(params.period);
                compute_decay_time(params, state.current_tokens, max_used_tokens, next_window_end)
            }
        };
        available_at.max(now)
    }
}

impl WindowAlgorithm for SlidingWindow {
    fn debit(&mut self, params: &WindowParams, tokens: u64, now: Nanos) {
        *self = self.advanced_to(params, now);
        self.current_tokens = self.current_tokens.saturating_add(tokens);
    }

    fn round_down_debit_time(&self, params: &WindowParams, debited_at: Nanos) -> Nanos {
        params.window_start(debited_at)
    }

    fn to_usage(&self, params: &WindowParams, now: Nanos) -> Vec<UsageEntry> {
        let state = self.advanced_to(params, now);
        let remaining_duration = state.ends_at - now;
        let previous_tokens = state.weighted_previous_tokens(params, now);
        let previous_usage =
            UsageEntry::spread_linearly(previous_tokens, 0, remaining_duration.saturating_sub(1));
        let current_usage =
            UsageEntry::spread_linearly(state.current_tokens, remaining_duration, params.period);
        previous_usage.chain(current_usage).collect()
    }

    /// Scales up the usage from before the current window, so that its weighted count at `now` equals that usage.
    fn from_usage(usage: &[UsageEntry], params: &WindowParams, now: Nanos) -> Self {
        let ends_at = params.window_end(now);
        let remaining_duration = ends_at - now;
        let (previous_usage, current_usage) =
            usage.split_at(usage.partition_point(|entry| entry.time_to_live < remaining_duration));
        let previous_tokens =
            scale_by_ratio(UsageEntry::sum_tokens(previous_usage), params.period, remaining_duration.max(1));
        Self { ends_at, current_tokens: UsageEntry::sum_tokens(current_usage), previous_tokens }
    }

    fn unexpired_debits(&self, params: &WindowParams, now: Nanos) -> impl Iterator<Item = DebitRecord> {
        let state = self.advanced_to(params, now);
        [
            DebitRecord {
                debited_at: params.window_start(now).saturating_sub(1),
                tokens: state.previous_tokens,
            },
            DebitRecord { debited_at: now, tokens: state.current_tokens },
        ]
        .into_iter()
    }
}
