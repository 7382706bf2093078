//! The capacity limits and drop policy of a queue.

use std::num::NonZeroU32;
use std::ops::{AddAssign, SubAssign};

use super::dropped::DropFn;
use crate::time::{NEVER, Nanos};

/// A number of items and their total cost in tokens. It describes both usage and limits.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Occupancy {
    pub(crate) item_count: usize,
    pub(crate) cost: u64,
}

impl Occupancy {
    /// Returns the occupancy of one item that costs `cost`.
    #[inline]
    pub(crate) fn from_item_cost(cost: u64) -> Self {
        Self { item_count: 1, cost }
    }

    /// Returns `true` if one more item that costs `cost` stays within `limit`.
    #[inline]
    pub(crate) fn has_capacity(self, cost: u64, limit: Self) -> bool {
        self.item_count < limit.item_count && self.cost <= limit.cost && cost <= limit.cost - self.cost
    }

    /// Returns the mean cost of an item, rounded up, or zero if there are no items.
    pub(crate) fn mean_cost(self) -> u64 {
        self.cost.div_ceil(self.item_count.max(1) as u64)
    }

    pub(crate) fn saturating_add(self, other: Self) -> Self {
        Self {
            item_count: self.item_count.saturating_add(other.item_count),
            cost: self.cost.saturating_add(other.cost),
        }
    }
}

impl AddAssign for Occupancy {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.item_count += other.item_count;
        self.cost += other.cost;
    }
}

impl SubAssign for Occupancy {
    #[inline]
    fn sub_assign(&mut self, other: Self) {
        self.item_count -= other.item_count;
        self.cost -= other.cost;
    }
}

/// How the keys of a queue share its total capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CapacitySharing {
    /// A key with a backlog leaves capacity free for the others.
    DynamicThreshold,
    /// A key may use all free capacity. This is for a queue with one key.
    Complete,
    /// A key may use all capacity, and a full queue drops its oldest items to accept a new one.
    DropOldest,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct QueueOptions {
    /// The maximum occupancy of one key.
    pub(crate) per_key: Occupancy,
    /// The maximum occupancy of all keys together.
    pub(crate) total: Occupancy,
    /// An item is dropped once it has been queued for longer than this. [`NEVER`] disables expiry.
    pub(crate) max_age: Nanos,
    pub(crate) sharing: CapacitySharing,
    /// `None` if the queue has no permits.
    pub(crate) max_in_flight_per_key: Option<NonZeroU32>,
}

impl QueueOptions {
    /// Returns options whose only limit is `capacity` items.
    pub(crate) fn new(capacity: usize) -> Self {
        let limit = Occupancy { item_count: capacity, cost: u64::MAX };
        Self {
            per_key: limit,
            total: limit,
            max_age: NEVER,
            sharing: CapacitySharing::DynamicThreshold,
            max_in_flight_per_key: None,
        }
    }
}

/// Computes the cost of an item, in tokens.
pub(crate) type CostFn<T> = Box<dyn Fn(&T) -> u64 + Send + Sync>;

/// The user's functions of a queue's items. They are never called under the queue's lock.
pub(crate) struct ItemCallbacks<T> {
    /// `None` if every item costs one token.
    pub(crate) cost: Option<CostFn<T>>,
    pub(crate) on_drop: Option<DropFn<T>>,
}

impl<T> ItemCallbacks<T> {
    pub(crate) const NONE: Self = Self { cost: None, on_drop: None };

    #[inline]
    pub(crate) fn compute_cost(&self, item: &T) -> u64 {
        self.cost.as_ref().map_or(1, |cost| cost(item))
    }
}
