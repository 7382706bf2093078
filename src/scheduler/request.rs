//! The range of token amounts that a caller accepts.

use std::ops::{Bound, RangeBounds};

/// A request for at least a minimum number of tokens, and for up to `max_tokens` if they are available.
///
/// It is two words, so that it is passed in registers. A larger representation doubled the cost of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TokenRequest {
    /// The minimum, if this is at most `max_tokens`. Otherwise the request has no minimum, and this is
    /// `u64::MAX` minus the discriminant of its [`Batching`].
    encoded_min: u64,
    pub(crate) max_tokens: u64,
}

/// How long a request with no minimum sleeps while it is a bucket's only waiter. Fewer wakes cost less CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Batching {
    /// Until one quantum or `max_tokens` is available, whichever is first.
    Quantum,
    /// Until [most of the burst](crate::meter::Meter::compute_wake_balance) or `max_tokens` is available, whichever is first.
    Burst,
    /// Like `Burst`, but up to 48 ms after `max_tokens` is available, because more requests will follow.
    Streaming,
    /// Like `Quantum`, but up to 48 ms later. It is for reads, which may need far fewer tokens than `max_tokens`.
    StreamingQuantum,
}

impl TokenRequest {
    /// Requests `min_tokens..=max_tokens`. The minimum is clamped to `max_tokens`.
    #[inline]
    pub(crate) fn between(min_tokens: u64, max_tokens: u64) -> Self {
        Self { encoded_min: min_tokens.min(max_tokens), max_tokens }
    }

    #[inline]
    pub(crate) fn exactly(tokens: u64) -> Self {
        Self::between(tokens, tokens)
    }

    /// Requests any amount up to `len`. The scheduler chooses an amount that justifies the cost of a wake.
    #[inline]
    pub(crate) fn up_to(len: usize, batching: Batching) -> Self {
        // `max_tokens` must be less than the encodings of all four `Batching` variants.
        Self { encoded_min: u64::MAX - batching as u64, max_tokens: (len as u64).min(u64::MAX - 4) }
    }

    /// Returns the same request with [`Batching::Quantum`], which has the shortest sleeps.
    pub(crate) fn unbatched(self) -> Self {
        Self { encoded_min: self.min_tokens().unwrap_or(u64::MAX), ..self }
    }

    /// The minimum, or `None` if the caller accepts any amount.
    #[inline]
    pub(super) fn min_tokens(self) -> Option<u64> {
        (self.encoded_min <= self.max_tokens).then_some(self.encoded_min)
    }

    /// Whether it may have to accumulate its tokens, or wait long for them.
    pub(crate) fn has_large_minimum(self) -> bool {
        self.min_tokens() > Some(1)
    }

    pub(super) fn batching(self) -> Batching {
        match u64::MAX - self.encoded_min {
            1 if self.encoded_min > self.max_tokens => Batching::Burst,
            2 if self.encoded_min > self.max_tokens => Batching::Streaming,
            3 if self.encoded_min > self.max_tokens => Batching::StreamingQuantum,
            _ => Batching::Quantum,
        }
    }
}

/// Converts `range` to inclusive `(min_tokens, max_tokens)`. If it is empty, both are its upper bound.
pub(crate) fn resolve_range(range: impl RangeBounds<u64>) -> (u64, u64) {
    let max_tokens = match range.end_bound() {
        Bound::Included(&end) => end,
        Bound::Excluded(&end) => end.saturating_sub(1),
        Bound::Unbounded => u64::MAX,
    };
    let min_tokens = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    (min_tokens.min(max_tokens), max_tokens)
}
