//! A root bucket's state in one atomic word, so that a grant costs one clock read and one compare-and-swap.
//!
//! Locking the tree disables the atomic bucket and moves the state back into the root node. The parameters change only
//! while it is disabled. A decision is valid only if the state still has the value that was read before the parameters.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{self, AtomicU16, AtomicU32};

use super::sys::{AtomicU64, spin_wait};
use crate::denied::DeniedKind;
use crate::meter::WrappingTatParams;
use crate::scheduler::Node;
use crate::time::{Nanos, TICK};

/// The state of a disabled bucket. A request that would produce this value takes the lock.
const DISABLED: u64 = 1 << 63;

/// The low bits of the state, which the theoretical arrival time does not use.
const SPARE_BITS_MASK: u64 = (1 << WrappingTatParams::TAG_BITS) - 1;

/// These spare bits count up to seven grants of one token, which saves each of them an atomic addition.
const UNIT_GRANT_MASK: u64 = 0b0111;

/// This spare bit is set if the latest request was denied.
const EXHAUSTED_FLAG: u64 = 0b1000;

/// A limiter is hot if it receives this many calls within one tick, a rate that no real socket sustains.
const HOT_CALL_COUNT: u16 = 1_024;

/// The maximum difference between two threads' clocks. A denial with a shorter retry delay is decided under the lock,
/// where time is monotonic.
const MAX_CLOCK_SKEW: Nanos = 2_000;

/// `packed_denials` holds the number of denials from this bit up, and the sum of their tokens below it. The lock resets
/// it long before either part overflows.
const DENIAL_COUNT_SHIFT: u32 = 44;

/// A request for this many tokens or more is denied only under the lock, so that `packed_denials` cannot overflow.
const DENIED_TOKENS_LIMIT: u64 = 1 << 24;

#[derive(Debug)]
pub(crate) struct AtomicBucket {
    /// [`DISABLED`], or the wrapping theoretical arrival time and the spare bits.
    state: AtomicU64,

    // The fields of `WrappingTatParams`.
    units_per_nanosecond: AtomicU64,
    units_per_token: AtomicU64,
    burst: AtomicU64,
    valid_until: AtomicU64,

    // Counts that have not been moved to the root yet. They order no other access, so they are not loom's atomics.
    granted_tokens: atomic::AtomicU64,
    packed_denials: atomic::AtomicU64,
    exhaustion_count: AtomicU16,

    /// The approximate number of calls since `sample_started_at`.
    call_count: AtomicU16,
    /// In the unit of [`to_wrapping_micros`].
    sample_started_at: AtomicU32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FastPathResult {
    Granted,
    /// The balance is too low until this delay has elapsed.
    Denied(Nanos),
    NeedsLock,
}

impl AtomicBucket {
    /// Creates a disabled bucket.
    pub(crate) fn new(now: Nanos) -> Self {
        Self {
            state: AtomicU64::new(DISABLED),
            units_per_nanosecond: AtomicU64::new(0),
            units_per_token: AtomicU64::new(0),
            burst: AtomicU64::new(0),
            valid_until: AtomicU64::new(0),
            granted_tokens: atomic::AtomicU64::new(0),
            packed_denials: atomic::AtomicU64::new(0),
            exhaustion_count: AtomicU16::new(0),
            call_count: AtomicU16::new(0),
            sample_started_at: AtomicU32::new(to_wrapping_micros(now)),
        }
    }

    /// Returns `None` if the bucket is disabled.
    #[inline(always)]
    fn load_state(&self) -> Option<u64> {
        let state = self.state.load(Acquire);
        (state != DISABLED).then_some(state)
    }

    /// Must be called after [`Self::load_state`].
    #[inline(always)]
    fn load_params(&self) -> WrappingTatParams {
        WrappingTatParams {
            units_per_nanosecond: self.units_per_nanosecond.load(Acquire),
            units_per_token: self.units_per_token.load(Acquire),
            burst: self.burst.load(Acquire),
            expires_at: self.valid_until.load(Acquire),
        }
    }

    #[inline(always)]
    fn try_replace_state(&self, expected_state: u64, next_state: u64) -> bool {
        self.state.compare_exchange(expected_state, next_state, AcqRel, Relaxed).is_ok()
    }

    /// Returns whether the state on which a denial is based is still current. If so, the bucket is marked as exhausted.
    #[inline(always)]
    fn confirm_denial(&self, expected_state: u64) -> bool {
        if expected_state & EXHAUSTED_FLAG != 0 {
            self.state.load(Relaxed) == expected_state
        } else {
            self.try_mark_exhausted(expected_state)
        }
    }

