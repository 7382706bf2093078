//! Measures the CPU cost and the fairness of many waiters on one limiter.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::sleep;
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use crate::measure::*;

pub const RATE: u64 = 100_000;

#[derive(Clone, Copy)]
pub struct GrantCost {
    /// CPU nanoseconds per grant.
    cpu_nanos: f64,
    /// The fraction of [`RATE`] that was granted.
    rate_fraction: f64,
}

/// Spawns a task for each of `callers` that awaits `call` in a loop, and measures the grants for 2 s.
pub fn measure_waiters<C, F>(
    thread_count: usize,
    callers: impl Iterator<Item = C>,
    call: fn(C) -> F,
) -> GrantCost
where
    C: Send + 'static,
    F: Future<Output = C> + Send + 'static,
{
    let grants = Arc::new(AtomicU64::new(0));
    runtime(thread_count).block_on(async {
        for mut caller in callers {
            let grants = Arc::clone(&grants);
            tokio::spawn(async move {
                loop {
                    caller = call(caller).await;
                    grants.fetch_add(1, Relaxed);
                }
            });
        }
        sleep(Duration::from_millis(1_200)).await;
        let cpu = ProcessTime::now();
        let start = Instant::now();
        let before = grants.load(Relaxed);
        sleep(Duration::from_secs(2)).await;
        let granted = (grants.load(Relaxed) - before) as f64;
        GrantCost {
            cpu_nanos: cpu.elapsed().as_nanos() as f64 / granted,
            rate_fraction: granted / start.elapsed().as_secs_f64() / RATE as f64,
        }
    })
}

pub async fn acquire_one(limiter: Limiter) -> Limiter {
    limiter.acquire(1).await;
    limiter
}

/// Prints a row that compares `ours` with `theirs`, each as the median of three runs by CPU cost.
pub fn compare_waiter_runs(
    label: &str,
    peer: &str,
    ours: impl Fn() -> GrantCost,
    theirs: impl Fn() -> GrantCost,
) {
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..3).map(|_| (ours(), theirs())).unzip();
    let [ours, theirs] = [ours, theirs].map(|mut runs| {
        runs.sort_by(|a, b| a.cpu_nanos.total_cmp(&b.cpu_nanos));
        runs[1]
    });
    let format_cost = |cost: GrantCost| {
        format!("{:.0} ns, at {:.1}% of the rate", cost.cpu_nanos, cost.rate_fraction * 100.0)
    };
    row(
        label,
        &format_cost(ours),
        peer,
        &format_cost(theirs),
        &format!("{:.2}x", theirs.cpu_nanos / ours.cpu_nanos),
    );
}

/// Runs 1,000 writers that share 1 MB/s. Formats Jain's index over 5 s, and the maximum ratio of the bytes
/// written to the policy's bound. The index excludes the first second, in which the initial burst is
/// consumed.
fn measure_writers<W: AsyncWrite + Unpin + Send + 'static>(open: impl Fn() -> W) -> String {
    let counts: Arc<Vec<_>> = Arc::new((0..1_000).map(|_| AtomicU64::new(0)).collect());
    let load_counts = || counts.iter().map(|count| count.load(Relaxed) as f64).collect::<Vec<_>>();
    runtime(2).block_on(async {
        let start = Instant::now();
        for index in 0..counts.len() {
            let mut socket = open();
            let counts = Arc::clone(&counts);
            tokio::spawn(async move {
                let buffer = vec![0; 256 << (index % 5 * 2)];
                loop {
                    counts[index].fetch_add(socket.write(&buffer).await.unwrap() as u64, Relaxed);
                }
            });
        }
        let mut first = Vec::new();
        let mut max_bound_ratio = 0.0f64;
        for tick in 1..=120 {
            sleep(Duration::from_millis(50)).await;
            let written: f64 = load_counts().iter().sum();
            max_bound_ratio =
                max_bound_ratio.max(written / (100_000.0 + 1e6 * (start.elapsed().as_secs_f64() + 0.01)));
            if tick == 20 {
                first = load_counts();
            }
        }
        let shares: Vec<_> = load_counts().iter().zip(first).map(|(last, first)| last - first).collect();
        format!("index {:.3}, {max_bound_ratio:.3} of the bound", jain_index(&shares))
    })
}

pub fn run() {
    for (name, waiter_count, thread_count) in [
        ("10,000 waiters", 10_000, 1),
        ("100,000 waiters", 100_000, 1),
        ("10,000 waiters, 2 threads", 10_000, 2),
        ("100,000 waiters, 2 threads", 100_000, 2),
    ] {
        compare_waiter_runs(
            &format!("CPU per grant, {name}"),
            "throttle-net",
            || {
                measure_waiters(
                    thread_count,
                    std::iter::repeat_n(bucket(RATE, 1_000), waiter_count),
                    acquire_one,
                )
            },
            || {
                let throttle = throttle_net::Throttle::builder().per_second(RATE as u32).burst(1_000).build();
                measure_waiters(
                    thread_count,
                    std::iter::repeat_n(Arc::new(throttle), waiter_count),
                    |throttle| async move {
                        throttle.acquire().await.unwrap();
                        throttle
                    },
                )
            },
        );
    }

    let ours = Limiter::new(Policy::bandwidth(Rate::per_second(1_000_000)));
    let ours = measure_writers(|| Throttled::new(tokio::io::sink()).limit_writes(ours.clone()));
    let theirs = <async_speed_limit::Limiter>::new(1e6);
    let theirs = measure_writers(|| theirs.clone().limit(tokio::io::sink()));
    row("1,000 writers of 256 B to 64 KiB on 1 MB/s", &ours, "async-speed-limit", &theirs, "");
}
