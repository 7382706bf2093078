//! An axum server with request limits per address, per account, per route and in total, and bandwidth limits.
//!
//! With all features enabled, it can also load its limits from a file or from Redis, and serves `/metrics`.

use std::net::SocketAddr;

use anyhow::Context;
use axum::Router;
use axum::body::Body;
use axum::http::{Request, StatusCode};
use axum::routing::{get, post};
use axum::serve::Listener;
use clap::Parser;
use futures_util::TryStreamExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tokio_shaper::http::{BandwidthLayer, Forwarding, IpNet, KeyBy, RateLimitLayer, Rule};
use tokio_shaper::{ClientKey, Keyed, Limiter, Policy};
use tower::ServiceExt;

/// Serves / with a limit per address, /api/search and /api/report with limits per account and per route, and
/// /download and /upload with bandwidth limits.
#[derive(Parser)]
struct Args {
    /// The address to listen on. With unix:PATH, the proxy that connects to that socket is trusted
    #[arg(long, default_value = "127.0.0.1:3000", value_name = "ADDR")]
    listen: String,
    /// The limit on / for each client address
    #[arg(long, default_value = "5/min", value_name = "RATE", allow_hyphen_values = true)]
    per_client: Policy,
    /// The limit on /api for each X-Api-Key
    #[arg(long, default_value = "20/min", value_name = "RATE", allow_hyphen_values = true)]
    per_account: Policy,
    /// The limit on each route under /api
    #[arg(long, default_value = "100/s", value_name = "RATE", allow_hyphen_values = true)]
    per_route: Policy,
    /// The limit on all requests to /api
    #[arg(long, default_value = "150/s", value_name = "RATE", allow_hyphen_values = true)]
    global: Policy,
    /// The bandwidth of /download for each client address
    #[arg(long, default_value = "1MB/s", value_name = "RATE", allow_hyphen_values = true)]
    download: Policy,
    /// The bandwidth of /upload for each client address
    #[arg(long, default_value = "1MB/s", value_name = "RATE", allow_hyphen_values = true)]
    upload: Policy,
    /// A network of proxies whose X-Forwarded-For header is trusted, such as 10.0.0.0/8
    #[arg(long, value_name = "NETWORK")]
    trust: Vec<IpNet>,
    /// Load the limits from this file, and reload it when it changes. The flags set the limits that it omits
    #[cfg(feature = "config")]
    #[arg(long, value_name = "FILE")]
    config: Option<std::path::PathBuf>,
    /// Load the configuration from the key "gateway" in this Redis instead, and cache it in FILE
    #[cfg(all(feature = "config", feature = "redis"))]
    #[arg(long, value_name = "URL", requires = "config")]
    redis: Option<String>,
}

/// The gateway's limits, registered under the names that its configuration and its metrics use.
struct Gateway {
    #[cfg(feature = "config")]
    limits: Option<tokio_shaper::config::Limits>,
    #[cfg(feature = "metrics")]
    collector: tokio_shaper::metrics::Collector,
}

impl Gateway {
    #[cfg_attr(not(feature = "config"), allow(unused_variables, unused_mut))]
    async fn new(args: &Args) -> anyhow::Result<Self> {
        let mut gateway = Self {
            #[cfg(feature = "config")]
            limits: None,
            #[cfg(feature = "metrics")]
            collector: tokio_shaper::metrics::Collector::new(),
        };
        #[cfg(feature = "config")]
        if let Some(path) = &args.config {
            let mut changes = gateway.watch_config(args, path)?;
            let limits = tokio_shaper::config::Limits::new(&changes.recv().await?)?;
            gateway.limits = Some(limits.clone());
            #[cfg(feature = "metrics")]
            gateway.register_metrics(|collector| collector.limits(limits.clone()));
            tokio::spawn(limits.follow(changes));
        }
        Ok(gateway)
    }

    /// Watches the configuration in Redis if `--redis` is set, and otherwise the file at `path`.
    #[cfg(feature = "config")]
    #[cfg_attr(not(feature = "redis"), allow(unused_variables))]
    fn watch_config(
        &mut self,
        args: &Args,
        path: &std::path::Path,
    ) -> anyhow::Result<tokio_shaper::config::Changes> {
        #[cfg(feature = "redis")]
        if let Some(url) = &args.redis {
            let store = tokio_shaper::redis::Store::server(url).connect_lazily()?;
            #[cfg(feature = "metrics")]
            self.register_metrics(|collector| collector.store("limits", store.clone()));
            return Ok(tokio_shaper::config::watch_redis(&store, "gateway", path));
        }
        Ok(tokio_shaper::config::watch(path)?)
    }

    /// Applies the builder call `register` to the metrics collector.
    #[cfg(feature = "metrics")]
    fn register_metrics(
        &mut self,
        register: impl FnOnce(tokio_shaper::metrics::Collector) -> tokio_shaper::metrics::Collector,
    ) {
        self.collector = register(std::mem::take(&mut self.collector));
    }

