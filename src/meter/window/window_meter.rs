//! The window of one limiter, under any window algorithm, with support for debt.

use super::any_window::{WindowState, dispatch_window};
use super::usage::UsageEntry;
use super::window_algorithm::WindowAlgorithm;
use super::window_params::WindowParams;
use crate::meter::algorithm::Algorithm;
use crate::policy::WindowKind;
use crate::time::{NEVER, Nanos, WallClockOffset, saturate_to_u64};

/// The value at which the balance of a window in debt saturates.
const MIN_BALANCE: i128 = -(1 << 100);

/// A window's parameters, state and debt.
#[derive(Debug)]
pub(in crate::meter) struct WindowMeter {
    pub(in crate::meter) params: WindowParams,
    pub(in crate::meter) state: WindowState,
    /// A debt is debited from future windows, and this is the time of its last part. Until then, `state` describes
    /// this future time and no request is granted.
    pub(in crate::meter) debt_repaid_at: Nanos,
    pub(super) earlier_windows: Option<Box<EarlierWindows>>,
}

/// The windows of other periods that a window has recently replaced. They continue to count its debits.
///
/// A window cannot represent the usage of another period. Without these, each return to an earlier period would
/// either grant its limit again or restart the expiry of its usage.
#[derive(Debug)]
pub(super) struct EarlierWindows {
    /// One for each period. None has earlier windows of its own.
    pub(super) windows: Vec<WindowMeter>,
    pub(super) expires_at: Nanos,
    /// Whether the period has changed repeatedly. Usage above an earlier window's limit then becomes a debt, because
    /// the limits of all the periods would otherwise add up.
    pub(super) carries_excess: bool,
}

/// An amount of tokens as `full_window_count × limit + remainder_tokens`.
struct WindowSplit {
    full_window_count: u64,
    /// At most the limit. It is 0 only if the whole amount is 0.
    remainder_tokens: u64,
}

impl WindowMeter {
    /// Creates a window with `balance` tokens at `now`. A negative `balance` is a debt.
    pub(in crate::meter) fn new(kind: WindowKind, params: WindowParams, balance: i128, now: Nanos) -> Self {
        let mut window = Self::from_state(params, WindowState::new(kind, &params));
        window.debit(saturate_to_u64(i128::from(params.limit) - balance), now);
        window
    }

    pub(in crate::meter) fn from_state(params: WindowParams, state: WindowState) -> Self {
        Self { params, state, debt_repaid_at: 0, earlier_windows: None }
    }

    pub(in crate::meter) fn is_debt_repaid(&self, now: Nanos) -> bool {
        now >= self.debt_repaid_at
    }

    /// Returns `true` if the balance rises continuously, and `false` if it rises in steps.
    pub(in crate::meter) fn accrues_continuously(&self) -> bool {
        matches!(self.state, WindowState::Sliding(_))
    }

    /// Returns the maximum number of tokens that a request for a range should wait for.
    pub(in crate::meter) fn granularity(&self) -> u64 {
        // A wait for `n` tokens leaves `n` of each window unused. If the balance rises in steps, the unused part of
        // a step is lost.
        if self.accrues_continuously() { self.params.limit.div_ceil(256) } else { 1 }
    }

    /// Returns the balance in tokens. It is at most -1 until the debt is repaid.
    pub(in crate::meter) fn balance(&self, now: Nanos) -> i128 {
        let state_time = now.max(self.debt_repaid_at);
        let balance = dispatch_window!(&self.state, state => state.balance(&self.params, state_time));
        match self.params.count_windows(now, state_time) {
            0 => balance,
            window_count => {
                let borrowed_tokens = i128::from(self.params.limit).saturating_mul(window_count.into());
                balance.saturating_sub(borrowed_tokens).clamp(MIN_BALANCE, -1)
            }
        }
    }

    /// Returns the limit minus the balance, which includes any debt.
    pub(super) fn used_tokens(&self, now: Nanos) -> u64 {
        saturate_to_u64(i128::from(self.params.limit) - self.balance(now))
    }

    fn split_into_windows(&self, tokens: u64) -> WindowSplit {
        let limit = self.params.limit;
        let full_window_count = if tokens <= limit { 0 } else { (tokens - 1) / limit };
        WindowSplit { full_window_count, remainder_tokens: tokens - full_window_count * limit }
    }

    /// Returns the earliest time at which `tokens` are available. If `tokens` exceeds the limit, the result is a
    /// lower bound on the time at which they can have been accumulated.
    pub(in crate::meter) fn available_at(&self, tokens: u64, now: Nanos) -> Nanos {
        let WindowSplit { full_window_count, remainder_tokens } = self.split_into_windows(tokens);
        let state_time = now.max(self.debt_repaid_at);
        let remainder_available_at = dispatch_window!(&self.state, state => state.available_at(&self.params, remainder_tokens, state_time));
        if full_window_count == 0 || remainder_available_at == NEVER {
            return remainder_available_at;
        }
        // The full windows are measured from the time at which the remainder starts to count.
        let counted_from = if self.params.uses_wall_clock() {
            remainder_available_at
        } else {
            dispatch_window!(&self.state, state => state.round_down_debit_time(&self.params, remainder_available_at))
        };
        self.params.add_windows(counted_from, full_window_count)
    }

