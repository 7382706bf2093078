//! A client that stays within the API's limits.

use std::error::Error;

use tokio_shaper::http::Follower;
use tokio_shaper::{Limiter, Period, Policy, reserve_all};

use super::server::ApiLimits;
use axum::http::{HeaderMap, StatusCode};

/// A result with a boxed error.
pub type BoxResult<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Enforces the API's limits locally, and adjusts them from the response headers.
pub struct Client {
    /// The daily request quota, which is the parent of `requests`.
    pub daily: Limiter,
    requests: Limiter,
    tokens: Limiter,
    follower: Follower,
}

impl Client {
    /// Creates a client with the limits of `plan`.
    pub fn new(plan: ApiLimits) -> BoxResult<Self> {
        let daily = Limiter::new(Policy::calendar(plan.requests_per_day, Period::Day, "UTC")?);
        let requests = daily.child(Policy::calendar(plan.requests_per_minute, Period::Minute, "UTC")?);
        let tokens = Limiter::new(Policy::calendar(plan.tokens_per_minute, Period::Minute, "UTC")?);
        Ok(Self { follower: Follower::new(requests.clone()).tokens(tokens.clone()), daily, requests, tokens })
    }

    /// Calls `send` until the API accepts the request, and returns its actual cost in tokens.
    ///
    /// Each attempt first reserves one request and `estimate` tokens, the upper bound of the cost.
    pub async fn send_with_retry<F>(&self, estimate: u64, send: impl Fn() -> F) -> BoxResult<u64>
    where
        F: Future<Output = BoxResult<(StatusCode, HeaderMap)>>,
    {
        loop {
            let grants = reserve_all(&[(&self.requests, 1), (&self.tokens, estimate)]).await?;
            let sent_request = self.follower.sent();
            let (status, headers) = send().await?;
            let used_tokens = headers
                .get("x-used-tokens")
                .and_then(|value| value.to_str().ok()?.parse().ok())
                .unwrap_or(estimate);
            // This API does not count a denied request.
            let used_requests = u64::from(status != StatusCode::TOO_MANY_REQUESTS);
            for (grant, used_amount) in grants.into_iter().zip([used_requests, used_tokens]) {
                grant.settle(used_amount);
            }
            if !sent_request.answered(status, &headers).is_refusal {
                return Ok(used_tokens);
            }
        }
    }
}
