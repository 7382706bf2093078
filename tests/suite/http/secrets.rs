//! Checks that no response, log line or `Debug` output contains a key or a password.

use std::convert::Infallible;

use axum::http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tokio_shaper::Keyed;
use tokio_shaper::http::{Forwarding, KeyBy, PaceLayer, RateLimitLayer, ThrottledBody};
use tower::{Layer, ServiceExt, service_fn};
use tracing_subscriber::util::SubscriberInitExt;

use test_support::http::{build_request, new_keyed_rule, send_request};
use test_support::paused::*;

#[track_caller]
fn assert_omits_secret(text: &str) {
    assert!(!text.to_lowercase().contains("secret"), "{text}");
}

#[tokio::test(start_paused = true)]
async fn server_layer_omits_header_values_from_responses_and_log() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let _subscriber_guard =
        tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish().set_default();
    let address = KeyBy::address_behind(Forwarding::Forwarded, ["10.0.0.0/8".parse().unwrap()]);
    let layer =
        RateLimitLayer::new(new_keyed_rule("blocked", address.and(KeyBy::header("key")))).quota_headers();
    for second_key in [b"sk-SECRET-1", b"sk-SECRET-2"] {
        let headers: [(_, &[u8]); 3] =
            [("forwarded", b"for=_hidden;token=SECRET"), ("key", b"sk-SECRET-1"), ("key", second_key)];
        let response = send_request(&layer, build_request("10.0.0.1", &headers)).await;
        assert_omits_secret(&format!("{response:?} {layer:?}"));
    }
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(log.contains("contains no address"), "{log}");
    assert_omits_secret(&log);
}

#[tokio::test(start_paused = true)]
async fn pace_layer_debug_omits_keys() {
    let layer = PaceLayer::per_host(Keyed::new(bucket_policy(1, 1)));
    let service = layer.layer(service_fn(|_| async { Ok::<_, Infallible>(Response::new(())) }));
    let request = Request::get("https://user:SECRET@secret.test/").body(()).unwrap();
    service.clone().oneshot(request).await.unwrap();
    assert_omits_secret(&format!("{layer:?}"));
}

#[tokio::test(start_paused = true)]
async fn throttled_body_debug_omits_buffered_data() {
    let data = bytes::Bytes::from("password=SECRET".repeat(100));
    let mut body = ThrottledBody::new(Full::new(data), new_bucket(10, 10));
    body.frame().await.unwrap().unwrap();
    assert_omits_secret(&format!("{body:?}"));
}
