//! The interface to the operating system and the runtime: clocks, timers, locks, atomics and threads.
//!
//! The loom models compile the limiter against their own version of this module, `tests::loom::sys`.

mod backoff;
pub(crate) mod cache_padded;
mod clock;
mod lock;
mod park;
pub(crate) mod timer;
mod wake_list;
#[cfg(feature = "test-util")]
mod wall_clock_override;

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64};
pub(crate) use std::sync::{Mutex, MutexGuard};
pub(crate) use std::thread;

pub(crate) use thread_local::ThreadLocal;
pub(crate) use tokio::runtime::Id as RuntimeId;

pub(crate) use self::backoff::spin_wait;
pub(crate) use self::cache_padded::CachePadded;
#[cfg(feature = "tower")]
pub(crate) use self::clock::ClockReading;
#[cfg(any(feature = "calendar", feature = "redis", feature = "tower"))]
pub(crate) use self::clock::wall_clock;
pub(crate) use self::clock::{Clock, HAS_PAUSABLE_CLOCK, current_runtime_id};
#[cfg(test)]
pub(crate) use self::lock::LOCK_COUNT;
pub(crate) use self::lock::lock;
pub(crate) use self::timer::{
    DeferredWaker, Fired, Timer, TimerDeadline, TimerRegistrations, TimerTarget, get_or_spawn_timer,
};
pub(crate) use self::wake_list::{DeferredWakes, WakeList};
#[cfg(feature = "test-util")]
pub(crate) use self::wall_clock_override::override_wall_clock;
