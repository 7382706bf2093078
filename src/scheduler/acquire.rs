//! The operations that request tokens, wait for them, and cancel a wait.

use super::debit::Debit;
use super::ids::WaiterId;
use super::request::TokenRequest;
use super::state::Scheduler;
use super::tree::{DebitOptions, NodeId, Sleeper, SleeperSlot};
use super::wait::{InlineWaiter, Offer, WaitState, WaiterHandle, WaiterKind, WaiterState};
use crate::denied::Denied;

/// What [`Scheduler::release_offer`] does if the offer is an extended one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExtendedOfferAction {
    Retain,
    Release,
}

/// Where a caller's pending request is stored.
enum RequestLocation {
    None,
    Sleeper(Sleeper),
    /// In the dispatcher, or in the inline waiter if there is no dispatcher.
    Waiter(WaiterId),
}

impl<W> Scheduler<W> {
    /// Debits `request` from the path of `id`, if enough tokens are unheld and no other flow has precedence.
    #[inline(always)]
    pub(super) fn try_debit_request(&mut self, id: NodeId, request: TokenRequest) -> Option<Debit> {
        self.try_debit_arrival(id, request, DebitOptions::NEW_REQUEST)
    }

    #[inline(always)]
    fn try_debit_arrival(
        &mut self,
        id: NodeId,
        request: TokenRequest,
        options: DebitOptions,
    ) -> Option<Debit> {
        if let Some(dispatcher) = self.wait_state.active_dispatcher(self.now) {
            if dispatcher.must_enqueue(&self.tree, id, request, self.now) {
                return None;
            }
            dispatcher.last_denied_waiter = None;
        }
        let tokens = self.tree.try_debit_request(id, request, options, self.now)?;
        Some(Debit::immediate(tokens, self.now))
    }

    /// Debits exactly `tokens` from the path of `id`, or records and returns the denial.
    ///
    /// Queued waiters have precedence, unless the caller outranks them. Anticipated flows do not.
    #[inline(always)]
    pub(super) fn try_debit(&mut self, id: NodeId, tokens: u64) -> Result<(), Denied> {
        let has_active_dispatcher = self.wait_state.active_dispatcher(self.now).is_some();
        let is_contended =
            has_active_dispatcher && self.tree.path_nodes(id).any(|node| self.is_contended(node));
        let has_precedence = has_active_dispatcher && self.outranks_contenders(id);
        if (is_contended && !has_precedence)
            || !self.tree.try_debit(id, tokens, DebitOptions::NEW_REQUEST.limit_to_burst(), self.now)
        {
            return Err(self.deny_immediate_request(id, tokens));
        }
        match self.wait_state.dispatcher_mut() {
            Some(dispatcher) if has_precedence => {
                dispatcher.record_outranking_grant(&mut self.tree, id, tokens, self.now)
            }
            _ if has_active_dispatcher => self.adjust_direct_share(id, tokens.into()),
            _ => {}
        }
        Ok(())
    }

    /// Debits `request` from the path of `id` if possible. Otherwise returns `None`, and `handle` is pending.
    ///
    /// The caller must empty its [waker slot](Self::waker_slot) before this call, so that the call does not
    /// wake it, and must fill the slot afterwards if `handle` is pending.
    #[inline(always)]
    pub(crate) fn acquire_or_enqueue(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &mut WaiterHandle,
        request: TokenRequest,
    ) -> Option<Debit> {
        let mut options = DebitOptions::NEW_REQUEST;
        if id != NodeId::ROOT && handle.is_sleeping() {
            self.leave_sleeper_slot(id, handle);
            options = DebitOptions::WAITER;
        }
        if handle.pending_id().is_some() {
            return self.poll_request(id, kind, handle, request);
        }
        self.enqueue_sole_waiter(id);
        if let WaitState::Dispatching(dispatcher) = &mut self.wait_state {
            if let Some(waiter_id) = handle.resolve_id(dispatcher.generation) {
                if let Some(tokens) = dispatcher.spend_remainder(&mut self.tree, waiter_id, request, self.now)
                {
                    return Some(Debit::dispatched(tokens, self.now));
                }
            }
        }
        if let Some(debit) = self.try_debit_arrival(id, request, options) {
            return Some(debit);
        }
        self.begin_wait(id, kind, handle, request)
    }

    /// Returns whether the minimum of `request` is available on the path of `id`. If so, and a debit would leave at most
    /// half of the burst, enqueues it as a direct acquire and makes `handle` pending.
    pub(super) fn enqueue_if_scarce(
        &mut self,
        id: NodeId,
        handle: &mut WaiterHandle,
        request: TokenRequest,
    ) -> bool {
        let now = self.now;
        let Some(remaining_tokens) = self.available_tokens(id).checked_sub(request.min_tokens().unwrap_or(1))
        else {
            return false;
        };
        if remaining_tokens <= self.max_immediate_tokens(id) / 2 {
            let dispatcher = self.wait_state.get_or_create_dispatcher();
            let waiter_id = dispatcher.add_waiter(&mut self.tree, id, WaiterKind::DirectAcquire, now);
            dispatcher.adopt_request(waiter_id, request, None, now);
            dispatcher.enqueue_adopted_request(&mut self.tree, waiter_id, now);
            *handle = WaiterHandle::pending(waiter_id);
        }
        true
    }

