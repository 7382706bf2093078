//! The setting that selects between denying, delaying and only counting requests.

use std::time::Duration;

/// How a [`RateLimitLayer`](super::RateLimitLayer) handles a request that exceeds a limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Denies the request immediately.
    #[default]
    Refuse,
    /// Delays the request until its tokens are available. If the client disconnects, the request leaves the queue.
    ///
    /// With several rules on Redis, each request retries at its own retry time, so their order is unspecified.
    Delay {
        /// The maximum delay. A request that needs a longer one is denied, immediately if that is known in advance.
        max_wait: Duration,
        /// The maximum number of delayed requests. A further request that would have to wait is denied.
        max_waiting: usize,
    },
    /// Forwards the request, and counts it in [`LayerStats::refused`](super::LayerStats::refused).
    DryRun,
}
