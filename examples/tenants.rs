//! Four tenants share one link over loopback TCP. Shows each tenant's throughput as tenants join and leave.

use std::time::Duration;

use anyhow::ensure;
use clap::Parser;
use tokio::time::{Instant, sleep};
use tokio_shaper::{Limiter, Policy, Rate, Share};

use shape::flags;
use shape::loopback::{Connection, format_byte_rate};

/// Shares one link among tenants by weight, priority, guarantee and ceiling.
#[derive(Parser)]
struct Args {
    /// The total bandwidth of the link
    #[arg(long, default_value = "10MB/s", allow_hyphen_values = true, value_parser = flags::parse_rate)]
    link: Rate,
    /// The duration of each step, in seconds
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

struct Tenant {
    name: &'static str,
    plan: &'static str,
    limiter: Limiter,
}

/// One step of the scenario.
struct Step {
    description: &'static str,
    /// The number of connections of each tenant during this step.
    connection_counts: [usize; 4],
}

const STEPS: [Step; 6] = [
    Step { description: "only free is active, at its ceiling", connection_counts: [0, 0, 1, 0] },
    Step { description: "basic uses the remaining bandwidth", connection_counts: [0, 1, 1, 0] },
    Step { description: "gold joins, with three times the weight", connection_counts: [1, 1, 1, 0] },
    Step {
        description: "basic opens 20 connections; its share is unchanged",
        connection_counts: [1, 20, 1, 0],
    },
    Step { description: "backup gets its guarantee, despite its priority", connection_counts: [1, 20, 1, 1] },
    Step { description: "gold and basic leave, and backup borrows", connection_counts: [0, 0, 1, 1] },
];
#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    ensure!(args.link.as_per_second() >= 10_000.0, "--link must be at least 10kB/s, got {}", args.link);
    let percent_of_link =
        |percent: f64| Rate::per_second((args.link.as_per_second() * percent / 100.0) as u64);

    let link = Limiter::new(Policy::bandwidth(args.link));
    let tenants = [
        Tenant {
            name: "gold",
            plan: "weight 3",
            limiter: link.child_with(Policy::unlimited(), Share::default().weight(3)),
        },
        Tenant { name: "basic", plan: "weight 1", limiter: link.child(Policy::unlimited()) },
        Tenant {
            name: "free",
            plan: "10% at most",
            limiter: link.child(Policy::bandwidth(percent_of_link(10.0))),
        },
        Tenant {
            name: "backup",
            plan: "20% at least",
            limiter: link.child_with(
                Policy::unlimited(),
                Share::default().priority(-1).guaranteed(percent_of_link(20.0)),
            ),
        },
    ];
    println!("{}{:>13}", tenants.each_ref().map(|tenant| format!("{:>13}", tenant.name)).concat(), "link");
    println!("{}{:>13}", tenants.each_ref().map(|tenant| format!("{:>13}", tenant.plan)).concat(), args.link);

    let mut connections_by_tenant: [Vec<Connection>; 4] = Default::default();
    for step in STEPS {
        for (index, connections) in connections_by_tenant.iter_mut().enumerate() {
            let connection_count = step.connection_counts[index];
            connections.truncate(connection_count);
            while connections.len() < connection_count {
                connections.push(Connection::open(tenants[index].limiter.clone(), 16 * 1024).await?);
            }
        }
        let sum_received_bytes = || {
            connections_by_tenant
                .each_ref()
                .map(|connections| connections.iter().map(Connection::received_bytes).sum::<u64>())
        };
        for second in 0..args.seconds {
            let started_at = Instant::now();
            let bytes_before = sum_received_bytes();
            sleep(Duration::from_secs(1)).await;
            let elapsed_seconds = started_at.elapsed().as_secs_f64();
            let bytes_after = sum_received_bytes();
            let rates =
                [0, 1, 2, 3].map(|index| (bytes_after[index] - bytes_before[index]) as f64 / elapsed_seconds);
            let cells = rates
                .map(|rate| format!("{:>13}", if rate > 0.0 { format_byte_rate(rate) } else { "-".into() }));
            let description = if second == 0 { step.description } else { "" };
            println!("{}{:>13}   {description}", cells.concat(), format_byte_rate(rates.iter().sum()));
        }
    }
    Ok(())
}
