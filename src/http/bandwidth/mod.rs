//! Bandwidth limits for HTTP bodies and for whole connections.

mod body;
mod layer;
#[cfg(feature = "axum")]
mod listener;

pub use self::body::ThrottledBody;
pub use self::layer::{Bandwidth, BandwidthFuture, BandwidthLayer};
#[cfg(feature = "axum")]
pub use self::listener::ShapedListener;
