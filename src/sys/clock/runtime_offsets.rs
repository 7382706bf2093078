//! Per-runtime offsets that combine the pausable clocks of several runtimes into one monotonic time.
//!
//! Each runtime's offset is chosen so that its clock continues from the latest time that the limiter has observed.
//! Tokens therefore accrue by the clock of whichever runtime uses the limiter, and switching runtimes adds none. The
//! elapsed times of concurrent runtimes are not summed: the clock that is ahead only advances the others to its time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, PoisonError};

use tokio::runtime::Id;

use super::tokio_time::{current_runtime_id, is_real_time, read_tokio_clock};
use crate::time::{Nanos, START, saturate_to_u64};

/// The maximum number of stored offsets. The oldest is evicted to store another.
const MAX_RUNTIMES: usize = 1_024;

#[derive(Debug)]
pub(super) struct RuntimeOffsets {
    /// The runtime in which this value was created.
    pub(super) origin_runtime: Option<Id>,
    /// The initial offset of `origin_runtime`.
    pub(super) origin_offset: i128,
    /// While this is `false`, `origin_offset` is the only offset and `offsets` is empty.
    has_multiple_runtimes: AtomicBool,
    /// The maximum time that [`now`](Self::now) has returned.
    latest_time: AtomicU64,
    was_created_in_real_time: bool,
    offsets: Mutex<Vec<RuntimeOffset>>,
}

#[derive(Clone, Copy, Debug)]
struct RuntimeOffset {
    /// `None` stands for the system clock.
    runtime: Option<Id>,
    offset: i128,
    /// Whether another paused runtime was first seen after this runtime's clock was last read. The time that has
    /// elapsed on this clock since that reading may precede the other runtime's, and so is not counted.
    is_stale: bool,
}

impl RuntimeOffset {
    fn new(runtime: Option<Id>, offset: i128) -> Self {
        Self { runtime, offset, is_stale: false }
    }
}

impl RuntimeOffsets {
    pub(super) fn new() -> Self {
        Self {
            origin_runtime: current_runtime_id(),
            origin_offset: i128::from(START) - read_tokio_clock(),
            has_multiple_runtimes: false.into(),
            latest_time: START.into(),
            was_created_in_real_time: is_real_time(),
            offsets: Mutex::default(),
        }
    }

    pub(super) fn has_multiple_runtimes(&self) -> bool {
        self.has_multiple_runtimes.load(Relaxed)
    }

    pub(super) fn now(&self) -> Nanos {
        let offset = self.resolve_offset(current_runtime_id());
        let now = saturate_to_u64(read_tokio_clock() + offset);
        self.latest_time.fetch_max(now, Release);
        now
    }

    /// Returns the offset to add to [`read_tokio_clock`] on this thread, after creating or updating its entry.
    ///
    /// `runtime` must be the current runtime.
    pub(super) fn resolve_offset(&self, runtime: Option<Id>) -> i128 {
        if runtime == self.origin_runtime && !self.has_multiple_runtimes.load(Relaxed) {
            return self.origin_offset;
        }
        let mut offsets = self.offsets.lock().unwrap_or_else(PoisonError::into_inner);
        // The flag is written only under the lock.
        if !self.has_multiple_runtimes.load(Relaxed) {
            self.has_multiple_runtimes.store(true, Relaxed);
            if self.was_created_in_real_time {
                offsets.push(RuntimeOffset::new(None, self.origin_offset));
            }
            offsets.push(RuntimeOffset::new(self.origin_runtime, self.origin_offset));
        }
        // Load `latest_time` before reading the clock. Otherwise another thread's later reading of the same clock
        // would make this clock appear to be behind.
        let latest_time = self.latest_time.load(Acquire);
        let min_offset = i128::from(latest_time) - read_tokio_clock();
        if let Some(offset) = update_offset(&mut offsets, runtime, min_offset) {
            return offset;
        }

        // This runtime is new. All runtimes that follow the system clock start from the offset of the `None` entry.
        let mut offset = min_offset;
        if is_real_time() {
            if let Some(real_time_offset) = update_offset(&mut offsets, None, min_offset) {
                offset = real_time_offset;
            } else if runtime.is_some() {
                offsets.push(RuntimeOffset::new(None, min_offset));
            }
        } else {
            for entry in offsets.iter_mut() {
                entry.is_stale = entry.runtime.is_some();
            }
        }
        if offsets.len() >= MAX_RUNTIMES {
            offsets.remove(0);
        }
        offsets.push(RuntimeOffset::new(runtime, offset));
        offset
    }

    /// Returns the offset that was last resolved for `runtime`, or the origin's offset if there is none.
    pub(super) fn last_offset(&self, runtime: Option<Id>) -> i128 {
        if !self.has_multiple_runtimes.load(Relaxed) {
            return self.origin_offset;
        }
        let offsets = self.offsets.lock().unwrap_or_else(PoisonError::into_inner);
        offsets
            .iter()
            .rfind(|entry| entry.runtime == runtime)
            .map_or(self.origin_offset, |entry| entry.offset)
    }
}

/// Raises the offset of `runtime` to at least `min_offset`, or resets it to `min_offset` if it is stale.
///
/// Returns the new offset, or `None` if `runtime` has no entry.
fn update_offset(offsets: &mut [RuntimeOffset], runtime: Option<Id>, min_offset: i128) -> Option<i128> {
    let entry = offsets.iter_mut().rfind(|entry| entry.runtime == runtime)?;
    entry.offset = if entry.is_stale { min_offset } else { entry.offset.max(min_offset) };
    entry.is_stale = false;
    Some(entry.offset)
}
