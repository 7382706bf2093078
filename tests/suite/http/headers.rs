//! The response headers that report a client's remaining quota.

use std::convert::Infallible;

use axum::body::Body;
use axum::http::{Response, StatusCode};
use tokio_shaper::http::{IetfDraft, KeyBy, RateLimitLayer, Rule};
use tokio_shaper::{Keyed, Limiter};
use tower::{ServiceBuilder, ServiceExt};

use test_support::http::{build_request, get_header, new_keyed_rule, send_request};
use test_support::paused::*;

const PEER_A: &str = "192.0.2.1";

fn build_address_layer(policy: &str) -> RateLimitLayer {
    RateLimitLayer::new(new_keyed_rule(policy, KeyBy::address()))
}

/// Formats the status and the `X-RateLimit-*` headers as `status: limit remaining reset`, with `-` for an absent one.
fn format_x_ratelimit<B>(response: &Response<B>) -> String {
    let format_header = |name| get_header(response, &format!("x-ratelimit-{name}")).unwrap_or("-".into());
    format!(
        "{}: {}",
        response.status().as_u16(),
        ["limit", "remaining", "reset"].map(format_header).join(" ")
    )
}

/// Returns the values of `RateLimit-Policy` and `RateLimit`, each joined into one list.
fn collect_ietf_headers<B>(response: &Response<B>) -> [String; 2] {
    let collect_values =
        |name| Vec::from_iter(response.headers().get_all(name).iter().map(|value| value.to_str().unwrap()));
    ["ratelimit-policy", "ratelimit"].map(|name| collect_values(name).join(", "))
}

/// Sends one request through `outer` and then `inner`.
async fn send_through_layers(outer: &RateLimitLayer, inner: &RateLimitLayer) -> Response<()> {
    let handler = async |_| Ok::<_, Infallible>(Response::new(Body::empty()));
    let service = ServiceBuilder::new().layer(outer).layer(inner).service_fn(handler);
    service.oneshot(build_request(PEER_A, &[])).await.unwrap().map(drop)
}

