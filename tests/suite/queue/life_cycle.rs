//! `on_drop`, `drain_key` and `wait_for_capacity`.

use std::sync::{Arc, OnceLock, mpsc};

use futures_util::FutureExt;
use tokio::time::{sleep, timeout};
use tokio_shaper::queue::{self, Builder, DropCause, Monitor};
use tokio_shaper::{Keyed, Policy};

use super::load::*;
use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn on_drop_receives_each_item_with_its_cause() {
    let (drop_sender, drops) = mpsc::channel();
    let new_builder = || {
        let drop_sender = drop_sender.clone();
        Builder::new(2).on_drop(move |item, cause| drop_sender.send((item, cause)).unwrap())
    };
    let (sender, receiver) = new_builder().max_age(secs(1)).drop_oldest().paced(parse_limiter("blocked"));
    (1..=3).for_each(|item| sender.try_send(item).unwrap());
    sleep(ms(1_002)).await;
    assert!(drops.try_iter().eq([
        (1, DropCause::Displaced),
        (2, DropCause::Expired),
        (3, DropCause::Expired)
    ]));
    sender.try_send(4).unwrap();
    drop((sender, receiver));
    assert!(drops.try_iter().eq([(4, DropCause::QueueDropped)]));

    let (sender, _receiver) = new_builder().paced(parse_limiter("blocked"));
    (5..=6).for_each(|item| sender.try_send(item).unwrap());
    assert!(timeout(secs(1), sender.send(7)).await.is_err());
    drop(sender.send(8));
    assert_eq!(sender.try_send(9).unwrap_err().into_inner(), 9);
    assert_eq!(sender.drain(), [5, 6]);
    assert!(drops.try_iter().eq([(7, DropCause::SendCancelled), (8, DropCause::SendCancelled)]));
}

#[tokio::test(start_paused = true)]
async fn on_drop_may_call_queue_and_its_panic_loses_no_item() {
    let monitor = Arc::new(OnceLock::<Monitor>::new());
    let (drop_sender, drops) = mpsc::channel();
    let callback_monitor = Arc::clone(&monitor);
    let builder = Builder::new(9).max_age(secs(1)).on_drop(move |item: u8, _| {
        drop_sender.send((item, callback_monitor.get().unwrap().stats().expired)).unwrap();
        assert_ne!(item, 0, "deliberate panic of the callback");
    });
    let (sender, _receiver) = builder.paced(parse_limiter("blocked"));
    monitor.set(sender.monitor()).unwrap();
    for item in 0..3 {
        sender.try_send(item).unwrap();
        sleep(ms(u64::from(item) * 1_002)).await;
    }
    assert!(drops.try_iter().eq([(0, 2), (1, 2), (2, 3)]));
}

#[tokio::test(start_paused = true)]
async fn drain_key_returns_items_of_one_key_and_ends_its_wait() {
    let keyed = Keyed::<String>::new("1/h".parse().unwrap());
    let (sender, receiver) = queue::fair(keyed.clone(), 9, 99);
    for (key, item) in [("ada", 1), ("ada", 2), ("bob", 3), ("bob", 4), ("ada", 5)] {
        sender.try_send(key.to_owned(), item).unwrap();
    }
    assert_eq!(std::iter::from_fn(|| receiver.recv().now_or_never()).count(), 2);
    assert_eq!(sender.drain_key("ada"), [2, 5]);
    assert_eq!(sender.drain_key("eve"), [0; 0]);
    assert_eq!((sender.stats().depth, sender.stats().keys, keyed.stats().total.waiters), (1, 1, 1));

    drop(sender);
    let (last_item, drained_items) = tokio::join!(receiver.recv(), async { receiver.drain_key("bob") });
    assert_eq!((last_item, drained_items), (None, vec![4]));
}

#[tokio::test(start_paused = true)]
async fn wait_for_capacity_completes_when_item_count_fits() {
    let builders = [
        Builder::new(999).capacity_a_key(20),
        Builder::new(999).max_cost_a_key(20),
        // The dynamic threshold leaves one key 20 of 28.
        Builder::new(28),
    ];
    for builder in builders {
        let (sender, receiver) = builder.fair(Keyed::new("10/s,burst=1".parse().unwrap()));
        assert_eq!(fill_key(&sender, 0, 0), 20);
        spawn_observing_workers(&receiver, 1, ms(0), 0);
        assert_eq!(measure_duration(sender.wait_for_capacity(&0, 0)).await, ms(0));
        assert_eq!(measure_duration(sender.wait_for_capacity(&0, 10)).await, ms(900));
        assert_eq!(fill_key(&sender, 0, 0), 10);
        assert_eq!(measure_duration(sender.wait_for_capacity(&0, usize::MAX)).await, secs(2));
        assert_eq!(sender.stats().keys, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn wait_for_capacity_observes_other_keys_and_close() {
    let (sender, receiver) = Builder::new(100).fair(Keyed::new(Policy::blocked()));
    sender.try_send(0, 0).unwrap();
    (1..100).for_each(|key| _ = fill_key(&sender, key, 0));
    let mut waits = [(0, 10), (0, 500), (200, 1), (201, 1)].map(|(key, item_count)| {
        let sender = sender.clone();
        tokio::spawn(async move { sender.wait_for_capacity(&key, item_count).await })
    });
    let mut count_after = async |action: &dyn Fn()| {
        action();
        sleep(ms(1)).await;
        waits.iter_mut().filter(|wait| wait.is_finished()).count()
    };
    assert_eq!(count_after(&|| {}).await, 0);
    assert_eq!(count_after(&|| _ = sender.drain_key(&2)).await, 2);
    assert_eq!(count_after(&|| _ = sender.drain_key(&1)).await, 3);
    assert_eq!(count_after(&|| receiver.close()).await, 4);
}
