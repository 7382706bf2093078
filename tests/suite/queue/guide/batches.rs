use std::pin::pin;
use std::time::Duration;

use tokio_shaper::{Limiter, acquire_all};
use tokio_stream::{Stream, StreamExt};

const MAX_ROW_COUNT: usize = 100;
const MAX_BYTE_COUNT: usize = 10_000;
const MAX_DELAY: Duration = Duration::from_millis(200);

async fn write_batches(
    rows: impl Stream<Item = String>,
    row_limiter: &Limiter,
    byte_limiter: &Limiter,
    write: impl AsyncFn(&[String]),
) {
    let mut chunks = pin!(rows.chunks_timeout(MAX_ROW_COUNT, MAX_DELAY));
    while let Some(chunk) = chunks.next().await {
        let mut byte_count = 0;
        let batches = chunk.chunk_by(|row, next_row| {
            byte_count += row.len();
            let fits = byte_count + next_row.len() <= MAX_BYTE_COUNT;
            byte_count = if fits { byte_count } else { 0 };
            fits
        });
        for batch in batches {
            let batch_rows = batch.len() as u64;
            let batch_bytes = batch.iter().map(|row| row.len() as u64).sum();
            if acquire_all(&[(row_limiter, batch_rows), (byte_limiter, batch_bytes)]).await.is_err() {
                // The batch exceeds a burst, which only `acquire` allows.
                row_limiter.acquire(batch_rows).await;
                byte_limiter.acquire(batch_bytes).await;
            }
            write(batch).await;
        }
    }
}
