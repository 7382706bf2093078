//! `Batcher`, which combines concurrent calls into one run of the script.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::script::{DECIDE_SCRIPT, KeyOperation, Operation, ScriptArguments, ScriptReply, parse_replies};
use crate::redis::client::{Address, Failure, FailureKind, ScriptClient};
use crate::redis::key_names::extract_slot_prefix;
use crate::sys::lock;

/// The maximum number of calls in a batch, which blocks Redis for a few milliseconds at most.
const MAX_BATCH_SIZE: usize = 256;

/// A batch with at most this many calls, after merging equal ones, is too small to benefit from splitting.
const MAX_UNSPLIT_BATCH_SIZE: usize = 64;

/// The maximum number of operations in one call. With `MAX_BATCH_SIZE`, it keeps a batch's keys within Lua's stack.
pub(super) const MAX_OPERATIONS_PER_CALL: usize = 12;

/// With two batches per server, the server runs one while the next is assembled. Further calls queue locally, so a
/// batch times out only if the server is slow, whatever the backlog.
const MAX_BATCHES_IN_FLIGHT: usize = 2;

/// The backlog at which a debit or a peek is rejected. Other operations cannot simply be retried, so they are
/// accepted up to twice this size.
const MAX_BACKLOG_SIZE: usize = 65_536;

/// A debit or a peek that was queued for more than this many timeouts is not sent.
const MAX_BACKLOG_TIMEOUT_COUNT: u32 = 4;

/// How often a call is retried while its keys are migrating to another server.
const MIGRATION_RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// The reason why Redis did not decide a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BatchError {
    /// Redis is unreachable, timed out or is not serving.
    Outage,
    /// Redis replied with an error, or the key holds a value that this version cannot parse.
    ErrorReply,
    /// The call was not sent, because this process makes calls faster than it can send them.
    Overloaded,
}

/// The operations of one call, which the script applies atomically. Never empty.
pub(super) type KeyOperations = SmallVec<[KeyOperation; 1]>;

struct BatchedCall {
    operations: KeyOperations,
    enqueued_at: Instant,
    reply_sender: oneshot::Sender<Result<ScriptReply, BatchError>>,
}

impl BatchedCall {
    /// The key by which the call is routed. Any other keys of the call are in the same slot.
    fn routing_key(&self) -> &[u8] {
        &self.operations[0].key
    }

    fn send_reply(self, result: Result<ScriptReply, BatchError>) {
        // An error means that the caller has dropped its future.
        _ = self.reply_sender.send(result);
    }
}

pub(crate) struct Batcher {
    shared: Arc<BatcherShared>,
    /// The queue of the dispatch task for each server of a cluster, or a single queue under `None`. Dropping a
    /// sender ends its task.
    queues: Mutex<HashMap<Option<Address>, mpsc::UnboundedSender<BatchedCall>>>,
}

struct BatcherShared {
    client: Arc<ScriptClient>,
    backlog_count: AtomicUsize,
    overloaded_count: AtomicU64,
}

impl Batcher {
    pub(crate) fn new(client: Arc<ScriptClient>) -> Self {
        let shared = BatcherShared { client, backlog_count: 0.into(), overloaded_count: 0.into() };
        Self { shared: Arc::new(shared), queues: Mutex::default() }
    }

    /// The number of calls that are queued and not yet sent.
    pub(crate) fn backlog_count(&self) -> usize {
        self.shared.backlog_count.load(Relaxed)
    }

    /// The number of calls that have failed with `BatchError::Overloaded`.
    pub(crate) fn overloaded_count(&self) -> u64 {
        self.shared.overloaded_count.load(Relaxed)
    }

    /// Queues one call and waits for its reply, in which `granted_count` is 0 or 1.
    pub(super) async fn submit_call(&self, operations: KeyOperations) -> Result<ScriptReply, BatchError> {
        let BatcherShared { client, backlog_count, overloaded_count } = &*self.shared;
        let capacity =
            if operations[0].operation.is_discardable() { MAX_BACKLOG_SIZE } else { 2 * MAX_BACKLOG_SIZE };
        if backlog_count.load(Relaxed) >= capacity {
            overloaded_count.fetch_add(1, Relaxed);
            return Err(BatchError::Overloaded);
        }
        let (reply_sender, reply_receiver) = oneshot::channel();
        self.enqueue_call(BatchedCall { operations, enqueued_at: Instant::now(), reply_sender });
        // After the backlog, a call may wait one timeout for a connection and one for the reply.
        let max_wait = client.timeout.saturating_mul(MAX_BACKLOG_TIMEOUT_COUNT + 2);
        match client.wait_for_task(max_wait, reply_receiver).await {
            Some(Ok(result)) => result,
            Some(Err(_)) | None => {
                client.record_call(Some(&Failure::runtime_stopped()));
                Err(BatchError::Outage)
            }
        }
    }

