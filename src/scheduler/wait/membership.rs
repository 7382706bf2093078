//! A waiter's membership in the [pools](super::pool) on its path.

use super::dispatcher::Dispatcher;
use super::pool::Pool;
use super::waiter::{Accumulation, Waiter};
use crate::scheduler::ids::WaiterId;
use crate::scheduler::tree::{Node, NodeId, Tree};
use crate::time::Nanos;

impl<W> Dispatcher<W> {
    /// The nodes on the path of a member on `node_id`, each with its pool.
    pub(super) fn path_pools<'a>(
        &'a self,
        tree: &'a Tree,
        node_id: NodeId,
    ) -> impl Iterator<Item = (&'a Node, &'a Pool)> {
        tree.path_nodes(node_id)
            .filter_map(|node| Some((node, self.hierarchy[node.class?].state.pool.as_deref()?)))
    }

    /// Calls `apply` for each node on the path of `node_id`, with its pool. A pool exists only while it has members.
    pub(super) fn for_each_pool(
        &mut self,
        tree: &mut Tree,
        node_id: NodeId,
        now: Nanos,
        mut apply: impl FnMut(&mut Node, &mut Pool),
    ) {
        tree.for_each_in_path(node_id, |node| {
            let Some(class_id) = node.class else { return };
            let slot = &mut self.hierarchy[class_id].state.pool;
            apply(node, slot.get_or_insert_with(|| Box::new(Pool::new(now))));
            slot.take_if(|pool| pool.is_unused());
        });
    }

    /// Makes a waiter a member, with no credit. It was last polled at `polled_at`.
    pub(super) fn join_pools(&mut self, tree: &mut Tree, id: WaiterId, polled_at: Nanos, now: Nanos) {
        let waiter = &mut self.waiters[id];
        let request_tokens = waiter.remaining_tokens();
        let node_id = waiter.node;
        waiter.history.get_or_insert_default().accumulation = Some(Accumulation {
            request_tokens,
            credit_tokens: 0,
            polled_at,
            leading_since: None,
            was_completed: false,
        });
        self.member_count += 1;
        self.for_each_pool(tree, node_id, now, |_, pool| pool.add_member(request_tokens));
    }

    /// Ends the membership of a detached waiter, if it has one. Its flow's share stays charged for its credit.
    pub(crate) fn leave_pools(&mut self, tree: &mut Tree, id: WaiterId, now: Nanos) {
        self.defer_large_requests(id, now);
        let Waiter { node: node_id, ref mut history, .. } = self.waiters[id];
        let Some(accumulation) = history.as_mut().and_then(|history| history.accumulation.take()) else {
            return;
        };
        self.member_count -= 1;
        self.for_each_pool(tree, node_id, now, |node, pool| {
            pool.remove_member(node, accumulation.request_tokens, now);
        });
        self.request_dispatch(tree, node_id);
    }

    /// Records that a member has stopped accumulating without using its tokens. The calls of its flow that fit the burst
    /// then go first, for as long as it was ahead of them.
    pub(super) fn defer_large_requests(&mut self, id: WaiterId, now: Nanos) {
        let waiter = &mut self.waiters[id];
        let flow_id = waiter.flow;
        if let Some(leading_since) =
            waiter.accumulation_mut().and_then(|accumulation| accumulation.leading_since.take())
        {
            let deferred_until = &mut self.hierarchy[flow_id].state.large_requests_deferred_until;
            *deferred_until = now.saturating_add(now - leading_since).max(*deferred_until);
        }
    }
}
