//! A QUIC upload with quinn over a simulated link, in paused time. The same arguments give the same output.

mod socket;
#[path = "../trace_file.rs"]
mod trace_file;

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Parser;
use quinn::rustls::RootCertStore;
use quinn::rustls::pki_types::PrivatePkcs8KeyDer;
use quinn::{ClientConfig, Endpoint, EndpointConfig, ServerConfig, TokioRuntime};
use tokio_shaper::Rate;
use tokio_shaper::link::{Link, Trace};
use tokio_shaper::test::Timeline;

use self::socket::LinkSocket;

const CLIENT_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 50_000);
const SERVER_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 443);
const SERVER_NAME: &str = "localhost";

const CHUNK_SIZE: usize = 100_000;
const CHUNKS_PER_MEGABYTE: u32 = 10;

const CHART_ROW_COUNT: u32 = 20;
const CHART_WIDTH: f64 = 50.0;

/// Uploads random bytes with QUIC over a simulated link, in paused time, and draws the throughput.
#[derive(Parser)]
struct Args {
    /// The size of the upload
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..=100_000))]
    megabytes: u32,
    /// The rate of each direction
    #[arg(long, default_value = "10Mbit/s", allow_hyphen_values = true)]
    rate: Rate,
    /// A Mahimahi trace that replaces the rate of the upload's direction
    #[arg(long, value_name = "FILE", value_parser = trace_file::read_trace)]
    trace: Option<Trace>,
    /// The delay in each direction
    #[arg(long, default_value = "40ms", value_name = "TIME", allow_hyphen_values = true, value_parser = humantime::parse_duration)]
    latency: Duration,
    /// The probability that a datagram is lost, such as 0.02 or 2%
    #[arg(long, default_value = "0", value_name = "PROBABILITY", allow_hyphen_values = true, value_parser = parse_probability)]
    loss: f64,
    /// Selects which datagrams are lost
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

fn parse_probability(text: &str) -> Result<f64, &'static str> {
    let (number, divisor) = text.trim().strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let probability = number.trim().parse::<f64>().ok().map(|number| number / divisor);
    probability
        .filter(|probability| (0.0..=1.0).contains(probability))
        .ok_or("expected a probability between 0 and 1, such as 0.02 or 2%")
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() -> anyhow::Result<()> {
    let args = Args::parse();
    let link = Link::new().rate(args.rate).latency(args.latency).loss(args.loss).seed(args.seed);
    if let Some(trace) = args.trace {
        link.up().replay(trace);
    }
    let (client, server) = create_endpoints(&link)?;

    let timeline = Timeline::new();
    let (sent_checksum, received_checksum) = tokio::try_join!(
        send_upload(&client, args.megabytes * CHUNKS_PER_MEGABYTE),
        receive_upload(&server, &timeline),
    )
    .context("the upload failed")?;

    print_chart(&timeline);
    let stats = link.handle().datagram_stats();
    println!("received: {} bytes in {:.3?}", timeline.total(), timeline.end());
    println!("throughput: {:.2} Mbit/s", to_megabits(timeline.per_second()));
    println!("datagrams: {} sent, {} lost, {} dropped", stats.sent, stats.lost, stats.dropped);
    println!("checksums: {sent_checksum:08x} sent, {received_checksum:08x} received");
    ensure!(sent_checksum == received_checksum, "the checksums differ");
    Ok(())
}

/// Returns a client and a server at the two ends of `link`.
fn create_endpoints(link: &Link) -> anyhow::Result<(Endpoint, Endpoint)> {
    // An Ed25519 key and a fixed serial number give the handshake the same length in every run.
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519)?;
    let mut params = rcgen::CertificateParams::new([SERVER_NAME.to_owned()])?;
    params.serial_number = Some(1.into());
    let certificate = params.self_signed(&key)?.der().clone();
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone())?;
    let private_key = PrivatePkcs8KeyDer::from(key.serialize_der());
    let server_config = ServerConfig::with_single_cert(vec![certificate], private_key.into())?;

    let create_endpoint = |socket, local_address, peer_address, server_config| {
        let mut config = EndpointConfig::default();
        config.rng_seed(Some([0; 32]));
        let socket = Arc::new(LinkSocket { socket, local_address, peer_address });
        // `TokioRuntime` reads Tokio's clock, so quinn follows paused time.
        Endpoint::new_with_abstract_socket(config, server_config, socket, Arc::new(TokioRuntime))
    };
    let (client_socket, server_socket) = link.datagram_pair();
    let mut client = create_endpoint(client_socket, CLIENT_ADDRESS, SERVER_ADDRESS, None)?;
    client.set_default_client_config(ClientConfig::with_root_certificates(Arc::new(roots))?);
    Ok((client, create_endpoint(server_socket, SERVER_ADDRESS, CLIENT_ADDRESS, Some(server_config))?))
}

/// Sends `chunk_count` chunks of random bytes, waits until the connection is closed, and returns their checksum.
async fn send_upload(client: &Endpoint, chunk_count: u32) -> anyhow::Result<u32> {
    let connection = client.connect(SERVER_ADDRESS, SERVER_NAME)?.await?;
    let mut stream = connection.open_uni().await?;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut checksum = crc32fast::Hasher::new();
    let mut chunk = vec![0; CHUNK_SIZE];
    for _ in 0..chunk_count {
        rng.fill(&mut chunk);
        checksum.update(&chunk);
        stream.write_all(&chunk).await?;
    }
    stream.finish()?;
    // The server closes the connection once it has read everything.
    connection.closed().await;
    Ok(checksum.finalize())
}

/// Receives one stream, records its progress in `timeline`, and returns its checksum.
async fn receive_upload(server: &Endpoint, timeline: &Timeline) -> anyhow::Result<u32> {
    let connection = server.accept().await.context("the server's endpoint is closed")?.await?;
    let mut stream = connection.accept_uni().await?;
    let mut checksum = crc32fast::Hasher::new();
    while let Some(chunk) = stream.read_chunk(usize::MAX, true).await? {
        checksum.update(&chunk.bytes);
        timeline.record(chunk.bytes.len() as u64);
    }
    Ok(checksum.finalize())
}

fn to_megabits(bytes: f64) -> f64 {
    bytes * 8.0 / 1e6
}

/// Prints one bar for the throughput of each interval of `timeline`. A bar exceeds the link's rate when a
/// retransmission releases the bytes that arrived after a gap.
fn print_chart(timeline: &Timeline) {
    let interval = timeline.end() / CHART_ROW_COUNT + Duration::from_nanos(1);
    let rates = Vec::from_iter(
        (0..CHART_ROW_COUNT).map(|row| timeline.during(interval * row..interval * (row + 1)).per_second()),
    );
    let max_rate = rates.iter().copied().fold(0.0, f64::max);
    for (row, rate) in (0..).zip(rates) {
        let bar = "#".repeat((rate / max_rate * CHART_WIDTH).round() as usize);
        println!("{:7.2} s {:7.2} Mbit/s |{bar}", (interval * row).as_secs_f64(), to_megabits(rate));
    }
}
