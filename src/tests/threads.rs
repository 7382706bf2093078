//! Running part of a test on a second thread.

/// Runs `work` on a new thread that reads the current runtime's clock, and waits for its result.
pub(super) fn run_on_other_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let runtime = tokio::runtime::Handle::current();
    std::thread::scope(|scope| {
        let thread = scope.spawn(|| {
            let _runtime_guard = runtime.enter();
            work()
        });
        thread.join().unwrap()
    })
}
