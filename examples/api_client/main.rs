//! Calls a mock API within its limits, and persists the daily quota across restarts.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Instant, UNIX_EPOCH};

use axum::body::Body;
use axum::extract::Path;
use axum::routing::get;
use clap::Parser;
use hyper_util::rt::TokioExecutor;
use tokio_shaper::Snapshot;

use api_client::{ApiLimits, BoxResult, Client, MockApi};

/// The upper bound of the cost of one call to the mock API, in tokens.
const MAX_CALL_TOKENS: u64 = 500;

/// Starts a mock API on loopback, and calls it within its limits. The daily quota persists between runs.
#[derive(Parser)]
struct Args {
    /// The number of calls to make
    #[arg(long, default_value_t = 40)]
    calls: u64,
    /// The API's limit on requests per minute
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    requests: u64,
    /// The API's limit on tokens per minute
    #[arg(long, default_value_t = 10_000, value_parser = clap::value_parser!(u64).range(MAX_CALL_TOKENS..1 << 40))]
    tokens: u64,
    /// The API's limit on requests per day
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u64).range(1..1 << 40))]
    daily: u64,
    /// The snapshot file that stores the daily quota
    #[arg(long, default_value_os_t = std::env::temp_dir().join("api_client.quota"))]
    state: PathBuf,
}

#[tokio::main]
async fn main() -> BoxResult<()> {
    let Args { calls, requests, tokens, daily, state } = Args::parse();
    let plan =
        ApiLimits { requests_per_minute: requests, tokens_per_minute: tokens, requests_per_day: daily };
    let client = Client::new(plan)?;
    let port = start_server(plan).await?;
    if let Some(snapshot) = Snapshot::load(&state)? {
        client.daily.restore(&snapshot)?;
    }
    println!("{} requests remain today, according to {}", client.daily.available(), state.display());

    let http_client = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http::<Body>();
    let started_at = Instant::now();
    for call_number in 1..=calls {
        if client.daily.available() == 0 {
            println!("The daily quota is exhausted until 00:00 UTC.");
            break;
        }
        let send_request = || async {
            // Save the snapshot before sending, so that a crash cannot refund a request that was sent.
            tokio::task::block_in_place(|| client.daily.snapshot().save(&state))?;
            let response = http_client.get(format!("http://127.0.0.1:{port}/{call_number}").parse()?).await?;
            Ok((response.status(), response.into_parts().0.headers))
        };
        let used_tokens = client.send_with_retry(MAX_CALL_TOKENS, send_request).await?;
        println!(
            "{:6.1} s: call {call_number} cost {used_tokens} tokens",
            started_at.elapsed().as_secs_f64()
        );
    }
    Ok(())
}

/// Starts the mock API on loopback, and returns its port.
async fn start_server(plan: ApiLimits) -> BoxResult<u16> {
    let api = Arc::new(Mutex::new(MockApi::new(plan)));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let handle_request = async move |Path(call_number): Path<u64>| {
        let cost = 100 + call_number.wrapping_mul(7_919) % (MAX_CALL_TOKENS - 100);
        api.lock()
            .expect("the API mutex is not poisoned")
            .handle_request(cost, UNIX_EPOCH.elapsed().unwrap_or_default())
    };
    let port = listener.local_addr()?.port();
    tokio::spawn(
        axum::serve(listener, axum::Router::new().route("/{number}", get(handle_request))).into_future(),
    );
    Ok(port)
}
