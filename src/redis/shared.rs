//! The state that the clones of a `Store` and all its limits share.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use tokio::sync::watch;

use super::client::ScriptClient;
use super::exact::batcher::Batcher;
use crate::limiter::Limiter;
use crate::policy::Policy;

pub(super) struct StoreShared {
    pub(super) client: Arc<ScriptClient>,
    pub(super) batcher: Batcher,
    /// The escaped prefix of every key.
    pub(super) prefix: String,
    /// Decides the calls that are granted without Redis.
    pub(super) unlimited_limiter: Limiter,
    pub(super) lease_count: AtomicUsize,
    pub(super) expired_lease_count: AtomicUsize,
    /// Set to `true` by `Store::leave`. Each lease task holds a receiver until it has released its share.
    pub(super) release_signal: watch::Sender<bool>,
}

impl StoreShared {
    pub(super) fn new(client: Arc<ScriptClient>, prefix: String) -> Arc<Self> {
        Arc::new(Self {
            batcher: Batcher::new(Arc::clone(&client)),
            client,
            prefix,
            unlimited_limiter: Limiter::new(Policy::unlimited()),
            lease_count: AtomicUsize::new(0),
            expired_lease_count: AtomicUsize::new(0),
            release_signal: watch::Sender::new(false),
        })
    }
}
