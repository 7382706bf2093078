//! `Throttled` on files, sockets and TLS.

use std::io::SeekFrom;
use std::sync::Arc;

use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_native_tls::{TlsStream, native_tls};
use tokio_rustls::rustls::pki_types::PrivatePkcs8KeyDer;
use tokio_rustls::rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Throttled};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn file_write_seek_and_read_match_rate() {
    let data = random_bytes(300_000);
    let limiter = new_drained_bucket(100_000, 10_000);
    let file = File::from_std(tempfile::tempfile().unwrap());
    let mut file = Throttled::new(file).limit_writes(limiter.clone()).limit_reads(limiter.clone());
    assert_eq!(measure_duration(async { file.write_all(&data).await.unwrap() }).await, secs(3));
    file.flush().await.unwrap();
    file.seek(SeekFrom::Start(100_000)).await.unwrap();
    let mut received = Vec::new();
    assert_duration_near(measure_duration(file.read_to_end(&mut received)).await, 2_025, 25);
    assert!(received == data[100_000..]);
    assert_eq!(limiter.stats().granted, 500_000);
}

/// Paused time auto-advances during socket I/O, so this test uses real time and asserts only what holds on a
/// slow machine.
#[tokio::test(flavor = "multi_thread")]
async fn tcp_connections_share_one_limiter() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let start = std::time::Instant::now();
    let write_limiter = new_drained_bucket(4 * MB, 100_000);
    let read_limiter = new_drained_bucket(8 * MB, 100_000);
    let mut readers = Vec::new();
    for _ in 0..4 {
        let mut client =
            Throttled::new(TcpStream::connect(address).await.unwrap()).limit_writes(write_limiter.clone());
        let mut server = Throttled::new(listener.accept().await.unwrap().0).limit_reads(read_limiter.clone());
        tokio::spawn(async move { client.write_all(&random_bytes(500_000)).await.unwrap() });
        readers.push(tokio::spawn(async move {
            let mut received = Vec::new();
            server.read_to_end(&mut received).await.unwrap();
            received
        }));
    }
    for reader in readers {
        assert!(reader.await.unwrap() == random_bytes(500_000));
    }
    assert!(start.elapsed() >= ms(490));
    assert_eq!(write_limiter.stats().granted, 2 * MB);
    assert_eq!(read_limiter.stats().granted, 2 * MB);
}

/// Returns a rustls connector and acceptor that share a self-signed certificate for `localhost`.
pub(crate) fn new_tls_pair() -> (TlsConnector, TlsAcceptor) {
    let certified_key = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(certified_key.signing_key.serialize_der());
    let mut roots = RootCertStore::empty();
    roots.add(certified_key.cert.der().clone()).unwrap();
    // Deprecated for its lack of post-quantum algorithms, but it builds in seconds and needs no CMake.
    #[allow(deprecated)]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let client = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions();
    let client = client.unwrap().with_root_certificates(roots).with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let server = server.unwrap().with_no_client_auth();
    let server = server.with_single_cert(vec![certified_key.cert.der().clone()], key.into()).unwrap();
    (Arc::new(client).into(), Arc::new(server).into())
}

#[tokio::test(start_paused = true)]
async fn tls_transfers_data_with_limits_on_ciphertext_and_plaintext() {
    let (connector, acceptor) = new_tls_pair();
    let (client_stream, server_stream) = duplex(4_096);
    let ciphertext_limiter = new_drained_bucket(100_000, 300);
    let plaintext_limiter = new_drained_bucket(200_000, 20_000);
    let client_stream = Throttled::new(client_stream)
        .limit_writes(ciphertext_limiter.clone())
        .limit_reads(new_bucket(100_000, 300));
    let sending = async {
        let mut client_stream =
            connector.connect("localhost".try_into().unwrap(), client_stream).await.unwrap();
        client_stream.write_all(&random_bytes(500_000)).await.unwrap();
        client_stream.shutdown().await.unwrap();
        client_stream
    };
    let mut received = Vec::new();
    let receiving = async {
        let mut server_stream = Throttled::new(acceptor.accept(server_stream).await.unwrap())
            .limit_reads(plaintext_limiter.clone());
        server_stream.read_to_end(&mut received).await.unwrap();
    };
    let elapsed = measure_duration(async { tokio::join!(sending, receiving) }).await;
    assert!(received == random_bytes(500_000));
    assert_eq!(plaintext_limiter.stats().granted, 500_000);
    assert!((500_500..550_000).contains(&ciphertext_limiter.stats().granted));
    assert_duration_near(elapsed, ciphertext_limiter.stats().granted / 100, 60);
}

/// Returns the client and server of a connection that uses the platform's TLS library (OpenSSL on Linux),
/// over a pipe of `buffer_size` bytes.
async fn connect_native_tls(
    identity: &native_tls::Identity,
    buffer_size: usize,
) -> (TlsStream<DuplexStream>, TlsStream<DuplexStream>) {
    let acceptor =
        tokio_native_tls::TlsAcceptor::from(native_tls::TlsAcceptor::new(identity.clone()).unwrap());
    let connector = native_tls::TlsConnector::builder().danger_accept_invalid_certs(true).build().unwrap();
    let connector = tokio_native_tls::TlsConnector::from(connector);
    let (client_stream, server_stream) = duplex(buffer_size);
    tokio::try_join!(connector.connect("localhost", client_stream), acceptor.accept(server_stream)).unwrap()
}

#[tokio::test(start_paused = true)]
async fn writes_over_native_tls_succeed_with_slow_readers() {
    let certified_key = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let identity = native_tls::Identity::from_pkcs8(
        certified_key.cert.pem().as_bytes(),
        certified_key.signing_key.serialize_pem().as_bytes(),
    )
    .unwrap();
    for policy in ["5MB/s", "5MB/s,leaky-bucket", "1MB/200ms,sliding-log"] {
        let link = Limiter::new(policy.parse().unwrap());
        let data = random_bytes(400_000);
        let timeline = Timeline::new();
        let connections = (0..20).map(async |index| {
            let (client_stream, mut server_stream) = connect_native_tls(&identity, 6_000).await;
            let mut client_stream = Throttled::new(timeline.watch(client_stream)).limit_writes(link.clone());
            let sending = async {
                client_stream.write_all(&data).await.unwrap();
                client_stream.shutdown().await.unwrap();
            };
            let receiving = async {
                let mut received = Vec::new();
                let mut buffer = [0; 3_000];
                while let byte_count @ 1.. = server_stream.read(&mut buffer).await.unwrap() {
                    received.extend_from_slice(&buffer[..byte_count]);
                    sleep(ms(index % 2 * 20)).await;
                }
                received
            };
            let ((), received) = tokio::join!(sending, receiving);
            assert!(received == data, "{policy}");
        });
        futures_util::future::join_all(connections).await;
        timeline.assert_obeys(&link.policy());
    }
}
