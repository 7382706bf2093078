//! Checks that no response makes a `Follower` panic, raise a balance, or exceed its maximum pause.
//! The input has one header per line.
#![no_main]

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tokio_shaper::Limiter;
use tokio_shaper::http::Follower;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let parse_header = |line: &str| {
        line.split_once(':').and_then(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)))
    };
    let headers: HeaderMap = text.lines().filter_map(parse_header).collect();
    for status in [StatusCode::OK, StatusCode::TOO_MANY_REQUESTS] {
        let [requests, tokens] =
            ["1/s,burst=9,initial=5"; 2].map(|policy| Limiter::new(policy.parse().unwrap()));
        Follower::new(requests.clone()).tokens(tokens.clone()).sent().answered(status, &headers);
        for limiter in [requests, tokens] {
            assert!(limiter.available() < 9);
            assert!(
                limiter
                    .try_acquire(1)
                    .err()
                    .is_none_or(|denied| denied.retry_after().unwrap() <= Duration::from_secs(3_601))
            );
        }
    }
});
