//! A Redis Streams consumer group with one member, with a rate limit and permits for each tenant.
//!
//! Redis has no negative acknowledgement. An entry whose tenant is full is *deferred*: it stays pending on the server,
//! and only its ID is kept. Once the tenant has capacity for a batch, that batch is fetched again. After a restart, the
//! pending entries are read first, so each tenant's entries always start in order.

use std::collections::{HashMap, VecDeque};
use std::io::Write;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Context;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use redis::streams::{StreamClaimReply, StreamId, StreamReadOptions, StreamReadReply};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_shaper::queue::{Builder, FairSender, PermitReceiver};

use crate::args::Args;
use crate::report::Report;

const BATCH_SIZE: usize = 100;
const TOTAL_CAPACITY: usize = 10_000;
/// New entries are not read while this many are deferred.
const MAX_DEFERRED_COUNT: usize = 1_000_000;
/// The delay after a read that returned a partial batch.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(10);
const MEMBER_NAME: &str = "consumer";

/// The consumer group's commands.
#[derive(Clone)]
struct Group {
    connection: MultiplexedConnection,
    stream: String,
    name: String,
}

impl Group {
    async fn open(args: &Args) -> anyhow::Result<Self> {
        let config = redis::AsyncConnectionConfig::new().set_response_timeout(Some(RESPONSE_TIMEOUT));
        let client =
            redis::Client::open(args.server.as_str()).context("--server is not a valid Redis URL")?;
        let connection = client.get_multiplexed_async_connection_with_config(&config).await;
        let mut connection = connection.context("cannot connect to the Redis server")?;
        match connection.xgroup_create_mkstream::<_, _, _, ()>(&args.stream, &args.name, "0").await {
            Err(error) if error.code() == Some("BUSYGROUP") => {}
            result => result.with_context(|| format!("cannot open the stream {}", args.stream))?,
        }
        Ok(Self { connection, stream: args.stream.clone(), name: args.name.clone() })
    }

    /// Reads a batch of the pending entries after `pending_cursor`, or of new entries if that is `None`.
    async fn read_entries(&mut self, pending_cursor: Option<&str>) -> anyhow::Result<Vec<StreamId>> {
        let options = StreamReadOptions::default().group(&self.name, MEMBER_NAME).count(BATCH_SIZE);
        let start_id = pending_cursor.unwrap_or(">");
        let reply: StreamReadReply =
            self.connection.xread_options(&[&self.stream], &[start_id], &options).await?;
        Ok(reply.keys.into_iter().flat_map(|stream| stream.ids).collect())
    }

    async fn claim_entries(&mut self, ids: &[String]) -> anyhow::Result<Vec<StreamId>> {
        let reply: StreamClaimReply =
            self.connection.xclaim(&self.stream, &self.name, MEMBER_NAME, 0, ids).await?;
        Ok(reply.ids)
    }

    async fn acknowledge_entry(&mut self, id: &str) -> anyhow::Result<()> {
        Ok(self.connection.xack(&self.stream, &self.name, &[id]).await?)
    }
}

pub(crate) async fn run_consumer(args: &Args) -> anyhow::Result<()> {
    anyhow::ensure!(args.bytes.is_none(), "--bytes needs a NATS server");
    let group = Group::open(args).await?;
    let (sender, receiver) =
        args.build_tenant_queue(Builder::new(TOTAL_CAPACITY).capacity_a_key(2 * BATCH_SIZE))?;
    let report = Report::start(receiver.monitor());
    let mut workers = JoinSet::new();
    for _ in 0..args.workers {
        workers.spawn(run_worker(group.clone(), receiver.clone(), report.clone()));
    }
    let fetcher = Fetcher {
        group,
        sender,
        deferred_ids: HashMap::new(),
        capacity_waits: FuturesUnordered::new(),
        fetch_count: 0,
        fetched_entry_count: 0,
    };
    let join_workers = async {
        while let Some(result) = workers.join_next().await {
            result??;
        }
        Ok(())
    };
    tokio::try_join!(fetcher.fetch_entries(args.drain), join_workers).map(drop)
}

/// Moves entries from the server to the queue. Dropping it closes the queue.
struct Fetcher {
    group: Group,
    sender: FairSender<String, StreamId>,
    /// The deferred entries of each tenant that has any, in order.
    deferred_ids: HashMap<String, VecDeque<String>>,
    /// One future per tenant in `deferred_ids`. It returns the tenant once that has capacity for a batch.
    capacity_waits: FuturesUnordered<LocalBoxFuture<'static, String>>,
    fetch_count: usize,
    fetched_entry_count: usize,
}

