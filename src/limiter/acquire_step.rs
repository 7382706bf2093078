//! Polling several requesters so that all of them are debited in one poll, or none is.

use std::borrow::BorrowMut;
use std::task::{Context, Poll};

use super::requester::{LimiterRef, Requester};
use crate::scheduler::{Debit, ExtendedOfferAction, TokenRequest, WaiterKind};
use crate::time::Nanos;

/// One of the requests that [`poll_acquire_all`] acquires together. `A` is a [`Requester`], owned or borrowed.
#[derive(Debug)]
pub(crate) struct AcquireStep<A> {
    pub(super) requester: A,
    request: TokenRequest,
    /// The estimated maximum wait of the later steps, once the caller is first in their queues. Zero if unknown.
    pub(super) later_steps_delay: Nanos,
    /// Valid once [`poll_acquire_all`] has returned `Ready`.
    pub(crate) debit: Debit,
    is_queued: bool,
}

impl<A> AcquireStep<A> {
    #[inline]
    pub(crate) fn new(requester: A, request: TokenRequest) -> Self {
        Self { requester, request, later_steps_delay: 0, debit: Debit::ZERO, is_queued: false }
    }
}

/// Debits the tokens of every step, or of none.
///
/// Once no step is queued, the steps are polled in order. If one has to wait, the earlier debits are rolled back. The
/// caller retains its queue positions on those limiters, where it counts as unresponsive.
///
/// Busy limiters might never have tokens at the same time. A step that had to wait may therefore get an extended
/// offer, as a slow poller does, while the caller waits for the later steps.
#[inline]
pub(crate) fn poll_acquire_all<L: LimiterRef>(
    steps: &mut [AcquireStep<impl BorrowMut<Requester<L>>>],
    cx: &mut Context<'_>,
) -> Poll<()> {
    // While one step is still queued, a debit at the others would be rolled back and only disturb their queues.
    for step in &mut *steps {
        step.is_queued = step.requester.borrow().poll_dispatched(cx).is_pending();
    }
    if steps.iter().any(|step| step.is_queued) {
        for step in steps.iter_mut().filter(|step| !step.is_queued) {
            step.requester.borrow_mut().release_offer(ExtendedOfferAction::Retain);
        }
        return Poll::Pending;
    }
    let Some(pending_index) = debit_until_pending(steps, cx) else {
        return Poll::Ready(());
    };
    for step in &mut steps[..pending_index] {
        step.requester.borrow_mut().roll_back(step.debit, step.later_steps_delay);
    }
    for step in &mut steps[pending_index + 1..] {
        let requester = step.requester.borrow_mut();
        if requester.is_waiting() {
            requester.release_offer(ExtendedOfferAction::Release);
        } else if L::WAITER_KIND == WaiterKind::MultiAcquire || step.request.has_large_minimum() {
            // Enqueue here too, so that the caller is first in this queue by the time the earlier steps are ready.
            if let Poll::Ready(debit) = requester.poll_acquire(cx, step.request) {
                requester.roll_back(debit, 0);
            }
        }
    }
    Poll::Pending
}

/// Debits `steps` in order, and returns the index of the first one that has to wait.
#[inline(always)]
fn debit_until_pending<L: LimiterRef>(
    steps: &mut [AcquireStep<impl BorrowMut<Requester<L>>>],
    cx: &mut Context<'_>,
) -> Option<usize> {
    for (index, step) in steps.iter_mut().enumerate() {
        match step.requester.borrow_mut().poll_acquire(cx, step.request) {
            Poll::Ready(debit) => step.debit = debit,
            Poll::Pending => return Some(index),
        }
    }
    None
}
