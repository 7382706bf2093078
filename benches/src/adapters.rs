//! Measures the overhead of each adapter while its limit is not reached.

use std::future::poll_fn;
use std::hint::black_box;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use governor::prelude::StreamRateLimitExt;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio_shaper::{ShapeStreamExt, Throttled, blocking};

use crate::measure::*;

const TRANSFER_SIZE: usize = 64;

pub static ZEROS: [u8; 1 << 16] = [0; 1 << 16];

/// An I/O object that is always ready and copies nothing. The field is the maximum number of bytes per read.
pub struct NullIo(pub usize);

impl AsyncRead for NullIo {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let read_len = buf.initialize_unfilled_to(buf.remaining().min(self.0)).len();
        buf.advance(read_len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncBufRead for NullIo {
    fn poll_fill_buf(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        Poll::Ready(Ok(&ZEROS[..self.0]))
    }

    fn consume(self: Pin<&mut Self>, _: usize) {}
}

impl AsyncWrite for NullIo {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(black_box(bufs).iter().map(|buf| buf.len()).sum()))
    }

    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(black_box(buf).len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl futures_util::AsyncWrite for NullIo {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        AsyncWrite::poll_write(self, cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl io::Write for NullIo {
    fn write(&mut self, buf: &[u8]) -> io::Result<usize> {
        Ok(black_box(buf).len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn time_futures_writes(mut io: impl futures_util::AsyncWrite + Unpin) -> f64 {
    time_per_step!(assert_eq!(
        futures_util::AsyncWriteExt::write(&mut io, &[0; TRANSFER_SIZE]).await.unwrap(),
        TRANSFER_SIZE
    ))
}

fn time_blocking_writes(mut io: impl io::Write) -> f64 {
    time_per_step!(assert_eq!(io.write(&[0; TRANSFER_SIZE]).unwrap(), TRANSFER_SIZE))
}

fn time_writes(mut io: impl AsyncWrite + Unpin) -> f64 {
    time_per_step!(assert_eq!(io.write(&[0; TRANSFER_SIZE]).await.unwrap(), TRANSFER_SIZE))
}

fn time_reads(mut io: impl AsyncRead + Unpin, buffer_size: usize) -> f64 {
    let mut buffer = vec![0; buffer_size];
    time_per_step!(assert_eq!(io.read(&mut buffer).await.unwrap(), TRANSFER_SIZE))
}

pub fn time_items(mut items: impl futures_util::Stream + Unpin) -> f64 {
    time_per_step!(assert!(black_box(items.next().await).is_some()))
}

pub fn run() {
    for (label, burst) in [("a stream item, ample burst", MAX_RATE), ("a stream item, burst of 100", 100)] {
        compare_times(
            label,
            "governor",
            || time_items(stream::repeat(1u64).throttled(bucket(MAX_RATE, burst))),
            || time_items(stream::repeat(1u64).ratelimit_stream(&governor(MAX_RATE, burst))),
        );
    }

    const RATE: u64 = 100 * MAX_RATE;
    for (name, burst) in [("burst of 128 KiB", 128 << 10), ("ample burst", 10 * MAX_RATE)] {
        let ours = || {
            Throttled::new(NullIo(TRANSFER_SIZE))
                .limit_writes(bucket(RATE, burst))
                .limit_reads(bucket(RATE, burst))
        };
        let their_limiter = || {
            let refill = Duration::from_secs_f64(burst as f64 / RATE as f64);
            <async_speed_limit::Limiter>::builder(RATE as f64).refill(refill).build()
        };
        let theirs = || their_limiter().limit(NullIo(TRANSFER_SIZE));
        let peer = "async-speed-limit";
        compare_times(
            &format!("a 64-byte write, {name}"),
            peer,
            || time_writes(ours()),
            || time_writes(theirs()),
        );
        let label = format!("a 64-byte `futures-io` write, {name}");
        compare_times(&label, peer, || time_futures_writes(ours()), || time_futures_writes(theirs()));
        let blocking = || {
            time_blocking_writes(
                blocking::Throttled::new(NullIo(TRANSFER_SIZE)).limit_writes(bucket(RATE, burst)),
            )
        };
        let theirs_blocking = || {
            let limiter = their_limiter();
            time_per_call(1, |_| {
                (
                    limiter.blocking_consume(TRANSFER_SIZE),
                    io::Write::write(&mut NullIo(TRANSFER_SIZE), &[0; TRANSFER_SIZE]),
                )
                    .1
                    .is_ok()
            })
        };
        compare_times(&format!("a 64-byte blocking write, {name}"), peer, blocking, theirs_blocking);
        let label = format!("a 64-byte write under two limiters, {name}");
        let time_two_limiters = || time_writes(ours().limit_writes(bucket(RATE, burst)));
        compare_times(&label, "ours, under one", time_two_limiters, || time_writes(ours()));
        let time_acquirer_polls = || {
            let mut acquirer = bucket(RATE, burst).acquirer();
            time_per_step!(
                poll_fn(|cx| acquirer.poll_transfer(cx, TRANSFER_SIZE, |len| Ok::<_, ()>(black_box(len))))
                    .await
                    .unwrap()
            )
        };
        let label = format!("a 64-byte transfer through an `Acquirer`, {name}");
        compare_times(&label, "ours, a write", time_acquirer_polls, || time_writes(ours()));
        let label = format!("a 64-byte write and read of whole packets, {name}");
        let time_write_and_read = |wrap: fn(Throttled<NullIo>) -> Throttled<NullIo>| {
            time_writes(wrap(ours())) + time_reads(wrap(ours()), 2_048)
        };
        compare_times(
            &label,
            "ours, of bytes",
            || time_write_and_read(Throttled::whole_packets),
            || time_write_and_read(|io| io),
        );
        for (label, buffer_size) in [("a 64-byte read", TRANSFER_SIZE), ("a 64-byte read into 8 KiB", 8_192)]
        {
            compare_times(
                &format!("{label}, {name}"),
                peer,
                || time_reads(ours(), buffer_size),
                || time_reads(theirs(), buffer_size),
            );
        }
    }
}
