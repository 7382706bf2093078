//! The generic cell rate algorithm (GCRA): a token bucket whose state is a single integer.
//!
//! All arithmetic is in *units*, chosen so that a token and a nanosecond each equal a whole number of units.
//! The state is never rounded, so it does not drift, and a debit needs no division.

use std::time::Duration;

use crate::meter::algorithm::Algorithm;
use crate::meter::arithmetic::{divide_floor, scale_by_ratio};
use crate::policy::{Rate, gcd};
use crate::time::{NEVER, Nanos, to_nanos};

/// The maximum of `units_per_nanosecond` and `units_per_token`. The product of either with a `u64` is then at most
/// 2^125, so the sum of three such products fits in an `i128`. A rate that needs larger factors is rounded down.
const MAX_UNIT_FACTOR: u128 = 1 << 61;

/// The value at which a [`Tat`] saturates. A debt of this size is far more than accrues in the range of the clock.
const MAX_DEBT_UNITS: i128 = 1 << 126;

/// The parameters of a bucket. Any number of [`Tat`]s can share them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BucketParams {
    pub(super) units_per_nanosecond: u64,
    pub(super) units_per_token: u64,
    /// The maximum balance in tokens while the slack is inactive.
    pub(crate) burst: u64,
    /// While the slack is active, the bucket also holds the tokens that accrue in this duration.
    pub(crate) slack: Nanos,
}

/// A bucket's state, the theoretical arrival time (TAT): the time at which the balance is zero, in units since time 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, packed(8))]
pub(crate) struct Tat(pub(super) i128);

/// The maximum balance of a bucket, in units.
#[derive(Clone, Copy, Debug)]
pub(in crate::meter) struct Depth(pub(in crate::meter) i128);

impl Depth {
    /// The depth for a waiter that accumulates tokens as they accrue, so that none overflow.
    pub(in crate::meter) const UNBOUNDED: Self = Self(MAX_DEBT_UNITS);
}

/// Returns `count × unit_factor`. It cannot overflow, because `unit_factor` is at most [`MAX_UNIT_FACTOR`].
#[inline]
fn widening_mul(count: u64, unit_factor: u64) -> i128 {
    (u128::from(count) * u128::from(unit_factor)) as i128
}

impl BucketParams {
    pub(crate) fn new(rate: Rate, burst: u64, slack: Duration) -> Self {
        let amount = u128::from(rate.amount());
        let period = rate.period().as_nanos();
        let common_divisor = gcd(amount, period);
        let units_per_nanosecond = amount / common_divisor;
        let units_per_token = period / common_divisor;
        // This is 1 unless a factor is too large. Both divisions by it round towards a lower rate.
        let reduction = units_per_nanosecond.max(units_per_token).div_ceil(MAX_UNIT_FACTOR);
        Self {
            units_per_nanosecond: (units_per_nanosecond / reduction) as u64,
            units_per_token: units_per_token.div_ceil(reduction) as u64,
            burst,
            slack: to_nanos(slack),
        }
    }

    /// Returns the depth while the slack is inactive: the burst.
    #[inline]
    pub(in crate::meter) fn burst_depth(&self) -> Depth {
        Depth(self.tokens_to_units(self.burst))
    }

    /// Returns the depth while the slack is active: the burst plus the slack.
    #[inline]
    pub(super) fn depth_with_slack(&self) -> Depth {
        Depth(self.burst_depth().0 + self.units_accrued_in(self.slack))
    }

    #[inline]
    pub(in crate::meter) fn has_zero_rate(&self) -> bool {
        self.units_per_nanosecond == 0
    }

    #[inline]
    pub(in crate::meter) fn tokens_to_units(&self, tokens: u64) -> i128 {
        widening_mul(tokens, self.units_per_token)
    }

    /// Converts `units` to tokens, rounding towards negative infinity.
    #[inline]
    fn units_to_tokens(&self, units: i128) -> i128 {
        match u128::try_from(units) {
            Ok(units) => divide_floor(units, self.units_per_token) as i128,
            Err(_) => units.div_euclid(self.units_per_token.into()),
        }
    }

