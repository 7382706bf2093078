//! Virtual time (promise 9), and runtimes that are absent, share a limiter, stall or shut down.

use std::sync::Arc;
use std::task::{Context, Waker};

use futures_util::future::join_all;
use futures_util::{FutureExt, poll, stream};
use tokio::io::AsyncWriteExt;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, ShapeStreamExt, Throttled};

use test_support::paused::*;

fn new_paused_runtime() -> Runtime {
    Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

#[test]
fn limiter_and_adapters_need_no_runtime_until_first_wait() {
    let limiter = new_bucket(1_000, 10);
    let mut socket = Throttled::new(Mock::new()).limit_writes(limiter.clone());
    drop(stream::empty::<()>().throttled(limiter.clone()));
    assert_eq!(limiter.try_acquire(5), Ok(()));
    assert_eq!(limiter.acquire(5).now_or_never(), Some(()));
    assert_duration_near(
        new_paused_runtime().block_on(measure_duration(socket.write_all(&[0; 1_000]))),
        995,
        6,
    );
}

#[test]
fn wait_without_time_driver_panics_in_caller() {
    let limiter = new_drained_bucket(1, 100);
    assert!(catch_panic_message(|| limiter.acquire(100).now_or_never()).contains("no reactor running"));
    let timerless_runtime = Builder::new_current_thread().build().unwrap();
    for _ in 0..2 {
        assert!(
            catch_panic_message(|| timerless_runtime.block_on(limiter.acquire(100)))
                .contains("timers are disabled")
        );
    }
    let shut_down_handle = new_paused_runtime().handle().clone();
    assert!(catch_panic_message(|| shut_down_handle.block_on(limiter.acquire(100))).contains("shutdown"));
    assert_eq!(limiter.stats().waiters, 0);
    assert_duration_near(
        new_paused_runtime().block_on(measure_duration(limiter.acquire(100))),
        95_000,
        5_001,
    );
}

#[test]
fn waiters_complete_after_other_runtime_stalls_or_shuts_down() {
    for should_shut_down in [false, true] {
        let first_runtime = new_paused_runtime();
        let limiter = new_drained_bucket(1, 10);
        let mut migrated_acquire = Box::pin(limiter.acquire(10));
        first_runtime.block_on(async {
            spawn_waiter(&limiter, 10).await;
            assert!(poll!(&mut migrated_acquire).is_pending());
        });
        // Unless it is dropped here, the first runtime stays alive and never runs again.
        if should_shut_down {
            drop(first_runtime);
        }
        new_paused_runtime().block_on(async {
            timeout(secs(21), migrated_acquire).await.unwrap();
            timeout(secs(11), limiter.acquire(10)).await.unwrap();
        });
    }
}

#[test]
fn switch_to_earlier_clock_does_not_change_balance() {
    let leading_runtime = new_paused_runtime();
    let lagging_runtime = new_paused_runtime();
    let (exhausted, partly_used) =
        lagging_runtime.block_on(async { (new_bucket(10, 10), new_bucket(1, 10)) });
    leading_runtime.block_on(async { sleep(secs(100)).await });
    lagging_runtime.block_on(async { sleep(ms(98_400)).await });

    assert_eq!(
        leading_runtime.block_on(async { (count_grants(&exhausted, 10), count_grants(&partly_used, 1)) }),
        (10, 1)
    );
    for runtime in [&leading_runtime, &lagging_runtime, &leading_runtime, &lagging_runtime] {
        assert_eq!(runtime.block_on(async { count_grants(&exhausted, 1) }), 0);
    }
    assert_eq!(lagging_runtime.block_on(async { count_grants(&partly_used, 10) }), 9);
}

#[test]
fn timeline_is_deterministic_under_paused_time() {
    let run_scenario = || {
        new_paused_runtime().block_on(async {
            let limiter = new_bucket(123_457, 5_000);
            let flows = [
                spawn_writer(&limiter, 100),
                spawn_writer(&limiter, 9_999),
                spawn_acquire_loops(&limiter, 7, 33),
            ];
            sleep(secs(3)).await;
            flows.each_ref().map(Timeline::events)
        })
    };
    assert!(run_scenario() == run_scenario());
}

#[tokio::test(start_paused = true)]
async fn uncontended_acquire_completes_on_first_tick_with_enough_tokens() {
    for (rate, tokens) in [(3, 1), (7, 100), (1_000, 1), (1_001, 1), (999, 1), (MB, 1_001)] {
        assert_eq!(
            measure_duration(new_drained_bucket(rate, 50).acquire(tokens)).await,
            ms((tokens * 1_000).div_ceil(rate))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn limiters_in_one_runtime_share_one_timer_task() {
    let count_tasks = || Handle::current().metrics().num_alive_tasks();
    let limiters: Vec<_> = (1..100).map(|rate| new_drained_bucket(rate, 10_000)).collect();
    limiters[0].try_acquire(1).unwrap_err();
    assert_eq!(count_tasks(), 0);
    let mut acquire = Box::pin(limiters[0].acquire(10_000));
    assert!(acquire.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(acquire);
    let wait_durations = join_all(limiters.iter().map(|limiter| measure_duration(limiter.acquire(7)))).await;
    assert_eq!(wait_durations, Vec::from_iter((1..100).map(|rate| ms(7_000u64.div_ceil(rate)))));
    assert_eq!(count_tasks(), 1);
}

#[tokio::test(start_paused = true)]
async fn cancelled_wait_does_not_advance_paused_clock() {
    let limiter = new_drained_bucket(1, 10_000);
    let started_at = tokio::time::Instant::now();
    assert!(timeout(ms(5), limiter.acquire(10_000)).await.is_err());
    let (sender, receiver) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        std::thread::sleep(ms(20));
        sender.send(())
    });
    receiver.await.unwrap();
    assert_eq!(started_at.elapsed(), ms(5));
}

#[tokio::test(start_paused = true)]
async fn blocking_acquire_under_paused_clock_panics() {
    let limiter = new_drained_bucket(1_000, 1);
    let thread_limiter = limiter.clone();
    let runtime_handle = Handle::current();
    let thread = std::thread::spawn(move || {
        let _runtime_guard = runtime_handle.enter();
        catch_panic_message(|| thread_limiter.blocking_acquire(5))
    });
    assert!(thread.join().unwrap().contains("clock is paused"));
    assert_eq!(limiter.stats().waiters, 0);
}

#[tokio::test(start_paused = true)]
async fn waiter_is_woken_only_when_tokens_are_available() {
    let limiter = new_drained_bucket(10, 1);
    let mut acquire = tokio_test::task::spawn(limiter.acquire(1));
    tokio_test::assert_pending!(acquire.poll());
    tokio::time::advance(ms(99)).await;
    assert!(!acquire.is_woken());
    sleep(ms(2)).await;
    assert!(acquire.is_woken());
    tokio_test::assert_ready!(acquire.poll());
}

#[test]
fn public_types_implement_auto_traits_and_debug() {
    fn assert_send_sync_unpin<T: Send + Sync + Unpin + 'static>() {}
    fn assert_send(_: impl Send) {}
    assert_send_sync_unpin::<(
        Limiter,
        tokio_shaper::Grant,
        tokio_shaper::Denied,
        Throttled<tokio::net::TcpStream>,
    )>();
    let limiter = new_bucket(1, 1);
    assert_send((
        limiter.acquire(1),
        limiter.reserve(1..),
        limiter.ready(),
        limiter.acquire_within(1, secs(1)),
    ));
    assert_eq!(format!("{limiter:?}"), "Limiter { policy: Policy(1/s), .. }");
}

#[tokio::test(start_paused = true)]
async fn waker_is_dropped_after_unlock() {
    /// A waker that locks the limiter when it is dropped.
    struct LockOnDropWaker(Limiter);
    impl std::task::Wake for LockOnDropWaker {
        fn wake(self: Arc<Self>) {}
    }
    impl Drop for LockOnDropWaker {
        fn drop(&mut self) {
            self.0.stats();
        }
    }
    for contender_count in 0..2 {
        let limiter = new_drained_bucket(10_000, 10);
        let mut acquires: Vec<_> = (0..=contender_count).map(|_| Box::pin(limiter.acquire(1))).collect();
        for acquire in &mut acquires {
            let waker = Waker::from(Arc::new(LockOnDropWaker(limiter.clone())));
            assert!(acquire.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        }
        // The tokens accrue before the next timer tick.
        tokio::time::advance(std::time::Duration::from_micros(500)).await;
        assert!(acquires.into_iter().all(|acquire| acquire.now_or_never().is_some()));
    }
}
