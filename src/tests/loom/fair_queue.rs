//! Loom models of the fair queue with several receivers.
//!
//! Only the queue's lock is loom's. The keys are unlimited and never wait, so the real `Keyed` is used.

use std::num::NonZeroU32;
use std::sync::Arc;

use futures_util::FutureExt;
use loom::future::block_on;
use loom::sync::Mutex;
use loom::thread::JoinHandle;

use super::fair::{FairReceiver, FairSender, PermitReceiver};
use super::{fair, model, sys};
use crate::queue::options::{ItemCallbacks, QueueOptions};
use crate::{Keyed, Policy};

fn create_unlimited_keyed() -> Keyed<u8> {
    Keyed::builder(Policy::unlimited()).max_keys(1).build().unwrap()
}

fn create_unlimited_queue(capacity: usize) -> (FairSender<u8, u8>, FairReceiver<u8, u8>) {
    fair::create_queue(create_unlimited_keyed(), QueueOptions::new(capacity), ItemCallbacks::NONE)
}

/// Creates a queue with one permit per key, in which key 0 has the items 1 and 2.
fn create_queue_with_two_items() -> (FairSender<u8, u8>, PermitReceiver<u8, u8>) {
    let options = QueueOptions::new(9);
    let (sender, receiver) = fair::create_queue_with_permits(
        create_unlimited_keyed(),
        options,
        ItemCallbacks::NONE,
        NonZeroU32::MIN,
    );
    for item in 1..=2 {
        sender.try_send(0, item).unwrap();
    }
    (sender, receiver)
}

/// Spawns a thread that receives until the queue is closed and empty, and returns the received items.
fn spawn_worker(receiver: FairReceiver<u8, u8>) -> JoinHandle<Vec<u8>> {
    sys::spawn_thread(move || {
        std::iter::from_fn(|| block_on(receiver.recv())).map(|(_, item)| item).collect()
    })
}

#[test]
fn two_workers_receive_each_item_once_and_observe_close() {
    model(|| {
        let (sender, receiver) = create_unlimited_queue(1);
        let workers = [spawn_worker(receiver.clone()), spawn_worker(receiver)];
        for item in 1..=2 {
            block_on(sender.send(item, item)).unwrap();
        }
        drop(sender);
        let mut received_items = workers.map(|worker| worker.join().unwrap()).concat();
        received_items.sort_unstable();
        assert_eq!(received_items, [1, 2]);
    });
}

#[test]
fn cancelled_recv_does_not_lose_wakeup_of_other_worker() {
    model(|| {
        let (sender, receiver) = create_unlimited_queue(9);
        let waiting_receiver = receiver.clone();
        let waiting_worker = sys::spawn_thread(move || block_on(waiting_receiver.recv()));
        let cancelling_worker = sys::spawn_thread(move || receiver.recv().now_or_never());
        for item in 1..=2 {
            // Both receivers may have been dropped before the second item.
            _ = sender.try_send(0, item);
        }
        let waiting_result = waiting_worker.join().unwrap();
        let cancelling_result = cancelling_worker.join().unwrap().flatten();
        assert!(waiting_result.is_some() && waiting_result != cancelling_result);
    });
}

#[test]
fn one_permit_serializes_two_workers_in_order() {
    model(|| {
        let (sender, receiver) = create_queue_with_two_items();
        drop(sender);
        let processed_items = Arc::new(Mutex::new(Vec::new()));
        let worker_items = Arc::clone(&processed_items);
        let run_worker = move || {
            while let Some((_, item, _permit)) = block_on(receiver.recv()) {
                worker_items.lock().unwrap().push(item);
            }
        };
        let other_worker = sys::spawn_thread(run_worker.clone());
        run_worker();
        other_worker.join().unwrap();
        assert_eq!(*processed_items.lock().unwrap(), [1, 2]);
    });
}

#[test]
fn permit_dropped_during_drain_key_and_send_loses_no_item() {
    model(|| {
        let (sender, receiver) = create_queue_with_two_items();
        let (_, _, permit) = block_on(receiver.recv()).unwrap();
        let releaser = sys::spawn_thread(move || drop(permit));
        let worker =
            sys::spawn_thread(move || block_on(receiver.recv()).map(|(_, item, _)| (item, receiver)));
        let mut items = sender.drain_key(&0);
        sender.try_send(0, 3).unwrap();
        releaser.join().unwrap();
        items.push(worker.join().unwrap().unwrap().0);
        items.extend(sender.drain_key(&0));
        assert_eq!(items, [2, 3]);
        assert_eq!(sender.stats().in_flight, 0);
    });
}

#[test]
fn wait_for_capacity_observes_concurrent_recv() {
    model(|| {
        let (sender, receiver) = create_unlimited_queue(1);
        sender.try_send(0, 1).unwrap();
        let worker = spawn_worker(receiver);
        block_on(sender.wait_for_capacity(&0, 1));
        sender.try_send(0, 2).unwrap();
        drop(sender);
        assert_eq!(worker.join().unwrap(), [1, 2]);
    });
}
