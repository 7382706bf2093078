//! Operations for the task that caps a root limiter at its lease of a shared limit.

use std::sync::{Arc, Weak};

use super::super::handle::Limiter;
use super::super::shared::LimiterShared;
use crate::policy::{LeaseCap, Policy};
use crate::time::Nanos;

/// A handle on a root limiter that does not keep it alive.
pub(crate) struct WeakLimiter(Weak<LimiterShared>);

impl WeakLimiter {
    pub(crate) fn upgrade(&self) -> Option<Limiter> {
        Some(Limiter { shared: self.0.upgrade()?, node_ref: None })
    }
}

impl Limiter {
    /// Returns a weak handle on the root of this limiter's tree.
    pub(crate) fn downgrade(&self) -> WeakLimiter {
        WeakLimiter(Arc::downgrade(&self.shared))
    }

    /// Whether a waiter is queued for this limiter's tokens. One that waits only for a child's tokens does not count.
    pub(crate) fn is_contended(&self) -> bool {
        let mut guard = self.lock();
        let scheduler = guard.scheduler_for_query();
        scheduler.is_contended(scheduler.node(self.node()))
    }

    /// Caps the root at `current_cap`. Each of `scheduled_caps` replaces the cap at its time, even if no task runs then.
    pub(crate) fn set_lease(
        &self,
        current_cap: LeaseCap,
        scheduled_caps: impl IntoIterator<Item = (Nanos, LeaseCap)>,
    ) {
        let scheduled_caps = Vec::from_iter(scheduled_caps);
        self.lock().scheduler_mut().set_lease(current_cap, scheduled_caps);
    }

    /// Removes and returns a window policy that `set_policy` did not apply, because a lease can divide only a bucket.
    pub(crate) fn take_rejected_policy(&self) -> Option<Policy> {
        self.lock().scheduler_mut().take_rejected_policy()
    }
}
