use tokio_shaper::{Limiter, queue};

const BATCH_SIZE: usize = 10;

/// `fetch` is a long poll that returns at most the given number of messages.
fn start_fetching<M: Send + 'static, F: Future<Output = Vec<M>> + Send>(
    limiter: Limiter,
    poller_count: usize,
    fetch: impl Fn(usize) -> F + Clone + Send + 'static,
) -> queue::Receiver<M> {
    // One batch for each poller, and one that is delivered during their round trips.
    let (sender, receiver) = queue::channel(limiter, (poller_count + 1) * BATCH_SIZE);
    for (sender, fetch) in vec![(sender, fetch); poller_count] {
        tokio::spawn(async move {
            while let Ok(slots) = sender.reserve_many(BATCH_SIZE).await {
                let messages = fetch(BATCH_SIZE).await;
                slots.zip(messages).for_each(|(slot, message)| slot.send(message));
            }
        });
    }
    receiver
}
