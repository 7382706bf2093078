//! `Keyed`: per-key limits and key eviction.

mod key_eviction;
mod keys;
