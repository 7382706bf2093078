//! Operations that let tests exercise the token caches in virtual time.

use std::sync::atomic::Ordering::Relaxed;

use super::super::handle::Limiter;
use crate::policy::Policy;

impl Limiter {
    /// Creates a limiter whose token caches are enabled although the clock is pausable.
    pub(crate) fn with_token_caches(policy: Policy) -> Self {
        let limiter = Self::new(policy);
        limiter.shared.is_caching_enabled.store(true, Relaxed);
        limiter
    }

    /// Simulates 1,024 calls within a millisecond, so that the next call fills its thread's token cache.
    pub(crate) fn make_hot(&self) {
        self.shared.atomic_bucket.make_hot(self.shared.now());
    }
}
