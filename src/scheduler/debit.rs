//! The record of a debit, which a caller keeps in order to settle or refund it.

use std::num::NonZeroU64;

use crate::time::{NEVER, Nanos};

/// Tokens that were debited for a caller, and may still be refunded.
///
/// It is two words with no padding. With a separate flag field, every copy caused a store-forwarding stall.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Debit {
    pub(crate) tokens: u64,
    /// Bits 2 and above are the time of the debit. Bit 1 is `DISPATCHED_FLAG`. Bit 0 is always set.
    stamp: NonZeroU64,
}

impl Debit {
    const DISPATCHED_FLAG: u64 = 0b10;
    const TIME_SHIFT: u32 = 2;

    /// The maximum time that fits in `stamp`, which is about 146 years. Later times saturate, which can only
    /// make a refund smaller.
    const MAX_TIME: Nanos = NEVER >> Self::TIME_SHIFT;

    pub(crate) const ZERO: Self = Self { tokens: 0, stamp: NonZeroU64::MIN };

    /// A debit at `debited_at` that bypassed the fair queues, and so was not charged to a flow's share.
    #[inline]
    pub(crate) fn immediate(tokens: u64, debited_at: Nanos) -> Self {
        Self { tokens, stamp: NonZeroU64::MIN | (debited_at.min(Self::MAX_TIME) << Self::TIME_SHIFT) }
    }

    /// A debit by a lock-free path, which does not record the time.
    #[inline]
    pub(crate) fn lock_free(tokens: u64) -> Self {
        Self::immediate(tokens, NEVER)
    }

    /// A debit at `debited_at` that the dispatcher charged to the share of the caller's flow.
    #[inline]
    pub(super) fn dispatched(tokens: u64, debited_at: Nanos) -> Self {
        Self { tokens, stamp: Self::immediate(tokens, debited_at).stamp | Self::DISPATCHED_FLAG }
    }

    #[inline]
    pub(super) fn debited_at(self) -> Nanos {
        self.stamp.get() >> Self::TIME_SHIFT
    }

    pub(super) fn was_dispatched(self) -> bool {
        self.stamp.get() & Self::DISPATCHED_FLAG != 0
    }
}
