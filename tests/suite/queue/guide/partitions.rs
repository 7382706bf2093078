use futures_util::{StreamExt, stream};
use tokio_shaper::queue::{FairSender, PermitReceiver};
use tokio_stream::StreamMap;

/// Build the queue with `capacity_a_key(CAPACITY_PER_PARTITION)` and `fair_with_permits(partitions, 1)`.
const CAPACITY_PER_PARTITION: usize = 100;

enum Event {
    Record { partition: u32, offset: u64 },
    Revoked { partition: u32 },
}

/// Your broker's client. `next_event` must be cancel safe, and returns `None` at shutdown.
trait Consumer {
    async fn next_event(&self) -> Option<Event>;
    fn set_paused(&self, partition: u32, is_paused: bool);
    async fn process_and_commit(&self, partition: u32, offset: u64);
}

async fn read_partitions(consumer: &impl Consumer, sender: FairSender<u32, u64>) {
    let sender = &sender;
    let mut paused_partitions = StreamMap::new();
    loop {
        tokio::select! {
            Some((partition, _)) = paused_partitions.next() => consumer.set_paused(partition, false),
            event = consumer.next_event() => match event {
                Some(Event::Record { partition, offset }) => {
                    let Err(rejected) = sender.try_send(partition, offset) else { continue };
                    consumer.set_paused(partition, true);
                    let send_later = async move {
                        sender.wait_for_capacity(&partition, CAPACITY_PER_PARTITION / 2).await;
                        sender.send(partition, rejected.into_inner()).await
                    };
                    paused_partitions.insert(partition, Box::pin(stream::once(send_later)));
                }
                Some(Event::Revoked { partition }) => {
                    if paused_partitions.remove(&partition).is_some() {
                        // Some clients would keep the partition paused when it is assigned again.
                        consumer.set_paused(partition, false);
                    }
                    sender.drain_key(&partition);
                }
                None => break,
            },
        }
    }
    sender.drain();
}

async fn run_worker(consumer: &impl Consumer, receiver: PermitReceiver<u32, u64>) {
    while let Some((partition, offset, _permit)) = receiver.recv().await {
        consumer.process_and_commit(partition, offset).await;
    }
}
