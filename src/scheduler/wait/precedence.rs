//! Immediate calls that outrank the waiters, by a higher priority or an unused guarantee.
//!
//! Such a call cannot queue, and the waiters would take every token before it arrives. So it may debit ahead of them, and
//! its denial sets a low watermark, which leaves tokens for the next one.

use super::dispatcher::Dispatcher;
use crate::scheduler::tree::{NodeId, Tree};
use crate::time::Nanos;

impl<W> Dispatcher<W> {
    /// Whether some node on the path of `node_id` has contenders, and a call on `node_id` outranks them at every such node.
    ///
    /// Here a flow that was just served counts as a contender, since it is likely to request more.
    pub(crate) fn outranks_contenders(&self, tree: &Tree, node_id: NodeId) -> bool {
        let mut has_contenders = false;
        let mut child_id = None;
        for id in tree.path_ids(node_id) {
            if let Some(class_id) =
                tree[id].class.filter(|&class_id| !self.hierarchy[class_id].queue.is_empty())
            {
                if !child_id.is_some_and(|child_id| self.hierarchy.would_child_lead(tree, class_id, child_id))
                {
                    return false;
                }
                has_contenders = true;
            }
            child_id = Some(id);
        }
        has_contenders
    }

    /// Charges `tokens`, which an outranking call has debited, to its shares and its guarantees.
    pub(crate) fn record_outranking_grant(
        &mut self,
        tree: &mut Tree,
        node_id: NodeId,
        tokens: u64,
        now: Nanos,
    ) {
        let flow_id = self.hierarchy.get_or_create_direct_flow(tree, node_id, now);
        self.hierarchy.charge_dispatch(tree, flow_id, tokens, now);
        self.record_outranking_call(tree, node_id, tokens, false, now);
    }

    /// Records that an immediate call for `tokens` on the child `node_id` found too few tokens.
    pub(crate) fn record_immediate_denial(&mut self, tree: &Tree, node_id: NodeId, tokens: u64, now: Nanos) {
        // A sole waiter would otherwise release the dispatcher, and its low watermarks, between two requests.
        self.was_contended = true;
        if self.outranks_contenders(tree, node_id) {
            self.record_outranking_call(tree, node_id, tokens, true, now);
        }
    }

    /// Keeps a low watermark for calls of `tokens` on each contended node of the path. A denial doubles it.
    fn record_outranking_call(
        &mut self,
        tree: &Tree,
        node_id: NodeId,
        tokens: u64,
        is_denied: bool,
        now: Nanos,
    ) {
        for node in tree.path_nodes(node_id) {
            if node.class.is_none_or(|class_id| self.hierarchy[class_id].queue.is_empty()) {
                continue;
            }
            let should_grow = is_denied && node.unheld_tokens(now) < tokens.into();
            if let Some(pollers) = self.get_or_create_slow_pollers(node, now) {
                let deadline = pollers.record_immediate_call(tokens, should_grow, now);
                self.low_watermark_deadline = self.low_watermark_deadline.max(deadline);
            }
        }
        self.request_dispatch(tree, node_id);
    }
}
