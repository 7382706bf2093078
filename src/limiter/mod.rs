//! The public calls on a limiter, the guard around its scheduler, and the lock-free fast paths.
//!
//! The loom models compile this directory a second time with their own `sys`. Its files therefore import clocks,
//! locks, atomics and timers through `super::sys`, and it has no `tests` module: see `crate::tests`.

mod acquire;
mod acquire_future;
mod acquire_step;
mod blocking;
mod control;
mod grant;
mod grant_slot;
mod guard;
mod handle;
mod key_limiter;
mod lock_free;
mod multi_acquire;
mod requester;
mod rollback;
mod shared;
mod steady_state;

pub(crate) use self::acquire_step::{AcquireStep, poll_acquire_all};
pub(crate) use self::blocking::BlockingRef;
pub(crate) use self::control::RateCap;
#[cfg(feature = "redis")]
pub(crate) use self::control::WeakLimiter;
#[cfg(feature = "tower")]
pub(crate) use self::control::{BalanceCheckpoint, QuotaStatus};
pub use self::grant::Grant;
pub(crate) use self::grant_slot::{GrantSlot, SettleMode};
pub use self::handle::Limiter;
pub(crate) use self::key_limiter::{CompactedState, RetentionReason};
pub use self::multi_acquire::{acquire_all, acquire_all_within, reserve_all, try_acquire_all};
pub(crate) use self::requester::{LimiterRef, Requester};
#[cfg(any(feature = "redis", feature = "tower"))]
pub(crate) use self::rollback::debit_all_or_none;
use super::sys;
#[cfg(feature = "redis")]
pub(crate) use crate::scheduler::resolve_range;
pub(crate) use crate::scheduler::{AcquireMode, Batching, Debit, TokenRequest, WaiterKind};
