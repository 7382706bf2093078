//! `PaceLayer`, `Follower` and the parsing of `Advice`.

use std::convert::Infallible;

use axum::http::{HeaderMap, Request, Response, StatusCode};
use tokio::time::sleep;
use tokio_shaper::Keyed;
use tokio_shaper::http::{Advice, Follower, PaceLayer, Remainder};
use tokio_shaper::test::Timeline;
use tower::{Layer, ServiceExt, service_fn};

use test_support::paused::*;

/// Returns the duration in milliseconds of one request to a mock service that responds with `status` and `headers`.
pub(super) async fn measure_request_ms(
    layer: &PaceLayer,
    url: &str,
    status: u16,
    headers: &[(&str, &str)],
) -> u128 {
    let builder = headers
        .iter()
        .fold(Response::builder().status(status), |builder, &(name, value)| builder.header(name, value));
    let response = builder.body(()).unwrap();
    let server = service_fn(move |_| std::future::ready(Ok::<_, Infallible>(response.clone())));
    measure_duration(layer.layer(server).oneshot(Request::get(url).body(()).unwrap())).await.as_millis()
}

#[tokio::test(start_paused = true)]
async fn per_host_layer_paces_and_pauses_hosts_independently() {
    let layer = PaceLayer::per_host(Keyed::new(bucket_policy(10, 1)));
    let mut delays = Vec::new();
    for url in ["https://a.test/x", "https://A.test:443/y", "http://a.test/", "https://b.test/"] {
        delays.push(measure_request_ms(&layer, url, 200, &[]).await);
    }
    assert_eq!(delays, [0, 100, 0, 0]);
    measure_request_ms(&layer, "https://c.test/", 429, &[("retry-after", "7")]).await;
    assert_eq!(
        [
            measure_request_ms(&layer, "https://d.test/", 200, &[]).await,
            measure_request_ms(&layer, "https://c.test/", 200, &[]).await
        ],
        [0, 7_000]
    );
}

#[tokio::test(start_paused = true)]
async fn retry_after_pauses_for_at_most_max_pause() {
    let layer = PaceLayer::new(new_bucket(1_000, 1_000)).max_pause(secs(60));
    for (status, value, expected) in [
        (503, "3", 3),
        (429, "Sun, 06 Nov 1994 08:49:47 GMT", 10),
        (429, "Sun, 06 Nov 1994 08:00:00 GMT", 0),
        (429, "99999999999999999999999", 60),
        (403, "7", 7),
        (429, "-5", 1),
        (429, "soon", 1),
        (301, "3", 0),
        (404, "3", 3),
    ] {
        measure_request_ms(
            &layer,
            "/",
            status,
            &[("retry-after", value), ("date", "Sun, 06 Nov 1994 08:49:37 GMT")],
        )
        .await;
        assert_eq!(measure_request_ms(&layer, "/", 200, &[]).await / 1_000, expected, "{value}");
    }
}

/// Parses one `name: value` header per line, and adds a fixed `Date`.
pub(super) fn parse_headers(lines: &str) -> HeaderMap {
    let pairs = lines
        .lines()
        .chain(["date: Mon, 04 Jan 2027 12:00:00 GMT"])
        .map(|line| line.split_once(':').unwrap());
    pairs.map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
}

fn to_status_code(code: u16) -> StatusCode {
    code.try_into().unwrap()
}

#[test]
fn retry_after_parses_in_all_supported_formats() {
    let values_of_90_seconds = [
        "Mon, 04 Jan 2027 12:01:30 GMT",
        "Monday, 04-Jan-27 12:01:30 GMT",
        "Mon Jan  4 12:01:30 2027",
        "Mon, 4 Jan 2027 12:01:30 UTC",
        "Tue, 04 Jan 2027 13:01:30 +0100",
        "2027-01-04T12:01:30Z",
        "2027-01-04T13:01:30.000+01:00",
        "2027-01-04 12:01:30 UTC",
        "1799064090",
        "1799064090000",
        "90",
        " 90.0",
        "90s",
        "1m30s",
        "90 seconds",
        "90, 90",
        "1\nretry-after: 90",
        "90000ms",
    ];
    let fractional_cases =
        [("2.0", Some(2_000)), ("0.493", Some(493)), ("1\nretry-after-ms: 250", Some(250))];
    let malformed_cases = ["", "-1", "NaN", "inf", "1e3", "s", "90junk"].map(|text| (text, None));
    for (text, expected_ms) in values_of_90_seconds
        .map(|text| (text, Some(90_000)))
        .into_iter()
        .chain(fractional_cases)
        .chain(malformed_cases)
    {
        assert_eq!(
            Advice::read(to_status_code(429), &parse_headers(&format!("retry-after:{text}"))).wait,
            expected_ms.map(ms),
            "{text}"
        );
    }
}

