//! Tests that span several layers and need private items.

mod fast_paths;
mod grant_slot;
mod loom;
mod properties;
mod threads;
mod wait_costs;
