//! Limiters that outlive their runtime, such as a `static` limiter that several tests share.

use tokio::runtime::{Builder, Runtime};
use tokio::time::sleep;
use tokio_shaper::{Keyed, Limiter, Rate};

use test_support::paused::*;

fn new_paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn limiter_retains_balance_across_runtimes_and_accrues_by_current_clock() {
    for policy in algorithm_policies(Rate::per_second(4)) {
        let (limiter, keyed) = new_paused_runtime()
            .block_on(async { (Limiter::new(policy.clone()), Keyed::<u8>::new(policy.clone())) });
        for idle_hours in [1, 0, 9, 2] {
            new_paused_runtime().block_on(async {
                limiter.available();
                sleep(secs(idle_hours * 3_600)).await;
                loop {
                    let limiter_result = limiter.try_acquire(1);
                    let keyed_result = keyed.try_acquire(&0, 1);
                    if limiter_result.is_err() && keyed_result.is_err() {
                        break;
                    }
                }
            });
            new_paused_runtime().block_on(async {
                sleep(secs(99_999)).await;
                assert_eq!((limiter.available(), keyed.available(&0)), (0, 0), "{policy}");
                let retry_after = limiter.try_acquire(1).unwrap_err().retry_after().unwrap();
                assert!(retry_after <= ms(1_250), "{policy}");
                assert_eq!(measure_duration(limiter.acquire(1)).await, retry_after, "{policy}");
                assert!(measure_duration(keyed.acquire(&0, 1)).await <= ms(1_250), "{policy}");
            });
        }
    }
}

#[test]
fn concurrent_paused_clocks_do_not_multiply_accrual() {
    let runtimes = [new_paused_runtime(), new_paused_runtime(), new_paused_runtime()];
    let limiter = runtimes[0].block_on(async { new_drained_bucket(10, 1_000) });
    for runtime in &runtimes {
        runtime.block_on(async { limiter.available() });
    }
    for _ in 0..20 {
        for runtime in &runtimes {
            runtime.block_on(async { limiter.available() });
        }
        for runtime in &runtimes {
            runtime.block_on(async { sleep(secs(1)).await });
        }
    }
    assert_eq!(runtimes.map(|runtime| runtime.block_on(async { limiter.available() })), [200; 3]);
}

#[test]
fn limiter_accrues_on_real_clock_after_paused_clock() {
    let limiter = new_bucket(100, 1);
    new_paused_runtime().block_on(async {
        limiter.acquire(1).await;
        sleep(secs(3_600)).await;
        limiter.acquire(1).await;
    });
    assert_eq!(limiter.blocking_acquire_within(2, secs(60)), Ok(()));
    let real_time_runtime = Builder::new_current_thread().enable_time().build().unwrap();
    assert_eq!(real_time_runtime.block_on(limiter.acquire_within(2, secs(60))), Ok(()));
}

#[test]
fn waiters_complete_in_two_paused_runtimes_that_run_in_turn() {
    for policy in ["10/s,burst=1,initial=0", "1/day,calendar"] {
        let limiter = parse_limiter(policy);
        let runtimes = [new_paused_runtime(), new_paused_runtime()];
        let wait_repeatedly = || {
            let limiter = limiter.clone();
            async move {
                for _ in 0..5 {
                    limiter.acquire(1).await;
                }
            }
        };
        let tasks = runtimes.each_ref().map(|runtime| runtime.spawn(wait_repeatedly()));
        for runtime in runtimes.iter().cycle().take(5) {
            runtime.block_on(async { sleep(ms(130)).await });
        }
        for (runtime, task) in runtimes.iter().zip(tasks) {
            runtime.block_on(task).unwrap();
        }
        assert_eq!(limiter.stats().granted, 10, "{policy}");
    }
}
