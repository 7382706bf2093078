//! The record of a leaf's sleeper. This layer only stores it: see `wait::sleeper`.

use crate::deadline_queue::DeadlineKey;
use crate::scheduler::ids::WaiterId;
use crate::scheduler::request::TokenRequest;
use crate::time::Nanos;

#[derive(Clone, Copy, Debug)]
pub(crate) enum SleeperSlot {
    Vacant,
    Sleeping(Sleeper),
    /// The sleeper has become this waiter of the dispatcher, and its caller's handle has not been updated yet.
    Promoted(WaiterId),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Sleeper {
    pub(crate) request: TokenRequest,
    pub(crate) started_at: Nanos,
    pub(crate) wake_at: Nanos,
    /// Its entry in the queue of wake times. It is stale once the sleeper has been woken.
    pub(crate) key: DeadlineKey,
    /// Whether it is an adapter, and not a direct acquire.
    pub(crate) is_adapter: bool,
}