    fn enqueue_call(&self, call: BatchedCall) {
        let BatcherShared { client, backlog_count, .. } = &*self.shared;
        let shard = client.find_shard(call.routing_key());
        let mut queues = lock(&self.queues);
        let queue = queues.entry(shard).or_insert_with(|| {
            let (sender, receiver) = mpsc::unbounded_channel();
            client.runtime().spawn(dispatch_batches(Arc::clone(&self.shared), receiver));
            sender
        });
        backlog_count.fetch_add(1, Relaxed);
        if queue.send(call).is_err() {
            backlog_count.fetch_sub(1, Relaxed);
        }
    }
}

/// Forms batches from one server's `queue` and sends them, until the `Batcher` is dropped.
async fn dispatch_batches(shared: Arc<BatcherShared>, mut queue: mpsc::UnboundedReceiver<BatchedCall>) {
    let mut in_flight = JoinSet::new();
    let mut last_timeout_at = None;
    loop {
        if in_flight.len() == MAX_BATCHES_IN_FLIGHT {
            if let Some(Ok(timed_out_at)) = in_flight.join_next().await {
                last_timeout_at = last_timeout_at.max(timed_out_at);
            }
        }
        let mut calls = Vec::new();
        let call_count = queue.recv_many(&mut calls, MAX_BATCH_SIZE).await;
        if call_count == 0 {
            in_flight.detach_all();
            return;
        }
        shared.backlog_count.fetch_sub(call_count, Relaxed);
        while let Some(result) = in_flight.try_join_next() {
            last_timeout_at = last_timeout_at.max(result.unwrap_or(None));
        }
        let mut batch = discard_expired_calls(&shared, calls, last_timeout_at);
        // Split a large batch in two. Otherwise all callers receive their replies together, and the server is idle
        // until they call again.
        if in_flight.is_empty() && batch.chunk_by(can_merge_calls).nth(MAX_UNSPLIT_BATCH_SIZE).is_some() {
            let second_half = batch.split_off(batch.len() / 2);
            in_flight.spawn(send_batch_by_slot(Arc::clone(&shared.client), batch));
            batch = second_half;
        }
        if !batch.is_empty() {
            in_flight.spawn(send_batch_by_slot(Arc::clone(&shared.client), batch));
        }
    }
}

/// Fails the calls that have been queued too long, drops the cancelled ones, and returns the others.
fn discard_expired_calls(
    shared: &BatcherShared,
    calls: Vec<BatchedCall>,
    last_timeout_at: Option<Instant>,
) -> Vec<BatchedCall> {
    let backlog_cutoff =
        Instant::now().checked_sub(shared.client.timeout.saturating_mul(MAX_BACKLOG_TIMEOUT_COUNT));
    let mut batch = Vec::with_capacity(calls.len());
    for call in calls {
        if Some(call.enqueued_at) < last_timeout_at {
            // The call was queued behind a batch that timed out, which counts as its own timeout.
            call.send_reply(Err(BatchError::Outage));
        } else if Some(call.enqueued_at) < backlog_cutoff && call.operations[0].operation.is_discardable() {
            shared.overloaded_count.fetch_add(1, Relaxed);
            call.send_reply(Err(BatchError::Overloaded));
        } else if !call.reply_sender.is_closed() {
            // A call that was cancelled while queued must not be debited.
            batch.push(call);
        }
    }
    batch
}

/// Sends `calls` as one batch, or in a cluster as one batch per slot. Returns the time of the latest timeout, if any.
async fn send_batch_by_slot(client: Arc<ScriptClient>, calls: Vec<BatchedCall>) -> Option<Instant> {
    if !client.is_sharded() {
        return send_batch(client, calls).await;
    }
    let batches = partition_calls(calls, extract_slot_prefix);
    let tasks = JoinSet::from_iter(batches.map(|calls| send_batch(Arc::clone(&client), calls)));
    tasks.join_all().await.into_iter().flatten().max()
}

