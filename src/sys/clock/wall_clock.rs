//! Unix time, as an offset from the monotonic clock.
//!
//! The offset changes when the machine is suspended or the system time is set.

use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::time::{SystemTime, UNIX_EPOCH};

use tokio::runtime::Id;

use super::interpolator;
use crate::sys::lock::lock;
use crate::time::{Nanos, TICK};

/// A wall clock that a test has set for one runtime.
struct WallClockOverride {
    runtime: Id,
    /// Unix time minus Tokio's time in `runtime`, in nanoseconds.
    offset: i128,
}

static OVERRIDES: Mutex<Vec<WallClockOverride>> = Mutex::new(Vec::new());

/// Notified whenever a test sets the wall clock of a runtime.
#[cfg(any(feature = "calendar", feature = "test-util"))]
pub(crate) static OVERRIDE_CHANGED: tokio::sync::Notify = tokio::sync::Notify::const_new();

/// Converts `time` to nanoseconds since the Unix epoch. The result is negative for an earlier time.
pub(crate) fn to_unix_nanos(time: SystemTime) -> i128 {
    match time.duration_since(UNIX_EPOCH) {
        Ok(since_epoch) => since_epoch.as_nanos() as i128,
        Err(error) => -(error.duration().as_nanos() as i128),
    }
}

/// Returns Unix time minus the monotonic system time, in nanoseconds. The result is cached for one [`TICK`].
#[inline]
pub(super) fn system_offset(now: Nanos) -> i64 {
    static OFFSET: AtomicI64 = AtomicI64::new(0);
    static EXPIRES_AT: AtomicU64 = AtomicU64::new(0);

    #[cold]
    fn measure_offset() {
        let time_before = interpolator::now();
        let unix_time = to_unix_nanos(SystemTime::now());
        let time_after = interpolator::now();
        let offset = (unix_time - i128::from(time_after)).clamp(i64::MIN.into(), i64::MAX.into()) as i64;
        // A smaller difference is measurement error. It is ignored, because every change of the offset makes all
        // calendar windows recompute their boundaries.
        if offset.abs_diff(OFFSET.load(Relaxed)) > TICK + time_after.abs_diff(time_before) {
            OFFSET.store(offset, Relaxed);
        }
        EXPIRES_AT.store(time_after + TICK, Release);
    }

    if now >= EXPIRES_AT.load(Acquire) {
        measure_offset();
    }
    OFFSET.load(Relaxed)
}

/// Returns Unix time minus Tokio's time in `runtime`, in nanoseconds.
pub(super) fn offset_in_runtime(runtime: Option<Id>) -> i128 {
    let overridden_offset =
        lock(&OVERRIDES).iter().rfind(|entry| Some(entry.runtime) == runtime).map(|entry| entry.offset);
    overridden_offset.unwrap_or_else(|| system_offset(interpolator::now()).into())
}

/// Makes `time` the current wall-clock time of `runtime`, which must be the current runtime.
#[cfg(feature = "test-util")]
pub(in crate::sys) fn store_override(runtime: Id, time: SystemTime) {
    let mut overrides = lock(&OVERRIDES);
    overrides.retain(|entry| entry.runtime != runtime);
    let offset = to_unix_nanos(time) - super::tokio_time::read_tokio_clock();
    overrides.push(WallClockOverride { runtime, offset });
}
