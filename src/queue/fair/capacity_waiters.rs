//! The pending calls to `wait_for_capacity`. Unlike a waiting sender, such a call claims no capacity.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Waker;

use super::waiting_senders::SenderId;

/// Whether a key has the capacity that a call waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CapacityStatus {
    Available,
    /// Only the removal of this key's items can help.
    KeyFull,
    /// The removal of any key's items may help. A call with a lower `rank` needs less free capacity.
    QueueFull {
        rank: usize,
    },
}

struct CapacityWaiter {
    item_count: usize,
    waker: Waker,
    status: CapacityStatus,
}

#[derive(Default)]
pub(super) struct CapacityWaiters {
    /// A call is removed when it is woken, and then completes.
    waiters: BTreeMap<SenderId, CapacityWaiter>,
    /// The rank and the ID of each call whose status is `QueueFull`.
    by_rank: BTreeSet<(usize, SenderId)>,
}

/// A pending call, and the number of items for which it needs capacity.
#[derive(Clone, Copy)]
pub(super) struct CapacityRequest {
    pub(super) id: SenderId,
    pub(super) item_count: usize,
}

impl CapacityWaiters {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Adds a call. The caller must then set its status.
    pub(super) fn insert(&mut self, request: CapacityRequest) {
        let CapacityRequest { id, item_count } = request;
        let waker = Waker::noop().clone();
        self.waiters.insert(id, CapacityWaiter { item_count, waker, status: CapacityStatus::KeyFull });
    }

    /// Stores the waker of a call. Returns `false` if the call is no longer pending.
    pub(super) fn update_waker(&mut self, id: SenderId, waker: &Waker) -> bool {
        self.waiters.get_mut(&id).map(|waiter| waiter.waker.clone_from(waker)).is_some()
    }

    /// Sets the status of a call. If that is `Available`, removes the call and returns its waker.
    pub(super) fn set_status(&mut self, id: SenderId, status: CapacityStatus) -> Option<Waker> {
        let waiter = self.waiters.get_mut(&id)?;
        if let CapacityStatus::QueueFull { rank } = waiter.status {
            self.by_rank.remove(&(rank, id));
        }
        waiter.status = status;
        match status {
            CapacityStatus::Available => return self.waiters.remove(&id).map(|waiter| waiter.waker),
            CapacityStatus::KeyFull => {}
            CapacityStatus::QueueFull { rank } => _ = self.by_rank.insert((rank, id)),
        }
        None
    }

    /// Returns the first call of a key queue whose sequence number is at least that of `start`.
    pub(super) fn find_request_from(&self, start: SenderId) -> Option<CapacityRequest> {
        let (&id, waiter) = self.waiters.range(start..).next()?;
        (id.queue_index == start.queue_index).then_some(CapacityRequest { id, item_count: waiter.item_count })
    }

    /// Returns the `QueueFull` call with the lowest rank, and its status.
    pub(super) fn find_lowest_rank(&self) -> Option<(CapacityRequest, CapacityStatus)> {
        let &(_, id) = self.by_rank.first()?;
        let waiter = &self.waiters[&id];
        Some((CapacityRequest { id, item_count: waiter.item_count }, waiter.status))
    }

    /// Removes all calls, and returns their wakers.
    pub(super) fn take_wakers(&mut self) -> impl Iterator<Item = Waker> {
        std::mem::take(self).waiters.into_values().map(|waiter| waiter.waker)
    }
}
