//! A slab that is indexed by a typed [`Id`].

use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use super::ids::{Id, STALE_ID_MESSAGE};
use super::paged_slab::{DEFAULT_PAGE_CAPACITY, PagedSlab};

/// Stores items of type `T` under ids of type `I`. The id of a removed item is reused.
#[derive(Debug)]
pub(crate) struct IdSlab<I, T, const PAGE_CAPACITY: usize = DEFAULT_PAGE_CAPACITY> {
    items: PagedSlab<T, PAGE_CAPACITY>,
    id_type: PhantomData<I>,
}

impl<I, T, const PAGE_CAPACITY: usize> Default for IdSlab<I, T, PAGE_CAPACITY> {
    fn default() -> Self {
        Self { items: PagedSlab::default(), id_type: PhantomData }
    }
}

impl<const KIND: char, T, const PAGE_CAPACITY: usize> IdSlab<Id<KIND>, T, PAGE_CAPACITY> {
    #[inline]
    pub(super) fn insert(&mut self, item: T) -> Id<KIND> {
        Id::from_index(self.items.insert(item))
    }

    #[inline]
    pub(super) fn remove(&mut self, id: Id<KIND>) -> T {
        self.items.remove(id.index())
    }

    #[inline]
    pub(super) fn get(&self, id: Id<KIND>) -> Option<&T> {
        self.items.get(id.index())
    }

    /// Borrows two items. The ids must differ.
    #[inline]
    pub(super) fn get2_mut(&mut self, first_id: Id<KIND>, second_id: Id<KIND>) -> Option<(&mut T, &mut T)> {
        self.items.get2_mut(first_id.index(), second_id.index())
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        self.items.iter_mut()
    }
}

impl<const KIND: char, T, const PAGE_CAPACITY: usize> Index<Id<KIND>> for IdSlab<Id<KIND>, T, PAGE_CAPACITY> {
    type Output = T;

    #[inline(always)]
    fn index(&self, id: Id<KIND>) -> &T {
        self.items.get(id.index()).expect(STALE_ID_MESSAGE)
    }
}

impl<const KIND: char, T, const PAGE_CAPACITY: usize> IndexMut<Id<KIND>>
    for IdSlab<Id<KIND>, T, PAGE_CAPACITY>
{
    #[inline(always)]
    fn index_mut(&mut self, id: Id<KIND>) -> &mut T {
        self.items.get_mut(id.index()).expect(STALE_ID_MESSAGE)
    }
}
