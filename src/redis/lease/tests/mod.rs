//! Tests of leases: demand estimation, a simulation under faults, and renew.lua against its model.

mod compatibility;
mod demand;
mod faults;
mod ledger_model;
mod restarts;
mod simulation;
mod small_share;
