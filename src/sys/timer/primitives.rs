//! The clock, the lock and the runtime identifier on which `shared_timer` and `registration` are built.
//!
//! The loom models compile those two files a second time, with their own version of this module.

pub(super) use std::sync::Mutex;

pub(super) use tokio::runtime::Id as RuntimeId;

pub(super) use crate::sys::clock::Clock;
pub(super) use crate::sys::lock::lock_promptly as lock;
