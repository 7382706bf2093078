//! The partial debits of a request that exceeds the burst.

use std::collections::VecDeque;

use super::debit_record::DebitRecord;
use crate::time::Nanos;

/// The maximum length of [`AccumulatedTokens::recent_debits`].
const MAX_RECENT_DEBITS: usize = 256;

/// The tokens debited so far for a request that exceeds the burst, and is therefore debited in parts.
#[derive(Debug)]
pub(crate) struct AccumulatedTokens {
    pub(crate) total_tokens: u64,
    pub(super) started_at: Nanos,
    /// The latest parts, oldest first. A window needs the time of each part to refund it.
    pub(super) recent_debits: VecDeque<DebitRecord>,
}

impl AccumulatedTokens {
    pub(crate) fn new(now: Nanos) -> Self {
        Self { total_tokens: 0, started_at: now, recent_debits: VecDeque::new() }
    }

    /// Records that a part of `tokens` was debited at `now`.
    pub(crate) fn record_debit(&mut self, tokens: u64, now: Nanos) {
        self.total_tokens += tokens;
        if tokens > 0 {
            let excess_count = self.recent_debits.len().saturating_sub(MAX_RECENT_DEBITS - 1);
            self.recent_debits.drain(..excess_count);
            self.recent_debits.push_back(DebitRecord { debited_at: now, tokens });
        }
    }
}
