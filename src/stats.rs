//! A limiter's statistics, and the counters from which they are computed.

use std::num::Wrapping;
use std::time::Duration;

use crate::denied::DeniedKind;

/// A limiter's statistics since its creation, from [`Limiter::stats`](crate::Limiter::stats).
///
/// A parent's statistics include those of its children. Token counts wrap around after `u64::MAX`, which takes
/// six years at 100 GB/s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// The tokens that were acquired or charged, minus those that were refunded.
    pub granted: u64,
    /// The part of `granted` that may still be refunded: the tokens of open [grants](crate::Grant), and those
    /// that waiting requests above the burst have accumulated.
    pub unsettled: u64,
    /// The total cost of the denied requests, in tokens.
    pub refused: u64,
    /// The number of times that the balance became exhausted. Consecutive waits and denials count once, until a
    /// request is granted without waiting.
    pub ran_dry: u64,
    /// The total duration of all completed waits.
    pub waited: Duration,
    /// The number of calls and adapters that are currently waiting.
    pub waiters: usize,
    /// The number of denials, indexed by `DeniedKind`. The field's name appears in the `Debug` output.
    pub(crate) refusals: [u64; DeniedKind::COUNT],
}

impl Stats {
    /// Returns the number of denied requests.
    pub fn refusals(&self) -> u64 {
        self.refusals.iter().fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// Returns the number of requests that were denied with `kind`.
    pub fn refusals_of(&self, kind: DeniedKind) -> u64 {
        self.refusals[kind as usize]
    }

    /// Returns the granted tokens that can no longer be refunded.
    pub(crate) fn settled_tokens(&self) -> u64 {
        self.granted.wrapping_sub(self.unsettled)
    }

    /// Returns `(granted_tokens, denied_tokens)` since the `earlier` statistics.
    ///
    /// `granted_tokens` is zero if refunds exceeded grants in that interval.
    pub(crate) fn tokens_since(&self, earlier: &Self) -> (u64, u64) {
        let granted_tokens = (self.granted.wrapping_sub(earlier.granted) as i64).max(0) as u64;
        let denied_tokens = self.refused.wrapping_sub(earlier.refused);
        (granted_tokens, denied_tokens)
    }

    /// Adds each field of `other` to the same field of `self`.
    pub(crate) fn merge(&mut self, other: &Self) {
        self.granted = self.granted.wrapping_add(other.granted);
        self.unsettled = self.unsettled.wrapping_add(other.unsettled);
        self.refused = self.refused.wrapping_add(other.refused);
        self.ran_dry += other.ran_dry;
        self.waited = self.waited.saturating_add(other.waited);
        self.waiters += other.waiters;
        for (sum, count) in self.refusals.iter_mut().zip(other.refusals) {
            *sum += count;
        }
    }
}

/// The bit of `Counters::exhaustion_counter` that is set while the balance is exhausted.
const EXHAUSTED_FLAG: u64 = 1;

/// The counters from which [`Stats`] is computed, except for the granted tokens and the waiter count.
#[derive(Clone, Debug, Default)]
pub(crate) struct Counters {
    denied_tokens: Wrapping<u64>,
    /// The number of denials of kind `Exhausted`.
    exhausted_denial_count: u64,
    rare_counts: Option<Box<RareCounts>>,
    /// Twice the number of exhaustions, plus [`EXHAUSTED_FLAG`].
    exhaustion_counter: u64,
    /// The low 64 bits of the total duration of all waits.
    total_wait_nanos: u64,
}

/// The counters that most limiters never change, which are allocated on first use.
#[derive(Clone, Copy, Debug, Default)]
struct RareCounts {
    /// The number of denials of each kind but `Exhausted`.
    denial_counts: [u64; DeniedKind::COUNT],
    /// The high bits of the total duration of all waits. With 20,000 waiters, the low bits overflow in 11 days.
    wait_overflow_count: u32,
}

impl Counters {
    /// Records a request that was granted without waiting, which ends the current exhaustion.
    #[inline]
    pub(crate) fn record_immediate_grant(&mut self) {
        self.exhaustion_counter &= !EXHAUSTED_FLAG;
    }

    /// Records a request that exceeded the balance. It counts as a new exhaustion unless one is in progress.
    #[inline]
    pub(crate) fn record_exhaustion(&mut self) {
        let new_exhaustion_count = u64::from(!self.is_exhausted());
        self.add_exhaustions(new_exhaustion_count, true);
    }

    #[inline]
    pub(crate) fn is_exhausted(&self) -> bool {
        self.exhaustion_counter & EXHAUSTED_FLAG != 0
    }

    /// Adds `count` exhaustions, and sets whether one is in progress.
    #[inline]
    pub(crate) fn add_exhaustions(&mut self, count: u64, is_exhausted: bool) {
        self.exhaustion_counter =
            (self.exhaustion_counter & !EXHAUSTED_FLAG) + 2 * count + u64::from(is_exhausted);
    }

    /// Records `request_count` denials of `kind`, whose costs total `tokens`.
    #[inline]
    pub(crate) fn record_denials(&mut self, kind: DeniedKind, request_count: u64, tokens: u64) {
        match kind {
            DeniedKind::Exhausted => self.exhausted_denial_count += request_count,
            _ => self.rare_counts.get_or_insert_default().denial_counts[kind as usize] += request_count,
        }
        self.denied_tokens += tokens;
    }

    /// Records a completed wait of `wait_nanos`.
    #[inline]
    pub(crate) fn record_wait(&mut self, wait_nanos: u64) {
        let (total_nanos, has_overflowed) = self.total_wait_nanos.overflowing_add(wait_nanos);
        self.total_wait_nanos = total_nanos;
        if has_overflowed {
            self.record_wait_overflow();
        }
    }

    #[cold]
    fn record_wait_overflow(&mut self) {
        let count = &mut self.rare_counts.get_or_insert_default().wait_overflow_count;
        *count = count.saturating_add(1);
    }

    /// Builds the statistics, with `unsettled` set to zero.
    pub(crate) fn to_stats(&self, granted_tokens: u64, waiter_count: usize) -> Stats {
        let RareCounts { mut denial_counts, wait_overflow_count } =
            self.rare_counts.as_deref().copied().unwrap_or_default();
        let overflow_duration = Duration::from_nanos(u64::MAX) + Duration::from_nanos(1);
        denial_counts[DeniedKind::Exhausted as usize] = self.exhausted_denial_count;
        Stats {
            granted: granted_tokens,
            unsettled: 0,
            refused: self.denied_tokens.0,
            ran_dry: self.exhaustion_counter / 2,
            waited: overflow_duration
                .saturating_mul(wait_overflow_count)
                .saturating_add(Duration::from_nanos(self.total_wait_nanos)),
            waiters: waiter_count,
            refusals: denial_counts,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn total_wait_exceeds_64_bits_of_nanoseconds() {
        let mut counters = Counters::default();
        for _ in 0..5 {
            counters.record_wait(1 << 63);
        }
        assert_eq!(counters.to_stats(0, 0).waited.as_nanos(), 5 << 63);
    }
}
