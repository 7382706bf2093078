//! Compares the real time that short connections take with `Link`, turmoil and turmoil-net.

use std::io;

use futures_util::stream::{self, FuturesUnordered, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_shaper::link::Link;
use turmoil_net::fixture::ClientServer;

use crate::comparison::{LATENCY, compare_simulations, create_turmoil_builder};

const CONNECTION_COUNT: usize = 10_000;
const CONCURRENCY: usize = 100;
const MESSAGE_SIZE: usize = 100;

/// Makes one request on each of [`CONNECTION_COUNT`] connections, [`CONCURRENCY`] at a time.
async fn run_clients<S: AsyncRead + AsyncWrite + Unpin>(connect: impl AsyncFn() -> io::Result<S>) {
    let run_client = async || {
        for _ in 0..CONNECTION_COUNT / CONCURRENCY {
            let mut stream = connect().await.unwrap();
            stream.write_all(&[1; MESSAGE_SIZE]).await.unwrap();
            stream.read_exact(&mut [0; MESSAGE_SIZE]).await.unwrap();
        }
    };
    FuturesUnordered::from_iter((0..CONCURRENCY).map(|_| run_client())).count().await;
}

/// Serves the connections in the calling task, because turmoil-net does not assign a spawned task to a host.
async fn run_server<S: AsyncRead + AsyncWrite + Unpin>(accept: impl AsyncFn() -> io::Result<S>) {
    let streams = stream::repeat(()).then(async |()| accept().await.unwrap());
    let serve_request = async |mut stream: S| {
        let mut buffer = [0; MESSAGE_SIZE];
        stream.read_exact(&mut buffer).await.unwrap();
        stream.write_all(&buffer).await.unwrap();
    };
    streams.for_each_concurrent(None, serve_request).await;
}

fn simulate_with_link() {
    crate::run_paused(async {
        let (connector, listener) = Link::new().latency(LATENCY).listen();
        let tasks = tokio::task::LocalSet::new();
        tasks.spawn_local(async move { run_server(async || listener.accept().await).await });
        tasks.run_until(run_clients(async || connector.connect().await)).await;
    });
}

fn simulate_with_turmoil() {
    use turmoil::net::{TcpListener, TcpStream};

    let mut simulation = create_turmoil_builder().tcp_capacity(CONCURRENCY).build();
    simulation.host("server", || async {
        let listener = TcpListener::bind(("0.0.0.0", 80)).await?;
        run_server(async || Ok(listener.accept().await?.0)).await;
        Ok(())
    });
    simulation.client("client", async move {
        let address = std::net::SocketAddr::new(turmoil::lookup("server"), 80);
        run_clients(async || TcpStream::connect(address).await).await;
        Ok(())
    });
    simulation.run().unwrap();
}

fn simulate_with_turmoil_net() {
    use turmoil_net::shim::tokio::net::{TcpListener, TcpStream};

    // Its default retransmission timeout is shorter than the round trip.
    let config = turmoil_net::KernelConfig::default().default_backlog(CONNECTION_COUNT).retx_threshold(1_000);
    let server = async {
        let listener = TcpListener::bind("0.0.0.0:80").await.unwrap();
        run_server(async || Ok(listener.accept().await?.0)).await;
    };
    ClientServer::with_config(config).server("server", server).run("client", async move {
        turmoil_net::rule(turmoil_net::Latency::fixed(LATENCY)).forget();
        let address = std::net::SocketAddr::new(turmoil_net::lookup_host("server").unwrap(), 80);
        run_clients(async || TcpStream::connect(address).await).await;
    });
}

pub fn run() {
    compare_simulations(
        "10,000 connections of one request",
        &simulate_with_link,
        &[("turmoil", &simulate_with_turmoil), ("turmoil-net", &simulate_with_turmoil_net)],
    );
}
