//! Computes whether a request would be denied, why, and when to retry, without enqueueing it.

use super::request::{Batching, TokenRequest};
use super::state::Scheduler;
use super::tree::{Node, NodeId};
use crate::denied::{Denied, DeniedKind};
use crate::time::{NEVER, Nanos, TICK};

/// An estimate of how long a leased share takes to grow after a denial, and to accrue the denied tokens.
const LEASE_GROWTH_DELAY: Nanos = 1_000_000_000;

/// Whether a caller needs its tokens immediately or can wait for them.
#[derive(Clone, Copy, Debug)]
pub(crate) enum AcquireMode {
    Try,
    Wait,
}

impl<W> Scheduler<W> {
    /// Whether any queued waiter is contending for the tokens of `node`, or a woken one is leaving them for other callers.
    #[inline]
    pub(super) fn is_contended(&self, node: &Node) -> bool {
        debug_assert!(!self.has_inline_waiter(), "the inline waiter must be promoted first");
        let (Some(dispatcher), Some(class_id)) = (self.wait_state.dispatcher(), node.class) else {
            return false;
        };
        let class = &dispatcher.hierarchy[class_id];
        class.contender_count > 0 || class.state.is_keeping_low_watermark(self.now)
    }

    /// Whether there are contenders on the path of `id`, and an immediate call on `id` outranks all of them.
    #[inline]
    pub(super) fn outranks_contenders(&self, id: NodeId) -> bool {
        id != NodeId::ROOT
            && self
                .wait_state
                .dispatcher()
                .is_some_and(|dispatcher| dispatcher.outranks_contenders(&self.tree, id))
    }

    /// The largest request that the node `id` would grant without waiting, if no rate cap had lowered its burst.
    fn max_uncapped_tokens(&self, id: NodeId) -> u64 {
        let rate_caps = self
            .rate_caps
            .as_ref()
            .and_then(|rate_caps| rate_caps.nodes.get(&NodeId::with_full_path(id.index)));
        let configured_burst = rate_caps.map_or(0, |node_caps| node_caps.configured_policy.burst());
        self.tree[id].meter.max_immediate_tokens().max(configured_burst)
    }

    /// The tokens that the queued direct acquires on `node` still need, saturating at `u64::MAX`.
    fn direct_backlog_tokens(&self, node: &Node) -> u64 {
        let (Some(dispatcher), Some(class_id)) = (self.wait_state.dispatcher(), node.class) else { return 0 };
        let Some(flow_id) = dispatcher.hierarchy[class_id].direct_flow else { return 0 };
        u64::try_from(dispatcher.hierarchy[flow_id].backlog_tokens).unwrap_or(u64::MAX)
    }

    /// The maximum amount for which [`try_debit`](Self::try_debit) would succeed on the path of `id`.
    pub(super) fn available_tokens(&self, id: NodeId) -> u64 {
        let has_precedence = self.outranks_contenders(id);
        self.tree
            .path_nodes(id)
            .map(|node| self.node_available_tokens(node, has_precedence))
            .min()
            .unwrap_or(0)
    }

    /// Returns how many of `len` bytes to read before paying for them: those that are available, or one quantum.
    pub(super) fn compute_read_len(&self, id: NodeId, len: usize) -> u64 {
        let request = TokenRequest::up_to(len, Batching::Quantum);
        self.available_tokens(id)
            .min(request.max_tokens)
            .max(self.tree.required_tokens(id, request, self.now))
    }

    fn node_available_tokens(&self, node: &Node, has_precedence: bool) -> u64 {
        if self.is_contended(node) && !has_precedence {
            0
        } else {
            node.unheld_tokens(self.now).clamp(0, node.meter.max_immediate_tokens().into()) as u64
        }
    }

    /// Returns `(available_tokens, full_at)` for `node` alone, ignoring its ancestors. `full_at` is when it
    /// has its whole burst again, after its queued direct acquires have been served.
    pub(super) fn compute_quota_status(&self, node: &Node) -> (u64, Nanos) {
        let tokens = node.policy.burst().saturating_add(self.direct_backlog_tokens(node));
        (
            self.node_available_tokens(node, false),
            node.meter.available_at(tokens, self.now).max(node.paused_until),
        )
    }

    /// Returns the denial of an immediate request for `tokens` at `node` alone, or `None` if it would be
    /// granted. `has_precedence` is whether the caller outranks the waiters.
    #[inline]
    fn find_immediate_denial(&self, node: &Node, tokens: u64, has_precedence: bool) -> Option<Denied> {
        let now = self.now;
        let (kind, retry_at) = if node.meter.is_either_blocked() {
            (DeniedKind::Blocked, NEVER)
        } else if tokens > node.meter.max_immediate_tokens() {
            self.classify_oversized_request(node, tokens)
        } else if now < node.paused_until {
            (DeniedKind::Paused, node.available_at(tokens, now))
        } else if self.is_contended(node) && !has_precedence {
            let total_tokens = tokens.saturating_add(self.direct_backlog_tokens(node));
            (DeniedKind::Queued, node.available_at(total_tokens, now).max(now.saturating_add(TICK)))
        } else {
            (DeniedKind::Exhausted, node.available_at(tokens, now))
        };
        (retry_at > now).then(|| Denied::new(kind, retry_at, now))
    }

