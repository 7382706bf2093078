//! The FIFO queue of each key, the table of those queues, and their occupancy.

use std::borrow::Borrow;
use std::collections::{BTreeSet, VecDeque};
use std::hash::Hash;
use std::num::NonZeroU32;

use ahash::RandomState;
use hashbrown::HashTable;
use slab::Slab;

use super::key_requester::KeyRequester;
use super::waiting_senders::PermitCandidate;
use crate::policy::Share;
use crate::queue::options::{Occupancy, QueueOptions};
use crate::scheduler::{ShareEntry, ShareQueue};
use crate::time::{NEVER, Nanos};

/// The number of slab slots that [`KeyQueues::find_large_queue`] samples, in addition to its previous result.
const SAMPLE_SIZE: usize = 8;

/// The maximum capacity, in key queues, that an empty table retains.
const MAX_IDLE_CAPACITY: usize = 16_384;

/// The number of empty key queues that are retained for reuse. Creating and removing one is a third of an item's cost.
const MAX_CACHED_QUEUES: usize = 256;

/// The maximum capacity, in items, of a key queue that is retained for reuse.
const MAX_CACHED_BUFFER_CAPACITY: usize = 8;

/// The maximum number of pooled one-item buffers. A key queue that never has a backlog is created and removed for
/// each item, and the pool saves its allocation.
const MAX_POOLED_BUFFERS: usize = 256;

pub(super) struct QueuedItem<T> {
    pub(super) item: T,
    pub(super) cost: u64,
    pub(super) enqueued_at: Nanos,
}

pub(super) struct KeyQueue<K, T> {
    pub(super) key: K,
    hash: u32,
    pub(super) items: VecDeque<QueuedItem<T>>,
    /// The occupancy of `items` and of this key's send permits.
    pub(super) occupancy: Occupancy,
    /// The number of waiting calls to `send` and `wait_for_capacity`. The key queue is not removed while it is nonzero.
    pub(super) sender_count: u32,
    /// The number of live `Permit`s. The key queue is not removed while it is nonzero.
    pub(super) in_flight_count: u32,
    /// A copy of this key queue's entry in `WaitingSenders::candidates`, if it has one.
    pub(super) permit_candidate: Option<Box<PermitCandidate>>,
    pub(super) share_entry: ShareEntry,
    /// Created the first time that the key queue has to use its key's limiter to wait for tokens.
    pub(super) requester: Option<Box<KeyRequester>>,
    /// Whether its index is in `KeyQueues::retained_indices`.
    is_retained: bool,
    /// Whether its index is in `KeyQueues::cached_indices`.
    is_cached: bool,
}

impl<K, T> KeyQueue<K, T> {
    /// Returns `true` if retaining this key queue while it is empty keeps no limiter, guarantee or large buffer.
    #[inline]
    fn is_cacheable(&self) -> bool {
        self.requester.is_none()
            && self.share_entry.has_default_share()
            && self.items.capacity() <= MAX_CACHED_BUFFER_CAPACITY
    }
}

/// The position of a key queue in the order of expiry.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct FrontItem {
    enqueued_at: Nanos,
    queue_index: usize,
}

/// The earliest time at which an item's age exceeds `max_age`, and the key queue that has this item at its front.
pub(super) struct ItemExpiry {
    pub(super) deadline: Nanos,
    pub(super) queue_index: usize,
}

/// Repeats `hash` in both halves of a `u64`, since `HashTable` uses both the lowest and the highest bits.
#[inline]
fn widen_hash(hash: u32) -> u64 {
    u64::from(hash) << 32 | u64::from(hash)
}

