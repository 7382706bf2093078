//! Setting a runtime's wall clock from a test, and notifying everything that waits for a wall-clock time.

use std::time::SystemTime;

use tokio::runtime::Handle;

use super::clock::wall_clock;
use super::timer::fire_runtime_timer;

/// Sets the wall clock of the current runtime to `time`. Other runtimes are unaffected.
///
/// # Panics
///
/// If called outside a Tokio runtime.
#[track_caller]
pub(crate) fn override_wall_clock(time: SystemTime) {
    let runtime = Handle::current().id();
    wall_clock::store_override(runtime, time);
    fire_runtime_timer(runtime);
    wall_clock::OVERRIDE_CHANGED.notify_waiters();
}
