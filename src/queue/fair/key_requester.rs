//! Token acquisition for a key queue that has had to wait on its key's limiter.

use std::borrow::Borrow;
use std::task::{Context, Poll, Waker};

use crate::limiter::{Debit, Limiter, LimiterRef, Requester, TokenRequest, WaiterKind};

/// A limiter handle whose waiter has the kind [`WaiterKind::KeyQueue`].
struct KeyQueueRef(Limiter);

impl Borrow<Limiter> for KeyQueueRef {
    fn borrow(&self) -> &Limiter {
        &self.0
    }
}

impl LimiterRef for KeyQueueRef {
    const WAITER_KIND: WaiterKind = WaiterKind::KeyQueue;
}

pub(super) struct KeyRequester {
    requester: Requester<KeyQueueRef>,
    /// Schedules the key queue again when its tokens may be available.
    waker: Waker,
    /// The size of the latest request.
    requested_tokens: u64,
    /// Tokens that are debited but unused, because they were accumulated for an item that has since been dropped.
    prepaid_tokens: u64,
    last_debit: Debit,
}

impl KeyRequester {
    pub(super) fn new(limiter: Limiter, waker: Waker) -> Self {
        Self {
            requester: Requester::new(KeyQueueRef(limiter)),
            waker,
            requested_tokens: 0,
            prepaid_tokens: 0,
            last_debit: Debit::ZERO,
        }
    }

    /// Acquires `cost` tokens and returns `true`, or waits on the limiter and returns `false`.
    #[inline]
    pub(super) fn acquire_or_wait(&mut self, cost: u64) -> bool {
        while self.prepaid_tokens < cost {
            let missing_tokens = cost - self.prepaid_tokens;
            // A request above the burst keeps its size, since a new request would lose its accumulated tokens.
            if missing_tokens != self.requested_tokens && !self.is_accumulating() {
                self.requested_tokens = missing_tokens;
            }
            let cx = &mut Context::from_waker(&self.waker);
            let request = TokenRequest::exactly(self.requested_tokens);
            let Poll::Ready(debit) = self.requester.poll_acquire(cx, request) else { return false };
            self.prepaid_tokens += debit.tokens;
            self.last_debit = debit;
        }
        self.requester.cancel_request();
        self.prepaid_tokens -= cost;
        true
    }

    /// Returns `true` if a request is waiting that is too large to be debited at once.
    #[inline]
    fn is_accumulating(&self) -> bool {
        self.requester.is_waiting() && self.requested_tokens > self.requester.max_atomic_tokens()
    }

    /// Stops waiting and refunds `prepaid_tokens`. Call this when the key queue is empty.
    pub(super) fn cancel_and_refund(&mut self) {
        self.requester.cancel_request();
        if self.prepaid_tokens > 0 {
            let used_tokens = self.last_debit.tokens.saturating_sub(self.prepaid_tokens);
            self.prepaid_tokens = 0;
            self.requester.refund_late(self.last_debit, used_tokens);
        }
    }
}
