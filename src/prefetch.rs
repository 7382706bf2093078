//! Hints that start loading memory into the CPU's cache.
//!
//! A task that has slept for tens of milliseconds is no longer cached, and neither is its limiter. Waking and polling it
//! then misses the cache several times in sequence, which costs more than all its instructions.
//!
//! Prefetching a whole batch while it is woken would only stall the waking thread, and would fill the wrong cache if
//! another worker steals the tasks. So the waking thread records their order, and each task prefetches its successor.
//!
//! Safe code has no equivalent: a task's memory is known only by the address in its waker.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::Waker;

const CACHE_LINE_SIZE: usize = 64;

/// Covers the header of a Tokio task, and the start of its future.
const TASK_PREFIX_SIZE: usize = 8 * CACHE_LINE_SIZE;

/// While one task of a batch is woken, the header of the task that is this many positions later is prefetched.
pub(crate) const PREFETCH_DISTANCE: usize = 6;

const SUCCESSOR_INDEX_BITS: u32 = 12;

/// For the hash of each address in a [`WakeOrder`], the next address. Zero if there has been none.
///
/// It is shared by all runtimes and has no collision handling, because a wrong or stale entry only wastes a prefetch.
static SUCCESSORS: [AtomicUsize; 1 << SUCCESSOR_INDEX_BITS] =
    [const { AtomicUsize::new(0) }; 1 << SUCCESSOR_INDEX_BITS];

#[inline(always)]
fn get_successor_entry(address: usize) -> &'static AtomicUsize {
    const FIBONACCI_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;
    let hash = (address as u64).wrapping_mul(FIBONACCI_MULTIPLIER);
    &SUCCESSORS[(hash >> (u64::BITS - SUCCESSOR_INDEX_BITS)) as usize]
}

/// Records the addresses of the tasks of one batch, or of their limiters, for [`prefetch_successor`].
#[derive(Default)]
pub(crate) struct WakeOrder {
    last_address: Option<usize>,
}

impl WakeOrder {
    #[inline(always)]
    pub(crate) fn push_task(&mut self, waker: &Waker) {
        self.push(waker.data().addr());
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, address: usize) {
        if let Some(last_address) = self.last_address.replace(address) {
            get_successor_entry(last_address).store(address, Relaxed);
        }
    }
}

/// Prefetches `byte_count` bytes from the address that followed `address` in its latest [`WakeOrder`].
#[inline(always)]
pub(crate) fn prefetch_successor(address: usize, byte_count: usize) {
    let successor_address = get_successor_entry(address).load(Relaxed);
    if successor_address != 0 {
        prefetch_bytes(successor_address, byte_count);
    }
}

/// Prefetches the task that was woken after the one of `waker`.
#[inline(always)]
pub(crate) fn prefetch_next_task(waker: &Waker) {
    prefetch_successor(waker.data().addr(), TASK_PREFIX_SIZE);
}

/// Prefetches the part of a task that waking it accesses.
#[inline(always)]
pub(crate) fn prefetch_task_header(waker: &Waker) {
    prefetch_line(waker.data().addr());
}

/// Prefetches `byte_count` bytes from `address`, which need not be valid.
#[inline(always)]
fn prefetch_bytes(address: usize, byte_count: usize) {
    for line_index in 0..byte_count.div_ceil(CACHE_LINE_SIZE) {
        prefetch_line(address.wrapping_add(line_index * CACHE_LINE_SIZE));
    }
    // The range may not start at the start of a line.
    prefetch_line(address.wrapping_add(byte_count - 1));
}

#[cfg(all(target_arch = "x86_64", target_feature = "sse", not(miri)))]
#[allow(unsafe_code, unused_unsafe)]
#[inline(always)]
fn prefetch_line(address: usize) {
    use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
    // SAFETY: the target has SSE. The instruction never faults, and has no observable effect, for any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
}

#[cfg(not(all(target_arch = "x86_64", target_feature = "sse", not(miri))))]
#[inline(always)]
fn prefetch_line(_address: usize) {}
