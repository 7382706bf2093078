//! The rate-limiting algorithms: they compute a token balance, and the time at which a request can be granted.
//!
//! This layer is pure. Each operation takes the current time as `now`, which must not decrease between calls.
//! It uses no clock, timer, lock or waker.
//!
//! - [`Algorithm`] is the interface of every algorithm in `bucket` and `window`. It keeps the state apart from
//!   the parameters, so that a table of keys stores the parameters once.
//! - [`Meter`] is the balance of one limiter under any policy. It adds debt, slack, initial credit, late refunds
//!   and policy changes to the algorithm.
//! - [`CompactState`] converts between the two.

mod accrual;
mod accumulated;
mod algorithm;
mod arithmetic;
mod bucket;
mod compact_state;
mod debit_record;
mod definition;
mod initial_credit;
mod reconfigure;
mod refund;
mod size_limits;
mod snapshot;
#[cfg(test)]
mod tests;
mod window;

pub(crate) use self::accrual::Accrual;
pub(crate) use self::accumulated::AccumulatedTokens;
pub(crate) use self::algorithm::Algorithm;
pub(crate) use self::bucket::PlainBucket;
pub(crate) use self::bucket::{BucketParams, PackedTat, PackedTatParams, Tat, WrappingTatParams};
pub(crate) use self::compact_state::CompactState;
pub(crate) use self::definition::Meter;
pub(crate) use self::size_limits::SizeLimits;
pub(crate) use self::snapshot::RestoredState;
pub(crate) use self::window::{AnyWindow, WindowContainer, WindowParams, WindowVariant, dispatch_window};
