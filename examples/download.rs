//! Downloads a URL with hyper, under a bandwidth limit.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use axum::http::{Request, Uri};
use bytes::Bytes;
use clap::Parser;
use http_body::Body;
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::io::AsyncWriteExt;
use tokio_shaper::http::ThrottledBody;
use tokio_shaper::{Limiter, Policy};

/// Downloads an http:// URL under a bandwidth limit, with a progress bar.
#[derive(Parser)]
struct Args {
    /// The bandwidth limit, such as 500kB/s or 8Mbps
    #[arg(long, allow_hyphen_values = true, value_parser = Policy::from_bwlimit)]
    rate: Policy,
    /// The URL to download
    url: Uri,
    /// The file to write, which must not exist yet
    to: PathBuf,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let Args { rate, url, to } = Args::parse();
    ensure!(url.scheme_str() == Some("http"), "the URL must start with http://");
    ensure!(rate.burst() > 0, "--rate must be greater than zero: a download at {rate} would never finish");

    let client = Client::builder(TokioExecutor::new()).build_http();
    let response = client
        .request(Request::get(url).body(Empty::<Bytes>::new())?)
        .await
        .context("cannot send the request")?;
    ensure!(response.status().is_success(), "the server responded with status {}", response.status());
    let mut file =
        tokio::fs::File::create_new(&to).await.with_context(|| format!("cannot create {}", to.display()))?;

    let mut body = ThrottledBody::new(response.into_body(), Limiter::new(rate));
    let bar = body.size_hint().exact().map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar.set_style(ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?);
    while let Some(frame) = body.frame().await {
        if let Ok(data) = frame.context("cannot read the response body")?.into_data() {
            file.write_all(&data).await?;
            bar.inc(data.len() as u64);
        }
    }
    bar.abandon();
    Ok(file.flush().await?)
}
