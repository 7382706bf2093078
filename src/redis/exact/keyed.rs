//! `ExactKeyed`, an exact limit with a separate balance for each client key.

use std::fmt;
use std::ops::RangeBounds;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use super::limit::{EncodedPolicy, ExactLimit};
use super::limiter::{ExactGrant, ExactLimiter};
use crate::client_key::ClientKey;
use crate::denied::Denied;
use crate::policy::Policy;
use crate::redis::error::Error;
use crate::stats::Stats;

/// A limit with a separate balance for each key, which all instances share. A key expires from Redis when its balance
/// is full again.
///
/// A key is a string or bytes of any length, a number or an IP address, and identifies the same client as in the HTTP
/// layer. It cannot collide with the keys of another limit or select a cluster slot. Redis receives only its hash,
/// which protects an API key, but not a value that can be guessed, such as an IP address.
#[derive(Clone)]
pub struct ExactKeyed {
    pub(in crate::redis) limit: Arc<ExactLimit>,
}

// No caller code runs while the shared state is being modified, so a caller's panic cannot leave it inconsistent.
impl UnwindSafe for ExactKeyed {}
impl RefUnwindSafe for ExactKeyed {}

impl ExactKeyed {
    /// Returns the limiter of `key`, which has the full set of methods. This makes no Redis call.
    pub fn limiter(&self, key: impl Into<ClientKey>) -> ExactLimiter {
        ExactLimiter::new(Arc::clone(&self.limit), self.limit.key_names.keyed_limit_key(key.into()).into())
    }

    /// Calls [`ExactLimiter::try_acquire`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::try_acquire`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn try_acquire(&self, key: impl Into<ClientKey>, tokens: u64) -> Result<(), Denied> {
        self.limiter(key).try_acquire(tokens).await
    }

    /// Calls [`ExactLimiter::acquire`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::acquire`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn acquire(&self, key: impl Into<ClientKey>, tokens: u64) -> Result<(), Denied> {
        self.limiter(key).acquire(tokens).await
    }

    /// Calls [`ExactLimiter::acquire_within`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::acquire_within`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn acquire_within(
        &self,
        key: impl Into<ClientKey>,
        tokens: u64,
        max_wait: Duration,
    ) -> Result<(), Denied> {
        self.limiter(key).acquire_within(tokens, max_wait).await
    }

    /// Calls [`ExactLimiter::reserve`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::reserve`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn reserve(
        &self,
        key: impl Into<ClientKey>,
        range: impl RangeBounds<u64>,
    ) -> Result<ExactGrant, Denied> {
        self.limiter(key).reserve(range).await
    }

    /// Calls [`ExactLimiter::ready`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::ready`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn ready(&self, key: impl Into<ClientKey>) -> Result<(), Denied> {
        self.limiter(key).ready().await
    }

    /// Calls [`ExactLimiter::charge`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::charge`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn charge(&self, key: impl Into<ClientKey>, tokens: u64) -> Result<Duration, Denied> {
        self.limiter(key).charge(tokens).await
    }

    /// Calls [`ExactLimiter::pause_for`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::pause_for`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn pause_for(&self, key: impl Into<ClientKey>, duration: Duration) -> Result<(), Denied> {
        self.limiter(key).pause_for(duration).await
    }

    /// Calls [`ExactLimiter::reset`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::reset`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn reset(&self, key: impl Into<ClientKey>) -> Result<(), Denied> {
        self.limiter(key).reset().await
    }

    /// Calls [`ExactLimiter::available`] on the limiter of `key`.
    ///
    /// # Errors
    ///
    /// The same as for [`ExactLimiter::available`].
    ///
    /// # Cancel safety
    ///
    /// See [`ExactLimiter`].
    pub async fn available(&self, key: impl Into<ClientKey>) -> Result<u64, Denied> {
        self.limiter(key).available().await
    }

    /// Changes the default policy, which this process applies to every key without a policy of its own.
    ///
    /// # Errors
    ///
    /// Fails if `policy` cannot be stored in Redis. See [`Store::limiter`](crate::redis::Store::limiter).
    pub fn set_policy(&self, policy: Policy) -> Result<(), Error> {
        let encoded_policy = EncodedPolicy::new(policy)?;
        self.limit.update_policies(|state| state.default_policy = encoded_policy);
        Ok(())
    }

    /// Overrides the default policy for `key`, in this process only.
    ///
    /// # Errors
    ///
    /// The same as for [`set_policy`](Self::set_policy).
    pub fn set_key_policy(&self, key: impl Into<ClientKey>, policy: Policy) -> Result<(), Error> {
        self.limiter(key).set_policy(policy)
    }

    /// Removes the override for `key`, so that the default policy applies to it.
    pub fn clear_key_policy(&self, key: impl Into<ClientKey>) {
        let key = self.limiter(key).key;
        self.limit.update_policies(|state| {
            state.key_policies.remove(&key);
        });
    }

    /// Returns the default policy.
    pub fn policy(&self) -> Policy {
        self.limit.lock_state().default_policy.policy.clone()
    }

    /// Returns the policy that this process applies to `key`: its override, or otherwise the default policy.
    pub fn key_policy(&self, key: impl Into<ClientKey>) -> Policy {
        self.limiter(key).policy()
    }

    /// Returns the statistics of this process, summed over all keys.
    pub fn stats(&self) -> Stats {
        self.limiter(ClientKey::MISSING).stats()
    }
}

impl fmt::Debug for ExactKeyed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExactKeyed")
            .field("name", &self.limit.key_names.name)
            .field("policy", &self.policy())
            .finish()
    }
}
