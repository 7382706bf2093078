//! A bucket's state in 8 bytes, for a table of keys that share their parameters.
//!
//! The state is an offset from a base time. Unlike the state of [`WrappingTatParams`](super::WrappingTatParams),
//! it does not wrap, so it stays correct however long it is not accessed.

use super::gcra::{BucketParams, Tat};
use crate::meter::algorithm::Algorithm;
use crate::time::{NEVER, Nanos};

/// The bound, in units, on the burst and on the accrual during the validity period. Their sum fits in the bits
/// above the tag.
const MAX_UNITS: u64 = 1 << (63 - PackedTat::TAG_BITS);

/// The minimum validity period. Each expiry rewrites every state in the table, which costs too much at shorter intervals.
const MIN_VALIDITY_DURATION: Nanos = 60_000_000_000;

/// A bucket's parameters, and the validity period in which its states can be packed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PackedTatParams {
    pub(in crate::meter) bucket: BucketParams,
    starts_at: Nanos,
    /// No tokens may be debited at or after this time. The states must be repacked under new parameters first.
    pub(crate) expires_at: Nanos,
}

/// A [`Tat`] minus that of a bucket that was full at `starts_at`, above a tag whose meaning the owner defines.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PackedTat(u64);

impl PackedTatParams {
    /// Starts a validity period at `now`. Returns `None` if the burst or the rate of `bucket` needs too many bits.
    pub(crate) fn new(bucket: BucketParams, now: Nanos) -> Option<Self> {
        let validity_duration = (MAX_UNITS - 1).checked_div(bucket.units_per_nanosecond).unwrap_or(NEVER);
        if bucket.burst_depth().0 > MAX_UNITS.into() || validity_duration < MIN_VALIDITY_DURATION {
            return None;
        }
        Some(Self { bucket, starts_at: now, expires_at: now.saturating_add(validity_duration) })
    }

    /// Returns the TAT that an offset of 0 represents.
    fn base_tat(&self) -> i128 {
        Tat::full(&self.bucket, self.starts_at).0
    }

    /// Returns the offset of a bucket that becomes full exactly at `now`.
    #[inline(always)]
    fn full_offset(&self, now: Nanos) -> u64 {
        (now - self.starts_at).saturating_mul(self.bucket.units_per_nanosecond)
    }

    /// Packs `tat` with a tag of 0. Returns `None` if its debt is too large.
    pub(in crate::meter) fn try_pack(&self, tat: Tat) -> Option<PackedTat> {
        let offset = u64::try_from((tat.0 - self.base_tat()).max(0)).ok()?;
        offset.checked_mul(1 << PackedTat::TAG_BITS).map(PackedTat)
    }

    #[inline]
    pub(in crate::meter) fn unpack(&self, packed: PackedTat) -> Tat {
        Tat(self.base_tat() + i128::from(packed.offset()))
    }
}

impl PackedTat {
    const TAG_BITS: u32 = 3;
    pub(crate) const MAX_TAG: u8 = (1 << Self::TAG_BITS) - 1;

    #[inline]
    pub(crate) fn tag(self) -> u8 {
        self.0 as u8 & Self::MAX_TAG
    }

    /// Replaces the tag. `tag` must not exceed [`MAX_TAG`](Self::MAX_TAG).
    #[inline]
    pub(crate) fn with_tag(self, tag: u8) -> Self {
        Self(self.0 & !u64::from(Self::MAX_TAG) | u64::from(tag))
    }

    /// Returns the offset from the base TAT, in units.
    #[inline(always)]
    fn offset(self) -> u64 {
        self.0 >> Self::TAG_BITS
    }

    #[inline(always)]
    fn set_offset(&mut self, offset: u64) {
        self.0 = offset << Self::TAG_BITS | u64::from(self.tag());
    }

    #[inline(always)]
    fn has_tokens(self, params: &PackedTatParams, tokens: u64, now: Nanos) -> bool {
        let BucketParams { units_per_token, burst, .. } = params.bucket;
        tokens <= burst
            && self.offset().saturating_sub(params.full_offset(now)) <= (burst - tokens) * units_per_token
    }
}

impl Algorithm for PackedTat {
    type Params = PackedTatParams;

    #[inline]
    fn full(_: &PackedTatParams, _: Nanos) -> Self {
        Self(0)
    }

    #[inline]
    fn balance(&self, params: &PackedTatParams, now: Nanos) -> i128 {
        params.unpack(*self).balance(&params.bucket, now)
    }

    #[inline]
    fn is_full(&self, params: &PackedTatParams, now: Nanos) -> bool {
        self.offset() <= params.full_offset(now)
    }

    #[inline]
    fn usage_rank(&self, _: &PackedTatParams, _: Nanos) -> u64 {
        self.offset()
    }

    #[inline(always)]
    fn try_debit(&mut self, params: &PackedTatParams, tokens: u64, min_balance: u64, now: Nanos) -> bool {
        let is_granted = self.has_tokens(params, min_balance, now);
        if is_granted {
            self.set_offset(
                self.offset().max(params.full_offset(now)) + tokens * params.bucket.units_per_token,
            );
        }
        is_granted
    }

    fn refund(&mut self, params: &PackedTatParams, tokens: u64, debited_at: Nanos, now: Nanos) {
        let mut tat = params.unpack(*self);
        tat.refund(&params.bucket, tokens, debited_at, now);
        if let Some(refunded) = params.try_pack(tat) {
            self.set_offset(refunded.offset());
        }
    }

    #[inline]
    fn available_at(&self, params: &PackedTatParams, tokens: u64, now: Nanos) -> Nanos {
        if self.has_tokens(params, tokens, now) {
            now
        } else {
            params.unpack(*self).available_at(&params.bucket, tokens, now)
        }
    }
}
