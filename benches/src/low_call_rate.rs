//! Measures calls at the rate of a typical application, at which no single limiter is called in a tight loop.

use std::hint::black_box;
use std::time::{Duration, Instant};

use governor::{Quota, RateLimiter};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use crate::adapters::NullIo;
use crate::measure::*;

const LIMITER_COUNT: usize = 2_048;

fn build_many<T>(make: impl Fn() -> T) -> Vec<T> {
    (0..LIMITER_COUNT).map(|_| make()).collect()
}

/// Maps `call` to a pseudorandom limiter index, which a hardware prefetcher cannot predict.
fn limiter_index(call: usize) -> usize {
    let mixed = (call as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as usize % LIMITER_COUNT
}

fn time_writes(mut sockets: Vec<impl AsyncWrite + Unpin>) -> f64 {
    let mut call = 0;
    time_per_step!({
        call += 1;
        assert_eq!(sockets[limiter_index(call)].write(&[0; 64]).await.unwrap(), 64)
    })
}

/// Returns the mean nanoseconds of a call made 100 µs after the previous one, minus the timing overhead. The
/// slowest 1% of the samples are interrupts, and are discarded.
pub fn time_spaced_calls(call: impl Fn() -> bool) -> f64 {
    let mean = |call: &dyn Fn() -> bool| {
        let mut times = Vec::from_iter((0..2_000).map(|_| {
            let pause = Instant::now();
            while pause.elapsed() < Duration::from_micros(100) {}
            let start = Instant::now();
            assert!(black_box(call)());
            start.elapsed().as_nanos() as f64
        }));
        times.sort_by(f64::total_cmp);
        times[..1_980].iter().sum::<f64>() / 1_980.0
    };
    mean(&call) - mean(&|| true)
}

pub fn run() {
    // A server shares its limiters between tasks, so governor's are behind an `Arc`, as ours are internally.
    let ours = build_many(|| bucket(1_000_000, 1_000));
    let theirs = build_many(|| std::sync::Arc::new(governor(1_000_000, 1_000)));
    compare_times(
        "admit, spread over 2,048 limiters",
        "governor",
        || time_per_call(1, |call| ours[limiter_index(call)].try_acquire(1).is_ok()),
        || time_per_call(1, |call| theirs[limiter_index(call)].check().is_ok()),
    );

    let ours = build_many(|| Limiter::new(Policy::leaky_bucket(Rate::per_hour(1)).initial(0)));
    let theirs = build_many(|| std::sync::Arc::new(RateLimiter::direct(Quota::per_hour(to_nonzero(1)))));
    assert!(theirs.iter().all(|limiter| limiter.check().is_ok()));
    compare_times(
        "deny, spread over 2,048 limiters",
        "governor",
        || time_per_call(1, |call| black_box(ours[limiter_index(call)].try_acquire(1)).is_err()),
        || time_per_call(1, |call| black_box(theirs[limiter_index(call)].check()).is_err()),
    );

    let build_limiter = || Limiter::new(Policy::bandwidth(Rate::per_second(100_000_000)));
    compare_times(
        "a 64-byte write, spread over 2,048 limiters",
        "async-speed-limit",
        || time_writes(build_many(|| Throttled::new(NullIo(0)).limit_writes(build_limiter()))),
        || time_writes(build_many(|| <async_speed_limit::Limiter>::new(1e8).limit(NullIo(0)))),
    );

    let root = bucket(100_000, 100);
    let theirs = [(); 2].map(|()| governor(100_000, 100));
    let child = bucket(100_000, 100).child(root.policy());
    compare_times(
        "one call every 100 µs",
        "governor",
        || time_spaced_calls(|| root.try_acquire(1).is_ok()),
        || time_spaced_calls(|| theirs[0].check().is_ok()),
    );
    compare_times(
        "the same on a child",
        "governor, two checks",
        || time_spaced_calls(|| child.try_acquire(1).is_ok()),
        || time_spaced_calls(|| theirs.iter().all(|limiter| limiter.check().is_ok())),
    );
}
