//! The storage of a tree's nodes, and all-or-nothing debits along a path.

use std::mem::offset_of;
use std::ops::{Index, IndexMut};

use super::node::Node;
use super::node_id::NodeId;
use super::sleeper_slot::SleeperSlot;
use crate::meter::SizeLimits;
use crate::policy::Share;
use crate::prefetch::prefetch_successor;
use crate::scheduler::ids::STALE_ID_MESSAGE;
use crate::scheduler::paged_slab::PagedSlab;
use crate::scheduler::quantum::compute_quantum;
use crate::scheduler::request::TokenRequest;
use crate::time::{Nanos, TimerResolution};

/// A root and its descendants. A node's parent never changes.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Tree {
    /// `None` exactly when the root has no children.
    descendants: Option<Box<Descendants>>,
    pub(crate) root: Node,
}

#[derive(Debug, Default)]
struct Descendants {
    nodes: PagedSlab<ChildNode>,
    share_change_count: u64,
}

/// A node other than the root. The fields that a wait accesses are first.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct ChildNode {
    pub(crate) sleeper_slot: SleeperSlot,
    /// The number of its descendants that have a sleeper that has not been woken yet.
    sleeper_count: u32,
    /// One for each of its children, one for each path segment that starts at it, and one for all its
    /// `Limiter` handles together.
    reference_count: u32,
    pub(crate) node: Node,
    share: Share,
}

impl ChildNode {
    /// Its current address, which is only for prefetching.
    #[inline(always)]
    pub(crate) fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Prefetches the fields that a wait accesses, of the child whose sleeper was woken after this one's.
    #[inline(always)]
    pub(crate) fn prefetch_successor(&self) {
        // The slab marks a vacant entry with a niche in the first word of `policy`.
        let byte_count = offset_of!(Self, node) + offset_of!(Node, policy) + size_of::<u64>();
        prefetch_successor(self.address(), byte_count);
    }
}

/// The options of a conditional debit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DebitOptions {
    has_waited: bool,
    is_limited_to_burst: bool,
}

impl DebitOptions {
    /// For a caller that has not waited. The statistics record its debit as the end of an exhaustion.
    pub(crate) const NEW_REQUEST: Self = Self { has_waited: false, is_limited_to_burst: false };
    /// For a caller that has waited.
    pub(crate) const WAITER: Self = Self { has_waited: true, is_limited_to_burst: false };

    /// Also denies an amount above the burst, even if the balance covers it by means of the slack.
    pub(crate) const fn limit_to_burst(self) -> Self {
        Self { is_limited_to_burst: true, ..self }
    }
}

impl Tree {
    pub(crate) fn new(root: Node) -> Self {
        Self { root, descendants: None }
    }

    /// Returns `None` for the root.
    #[inline(always)]
    fn child(&self, id: NodeId) -> Option<&ChildNode> {
        self.descendants.as_ref()?.nodes.get(id.index as usize)
    }

    #[inline(always)]
    fn child_mut(&mut self, id: NodeId) -> Option<&mut ChildNode> {
        self.descendants.as_mut()?.nodes.get_mut(id.index as usize)
    }

    pub(crate) fn nodes_mut(&mut self) -> impl Iterator<Item = &mut Node> {
        let children = self.descendants.iter_mut().flat_map(|descendants| descendants.nodes.iter_mut());
        children.map(|child| &mut child.node).chain([&mut self.root])
    }

    /// Whether the node `id`, which must have a handle, has children. A path segment counts as a child.
    #[inline(always)]
    pub(crate) fn has_children(&self, id: NodeId) -> bool {
        self.child(id).map_or(self.descendants.is_some(), |child| child.reference_count > 1)
    }

    /// Borrows the node `id`, which must have a handle. Returns `None` if it is the root or has children.
    #[inline(always)]
    pub(crate) fn leaf_mut(&mut self, id: NodeId) -> Option<&mut ChildNode> {
        self.child_mut(id).filter(|child| child.reference_count == 1)
    }

