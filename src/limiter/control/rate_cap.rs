//! One controller's rate cap on a limiter.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::super::handle::Limiter;
use crate::policy::CapKind;

/// A rate cap that applies regardless of the policy and of other controllers. Dropping it removes the cap.
#[derive(Debug)]
pub(crate) struct RateCap {
    limiter: Limiter,
    controller_id: u64,
    cap: Option<CapKind>,
}

impl RateCap {
    pub(crate) fn new(limiter: Limiter, cap: CapKind) -> Self {
        static NEXT_CONTROLLER_ID: AtomicU64 = AtomicU64::new(0);
        let controller_id = NEXT_CONTROLLER_ID.fetch_add(1, Relaxed);
        let mut rate_cap = Self { limiter, controller_id, cap: None };
        rate_cap.set_cap(Some(cap));
        rate_cap
    }

    pub(crate) fn limiter(&self) -> &Limiter {
        &self.limiter
    }

    /// Whether the limiter has a child, or a handle that does not belong to a controller.
    pub(crate) fn is_limiter_in_use(&self) -> bool {
        let node = self.limiter.node();
        let guard = self.limiter.lock();
        let scheduler = guard.scheduler();
        self.limiter.handle_count() > scheduler.controller_count(node) || scheduler.has_children(node)
    }

    /// Replaces the cap, or removes it with `None`. An unchanged cap does not take the lock.
    pub(crate) fn set_cap(&mut self, cap: Option<CapKind>) {
        let has_changed = self.cap != cap;
        self.cap.clone_from(&cap);
        if has_changed {
            self.limiter.lock().scheduler_mut().set_rate_cap(self.limiter.node(), self.controller_id, cap);
        }
    }
}

impl Drop for RateCap {
    fn drop(&mut self) {
        self.set_cap(None);
    }
}
