//! Construction of a [`Keyed`], with the settings that cannot change afterwards.

use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use super::error::{InitialBalanceError, validate_key_policy};
use super::handle::Keyed;
use super::shards::Shards;
use crate::limiter::Limiter;
use crate::policy::Policy;

const DEFAULT_MAX_KEYS: usize = 2_000_000;

/// Builds a [`Keyed`] with a parent limiter or a custom maximum number of keys. See [`Keyed::builder`].
#[derive(Debug)]
#[must_use]
pub struct KeyedBuilder<K> {
    policy: Policy,
    parent: Option<Limiter>,
    max_keys: usize,
    key: PhantomData<fn() -> K>,
}

impl<K: Hash + Eq> Keyed<K> {
    /// Creates a `Keyed` that applies `policy` to each key separately.
    ///
    /// # Panics
    ///
    /// Panics if `policy` has an [`initial`](Policy::initial) balance. The [builder](Self::builder) returns an
    /// error instead.
    #[track_caller]
    pub fn new(policy: Policy) -> Self {
        match Self::builder(policy).build() {
            Ok(keyed) => keyed,
            Err(error) => panic!("{error}"),
        }
    }

    /// Returns a builder that can set a parent limiter and the maximum number of keys.
    ///
    /// ```
    /// use std::net::IpAddr;
    /// use tokio_shaper::{Keyed, Limiter};
    ///
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let link = Limiter::new("100MB/s".parse()?);
    /// let clients = Keyed::<IpAddr>::builder("10MB/s".parse()?).parent(link).build()?;
    /// # Ok(()) }
    /// ```
    pub fn builder(policy: Policy) -> KeyedBuilder<K> {
        KeyedBuilder::new(policy)
    }
}

impl<K: Hash + Eq> KeyedBuilder<K> {
    fn new(policy: Policy) -> Self {
        Self { policy, parent: None, max_keys: DEFAULT_MAX_KEYS, key: PhantomData }
    }

    /// Makes each key a [child](Limiter::child) of `parent`, so that backlogged keys share its rate equally.
    pub fn parent(self, parent: Limiter) -> Self {
        Self { parent: Some(parent), ..self }
    }

    /// Sets the maximum number of stored keys. The default is 2,000,000.
    ///
    /// At the maximum, a new key evicts a key with low usage. See [`Keyed`].
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// Creates the [`Keyed`].
    ///
    /// # Errors
    ///
    /// Returns an error if the policy has an [`initial`](Policy::initial) balance.
    pub fn build(self) -> Result<Keyed<K>, InitialBalanceError> {
        validate_key_policy(&self.policy)?;
        Ok(Keyed { shards: Arc::new(Shards::new(&self.policy, self.parent, self.max_keys)) })
    }
}
