//! Compares the rate and the latency of a `Link` on the real clock with its configuration.

use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_shaper::Rate;
use tokio_shaper::link::Link;

use crate::measure::*;

const LATENCY: Duration = Duration::from_millis(50);

async fn measure_rate_error(rate: u64) -> f64 {
    let (mut writer, mut reader) = Link::new().rate(Rate::per_second(rate)).latency(LATENCY).pair();
    let start = Instant::now();
    let mut remaining = 2 * rate as usize;
    tokio::spawn(async move {
        while remaining > 0 {
            remaining -= writer.write(&[0; 16_384][..remaining.min(16_384)]).await.unwrap();
        }
    });
    let bytes = tokio::io::copy(&mut reader, &mut tokio::io::sink()).await.unwrap();
    (bytes as f64 / (start.elapsed() - LATENCY).as_secs_f64() / rate as f64 - 1.0) * 100.0
}

async fn measure_median_delay() -> f64 {
    let (mut writer, mut reader) = Link::new().latency(LATENCY).pair();
    let mut delays = Vec::new();
    for _ in 0..41 {
        let start = Instant::now();
        writer.write_u8(0).await.unwrap();
        reader.read_u8().await.unwrap();
        delays.push(start.elapsed().as_secs_f64() * 1e3);
    }
    median(delays)
}

pub fn run() {
    for rate in [10_000, 1_000_000, 100_000_000] {
        let error = runtime(1).block_on(measure_rate_error(rate));
        row(&format!("the rate of a link of {rate} B/s, error"), &format!("{error:+.2}%"), "", "", "");
    }
    row(
        "the median delay of a link of 50 ms",
        &format!("{:.1} ms", runtime(1).block_on(measure_median_delay())),
        "",
        "",
        "",
    );
}