    /// Debits `tokens` if there is no debt and the balance is at least `min_balance`, and returns whether it did.
    #[inline]
    pub(in crate::meter) fn try_debit(&mut self, tokens: u64, min_balance: u64, now: Nanos) -> bool {
        let is_granted = now >= self.debt_repaid_at
            && dispatch_window!(&mut self.state, state => state.try_debit(&self.params, tokens, min_balance, now));
        if is_granted && self.earlier_windows.is_some() {
            self.debit_earlier_windows(tokens, now);
        }
        is_granted
    }

    /// Debits `tokens` unconditionally. The part that exceeds the balance becomes a debt.
    pub(in crate::meter) fn debit(&mut self, tokens: u64, now: Nanos) {
        self.debit_state(tokens, now);
        if self.earlier_windows.is_some() {
            self.debit_earlier_windows(tokens, now);
        }
    }

    /// Counts a debit that this window has just made in its earlier windows, or discards those if they have expired.
    #[cold]
    fn debit_earlier_windows(&mut self, tokens: u64, now: Nanos) {
        let is_debt = !self.is_debt_repaid(now);
        self.earlier_windows.take_if(|earlier| now >= earlier.expires_at);
        let Some(earlier) = &mut self.earlier_windows else { return };
        for window in &mut earlier.windows {
            if is_debt {
                window.debit_state(tokens, now);
            } else if earlier.carries_excess {
                // These tokens were within the current policy, so they cause a debt of at most one window.
                let max_tokens = saturate_to_u64(window.balance(now.saturating_add(window.params.period)));
                window.debit_state(tokens.min(max_tokens), now);
            } else {
                let state_time = now.max(window.debt_repaid_at);
                dispatch_window!(&mut window.state, state => state.debit(&window.params, tokens, state_time));
            }
        }
    }

    /// Debits `tokens` as [`debit`](Self::debit) does, but not from the earlier windows.
    fn debit_state(&mut self, tokens: u64, now: Nanos) {
        let state_time = now.max(self.debt_repaid_at);
        let covered_tokens = self.balance(state_time).clamp(0, tokens.into()) as u64;
        let WindowSplit { full_window_count, remainder_tokens } =
            self.split_into_windows(tokens - covered_tokens);
        let params = &self.params;
        dispatch_window!(&mut self.state, state => {
            state.debit(params, covered_tokens, state_time);
            if remainder_tokens > 0 {
                let first_part_tokens = if full_window_count == 0 { remainder_tokens } else { params.limit };
                let first_part_at = state.available_at(params, first_part_tokens, state_time);
                self.debt_repaid_at = params.add_windows(first_part_at, full_window_count);
                state.debit(params, remainder_tokens, self.debt_repaid_at);
            }
        });
    }

    /// Refunds the part of `tokens`, debited at `debited_at`, that still counts against the limit.
    pub(in crate::meter) fn refund(&mut self, tokens: u64, debited_at: Nanos, now: Nanos) {
        let state_time = now.max(self.debt_repaid_at);
        let debited_at = debited_at.min(now);
        dispatch_window!(&mut self.state, state => state.refund(&self.params, tokens, debited_at, state_time));
        for window in self.earlier_windows.iter_mut().flat_map(|earlier| &mut earlier.windows) {
            window.refund(tokens, debited_at, now);
        }
    }

    /// Calls [`WindowParams::set_wall_clock_offset`] and returns its result. Each window that has ended repays one
    /// limit of any debt.
    pub(in crate::meter) fn set_wall_clock_offset(
        &mut self,
        offset: WallClockOffset,
        now: Nanos,
    ) -> Option<u64> {
        let mut new_params = self.params;
        let ended_window_count = new_params.set_wall_clock_offset(offset, now)?;
        let used_tokens = self.used_tokens(now);
        let was_debt_repaid = self.is_debt_repaid(now);
        self.params = new_params;
        let carried_tokens = if was_debt_repaid && ended_window_count > 0 {
            0
        } else {
            used_tokens.saturating_sub(ended_window_count.saturating_mul(new_params.limit))
        };
        self.reset_usage(carried_tokens, was_debt_repaid, now);
        Some(ended_window_count)
    }

    /// Replaces the usage with `used_tokens` debited at `now`. The part above the limit becomes a debt, unless
    /// `was_debt_repaid`: then it was within a previous, higher limit, and it expires with the current window.
    pub(super) fn reset_usage(&mut self, used_tokens: u64, was_debt_repaid: bool, now: Nanos) {
        self.debt_repaid_at = 0;
        self.set_usage(&[], now);
        if was_debt_repaid {
            dispatch_window!(&mut self.state, state => state.debit(&self.params, used_tokens, now));
        } else {
            self.debit_state(used_tokens, now);
        }
    }

    pub(super) fn set_usage(&mut self, usage: &[UsageEntry], now: Nanos) {
        dispatch_window!(&mut self.state, state => *state = WindowAlgorithm::from_usage(usage, &self.params, now));
    }
}
