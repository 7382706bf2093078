//! The usage of a key whose override a document has removed.

use crate::limiter::Limiter;

const IS_LIMITER_SNAPSHOT: &str = "the snapshot is of a limiter";

/// The state that a key had under its override, for the case that a later document adds the override again.
///
/// The default policy cannot hold that state: 10 tokens that remain of 100,000 are a full balance under `5/min`.
pub(super) struct RemovedOverride {
    key_limiter: Limiter,
    /// An unused limiter with the override's policy and the key's state, so that the usage expires as it would have.
    detached_limiter: Limiter,
    granted_tokens_at_removal: u64,
}

impl RemovedOverride {
    /// Captures the state of `key_limiter`, which must still have its override. Returns `None` if it has no usage.
    pub(super) fn capture(key_limiter: Limiter) -> Option<Self> {
        if key_limiter.visit_state(|state| state.is_full) {
            return None;
        }
        let granted_tokens_at_removal = key_limiter.stats().granted;
        let detached_limiter = Limiter::new(key_limiter.policy());
        detached_limiter.restore(&key_limiter.snapshot()).expect(IS_LIMITER_SNAPSHOT);
        Some(Self { key_limiter, detached_limiter, granted_tokens_at_removal })
    }

    /// Returns `true` if some of the usage has not expired.
    pub(super) fn has_usage(&self) -> bool {
        !self.detached_limiter.visit_state(|state| state.is_full)
    }

    /// Restores the usage, plus the tokens granted since the removal, to the key. It must have its new override.
    pub(super) fn restore_usage(self) {
        if !self.has_usage() {
            return;
        }
        let Self { key_limiter, detached_limiter, granted_tokens_at_removal } = self;
        detached_limiter.set_policy(key_limiter.policy());
        // The interim tokens were within the default policy, so they cause no debt.
        let interim_tokens = key_limiter.stats().granted.saturating_sub(granted_tokens_at_removal);
        detached_limiter.lower_to(detached_limiter.available().saturating_sub(interim_tokens));
        key_limiter.restore(&detached_limiter.snapshot()).expect(IS_LIMITER_SNAPSHOT);
    }
}
