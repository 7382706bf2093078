//! The public handle on tokens that were acquired for an estimated cost.

use super::grant_slot::GrantSlot;

/// Tokens from [`Limiter::reserve`](crate::Limiter::reserve), which can be settled once the actual cost is known.
///
/// Its tokens count in full until then, so [overestimates lower the rate](crate::guide::algorithms#estimated-costs). If a
/// grant is dropped without being settled, all its tokens stay spent.
#[derive(Debug)]
#[must_use = "a grant reports how many tokens were acquired"]
pub struct Grant {
    /// Empty if no tokens were acquired.
    pub(super) slot: GrantSlot,
}

impl Grant {
    /// Returns the number of tokens that were acquired.
    pub fn amount(&self) -> u64 {
        self.slot.debit().tokens
    }

    /// Refunds the granted tokens above `used_tokens`, or charges the excess if `used_tokens` is larger.
    ///
    /// The resulting balance is the one that acquiring only `used_tokens` would have left. Tokens that would since
    /// have overflowed the bucket, or whose window has ended, are therefore not refunded.
    pub fn settle(mut self, used_tokens: u64) {
        self.slot.settle(used_tokens);
    }
}
