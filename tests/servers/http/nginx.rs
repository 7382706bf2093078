//! Tests with a real nginx, as a proxy for the gateway example and as a reference for the layer's behavior.
//!
//! Each client connects from its own loopback address.

use std::net::{Ipv4Addr, SocketAddr};
use std::process::Stdio;

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep_until};
use tokio_shaper::http::{Forwarding, KeyBy, Mode, RateLimitLayer, Rule};
use tokio_shaper::{ClientKey, Keyed};

use super::servers::{spawn_server, start_gateway};
use test_support::http::new_keyed_rule;
use test_support::paused::*;
use test_support::redis_server::{find_free_port, wait_until};

struct Nginx {
    address: SocketAddr,
    _process: Child,
    _directory: TempDir,
}

/// Starts nginx with `directives` applied to every path. Its zone `clients` has the rate that docs/http.md uses,
/// and its cache is named `pages`.
async fn start_nginx(directives: &str) -> Nginx {
    let address = SocketAddr::from((Ipv4Addr::LOCALHOST, find_free_port()));
    let directory = tempfile::tempdir().unwrap();
    let temp_path_directives =
        ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map(|kind| format!("{kind}_temp_path {kind};"));
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr crit; events {{}}
        http {{
            access_log off; {}
            limit_req_zone $binary_remote_addr zone=clients:1m rate=10r/s;
            proxy_cache_path cache keys_zone=pages:1m;
            server {{ listen {address}; root .; location / {{ {directives} }} }}
        }}",
        temp_path_directives.concat()
    );
    std::fs::write(directory.path().join("nginx.conf"), config).unwrap();
    std::fs::write(directory.path().join("page"), "hello").unwrap();
    let mut command = Command::new("nginx");
    command
        .arg("-p")
        .arg(directory.path())
        .args(["-c", "nginx.conf", "-e", "stderr"])
        .stdout(Stdio::null())
        .kill_on_drop(true);
    let process =
        command.spawn().unwrap_or_else(|error| panic!("cannot start nginx ({error}): run scripts/test"));
    wait_until("nginx listens", async || TcpStream::connect(address).await.is_ok()).await;
    Nginx { address, _process: process, _directory: directory }
}

/// Connects to `server` from `127.0.0.{client}`.
async fn connect_from(client: u8, server: SocketAddr) -> TcpStream {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, client], 0).into()).expect(
        "cannot bind the client's loopback address; on macOS, add the aliases that CONTRIBUTING.md lists",
    );
    socket.connect(server).await.unwrap()
}

async fn fetch_raw_response(socket: TcpStream, path: &str, header: &str) -> String {
    send_raw_request(socket, &format!("GET {path}"), header).await
}

async fn send_raw_request(mut socket: TcpStream, method_and_path: &str, headers: &str) -> String {
    let request =
        format!("{method_and_path} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{headers}\r\n\r\n");
    socket.write_all(request.as_bytes()).await.unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).await.unwrap();
    response
}

#[tokio::test]
async fn clients_behind_nginx_have_separate_keys_over_tcp_and_unix_socket() {
    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("limits.toml");
    let socket = format!("unix:{}/gateway", directory.path().display());
    std::fs::write(
        &config,
        "[keyed.client]\npolicy = '1/h'\noverrides = { '127.0.0.2' = '2/h', '127.0.0.3' = '3/h' }",
    )
    .unwrap();
    let config = config.to_str().unwrap();
    for listen_args in [&["--listen", "127.0.0.1:0", "--trust", "127.0.0.1/32"][..], &["--listen", &socket]] {
        let (_gateway, address) = start_gateway(&[listen_args, &["--config", config]].concat()).await;
        let proxy = start_nginx(&format!(
            "proxy_pass http://{address}; proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;"
        ))
        .await;
        for (client, limit) in [(2, 2), (3, 3), (4, 1), (5, 1)] {
            for attempt in 0..=limit {
                let forged_header = format!("x-forwarded-for: 127.0.0.3, 192.0.2.{attempt}");
                let response =
                    fetch_raw_response(connect_from(client, proxy.address).await, "/", &forged_header).await;
                let expected_status = if attempt < limit { "HTTP/1.1 200" } else { "HTTP/1.1 429" };
                let is_expected = response.starts_with(expected_status)
                    && response.contains(&format!("x-ratelimit-limit: {limit}\r"));
                assert!(is_expected, "client {client} to {address}: {response}");
            }
        }
    }
}

