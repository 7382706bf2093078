//! A sorted map that is optimized for keys that are inserted and removed in ascending order, as in a round robin.
//!
//! With a plain `BTreeMap`, a message in a fair queue of 10,000 or more tenants costs at least 30% more CPU.

use std::collections::{BTreeMap, VecDeque};

/// The deque's allocation shrinks when it is mostly unused and has capacity for more than this many entries.
const MAX_RETAINED_CAPACITY: usize = 1_024;

#[derive(Debug)]
pub(super) struct SortedDeque<K, V> {
    /// The entries that were inserted in ascending order. Removing one from the middle leaves a tombstone,
    /// whose value is `None`. Neither end is ever a tombstone.
    in_order: VecDeque<(K, Option<V>)>,
    tombstone_count: usize,
    /// The entries whose key was less than the last key of `in_order` when they were inserted.
    out_of_order: BTreeMap<K, V>,
}

impl<K: Ord + Copy, V> SortedDeque<K, V> {
    pub(super) fn new() -> Self {
        Self { in_order: VecDeque::new(), tombstone_count: 0, out_of_order: BTreeMap::new() }
    }

    pub(super) fn len(&self) -> usize {
        self.in_order.len() - self.tombstone_count + self.out_of_order.len()
    }

    /// `key` must never have been inserted before.
    #[inline]
    pub(super) fn insert(&mut self, key: K, value: V) {
        match self.in_order.back() {
            Some(&(last_key, _)) if key < last_key => {
                self.out_of_order.insert(key, value);
            }
            _ => self.in_order.push_back((key, Some(value))),
        }
    }

    #[inline]
    pub(super) fn pop_first(&mut self) -> Option<(K, V)> {
        match (self.in_order.front(), self.out_of_order.first_key_value()) {
            (None, None) => None,
            (Some((key, _)), map_entry) if map_entry.is_none_or(|(map_key, _)| key < map_key) => {
                let (key, value) = self.in_order.pop_front()?;
                self.remove_tombstones();
                Some((key, value?))
            }
            _ => self.out_of_order.pop_first(),
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, key: K) {
        if self.in_order.back().is_some_and(|&(last_key, _)| last_key == key) {
            self.in_order.pop_back();
        } else if self.out_of_order.remove(&key).is_none() {
            let Ok(index) = self.in_order.binary_search_by_key(&key, |&(key, _)| key) else { return };
            let removed_value = self.in_order[index].1.take();
            self.tombstone_count += usize::from(removed_value.is_some());
        }
        self.remove_tombstones();
    }

    /// Removes the tombstones at both ends, or all of them if they are more than half of the deque.
    #[inline]
    fn remove_tombstones(&mut self) {
        if self.tombstone_count * 2 > self.in_order.len() {
            self.in_order.retain(|(_, value)| value.is_some());
            self.tombstone_count = 0;
        }
        while self.tombstone_count > 0 {
            match (self.in_order.front(), self.in_order.back()) {
                (Some((_, None)), _) => self.in_order.pop_front(),
                (_, Some((_, None))) => self.in_order.pop_back(),
                _ => break,
            };
            self.tombstone_count -= 1;
        }
        if self.in_order.capacity() > MAX_RETAINED_CAPACITY.max(8 * self.in_order.len()) {
            self.in_order.shrink_to(2 * self.in_order.len());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_operations_match_btree_map() {
        let mut deque = SortedDeque::new();
        let mut model = BTreeMap::new();
        let mut rng = fastrand::Rng::with_seed(1);
        for step in 0..100_000_u32 {
            match rng.u8(..4) {
                0 => assert_eq!(deque.pop_first(), model.pop_first()),
                1 => {
                    let key = rng.choice(model.keys().copied()).unwrap_or_default();
                    deque.remove(key);
                    model.remove(&key);
                }
                _ => {
                    let key = (step + rng.u32(..4), step);
                    deque.insert(key, step);
                    model.insert(key, step);
                }
            }
            assert_eq!(deque.len(), model.len());
        }
    }
}
