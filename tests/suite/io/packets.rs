//! `Throttled::whole_packets` on a device that transfers one packet per call.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep};
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use test_support::paused::*;

const PACKET_SIZE: usize = 1_400;

/// A packet device. A read into a buffer shorter than `PACKET_SIZE` truncates the packet. Polls alternate
/// between `Pending` and `Ready`.
#[derive(Default)]
struct PacketDevice {
    is_pending: bool,
}

impl PacketDevice {
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.is_pending = !self.is_pending;
        cx.waker().wake_by_ref();
        if self.is_pending { Poll::Pending } else { Poll::Ready(()) }
    }
}

impl AsyncRead for PacketDevice {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_ready(cx)
            .map(|()| buf.put_slice(&[7; PACKET_SIZE][..PACKET_SIZE.min(buf.remaining())]))
            .map(Ok)
    }
}

impl AsyncWrite for PacketDevice {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_ready(cx).map(|()| Ok(buf.len()))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.poll_ready(cx).map(|()| Ok(bufs.iter().map(|buf| buf.len()).sum()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    Read,
    Write,
    WriteVectored,
}

/// Spawns a task that repeats `operation` indefinitely, and returns the timeline of transferred bytes.
fn spawn_device_loop(limiter: &Limiter, operation: Operation) -> Timeline {
    let mut device = Throttled::new(PacketDevice::default())
        .whole_packets()
        .limit_reads(limiter.clone())
        .limit_writes(limiter.clone());
    let timeline = Timeline::new();
    let mut buffer = [0; 2_048];
    let recorder = timeline.clone();
    tokio::spawn(async move {
        loop {
            let result = match operation {
                Operation::Read => device.read(&mut buffer).await,
                Operation::Write => device.write(&buffer[..PACKET_SIZE]).await,
                Operation::WriteVectored => {
                    device.write_vectored(&[IoSlice::new(&[0; 10]); PACKET_SIZE / 10]).await
                }
            };
            recorder.record(result.unwrap() as u64);
        }
    });
    timeline
}

#[tokio::test(start_paused = true)]
async fn whole_packets_match_rate_and_share_equally_between_devices() {
    use Operation::{Read, Write, WriteVectored};

    for policy in ["10kB/s", "10kB/s,leaky-bucket", "10kB/s,burst=1400,slack=1ms", "10kB/s,burst=20kB"] {
        for operations in [
            &[Read][..],
            &[Write],
            &[WriteVectored],
            &[Read, Read, Read],
            &[Write, Write, WriteVectored],
            &[Read, Write, WriteVectored],
        ] {
            let limiter = Limiter::new(policy.parse().unwrap());
            let flows =
                Vec::from_iter(operations.iter().map(|&operation| spawn_device_loop(&limiter, operation)));
            sleep(secs(100)).await;
            for flow in &flows {
                assert!(flow.events().iter().all(|event| event.amount == PACKET_SIZE as u64));
                let share = flow.total() as f64 * operations.len() as f64 / 1e6;
                assert!((0.97..1.06).contains(&share), "{policy}, {operations:?}: {share}");
            }
            let burst = limiter.policy().burst() + (operations.len() * PACKET_SIZE) as u64;
            Timeline::merge(&flows).assert_obeys(&Policy::token_bucket(Rate::per_second(10_000), burst));
            limiter.set_policy(Policy::blocked());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn packet_above_burst_also_waits_for_operation_token() {
    let device = Throttled::new(PacketDevice::default())
        .limit_writes(new_bucket(14_000, 100))
        .limit_write_ops(new_bucket(1, 1));
    let mut device = device.whole_packets();
    let start = Instant::now();
    for _ in 0..5 {
        assert_eq!(device.write(&[0; PACKET_SIZE]).await.unwrap(), PACKET_SIZE);
    }
    assert_duration_near(start.elapsed(), 4_090, 20);
}

#[tokio::test(start_paused = true)]
async fn write_retried_with_larger_packet_is_charged_once() {
    let link = new_drained_bucket(100_000, 2_000);
    let steady_timeline = spawn_writer(&link, 1_000);
    let retry_timeline = Timeline::new();
    let mut device =
        Throttled::new(retry_timeline.watch(tokio::io::sink())).whole_packets().limit_writes(link);
    tokio::spawn(async move {
        loop {
            let mut length = 900;
            let write = std::future::poll_fn(|cx| {
                let packet = &[0; 1_000][..length];
                length = 1_000;
                Pin::new(&mut device).poll_write(cx, packet)
            });
            write.await.unwrap();
        }
    });
    sleep(secs(10)).await;
    for timeline in [steady_timeline, retry_timeline] {
        assert!(timeline.total().abs_diff(500_000) <= 5_000, "{}", timeline.total());
    }
}
