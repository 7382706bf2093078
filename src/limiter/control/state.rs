//! Reading and restoring a limiter's state, for snapshots, keys and queues.

use super::super::handle::Limiter;
use super::super::sys::Clock;
use crate::meter::{Meter, RestoredState};
use crate::policy::Policy;
use crate::time::Nanos;

/// A read-only view of the state that a snapshot stores for one limiter.
pub(crate) struct StateView<'a> {
    pub(crate) policy: &'a Policy,
    pub(crate) meter: &'a Meter,
    pub(crate) created_at: Nanos,
    pub(crate) paused_until: Nanos,
    pub(crate) is_full: bool,
    pub(crate) now: Nanos,
}

impl Limiter {
    /// The clock of this limiter's tree.
    pub(crate) fn clock(&self) -> &Clock {
        &self.shared.clock
    }

    /// The number of times that a share has changed anywhere in this limiter's tree.
    pub(crate) fn share_change_count(&self) -> u64 {
        self.lock().scheduler().share_change_count()
    }

    /// Calls `visit` with the limiter's own state, under the lock and with the token caches invalidated.
    pub(crate) fn visit_state<R>(&self, visit: impl FnOnce(StateView<'_>) -> R) -> R {
        let mut guard = self.lock();
        let scheduler = guard.scheduler_mut();
        let node = scheduler.node(self.node());
        visit(StateView {
            policy: &node.policy,
            meter: &node.meter,
            created_at: node.created_at,
            paused_until: node.paused_until,
            is_full: node.is_full(scheduler.now()),
            now: scheduler.now(),
        })
    }

    /// Replaces the limiter's state with `restored`. The limiter retains its own policy.
    pub(crate) fn apply_restored_state(&self, restored: RestoredState) {
        self.lock().scheduler_mut().restore(self.node(), restored);
    }
}
