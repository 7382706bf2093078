//! The hierarchy of fair queues, as in Linux's HTB.
//!
//! Each node with a flow at or below it has a *class*: a fair queue whose members are the node's flows and
//! its children's classes. A class is *throttled* while it waits for its own node's tokens, so that it does
//! not block its siblings.
//!
//! Invariant: a class is in its parent's queue exactly when its own queue is not empty and it is not
//! throttled.

use std::collections::BTreeSet;
use std::ops::{Index, IndexMut};

use smallvec::SmallVec;

use super::guarantee::ChildEntry;
use super::sfq::{SfqEntry, StartTimeQueue};
use crate::policy::Share;
use crate::scheduler::id_slab::IdSlab;
use crate::scheduler::ids::{ClassId, FlowId};
use crate::scheduler::tree::{NodeId, Tree};
use crate::time::{NEVER, Nanos, TICK};

/// The root's class is created first, and is never removed.
pub(crate) const ROOT_CLASS: ClassId = ClassId::FIRST;

/// The maximum time that a busy runtime is assumed to need to poll a woken task.
///
/// A flow that is enqueued within this time after its `busy_until` may recover the service that it missed.
pub(crate) const MAX_WAKE_DELAY: Nanos = 25 * TICK;

/// A member of a class's queue.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Member {
    Flow(FlowId),
    Class(ClassId),
}

/// The events that the hierarchy reports to the state that its owner stores in each class.
pub(crate) trait ClassObserver: Default {
    /// Dequeueing a flow has left the class's queue empty.
    fn handle_empty_queue(&mut self);

    /// A dispatch of `tokens` was charged to a flow at or below the class.
    fn handle_dispatch(&mut self, tokens: u64);
}

/// The fair queue of one node, and its entry in its parent's queue.
#[derive(Debug)]
pub(crate) struct Class<C> {
    pub(crate) node: NodeId,
    parent: Option<ClassId>,
    pub(crate) queue: StartTimeQueue<Member>,
    entry: ChildEntry,
    /// When its guarantee becomes active, if it has an inactive one.
    guarantee_activates_at: Option<Nanos>,
    throttled_until: Option<Nanos>,
    /// The flow that all direct acquires and multi-acquires on the node share.
    pub(crate) direct_flow: Option<FlowId>,
    /// The number of *contenders*: the flows at or below this class that have a queued request, excluding
    /// those at or below a throttled descendant.
    pub(crate) contender_count: usize,
    /// The owner's state.
    pub(crate) state: C,
}

/// The unit of fair sharing: one adapter, one key queue, or all the direct acquires on one node.
#[derive(Debug)]
pub(crate) struct Flow<F> {
    pub(crate) class: ClassId,
    pub(crate) entry: SfqEntry,
    /// The minimum number of tokens that its queued requests still need in total.
    pub(crate) backlog_tokens: u128,
    /// The tokens of its last dispatch, but at least 1. This is the estimate of its next request.
    pub(crate) last_dispatch_tokens: u64,
    /// The tokens that it settled its last dispatch for, or `u64::MAX` if it has not settled. This bounds its
    /// size in the queue, because a read requests its whole buffer even if only one byte arrives.
    pub(crate) last_used_tokens: u64,
    /// Whether other flows are waiting for a task of this flow to run.
    pub(crate) is_anticipated: bool,
    /// The owner's state.
    pub(crate) state: F,
}

/// The classes and the flows of one tree. The owner stores a `C` in each class and an `F` in each flow.
#[derive(Debug, Default)]
pub(crate) struct Hierarchy<C, F> {
    classes: IdSlab<ClassId, Class<C>>,
    flows: IdSlab<FlowId, Flow<F>>,
    /// The `throttled_until` of each throttled class.
    throttle_deadlines: BTreeSet<(Nanos, ClassId)>,
    /// The `guarantee_activates_at` of each class with an inactive guarantee.
    guarantee_activations: BTreeSet<(Nanos, ClassId)>,
}

/// A member's `entry`, together with the `queue` that it belongs to and the class that owns that queue.
struct Membership<'a, E> {
    class_id: ClassId,
    queue: &'a mut StartTimeQueue<Member>,
    entry: &'a mut E,
}

