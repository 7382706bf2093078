//! The HTTP layers outside and inside tower's layers, whose `poll_ready` reserves capacity.

use axum::body::Body;
use axum::http::Request;
use futures_util::future::join_all;
use tokio::time::timeout;
use tokio_shaper::http::{BandwidthLayer, KeyBy, Mode, PaceLayer, RateLimitLayer};
use tower::{Layer, ServiceExt};

use test_support::http::count_only_failures;
use test_support::http::new_keyed_rule;
use test_support::paused::*;
use test_support::tower_stacks::*;

#[tokio::test(start_paused = true)]
async fn each_layer_responds_in_every_stack() {
    let delay_mode = Mode::Delay { max_wait: secs(20), max_waiting: 10 };
    let build_address_layer = |policy| RateLimitLayer::new(new_keyed_rule(policy, KeyBy::address()));
    let build_failure_layer =
        || RateLimitLayer::new(count_only_failures(new_keyed_rule("1/s", KeyBy::address())));
    assert_responds_in_every_stack("plain", |inner| with_rate_limit(&build_address_layer("9/s"), inner))
        .await;
    assert_responds_in_every_stack("headers", |inner| {
        with_rate_limit(&build_address_layer("9/s").quota_headers(), inner)
    })
    .await;
    assert_responds_in_every_stack("dry run", |inner| {
        with_rate_limit(&build_address_layer("1/h").mode(Mode::DryRun), inner)
    })
    .await;
    assert_responds_in_every_stack("delay", |inner| {
        with_rate_limit(&build_address_layer("1/s").mode(delay_mode), inner)
    })
    .await;
    assert_responds_in_every_stack("failures", |inner| {
        with_rate_limit(&build_failure_layer().mode(delay_mode), inner)
    })
    .await;
    assert_responds_in_every_stack("pace", |inner| Stack::new(PaceLayer::new(new_bucket(1, 1)).layer(inner)))
        .await;
    assert_responds_in_every_stack("bandwidth", |inner| {
        let inner = inner.map_request(|request: Request<_>| request.map(drop));
        let throttled_service = BandwidthLayer::new().responses(new_bucket(1, 1)).layer(inner);
        Stack::new(throttled_service.map_response(|response| response.map(Body::new)))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn denied_or_delayed_request_holds_no_inner_permit() {
    for mode in [Mode::Refuse, Mode::Delay { max_wait: secs(600), max_waiting: 10 }] {
        for tower_layer in [TowerLayer::ConcurrencyLimit, TowerLayer::Buffer, TowerLayer::LoadShed] {
            let layer = RateLimitLayer::new(new_keyed_rule("1/min", KeyBy::address())).mode(mode);
            let mut limited_client = with_rate_limit(&layer, tower_layer.wrap(new_inner_service()));
            let mut other_client = limited_client.clone();
            assert_eq!(call_stack(&mut limited_client, false, CLIENT_ADDRESS).await.await, 200);
            let excess_responses = [
                call_stack(&mut limited_client, false, CLIENT_ADDRESS).await,
                call_stack(&mut limited_client, false, CLIENT_ADDRESS).await,
            ];
            let other_response =
                timeout(ms(20), async { call_stack(&mut other_client, false, "192.0.2.2").await.await });
            assert_eq!(other_response.await, Ok(200), "{mode:?}, {tower_layer:?}");
            assert_eq!(join_all(excess_responses).await, [if mode == Mode::Refuse { 429 } else { 200 }; 2]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn outer_timeout_releases_delay_permit_and_inner_timeout_starts_after_delay() {
    let build_layer = || {
        RateLimitLayer::new(new_keyed_rule("1/min", KeyBy::address()))
            .mode(Mode::Delay { max_wait: secs(60), max_waiting: 1 })
    };
    let mut outer_timeout_stack =
        TowerLayer::Timeout.wrap(with_rate_limit(&build_layer(), new_inner_service()));
    for expected in [200, 0, 200] {
        assert_eq!(call_stack(&mut outer_timeout_stack, false, CLIENT_ADDRESS).await.await, expected);
    }
    let mut inner_timeout_stack =
        with_rate_limit(&build_layer(), TowerLayer::Timeout.wrap(new_inner_service()));
    for _ in 0..3 {
        assert_eq!(call_stack(&mut inner_timeout_stack, false, CLIENT_ADDRESS).await.await, 200);
    }
}
