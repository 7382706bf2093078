//! The transfer of usage to a window from the window or the bucket that it replaces.

use std::cmp::Reverse;
use std::mem;

use super::any_window::{WindowState, WindowVariant, dispatch_window};
use super::usage::UsageEntry;
use super::window_algorithm::WindowAlgorithm;
use super::window_meter::{EarlierWindows, WindowMeter};
use super::window_params::WindowParams;
use crate::time::Nanos;

/// The maximum number of earlier windows. Each adds to the cost of a debit.
const MAX_EARLIER_WINDOW_COUNT: usize = 3;

impl WindowMeter {
    /// Makes this unused window the successor of `old`, which must not be used afterwards.
    ///
    /// It inherits the usage of the earlier window that has its period, if there is one, and otherwise that of `old`.
    pub(in crate::meter) fn replace_window(&mut self, old: &mut Self, now: Nanos) {
        let earlier = old.earlier_windows.take().filter(|earlier| now < earlier.expires_at);
        // Little usage is transferred well enough, and a key that has no earlier windows can stay compact.
        let has_little_usage = old.used_tokens(now) < old.params.limit.min(self.params.limit).div_ceil(2);
        if self.params.has_same_period(&old.params) || (has_little_usage && earlier.is_none()) {
            self.inherit_usage(old, now);
            self.earlier_windows = earlier;
            return;
        }

        let is_repeated_change = earlier.is_some();
        let mut windows = earlier.map_or_else(Vec::new, |earlier| earlier.windows);
        windows.push(old.copy_window());
        windows.sort_by_key(|window| Reverse(window.params.period));
        // The usage of a sliding window, and a debt of one window, both last for up to two periods.
        let expires_at = now.saturating_add(windows[0].params.period.saturating_mul(2));
        match windows.iter().position(|window| window.params.has_same_period(&self.params)) {
            Some(index) => self.inherit_usage(&mut windows.remove(index), now),
            None => self.inherit_usage(old, now),
        }
        windows.truncate(MAX_EARLIER_WINDOW_COUNT);
        self.earlier_windows =
            Some(Box::new(EarlierWindows { windows, expires_at, carries_excess: is_repeated_change }));
    }

    pub(in crate::meter) fn has_earlier_windows(&self, now: Nanos) -> bool {
        self.earlier_windows.as_ref().is_some_and(|earlier| now < earlier.expires_at)
    }

    pub(in crate::meter) fn discard_earlier_windows(&mut self) {
        self.earlier_windows = None;
    }

    /// Returns a copy without the earlier windows.
    fn copy_window(&self) -> Self {
        let state = dispatch_window!(&self.state, state => Clone::clone(state).into_window_state());
        Self { debt_repaid_at: self.debt_repaid_at, ..Self::from_state(self.params, state) }
    }

    /// Transfers the usage of `old` to this unused window, with its expiry times where the algorithms allow.
    /// `old` must not be used afterwards.
    fn inherit_usage(&mut self, old: &mut Self, now: Nanos) {
        let is_fixed_window_shifted =
            matches!(old.state, WindowState::Fixed(_)) && self.params.origin != old.params.origin;
        if self.params.uses_wall_clock() || old.params.uses_wall_clock() || is_fixed_window_shifted {
            // The boundaries may be unrelated, so only the amount is transferred.
            if self.params.calendar() == old.params.calendar() {
                self.params.calendar_window = old.params.calendar_window;
            }
            self.reset_usage(old.used_tokens(now), old.is_debt_repaid(now), now);
            return;
        }

        let has_same_boundaries = WindowParams { limit: old.params.limit, ..self.params } == old.params;
        let has_same_algorithm = mem::discriminant(&self.state) == mem::discriminant(&old.state);
        if let WindowState::Log(log) = &mut old.state {
            log.remove_expired(&old.params, now);
        }
        // A debt is stored as whole windows of the old limit, so it is valid only under equal parameters.
        let is_debt_valid = old.is_debt_repaid(now) || self.params == old.params;
        let is_state_valid = has_same_boundaries || matches!(old.state, WindowState::Log(_));
        if has_same_algorithm && is_debt_valid && is_state_valid {
            mem::swap(&mut self.state, &mut old.state);
            self.debt_repaid_at = old.debt_repaid_at;
        } else if !old.is_debt_repaid(now) {
            self.debit(old.used_tokens(now), now);
        } else {
            let usage = dispatch_window!(&old.state, state => state.to_usage(&old.params, now));
            let rebased_usage =
                usage.iter().map(|entry| entry.rebase_to_period(old.params.period, self.params.period));
            self.set_usage(&Vec::from_iter(rebased_usage), now);
        }
    }

    /// Makes the usage expire linearly over one period, as it would have in the bucket that this window replaces.
    /// Does nothing in debt, or for a fixed window, which cannot represent it.
    pub(in crate::meter) fn spread_usage_linearly(&mut self, now: Nanos) {
        if self.is_debt_repaid(now) && !matches!(self.state, WindowState::Fixed(_)) {
            let usage = UsageEntry::spread_linearly(self.used_tokens(now), 0, self.params.period);
            self.set_usage(&Vec::from_iter(usage), now);
        }
    }
}
