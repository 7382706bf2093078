//! Bandwidth limits for readers and writers.

#[macro_use]
mod settings;

mod acquirer;
pub mod blocking;
mod extra_limiters;
#[cfg(feature = "futures-io")]
mod futures;
mod limits;
mod read;
mod throttled;
mod transfer;
mod vectored;
mod write;

pub use self::acquirer::Acquirer;
pub use self::throttled::Throttled;
