//! Sends the same bursty load through all six algorithms, and plots the grant times as an SVG.
//!
//! A run takes 7 s. With `--features test-util` it uses virtual time, and its output is deterministic.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use futures_util::future::join_all;
use plotters::prelude::*;
use tokio::time::{Instant, sleep_until};
use tokio_shaper::{Limiter, Policy, Rate};

/// Plots the times at which each algorithm grants the same requests, at a limit of 10 per second.
#[derive(Parser)]
struct Args {
    /// The path of the SVG file to write
    #[arg(long, default_value = "algorithms.svg")]
    out: PathBuf,
}

/// The length of the time axis.
const PLOT_SECONDS: f64 = 7.0;

/// Returns each request's arrival time in milliseconds: a burst just before a window ends, four requests
/// 200 ms apart, and a second burst.
fn generate_arrival_times() -> Vec<u64> {
    (0..25)
        .map(|index| 850 + 4 * index)
        .chain((0..4).map(|index| 3_700 + 200 * index))
        .chain((0..18).map(|index| 4_600 + 4 * index))
        .collect()
}

/// Sends the load through a limiter with `policy`, and returns each request's grant time in seconds.
async fn measure_grant_times(policy: Policy) -> Vec<f64> {
    let limiter = Limiter::new(policy);
    let started_at = Instant::now();
    let mut times = Vec::new();
    for arrival_ms in generate_arrival_times() {
        sleep_until(started_at + Duration::from_millis(arrival_ms)).await;
        limiter.acquire(1).await;
        times.push(started_at.elapsed().as_secs_f64());
    }
    times
}

/// Returns the vertices of a step function that increases by one at each of `times`.
fn build_step_function(times: &[f64]) -> Vec<(f64, usize)> {
    let steps = times.iter().enumerate().flat_map(|(count, &time)| [(time, count), (time, count + 1)]);
    [(0.0, 0)].into_iter().chain(steps).chain([(PLOT_SECONDS, times.len())]).collect()
}

#[cfg_attr(feature = "test-util", tokio::main(flavor = "current_thread", start_paused = true))]
#[cfg_attr(not(feature = "test-util"), tokio::main(flavor = "current_thread"))]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let rate = Rate::per_second(10);
    let policies = [
        ("token bucket, burst 10", Policy::token_bucket(rate, 10)),
        ("leaky bucket", Policy::leaky_bucket(rate)),
        ("fixed window", Policy::fixed_window(rate)),
        ("segmented window, 4 segments", Policy::segmented_window(rate, 4)),
        ("sliding window", Policy::sliding_window(rate)),
        ("sliding log", Policy::sliding_log(rate)),
    ];

    let runs = join_all(policies.iter().map(|(_, policy)| measure_grant_times(policy.clone())));
    let (arrival_times, runs) = tokio::join!(measure_grant_times(Policy::unlimited()), runs);

    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (900, 720)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let title = "Requests so far, at a limit of 10 a second: arrived (grey) and let through (blue)";
        let panels = canvas.titled(title, ("sans-serif", 20))?;
        println!("{:<30} {:>14} {:>18}", "algorithm", "max wait", "max in one second");
        for (((name, _), grant_times), panel) in
            policies.into_iter().zip(runs).zip(panels.split_evenly((3, 2)))
        {
            let delays = grant_times
                .iter()
                .zip(&arrival_times)
                .map(|(granted_at, arrived_at)| granted_at - arrived_at);
            let max_wait = delays.fold(0.0, f64::max);
            let count_grants_in_second = |window_start: &f64| {
                grant_times.iter().filter(|&time| (0.0..0.9995).contains(&(time - window_start))).count()
            };
            let max_grant_count = grant_times.iter().map(count_grants_in_second).max().unwrap_or(0);
            println!("{name:<30} {max_wait:>12.2} s {max_grant_count:>18}");

            let mut chart = ChartBuilder::on(&panel);
            chart.caption(name, ("sans-serif", 17)).margin(8).x_label_area_size(24).y_label_area_size(28);
            let mut chart = chart.build_cartesian_2d(0.0..PLOT_SECONDS, 0..arrival_times.len() + 3)?;
            let format_seconds = |time: &f64| format!("{time} s");
            chart
                .configure_mesh()
                .max_light_lines(1)
                .light_line_style(TRANSPARENT)
                .x_labels(8)
                .y_labels(6)
                .x_label_formatter(&format_seconds)
                .draw()?;
            chart.draw_series(LineSeries::new(
                build_step_function(&arrival_times),
                RGBColor(150, 150, 150).stroke_width(2),
            ))?;
            chart.draw_series(LineSeries::new(
                build_step_function(&grant_times),
                RGBColor(0, 90, 200).stroke_width(2),
            ))?;
        }
        canvas.present()?;
    }
    std::fs::write(&args.out, svg).with_context(|| format!("cannot write to {}", args.out.display()))
}
