//! Request limits and bandwidth limits for axum, hyper and tonic. This module requires the `tower` feature.
//!
//! | Purpose | Type |
//! |---|---|
//! | deny or delay requests that exceed a limit | [`RateLimitLayer`] |
//! | pace downloads or uploads | [`BandwidthLayer`], [`ThrottledBody`] |
//! | limit the accept rate and the bandwidth of whole connections | `ShapedListener`, with the `axum` feature |
//! | pace a client, and apply the limits that the server reports | [`PaceLayer`], [`Follower`] |
//!
//! ```
//! use tokio_shaper::Keyed;
//! use tokio_shaper::http::{KeyBy, RateLimitLayer, Rule};
//!
//! # fn main() -> Result<(), tokio_shaper::ParseError> {
//! let per_client = Rule::keyed(Keyed::new("5/min".parse()?), KeyBy::address());
//! let app: axum::Router = axum::Router::new().layer(RateLimitLayer::new(per_client));
//! # Ok(()) }
//! ```
//!
//! The [guide](crate::guide::http) has more examples, and lists the equivalents of other limiters' settings.

mod bandwidth;
mod client;
mod key;
mod oneshot;
mod request_view;
mod response_body;
mod server;
mod text_response;

pub use ipnet::IpNet;

#[cfg(feature = "axum")]
pub use self::bandwidth::ShapedListener;
pub use self::bandwidth::{Bandwidth, BandwidthFuture, BandwidthLayer, ThrottledBody};
pub use self::client::{Advice, Follower, Pace, PaceLayer, Remainder, Sent};
pub use self::key::{Forwarding, KeyBy};
pub use self::response_body::ResponseBody;
pub use self::server::{IetfDraft, LayerStats, Mode, RateLimit, RateLimitFuture, RateLimitLayer, Rule};
#[doc(no_inline)]
pub use crate::client_key::ClientKey;
