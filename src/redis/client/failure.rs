//! The classification of a failed call, which determines whether to reconnect, retry or apply the outage policy.

use redis::RedisError;

use crate::redis::error::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    /// No reply arrived within the timeout.
    Timeout,
    /// The connection could not be opened, or it broke.
    Unreachable,
    /// The server is temporarily not serving requests, for example during a failover.
    NotServing,
    /// The keys are in different slots, or some of them have migrated. The script did not run.
    CrossSlot,
    /// The server is up and replied with any other error, for example because it is out of memory.
    ErrorReply,
}

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) kind: FailureKind,
    /// What to log or to return to the caller.
    pub(crate) error: Error,
}

impl Failure {
    /// Creates a failure that the client detected itself, which has no underlying error.
    pub(crate) fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, error: Error::new(ErrorKind::Unavailable, message) }
    }

    /// The failure of a call whose background task does not run.
    pub(crate) fn runtime_stopped() -> Self {
        Self::new(FailureKind::Unreachable, "the runtime on which the store connected is not running")
    }

    /// Selects the failure to report when every server has failed: preferably one that a retry will not fix.
    pub(crate) fn select_most_specific(failures: Vec<Self>) -> Self {
        let is_transient = |failure: &Self| failure.error.kind() == ErrorKind::Unavailable;
        failures.into_iter().min_by_key(is_transient).unwrap_or_else(Self::runtime_stopped)
    }

    /// Prefixes the message with `context`.
    pub(crate) fn with_context(self, context: impl std::fmt::Display) -> Self {
        Self { error: self.error.with_context(context), ..self }
    }

    /// Reclassifies the failure so that it counts as an outage. The reported error is unchanged.
    pub(super) fn into_unreachable(self) -> Self {
        Self { kind: FailureKind::Unreachable, ..self }
    }
}

impl From<RedisError> for Failure {
    fn from(error: RedisError) -> Self {
        let kind = match extract_error_code(&error) {
            None => FailureKind::Unreachable,
            Some("CROSSSLOT" | "TRYAGAIN") => FailureKind::CrossSlot,
            Some(
                "LOADING" | "BUSY" | "CLUSTERDOWN" | "MASTERDOWN" | "READONLY" | "NOREPLICAS" | "MOVED"
                | "ASK",
            ) => FailureKind::NotServing,
            Some(_) => FailureKind::ErrorReply,
        };
        let error_kind = if is_permission_error(&error) {
            ErrorKind::PermissionDenied
        } else if kind == FailureKind::ErrorReply {
            ErrorKind::ErrorReply
        } else {
            ErrorKind::Unavailable
        };
        Self { kind, error: Error::from_source(error_kind, error) }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Self { kind: FailureKind::Unreachable, error: Error::from_source(ErrorKind::Unavailable, error) }
    }
}

/// Returns the code of an error reply. If a command fails inside a script, Redis 6 replies with the code `ERR`, and
/// quotes the command's own reply, such as `: -READONLY ...`.
fn extract_error_code(error: &RedisError) -> Option<&str> {
    let code = error.code()?;
    let quoted_reply = error.detail().and_then(|detail| detail.split_once(": -")).filter(|_| code == "ERR");
    Some(quoted_reply.and_then(|(_, reply)| reply.split(' ').next()).unwrap_or(code))
}

fn is_permission_error(error: &RedisError) -> bool {
    error.kind() == redis::ErrorKind::AuthenticationFailed
        || matches!(error.code(), Some("NOAUTH" | "WRONGPASS" | "NOPERM"))
        // For a denied `SELECT`, the `redis` crate keeps the text of the reply but not its code.
        || error.detail().is_some_and(|detail| detail.contains("has no permissions"))
}
