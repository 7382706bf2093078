//! The byte limits and operation limits on the two directions of one I/O object.

use std::io;
use std::task::{Context, Poll, ready};

use super::extra_limiters::ExtraLimiters;
use super::transfer::{Transfer, TransferAttempt};
use crate::limiter::{Batching, GrantSlot, Limiter, LimiterRef, Requester, SettleMode, TokenRequest};

/// The maximum size of a TLS record.
///
/// OpenSSL fails if a pending write is retried with fewer bytes than it has started to process, and each attempt can
/// start one more record.
const MAX_TLS_RECORD_LEN: u32 = 16 * 1_024;

#[derive(Clone, Copy, Debug)]
pub(super) enum Direction {
    Read,
    Write,
}

#[derive(Debug)]
struct PerDirection<T> {
    read: T,
    write: T,
}

impl<T> PerDirection<T> {
    #[inline(always)]
    fn get(&self, direction: Direction) -> &T {
        match direction {
            Direction::Read => &self.read,
            Direction::Write => &self.write,
        }
    }

    #[inline(always)]
    fn get_mut(&mut self, direction: Direction) -> &mut T {
        match direction {
            Direction::Read => &mut self.read,
            Direction::Write => &mut self.write,
        }
    }
}

#[derive(Debug)]
pub(super) struct IoLimits<L: LimiterRef = Limiter> {
    /// The first of the limiters that charge one token per byte.
    byte_requesters: PerDirection<Option<Requester<L>>>,
    extras: Option<Box<IoExtras<L>>>,
    last_write: LastWrite,
    /// `StreamingQuantum` if the previous read filled all the space that it was given, so that more data is expected.
    read_batching: Batching,
}

/// The state that most connections do not need, which is boxed to keep an idle one small.
#[derive(Debug)]
struct IoExtras<L: LimiterRef> {
    limiters: PerDirection<ExtraLimiters<L>>,
    /// The tokens for the bytes that `poll_peek` has exposed and that are not settled yet. Zero if there are none.
    peeked_tokens: u64,
    /// The owners of the open grants for `peeked_tokens`, one per byte limiter. The first peek creates them.
    peek_grants: Vec<GrantSlot>,
}

impl<L: LimiterRef> Default for IoExtras<L> {
    fn default() -> Self {
        Self {
            limiters: PerDirection { read: ExtraLimiters::NONE, write: ExtraLimiters::NONE },
            peeked_tokens: 0,
            peek_grants: Vec::new(),
        }
    }
}

/// The result of the previous write, which determines the next request. `buffer_len` saturates at `u16::MAX`.
#[derive(Clone, Copy, Debug)]
enum LastWrite {
    None,
    /// It was allowed to reach the end of the caller's buffer.
    Complete {
        buffer_len: u16,
    },
    /// The limit shortened it, so the remainder of the caller's buffer is expected next.
    Truncated {
        buffer_len: u16,
        batching: Batching,
    },
    /// The inner writer was pending, and the retry must pass it at least `min_len` bytes.
    Pending {
        min_len: PackedLen,
    },
    /// Packet mode, which is permanent: no call in either direction is shortened.
    Packet,
}

/// A length whose alignment leaves room for another field beside a [`LastWrite`].
#[derive(Clone, Copy, Debug)]
#[repr(C, packed(2))]
struct PackedLen(u32);

impl<L: LimiterRef> IoLimits<L> {
    pub(super) fn new() -> Self {
        Self {
            byte_requesters: PerDirection { read: None, write: None },
            extras: None,
            last_write: LastWrite::None,
            read_batching: Batching::Quantum,
        }
    }

    pub(super) fn enable_packet_mode(&mut self) {
        self.last_write = LastWrite::Packet;
    }

    #[inline(always)]
    fn is_packet_mode(&self) -> bool {
        matches!(self.last_write, LastWrite::Packet)
    }

    /// The request for a read of up to `len` bytes. A packet waits for one token, and is charged the rest afterwards.
    #[inline(always)]
    fn build_read_request(&self, len: usize) -> TokenRequest {
        if self.is_packet_mode() {
            TokenRequest::exactly(len.min(1) as u64)
        } else {
            TokenRequest::up_to(len, self.read_batching)
        }
    }

