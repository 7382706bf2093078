//! Each public API that acquires tokens from a `Limiter`, wrapped in a loop that runs until
//! `Progress::should_stop` is set.

use std::convert::Infallible;
use std::hint::black_box;
use std::io::IoSlice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::{SinkExt, StreamExt, sink, stream};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio_shaper::http::ThrottledBody;
use tokio_shaper::{
    Limiter, Policy, ShapeSinkExt, ShapeStreamExt, Throttled, acquire_all, queue, try_acquire_all,
};

use crate::adapters::{NullIo, ZEROS};

/// The state that all loops of one measurement share.
#[derive(Default)]
pub struct Progress {
    pub should_stop: AtomicBool,
    pub step_count: AtomicU64,
}

pub struct AcquireApi {
    pub name: &'static str,
    /// Whether the API waits asynchronously when tokens are exhausted, and so can be timed at the limit.
    pub can_wait: bool,
    /// Starts the loop. The arguments are the limiter, the tokens per step, the number of steps between
    /// updates of `Progress`, and that `Progress`.
    pub run: fn(Limiter, u64, u64, Arc<Progress>) -> BoxFuture<'static, ()>,
}

macro_rules! acquire_api {
    (
        $name:literal, $can_wait:literal,
        |$limiter:ident, $tokens:pat_param| $(let $state:pat = $start:expr;)? => $step:expr
    ) => {
        AcquireApi {
            name: $name,
            can_wait: $can_wait,
            run: |$limiter, tokens, batch_size, progress| {
                Box::pin(async move {
                    let $tokens = tokens;
                    $(let $state = $start;)?
                    while !progress.should_stop.load(Relaxed) {
                        for _ in 0..batch_size {
                            _ = black_box($step);
                        }
                        progress.step_count.fetch_add(batch_size, Relaxed);
                    }
                })
            },
        }
    };
}

fn zero_slice(tokens: u64) -> &'static [u8] {
    &ZEROS[..tokens as usize]
}

fn unlimited() -> Limiter {
    Limiter::new(Policy::unlimited())
}

fn repeat_chunks(tokens: u64) -> impl futures_util::Stream<Item = Result<Bytes, Infallible>> {
    stream::repeat_with(move || Ok(Bytes::from_static(zero_slice(tokens))))
}

const HOUR: Duration = Duration::from_secs(3_600);

pub const ACQUIRE_APIS: &[AcquireApi] = &[
    acquire_api!("`try_acquire`", false, |limiter, tokens| => limiter.try_acquire(tokens)),
    acquire_api!("`acquire`", true, |limiter, tokens| => limiter.acquire(tokens).await),
    acquire_api!("`acquire_within`", true, |limiter, tokens| => limiter.acquire_within(tokens, HOUR).await),
    acquire_api!("`blocking_acquire`", false, |limiter, tokens| => limiter.blocking_acquire(tokens)),
    acquire_api!("`reserve`, `settle`", true, |limiter, tokens|
        => limiter.reserve(tokens..=2 * tokens).await.settle(tokens)),
    acquire_api!("`ready`, `charge`", true, |limiter, tokens|
        => (limiter.ready().await, limiter.charge(tokens))),
    acquire_api!("`try_acquire_all` of two", false, |limiter, tokens| let other = unlimited();
        => try_acquire_all(&[(&limiter, tokens), (&other, 1)])),
    acquire_api!("`acquire_all` of two", true, |limiter, tokens| let other = unlimited();
        => acquire_all(&[(&limiter, tokens), (&other, 1)]).await.unwrap()),
    acquire_api!("`Acquirer::acquire`", true, |limiter, tokens| let mut acquirer = limiter.acquirer();
        => acquirer.acquire(tokens).await),
    acquire_api!("`Acquirer::transfer`", true, |limiter, tokens| let mut acquirer = limiter.acquirer();
        => acquirer.transfer(tokens as usize, Ok::<_, std::io::Error>).await),
    acquire_api!("write, under two limiters", true, |limiter, tokens|
        let mut io = Throttled::new(NullIo(usize::MAX)).limit_writes(limiter).limit_writes(unlimited());
        => io.write(zero_slice(tokens)).await),
    acquire_api!("write", true, |limiter, tokens|
        let mut io = Throttled::new(NullIo(usize::MAX)).limit_writes(limiter);
        => io.write(zero_slice(tokens)).await),
    acquire_api!("write, with an ops cap", true, |limiter, tokens|
        let mut io = Throttled::new(NullIo(usize::MAX)).limit_writes(limiter).limit_write_ops(unlimited());
        => io.write(zero_slice(tokens)).await),
    acquire_api!("vectored write of 4", true, |limiter, tokens|
        let mut io = Throttled::new(NullIo(usize::MAX)).limit_writes(limiter);
        => io.write_vectored(&[IoSlice::new(zero_slice(tokens.div_ceil(4))); 4]).await),
    acquire_api!("read into a double-size buffer", true, |limiter, tokens|
        let (mut io, mut buffer) =
            (Throttled::new(NullIo(tokens as usize)).limit_reads(limiter), vec![0; 2 * tokens as usize]);
        => io.read(&mut buffer).await),
    acquire_api!("`fill_buf`, `consume`", true, |limiter, tokens|
    let mut io = Throttled::new(NullIo(tokens as usize)).limit_reads(limiter);
    => {
        let peeked_len = io.fill_buf().await.unwrap().len();
        io.consume(peeked_len)
    }),
    acquire_api!("`throttled`", true, |limiter, _| let mut items = stream::repeat(0).throttled(limiter);
        => items.next().await),
    acquire_api!("`throttled_by`", true, |limiter, tokens|
        let mut items = stream::repeat(tokens).throttled_by(limiter, |&tokens| tokens);
        => items.next().await),
    acquire_api!("`throttled_bytes`", true, |limiter, tokens|
        let mut items = repeat_chunks(tokens).throttled_bytes(limiter);
        => items.next().await),
    acquire_api!("`throttled_sink_by`", true, |limiter, tokens|
        let mut sink = sink::drain().throttled_sink_by(limiter, |&tokens| tokens);
        => sink.send(tokens).await),
    acquire_api!("queue, `recv`", true, |limiter, tokens|
        let (sender, mut queue) = queue::channel_by(limiter, 1, |&tokens| tokens);
        => (sender.try_send(tokens), queue.recv().await)),
    acquire_api!("queue, `try_recv`", false, |limiter, tokens|
        let (sender, mut queue) = queue::channel_by(limiter, 1, |&tokens| tokens);
        => (sender.try_send(tokens), queue.try_recv())),
    acquire_api!("a body's frame", true, |limiter, tokens|
        let mut body = ThrottledBody::new(
            StreamBody::new(repeat_chunks(tokens).map(|chunk| chunk.map(Frame::data))),
            limiter,
        );
        => body.frame().await),
];
