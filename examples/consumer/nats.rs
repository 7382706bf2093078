//! A JetStream consumer with rate limits on messages and on bytes.

use std::io::Write;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use async_nats::jetstream::Message;
use async_nats::jetstream::consumer::{PullConsumer, pull};
use futures_util::StreamExt;
use tokio_shaper::queue::{Builder, PacedSender};
use tokio_shaper::{Limiter, Policy, ShapeStreamExt};

use crate::args::Args;

const MAX_BATCH_SIZE: usize = 500;
const QUEUE_CAPACITY: usize = 2 * MAX_BATCH_SIZE;

/// Opens the durable consumer, and creates it with `max_ack_pending` if it does not exist.
pub(crate) async fn open_consumer(args: &Args, max_ack_pending: i64) -> anyhow::Result<PullConsumer> {
    let client = async_nats::connect(&args.server).await.context("cannot connect to the NATS server")?;
    let stream = async_nats::jetstream::new(client).get_stream(&args.stream).await;
    let stream = stream.with_context(|| format!("cannot open the stream {}", args.stream))?;
    let config = pull::Config {
        durable_name: Some(args.name.clone()),
        ack_wait: args.ack_wait(),
        max_ack_pending,
        ..Default::default()
    };
    Ok(stream.get_or_create_consumer(&args.name, config).await?)
}

/// Returns `true` if every message of the stream has been acknowledged.
pub(crate) async fn is_drained(consumer: &mut PullConsumer) -> anyhow::Result<bool> {
    let consumer_info = consumer.info().await?;
    Ok(consumer_info.num_pending == 0 && consumer_info.num_ack_pending == 0)
}

/// Prints and acknowledges `message`, and returns the time at which it was published.
pub(crate) async fn process_message(message: &Message) -> anyhow::Result<SystemTime> {
    let info = message.info().map_err(anyhow::Error::from_boxed)?;
    writeln!(
        std::io::stdout(),
        "{} {} {}",
        info.stream_sequence,
        info.delivered,
        message.payload.escape_ascii()
    )?;
    message.ack().await.map_err(anyhow::Error::from_boxed)?;
    Ok(info.published.into())
}

pub(crate) async fn run_consumer(args: &Args) -> anyhow::Result<()> {
    let consumer = open_consumer(args, QUEUE_CAPACITY as i64).await?;
    let byte_policy = args.bytes.clone().unwrap_or(Policy::unlimited());
    let (sender, receiver) = Builder::new(QUEUE_CAPACITY)
        .cost(|message: &Message| message.payload.len() as u64)
        .paced(Limiter::new(byte_policy.clone()));
    let process_messages = async {
        let mut messages = receiver.throttled(Limiter::new(args.messages.clone()));
        while let Some(message) = messages.next().await {
            process_message(&message).await?;
        }
        anyhow::Ok(())
    };
    // The fetch loop ends only after an error, or once every message is acknowledged.
    tokio::select! {
        result = fetch_messages(args, &byte_policy, consumer, &sender) => result,
        result = process_messages => result,
    }
}

/// Fetches a batch whenever at most one batch is queued. A batch is half of what may be held unacknowledged.
async fn fetch_messages(
    args: &Args,
    byte_policy: &Policy,
    mut consumer: PullConsumer,
    sender: &PacedSender<Message>,
) -> anyhow::Result<()> {
    let max_held_count = args.compute_max_held_tokens(&args.messages);
    let max_held_bytes = args.compute_max_held_tokens(byte_policy);
    // The first message gives an estimate of the size.
    let mut batch_size = 1;
    loop {
        sender.wait_for_capacity(QUEUE_CAPACITY - batch_size).await;
        let mut batch = consumer.fetch().max_messages(batch_size).messages().await?;
        let mut max_message_size = None;
        while let Some(message) = batch.next().await {
            let message = message.map_err(anyhow::Error::from_boxed)?;
            max_message_size = max_message_size.max(Some(message.payload.len().max(1)));
            sender.send(message).await?;
        }
        match max_message_size {
            Some(size) => {
                batch_size = (max_held_count.min(max_held_bytes / size) / 2).clamp(1, MAX_BATCH_SIZE)
            }
            None if args.drain && is_drained(&mut consumer).await? => return Ok(()),
            None => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
