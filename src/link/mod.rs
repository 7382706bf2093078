//! A simulated network link for tests, with a rate or a recorded trace, latency, jitter and fault injection.
//! It carries connections and datagrams.
//!
//! It requires the `link` feature, which `test-util` enables.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use std::time::Duration;
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//! use tokio_shaper::link::Link;
//!
//! let (mut client, mut server) = Link::new().rate("100kB/s".parse()?).latency(Duration::from_millis(50)).pair();
//!
//! let start = tokio::time::Instant::now();
//! let mut received = [0; 5_000];
//! tokio::try_join!(client.write_all(&[7; 5_000]), server.read_exact(&mut received))?;
//! assert_eq!(start.elapsed().as_millis(), 100); // 50 ms of transmission time, and 50 ms of latency.
//! # Ok(()) }
//! ```
//!
//! The [guide to testing](crate::guide::testing) has more examples.

mod byte_queue;
mod connection;
mod datagram_queue;
mod datagram_socket;
mod datagram_stats;
mod datagram_table;
mod direction;
mod end;
mod flow;
mod handle;
mod io_attempt;
mod listener;
mod local_clock;
mod pacer;
mod relay;
mod shared;
mod state;
mod stream_queue;
mod trace;
mod transmitter;

pub use self::datagram_socket::DatagramSocket;
pub use self::datagram_stats::DatagramStats;
pub use self::end::{ConnectionHandle, End};
pub use self::handle::{Handle, Link};
pub use self::listener::{Connector, Listener};
pub use self::trace::{Trace, TraceError};