#[test]
fn remaining_quota_parses_in_all_supported_formats() {
    // A `reset_ms` of zero means that no reset time is expected.
    let build_remainder =
        |left, reset_ms: u64| Some(Remainder { left, reset: (reset_ms > 0).then(|| ms(reset_ms)) });
    for (lines, expected_requests, expected_tokens) in [
        ("x-ratelimit-remaining: 0\nx-ratelimit-reset: 1799064060", build_remainder(0, 60_000), None),
        ("x-ratelimit-remaining: 599.0\nx-ratelimit-reset: 42", build_remainder(599, 42_000), None),
        (
            "x-ratelimit-remaining: 4\nx-ratelimit-reset: 1799064001.123\nx-ratelimit-reset-after: 0.5",
            build_remainder(4, 500),
            None,
        ),
        ("x-rate-limit-remaining: 4\nx-rate-limit-reset: 1799064001.123", build_remainder(4, 1_123), None),
        ("x-ratelimit-remaining: 1, 0\nx-ratelimit-reset: 1, 900", build_remainder(0, 900_000), None),
        ("ratelimit-remaining: 7\nratelimit-reset: 2", build_remainder(7, 2_000), None),
        ("ratelimit: limit=100, remaining=50, reset=5", build_remainder(50, 5_000), None),
        ("ratelimit: \"a,b;r=0\";r=7;t=2, \"day\"; r=900; t=9999;pk=:YQ==:", build_remainder(7, 2_000), None),
        (
            "ratelimit: \"api\";a=7;w=2\nratelimit: \"up\";a=0\nratelimit-policy: \"up\";q=3;qu=\"concurrent-requests\"",
            build_remainder(7, 2_000),
            None,
        ),
        (
            "x-ratelimit-remaining-requests: 59\nx-ratelimit-reset-requests: 17ms\nx-ratelimit-remaining-tokens: 0\nx-ratelimit-reset-tokens: 6m0.5s",
            build_remainder(59, 17),
            build_remainder(0, 360_500),
        ),
        (
            "x-ratelimit-remaining-requests: 79\nx-ratelimit-remaining-tokens: -1\nx-ratelimit-reset-tokens: 0",
            build_remainder(79, 0),
            None,
        ),
        (
            "anthropic-ratelimit-tokens-remaining: 9000\nanthropic-ratelimit-tokens-reset: 2027-01-04T12:00:07Z",
            None,
            build_remainder(9_000, 7_000),
        ),
        ("x-ratelimit-reset: 42", None, None),
    ] {
        let advice = Advice::read(to_status_code(200), &parse_headers(lines));
        assert_eq!((advice.requests, advice.tokens), (expected_requests, expected_tokens), "{lines}");
    }
}

