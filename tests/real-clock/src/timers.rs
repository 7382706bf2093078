//! The timer task on a multi-thread runtime.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::mpsc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::runtime::{Builder, Runtime};
use tokio_shaper::{Limiter, Policy, Rate, Throttled, queue};

/// Only a deadlock takes this long.
const DEADLOCK_TIMEOUT: Duration = Duration::from_secs(20);

/// Tokio's own timers stall during a long poll unless another worker is driving them. So until the runtime is dropped, a
/// thread keeps waking an idle worker, which then parks on the time driver.
fn new_multi_thread_runtime() -> Runtime {
    let runtime = Builder::new_multi_thread().worker_threads(4).enable_time().build().unwrap();
    let handle = runtime.handle().clone();
    let sentinel_task = runtime.spawn(std::future::pending::<()>());
    std::thread::spawn(move || {
        while !sentinel_task.is_finished() {
            handle.spawn(async {});
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    runtime
}

fn new_drained_limiter(rate: u64) -> Limiter {
    Limiter::new(Policy::leaky_bucket(Rate::per_second(rate)).initial(0))
}

/// Polls `future` once, with the current task's waker.
async fn poll_once(future: impl Future) {
    let mut future = pin!(future);
    poll_fn(|cx| {
        assert!(future.as_mut().poll(cx).is_pending());
        std::task::Poll::Ready(())
    })
    .await;
}

/// Asserts that another limiter grants tokens while a task blocks its worker, in the poll in which it ran `set_deadline`.
/// The result of `set_deadline` is dropped only afterwards.
fn assert_long_poll_delays_no_other_limiter<F>(set_deadline: fn() -> F)
where
    F: Future + Send + 'static,
{
    for has_timer_task in [false, true] {
        let runtime = new_multi_thread_runtime();
        if has_timer_task {
            runtime.block_on(new_drained_limiter(1_000).acquire(1));
        }
        let (grant_sender, grant_receiver) = mpsc::channel();
        let (start_sender, start_receiver) = mpsc::channel();
        let long_poll = runtime.spawn(async move {
            let _deadline_owner = set_deadline().await;
            start_sender.send(()).unwrap();
            grant_receiver.recv_timeout(DEADLOCK_TIMEOUT)
        });
        start_receiver.recv().unwrap();
        runtime.spawn(async move {
            let limiter = new_drained_limiter(100);
            for _ in 0..3 {
                limiter.acquire(1).await;
            }
            grant_sender.send(())
        });
        assert_eq!(runtime.block_on(long_poll).unwrap(), Ok(()), "has_timer_task = {has_timer_task}");
    }
}

#[test]
fn long_poll_after_pending_write_does_not_delay_other_limiter() {
    assert_long_poll_delays_no_other_limiter(|| async {
        let mut socket = Throttled::new(tokio::io::sink()).limit_writes(new_drained_limiter(1));
        poll_once(socket.write_all(&[0; 100])).await;
        socket
    });
}

#[test]
fn long_poll_after_cancelled_acquire_does_not_delay_other_limiter() {
    assert_long_poll_delays_no_other_limiter(|| async { poll_once(new_drained_limiter(1).acquire(1)).await });
}

#[test]
fn long_poll_after_send_with_max_age_does_not_delay_other_limiter() {
    assert_long_poll_delays_no_other_limiter(|| async {
        let (sender, receiver) =
            queue::Builder::new(1).max_age(Duration::from_secs(60)).paced(new_drained_limiter(1));
        sender.try_send(()).unwrap();
        (sender, receiver)
    });
}

struct ChannelWaker(mpsc::Sender<()>);

impl Wake for ChannelWaker {
    fn wake(self: std::sync::Arc<Self>) {
        _ = self.0.send(());
    }
}

#[test]
fn acquire_completes_under_other_executor_on_worker() {
    let runtime = new_multi_thread_runtime();
    let task = runtime.spawn(async {
        let limiter = new_drained_limiter(100);
        let (wake_sender, wake_receiver) = mpsc::channel();
        let waker = Waker::from(std::sync::Arc::new(ChannelWaker(wake_sender)));
        for _ in 0..3 {
            let mut acquire = pin!(limiter.acquire(1));
            while acquire.as_mut().poll(&mut Context::from_waker(&waker)).is_pending() {
                wake_receiver.recv_timeout(DEADLOCK_TIMEOUT)?;
            }
        }
        Ok::<_, mpsc::RecvTimeoutError>(())
    });
    assert_eq!(runtime.block_on(task).unwrap(), Ok(()));
}
