//! Limiters that several threads and runtimes share.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio::runtime::Builder;
use tokio_shaper::{Keyed, Limiter, Policy, Rate, Throttled};

pub(crate) fn new_bucket(rate: u64, burst: u64) -> Limiter {
    Limiter::new(Policy::token_bucket(Rate::per_second(rate), burst))
}

/// Runs `work` on `thread_count` threads, passing each its index, and returns the sum of the results.
pub(crate) fn sum_over_threads(thread_count: usize, work: impl Fn(usize) -> u64 + Sync) -> u64 {
    thread::scope(|scope| {
        let work = &work;
        let handles: Vec<_> = (0..thread_count).map(|index| scope.spawn(move || work(index))).collect();
        handles.into_iter().map(|handle| handle.join().unwrap()).sum()
    })
}

#[track_caller]
pub(crate) fn assert_within_limit(granted_tokens: u64, rate: u64, burst: u64, start: Instant) {
    let bound = burst as f64 + rate as f64 * (start.elapsed().as_secs_f64() + 0.01);
    assert!(granted_tokens as f64 <= bound, "granted {granted_tokens} tokens, expected at most {bound}");
}

#[test]
fn fast_paths_are_enabled() {
    let limiter = Limiter::new(Policy::unlimited());
    let allocations =
        allocation_counter::measure(|| (0..5_000_000).for_each(|_| limiter.try_acquire(1).unwrap()));
    assert!(allocations.bytes_current > 0, "no thread-local token cache was allocated");
}

#[test]
fn concurrent_grants_stay_within_limit_and_match_stats() {
    for (rate, burst) in
        [(0, 1_000_000), (1_000, 10), (5_000_000, 500), (1_000_000, 5_000_000), (1 << 40, 1 << 30)]
    {
        let start = Instant::now();
        let limiter = new_bucket(rate, burst);
        let mut granted_tokens = 0;
        // Each round starts new threads, which reuse the token cache slots of the exited ones.
        for _ in 0..4 {
            granted_tokens += sum_over_threads(4, |_| {
                (0..500_000).filter(|_| limiter.try_acquire(1).is_ok()).count() as u64
            });
            assert_within_limit(granted_tokens, rate, burst, start);
        }
        let stats = limiter.stats();
        assert_eq!(stats.granted, granted_tokens);
        assert_eq!(stats.refusals(), 8_000_000 - granted_tokens);
        assert!(granted_tokens >= (burst - burst / 256).min(8_000_000));
    }
}

#[test]
fn no_grant_after_set_policy_blocked_returns() {
    for _ in 0..20 {
        let limiter = new_bucket(1 << 40, 1 << 30);
        let is_blocked = AtomicBool::new(false);
        let late_grant_count = sum_over_threads(3, |index| {
            if index == 0 {
                thread::sleep(Duration::from_millis(10));
                limiter.set_policy(Policy::blocked());
                is_blocked.store(true, SeqCst);
            }
            while !is_blocked.load(SeqCst) {
                let _ = limiter.try_acquire(1);
            }
            limiter.try_acquire(1).is_ok().into()
        });
        assert_eq!(late_grant_count, 0);
    }
}

#[test]
fn retry_after_reported_delay_succeeds() {
    let limiter = new_bucket(200, 1);
    for _ in 0..40 {
        let denied =
            (0..5_000).fold(None, |last_denial, _| limiter.try_acquire(1).err().or(last_denial)).unwrap();
        thread::sleep(denied.retry_after().unwrap() + Duration::from_millis(5));
        limiter.try_acquire(1).unwrap();
        if let Err(denied) = limiter.try_acquire(1) {
            thread::sleep(denied.retry_after().unwrap());
            limiter.try_acquire(1).unwrap();
        }
    }
}

#[test]
fn runtime_shutdown_leaves_no_stuck_waiters() {
    let start = Instant::now();
    let limiter = new_bucket(200_000, 1_000);
    let granted_tokens = AtomicU64::new(0);
    sum_over_threads(3, |_| {
        for _ in 0..10 {
            Builder::new_multi_thread().worker_threads(2).enable_time().build().unwrap().block_on(async {
                let mut tasks = tokio::task::JoinSet::new();
                for task_index in 0..20 {
                    let limiter = limiter.clone();
                    tasks.spawn(async move {
                        let mut socket = Throttled::new(tokio::io::sink()).limit_writes(limiter.clone());
                        let _ =
                            tokio::time::timeout(Duration::from_millis(1), limiter.acquire(u64::MAX)).await;
                        socket.write_all(&[0; 300]).await.unwrap();
                        limiter.acquire(task_index * 10).await;
                        300 + task_index * 10
                    });
                }
                let task_tokens =
                    tokio::time::timeout(Duration::from_secs(60), tasks.join_all()).await.unwrap();
                granted_tokens.fetch_add(task_tokens.iter().sum(), SeqCst);
                // This task is still waiting when its runtime shuts down.
                let limiter = limiter.clone();
                tokio::spawn(async move { limiter.acquire(u64::MAX).await });
            });
        }
        0
    });
    let granted_tokens = granted_tokens.into_inner();
    assert_within_limit(granted_tokens, 200_000, 1_000, start);
    assert_eq!(limiter.stats().granted, granted_tokens);
    assert_eq!(limiter.stats().waiters, 0);
}

#[test]
fn concurrent_keys_and_handles_consume_exactly_parent_burst() {
    let parent = new_bucket(0, 50_000);
    let keyed = Keyed::builder(Policy::token_bucket(Rate::per_second(0), 100))
        .parent(parent.clone())
        .build()
        .unwrap();
    let count_grants = |key_count: u64| {
        sum_over_threads(4, |thread_index| {
            let try_acquire_key = |key: u64| match (key + thread_index as u64) % 7 {
                0 => keyed.limiter(&key).try_acquire(1),
                _ => keyed.try_acquire(&key, 1),
            };
            (0..100_000).filter(|attempt| try_acquire_key(attempt % key_count).is_ok()).count() as u64
        })
    };
    assert_eq!(count_grants(300), 30_000);
    assert_eq!(count_grants(1_000), 20_000);
    assert_eq!(parent.stats().granted, 50_000);
    assert_eq!(keyed.stats().total.granted, 50_000);
}

#[tokio::test]
async fn write_with_two_limits_stays_queued_on_every_pending_poll() {
    let byte_limiter = new_bucket(100_000, 100);
    let operation_limiter = new_bucket(1_000_000, 1_000);
    let mut disk = Throttled::new(tokio::io::sink())
        .limit_writes(byte_limiter.clone())
        .limit_write_ops(operation_limiter);
    for _ in 0..2_000 {
        let mut write = std::pin::pin!(tokio::task::unconstrained(disk.write(&[0; 25])));
        while write.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            assert_eq!(byte_limiter.stats().waiters, 1, "the write is pending but is not in the wait queue");
        }
    }
}
