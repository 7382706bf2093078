//! Variants of `try_acquire` and `acquire_within` that return a grant, so that the tokens can be refunded at any time.

use std::time::Duration;

use super::super::grant::Grant;
use super::super::grant_slot::{GrantSlot, SettleMode};
use super::super::handle::Limiter;
use crate::denied::Denied;

impl Limiter {
    /// Like `try_acquire`, but returns a grant. `tokens` must be greater than zero.
    #[cfg_attr(
        not(any(test, feature = "redis", feature = "tower")),
        expect(dead_code, reason = "only the HTTP server layer and the Redis store reserve without waiting")
    )]
    pub(crate) fn try_reserve(&self, tokens: u64) -> Result<Grant, Denied> {
        let mut guard = self.lock();
        let debit = guard.debit_or_deny(tokens)?;
        let mut slot = GrantSlot::new(self.clone());
        slot.open(&mut guard, debit);
        Ok(Grant { slot })
    }

    /// Like `acquire_within`, but returns a grant. `tokens` must be greater than zero.
    #[cfg_attr(
        not(feature = "tower"),
        expect(dead_code, reason = "only the HTTP server layer reserves with a timeout")
    )]
    pub(crate) async fn reserve_within(&self, tokens: u64, max_wait: Duration) -> Result<Grant, Denied> {
        let mut slot = GrantSlot::new(self.clone());
        self.acquire_with_timeout(tokens, max_wait, SettleMode::Delayed(&mut slot)).await?;
        Ok(Grant { slot })
    }
}
