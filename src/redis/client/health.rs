//! Tracks the results of calls and probes, for `StoreStats` and for logging state changes.

use std::time::Duration;

use tokio::time::Instant;

use super::address::Address;
use super::failure::{Failure, FailureKind};
use crate::redis::error::ErrorKind;

/// How long no call may fail before an outage ends. While a server is intermittently slow, successes and failures
/// alternate, and this delay reports them as a single outage.
const RECOVERY_DELAY: Duration = Duration::from_secs(1);

/// The minimum time between two log messages about error replies.
const ERROR_REPLY_LOG_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Health {
    pub(crate) call_count: u64,
    pub(crate) failure_count: u64,
    /// Whether the latest probe passed, and no call has met an outage since.
    is_verified: bool,
    last_outage_at: Option<Instant>,
    /// The kind of the error with which an outage was last logged, until its recovery is logged.
    logged_outage: Option<ErrorKind>,
    error_reply_logged_at: Option<Instant>,
}

impl Health {
    pub(crate) fn is_healthy(&self) -> bool {
        self.is_verified && self.last_outage_at.is_none_or(|outage_at| outage_at.elapsed() >= RECOVERY_DELAY)
    }

    /// Records the result of a call. The caller logs the returned event after releasing the lock.
    pub(super) fn record_call(&mut self, failure: Option<&Failure>) -> Option<HealthEvent> {
        self.call_count += 1;
        let failure = failure?;
        self.failure_count += 1;
        if failure.kind != FailureKind::ErrorReply {
            self.is_verified = false;
            self.last_outage_at = Some(Instant::now());
            return if self.logged_outage.is_none() { self.start_outage(failure) } else { None };
        }
        if self.error_reply_logged_at.is_some_and(|logged_at| logged_at.elapsed() < ERROR_REPLY_LOG_INTERVAL)
        {
            return None;
        }
        self.error_reply_logged_at = Some(Instant::now());
        Some(HealthEvent::ErrorReply)
    }

    /// Records the result of a probe. The caller logs the returned event after releasing the lock.
    pub(super) fn record_probe(&mut self, failure: Option<&Failure>) -> Option<HealthEvent> {
        self.is_verified = failure.is_none();
        match failure {
            Some(failure) => self.start_outage(failure),
            None if self.is_healthy() => self.logged_outage.take().map(|_| HealthEvent::Recovered),
            None => None,
        }
    }

    /// Returns an event, unless an outage with the same kind of error is already logged.
    fn start_outage(&mut self, failure: &Failure) -> Option<HealthEvent> {
        let error_kind = failure.error.kind();
        (self.logged_outage.replace(error_kind) != Some(error_kind)).then_some(HealthEvent::OutageStarted)
    }

    /// Whether nothing remains for a further probe to verify or to log.
    pub(crate) fn has_recovered(&self) -> bool {
        self.is_verified && self.logged_outage.is_none()
    }
}

pub(super) enum HealthEvent {
    OutageStarted,
    Recovered,
    ErrorReply,
}

impl HealthEvent {
    pub(super) fn log(self, address: &Address, failure: Option<&Failure>) {
        let error = failure.map(|failure| failure.error.to_string());
        match self {
            Self::OutageStarted => {
                tracing::warn!(redis = %address, error, "Redis is down; limits follow their outage policies");
            }
            Self::Recovered => tracing::info!(redis = %address, "Redis has recovered"),
            Self::ErrorReply => tracing::warn!(redis = %address, error, "Redis replies with errors"),
        }
    }
}
