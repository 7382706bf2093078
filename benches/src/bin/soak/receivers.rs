//! The receiving side of the connections. It is a separate process, so that each side needs only 10,000 file
//! descriptors.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpSocket;
use tokio::time::timeout;
use tokio_shaper::{Keyed, Limiter, Throttled};

use crate::footprint::{assert_no_growth, sample_footprint};
use crate::traffic::random_timeout;
use test_support::redis_server::wait_until;

pub const ARGUMENT: &str = "receivers";

/// The number of listeners. Each one gives the senders a separate range of ephemeral ports.
const LISTENER_COUNT: usize = 4;

/// A handle to the receiver process, which exits when its standard input is closed.
pub struct ReceiverProcess {
    pub addresses: Vec<SocketAddr>,
    process: Child,
    output: BufReader<ChildStdout>,
}

impl ReceiverProcess {
    pub fn start() -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let mut process = command.arg(ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(process.stdout.take().unwrap());
        let addresses =
            (&mut output).lines().take(LISTENER_COUNT).map(|line| line.unwrap().parse().unwrap()).collect();
        Self { addresses, process, output }
    }

    pub fn finish(mut self) {
        let is_success = self.process.wait().unwrap().success();
        std::io::copy(&mut self.output, &mut std::io::stdout()).unwrap();
        assert!(is_success, "the receivers failed");
    }
}

pub async fn run() {
    let link = Limiter::new("100MB/s".parse().unwrap());
    let read_limits = Keyed::builder("10kB/s".parse().unwrap()).parent(link.clone()).build().unwrap();
    let addresses = [(); LISTENER_COUNT].map(|()| spawn_listener(read_limits.clone()));
    addresses.iter().for_each(|address| println!("{address}"));
    let mut stdin_closed = tokio::task::spawn_blocking(|| std::io::stdin().read(&mut [0]));
    let mut samples = Vec::new();
    while timeout(Duration::from_secs(5), &mut stdin_closed).await.is_err() {
        samples.push(sample_footprint());
    }
    wait_until("only the listeners and the timer are left", async || {
        sample_footprint().task_count == LISTENER_COUNT as f64 + 1.0
    })
    .await;
    wait_until("the keys are freed", async || {
        _ = read_limits.available(&addresses[0]);
        read_limits.is_empty()
    })
    .await;
    assert_eq!(link.stats().waiters, 0);
    assert_no_growth("the receivers", &samples);
}

/// Spawns a listener and returns its address. It reads each connection to EOF, limited by the key of its peer
/// address, and replies with the CRC-32 of the data.
fn spawn_listener(read_limits: Keyed<SocketAddr>) -> SocketAddr {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4_096).unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        loop {
            let (socket, peer) = listener.accept().await.unwrap();
            let mut socket = Throttled::new(socket).limit_reads(read_limits.limiter(&peer));
            tokio::spawn(async move {
                let mut checksum = crc32fast::Hasher::new();
                let mut buffer = [0; 2_048];
                loop {
                    match timeout(random_timeout(), socket.read(&mut buffer)).await {
                        Ok(Ok(0)) => return drop(socket.write_u32(checksum.finalize()).await),
                        Ok(Ok(read_len)) => checksum.update(&buffer[..read_len]),
                        Ok(Err(_)) => return,
                        Err(_) => {}
                    }
                }
            });
        }
    });
    address
}