impl<C: ClassObserver, F: Default> Hierarchy<C, F> {
    /// Returns the class of `node_id`. Creates it, and the classes of its ancestors, if they do not exist.
    fn get_or_create_class(&mut self, tree: &mut Tree, node_id: NodeId, now: Nanos) -> ClassId {
        let full_path = || tree.path_ids(NodeId::with_full_path(node_id.index));
        let nodes_without_class = Vec::from_iter(full_path().take_while(|&id| tree[id].class.is_none()));
        let mut deepest_class = full_path().find_map(|id| tree[id].class);
        for node in nodes_without_class.into_iter().rev() {
            let class_id = self.classes.insert(Class {
                node,
                parent: deepest_class,
                queue: StartTimeQueue::new(),
                entry: ChildEntry::new(tree.share(node).unwrap_or_default(), now),
                guarantee_activates_at: None,
                throttled_until: None,
                direct_flow: None,
                contender_count: 0,
                state: C::default(),
            });
            deepest_class = Some(class_id);
            tree[node].class = deepest_class;
        }
        deepest_class.unwrap_or(ROOT_CLASS)
    }

    /// Adds a flow of weight 1 to the class of `node_id`. The flow is not queued.
    pub(crate) fn add_flow(&mut self, tree: &mut Tree, node_id: NodeId, now: Nanos) -> FlowId {
        let class = self.get_or_create_class(tree, node_id, now);
        self.flows.insert(Flow {
            class,
            entry: SfqEntry::new(1.0, 0),
            backlog_tokens: 0,
            last_dispatch_tokens: 1,
            last_used_tokens: u64::MAX,
            is_anticipated: false,
            state: F::default(),
        })
    }

    #[inline]
    pub(crate) fn get_or_create_direct_flow(
        &mut self,
        tree: &mut Tree,
        node_id: NodeId,
        now: Nanos,
    ) -> FlowId {
        if let Some(flow_id) = tree[node_id].class.and_then(|class_id| self.classes[class_id].direct_flow) {
            return flow_id;
        }
        let flow_id = self.add_flow(tree, node_id, now);
        self.classes[self.flows[flow_id].class].direct_flow = Some(flow_id);
        flow_id
    }

    /// Whether the child `node_id` of the class `parent_id` is alone in its queue, or would be first by its priority or guarantee.
    pub(crate) fn would_child_lead(&self, tree: &Tree, parent_id: ClassId, node_id: NodeId) -> bool {
        let share = tree.share(node_id).unwrap_or_default();
        let class_id = tree[node_id].class;
        let has_active_guarantee = match class_id {
            Some(class_id) => self.classes[class_id].entry.is_guarantee_active(),
            None => share.guaranteed.is_some(),
        };
        let queue = &self.classes[parent_id].queue;
        let is_only_member = queue.len() == 1
            && matches!(queue.first(), Some(Member::Class(first_id)) if Some(first_id) == class_id);
        is_only_member
            || has_active_guarantee
            || queue.first_priority().is_none_or(|first_priority| i32::from(share.priority) > first_priority)
    }

    /// Borrows a class together with its direct flow, if it has one.
    #[inline(always)]
    pub(crate) fn borrow_direct_flow(
        &mut self,
        class_id: ClassId,
    ) -> Option<(&mut Class<C>, FlowId, &mut Flow<F>)> {
        let class = &mut self.classes[class_id];
        let flow_id = class.direct_flow?;
        Some((class, flow_id, &mut self.flows[flow_id]))
    }

    /// Dequeues and removes a flow, and returns its owner's state.
    pub(crate) fn remove_flow(&mut self, flow_id: FlowId) -> F {
        self.dequeue_flow(flow_id);
        self.flows.remove(flow_id).state
    }

    /// Removes a class that has no flows and no child classes, and returns its owner's state.
    pub(crate) fn remove_class(&mut self, class_id: ClassId) -> C {
        self.set_activation_time(class_id, None);
        let class = self.classes.remove(class_id);
        debug_assert!(class.queue.is_empty() && class.throttled_until.is_none());
        class.state
    }

    /// Changes the share of a class, which continues in its parent's queue as a new member.
    pub(crate) fn set_share(&mut self, class_id: ClassId, share: Share, now: Nanos) {
        self.set_activation_time(class_id, None);
        if let Some(Membership { queue, entry, .. }) = self.class_membership(class_id) {
            let mut old_entry = std::mem::replace(entry, ChildEntry::new(share, now));
            queue.transfer_entry(
                Member::Class(class_id),
                old_entry.active_entry(),
                entry.active_entry(),
                None,
            );
        }
    }

    pub(crate) fn classes_mut(&mut self) -> impl Iterator<Item = &mut Class<C>> {
        self.classes.iter_mut()
    }

