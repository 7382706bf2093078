//! The handle on a limiter: its configuration, its statistics and its children.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::guard::TreeGuard;
use super::shared::LimiterShared;
use super::sys::Clock;
use crate::policy::{Policy, Share};
use crate::scheduler::{Node, NodeId};
use crate::stats::Stats;
use crate::time::{Nanos, to_nanos};

/// A rate limiter that grants tokens according to a [`Policy`]. Clones share one balance.
///
/// | To | Call |
/// |---|---|
/// | wait for tokens | [`acquire`](Self::acquire) |
/// | deny requests that exceed the limit | [`try_acquire`](Self::try_acquire) |
/// | wait up to a timeout, and deny otherwise | [`acquire_within`](Self::acquire_within) |
/// | size a batch, or acquire an estimated cost | [`reserve`](Self::reserve) |
/// | charge a cost that is known only afterwards | [`ready`](Self::ready), then [`charge`](Self::charge) |
/// | block a thread, with no runtime | [`blocking_acquire`](Self::blocking_acquire) |
/// | acquire from several limiters, all or nothing | [`acquire_all`](crate::acquire_all) |
/// | limit the bandwidth of a socket or a file | [`Throttled`](crate::Throttled) |
/// | pace a stream or a sink | [`ShapeStreamExt`](crate::ShapeStreamExt), [`ShapeSinkExt`](crate::ShapeSinkExt) |
/// | share the limit among tenants | [`child`](Self::child), [`Keyed`](crate::Keyed) |
/// | smooth out bursts | [`queue`](crate::queue) |
///
/// Each adapter is a *flow*, and all direct calls such as `acquire` together form one more flow. Backlogged flows
/// share the tokens equally. A flow that was idle is dispatched ahead of them, for one minimum quantum.
#[derive(Clone)]
pub struct Limiter {
    pub(super) shared: Arc<LimiterShared>,
    /// `None` for the root of a tree, unless that root is a key's limiter.
    pub(super) node_ref: Option<Arc<NodeRef>>,
}

/// The state that all handles on one child or key share.
///
/// A child is removed from the tree once this has been dropped and the child has no children.
pub(super) struct NodeRef {
    shared: Arc<LimiterShared>,
    node: NodeId,
    /// Whether a key overrides the common policy. Written only under the tree's lock.
    pub(super) has_own_policy: AtomicBool,
}

impl NodeRef {
    pub(super) fn new(shared: &Arc<LimiterShared>, node: NodeId) -> Arc<Self> {
        Arc::new(Self { shared: Arc::clone(shared), node, has_own_policy: false.into() })
    }
}

impl Drop for NodeRef {
    fn drop(&mut self) {
        if self.node != NodeId::ROOT {
            TreeGuard::new(&self.shared, self.node).release_child();
        }
    }
}

impl Limiter {
    /// Creates a limiter that enforces `policy`. No runtime is needed until a call has to wait.
    pub fn new(policy: Policy) -> Self {
        let clock = Clock::new();
        let now = clock.now();
        Self::from_root_node(clock, Node::new(policy, now), now)
    }

    #[inline(always)]
    pub(super) fn from_root_node(clock: Clock, root: Node, now: Nanos) -> Self {
        let uses_wall_clock = root.policy.uses_wall_clock();
        let limiter = Self { shared: Arc::new(LimiterShared::new(clock, root, now)), node_ref: None };
        if uses_wall_clock {
            // Locking passes the wall-clock offset to the scheduler.
            drop(limiter.lock());
        }
        limiter
    }

    #[inline]
    pub(super) fn node(&self) -> NodeId {
        self.node_ref.as_ref().map_or(NodeId::ROOT, |node_ref| node_ref.node)
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> TreeGuard<'_> {
        TreeGuard::new(&self.shared, self.node())
    }

    /// Replaces the policy. The change also applies to calls that are already waiting.
    ///
    /// The balance or debt is retained, capped at the new burst. While calls are waiting, the slack is retained too.
    /// A change from one window to another retains the usage instead, which continues to expire. A change from
    /// `unlimited` starts with a full burst, and a change from `blocked` starts empty. Setting the current policy
    /// again has no effect.
    #[doc(alias = "set_rate", alias = "set_limit")]
    pub fn set_policy(&self, policy: Policy) {
        let mut guard = self.lock();
        self.set_has_own_policy(true);
        if *guard.scheduler().policy(self.node()) != policy {
            guard.scheduler_mut().set_policy(self.node(), policy);
        }
    }

    /// The caller must hold the tree's lock.
    pub(super) fn set_has_own_policy(&self, has_own_policy: bool) {
        if let Some(node_ref) = &self.node_ref {
            node_ref.has_own_policy.store(has_own_policy, Relaxed);
        }
    }

