//! A JetStream consumer with a rate limit and permits for each tenant, and a pool of workers.
//!
//! The queue holds only as many messages as a tenant can process in a third of `--ack-wait`. Any excess is negatively
//! acknowledged with a redelivery delay, so that it does not block other tenants.

use std::time::Duration;

use anyhow::Context;
use async_nats::jetstream::consumer::PullConsumer;
use async_nats::jetstream::{AckKind, Message};
use futures_util::StreamExt;
use tokio::task::JoinSet;
use tokio_shaper::queue::{Builder, FairSender, PermitReceiver};
use tokio_shaper::{Keyed, Policy, Rate};

use crate::args::Args;
use crate::nats::{is_drained, open_consumer, process_message};
use crate::report::Report;

const MAX_CAPACITY: usize = 10_000;

pub(crate) async fn run_consumer(args: &Args, tenant_policy: &Policy) -> anyhow::Result<()> {
    let redelivery_rate = [tenant_policy, &args.messages]
        .into_iter()
        .filter_map(Policy::rate)
        .min_by(|left, right| left.as_per_second().total_cmp(&right.as_per_second()))
        .unwrap_or(Rate::per_second(MAX_CAPACITY as u64));
    // A message that was negatively acknowledged with a delay still counts as pending. -1 removes the limit on
    // pending messages, so that such messages do not block the delivery of others.
    let mut consumer = open_consumer(args, -1).await?;
    anyhow::ensure!(
        consumer.cached_info().config.max_ack_pending < 0,
        "consumer {} has a `max_ack_pending` limit, which --tenants does not support; use a different --name",
        args.name
    );
    let builder = Builder::new(args.compute_max_held_tokens(&args.messages).min(MAX_CAPACITY))
        .capacity_a_key(args.compute_max_held_tokens(tenant_policy));
    let (sender, receiver) = args.build_tenant_queue(builder)?;

    let report = Report::start(receiver.monitor());
    let mut workers = JoinSet::new();
    for _ in 0..args.workers {
        workers.spawn(run_worker(receiver.clone(), report.clone()));
    }
    let fetch = fetch_messages(consumer.clone(), &sender, redelivery_rate);
    let wait_until_drained = async {
        while !is_drained(&mut consumer).await? {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    };
    tokio::select! {
        result = fetch => result,
        Some(result) = workers.join_next() => result?,
        result = wait_until_drained, if args.drain => result,
    }
}

/// Moves messages from `consumer` to the queue, and schedules the redelivery of those that it rejects.
async fn fetch_messages(
    consumer: PullConsumer,
    sender: &FairSender<String, Message>,
    redelivery_rate: Rate,
) -> anyhow::Result<()> {
    // The debt of this limit spaces a tenant's redeliveries, so that each message is redelivered about once.
    let redeliveries = Keyed::<String>::new(Policy::leaky_bucket(redelivery_rate));
    let mut messages = consumer.messages().await?;
    loop {
        let message = messages.next().await.context("the server has ended the subscription")??;
        let tenant = message.subject.rsplit('.').next().unwrap_or_default().to_owned();
        if let Err(rejected) = sender.try_send(tenant.clone(), message) {
            let retry_delay = rejected.retry_after().unwrap_or(Duration::from_secs(60));
            let delay = retry_delay.saturating_add(redeliveries.charge(&tenant, 1));
            rejected
                .into_inner()
                .ack_with(AckKind::Nak(Some(delay)))
                .await
                .map_err(anyhow::Error::from_boxed)?;
        }
    }
}

async fn run_worker(receiver: PermitReceiver<String, Message>, report: Report) -> anyhow::Result<()> {
    while let Some((tenant, message, _permit)) = receiver.recv().await {
        report.record_message(tenant, process_message(&message).await?);
    }
    Ok(())
}