#[tokio::test(start_paused = true)]
async fn backoff_doubles_per_consecutive_denial_and_once_for_concurrent_requests() {
    let layer = PaceLayer::per_host(Keyed::new(bucket_policy(1_000, 1_000))).max_pause(secs(10));
    let mut delays = Vec::new();
    for status in [403, 429, 429, 500, 429, 429, 429, 200, 429, 200] {
        delays.push(measure_request_ms(&layer, "http://a.test/", status, &[]).await / 1_000);
    }
    assert_eq!(delays, [0, 0, 1, 2, 0, 4, 8, 10, 0, 1]);

    let request_limiter = new_bucket(1_000, 1_000);
    let follower = Follower::new(request_limiter.clone());
    for expected in [1, 2, 4] {
        for (sent, code) in [(); 4].map(|()| follower.sent()).into_iter().zip([429, 429, 200, 429]) {
            sent.answered(to_status_code(code), &parse_headers(""));
        }
        assert_eq!(measure_duration(request_limiter.acquire(1)).await, secs(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn remaining_quota_lowers_balance_and_out_of_order_response_is_ignored() {
    let request_limiter = parse_limiter("100/day,fixed-window");
    let token_limiter = parse_limiter("9999/day");
    let follower = Follower::new(request_limiter.clone()).tokens(token_limiter.clone());
    let start_request = || {
        request_limiter.try_acquire(1).unwrap();
        follower.sent()
    };
    let build_headers = |remaining: u64| {
        parse_headers(&format!(
            "x-ratelimit-remaining: {remaining}\nx-ratelimit-reset: 30\nx-ratelimit-remaining-tokens: 500"
        ))
    };
    let [first, second, third, fourth, _] = [(); 5].map(|()| start_request());
    second.answered(to_status_code(200), &build_headers(50));
    assert_eq!((request_limiter.available(), token_limiter.available()), (47, 500));
    first.answered(to_status_code(200), &build_headers(0));
    third.answered(to_status_code(200), &build_headers(9_999));
    assert_eq!(request_limiter.available(), 47);
    fourth.answered(to_status_code(200), &build_headers(0));
    assert_eq!(measure_duration(request_limiter.acquire(1)).await, secs(30));
}

#[tokio::test(start_paused = true)]
async fn requests_resume_at_rate_after_pause_and_policy_change() {
    let request_limiter = parse_limiter("6000/min");
    Follower::new(request_limiter.clone())
        .sent()
        .answered(to_status_code(429), &parse_headers("retry-after: 60"));
    let grants = spawn_acquire_loops(&request_limiter, 60, 1);
    let restored = parse_limiter("60/min");
    sleep(secs(5)).await;
    restored.restore(&request_limiter.snapshot()).unwrap();
    restored.charge(1);
    restored.set_policy("1/2s".parse().unwrap());
    assert_eq!(restored.try_acquire(1).unwrap_err().retry_after(), Some(secs(57)));
    request_limiter.set_policy("60/min".parse().unwrap());
    sleep(ms(58_500)).await;
    assert_eq!(event_times_ms(&grants), [60_000, 61_000, 62_000, 63_000]);
}

#[tokio::test(start_paused = true)]
async fn token_is_consumed_at_readiness_and_paused_host_holds_no_permit() {
    let arrivals = Timeline::new();
    let server_arrivals = arrivals.clone();
    let server = service_fn(move |_| {
        server_arrivals.record(1);
        futures_util::FutureExt::map(sleep(secs(if server_arrivals.total() == 1 { 10 } else { 0 })), |()| {
            Ok::<_, Infallible>(Response::new(()))
        })
    });
    let keyed = Keyed::new(bucket_policy(1, 1));
    keyed.pause_for("b.test:80", secs(99));
    let layer = PaceLayer::per_host(keyed).dialect(|_, _| Advice::default());
    let service = layer.layer(tower::limit::ConcurrencyLimit::new(server, 1));
    let response_futures = ["b", "a", "a", "a", "a", "a"]
        .map(|host| service.clone().oneshot(Request::get(format!("http://{host}.test/")).body(()).unwrap()));
    futures_util::future::join_all(response_futures).await;
    assert_eq!(event_times_ms(&arrivals), [0, 10_000, 11_000, 12_000, 13_000, 99_000]);
}

#[tokio::test]
async fn reqwest_retries_wait_for_retry_after() {
    use reqwest_retry::RetryTransientMiddleware;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let arrivals = Timeline::new();
    let port = listener.local_addr().unwrap().port();
    let server_arrivals = arrivals.clone();
    let handler = async move || {
        server_arrivals.record(1);
        let code = if server_arrivals.total() < 3 { 429 } else { 200 };
        (to_status_code(code), [("retry-after", "0.2")])
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
    let retry_policy = reqwest_retry::policies::ExponentialBackoff::builder()
        .retry_bounds(ms(1), ms(1))
        .build_with_max_retries(5);
    let client = reqwest_middleware::ClientBuilder::new(
        reqwest_middleware::reqwest::Client::builder().no_proxy().build().unwrap(),
    )
    .with(RetryTransientMiddleware::new_with_policy(retry_policy))
    .with(PaceLayer::per_host(Keyed::new(bucket_policy(100, 100))))
    .build();
    assert_eq!(client.get(format!("http://127.0.0.1:{port}/")).send().await.unwrap().status(), 200);
    assert!(arrivals.total() == 3 && arrivals.gaps().iter().all(|&gap| gap >= ms(199)));
}

#[tokio::test(start_paused = true)]
async fn per_minute_response_does_not_consume_daily_quota() {
    for policy in ["1000/day", "1000/day,fixed-window", "1000/day,sliding-log"] {
        let request_limiter = parse_limiter(policy);
        let apply_response = |code, lines| {
            Follower::new(request_limiter.clone())
                .max_pause(secs(300))
                .sent()
                .answered(to_status_code(code), &parse_headers(lines))
        };
        apply_response(200, "x-ratelimit-remaining: 59\nx-ratelimit-reset: 60");
        assert_eq!(
            (count_grants(&request_limiter, 99), measure_duration(request_limiter.acquire(41)).await),
            (59, secs(60)),
            "{policy}"
        );
        apply_response(429, "retry-after: 1");
        sleep(secs(301)).await;
        assert!(request_limiter.available() >= 900, "{policy}");

        // The pause is truncated to `max_pause`, so only one probe request is admitted when it ends.
        apply_response(403, "x-ratelimit-remaining: 0\nx-ratelimit-reset: 3500");
        let grants = spawn_acquire_loops(&request_limiter, 50, 1);
        sleep(secs(304)).await;
        assert_eq!(event_times_ms(&grants), [300_000], "{policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn slow_service_is_made_ready_at_most_six_times_per_request() {
    /// Each clone becomes ready 20 ms after it is first polled.
    struct SlowService {
        readiness_delay: Option<std::pin::Pin<Box<tokio::time::Sleep>>>,
        readiness_attempts: Timeline,
    }
    impl Clone for SlowService {
        fn clone(&self) -> Self {
            Self { readiness_delay: None, readiness_attempts: self.readiness_attempts.clone() }
        }
    }
    impl tower::Service<Request<()>> for SlowService {
        type Response = Response<()>;
        type Error = Infallible;
        type Future = std::future::Ready<Result<Response<()>, Infallible>>;

        fn poll_ready(&mut self, cx: &mut std::task::Context<'_>) -> std::task::Poll<Result<(), Infallible>> {
            let delay = self.readiness_delay.get_or_insert_with(|| {
                self.readiness_attempts.record(1);
                Box::pin(sleep(ms(20)))
            });
            delay.as_mut().poll(cx).map(Ok)
        }

        fn call(&mut self, _: Request<()>) -> Self::Future {
            std::future::ready(Ok(Response::new(())))
        }
    }
    let readiness_attempts = Timeline::new();
    let inner = SlowService { readiness_delay: None, readiness_attempts: readiness_attempts.clone() };
    let service = PaceLayer::new(parse_limiter("1/2s")).layer(inner);
    let response_futures = (0..200).map(|_| service.clone().oneshot(Request::new(())));
    assert_duration_near(
        measure_duration(futures_util::future::join_all(response_futures)).await,
        400_000,
        2_000,
    );
    assert!(readiness_attempts.total() <= 200 * 6, "{}", readiness_attempts.total());
}

#[tokio::test]
async fn reqwest_key_function_sees_request_and_leaves_it_intact() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let handler = async |headers: HeaderMap| headers["x-api-key"].to_str().unwrap().to_owned();
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(handler)).into_future());
    let keyed = Keyed::new(bucket_policy(0, 5));
    let layer = PaceLayer::per_key(keyed.clone(), |request| {
        let tenant = request.extensions.get::<u8>().unwrap();
        format!("{} {} {:?} {tenant}", request.method, request.uri.path(), request.headers["x-api-key"])
    });
    let client = reqwest_middleware::reqwest::Client::builder().no_proxy().build().unwrap();
    let client =
        reqwest_middleware::ClientBuilder::new(client).with(layer.clone()).with(layer.clone()).build();
    let request = client.post(format!("http://127.0.0.1:{port}/a?b")).header("x-api-key", "secret");
    assert_eq!(request.with_extension(7_u8).send().await.unwrap().text().await.unwrap(), "secret");
    assert_eq!(keyed.available("POST /a \"secret\" 7"), 3);
    assert!(!format!("{layer:?}").contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn loop_of_requests_that_never_wait_yields() {
    let layer = PaceLayer::new(parse_limiter("unlimited"));
    assert_loop_yields(async || measure_request_ms(&layer, "/", 200, &[]).await).await;
}
