//! `Store`, the handle from which exact limits and leases are created.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::client::ScriptClient;
use super::error::Error;
use super::exact::group;
use super::exact::keyed::ExactKeyed;
use super::exact::limit::ExactLimit;
use super::exact::limiter::ExactLimiter;
use super::key_names::{KeyNames, escape_name};
use super::lease::start_lease;
use super::outage::Outage;
use super::shared::StoreShared;
use crate::denied::Denied;
use crate::limiter::Limiter;
use crate::policy::Policy;

/// A connection to Redis or Valkey, from which limits are created. Clones share the connection.
///
/// Instances share a limit by giving it the same name. The store reconnects after any outage, and reports state
/// changes through `tracing` and in its [stats](Self::stats). Its background tasks run on the runtime that connected.
#[derive(Clone)]
pub struct Store {
    pub(super) shared: Arc<StoreShared>,
    group: Option<String>,
    outage: Option<Outage>,
}

// No caller code runs while the shared state is being modified, so a caller's panic cannot leave it inconsistent.
impl UnwindSafe for Store {}
impl RefUnwindSafe for Store {}

/// The health and the counters of a [`Store`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StoreStats {
    /// Whether Redis can decide calls. After a call fails, it is `false` until
    /// [probes](crate::guide::fleet#connecting) pass. An error that concerns one key has no effect.
    pub healthy: bool,
    /// The number of script calls attempted. One script call may contain many decisions.
    pub calls: u64,
    /// The number of script calls that received an error reply, or no reply within the timeout.
    pub failures: u64,
    /// The number of exact calls that are queued in this process and not yet sent.
    pub backlog: usize,
    /// The number of exact calls that were never sent, because the backlog was full or they were queued too long.
    pub overloaded: u64,
    /// The number of leases that are being renewed.
    pub leases: usize,
    /// The number of those leases that have expired and follow their outage policy.
    pub lapsed_leases: usize,
}

impl Store {
    pub(super) fn new(client: Arc<ScriptClient>, prefix: &str) -> Self {
        let prefix = prefix.split(':').map(escape_name).collect::<Vec<_>>().join(":");
        Self { shared: StoreShared::new(client, prefix), group: None, outage: None }
    }

    pub(super) fn key_names(&self, name: &str) -> KeyNames {
        KeyNames { prefix: self.shared.prefix.clone(), group: self.group.clone(), name: escape_name(name) }
    }

    fn create_exact_limit(&self, name: &str, policy: Policy) -> Result<Arc<ExactLimit>, Error> {
        ExactLimit::new(Arc::clone(&self.shared), self.key_names(name), self.outage.clone(), policy)
    }

    /// Returns a store on the same connection whose limits follow `outage` while Redis is unavailable.
    ///
    /// The [guide](crate::guide::fleet#when-redis-fails) describes the default, and gives the bounds under each fault.
    #[must_use]
    pub fn on_outage(&self, outage: Outage) -> Self {
        Self { outage: Some(outage), ..self.clone() }
    }

    /// Returns a store on the same connection whose limits form the group `name`, so that
    /// [`try_acquire_all`](Self::try_acquire_all) can debit them atomically.
    ///
    /// In a cluster, all keys of a group are on one server.
    #[must_use]
    pub fn group(&self, name: &str) -> Self {
        Self { group: Some(escape_name(name)), ..self.clone() }
    }

    /// Creates an exact limit that all instances share. `policy` may use any algorithm.
    ///
    /// # Errors
    ///
    /// [`UnsupportedPolicy`](super::ErrorKind::UnsupportedPolicy), if `policy` has an `initial` balance, an amount
    /// above 2^50, or a period that exceeds 35 years or is not a whole number of microseconds.
    pub fn limiter(&self, name: &str, policy: Policy) -> Result<ExactLimiter, Error> {
        let limit = self.create_exact_limit(name, policy)?;
        let key = limit.key_names.single_limit_key().into();
        Ok(ExactLimiter::new(limit, key))
    }

    /// Creates an exact limit with a separate balance for each client key.
    ///
    /// # Errors
    ///
    /// The same as for [`limiter`](Self::limiter).
    pub fn keyed(&self, name: &str, policy: Policy) -> Result<ExactKeyed, Error> {
        Ok(ExactKeyed { limit: self.create_exact_limit(name, policy)? })
    }

    /// Atomically debits each cost from its limit, or debits none of them.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::try_acquire`]. The retry time is the longest among the limits.
    ///
    /// # Panics
    ///
    /// Panics if `costs` has more than 12 entries, or if a limit was not created from this [group](Self::group).
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn try_acquire_all(&self, costs: &[(&ExactLimiter, u64)]) -> Result<(), Denied> {
        group::assert_same_group(&self.shared, &self.group, costs.iter().map(|&(limiter, _)| limiter));
        group::try_debit_all(costs).await?;
        for &(limiter, tokens) in costs {
            limiter.limit.record_grant(tokens, 0);
        }
        Ok(())
    }

    /// Returns a local [`Limiter`] that is capped at this instance's share of a token bucket.
    ///
    /// The limiter works with every adapter and makes no Redis call per decision. The [guide](crate::guide::fleet#leases)
    /// describes how shares follow demand. The balance starts at zero. The call returns once the other instances have
    /// released a share, which typically takes one renewal interval and at most 3 s.
    ///
    /// `set_policy` on the limiter immediately changes the limit to which this instance applies its share. If the new
    /// policy is a window, the limiter keeps its last bucket policy and logs an error. Dropping the last handle
    /// releases the share.
    ///
    /// # Errors
    ///
    /// Fails if `policy` is a window or has an `initial` balance, or if [`leave`](Self::leave) has been called. It also
    /// fails if Redis is unavailable and no [outage policy](Self::on_outage) is set, because the instance then has no
    /// fallback fraction.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the share is released in the background.
    pub async fn lease(&self, name: &str, policy: Policy) -> Result<Limiter, Error> {
        start_lease(&self.shared, &self.key_names(name), policy, self.outage.clone()).await
    }

    /// Releases every leased share, so that other instances need not wait for it to expire. The leased limiters grant
    /// no tokens afterwards.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the shares are still released in the background.
    #[doc(alias = "release_leases")]
    pub async fn leave(&self) {
        self.shared.release_signal.send_replace(true);
        self.shared.release_signal.closed().await;
    }

    /// Returns the health of the connection, and the counters of calls and leases.
    pub fn stats(&self) -> StoreStats {
        let StoreShared { client, batcher, lease_count, expired_lease_count, .. } = &*self.shared;
        let health = client.lock_health();
        StoreStats {
            healthy: health.is_healthy(),
            calls: health.call_count,
            failures: health.failure_count,
            backlog: batcher.backlog_count(),
            overloaded: batcher.overloaded_count(),
            leases: lease_count.load(Relaxed),
            lapsed_leases: expired_lease_count.load(Relaxed),
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store")
            .field("address", &self.shared.client.address().to_string())
            .field("stats", &self.stats())
            .finish()
    }
}
