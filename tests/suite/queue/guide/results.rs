use std::io;
use std::pin::pin;

use futures_util::{Stream, StreamExt};
use tokio_shaper::{Limiter, ShapeStreamExt};

/// Returns the message that was waiting for tokens at `shutdown`, if there was one.
async fn consume(
    messages: impl Stream<Item = io::Result<Vec<u8>>> + Unpin,
    byte_limiter: Limiter,
    shutdown: impl Future,
    process: impl Fn(Vec<u8>),
) -> io::Result<Option<Vec<u8>>> {
    let mut messages = messages.throttled_by(byte_limiter, |result| result.as_ref().map_or(0, Vec::len) as u64);
    let mut until_shutdown = pin!(messages.by_ref().take_until(shutdown));
    while let Some(result) = until_shutdown.next().await {
        process(result?);
    }
    messages.into_parts().1.transpose()
}
