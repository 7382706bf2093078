//! The future behind the direct acquires that can wait.

use std::future::poll_fn;
use std::panic::AssertUnwindSafe;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::task::coop;

use super::grant_slot::SettleMode;
use super::handle::Limiter;
use super::requester::Requester;
use crate::denied::Denied;
use crate::scheduler::TokenRequest;

/// Consumes cooperative budget if `result` is a denial, so that a loop of immediate denials lets other tasks run.
pub(super) async fn yield_if_denied(result: Result<(), Denied>) -> Result<(), Denied> {
    if result.is_err() {
        coop::consume_budget().await;
    }
    result
}

/// Completes in the poll that debits the tokens of `request`, so it never holds debited tokens while it is pending.
pub(super) struct Acquire<'a> {
    requester: Requester<&'a Limiter>,
    request: TokenRequest,
    settle_mode: SettleMode<'a>,
}

impl<'a> Acquire<'a> {
    #[inline(always)]
    pub(super) fn new(limiter: &'a Limiter, request: TokenRequest, settle_mode: SettleMode<'a>) -> Self {
        Self { requester: Requester::new(limiter), request, settle_mode }
    }

    /// Consumes cooperative budget for a new request, so that a loop that never waits still yields to other tasks.
    ///
    /// Without budget, a request whose tokens are available yields with nothing debited. If tokens are scarce it is
    /// enqueued first, so that later calls do not overtake it. Any other request proceeds, because it has to wait anyway.
    #[inline(always)]
    fn poll_budget(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match coop::poll_proceed(cx) {
            Poll::Ready(budget) => budget.made_progress(),
            Poll::Pending if self.requester.enqueue_if_scarce(cx, self.request) => return Poll::Pending,
            Poll::Pending => {}
        }
        Poll::Ready(())
    }

    /// Debits the tokens if that requires no wait, and returns whether it did. It is pending only in order to yield.
    #[inline]
    pub(super) fn try_debit(&mut self) -> impl Future<Output = bool> {
        // The mutable reference would otherwise remove `UnwindSafe` from the public futures.
        AssertUnwindSafe(poll_fn(|cx| self.poll_immediate(cx)))
    }

    #[inline]
    fn poll_immediate(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if self.requester.is_waiting() {
            let is_granted = Pin::new(&mut *self).poll(cx).is_ready();
            self.requester.cancel_request();
            return Poll::Ready(is_granted);
        }
        ready!(self.poll_budget(cx));
        Poll::Ready(self.requester.try_acquire(self.request, self.settle_mode.reborrow()).is_some())
    }
}

impl Future for Acquire<'_> {
    type Output = ();

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.get_mut();
        if !this.requester.is_waiting() {
            ready!(this.poll_budget(cx));
        }
        this.requester.poll_acquire_with(cx, this.request, this.settle_mode.reborrow()).map(drop)
    }
}
