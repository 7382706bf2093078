//! Client-side pacing, which applies the limits that a server reports in its responses.
//!
//! `pace` acquires a token before each request. `advice` parses the response's headers, which `dialects` lists.
//! `response_history` computes the pause that the response requires, and `follower` applies both to the limiters.

mod advice;
mod dialects;
mod follower;
mod header_parser;
mod key_histories;
mod pace;
mod response_history;

pub use self::advice::{Advice, Remainder};
pub use self::follower::{Follower, Sent};
pub use self::pace::{Pace, PaceLayer};
