//! The system's monotonic clock, interpolated with the CPU's cycle counter.
//!
//! The counter is three times as fast to read as the system clock, but its frequency is unknown and its value can
//! differ between cores. So each thread extrapolates for only 4 ms from its own last reading of the system clock,
//! at a frequency that it measures continually. Errors do not accumulate, and the result is within 1 µs of the system
//! clock.

use std::cell::Cell;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use super::cycle_counter::{is_invariant, read_cycles};
use crate::time::{Nanos, START, to_nanos};

/// How long one reading of the system clock is used, and the minimum interval over which the frequency is measured.
///
/// For a thread that calls [`now`] every 100 µs, resynchronizing adds 10% to the cost of the counter. This is also
/// the maximum error after a jump of the counter, and is within the default slack.
const RESYNC_INTERVAL: Nanos = 4_000_000;

/// A reading of the system clock that took at least this long was interrupted, and is not used for interpolation.
const MAX_READ_DURATION: Nanos = 500;

/// Two measurements of the frequency agree if they differ by at most one part in this many, which is 0.5 µs per
/// [`RESYNC_INTERVAL`].
const TOLERANCE_DIVISOR: u64 = 8_192;

/// The number of fractional bits in a fixed-point `nanos_per_cycle`.
const FRACTION_BITS: u32 = 32;

/// Returns the instant at which [`now`] was [`START`].
pub(super) fn origin() -> Instant {
    static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
    *ORIGIN
}

/// Returns the monotonic system time, in nanoseconds.
#[inline]
pub(super) fn now() -> Nanos {
    static SHARED_NANOS_PER_CYCLE: AtomicU64 = AtomicU64::new(0);
    thread_local! {
        static INTERPOLATOR: ClockInterpolator = const { ClockInterpolator::new(&SHARED_NANOS_PER_CYCLE) };
    }
    let read_system_clock = || SystemReading {
        nanos: START + to_nanos(origin().elapsed()),
        is_counter_invariant: is_invariant(),
    };
    INTERPOLATOR.with(|interpolator| interpolator.now(read_cycles, read_system_clock))
}

/// The inputs that are read only when resynchronizing.
struct SystemReading {
    nanos: Nanos,
    /// If `false`, the cycle counter must not be used.
    is_counter_invariant: bool,
}

/// Simultaneous readings of the cycle counter and the system clock.
#[derive(Clone, Copy)]
struct CalibrationPoint {
    cycles: u64,
    nanos: Nanos,
}

struct ClockInterpolator {
    last_sync: Cell<CalibrationPoint>,
    /// The number of cycles after `last_sync` for which interpolation is allowed.
    valid_cycles: Cell<u64>,
    /// The fixed-point period of the counter. It is zero unless the last two measurements agree.
    nanos_per_cycle: Cell<u64>,
    /// The last measurement of the period, whether or not it agreed with the previous one.
    last_measurement: Cell<u64>,
    /// The start of the measurement in progress.
    measurement_start: Cell<Option<CalibrationPoint>>,
    /// The latest `nanos_per_cycle` of any thread, which is the initial value for a new thread.
    shared_nanos_per_cycle: &'static AtomicU64,
}

impl ClockInterpolator {
    const fn new(shared_nanos_per_cycle: &'static AtomicU64) -> Self {
        Self {
            last_sync: Cell::new(CalibrationPoint { cycles: 0, nanos: 0 }),
            valid_cycles: Cell::new(0),
            nanos_per_cycle: Cell::new(0),
            last_measurement: Cell::new(0),
            measurement_start: Cell::new(None),
            shared_nanos_per_cycle,
        }
    }

    #[inline]
    fn now(&self, read_cycles: impl Fn() -> u64, read_system_clock: impl Fn() -> SystemReading) -> Nanos {
        let cycles = read_cycles();
        let last_sync = self.last_sync.get();
        let elapsed_cycles = cycles.wrapping_sub(last_sync.cycles);
        if elapsed_cycles < self.valid_cycles.get() {
            last_sync.nanos + ((elapsed_cycles * self.nanos_per_cycle.get()) >> FRACTION_BITS)
        } else {
            self.resynchronize(cycles, read_cycles, read_system_clock)
        }
    }

    /// Returns the system time, and makes it the base for interpolation. `cycles_before` was read just before the call.
    #[cold]
    #[inline(never)]
    fn resynchronize(
        &self,
        cycles_before: u64,
        read_cycles: impl Fn() -> u64,
        read_system_clock: impl Fn() -> SystemReading,
    ) -> Nanos {
        let SystemReading { nanos, is_counter_invariant } = read_system_clock();
        if !is_counter_invariant {
            return nanos;
        }
        // Read the cycle counter after the system clock, so that the interpolated time starts behind the system time.
        let point = CalibrationPoint { cycles: read_cycles(), nanos };
        // While `nanos_per_cycle` is zero, every reading counts as uninterrupted. That is safe, because a
        // measurement from an interrupted reading agrees with no other.
        let read_duration =
            point.cycles.wrapping_sub(cycles_before).saturating_mul(self.nanos_per_cycle.get())
                >> FRACTION_BITS;
        if read_duration < MAX_READ_DURATION {
            self.measure_period(point);
            let valid_cycles = (RESYNC_INTERVAL << FRACTION_BITS).checked_div(self.nanos_per_cycle.get());
            self.valid_cycles.set(valid_cycles.unwrap_or(0));
        } else {
            self.valid_cycles.set(0);
        }
        self.last_sync.set(point);
        nanos
    }

