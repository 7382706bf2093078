//! Runs a script at most once on the server that owns its keys: a single server, a primary that Sentinels monitor,
//! or a server of a cluster.
//!
//! The `redis` crate implements the protocol. Its reconnecting and cluster clients are not used, because they resend a
//! command after a lost connection, which would debit twice, and they wait outside any timeout. This client resends a
//! script only after a reply that proves that it did not run.

mod address;
mod connector;
mod discovery;
mod failure;
mod health;
mod role;
mod router;
mod script_client;
mod server;
mod slot_map;
mod timeout;
mod tls;
mod tls_provider;

pub(super) use self::address::Address;
pub(super) use self::connector::{Connector, SentinelCredentials};
pub(super) use self::failure::{Failure, FailureKind};
pub(super) use self::router::Topology;
pub(super) use self::script_client::{Script, ScriptClient};
pub(super) use self::server::CONNECT_TIMEOUT;
pub(super) use self::tls::Certificates;
