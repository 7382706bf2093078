//! Tests on real threads and the real clock, with the fast paths enabled.
//!
//! They assert only what also holds on a slow or stalled machine.
#![cfg(test)]

mod blocking;
mod fast_paths;
mod keys;
mod memory;
mod threads;
mod timers;
