//! A rate-limited mock API and its client. The tests and the benchmark also run them in paused time.

mod client;
mod server;

pub use self::client::{BoxResult, Client};
pub use self::server::{ApiLimits, MockApi};