/// Groups `calls` by the result of `extract_partition` for their routing keys.
fn partition_calls(
    calls: Vec<BatchedCall>,
    extract_partition: fn(&[u8]) -> &[u8],
) -> impl Iterator<Item = Vec<BatchedCall>> {
    let mut partitions = HashMap::<_, Vec<_>>::new();
    for call in calls {
        partitions.entry(extract_partition(call.routing_key()).to_vec()).or_default().push(call);
    }
    partitions.into_values()
}

/// Sends one batch. Returns the current time if it timed out.
async fn send_batch(client: Arc<ScriptClient>, calls: Vec<BatchedCall>) -> Option<Instant> {
    let Err(FailedBatch { failure, calls }) = run_batch(&client, calls).await else { return None };
    if failure.kind == FailureKind::CrossSlot {
        for calls_for_key in partition_calls(calls, |key| key) {
            tokio::spawn(retry_during_migration(Arc::clone(&client), calls_for_key));
        }
        return None;
    }
    fail_calls(calls, &failure);
    (failure.kind == FailureKind::Timeout).then(Instant::now)
}

/// Sends calls that have the same routing key. If they use further keys, retries until all of those are on one server
/// or the timeout expires.
async fn retry_during_migration(client: Arc<ScriptClient>, mut calls: Vec<BatchedCall>) {
    let started_at = Instant::now();
    while let Err(FailedBatch { failure, calls: failed_calls }) = run_batch(&client, calls).await {
        if failure.kind != FailureKind::CrossSlot {
            return fail_calls(failed_calls, &failure);
        }
        if started_at.elapsed() + MIGRATION_RETRY_INTERVAL >= client.timeout {
            client.record_call(Some(&failure));
            return fail_calls(failed_calls, &failure);
        }
        calls = failed_calls;
        sleep(MIGRATION_RETRY_INTERVAL).await;
    }
}

fn fail_calls(calls: Vec<BatchedCall>, failure: &Failure) {
    let error =
        if failure.kind == FailureKind::ErrorReply { BatchError::ErrorReply } else { BatchError::Outage };
    for call in calls {
        call.send_reply(Err(error));
    }
}

/// Whether both calls debit the same fixed, nonzero amount from one key, so that the script can decide them together.
fn can_merge_calls(first: &BatchedCall, second: &BatchedCall) -> bool {
    let [KeyOperation { operation: Operation::Debit { min_tokens, max_tokens, .. }, .. }] =
        first.operations[..]
    else {
        return false;
    };
    min_tokens == max_tokens && min_tokens > 0 && first.operations == second.operations
}

/// A batch whose calls have not received a reply.
struct FailedBatch {
    failure: Failure,
    calls: Vec<BatchedCall>,
}

/// Runs the script once, and sends each call its reply.
async fn run_batch(client: &ScriptClient, calls: Vec<BatchedCall>) -> Result<(), FailedBatch> {
    let mut arguments = ScriptArguments::with_capacity(calls.len());
    let mut merged_counts = Vec::with_capacity(calls.len());
    for merged_calls in calls.chunk_by(can_merge_calls) {
        arguments.push_call(&merged_calls[0].operations, merged_calls.len() as u16);
        merged_counts.push(merged_calls.len());
    }
    let result = client
        .run_script(&DECIDE_SCRIPT, calls[0].routing_key(), |command| arguments.append_to(command))
        .await;
    let packed_replies: Vec<u8> = match result {
        Ok(packed_replies) => packed_replies,
        Err(failure) => return Err(FailedBatch { failure, calls }),
    };
    let mut calls = calls.into_iter();
    for (merged_count, merged_reply) in merged_counts.into_iter().zip(parse_replies(&packed_replies)) {
        // Among merged calls, the first `granted_count` were granted.
        for (index, call) in calls.by_ref().take(merged_count).enumerate() {
            call.send_reply(match merged_reply {
                Some(reply) => {
                    let is_granted = (index as u64) < reply.granted_count;
                    Ok(ScriptReply { granted_count: is_granted.into(), ..reply })
                }
                None => Err(BatchError::ErrorReply),
            });
        }
    }
    Ok(())
}