    /// The sleeper slot of the node `id`, or `None` for the root.
    #[inline(always)]
    pub(crate) fn sleeper_slot(&self, id: NodeId) -> Option<&SleeperSlot> {
        if id.index == NodeId::ROOT.index { None } else { Some(&self.child(id)?.sleeper_slot) }
    }

    /// Stores `slot` in the child `id`, and returns its previous slot.
    #[inline(always)]
    pub(crate) fn replace_sleeper_slot(&mut self, id: NodeId, slot: SleeperSlot) -> SleeperSlot {
        std::mem::replace(&mut self.child_mut(id).expect(STALE_ID_MESSAGE).sleeper_slot, slot)
    }

    /// The number of descendants of the node `id` that have an unwoken sleeper, or `None` for the root.
    pub(crate) fn sleeper_count(&self, id: NodeId) -> Option<usize> {
        self.child(id).map(|child| child.sleeper_count as usize)
    }

    /// Adds `delta` to the sleeper count of the node `id` and of its ancestors. The root has no such count.
    #[inline(always)]
    pub(crate) fn adjust_sleeper_count(&mut self, mut id: NodeId, delta: i32) {
        while id != NodeId::ROOT {
            let child = self.child_mut(id).expect(STALE_ID_MESSAGE);
            child.sleeper_count = child.sleeper_count.wrapping_add_signed(delta);
            id = child.node.parent_id();
        }
    }

    /// Adds `node` under `parent`, with a reference count of one.
    pub(crate) fn insert(&mut self, parent: NodeId, node: Node, share: Share) -> NodeId {
        self.add_reference(parent);
        let child = ChildNode {
            sleeper_slot: SleeperSlot::Vacant,
            sleeper_count: 0,
            reference_count: 1,
            node: Node { parent_index: parent.index, ..node },
            share,
        };
        let index = self.descendants.get_or_insert_default().nodes.insert(child);
        NodeId::with_full_path(index as u32)
    }

    /// Increments the reference count of the node `id`. The root has no reference count.
    pub(super) fn add_reference(&mut self, id: NodeId) {
        if let Some(child) = self.child_mut(id) {
            child.reference_count += 1;
        }
    }

    /// Decrements the reference count of the node `id`. Returns `true` if it is now zero.
    pub(crate) fn release_reference(&mut self, id: NodeId) -> bool {
        let Some(child) = self.child_mut(id) else { return false };
        child.reference_count -= 1;
        child.reference_count == 0
    }

    /// Removes the unreferenced node `id`. The caller must then release the node's reference to its parent.
    pub(crate) fn remove(&mut self, id: NodeId) {
        let Some(descendants) = &mut self.descendants else { return };
        descendants.nodes.remove(id.index as usize);
        if descendants.nodes.is_empty() {
            self.descendants = None;
        }
    }

    /// The node's share of its parent, or `None` for the root.
    pub(crate) fn share(&self, id: NodeId) -> Option<Share> {
        self.child(id).map(|child| child.share)
    }

    /// Sets the share of the node `id`. Returns `false` if it is the root or already has `share`.
    pub(crate) fn set_share(&mut self, id: NodeId, share: Share) -> bool {
        let Some(descendants) = &mut self.descendants else { return false };
        let Some(child) = descendants.nodes.get_mut(id.index as usize) else { return false };
        if child.share == share {
            return false;
        }
        child.share = share;
        descendants.share_change_count += 1;
        true
    }

    /// The number of times that any share has changed since the root last had no children.
    pub(crate) fn share_change_count(&self) -> u64 {
        self.descendants.as_ref().map_or(0, |descendants| descendants.share_change_count)
    }

    /// The next node on the path of `id`, or `None` at the root or at the end of a path segment.
    #[inline]
    pub(crate) fn parent(&self, id: NodeId) -> Option<NodeId> {
        id.next_on_path(self[id].parent_index)
    }

