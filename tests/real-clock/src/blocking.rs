//! The blocking API on several threads.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::Builder;
use tokio_shaper::{Limiter, Policy, Rate};

use crate::threads::{assert_within_limit, new_bucket, sum_over_threads};

fn wait_for_waiters(limiter: &Limiter, waiter_count: usize) {
    while limiter.stats().waiters < waiter_count {
        thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn threads_without_runtime_share_rate() {
    for policy in ["5000/s,burst=50", "500/100ms,sliding-log"] {
        let start = Instant::now();
        let limiter = Limiter::new(policy.parse().unwrap());
        let granted_tokens = sum_over_threads(8, |index| {
            let tokens = index as u64;
            for _ in 0..50 {
                limiter.blocking_acquire(tokens);
            }
            50 * tokens
        });
        assert_within_limit(granted_tokens, 5_000, limiter.policy().burst(), start);
        assert_eq!(limiter.stats().granted, 1_400);
        assert_eq!(limiter.stats().waiters, 0);
    }
    let start = Instant::now();
    let limiter = new_bucket(1_000, 1);
    limiter.blocking_acquire(101);
    assert!(start.elapsed() >= Duration::from_millis(100));
}

#[test]
fn threads_and_tasks_share_one_wait_queue() {
    let limiter = Limiter::new(Policy::blocked());
    let order = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for index in 0..6 {
            let limiter = &limiter;
            let order = &order;
            scope.spawn(move || {
                match index % 3 {
                    1 => Builder::new_current_thread()
                        .enable_time()
                        .build()
                        .unwrap()
                        .block_on(limiter.acquire(1)),
                    _ => limiter.blocking_acquire(1),
                }
                order.lock().unwrap().push(index);
            });
            wait_for_waiters(limiter, index + 1);
        }
        limiter.set_policy(Policy::leaky_bucket(Rate::per_second(4)));
    });
    assert_eq!(order.into_inner().unwrap(), [0, 1, 2, 3, 4, 5]);
}
