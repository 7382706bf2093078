//! Real servers and clients on loopback, in real time.

use std::net::SocketAddr;
use std::process::Stdio;
use std::time::Instant;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::process::{Child, Command};
use tokio_shaper::Policy;
use tokio_shaper::http::{BandwidthLayer, KeyBy, Mode, RateLimitLayer, Rule, ShapedListener};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::examples::{build_example_command, expect_stdout};
use test_support::http::{get_header, new_keyed_rule};
use test_support::paused::*;

/// Serves `app` on a free loopback port, and returns its address.
pub(super) async fn spawn_server(
    app: Router,
    configure_listener: impl FnOnce(ShapedListener<TcpListener>) -> ShapedListener<TcpListener>,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let listener = configure_listener(ShapedListener::new(listener)).with_connect_info();
    tokio::spawn(async {
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
    });
    address
}

/// Starts the gateway example, and returns its process and the address on which it listens.
pub(super) async fn start_gateway(args: &[&str]) -> (Child, String) {
    let mut gateway = build_example_command("gateway").args(args).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(gateway.stdout.as_mut().unwrap()).lines().next_line().await.unwrap().unwrap();
    (gateway, line.strip_prefix("listening on ").unwrap().to_owned())
}

async fn fetch_response(
    address: SocketAddr,
    path: &str,
    is_http2: bool,
) -> axum::http::Response<bytes::Bytes> {
    let client = Client::builder(TokioExecutor::new()).http2_only(is_http2).build_http::<Body>();
    let (parts, body) =
        client.get(format!("http://{address}{path}").parse().unwrap()).await.unwrap().into_parts();
    axum::http::Response::from_parts(parts, body.collect().await.unwrap().to_bytes())
}

#[tokio::test]
async fn request_and_bandwidth_limits_apply_over_http_1_and_2() {
    for is_http2 in [false, true] {
        let started_at = Instant::now();
        let bandwidth_layer = BandwidthLayer::new().responses(new_drained_bucket(MB, 10_000));
        let app = Router::new()
            .route("/a/{id}", get(random_bytes(200_000)))
            .route("/b", get("b"))
            .layer(bandwidth_layer);
        let address = spawn_server(
            app.layer(RateLimitLayer::new(new_keyed_rule("1/h", KeyBy::address().and(KeyBy::route())))),
            |listener| listener,
        )
        .await;
        let response = fetch_response(address, "/a/1", is_http2).await;
        assert!(response.body() == &random_bytes(200_000) && started_at.elapsed() >= ms(199));
        assert_eq!(get_header(&response, "content-length").unwrap(), "200000");
        let denial = fetch_response(address, "/a/2", is_http2).await;
        assert!(
            denial.status() == 429
                && get_header(&denial, "retry-after").is_some()
                && denial.body() == "Too many requests.\n"
        );
        assert_eq!(fetch_response(address, "/b", is_http2).await.status(), 200);
    }
}

#[tokio::test]
async fn listener_throttles_accepts_and_connections() {
    let started_at = Instant::now();
    let accept_limiter = new_drained_bucket(20, 1);
    let write_limiter = new_drained_bucket(MB, 10_000);
    let app = Router::new().route("/", get(random_bytes(100_000))).route("/small", get(""));
    let address = spawn_server(app, |listener| {
        listener.accepts(accept_limiter.clone()).writes(write_limiter.clone(), bucket_policy(400_000, 1_000))
    })
    .await;
    futures_util::future::join_all((0..4).map(|_| fetch_response(address, "/small", false))).await;
    assert!(started_at.elapsed() >= ms(199) && accept_limiter.stats().granted == 4);
    assert!(
        measure_duration(async {
            assert!(fetch_response(address, "/", false).await.body() == &random_bytes(100_000))
        })
        .await
            >= ms(235)
    );
    assert!(write_limiter.stats().granted > 100_000);
}

#[tokio::test]
async fn disconnect_during_delay_releases_permit() {
    assert_disconnect_releases_permit(b"GET / HTTP/1.1\r\nhost: test\r\n\r\n").await;
}

#[tokio::test]
async fn disconnect_during_delay_releases_permit_if_earlier_layer_read_body() {
    let head = b"POST / HTTP/1.1\r\nhost: test\r\ncontent-length: 50000\r\n\r\n";
    assert_disconnect_releases_permit(&[&head[..], &[0; 50_000]].concat()).await;
}

async fn read_body(
    request: axum::extract::Request,
) -> Result<axum::extract::Request, axum::http::StatusCode> {
    let (parts, body) = request.into_parts();
    let body =
        axum::body::to_bytes(body, 65_536).await.map_err(|_| axum::http::StatusCode::PAYLOAD_TOO_LARGE)?;
    Ok(axum::extract::Request::from_parts(parts, body.into()))
}

