//! Parking a thread with a timeout that is accurate on every platform.

use std::thread;
use std::time::Duration;

/// How late `thread::park_timeout` may return because of the system's timer tick.
///
/// On Windows only `thread::sleep` has a higher resolution, and `unpark` cannot interrupt it.
const MAX_PARK_OVERSHOOT: Duration = Duration::from_millis(if cfg!(windows) { 16 } else { 0 });

/// Blocks the thread until it is unparked, or for at most about `timeout`. It may return early.
pub(super) fn park_with_timeout(timeout: Duration) {
    if timeout > MAX_PARK_OVERSHOOT {
        thread::park_timeout(timeout - MAX_PARK_OVERSHOOT);
    } else {
        thread::sleep(timeout.min(Duration::from_millis(1)));
    }
}
