//! Measures trees of limiters: a deep path, and many children of one parent.

use std::hint::black_box;

use tokio_shaper::{Policy, Rate};

use crate::measure::*;
use crate::waiters::{RATE, acquire_one, compare_waiter_runs, measure_waiters};

pub fn run() {
    let level = || Policy::token_bucket(Rate::per_second(MAX_RATE), 1_000);
    let leaf = bucket(MAX_RATE, 1_000).child(level()).child(level());
    let theirs = [(); 3].map(|()| governor(MAX_RATE, 1_000));
    compare_times(
        "admit, three levels deep",
        "governor, three checks",
        || time_per_call(1, |_| black_box(&leaf).try_acquire(1).is_ok()),
        || time_per_call(1, |_| black_box(&theirs).iter().all(|level| level.check().is_ok())),
    );

    let measure_children = |count| {
        let root = bucket(RATE, 1_000);
        measure_waiters(1, (0..count).map(|_| root.child(Policy::unlimited())), acquire_one)
    };
    compare_waiter_runs(
        "CPU per grant, 10,000 busy children",
        "ours, 100 children",
        || measure_children(10_000),
        || measure_children(100),
    );
}
