//! The fixed window: a counter that resets at the end of each window.

use std::iter;

use super::usage::UsageEntry;
use super::window_algorithm::WindowAlgorithm;
use super::window_params::WindowParams;
use crate::meter::algorithm::Algorithm;
use crate::meter::debit_record::DebitRecord;
use crate::time::Nanos;

/// The tokens debited in the window that ends at `ends_at`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FixedWindow {
    ends_at: Nanos,
    debited_tokens: u64,
}

impl FixedWindow {
    /// Returns the tokens that count against the limit at `now`.
    #[inline]
    fn used_tokens(&self, now: Nanos) -> u64 {
        if now < self.ends_at { self.debited_tokens } else { 0 }
    }

    /// Updates the state after [`WindowParams::set_wall_clock_offset`] has returned `ended_window_count`.
    pub(crate) fn realign_window(&mut self, params: &WindowParams, ended_window_count: u64, now: Nanos) {
        let debited_tokens = if ended_window_count > 0 { 0 } else { self.used_tokens(now) };
        *self = Self { ends_at: params.window_end(now), debited_tokens };
    }
}

impl Algorithm for FixedWindow {
    type Params = WindowParams;

    fn full(_: &WindowParams, _: Nanos) -> Self {
        Self::default()
    }

    #[inline]
    fn balance(&self, params: &WindowParams, now: Nanos) -> i128 {
        params.balance_after(self.used_tokens(now))
    }

    #[inline]
    fn try_debit(&mut self, params: &WindowParams, tokens: u64, min_balance: u64, now: Nanos) -> bool {
        let is_granted =
            self.used_tokens(now).checked_add(min_balance).is_some_and(|sum| sum <= params.limit);
        if is_granted {
            self.debit(params, tokens, now);
        }
        is_granted
    }

    fn refund(&mut self, params: &WindowParams, tokens: u64, debited_at: Nanos, _: Nanos) {
        if params.window_end(debited_at) == self.ends_at {
            self.debited_tokens = self.debited_tokens.saturating_sub(tokens);
        }
    }

    fn available_at(&self, params: &WindowParams, tokens: u64, now: Nanos) -> Nanos {
        if self.used_tokens(now) <= params.limit - tokens { now } else { self.ends_at }
    }
}

impl WindowAlgorithm for FixedWindow {
    #[inline]
    fn debit(&mut self, params: &WindowParams, tokens: u64, now: Nanos) {
        if now >= self.ends_at {
            *self = Self { ends_at: params.window_end(now), debited_tokens: 0 };
        }
        self.debited_tokens = self.debited_tokens.saturating_add(tokens);
    }

    fn round_down_debit_time(&self, params: &WindowParams, debited_at: Nanos) -> Nanos {
        params.window_start(debited_at)
    }

    fn to_usage(&self, params: &WindowParams, now: Nanos) -> Vec<UsageEntry> {
        vec![UsageEntry { time_to_live: params.window_end(now) - now, tokens: self.used_tokens(now) }]
    }

    /// Counts only the entries that were debited since the start of the current window.
    fn from_usage(usage: &[UsageEntry], params: &WindowParams, now: Nanos) -> Self {
        let ends_at = params.window_end(now);
        let current_entries = usage.iter().filter(|entry| entry.time_to_live >= ends_at - now);
        Self { ends_at, debited_tokens: UsageEntry::sum_tokens(current_entries) }
    }

    fn unexpired_debits(&self, _: &WindowParams, now: Nanos) -> impl Iterator<Item = DebitRecord> {
        iter::once(DebitRecord { debited_at: now, tokens: self.used_tokens(now) })
    }
}
