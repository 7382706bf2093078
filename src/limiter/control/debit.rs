//! Checks, debits and refunds for callers that combine a limiter with another limit.

use super::super::grant_slot::SettleMode;
use super::super::handle::Limiter;
use super::super::requester::Requester;
use crate::denied::Denied;
use crate::scheduler::{AcquireMode, Debit, TokenRequest};
use crate::time::Nanos;

impl Limiter {
    /// Returns the error that `try_acquire(tokens)` would return, without debiting tokens or counting a denial.
    pub(crate) fn find_denial(&self, tokens: u64) -> Option<Denied> {
        self.lock().find_denial(self.node(), |_| tokens, AcquireMode::Try)
    }

    /// Debits `tokens` if `acquire(tokens)` would not have to wait. A failure is not counted as a denial.
    pub(crate) fn try_debit_uncontended(&self, tokens: u64) -> bool {
        Requester::new(self).try_acquire(TokenRequest::exactly(tokens), SettleMode::SamePoll).is_some()
    }

    /// Refunds `tokens` that were debited at `debited_at` or later, for a call that was then cancelled or denied.
    pub(crate) fn refund_cancelled(&self, tokens: u64, debited_at: Nanos) {
        self.lock().refund_cancelled(Debit::immediate(tokens, debited_at));
    }
}
