//! Queries several Sentinels or servers of a cluster, and ranks their replies, because any of them may be stale.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use redis::{Cmd, Value, from_redis_value_ref};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::address::Address;
use super::failure::{Failure, FailureKind};
use super::role::check_role;
use super::server::ServerHandle;
use super::slot_map::SlotMap;

/// How long the other servers may take after the first vote.
const VOTE_TIMEOUT: Duration = Duration::from_millis(500);

/// A value that `count` servers reported.
struct Vote<T> {
    value: T,
    count: usize,
}

/// Returns the primary of `service`: the one that most of the `sentinels` report, or else the one with the most votes
/// that is reachable and not a replica. `current_primary` wins a tie.
pub(super) async fn fetch_primary(
    sentinels: &[Arc<ServerHandle>],
    service: &str,
    current_primary: Option<Address>,
    get_server: impl Fn(Address) -> Arc<ServerHandle>,
    timeout: Duration,
) -> Result<Address, Failure> {
    let command = redis::cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(service).clone();
    let parse_reply = |sentinel: &Address, reply: &Value| {
        let (host, port) = from_redis_value_ref::<(String, u16)>(reply).ok()?;
        sentinel.resolve_reported(&host, port)
    };
    let mut votes = collect_votes(sentinels, &command, parse_reply, timeout)
        .await
        .map_err(|failure| failure.with_context("cannot query any Sentinel"))?;
    votes.sort_by_key(|vote| Reverse((vote.count, Some(&vote.value) == current_primary.as_ref())));
    let mut last_failure =
        Failure::new(FailureKind::Unreachable, format!("no Sentinel monitors a service named {service:?}"));
    for Vote { value: address, count } in votes {
        if is_majority(count, sentinels) {
            return Ok(address);
        }
        let check_primary = |mut connection: redis::aio::MultiplexedConnection| async move {
            check_role(&connection.send_packed_command(&redis::cmd("HELLO")).await?)
        };
        match get_server(address.clone()).run_call(timeout, check_primary).await {
            Ok(()) => return Ok(address),
            Err(failure) => last_failure = failure,
        }
    }
    Err(last_failure)
}

/// Returns the non-empty slot map that most of `servers` report. A map that differs from `current_map` wins a tie,
/// because only a failure or a redirect causes a refresh.
pub(super) async fn fetch_slot_map(
    servers: &[Arc<ServerHandle>],
    current_map: &SlotMap,
    timeout: Duration,
) -> Result<SlotMap, Failure> {
    let parse_reply = |address: &Address, reply: &Value| {
        Some(SlotMap::parse(address, reply)).filter(|slot_map| !slot_map.is_empty())
    };
    let votes = collect_votes(servers, redis::cmd("CLUSTER").arg("SLOTS"), parse_reply, timeout)
        .await
        .map_err(|failure| failure.with_context("`CLUSTER SLOTS` failed"))?;
    let winner = votes.into_iter().max_by_key(|vote| (vote.count, vote.value != *current_map));
    winner
        .map(|vote| vote.value)
        .ok_or_else(|| Failure::new(FailureKind::NotServing, "the cluster has no assigned slots"))
}

fn is_majority(vote_count: usize, servers: &[Arc<ServerHandle>]) -> bool {
    2 * vote_count > servers.len()
}

/// Sends `command` to all `servers`, and counts the parsed replies until one has a majority or `VOTE_TIMEOUT` passes.
/// Fails only if no server replies successfully.
async fn collect_votes<T: PartialEq>(
    servers: &[Arc<ServerHandle>],
    command: &Cmd,
    parse_reply: impl Fn(&Address, &Value) -> Option<T>,
    timeout: Duration,
) -> Result<Vec<Vote<T>>, Failure> {
    let mut queries = spawn_queries(servers, command, timeout);
    let mut votes: Vec<Vote<T>> = Vec::new();
    let mut failures = Vec::new();
    let mut deadline = None;
    while !votes.iter().any(|vote| is_majority(vote.count, servers)) {
        let next_query = match deadline {
            Some(deadline) => timeout_at(deadline, queries.join_next()).await.unwrap_or_default(),
            None => queries.join_next().await,
        };
        let Some(Ok((address, result))) = next_query else { break };
        match result.map(|reply| parse_reply(&address, &reply)) {
            Ok(Some(value)) => {
                deadline.get_or_insert_with(|| Instant::now() + VOTE_TIMEOUT);
                match votes.iter_mut().find(|vote| vote.value == value) {
                    Some(vote) => vote.count += 1,
                    None => votes.push(Vote { value, count: 1 }),
                }
            }
            Ok(None) => {}
            Err(failure) => failures.push(failure),
        }
    }
    // Cancelling a query could close its connection.
    queries.detach_all();
    if failures.len() < servers.len() {
        return Ok(votes);
    }
    Err(Failure::select_most_specific(failures).into_unreachable())
}

/// Sends `command` to all `servers` concurrently. Each task returns its server's address and result.
fn spawn_queries(
    servers: &[Arc<ServerHandle>],
    command: &Cmd,
    timeout: Duration,
) -> JoinSet<(Address, Result<Value, Failure>)> {
    let mut queries = JoinSet::new();
    for server in servers {
        let server = Arc::clone(server);
        let command = command.clone();
        queries.spawn(async move {
            let query = |mut connection| async move { Ok(command.query_async(&mut connection).await?) };
            (server.address.clone(), server.run_call(timeout, query).await)
        });
    }
    queries
}