    /// Vacates the sleeper slot of the node `id`, which the sleeping `handle` owns.
    ///
    /// If the sleeper was promoted, `handle` then refers to its waiter. Otherwise its request ends, and this returns its
    /// waker if it has one.
    #[inline(always)]
    fn leave_sleeper_slot(&mut self, id: NodeId, handle: &mut WaiterHandle) -> Option<W> {
        *handle = WaiterHandle::NONE;
        match self.tree.replace_sleeper_slot(id, SleeperSlot::Vacant) {
            SleeperSlot::Sleeping(sleeper) => {
                self.wait_state.dispatcher_mut()?.end_sleep(&mut self.tree, id, &sleeper, self.now)
            }
            SleeperSlot::Promoted(waiter_id) => {
                *handle = WaiterHandle::pending(waiter_id);
                None
            }
            SleeperSlot::Vacant => unreachable!("a sleeping handle owns the sleeper slot of its node"),
        }
    }

    /// Returns where the pending request of `handle`, on the node `id`, is stored.
    #[inline(always)]
    fn locate_request(&self, id: NodeId, handle: &WaiterHandle) -> RequestLocation {
        match handle.pending_id() {
            Some(waiter_id) => RequestLocation::Waiter(waiter_id),
            None if handle.is_sleeping() => match self.tree.sleeper_slot(id) {
                Some(&SleeperSlot::Sleeping(sleeper)) => RequestLocation::Sleeper(sleeper),
                Some(&SleeperSlot::Promoted(waiter_id)) => RequestLocation::Waiter(waiter_id),
                Some(SleeperSlot::Vacant) | None => RequestLocation::None,
            },
            None => RequestLocation::None,
        }
    }

    /// Makes `handle` pending for a `request` that could not be debited, unless a dispatch serves it at once.
    #[inline(always)]
    fn begin_wait(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &mut WaiterHandle,
        request: TokenRequest,
    ) -> Option<Debit> {
        if matches!(self.wait_state, WaitState::Empty) {
            if let Some(inline) = InlineWaiter::try_new(&mut self.tree, id, kind, request, self.now) {
                self.wait_state = WaitState::Inline(inline);
                // This is the id that the inline waiter receives if it is promoted.
                *handle = WaiterHandle::pending(WaiterId::FIRST);
                return None;
            }
        }
        if let WaitState::Dispatching(dispatcher) = &mut self.wait_state {
            if dispatcher.try_sleep(&mut self.tree, id, kind, request, self.now) {
                if let Some(idle_waiter_id) = handle.resolve_id(dispatcher.generation) {
                    dispatcher.remove_waiter(&self.tree, idle_waiter_id);
                }
                *handle = WaiterHandle::sleeping(id);
                return None;
            }
        }
        self.poll_dispatcher(id, kind, handle, request)
    }

    /// Polls the waiter of a pending `handle`.
    #[inline(always)]
    fn poll_request(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &mut WaiterHandle,
        request: TokenRequest,
    ) -> Option<Debit> {
        // An inline waiter is the caller's own, because any other caller would have promoted it.
        let WaitState::Inline(inline) = &mut self.wait_state else {
            return self.poll_dispatcher(id, kind, handle, request);
        };
        let tree = &mut self.tree;
        let now = self.now;
        let missed_wake_at = inline.find_missed_wake(tree, now);
        if missed_wake_at.is_some() {
            // Its slack has expired, so this must precede the claim.
            inline.end_wait(tree, missed_wake_at, now);
        }
        let is_same_request = inline.request.min_tokens() == request.min_tokens();
        inline.request = request;
        let claimed_tokens = if is_same_request { inline.try_claim(tree, now) } else { None };
        if missed_wake_at.is_none() {
            if is_same_request && claimed_tokens.is_none() {
                return None;
            }
            inline.end_wait(tree, None, now);
        }
        self.wait_state = WaitState::Empty;
        *handle = WaiterHandle::NONE;
        match claimed_tokens {
            Some(tokens) => Some(Debit::immediate(tokens, now)),
            None => self.restart_request(id, kind, handle, request),
        }
    }

    /// Debits or waits for the `request` of a former inline waiter that changed its request or missed its wake.
    #[cold]
    fn restart_request(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &mut WaiterHandle,
        request: TokenRequest,
    ) -> Option<Debit> {
        match self.tree.try_debit_request(id, request, DebitOptions::WAITER, self.now) {
            Some(tokens) => Some(Debit::immediate(tokens, self.now)),
            None => self.begin_wait(id, kind, handle, request),
        }
    }

