//! Measures the HTTP layers. The throughput row requires `wrk`.

use std::convert::Infallible;
use std::hint::black_box;
use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use axum::routing::get;
use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_shaper::http::{
    Advice, BandwidthLayer, Forwarding, IetfDraft, KeyBy, Mode, PaceLayer, RateLimitLayer, Rule,
};
use tokio_shaper::{Keyed, Limiter, Policy, Rate};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_governor::GovernorLayer;
use tower_governor::governor::GovernorConfigBuilder;

use crate::measure::*;

const BATCH_SIZE: usize = 1_000;

fn layer_by_address(policy: Policy) -> RateLimitLayer {
    RateLimitLayer::new(Rule::keyed(Keyed::new(policy), KeyBy::address()))
}

/// Builds one request from each of 1,000 peer addresses. Each of `headers` is set to a distinct client
/// address.
fn build_requests(headers: &[&str]) -> Vec<Request<()>> {
    let request = |index: usize| {
        let from = SocketAddr::from(([10, 0, (index >> 8) as u8, index as u8], 1));
        let client = format!("192.0.{}.{}", index >> 8, index & 255);
        let request = headers.iter().fold(Request::get("/"), |request, &name| request.header(name, &client));
        request.extension(ConnectInfo(from)).body(()).unwrap()
    };
    (0..BATCH_SIZE).map(request).collect()
}

fn bare_service()
-> impl Service<Request<()>, Response = Response<Body>, Error = Infallible, Future: Send> + Copy + Send {
    service_fn(|_| std::future::ready(Ok(Response::new(Body::empty()))))
}

fn build_github_headers() -> HeaderMap {
    let headers = [
        ("date", "Mon, 04 Jan 2027 12:00:00 GMT"),
        ("content-type", "application/json; charset=utf-8"),
        ("content-length", "1234"),
        ("cache-control", "private, max-age=60"),
        ("vary", "Accept, Authorization"),
        ("x-github-media-type", "github.v3; format=json"),
        ("x-github-request-id", "C0DE:1234:5678"),
        ("x-ratelimit-limit", "1000000000"),
        ("x-ratelimit-remaining", "900000000"),
        ("x-ratelimit-reset", "1799067600"),
        ("x-ratelimit-used", "100000000"),
        ("x-ratelimit-resource", "core"),
    ];
    headers
        .into_iter()
        .map(|(name, text)| (HeaderName::from_static(name), HeaderValue::from_static(text)))
        .collect()
}

fn add_headers(mut response: Response<Body>, headers: &[(HeaderName, &str)]) -> Response<Body> {
    for (name, text) in headers {
        response.headers_mut().insert(name, HeaderValue::from_str(text).unwrap());
    }
    response
}

/// Times one batch, excluding the construction of the requests. Returns the nanoseconds per request and the
/// number of responses that have `status`.
fn time_batch<S: Service<Request<()>, Response = Response<B>>, B>(
    service: &mut S,
    status: u16,
    headers: &[&str],
) -> (f64, usize) {
    let mut requests = build_requests(headers);
    let mut match_count = 0;
    let start = Instant::now();
    for request in requests.drain(..) {
        let response = service.call(request).now_or_never().and_then(Result::ok);
        match_count += usize::from(black_box(response).is_some_and(|response| response.status() == status));
    }
    (start.elapsed().as_nanos() as f64 / BATCH_SIZE as f64, match_count)
}

/// Returns the median nanoseconds per request that `service` adds to the bare service, which is timed just
/// before each batch.
fn time_per_request<S: Service<Request<()>, Response = Response<B>>, B>(
    service: &mut S,
    status: u16,
    headers: &[&str],
) -> f64 {
    let measure_overhead = |_| {
        let (bare_nanos, _) = time_batch(&mut bare_service(), 200, headers);
        let (service_nanos, match_count) = time_batch(service, status, headers);
        (service_nanos - bare_nanos, match_count)
    };
    let (costs, match_count): (Vec<_>, Vec<_>) = (0..100).map(measure_overhead).unzip();
    assert!(match_count.iter().sum::<usize>() >= 95 * BATCH_SIZE);
    median(costs)
}

