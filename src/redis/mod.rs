//! Limits that all instances of a service share, through Redis or Valkey. Requires the `redis` feature.
//!
//! | Use case | Constructor | Each decision |
//! |---|---|---|
//! | quotas, such as logins or API calls | [`Store::limiter`], [`Store::keyed`] | is one atomic script call |
//! | bandwidth, or a high request rate | [`Store::lease`] | is local, against a share that a background task renews |
//!
//! ```no_run
//! # async fn run(socket: tokio::net::TcpStream) -> Result<(), Box<dyn std::error::Error>> {
//! use tokio_shaper::Throttled;
//! use tokio_shaper::redis::Store;
//!
//! let store = Store::connect("redis://127.0.0.1").await?;
//!
//! let logins = store.keyed("logins", "5/min,sliding-log".parse()?)?;
//! logins.try_acquire("ada", 1).await?;
//!
//! let link = store.lease("link", "100MB/s".parse()?).await?;
//! let socket = Throttled::new(socket).limit_writes(link);
//! # Ok(()) }
//! ```
//!
//! The [guide](crate::guide::fleet) lists the bounds under each fault and the permissions that Redis must grant.

mod builder;
mod client;
#[cfg(feature = "config")]
mod conditional_get;
mod error;
mod exact;
mod key_names;
mod lease;
#[cfg(feature = "tower")]
pub(crate) mod multi_limit;
mod outage;
mod probe;
mod shared;
mod store;
#[cfg(test)]
mod tests;

pub use self::builder::StoreBuilder;
#[cfg(feature = "config")]
pub(crate) use self::conditional_get::Fingerprint;
pub use self::error::{Error, ErrorKind};
pub use self::exact::keyed::ExactKeyed;
pub use self::exact::limiter::{ExactGrant, ExactLimiter};
pub use self::outage::Outage;
pub use self::store::{Store, StoreStats};
