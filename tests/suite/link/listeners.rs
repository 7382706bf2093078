//! Connecting, accepting and cutting single connections, also with axum, hyper-util and tonic.

use std::io::ErrorKind::{ConnectionAborted, ConnectionRefused, ConnectionReset};
use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::routing::get;
use axum::serve::ListenerExt;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::link::Link;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn connect_and_request_take_one_round_trip_each() {
    let link = Link::new().latency(ms(70));
    link.down().set_latency(ms(30));
    let (connector, listener) = link.listen();
    let start = Instant::now();
    let mut client = connector.connect().await.unwrap();
    assert_eq!(start.elapsed(), ms(100));
    client.write_u8(7).await.unwrap();
    let mut server = listener.accept().await.unwrap();
    assert_eq!(start.elapsed(), ms(170));
    let byte = server.read_u8().await.unwrap();
    server.write_u8(byte).await.unwrap();
    assert_eq!(client.read_u8().await.unwrap(), 7);
    assert_eq!(start.elapsed(), ms(200));
}

#[tokio::test(start_paused = true)]
async fn dropped_listener_refuses_new_connections_and_resets_unaccepted_ones() {
    let link = Link::new().latency(ms(50));
    let (connector, listener) = link.listen();
    let mut accepted_client = connector.connect().await.unwrap();
    let mut accepted_server = listener.accept().await.unwrap();
    let unaccepted_clients = tokio::try_join!(connector.connect(), connector.connect()).unwrap();
    timeout(ms(1), listener.accept()).await.unwrap_err();
    drop(listener);

    let start = Instant::now();
    assert_eq!(connector.connect().await.unwrap_err().kind(), ConnectionRefused);
    assert_eq!(start.elapsed(), ms(100));
    for mut client in <[_; 2]>::from(unaccepted_clients) {
        assert_eq!(client.read_u8().await.unwrap_err().kind(), ConnectionReset);
    }
    accepted_client.write_u8(7).await.unwrap();
    assert_eq!(accepted_server.read_u8().await.unwrap(), 7);
    assert_eq!(link.connections().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn connect_waits_through_stall_in_either_direction() {
    // The request has already arrived when a stall of only the down direction ends.
    type Selector = fn(&Link) -> tokio_shaper::link::Handle;
    let cases: [(Selector, u64, u64); 4] =
        [(Link::up, 50, 9_100), (Link::down, 50, 9_050), (Link::handle, 50, 9_100), (Link::up, 0, 9_001)];
    for (select_direction, latency_ms, expected_ms) in cases {
        let link = Link::new().latency(ms(latency_ms));
        let (connector, _listener) = link.listen();
        select_direction(&link).stall();
        let connect = async { connector.connect().await.unwrap() };
        let (elapsed, ()) = tokio::join!(measure_duration(connect), async {
            sleep(secs(9)).await;
            select_direction(&link).resume();
        });
        assert_eq!(elapsed, ms(expected_ms));
    }
}

#[tokio::test(start_paused = true)]
async fn cancelled_connect_opens_nothing_and_cancelled_accept_loses_nothing() {
    let link = Link::new().latency(ms(50));
    let (connector, listener) = link.listen();
    timeout(ms(99), connector.connect()).await.unwrap_err();
    timeout(secs(9), listener.accept()).await.unwrap_err();
    assert!(link.connections().is_empty());

    for number in 0..3 {
        connector.connect().await.unwrap().write_u8(number).await.unwrap();
        timeout(ms(1), listener.accept()).await.unwrap_err();
        assert_eq!(listener.accept().await.unwrap().read_u8().await.unwrap(), number);
    }
    drop(connector);
    timeout(secs(9), listener.accept()).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn cut_of_one_connection_leaves_other_with_whole_rate() {
    let link = super::pairs::new_link(100_000, 50);
    let (mut first_client, mut first_server) = link.pair();
    let (mut second_client, mut second_server) = link.pair();
    first_client.write_all(&[1; 3_000]).await.unwrap();
    second_client.write_all(&[2; 1_000]).await.unwrap();
    first_server.connection().cut(ConnectionAborted);
    assert_eq!(first_server.read_u8().await.unwrap_err().kind(), ConnectionAborted);
    assert_eq!(first_client.write_u8(1).await.unwrap_err().kind(), ConnectionAborted);
    assert_eq!(
        measure_duration(async { second_server.read_exact(&mut [0; 1_000]).await.unwrap() }).await,
        ms(60)
    );

    // The handle of a closed connection does not affect the connection that reuses its storage.
    let stale_handle = first_client.connection();
    drop((first_client, first_server));
    let (mut third_client, _third_server) = link.pair();
    stale_handle.cut(ConnectionAborted);
    link.connections()[0].cut(ConnectionReset);
    assert_eq!(second_client.write_u8(1).await.unwrap_err().kind(), ConnectionReset);
    third_client.write_u8(1).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn hyper_client_reuses_connection_to_axum_and_reconnects_after_cut() {
    let link = Link::new().latency(ms(50));
    let (connector, listener) = link.listen();
    let app =
        Router::new().route("/", get(async |ConnectInfo(peer): ConnectInfo<SocketAddr>| peer.to_string()));
    let service = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(axum::serve(listener.tap_io(|_| {}), service).into_future());
    let client = Client::builder(TokioExecutor::new()).build::<_, Body>(connector);
    let fetch_peer = async || {
        let start = Instant::now();
        let response = client.get("http://127.0.0.1/".parse().unwrap()).await.unwrap();
        (response.collect().await.unwrap().to_bytes(), start.elapsed())
    };
    assert_eq!(fetch_peer().await, ("127.0.0.1:49152".into(), ms(200)));
    assert_eq!(fetch_peer().await, ("127.0.0.1:49152".into(), ms(100)));
    link.connections()[0].cut(ConnectionReset);
    sleep(ms(1)).await;
    assert_eq!(fetch_peer().await, ("127.0.0.1:49153".into(), ms(200)));
}

#[tokio::test(start_paused = true)]
async fn tonic_call_takes_two_round_trips_including_connect() {
    let (connector, listener) = Link::new().latency(ms(50)).listen();
    let (_reporter, health) = tonic_health::server::health_reporter();
    tokio::spawn(axum::serve(listener, tonic::service::Routes::new(health).into_axum_router()).into_future());
    let start = Instant::now();
    let endpoint = tonic::transport::Endpoint::from_static("http://127.0.0.1");
    let mut client = HealthClient::new(endpoint.connect_with_connector(connector).await.unwrap());
    client.check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(start.elapsed(), ms(200));
}
