//! The rate limits of a mock API, implemented without tokio-shaper. The caller supplies the time.

use std::time::Duration;

use axum::http::{HeaderMap, StatusCode};

/// The API's limits. Minutes and days are aligned to UTC.
#[derive(Clone, Copy)]
pub struct ApiLimits {
    pub requests_per_minute: u64,
    pub tokens_per_minute: u64,
    pub requests_per_day: u64,
}

/// A fixed-window counter.
struct Window {
    limit: u64,
    period_seconds: u64,
    /// The number of whole windows between the Unix epoch and the current window.
    index: u64,
    used: u64,
}

/// The state of the mock API.
pub struct MockApi {
    /// Requests per minute, tokens per minute and requests per day, in that order.
    windows: [Window; 3],
}

impl MockApi {
    /// Creates an API with the limits of `plan` and no usage.
    pub fn new(plan: ApiLimits) -> Self {
        let limits =
            [(plan.requests_per_minute, 60), (plan.tokens_per_minute, 60), (plan.requests_per_day, 86_400)];
        Self {
            windows: limits.map(|(limit, period_seconds)| Window {
                limit,
                period_seconds,
                index: 0,
                used: 0,
            }),
        }
    }

    /// Returns the response to a request that costs `tokens`, at the Unix time `now`.
    pub fn handle_request(&mut self, tokens: u64, now: Duration) -> (StatusCode, HeaderMap) {
        for window in &mut self.windows {
            let index = now.as_secs() / window.period_seconds;
            if index > window.index {
                window.index = index;
                window.used = 0;
            }
        }
        let time_until_reset =
            |window: &Window| Duration::from_secs((window.index + 1) * window.period_seconds) - now;
        let costs = [1, tokens, 1];
        let mut headers = HeaderMap::new();
        let mut insert_header = |name, value: String| {
            headers.insert(name, value.parse().expect("a number is a valid header value"));
        };
        let retry_delay = self
            .windows
            .iter()
            .zip(costs)
            .filter(|(window, cost)| window.used + cost > window.limit)
            .map(|(window, _)| time_until_reset(window))
            .max();
        match retry_delay {
            Some(retry_delay) => insert_header("retry-after", (retry_delay.as_secs() + 1).to_string()),
            None => {
                for (window, cost) in self.windows.iter_mut().zip(costs) {
                    window.used += cost;
                }
            }
        }
        insert_header("x-used-tokens", if retry_delay.is_some() { 0 } else { tokens }.to_string());
        let header_names = [
            ["x-ratelimit-remaining-requests", "x-ratelimit-reset-requests"],
            ["x-ratelimit-remaining-tokens", "x-ratelimit-reset-tokens"],
        ];
        for (window, [remaining_header, reset_header]) in self.windows.iter().zip(header_names) {
            insert_header(remaining_header, (window.limit - window.used).to_string());
            insert_header(reset_header, format!("{:.3}s", time_until_reset(window).as_secs_f64()));
        }
        (if retry_delay.is_some() { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK }, headers)
    }
}
