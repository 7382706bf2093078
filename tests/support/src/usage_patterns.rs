//! Common patterns of Tokio I/O code. Each program sends indefinitely and panics on any error. The tests and
//! the soak benchmark share them.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::http::{Request, Response};
use futures_util::future::{BoxFuture, join, join_all};
use futures_util::{FutureExt, SinkExt, StreamExt, stream};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, copy, sink, split};
use tokio::time::{Instant, interval, sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::protocol::Role;

pub trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Socket for T {}

impl Connection for Box<dyn Socket> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

/// Opens a connection and returns its two ends. The first end is throttled.
pub type Connect = Arc<dyn Fn() -> BoxFuture<'static, [Box<dyn Socket>; 2]> + Send + Sync>;

pub type UsagePattern = fn(Connect) -> BoxFuture<'static, ()>;

pub const USAGE_PATTERNS: [(&str, UsagePattern); 9] = [
    ("a select! loop", |connect| run_select_loop(connect).boxed()),
    ("timeouts around everything", |connect| run_with_timeouts(connect).boxed()),
    ("buffer_unordered", |connect| run_unordered_uploads(connect).boxed()),
    ("split halves", |connect| run_split_halves(connect).boxed()),
    ("copy_bidirectional", |connect| run_proxy(connect).boxed()),
    ("a WebSocket with pings", |connect| run_web_socket(connect).boxed()),
    ("HTTP/2 with many streams", |connect| run_http2_streams(connect).boxed()),
    ("a client with a pool", |connect| run_pooled_client(connect).boxed()),
    ("graceful shutdown", |connect| run_graceful_shutdowns(connect).boxed()),
];

static PAYLOAD: [u8; 20_000] = [7; 20_000];

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Opens a connection whose peer only reads. Returns the throttled end, and a task that yields the number of
/// bytes that the peer read before EOF.
async fn connect_to_read_only_peer(
    connect: &Connect,
) -> (Box<dyn Socket>, tokio::task::JoinHandle<io::Result<u64>>) {
    let [local, mut remote] = connect().await;
    (local, tokio::spawn(async move { copy(&mut remote, &mut sink()).await }))
}

async fn run_select_loop(connect: Connect) {
    let (mut socket, _) = connect_to_read_only_peer(&connect).await;
    let mut ticks = interval(ms(70));
    loop {
        tokio::select! {
            biased;
            result = socket.read_u8() => panic!("the peer never writes, but a read returned {result:?}"),
            _ = ticks.tick() => {}
            () = std::future::ready(()) => socket.write_all(&PAYLOAD[..1_024]).await.unwrap(),
        }
    }
}

async fn run_with_timeouts(connect: Connect) {
    let (mut socket, _) = connect_to_read_only_peer(&connect).await;
    for round in 0.. {
        _ = timeout(ms(1 << (round % 8)), socket.write(&PAYLOAD)).await.map(Result::unwrap);
        assert!(timeout(ms(round % 3), socket.read_u8()).await.is_err());
    }
}

async fn upload_bytes(connect: &Connect, len: usize) {
    let (mut socket, peer) = connect_to_read_only_peer(connect).await;
    socket.write_all(&PAYLOAD[..len]).await.unwrap();
    socket.shutdown().await.unwrap();
    assert_eq!(peer.await.unwrap().unwrap(), len as u64);
}

async fn run_unordered_uploads(connect: Connect) {
    let mut uploads = stream::iter(0..)
        .map(|index: usize| upload_bytes(&connect, 2_000 + index * 919 % 18_000))
        .buffer_unordered(8);
    while uploads.next().await.is_some() {
        sleep(ms(100)).await;
    }
}

async fn run_split_halves(connect: Connect) {
    let [(mut reader, mut writer), (mut peer_reader, mut peer_writer)] = connect().await.map(split);
    // The two readers would wait for each other indefinitely, so the `JoinSet` aborts them when this future
    // is dropped.
    let mut readers = tokio::task::JoinSet::new();
    readers.spawn(async move { copy(&mut peer_reader, &mut peer_writer).await });
    readers.spawn(async move { copy(&mut reader, &mut sink()).await });
    copy(&mut tokio::io::repeat(7), &mut writer).await.unwrap();
}

async fn run_proxy(connect: Connect) {
    let (mut server, _) = connect_to_read_only_peer(&connect).await;
    let mut client = tokio::io::join(tokio::io::repeat(7), sink());
    tokio::io::copy_bidirectional(&mut client, &mut server).await.unwrap();
}

async fn run_web_socket(connect: Connect) {
    let [local, remote] = connect().await;
    let (mut sender, mut receiver) =
        WebSocketStream::from_raw_socket(local, Role::Client, None).await.split();
    let mut server = WebSocketStream::from_raw_socket(remote, Role::Server, None).await;
    let client = async {
        loop {
            tokio::select! {
                message = receiver.next() => assert!(message.unwrap().unwrap().is_ping()),
                sent = sender.send(Message::binary(&PAYLOAD[..1_000])) => sent.unwrap(),
            }
        }
    };
    let server = async {
        let mut pings = interval(ms(1_000));
        let mut last_pong = Instant::now();
        while last_pong.elapsed() < ms(10_000) {
            tokio::select! {
                _ = pings.tick() => server.send(Message::Ping(Bytes::new())).await.unwrap(),
                message = server.next() => if message.unwrap().unwrap().is_pong() {
                    last_pong = Instant::now();
                },
            }
        }
        panic!("no pong received for 10 s");
    };
    join(client, server).await;
}

fn build_request() -> Request<Full<Bytes>> {
    Request::post("http://127.0.0.1/").body(Full::from(&PAYLOAD[..5_000])).unwrap()
}

/// Responds with the length of the request body. Fails without a response if the client has disconnected.
async fn handle_request(request: Request<Incoming>) -> hyper::Result<Response<String>> {
    Ok(Response::new(request.collect().await?.to_bytes().len().to_string()))
}

async fn assert_response_body(response: Response<Incoming>) {
    assert_eq!(response.collect().await.unwrap().to_bytes(), "5000");
}

async fn run_http2_streams(connect: Connect) {
    let [local, remote] = connect().await.map(TokioIo::new);
    tokio::spawn(
        hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .serve_connection(remote, service_fn(handle_request)),
    );
    let (sender, connection) =
        hyper::client::conn::http2::handshake(TokioExecutor::new(), local).await.unwrap();
    tokio::spawn(connection);
    let stream = |mut sender: hyper::client::conn::http2::SendRequest<_>| async move {
        loop {
            assert_response_body(sender.send_request(build_request()).await.unwrap()).await;
        }
    };
    join_all(vec![sender; 50].into_iter().map(stream)).await;
}

async fn run_pooled_client(connect: Connect) {
    let connector = tower::service_fn(move |_| {
        connect().map(|[local, remote]| {
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(remote), service_fn(handle_request)),
            );
            Ok::<_, Infallible>(TokioIo::new(local))
        })
    });
    let client = Client::builder(TokioExecutor::new()).pool_max_idle_per_host(2).build(connector);
    let worker = |client: Client<_, _>| async move {
        loop {
            assert_response_body(client.request(build_request()).await.unwrap()).await;
        }
    };
    join_all(vec![client; 6].into_iter().map(worker)).await;
}

async fn run_graceful_shutdowns(connect: Connect) {
    for round in 0.. {
        let (mut socket, peer) = connect_to_read_only_peer(&connect).await;
        let mut written_bytes = 0;
        let mut signal = std::pin::pin!(sleep(ms(50 + round * 373 % 2_000)));
        loop {
            tokio::select! {
                () = &mut signal => break,
                result = socket.write(&PAYLOAD) => written_bytes += result.unwrap() as u64,
            }
        }
        socket.shutdown().await.unwrap();
        assert_eq!(peer.await.unwrap().unwrap(), written_bytes);
    }
}