    /// Returns the kind and the retry time of the denial of `tokens`, which exceed the current burst of `node`.
    #[cold]
    fn classify_oversized_request(&self, node: &Node, tokens: u64) -> (DeniedKind, Nanos) {
        let root_caps = self.rate_caps.as_ref().and_then(|rate_caps| rate_caps.nodes.get(&NodeId::ROOT));
        let fits_whole_lease = std::ptr::eq(node, &self.tree[NodeId::ROOT])
            && root_caps.is_some_and(|caps| caps.lease.is_some() && tokens <= caps.configured_policy.burst());
        if fits_whole_lease {
            (DeniedKind::Exhausted, self.now.saturating_add(LEASE_GROWTH_DELAY))
        } else {
            (DeniedKind::TooLarge, NEVER)
        }
    }

    /// Returns a denial whose retry time is the minimum wait at `node` for `tokens`, behind `backlog_tokens`.
    fn estimate_node_wait(&self, node: &Node, tokens: u64, backlog_tokens: u64) -> Denied {
        let kind = if node.meter.is_either_blocked() { DeniedKind::Blocked } else { DeniedKind::TimedOut };
        Denied::new(kind, node.available_at(tokens.saturating_add(backlog_tokens), self.now), self.now)
    }

    /// Returns the denial for a direct acquire of `tokens` whose wait is too long. Its retry time is the
    /// minimum wait on the path of `id`, if no queued waiter is cancelled.
    pub(super) fn compute_timeout_denial(&self, id: NodeId, tokens: u64) -> Denied {
        let backlog_tokens = self.direct_backlog_tokens(&self.tree[id]);
        let denials =
            self.tree.path_nodes(id).map(|node| self.estimate_node_wait(node, tokens, backlog_tokens));
        denials.fold(Denied::new(DeniedKind::TimedOut, 0, 0), Denied::max_by_retry_delay)
    }

    /// Returns the denial with the longest retry time on the path of `id`, where `node_cost` gives each
    /// node's cost.
    ///
    /// With [`AcquireMode::Wait`], a cost within the configured burst always yields a denial, whose retry time is the
    /// minimum wait and may be zero.
    pub(super) fn find_denial(
        &self,
        id: NodeId,
        node_cost: impl Fn(NodeId) -> u64,
        mode: AcquireMode,
    ) -> Option<Denied> {
        let backlog_tokens = self.direct_backlog_tokens(&self.tree[id]);
        let has_precedence = self.outranks_contenders(id);
        let denials = self.tree.path_ids(id).filter_map(|path_id| {
            let node = &self.tree[path_id];
            let tokens = node_cost(path_id);
            match mode {
                AcquireMode::Wait if tokens <= self.max_uncapped_tokens(path_id) => {
                    Some(self.estimate_node_wait(node, tokens, backlog_tokens))
                }
                _ => self.find_immediate_denial(node, tokens, has_precedence),
            }
        });
        denials.reduce(Denied::max_by_retry_delay)
    }

    /// Records and returns the denial of an immediate request for `tokens` that has just failed.
    pub(super) fn deny_immediate_request(&mut self, id: NodeId, tokens: u64) -> Denied {
        let has_precedence = self.outranks_contenders(id);
        let denials = self
            .tree
            .path_nodes(id)
            .filter_map(|node| self.find_immediate_denial(node, tokens, has_precedence));
        let denied = denials.reduce(Denied::max_by_retry_delay);
        debug_assert!(
            denied.is_some(),
            "a request for {tokens} tokens failed, but no node on its path denies it"
        );
        self.record_denial(id, tokens, denied.unwrap_or(Denied::new(DeniedKind::Exhausted, 0, 0)))
    }

    /// Adds the denial of a request for `tokens` to the statistics of the path of `id`, and returns `denied`.
    #[inline]
    pub(super) fn record_denial(&mut self, id: NodeId, tokens: u64, denied: Denied) -> Denied {
        let kind = denied.kind();
        let now = self.now;
        // On a path of one node, `Exhausted` identifies the exhausted node, so its balance need not be
        // computed.
        let is_exhausted_root = id == NodeId::ROOT && kind == DeniedKind::Exhausted;
        let may_be_exhausted = matches!(kind, DeniedKind::Exhausted | DeniedKind::TimedOut);
        self.tree.for_each_in_path(id, |node| {
            node.counters.record_denials(kind, 1, tokens);
            if is_exhausted_root || (may_be_exhausted && node.unheld_tokens(now) < tokens.into()) {
                node.counters.record_exhaustion();
            }
        });
        if kind == DeniedKind::Exhausted && id != NodeId::ROOT {
            if let Some(dispatcher) = self.wait_state.dispatcher_mut() {
                dispatcher.record_immediate_denial(&self.tree, id, tokens, now);
            }
        }
        denied
    }
}
