//! The limiter of a materialized key: its creation from compact state, its policy, and its compaction.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::guard::TreeGuard;
use super::handle::{Limiter, NodeRef};
use super::sys::Clock;
use crate::meter::Meter;
use crate::policy::{Policy, Share};
use crate::scheduler::{Debit, Node, NodeId};
use crate::stats::Stats;
use crate::time::Nanos;

/// Why a key must stay materialized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetentionReason {
    /// The limiter has another handle, a child, or its own policy or share.
    InUse,
    /// The limiter is paused, or has a debt or slack that a compact state cannot represent.
    NotCompactable,
}

/// The state that remains of a key's limiter after compaction.
pub(crate) struct CompactedState {
    pub(crate) meter: Meter,
    pub(crate) stats: Stats,
    /// The latest time that the limiter observed.
    pub(crate) now: Nanos,
}

impl Limiter {
    /// Creates a key's limiter, which continues from `meter`. `created_at` and `now` are readings of `clock`.
    pub(crate) fn for_key(
        parent: Option<&Self>,
        clock: &Clock,
        policy: Policy,
        meter: Meter,
        created_at: Nanos,
        now: Nanos,
    ) -> Self {
        let node = Node::with_meter(policy, meter, created_at);
        if let Some(parent) = parent {
            return parent.add_child(Share::default(), now, |_| node);
        }
        let Self { shared, .. } = Self::from_root_node(clock.clone(), node, now);
        Self { node_ref: Some(NodeRef::new(&shared, NodeId::ROOT)), shared }
    }

    fn has_own_policy(&self) -> bool {
        self.node_ref.as_ref().is_some_and(|node_ref| node_ref.has_own_policy.load(Relaxed))
    }

    /// Sets `policy`. A full limiter stays full, to match a key that is not stored, unless it has usage in the
    /// window of an earlier period.
    fn replace_key_policy(&self, guard: &mut TreeGuard<'_>, policy: Policy) {
        let mut scheduler = guard.scheduler_mut();
        let was_full = scheduler.node(self.node()).is_full(scheduler.now());
        scheduler.set_policy(self.node(), policy);
        if was_full && !scheduler.node(self.node()).meter.has_earlier_windows(scheduler.now()) {
            scheduler.refill(self.node());
        }
    }

    /// Overrides the common policy for this key.
    pub(crate) fn set_key_policy(&self, policy: Policy) {
        let mut guard = self.lock();
        self.set_has_own_policy(true);
        self.replace_key_policy(&mut guard, policy);
    }

    /// Removes this key's override, if any, and applies `common_policy`.
    pub(crate) fn clear_key_policy(&self, common_policy: &Policy) {
        let mut guard = self.lock();
        self.set_has_own_policy(false);
        self.replace_key_policy(&mut guard, common_policy.clone());
    }

    /// Applies `common_policy`, unless this key overrides it.
    pub(crate) fn apply_common_policy(&self, common_policy: &Policy) {
        let mut guard = self.lock();
        if !self.has_own_policy() {
            self.replace_key_policy(&mut guard, common_policy.clone());
        }
    }

    /// Refunds `tokens` that were debited at `debited_at` or later, while the key was still compact.
    ///
    /// The ancestors counted those tokens as granted, but this node did not, so its counter is corrected.
    pub(crate) fn refund_compact_debit(&self, tokens: u64, debited_at: Nanos) {
        let mut guard = self.lock();
        guard.refund_cancelled(Debit::immediate(tokens, debited_at));
        guard.record_granted_tokens(tokens);
    }

    /// Moves the meter and the statistics out, unless the key must stay materialized. On success the caller must drop
    /// the limiter.
    ///
    /// `fits_compact_state` returns whether the compact state can represent the meter at the given time.
    #[inline(always)]
    pub(crate) fn try_compact(
        &mut self,
        fits_compact_state: impl FnOnce(&Meter, Nanos) -> bool,
    ) -> Result<CompactedState, RetentionReason> {
        // Unlike `Arc::strong_count`, `Arc::get_mut` synchronizes with the handles that have been dropped.
        let is_last_handle = self.node_ref.as_mut().and_then(Arc::get_mut).is_some();
        if !is_last_handle || self.has_own_policy() {
            return Err(RetentionReason::InUse);
        }
        let node = self.node();
        let mut guard = self.lock();
        let meter = guard.try_take_meter(|scheduler| {
            if scheduler.has_children(node)
                || scheduler.share(node).is_some_and(|share| share != Share::default())
            {
                return Err(RetentionReason::InUse);
            }
            if scheduler.is_paused(node) || !fits_compact_state(&scheduler.node(node).meter, scheduler.now())
            {
                return Err(RetentionReason::NotCompactable);
            }
            Ok(())
        })?;
        Ok(CompactedState { meter, stats: guard.collect_stats(), now: guard.scheduler().now() })
    }
}
