//! Code that the tests and the benchmarks share.

#[cfg(feature = "paused")]
pub mod api_simulation;
#[cfg(feature = "paused")]
pub mod http;
#[cfg(feature = "paused")]
pub mod paused;
pub mod redis_server;
#[cfg(feature = "paused")]
pub mod tower_stacks;
pub mod usage_patterns;
