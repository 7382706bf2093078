//! A line codec with a rate limit on messages, over a socket with a rate limit on bytes.

use anyhow::Context;
use clap::Parser;
use futures_util::{SinkExt, StreamExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;
use tokio_shaper::{Limiter, Policy, ShapeSinkExt, Throttled};
use tokio_util::codec::{FramedRead, FramedWrite, LinesCodec};

/// Sends short lines and then long ones over loopback TCP. The message limit throttles the short lines,
/// and the byte limit throttles the long ones.
#[derive(Parser)]
struct Args {
    /// The rate limit on messages
    #[arg(long, default_value = "10/s,leaky-bucket", allow_hyphen_values = true)]
    messages: Policy,
    /// The rate limit on bytes
    #[arg(long, default_value = "4kB/s", allow_hyphen_values = true, value_parser = Policy::from_bwlimit)]
    bytes: Policy,
    /// The number of lines of each length to send
    #[arg(long, default_value_t = 8)]
    lines: usize,
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let listener = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on loopback")?;
    let socket = TcpStream::connect(listener.local_addr()?).await.context("cannot connect on loopback")?;
    socket.set_nodelay(true)?;
    let mut incoming = FramedRead::new(listener.accept().await?.0, LinesCodec::new());

    let socket = Throttled::new(socket).limit_writes(Limiter::new(args.bytes));
    let mut outgoing =
        FramedWrite::new(socket, LinesCodec::new()).throttled_sink(Limiter::new(args.messages));

    let started_at = Instant::now();
    let send_lines = async {
        for length in [20, 1_000] {
            for _ in 0..args.lines {
                outgoing.send("x".repeat(length)).await?;
            }
        }
        outgoing.close().await
    };
    let receive_lines = async {
        while let Some(line) = incoming.next().await {
            println!("{:>6} ms {:>5} bytes", started_at.elapsed().as_millis(), line?.len());
        }
        Ok(())
    };
    tokio::try_join!(send_lines, receive_lines)?;
    Ok(())
}