impl Fetcher {
    /// Runs until an error occurs or, if `stops_when_drained`, until every entry has been enqueued.
    async fn fetch_entries(mut self, stops_when_drained: bool) -> anyhow::Result<()> {
        let mut pending_cursor = Some("0".to_owned());
        let mut next_read_at = Instant::now();
        loop {
            let can_read = self.deferred_ids.values().map(VecDeque::len).sum::<usize>() < MAX_DEFERRED_COUNT;
            tokio::select! {
                Some(tenant) = self.capacity_waits.next() => {
                    self.refetch_entries(tenant).await?;
                    continue;
                }
                () = sleep_until(next_read_at), if can_read => {}
            }
            let entries = self.group.read_entries(pending_cursor.as_deref()).await?;
            self.record_fetch(&entries);
            if pending_cursor.is_some() {
                pending_cursor = entries.get(BATCH_SIZE - 1).map(|last_entry| last_entry.id.clone());
            } else if stops_when_drained && entries.is_empty() && self.deferred_ids.is_empty() {
                eprintln!("fetched {} entries in {} calls", self.fetched_entry_count, self.fetch_count);
                return Ok(());
            } else if entries.len() < BATCH_SIZE {
                next_read_at = Instant::now() + POLL_INTERVAL;
            }
            entries.into_iter().for_each(|entry| self.enqueue_or_defer(entry));
        }
    }

    /// Fetches and enqueues the first batch of the deferred entries of `tenant`.
    async fn refetch_entries(&mut self, tenant: String) -> anyhow::Result<()> {
        let mut ids = self.deferred_ids.remove(&tenant).unwrap_or_default();
        let batch_ids = Vec::from_iter(ids.drain(..BATCH_SIZE.min(ids.len())));
        let entries = self.group.claim_entries(&batch_ids).await?;
        self.record_fetch(&entries);
        let mut entries = entries.into_iter();
        let rejected = entries.find_map(|entry| self.sender.try_send(tenant.clone(), entry).err());
        for entry in rejected.map(|rejected| rejected.into_inner()).into_iter().chain(entries).rev() {
            ids.push_front(entry.id);
        }
        if !ids.is_empty() {
            self.defer_tenant(tenant, ids);
        }
        Ok(())
    }

    fn enqueue_or_defer(&mut self, entry: StreamId) {
        let tenant: String = entry.get("tenant").unwrap_or_default();
        if let Some(ids) = self.deferred_ids.get_mut(&tenant) {
            ids.push_back(entry.id);
        } else if let Err(rejected) = self.sender.try_send(tenant.clone(), entry) {
            self.defer_tenant(tenant, [rejected.into_inner().id].into());
        }
    }

    fn defer_tenant(&mut self, tenant: String, ids: VecDeque<String>) {
        self.deferred_ids.insert(tenant.clone(), ids);
        let sender = self.sender.clone();
        let wait_for_capacity = async move {
            sender.wait_for_capacity(&tenant, BATCH_SIZE).await;
            tenant
        };
        self.capacity_waits.push(wait_for_capacity.boxed_local());
    }

    fn record_fetch(&mut self, entries: &[StreamId]) {
        self.fetch_count += 1;
        self.fetched_entry_count += entries.len();
    }
}

async fn run_worker(
    mut group: Group,
    receiver: PermitReceiver<String, StreamId>,
    report: Report,
) -> anyhow::Result<()> {
    while let Some((tenant, entry, _permit)) = receiver.recv().await {
        let start_micros = UNIX_EPOCH.elapsed()?.as_micros();
        if let Some(work_ms) = entry.get("work_ms") {
            sleep(Duration::from_millis(work_ms)).await;
        }
        let end_micros = UNIX_EPOCH.elapsed()?.as_micros();
        let payload: Vec<u8> = entry.get("payload").unwrap_or_default();
        writeln!(
            std::io::stdout(),
            "{} {} {start_micros} {end_micros} {}",
            entry.id,
            tenant.escape_debug(),
            payload.escape_ascii()
        )?;
        group.acknowledge_entry(&entry.id).await?;
        report.record_message(tenant, parse_publication_time(&entry.id).unwrap_or_else(SystemTime::now));
    }
    Ok(())
}

/// An ID that Redis generated starts with the Unix time in milliseconds.
fn parse_publication_time(id: &str) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_millis(id.split_once('-')?.0.parse().ok()?))
}