async fn assert_disconnect_releases_permit(request: &[u8]) {
    let limiter = tokio_shaper::Limiter::new("1/h,initial=0".parse().unwrap());
    let layer = RateLimitLayer::new(Rule::global(limiter.clone()))
        .mode(Mode::Delay { max_wait: secs(86_400), max_waiting: 1 });
    let app = Router::new().route("/", axum::routing::any("")).layer(layer.clone());
    let address =
        spawn_server(app.layer(axum::middleware::map_request(read_body)), |listener| listener).await;
    let wait_for_waiter_count = async |count| {
        let poll_counts = async {
            while (layer.stats().waiting, limiter.stats().waiters) != (count, count) {
                tokio::time::sleep(ms(5)).await;
            }
        };
        tokio::time::timeout(secs(30), poll_counts).await.unwrap();
    };
    let mut client = TcpStream::connect(address).await.unwrap();
    client.write_all(request).await.unwrap();
    wait_for_waiter_count(1).await;
    assert_eq!(fetch_response(address, "/", false).await.status(), 429);
    drop(client);
    wait_for_waiter_count(0).await;
    let remove_limit = async {
        wait_for_waiter_count(1).await;
        limiter.set_policy(Policy::unlimited());
    };
    assert_eq!(tokio::join!(fetch_response(address, "/", false), remove_limit).0.status(), 200);
}

#[tokio::test]
async fn denied_grpc_call_has_status_resource_exhausted() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (_reporter, health)) =
        (listener.local_addr().unwrap(), tonic_health::server::health_reporter());
    let insert_peer_layer =
        tower::util::MapRequestLayer::new(|mut request: axum::http::Request<tonic::body::Body>| {
            let peer = request
                .extensions()
                .get::<tonic::transport::server::TcpConnectInfo>()
                .and_then(|info| info.remote_addr());
            request.extensions_mut().insert(peer.unwrap());
            request
        });
    let mut server = tonic::transport::Server::builder()
        .layer(insert_peer_layer)
        .layer(RateLimitLayer::new(new_keyed_rule("1/h", KeyBy::address())).grpc_status());
    tokio::spawn(
        server.add_service(health).serve_with_incoming(tonic::transport::server::TcpIncoming::from(listener)),
    );

    let channel =
        tonic::transport::Endpoint::new(format!("http://{address}")).unwrap().connect().await.unwrap();
    let mut client = HealthClient::new(channel);
    client.check(HealthCheckRequest::default()).await.unwrap();
    let status = client.check(HealthCheckRequest::default()).await.unwrap_err();
    assert!(
        status.code() == tonic::Code::ResourceExhausted
            && status.metadata().contains_key("grpc-retry-pushback-ms")
    );
}

#[tokio::test]
async fn gateway_example_limits_curl_and_download_example() {
    let args =
        ["--listen", "127.0.0.1:0", "--per-client", "2/h", "--per-account", "1/h", "--download", "10MB/s"];
    let (_gateway, address) = start_gateway(&args).await;
    let port = address.parse::<SocketAddr>().unwrap().port();
    let build_url = |path: &str| format!("http://127.0.0.1:{port}{path}");
    for (path, header, expected) in [
        ("/", "a: b", "200"),
        ("/", "a: b", "200"),
        ("/", "x-forwarded-for: 192.0.2.1", "429"),
        ("/api/search", "x-api-key: ada", "200"),
        ("/api/report", "x-api-key: ada", "429"),
        ("/api/report", "x-api-key: bob", "200"),
    ] {
        let mut curl = Command::new("curl");
        let text = expect_stdout(
            curl.args(["--silent", "--include", "--noproxy", "*", "--header", header, &build_url(path)])
                .output()
                .await
                .unwrap(),
        );
        assert!(
            text.starts_with(&format!("HTTP/1.1 {expected}")) && text.contains("x-ratelimit-remaining"),
            "{text}"
        );
        assert_eq!(text.contains("retry-after"), expected == "429");
    }

    let directory = tempfile::tempdir().unwrap();
    for (rate, min_duration_ms) in [("unlimited", 199), ("5MB/s", 490)] {
        let started_at = Instant::now();
        let file = directory.path().join(min_duration_ms.to_string());
        expect_stdout(
            build_example_command("download")
                .args(["--rate", rate, &build_url("/download")])
                .arg(&file)
                .output()
                .await
                .unwrap(),
        );
        assert!(
            started_at.elapsed() >= ms(min_duration_ms) && std::fs::read(&file).unwrap() == [0; 3_000_000]
        );
    }
}

#[tokio::test]
async fn throttled_upload_does_not_block_other_streams_of_http_2_connection() {
    let (_gateway, address) = start_gateway(&["--listen", "127.0.0.1:0", "--upload", "1kB/s"]).await;
    let port = address.parse::<SocketAddr>().unwrap().port();
    let client = Client::builder(TokioExecutor::new()).http2_only(true).build_http::<Body>();
    let send_upload = |size| {
        let request = axum::http::Request::post(format!("http://127.0.0.1:{port}/upload"));
        client.request(request.body(vec![0; size].into()).unwrap())
    };
    send_upload(1).await.unwrap();
    let large_uploads = [(); 3].map(|()| tokio::spawn(send_upload(3_000_000)));
    tokio::time::sleep(ms(500)).await;
    // With hyper's default flow-control windows, the large uploads would block this one for most of a minute.
    let small_response = tokio::time::timeout(secs(20), send_upload(100)).await.unwrap().unwrap();
    assert_eq!(small_response.into_body().collect().await.unwrap().to_bytes(), "100 bytes\n");
    assert!(large_uploads.iter().all(|upload| !upload.is_finished()));
}
