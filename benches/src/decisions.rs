//! Measures the cost of one admit or deny decision in a tight loop.

use std::hint::black_box;

use governor::clock::{Clock, DefaultClock};
use governor::{Quota, RateLimiter};
use tokio_shaper::{Limiter, Policy, Rate};

use crate::measure::*;

pub fn run() {
    for (label, thread_count, burst) in [
        ("admit, ample burst", 1, MAX_RATE),
        ("admit, ample burst, 2 threads", 2, MAX_RATE),
        ("admit, burst of 100", 1, 100),
        ("admit, burst of 999", 1, 999),
        ("admit, burst of 999, 2 threads", 2, 999),
    ] {
        let ours = bucket(MAX_RATE, burst);
        let theirs = governor(MAX_RATE, burst);
        compare_times(
            label,
            "governor",
            || time_per_call(thread_count, |_| black_box(&ours).try_acquire(1).is_ok()),
            || time_per_call(thread_count, |_| black_box(&theirs).check().is_ok()),
        );
    }

    let ours = Limiter::new(Policy::leaky_bucket(Rate::per_hour(1)));
    let theirs = RateLimiter::direct(Quota::per_hour(to_nonzero(1)));
    let clock = DefaultClock::default();
    for (label, thread_count) in [("deny", 1), ("deny, 2 threads", 2)] {
        compare_times(
            label,
            "governor",
            || time_per_call(thread_count, |_| black_box(black_box(&ours).try_acquire(1)).is_err()),
            || time_per_call(thread_count, |_| black_box(black_box(&theirs).check()).is_err()),
        );
    }
    compare_times(
        "deny, and read the retry time",
        "governor",
        || {
            time_per_call(1, |_| {
                ours.try_acquire(1).map_err(|denial| black_box(denial.retry_after())).is_err()
            })
        },
        || {
            time_per_call(1, |_| {
                theirs.check().map_err(|denial| black_box(denial.wait_time_from(clock.now()))).is_err()
            })
        },
    );

    for (label, burst) in [("`acquire`, ample burst", MAX_RATE), ("`acquire`, burst of 100", 100)] {
        let ours = bucket(MAX_RATE, burst);
        let theirs = governor(MAX_RATE, burst);
        compare_times(
            label,
            "governor",
            || time_per_step!(ours.acquire(1).await),
            || time_per_step!(theirs.until_ready().await),
        );
    }
}
