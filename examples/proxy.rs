//! A TCP proxy whose connections share one bandwidth limit in each direction.

mod trace_file;

use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_shaper::link::{Link, Trace};
use tokio_shaper::{Limiter, Policy, Throttled};

const BUFFER_SIZE: usize = 64 * 1024;

/// Forwards TCP connections under a shared bandwidth limit, with optional latency, jitter and a recorded trace.
#[derive(Parser)]
struct Args {
    /// The address to listen on: HOST:PORT, or a port on loopback
    #[arg(long, default_value = "127.0.0.1:8080", value_name = "ADDR", value_parser = parse_address)]
    listen: String,
    /// The server to forward to: HOST:PORT, or a port on loopback
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    to: String,
    /// The bandwidth limit from the server to the clients, such as 1MiB/s
    #[arg(long, default_value = "unlimited", value_name = "RATE", allow_hyphen_values = true, value_parser = Policy::from_bwlimit)]
    down: Policy,
    /// The bandwidth limit from the clients to the server, such as 100kB/s
    #[arg(long, default_value = "unlimited", value_name = "RATE", allow_hyphen_values = true, value_parser = Policy::from_bwlimit)]
    up: Policy,
    /// The delay in each direction, such as 50ms. A round trip takes twice this
    #[arg(long, default_value = "0", value_name = "TIME", allow_hyphen_values = true, value_parser = humantime::parse_duration)]
    latency: Duration,
    /// The maximum random delay to add to the latency, such as 10ms
    #[arg(long, default_value = "0", value_name = "TIME", allow_hyphen_values = true, value_parser = humantime::parse_duration)]
    jitter: Duration,
    /// A Mahimahi trace to replay in each direction, in addition to the limits. It starts with the proxy, and repeats
    #[arg(long, value_name = "FILE", value_parser = trace_file::read_trace)]
    trace: Option<Trace>,
    /// A Mahimahi trace for only the direction from the clients to the server, where it replaces --trace
    #[arg(long, value_name = "FILE", value_parser = trace_file::read_trace)]
    up_trace: Option<Trace>,
    /// Share the limits with every proxy that uses this Redis and forwards to the same ADDR
    #[cfg(feature = "redis")]
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

/// The limiters that all connections share.
#[derive(Clone)]
struct Limiters {
    /// From the server to the clients.
    downstream: Limiter,
    /// From the clients to the server.
    upstream: Limiter,
}

impl Args {
    /// Returns the simulated link, or `None` if no argument needs one.
    fn create_link(&self) -> Option<Link> {
        let link = Link::new().latency(self.latency).jitter(self.jitter);
        let upstream_trace = self.up_trace.as_ref().or(self.trace.as_ref());
        // The link wraps the client's socket, so its `up` direction leads to the client.
        for (direction, trace) in [(link.up(), self.trace.as_ref()), (link.down(), upstream_trace)] {
            if let Some(trace) = trace {
                direction.replay(trace.clone());
            }
        }
        (!self.latency.is_zero() || !self.jitter.is_zero() || upstream_trace.is_some()).then_some(link)
    }

    async fn create_limiters(&self) -> anyhow::Result<Limiters> {
        #[cfg(feature = "redis")]
        if let Some(url) = &self.redis {
            let store = tokio_shaper::redis::Store::connect(url).await?.group(&self.to);
            return Ok(Limiters {
                downstream: store.lease("down", self.down.clone()).await?,
                upstream: store.lease("up", self.up.clone()).await?,
            });
        }
        Ok(Limiters { downstream: Limiter::new(self.down.clone()), upstream: Limiter::new(self.up.clone()) })
    }
}

/// Normalizes `text` to `HOST:PORT`. The default host is 127.0.0.1.
fn parse_address(text: &str) -> Result<String, &'static str> {
    let (host, port) = text.trim().rsplit_once(':').unwrap_or(("", text.trim()));
    let port = match port.parse::<u16>() {
        Ok(port) if !host.contains('/') => port,
        _ => return Err("expected HOST:PORT or a port number"),
    };
    Ok(format!("{}:{port}", if host.is_empty() { "127.0.0.1" } else { host }))
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let Args { listen, to, latency, jitter, .. } = &args;
    let limiters = args.create_limiters().await?;
    drop(tokio::net::lookup_host(&to).await.with_context(|| format!("cannot resolve {to}"))?);
    let listener = TcpListener::bind(&listen).await.with_context(|| format!("cannot listen on {listen}"))?;
    println!(
        "listening on {}, forwarding to {to} (down {}, up {}, latency {latency:?}, jitter {jitter:?})",
        listener.local_addr()?,
        args.down,
        args.up
    );

    let link = args.create_link();
    loop {
        match listener.accept().await {
            Ok((client, peer)) => {
                let server_address = to.clone();
                let link = link.clone();
                let limiters = limiters.clone();
                tokio::spawn(async move {
                    if let Err(error) = forward_connection(client, &server_address, link, limiters).await {
                        eprintln!("{peer}: {error:#}");
                    }
                });
            }
            // The usual cause is file descriptor exhaustion, which ends as connections close.
            Err(error) => {
                eprintln!("cannot accept a connection: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

/// Connects to `server_address` and relays `client` to it, through the simulated `link` if there is one.
async fn forward_connection(
    client: TcpStream,
    server_address: &str,
    link: Option<Link>,
    limiters: Limiters,
) -> anyhow::Result<()> {
    let server = TcpStream::connect(server_address)
        .await
        .with_context(|| format!("cannot connect to {server_address}"))?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    match link {
        Some(link) => relay_streams(link.wrap(client), server, limiters).await,
        None => relay_streams(client, server, limiters).await,
    }
}

/// Copies between `client` and `server` until both directions reach EOF.
async fn relay_streams(
    client: impl AsyncRead + AsyncWrite + Unpin,
    server: TcpStream,
    limiters: Limiters,
) -> anyhow::Result<()> {
    // Limit writes rather than reads: EOF then propagates immediately, and a short message waits only for
    // its own length in tokens.
    let mut client = Throttled::new(client).limit_writes(limiters.downstream);
    let mut server = Throttled::new(server).limit_writes(limiters.upstream);
    tokio::io::copy_bidirectional_with_sizes(&mut client, &mut server, BUFFER_SIZE, BUFFER_SIZE).await?;
    Ok(())
}
