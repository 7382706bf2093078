//! The headers that widely used APIs send, and how long their reports restrict a limiter.

use axum::http::StatusCode;
use tokio::time::sleep;
use tokio_shaper::Limiter;
use tokio_shaper::http::{Advice, Follower, PaceLayer, Remainder};

use super::clients::{measure_request_ms, parse_headers};
use test_support::paused::*;

fn read_advice(status: u16, lines: &str) -> Advice {
    Advice::read(StatusCode::from_u16(status).unwrap(), &parse_headers(lines))
}

fn apply_response(limiter: &Limiter, status: u16, lines: &str) {
    Follower::new(limiter.clone()).sent().answered(status.try_into().unwrap(), &parse_headers(lines));
}

/// Formats a remainder as `count` or `count for delay`, and an absent one as `-`.
fn format_remainder(remainder: Option<Remainder>) -> String {
    match remainder {
        Some(Remainder { left, reset: Some(delay) }) => format!("{left} for {delay:?}"),
        Some(Remainder { left, reset: None }) => left.to_string(),
        None => "-".into(),
    }
}

#[test]
fn headers_of_each_api_are_parsed() {
    // Each case is the API, its headers, and the expected requests and tokens. The date is Unix time 1799064000.
    let cases = [
        ("Laravel", "X-RateLimit-Limit: 60\nX-RateLimit-Remaining: 59", "59", "-"),
        ("Docker Hub", "ratelimit-limit: 100;w=21600\nratelimit-remaining: 76;w=21600", "76 for 21600s", "-"),
        ("Shopify", "X-Shopify-Shop-Api-Call-Limit: 32/40", "8", "-"),
        ("Salesforce", "Sforce-Limit-Info: api-usage=18/15000", "14982", "-"),
        ("Salesforce", "Sforce-Limit-Info: api-usage=15001/15000; api-bursts=1/750", "0", "-"),
        (
            "HubSpot",
            "X-HubSpot-RateLimit-Daily-Remaining: 998547\nX-HubSpot-RateLimit-Remaining: 98\n\
             X-HubSpot-RateLimit-Interval-Milliseconds: 10000",
            "98 for 10s",
            "-",
        ),
        (
            "HubSpot",
            "X-HubSpot-RateLimit-Remaining: 98\nX-HubSpot-RateLimit-Secondly-Remaining: 9",
            "9 for 1s",
            "-",
        ),
        ("HubSpot", "X-HubSpot-RateLimit-Remaining: 98\nX-HubSpot-RateLimit-Daily-Remaining: 3", "3", "-"),
        (
            "Sentry",
            "x-sentry-rate-limit-remaining: 39\nx-sentry-rate-limit-reset: 1799064001",
            "39 for 1s",
            "-",
        ),
        (
            "Linear",
            "X-RateLimit-Requests-Remaining: 2400\nX-RateLimit-Requests-Reset: 1799067600000",
            "2400 for 3600s",
            "-",
        ),
        (
            "RapidAPI",
            "x-ratelimit-requests-remaining: 49\nx-ratelimit-requests-reset: 2677861",
            "49 for 2677861s",
            "-",
        ),
        (
            "Xero",
            "X-MinLimit-Remaining: 55\nX-DayLimit-Remaining: 990\nX-AppMinLimit-Remaining: 9994",
            "55",
            "-",
        ),
        ("Xero", "X-MinLimit-Remaining: 55\nX-DayLimit-Remaining: 2", "2", "-"),
        ("Kong", "X-RateLimit-Remaining-Second: 4\nX-RateLimit-Remaining-Minute: 9", "4 for 1s", "-"),
        (
            "Kong",
            "X-RateLimit-Remaining-Minute: 0\nRateLimit-Remaining: 0\nRateLimit-Reset: 7",
            "0 for 7s",
            "-",
        ),
        (
            "Contentful",
            "X-Contentful-RateLimit-Hour-Remaining: 35999\nX-Contentful-RateLimit-Second-Remaining: 9\n\
             X-Contentful-RateLimit-Reset: 0",
            "9 for 0ns",
            "-",
        ),
        (
            "Azure Resource Graph",
            "x-ms-user-quota-remaining: 10\nx-ms-user-quota-resets-after: 00:01:03",
            "10 for 63s",
            "-",
        ),
        (
            "Cerebras",
            "x-ratelimit-remaining-requests-day: 12\nx-ratelimit-reset-requests-day: 3600\n\
             x-ratelimit-remaining-tokens-minute: 100\nx-ratelimit-reset-tokens-minute: 45.5",
            "12 for 3600s",
            "100 for 45.5s",
        ),
        (
            "Mistral",
            "x-ratelimit-remaining-req-minute: 4\nx-ratelimit-remaining-tokens-minute: 9000",
            "4",
            "9000",
        ),
        (
            "Mistral",
            "x-ratelimit-remaining-req-10-second: 4\nx-ratelimit-remaining-tokens-month: 7",
            "4 for 10s",
            "7",
        ),
        (
            "Datadog",
            "X-RateLimit-Period: 60\nX-RateLimit-Remaining: 95\nX-RateLimit-Reset: 12",
            "95 for 12s",
            "-",
        ),
        ("Jira", "X-RateLimit-Remaining: 0\nX-RateLimit-Reset: 2027-01-04T12:01Z", "0 for 60s", "-"),
        (
            "Hugging Face",
            "ratelimit: \"api\";r=499;t=90\nratelimit-policy: \"fixed window\";\"api\";q=500;w=300",
            "499 for 90s",
            "-",
        ),
        ("malformed", "X-Shopify-Shop-Api-Call-Limit: 32\nSforce-Limit-Info: api-usage=/", "-", "-"),
        ("malformed", "x-ms-user-quota-remaining: 1\nx-ms-user-quota-resets-after: 1:2:3:4", "1", "-"),
    ];
    let mismatches = cases.into_iter().filter_map(|(api, lines, expected_requests, expected_tokens)| {
        let advice = read_advice(200, lines);
        let actual = [advice.requests, advice.tokens].map(format_remainder);
        (actual != [expected_requests, expected_tokens]).then(|| format!("{api}: {actual:?}"))
    });
    assert_eq!(Vec::from_iter(mismatches), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn count_without_reset_does_not_consume_daily_quota() {
    for policy in ["1000/day,calendar", "1000/day,sliding-log", "1000/day"] {
        for reset_header in [None, Some(("x-ratelimit-reset", "0"))] {
            set_wall_clock("2027-01-04T00:00:00Z");
            let layer = PaceLayer::new(parse_limiter(policy));
            let headers = Vec::from_iter(reset_header.into_iter().chain([("x-ratelimit-remaining", "59")]));
            for index in 0..600 {
                assert_eq!(
                    measure_request_ms(&layer, "/", 200, &headers).await,
                    0,
                    "{policy}: request {index}"
                );
                sleep(secs(30)).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn report_restricts_limiter_only_for_its_window() {
    let policies =
        ["1000/day,fixed-window", "1000/day,sliding-window", "1000/day", "1000/4min", "0/s,burst=1000"];
    for policy in policies {
        for (lines, expected_count, window) in [
            ("x-ratelimit-remaining: 59", 59, secs(60)),
            ("x-ratelimit-remaining: 0", 0, secs(60)),
            ("x-ratelimit-remaining: 59\nx-ratelimit-reset: 0", 59, secs(1)),
            ("x-ratelimit-remaining: 0\nx-ratelimit-reset: 0", 0, secs(1)),
            ("x-ratelimit-remaining: 9\nx-ratelimit-reset: 10", 9, secs(10)),
            ("x-ratelimit-remaining-second: 4", 4, secs(1)),
            ("ratelimit-remaining: 76;w=100", 76, secs(100)),
            // `max_pause` bounds the window.
            ("x-ratelimit-remaining: 1\nx-ratelimit-reset: 999999", 1, secs(3_600)),
        ] {
            let limiter = parse_limiter(policy);
            apply_response(&limiter, 200, lines);
            assert_eq!(limiter.available(), expected_count, "{policy}: {lines}");
            sleep(window).await;
            assert_eq!(limiter.available(), 1_000, "{policy}: {lines}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn bucket_that_matches_server_continues_to_accrue_after_report() {
    for lines in ["x-shopify-shop-api-call-limit: 40/40", "x-ratelimit-remaining: 0"] {
        let limiter = parse_limiter("2/s,burst=40");
        apply_response(&limiter, 200, lines);
        assert_eq!(measure_duration(limiter.acquire(10)).await, secs(5), "{lines}");
    }
}

#[tokio::test(start_paused = true)]
async fn short_retry_delay_does_not_stall_daily_bucket() {
    let limiter = parse_limiter("1000/day");
    apply_response(&limiter, 429, "retry-after: 1");
    assert_eq!(measure_duration(limiter.acquire(900)).await, secs(6));
}

#[tokio::test(start_paused = true)]
async fn pause_follows_status_delay_and_age() {
    let mut mismatches = Vec::new();
    for (status, lines, expected_seconds) in [
        (418, "retry-after: 120", 120),
        (400, "retry-after: 120", 120),
        (599, "retry-after: 120", 120),
        (202, "retry-after: 120", 0),
        (429, "retry-after: 3600", 3_600),
        (429, "retry-after: 86400", 3_600),
        (429, "x-rate-limit-reset-tokens: 55", 55),
        (429, "x-rate-limit-reset-requests: 55", 55),
        (429, "x-contentful-ratelimit-reset: 2", 2),
        (200, "age: 7200\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 1799067600", 0),
        (200, "age: 7200\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 3600", 0),
        (200, "age: 7200\nx-ratelimit-remaining: 0", 0),
        (200, "age: 7200\nratelimit: \"api\";r=0;t=3600", 0),
        (200, "age: 20\nx-ratelimit-remaining: 0\nx-ratelimit-reset: 50", 30),
        (200, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 1799060000", 0),
        (503, "age: 100\nretry-after: 120", 20),
        (503, "age: 100\nretry-after-ms: 120", 0),
    ] {
        let limiter = parse_limiter("1000/day,fixed-window");
        apply_response(&limiter, status, lines);
        let pause = measure_duration(limiter.acquire(1)).await;
        if pause != secs(expected_seconds) {
            mismatches.push(format!("{status} {lines}: {pause:?}"));
        }
    }
    assert_eq!(mismatches, [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn backoff_without_headers_stops_doubling_at_five_minutes() {
    let layer = PaceLayer::new(new_bucket(1_000, 1_000));
    for _ in 0..15 {
        measure_request_ms(&layer, "/", 429, &[]).await;
    }
    assert_eq!(measure_request_ms(&layer, "/", 200, &[]).await, 300_000);
}

#[tokio::test(start_paused = true)]
async fn extreme_values_restrict_limiter_for_at_most_max_pause() {
    let huge_number = "9".repeat(400);
    let values = [
        "0",
        ".",
        &huge_number,
        &format!("{huge_number}:0:0"),
        &format!("1;w={huge_number}"),
        &format!("1/{huge_number}"),
    ];
    for (count, time) in values.iter().flat_map(|count| values.map(|time| (count, time))) {
        for extra_header in ["age", "retry-after", "retry-after-ms", "sforce-limit-info"] {
            let limiter = parse_limiter("9/s");
            let lines =
                format!("ratelimit-remaining: {count}\nratelimit-reset: {time}\n{extra_header}: {time}");
            apply_response(&limiter, 429, &lines);
            assert!(measure_duration(limiter.acquire(1)).await <= secs(3_600), "{lines}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn report_for_short_window_expires_before_earlier_report_for_long_window() {
    let limiter = parse_limiter("1000/day,fixed-window");
    apply_response(&limiter, 200, "x-ratelimit-remaining: 900\nx-ratelimit-reset: 3000");
    apply_response(&limiter, 200, "x-ratelimit-remaining: 5\nx-ratelimit-reset: 10");
    assert_eq!(measure_duration(limiter.acquire(6)).await, secs(10));
}