    #[inline(never)]
    fn try_mark_exhausted(&self, expected_state: u64) -> bool {
        let is_marked = self.try_replace_state(expected_state, expected_state | EXHAUSTED_FLAG);
        self.exhaustion_count.fetch_add(is_marked.into(), Relaxed);
        is_marked
    }

    /// Debits `tokens` if they are available. Returns `Denied` only if `may_deny`, and the caller must count the denial.
    ///
    /// `read_clock` is called after the state is loaded, so that the time is no earlier than that of the latest grant.
    #[inline(always)]
    pub(crate) fn try_debit(
        &self,
        tokens: u64,
        may_deny: bool,
        read_clock: impl Fn() -> Nanos,
    ) -> FastPathResult {
        match self.try_debit_once(tokens, may_deny, &read_clock) {
            Some(result) => result,
            None => self.try_debit_contended(tokens, may_deny, read_clock),
        }
    }

    /// Retries after a failed compare-and-swap. The spin wait lets the other thread keep the cache line for several calls.
    #[cold]
    #[inline(never)]
    fn try_debit_contended(
        &self,
        tokens: u64,
        may_deny: bool,
        read_clock: impl Fn() -> Nanos,
    ) -> FastPathResult {
        loop {
            spin_wait();
            if let Some(result) = self.try_debit_once(tokens, may_deny, &read_clock) {
                return result;
            }
        }
    }

    /// Returns `None` if another thread changed the state during the attempt.
    #[inline(always)]
    fn try_debit_once(
        &self,
        tokens: u64,
        may_deny: bool,
        read_clock: impl Fn() -> Nanos,
    ) -> Option<FastPathResult> {
        let Some(state) = self.load_state() else { return Some(FastPathResult::NeedsLock) };
        let now = read_clock();
        let params = self.load_params();
        let call_count = self.call_count.load(Relaxed);
        // At `HOT_CALL_COUNT` one call takes the lock, which samples the call rate.
        if !params.is_valid_for(tokens, now) || call_count >= HOT_CALL_COUNT {
            return Some(FastPathResult::NeedsLock);
        }
        let unit_grant_count = state & UNIT_GRANT_MASK;
        match params
            .try_debit(state & !SPARE_BITS_MASK, tokens, now)
            .map_err(|missing_units| params.accrual_duration(missing_units))
        {
            Ok(DISABLED) => Some(FastPathResult::NeedsLock),
            Ok(next_state) if tokens == 1 && unit_grant_count != UNIT_GRANT_MASK => self
                .try_replace_state(state, next_state | (unit_grant_count + 1))
                .then_some(FastPathResult::Granted),
            Ok(next_state) => {
                if !self.try_replace_state(state, next_state) {
                    return None;
                }
                // The spare bits are now clear, so the grants that they counted move to the counters.
                self.granted_tokens.fetch_add(tokens.wrapping_add(unit_grant_count), Relaxed);
                self.call_count.store(call_count + 1 + unit_grant_count as u16, Relaxed);
                Some(FastPathResult::Granted)
            }
            Err(retry_delay @ MAX_CLOCK_SKEW..) if may_deny && tokens < DENIED_TOKENS_LIMIT => {
                self.confirm_denial(state).then_some(FastPathResult::Denied(retry_delay))
            }
            Err(_) => Some(FastPathResult::NeedsLock),
        }
    }

    /// Counts a denial of `tokens`, for a thread that has no counters of its own.
    #[inline]
    pub(crate) fn record_denial(&self, tokens: u64) {
        let previous = self.packed_denials.fetch_add(1 << DENIAL_COUNT_SHIFT | tokens, Relaxed);
        let denial_count = (previous >> DENIAL_COUNT_SHIFT) + 1;
        if denial_count >= HOT_CALL_COUNT.into() {
            // Sends the next call to the lock, which resets `packed_denials`.
            self.call_count.store(HOT_CALL_COUNT, Relaxed);
        }
    }

    /// Refunds `tokens` that were debited in the current poll. Returns `false` if the refund needs the lock.
    #[inline]
    pub(crate) fn try_refund(&self, tokens: u64) -> bool {
        while let Some(state) = self.load_state() {
            let next_state = match self.load_params().refund(state, tokens) {
                None | Some(DISABLED) => return false,
                Some(next_state) => next_state,
            };
            if self.try_replace_state(state, next_state) {
                self.granted_tokens.fetch_sub(tokens, Relaxed);
                return true;
            }
            spin_wait();
        }
        false
    }

