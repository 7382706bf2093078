use std::pin::pin;

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc::Receiver;
use tokio_shaper::{Limiter, ShapeStreamExt};

async fn consume<J>(jobs: &mut Receiver<J>, limiter: Limiter, shutdown: impl Future, process: impl Fn(J)) {
    let mut jobs = pin!(stream::poll_fn(|cx| jobs.poll_recv(cx)).throttled(limiter).take_until(shutdown));
    while let Some(job) = jobs.next().await {
        process(job);
    }
}
