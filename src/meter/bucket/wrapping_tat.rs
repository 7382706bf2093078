//! A bucket's state in one wrapping `u64`, so that a debit can be a compare-and-swap.

use super::gcra::{BucketParams, Depth, Tat};
use crate::time::{NEVER, Nanos};

/// The parameters of a bucket with inactive slack, for a period in which the low bits of its [`Tat`] determine the
/// balance.
///
/// The state is those bits shifted left by [`TAG_BITS`](Self::TAG_BITS). All units here are shifted likewise.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WrappingTatParams {
    pub(crate) units_per_nanosecond: u64,
    pub(crate) units_per_token: u64,
    /// The maximum balance, in tokens.
    pub(crate) burst: u64,
    /// The end of the period. From then on, the state could be misread because of wrapping.
    pub(crate) expires_at: Nanos,
}

impl WrappingTatParams {
    /// The number of low bits of the state that its owner may use.
    pub(crate) const TAG_BITS: u32 = 4;

    /// The bound, in unshifted units, on the burst, the debt and the accrual before `expires_at`. Their sum fits in
    /// an `i64` after the shift.
    const MAX_UNITS: u64 = 1 << (61 - Self::TAG_BITS);

    /// A token costs 0 units, so every request is granted.
    pub(in crate::meter) const UNLIMITED: Self =
        Self { units_per_nanosecond: 0, units_per_token: 0, burst: u64::MAX, expires_at: NEVER };

    /// Returns the parameters and the state that represent `tat` minus `held_tokens`, starting at `now`.
    /// Returns `None` if a value needs too many bits, or if `held_tokens` exceeds the burst.
    pub(in crate::meter) fn export_state(
        bucket: &BucketParams,
        tat: Tat,
        held_tokens: u64,
        now: Nanos,
    ) -> Option<(Self, u64)> {
        let is_in_range = |units: i128| units.unsigned_abs() < Self::MAX_UNITS.into();
        if !is_in_range(bucket.burst_depth().0.max(bucket.units_per_nanosecond.into()))
            || !is_in_range(bucket.balance_units(tat, Depth::UNBOUNDED, now))
        {
            return None;
        }
        // A shift approximates the division by `units_per_nanosecond`, because this runs on most unlocks.
        let validity_duration = Self::MAX_UNITS >> bucket.units_per_nanosecond.next_power_of_two().ilog2();
        let params = Self {
            units_per_nanosecond: bucket.units_per_nanosecond << Self::TAG_BITS,
            units_per_token: bucket.units_per_token << Self::TAG_BITS,
            burst: bucket.burst.checked_sub(held_tokens)?,
            expires_at: now.saturating_add(validity_duration),
        };
        Some((params, Self::encode_state(bucket, tat, held_tokens)))
    }

    /// Adds to `tat` the change in `state` since it was exported from `tat` with the same `held_tokens`.
    pub(in crate::meter) fn import_state(bucket: &BucketParams, tat: &mut Tat, held_tokens: u64, state: u64) {
        let exported_state = Self::encode_state(bucket, *tat, held_tokens);
        tat.0 += i128::from(state.wrapping_sub(exported_state) as i64 >> Self::TAG_BITS);
    }

    fn encode_state(bucket: &BucketParams, tat: Tat, held_tokens: u64) -> u64 {
        (tat.0 as u64).wrapping_add(held_tokens.wrapping_mul(bucket.units_per_token)) << Self::TAG_BITS
    }

    /// Returns `true` if [`try_debit`](Self::try_debit) is valid for `tokens` at `now`.
    #[inline]
    pub(crate) fn is_valid_for(self, tokens: u64, now: Nanos) -> bool {
        tokens <= self.burst && now < self.expires_at
    }

    /// Returns the state after a debit of `tokens`, or the missing units as the error.
    ///
    /// [`is_valid_for`](Self::is_valid_for) must hold, and the tag bits of `state` must be 0.
    #[inline]
    pub(crate) fn try_debit(self, state: u64, tokens: u64, now: Nanos) -> Result<u64, u64> {
        let now_units = now.wrapping_mul(self.units_per_nanosecond);
        let depth_units = self.burst.wrapping_mul(self.units_per_token) as i64;
        let balance_units = (now_units.wrapping_sub(state) as i64).min(depth_units);
        let remaining_units = balance_units.wrapping_sub(tokens.wrapping_mul(self.units_per_token) as i64);
        if remaining_units >= 0 {
            Ok(now_units.wrapping_sub(remaining_units as u64))
        } else {
            Err(remaining_units.unsigned_abs())
        }
    }

    /// Returns the duration in which `missing_units` accrue, rounded up.
    #[inline]
    pub(crate) fn accrual_duration(self, missing_units: u64) -> Nanos {
        match self.units_per_nanosecond {
            0 => NEVER,
            // Most rates accrue one unshifted unit per nanosecond, and a division is a third of the cost of a denial.
            rate if rate == 1 << Self::TAG_BITS => missing_units >> Self::TAG_BITS,
            rate => missing_units.div_ceil(rate),
        }
    }

    /// Returns the state after a refund of `tokens` that were just debited, or `None` if `tokens` exceeds the burst.
    #[inline]
    pub(crate) fn refund(self, state: u64, tokens: u64) -> Option<u64> {
        (tokens <= self.burst).then(|| state.wrapping_sub(tokens.wrapping_mul(self.units_per_token)))
    }
}
