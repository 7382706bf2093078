//! Functions that time two implementations alternately and print rows of the results table.

use std::num::NonZeroU32;
use std::sync::Barrier;
use std::time::Instant;

use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use tokio::runtime::{Builder, Runtime};
use tokio_shaper::{Limiter, Policy, Rate};

/// The maximum rate that governor can represent, in tokens per second: one token per nanosecond.
pub const MAX_RATE: u64 = 1_000_000_000;

pub fn bucket(rate: u64, burst: u64) -> Limiter {
    Limiter::new(Policy::token_bucket(Rate::per_second(rate), burst))
}

pub fn to_nonzero(value: u64) -> NonZeroU32 {
    NonZeroU32::new(value.try_into().unwrap()).unwrap()
}

pub fn quota(rate: u64, burst: u64) -> Quota {
    Quota::per_second(to_nonzero(rate)).allow_burst(to_nonzero(burst))
}

pub fn governor(rate: u64, burst: u64) -> DefaultDirectRateLimiter {
    RateLimiter::direct(quota(rate, burst))
}

pub fn runtime(thread_count: usize) -> Runtime {
    match thread_count {
        1 => Builder::new_current_thread().enable_all().build().unwrap(),
        _ => Builder::new_multi_thread().worker_threads(thread_count).enable_all().build().unwrap(),
    }
}

pub fn row(label: &str, ours: &str, peer: &str, theirs: &str, ratio: &str) {
    println!("| {label} | {ours} | {peer} | {theirs} | {ratio} |");
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Runs `ours` and `theirs` alternately, `round_count` times each, and returns the median of each.
pub fn run_alternately(
    round_count: usize,
    mut ours: impl FnMut() -> f64,
    mut theirs: impl FnMut() -> f64,
) -> (f64, f64) {
    let (ours, theirs) = (0..round_count).map(|_| (ours(), theirs())).unzip();
    (median(ours), median(theirs))
}

/// Prints a row that compares the medians of nine runs of `ours` and `theirs`, which return nanoseconds.
pub fn compare_times(label: &str, peer: &str, ours: impl FnMut() -> f64, theirs: impl FnMut() -> f64) {
    let (ours, theirs) = run_alternately(9, ours, theirs);
    row(label, &format!("{ours:.1} ns"), peer, &format!("{theirs:.1} ns"), &format!("{:.2}x", theirs / ours));
}

/// Returns the nanoseconds per call, as the mean over `thread_count` concurrent threads. Panics unless `call`
/// returns `true` for at least 99.9% of the calls.
pub fn time_per_call(thread_count: usize, call: impl Fn(usize) -> bool + Sync) -> f64 {
    const CALL_COUNT: usize = 2_000_000;
    let barrier = Barrier::new(thread_count);
    let time_thread = |thread: usize| {
        barrier.wait();
        let start = Instant::now();
        let success_count =
            (thread * CALL_COUNT..(thread + 1) * CALL_COUNT).filter(|&index| call(index)).count();
        let nanos_per_call = start.elapsed().as_nanos() as f64 / CALL_COUNT as f64;
        assert!(
            success_count >= CALL_COUNT - CALL_COUNT / 1_000,
            "only {success_count} of {CALL_COUNT} calls returned `true`"
        );
        nanos_per_call
    };
    std::thread::scope(|scope| {
        let handles: Vec<_> =
            (0..thread_count).map(|thread| scope.spawn(move || time_thread(thread))).collect();
        handles.into_iter().map(|thread| thread.join().unwrap()).sum::<f64>() / thread_count as f64
    })
}

/// Evaluates to the nanoseconds that `$step` takes in an async task. It is a macro because an async closure
/// would add the cost of its future.
macro_rules! time_per_step {
    ($step:expr) => {
        runtime(1).block_on(async {
            const STEP_COUNT: usize = 2_000_000;
            let start = std::time::Instant::now();
            for _ in 0..STEP_COUNT {
                $step;
            }
            start.elapsed().as_nanos() as f64 / STEP_COUNT as f64
        })
    };
}
pub(crate) use time_per_step;

/// Returns Jain's fairness index: 1 if all `n` amounts are equal, and 1/`n` if only one is nonzero.
pub fn jain_index(amounts: &[f64]) -> f64 {
    amounts.iter().sum::<f64>().powi(2)
        / (amounts.len() as f64 * amounts.iter().map(|amount| amount * amount).sum::<f64>())
}