    /// Returns the configured limiter called `name`, or creates one with `default_policy`.
    #[cfg_attr(not(any(feature = "config", feature = "metrics")), allow(unused_variables))]
    fn resolve_limiter(&mut self, name: &str, default_policy: Policy) -> Limiter {
        #[cfg(feature = "config")]
        if let Some(Ok(limiter)) = self.limits.as_ref().map(|limits| limits.limiter(name)) {
            return limiter;
        }
        let limiter = Limiter::new(default_policy);
        #[cfg(feature = "metrics")]
        self.register_metrics(|collector| collector.limiter(name, limiter.clone()));
        limiter
    }

    /// Returns the configured keyed limiter called `name`, or creates one with `default_policy`.
    #[cfg_attr(not(any(feature = "config", feature = "metrics")), allow(unused_variables))]
    fn resolve_keyed(&mut self, name: &str, default_policy: Policy) -> anyhow::Result<Keyed<ClientKey>> {
        #[cfg(feature = "config")]
        if let Some(Ok(keyed)) = self.limits.as_ref().map(|limits| limits.keyed(name)) {
            return Ok(keyed);
        }
        let keyed = Keyed::builder(default_policy).build()?;
        #[cfg(feature = "metrics")]
        self.register_metrics(|collector| collector.keyed(name, keyed.clone()));
        Ok(keyed)
    }
}

static DOWNLOAD_BODY: [u8; 3_000_000] = [0; 3_000_000];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let mut gateway = Gateway::new(&args).await?;
    let client_address = if args.listen.starts_with("unix:") {
        KeyBy::address_behind_unix_socket(Forwarding::XForwardedFor, args.trust)
    } else {
        KeyBy::address_behind(Forwarding::XForwardedFor, args.trust)
    };
    let api_key = KeyBy::header("x-api-key");

    let client_layer = RateLimitLayer::new(Rule::keyed(
        gateway.resolve_keyed("client", args.per_client)?,
        client_address.clone(),
    ));
    let api_layer = RateLimitLayer::new(Rule::global(gateway.resolve_limiter("api", args.global)))
        .rule(Rule::keyed(gateway.resolve_keyed("account", args.per_account)?, api_key))
        .rule(Rule::keyed(gateway.resolve_keyed("route", args.per_route)?, KeyBy::route()));
    let download_layer = BandwidthLayer::new()
        .responses_by(gateway.resolve_keyed("download", args.download)?, client_address.clone());
    let upload_layer =
        BandwidthLayer::new().requests_by(gateway.resolve_keyed("upload", args.upload)?, client_address);

    let api = Router::new().route("/api/search", get("found\n")).route("/api/report", get("done\n"));
    let app = Router::new()
        .route("/", get("hello\n").layer(client_layer.quota_headers()))
        .route("/download", get(&DOWNLOAD_BODY[..]).layer(download_layer))
        .route("/upload", post(handle_upload).layer(upload_layer))
        .merge(api.route_layer(api_layer.quota_headers()));
    #[cfg(feature = "metrics")]
    let app = {
        let exporter = metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder()?;
        let collector = gateway.collector;
        let render_metrics = move || {
            collector.collect();
            std::future::ready(exporter.render())
        };
        app.route("/metrics", get(render_metrics))
    };

    let describe_bind_error = || format!("cannot listen on {}", args.listen);
    #[cfg(unix)]
    if let Some(path) = args.listen.strip_prefix("unix:") {
        let listener = tokio::net::UnixListener::bind(path).with_context(describe_bind_error)?;
        println!("listening on {}", args.listen);
        serve_connections(listener, app, |_| None).await
    }
    let listener = TcpListener::bind(&args.listen).await.with_context(describe_bind_error)?;
    println!("listening on {}", listener.local_addr()?);
    serve_connections(listener, app, Some).await
}

/// Discards the request body, and responds with its length.
async fn handle_upload(body: Body) -> Result<String, StatusCode> {
    let byte_count =
        body.into_data_stream().try_fold(0, async |byte_count, data| Ok(byte_count + data.len()));
    Ok(format!("{} bytes\n", byte_count.await.map_err(|_| StatusCode::BAD_REQUEST)?))
}

/// Serves `app` with hyper directly, because `axum::serve` cannot set the HTTP/2 flow-control windows.
async fn serve_connections<L: Listener>(
    mut listener: L,
    app: Router,
    to_peer_address: fn(L::Addr) -> Option<SocketAddr>,
) -> ! {
    const MAX_STREAMS: u32 = 100;
    const STREAM_WINDOW_SIZE: u32 = 128 * 1024;
    let mut server = Builder::new(TokioExecutor::new());
    // A throttled upload fills its stream window. The connection window is the sum of all stream windows, so
    // that upload cannot block another stream.
    server
        .http2()
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW_SIZE)
        .initial_connection_window_size(MAX_STREAMS * STREAM_WINDOW_SIZE);
    loop {
        let (socket, address) = listener.accept().await;
        let server = server.clone();
        let peer_address = to_peer_address(address);
        let service = TowerToHyperService::new(app.clone().map_request(move |mut request: Request<_>| {
            if let Some(peer_address) = peer_address {
                request.extensions_mut().insert(peer_address);
            }
            request
        }));
        tokio::spawn(async move { server.serve_connection(TokioIo::new(socket), service).await });
    }
}
