//! `ScriptClient`, which routes a script call, follows cluster redirects and records the result.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::{Cmd, FromRedisValue, RedisResult, Value};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use super::address::Address;
use super::connector::Connector;
use super::failure::{Failure, FailureKind};
use super::health::{Health, HealthEvent};
use super::router::{Router, Topology};
use super::server::{CONNECT_TIMEOUT, ServerHandle};
use crate::sys::{current_runtime_id, lock};

/// Enough to follow a slot that has migrated and is migrating again.
const MAX_REDIRECTS: usize = 4;

/// How long a probe is repeated after timeouts, so that one slow reply does not fail `connect`.
const PROBE_RETRY_DURATION: Duration = Duration::from_secs(1);

/// A Lua script and its SHA-1, by which the server caches it.
pub(crate) struct Script {
    source: String,
    hash: String,
}

impl Script {
    pub(crate) fn new(source: impl Into<String>) -> Self {
        let source = source.into();
        let hash = redis::Script::new(&source).get_hash().to_owned();
        Self { source, hash }
    }
}

pub(crate) struct ScriptClient {
    router: Arc<Router>,
    /// How long a call waits for a reply. It may first wait equally long for a connection.
    pub(crate) timeout: Duration,
    health: Mutex<Health>,
    /// Notified when a call fails, and when the client is dropped.
    pub(crate) probe_requested: Arc<Notify>,
}

impl ScriptClient {
    pub(crate) fn new(topology: Topology, connector: Connector, timeout: Duration) -> Arc<Self> {
        Arc::new(Self {
            router: Router::new(topology, connector),
            timeout,
            health: Mutex::default(),
            probe_requested: Arc::default(),
        })
    }

    /// The first configured address, which identifies the store in errors and logs.
    pub(crate) fn address(&self) -> &Address {
        &self.router.connector.seeds[0]
    }

    /// The runtime on which the store's background tasks run.
    pub(crate) fn runtime(&self) -> &Handle {
        &self.router.runtime
    }

