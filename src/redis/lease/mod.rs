//! Leases: a local limiter that is capped at its instance's share of a limit.
//!
//! `task` renews the share periodically. It requests what `demand` estimates, renew.lua divides the limit among the
//! instances, and `state` derives from the replies what the instance may use at any time. `tests` has a model of
//! renew.lua, and runs it with `state` under simulated faults.

mod demand;
mod script;
mod state;
mod task;
#[cfg(test)]
mod tests;

pub(super) use self::task::start_lease;