    /// Converts `units` from the units of `source` to those of `self`, rounding down.
    pub(in crate::meter) fn convert_units(&self, source: &Self, units: i128) -> i128 {
        let source_units_per_token = i128::from(source.units_per_token);
        let whole_tokens = source.units_to_tokens(units);
        let remainder = (units - whole_tokens * source_units_per_token) as u64;
        let fraction_units = widening_mul(remainder, self.units_per_token) / source_units_per_token;
        whole_tokens.saturating_mul(self.units_per_token.into()).saturating_add(fraction_units)
    }

    #[inline]
    pub(super) fn units_accrued_in(&self, duration: Nanos) -> i128 {
        widening_mul(duration, self.units_per_nanosecond)
    }

    /// Returns the whole tokens that accrue in `duration`, saturating.
    pub(in crate::meter) fn tokens_accrued_in(&self, duration: Nanos) -> u64 {
        u64::try_from(self.units_to_tokens(self.units_accrued_in(duration))).unwrap_or(u64::MAX)
    }

    /// Whether `tokens` accrue within `duration`. It needs no division.
    #[inline]
    pub(in crate::meter) fn accrues_within(&self, tokens: u64, duration: Nanos) -> bool {
        self.tokens_to_units(tokens) <= self.units_accrued_in(duration)
    }

    /// Returns the duration in which `tokens` accrue, rounded down.
    pub(crate) fn accrual_duration(&self, tokens: u64) -> Nanos {
        scale_by_ratio(tokens, self.units_per_token, self.units_per_nanosecond)
    }

    /// Returns the state whose balance at `now` is `tokens`.
    pub(crate) fn tat_with_balance(&self, tokens: i128, now: Nanos) -> Tat {
        self.tat_with_units(tokens.saturating_mul(self.units_per_token.into()), now)
    }

    /// Returns the state whose balance at `now` is `balance_units`.
    #[inline]
    pub(in crate::meter) fn tat_with_units(&self, balance_units: i128, now: Nanos) -> Tat {
        Tat(self.units_accrued_in(now).saturating_sub(balance_units).min(MAX_DEBT_UNITS))
    }

    /// Returns the balance in units. It is at most `depth`, and negative in debt.
    #[inline]
    pub(in crate::meter) fn balance_units(&self, tat: Tat, depth: Depth, now: Nanos) -> i128 {
        (self.units_accrued_in(now) - tat.0).min(depth.0)
    }

    /// Returns the balance in tokens, rounded down. It is negative in debt.
    #[inline]
    pub(in crate::meter) fn balance(&self, tat: Tat, depth: Depth, now: Nanos) -> i128 {
        self.units_to_tokens(self.balance_units(tat, depth, now))
    }

    /// Returns the balance that is `headroom` of accrual short of the burst, or half the burst if that is more.
    #[inline(always)]
    pub(in crate::meter) fn compute_wake_balance(&self, headroom: Nanos) -> u64 {
        let half_burst = self.burst / 2;
        if self.accrues_within(half_burst, headroom) {
            half_burst
        } else {
            self.burst - self.tokens_accrued_in(headroom)
        }
    }

    /// Returns `depth` minus the balance, in units.
    pub(in crate::meter) fn units_below_depth(&self, tat: Tat, depth: Depth, now: Nanos) -> i128 {
        depth.0.saturating_sub(self.balance_units(tat, depth, now))
    }

    /// Debits `tokens` if the balance is at least `min_balance` tokens, and returns whether it did.
    #[inline]
    pub(in crate::meter) fn try_debit(
        &self,
        tat: &mut Tat,
        tokens: u64,
        min_balance: u64,
        depth: Depth,
        now: Nanos,
    ) -> bool {
        let now_units = self.units_accrued_in(now);
        let balance_units = (now_units - tat.0).min(depth.0);
        let is_granted = balance_units >= self.tokens_to_units(min_balance);
        if is_granted {
            tat.0 = now_units - balance_units + self.tokens_to_units(tokens);
        }
        is_granted
    }

    /// Debits `tokens` unconditionally. The balance can become negative.
    pub(in crate::meter) fn debit(&self, tat: &mut Tat, tokens: u64, depth: Depth, now: Nanos) {
        let balance_units = self.balance_units(*tat, depth, now).saturating_sub(self.tokens_to_units(tokens));
        *tat = self.tat_with_units(balance_units, now);
    }

