//! The part of a policy's initial balance that exceeds its burst.

use crate::time::Nanos;

/// Tokens that are granted once and never accrue again. A debit uses them before any others.
#[derive(Debug, Default)]
pub(super) struct InitialCredit {
    pub(super) remaining_tokens: u64,
    spent_tokens: u64,
    last_spent_at: Nanos,
}

impl InitialCredit {
    pub(super) fn new(tokens: u64) -> Self {
        Self { remaining_tokens: tokens, ..Self::default() }
    }

    /// Debits as many of `tokens` as the credit covers, and returns the remainder.
    pub(super) fn debit(&mut self, tokens: u64, now: Nanos) -> u64 {
        let covered_tokens = tokens.min(self.remaining_tokens);
        if covered_tokens > 0 {
            self.remaining_tokens -= covered_tokens;
            self.spent_tokens += covered_tokens;
            self.last_spent_at = now;
        }
        tokens - covered_tokens
    }

    /// Refunds as many of `tokens` as the credit may have covered at `debited_at`, and returns the remainder.
    pub(super) fn refund(&mut self, tokens: u64, debited_at: Nanos) -> u64 {
        let refunded_tokens =
            if debited_at <= self.last_spent_at { tokens.min(self.spent_tokens) } else { 0 };
        self.remaining_tokens += refunded_tokens;
        self.spent_tokens -= refunded_tokens;
        tokens - refunded_tokens
    }
}
