//! The limiters of one direction beyond its first, which are acquired from together with it, all or nothing.

use std::task::{Context, Poll, ready};

use smallvec::SmallVec;

use crate::limiter::{
    AcquireStep, Debit, GrantSlot, Limiter, LimiterRef, Requester, TokenRequest, poll_acquire_all,
};

/// In each method, `first` is the direction's first byte limiter.
#[derive(Debug)]
pub(super) struct ExtraLimiters<L: LimiterRef> {
    /// This charges one token per operation that transfers at least one byte.
    pub(super) op_requester: Option<Requester<L>>,
    /// These charge one token per byte. If there are any, the direction also has a first byte limiter.
    pub(super) byte_requesters: Vec<Requester<L>>,
    /// The debits of the latest acquisition: the operation's, and then each byte limiter's. It is empty if each byte limiter
    /// had a lock-free debit of the allowed length.
    debits: Vec<Debit>,
    /// The limiter of `first` and of each of `byte_requesters`, with its whole path. See [`Limiter::exclude_paths`].
    original_handles: Vec<Limiter>,
    /// The maximum length to wait for: twice the latest allowed length, if a limiter shortened that transfer.
    ///
    /// A limiter with a large burst would otherwise wait for far more tokens than the others let the transfer use, and
    /// give them to another flow after the refund.
    max_request_len: u64,
}

