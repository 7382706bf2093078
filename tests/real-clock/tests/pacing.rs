//! The high-resolution timer, and the share of a blocking thread. This is a separate test binary, so that no
//! other test competes for the cores.

use std::io::Write;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::runtime::{Builder, Runtime};
use tokio_shaper::{Limiter, Policy, Throttled, blocking};

/// Builds a runtime with a time driver and no I/O driver.
fn new_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().build().unwrap()
}

/// Returns the median interval between consecutive grants to `task_count` concurrent tasks.
fn measure_median_gap(limiter: &Limiter, task_count: usize) -> Duration {
    let record_grant_times = |limiter: Limiter| async move {
        let mut times = Vec::new();
        for _ in 0..2_000 / task_count {
            limiter.acquire(1).await;
            times.push(Instant::now());
        }
        times
    };
    let run_tasks = async {
        tokio::task::JoinSet::from_iter(vec![limiter.clone(); task_count].into_iter().map(record_grant_times))
            .join_all()
            .await
    };
    let mut times = new_runtime().block_on(run_tasks).concat();
    times.sort();
    let mut gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
    gaps.sort();
    gaps[gaps.len() / 2]
}

fn assert_short_slack_gives_sub_millisecond_spacing() {
    let new_limiter = || Limiter::new("4000/s,leaky-bucket,slack=1ms".parse().unwrap());
    for (limiter, task_count) in
        [(new_limiter(), 1), (new_limiter(), 20), (new_limiter().child(Policy::unlimited()), 1)]
    {
        let gap = measure_median_gap(&limiter, task_count);
        assert!((150..350).contains(&gap.as_micros()), "median gap {gap:?} with {task_count} tasks");
    }
    assert!(measure_median_gap(&Limiter::new("4000/s,leaky-bucket".parse().unwrap()), 1).as_micros() < 150);
}

fn assert_thread_share_equals_connection_share() {
    let limiter = Limiter::new("2MB/s,initial=0".parse().unwrap());
    let threads = [100, 65_536].map(|size| {
        let mut file = blocking::Throttled::new(Vec::new()).limit_writes(limiter.clone());
        std::thread::spawn(move || {
            let start = Instant::now();
            while start.elapsed() < Duration::from_secs(3) {
                _ = file.write(&vec![0; size]).unwrap();
            }
            file.into_inner().len()
        })
    });
    let mut socket = Throttled::new(Vec::new()).limit_writes(limiter);
    new_runtime().block_on(async {
        let writes = async { while socket.write_all(&[0; 8_192]).await.is_ok() {} };
        tokio::time::timeout(Duration::from_secs(3), writes).await.unwrap_err();
    });
    let connection_bytes = socket.into_inner().len();
    let thread_bytes = threads.map(|thread| thread.join().unwrap());
    assert!(
        thread_bytes.iter().all(|&bytes| bytes.abs_diff(connection_bytes) < connection_bytes / 8),
        "threads wrote {thread_bytes:?} bytes, the connection wrote {connection_bytes}"
    );
}

#[test]
fn grants_are_evenly_spaced_and_threads_get_equal_shares() {
    assert_short_slack_gives_sub_millisecond_spacing();
    assert_thread_share_equals_connection_share();
}