    /// Updates `nanos_per_cycle` if `point` is at least [`RESYNC_INTERVAL`] after `measurement_start`.
    fn measure_period(&self, point: CalibrationPoint) {
        let Some(start) = self.measurement_start.get() else {
            let initial_period = self.shared_nanos_per_cycle.load(Relaxed);
            self.nanos_per_cycle.set(initial_period);
            self.last_measurement.set(initial_period);
            self.measurement_start.set(Some(point));
            return;
        };
        let elapsed_nanos = point.nanos.saturating_sub(start.nanos);
        if elapsed_nanos >= RESYNC_INTERVAL {
            let elapsed_cycles = point.cycles.wrapping_sub(start.cycles).max(1);
            let period = (u128::from(elapsed_nanos) << FRACTION_BITS) / u128::from(elapsed_cycles);
            let period = u64::try_from(period).unwrap_or(0);
            let is_consistent = period.abs_diff(self.last_measurement.get()) <= period / TOLERANCE_DIVISOR;
            self.last_measurement.set(period);
            self.nanos_per_cycle.set(if is_consistent { period } else { 0 });
            self.shared_nanos_per_cycle.store(self.nanos_per_cycle.get(), Relaxed);
            self.measurement_start.set(Some(point));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, Default)]
    struct SimulationResult {
        /// The maximum time by which the interpolator was ahead of the system clock.
        max_lead: Nanos,
        /// The maximum time by which the interpolator was behind the system clock.
        max_lag: Nanos,
        system_read_count: u32,
    }

    /// Reads an interpolator a million times, mostly less than `max_call_interval` apart. The simulated counter runs
    /// at `frequency_mhz`, and the result of `generate_jump` is added to it before each call.
    fn simulate_calls(
        seed: u64,
        frequency_mhz: u64,
        max_call_interval: Nanos,
        is_counter_invariant: bool,
        generate_jump: impl Fn(&mut fastrand::Rng) -> u64,
    ) -> SimulationResult {
        let interpolator = ClockInterpolator::new(Box::leak(Box::default()));
        let mut rng = fastrand::Rng::with_seed(seed);
        let time = Cell::new(1);
        let system_read_count = Cell::new(0);
        let mut skew = 0_u64;
        let mut result = SimulationResult::default();
        for _ in 0..1_000_000 {
            let interval =
                if rng.u32(..50_000) == 0 { rng.u64(..5_000_000) } else { rng.u64(..max_call_interval) };
            time.set(time.get() + interval);
            skew = skew.wrapping_add(generate_jump(&mut rng));
            let read_cycles = || (time.get() * frequency_mhz / 1_000).wrapping_add(skew);
            let read_system_clock = || {
                system_read_count.set(system_read_count.get() + 1);
                time.set(time.get() + 30);
                SystemReading { nanos: time.get() - 15, is_counter_invariant }
            };
            let now = interpolator.now(read_cycles, read_system_clock);
            result.max_lead = result.max_lead.max(now.saturating_sub(time.get()));
            result.max_lag = result.max_lag.max(time.get().saturating_sub(now));
        }
        result.system_read_count = system_read_count.get();
        result
    }

    #[test]
    fn interpolation_is_accurate_with_few_system_clock_reads() {
        for (seed, frequency_mhz, max_call_interval) in
            [(0, 3_000, 1_000), (1, 3_000, 200_000), (2, 24, 1_000), (3, 24, 200_000)]
        {
            let result = simulate_calls(seed, frequency_mhz, max_call_interval, true, |_| 0);
            assert!(result.max_lead <= 200 && result.max_lag <= 200, "{result:?}");
            assert!(result.system_read_count < 50_000, "{result:?}");
        }
    }

    #[test]
    fn counter_jump_error_is_bounded_by_resync_interval() {
        for seed in 0..5 {
            let generate_jump = |rng: &mut fastrand::Rng| match rng.u32(..100_000) {
                0 => rng.u64(..),
                1 => rng.i64(-9_000_000..9_000_000) as u64,
                _ => 0,
            };
            let result = simulate_calls(seed, 3_000, 1_000, true, generate_jump);
            assert!(result.max_lead <= RESYNC_INTERVAL && result.max_lag <= RESYNC_INTERVAL, "{result:?}");
        }
    }

    #[test]
    fn hardware_counter_tracks_system_clock() {
        let read_system_clock = || START + to_nanos(origin().elapsed());
        let deadline = read_system_clock() + 20 * RESYNC_INTERVAL;
        while read_system_clock() < deadline {
            let time_before = read_system_clock();
            let interpolated_time = now();
            let time_after = read_system_clock();
            let expected_range = time_before.saturating_sub(RESYNC_INTERVAL)..=time_after + RESYNC_INTERVAL;
            assert!(expected_range.contains(&interpolated_time));
        }
    }

    #[test]
    fn non_invariant_counter_is_not_used() {
        assert_eq!(simulate_calls(0, 3_000, 100, false, |_| 0).system_read_count, 1_000_000);
    }
}