    /// Refunds `tokens`, but raises the balance to at most `margin_tokens` below `depth`. It never lowers the balance.
    pub(super) fn refund_with_margin(
        &self,
        tat: &mut Tat,
        tokens: u64,
        margin_tokens: u64,
        depth: Depth,
        now: Nanos,
    ) {
        let balance_units = self.balance_units(*tat, depth, now);
        let max_units = depth.0 - self.tokens_to_units(margin_tokens);
        let raised_units = (balance_units + self.tokens_to_units(tokens)).min(max_units);
        *tat = self.tat_with_units(balance_units.max(raised_units), now);
    }

    /// Refunds `units` minus the units that accrue in `untracked_duration`, up to `depth`.
    pub(in crate::meter) fn refund_units(
        &self,
        tat: &mut Tat,
        units: i128,
        untracked_duration: Nanos,
        depth: Depth,
        now: Nanos,
    ) {
        let refunded_units = (units - self.units_accrued_in(untracked_duration)).max(0);
        let balance_units = (self.balance_units(*tat, depth, now) + refunded_units).min(depth.0);
        *tat = self.tat_with_units(balance_units, now);
    }

    /// Returns the earliest time, rounded up, at which the balance at `now` plus the tokens accrued since then
    /// reach `tokens`.
    #[inline(always)]
    pub(in crate::meter) fn available_at(&self, tat: Tat, tokens: u64, depth: Depth, now: Nanos) -> Nanos {
        let missing_units = self.tokens_to_units(tokens) - self.balance_units(tat, depth, now);
        if missing_units <= 0 {
            now
        } else if self.units_per_nanosecond == 0 {
            NEVER
        } else {
            let wait_duration = divide_floor(missing_units as u128 - 1, self.units_per_nanosecond) + 1;
            now.saturating_add(u64::try_from(wait_duration).unwrap_or(NEVER))
        }
    }
}

/// Operations on a bucket whose slack is inactive, so that its depth is the burst.
impl Tat {
    /// Returns the balance in tokens, rounded down. It is negative in debt.
    #[inline]
    pub(crate) fn balance(&self, params: &BucketParams, now: Nanos) -> i128 {
        params.balance(*self, params.burst_depth(), now)
    }

    /// Returns the earliest time at which `tokens` are available.
    #[inline]
    pub(crate) fn available_at(&self, params: &BucketParams, tokens: u64, now: Nanos) -> Nanos {
        params.available_at(*self, tokens, params.burst_depth(), now)
    }

    /// Debits `tokens` unconditionally. The balance can become negative.
    pub(crate) fn debit(&mut self, params: &BucketParams, tokens: u64, now: Nanos) {
        params.debit(self, tokens, params.burst_depth(), now);
    }
}

/// A bucket that has no waiters, and therefore no active slack.
impl Algorithm for Tat {
    type Params = BucketParams;

    #[inline]
    fn full(params: &BucketParams, now: Nanos) -> Self {
        params.tat_with_balance(params.burst.into(), now)
    }

    #[inline]
    fn balance(&self, params: &BucketParams, now: Nanos) -> i128 {
        Tat::balance(self, params, now)
    }

    #[inline]
    fn is_full(&self, params: &BucketParams, now: Nanos) -> bool {
        params.balance_units(*self, Depth::UNBOUNDED, now) >= params.burst_depth().0
    }

    #[inline]
    fn try_debit(&mut self, params: &BucketParams, tokens: u64, min_balance: u64, now: Nanos) -> bool {
        params.try_debit(self, tokens, min_balance, params.burst_depth(), now)
    }

    fn refund(&mut self, params: &BucketParams, tokens: u64, debited_at: Nanos, now: Nanos) {
        params.refund_units(
            self,
            params.tokens_to_units(tokens),
            now - debited_at,
            params.burst_depth(),
            now,
        );
    }

    #[inline]
    fn available_at(&self, params: &BucketParams, tokens: u64, now: Nanos) -> Nanos {
        Tat::available_at(self, params, tokens, now)
    }
}
