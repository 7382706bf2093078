//! Decides which caller receives the tokens of a tree of limiters, and when.
//!
//! The scheduler has no clock, lock or timer. It receives the current time as an argument, and returns the
//! wakers to wake and the next timer deadline. It updates the statistics, but no decision depends on them.
//!
//! Each layer uses only the layers listed before it:
//!
//! | Layer | Job |
//! |---|---|
//! | [`tree`] | the limiters, and debiting a *path*: a node together with its ancestors |
//! | [`fairness`] | the order of service: start-time fair queueing, priorities and guarantees |
//! | [`wait`] | waiters, and the offers that hold tokens for them between a wake and a poll |
//! | [`Scheduler`] | the operations that a limiter calls under its lock, most of them through [`Promoted`] |
//!
//! ARCHITECTURE.md follows one wait through these layers.

mod acquire;
mod debit;
mod denial;
mod fairness;
mod id_slab;
mod ids;
mod paged_slab;
mod quantum;
mod reconfigure;
mod request;
mod settle;
mod state;
mod steady_state;
#[cfg(test)]
mod tests;
mod tree;
mod view;
mod wait;
mod wall_clock_sync;

pub(crate) use self::acquire::ExtendedOfferAction;
pub(crate) use self::debit::Debit;
pub(crate) use self::denial::AcquireMode;
pub(crate) use self::fairness::{ShareEntry, ShareQueue};
pub(crate) use self::request::{Batching, TokenRequest, resolve_range};
pub(crate) use self::state::Scheduler;
pub(crate) use self::steady_state::{CallerPoll, SteadyPoll};
pub(crate) use self::tree::{Node, NodeId, PathSegment};
pub(crate) use self::view::Promoted;
pub(crate) use self::wait::{WaiterHandle, WaiterKind};
