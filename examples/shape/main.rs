//! Throttles TCP connections with one shared limit, changes the limit halfway through, and compares the
//! configured rate with the received throughput. Each connection can have its own limit, in addition or instead.

use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use cpu_time::ProcessTime;
use tokio::time::{Instant, sleep_until};
use tokio_shaper::{Limiter, Policy, Rate};

use shape::flags;
use shape::loopback::{Connection, format_byte_rate};

/// Shares one bandwidth limit among loopback TCP connections, and measures their throughput.
#[derive(Parser)]
struct Args {
    /// The limit for the first half
    #[arg(long, default_value = "4MB/s", allow_hyphen_values = true, value_parser = flags::parse_rate)]
    rate: Rate,
    /// The limit for the second half
    #[arg(long, default_value = "1MB/s", allow_hyphen_values = true, value_parser = flags::parse_rate)]
    then: Rate,
    /// A limit on each connection, in addition to the shared limit
    #[arg(long, allow_hyphen_values = true, value_parser = flags::parse_rate)]
    each: Option<Rate>,
    /// Omit the shared limit, so that each connection has only the limit of --each
    #[arg(long, requires = "each", conflicts_with_all = ["rate", "then"])]
    independent: bool,
    /// Also print how often the sending tasks are woken per second
    #[arg(long)]
    wakes: bool,
    /// The number of connections
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=10_000))]
    connections: u16,
    /// The duration of each half, in seconds
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let rates = [Some(args.rate), Some(args.then), args.each];
    ensure!(
        rates.iter().flatten().all(|rate| rate.amount() > 0),
        "--rate, --then and --each must be greater than zero"
    );
    // This process holds both sockets of each connection.
    let descriptor_count = 2 * u64::from(args.connections) + 32;
    let descriptor_limit =
        rlimit::increase_nofile_limit(descriptor_count).context("cannot raise the limit on open files")?;
    ensure!(
        descriptor_limit >= descriptor_count,
        "--connections requires {descriptor_count} file descriptors, but the system limit is {descriptor_limit}"
    );

    // Block all traffic until every connection is open. Each limiter then starts empty, so the measured rate
    // includes no initial burst.
    let shared_limiter = Limiter::new(Policy::blocked());
    let mut connections = Vec::new();
    let mut connection_limits = Vec::new();
    for index in 0..args.connections {
        let limiter = match args.each {
            Some(_) if args.independent => Limiter::new(Policy::blocked()),
            Some(_) => shared_limiter.child(Policy::blocked()),
            None => shared_limiter.clone(),
        };
        // Messages are 1, 4, 16 or 64 KiB. Their size does not affect a connection's share.
        connections.push(Connection::open(limiter.clone(), 1024 << (index % 4 * 2)).await?);
        if let Some(rate) = args.each {
            connection_limits.push((limiter, rate));
        }
    }
    for (limiter, rate) in connection_limits {
        limiter.set_policy(Policy::bandwidth(rate));
    }
    let max_total_rate =
        args.each.map_or(f64::MAX, |rate| rate.as_per_second() * f64::from(args.connections));

    let wakes_heading = if args.wakes { "   wakes/s" } else { "" };
    println!("{:>4} {:>12} {:>12} {:>6}{wakes_heading}   each connection", "time", "set", "measured", "CPU");
    let started_at = Instant::now();
    let mut second = 0;
    let mut results = Vec::new();
    for rate in [args.rate, args.then] {
        shared_limiter.set_policy(Policy::bandwidth(rate));
        let expected_rate =
            if args.independent { max_total_rate } else { rate.as_per_second().min(max_total_rate) };
        let first_sample = Sample::capture(&connections);
        let mut last_sample = first_sample.clone();
        for _ in 0..args.seconds {
            second += 1;
            sleep_until(started_at + Duration::from_secs(second)).await;
            let sample = Sample::capture(&connections);
            let Measurement { connection_rates, cpu_percent, wake_rate } = sample.measure_since(&last_sample);
            let cells: String = connection_rates
                .iter()
                .take(6)
                .map(|&rate| format!(" {:>12}", format_byte_rate(rate)))
                .collect();
            let expected_text = format_byte_rate(expected_rate);
            let measured_text = format_byte_rate(connection_rates.iter().sum());
            let wakes_cell = if args.wakes { format!(" {wake_rate:>9.0}") } else { String::new() };
            println!(
                "{second:>3}s {expected_text:>12} {measured_text:>12} {cpu_percent:>5.1}%{wakes_cell}{cells}"
            );
            last_sample = sample;
        }
        results.push((expected_rate, last_sample.measure_since(&first_sample)));
    }

    println!("\nCPU is the percentage of one core used by both ends of all connections.");
    println!(
        "{:>12} {:>12} {:>8} {:>14} {:>14} {:>6}",
        "set", "measured", "error", "slowest", "fastest", "CPU"
    );
    for (expected_rate, Measurement { connection_rates, cpu_percent, .. }) in results {
        let measured_rate: f64 = connection_rates.iter().sum();
        println!(
            "{:>12} {:>12} {:>+7.2}% {:>14} {:>14} {cpu_percent:>5.1}%",
            format_byte_rate(expected_rate),
            format_byte_rate(measured_rate),
            (measured_rate / expected_rate - 1.0) * 100.0,
            format_byte_rate(connection_rates.iter().copied().fold(f64::MAX, f64::min)),
            format_byte_rate(connection_rates.iter().copied().fold(0.0, f64::max)),
        );
    }
    Ok(())
}

/// The throughput and CPU usage between two samples.
struct Measurement {
    /// Bytes per second, for each connection.
    connection_rates: Vec<f64>,
    /// The percentage of one core that the process used.
    cpu_percent: f64,
    /// Polls of the sending tasks per second.
    wake_rate: f64,
}

/// The cumulative counters at one point in time.
#[derive(Clone)]
struct Sample {
    captured_at: Instant,
    cpu_time: ProcessTime,
    received_bytes: Vec<u64>,
    poll_count: u64,
}

impl Sample {
    fn capture(connections: &[Connection]) -> Self {
        Self {
            captured_at: Instant::now(),
            cpu_time: ProcessTime::now(),
            received_bytes: connections.iter().map(Connection::received_bytes).collect(),
            poll_count: connections.iter().map(Connection::sender_poll_count).sum(),
        }
    }

    fn measure_since(&self, earlier: &Self) -> Measurement {
        let seconds = (self.captured_at - earlier.captured_at).as_secs_f64();
        let totals = earlier.received_bytes.iter().zip(&self.received_bytes);
        Measurement {
            connection_rates: totals.map(|(before, after)| (after - before) as f64 / seconds).collect(),
            cpu_percent: self.cpu_time.duration_since(earlier.cpu_time).as_secs_f64() / seconds * 100.0,
            wake_rate: (self.poll_count - earlier.poll_count) as f64 / seconds,
        }
    }
}
