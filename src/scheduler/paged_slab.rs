//! A slab that is divided into pages, so that a long-lived item keeps only its own page allocated.

use slab::Slab;

/// The number of items in a page. A page of limiters is about 40 kB.
pub(super) const DEFAULT_PAGE_CAPACITY: usize = 128;

/// An item's index is its page number times `PAGE_CAPACITY`, plus its index within the page.
#[derive(Debug)]
pub(super) struct PagedSlab<T, const PAGE_CAPACITY: usize = DEFAULT_PAGE_CAPACITY> {
    /// Page 0. It is stored inline, because most slabs need no other page.
    first_page: Slab<T>,
    /// Pages 1 and above. An empty page has no allocation.
    extra_pages: Vec<Slab<T>>,
    /// The indices in `extra_pages` of the pages that are not full.
    non_full_pages: Vec<usize>,
    len: usize,
}

impl<T, const PAGE_CAPACITY: usize> Default for PagedSlab<T, PAGE_CAPACITY> {
    fn default() -> Self {
        Self { first_page: Slab::new(), extra_pages: Vec::new(), non_full_pages: Vec::new(), len: 0 }
    }
}

impl<T, const PAGE_CAPACITY: usize> PagedSlab<T, PAGE_CAPACITY> {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn insert(&mut self, item: T) -> usize {
        self.len += 1;
        if self.first_page.len() < PAGE_CAPACITY {
            return self.first_page.insert(item);
        }
        let page_index = self.non_full_pages.pop().unwrap_or_else(|| {
            self.extra_pages.push(Slab::new());
            self.extra_pages.len() - 1
        });
        let index_in_page = self.extra_pages[page_index].insert(item);
        if self.extra_pages[page_index].len() < PAGE_CAPACITY {
            self.non_full_pages.push(page_index);
        }
        (page_index + 1) * PAGE_CAPACITY + index_in_page
    }

    /// Removes the item at `index`, and frees its page if that is an extra page and is now empty.
    #[inline(always)]
    pub(super) fn remove(&mut self, index: usize) -> T {
        self.len -= 1;
        let Some(page_index) = (index / PAGE_CAPACITY).checked_sub(1) else {
            return self.first_page.remove(index);
        };
        let item = self.extra_pages[page_index].remove(index % PAGE_CAPACITY);
        match self.extra_pages[page_index].len() {
            0 if self.len == self.first_page.len() => {
                self.extra_pages = Vec::new();
                self.non_full_pages = Vec::new();
            }
            0 => self.extra_pages[page_index] = Slab::new(),
            page_len if page_len == PAGE_CAPACITY - 1 => self.non_full_pages.push(page_index),
            _ => {}
        }
        item
    }

    #[inline(always)]
    pub(super) fn get(&self, index: usize) -> Option<&T> {
        match index / PAGE_CAPACITY {
            0 => self.first_page.get(index),
            page_number => self.extra_pages.get(page_number - 1)?.get(index % PAGE_CAPACITY),
        }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        match index / PAGE_CAPACITY {
            0 => self.first_page.get_mut(index),
            page_number => self.extra_pages.get_mut(page_number - 1)?.get_mut(index % PAGE_CAPACITY),
        }
    }

    /// Borrows two items. The indices must differ.
    #[inline]
    pub(super) fn get2_mut(&mut self, first_index: usize, second_index: usize) -> Option<(&mut T, &mut T)> {
        let low_index = first_index.min(second_index);
        let high_index = first_index.max(second_index);
        let (lower_pages, upper_pages) = match high_index / PAGE_CAPACITY {
            0 => return self.first_page.get2_mut(first_index, second_index),
            page_number if page_number == low_index / PAGE_CAPACITY => {
                let page = &mut self.extra_pages[page_number - 1];
                return page.get2_mut(first_index % PAGE_CAPACITY, second_index % PAGE_CAPACITY);
            }
            page_number => self.extra_pages.split_at_mut(page_number - 1),
        };
        let low_page = if low_index < PAGE_CAPACITY {
            &mut self.first_page
        } else {
            &mut lower_pages[low_index / PAGE_CAPACITY - 1]
        };
        let low_item = low_page.get_mut(low_index % PAGE_CAPACITY)?;
        let high_item = upper_pages[0].get_mut(high_index % PAGE_CAPACITY)?;
        Some(if first_index < second_index { (low_item, high_item) } else { (high_item, low_item) })
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        std::iter::once(&mut self.first_page).chain(&mut self.extra_pages).flatten().map(|(_, item)| item)
    }
}

#[cfg(test)]
mod tests {
    use super::PagedSlab;

    #[test]
    fn indices_stay_valid_while_pages_are_allocated_and_freed() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut slab = PagedSlab::<_>::default();
        let mut model = Vec::new();
        for step in 0..100_000 {
            // The slab alternately grows and shrinks, for 2,000 steps each.
            let inserts_in_ten = [8, 2][step / 2_000 % 2];
            if rng.u8(..10) < inserts_in_ten || model.len() < 2 {
                model.push((slab.insert(step), step));
            } else {
                let (index, item) = model.swap_remove(rng.usize(..model.len()));
                assert_eq!(slab.remove(index), item);
                assert_eq!(slab.get(index), None);
            }
            let (first_index, mut first_item) = model[rng.usize(..model.len())];
            let (second_index, mut second_item) = model[rng.usize(..model.len())];
            assert_eq!(slab.get_mut(first_index), Some(&mut first_item));
            if first_index != second_index {
                assert_eq!(
                    slab.get2_mut(first_index, second_index),
                    Some((&mut first_item, &mut second_item))
                );
            }
        }
        assert_eq!(slab.iter_mut().count(), model.len());
    }
}