    pub(crate) fn lock_health(&self) -> MutexGuard<'_, Health> {
        lock(&self.health)
    }

    /// Returns the cluster server that owns `key`, or `None` if it is unknown or the store is not a cluster.
    pub(crate) fn find_shard(&self, key: &[u8]) -> Option<Address> {
        if self.is_sharded() { self.router.find_owner(key) } else { None }
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.router.is_sharded.load(Relaxed)
    }

    /// Awaits the `result` of one of the store's background tasks.
    ///
    /// On the store's runtime, the task's own timeouts bound the wait. On any other runtime, this returns `None` after
    /// `max_wait`, in case the store's runtime has stalled.
    pub(crate) async fn wait_for_task<T>(
        &self,
        max_wait: Duration,
        result: impl Future<Output = T>,
    ) -> Option<T> {
        if current_runtime_id() == Some(self.runtime().id()) {
            Some(result.await)
        } else {
            Box::pin(timeout(max_wait, result)).await.ok()
        }
    }

    /// Selects one of `keys` for each server that owns slots, and first discovers the topology if necessary.
    pub(crate) async fn select_key_per_server(
        &self,
        keys: impl Iterator<Item = String>,
        timeout: Duration,
    ) -> Result<Vec<String>, Failure> {
        self.router.resolve_owner(b"", timeout).await?;
        Ok(self.router.slot_map().select_key_per_owner(keys))
    }

    /// Fetches the slot map or the primary's address now.
    pub(crate) async fn refresh_topology(&self, timeout: Duration) -> Result<(), Failure> {
        self.router.refresh_topology(timeout).await
    }

    /// Runs `script` at most once on the server that owns `key`, and records the result in the health statistics.
    ///
    /// `append_arguments` appends the key count, the keys and the arguments to the `EVALSHA` or `EVAL` command.
    pub(crate) async fn run_script<T: FromRedisValue>(
        &self,
        script: &Script,
        key: &[u8],
        append_arguments: impl Fn(&mut Cmd),
    ) -> Result<T, Failure> {
        let append_arguments = &append_arguments;
        let evaluate = |connection, is_ask_redirect| {
            evaluate_script(connection, script, append_arguments, is_ask_redirect)
        };
        let get_server = |address| self.router.get_or_create_server(address);
        let result = self.route_call(key, self.timeout, get_server, evaluate).await;
        match result.as_ref().err() {
            // Not recorded, because it is no outage if the caller can resend the keys separately.
            Some(Failure { kind: FailureKind::CrossSlot, .. }) => self.router.is_sharded.store(true, Relaxed),
            failure => self.record_call(failure),
        }
        result
    }

    /// Runs a probe's `script` on `key`, and records nothing.
    ///
    /// It sends `EVAL` within `CONNECT_TIMEOUT`, preceded by `ASKING` in a cluster, to check both permissions. It then
    /// sends `EVALSHA` within the timeout of an ordinary call, and repeats it if that expires.
    pub(crate) async fn run_probe_script<T: FromRedisValue>(
        &self,
        script: &Script,
        key: &str,
    ) -> Result<T, Failure> {
        let append_arguments = &|command: &mut Cmd| _ = command.arg(1).arg(key);
        let get_server = |address| self.router.get_or_create_server(address);
        let is_cluster = !self.router.slot_map().cluster_servers.is_empty();
        let load = |mut connection, is_ask_redirect: bool| async move {
            let command = build_script_command("EVAL", &script.source, append_arguments);
            send_command(&mut connection, command, is_ask_redirect || is_cluster).await
        };
        self.route_call(key.as_bytes(), CONNECT_TIMEOUT, get_server, load).await?;
        let evaluate = |connection, is_ask_redirect| {
            evaluate_script(connection, script, append_arguments, is_ask_redirect)
        };
        let timeout = self.timeout.min(CONNECT_TIMEOUT);
        let retry_deadline = Instant::now() + PROBE_RETRY_DURATION;
        loop {
            match self.route_call(key.as_bytes(), timeout, get_server, evaluate).await {
                Err(failure) if failure.kind == FailureKind::Timeout && Instant::now() < retry_deadline => {}
                result => return result,
            }
        }
    }

    /// Sends `command` to the server that owns `key`, on a connection that no other call uses, so that a large reply does
    /// not delay them. Records nothing.
    #[cfg(feature = "config")]
    pub(crate) async fn query_on_new_connection<T: FromRedisValue>(
        &self,
        command: &Cmd,
        key: &[u8],
        timeout: Duration,
    ) -> Result<T, Failure> {
        let get_server = |address| self.router.get_or_create_server(address).clone_unconnected();
        let send = |mut connection, is_ask_redirect| async move {
            Ok(redis::from_redis_value(
                send_command(&mut connection, command.clone(), is_ask_redirect).await?,
            )?)
        };
        self.route_call(key, timeout, get_server, send).await
    }

    /// Records the result of a call, and logs any change of health. After a failure, it requests a probe.
    pub(crate) fn record_call(&self, failure: Option<&Failure>) {
        let event = self.lock_health().record_call(failure);
        self.report_result(event, failure);
        if failure.is_some() {
            self.probe_requested.notify_one();
        }
    }

    /// Records the result of a probe, and logs any change of health.
    pub(crate) fn record_probe(&self, failure: Option<&Failure>) {
        let event = self.lock_health().record_probe(failure);
        self.report_result(event, failure);
    }

    /// Logs `event`, and refreshes the topology after an outage.
    fn report_result(&self, event: Option<HealthEvent>, failure: Option<&Failure>) {
        if let Some(event) = event {
            event.log(self.address(), failure);
        }
        if failure.is_some_and(|failure| failure.kind != FailureKind::ErrorReply) {
            self.router.request_topology_refresh();
        }
    }

    /// Runs `send` on the server that owns `key`, and again for each redirect. Its second argument is whether the
    /// redirect was an `ASK`.
    async fn route_call<T, F: Future<Output = RedisResult<T>>>(
        &self,
        key: &[u8],
        timeout: Duration,
        get_server: impl Fn(Address) -> Arc<ServerHandle>,
        send: impl Fn(MultiplexedConnection, bool) -> F,
    ) -> Result<T, Failure> {
        let mut server = get_server(self.router.resolve_owner(key, timeout).await?);
        let mut is_ask_redirect = false;
        let mut redirect_count = 0;
        loop {
            let send = &send;
            // A redirect that will be followed is the inner `Err`, so that `run_call` keeps the connection.
            let call = move |connection| async move {
                match send(connection, is_ask_redirect).await {
                    Err(error) if redirect_count == MAX_REDIRECTS || error.redirect_node().is_none() => {
                        Err(error.into())
                    }
                    value_or_redirect => Ok(value_or_redirect),
                }
            };
            let redirect = match server.run_call(timeout, call).await? {
                Ok(value) => return Ok(value),
                Err(redirect) => redirect,
            };
            let target = redirect.redirect_node().and_then(|(address, _)| {
                let (host, port) = address.rsplit_once(':')?;
                server.address.resolve_reported(host, port.parse().ok()?)
            });
            is_ask_redirect = redirect.code() == Some("ASK");
            redirect_count += 1;
            self.router.is_sharded.store(true, Relaxed);
            // An `ASK` applies to one call, and does not change the owner of the slot.
            if !is_ask_redirect {
                self.router.request_topology_refresh();
            }
            server = get_server(target.ok_or(redirect)?);
        }
    }
}

impl Drop for ScriptClient {
    fn drop(&mut self) {
        // Wake the health monitor so that it exits.
        self.probe_requested.notify_one();
    }
}

fn build_script_command(name: &str, hash_or_source: &str, append_arguments: impl Fn(&mut Cmd)) -> Cmd {
    let mut command = redis::cmd(name);
    append_arguments(command.arg(hash_or_source));
    command
}

/// Sends `EVALSHA`, and then `EVAL` if the server has not cached the script.
async fn evaluate_script<T: FromRedisValue>(
    mut connection: MultiplexedConnection,
    script: &Script,
    append_arguments: &impl Fn(&mut Cmd),
    is_ask_redirect: bool,
) -> RedisResult<T> {
    let build_command = |name, hash_or_source| build_script_command(name, hash_or_source, append_arguments);
    let reply =
        match send_command(&mut connection, build_command("EVALSHA", &script.hash), is_ask_redirect).await {
            // `EVAL` caches the script on this server only. Preloading it would require every server to be up.
            Err(error) if error.code() == Some("NOSCRIPT") => {
                send_command(&mut connection, build_command("EVAL", &script.source), is_ask_redirect).await
            }
            reply => reply,
        };
    Ok(redis::from_redis_value(reply?)?)
}

/// Sends `command`. After an `ASK` redirect it is preceded by `ASKING`, which a server that is importing the slot
/// requires.
async fn send_command(
    connection: &mut MultiplexedConnection,
    command: Cmd,
    is_ask_redirect: bool,
) -> RedisResult<Value> {
    if !is_ask_redirect {
        return connection.send_packed_command(&command).await?.extract_error();
    }
    let pipeline = redis::pipe().cmd("ASKING").add_command(command).clone();
    let replies = connection.send_packed_commands(&pipeline, 0, 2).await?;
    let [asking_reply, reply] = <[Value; 2]>::try_from(replies).unwrap_or_default();
    asking_reply.extract_error()?;
    reply.extract_error()
}
