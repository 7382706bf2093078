//! Constructors, load generators and assertions for tests that run in paused time.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

pub const KIB: u64 = 1024;
pub const MB: u64 = 1_000_000;

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// Returns the seeds for a randomized test: the range in the `SEEDS` environment variable, such as `7..8`, or
/// else `0..default_count`.
pub fn seed_range(default_count: u64) -> std::ops::Range<u64> {
    let Ok(seeds) = std::env::var("SEEDS") else { return 0..default_count };
    let (start, end) = seeds.split_once("..").expect("`SEEDS` must be a range, such as 7..8");
    start.parse().unwrap()..end.parse().unwrap()
}

pub fn bucket_policy(rate: u64, burst: u64) -> Policy {
    Policy::token_bucket(Rate::per_second(rate), burst)
}

pub fn new_bucket(rate: u64, burst: u64) -> Limiter {
    Limiter::new(bucket_policy(rate, burst))
}

pub fn new_drained_bucket(rate: u64, burst: u64) -> Limiter {
    Limiter::new(bucket_policy(rate, burst).initial(0))
}

/// Returns a fixed window, a window of 4 segments, a sliding window and a sliding log, each at `rate`.
pub fn window_policies(rate: Rate) -> [Policy; 4] {
    [
        Policy::fixed_window(rate),
        Policy::segmented_window(rate, 4),
        Policy::sliding_window(rate),
        Policy::sliding_log(rate),
    ]
}

/// Returns a token bucket whose burst is one period of `rate`, a leaky bucket, and the `window_policies`.
pub fn algorithm_policies(rate: Rate) -> Vec<Policy> {
    [Policy::token_bucket(rate, rate.amount()), Policy::leaky_bucket(rate)]
        .into_iter()
        .chain(window_policies(rate))
        .collect()
}

/// Requests one token `attempt_count` times, and returns the number of grants.
pub fn count_grants(limiter: &Limiter, attempt_count: usize) -> usize {
    (0..attempt_count).filter(|_| limiter.try_acquire(1).is_ok()).count()
}

pub async fn measure_duration(operation: impl Future) -> Duration {
    let start = Instant::now();
    operation.await;
    start.elapsed()
}

/// Spawns a task that acquires `tokens` and returns its wait duration. The task is queued when this returns.
pub async fn spawn_waiter(limiter: &Limiter, tokens: u64) -> JoinHandle<Duration> {
    let limiter = limiter.clone();
    let task = tokio::spawn(async move { measure_duration(limiter.acquire(tokens)).await });
    tokio::task::yield_now().await;
    task
}

/// Spawns a task that writes buffers of `buffer_size` bytes indefinitely, and returns the timeline of its
/// writes.
pub fn spawn_writer(limiter: &Limiter, buffer_size: u64) -> Timeline {
    let timeline = Timeline::new();
    let mut socket = Throttled::new(timeline.watch(Mock::new())).limit_writes(limiter.clone());
    tokio::spawn(async move {
        let buffer = vec![0; buffer_size as usize];
        while socket.write_all(&buffer).await.is_ok() {}
    });
    timeline
}

/// Spawns `task_count` tasks that each acquire `tokens` in a loop, and returns the timeline of their grants.
pub fn spawn_acquire_loops(limiter: &Limiter, task_count: usize, tokens: u64) -> Timeline {
    let timeline = Timeline::new();
    for _ in 0..task_count {
        let limiter = limiter.clone();
        let timeline = timeline.clone();
        tokio::spawn(async move {
            loop {
                limiter.acquire(tokens).await;
                timeline.record(tokens);
            }
        });
    }
    timeline
}

/// Returns the time of each event of `timeline`, in milliseconds.
pub fn event_times_ms(timeline: &Timeline) -> Vec<u128> {
    timeline.events().iter().map(|event| event.at.as_millis()).collect()
}

/// Returns `len` pseudorandom bytes, seeded by `len`, so that a comparison detects loss or reordering.
pub fn random_bytes(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

#[track_caller]
pub fn assert_duration_near(actual: Duration, expected_ms: u64, tolerance_ms: u64) {
    assert!(
        actual.abs_diff(ms(expected_ms)) <= ms(tolerance_ms),
        "expected {expected_ms} ms with a tolerance of {tolerance_ms} ms, got {actual:?}"
    );
}

/// Returns the panic message of `operation`. Panics if `operation` does not panic.
#[track_caller]
pub fn catch_panic_message<R>(operation: impl FnOnce() -> R) -> String {
    let payload = std::panic::catch_unwind(std::panic::AssertUnwindSafe(operation))
        .err()
        .expect("expected `operation` to panic");
    let text = payload.downcast_ref::<&str>().map(|text| text.to_string());
    text.or_else(|| payload.downcast_ref::<String>().cloned()).unwrap()
}

/// Asserts that a loop over `call`, which must complete without waiting, yields to other tasks.
pub async fn assert_loop_yields<T>(mut call: impl AsyncFnMut() -> T) {
    let other_task = tokio::spawn(async {});
    for _ in 0..300 {
        call().await;
    }
    assert!(other_task.is_finished(), "the loop did not yield in 300 iterations");
}

pub fn parse_limiter(policy: &str) -> Limiter {
    Limiter::new(policy.parse().unwrap())
}

/// Sets the wall clock to a time such as `2027-01-04T23:00Z`.
pub fn set_wall_clock(timestamp: &str) {
    tokio_shaper::test::set_wall_clock(parse_system_time(timestamp));
}

pub fn parse_system_time(text: &str) -> std::time::SystemTime {
    text.parse::<jiff::Timestamp>().unwrap().try_into().unwrap()
}
