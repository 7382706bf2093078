//! Wakers that are collected under a lock and woken after its release.
//!
//! A waker runs arbitrary code, which may take the same lock.

use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::task::Waker;

use smallvec::SmallVec;

use crate::prefetch::{PREFETCH_DISTANCE, WakeOrder, prefetch_task_header};

thread_local! {
    /// The number of live [`DeferredWakes`] guards on this thread.
    static DEFERRAL_DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Avoids accessing `DEFERRED_WAKERS`, which is slower because it has a destructor.
    static HAS_DEFERRED_WAKERS: Cell<bool> = const { Cell::new(false) };
    static DEFERRED_WAKERS: RefCell<Vec<Waker>> = const { RefCell::new(Vec::new()) };
}

/// Wakes its wakers when it is dropped, so it must be dropped after the lock's guard.
///
/// Up to `N` wakers are stored without an allocation.
#[derive(Debug, Default)]
pub(crate) struct WakeList<const N: usize = 1>(SmallVec<[Waker; N]>);

impl<const N: usize> WakeList<N> {
    #[inline]
    pub(crate) fn push(&mut self, waker: Waker) {
        self.0.push(waker);
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Wakes the wakers even if a [`DeferredWakes`] guard is live.
    ///
    /// It is for the owner of that guard, after it has released its lock.
    #[inline]
    pub(crate) fn wake_without_deferral(mut self) {
        self.0.drain(..).for_each(Waker::wake);
    }

    #[inline(never)]
    fn wake_all(&mut self) {
        let mut wakers = std::mem::take(&mut self.0).into_iter();
        let mut wake_order = WakeOrder::default();
        wake_or_defer(std::iter::from_fn(|| {
            if let Some(later_waker) = wakers.as_slice().get(PREFETCH_DISTANCE) {
                prefetch_task_header(later_waker);
            }
            wakers.next().inspect(|waker| wake_order.push_task(waker))
        }));
    }
}

impl<const N: usize> Extend<Waker> for WakeList<N> {
    #[inline]
    fn extend<I: IntoIterator<Item = Waker>>(&mut self, wakers: I) {
        self.0.extend(wakers);
    }
}

impl<const N: usize> Drop for WakeList<N> {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_empty() {
            self.wake_all();
        }
    }
}

/// Defers the wakes of every [`WakeList`] on this thread until this guard is dropped.
///
/// It belongs beside an outer lock, such as a shard's, under which the thread calls a limiter.
pub(crate) struct DeferredWakes(PhantomData<*const ()>);

impl DeferredWakes {
    #[inline]
    pub(crate) fn new() -> Self {
        DEFERRAL_DEPTH.set(DEFERRAL_DEPTH.get() + 1);
        Self(PhantomData)
    }
}

impl Drop for DeferredWakes {
    #[inline]
    fn drop(&mut self) {
        DEFERRAL_DEPTH.set(DEFERRAL_DEPTH.get() - 1);
        if HAS_DEFERRED_WAKERS.get() {
            HAS_DEFERRED_WAKERS.set(false);
            wake_or_defer(DEFERRED_WAKERS.take().into_iter());
        }
    }
}

#[inline]
fn wake_or_defer(mut wakers: impl Iterator<Item = Waker>) {
    if DEFERRAL_DEPTH.get() > 0 {
        // `try_with` fails on a thread that is exiting, which then wakes immediately.
        let stored = DEFERRED_WAKERS.try_with(|deferred| deferred.borrow_mut().extend(&mut wakers));
        if stored.is_ok() {
            HAS_DEFERRED_WAKERS.set(true);
        }
    }
    wakers.for_each(Waker::wake);
}
