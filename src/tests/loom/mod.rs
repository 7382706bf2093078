//! Concurrency models. They compile the limiter's source a second time with loom's threads and atomics, and explore
//! every interleaving.
//!
//! The default bound of two preemptions per execution keeps the run time to seconds. `LOOM_MAX_PREEMPTIONS` overrides it.

#[path = "../../queue/fair/mod.rs"]
#[expect(dead_code, reason = "the models use only part of this second copy")]
#[allow(unused_imports, unreachable_pub, clippy::duplicate_mod)]
mod fair;
mod fair_queue;
#[path = "../../limiter/mod.rs"]
#[expect(dead_code, reason = "the models use only part of this second copy")]
#[allow(unused_imports, unreachable_pub, clippy::duplicate_mod)]
mod limiter;
mod lock_free;
mod sys;
mod waiting;

use self::limiter::Limiter;

/// Like `loom::model`, with the bounds set and with `sys` reset for each execution.
fn model(run_execution: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(2));
    builder.max_branches = 10_000;
    builder.check(move || {
        sys::start_execution();
        run_execution();
        sys::finish_execution();
    });
}

fn create_limiter(policy: &str) -> Limiter {
    Limiter::new(policy.parse().unwrap())
}

/// Runs `work` on a new thread, with a clone of `limiter`.
fn spawn_with_limiter<T: Send + 'static>(
    limiter: &Limiter,
    work: impl FnOnce(Limiter) -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let limiter = limiter.clone();
    sys::spawn_thread(move || work(limiter))
}
