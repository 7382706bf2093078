//! The bound on the items that overtake a waiting sender.
//!
//! A large item needs more free capacity than small ones do. If they could always overtake it, it would starve. If they
//! never could, an item that never fits would block every key. So the queued items that have overtaken the earliest
//! waiting sender of an empty key may together cost a fraction of `max_cost`, the *allowance*. Once the earlier items
//! have left, the sender's item fits, unless it is so large that it needs the allowance too. Another *round* then
//! begins, with half the allowance.
//!
//! One item at a time is *exempt* from the allowance, so that a sender that never fits blocks no size of item.

use std::collections::BTreeMap;

use super::threshold::Usage;
use crate::queue::options::Occupancy;

/// The allowance of the first round is this fraction of `max_cost`.
const ALLOWANCE_DIVISOR: u64 = 8;

/// An item that is not enqueued yet, and its key queue.
#[derive(Clone, Copy)]
pub(super) struct OvertakingItem {
    pub(super) queue_index: usize,
    pub(super) key_occupancy: Occupancy,
    pub(super) cost: u64,
}

#[derive(Default)]
pub(super) struct Overtakers {
    /// The sequence number of the sender that is overtaken.
    overtaken_sequence: Option<u64>,
    round: u32,
    /// The cost of this round's overtaking items, by key queue index.
    cost_by_queue: BTreeMap<usize, u64>,
    total_cost: u64,
    /// The key queue that holds the exempt item, and no other. `total_cost` excludes that item.
    exempt_queue_index: Option<usize>,
}

impl Overtakers {
    /// Returns `true` if `item` may overtake.
    pub(super) fn admits(&self, item: OvertakingItem, max_cost: u64) -> bool {
        match self.exempt_queue_index {
            Some(exempt_index) => exempt_index != item.queue_index && self.fits_allowance(item, max_cost),
            None => item.key_occupancy.item_count == 0 || self.fits_allowance(item, max_cost),
        }
    }

    fn fits_allowance(&self, item: OvertakingItem, max_cost: u64) -> bool {
        let allowance = (max_cost / ALLOWANCE_DIVISOR).checked_shr(self.round).unwrap_or(0);
        Usage { key_amount: item.key_occupancy.cost, total_amount: self.total_cost, capacity: allowance }
            .admits(item.key_occupancy.item_count, item.cost)
    }

    /// Records an item that [`admits`](Self::admits) has accepted.
    pub(super) fn record_item(&mut self, item: OvertakingItem, max_cost: u64) {
        if !self.fits_allowance(item, max_cost) {
            self.exempt_queue_index = Some(item.queue_index);
        } else if item.cost > 0 {
            *self.cost_by_queue.entry(item.queue_index).or_default() += item.cost;
            self.total_cost += item.cost;
        }
    }

    /// Records that the occupancy of a key queue costs `queue_cost`. Its overtaking items are the last to leave it.
    pub(super) fn record_queue_cost(&mut self, queue_index: usize, queue_cost: u64) {
        self.exempt_queue_index.take_if(|&mut exempt_index| exempt_index == queue_index && queue_cost == 0);
        let Some(cost) = self.cost_by_queue.get_mut(&queue_index).filter(|cost| **cost > queue_cost) else {
            return;
        };
        self.total_cost -= *cost - queue_cost;
        *cost = queue_cost;
        if queue_cost == 0 {
            self.cost_by_queue.remove(&queue_index);
        }
    }

    /// Starts again if another sender is overtaken, or starts a round if overtaking items are all of `occupied_cost`.
    pub(super) fn update_round(&mut self, overtaken_sequence: Option<u64>, occupied_cost: u64) {
        if overtaken_sequence != self.overtaken_sequence {
            *self = Self { overtaken_sequence, ..Self::default() };
        } else if self.total_cost > 0 && self.total_cost == occupied_cost {
            *self = Self { overtaken_sequence, round: self.round + 1, ..Self::default() };
        }
    }
}
