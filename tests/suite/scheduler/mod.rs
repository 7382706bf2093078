//! The scheduler: wait order, fairness, limiter trees and reconfiguration.

mod fairness;
mod large_requests;
mod policy_changes;
mod sleepers;
mod stalled_callers;
mod trees;
mod unresponsive_waiters;
mod waiting;
