//! Round-trip counts of HTTP/1, HTTP/2 and TLS over a link with a one-way latency of 50 ms.

use std::convert::Infallible;

use axum::body::Bytes;
use axum::http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::service::service_fn;
use hyper::{client, server};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_shaper::Rate;
use tokio_shaper::link::{End, Link};

use test_support::paused::*;

fn new_pair() -> (End, End) {
    Link::new().rate(Rate::per_second(100_000)).latency(ms(50)).pair()
}

fn build_request() -> Request<Full<Bytes>> {
    Request::get("http://127.0.0.1/").body(Full::default()).unwrap()
}

async fn handle_request<B>(_: Request<B>) -> Result<Response<Full<Bytes>>, Infallible> {
    Ok(Response::new(Full::from(random_bytes(10_000))))
}

async fn assert_response_body(
    response: impl Future<Output = hyper::Result<Response<hyper::body::Incoming>>>,
) {
    assert!(response.await.unwrap().collect().await.unwrap().to_bytes() == random_bytes(10_000));
}

#[tokio::test(start_paused = true)]
async fn http1_request_takes_one_round_trip_plus_body_time() {
    let (client_end, server_end) = new_pair();
    tokio::spawn(
        server::conn::http1::Builder::new()
            .serve_connection(TokioIo::new(server_end), service_fn(handle_request)),
    );
    let (mut sender, connection) = client::conn::http1::handshake(TokioIo::new(client_end)).await.unwrap();
    tokio::spawn(connection);
    for _ in 0..3 {
        sender.ready().await.unwrap();
        // Transmitting the headers takes 1 ms in each direction.
        assert_duration_near(
            measure_duration(assert_response_body(sender.send_request(build_request()))).await,
            100 + 100 + 2,
            1,
        );
    }
}

#[tokio::test(start_paused = true)]
async fn http2_takes_one_round_trip_for_ten_requests() {
    let (client_end, server_end) = new_pair();
    let server = server::conn::http2::Builder::new(TokioExecutor::new());
    tokio::spawn(server.serve_connection(TokioIo::new(server_end), service_fn(handle_request)));
    let (mut sender, connection) =
        client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(client_end)).await.unwrap();
    tokio::spawn(connection);
    let responses = futures_util::future::join_all(
        (0..10).map(|_| assert_response_body(sender.send_request(build_request()))),
    );
    // The SETTINGS frames and the frame headers add about 500 bytes.
    assert_duration_near(measure_duration(responses).await, 100 + 1_000 + 5, 3);
}

#[tokio::test(start_paused = true)]
async fn tls_handshake_and_echo_take_one_round_trip_each() {
    let (client_end, server_end) = Link::new().latency(ms(50)).pair();
    let (connector, acceptor) = crate::io::real_io::new_tls_pair();
    tokio::spawn(async move {
        let mut server = acceptor.accept(server_end).await.unwrap();
        let byte = server.read_u8().await.unwrap();
        server.write_u8(byte).await.unwrap();
        server.shutdown().await.unwrap();
    });
    let start = tokio::time::Instant::now();
    let mut client = connector.connect("localhost".try_into().unwrap(), client_end).await.unwrap();
    assert_eq!(start.elapsed(), ms(100));
    client.write_u8(7).await.unwrap();
    assert_eq!(client.read_u8().await.unwrap(), 7);
    assert_eq!(start.elapsed(), ms(200));
}
