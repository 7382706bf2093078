//! Bounded queues whose items are received at a limiter's rate. The [guide](crate::guide::consumers) has recipes.
//!
//! | Requirement | API |
//! |---|---|
//! | one limit and one receiver, with the senders of Tokio's [`mpsc`](tokio::sync::mpsc) | [`channel`], [`channel_by`] |
//! | a limit per tenant, and any number of workers | [`fair`] |
//! | a limit per tenant, and on its items in flight | [`Builder::fair_with_permits`] |
//! | either kind of limit, with a maximum cost, a maximum age, or dropping of the oldest items | [`Builder`] |
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! use tokio_shaper::{Limiter, Policy, Rate, queue};
//!
//! let (sender, mut receiver) = queue::channel(Limiter::new(Policy::leaky_bucket(Rate::per_second(10))), 100);
//! for row in 0..21 {
//!     sender.send(row).await.unwrap();
//! }
//! drop(sender);
//!
//! let start = tokio::time::Instant::now();
//! while let Some(_row) = receiver.recv().await {}
//! assert_eq!(start.elapsed().as_secs(), 2);
//! # }
//! ```

mod builder;
mod channel;
pub(crate) mod dropped;
mod fair;
pub(crate) mod options;
mod paced;
pub(crate) mod rejected;
pub(crate) mod stats;

pub use tokio::sync::mpsc::Sender;
pub use tokio::sync::mpsc::error::{SendError, TrySendError};

pub use self::builder::{Builder, fair};
pub use self::channel::{Receiver, TryRecvError, channel, channel_by};
pub use self::dropped::DropCause;
pub use self::fair::{FairReceiver, FairSender, Permit, PermitReceiver};
pub use self::paced::{PacedReceiver, PacedSender};
pub use self::rejected::{Rejected, RejectedKind};
pub use self::stats::{Monitor, QueueStats};
// `fair` reaches `sys` through its parent, so that the loom models can substitute their own version.
use crate::sys;