pub(super) struct KeyQueues<K, T> {
    pub(super) slab: Slab<KeyQueue<K, T>>,
    index_by_key: HashTable<usize>,
    hasher: RandomState,
    /// The dispatch order of the *scheduled* key queues, which are those that may have an item, its tokens and a permit.
    pub(super) share_queue: ShareQueue,
    /// The occupancy of all items and send permits.
    pub(super) occupancy: Occupancy,
    /// The number of queued items, excluding send permits.
    pub(super) item_count: usize,
    /// The cost of the queued items, excluding send permits.
    pub(super) item_cost: u64,
    max_age: Nanos,
    /// A key queue with this many items in flight is not scheduled.
    pub(super) max_in_flight_count: u32,
    /// The front item of each non-empty key queue. It is maintained only if `max_age` is not [`NEVER`].
    front_items: BTreeSet<FrontItem>,
    /// Key queues that became empty while they were ahead of their shares. If they were removed, each of their items
    /// would create a new key queue, which is dispatched first.
    retained_indices: VecDeque<usize>,
    /// Key queues that are kept for reuse, oldest first. They may have items again.
    cached_indices: VecDeque<usize>,
    /// The previous result of [`find_large_queue`](Self::find_large_queue).
    large_queue_index: usize,
    /// The slab index at which its next sample starts.
    sample_cursor: usize,
    buffer_pool: Vec<VecDeque<QueuedItem<T>>>,
}

