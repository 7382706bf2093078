//! The loom version of `crate::sys`: loom's atomics, locks and threads, a simulated clock, and the real timer source.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Poll, Waker};

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU64};
pub(crate) use loom::sync::{Mutex, MutexGuard};

pub(crate) use self::registration::{DeferredWaker, TimerRegistrations};
pub(crate) use self::shared_timer::{Fired, Timer, TimerDeadline, TimerTarget};
use crate::time::{Nanos, WallClockOffset};

#[path = "../../sys/timer/registration.rs"]
#[allow(clippy::duplicate_mod)]
mod registration;
// The models never override the wall clock, so this copy of `Timer::fire_all` has no caller.
#[path = "../../sys/timer/shared_timer.rs"]
#[allow(dead_code, clippy::duplicate_mod)]
mod shared_timer;

/// Replaces `crate::sys::timer::primitives` for the modules above.
mod primitives {
    pub(super) use super::{Clock, Mutex, RuntimeId, lock};
}

pub(crate) const HAS_PAUSABLE_CLOCK: bool = false;

/// The simulated time at the start of each execution.
pub(super) const START: Nanos = 1_000_000_000;

/// A sleep of at most this duration advances the clock, and a longer one never ends. A lost wakeup is therefore a
/// deadlock, which loom reports.
const MAX_SLEEP_DURATION: Nanos = 9_000_000;

// Loom runs all threads of a model on one OS thread, so they share these values.
std::thread_local! {
    /// The simulated time. Loom does not track it, but a reading can still be stale once its thread acquires a lock.
    static NOW: Cell<Nanos> = const { Cell::new(START) };
    /// The timer driver of [`RuntimeId::Healthy`], once it has been spawned.
    static HEALTHY_DRIVER: RefCell<Option<DriverHandle>> = const { RefCell::new(None) };
    static THREAD_COUNT: Cell<usize> = const { Cell::new(0) };
}

loom::thread_local! {
    static CURRENT_RUNTIME: Cell<RuntimeId> = Cell::new(RuntimeId::Healthy);
    static CURRENT_THREAD: thread::Thread = thread::Thread::new();
}

/// Resets the simulated time and the thread IDs. Call this before each execution of a model.
pub(super) fn start_execution() {
    NOW.set(START);
    THREAD_COUNT.set(0);
}

/// Stops the timer driver. Call this after each execution of a model.
pub(super) fn finish_execution() {
    let Some(driver) = HEALTHY_DRIVER.take() else { return };
    let waker = lock(&driver.waker).take();
    if let Some(waker) = waker {
        waker.wake();
    }
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap()
}

pub(crate) fn spin_wait() {}

#[derive(Clone, Debug)]
pub(crate) struct Clock;

impl Clock {
    pub(crate) fn new() -> Self {
        Self
    }

    pub(crate) fn now(&self) -> Nanos {
        NOW.get()
    }

    fn advance_to(&self, time: Nanos) {
        NOW.set(NOW.get().max(time));
    }

    pub(crate) fn convert_time(&self, time: Nanos, _source_clock: &Self) -> Nanos {
        time
    }

    pub(crate) fn wall_clock_offset(&self, _now: Nanos) -> WallClockOffset {
        WallClockOffset(0)
    }

    pub(crate) fn is_paused(&self) -> bool {
        false
    }

    pub(crate) fn park_timeout(&self, timeout: Nanos) {
        if timeout <= MAX_SLEEP_DURATION { self.advance_to(self.now() + timeout) } else { thread::park() }
    }
}

/// A simulated runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RuntimeId {
    /// Runs its timer driver until the execution ends.
    Healthy,
    /// Shuts down at an arbitrary point, which closes its timer.
    ShuttingDown,
}

/// Makes `runtime` the current runtime of this loom thread.
pub(super) fn enter_runtime(runtime: RuntimeId) {
    CURRENT_RUNTIME.with(|current| current.set(runtime));
}

pub(crate) fn current_runtime_id() -> Option<RuntimeId> {
    Some(CURRENT_RUNTIME.with(Cell::get))
}

/// Runs `body` on a new loom thread.
pub(super) fn spawn_thread<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 14).spawn(body).unwrap()
}

