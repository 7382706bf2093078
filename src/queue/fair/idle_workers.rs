//! The wakers of the workers that are waiting for an item.

use std::task::Waker;

use slab::Slab;

struct IdleWorker {
    slot_index: usize,
    waker: Waker,
}

#[derive(Default)]
pub(super) struct IdleWorkers {
    /// One slot per waiting worker, with its index in `stack`. That is `None` from when the worker is woken until it
    /// polls again.
    slots: Slab<Option<usize>>,
    /// The workers that have not been woken. The latest is woken first, since it is the most likely to be responsive.
    stack: Vec<IdleWorker>,
    has_ever_waited: bool,
}

impl IdleWorkers {
    /// Returns the number of waiting workers that have not been woken.
    #[inline]
    pub(super) fn idle_count(&self) -> usize {
        self.stack.len()
    }

    /// Returns `true` if any worker has ever waited.
    pub(super) fn has_ever_waited(&self) -> bool {
        self.has_ever_waited
    }

    /// Stores a worker's `waker`. If `slot_index` is `None`, it is set to a new slot.
    #[inline]
    pub(super) fn register_waker(&mut self, slot_index: &mut Option<usize>, waker: &Waker) {
        self.has_ever_waited = true;
        let slot_index = *slot_index.get_or_insert_with(|| self.slots.insert(None));
        match self.slots[slot_index] {
            Some(stack_index) => self.stack[stack_index].waker.clone_from(waker),
            None => {
                self.slots[slot_index] = Some(self.stack.len());
                self.stack.push(IdleWorker { slot_index, waker: waker.clone() });
            }
        }
    }

    /// Frees a worker's slot, if it has one, and sets `slot_index` to `None`.
    #[inline]
    pub(super) fn free_slot(&mut self, slot_index: &mut Option<usize>) {
        let Some(stack_index) = slot_index.take().and_then(|index| self.slots.remove(index)) else { return };
        self.stack.swap_remove(stack_index);
        if let Some(moved_worker) = self.stack.get(stack_index) {
            self.slots[moved_worker.slot_index] = Some(stack_index);
        }
    }

    /// Removes the idle worker that is next to be woken, and returns its waker.
    #[inline]
    pub(super) fn pop_waker(&mut self) -> Option<Waker> {
        let IdleWorker { slot_index, waker } = self.stack.pop()?;
        self.slots[slot_index] = None;
        Some(waker)
    }
}
