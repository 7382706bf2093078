//! Time types and constants. Every layer measures time in nanoseconds on a monotonic clock.

use std::time::Duration;

/// A monotonic time or a duration, in nanoseconds. Arithmetic saturates at [`NEVER`], which is 584 years.
pub(crate) type Nanos = u64;

/// A time that is never reached, or an infinite duration.
pub(crate) const NEVER: Nanos = Nanos::MAX;

/// The first reading of a monotonic clock. The 31 years before it represent times restored from a snapshot.
pub(crate) const START: Nanos = 1_000_000_000_000_000_000;

/// The resolution of Tokio's timer: 1 ms.
pub(crate) const TICK: Nanos = 1_000_000;

/// The interval at which a wait for a wall-clock time reads the wall clock. Timers do not advance while the
/// machine is suspended, so a single long sleep could end late.
pub(crate) const WALL_CLOCK_POLL_INTERVAL: Nanos = 1_000 * TICK;

/// Unix time minus monotonic time, in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WallClockOffset(pub(crate) i64);

impl WallClockOffset {
    /// Converts `monotonic_time` to Unix time, in nanoseconds.
    pub(crate) fn to_unix_time(self, monotonic_time: Nanos) -> i128 {
        i128::from(monotonic_time) + i128::from(self.0)
    }

    /// Converts `unix_time`, in nanoseconds, to monotonic time, saturating at 0 and at [`NEVER`].
    pub(crate) fn to_monotonic_time(self, unix_time: i128) -> Nanos {
        saturate_to_u64(unix_time - i128::from(self.0))
    }
}

/// The precision with which a timer must fire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TimerResolution {
    /// On a [`TICK`] boundary, so that one wake-up serves many limiters.
    Tick,
    /// At the deadline itself, without rounding to a tick.
    High,
}

/// Converts `duration` to nanoseconds, saturating at [`NEVER`].
pub(crate) fn to_nanos(duration: Duration) -> Nanos {
    u64::try_from(duration.as_nanos()).unwrap_or(NEVER)
}

/// Clamps `value` to the range of `u64`.
#[inline]
pub(crate) fn saturate_to_u64(value: i128) -> u64 {
    value.clamp(0, u64::MAX.into()) as u64
}