#[derive(Clone)]
struct DriverHandle {
    timer: Arc<Timer>,
    /// The driver's waker. Setting it to `None` makes the driver exit at its next poll.
    waker: Arc<Mutex<Option<Waker>>>,
}

/// Returns the timer of the current runtime, and spawns a loom thread as its driver if it has none.
pub(crate) fn get_or_spawn_timer() -> Arc<Timer> {
    let runtime = CURRENT_RUNTIME.with(Cell::get);
    if let (RuntimeId::Healthy, Some(driver)) = (runtime, HEALTHY_DRIVER.with_borrow(Clone::clone)) {
        return driver.timer;
    }
    let timer = Arc::new(Timer::new(Some(runtime), Clock));
    let driver =
        DriverHandle { timer: Arc::clone(&timer), waker: Arc::new(Mutex::new(Some(Waker::noop().clone()))) };
    if runtime == RuntimeId::Healthy {
        HEALTHY_DRIVER.set(Some(driver.clone()));
        spawn_thread(move || run_driver(&driver));
    } else {
        spawn_thread(move || driver.timer.close(&mut Vec::new()));
    }
    timer
}

/// Drives a timer until the execution ends.
///
/// It advances the time only when no target has expired. Loom may schedule it before or after any waiter.
fn run_driver(driver: &DriverHandle) {
    loom::future::block_on(poll_fn(|cx| {
        match lock(&driver.waker).as_mut() {
            Some(waker) => waker.clone_from(cx.waker()),
            None => return Poll::Ready(()),
        }
        loop {
            if driver.timer.fire_expired(&mut Vec::new()) == Fired::Nothing {
                let deadline = driver.timer.begin_sleep(cx.waker().clone()).earliest();
                if deadline > START + MAX_SLEEP_DURATION {
                    return Poll::Pending;
                }
                Clock.advance_to(deadline);
            }
        }
    }));
    driver.timer.close(&mut Vec::new());
}

/// The subset of `std::thread` that the limiter uses.
pub(crate) mod thread {
    use std::sync::Arc;

    use loom::sync::{Condvar, Mutex};

    use super::{CURRENT_THREAD, THREAD_COUNT, lock};

    pub(crate) type ThreadId = usize;

    #[derive(Clone)]
    pub(crate) struct Thread {
        id: ThreadId,
        parker: Arc<Parker>,
    }

    #[derive(Default)]
    struct Parker {
        is_unparked: Mutex<bool>,
        condvar: Condvar,
    }

    impl Thread {
        pub(super) fn new() -> Self {
            let id = THREAD_COUNT.get();
            THREAD_COUNT.set(id + 1);
            Self { id, parker: Arc::default() }
        }

        pub(crate) fn id(&self) -> ThreadId {
            self.id
        }

        pub(crate) fn unpark(&self) {
            *lock(&self.parker.is_unparked) = true;
            self.parker.condvar.notify_one();
        }
    }

    pub(crate) fn current() -> Thread {
        CURRENT_THREAD.with(Thread::clone)
    }

    pub(crate) fn park() {
        let parker = current().parker;
        let mut is_unparked = lock(&parker.is_unparked);
        while !*is_unparked {
            is_unparked = parker.condvar.wait(is_unparked).unwrap();
        }
        *is_unparked = false;
    }
}

/// The subset of `thread_local::ThreadLocal` that the limiter uses, with one slot per loom thread.
#[derive(Debug, Default)]
pub(crate) struct ThreadLocal<T>([ThreadSlot<T>; loom::MAX_THREADS]);

#[derive(Debug, Default)]
struct ThreadSlot<T> {
    is_initialized: AtomicBool,
    value: T,
}

impl<T> ThreadLocal<T> {
    pub(crate) fn get(&self) -> Option<&T> {
        let slot = &self.0[thread::current().id()];
        slot.is_initialized.load(Acquire).then_some(&slot.value)
    }

    pub(crate) fn get_or_default(&self) -> &T {
        let slot = &self.0[thread::current().id()];
        slot.is_initialized.store(true, Release);
        &slot.value
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter(|slot| slot.is_initialized.load(Acquire)).map(|slot| &slot.value)
    }
}
