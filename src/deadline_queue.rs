//! A priority queue of items with exact deadlines, which is fastest when many items are due together.
//!
//! The items that are due in the same millisecond share a *slot*, in which they are contiguous. Expiring them therefore
//! reads memory sequentially, where the linked lists of a timing wheel would miss the cache once per item.

use std::collections::BTreeMap;

use slab::Slab;

use crate::time::{NEVER, Nanos, TICK};

/// A slot spans `1 << SLOT_BITS` nanoseconds.
const SLOT_BITS: u32 = 20;

/// How many allocations of emptied slots are retained for new slots.
const MAX_SPARE_COUNT: usize = 4;

/// The maximum capacity of a retained allocation, in entries.
const MAX_SPARE_CAPACITY: usize = 1_024;

/// A slot that is due later than this may keep one item for a long time, so it does not take a large spare allocation.
const NEAR_DURATION: Nanos = 250 * TICK;

/// The capacity of the smallest allocation of a `Slab`.
const MIN_CAPACITY: usize = 4;

/// Identifies an entry until it is removed or expires. The key may then be reused for another entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeadlineKey {
    slot_index: u32,
    entry_index: u32,
}

impl DeadlineKey {
    /// A key that identifies no entry.
    pub(crate) const NONE: Self = Self { slot_index: u32::MAX, entry_index: 0 };
}

#[derive(Debug)]
pub(crate) struct DeadlineQueue<T> {
    /// No slot is empty.
    slots: Slab<Slot<T>>,
    /// The index of each slot, by its deadlines shifted by [`SLOT_BITS`].
    slot_indices: BTreeMap<u64, u32>,
    /// The index of the slot that was last looked up, which the next insertion is likely to need. It may be stale.
    recent_slot_index: u32,
    spare_entries: Vec<Slab<DeadlineEntry<T>>>,
    /// The latest time that was passed to [`take_expired`](Self::take_expired).
    expired_until: Nanos,
}

#[derive(Debug)]
struct Slot<T> {
    entries: Slab<DeadlineEntry<T>>,
    /// A lower bound on the deadlines, within the slot's span. Removing an entry does not raise it.
    min_deadline: Nanos,
}

#[derive(Debug)]
struct DeadlineEntry<T> {
    item: T,
    deadline: Nanos,
}

impl<T> Default for DeadlineQueue<T> {
    fn default() -> Self {
        Self {
            slots: Slab::new(),
            slot_indices: BTreeMap::new(),
            recent_slot_index: 0,
            spare_entries: Vec::new(),
            expired_until: 0,
        }
    }
}