    /// The requesters of `direction` that charge one token per byte, in the order in which they were added.
    fn iter_byte_requesters(&self, direction: Direction) -> impl Iterator<Item = &Requester<L>> {
        let others =
            self.extras.iter().flat_map(move |extras| &extras.limiters.get(direction).byte_requesters);
        self.byte_requesters.get(direction).iter().chain(others)
    }

    pub(super) fn byte_limiters(&self, direction: Direction) -> impl Iterator<Item = &Limiter> {
        self.iter_byte_requesters(direction).map(Requester::limiter)
    }

    /// Removes the byte limiters of `direction`, after refunding their unused tokens.
    pub(super) fn clear_byte_limiters(&mut self, direction: Direction) {
        self.drop_peek_grants(direction);
        *self.byte_requesters.get_mut(direction) = None;
        if let Some(extras) = &mut self.extras {
            extras.limiters.get_mut(direction).clear_byte_limiters();
        }
    }

    /// Adds a byte limiter to `direction`. The requesters have disjoint paths, so that each node is charged once.
    pub(super) fn add_byte_limiter(&mut self, direction: Direction, limiter: Limiter)
    where
        L: From<Limiter>,
    {
        self.drop_peek_grants(direction);
        let Some(first) = self.byte_requesters.get_mut(direction) else {
            *self.byte_requesters.get_mut(direction) = Some(Requester::new(limiter.into()));
            return;
        };
        self.extras.get_or_insert_default().limiters.get_mut(direction).add_byte_limiter(first, limiter);
    }

    /// Call this before the byte limiters of `direction` change, because each grant slot has a handle on one.
    fn drop_peek_grants(&mut self, direction: Direction) {
        if let Direction::Read = direction {
            self.refund_peeked();
            if let Some(extras) = &mut self.extras {
                extras.peek_grants.clear();
            }
        }
    }

    pub(super) fn set_op_limiter(&mut self, direction: Direction, limiter: L) {
        self.extras.get_or_insert_default().limiters.get_mut(direction).op_requester =
            Some(Requester::new(limiter));
    }

    /// Returns how many of `len` bytes to read before [paying for them](Self::poll_pay_for_read).
    pub(super) fn compute_read_len(&self, len: usize) -> usize {
        if self.is_packet_mode() {
            return len;
        }
        self.iter_byte_requesters(Direction::Read).fold(len, |len, requester| requester.compute_read_len(len))
    }

    /// Waits for the tokens of `len` bytes that have been read already.
    pub(super) fn poll_pay_for_read(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<()> {
        let request = TokenRequest::exactly(len as u64);
        self.poll_transfer(Direction::Read, cx, request, |_: &mut Context<'_>, len| Poll::Ready(Ok(len)))
            .map(drop)
    }

    /// Waits for tokens, calls `read` with as many of `len` bytes as they cover, and charges for the bytes read.
    #[inline(always)]
    pub(super) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        len: usize,
        read: impl Transfer,
    ) -> Poll<io::Result<usize>> {
        self.refund_peeked();
        let request = self.build_read_request(len);
        let is_packet_mode = self.is_packet_mode();
        let read =
            |cx: &mut Context<'_>, allowed_len| read(cx, if is_packet_mode { len } else { allowed_len });
        let attempt = ready!(self.poll_transfer(Direction::Read, cx, request, read));
        let is_full = attempt.byte_cost() == attempt.allowed_len as u64;
        let batching = if is_full { Batching::StreamingQuantum } else { Batching::Quantum };
        // An unconditional store would make each read wait for the result of the previous one.
        if self.read_batching != batching {
            self.read_batching = batching;
        }
        attempt.result
    }

    /// Waits for tokens, calls `write` with as many of `len` bytes as they cover, and charges for the bytes written.
    #[inline(always)]
    pub(super) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        len: usize,
        write: impl Transfer,
    ) -> Poll<io::Result<usize>> {
        if len == 0 {
            return write(cx, 0);
        }
        let saturated_len = len.try_into().unwrap_or(u16::MAX);
        let (buffer_len, batching) = match self.last_write {
            LastWrite::Pending { min_len } => return self.poll_retry_write(cx, min_len.0, len, write),
            LastWrite::Packet => return ready!(self.poll_write_at_least(cx, len, len, write)).result,
            LastWrite::Truncated { buffer_len, batching } => (buffer_len, batching),
            // A buffer that is shorter than the previous one is likely to end the data. After any other, more is expected.
            LastWrite::Complete { buffer_len } if saturated_len >= buffer_len => {
                (saturated_len, Batching::Streaming)
            }
            LastWrite::Complete { .. } | LastWrite::None => (saturated_len, Batching::Burst),
        };
        let request = TokenRequest::up_to(len, batching);
        let TransferAttempt { allowed_len, result } =
            ready!(self.poll_transfer(Direction::Write, cx, request, write));
        self.last_write = match result {
            Poll::Pending => {
                LastWrite::Pending { min_len: PackedLen(allowed_len.min(MAX_TLS_RECORD_LEN as usize) as u32) }
            }
            Poll::Ready(_) if allowed_len < len => LastWrite::Truncated { buffer_len, batching },
            Poll::Ready(_) => LastWrite::Complete { buffer_len },
        };
        result
    }

