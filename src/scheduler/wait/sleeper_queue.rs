//! The wake times and the wakers of a tree's sleepers.

use crate::deadline_queue::{DeadlineKey, DeadlineQueue};
use crate::scheduler::tree::{ChildNode, NodeId, Sleeper};
use crate::time::{NEVER, Nanos};

/// The sleepers that have not been woken yet. `W` is the waker type.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct SleeperQueue<W> {
    len: usize,
    /// A lower bound on the wake times, or `NEVER` if there are none.
    next_wake_at: Nanos,
    entries: DeadlineQueue<SleeperEntry<W>>,
}

#[derive(Debug)]
pub(super) struct SleeperEntry<W> {
    pub(super) waker: Option<W>,
    node_index: u32,
    parent_index: u32,
    pub(super) node_address: usize,
}

impl<W> SleeperEntry<W> {
    #[inline(always)]
    pub(super) fn new(leaf: &ChildNode, node_id: NodeId, waker: Option<W>) -> Self {
        let parent_index = leaf.node.parent_id().index;
        Self { waker, node_index: node_id.index, parent_index, node_address: leaf.address() }
    }

    #[inline(always)]
    pub(super) fn parent_id(&self) -> NodeId {
        NodeId::with_full_path(self.parent_index)
    }
}

impl<W> SleeperQueue<W> {
    pub(super) fn new() -> Self {
        Self { len: 0, next_wake_at: NEVER, entries: DeadlineQueue::default() }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(super) fn next_wake_at(&self) -> Nanos {
        self.next_wake_at
    }

    /// Whether `sleeper` has not been woken yet.
    #[inline]
    pub(crate) fn contains(&self, sleeper: &Sleeper) -> bool {
        sleeper.wake_at > self.entries.expired_until()
    }

    /// `wake_at` must be later than the current time.
    #[inline(always)]
    pub(super) fn insert(&mut self, entry: SleeperEntry<W>, wake_at: Nanos) -> DeadlineKey {
        self.len += 1;
        self.next_wake_at = self.next_wake_at.min(wake_at);
        self.entries.insert(entry, wake_at)
    }

    /// Removes the entry of `sleeper`, unless it has been woken.
    #[inline(always)]
    pub(super) fn remove(&mut self, sleeper: &Sleeper) -> Option<SleeperEntry<W>> {
        if !self.contains(sleeper) {
            return None;
        }
        self.len -= 1;
        if self.len == 0 {
            self.next_wake_at = NEVER;
        }
        Some(self.entries.remove(sleeper.key))
    }

    /// The storage for the waker of `sleeper`, unless it has been woken.
    #[inline(always)]
    pub(crate) fn waker_slot(&mut self, sleeper: &Sleeper) -> Option<&mut Option<W>> {
        if self.contains(sleeper) { Some(&mut self.entries.get_mut(sleeper.key)?.waker) } else { None }
    }

    pub(crate) fn node_ids(&mut self) -> impl Iterator<Item = NodeId> {
        self.entries.items_mut().map(|entry| NodeId::with_full_path(entry.node_index))
    }

    /// Removes and returns all the wakers. The sleepers keep their wake times.
    pub(crate) fn take_wakers(&mut self) -> impl Iterator<Item = W> {
        self.entries.items_mut().filter_map(|entry| entry.waker.take())
    }

    /// Removes each entry whose wake time is at or before `now`, and passes it to `handle_expired`.
    #[inline]
    pub(super) fn take_expired(&mut self, now: Nanos, mut handle_expired: impl FnMut(SleeperEntry<W>)) {
        if now >= self.next_wake_at {
            self.entries.take_expired(now, |entry| {
                self.len -= 1;
                handle_expired(entry);
            });
            self.next_wake_at = self.entries.next_deadline();
        }
    }
}
