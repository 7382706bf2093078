//! A caller's reference to its waiter.

use crate::scheduler::ids::WaiterId;
use crate::scheduler::tree::NodeId;

/// Identifies a caller's waiter. Every caller but a direct acquire keeps its waiter between requests.
///
/// | Caller | `waiter_id` | Pending | Payload |
/// |---|---|---|---|
/// | has no waiter | `None` | no | zero |
/// | has a pending waiter | `Some` | yes | zero |
/// | has an idle waiter | `Some` | no | the generation of its dispatcher, which may since have been released |
/// | is a sleeper | `None` | yes | the index of its node plus one |
/// | was last a sleeper | `None` | no | the same, which saves reading the node from its limiter |
#[derive(Clone, Copy, Debug)]
pub(crate) struct WaiterHandle {
    waiter_id: Option<WaiterId>,
    /// Bit 0 is [`PENDING_FLAG`](Self::PENDING_FLAG), and the other bits are the payload.
    state: u32,
}

impl WaiterHandle {
    const PENDING_FLAG: u32 = 1;

    /// The greatest generation that fits in the payload.
    pub(super) const MAX_GENERATION: u32 = u32::MAX >> 1;

    /// The handle of a caller that has no waiter.
    pub(crate) const NONE: Self = Self { waiter_id: None, state: 0 };

    /// The handle of the sleeper of the child `node_id`.
    #[inline(always)]
    pub(in crate::scheduler) fn sleeping(node_id: NodeId) -> Self {
        Self { waiter_id: None, state: ((node_id.index + 1) << 1) | Self::PENDING_FLAG }
    }

    /// The handle of a waiter with a pending request.
    pub(in crate::scheduler) fn pending(waiter_id: WaiterId) -> Self {
        Self { waiter_id: Some(waiter_id), state: Self::PENDING_FLAG }
    }

    /// The handle of an idle waiter in the dispatcher whose generation is `generation`.
    pub(in crate::scheduler) fn idle(waiter_id: WaiterId, generation: u32) -> Self {
        Self { waiter_id: Some(waiter_id), state: generation << 1 }
    }

    /// Records that a sleeper's request has ended.
    #[inline(always)]
    pub(in crate::scheduler) fn end_sleep(&mut self) {
        self.state &= !Self::PENDING_FLAG;
    }

    #[inline(always)]
    fn payload(&self) -> u32 {
        self.state >> 1
    }

    /// The caller's node, if the caller is or was last its sleeper.
    #[inline(always)]
    pub(crate) fn sleeper_node(&self) -> Option<NodeId> {
        (self.waiter_id.is_none() && self.state != 0).then(|| NodeId::with_full_path(self.payload() - 1))
    }

    /// Whether the caller has requested tokens that it has not yet received.
    #[inline(always)]
    pub(crate) fn is_pending(&self) -> bool {
        self.state & Self::PENDING_FLAG != 0
    }

    #[inline(always)]
    pub(crate) fn is_sleeping(&self) -> bool {
        self.waiter_id.is_none() && self.is_pending()
    }

    /// Whether the scheduler may have a waiter or a sleeper for the caller, pending or idle.
    #[inline(always)]
    pub(crate) fn has_waiter(&self) -> bool {
        self.has_waiter_id() || self.is_pending()
    }

    /// Whether the caller may have a waiter, pending or idle. A sleeper has none.
    #[inline(always)]
    pub(in crate::scheduler) fn has_waiter_id(&self) -> bool {
        self.waiter_id.is_some()
    }

    /// The id of the waiter, if it has a pending request.
    #[inline]
    pub(in crate::scheduler) fn pending_id(&self) -> Option<WaiterId> {
        if self.is_pending() { self.waiter_id } else { None }
    }

    /// The id of the waiter, if it exists in the tree's current dispatcher, whose generation is `generation`.
    #[inline]
    pub(in crate::scheduler) fn resolve_id(&self, generation: u32) -> Option<WaiterId> {
        if self.is_pending() || self.payload() == generation { self.waiter_id } else { None }
    }
}
