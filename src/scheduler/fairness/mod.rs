//! The order in which flows are served: start-time fair queueing, strict priorities and guarantees.
//!
//! This layer has no waiters and no offers. The layer above stores its own state for each class and each flow
//! in the type parameters of [`Hierarchy`].

mod guarantee;
mod hierarchy;
mod sfq;
mod share_queue;
mod sorted_deque;

pub(super) use self::hierarchy::{Class, ClassObserver, Hierarchy, MAX_WAKE_DELAY, Member, ROOT_CLASS};
pub(crate) use self::share_queue::{ShareEntry, ShareQueue};
