//! `Throttled` with the `futures-io` traits and with hyper-util's pooled client.

use std::io::{IoSlice, SeekFrom};

use futures_util::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeekExt, AsyncWriteExt, Cursor};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{HttpConnector, HttpInfo};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::{TcpListener, TcpStream};
use tokio_shaper::Throttled;
use tower::ServiceExt;

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn futures_io_traits_match_rate() {
    let data = random_bytes(100_000);
    let limiter = new_drained_bucket(100_000, 1_000);
    let mut file =
        Throttled::new(Cursor::new(Vec::new())).limit_writes(limiter.clone()).limit_reads(limiter.clone());
    let mut received = Vec::new();
    let mut lines = Vec::new();
    let transfer = async {
        let written_bytes =
            file.write_vectored(&[IoSlice::new(&data[..10]), IoSlice::new(&data[10..])]).await.unwrap();
        file.write_all(&data[written_bytes..]).await.unwrap();
        file.flush().await.unwrap();
        file.seek(SeekFrom::Start(0)).await.unwrap();
        file.read_to_end(&mut received).await.unwrap();
        file.seek(SeekFrom::Start(0)).await.unwrap();
        while file.read_until(b'\n', &mut lines).await.unwrap() > 0 {}
        file.close().await.unwrap();
    };
    assert_duration_near(measure_duration(transfer).await, 3_000, 15);
    assert!(received == data);
    assert!(lines == data);
    assert_eq!(limiter.stats().granted, 300_000);
}

#[tokio::test]
async fn pooled_client_is_throttled_by_connector() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(
        axum::serve(listener, axum::Router::new().fallback(async || vec![0_u8; 100_000])).into_future(),
    );

    let link = new_bucket(MB, 10_000);
    let start = std::time::Instant::now();
    let throttle_socket = move |socket: TokioIo<TcpStream>| {
        TokioIo::new(Throttled::new(socket.into_inner()).limit_reads(link.clone()))
    };
    let client = Client::builder(TokioExecutor::new())
        .build::<_, Empty<bytes::Bytes>>(HttpConnector::new().map_response(throttle_socket));
    for _ in 0..2 {
        let response =
            client.get(format!("http://127.0.0.1:{}", address.port()).parse().unwrap()).await.unwrap();
        assert_eq!(response.extensions().get::<HttpInfo>().unwrap().remote_addr(), address);
        assert_eq!(response.collect().await.unwrap().to_bytes().len(), 100_000);
    }
    assert!(start.elapsed() >= ms(180));
}

const _: () = {
    use tokio_shaper::{http, redis};
    const fn assert_unwind_safe<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe>() {}
    assert_unwind_safe::<(redis::Store, redis::ExactKeyed, redis::ExactGrant, http::Pace<()>)>();
};
