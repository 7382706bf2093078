//! Queries of Tokio's clock, which is separate for each runtime if it can be paused.

use tokio::runtime::{Handle, Id};
use tokio::time::Instant;

use super::interpolator;
use crate::time::START;

/// Whether Tokio was built with `test-util`, so that its clock can be paused.
///
/// The glob import shadows the local `pause` only if Tokio exports that function. The size of the return type
/// shows which of the two the name resolves to.
pub(crate) const HAS_PAUSABLE_CLOCK: bool = {
    fn pause() -> u8 {
        0
    }
    const fn returns_unit<R>(_: fn() -> R) -> bool {
        size_of::<R>() == 0
    }
    assert!(!returns_unit(pause));
    {
        #[allow(unused_imports)]
        use tokio::time::*;
        returns_unit(pause)
    }
};

/// Returns the ID of the current runtime, or `None` outside a runtime, where Tokio's clock is the system clock.
#[inline]
pub(crate) fn current_runtime_id() -> Option<Id> {
    Handle::try_current().ok().map(|handle| handle.id())
}

/// Returns Tokio's time in nanoseconds, on the same scale as [`interpolator::now`].
pub(super) fn read_tokio_clock() -> i128 {
    let now = Instant::now();
    let origin = Instant::from_std(interpolator::origin());
    match now.checked_duration_since(origin) {
        Some(elapsed) => i128::from(START) + elapsed.as_nanos() as i128,
        // A paused clock may be earlier than `origin`.
        None => i128::from(START) - (origin - now).as_nanos() as i128,
    }
}

/// Returns `true` if Tokio's clock on this thread equals the system clock.
pub(super) fn is_real_time() -> bool {
    let system_time_before = std::time::Instant::now();
    let tokio_time = Instant::now().into_std();
    system_time_before <= tokio_time && tokio_time <= std::time::Instant::now()
}