fn compare_with_peer() {
    for (label, burst, status) in [("an admitted request", MAX_RATE, 200), ("a denied request", 1, 429)] {
        let mut ours =
            layer_by_address(Policy::token_bucket(Rate::per_second(1), burst)).layer(bare_service());
        let config =
            GovernorConfigBuilder::default().per_second(1).burst_size(burst as u32).finish().unwrap();
        let mut theirs = GovernorLayer::<_, _, Body>::new(config).layer(bare_service());
        let label = format!("the layer's own cost, {label}");
        compare_times(
            &label,
            "tower_governor",
            || time_per_request(&mut ours, status, &[]),
            || time_per_request(&mut theirs, status, &[]),
        );
        if status == 200 {
            let requests = build_requests(&[]);
            let calls = || requests.into_iter().for_each(|request| _ = ours.call(request).now_or_never());
            row(
                "allocations in 1,000 admitted requests",
                &allocation_counter::measure(calls).count_total.to_string(),
                "",
                "",
                "",
            );
        }
    }
}

/// Compares each other configuration of the layers with the baseline: one rule, keyed by address.
fn compare_configurations() {
    const HEADER: &[&str] = &["x-forwarded-for"];
    let ample = || Policy::token_bucket(Rate::per_second(1), MAX_RATE);
    let layer_by_key = |key| RateLimitLayer::new(Rule::keyed(Keyed::new(ample()), key));
    let proxies = KeyBy::address_behind(Forwarding::XForwardedFor, ["10.0.0.0/8".parse().unwrap()]);
    let delay = Mode::Delay { max_wait: Duration::from_secs(1), max_waiting: 10 };
    let mut baseline = layer_by_address(ample()).layer(bare_service());
    let mut compare_with_baseline = |name: &str, ours: &mut dyn FnMut() -> f64| {
        let label = format!("an admitted request, {name}");
        compare_times(&label, "our baseline layer", ours, || time_per_request(&mut baseline, 200, HEADER));
    };
    for (name, layer) in [
        ("by a header", layer_by_key(KeyBy::header(HEADER[0]))),
        ("behind a proxy", layer_by_key(proxies)),
        ("two rules", layer_by_address(ample()).rule(Rule::global(bucket(MAX_RATE, MAX_RATE)))),
        ("with quota headers", layer_by_address(ample()).quota_headers()),
        ("with IETF headers", layer_by_address(ample()).ietf_headers(IetfDraft::V12)),
        (
            "counted by its response",
            RateLimitLayer::new(Rule::keyed(Keyed::new(ample()), KeyBy::address()).count_when(|_| false)),
        ),
        ("in `Mode::Delay`", layer_by_address(ample()).mode(delay)),
    ] {
        let mut service = layer.layer(bare_service());
        compare_with_baseline(name, &mut || time_per_request(&mut service, 200, HEADER));
    }
    let mut paced = PaceLayer::new(Limiter::new(ample())).layer(bare_service());
    compare_with_baseline("through `PaceLayer`", &mut || time_per_request(&mut paced, 200, HEADER));
    // The headers are built once, so that the row measures only how they are parsed and applied.
    let github_headers = build_github_headers();
    let mut following = PaceLayer::new(Limiter::new(ample()))
        .dialect(move |status, _| Advice::read(status, &github_headers))
        .layer(bare_service());
    compare_with_baseline("through `PaceLayer`, with GitHub's headers", &mut || {
        time_per_request(&mut following, 200, HEADER)
    });
    let build_plan_rule =
        |is_selected| Rule::keyed(Keyed::new(ample()), KeyBy::address()).when(move |_| is_selected);
    let mut planned =
        RateLimitLayer::new(build_plan_rule(false)).rule(build_plan_rule(true)).layer(bare_service());
    compare_with_baseline("by a plan, with `Rule::when`", &mut || {
        time_per_request(&mut planned, 200, HEADER)
    });
    // The `http` crate's cost of adding these headers is a lower bound on that of any layer that sends them.
    let quota_headers = [
        ("x-ratelimit-limit", "1000000000"),
        ("x-ratelimit-remaining", "999999100"),
        ("x-ratelimit-reset", "900"),
    ];
    let ietf_headers = [
        ("ratelimit-policy", r#""1000000000-in-1000000000s";q=1000000000;w=1000000000"#),
        ("ratelimit", r#""1000000000-in-1000000000s";a=999999100;w=900"#),
    ];
    for (name, headers) in [("quota", &quota_headers[..]), ("IETF", &ietf_headers)] {
        let headers =
            Vec::from_iter(headers.iter().map(|&(name, text)| (HeaderName::from_static(name), text)));
        let mut service = bare_service().map_response(|response| add_headers(response, &headers));
        let label = format!("with no limit, and {name} headers of fixed text");
        compare_with_baseline(&label, &mut || time_per_request(&mut service, 200, HEADER));
    }
    let empty = service_fn(|_| std::future::ready(Ok::<_, Infallible>(Response::new(Body::empty()))));
    let mut shaped = BandwidthLayer::new().responses_by(Keyed::new(ample()), KeyBy::address()).layer(empty);
    compare_with_baseline("through a keyed `BandwidthLayer`", &mut || {
        time_per_request(&mut shaped, 200, HEADER)
    });
}

async fn spawn_server(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async {
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
    });
    address
}

fn measure_with_wrk(app: Router) -> f64 {
    let output = runtime(1).block_on(async {
        let url = format!("http://{}/", spawn_server(app).await);
        tokio::task::spawn_blocking(move || Command::new("wrk").args(["-t1", "-c32", "-d1s", &url]).output())
            .await
            .unwrap()
    });
    let text =
        String::from_utf8(output.expect("failed to run `wrk`, which must be installed").stdout).unwrap();
    assert!(!text.contains("Non-2xx"), "{text}");
    text.split("Requests/sec:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

async fn measure_downloads() -> String {
    static FILE: [u8; 10_000_000] = [0; 10_000_000];
    let bandwidth_layer =
        BandwidthLayer::new().responses(Limiter::new(Policy::bandwidth(Rate::per_second(50_000_000))));
    let address = spawn_server(Router::new().route("/", get(&FILE[..])).layer(bandwidth_layer)).await;
    let counts: Arc<Vec<_>> = Arc::new((0..200).map(|_| AtomicU64::new(0)).collect());
    for index in 0..counts.len() {
        let mut socket = TcpStream::connect(address).await.unwrap();
        let counts = Arc::clone(&counts);
        socket.write_all(b"GET / HTTP/1.1\r\nhost: bench\r\n\r\n").await.unwrap();
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 16];
            while let Ok(read @ 1..) = socket.read(&mut buffer).await {
                counts[index].fetch_add(read as u64, Relaxed);
            }
        });
    }
    let load_counts = || counts.iter().map(|count| count.load(Relaxed) as f64).collect::<Vec<_>>();
    sleep(Duration::from_secs(1)).await;
    let start = Instant::now();
    let before = load_counts();
    sleep(Duration::from_secs(4)).await;
    let shares: Vec<_> = load_counts().iter().zip(before).map(|(after, before)| after - before).collect();
    let error = shares.iter().sum::<f64>() / start.elapsed().as_secs_f64() / 5e7 - 1.0;
    format!("{:+.2}%; index {:.3}", error * 100.0, jain_index(&shares))
}

pub fn run_in_memory() {
    compare_with_peer();
    compare_configurations();
}

pub fn run_over_tcp() {
    let bare_router = || Router::new().route("/", get("hello"));
    let limited =
        || bare_router().layer(layer_by_address(Policy::token_bucket(Rate::per_second(MAX_RATE), MAX_RATE)));
    let (ours, theirs) =
        run_alternately(9, || measure_with_wrk(limited()), || measure_with_wrk(bare_router()));
    let ratio = format!("{:.1}%", ours / theirs * 100.0);
    row(
        "requests per second under wrk, limit not reached",
        &format!("{ours:.0}"),
        "no layer",
        &format!("{theirs:.0}"),
        &ratio,
    );

    row("200 downloads on 50 MB/s", &runtime(2).block_on(measure_downloads()), "", "", "");
}
