//! The command line, and the queue that it describes.

use std::time::Duration;

use clap::Parser;
use tokio_shaper::queue::{Builder, FairSender, PermitReceiver};
use tokio_shaper::{Keyed, Limiter, Policy};

/// Prints the messages of a NATS JetStream stream or a Redis stream under rate limits, one per line.
///
/// For NATS, a line has the sequence number, the delivery count and the payload.
///
/// For Redis, it has the entry's ID, its `tenant` field, the start and the end of its processing in Unix microseconds, and
/// its `payload` field. Processing takes as many milliseconds as its `work_ms` field says.
#[derive(Parser)]
pub(crate) struct Args {
    /// The address of a NATS server, or a redis:// URL
    #[arg(long, default_value = "127.0.0.1:4222")]
    pub(crate) server: String,
    /// The stream to consume
    #[arg(long)]
    pub(crate) stream: String,
    /// The name of the durable consumer or the consumer group, under which the server stores its position between runs
    #[arg(long, default_value = "shaped")]
    pub(crate) name: String,
    /// The rate limit on messages, such as 500/s,burst=50
    #[arg(long, default_value = "100/s", allow_hyphen_values = true)]
    pub(crate) messages: Policy,
    /// The rate limit on payload bytes, such as 1MB/s. It needs NATS
    #[arg(long, allow_hyphen_values = true, value_parser = Policy::from_bwlimit)]
    pub(crate) bytes: Option<Policy>,
    /// An additional rate limit on each tenant's messages. On NATS, the tenant is the last segment of the subject
    #[arg(long, value_name = "POLICY", num_args = 0..=1, default_missing_value = "10/s", conflicts_with = "bytes")]
    pub(crate) tenants: Option<Policy>,
    /// The number of messages to process concurrently, with --tenants
    #[arg(long, default_value_t = 8, requires = "tenants", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) workers: u16,
    /// The number of one tenant's messages to process concurrently, with --tenants
    #[arg(long, default_value_t = 4, requires = "tenants", value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) permits: u16,
    /// The timeout in seconds after which NATS redelivers an unacknowledged message
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..=86_400))]
    ack_wait: u64,
    /// Exit once every message is acknowledged
    #[arg(long)]
    pub(crate) drain: bool,
}

impl Args {
    pub(crate) fn ack_wait(&self) -> Duration {
        Duration::from_secs(self.ack_wait)
    }

    /// Returns the tokens that `policy` grants in a third of `--ack-wait`, which is the most to hold unacknowledged.
    pub(crate) fn compute_max_held_tokens(&self, policy: &Policy) -> usize {
        policy
            .rate()
            .map_or(usize::MAX, |rate| (rate.as_per_second() * self.ack_wait().as_secs_f64() / 3.0) as usize)
            .max(1)
    }

    /// Builds a queue with the limits of `--messages`, `--tenants` and `--permits`.
    pub(crate) fn build_tenant_queue<T: Send + 'static>(
        &self,
        builder: Builder<T>,
    ) -> anyhow::Result<(FairSender<String, T>, PermitReceiver<String, T>)> {
        let tenant_policy = self.tenants.clone().unwrap_or(Policy::unlimited());
        let tenants = Keyed::builder(tenant_policy).parent(Limiter::new(self.messages.clone())).build()?;
        Ok(builder.fair_with_permits(tenants, self.permits.into()))
    }
}
