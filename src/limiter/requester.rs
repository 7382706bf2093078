//! The protocol by which every adapter and waiting call obtains tokens: acquire, use, settle.

use std::borrow::Borrow;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::grant_slot::{GrantSlot, SettleMode};
use super::guard::TreeGuard;
use super::handle::Limiter;
use super::lock_free::FastPathResult;
use super::steady_state::poll_locked;
use crate::scheduler::{
    AcquireMode, CallerPoll, Debit, ExtendedOfferAction, NodeId, TokenRequest, WaiterHandle, WaiterKind,
};
use crate::time::Nanos;

/// One caller's connection to a limiter. Dropping it removes its waiter and refunds the tokens that it accumulated.
#[derive(Debug)]
pub(crate) struct Requester<L: LimiterRef = Limiter> {
    limiter: L,
    waiter: WaiterHandle,
}

/// A reference to a limiter whose type encodes the kind of caller, so that a [`Requester`] needs no field for it.
pub(crate) trait LimiterRef: Borrow<Limiter> {
    const WAITER_KIND: WaiterKind;
    /// Whether the caller waits on a Tokio runtime's timer. If not, it must register a timer of its own.
    const HAS_RUNTIME: bool = true;
}

/// An adapter owns its handle.
impl LimiterRef for Limiter {
    const WAITER_KIND: WaiterKind = WaiterKind::Adapter;
}

/// A direct acquire borrows its handle.
impl LimiterRef for &Limiter {
    const WAITER_KIND: WaiterKind = WaiterKind::DirectAcquire;
}

impl<L: LimiterRef> Requester<L> {
    #[inline]
    pub(crate) fn new(limiter: L) -> Self {
        Self { limiter, waiter: WaiterHandle::NONE }
    }

    #[inline]
    pub(crate) fn limiter(&self) -> &Limiter {
        self.limiter.borrow()
    }

    /// Whether a request is pending.
    #[inline(always)]
    pub(crate) fn is_waiting(&self) -> bool {
        self.waiter.is_pending()
    }

    /// Debits `request.max_tokens` if no request is pending and a lock-free path has the tokens.
    #[inline(always)]
    pub(crate) fn try_acquire_lock_free(&self, request: TokenRequest) -> Option<Debit> {
        let limiter = self.limiter();
        // A child has no lock-free path. The handle of a former sleeper shows that without reading `node_ref`.
        if self.is_waiting() || (limiter.node_ref.is_some() && self.waiter.sleeper_node().is_some()) {
            return None;
        }
        match limiter.shared.try_debit_lock_free(limiter.node(), request.max_tokens, AcquireMode::Wait) {
            FastPathResult::Granted => Some(Debit::lock_free(request.max_tokens)),
            FastPathResult::Denied(_) | FastPathResult::NeedsLock => None,
        }
    }

    /// Debits `request` if the tokens are available and no waiter is ahead. A failure is not counted as a denial.
    #[inline]
    pub(crate) fn try_acquire(&self, request: TokenRequest, settle_mode: SettleMode<'_>) -> Option<Debit> {
        if let SettleMode::SamePoll = settle_mode {
            if let Some(debit) = self.try_acquire_lock_free(request) {
                return Some(debit);
            }
        }
        let mut guard = self.limiter().lock();
        let debit = guard.try_debit(request)?;
        settle_mode.open_grant_if_delayed(&mut guard, debit);
        Some(debit)
    }

    /// Polls for the tokens of `request`. The caller may [settle](Self::settle) them only within the same poll.
    #[inline(always)]
    pub(crate) fn poll_acquire(&mut self, cx: &mut Context<'_>, request: TokenRequest) -> Poll<Debit> {
        if let Some(debit) = self.try_acquire_lock_free(request) {
            return Poll::Ready(debit);
        }
        if !L::HAS_RUNTIME {
            return self.poll_acquire_locked(cx, request, SettleMode::SamePoll);
        }
        self.poll_root_or_child(cx.waker(), request)
    }

    #[inline(never)]
    fn poll_root_or_child(&mut self, waker: &Waker, request: TokenRequest) -> Poll<Debit> {
        if let Some(node) = self.waiter.sleeper_node() {
            return if self.is_waiting() {
                self.poll_sleeper(node, waker, request)
            } else {
                self.poll_child(node, waker, request)
            };
        }
        match self.limiter().node() {
            NodeId::ROOT => self.poll_root(waker, request),
            node => self.poll_child(node, waker, request),
        }
    }

    // Each of the next three methods has its own copy of `poll_locked`, in which the other cases are compiled away.