    /// The ids on the path of `id`, from `id` towards the root.
    #[inline]
    pub(crate) fn path_ids(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(Some(id), |&id| self.parent(id))
    }

    /// The nodes on the path of `id`, from `id` towards the root.
    #[inline(always)]
    pub(crate) fn path_nodes(&self, id: NodeId) -> impl Iterator<Item = &Node> {
        PathNodes { tree: self, next_id: Some(id) }
    }

    #[inline(always)]
    pub(crate) fn for_each_in_path(&mut self, id: NodeId, mut apply: impl FnMut(&mut Node)) {
        let mut next_id = Some(id);
        while let Some(id) = next_id {
            let node = &mut self[id];
            apply(node);
            next_id = id.next_on_path(node.parent_index);
        }
    }

    /// The minimum of the unheld tokens over the path of `id`.
    #[inline]
    pub(crate) fn min_unheld_tokens(&self, id: NodeId, now: Nanos) -> i128 {
        self.path_nodes(id).fold(i128::MAX, |min_tokens, node| min_tokens.min(node.unheld_tokens(now)))
    }

    /// The minimum of each size limit over the path of `id`.
    #[inline(always)]
    pub(crate) fn path_size_limits(&self, id: NodeId) -> SizeLimits {
        let mut limits = SizeLimits::UNBOUNDED;
        for node in self.path_nodes(id) {
            limits = limits.min(node.meter.size_limits());
        }
        limits
    }

    /// Whether the minimum of `request` is too large to be debited at once from the path of `id`.
    #[inline]
    pub(crate) fn must_accumulate(&self, id: NodeId, request: TokenRequest) -> bool {
        // Every meter can debit one token at once.
        request.min_tokens().is_some_and(|min_tokens| {
            min_tokens > 1 && min_tokens > self.path_size_limits(id).max_atomic_tokens
        })
    }

    /// Returns how many of `requested_tokens` a request with no minimum should wait for.
    ///
    /// A window loses the tokens that are unused when it ends. So at each node the result is limited to the
    /// node's `usable_tokens`, or to its granularity if that is greater.
    #[inline]
    pub(crate) fn clamp_to_granularity(
        &self,
        id: NodeId,
        requested_tokens: u64,
        usable_tokens: impl Fn(&Node) -> i128,
    ) -> u64 {
        self.path_nodes(id).fold(requested_tokens, |tokens, node| {
            let granularity = node.meter.size_limits().granularity;
            if granularity >= tokens {
                tokens
            } else {
                usable_tokens(node).clamp(granularity.into(), tokens.into()) as u64
            }
        })
    }

    /// The highest timer resolution that a meter on the path of `id` requires.
    #[inline]
    pub(crate) fn path_timer_resolution(&self, id: NodeId) -> TimerResolution {
        if self.path_nodes(id).any(|node| node.meter.needs_high_resolution_timer()) {
            TimerResolution::High
        } else {
            TimerResolution::Tick
        }
    }

    /// The minimum number of tokens that satisfies `request`, if no other flow shares the path of `id`.
    #[inline(always)]
    pub(crate) fn required_tokens(&self, id: NodeId, request: TokenRequest, now: Nanos) -> u64 {
        if let Some(min_tokens) = request.min_tokens() {
            return min_tokens;
        }
        let limits = self.path_size_limits(id);
        let tokens = request.max_tokens.min(compute_quantum(limits.capacity, 1));
        if limits.granularity >= tokens {
            return tokens;
        }
        self.clamp_to_granularity(id, tokens, |node| node.unheld_tokens(now))
    }

    /// The maximum number of tokens to grant for `request` on the path of `id`.
    ///
    /// A request with no minimum is limited to an amount that can be debited at once. A write that returns
    /// `Pending` is retried with that amount as its minimum, which must not have to be accumulated.
    #[inline]
    pub(crate) fn max_grant_tokens(&self, id: NodeId, request: TokenRequest) -> u64 {
        let node_limit =
            |node: &Node| node.meter.size_limits().max_atomic_tokens.max(node.meter.max_immediate_tokens());
        match request.min_tokens() {
            Some(_) => request.max_tokens,
            None => self.path_nodes(id).map(node_limit).fold(request.max_tokens, u64::min),
        }
    }

