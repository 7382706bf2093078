//! Shares on runtimes that are so loaded that a woken task waits milliseconds to be polled.
//!
//! This is a separate test binary, so that no other test competes for the cores.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::runtime::{Builder, Runtime};
use tokio_shaper::{Limiter, Policy, Rate, Share, Throttled};

fn new_runtime(thread_count: usize) -> Runtime {
    // Poll the timer driver every 3 tasks, which matches the timer latency of a program with short polls.
    Builder::new_multi_thread().worker_threads(thread_count).event_interval(3).enable_time().build().unwrap()
}

/// Runs three writers of `size`-byte buffers, one on each of `runtimes`. Returns the fractions of their
/// combined tokens that went to weights 3 and 1, then the fraction of its own rate that the higher-priority
/// writer got.
fn measure_shares(runtimes: [&Runtime; 3], size: usize) -> [f64; 3] {
    let bandwidth = |rate| Policy::token_bucket(Rate::per_second(rate), rate / 2).initial(0);
    let root = Limiter::new(bandwidth(1_000_000));
    let is_done = Arc::new(AtomicBool::new(false));
    let children = [
        root.child_with(Policy::unlimited(), Share::default().weight(3)),
        root.child(Policy::unlimited()),
        root.child_with(bandwidth(200_000), Share::default().priority(1)),
    ];
    for (runtime, child) in runtimes.iter().zip(&children) {
        let mut socket = Throttled::new(tokio::io::sink()).limit_writes(child.clone());
        let is_done = Arc::clone(&is_done);
        runtime.spawn(async move { while socket.write_all(&vec![0; size]).await.is_ok() {} });
        for _ in 0..3 {
            let is_done = Arc::clone(&is_done);
            runtime.spawn(std::future::poll_fn(move |cx| {
                let start = Instant::now();
                while start.elapsed() < Duration::from_micros(700) {}
                cx.waker().wake_by_ref();
                if is_done.load(Relaxed) { ().into() } else { std::task::Poll::Pending }
            }));
        }
    }
    let start = Instant::now();
    std::thread::sleep(Duration::from_secs(5));
    root.set_policy(Policy::blocked());
    is_done.store(true, Relaxed);
    let [weight_3_tokens, weight_1_tokens, priority_tokens] =
        children.map(|child| child.stats().granted as f64);
    [
        weight_3_tokens / (weight_3_tokens + weight_1_tokens),
        weight_1_tokens / (weight_3_tokens + weight_1_tokens),
        priority_tokens / 200_000.0 / start.elapsed().as_secs_f64(),
    ]
}

#[test]
fn weights_and_priorities_hold_with_millisecond_wake_latency() {
    for size in [100, 65_536] {
        let shared_runtime = new_runtime(2);
        let first_runtime = new_runtime(1);
        let second_runtime = new_runtime(1);
        for runtimes in [[&shared_runtime; 3], [&first_runtime, &second_runtime, &first_runtime]] {
            let fractions = measure_shares(runtimes, size);
            let is_close = fractions
                .iter()
                .zip([0.75, 0.25, 1.0])
                .all(|(fraction, expected)| (fraction - expected).abs() < 0.03);
            assert!(is_close, "buffer size {size}: fractions {fractions:?}");
        }
    }
}

#[test]
fn runtime_with_run_queue_of_20_ms_receives_its_share_beside_idle_runtime() {
    let limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(10)));
    let runtimes = [new_runtime(1), new_runtime(1)];
    for _ in 0..10 {
        runtimes[0].spawn(std::future::poll_fn(|cx| {
            std::thread::sleep(Duration::from_millis(2));
            cx.waker().wake_by_ref();
            std::task::Poll::<()>::Pending
        }));
    }
    let grant_counts = runtimes.each_ref().map(|runtime| {
        let grant_count = Arc::new(AtomicU32::new(0));
        let task_count = Arc::clone(&grant_count);
        let limiter = limiter.clone();
        runtime.spawn(async move {
            loop {
                limiter.acquire(1).await;
                task_count.fetch_add(1, Relaxed);
            }
        });
        grant_count
    });
    std::thread::sleep(Duration::from_secs(10));
    let grant_counts = grant_counts.map(|count| count.load(Relaxed));
    assert!(grant_counts.iter().all(|&count| count >= 45), "{grant_counts:?} of 100 tokens");
}