impl<K: Hash + Eq, T> KeyQueues<K, T> {
    pub(super) fn new(options: &QueueOptions) -> Self {
        let generate_seed =
            |input: u8| std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), input);
        Self {
            slab: Slab::new(),
            index_by_key: HashTable::new(),
            hasher: RandomState::with_seeds(
                generate_seed(0),
                generate_seed(1),
                generate_seed(2),
                generate_seed(3),
            ),
            share_queue: ShareQueue::new(),
            occupancy: Occupancy::default(),
            item_count: 0,
            item_cost: 0,
            max_age: options.max_age,
            max_in_flight_count: options.max_in_flight_per_key.map_or(u32::MAX, NonZeroU32::get),
            front_items: BTreeSet::new(),
            retained_indices: VecDeque::new(),
            cached_indices: VecDeque::new(),
            large_queue_index: 0,
            sample_cursor: 0,
            buffer_pool: Vec::new(),
        }
    }

    /// Returns the index of the queue for `key`, if there is one.
    pub(super) fn find<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<usize>
    where
        K: Borrow<Q>,
    {
        let hash = widen_hash(self.hasher.hash_one(key) as u32);
        self.index_by_key.find(hash, |&index| self.slab[index].key.borrow() == key).copied()
    }

    /// Returns the index of the queue for `key`, and creates that queue if there is none.
    ///
    /// The caller must then add an item or a sender to it, or call [`remove_if_unused`](Self::remove_if_unused).
    #[inline]
    pub(super) fn find_or_insert(
        &mut self,
        key: K,
        get_share: impl FnOnce(&K) -> Share,
        now: Nanos,
    ) -> usize {
        let hash = self.hasher.hash_one(&key) as u32;
        let slab = &mut self.slab;
        if let Some(&index) = self.index_by_key.find(widen_hash(hash), |&index| slab[index].key == key) {
            return index;
        }
        let items = self.buffer_pool.pop().unwrap_or_default();
        let share_entry = ShareEntry::new(get_share(&key), now);
        let index = slab.insert(KeyQueue {
            key,
            hash,
            items,
            occupancy: Occupancy::default(),
            sender_count: 0,
            in_flight_count: 0,
            permit_candidate: None,
            share_entry,
            requester: None,
            is_retained: false,
            is_cached: false,
        });
        self.index_by_key.insert_unique(widen_hash(hash), index, |&index| widen_hash(slab[index].hash));
        index
    }

    /// Removes the key queue at `index` unless it is still needed or is cached. Call this whenever it may have become empty.
    #[inline]
    pub(super) fn remove_if_unused(&mut self, index: usize, now: Nanos) {
        if self.try_deactivate(index) {
            let queue = &self.slab[index];
            if !(queue.is_cached && queue.is_cacheable()) {
                self.cache_or_remove(index, now);
            }
        }
        if !self.retained_indices.is_empty() || self.item_count == 0 {
            self.recheck_empty_queues(now);
        }
    }

    /// Stops the token wait and the scheduling of an empty key queue. Returns `true` if it also has no senders or permits.
    #[inline]
    fn try_deactivate(&mut self, index: usize) -> bool {
        let Some(queue) = self.slab.get_mut(index).filter(|queue| queue.items.is_empty()) else {
            return false;
        };
        if let Some(requester) = &mut queue.requester {
            requester.cancel_and_refund();
        }
        // A key queue with a waiting sender stays scheduled. Otherwise its share would depend on its capacity when
        // several workers receive at the same time.
        if queue.sender_count > 0 {
            return false;
        }
        self.share_queue.dequeue(&mut queue.share_entry);
        queue.in_flight_count == 0
    }

    /// Adds a deactivated key queue to the cache if it is cacheable, and otherwise removes or retains it.
    fn cache_or_remove(&mut self, index: usize, now: Nanos) {
        let queue = &mut self.slab[index];
        if !queue.is_cacheable() {
            if queue.is_cached {
                queue.is_cached = false;
                self.cached_indices.retain(|&cached_index| cached_index != index);
            }
            return self.remove_or_retain(index, now);
        }
        queue.is_cached = true;
        self.cached_indices.push_back(index);
        if self.cached_indices.len() > MAX_CACHED_QUEUES {
            self.evict_cached_queue(now);
        }
    }

    /// Takes the oldest key queue out of the cache, and removes it if it is unused.
    fn evict_cached_queue(&mut self, now: Nanos) {
        let Some(index) = self.cached_indices.pop_front() else { return };
        self.slab[index].is_cached = false;
        if self.try_deactivate(index) {
            self.remove_or_retain(index, now);
        }
    }

    /// Rechecks two retained key queues, or all if no item is queued. An idle table that is large also empties its cache.
    fn recheck_empty_queues(&mut self, now: Nanos) {
        let is_idle = self.item_count == 0;
        for _ in 0..self.retained_indices.len().min(if is_idle { usize::MAX } else { 2 }) {
            let Some(index) = self.retained_indices.pop_front() else { break };
            self.slab[index].is_retained = false;
            if self.try_deactivate(index) {
                self.remove_or_retain(index, now);
            }
        }
        while is_idle && self.slab.capacity() > MAX_IDLE_CAPACITY && !self.cached_indices.is_empty() {
            self.evict_cached_queue(now);
        }
    }

    /// Removes a deactivated key queue, unless it is in the cache or is ahead of its share.
    fn remove_or_retain(&mut self, index: usize, now: Nanos) {
        let queue = &mut self.slab[index];
        if queue.is_retained || queue.is_cached {
            return;
        }
        if self.item_count > 0 && self.share_queue.is_ahead(&queue.share_entry, now) {
            queue.is_retained = true;
            self.retained_indices.push_back(index);
            return;
        }

        self.share_queue.remove_member(index, &mut queue.share_entry);
        if let Ok(entry) = self.index_by_key.find_entry(widen_hash(queue.hash), |&other| other == index) {
            entry.remove();
        }
        let buffer = self.slab.remove(index).items;
        if buffer.capacity() == 1 && self.buffer_pool.len() < MAX_POOLED_BUFFERS {
            self.buffer_pool.push(buffer);
        }
        if self.slab.is_empty() && self.slab.capacity() > MAX_IDLE_CAPACITY {
            self.slab = Slab::new();
            self.index_by_key = HashTable::new();
        }
    }

    /// Adds one item of `cost` to the total occupancy and to that of the key queue at `index`.
    #[inline]
    pub(super) fn claim_capacity(&mut self, index: usize, cost: u64) {
        self.occupancy += Occupancy::from_item_cost(cost);
        self.slab[index].occupancy += Occupancy::from_item_cost(cost);
    }

    /// Reverses [`claim_capacity`](Self::claim_capacity).
    #[inline]
    pub(super) fn release_capacity(&mut self, index: usize, cost: u64) {
        self.occupancy -= Occupancy::from_item_cost(cost);
        self.slab[index].occupancy -= Occupancy::from_item_cost(cost);
    }

    /// Appends an item whose capacity has already been claimed.
    ///
    /// Returns `true` if the key queue was empty and has a free permit, in which case it is now scheduled.
    #[inline]
    pub(super) fn push_back(&mut self, index: usize, queued: QueuedItem<T>) -> bool {
        let queue = &mut self.slab[index];
        let was_empty = queue.items.is_empty();
        if was_empty {
            queue.items.reserve_exact(1);
            if self.max_age != NEVER {
                self.front_items.insert(FrontItem { enqueued_at: queued.enqueued_at, queue_index: index });
            }
        }
        let should_schedule = was_empty && queue.in_flight_count < self.max_in_flight_count;
        if should_schedule {
            self.share_queue.enqueue(index, &mut queue.share_entry, false);
        }
        self.item_count += 1;
        self.item_cost += queued.cost;
        queue.items.push_back(queued);
        should_schedule
    }

    /// Removes the oldest item of a key queue, and releases its capacity.
    ///
    /// The caller must then add an item to that key queue, or call [`remove_if_unused`](Self::remove_if_unused).
    #[inline]
    pub(super) fn pop_front(&mut self, index: usize) -> Option<T> {
        let queue = &mut self.slab[index];
        let QueuedItem { item, cost, enqueued_at } = queue.items.pop_front()?;
        if self.max_age != NEVER {
            self.front_items.remove(&FrontItem { enqueued_at, queue_index: index });
            if let Some(next) = queue.items.front() {
                self.front_items.insert(FrontItem { enqueued_at: next.enqueued_at, queue_index: index });
            }
        }
        self.item_count -= 1;
        self.item_cost -= cost;
        self.release_capacity(index, cost);
        Some(item)
    }

    /// Schedules a key queue again after a wait. Returns `false` if it is empty, has no free permit or no longer exists.
    #[inline]
    pub(super) fn try_reschedule(&mut self, index: usize) -> bool {
        match self.slab.get_mut(index) {
            Some(queue) if !queue.items.is_empty() && queue.in_flight_count < self.max_in_flight_count => {
                self.share_queue.enqueue(index, &mut queue.share_entry, true);
                true
            }
            _ => false,
        }
    }

    /// Returns the index of a non-empty key queue that is approximately the largest according to `measure_size`.
    ///
    /// It compares a sample, the previous result and `sender_queue_index`, so the result is at least as large as the last.
    pub(super) fn find_large_queue(
        &mut self,
        sender_queue_index: usize,
        measure_size: fn(Occupancy) -> u64,
    ) -> usize {
        let sample_start = self.sample_cursor;
        let slot_count = self.slab.capacity();
        self.sample_cursor = (sample_start + SAMPLE_SIZE) % slot_count;
        let has_items = |index: &usize| self.slab.get(*index).is_some_and(|queue| !queue.items.is_empty());
        self.large_queue_index = (sample_start..sample_start + SAMPLE_SIZE)
            .map(|index| index % slot_count)
            .chain([self.large_queue_index, sender_queue_index])
            .filter(has_items)
            .max_by_key(|&index| measure_size(self.slab[index].occupancy))
            .or_else(|| self.slab.iter().map(|(index, _)| index).find(has_items))
            .unwrap_or(sender_queue_index);
        self.large_queue_index
    }
}

impl<K, T> KeyQueues<K, T> {
    #[inline]
    pub(super) fn next_expiry(&self) -> Option<ItemExpiry> {
        let &FrontItem { enqueued_at, queue_index } = self.front_items.first()?;
        Some(ItemExpiry { deadline: enqueued_at.saturating_add(self.max_age).saturating_add(1), queue_index })
    }

    /// Returns `true` if any key queue is scheduled.
    #[inline]
    pub(super) fn has_scheduled_queue(&self) -> bool {
        self.share_queue.first().is_some()
    }
}