    /// The caller holds the tree's lock.
    #[inline(always)]
    pub(crate) fn is_enabled(&self) -> bool {
        self.state.load(Relaxed) != DISABLED
    }

    /// Whether the bucket is enabled, or has counts that other threads added after it was disabled.
    #[inline(always)]
    pub(crate) fn needs_sync(&self) -> bool {
        let combined_counts = self.granted_tokens.load(Relaxed)
            | self.packed_denials.load(Relaxed)
            | u64::from(self.exhaustion_count.load(Relaxed));
        self.is_enabled() || combined_counts != 0
    }

    /// Disables the bucket, and moves its state and counts to `root`. The caller holds the tree's lock.
    #[inline(always)]
    pub(crate) fn disable(&self, root: &mut Node) {
        if self.state.load(Relaxed) != DISABLED {
            let state = self.state.swap(DISABLED, AcqRel);
            root.meter.import_wrapping_tat(root.held_tokens.0, state & !SPARE_BITS_MASK);
            root.debited_tokens += state & UNIT_GRANT_MASK;
            root.counters.add_exhaustions(0, state & EXHAUSTED_FLAG != 0);
        }
        // Negative if the refunds exceed the grants.
        root.record_lock_free_tokens(take_counter(&self.granted_tokens) as i64);
        let packed_denials = take_counter(&self.packed_denials);
        if packed_denials != 0 {
            let denial_count = packed_denials >> DENIAL_COUNT_SHIFT;
            let denied_tokens = packed_denials % (1 << DENIAL_COUNT_SHIFT);
            root.counters.record_denials(DeniedKind::Exhausted, denial_count, denied_tokens);
        }
        if self.exhaustion_count.load(Relaxed) > 0 {
            let exhaustion_count = self.exhaustion_count.swap(0, Relaxed);
            root.counters.add_exhaustions(exhaustion_count.into(), root.counters.is_exhausted());
        }
    }

    /// Enables the bucket with the state of `root`, if that fits one word, until `deadline` at the latest.
    ///
    /// The caller holds the tree's lock.
    #[inline]
    pub(crate) fn enable(&self, root: &mut Node, deadline: Nanos, now: Nanos) {
        let Some((params, state)) = root.export_wrapping_tat(now) else { return };
        self.units_per_nanosecond.store(params.units_per_nanosecond, Release);
        self.units_per_token.store(params.units_per_token, Release);
        self.burst.store(params.burst, Release);
        self.valid_until.store(params.expires_at.min(deadline), Release);
        let exhausted_flag = if root.counters.is_exhausted() { EXHAUSTED_FLAG } else { 0 };
        self.state.store(state | exhausted_flag, Release);
    }

    /// Returns whether a sample of [`HOT_CALL_COUNT`] calls has completed within one tick.
    ///
    /// A completed sample is reported once, and starts the next. The caller holds the tree's lock.
    #[inline]
    pub(crate) fn sample_call_rate(&self, now: Nanos) -> bool {
        if self.call_count.load(Relaxed) < HOT_CALL_COUNT {
            return false;
        }
        self.call_count.store(0, Relaxed);
        let ended_at = to_wrapping_micros(now);
        let started_at = self.sample_started_at.swap(ended_at, Relaxed);
        ended_at.wrapping_sub(started_at) < to_wrapping_micros(TICK)
    }

    /// Simulates [`HOT_CALL_COUNT`] calls at `now`.
    #[cfg(test)]
    pub(crate) fn make_hot(&self, now: Nanos) {
        self.call_count.store(HOT_CALL_COUNT, Relaxed);
        self.sample_started_at.store(to_wrapping_micros(now), Relaxed);
    }
}

/// Resets `counter` and returns its value. It skips the atomic swap if the value is zero.
#[inline(always)]
fn take_counter(counter: &atomic::AtomicU64) -> u64 {
    if counter.load(Relaxed) == 0 { 0 } else { counter.swap(0, Relaxed) }
}

/// Converts `time` to units of 1,024 ns. The result wraps after 73 minutes, which can make a limiter appear hot. That
/// costs only the memory of the token caches.
fn to_wrapping_micros(time: Nanos) -> u32 {
    (time >> 10) as u32
}
