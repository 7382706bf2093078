//! The fair queue: one FIFO *key queue* per key, all behind one lock.
//!
//! Key queues that may have tokens are ordered by a `ShareQueue`, which decides between keys when workers are the
//! bottleneck. A key queue that is found to be exhausted leaves that order and waits on its key's limiter as a flow, so
//! the limiter decides when tokens are the bottleneck. Its waker schedules it again.
//!
//! A key queue whose permits are all in flight is in neither order, and dropping a permit schedules it again.
//!
//! `state` holds the data. `send`, `admission`, `capacity_wait`, `recv`, `expiry` and `wakeups` implement the operations
//! on it, and `shared` runs them under the lock for the public `sender`, `receiver` and `permit`.

mod admission;
mod capacity_wait;
mod capacity_waiters;
mod expiry;
mod handles;
mod idle_workers;
mod key_queue;
mod key_requester;
mod overtakers;
mod permit;
mod receiver;
mod recv;
mod send;
mod sender;
mod shared;
mod state;
mod threshold;
mod timer;
mod waiting_senders;
mod wakeups;

pub(crate) use self::handles::{create_queue, create_queue_with_permits};
pub use self::permit::{Permit, PermitReceiver};
pub use self::receiver::FairReceiver;
pub use self::sender::FairSender;
// This is loom's version of `sys` when the loom models compile this module.
use super::sys;