    /// Retries a write for which the inner writer was pending, with at least `min(min_len, len)` bytes.
    #[inline(never)]
    fn poll_retry_write(
        &mut self,
        cx: &mut Context<'_>,
        min_len: u32,
        len: usize,
        write: impl Transfer,
    ) -> Poll<io::Result<usize>> {
        let TransferAttempt { allowed_len, result } =
            ready!(self.poll_write_at_least(cx, len.min(min_len as usize), len, write));
        self.last_write = match result {
            Poll::Pending => {
                let max_started_len = min_len.saturating_add(MAX_TLS_RECORD_LEN);
                LastWrite::Pending { min_len: PackedLen(allowed_len.min(max_started_len as usize) as u32) }
            }
            Poll::Ready(_) => LastWrite::None,
        };
        result
    }

    /// Like [`Self::poll_transfer`], for a write that must pass at least `min_len` of `len` bytes, even above the burst.
    #[inline(never)]
    fn poll_write_at_least(
        &mut self,
        cx: &mut Context<'_>,
        min_len: usize,
        len: usize,
        write: impl Transfer,
    ) -> Poll<TransferAttempt> {
        let min_tokens = min_len as u64;
        if let (Some(byte_requester), None, true) =
            (&self.byte_requesters.write, &self.extras, min_len == len)
        {
            if let Some(debit) = byte_requester.try_acquire_lock_free(TokenRequest::exactly(min_tokens)) {
                let attempt = TransferAttempt::run(cx, len, write);
                byte_requester.settle(debit, attempt.byte_cost());
                return Poll::Ready(attempt);
            }
        }
        // This write may be pending too. The upper bound ensures that its retry does not have to accumulate more.
        let max_atomic_tokens = self
            .iter_byte_requesters(Direction::Write)
            .map(Requester::max_atomic_tokens)
            .fold(len as u64, u64::min);
        let request = TokenRequest::between(min_tokens, max_atomic_tokens.max(min_tokens));
        if min_tokens <= max_atomic_tokens {
            return self.poll_transfer(Direction::Write, cx, request, write);
        }
        let mut no_extra_limiters = ExtraLimiters::NONE;
        let extra_limiters =
            self.extras.as_mut().map_or(&mut no_extra_limiters, |extras| &mut extras.limiters.write);
        let first = &mut self.byte_requesters.write;
        ready!(extra_limiters.poll_acquire(first.as_mut(), cx, request));
        let attempt = TransferAttempt::run(cx, min_len, write);
        if attempt.result.is_pending() {
            extra_limiters.refund_for_retry(first.as_mut(), min_tokens);
        } else {
            extra_limiters.settle(first.as_ref(), min_tokens, attempt.byte_cost());
        }
        Poll::Ready(attempt)
    }

