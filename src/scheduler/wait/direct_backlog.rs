//! The two operations of a direct acquire on a root that has a backlog of them.
//!
//! While other direct acquires stay queued, one that arrives or completes changes no fair queue and no deadline. So
//! these paths update only the wait list and the counts. Each has the same effect as
//! [`poll_waiter`](Dispatcher::poll_waiter), to which it leaves every other case.
//!
//! A task that completes an acquire usually begins another, so its waiter is kept as the *spare* for the next arrival.

use super::dispatcher::Dispatcher;
use super::waiter::{Offer, Waiter, WaiterKind, WaiterState};
use crate::scheduler::fairness::ROOT_CLASS;
use crate::scheduler::ids::WaiterId;
use crate::scheduler::request::TokenRequest;
use crate::scheduler::tree::{DebitOptions, NodeId, Tree};
use crate::time::{Nanos, TICK};

impl<W> Dispatcher<W> {
    /// Adds a waiter for a new direct acquire on the root, behind the queued ones. Returns `None` if none is queued,
    /// or if a request above the burst may be affected.
    #[inline(always)]
    pub(crate) fn try_join_backlog(
        &mut self,
        request: TokenRequest,
        clone_waker: impl FnOnce() -> W,
        now: Nanos,
    ) -> Option<WaiterId> {
        let (root_class, flow_id, flow) = self.hierarchy.borrow_direct_flow(ROOT_CLASS)?;
        if flow.state.wait_list.is_empty() || self.member_count > 0 {
            return None;
        }
        let id = match self.spare_waiter.take() {
            Some(id) => id,
            None => self.waiters.insert(Waiter::new(NodeId::ROOT, flow_id, WaiterKind::DirectAcquire)),
        };
        self.last_sequence += 1;
        let waiter = &mut self.waiters[id];
        waiter.enter_state(WaiterState::Queued, now);
        waiter.request = request;
        waiter.arrival_sequence = self.last_sequence;
        waiter.waker = Some(clone_waker());
        flow.backlog_tokens += u128::from(request.min_tokens().unwrap_or(1));
        flow.state.wait_list.push_back(&mut self.links, id);
        root_class.state.active_waiter_count += 1;
        self.count_new_request();
        self.last_denied_waiter = Some(id);
        Some(id)
    }

    /// Completes and removes a direct acquire on the root that has a held offer of its `max_tokens`, while others are
    /// queued. Returns `false`, and changes nothing, in any other case.
    #[inline(always)]
    pub(crate) fn try_leave_backlog(
        &mut self,
        tree: &mut Tree,
        id: WaiterId,
        max_tokens: u64,
        now: Nanos,
    ) -> bool {
        let waiter = &mut self.waiters[id];
        let has_plain_offer = waiter.state == WaiterState::Offered(Offer::Held)
            && waiter.history.is_none()
            && waiter.waker.is_none();
        if !has_plain_offer || waiter.offered_tokens != max_tokens || max_tokens == 0 {
            return false;
        }
        let Some((root_class, flow_id, flow)) = self.hierarchy.borrow_direct_flow(ROOT_CLASS) else {
            return false;
        };
        if flow.state.wait_list.is_empty() {
            return false;
        }
        tree.root.held_tokens -= max_tokens;
        if !tree.try_debit(NodeId::ROOT, max_tokens, DebitOptions::WAITER, now) {
            tree.root.held_tokens += max_tokens;
            return false;
        }
        *waiter = Waiter::new(NodeId::ROOT, flow_id, WaiterKind::DirectAcquire);
        if let Some(previous_id) = self.spare_waiter.replace(id) {
            self.waiters.remove(previous_id);
        }
        flow.entry.busy_until = now.saturating_add(TICK);
        flow.state.held_offer_count -= 1;
        root_class.state.held_offer_count -= 1;
        root_class.state.active_waiter_count -= 1;
        self.deregister_expiry();
        self.count_ended_request(now);
        self.last_denied_waiter = None;
        true
    }
}
