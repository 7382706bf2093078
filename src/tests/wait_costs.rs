//! How many wakes and lock acquisitions a wait costs, in each topology.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, sink};
use tokio::time::sleep;

use crate::sys::LOCK_COUNT;
use crate::{Limiter, Policy, Rate, Throttled};

const BUFFER_SIZE: usize = 2_000;

#[derive(Default)]
struct Counters {
    call_count: AtomicU64,
    poll_count: AtomicU64,
}

/// The totals of one second.
#[derive(Debug)]
struct Costs {
    call_count: u64,
    wake_count: u64,
    lock_count: u64,
}

fn bandwidth(rate: u64) -> Policy {
    Policy::bandwidth(Rate::per_second(rate))
}

async fn write_forever(limiter: Limiter, counters: Arc<Counters>) {
    let mut socket = Throttled::new(sink()).limit_writes(limiter);
    while socket.write_all(&[0; BUFFER_SIZE]).await.is_ok() {
        counters.call_count.fetch_add(1, Relaxed);
    }
}

async fn acquire_forever(limiter: Limiter, counters: Arc<Counters>) {
    loop {
        limiter.acquire(1).await;
        counters.call_count.fetch_add(1, Relaxed);
    }
}

/// Runs `run_task` on each of `limiters`, and counts the costs of the second that follows a warm-up.
async fn measure_costs<F: Future<Output = ()> + Send + 'static>(
    limiters: impl Iterator<Item = Limiter>,
    run_task: fn(Limiter, Arc<Counters>) -> F,
) -> Costs {
    let counters = Arc::<Counters>::default();
    for limiter in limiters {
        let task = run_task(limiter, Arc::clone(&counters));
        let counters = Arc::clone(&counters);
        tokio::spawn(async move {
            let mut task = pin!(task);
            poll_fn(|cx| {
                counters.poll_count.fetch_add(1, Relaxed);
                task.as_mut().poll(cx)
            })
            .await
        });
    }
    sleep(Duration::from_millis(1_001)).await;
    counters.call_count.store(0, Relaxed);
    counters.poll_count.store(0, Relaxed);
    LOCK_COUNT.set(0);
    sleep(Duration::from_secs(1)).await;
    Costs {
        call_count: counters.call_count.load(Relaxed),
        wake_count: counters.poll_count.load(Relaxed),
        lock_count: LOCK_COUNT.get() as u64,
    }
}

#[track_caller]
fn assert_costs(costs: Costs, expected_call_count: u64, max_wakes_per_call: f64, max_locks_per_call: f64) {
    let call_count = costs.call_count as f64;
    assert!(costs.call_count.abs_diff(expected_call_count) <= expected_call_count / 100, "{costs:?}");
    assert!(costs.wake_count as f64 <= max_wakes_per_call * call_count, "{costs:?}");
    assert!(costs.lock_count as f64 <= max_locks_per_call * call_count, "{costs:?}");
}

#[tokio::test(start_paused = true)]
async fn writers_on_saturated_limiter_wake_once_per_quantum() {
    let limiter = Limiter::new(bandwidth(400_000_000));
    let costs = measure_costs(std::iter::repeat_n(limiter, 400), write_forever).await;
    assert_costs(costs, 200_000, 0.05, 1.1);
}

#[tokio::test(start_paused = true)]
async fn writers_on_slow_saturated_limiter_are_woken_in_batches() {
    for (rate, writer_count) in [(1_000_000, 100), (10_000_000, 4), (10_000_000, 100)] {
        let limiter = Limiter::new(bandwidth(rate));
        let tasks = Vec::from_iter(
            (0..writer_count).map(|_| tokio::spawn(write_forever(limiter.clone(), Arc::default()))),
        );
        sleep(Duration::from_secs(1)).await;
        let initial_tokens = limiter.stats().granted;
        let mut samples = Vec::new();
        for _ in 0..1_000 {
            sleep(Duration::from_millis(1)).await;
            samples.push(limiter.stats().granted - initial_tokens);
        }
        samples.dedup();
        assert!(samples.len() <= 260, "{writer_count} writers at {rate} B/s ran on {} ticks", samples.len());
        assert!(samples.last().unwrap().abs_diff(rate) <= rate / 100, "{:?} at {rate} B/s", samples.last());
        tasks.iter().for_each(|task| task.abort());
    }
}

#[tokio::test(start_paused = true)]
async fn writers_on_children_lock_once_per_write_and_once_per_wait() {
    let parent = Limiter::new(bandwidth(1_000_000_000));
    let costs = measure_costs((0..400).map(|_| parent.child(bandwidth(100_000))), write_forever).await;
    assert_costs(costs, 20_000, 0.51, 1.55);
}

#[tokio::test(start_paused = true)]
async fn timer_wakes_sole_writer_without_locking_limiter() {
    let costs = measure_costs((0..400).map(|_| Limiter::new(bandwidth(100_000))), write_forever).await;
    // Each wait locks the limiter and the timer.
    assert_costs(costs, 20_000, 0.51, 2.05);
}

#[tokio::test(start_paused = true)]
async fn sole_acquire_takes_one_wake_and_three_locks() {
    let limiters = (0..400).map(|_| Limiter::new(Policy::leaky_bucket(Rate::per_second(25))));
    assert_costs(measure_costs(limiters, acquire_forever).await, 10_000, 1.0, 3.05);
}

#[tokio::test(start_paused = true)]
async fn queued_acquire_takes_one_wake_and_two_locks() {
    let limiter = Limiter::new(Policy::token_bucket(Rate::per_second(100_000), 1_000));
    let costs = measure_costs(std::iter::repeat_n(limiter, 2_000), acquire_forever).await;
    assert_costs(costs, 100_000, 1.0, 2.05);
}

#[tokio::test(start_paused = true)]
async fn backlogged_sole_reader_wakes_as_rarely_as_writer() {
    async fn read_forever(limiter: Limiter, counters: Arc<Counters>) {
        let mut socket = Throttled::new(tokio::io::repeat(0)).limit_reads(limiter);
        while socket.read_exact(&mut [0; BUFFER_SIZE]).await.is_ok() {
            counters.call_count.fetch_add(1, Relaxed);
        }
    }
    let costs = measure_costs((0..400).map(|_| Limiter::new(bandwidth(100_000))), read_forever).await;
    assert_costs(costs, 20_000, 0.51, 2.05);
}
