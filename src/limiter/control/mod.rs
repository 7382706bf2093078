//! Named operations for the adapters and the integrations, which do not access the scheduler.
//!
//! An operation that only a feature uses is compiled in every build, and expected to be unused without that feature.
//! The scheduler and meter functions that it calls therefore need no `cfg`.

mod debit;
#[cfg_attr(
    not(feature = "config"),
    expect(dead_code, reason = "only a configuration reload removes limiters")
)]
mod handle_counts;
#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only the Redis store holds leases"))]
mod lease;
#[cfg_attr(not(feature = "tower"), expect(dead_code, reason = "only the HTTP server layer reports quotas"))]
mod quota_status;
mod rate_cap;
mod reservation;
#[cfg_attr(
    not(feature = "tower"),
    expect(dead_code, reason = "only the HTTP client layer receives server limits")
)]
mod server_limits;
mod state;
#[cfg(test)]
mod test_support;

#[cfg(feature = "redis")]
pub(crate) use self::lease::WeakLimiter;
#[cfg(feature = "tower")]
pub(crate) use self::quota_status::QuotaStatus;
pub(crate) use self::rate_cap::RateCap;
#[cfg(feature = "tower")]
pub(crate) use self::server_limits::BalanceCheckpoint;
