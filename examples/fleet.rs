//! Several processes share one bandwidth limit through Redis. One is killed halfway through the run.

use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep};
use tokio_shaper::redis::Store;
use tokio_shaper::{Policy, Rate};

use shape::flags;
use shape::loopback::{Connection, format_byte_rate};

/// Shares one bandwidth limit among processes, kills one, and shows the throughput of each.
#[derive(Parser)]
struct Args {
    /// A Redis URL. By default, a redis-server is started on loopback
    #[arg(long, value_name = "URL", env = "REDIS_URL", hide_env_values = true)]
    redis: Option<String>,
    /// The total bandwidth limit of all processes
    #[arg(long, default_value = "6MB/s", allow_hyphen_values = true, value_parser = flags::parse_rate)]
    rate: Rate,
    /// The number of processes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(2..=16))]
    nodes: u8,
    /// The run time in seconds before the kill, and again after it
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Run as a child process
    #[arg(long, hide = true)]
    node: bool,
}

/// A child process, and the total number of bytes that it last reported.
struct Instance {
    process: Child,
    sent_bytes: Arc<AtomicU64>,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let (url, _server) = match args.redis {
        Some(url) => (url, None),
        None => start_redis().await.map(|(url, server)| (url, Some(server)))?,
    };
    let store = Store::connect(&url).await?;
    if args.node {
        return run_instance(store, args.rate).await;
    }

    let mut instances = Vec::new();
    for _ in 0..args.nodes {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--node", "--rate", &args.rate.to_string()]).env("REDIS_URL", &url);
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines =
            BufReader::new(process.stdout.take().context("the child's stdout is not piped")?).lines();
        let sent_bytes = Arc::new(AtomicU64::new(0));
        instances.push(Instance { process, sent_bytes: Arc::clone(&sent_bytes) });
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                sent_bytes.fetch_max(line.parse().unwrap_or(0), Relaxed);
            }
        });
    }

    println!("{:>4} {:>12}   each process, of {}", "time", "fleet", args.rate);
    for second in 1..=2 * u64::from(args.seconds) {
        let started_at = Instant::now();
        let initial_totals =
            Vec::from_iter(instances.iter().map(|instance| instance.sent_bytes.load(Relaxed)));
        sleep(Duration::from_secs(1)).await;
        let mut rates = Vec::new();
        for (instance, initial_total) in instances.iter().zip(initial_totals) {
            let byte_count = instance.sent_bytes.load(Relaxed) - initial_total;
            rates.push(byte_count as f64 / started_at.elapsed().as_secs_f64());
        }
        let cells: Vec<_> = rates.iter().map(|&rate| format!("{:>13}", format_byte_rate(rate))).collect();
        println!("{second:>3}s {:>12}{}", format_byte_rate(rates.iter().sum::<f64>()), cells.concat());
        if second == u64::from(args.seconds) {
            instances[0].process.kill().await?;
            println!("the first process is killed; its share lapses within two seconds");
        }
    }
    Ok(())
}

/// Sends over loopback TCP at this instance's share of `rate`, and prints the total bytes every 5 ms until
/// the parent process closes the pipe.
async fn run_instance(store: Store, rate: Rate) -> anyhow::Result<()> {
    let connection =
        Connection::open(store.lease("fleet-example", Policy::bandwidth(rate)).await?, 64 * 1024).await?;
    let mut stdout = tokio::io::stdout();
    loop {
        let write_result = stdout.write_all(format!("{}\n", connection.received_bytes()).as_bytes()).await;
        let flush_result = stdout.flush().await;
        if write_result.is_err() || flush_result.is_err() {
            break;
        }
        sleep(Duration::from_millis(5)).await;
    }
    store.leave().await;
    Ok(())
}

/// Starts `redis-server` on a free loopback port, and returns its URL and process once it accepts connections.
async fn start_redis() -> anyhow::Result<(String, Child)> {
    let port = std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    let mut command = Command::new("redis-server");
    command.args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()]).stdout(Stdio::null());
    let mut server = command
        .kill_on_drop(true)
        .spawn()
        .context("cannot start redis-server: install it, or pass --redis URL")?;
    while tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_err() {
        ensure!(server.try_wait()?.is_none(), "redis-server exited during startup");
        sleep(Duration::from_millis(20)).await;
    }
    Ok((format!("redis://127.0.0.1:{port}"), server))
}