    /// Debits `tokens` from every node on the path of `id`, or from none if any node has too few unheld.
    #[inline(always)]
    pub(crate) fn try_debit(&mut self, id: NodeId, tokens: u64, options: DebitOptions, now: Nanos) -> bool {
        let mut next_id = Some(id);
        while let Some(current_id) = next_id {
            let node = &mut self[current_id];
            let is_too_large = options.is_limited_to_burst && tokens > node.meter.max_immediate_tokens();
            if is_too_large || !node.try_debit(tokens, now) {
                if current_id != id {
                    self.refund_partial_debit(id, current_id, tokens, now);
                }
                return false;
            }
            if !options.has_waited {
                node.counters.record_immediate_grant();
            }
            next_id = current_id.next_on_path(node.parent_index);
        }
        true
    }

    /// Refunds `tokens` to each node from `id` up to, but excluding, its ancestor `denying_id`.
    fn refund_partial_debit(&mut self, mut id: NodeId, denying_id: NodeId, tokens: u64, now: Nanos) {
        while id != denying_id {
            self[id].refund(tokens, now, 0, now);
            id = self.parent(id).unwrap_or(denying_id);
        }
    }

    /// Debits as many unheld tokens as `request` accepts, provided that they satisfy it. Returns their
    /// number.
    #[inline(always)]
    pub(crate) fn try_debit_request(
        &mut self,
        id: NodeId,
        request: TokenRequest,
        options: DebitOptions,
        now: Nanos,
    ) -> Option<u64> {
        let is_exact = request.min_tokens() == Some(request.max_tokens);
        // Most requests are small. Trying `max_tokens` first avoids computing the balances.
        let max_options = if is_exact { options } else { options.limit_to_burst() };
        if self.try_debit(id, request.max_tokens, max_options, now) {
            return Some(request.max_tokens);
        }
        if is_exact {
            return None;
        }
        let tokens = self.compute_partial_grant(id, request, now)?;
        self.try_debit(id, tokens, options, now).then_some(tokens)
    }

    /// Returns how many unheld tokens to grant for `request`, or `None` if there are too few to satisfy it.
    fn compute_partial_grant(&self, id: NodeId, request: TokenRequest, now: Nanos) -> Option<u64> {
        let required_tokens = self.required_tokens(id, request, now);
        // The deepest node is the one that usually lacks tokens, which saves computing the rest.
        if self[id].unheld_tokens(now) < required_tokens.into() {
            return None;
        }
        let max_tokens = self.max_grant_tokens(id, request);
        let tokens = u64::try_from(self.min_unheld_tokens(id, now).min(max_tokens.into())).ok()?;
        (tokens >= required_tokens).then_some(tokens)
    }
}

/// The iterator of [`Tree::path_nodes`], which looks up each node once.
struct PathNodes<'a> {
    tree: &'a Tree,
    next_id: Option<NodeId>,
}

impl<'a> Iterator for PathNodes<'a> {
    type Item = &'a Node;

    #[inline(always)]
    fn next(&mut self) -> Option<&'a Node> {
        let id = self.next_id?;
        let node = &self.tree[id];
        self.next_id = id.next_on_path(node.parent_index);
        Some(node)
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    #[inline(always)]
    fn index(&self, id: NodeId) -> &Node {
        if id.index == NodeId::ROOT.index {
            return &self.root;
        }
        &self.child(id).expect(STALE_ID_MESSAGE).node
    }
}

impl IndexMut<NodeId> for Tree {
    #[inline(always)]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        if id.index == NodeId::ROOT.index {
            return &mut self.root;
        }
        &mut self.child_mut(id).expect(STALE_ID_MESSAGE).node
    }
}
