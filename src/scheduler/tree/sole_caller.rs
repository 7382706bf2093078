//! The requests of a plain bucket's only caller, decided as a [`Tree`](super::Tree) would on a path of that node alone.
//!
//! Each method returns `None`, and changes nothing, unless the node is a [`PlainBucket`] with no pause and no held
//! tokens, and the request is nonzero and can be debited at once.

use super::node::Node;
use super::wake_time::compute_wake_time;
use crate::meter::{Meter, PlainBucket};
use crate::scheduler::quantum::compute_quantum;
use crate::scheduler::request::TokenRequest;
use crate::time::{NEVER, Nanos};

#[derive(Clone, Copy, Debug)]
pub(crate) enum SoleDecision {
    /// These tokens were debited.
    Granted(u64),
    /// A wait has started, and lasts until this time, which is later than the current time.
    SleepUntil(Nanos),
}

/// A bucket, and the least and the greatest amounts to grant from it.
struct BoundedRequest<'a> {
    bucket: PlainBucket<'a>,
    min_tokens: u64,
    max_tokens: u64,
}

impl<'a> BoundedRequest<'a> {
    #[inline(always)]
    fn new(meter: &'a mut Meter, request: TokenRequest, now: Nanos) -> Option<Self> {
        let bucket = meter.read_plain_bucket(now)?;
        let (min_tokens, max_tokens) = match request.min_tokens() {
            Some(min_tokens) if min_tokens > bucket.max_atomic_tokens() => return None,
            Some(min_tokens) => (min_tokens, bucket.capacity()),
            None => {
                (request.max_tokens.min(compute_quantum(bucket.capacity(), 1)), bucket.max_atomic_tokens())
            }
        };
        (min_tokens > 0).then_some(Self {
            bucket,
            min_tokens,
            max_tokens: max_tokens.min(request.max_tokens),
        })
    }
}

impl Node {
    #[inline(always)]
    fn is_unrestricted(&self, now: Nanos) -> bool {
        self.held_tokens.0 == 0 && now >= self.paused_until
    }

    /// Debits a new `request`, or starts a wait for it.
    #[inline(always)]
    pub(in crate::scheduler) fn decide_sole_request(
        &mut self,
        request: TokenRequest,
        now: Nanos,
    ) -> Option<SoleDecision> {
        if !self.is_unrestricted(now) {
            return None;
        }
        let BoundedRequest { mut bucket, min_tokens, max_tokens } =
            BoundedRequest::new(&mut self.meter, request, now)?;
        if let Some(tokens) = bucket.try_debit(min_tokens, max_tokens) {
            self.debited_tokens += tokens;
            self.counters.record_immediate_grant();
            return Some(SoleDecision::Granted(tokens));
        }
        let wake_at = compute_wake_time(&bucket, request, min_tokens, now);
        if wake_at == NEVER {
            return None;
        }
        bucket.start_waiting();
        self.counters.record_exhaustion();
        Some(SoleDecision::SleepUntil(wake_at))
    }

    /// Debits `request` and ends the wait that began at `started_at`, if the tokens are available. Returns their number.
    #[inline(always)]
    pub(in crate::scheduler) fn claim_sole_request(
        &mut self,
        request: TokenRequest,
        started_at: Nanos,
        now: Nanos,
    ) -> Option<u64> {
        if !self.is_unrestricted(now) {
            return None;
        }
        let BoundedRequest { mut bucket, min_tokens, max_tokens } =
            BoundedRequest::new(&mut self.meter, request, now)?;
        let tokens = bucket.try_debit(min_tokens, max_tokens)?;
        bucket.stop_waiting(now);
        self.debited_tokens += tokens;
        self.counters.record_wait(now - started_at);
        Some(tokens)
    }
}