    #[inline(never)]
    fn poll_sleeper(&mut self, node: NodeId, waker: &Waker, request: TokenRequest) -> Poll<Debit> {
        // The assertion tells the compiler the state of the handle.
        assert!(self.waiter.is_sleeping());
        let poll = CallerPoll { node, kind: L::WAITER_KIND, handle: &mut self.waiter, request };
        poll_locked(&self.limiter.borrow().shared, poll, waker)
    }

    #[inline(never)]
    fn poll_root(&mut self, waker: &Waker, request: TokenRequest) -> Poll<Debit> {
        let poll = CallerPoll { node: NodeId::ROOT, kind: L::WAITER_KIND, handle: &mut self.waiter, request };
        poll_locked(&self.limiter.borrow().shared, poll, waker)
    }

    #[inline(never)]
    fn poll_child(&mut self, node: NodeId, waker: &Waker, request: TokenRequest) -> Poll<Debit> {
        let poll = CallerPoll { node, kind: L::WAITER_KIND, handle: &mut self.waiter, request };
        poll_locked(&self.limiter.borrow().shared, poll, waker)
    }

    /// Polls for the tokens of `request`. Delayed settlement skips the lock-free paths, which cannot open a grant.
    #[inline(always)]
    pub(super) fn poll_acquire_with(
        &mut self,
        cx: &mut Context<'_>,
        request: TokenRequest,
        settle_mode: SettleMode<'_>,
    ) -> Poll<Debit> {
        match settle_mode {
            SettleMode::SamePoll => self.poll_acquire(cx, request),
            SettleMode::Delayed(_) => self.poll_acquire_locked(cx, request, settle_mode),
        }
    }

    /// Polls for the tokens of `request` under the tree's lock, so the debit has a timestamp.
    #[inline(never)]
    pub(crate) fn poll_acquire_locked(
        &mut self,
        cx: &mut Context<'_>,
        request: TokenRequest,
        settle_mode: SettleMode<'_>,
    ) -> Poll<Debit> {
        let mut guard = self.limiter.borrow().lock();
        let Some(debit) = guard.acquire_or_enqueue(L::WAITER_KIND, &mut self.waiter, request, cx.waker())
        else {
            register_runtime_timer::<L>(guard);
            return Poll::Pending;
        };
        settle_mode.open_grant_if_delayed(&mut guard, debit);
        Poll::Ready(debit)
    }

    /// See [`TreeGuard::enqueue_if_scarce`].
    #[cold]
    pub(super) fn enqueue_if_scarce(&mut self, cx: &mut Context<'_>, request: TokenRequest) -> bool {
        let limiter: &Limiter = self.limiter.borrow();
        // The token caches are filled only while the root is at least half full.
        (limiter.node() == NodeId::ROOT && limiter.shared.filled_caches().is_some())
            || limiter.lock().enqueue_if_scarce(&mut self.waiter, request, cx.waker())
    }

    /// Returns `Pending` while the waiter is queued and has not been dispatched. Debits nothing.
    pub(super) fn poll_dispatched(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.is_waiting() {
            return Poll::Ready(());
        }
        let mut guard = self.limiter().lock();
        if !guard.update_waker_and_check_queued(&self.waiter, cx.waker()) {
            return Poll::Ready(());
        }
        register_runtime_timer::<L>(guard);
        Poll::Pending
    }

    /// Refunds the part of `debit` above `used_tokens`, or charges the excess. `debit` must be from the current poll.
    #[inline(always)]
    pub(crate) fn settle(&self, debit: Debit, used_tokens: u64) {
        let limiter = self.limiter();
        let is_settled = match debit.tokens.checked_sub(used_tokens) {
            Some(0) => true,
            Some(unused_tokens) => limiter.shared.try_refund_lock_free(limiter.node(), unused_tokens),
            None => self.try_acquire_lock_free(TokenRequest::exactly(used_tokens - debit.tokens)).is_some(),
        };
        if !is_settled {
            self.settle_locked(debit, used_tokens);
        }
    }

    #[inline(never)]
    fn settle_locked(&self, debit: Debit, used_tokens: u64) {
        self.limiter().lock().settle(L::WAITER_KIND, &self.waiter, debit, used_tokens);
    }

    /// Refunds a `debit` from the current poll, for which the caller will make the same request again.
    ///
    /// Tokens above the burst stay accumulated for that request, unless another large request uses them first.
    pub(crate) fn refund_for_retry(&mut self, debit: Debit) {
        self.limiter.borrow().lock().refund_for_retry(L::WAITER_KIND, &mut self.waiter, debit);
    }

