//! The parts of `shape` that other examples use too.

pub mod flags;
pub mod loopback;