impl<T> DeadlineQueue<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    /// The latest time that was passed to [`take_expired`](Self::take_expired).
    #[inline]
    pub(crate) fn expired_until(&self) -> Nanos {
        self.expired_until
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: DeadlineKey) -> Option<&mut T> {
        let slot = self.slots.get_mut(key.slot_index as usize)?;
        Some(&mut slot.entries.get_mut(key.entry_index as usize)?.item)
    }

    pub(crate) fn items_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.slots.iter_mut().flat_map(|(_, slot)| &mut slot.entries).map(|(_, entry)| &mut entry.item)
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, item: T, deadline: Nanos) -> DeadlineKey {
        let is_match = |slot: &Slot<T>| slot.min_deadline >> SLOT_BITS == deadline >> SLOT_BITS;
        if !self.slots.get(self.recent_slot_index as usize).is_some_and(is_match) {
            self.recent_slot_index = self.find_or_add_slot(deadline);
        }
        let slot_index = self.recent_slot_index;
        let slot = &mut self.slots[slot_index as usize];
        slot.min_deadline = slot.min_deadline.min(deadline);
        DeadlineKey { slot_index, entry_index: slot.entries.insert(DeadlineEntry { item, deadline }) as u32 }
    }

    #[inline(never)]
    fn find_or_add_slot(&mut self, deadline: Nanos) -> u32 {
        if let Some(&slot_index) = self.slot_indices.get(&(deadline >> SLOT_BITS)) {
            return slot_index;
        }
        let mut entries = self.spare_entries.pop().unwrap_or_default();
        if entries.capacity() > MIN_CAPACITY && deadline.saturating_sub(self.expired_until) > NEAR_DURATION {
            entries = Slab::new();
        }
        let slot_index = self.slots.insert(Slot { entries, min_deadline: deadline }) as u32;
        self.slot_indices.insert(deadline >> SLOT_BITS, slot_index);
        slot_index
    }

    /// Removes the entry for `key`, which must exist, and returns its item.
    pub(crate) fn remove(&mut self, key: DeadlineKey) -> T {
        let entries = &mut self.slots[key.slot_index as usize].entries;
        let entry = entries.remove(key.entry_index as usize);
        if entries.is_empty() {
            self.remove_empty_slot(key.slot_index);
        }
        entry.item
    }

    fn remove_empty_slot(&mut self, slot_index: u32) {
        let Slot { mut entries, min_deadline } = self.slots.remove(slot_index as usize);
        self.slot_indices.remove(&(min_deadline >> SLOT_BITS));
        if self.spare_entries.len() < MAX_SPARE_COUNT && entries.capacity() <= MAX_SPARE_CAPACITY {
            entries.clear();
            self.spare_entries.push(entries);
        }
        if self.slots.is_empty() && self.slots.capacity() > MAX_SPARE_CAPACITY {
            self.slots = Slab::new();
        }
    }

    /// Removes every entry whose deadline is at or before `now`, and passes its item to `handle_expired`.
    #[inline]
    pub(crate) fn take_expired(&mut self, now: Nanos, mut handle_expired: impl FnMut(T)) {
        self.expired_until = self.expired_until.max(now);
        while let Some((&slot_number, &slot_index)) = self.slot_indices.first_key_value() {
            let slot = &mut self.slots[slot_index as usize];
            if slot.min_deadline > now {
                return;
            }
            if slot_number < now >> SLOT_BITS {
                slot.entries.drain().for_each(|entry| handle_expired(entry.item));
            } else {
                slot.take_expired(now, &mut handle_expired);
            }
            if slot.entries.is_empty() {
                self.remove_empty_slot(slot_index);
            }
        }
    }

    /// Removes every entry, and passes its item to `handle_item`.
    pub(crate) fn take_all(&mut self, handle_item: impl FnMut(T)) {
        let expired_until = self.expired_until;
        self.take_expired(NEVER, handle_item);
        self.expired_until = expired_until;
    }

    /// Returns a lower bound on the earliest deadline, or [`NEVER`] if the queue is empty.
    pub(crate) fn next_deadline(&self) -> Nanos {
        let first_slot = self.slot_indices.first_key_value();
        first_slot.map_or(NEVER, |(_, &slot_index)| self.slots[slot_index as usize].min_deadline)
    }
}

impl<T> Slot<T> {
    /// Removes the entries whose deadline is at or before `now`. If any remain, `min_deadline` becomes exact.
    #[inline]
    fn take_expired(&mut self, now: Nanos, mut handle_expired: impl FnMut(T)) {
        let mut min_remaining_deadline = NEVER;
        let mut unvisited_count = self.entries.len();
        let mut index = 0;
        while unvisited_count > 0 {
            if let Some(&DeadlineEntry { deadline, .. }) = self.entries.get(index) {
                unvisited_count -= 1;
                if deadline <= now {
                    handle_expired(self.entries.remove(index).item);
                } else {
                    min_remaining_deadline = min_remaining_deadline.min(deadline);
                }
            }
            index += 1;
        }
        if !self.entries.is_empty() {
            self.min_deadline = min_remaining_deadline;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct ModelEntry {
        deadline: Nanos,
        item: u32,
        key: DeadlineKey,
    }

    #[test]
    fn entry_expires_at_deadline_unless_removed() {
        let mut queue = DeadlineQueue::default();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut now = 0;
        let mut model: Vec<ModelEntry> = Vec::new();
        for item in 0..20_000 {
            let deadline = (now + (rng.u64(..1 << 40) >> rng.u32(..40))).saturating_sub(rng.u64(..3));
            let key = queue.insert(item, deadline);
            model.push(ModelEntry { deadline, item, key });
            if rng.u8(..3) == 0 {
                let removed = model.swap_remove(rng.usize(..model.len()));
                assert_eq!(queue.remove(removed.key), removed.item);
            }
            assert!(model.iter().all(|entry| queue.next_deadline() <= entry.deadline));

            now += rng.u64(..1 << 34) >> rng.u32(..34);
            let mut expired_items = Vec::new();
            queue.take_expired(now, |item| expired_items.push(item));
            let mut expected_items =
                Vec::from_iter(model.iter().filter(|entry| entry.deadline <= now).map(|entry| entry.item));
            model.retain(|entry| entry.deadline > now);
            expired_items.sort_unstable();
            expected_items.sort_unstable();
            assert_eq!(expired_items, expected_items);
            assert!(queue.next_deadline() > now);
            assert_eq!(queue.is_empty(), model.is_empty());
        }
    }
}