    /// The class `class_id` and its ancestors, ending with the root's class.
    #[inline(always)]
    pub(crate) fn path(&self, class_id: ClassId) -> impl Iterator<Item = (ClassId, &Class<C>)> {
        let mut next_id = Some(class_id);
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let id = next_id?;
                let class = &self.classes[id];
                next_id = class.parent;
                Some((id, class))
            },
        )
    }

    #[inline(always)]
    pub(crate) fn for_each_in_path(&mut self, class_id: ClassId, mut apply: impl FnMut(&mut Class<C>)) {
        let mut next_id = Some(class_id);
        while let Some(id) = next_id {
            let class = &mut self.classes[id];
            apply(class);
            next_id = class.parent;
        }
    }

    /// Borrows the active entry of `member` and its queue. Returns `None` for the root's class, which is in
    /// no queue.
    #[inline]
    fn membership(&mut self, member: Member) -> Option<Membership<'_, SfqEntry>> {
        match member {
            Member::Flow(flow_id) => {
                let flow = &mut self.flows[flow_id];
                let queue = &mut self.classes[flow.class].queue;
                Some(Membership { class_id: flow.class, queue, entry: &mut flow.entry })
            }
            Member::Class(child_id) => {
                let Membership { class_id, queue, entry } = self.class_membership(child_id)?;
                Some(Membership { class_id, queue, entry: entry.active_entry() })
            }
        }
    }

    /// Borrows both entries of the class `child_id`, and its parent's queue.
    #[inline]
    fn class_membership(&mut self, child_id: ClassId) -> Option<Membership<'_, ChildEntry>> {
        let parent_id = self.classes[child_id].parent?;
        let (parent, child) = self.classes.get2_mut(parent_id, child_id)?;
        Some(Membership { class_id: parent_id, queue: &mut parent.queue, entry: &mut child.entry })
    }

    /// Enqueues a flow, and each class above it that is not queued. Unthrottles those classes first.
    ///
    /// `size` is the flow's request, limited to one minimum quantum. A member that was served recently may
    /// lag by up to the minimum capacity on the path of its queue's class.
    pub(crate) fn enqueue_flow(&mut self, tree: &Tree, flow_id: FlowId, size: u64, now: Nanos) {
        self.unthrottle(tree, self.flows[flow_id].class);
        let mut member = Member::Flow(flow_id);
        // The minimum capacity on the path of each remaining class, root first. It is filled in one pass when
        // the first busy member is reached.
        let mut path_capacities = SmallVec::<[u64; 4]>::new();
        while let Some(Membership { class_id, entry, .. }) = self.membership(member) {
            if entry.is_queued() && matches!(member, Member::Class(_)) {
                break;
            }
            let is_busy = entry.busy_until > 0 && now.saturating_sub(MAX_WAKE_DELAY) < entry.busy_until;
            if is_busy && path_capacities.is_empty() {
                path_capacities.extend(
                    self.path(class_id).map(|(_, class)| tree[class.node].meter.size_limits().capacity),
                );
                path_capacities.reverse();
                for depth in 1..path_capacities.len() {
                    path_capacities[depth] = path_capacities[depth].min(path_capacities[depth - 1]);
                }
            }
            let path_capacity = path_capacities.pop();
            let max_lag_tokens = if is_busy { path_capacity } else { None };
            if let Some(Membership { queue, entry, .. }) = self.membership(member) {
                queue.enqueue(member, entry, Some(size), max_lag_tokens);
            }
            member = Member::Class(class_id);
        }
    }

    /// Enqueues a class that throttling removed from the queue of `parent_id`. It may lag by the parent's
    /// capacity.
    fn requeue_class(&mut self, tree: &Tree, class_id: ClassId, parent_id: ClassId) {
        let member = Member::Class(class_id);
        let max_lag_tokens = find_nearby_capacity(tree, self.classes[parent_id].node);
        if let Some(Membership { queue, entry, .. }) = self.membership(member) {
            queue.enqueue(member, entry, None, Some(max_lag_tokens));
        }
    }

    /// Dequeues `member`, and each class above it whose queue is then empty. Calls `on_empty` for each such
    /// class.
    fn dequeue_member(&mut self, mut member: Member, on_empty: impl Fn(&mut Self, ClassId)) {
        while let Some(Membership { class_id, queue, entry }) = self.membership(member) {
            queue.remove(entry);
            if !queue.is_empty() {
                break;
            }
            on_empty(self, class_id);
            member = Member::Class(class_id);
        }
    }

    /// Dequeues a flow. Each class whose queue is then empty is dequeued too, and is no longer throttled.
    pub(crate) fn dequeue_flow(&mut self, flow_id: FlowId) {
        self.dequeue_member(Member::Flow(flow_id), |hierarchy, class_id| {
            hierarchy.classes[class_id].state.handle_empty_queue();
            hierarchy.clear_throttle(class_id);
        });
    }

    /// Charges a dispatch of `tokens` to a flow and to each class above it, including their guarantees.
    #[inline]
    pub(crate) fn charge_dispatch(&mut self, tree: &Tree, flow_id: FlowId, tokens: u64, now: Nanos) {
        let flow = &mut self.flows[flow_id];
        flow.last_dispatch_tokens = tokens.max(1);
        flow.last_used_tokens = u64::MAX;
        let mut member = Member::Flow(flow_id);
        while let Some(Membership { class_id, queue, entry }) = self.membership(member) {
            queue.charge_dispatch(member, entry, tokens);
            entry.busy_until = now.saturating_add(TICK);
            member = Member::Class(class_id);
        }
        let mut deepest_parent = None;
        let mut next_id = Some(self.flows[flow_id].class);
        while let Some(class_id) = next_id {
            self.classes[class_id].state.handle_dispatch(tokens);
            deepest_parent = deepest_parent.or(self.update_guarantee(tree, class_id, Some(tokens), now));
            next_id = self.classes[class_id].parent;
        }
        if let Some(parent_id) = deepest_parent {
            self.unthrottle(tree, parent_id);
        }
    }

    /// Charges `tokens` outside a dispatch to `member` and to each class above it. A negative amount is a
    /// credit.
    pub(crate) fn adjust_charge(&mut self, tree: &Tree, member: Member, tokens: i128, now: Nanos) {
        let mut class_id = match member {
            Member::Class(class_id) => class_id,
            Member::Flow(flow_id) => {
                let flow = &mut self.flows[flow_id];
                self.classes[flow.class].queue.adjust_charge(member, &mut flow.entry, tokens);
                flow.class
            }
        };
        let mut deepest_parent = None;
        while let Some(Membership { class_id: parent_id, queue, entry }) = self.class_membership(class_id) {
            entry.adjust_charge(queue, Member::Class(class_id), tokens, now);
            deepest_parent = deepest_parent.or(self.update_guarantee(tree, class_id, None, now));
            class_id = parent_id;
        }
        if let Some(parent_id) = deepest_parent {
            self.unthrottle(tree, parent_id);
        }
    }

    /// Marks a flow that has just received tokens, and each class above it, as busy for one more tick.
    #[inline]
    pub(crate) fn mark_busy(&mut self, flow_id: FlowId, now: Nanos) {
        let mut member = Member::Flow(flow_id);
        while let Some(Membership { class_id, entry, .. }) = self.membership(member) {
            entry.busy_until = now.saturating_add(TICK);
            member = Member::Class(class_id);
        }
    }

    /// Charges any `dispatched_tokens` to the class's guarantee, and then activates or deactivates the
    /// guarantee.
    ///
    /// If it has one, returns its parent, which the caller must unthrottle. The parent may be throttled for a sibling's
    /// larger request, which may no longer be first.
    #[inline]
    #[must_use]
    fn update_guarantee(
        &mut self,
        tree: &Tree,
        class_id: ClassId,
        dispatched_tokens: Option<u64>,
        now: Nanos,
    ) -> Option<ClassId> {
        let class = &self.classes[class_id];
        let parent_id = class.parent?;
        if !class.entry.has_guarantee() {
            return None;
        }
        let capacity = find_nearby_capacity(tree, self.classes[parent_id].node);
        let activates_at = self.class_membership(class_id).and_then(|Membership { queue, entry, .. }| {
            if let Some(tokens) = dispatched_tokens {
                entry.charge_guarantee(queue, tokens, capacity, now);
            }
            entry.update_active_entry(queue, Member::Class(class_id), capacity, now)
        });
        self.set_activation_time(class_id, activates_at);
        Some(parent_id)
    }

    fn set_activation_time(&mut self, class_id: ClassId, activates_at: Option<Nanos>) {
        let class = &mut self.classes[class_id];
        if let Some(old_time) = class.guarantee_activates_at {
            self.guarantee_activations.remove(&(old_time, class_id));
        }
        class.guarantee_activates_at = activates_at;
        if let Some(new_time) = activates_at {
            self.guarantee_activations.insert((new_time, class_id));
        }
    }

    /// Adds `delta` to the contender count of the class `next_id` and its ancestors, up to and including the
    /// first throttled class.
    pub(crate) fn adjust_contender_count(&mut self, mut next_id: Option<ClassId>, delta: isize) {
        while let Some(class_id) = next_id {
            let class = &mut self.classes[class_id];
            debug_assert!(class.contender_count.checked_add_signed(delta).is_some());
            class.contender_count = class.contender_count.wrapping_add_signed(delta);
            next_id = if class.throttled_until.is_none() { class.parent } else { None };
        }
    }

    /// Removes a class from its parent's queue until `deadline`, or until it is
    /// [unthrottled](Self::unthrottle).
    pub(crate) fn throttle(&mut self, class_id: ClassId, deadline: Nanos) {
        self.clear_throttle(class_id);
        let Class { parent, contender_count, .. } = self.classes[class_id];
        self.adjust_contender_count(parent, -(contender_count as isize));
        self.classes[class_id].throttled_until = Some(deadline);
        self.throttle_deadlines.insert((deadline, class_id));
        self.dequeue_member(Member::Class(class_id), |_, _| {});
    }

    /// Marks a class as not throttled, without enqueueing it. Returns whether it was throttled.
    fn clear_throttle(&mut self, class_id: ClassId) -> bool {
        let Some(deadline) = self.classes[class_id].throttled_until.take() else { return false };
        self.throttle_deadlines.remove(&(deadline, class_id));
        let Class { parent, contender_count, .. } = self.classes[class_id];
        self.adjust_contender_count(parent, contender_count as isize);
        true
    }

    /// Unthrottles and enqueues a class and its ancestors, because their throttle deadlines may be out of
    /// date.
    #[inline]
    pub(crate) fn unthrottle(&mut self, tree: &Tree, mut class_id: ClassId) {
        let mut was_any_throttled = false;
        while let Some(parent_id) = self.classes[class_id].parent {
            was_any_throttled |= self.clear_throttle(class_id);
            if was_any_throttled && !self.classes[class_id].entry.active_entry().is_queued() {
                self.requeue_class(tree, class_id, parent_id);
            }
            class_id = parent_id;
        }
    }

    /// Activates the guarantees, and then unthrottles the classes, whose deadlines are at or before `now`.
    #[inline]
    pub(crate) fn process_deadlines(&mut self, tree: &Tree, now: Nanos) {
        while let Some(class_id) = find_due_class(&self.guarantee_activations, now) {
            if let Some(parent_id) = self.update_guarantee(tree, class_id, None, now) {
                self.unthrottle(tree, parent_id);
            }
        }
        while let Some(class_id) = find_due_class(&self.throttle_deadlines, now) {
            self.unthrottle(tree, class_id);
        }
    }

    /// The earliest time at which [`process_deadlines`](Self::process_deadlines) has work to do, or `NEVER`.
    #[inline]
    pub(crate) fn next_deadline(&self) -> Nanos {
        let first_deadline =
            |deadlines: &BTreeSet<_>| deadlines.first().map_or(NEVER, |&(deadline, _)| deadline);
        first_deadline(&self.throttle_deadlines).min(first_deadline(&self.guarantee_activations))
    }
}