    /// Waits for the tokens of `request`, calls `transfer`, and settles for the bytes transferred.
    ///
    /// Returns `Pending` only while it waits for tokens. If `transfer` is pending, the attempt reports that.
    #[inline(always)]
    fn poll_transfer(
        &mut self,
        direction: Direction,
        cx: &mut Context<'_>,
        request: TokenRequest,
        transfer: impl Transfer,
    ) -> Poll<TransferAttempt> {
        let max_tokens = request.max_tokens;
        let extra_limiters = self
            .extras
            .as_mut()
            .map(|extras| extras.limiters.get_mut(direction))
            .filter(|limiters| !limiters.is_empty());
        match (self.byte_requesters.get_mut(direction).as_mut(), extra_limiters) {
            (Some(byte_requester), None) if max_tokens > 0 => {
                let debit = ready!(byte_requester.poll_acquire(cx, request));
                let attempt = TransferAttempt::run(cx, debit.tokens as usize, transfer);
                byte_requester.settle(debit, attempt.byte_cost());
                Poll::Ready(attempt)
            }
            (mut first, Some(others)) if max_tokens > 0 => {
                let allowed_len = ready!(others.poll_acquire(first.as_deref_mut(), cx, request));
                let attempt = TransferAttempt::run(cx, allowed_len as usize, transfer);
                others.settle(first.as_deref(), allowed_len, attempt.byte_cost());
                Poll::Ready(attempt)
            }
            _ => Poll::Ready(TransferAttempt::run(cx, max_tokens as usize, transfer)),
        }
    }

    /// Returns how many of the `len` bytes in the inner reader's buffer may be exposed to the caller.
    ///
    /// The first call debits their tokens under open grants. Later calls reuse those until they are settled.
    pub(super) fn poll_peek(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<usize> {
        let request = self.build_read_request(len);
        let is_packet_mode = self.is_packet_mode();
        let first = &mut self.byte_requesters.read;
        if len == 0 || (first.is_none() && self.extras.is_none()) {
            return Poll::Ready(len);
        }
        let IoExtras { limiters: PerDirection { read: others, .. }, peeked_tokens, peek_grants } =
            &mut **self.extras.get_or_insert_default();
        if *peeked_tokens == 0 {
            if peek_grants.is_empty() {
                let requesters = first.iter().chain(&others.byte_requesters);
                peek_grants.extend(requesters.map(|requester| GrantSlot::new(requester.limiter().clone())));
            }
            *peeked_tokens = match first {
                None if others.is_empty() => return Poll::Ready(len),
                Some(first) if others.is_empty() => {
                    ready!(first.poll_acquire_locked(cx, request, SettleMode::Delayed(&mut peek_grants[0])))
                        .tokens
                }
                _ => {
                    let allowed_len = ready!(others.poll_acquire(first.as_mut(), cx, request));
                    others.open_grants(first.as_ref(), allowed_len, peek_grants);
                    allowed_len
                }
            };
            debug_assert!(
                *peeked_tokens > 0,
                "a request for a nonempty buffer is granted at least one token"
            );
        }
        Poll::Ready(if is_packet_mode { len } else { (*peeked_tokens).min(len as u64) as usize })
    }

    /// Charges for `consumed_len` bytes. If that is zero, the peeked bytes stay exposed and their grant stays open.
    #[inline]
    pub(super) fn consume(&mut self, consumed_len: usize) {
        if consumed_len > 0 {
            self.settle_peeked(consumed_len);
        }
    }

    /// Refunds the peeked tokens, and charges for `consumed_len` bytes at the current time, however old the peek is.
    fn settle_peeked(&mut self, consumed_len: usize) {
        let (others, open_grants): (&[_], &mut [_]) = match self.extras.as_deref_mut() {
            Some(extras) => {
                let grant_count = if extras.peeked_tokens > 0 { extras.peek_grants.len() } else { 0 };
                extras.peeked_tokens = 0;
                (&extras.limiters.read.byte_requesters, &mut extras.peek_grants[..grant_count])
            }
            None => (&[], &mut []),
        };
        let mut open_grants = open_grants.iter_mut();
        for requester in self.byte_requesters.read.iter().chain(others) {
            requester.settle_at_current_time(open_grants.next(), consumed_len as u64);
        }
    }

    /// Refunds the tokens for bytes that were peeked and not consumed.
    #[inline]
    pub(super) fn refund_peeked(&mut self) {
        if self.extras.as_ref().is_some_and(|extras| extras.peeked_tokens > 0) {
            self.settle_peeked(0);
        }
    }
}

impl<L: LimiterRef> Drop for IoLimits<L> {
    fn drop(&mut self) {
        self.refund_peeked();
    }
}