impl<L: LimiterRef> ExtraLimiters<L> {
    pub(super) const NONE: Self = Self {
        op_requester: None,
        byte_requesters: Vec::new(),
        debits: Vec::new(),
        original_handles: Vec::new(),
        max_request_len: u64::MAX,
    };

    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.op_requester.is_none() && self.byte_requesters.is_empty()
    }

    /// Adds the nodes on the path of `limiter` that no byte requester debits yet.
    pub(super) fn add_byte_limiter(&mut self, first: &mut Requester<L>, limiter: Limiter)
    where
        L: From<Limiter>,
    {
        let handles = &mut self.original_handles;
        if handles.is_empty() {
            handles.push(first.limiter().clone());
        }
        // `limiter` replaces an ancestor, so that its share of that ancestor applies.
        let ancestor_index = handles.iter().position(|handle| handle.exclude_paths([&limiter]).is_none());
        let earlier_handles = &handles[..ancestor_index.unwrap_or(handles.len())];
        let Some(handle) = limiter.exclude_paths(earlier_handles) else { return };
        let requester = Requester::new(handle.into());
        let Some(index) = ancestor_index else {
            self.byte_requesters.push(requester);
            return handles.push(limiter);
        };
        *index.checked_sub(1).map_or(first, |index| &mut self.byte_requesters[index]) = requester;
        handles[index] = limiter;
    }

    pub(super) fn clear_byte_limiters(&mut self) {
        self.byte_requesters.clear();
        self.original_handles.clear();
    }

    /// Acquires the token for one operation, and `request` from every byte limiter. Returns the allowed length: the number
    /// of bytes that every debit covers.
    #[inline(never)]
    pub(super) fn poll_acquire(
        &mut self,
        first: Option<&mut Requester<L>>,
        cx: &mut Context<'_>,
        request: TokenRequest,
    ) -> Poll<u64> {
        self.debits.clear();
        if first.as_deref().is_some_and(|first| self.try_acquire_lock_free(first, request.max_tokens)) {
            return Poll::Ready(request.max_tokens);
        }
        self.poll_steps(first, cx, request)
    }

    /// Debits `tokens` from every byte limiter, if all have them on a lock-free path and there is no operation limiter.
    #[inline(always)]
    fn try_acquire_lock_free(&self, first: &Requester<L>, tokens: u64) -> bool {
        let request = TokenRequest::exactly(tokens);
        if self.op_requester.is_some() || first.try_acquire_lock_free(request).is_none() {
            return false;
        }
        let Some(failed_index) = self
            .byte_requesters
            .iter()
            .position(|requester| requester.try_acquire_lock_free(request).is_none())
        else {
            return true;
        };
        for requester in std::iter::once(first).chain(&self.byte_requesters[..failed_index]) {
            requester.settle(Debit::lock_free(tokens), 0);
        }
        false
    }

    #[inline(never)]
    fn poll_steps(
        &mut self,
        first: Option<&mut Requester<L>>,
        cx: &mut Context<'_>,
        request: TokenRequest,
    ) -> Poll<u64> {
        let op_step =
            self.op_requester.as_mut().map(|requester| AcquireStep::new(requester, TokenRequest::exactly(1)));
        let op_step_count = usize::from(op_step.is_some());
        // Batching would sleep after one limiter's tokens have accrued, which would lower the rate of the others.
        let mut byte_request = request.unbatched();
        if !request.has_large_minimum() {
            byte_request.max_tokens = request.max_tokens.min(self.max_request_len);
        }
        let byte_steps = first
            .into_iter()
            .chain(&mut self.byte_requesters)
            .map(|requester| AcquireStep::new(requester, byte_request));
        let mut steps = SmallVec::<[_; 3]>::from_iter(op_step.into_iter().chain(byte_steps));
        ready!(poll_acquire_all::<L>(&mut steps, cx));
        self.debits.extend(steps.iter().map(|step| step.debit));
        let allowed_len =
            self.debits[op_step_count..].iter().map(|debit| debit.tokens).fold(request.max_tokens, u64::min);
        let is_shortened = allowed_len < request.max_tokens && self.debits.len() > op_step_count + 1;
        self.max_request_len = if is_shortened { allowed_len.saturating_mul(2) } else { u64::MAX };
        Poll::Ready(allowed_len)
    }

    /// The latest debit of the byte limiter at `index`, where `first` has index 0.
    fn read_byte_debit(&self, index: usize, allowed_len: u64) -> Debit {
        let op_debit_count = usize::from(self.op_requester.is_some());
        self.debits.get(op_debit_count + index).copied().unwrap_or(Debit::lock_free(allowed_len))
    }

    /// Settles the latest acquisition, which allowed `allowed_len` bytes, for a transfer of `transferred_len` bytes.
    #[inline(never)]
    pub(super) fn settle(&self, first: Option<&Requester<L>>, allowed_len: u64, transferred_len: u64) {
        if self.debits.is_empty() && transferred_len == allowed_len {
            return;
        }
        for (index, requester) in first.into_iter().chain(&self.byte_requesters).enumerate() {
            requester.settle(self.read_byte_debit(index, allowed_len), transferred_len);
        }
        if let Some(requester) = &self.op_requester {
            requester.settle(self.debits[0], transferred_len.min(1));
        }
    }

    /// Refunds the latest acquisition, for a transfer of `allowed_len` bytes that is pending and will be retried.
    pub(super) fn refund_for_retry(&mut self, first: Option<&mut Requester<L>>, allowed_len: u64) {
        let debits = Vec::from_iter(
            (0..=self.byte_requesters.len()).map(|index| self.read_byte_debit(index, allowed_len)),
        );
        for (requester, debit) in first.into_iter().chain(&mut self.byte_requesters).zip(debits) {
            requester.refund_for_retry(debit);
        }
        if let Some(requester) = &self.op_requester {
            requester.settle(self.debits[0], 0);
        }
    }

    /// Converts the byte debits of the latest acquisition to open grants of `allowed_len` tokens, in `slots`.
    pub(super) fn open_grants(
        &self,
        first: Option<&Requester<L>>,
        allowed_len: u64,
        slots: &mut [GrantSlot],
    ) {
        for (index, (requester, slot)) in
            first.into_iter().chain(&self.byte_requesters).zip(slots).enumerate()
        {
            requester.convert_to_grant(self.read_byte_debit(index, allowed_len), allowed_len, slot);
        }
    }
}
