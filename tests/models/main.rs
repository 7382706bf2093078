//! Long seeded simulations in virtual time. `SEEDS=7..8` selects a range of seeds.

mod fair_queue;
mod random_reconfiguration;
mod saturation;
mod stalled_callers;
mod tree_shares;
mod unresponsive_waiters;
mod usage_patterns;
