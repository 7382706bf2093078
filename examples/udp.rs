//! Sends paced datagrams over loopback, and plots a histogram of their inter-arrival times.

use std::net::UdpSocket;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use clap::Parser;
use plotters::prelude::*;
use tokio_shaper::{Limiter, Policy, Rate};

use shape::flags;

/// Sends paced datagrams over loopback, with and without the high-resolution timer, and plots their inter-arrival times.
#[derive(Parser)]
struct Args {
    /// The rate, such as 50Mbit/s or 512k
    #[arg(long, default_value = "50Mbit/s", allow_hyphen_values = true, value_parser = flags::parse_rate)]
    rate: Rate,
    /// The size of each datagram, in bytes
    #[arg(long, default_value_t = 1_200, value_parser = clap::value_parser!(u16).range(1..=65_507))]
    size: u16,
    /// The duration of each run, in seconds
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=600))]
    seconds: u32,
    /// Also write the histograms to this SVG file
    #[arg(long)]
    out: Option<PathBuf>,
}

/// The number of histogram bins. Each is a quarter of the target interval wide, up to seven times that
/// interval. The last bin also counts all longer intervals.
const BIN_COUNT: usize = 29;

struct Histogram {
    title: String,
    /// The percentage of the inter-arrival times in each bin.
    bin_percentages: [f64; BIN_COUNT],
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let target_interval_us = f64::from(args.size) * 1e6 / args.rate.as_per_second();
    ensure!(
        target_interval_us <= f64::from(args.seconds) * 1e5,
        "--rate {} sends too few datagrams to measure: each run requires at least 10",
        args.rate
    );
    println!("{} B at {} is one datagram every {target_interval_us:.0} µs.", args.size, args.rate);

    let mut histograms = Vec::new();
    for (timer_name, slack_ms) in [("Tokio's timer", 10), ("the fine timer", 1)] {
        // The burst is one datagram. A slack under 2 ms selects the high-resolution timer.
        let policy = Policy::token_bucket(args.rate, args.size.into()).slack(Duration::from_millis(slack_ms));
        let intervals = measure_intervals(&args, Limiter::new(policy)).await?;
        let to_percent = |count: usize| 100.0 * count as f64 / intervals.len() as f64;
        let on_target_percent = to_percent(
            intervals.iter().filter(|&interval| (interval - target_interval_us).abs() <= 30.0).count(),
        );
        let rate_percent =
            100.0 * target_interval_us * intervals.len() as f64 / intervals.iter().sum::<f64>();
        let title = format!(
            "slack={slack_ms}ms, on {timer_name}: {on_target_percent:.0}% of the gaps within 30 µs of even, at {rate_percent:.1}% of the rate"
        );
        let to_bin_index =
            |interval: f64| ((4.0 * interval / target_interval_us).round() as usize).min(BIN_COUNT - 1);
        let bin_percentages = std::array::from_fn(|index| {
            to_percent(intervals.iter().filter(|&&interval| to_bin_index(interval) == index).count())
        });

        println!("\n{title}");
        for (index, &percentage) in
            bin_percentages.iter().enumerate().filter(|&(_, &percentage)| percentage >= 0.5)
        {
            println!(
                "{:>8.0} µs {percentage:>4.0}% {}",
                index as f64 * target_interval_us / 4.0,
                "█".repeat(percentage as usize / 2)
            );
        }
        histograms.push(Histogram { title, bin_percentages });
    }
    if let Some(path) = args.out {
        plot_histograms(&path, &histograms, target_interval_us)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Sends datagrams at the rate of `limiter`, and returns their inter-arrival times in microseconds.
async fn measure_intervals(args: &Args, limiter: Limiter) -> anyhow::Result<Vec<f64>> {
    let receiver = UdpSocket::bind("127.0.0.1:0")?;
    let socket = tokio::net::UdpSocket::bind("127.0.0.1:0").await?;
    socket.connect(receiver.local_addr()?).await?;
    let run_duration = Duration::from_secs(args.seconds.into());
    receiver.set_read_timeout(Some(run_duration / 4))?;
    let receive_task = tokio::task::spawn_blocking(move || {
        let mut buffer = vec![0; 1 << 16];
        Vec::from_iter(std::iter::from_fn(|| receiver.recv(&mut buffer).ok().map(|_| Instant::now())))
    });

    let started_at = Instant::now();
    let datagram = vec![0; args.size.into()];
    while started_at.elapsed() < run_duration {
        limiter.acquire(datagram.len() as u64).await;
        socket.send(&datagram).await?;
    }
    let arrival_times = receive_task.await?;
    ensure!(arrival_times.len() > 1, "expected at least 2 datagrams, received {}", arrival_times.len());
    Ok(arrival_times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e6).collect())
}

/// Writes the histograms to `path` as an SVG.
fn plot_histograms(path: &Path, histograms: &[Histogram], target_interval_us: f64) -> anyhow::Result<()> {
    let canvas = SVGBackend::new(path, (760, 440)).into_drawing_area();
    let bin_width = target_interval_us / 4.0;
    canvas.fill(&WHITE)?;
    for (area, histogram) in canvas.split_evenly((histograms.len(), 1)).iter().zip(histograms) {
        let mut chart = ChartBuilder::on(area)
            .caption(&histogram.title, ("sans-serif", 16))
            .margin(10)
            .x_label_area_size(36)
            .y_label_area_size(48)
            .build_cartesian_2d(-bin_width / 2.0..(BIN_COUNT as f64 - 0.5) * bin_width, 0.0..100.0)?;
        let format_integer = |value: &f64| format!("{value:.0}");
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh().x_label_formatter(&format_integer).y_label_formatter(&format_integer).y_labels(5);
        mesh.x_desc("the gap between two datagrams, in µs").y_desc("% of gaps").draw()?;
        chart.draw_series(histogram.bin_percentages.iter().enumerate().map(|(index, &percentage)| {
            let bin_center = index as f64 * bin_width;
            Rectangle::new(
                [(bin_center - 0.45 * bin_width, 0.0), (bin_center + 0.45 * bin_width, percentage)],
                RGBColor(31, 119, 180).filled(),
            )
        }))?;
    }
    Ok(canvas.present()?)
}
