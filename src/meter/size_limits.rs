//! The amounts and durations, derived from a [`Meter`]'s parameters, by which the scheduler sizes and times offers.

use super::accrual::WRITER_HEADROOM;
use super::arithmetic::scale_by_ratio;
use super::bucket::BucketMeter;
use super::definition::{Meter, MeterKind};
use crate::time::{NEVER, Nanos, TICK};

/// Bounds on the size of one debit, in tokens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SizeLimits {
    /// The maximum balance, including the slack.
    pub(crate) capacity: u64,
    /// The largest request that waits for a single debit. A larger request accumulates its tokens in parts.
    pub(crate) max_atomic_tokens: u64,
    /// The maximum number of tokens, beyond the current balance, that a request for a range should wait for.
    pub(crate) granularity: u64,
}

impl SizeLimits {
    pub(crate) const UNBOUNDED: Self =
        Self { capacity: u64::MAX, max_atomic_tokens: u64::MAX, granularity: u64::MAX };

    /// Returns the minimum of each field.
    #[inline]
    pub(crate) fn min(self, other: Self) -> Self {
        Self {
            capacity: self.capacity.min(other.capacity),
            max_atomic_tokens: self.max_atomic_tokens.min(other.max_atomic_tokens),
            granularity: self.granularity.min(other.granularity),
        }
    }
}

impl Meter {
    /// See [`Accrual::compute_wake_balance`](super::Accrual::compute_wake_balance).
    #[inline(always)]
    pub(crate) fn compute_wake_balance(&self) -> Option<u64> {
        let MeterKind::Bucket(BucketMeter { params, .. }) = &self.kind else { return None };
        if self.secondary_meter().is_some() || params.has_zero_rate() {
            return None;
        }
        Some(params.compute_wake_balance(WRITER_HEADROOM))
    }

    /// Whether the primary meter is a bucket in which `tokens` accrue within `duration`.
    #[inline(always)]
    pub(crate) fn accrues_within(&self, tokens: u64, duration: Nanos) -> bool {
        matches!(&self.kind, MeterKind::Bucket(bucket) if bucket.params.accrues_within(tokens, duration))
    }

    #[inline(always)]
    pub(crate) fn size_limits(&self) -> SizeLimits {
        self.combine_with_secondary(
            |meter| match &meter.kind {
                MeterKind::Unlimited | MeterKind::Blocked => SizeLimits::UNBOUNDED,
                MeterKind::Window(window) => SizeLimits {
                    capacity: window.params.limit,
                    max_atomic_tokens: window.params.limit,
                    granularity: window.granularity(),
                },
                MeterKind::Bucket(bucket @ BucketMeter { params, capacity, .. }) => SizeLimits {
                    capacity: *capacity,
                    max_atomic_tokens: bucket.max_atomic_tokens(),
                    // At a zero rate the balance never rises, so a wait for more tokens would not end.
                    granularity: if params.has_zero_rate() { 1 } else { u64::MAX },
                },
            },
            SizeLimits::min,
        )
    }

    /// Returns `true` if a bucket's slack is too short for Tokio's timer, which can fire two ticks late.
    #[inline]
    pub(crate) fn needs_high_resolution_timer(&self) -> bool {
        self.combine_with_secondary(
            |meter| matches!(&meter.kind, MeterKind::Bucket(bucket) if bucket.params.slack < 2 * TICK),
            bool::max,
        )
    }

    /// Returns how long the current balance can stay unused without reducing throughput.
    pub(crate) fn max_idle_duration(&self, now: Nanos) -> Nanos {
        self.combine_with_secondary(
            |meter| match &meter.kind {
                MeterKind::Unlimited | MeterKind::Blocked => NEVER,
                MeterKind::Bucket(bucket) => bucket.duration_until_full(now),
                // Any delay reduces a window's throughput. This one reduces it by less than 1%.
                MeterKind::Window(window) => window.params.period / 128,
            },
            Nanos::min,
        )
    }

    /// Returns how many tokens can stay unused indefinitely without reducing the throughput of a caller that waits
    /// for `requested_tokens` at a time.
    pub(crate) fn max_low_watermark(&self, requested_tokens: u64) -> u64 {
        self.combine_with_secondary(
            |meter| match &meter.kind {
                MeterKind::Unlimited | MeterKind::Blocked => 0,
                MeterKind::Bucket(BucketMeter { params, capacity, .. }) => {
                    // Half of the slack is left for the tokens that accrue while a timer is late.
                    let usable_tokens = params.burst + (capacity - params.burst) / 2;
                    usable_tokens.saturating_sub(requested_tokens).min(capacity / 2)
                }
                MeterKind::Window(window) => {
                    // The watermark costs 1% of the rate, and a request that no longer fits up to 1% more.
                    let low_watermark = window.params.limit / 100;
                    if requested_tokens <= low_watermark { low_watermark } else { 0 }
                }
            },
            u64::min,
        )
    }

    /// Returns the average duration in which `tokens` accrue.
    pub(crate) fn accrual_duration(&self, tokens: u64) -> Nanos {
        self.combine_with_secondary(
            |meter| match &meter.kind {
                MeterKind::Unlimited => 0,
                MeterKind::Blocked => NEVER,
                MeterKind::Bucket(bucket) => bucket.params.accrual_duration(tokens),
                MeterKind::Window(window) => {
                    scale_by_ratio(tokens, window.params.period, window.params.limit)
                }
            },
            Nanos::max,
        )
    }

    /// Estimates the maximum duration for which the first waiter in the queue waits for `tokens`.
    pub(crate) fn estimate_max_wait(&self, tokens: u64) -> Nanos {
        self.combine_with_secondary(
            |meter| match &meter.kind {
                MeterKind::Window(window) if !window.accrues_continuously() => window.params.period,
                _ => meter.accrual_duration(tokens),
            },
            Nanos::max,
        )
    }

    /// Returns the tokens that accrue in `duration` at a constant rate. The result is 0 for a window.
    pub(crate) fn tokens_accrued_in(&self, duration: Nanos) -> u64 {
        self.combine_with_secondary(
            |meter| match &meter.kind {
                MeterKind::Unlimited => u64::MAX,
                MeterKind::Blocked | MeterKind::Window(_) => 0,
                MeterKind::Bucket(bucket) => bucket.params.tokens_accrued_in(duration),
            },
            u64::min,
        )
    }
}