    /// Grants no tokens for `duration`, for example when a server requests a back-off.
    ///
    /// A pause is independent of the policy, and never shortens a pause that is in progress. A bucket continues to
    /// accrue tokens during the pause, up to its burst.
    pub fn pause_for(&self, duration: Duration) {
        self.lock().scheduler_mut().pause_for(self.node(), to_nanos(duration));
    }

    /// Lowers the balance to at most `max_tokens`, for example to the remaining quota that a server reports.
    ///
    /// It never raises the balance. Waiting calls wait correspondingly longer. The balances of ancestors do not
    /// change, and an unlimited limiter has no balance to lower.
    ///
    /// ```
    /// let words = tokio_shaper::Limiter::new("10000/day".parse().unwrap());
    /// words.lower_to(100);
    /// words.lower_to(5_000);
    /// assert_eq!(words.available(), 100);
    /// ```
    #[doc(alias = "clamp_balance")]
    pub fn lower_to(&self, max_tokens: u64) {
        self.lock().scheduler_mut().clamp_balance(self.node(), max_tokens);
    }

    /// Restores the full balance, discarding all usage and debt. A pause and the statistics are not affected.
    pub fn reset(&self) {
        self.lock().scheduler_mut().refill(self.node());
    }

    /// Returns the largest number of tokens that [`try_acquire`](Self::try_acquire) would grant now.
    ///
    /// The result is zero while other calls are waiting, and `u64::MAX` if the limiter is unlimited.
    pub fn available(&self) -> u64 {
        self.lock().scheduler_for_query().available_tokens(self.node())
    }

    /// Returns the policy that was last set.
    pub fn policy(&self) -> Policy {
        self.lock().scheduler().policy(self.node()).clone()
    }

    /// Returns the policy that is enforced: [`policy`](Self::policy), capped by any [controller](crate::adaptive) or lease.
    pub fn effective_policy(&self) -> Policy {
        self.lock().scheduler().effective_policy(self.node())
    }

    /// Returns the limiter's counters of granted tokens, denials and waits.
    pub fn stats(&self) -> Stats {
        self.lock().collect_stats()
    }

    /// Creates a limiter whose tokens are also debited from this one, with the default [`Share`].
    ///
    /// `policy` is the child's ceiling. Tokens that the child does not use are available to its siblings, and a child
    /// that waits for its own ceiling does not delay them. A request is debited from the child and all its ancestors,
    /// or from none of them.
    ///
    /// Children keep their ancestors alive. They nest to any depth, and the cost of a call is proportional to its depth.
    ///
    /// ```
    /// use tokio_shaper::Limiter;
    ///
    /// # fn main() -> Result<(), tokio_shaper::ParseError> {
    /// let account = Limiter::new("10/min".parse()?);
    /// let phone = account.child("8/min".parse()?);
    /// let laptop = account.child("8/min".parse()?);
    /// assert!(phone.try_acquire(8).is_ok());
    /// assert_eq!(laptop.available(), 2);
    /// # Ok(()) }
    /// ```
    pub fn child(&self, policy: Policy) -> Self {
        self.child_with(policy, Share::default())
    }

    /// Creates a [child](Self::child) whose weight, priority and guarantee among its siblings are given by `share`.
    pub fn child_with(&self, policy: Policy, share: Share) -> Self {
        self.add_child(share, 0, |now| Node::new(policy, now))
    }

    /// See [`TreeGuard::add_child`].
    pub(super) fn add_child(
        &self,
        share: Share,
        not_before: Nanos,
        build_node: impl FnOnce(Nanos) -> Node,
    ) -> Self {
        let mut guard = self.lock();
        self.create_handle(guard.add_child(share, not_before, build_node))
    }

    /// Creates a handle on another `node` of this tree. It takes over a reference that the scheduler has already counted.
    pub(super) fn create_handle(&self, node: NodeId) -> Self {
        let node_ref = (node != NodeId::ROOT).then(|| NodeRef::new(&self.shared, node));
        Self { shared: Arc::clone(&self.shared), node_ref }
    }

    /// Replaces this child's share, also for calls that are already waiting. It has no effect on a limiter with no parent.
    pub fn set_share(&self, share: Share) {
        self.lock().scheduler_mut().set_share(self.node(), share);
    }

    /// Returns this child's share, or `None` for a limiter with no parent.
    pub fn share(&self) -> Option<Share> {
        self.lock().scheduler().share(self.node())
    }

    /// The number of handles on this limiter. A root's count also includes the handles on its descendants.
    pub(super) fn handle_count(&self) -> usize {
        self.node_ref.as_ref().map_or(Arc::strong_count(&self.shared), Arc::strong_count)
    }
}

impl fmt::Debug for Limiter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Limiter").field("policy", &self.policy()).finish_non_exhaustive()
    }
}
