//! The time and the amount of a past debit.

use crate::time::Nanos;

/// A debit of `tokens` that was made at `debited_at`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DebitRecord {
    pub(super) debited_at: Nanos,
    pub(super) tokens: u64,
}
