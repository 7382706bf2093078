//! The queries from which a sole waiter's wake time is computed.

use crate::time::{Nanos, TICK};

/// The stall that a sleeping writer's bucket absorbs without overflowing, if its burst is at least twice as long.
pub(super) const WRITER_HEADROOM: Nanos = 50 * TICK;

pub(crate) trait Accrual {
    /// The earliest time at which `tokens` are available.
    fn available_at(&self, tokens: u64, now: Nanos) -> Nanos;

    /// Returns the balance until which a sole writer may sleep: [`WRITER_HEADROOM`] short of the burst, or half the burst
    /// if that is more. Returns `None` unless this is only a bucket with a nonzero rate.
    fn compute_wake_balance(&self) -> Option<u64>;

    /// Whether this is a bucket in which `tokens` accrue within `duration`.
    fn accrues_within(&self, tokens: u64, duration: Nanos) -> bool;
}
