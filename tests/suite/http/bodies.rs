//! `ThrottledBody` and `BandwidthLayer`.

use std::convert::Infallible;

use axum::http::{HeaderMap, Response};
use bytes::Bytes;
use http_body::Body;
use http_body_util::{BodyExt, Full};
use tokio_shaper::Keyed;
use tokio_shaper::http::{BandwidthLayer, KeyBy, ThrottledBody};
use tokio_shaper::test::Timeline;
use tower::{Layer, ServiceExt, service_fn};

use test_support::http::build_request;
use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn frames_are_split_without_copying_and_size_hint_stays_exact() {
    let data = Bytes::from(random_bytes(11_000));
    let limiter = new_bucket(10_000, 1_000);
    let timeline = Timeline::new();
    let mut body = ThrottledBody::new(Full::new(data.clone()), limiter.clone());
    while !body.is_end_stream() {
        assert_eq!(body.size_hint().exact(), Some(11_000 - timeline.total()));
        let chunk = body.frame().await.unwrap().unwrap().into_data().unwrap();
        assert_eq!(chunk.as_ptr(), data[timeline.total() as usize..].as_ptr());
        timeline.record(chunk.len() as u64);
    }
    assert_eq!((timeline.total(), timeline.end(), body.size_hint().exact()), (11_000, secs(1), Some(0)));
    timeline.assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn trailers_follow_data_and_cost_no_tokens() {
    let trailers = HeaderMap::from_iter([(axum::http::header::ETAG, 7.into())]);
    let body = Full::new(&b"0123456789"[..]).with_trailers(std::future::ready(Some(Ok(trailers.clone()))));
    let started_at = tokio::time::Instant::now();
    let collected = ThrottledBody::new(body, new_drained_bucket(5, 2)).collect().await.unwrap();
    assert_eq!((collected.trailers(), started_at.elapsed()), (Some(&trailers), secs(2)));
    assert_eq!(collected.to_bytes(), "0123456789");
}

#[tokio::test(start_paused = true)]
async fn bandwidth_layer_throttles_both_directions_per_client() {
    let layer = BandwidthLayer::new()
        .requests(new_drained_bucket(3_000, 100))
        .responses_by(Keyed::new(bucket_policy(1_000, 100)), KeyBy::address());
    let echo_service = service_fn(|request: axum::http::Request<ThrottledBody<Full<Bytes>>>| async {
        Ok::<_, Infallible>(Response::new(Full::new(request.into_body().collect().await?.to_bytes())))
    });
    let fetch_echo = async |peer| {
        let response = layer
            .layer(echo_service)
            .oneshot(build_request(peer, &[]).map(|()| Full::from(random_bytes(1_000))))
            .await
            .unwrap();
        assert_eq!(response.into_body().collect().await.unwrap().to_bytes(), random_bytes(1_000));
    };
    let durations = tokio::join!(
        measure_duration(fetch_echo("192.0.2.1")),
        measure_duration(fetch_echo("192.0.2.1")),
        measure_duration(fetch_echo("192.0.2.2"))
    );
    assert_duration_near(durations.0.max(durations.1), 2_900, 30);
    assert_duration_near(durations.2, 1_900, 30);
}