#[tokio::test(start_paused = true)]
async fn nested_layers_report_most_restrictive_limit() {
    for policies in [["100/min", "1/min"], ["1/min", "100/min"], ["1/s", "1/min"]] {
        let [outer, inner] = policies.map(|policy| build_address_layer(policy).quota_headers());
        assert_eq!(
            format_x_ratelimit(&send_through_layers(&outer, &inner).await),
            "200: 1 0 60",
            "{policies:?}"
        );
        tokio::time::advance(secs(1)).await;
        assert_eq!(
            format_x_ratelimit(&send_through_layers(&outer, &inner).await),
            "429: 1 0 59",
            "{policies:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn outer_layer_adds_no_headers_to_inner_denial() {
    for status in [StatusCode::TOO_MANY_REQUESTS, StatusCode::SERVICE_UNAVAILABLE] {
        let outer = build_address_layer("100/min").quota_headers().ietf_headers(IetfDraft::V12);
        let inner = build_address_layer("1/min").status(status);
        assert_eq!(format_x_ratelimit(&send_through_layers(&outer, &inner).await), "200: 100 99 1");
        let denial = send_through_layers(&outer, &inner).await;
        assert_eq!(format_x_ratelimit(&denial), format!("{}: - - -", status.as_u16()));
        assert_eq!(collect_ietf_headers(&denial), ["", ""]);
    }
}

#[tokio::test(start_paused = true)]
async fn reported_rule_has_fewest_remaining_requests() {
    let layer = build_address_layer("3/min")
        .rule(new_keyed_rule("14/min", KeyBy::address()).cost(|_| 10))
        .quota_headers();
    assert_eq!(format_x_ratelimit(&send_request(&layer, build_request(PEER_A, &[])).await), "200: 14 4 43");
    assert_eq!(format_x_ratelimit(&send_request(&layer, build_request(PEER_A, &[])).await), "429: 14 4 43");
}

#[tokio::test(start_paused = true)]
async fn nested_layers_compare_by_request_cost_and_blocked_key_has_no_reset() {
    let inner = RateLimitLayer::new(new_keyed_rule("30/min", KeyBy::address()).cost(|_| 10)).quota_headers();
    assert_eq!(
        format_x_ratelimit(&send_through_layers(&build_address_layer("6/min").quota_headers(), &inner).await),
        "200: 30 20 20"
    );
    assert_eq!(
        format_x_ratelimit(
            &send_request(&build_address_layer("blocked").quota_headers(), build_request(PEER_A, &[])).await
        ),
        "429: 0 0 -"
    );
}

#[tokio::test(start_paused = true)]
async fn headers_report_restrictive_parent_or_pause() {
    for is_materialized in [false, true] {
        let parent = Limiter::new("2/h".parse().unwrap());
        let clients = Keyed::builder("100/min".parse().unwrap()).parent(parent).build().unwrap();
        let _handle =
            is_materialized.then(|| clients.limiter(&PEER_A.parse::<std::net::IpAddr>().unwrap().into()));
        let layer = RateLimitLayer::new(Rule::keyed(clients, KeyBy::address())).quota_headers();
        assert_eq!(
            format_x_ratelimit(&send_request(&layer, build_request(PEER_A, &[])).await),
            "200: 2 1 1800"
        );
    }
    let limiter = new_bucket(10, 10);
    limiter.pause_for(secs(30));
    let layer = RateLimitLayer::new(Rule::global(limiter)).quota_headers();
    assert_eq!(format_x_ratelimit(&send_request(&layer, build_request(PEER_A, &[])).await), "429: 10 0 30");
}

#[tokio::test(start_paused = true)]
async fn ietf_headers_match_selected_draft() {
    for (draft, expected_parameters) in
        [(IetfDraft::V10, "r=19;t=1"), (IetfDraft::V11, "r=19;t=1"), (IetfDraft::V12, "a=19;w=1")]
    {
        let response = send_request(
            &build_address_layer("4/s,burst=20").ietf_headers(draft),
            build_request(PEER_A, &[]),
        )
        .await;
        assert_eq!(
            collect_ietf_headers(&response),
            ["\"20-in-5s\";q=20;w=5".into(), format!("\"20-in-5s\";{expected_parameters}")]
        );
        assert_eq!(format_x_ratelimit(&response), "200: - - -");
    }
    for (policy, expected) in [
        ("100/min,fixed-window", [r#""100-in-60s";q=100;w=60"#, r#""100-in-60s";a=99;w=60"#]),
        ("5/100ms,sliding-log", [r#""50-in-1s";q=50;w=1"#, r#""50-in-1s";a=4;w=1"#]),
        ("3/1500ms", [r#""4-in-2s";q=4;w=2"#, r#""4-in-2s";a=2;w=1"#]),
        ("10/s,leaky-bucket", [r#""10-in-1s";q=10;w=1"#, r#""10-in-1s";a=0;w=1"#]),
        ("0/s,burst=5", [r#""5";q=5"#, r#""5";a=4"#]),
        ("blocked", [r#""0";q=0"#, r#""0";a=0"#]),
        ("unlimited", ["", ""]),
    ] {
        let response = send_request(
            &build_address_layer(policy).ietf_headers(IetfDraft::V12),
            build_request(PEER_A, &[]),
        )
        .await;
        assert_eq!(collect_ietf_headers(&response), expected, "{policy}");
    }
    // The policy has the longest possible integers.
    let slow_layer = RateLimitLayer::new(Rule::global(new_bucket(1, 1 << 62))).ietf_headers(IetfDraft::V12);
    let [policy, _] = collect_ietf_headers(&send_request(&slow_layer, build_request(PEER_A, &[])).await);
    assert_eq!(policy, r#""N-in-Ns";q=N;w=N"#.replace('N', "999999999999999"));
    let high_rate_layer =
        RateLimitLayer::new(Rule::global(new_bucket(1 << 62, 1 << 62))).ietf_headers(IetfDraft::V12);
    assert!(
        collect_ietf_headers(&send_request(&high_rate_layer, build_request(PEER_A, &[])).await)[0]
            .ends_with(";q=999999999999999;w=1")
    );
}

#[tokio::test(start_paused = true)]
async fn each_layer_appends_ietf_item_and_denial_window_ends_at_retry_time() {
    let [outer, inner] =
        ["100/h", "2/min"].map(|policy| build_address_layer(policy).ietf_headers(IetfDraft::V12));
    let admitted_headers = collect_ietf_headers(&send_through_layers(&outer, &inner).await);
    assert_eq!(admitted_headers[1], r#""2-in-60s";a=1;w=30, "100-in-3600s";a=99;w=36"#);
    send_through_layers(&outer, &inner).await;
    let denial = send_through_layers(&outer, &inner).await;
    assert_eq!(collect_ietf_headers(&denial)[1], r#""2-in-60s";a=0;w=30"#);
    assert_eq!(get_header(&denial, "retry-after").unwrap(), "30");
}
