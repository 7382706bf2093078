//! Reduces the job rate by 20% whenever measured CPU usage exceeds 80%, or plots a simulated backend.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use clap::Parser;
use cpu_time::{ProcessTime, ThreadTime};
use plotters::prelude::*;
use tokio_shaper::adaptive::{Aimd, Load};
use tokio_shaper::{Limiter, Policy, Rate};

/// Runs jobs at the rate that uses 80% of one core. The CPU time per job doubles halfway through the run.
#[derive(Parser)]
struct Args {
    /// The duration of the run, in seconds
    #[arg(long, default_value_t = 12, value_parser = clap::value_parser!(u64).range(1..=3_600))]
    seconds: u64,
    /// Instead of running jobs, write an SVG plot of a simulated backend whose capacity halves and recovers
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if let Some(path) = args.plot {
        return plot_simulation(&path);
    }
    let started_at = Instant::now();
    let run_duration = Duration::from_secs(args.seconds);
    let job_limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(1_000)));

    let mut last_cpu_time = ProcessTime::now();
    let mut last_sampled_at = Instant::now();
    let reported_limiter = job_limiter.clone();
    let sample_load = move || {
        let cpu_usage = last_cpu_time.elapsed().div_duration_f64(last_sampled_at.elapsed());
        last_cpu_time = ProcessTime::now();
        last_sampled_at = Instant::now();
        let limit = reported_limiter.effective_policy().rate().map_or(0.0, |rate| rate.as_per_second());
        println!(
            "{:>5.1} s {limit:>6.0} jobs per second {:>4.0}% of a core",
            started_at.elapsed().as_secs_f64(),
            cpu_usage * 100.0
        );
        Load::above(cpu_usage, 0.8)
    };
    let aimd = Aimd::new(Rate::per_second(10), Rate::per_second(1_000)).cut(0.2);
    tokio::spawn(aimd.steer(job_limiter.clone(), Duration::from_millis(300), sample_load));

    let worker = tokio::task::spawn_blocking(move || {
        while started_at.elapsed() < run_duration {
            job_limiter.blocking_acquire(1);
            let initial_cpu_time = ThreadTime::now();
            let job_cost_ms = if started_at.elapsed() < run_duration / 2 { 2 } else { 4 };
            while initial_cpu_time.elapsed() < Duration::from_millis(job_cost_ms) {}
        }
    });
    Ok(worker.await?)
}

/// Simulates 210 s of AIMD control, and writes the backend's capacity and the limit to `path` as an SVG.
fn plot_simulation(path: &Path) -> anyhow::Result<()> {
    let capacity_at = |second: i32| if (60..120).contains(&second) { 400.0 } else { 800.0 };
    let mut aimd = Aimd::new(Rate::per_second(10), Rate::per_second(1_000));
    let mut rate = 1_000.0;
    let mut rates = Vec::new();
    for second in 0..210 {
        rates.push((second, rate));
        rate = aimd.update(Load::above(rate, capacity_at(second))).as_per_second();
    }

    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (800, 320)).into_drawing_area();
        canvas.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&canvas);
        chart.caption(
            "A backend's capacity (grey) and the limit (blue), in requests a second",
            ("sans-serif", 18),
        );
        let mut chart = chart
            .margin(10)
            .x_label_area_size(24)
            .y_label_area_size(44)
            .build_cartesian_2d(0..210, 0.0..1_050.0)?;
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .x_label_formatter(&|second| format!("{second} s"))
            .draw()?;
        chart.draw_series(LineSeries::new(
            (0..210).map(|second| (second, capacity_at(second))),
            RGBColor(150, 150, 150).stroke_width(2),
        ))?;
        chart.draw_series(LineSeries::new(rates, RGBColor(0, 90, 200).stroke_width(2)))?;
        canvas.present()?;
    }
    std::fs::write(path, svg).with_context(|| format!("cannot write to {}", path.display()))
}
