//! The background task that applies a document's timetable to a limiter.

use std::ops::ControlFlow;
use std::sync::{Arc, Mutex, OnceLock};

use tokio::runtime::{Builder, Handle};

use crate::adaptive::{TimetableController, run_timetable_loop};
use crate::limiter::Limiter;
pub(super) use crate::policy::Timetable;
use crate::sys::lock;

/// A handle to the task that updates a timetable's cap on a limiter. If it is dropped, the task continues for as long
/// as the limiter is in use.
pub(super) struct TimetableTask {
    /// `None` once the task has been stopped.
    controller: Arc<Mutex<Option<TimetableController>>>,
}

impl TimetableTask {
    /// Caps `limiter`, and spawns the task that updates the cap on the current runtime, if there is one.
    pub(super) fn start(timetable: &Timetable, limiter: &Limiter) -> Self {
        let controller =
            Arc::new(Mutex::new(Some(TimetableController::new(timetable.clone(), limiter.clone()))));
        let task_controller = Arc::clone(&controller);
        let update_loop = run_timetable_loop(move || {
            lock(&task_controller).as_mut().map_or(ControlFlow::Break(()), TimetableController::update_cap)
        });
        match Handle::try_current() {
            Ok(runtime) => _ = runtime.spawn(update_loop),
            Err(_) => _ = fallback_runtime().spawn(update_loop),
        }
        Self { controller }
    }

    /// Removes the cap immediately. The task exits at its next update.
    pub(super) fn stop(self) {
        *lock(&self.controller) = None;
    }
}

/// Returns the single-threaded runtime for documents that are applied outside a runtime. It starts on first use.
fn fallback_runtime() -> &'static Handle {
    static RUNTIME: OnceLock<Handle> = OnceLock::new();
    RUNTIME.get_or_init(|| {
        let runtime = Builder::new_current_thread()
            .enable_time()
            .build()
            .expect("building a runtime without an I/O driver cannot fail");
        let handle = runtime.handle().clone();
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        handle
    })
}
