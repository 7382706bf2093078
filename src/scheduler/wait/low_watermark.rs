//! Sets, renews and reads the low watermarks along a path. See [`slow_pollers`](super::slow_pollers) for
//! their purpose.

use super::dispatcher::Dispatcher;
use super::slow_pollers::compute_next_poll_deadline;
use crate::scheduler::ids::WaiterId;
use crate::scheduler::tree::{Node, NodeId, Tree};
use crate::time::{Nanos, TICK};

impl<W> Dispatcher<W> {
    /// The tokens that a responsive waiter for `required_tokens` must leave in the balance of `node`.
    #[inline]
    pub(super) fn low_watermark(&self, node: &Node, required_tokens: u64, now: Nanos) -> u64 {
        if now >= self.low_watermark_deadline {
            return 0;
        }
        self.slow_pollers(node).map_or(0, |pollers| pollers.low_watermark(node, required_tokens, now))
    }

    /// The unheld tokens of `node` above its low watermark, for a responsive waiter for `required_tokens`.
    #[inline]
    pub(super) fn dispatchable_tokens(&self, node: &Node, required_tokens: u64, now: Nanos) -> i128 {
        node.unheld_tokens(now) - i128::from(self.low_watermark(node, required_tokens, now))
    }

    /// Records a late poll that found too few tokens, which makes the waiter a slow poller. Sets a low
    /// watermark on each node of its path that has fewer than `required_tokens` unheld.
    pub(super) fn record_starvation(&mut self, tree: &Tree, id: WaiterId, required_tokens: u64, now: Nanos) {
        let waiter = &mut self.waiters[id];
        let node_id = waiter.node;
        let arrival_rank = waiter.arrival_rank();
        let poll_delay = (now - waiter.state_entered_at).max(TICK);
        let history = waiter.history.get_or_insert_default();
        history.poll_delay = history.poll_delay.max(poll_delay);

        let poll_deadline = compute_next_poll_deadline(poll_delay, now);
        self.low_watermark_deadline = self.low_watermark_deadline.max(poll_deadline);
        for node in tree.path_nodes(node_id).filter(|node| node.unheld_tokens(now) < required_tokens.into()) {
            if let Some(pollers) = self.get_or_create_slow_pollers(node, now) {
                pollers.record_starvation(required_tokens, arrival_rank, poll_deadline, now);
            }
        }
    }

    /// Extends the unexpired low watermarks on the path of `node_id`, after a poll that was `poll_delay` late
    /// received its tokens.
    pub(super) fn renew_low_watermarks(
        &mut self,
        tree: &Tree,
        node_id: NodeId,
        poll_delay: Nanos,
        now: Nanos,
    ) {
        let poll_deadline = compute_next_poll_deadline(poll_delay, now);
        let mut max_deadline = self.low_watermark_deadline;
        self.for_each_slow_pollers(tree, node_id, |pollers, _| {
            max_deadline = max_deadline.max(pollers.renew_low_watermark(poll_deadline, now));
        });
        self.low_watermark_deadline = max_deadline;
    }
}
