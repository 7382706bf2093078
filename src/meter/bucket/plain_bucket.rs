//! A reading of a bucket that is neither overflowing nor in debt, for which 64-bit arithmetic is exact.

use super::bucket_meter::BucketMeter;
use crate::meter::accrual::{Accrual, WRITER_HEADROOM};
use crate::time::Nanos;

/// A bucket with a nonzero rate, at one instant. Every amount that is passed to it must be within its capacity.
#[derive(Debug)]
pub(crate) struct PlainBucket<'a> {
    bucket: &'a mut BucketMeter,
    balance_units: u64,
}

impl<'a> PlainBucket<'a> {
    /// Returns `None` if `bucket` has a zero rate, is in debt, may have overflowed, or is too deep for 64 bits.
    #[inline(always)]
    pub(in crate::meter) fn read(bucket: &'a mut BucketMeter, now: Nanos) -> Option<Self> {
        let params = &bucket.params;
        let balance_units = u64::try_from(params.units_accrued_in(now) - bucket.tat.0).ok()?;
        // `tokens_to_units` must not overflow for any amount within the capacity.
        bucket.capacity.checked_mul(params.units_per_token)?;
        // The depth may exceed the capacity by a fraction of a token, which is all of the slack at a low rate.
        let has_overflowed = i128::from(balance_units) > bucket.depth(now).0;
        (!has_overflowed && !params.has_zero_rate()).then_some(Self { bucket, balance_units })
    }

    #[inline(always)]
    fn tokens_to_units(&self, tokens: u64) -> u64 {
        tokens * self.bucket.params.units_per_token
    }

    /// The burst plus the slack, in tokens.
    #[inline(always)]
    pub(crate) fn capacity(&self) -> u64 {
        self.bucket.capacity
    }

    #[inline(always)]
    pub(crate) fn max_atomic_tokens(&self) -> u64 {
        self.bucket.max_atomic_tokens()
    }

    /// Debits the whole balance, up to `max_tokens`, and returns the tokens. Returns `None` if it is below `min_tokens`.
    #[inline(always)]
    pub(crate) fn try_debit(&mut self, min_tokens: u64, max_tokens: u64) -> Option<u64> {
        if self.balance_units < self.tokens_to_units(min_tokens) {
            return None;
        }
        let has_max_tokens =
            min_tokens == max_tokens || self.balance_units >= self.tokens_to_units(max_tokens);
        let tokens =
            if has_max_tokens { max_tokens } else { self.balance_units / self.bucket.params.units_per_token };
        self.balance_units -= self.tokens_to_units(tokens);
        self.bucket.tat.0 += i128::from(self.tokens_to_units(tokens));
        Some(tokens)
    }

    /// See [`Meter::start_waiting`](crate::meter::Meter::start_waiting).
    #[inline(always)]
    pub(crate) fn start_waiting(&mut self) {
        self.bucket.retain_slack();
    }

    /// See [`Meter::stop_waiting`](crate::meter::Meter::stop_waiting).
    #[inline(always)]
    pub(crate) fn stop_waiting(&mut self, now: Nanos) {
        self.bucket.schedule_slack_expiry(now);
    }
}

/// `now` must be the time of the reading.
impl Accrual for PlainBucket<'_> {
    #[inline(always)]
    fn available_at(&self, tokens: u64, now: Nanos) -> Nanos {
        let units = tokens.saturating_mul(self.bucket.params.units_per_token);
        now.saturating_add(
            units.saturating_sub(self.balance_units).div_ceil(self.bucket.params.units_per_nanosecond),
        )
    }

    #[inline(always)]
    fn compute_wake_balance(&self) -> Option<u64> {
        Some(self.bucket.params.compute_wake_balance(WRITER_HEADROOM))
    }

    #[inline(always)]
    fn accrues_within(&self, tokens: u64, duration: Nanos) -> bool {
        self.bucket.params.accrues_within(tokens, duration)
    }
}
