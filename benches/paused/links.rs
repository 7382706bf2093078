//! Compares the real time that one connection takes with `Link` and with turmoil's TCP.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_shaper::link::Link;
use turmoil::net::{TcpListener, TcpStream};

use crate::comparison::{LATENCY, compare_simulations, create_turmoil_builder};

/// In each of `round_count` rounds, the client makes `write_count` writes of `write_size` bytes, and the
/// server replies with one byte.
#[derive(Clone, Copy)]
struct Workload {
    round_count: usize,
    write_count: usize,
    write_size: usize,
}

async fn run_client(mut stream: impl AsyncRead + AsyncWrite + Unpin, workload: Workload) {
    let buffer = vec![1; workload.write_size];
    for _ in 0..workload.round_count {
        for _ in 0..workload.write_count {
            stream.write_all(&buffer).await.unwrap();
        }
        stream.read_u8().await.unwrap();
    }
}

async fn run_server(mut stream: impl AsyncRead + AsyncWrite + Unpin, workload: Workload) {
    let mut buffer = vec![0; workload.write_size];
    for _ in 0..workload.round_count {
        for _ in 0..workload.write_count {
            stream.read_exact(&mut buffer).await.unwrap();
        }
        stream.write_u8(1).await.unwrap();
    }
}

fn simulate_with_link(workload: Workload) {
    crate::run_paused(async {
        let (client_stream, server_stream) = Link::new().latency(LATENCY).pair();
        tokio::spawn(run_server(server_stream, workload));
        run_client(client_stream, workload).await;
    });
}

fn simulate_with_turmoil(workload: Workload) {
    // Allow the same number of bytes in flight as a `Link` does: 8 MiB.
    let mut simulation =
        create_turmoil_builder().tcp_capacity(((8 << 20) / workload.write_size).min(8_192)).build();
    simulation.host("server", move || async move {
        run_server(TcpListener::bind(("0.0.0.0", 80)).await?.accept().await?.0, workload).await;
        std::future::pending().await
    });
    simulation.client("client", async move {
        run_client(TcpStream::connect(("server", 80)).await?, workload).await;
        Ok(())
    });
    simulation.run().unwrap();
}

pub fn run() {
    for (name, workload) in [
        ("100 MB in writes of 1 kB", Workload { round_count: 1, write_count: 100_000, write_size: 1_000 }),
        ("100 MB in writes of 8 kB", Workload { round_count: 1, write_count: 12_500, write_size: 8_000 }),
        ("100 MB in writes of 100 kB", Workload { round_count: 1, write_count: 1_000, write_size: 100_000 }),
        ("10,000 round trips", Workload { round_count: 10_000, write_count: 1, write_size: 100 }),
    ] {
        compare_simulations(
            name,
            &|| simulate_with_link(workload),
            &[("turmoil", &|| simulate_with_turmoil(workload))],
        );
    }
}
