//! The dynamic threshold, which divides a queue's total capacity among its keys.
//!
//! As in a switch with a shared buffer, a key may enqueue only if it leaves *headroom*: free capacity that grows with
//! the key's backlog. The headroom has two parts.
//!
//! - A quarter of the backlog. This limits one key to 70% of the capacity, and equalizes keys that are served.
//! - `n / (n + 1)` of an eighth of the capacity, for a backlog of `n` items. The first part alone would let a few keys
//!   that are never served fill the queue, since each would take most of what the previous ones left.
//!
//! An empty key needs no headroom, so a sixteenth of the capacity is for the first items of keys.

use crate::queue::options::Occupancy;

/// The headroom is this fraction of the key's backlog.
const BACKLOG_DIVISOR: u64 = 4;

/// The headroom approaches this fraction of the capacity as the backlog grows.
const CAPACITY_DIVISOR: u64 = 8;

/// The usage of one resource, which is either items or their cost.
#[derive(Clone, Copy)]
pub(super) struct Usage {
    /// The amount that the key holds.
    pub(super) key_amount: u64,
    /// The amount that all keys hold.
    pub(super) total_amount: u64,
    pub(super) capacity: u64,
}

impl Usage {
    /// Returns `true` if a key with `key_item_count` items may add `amount`.
    #[inline]
    pub(super) fn admits(self, key_item_count: usize, amount: u64) -> bool {
        let Some(free_after) = self.capacity.saturating_sub(self.total_amount).checked_sub(amount) else {
            return false;
        };
        if key_item_count == 0 || amount == 0 {
            return true;
        }
        let max_shared_headroom = self.capacity / CAPACITY_DIVISOR;
        let max_headroom = self.key_amount / BACKLOG_DIVISOR + max_shared_headroom;
        // The first comparison avoids the division unless the queue is nearly full.
        free_after > max_headroom
            || free_after >= (max_headroom - max_shared_headroom / (key_item_count as u64 + 1)).max(1)
    }
}

/// Returns `true` if a key with `key_occupancy` may add an item of `cost` to a queue with `total_occupancy`.
#[inline]
pub(super) fn is_below_threshold(
    key_occupancy: Occupancy,
    total_occupancy: Occupancy,
    limit: Occupancy,
    cost: u64,
) -> bool {
    let item_usage = Usage {
        key_amount: key_occupancy.item_count as u64,
        total_amount: total_occupancy.item_count as u64,
        capacity: limit.item_count as u64,
    };
    let cost_usage =
        Usage { key_amount: key_occupancy.cost, total_amount: total_occupancy.cost, capacity: limit.cost };
    item_usage.admits(key_occupancy.item_count, 1) && cost_usage.admits(key_occupancy.item_count, cost)
}
