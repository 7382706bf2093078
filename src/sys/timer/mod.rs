//! Timers that many limiters and queues share: one per runtime, and one per parked thread.
//!
//! A [`TimerTarget`] sets its deadline through its [`TimerRegistrations`]. Each [`Timer`] stores the deadlines in a
//! priority queue, and its driver sleeps until the earliest one and then fires the expired targets.

mod driver;
mod driver_sleep;
mod high_resolution;
pub(crate) mod lag;
mod primitives;
mod registration;
mod shared_timer;

#[cfg(feature = "test-util")]
pub(super) use self::driver::fire_runtime_timer;
pub(crate) use self::driver::get_or_spawn_timer;
pub(crate) use self::registration::{DeferredWaker, TimerRegistrations};
pub(crate) use self::shared_timer::{Fired, Timer, TimerDeadline, TimerTarget};
