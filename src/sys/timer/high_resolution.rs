//! A timer with a higher resolution than Tokio's: a dedicated thread that sleeps and then wakes a task.
//!
//! Unlike a timerfd, it requires neither Linux nor Tokio's I/O driver.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::sys::lock::lock;
use crate::sys::park::park_with_timeout;
use crate::sys::wake_list::WakeList;

/// A deadline that is at most this far ahead counts as reached. It covers the time between two readings of the clock.
const DEADLINE_TOLERANCE: Duration = Duration::from_micros(2);

/// The handle of the timer thread, which exits when the handle is dropped.
pub(super) struct HighResolutionTimer {
    state: Arc<Mutex<TimerThreadState>>,
    thread: Thread,
}

#[derive(Default)]
struct TimerThreadState {
    scheduled_wake: Option<ScheduledWake>,
    /// When the thread's park times out, or `None` if it has no timeout.
    park_deadline: Option<Instant>,
    is_closed: bool,
}

struct ScheduledWake {
    deadline: Instant,
    waker: Waker,
}

impl HighResolutionTimer {
    pub(super) fn spawn() -> std::io::Result<Self> {
        let state = Arc::<Mutex<TimerThreadState>>::default();
        let thread_state = Arc::clone(&state);
        let join_handle = thread::Builder::new()
            .name("tokio-shaper".into())
            .spawn(move || run_timer_thread(&thread_state))?;
        Ok(Self { state, thread: join_handle.thread().clone() })
    }

    /// Schedules `waker` to be woken after `delay`, replacing any scheduled wake. A `delay` of `None` only cancels.
    pub(super) fn schedule_wake(&self, delay: Option<Duration>, waker: &Waker) {
        let wake =
            delay.map(|delay| ScheduledWake { deadline: Instant::now() + delay, waker: waker.clone() });
        let mut state = lock(&self.state);
        let must_unpark = wake.as_ref().is_some_and(|wake| {
            state.park_deadline.is_none_or(|park_deadline| wake.deadline < park_deadline)
        });
        // The previous waker is dropped after the unlock.
        let _previous_wake = std::mem::replace(&mut state.scheduled_wake, wake);
        drop(state);
        if must_unpark {
            self.thread.unpark();
        }
    }
}

impl Drop for HighResolutionTimer {
    fn drop(&mut self) {
        lock(&self.state).is_closed = true;
        self.thread.unpark();
    }
}

fn run_timer_thread(state: &Mutex<TimerThreadState>) {
    minimize_timer_slack();
    let mut last_fired_deadline: Option<Instant> = None;
    loop {
        let mut wakers: WakeList = WakeList::default();
        let mut state = lock(state);
        let now = Instant::now();
        if state.is_closed {
            return;
        }
        let expired_wake = state.scheduled_wake.take_if(|wake| wake.deadline <= now + DEADLINE_TOLERANCE);
        let park_deadline = if let Some(ScheduledWake { deadline, waker }) = expired_wake {
            wakers.push(waker);
            // At a constant rate the next deadline follows after the same interval. Parking until then means that
            // `schedule_wake` does not have to unpark this thread.
            let predicted_deadline = last_fired_deadline
                .and_then(|previous| (deadline + (deadline - previous)).checked_sub(DEADLINE_TOLERANCE));
            last_fired_deadline = Some(deadline);
            predicted_deadline
        } else {
            state.scheduled_wake.as_ref().map(|wake| wake.deadline)
        };
        state.park_deadline = park_deadline;
        drop(state);
        drop(wakers);
        match park_deadline {
            Some(deadline) => park_with_timeout(deadline.saturating_duration_since(Instant::now())),
            None => thread::park(),
        }
    }
}

/// Sets this thread's timer slack on Linux to 1 ns, from the default of 50 µs.
///
/// Errors are ignored, since other systems do not have these files.
fn minimize_timer_slack() {
    let Ok(thread_path) = std::fs::read_link("/proc/thread-self") else { return };
    if let Some(thread_id) = thread_path.file_name() {
        _ = std::fs::write(Path::new("/proc").join(thread_id).join("timerslack_ns"), "1");
    }
}
