//! A fair queue's use of tasks and timers: idle workers, and runtimes that stall, shut down or have no time driver.

use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::Keyed;
use tokio_shaper::queue::{self, Builder, PacedSender};
use tokio_shaper::test::Timeline;

use super::load::*;
use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn item_polls_few_of_1000_idle_workers() {
    for policy in ["200/s,burst=1", "200/s", "1000/s,burst=1"] {
        let (sender, receiver) = queue::fair(Keyed::new(policy.parse().unwrap()), 10, 100);
        let (polls, items) = (Timeline::new(), Timeline::new());
        for (mut receiver, polls) in vec![(receiver.clone(), polls.clone()); 1_000] {
            let counting_stream = futures_util::stream::poll_fn(move |cx| {
                polls.record(1);
                receiver.poll_next_unpin(cx)
            });
            tokio::spawn(items.watch(counting_stream).for_each(|_| sleep(ms(1))));
        }
        sleep(ms(10)).await;
        spawn_busy_sender(&sender, 0, 0);
        sleep(secs(1)).await;
        let (poll_count, item_count) = (polls.total() - 1_000, items.total());
        assert!(item_count >= 200 && poll_count <= 10 * item_count, "{poll_count} polls, {item_count} items");
        receiver.close();
    }
}

#[tokio::test(start_paused = true)]
async fn unresponsive_workers_delay_item_by_few_ticks() {
    let (sender, receiver) = queue::fair(new_keyed("unlimited", "unlimited"), 10, 100);
    let timeline = spawn_observing_workers(&receiver, 1, ms(0), 0);
    sleep(ms(10)).await;
    let mut unresponsive_calls =
        Vec::from_iter((0..500).map(|_| Box::pin(tokio::task::unconstrained(receiver.recv()))));
    assert!(unresponsive_calls.iter_mut().all(|call| call.as_mut().now_or_never().is_none()));
    sender.try_send(0, 0).unwrap();
    sleep(ms(4)).await;
    assert_eq!(timeline.total(), 1);
}

#[test]
fn worker_receives_rate_after_other_runtime_stalls() {
    for has_parent in [false, true] {
        let [stalled_runtime, runtime] = [(); 2].map(|()| new_paused_runtime());
        let (_sender, receiver) = stalled_runtime.block_on(async {
            let policy = "10/s,burst=1";
            let keyed =
                if has_parent { new_keyed("unlimited", policy) } else { Keyed::new(policy.parse().unwrap()) };
            let (sender, receiver) = queue::fair(keyed, 100, 1_000);
            fill_key(&sender, 0, 0);
            receiver.recv().await;
            assert!(timeout(ms(10), receiver.recv()).await.is_err());
            (sender, receiver)
        });
        let item_count = runtime.block_on(async { receiver.take_until(sleep(secs(3))).count().await });
        assert_eq!(item_count, 30);
    }
}

#[test]
fn idle_worker_receives_items_of_key_that_waits_in_stalled_runtime() {
    let [stalled_runtime, runtime] = [(); 2].map(|()| new_paused_runtime());
    let (sender, receiver, timeline) = runtime.block_on(async {
        let (sender, receiver) = queue::fair(Keyed::new("10/s,burst=1".parse().unwrap()), 100, 1_000);
        let timeline = spawn_observing_workers(&receiver, 1, ms(0), 0);
        sleep(ms(10)).await;
        (sender, receiver, timeline)
    });
    stalled_runtime.block_on(async {
        assert!(timeout(ms(10), receiver.recv()).await.is_err());
        fill_key(&sender, 0, 0);
        receiver.recv().await;
        assert!(timeout(ms(10), receiver.recv()).await.is_err());
    });
    runtime.block_on(async { sleep(secs(3)).await });
    assert!((28..=31).contains(&timeline.total()), "{} items", timeline.total());
}

#[test]
fn send_with_max_age_succeeds_without_time_driver() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let (sender, receiver) = Builder::new(9).max_age(secs(60)).paced(parse_limiter("unlimited"));
        assert_eq!(sender.try_send(1), Ok(()));
        tokio::task::yield_now().await;
        assert_eq!(sender.send(2).await, Ok(()));
        assert_eq!([receiver.recv().await, receiver.recv().await], [Some(1), Some(2)]);
    });
}

#[test]
fn try_send_with_max_age_succeeds_during_and_after_shutdown() {
    struct SendOnDrop(PacedSender<u8>);
    impl Drop for SendOnDrop {
        fn drop(&mut self) {
            _ = self.0.try_send(1);
        }
    }
    let (sender, receiver) = Builder::new(9).max_age(secs(60)).paced(parse_limiter("unlimited"));
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_time().build().unwrap();
    let guard = SendOnDrop(sender.clone());
    runtime.spawn(async move {
        let _guard = guard;
        std::future::pending::<()>().await
    });
    let handle = runtime.handle().clone();
    drop(runtime);
    let _context = handle.enter();
    assert_eq!(sender.try_send(2), Ok(()));
    assert_eq!(receiver.drain(), [1, 2]);
}

#[tokio::test(start_paused = true)]
async fn dropped_queue_leaves_no_timer_entry() {
    let (sender, receiver) = Builder::new(9).max_age(secs(3_600)).paced(parse_limiter("unlimited"));
    sender.try_send(()).unwrap();
    sleep(ms(5)).await;
    drop((sender, receiver));
    // While the runtime waits for a thread, the paused clock advances to any deadline that remains.
    let start = Instant::now();
    let (done_sender, done_receiver) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        std::thread::sleep(ms(50));
        done_sender.send(())
    });
    done_receiver.await.unwrap();
    assert_eq!(start.elapsed(), ms(0));
}
