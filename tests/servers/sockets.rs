//! The bandwidth guide's recipes, on loopback sockets and the real clock.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Policy, Throttled};

use test_support::paused::*;

async fn connect_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    (client, listener.accept().await.unwrap().0)
}

/// Returns a socket whose peer reads everything.
async fn connect_to_reader() -> TcpStream {
    let (client, mut server) = connect_pair().await;
    tokio::spawn(async move { tokio::io::copy(&mut server, &mut tokio::io::sink()).await });
    client
}

async fn spawn_tcp_writer(link: &Limiter) -> Timeline {
    let timeline = Timeline::new();
    let mut socket = Throttled::new(timeline.watch(connect_to_reader().await)).limit_writes(link.clone());
    tokio::spawn(async move { while socket.write_all(&[0; 65_536]).await.is_ok() {} });
    timeline
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn sendfile_gets_same_share_as_writer_with_few_system_calls() {
    let file = tempfile::tempfile().unwrap();
    file.set_len(100 * MB).unwrap();
    let link = new_drained_bucket(MB, 100_000);
    let socket = connect_to_reader().await;
    let writes = spawn_tcp_writer(&link).await;
    let mut acquirer = link.acquirer();
    let mut offset = 0;
    let mut call_count = 0;
    while offset < 2_100_000 {
        socket.writable().await.unwrap();
        let result = acquirer.transfer(2_100_000 - offset as usize, |len| {
            call_count += 1;
            socket.try_io(tokio::io::Interest::WRITABLE, || {
                Ok(rustix::fs::sendfile(&socket, &file, Some(&mut offset), len)?)
            })
        });
        assert!(result.await.map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |len| len > 0));
    }
    println!(
        "sendfile: {offset} bytes in {call_count} calls; writer: {} in {}",
        writes.total(),
        writes.events().len()
    );
    assert!(writes.total().abs_diff(offset) <= offset * 3 / 100, "the writer sent {} bytes", writes.total());
    assert!(call_count <= 2 * writes.events().len(), "{call_count} calls, {} writes", writes.events().len());
}

#[tokio::test]
async fn udp_senders_and_tcp_writers_get_equal_shares() {
    let link = new_drained_bucket(MB, 100_000);
    let receiver = UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut flows = vec![spawn_tcp_writer(&link).await, spawn_tcp_writer(&link).await];
    for _ in 0..8 {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        socket.connect(receiver.local_addr().unwrap()).await.unwrap();
        let timeline = Timeline::new();
        flows.push(timeline.clone());
        let mut acquirer = link.acquirer();
        tokio::spawn(async move {
            loop {
                acquirer.acquire(1_200).await;
                timeline.record(socket.send(&[0; 1_200]).await.unwrap() as u64);
            }
        });
    }
    sleep(secs(1)).await;
    let initial_totals = Vec::from_iter(flows.iter().map(Timeline::total));
    sleep(secs(3)).await;
    let totals =
        Vec::from_iter(flows.iter().zip(initial_totals).map(|(flow, initial)| flow.total() - initial));
    let mean = totals.iter().sum::<u64>() / 10;
    assert!(mean >= 250_000 && totals.iter().all(|total| total.abs_diff(mean) <= mean / 10), "{totals:?}");
}

#[tokio::test]
async fn split_halves_keep_their_limits_and_shut_down() {
    let (client, mut server) = connect_pair().await;
    let [download, upload] = [(); 2].map(|()| new_drained_bucket(100_000, 10_000));
    let (read_half, write_half) = client.into_split();
    let mut reader = Throttled::new(read_half).limit_reads(download.clone());
    let mut writer = Throttled::new(write_half).limit_writes(upload.clone());
    writer.get_ref().as_ref().set_nodelay(true).unwrap();
    assert_eq!(reader.get_ref().peer_addr().unwrap(), server.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut source, mut destination) = server.split();
        tokio::io::copy(&mut source, &mut destination).await
    });
    let sent = random_bytes(30_000);
    let mut received = Vec::new();
    let send = async { writer.write_all(&sent).await.and(writer.shutdown().await) };
    let duration =
        measure_duration(async { tokio::try_join!(send, reader.read_to_end(&mut received)).unwrap() }).await;
    assert!(received == sent && duration >= ms(250), "{} bytes in {duration:?}", received.len());
    assert_eq!((upload.stats().granted, download.stats().granted), (30_000, 30_000));
}

#[tokio::test]
async fn small_receive_buffer_bounds_what_peer_can_send_after_limit_is_lowered() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(64 * 1_024).unwrap();
    let link = Limiter::new(Policy::unlimited());
    let mut reader = Throttled::new(socket.connect(listener.local_addr().unwrap()).await.unwrap())
        .limit_reads(link.clone());
    let (mut peer, _) = listener.accept().await.unwrap();
    // This keeps the peer's own queue out of the measurement.
    socket2::SockRef::from(&peer).set_send_buffer_size(16 * 1_024).unwrap();
    let sent_bytes = Arc::new(AtomicU64::new(0));
    let peer_sent_bytes = Arc::clone(&sent_bytes);
    tokio::spawn(async move {
        while let Ok(len) = peer.write(&[0; 16_384]).await {
            peer_sent_bytes.fetch_add(len as u64, Relaxed);
        }
    });
    reader.read_exact(&mut vec![0; 2_000_000]).await.unwrap();
    link.set_policy("100kB/s".parse().unwrap());
    assert!(timeout(secs(1), tokio::io::copy(&mut reader, &mut tokio::io::sink())).await.is_err());
    let buffered_bytes = sent_bytes.load(Relaxed) - link.stats().granted;
    assert!(buffered_bytes <= 256 * KIB, "{buffered_bytes} bytes are buffered");
}