    /// Reduces a `debit` from the current poll to `tokens`, and opens a grant for those in `slot`.
    pub(crate) fn convert_to_grant(&self, debit: Debit, tokens: u64, slot: &mut GrantSlot) {
        let mut guard = self.limiter().lock();
        guard.settle_at_current_time(&self.waiter, debit, tokens);
        let now = guard.scheduler().now();
        slot.open(&mut guard, Debit::immediate(tokens, now));
    }

    /// Returns how many of `len` bytes to read before paying for them.
    pub(crate) fn compute_read_len(&self, len: usize) -> usize {
        self.limiter().lock().scheduler_for_query().compute_read_len(self.limiter().node(), len) as usize
    }

    /// The largest request that is debited in one step. A larger one accumulates its tokens as they accrue.
    pub(crate) fn max_atomic_tokens(&self) -> u64 {
        self.limiter().lock().scheduler().max_atomic_tokens(self.limiter().node())
    }

    /// Refunds the part of `debit` above `used_tokens`, for a debit from an earlier poll that has no open grant.
    ///
    /// Tokens that may have overflowed the bucket since the debit are not refunded.
    pub(crate) fn refund_late(&self, mut debit: Debit, used_tokens: u64) {
        debit.tokens = debit.tokens.saturating_sub(used_tokens);
        self.limiter().lock().refund_cancelled(debit);
    }

    /// Refunds and closes the grant in `slot`, if there is one, and charges `used_tokens` at the current time.
    pub(crate) fn settle_at_current_time(&self, slot: Option<&mut GrantSlot>, used_tokens: u64) {
        let mut guard = self.limiter().lock();
        let debit = slot.as_deref().map_or(Debit::ZERO, GrantSlot::debit);
        guard.settle_at_current_time(&self.waiter, debit, used_tokens);
        if let Some(slot) = slot {
            slot.close(&mut guard);
        }
    }

    /// See [`TreeGuard::roll_back`].
    pub(super) fn roll_back(&mut self, debit: Debit, expected_delay: Nanos) {
        let limiter: &Limiter = self.limiter.borrow();
        limiter.lock().roll_back(L::WAITER_KIND, &mut self.waiter, debit, expected_delay);
    }

    /// See [`TreeGuard::release_offer`].
    pub(super) fn release_offer(&mut self, action: ExtendedOfferAction) {
        if self.is_waiting() {
            self.limiter.borrow().lock().release_offer(&mut self.waiter, action);
        }
    }

    /// Cancels the pending request, if any, which loses its queue position and refunds its accumulated tokens.
    pub(crate) fn cancel_request(&mut self) {
        if self.is_waiting() {
            self.remove_waiter();
        }
    }

    #[inline(never)]
    fn remove_waiter(&mut self) {
        self.limiter.borrow().lock().cancel_waiter(&mut self.waiter);
    }
}

impl Limiter {
    /// Returns a handle that debits the nodes of this limiter's path that none of `others` debits, or `None` if they include
    /// this limiter. Two requesters that shared a node would each wait for the tokens that the other has just debited.
    ///
    /// No argument may itself have a shortened path. `self` must outlive the handle: the node is then not a leaf, and
    /// so has no sleeper, which would debit every ancestor.
    pub(crate) fn exclude_paths<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        // The costs only label the segments: the one that no other path includes has a total of `OWN_COST`.
        const OWN_COST: u64 = 1;
        const OTHER_COST: u64 = 2;

        let others_in_tree = others.into_iter().filter(|other| Arc::ptr_eq(&other.shared, &self.shared));
        let mut costs = Vec::from_iter(others_in_tree.map(|other| (other.node(), OTHER_COST)));
        if costs.is_empty() {
            return Some(self.clone());
        }
        costs.push((self.node(), OWN_COST));
        let segments = self.lock().split_into_segments(&costs);
        let mut own_handle = None;
        for segment in segments {
            // Dropping the handle releases the segment's reference to its node.
            let handle = self.create_handle(segment.node);
            if segment.cost == OWN_COST {
                own_handle = Some(if segment.node == self.node() { self.clone() } else { handle });
            }
        }
        own_handle
    }
}

impl<L: LimiterRef> Drop for Requester<L> {
    #[inline(always)]
    fn drop(&mut self) {
        if self.waiter.has_waiter() {
            self.remove_waiter();
        }
    }
}

/// Registers the current runtime's timer with the tree, unless it is registered already, and releases `guard`.
#[inline(always)]
fn register_runtime_timer<L: LimiterRef>(guard: TreeGuard<'_>) {
    if L::HAS_RUNTIME {
        guard.register_runtime_timer();
    }
}
