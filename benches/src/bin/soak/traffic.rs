//! The sending side: connections that open and close repeatedly, cancel writes at random, and verify
//! checksums.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_shaper::redis::ExactKeyed;
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use crate::audit::{Audit, Audited};

pub static STOP: AtomicBool = AtomicBool::new(false);
pub static CHECKED: AtomicU64 = AtomicU64::new(0);
pub static CANCELLED: AtomicU64 = AtomicU64::new(0);
pub static DROPPED: AtomicU64 = AtomicU64::new(0);
pub static MAX_WAIT_MS: AtomicU64 = AtomicU64::new(0);

/// The rate limit of each connection, in bytes per second.
const CONNECTION_RATE: u64 = 20_000;

static RANDOM_BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| (0..1 << 17).map(|_| fastrand::u8(..)).collect());

pub fn random_timeout() -> Duration {
    Duration::from_millis(fastrand::u64(1..10) << fastrand::u32(..10))
}

/// Opens connections under `parent`, one at a time, until `STOP` is set. Panics on an I/O error, a checksum
/// mismatch or an exceeded bound.
pub async fn run_connection_loop(
    address: SocketAddr,
    parent: Limiter,
    audits: Vec<Audit>,
    connect_limiter: ExactKeyed,
) {
    while !STOP.load(Relaxed) {
        connect_limiter.acquire(fastrand::u64(..256), 1).await.unwrap();
        let connection_audit = Audit::new(CONNECTION_RATE);
        let audits = [&audits[..], std::slice::from_ref(&connection_audit)].concat();
        let socket =
            Audited { socket: TcpStream::connect(address).await.unwrap(), audits, polled_at: Instant::now() };
        let child = parent.child(Policy::bandwidth(Rate::per_second(CONNECTION_RATE)));
        let mut socket = Throttled::new(socket).limit_writes(child);
        if let Some(sent) = send_message(&mut socket).await {
            socket.shutdown().await.unwrap();
            assert_eq!(
                socket.get_mut().socket.read_u32().await.unwrap(),
                crc32fast::hash(sent),
                "the receiver's checksum differs from that of the bytes sent"
            );
            CHECKED.fetch_add(1, Relaxed);
        }
        assert!(connection_audit.max_excess_ratio() <= 1.0, "a connection exceeded `CONNECTION_RATE`");
    }
}

/// Sends a random message. Returns the bytes sent, or `None` if the caller must drop the connection during a
/// wait.
async fn send_message(socket: &mut Throttled<Audited>) -> Option<&'static [u8]> {
    let message = &RANDOM_BYTES[fastrand::usize(..1 << 16)..][..fastrand::usize(1..1 << 16)];
    let mut sent = 0;
    let mut last_write_at = Instant::now();
    while sent < message.len() && !STOP.load(Relaxed) {
        let end = message.len().min(sent + (1 << fastrand::u32(8..16)));
        let write = poll_fn(|cx| {
            socket.get_mut().polled_at = Instant::now();
            Pin::new(&mut *socket).poll_write(cx, &message[sent..end])
        });
        let outcome = timeout(random_timeout(), write).await;
        MAX_WAIT_MS.fetch_max(last_write_at.elapsed().as_millis() as u64, Relaxed);
        match outcome {
            Ok(written) => {
                sent += written.unwrap();
                last_write_at = Instant::now();
            }
            Err(_) if fastrand::u32(..300) == 0 => {
                DROPPED.fetch_add(1, Relaxed);
                return None;
            }
            Err(_) => _ = CANCELLED.fetch_add(1, Relaxed),
        }
    }
    Some(&message[..sent])
}
