//! [`Promoted`], the view of a scheduler that has no inline waiter.
//!
//! The inline waiter is in no queue, and the tokens that accrue for it are neither held nor debited. An
//! operation that ignored it could grant its tokens to another caller, or leave its deadline out of date. So
//! the operations that are listed here are private to the scheduler, and other modules can call them only
//! through the view.

use std::ops::Deref;
use std::time::Duration;

use super::debit::Debit;
use super::denial::AcquireMode;
use super::request::TokenRequest;
use super::state::Scheduler;
use super::tree::{Node, NodeId, PathSegment};
use super::wait::{WaiterHandle, WaiterKind};
use crate::denied::Denied;
use crate::meter::{Meter, RestoredState};
use crate::policy::{CapKind, LeaseCap, Policy, Share};
use crate::time::Nanos;

/// A shared or mutable reference `S` to a [`Scheduler`] that has no inline waiter.
///
/// Only [`Scheduler::promote_inline_waiter`] creates one. It does not implement `DerefMut`, so no caller can
/// become the inline waiter while it exists. It is one pointer and its methods are always inlined, so it has
/// no runtime cost.
pub(crate) struct Promoted<S>(S);

impl<W> Scheduler<W> {
    /// Moves the inline waiter, if any, into a new dispatcher, enqueues the sleeper of the node `id`, if any, and
    /// returns the view whose operations on that node require both.
    #[inline(always)]
    pub(crate) fn promote_inline_waiter(&mut self, id: NodeId) -> Promoted<&mut Self> {
        self.enqueue_sole_waiter(id);
        Promoted(self)
    }
}

impl<W, S: Deref<Target = Scheduler<W>>> Deref for Promoted<S> {
    type Target = Scheduler<W>;

    #[inline(always)]
    fn deref(&self) -> &Scheduler<W> {
        &self.0
    }
}

/// Defines `&self` methods that call the scheduler's methods of the same names.
macro_rules! forward_queries {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) -> $output:ty;)*) => {$(
        #[doc = concat!("See [`Scheduler::", stringify!($name), "`].")]
        #[inline(always)]
        pub(crate) fn $name(&self, $($parameter: $type),*) -> $output {
            self.0.$name($($parameter),*)
        }
    )*};
}

/// Defines `&mut self` methods that call the scheduler's methods of the same names.
macro_rules! forward_mutations {
    ($(fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $(-> $output:ty)?;)*) => {$(
        #[doc = concat!("See [`Scheduler::", stringify!($name), "`].")]
        #[inline(always)]
        pub(crate) fn $name(&mut self, $($parameter: $type),*) $(-> $output)? {
            self.0.$name($($parameter),*)
        }
    )*};
}

impl<W, S: Deref<Target = Scheduler<W>>> Promoted<S> {
    forward_queries! {
        fn is_contended(node: &Node) -> bool;
        fn compute_read_len(id: NodeId, len: usize) -> u64;
        fn available_tokens(id: NodeId) -> u64;
        fn compute_quota_status(node: &Node) -> (u64, Nanos);
        fn compute_timeout_denial(id: NodeId, tokens: u64) -> Denied;
        fn find_denial(id: NodeId, node_cost: impl Fn(NodeId) -> u64, mode: AcquireMode) -> Option<Denied>;
    }
}

impl<'a, W> Promoted<&'a mut Scheduler<W>> {
    /// Converts this to a view that allows only queries.
    #[inline(always)]
    pub(crate) fn into_shared(self) -> Promoted<&'a Scheduler<W>> {
        Promoted(self.0)
    }

    forward_mutations! {
        fn set_time(now: Nanos);
        fn try_debit(id: NodeId, tokens: u64) -> Result<(), Denied>;
        fn try_debit_request(id: NodeId, request: TokenRequest) -> Option<Debit>;
        fn enqueue_if_scarce(id: NodeId, handle: &mut WaiterHandle, request: TokenRequest) -> bool;
        fn record_denial(id: NodeId, tokens: u64, denied: Denied) -> Denied;
        fn charge(id: NodeId, tokens: u64) -> Duration;
        fn open_grant(id: NodeId, tokens: u64);
        fn close_grant(id: NodeId, tokens: u64);
        fn settle(id: NodeId, kind: WaiterKind, handle: &WaiterHandle, debit: Debit, used_tokens: u64);
        fn settle_at_current_time(id: NodeId, handle: &WaiterHandle, debit: Debit, used_tokens: u64);
        fn roll_back_debit(
            id: NodeId,
            kind: WaiterKind,
            handle: &mut WaiterHandle,
            debit: Debit,
            expected_delay: Nanos,
        );
        fn try_return_to_pools(id: NodeId, kind: WaiterKind, handle: &mut WaiterHandle, debit: Debit) -> bool;
        fn refund_cancelled(id: NodeId, debit: Debit);

        fn set_policy(id: NodeId, policy: Policy);
        fn refill(id: NodeId);
        fn restore(id: NodeId, restored: RestoredState);
        fn clamp_balance(id: NodeId, max_tokens: u64);
        fn take_meter(id: NodeId) -> Meter;
        fn add_debited_tokens(id: NodeId, tokens: u64);
        fn pause_for(id: NodeId, duration: Nanos);
        fn drain_until_pause_ends(id: NodeId);
        fn suspend_tokens(id: NodeId, max_tokens: u64, duration: Nanos);
        fn set_rate_cap(id: NodeId, controller_id: u64, cap: Option<CapKind>);
        fn set_lease(lease: LeaseCap, changes: Vec<(Nanos, LeaseCap)>);
        fn advance_lease();
        fn take_rejected_policy() -> Option<Policy>;

        fn add_child(parent: NodeId, node: Node, share: Share) -> NodeId;
        fn remove_child(id: NodeId);
        fn set_share(id: NodeId, share: Share);
        fn split_into_segments(costs: &[(NodeId, u64)]) -> Vec<PathSegment>;
    }
}
