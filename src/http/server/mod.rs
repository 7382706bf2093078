//! Server-side request limits.
//!
//! A request passes through these modules in order:
//!
//! 1. `service` receives it. If the layer's settings allow, it charges the rules directly and is done.
//! 2. `enforcer` otherwise decides whether to forward, delay or deny the request.
//! 3. `rules` charges the local rules, all or none, and `remote` then charges the rules on Redis.
//! 4. `denial_response` builds the response to a denied request, and `quota_headers` reports the remaining quota.

mod breaker;
mod delay_permit;
mod denial_response;
mod enforcer;
mod field_buffer;
mod layer;
mod mode;
mod pending_grants;
mod quota_headers;
#[cfg_attr(not(feature = "redis"), path = "disabled.rs")]
mod remote;
mod rule;
mod rule_limiter;
mod rules;
mod service;

pub use self::layer::{LayerStats, RateLimitLayer};
pub use self::mode::Mode;
pub use self::quota_headers::IetfDraft;
pub use self::rule::Rule;
pub use self::service::{RateLimit, RateLimitFuture};
