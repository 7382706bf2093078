//! Exact, fair and fast traffic shaping for Tokio.
//!
//! A [`Limiter`] grants tokens according to a [`Policy`]. Adapters apply it to I/O, streams, queues and HTTP.
//!
//! | To | Use |
//! |---|---|
//! | limit requests per second | [`Limiter`] |
//! | limit the bandwidth of a socket or a file | [`Throttled`], or [`blocking::Throttled`] on a thread |
//! | limit `sendfile`, a UDP socket or a hand-written `Sink` | [`Acquirer`] |
//! | pace messages | [`ShapeStreamExt`], [`ShapeSinkExt`], [`queue`] |
//! | queue work fairly across tenants | [`queue::fair`] |
//! | share a link among tenants | [`Limiter::child_with`], [`Share`] |
//! | limit each account or address | [`Keyed`] |
//! | adapt the rate to the load, or ramp it up | [`adaptive`] |
//! | acquire from several limiters atomically | [`acquire_all`], [`reserve_all`] |
//! | preserve a quota across a restart | [`Snapshot`] |
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let (socket, consumer) = (tokio::io::sink(), futures_util::stream::iter(0..10));
//! use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt, Throttled};
//!
//! let link = Limiter::new(Policy::bandwidth("10MiB/s".parse()?));
//! let socket = Throttled::new(socket).limit_writes(link.clone());
//!
//! let qps = Limiter::new(Policy::token_bucket(Rate::per_second(500), 50));
//! let messages = consumer.throttled(qps);
//! # Ok(()) }
//! ```
//!
//! The [`guide`] covers the guarantees, common use cases, and how to choose an algorithm.
//!
//! # Features
//!
//! All features are disabled by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `futures-io` | that crate's traits for `Throttled` |
//! | `hyper` | hyper-util's `Connection` for `Throttled`, to shape a pooled client; with `link`, a connector for that client and for tonic |
//! | `tower` | the `http` module: request limits and shaped bodies, for servers and clients |
//! | `axum` | the same, with axum's peer addresses, routes and listeners |
//! | `reqwest` | `http::PaceLayer` as middleware for reqwest |
//! | `calendar` | calendar quotas and timetables |
//! | `redis` | the `redis` module: limits shared by multiple processes |
//! | `serde` | serialization of rates and policies as strings |
//! | `config` | the `config` module: named limits from a document, with live reload |
//! | `metrics` | the `metrics` module: metrics for Prometheus and other exporters |
//! | `link` | the `link` module: a simulated link for connections and datagrams, with latency, loss, faults and recorded traces |
//! | `test-util` | the `test` module: timelines, mock endpoints and assertions for virtual time |

/// The user guide.
#[cfg(any(doc, doctest))]
pub mod guide {
    #[doc = include_str!("../docs/promises.md")]
    pub mod promises {}
    #[doc = include_str!("../docs/algorithms.md")]
    pub mod algorithms {}
    #[doc = include_str!("../docs/bandwidth.md")]
    pub mod bandwidth {}
    #[doc = include_str!("../docs/consumers.md")]
    pub mod consumers {}
    #[doc = include_str!("../docs/testing.md")]
    pub mod testing {}
    #[cfg(all(feature = "tower", any(not(doctest), all(feature = "calendar", feature = "reqwest"))))]
    #[doc = include_str!("../docs/apis.md")]
    pub mod apis {}
    #[doc = include_str!("../docs/layers.md")]
    pub mod layers {}
    #[cfg(feature = "redis")]
    #[doc = include_str!("../docs/fleet.md")]
    pub mod fleet {}
    #[cfg(feature = "tower")]
    #[doc = include_str!("../docs/http.md")]
    pub mod http {}
    #[doc = include_str!("../docs/production.md")]
    pub mod production {}
    #[doc = include_str!("../docs/comparison.md")]
    pub mod comparison {}
    #[cfg(doctest)]
    #[doc = include_str!("../README.md")]
    pub mod readme {}
}

mod accessors;
pub mod adaptive;
mod atomic_file;
#[cfg(any(feature = "config", feature = "redis", feature = "tower"))]
mod client_key;
#[cfg(feature = "config")]
pub mod config;
mod deadline_queue;
mod denied;
mod error_source;
#[cfg(feature = "tower")]
pub mod http;
mod io;
mod keyed;
mod limiter;
#[cfg(feature = "link")]
pub mod link;
mod meter;
#[cfg(feature = "metrics")]
pub mod metrics;
mod policy;
mod prefetch;
pub mod queue;
#[cfg(feature = "redis")]
pub mod redis;
mod scheduler;
mod snapshot;
mod speedometer;
mod stats;
mod stream;
mod sys;
#[cfg(feature = "test-util")]
pub mod test;
#[cfg(test)]
mod tests;
mod time;

#[cfg(any(feature = "config", feature = "redis", feature = "tower"))]
pub use crate::client_key::ClientKey;
pub use crate::denied::{Denied, DeniedKind};
pub use crate::io::{Acquirer, Throttled, blocking};
pub use crate::keyed::{InitialBalanceError, Keyed, KeyedBuilder, KeyedStats};
pub use crate::limiter::{Grant, Limiter, acquire_all, acquire_all_within, reserve_all, try_acquire_all};
#[cfg(feature = "calendar")]
pub use crate::policy::Period;
pub use crate::policy::Policy;
pub use crate::policy::Rate;
pub use crate::policy::Share;
pub use crate::policy::{ParseError, ParseErrorKind};
pub use crate::snapshot::{Snapshot, SnapshotError, SnapshotErrorKind};
pub use crate::speedometer::Speedometer;
pub use crate::stats::Stats;
pub use crate::stream::{
    ShapeSinkExt, ShapeStreamExt, ThrottledBy, ThrottledBytes, ThrottledSink, ThrottledStream,
};
