//! Probes, which check that Redis can decide a call: when the store connects, and after any failure.

use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use tokio::sync::Notify;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::client::{CONNECT_TIMEOUT, Failure, FailureKind, Script, ScriptClient};
use super::error::{Error, ErrorKind};

static PROBE_SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("probe.lua")));

/// The minimum time between two probes of the health monitor.
const PROBE_INTERVAL: Duration = Duration::from_millis(500);

/// The hash tags of this many probe keys cover every slot.
const PROBE_KEY_COUNT: u32 = 1 << 20;

/// Returns once any server that owns slots has passed a probe, so that one failed server of a cluster does not prevent
/// connecting. Then starts the health monitor.
pub(super) async fn connect_and_monitor(client: &Arc<ScriptClient>, prefix: &str) -> Result<(), Error> {
    let was_sharded = client.is_sharded();
    let mut result = probe_any_server(client, prefix).await;
    if client.is_sharded() && !was_sharded {
        // A redirect has shown that the single configured server belongs to a cluster.
        result = client.refresh_topology(CONNECT_TIMEOUT).await;
        if result.is_ok() {
            result = probe_any_server(client, prefix).await;
        }
    }
    result.map_err(|failure| {
        failure.error.with_context(format!("cannot connect to Redis at {}", client.address()))
    })?;
    client.record_probe(None);
    if client.is_sharded() {
        client.probe_requested.notify_one();
    }
    spawn_health_monitor(client, prefix);
    Ok(())
}

/// Starts the health monitor, whose first probe connects.
pub(super) fn connect_in_background(client: &Arc<ScriptClient>, prefix: &str) {
    client.probe_requested.notify_one();
    spawn_health_monitor(client, prefix);
}

fn spawn_health_monitor(client: &Arc<ScriptClient>, prefix: &str) {
    let probe_requested = Arc::clone(&client.probe_requested);
    tokio::spawn(run_health_monitor(Arc::downgrade(client), prefix.to_owned(), probe_requested));
}

/// On each request, probes all servers periodically until they pass. Exits when the client is dropped.
async fn run_health_monitor(client: Weak<ScriptClient>, prefix: String, probe_requested: Arc<Notify>) {
    loop {
        probe_requested.notified().await;
        {
            let Some(client) = client.upgrade() else { return };
            client.record_probe(probe_all_servers(&client, &prefix).await.as_ref().err());
            if !client.lock_health().has_recovered() {
                probe_requested.notify_one();
            }
        }
        sleep(PROBE_INTERVAL).await;
    }
}

async fn probe_any_server(client: &Arc<ScriptClient>, prefix: &str) -> Result<(), Failure> {
    let mut probes = spawn_probes(client, prefix).await?;
    let mut failures = Vec::new();
    while let Some(Ok(result)) = probes.join_next().await {
        match result {
            Ok(()) => return Ok(()),
            Err(failure) => failures.push(failure),
        }
    }
    Err(Failure::select_most_specific(failures))
}

async fn probe_all_servers(client: &Arc<ScriptClient>, prefix: &str) -> Result<(), Failure> {
    let mut probes = spawn_probes(client, prefix).await?;
    while let Some(result) = probes.join_next().await {
        result.unwrap_or_else(|_| Err(Failure::runtime_stopped()))?;
    }
    Ok(())
}

/// Spawns one probe for each server that owns slots.
async fn spawn_probes(
    client: &Arc<ScriptClient>,
    prefix: &str,
) -> Result<JoinSet<Result<(), Failure>>, Failure> {
    let keys = (0..PROBE_KEY_COUNT).map(|index| format!("{prefix}:{{probe={index}}}"));
    let keys = client.select_key_per_server(keys, CONNECT_TIMEOUT).await?;
    Ok(keys.into_iter().map(|key| probe_server(Arc::clone(client), prefix.to_owned(), key)).collect())
}

/// Runs the probe script on the server that owns `key`.
async fn probe_server(client: Arc<ScriptClient>, prefix: String, key: String) -> Result<(), Failure> {
    let failure = match client.run_probe_script::<Vec<String>>(&PROBE_SCRIPT, &key).await {
        Ok(denied_commands) if denied_commands.is_empty() => return Ok(()),
        Ok(denied_commands) => {
            let message = format!("the user's ACL does not allow {}", denied_commands.join(", "));
            Failure { kind: FailureKind::ErrorReply, error: Error::new(ErrorKind::PermissionDenied, message) }
        }
        Err(failure) if failure.kind == FailureKind::ErrorReply => failure,
        Err(failure) => return Err(failure),
    };
    Err(failure.with_context(format!("cannot store limits under {prefix}:*")))
}
