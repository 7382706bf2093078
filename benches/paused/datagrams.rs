//! Compares the real time that datagrams take with `Link`, turmoil and turmoil-net.

use std::time::Duration;

use tokio_shaper::link::Link;
use turmoil_net::fixture::ClientServer;

use crate::comparison::{LATENCY, compare_simulations, create_turmoil_builder};

const BURST_COUNT: usize = 1_000;
const DATAGRAMS_PER_BURST: usize = 100;
const DATAGRAM_SIZE: usize = 1_200;

/// Sends one burst in each millisecond.
async fn send_datagrams(send: impl AsyncFn(&[u8]) -> std::io::Result<usize>) {
    for _ in 0..BURST_COUNT {
        tokio::time::sleep(Duration::from_millis(1)).await;
        for _ in 0..DATAGRAMS_PER_BURST {
            send(&[1; DATAGRAM_SIZE]).await.unwrap();
        }
    }
}

async fn receive_datagrams(receive: impl AsyncFn(&mut [u8]) -> std::io::Result<usize>) {
    let mut buffer = [0; DATAGRAM_SIZE];
    for _ in 0..BURST_COUNT * DATAGRAMS_PER_BURST {
        assert_eq!(receive(&mut buffer).await.unwrap(), DATAGRAM_SIZE);
    }
}

fn simulate_with_link() {
    crate::run_paused(async {
        let (client, server) = Link::new().latency(LATENCY).datagram_pair();
        tokio::join!(
            send_datagrams(async |payload| client.send(payload).await),
            receive_datagrams(async |buffer| server.recv(buffer).await),
        );
    });
}

fn simulate_with_turmoil() {
    use turmoil::net::UdpSocket;

    let mut simulation = create_turmoil_builder().udp_capacity(10 * DATAGRAMS_PER_BURST).build();
    simulation.client("receiver", async {
        let socket = UdpSocket::bind(("0.0.0.0", 80)).await?;
        receive_datagrams(async |buffer| Ok(socket.recv_from(buffer).await?.0)).await;
        Ok(())
    });
    simulation.client("sender", async {
        let socket = UdpSocket::bind(("0.0.0.0", 80)).await?;
        let address = std::net::SocketAddr::new(turmoil::lookup("receiver"), 80);
        send_datagrams(async |payload| socket.send_to(payload, address).await).await;
        Ok(())
    });
    simulation.run().unwrap();
}

fn simulate_with_turmoil_net() {
    use turmoil_net::shim::tokio::net::UdpSocket;

    let sender = async {
        let socket = UdpSocket::bind("0.0.0.0:80").await.unwrap();
        socket.connect("receiver:80").await.unwrap();
        send_datagrams(async |payload| socket.send(payload).await).await;
        std::future::pending().await
    };
    ClientServer::new().server("sender", sender).run("receiver", async {
        turmoil_net::rule(turmoil_net::Latency::fixed(LATENCY)).forget();
        let socket = UdpSocket::bind("0.0.0.0:80").await.unwrap();
        receive_datagrams(async |buffer| Ok(socket.recv_from(buffer).await?.0)).await;
    });
}

pub fn run() {
    compare_simulations(
        "100,000 datagrams of 1,200 bytes",
        &simulate_with_link,
        &[("turmoil", &simulate_with_turmoil), ("turmoil-net", &simulate_with_turmoil_net)],
    );
}
