//! A rate-limited consumer for NATS JetStream or Redis Streams.
//!
//! It fetches whole batches into a bounded queue, and the queue paces their delivery to the workers.

mod args;
mod nats;
mod nats_tenants;
mod redis_streams;
mod report;

use clap::Parser;

use self::args::Args;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    if args.server.starts_with("redis://") {
        redis_streams::run_consumer(&args).await
    } else if let Some(tenant_policy) = &args.tenants {
        nats_tenants::run_consumer(&args, tenant_policy).await
    } else {
        nats::run_consumer(&args).await
    }
}
