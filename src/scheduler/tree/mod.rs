//! The nodes of a tree of limiters, and operations on a *path*: a node together with its ancestors.
//!
//! This layer has no waiters. It stores how many tokens are held at each node, but not for whom.

mod limiter_tree;
mod node;
mod node_id;
mod path_segment;
mod rate_cap;
mod sleeper_slot;
mod sole_caller;
mod wake_time;

pub(super) use self::limiter_tree::{ChildNode, DebitOptions, Tree};
pub(crate) use self::node::Node;
pub(crate) use self::node_id::NodeId;
pub(crate) use self::path_segment::{NodeCosts, PathSegment};
pub(super) use self::rate_cap::{NodeRateCaps, RateCaps};
pub(super) use self::sleeper_slot::{Sleeper, SleeperSlot};
pub(super) use self::sole_caller::SoleDecision;