    /// Polls the caller's waiter in the dispatcher. Both are created if they do not exist.
    #[inline(never)]
    fn poll_dispatcher(
        &mut self,
        id: NodeId,
        kind: WaiterKind,
        handle: &mut WaiterHandle,
        request: TokenRequest,
    ) -> Option<Debit> {
        let tree = &mut self.tree;
        let now = self.now;
        let dispatcher = self.wait_state.get_or_create_dispatcher();
        dispatcher.promote_sleeper(tree, id, now);
        let waiter_id = handle
            .resolve_id(dispatcher.generation)
            .unwrap_or_else(|| dispatcher.add_waiter(tree, id, kind, now));
        let Some(debit) = dispatcher.poll_waiter(tree, waiter_id, request, now) else {
            *handle = WaiterHandle::pending(waiter_id);
            return None;
        };
        if kind == WaiterKind::DirectAcquire {
            *handle = WaiterHandle::NONE;
            dispatcher.remove_waiter(tree, waiter_id);
        } else {
            *handle = WaiterHandle::idle(waiter_id, dispatcher.generation);
        }
        Some(debit)
    }

    /// The storage for the waker of `handle`, on the node `id`. Returns `None` if `handle` is not pending, or is a sleeper
    /// that has been woken.
    #[inline(always)]
    pub(crate) fn waker_slot(&mut self, id: NodeId, handle: &WaiterHandle) -> Option<&mut Option<W>> {
        match (self.locate_request(id, handle), &mut self.wait_state) {
            (RequestLocation::None, _) | (_, WaitState::Empty) => None,
            (_, WaitState::Inline(inline)) => Some(&mut inline.waker),
            (RequestLocation::Sleeper(sleeper), WaitState::Dispatching(dispatcher)) => {
                dispatcher.sleepers.waker_slot(&sleeper)
            }
            (RequestLocation::Waiter(waiter_id), WaitState::Dispatching(dispatcher)) => {
                Some(&mut dispatcher.waiters[waiter_id].waker)
            }
        }
    }

    /// Whether the caller of `handle`, on the node `id`, is waiting for a future wake. That includes a waiter in a backoff.
    pub(crate) fn is_waiter_queued(&self, id: NodeId, handle: &WaiterHandle) -> bool {
        match (self.locate_request(id, handle), &self.wait_state) {
            (RequestLocation::None, _) | (_, WaitState::Empty) => false,
            (_, WaitState::Inline(inline)) => inline.compute_wake_time(&self.tree, self.now) > self.now,
            (RequestLocation::Sleeper(sleeper), WaitState::Dispatching(dispatcher)) => {
                dispatcher.sleepers.contains(&sleeper)
            }
            (RequestLocation::Waiter(waiter_id), WaitState::Dispatching(dispatcher)) => {
                matches!(
                    dispatcher.waiters[waiter_id].state,
                    WaiterState::Queued | WaiterState::Offered(Offer::Backoff)
                )
            }
        }
    }

    /// Releases the offer of `handle`, if it has one. The waiter is detached, and retains its queue position.
    ///
    /// An inline waiter or a sleeper that is due has no position to retain, so it is cancelled, and its waker is returned.
    pub(crate) fn release_offer(
        &mut self,
        id: NodeId,
        handle: &mut WaiterHandle,
        action: ExtendedOfferAction,
    ) -> Option<W> {
        if !handle.is_pending() || self.is_waiter_queued(id, handle) {
            return None;
        }
        if matches!(&self.wait_state, WaitState::Inline(inline) if inline.is_accumulating) {
            // Only the pools can keep its tokens.
            self.enqueue_sole_waiter(id);
        }
        let (RequestLocation::Waiter(waiter_id), WaitState::Dispatching(dispatcher)) =
            (self.locate_request(id, handle), &mut self.wait_state)
        else {
            return self.cancel_waiter(id, handle);
        };
        if let WaiterState::Offered(offer) = dispatcher.waiters[waiter_id].state {
            if offer != Offer::Extended || action == ExtendedOfferAction::Release {
                dispatcher.decline_offer(&mut self.tree, waiter_id, self.now);
            }
        }
        None
    }

    /// Removes the waiter of `handle`, releases its offer and refunds its accumulation. Returns its waker.
    pub(crate) fn cancel_waiter(&mut self, id: NodeId, handle: &mut WaiterHandle) -> Option<W> {
        if handle.is_sleeping() {
            if let Some(waker) = self.leave_sleeper_slot(id, handle) {
                return Some(waker);
            }
        }
        let handle = std::mem::replace(handle, WaiterHandle::NONE);
        let tree = &mut self.tree;
        let now = self.now;
        match &mut self.wait_state {
            WaitState::Inline(inline) if handle.is_pending() => {
                inline.end_wait(tree, inline.find_missed_wake(tree, now), now);
                let waker = inline.waker.take();
                self.wait_state = WaitState::Empty;
                waker
            }
            WaitState::Dispatching(dispatcher) => {
                let waiter_id = handle.resolve_id(dispatcher.generation)?;
                if handle.is_pending() {
                    dispatcher.detach_waiter(tree, waiter_id, now);
                    dispatcher.leave_pools(tree, waiter_id, now);
                    dispatcher.end_request(tree, waiter_id, now);
                } else {
                    dispatcher.release_remainder(tree, waiter_id, now);
                }
                dispatcher.remove_waiter(tree, waiter_id)
            }
            _ => None,
        }
    }
}
