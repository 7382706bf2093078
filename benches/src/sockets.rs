//! Measures rate accuracy and overhead over loopback TCP, on the real clock.

use std::io::Read;
use std::time::{Duration, Instant};

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use crate::measure::*;

/// Returns the bytes per second received from `send` over `duration`, after a warm-up of 500 ms that excludes
/// the initial burst.
///
/// The result is the slope of a least-squares line through the arrivals, so it does not depend on the phase
/// of the sender's cycle at which the measurement starts and ends.
fn measure_throughput(duration: Duration, send: impl AsyncFnOnce(TcpStream)) -> f64 {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let receiver = std::thread::spawn(move || {
        let mut socket = listener.accept().unwrap().0;
        let mut buffer = vec![0; 1 << 20];
        let start = Instant::now();
        let warm_up = Duration::from_millis(500);
        let mut total = 0;
        let mut points = Vec::new();
        while start.elapsed() < warm_up + duration {
            total += socket.read(&mut buffer).unwrap();
            points.extend(
                start.elapsed().checked_sub(warm_up).map(|elapsed| (elapsed.as_secs_f64(), total as f64)),
            );
        }
        let mean = |coordinate: fn(&(f64, f64)) -> f64| {
            points.iter().map(coordinate).sum::<f64>() / points.len() as f64
        };
        let mean_time = mean(|point| point.0);
        let mean_bytes = mean(|point| point.1);
        let covariance_sum: f64 =
            points.iter().map(|point| (point.0 - mean_time) * (point.1 - mean_bytes)).sum();
        covariance_sum / points.iter().map(|point| (point.0 - mean_time).powi(2)).sum::<f64>()
    });
    runtime(1).block_on(async {
        let socket = TcpStream::connect(address).await.unwrap();
        socket.set_nodelay(true).unwrap();
        send(socket).await;
    });
    receiver.join().unwrap()
}

/// Writes buffers of `size` bytes until the receiver closes the connection.
async fn write_until_closed(mut socket: impl AsyncWrite + Unpin, size: usize) {
    let buffer = vec![0; size];
    while socket.write_all(&buffer).await.is_ok() {}
}

pub fn run() {
    for rate_text in ["10kB/s", "1MB/s", "100MB/s", "600MB/s", "1GB/s"] {
        let rate = rate_text.parse::<Rate>().unwrap().amount();
        // The peers cannot split a write, so all three use a write size that is proportional to the rate.
        let size = (rate / 100).min(64 << 10);
        let duration = Duration::from_secs(4);
        let ours = measure_throughput(duration, async |socket| {
            let limiter = Limiter::new(Policy::bandwidth(Rate::per_second(rate)));
            write_until_closed(Throttled::new(socket).limit_writes(limiter), size as usize).await;
        });
        let speed_limit_rate = measure_throughput(duration, async |socket| {
            write_until_closed(<async_speed_limit::Limiter>::new(rate as f64).limit(socket), size as usize)
                .await;
        });
        let governor_rate = measure_throughput(duration, async |mut socket| {
            let limiter = governor(rate, rate / 10);
            let buffer = vec![0; size as usize];
            while limiter.until_n_ready(to_nonzero(size)).await.is_ok()
                && socket.write_all(&buffer).await.is_ok()
            {}
        });
        let error = |measured: f64| format!("{:+.2}%", (measured / rate as f64 - 1.0) * 100.0);
        let theirs = format!("{}, {}", error(speed_limit_rate), error(governor_rate));
        row(&format!("TCP at {rate_text}, error"), &error(ours), "async-speed-limit, governor", &theirs, "");
    }

    for (name, size) in [("1 KiB", 1 << 10), ("64 KiB", 64 << 10)] {
        let duration = Duration::from_millis(500);
        let limited = async |socket| {
            write_until_closed(
                Throttled::new(socket).limit_writes(bucket(100 * MAX_RATE, 10 * MAX_RATE)),
                size,
            )
            .await
        };
        let (ours, bare) = run_alternately(
            11,
            || measure_throughput(duration, limited),
            || measure_throughput(duration, async |socket| write_until_closed(socket, size).await),
        );
        let format_rate = |rate: f64| format!("{:.0} MB/s", rate / 1e6);
        let label = format!("TCP in writes of {name}, limit not reached");
        row(
            &label,
            &format_rate(ours),
            "the bare socket",
            &format_rate(bare),
            &format!("{:.1}%", ours / bare * 100.0),
        );
    }
}