/// Sends 30 concurrent requests, and 10 more after 525 ms. Returns the status of each response and its arrival time in
/// units of 100 ms, sorted.
async fn send_bursts(client: u8, server: SocketAddr) -> Vec<(u16, u128)> {
    let sockets = join_all((0..40).map(|_| connect_from(client, server))).await;
    let started_at = Instant::now();
    let send_scheduled_request = async |(index, socket)| {
        sleep_until(started_at + ms(if index < 30 { 0 } else { 525 })).await;
        let status = fetch_raw_response(socket, "/page", "a: b").await[9..12].parse().unwrap();
        (status, (started_at.elapsed().as_millis() + 10) / 100)
    };
    let mut results = join_all(sockets.into_iter().enumerate().map(send_scheduled_request)).await;
    results.sort_unstable();
    results
}

#[tokio::test]
async fn documented_limit_req_equivalents_match_nginx() {
    let build_delay_mode = |max_wait_ms| Mode::Delay { max_wait: ms(max_wait_ms), max_waiting: 1_000 };
    let rows = [
        ("limit_req_zone $binary_remote_addr rate=10r/s", "10/s,leaky-bucket", Mode::Refuse, 2),
        ("limit_req burst=20 nodelay", "10/s,burst=21", Mode::Refuse, 26),
        ("limit_req burst=20", "10/s,leaky-bucket", build_delay_mode(2_000), 26),
        ("limit_req burst=20 delay=8", "10/s,burst=9", build_delay_mode(1_200), 26),
        ("limit_req_dry_run on", "10/s,leaky-bucket", Mode::DryRun, 40),
        ("limit_req_status 429", "10/s,leaky-bucket", Mode::Refuse, 2),
    ];
    for (row, policy, mode, expected_admitted_count) in rows {
        let guide_line = include_str!("../../../docs/http.md")
            .lines()
            .find(|line| line.starts_with(&format!("| `{row}`")));
        let specifies_policy = !row.starts_with("limit_req_") || row.contains("rate=");
        assert!(guide_line.is_some_and(|line| !specifies_policy || line.contains(policy)), "{row}");
        let (directives, status) = match row.split_once(' ').unwrap() {
            ("limit_req", options) => (format!("limit_req zone=clients {options};"), 503),
            ("limit_req_zone", _) => ("limit_req zone=clients;".into(), 503),
            (name, _) => {
                (format!("limit_req zone=clients; {row};"), if name.ends_with("status") { 429 } else { 503 })
            }
        };
        let layer = RateLimitLayer::new(new_keyed_rule(policy, KeyBy::address()))
            .mode(mode)
            .status(StatusCode::from_u16(status).unwrap());
        let layer_address =
            spawn_server(Router::new().route("/page", get("hello")).layer(layer), |listener| listener).await;
        let nginx = start_nginx(&directives).await;
        // A scheduling stall invalidates the timing of a round, so retry from a new client address.
        for client in 2.. {
            let (layer_results, nginx_results) =
                tokio::join!(send_bursts(client, layer_address), send_bursts(client, nginx.address));
            if layer_results == nginx_results
                && layer_results.iter().filter(|&&(status, _)| status == 200).count()
                    == expected_admitted_count
            {
                break;
            }
            assert!(client < 9, "{row}:\nlayer {layer_results:?}\nnginx {nginx_results:?}");
        }
    }
}

#[tokio::test]
async fn grpc_content_type_does_not_bypass_auth_request() {
    let build_layer = || RateLimitLayer::new(new_keyed_rule("5/h", KeyBy::address()));
    for layer in [build_layer(), build_layer().grpc_status()] {
        let router = Router::new().fallback(async || StatusCode::UNAUTHORIZED).layer(layer);
        let auth_address = spawn_server(router, |listener| listener).await;
        let proxy = start_nginx(&format!(
            "auth_request /auth; location = /auth {{ internal; proxy_pass http://{auth_address}; }}"
        ))
        .await;
        let mut statuses = Vec::new();
        for _ in 0..6 {
            let socket = connect_from(2, proxy.address).await;
            let response = fetch_raw_response(socket, "/page", "content-type: application/grpc").await;
            statuses.push(response[9..12].to_owned());
        }
        // nginx reports a 429 from the authentication endpoint as a 500.
        assert_eq!(statuses, ["401", "401", "401", "401", "401", "500"]);
    }
}

