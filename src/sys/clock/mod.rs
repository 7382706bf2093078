//! The monotonic clock, which follows Tokio's clock, and its relation to Unix time.

mod cycle_counter;
mod interpolator;
mod runtime_offsets;
mod tokio_time;
pub(crate) mod wall_clock;

use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::time::Instant;

use self::runtime_offsets::RuntimeOffsets;
pub(crate) use self::tokio_time::{HAS_PAUSABLE_CLOCK, current_runtime_id};
use super::park::park_with_timeout;
use crate::time::{NEVER, Nanos, START, WallClockOffset, saturate_to_u64};

/// A monotonic clock that counts nanoseconds from [`START`].
#[derive(Clone, Debug)]
pub(crate) struct Clock {
    /// One element if Tokio's clock can be paused. Otherwise the array is empty, and `Clock` is zero-sized.
    runtime_offsets: [Arc<RuntimeOffsets>; HAS_PAUSABLE_CLOCK as usize],
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self { runtime_offsets: std::array::from_fn(|_| Arc::new(RuntimeOffsets::new())) }
    }

    #[inline]
    pub(crate) fn now(&self) -> Nanos {
        match self.runtime_offsets.first() {
            Some(offsets) => offsets.now(),
            None => interpolator::now(),
        }
    }

    /// Returns the offset from this clock to Unix time. `now` must be a recent reading of this clock.
    #[inline]
    pub(crate) fn wall_clock_offset(&self, now: Nanos) -> WallClockOffset {
        let Some(offsets) = self.runtime_offsets.first() else {
            return WallClockOffset(wall_clock::system_offset(now));
        };
        let runtime = current_runtime_id();
        let offset = wall_clock::offset_in_runtime(runtime) - offsets.resolve_offset(runtime);
        WallClockOffset(offset.clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }

    /// Returns the current Unix time, in nanoseconds.
    #[cfg(any(feature = "calendar", feature = "tower"))]
    pub(crate) fn unix_now(&self) -> i128 {
        let now = self.now();
        self.wall_clock_offset(now).to_unix_time(now)
    }

    /// Converts `time` on this clock to an `Instant` of the runtime in which this clock was created.
    pub(crate) fn to_instant(&self, time: Nanos) -> Instant {
        debug_assert!(
            self.runtime_offsets.iter().all(|offsets| !offsets.has_multiple_runtimes()),
            "a timer's clock was read outside its runtime"
        );
        let offset = self.runtime_offsets.first().map_or(0, |offsets| offsets.origin_offset);
        let since_origin = saturate_to_u64(i128::from(time) - offset - i128::from(START));
        Instant::from_std(interpolator::origin()) + Duration::from_nanos(since_origin)
    }

    /// Converts `time` on `source_clock` to this clock, as both read in the runtime in which this one was created.
    #[inline]
    pub(crate) fn convert_time(&self, time: Nanos, source_clock: &Self) -> Nanos {
        match (self.runtime_offsets.first(), source_clock.runtime_offsets.first()) {
            (Some(target), Some(source)) if time != NEVER && !Arc::ptr_eq(target, source) => saturate_to_u64(
                i128::from(time) - source.last_offset(target.origin_runtime) + target.origin_offset,
            ),
            _ => time,
        }
    }

    /// Returns `true` if this clock does not advance while the system clock does.
    pub(crate) fn is_paused(&self) -> bool {
        if !HAS_PAUSABLE_CLOCK {
            return false;
        }
        let time_before = self.now();
        let system_start = std::time::Instant::now();
        while system_start.elapsed().is_zero() {}
        self.now() == time_before
    }

    /// Parks the thread for at most `timeout` nanoseconds of real time.
    ///
    /// # Panics
    ///
    /// If the timeout elapses while this clock is paused, since the caller's deadline would never be reached.
    pub(crate) fn park_timeout(&self, timeout: Nanos) {
        let system_start = std::time::Instant::now();
        let time_before = self.now();
        let timeout = Duration::from_nanos(timeout);
        park_with_timeout(timeout);
        let made_no_progress =
            system_start.elapsed() >= timeout && self.now() == time_before && Handle::try_current().is_ok();
        assert!(
            !(made_no_progress && self.is_paused()),
            "a blocking call waits in real time, but Tokio's clock is paused"
        );
    }
}

/// One reading of the time that several [`Clock`]s can share, since reading the time dominates the cost of a decision.
#[cfg(feature = "tower")]
#[derive(Clone, Copy)]
pub(crate) struct ClockReading(Nanos);

#[cfg(feature = "tower")]
impl ClockReading {
    #[inline(always)]
    pub(crate) fn now() -> Self {
        Self(if HAS_PAUSABLE_CLOCK {
            saturate_to_u64(tokio_time::read_tokio_clock())
        } else {
            interpolator::now()
        })
    }
}

#[cfg(feature = "tower")]
impl Clock {
    /// Converts `reading`, which must have been taken during the current poll, to a time on this clock.
    #[inline(always)]
    pub(crate) fn time_at(&self, ClockReading(reading): ClockReading) -> Nanos {
        match self.runtime_offsets.first() {
            Some(offsets) => {
                saturate_to_u64(i128::from(reading) + offsets.resolve_offset(current_runtime_id()))
            }
            None => reading,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn is_paused_detects_paused_tokio_clock() {
        let clock = Clock::new();
        assert!(!clock.is_paused());
        tokio::time::pause();
        assert!(clock.is_paused());
    }
}