/// Returns the minimum capacity of the nearest nodes on the path of `node_id`, which bounds a member's lag or lead.
///
/// This is called at each level of a path, so a search of the whole path would make deep trees quadratic.
fn find_nearby_capacity(tree: &Tree, node_id: NodeId) -> u64 {
    const MAX_LEVEL_COUNT: usize = 16;
    let nodes = tree.path_nodes(node_id).take(MAX_LEVEL_COUNT);
    nodes.map(|node| node.meter.size_limits().capacity).min().unwrap_or(0)
}

/// Returns the class with the earliest of `deadlines`, if that is at or before `now`.
#[inline]
fn find_due_class(deadlines: &BTreeSet<(Nanos, ClassId)>, now: Nanos) -> Option<ClassId> {
    let &(deadline, class_id) = deadlines.first()?;
    (deadline <= now).then_some(class_id)
}

impl<C, F> Index<ClassId> for Hierarchy<C, F> {
    type Output = Class<C>;

    #[inline]
    fn index(&self, class_id: ClassId) -> &Class<C> {
        &self.classes[class_id]
    }
}

impl<C, F> IndexMut<ClassId> for Hierarchy<C, F> {
    #[inline]
    fn index_mut(&mut self, class_id: ClassId) -> &mut Class<C> {
        &mut self.classes[class_id]
    }
}

impl<C, F> Index<FlowId> for Hierarchy<C, F> {
    type Output = Flow<F>;

    #[inline]
    fn index(&self, flow_id: FlowId) -> &Flow<F> {
        &self.flows[flow_id]
    }
}

impl<C, F> IndexMut<FlowId> for Hierarchy<C, F> {
    #[inline]
    fn index_mut(&mut self, flow_id: FlowId) -> &mut Flow<F> {
        &mut self.flows[flow_id]
    }
}