/// The requests with which a client could try to select its key or its response, as a request line and headers.
/// Each comes from the blocked address 127.0.0.2, and has the blocked API key.
const EVASIVE_REQUESTS: [(&str, &str); 19] = [
    ("GET /page", "x-api-key: abuser"),
    ("GET /page", "x-api-key: abuser\r\nx-api-key: abuser"),
    ("GET /page", "x-api-key: abuser\r\nx-api-key: other"),
    ("GET /page", "x-api-key: other\r\nX-API-KEY: abuser"),
    ("GET /page", "x-api-key:\r\nx-api-key: abuser"),
    ("GET /page", "X-Api-Key: \t abuser \t"),
    ("GET /page", "x_api_key: other\r\nx-api-key: abuser"),
    ("GET /page", "x-api-key: abuser\r\nconnection: x-api-key, x-forwarded-for"),
    ("GET /page", "x-api-key: abuser\r\nx-forwarded-for: 192.0.2.1\r\nx-forwarded-for: 127.0.0.1"),
    ("GET /page", "x-api-key: abuser\r\nx-forwarded-for: \"192.0.2.1, unix:, \\"),
    ("GET /page", "x-api-key: abuser\r\nforwarded: for=192.0.2.1\r\nx-real-ip: 192.0.2.1"),
    ("GET /page", "x-api-key: abuser\r\ncontent-type: application/grpc"),
    ("GET /page", "x-api-key: abuser\r\ncontent-type: application/grpc\r\nx-http-method-override: POST"),
    ("GET /page", "x-api-key: abuser\r\nupgrade: websocket\r\nif-none-match: *\r\nrange: bytes=0-1"),
    ("GET //./%70age", "x-api-key: abuser"),
    ("HEAD /page", "x-api-key: abuser\r\ncontent-type: application/grpc"),
    ("OPTIONS /page", "x-api-key: abuser"),
    ("POST /page", "x-api-key: abuser\r\ncontent-length: 0"),
    ("POST /page", "x-api-key: abuser\r\ncontent-length: 0\r\ncontent-type: application/grpc"),
];

const FORWARDING_DIRECTIVE: &str = "proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;";

/// Returns one layer that blocks the API key of [`EVASIVE_REQUESTS`], and one that blocks their address.
fn build_blocking_layers() -> [RateLimitLayer; 2] {
    let address = KeyBy::address_behind(Forwarding::XForwardedFor, ["127.0.0.1/32".parse().unwrap()]);
    let blocked_address = ClientKey::from(std::net::IpAddr::from([127, 0, 0, 2]));
    [(KeyBy::header("x-api-key"), ClientKey::of("abuser")), (address, blocked_address)].map(
        |(key_by, key)| {
            let clients = Keyed::new("1000/s".parse().unwrap());
            clients.set_key_policy(&key, "blocked".parse().unwrap()).unwrap();
            RateLimitLayer::new(Rule::keyed(clients, key_by))
        },
    )
}

async fn spawn_page_server(layer: RateLimitLayer) -> SocketAddr {
    spawn_server(Router::new().fallback(async || "hello").layer(layer), |listener| listener).await
}

#[tokio::test]
async fn blocked_client_never_passes_auth_request() {
    for layer in build_blocking_layers().into_iter().flat_map(|layer| [layer.clone(), layer.grpc_status()]) {
        let auth_address = spawn_page_server(layer).await;
        let proxy = start_nginx(&format!(
            "auth_request /auth;
            location = /auth {{ internal; proxy_pass http://{auth_address}; {FORWARDING_DIRECTIVE} }}"
        ))
        .await;
        for (request_line, headers) in EVASIVE_REQUESTS {
            let response =
                send_raw_request(connect_from(2, proxy.address).await, request_line, headers).await;
            assert!(response.starts_with("HTTP/1.1 500"), "{request_line}\n{headers}\n{response}");
        }
        let response =
            fetch_raw_response(connect_from(3, proxy.address).await, "/page", "x-api-key: other").await;
        assert!(response.ends_with("hello"), "{response}");
    }
}

#[tokio::test]
async fn proxy_cache_never_serves_denial_to_another_client() {
    for layer in build_blocking_layers() {
        let custom_layer = layer.clone().respond_with(|_, _| axum::http::Response::new("later".into()));
        for layer in [layer.clone(), layer.grpc_status(), custom_layer] {
            let address = spawn_page_server(layer.clone()).await;
            let proxy = start_nginx(&format!(
                "proxy_pass http://{address}; {FORWARDING_DIRECTIVE} proxy_cache pages; proxy_cache_valid any 1h;
                proxy_cache_methods GET HEAD POST; proxy_cache_key $args; add_header x-cache $upstream_cache_status;"
            ))
            .await;
            for (index, (request_line, headers)) in EVASIVE_REQUESTS.into_iter().enumerate() {
                let denial_count = layer.stats().refused;
                let socket = connect_from(2, proxy.address).await;
                let denial = send_raw_request(socket, &format!("{request_line}?{index}"), headers).await;
                assert_eq!(layer.stats().refused, denial_count + 1, "{headers}\n{denial}");
                // The second response shows that nginx does cache the page.
                for expected_cache_status in ["x-cache: MISS", "x-cache: HIT"] {
                    let socket = connect_from(3, proxy.address).await;
                    let response =
                        fetch_raw_response(socket, &format!("/page?{index}"), "x-api-key: other").await;
                    assert!(
                        response.contains(expected_cache_status) && response.ends_with("hello"),
                        "{headers}\n{response}"
                    );
                }
            }
        }
    }
}
