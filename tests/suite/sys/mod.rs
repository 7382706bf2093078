//! Clocks, timers and runtimes.

mod runtimes;
mod static_limiter;
