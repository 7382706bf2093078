use std::time::Duration;

use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc::UnboundedSender;
use tokio_shaper::queue::{Builder, PermitReceiver};
use tokio_shaper::{Keyed, Policy, Rate};

/// A task of yours reads `nacks`, and returns each message to the broker with that redelivery delay.
fn start_queue<M: Send + 'static>(
    mut deliveries: impl Stream<Item = (String, M)> + Unpin + Send + 'static,
    nacks: UnboundedSender<(M, Duration)>,
) -> PermitReceiver<String, M> {
    let rate = Rate::per_second(10);
    let dropped_nacks = nacks.clone();
    let (sender, receiver) = Builder::new(1_000)
        .capacity_a_key(20)
        .max_age(Duration::from_secs(10))
        .on_drop(move |message, _cause| _ = dropped_nacks.send((message, Duration::ZERO)))
        .fair_with_permits(Keyed::new(Policy::leaky_bucket(rate)), 2);
    tokio::spawn(async move {
        // The debt of this second limit spaces each tenant's redeliveries at its rate.
        let redeliveries = Keyed::<String>::new(Policy::leaky_bucket(rate));
        while let Some((tenant, message)) = deliveries.next().await {
            if let Err(rejected) = sender.try_send(tenant.clone(), message) {
                let delay = rejected.retry_after().unwrap_or_default() + redeliveries.charge(&tenant, 1);
                _ = nacks.send((rejected.into_inner(), delay));
            }
        }
    });
    receiver
}
