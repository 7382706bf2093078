//! A hash table with a cursor that cycles through its buckets, for incremental sweeps and sampling.

use std::borrow::Borrow;
use std::hash::Hash;

use ahash::RandomState;
use hashbrown::HashTable;

/// The cursor visits this many adjacent buckets before it jumps. A linear scan would empty one long range while new
/// keys are inserted uniformly, which would overload the rest of the table.
const BLOCK_LENGTH: usize = 64;

/// The buckets that a jump skips: an even number of blocks. Including the visited block, the stride is odd and the
/// table size is a power of two, so each cycle visits every block once.
const JUMP_LENGTH: usize = 0x9e37_79b8_usize.wrapping_mul(BLOCK_LENGTH);

/// A borrowed key with its hash, which is computed once for the shard and for its tables.
pub(super) struct HashedKey<'a, Q: ?Sized> {
    pub(super) key: &'a Q,
    pub(super) hash: u64,
}

pub(super) struct CursorTable<K, V> {
    entries: HashTable<(K, V)>,
    /// The index of the next bucket to visit, modulo the number of buckets.
    cursor: usize,
}

impl<K, V> CursorTable<K, V> {
    pub(super) fn new() -> Self {
        Self { entries: HashTable::new(), cursor: 0 }
    }
}

impl<K: Hash, V> CursorTable<K, V> {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.iter().map(|(_, value)| value)
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.entries.iter_mut().map(|(key, value)| (&*key, value))
    }

    pub(super) fn into_entries(self) -> impl Iterator<Item = (K, V)> {
        self.entries.into_iter()
    }

    #[inline(always)]
    pub(super) fn get_mut<Q: Eq + ?Sized>(&mut self, hashed_key: &HashedKey<'_, Q>) -> Option<&mut V>
    where
        K: Borrow<Q>,
    {
        self.entries
            .find_mut(hashed_key.hash, |(key, _)| key.borrow() == hashed_key.key)
            .map(|(_, value)| value)
    }

    /// Inserts `key`, which must not be in the table.
    #[inline]
    pub(super) fn insert_unique(&mut self, key: K, hash: u64, value: V, hasher: &RandomState) {
        self.entries.insert_unique(hash, (key, value), |(key, _)| hasher.hash_one(key));
    }

    pub(super) fn remove<Q: Eq + ?Sized>(&mut self, hashed_key: &HashedKey<'_, Q>) -> Option<(K, V)>
    where
        K: Borrow<Q>,
    {
        let entry =
            self.entries.find_entry(hashed_key.hash, |(key, _)| key.borrow() == hashed_key.key).ok()?;
        Some(entry.remove().0)
    }

    /// Advances the cursor over `min(N, len)` occupied buckets and returns their indices. The indices are valid
    /// until the table is inserted into or shrunk.
    #[inline]
    pub(super) fn advance_cursor<const N: usize>(&mut self) -> impl Iterator<Item = usize> + use<K, V, N> {
        let target_count = self.len().min(N);
        let index_mask = self.entries.num_buckets() - 1;
        let mut indices = [0; N];
        let mut found_count = 0;
        let mut cursor = self.cursor;
        // Occupancy is unpredictable, so the loop does not branch on it: the index of an empty bucket is overwritten.
        while found_count < target_count {
            indices[found_count] = cursor & index_mask;
            found_count += usize::from(self.entries.get_bucket(cursor & index_mask).is_some());
            let is_end_of_block = cursor % BLOCK_LENGTH == BLOCK_LENGTH - 1;
            cursor = cursor.wrapping_add(if is_end_of_block { 1 + JUMP_LENGTH } else { 1 });
        }
        self.cursor = cursor;
        indices.into_iter().take(target_count)
    }

    /// Returns the value in the bucket at `index`, or `None` if that bucket is empty.
    #[inline]
    pub(super) fn value_mut(&mut self, index: usize) -> Option<&mut V> {
        self.entries.get_bucket_mut(index).map(|(_, value)| value)
    }

    /// Removes the entry in the bucket at `index`. Other indices stay valid.
    #[inline]
    pub(super) fn remove_at(&mut self, index: usize) -> Option<(K, V)> {
        Some(self.entries.get_bucket_entry(index).ok()?.remove().0)
    }

    /// Shrinks the capacity to twice the length if at most 1/8 of the buckets are occupied.
    #[inline]
    pub(super) fn shrink_if_sparse(&mut self, hasher: &RandomState) {
        if self.len() * 8 <= self.entries.num_buckets() {
            self.entries.shrink_to(self.len() * 2, |(key, _)| hasher.hash_one(key));
        }
    }
}
