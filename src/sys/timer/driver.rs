//! The task that drives the timer of a runtime.
//!
//! A waiter cannot own the `Sleep`, because it may never be polled again. A `Sleep` also belongs to one runtime,
//! which may stall or shut down. So every runtime that has had a waiter runs one driver task until it shuts down.

use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use tokio::runtime::{Handle, Id, RuntimeFlavor};

use super::driver_sleep::DriverSleep;
use super::shared_timer::{Fired, Timer, TimerAction};
use crate::sys::clock::{Clock, HAS_PAUSABLE_CLOCK, current_runtime_id};
use crate::sys::lock::lock;

/// The timers whose driver tasks are alive.
static RUNTIME_TIMERS: Mutex<Vec<Arc<Timer>>> = Mutex::new(Vec::new());

fn find_timer(timers: &[Arc<Timer>], runtime: Id) -> Option<Arc<Timer>> {
    timers.iter().find(|timer| timer.runtime == Some(runtime)).cloned()
}

/// Returns the timer of the current runtime. The first call in a runtime spawns the driver task.
///
/// # Panics
///
/// Like `tokio::time::sleep`, if there is no current runtime or its time driver is disabled or shut down.
pub(crate) fn get_or_spawn_timer() -> Arc<Timer> {
    let runtime = Handle::current().id();
    if let Some(timer) = find_timer(&lock(&RUNTIME_TIMERS), runtime) {
        return timer;
    }
    // Cause that panic here, in the caller. A time driver that has shut down is detected only by polling a `Sleep`.
    let probe = pin!(tokio::time::sleep(Duration::ZERO));
    let _ = pin!(tokio::task::unconstrained(probe)).poll(&mut Context::from_waker(Waker::noop()));

    let mut timers = lock(&RUNTIME_TIMERS);
    if let Some(timer) = find_timer(&timers, runtime) {
        return timer;
    }
    let timer = Arc::new(Timer::new(Some(runtime), Clock::new()));
    timers.push(Arc::clone(&timer));
    drop(timers);
    let driver = Arc::new(Driver {
        timer: Arc::clone(&timer),
        sleep: Mutex::new(DriverSleep::new(timer.clock.clone())),
    });
    let is_multi_thread = Handle::current().runtime_flavor() != RuntimeFlavor::CurrentThread;
    let reset_waker = is_multi_thread.then(|| Waker::from(Arc::clone(&driver)));
    tokio::spawn(DriverTask { driver, reset_waker, expired_actions: Vec::new() });
    if is_multi_thread {
        // Displaces the driver from this worker's LIFO slot into the run queue, from which other workers can steal it.
        tokio::spawn(async {});
    }
    timer
}

/// Fires every target of the timer of `runtime`, if it has one, so that they recompute their deadlines.
#[cfg(feature = "test-util")]
pub(crate) fn fire_runtime_timer(runtime: Id) {
    let timer = find_timer(&lock(&RUNTIME_TIMERS), runtime);
    if let Some(timer) = timer {
        timer.fire_all();
    }
}

struct Driver {
    timer: Arc<Timer>,
    /// Held from reading the timer's deadlines until the sleep is set, so that the latest deadlines apply.
    sleep: Mutex<DriverSleep>,
}

/// Waking a `Driver` resets its sleep on the calling thread.
///
/// Waking its task instead would put the task in the calling worker's LIFO slot, which no other worker can steal. A long
/// poll on that worker would then delay every limiter of the runtime.
impl Wake for Driver {
    fn wake(self: Arc<Self>) {
        let mut sleep = lock(&self.sleep);
        if HAS_PAUSABLE_CLOCK && current_runtime_id() != self.timer.runtime {
            // This thread's clock may be paused, so the task must read its own.
            let task_waker = sleep.task_waker().cloned();
            drop(sleep);
            return task_waker.into_iter().for_each(Waker::wake);
        }
        let deadlines = self.timer.begin_sleep(Waker::from(Arc::clone(&self)));
        sleep.reset(deadlines);
    }
}

struct DriverTask {
    driver: Arc<Driver>,
    /// The waker of `driver`, or `None` in a current-thread runtime, which has no LIFO slot.
    reset_waker: Option<Waker>,
    /// A buffer that is reused between polls.
    expired_actions: Vec<TimerAction>,
}

impl Future for DriverTask {
    type Output = ();

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { driver, reset_waker, expired_actions } = self.get_mut();
        lock(&driver.sleep).record_wakeup();
        // After firing a target, yield instead of sleeping, which moves this task to the back of the run queue. The tasks
        // that one timer event woke then run before the next event, so a limiter can distinguish a busy runtime from an
        // unresponsive waiter.
        let must_poll_again = driver.timer.fire_expired(expired_actions) == Fired::Targets || {
            let mut sleep = lock(&driver.sleep);
            let deadlines = driver.timer.begin_sleep(reset_waker.as_ref().unwrap_or(cx.waker()).clone());
            sleep.poll_until(deadlines, reset_waker.is_some(), cx).is_ready()
        };
        if must_poll_again {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for DriverTask {
    /// Closes the timer. The task never completes, so it is dropped when its runtime shuts down.
    fn drop(&mut self) {
        let timer = &self.driver.timer;
        lock(&RUNTIME_TIMERS).retain(|other| !Arc::ptr_eq(other, timer));
        lock(&self.driver.sleep).close();
        timer.close(&mut self.expired_actions);
    }
}
