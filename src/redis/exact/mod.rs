//! Exact limits, for which a Lua script decides every call.
//!
//! A call on a handle (`limiter`, `keyed`, `group`) goes to `limit`, which consults the `denial_cache` and applies the
//! outage policy. `batcher` combines concurrent calls, and `script` encodes them for the code in `lua/`. A caller that
//! must wait is a `waiter` in its key's `wait_queue`.

pub(super) mod batcher;
mod denial_cache;
pub(super) mod group;
mod key_map;
pub(super) mod keyed;
pub(super) mod limit;
pub(super) mod limiter;
pub(super) mod script;
#[cfg(test)]
mod tests;
mod wait_queue;
pub(super) mod waiter;
