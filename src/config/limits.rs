//! `Limits`: the public handle that applies documents and looks up limiters by name.

use std::fmt;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};

use futures_core::Stream;

use super::document::Document;
use super::error::{ConfigError, ConfigErrorKind};
use super::registry::{ActiveLimits, Registry};
use super::validate::ValidatedDocument;
use crate::client_key::ClientKey;
use crate::keyed::Keyed;
use crate::limiter::Limiter;
use crate::sys::lock;

/// A set of named limiters that a [`Document`] configures. Clones share the same limiters.
///
/// If it is dropped, the limiters that are still in use retain their policies and timetables.
#[derive(Clone)]
pub struct Limits(Arc<LimitsShared>);

#[derive(Default)]
struct LimitsShared {
    /// Locked for as long as a document is being applied. Lookups do not take this lock.
    registry: Mutex<Registry>,
    /// Locked only briefly. If both locks are held, `registry` is taken first.
    published: Mutex<PublishedState>,
}

#[derive(Default)]
struct PublishedState {
    active_limits: Arc<ActiveLimits>,
    stats: ReloadStats,
}

/// The outcomes of reloads, from [`Limits::stats`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReloadStats {
    /// The number of documents that were applied, including the first.
    pub applied: u64,
    /// The number of documents that were rejected or could not be read.
    pub failed: u64,
    /// The error of the most recent reload, or `None` if it succeeded.
    pub error: Option<ConfigError>,
}

impl Limits {
    /// Creates the limiters that `document` describes.
    ///
    /// # Errors
    ///
    /// Returns an error if `document` is invalid, for example if a parent does not exist or parents form a cycle.
    pub fn new(document: &Document) -> Result<Self, ConfigError> {
        let limits = Self(Arc::default());
        limits.apply(document)?;
        Ok(limits)
    }

    pub(crate) fn active_limits(&self) -> Arc<ActiveLimits> {
        Arc::clone(&lock(&self.0.published).active_limits)
    }

    /// Returns the limiter defined by `[limiters.NAME]`. Later documents reconfigure it through the same handle.
    ///
    /// # Errors
    ///
    /// Returns an error if the active document has no limiter called `name`.
    pub fn limiter(&self, name: &str) -> Result<Limiter, ConfigError> {
        match self.active_limits().limiters.get(name) {
            Some(entry) => Ok(entry.handle.clone()),
            None => Err(not_found_error("limiters", name)),
        }
    }

    /// Returns the keyed limit defined by `[keyed.NAME]`. Later documents reconfigure it through the same handle.
    ///
    /// # Errors
    ///
    /// Returns an error if the active document has no keyed limit called `name`.
    pub fn keyed(&self, name: &str) -> Result<Keyed<ClientKey>, ConfigError> {
        match self.active_limits().keyed.get(name) {
            Some(entry) => Ok(entry.handle.clone()),
            None => Err(not_found_error("keyed", name)),
        }
    }

    /// Applies all of `document`, or none of it.
    ///
    /// The [guide](crate::guide::production#reloading) specifies what happens to balances, waiters and removed entries.
    ///
    /// # Errors
    ///
    /// Returns an error if `document` is invalid, or changes a `parent` or a `max_keys`. The previous document
    /// then remains active.
    pub fn apply(&self, document: &Document) -> Result<(), ConfigError> {
        let mut registry = lock(&self.0.registry);
        let validated =
            ValidatedDocument::new(document, None).inspect_err(|error| self.record_failure(error))?;
        registry.check_immutable_fields(&validated).inspect_err(|error| self.record_failure(error))?;
        let active_limits = Arc::new(registry.apply_document(validated));
        tracing::info!(
            limiters = active_limits.limiters.len(),
            keyed = active_limits.keyed.len(),
            "applied a document of limits"
        );
        self.publish_limits(active_limits);
        registry.remove_unused_entries(document);
        Ok(())
    }

    /// Makes `active_limits` visible to lookups, and records a successful reload.
    fn publish_limits(&self, active_limits: Arc<ActiveLimits>) {
        let mut published = lock(&self.0.published);
        published.stats.applied += 1;
        published.stats.error = None;
        let previous_limits = std::mem::replace(&mut published.active_limits, active_limits);
        // Unlock first, so that lookups do not wait while the previous handles are dropped.
        drop(published);
        drop(previous_limits);
    }

    fn record_failure(&self, error: &ConfigError) {
        tracing::error!(%error, "rejected a document of limits; the previous document remains active");
        let mut published = lock(&self.0.published);
        published.stats.failed += 1;
        published.stats.error = Some(error.clone());
    }

    /// Applies each document from `source` until the stream ends. Spawn the returned future.
    ///
    /// A failure is reported through `tracing` and the [stats](Self::stats), and does not stop the future.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves the last valid document active.
    pub async fn follow(self, source: impl Stream<Item = Result<Document, ConfigError>>) {
        let mut source = pin!(source);
        while let Some(result) = poll_fn(|cx| source.as_mut().poll_next(cx)).await {
            let limits = self.clone();
            // Applying a large document on this thread would delay its other tasks.
            let apply_task = tokio::task::spawn_blocking(move || match result {
                Ok(document) => _ = limits.apply(&document),
                Err(error) => limits.record_failure(&error),
            });
            _ = apply_task.await;
        }
    }

    /// Returns the reload counts and the most recent error.
    pub fn stats(&self) -> ReloadStats {
        lock(&self.0.published).stats.clone()
    }
}

fn not_found_error(table: &str, name: &str) -> ConfigError {
    ConfigError::from_kind(
        ConfigErrorKind::NotFound,
        format!("{table}.{name}"),
        "the active document has no such table",
    )
}

impl fmt::Debug for Limits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let active = self.active_limits();
        f.debug_struct("Limits").field("limiters", &active.limiters).field("keyed", &active.keyed).finish()
    }
}
