//! Tools for testing shaped traffic in virtual time. They require the `test-util` feature.
//!
//! A [`Timeline`] records when tokens were transferred, and provides the assertions. [`Timeline::watch`] wraps a reader,
//! a writer, a stream or a sink so that it records into the timeline. [`Mock`] is an I/O object with configurable
//! delays, short transfers and errors. To simulate latency, use [`Link`](crate::link::Link). The
//! [guide](crate::guide::testing) has examples.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! use std::time::Duration;
//! use tokio::io::AsyncWriteExt;
//! use tokio_shaper::test::{Mock, Timeline};
//! use tokio_shaper::{Limiter, Policy, Rate, Throttled};
//!
//! let policy = Policy::bandwidth(Rate::per_second(10_000));
//! let timeline = Timeline::new();
//! let socket = timeline.watch(Mock::new().at_most(700));
//! let mut socket = Throttled::new(socket).limit_writes(Limiter::new(policy.clone()));
//! socket.write_all(&vec![0; 600_000]).await.unwrap();
//!
//! timeline.assert_rate(Rate::per_second(10_000), 0.005);
//! timeline.assert_obeys(&policy);
//! timeline.assert_longest_gap(Duration::from_millis(50));
//! # }
//! ```

mod assertions;
mod chart;
mod mock;
mod timeline;
mod watched;

pub use self::assertions::assert_fair_shares;
pub use self::mock::Mock;
pub use self::timeline::{Event, Timeline};
pub use self::watched::Watched;

/// Sets the wall-clock time that calendar quotas, timetables and snapshots use, for the current runtime only.
///
/// The wall clock then advances from `time` with Tokio's clock. Setting it forward simulates a system suspend, and
/// setting it back simulates a clock correction.
///
/// # Panics
///
/// If called outside a Tokio runtime.
#[track_caller]
pub fn set_wall_clock(time: std::time::SystemTime) {
    crate::sys::override_wall_clock(time);
}
