//! Tests of the scheduler alone, with explicit times and no runtime.

mod dispatch;
mod harness;
mod rate_caps;
mod shares;
mod steady_state;
