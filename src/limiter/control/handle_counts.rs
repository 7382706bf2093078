//! Whether a limiter is still referenced, for a registry that removes unused limiters.

use super::super::handle::Limiter;

impl Limiter {
    /// Whether the limiter has another handle or a child.
    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared_beyond(1)
    }

    /// Whether the limiter has more than `own_handle_count` handles, or a child.
    pub(crate) fn is_shared_beyond(&self, own_handle_count: usize) -> bool {
        self.handle_count() > own_handle_count || self.lock().scheduler().has_children(self.node())
    }

    /// Whether dropping this handle loses no state: the limiter is not shared, is full, and is not paused.
    pub(crate) fn is_removable(&self) -> bool {
        if self.is_shared() {
            return false;
        }
        let mut guard = self.lock();
        let scheduler = guard.scheduler_mut();
        scheduler.node(self.node()).is_full(scheduler.now()) && !scheduler.is_paused(self.node())
    }
}
