//! Promises 1, 4 and 5 under cancellation and backpressure: seeded mixes of callers that stall at every point at which they
//! can. The bound is measured where each caller sees its tokens.

use std::pin::pin;

use fastrand::Rng;
use futures_util::{FutureExt, StreamExt, poll, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt, Share, Throttled};

use test_support::paused::*;

const RATE: u64 = 100_000;
const MAX_REQUEST_TOKENS: u64 = 60_000;

/// Until then the rate is 1,000 times as high, so that writers become pending with long retries.
const POLICY_CHANGE_MILLIS: u64 = 100;
const RUN_SECONDS: u64 = 60;

#[derive(Clone, Copy, Debug)]
enum Behaviour {
    LargeItems,
    CancelledLargeAcquires,
    AbandonedLargeAcquires,
    SlowlyPolledLargeAcquires,
    ExhaustedBudget,
    WritersWithSlowPeers,
    ImmediateCallsWithPriority,
}

const BEHAVIOURS: [Behaviour; 7] = [
    Behaviour::LargeItems,
    Behaviour::CancelledLargeAcquires,
    Behaviour::AbandonedLargeAcquires,
    Behaviour::SlowlyPolledLargeAcquires,
    Behaviour::ExhaustedBudget,
    Behaviour::WritersWithSlowPeers,
    Behaviour::ImmediateCallsWithPriority,
];

impl Behaviour {
    /// Whether it accumulates tokens that it may never use.
    fn can_waste_tokens(self) -> bool {
        matches!(self, Self::CancelledLargeAcquires | Self::AbandonedLargeAcquires)
    }

    async fn run(self, limiter: Limiter, timeline: Timeline, mut rng: Rng) {
        let large_tokens = rng.u64(MAX_REQUEST_TOKENS / 3..=MAX_REQUEST_TOKENS);
        let acquire = |tokens| {
            limiter.acquire(tokens).map({
                let timeline = &timeline;
                move |()| timeline.record(tokens)
            })
        };
        if !matches!(self, Self::WritersWithSlowPeers) {
            sleep(ms(POLICY_CHANGE_MILLIS + 1)).await;
        }
        match self {
            Self::LargeItems => {
                let create_stream =
                    |_| stream::repeat(large_tokens).throttled_by(limiter.clone(), |&tokens| tokens);
                stream::select_all((0..rng.usize(1..20)).map(create_stream))
                    .for_each(async |tokens| timeline.record(tokens))
                    .await;
            }
            Self::CancelledLargeAcquires => loop {
                _ = timeout(ms(rng.u64(20..300)), acquire(large_tokens)).await;
                tokio::task::yield_now().await;
            },
            Self::AbandonedLargeAcquires => {
                let mut abandoned = Vec::new();
                loop {
                    let mut call = Box::pin(acquire(large_tokens));
                    _ = poll!(&mut call);
                    abandoned.push(call);
                    sleep(ms(rng.u64(100..2_000))).await;
                }
            }
            Self::SlowlyPolledLargeAcquires => {
                let calls = stream::repeat(large_tokens).map(acquire).buffer_unordered(rng.usize(1..10));
                let processing_duration = ms(rng.u64(300..3_000));
                calls.for_each(|()| sleep(processing_duration)).await;
            }
            Self::ExhaustedBudget => {
                let mut calls = pin!(stream::repeat(20).map(acquire).buffer_unordered(500));
                loop {
                    calls.by_ref().take(rng.usize(100..300)).count().await;
                    sleep(ms(rng.u64(500..3_000))).await;
                }
            }
            Self::WritersWithSlowPeers => {
                for _ in 0..rng.usize(1..40) {
                    let (socket, mut peer) = tokio::io::duplex(16_384);
                    let mut socket = Throttled::new(timeline.watch(socket)).limit_writes(limiter.clone());
                    spawn_local(async move { while socket.write_all(&[0; 16_384]).await.is_ok() {} });
                    let read_interval = ms(rng.u64(1..4) * 2_000);
                    spawn_local(async move {
                        loop {
                            sleep(read_interval).await;
                            _ = peer.read(&mut [0; 16_384]).await;
                        }
                    });
                }
            }
            Self::ImmediateCallsWithPriority => {
                let child = limiter.child_with(Policy::unlimited(), Share::default().priority(1));
                loop {
                    if child.try_acquire(100).is_ok() {
                        timeline.record(100);
                    }
                    sleep(ms(rng.u64(1..200))).await;
                }
            }
        }
    }
}

async fn run_scenario(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let burst = [1_000, 10_000, 15_000][rng.usize(..3)];
    let root = Limiter::new(Policy::bandwidth(Rate::per_second(1_000 * RATE)));
    let limiters = [
        root.clone(),
        root.clone(),
        root.child(Policy::unlimited()),
        root.child(bucket_policy(1_000 * RATE, 100 * RATE)),
    ];
    let behaviours = Vec::from_iter((0..rng.usize(1..5)).map(|_| BEHAVIOURS[rng.usize(..BEHAVIOURS.len())]));
    let timeline = Timeline::new();
    for behaviour in &behaviours {
        spawn_local(behaviour.run(
            limiters[rng.usize(..limiters.len())].clone(),
            timeline.clone(),
            rng.fork(),
        ));
    }
    sleep(ms(POLICY_CHANGE_MILLIS)).await;
    root.set_policy(bucket_policy(RATE, burst));
    let busy_limiter = limiters[rng.usize(..limiters.len())].clone();
    let busy_timeline = timeline.clone();
    spawn_local(async move {
        loop {
            busy_limiter.acquire(500).await;
            busy_timeline.record(500);
        }
    });
    sleep(secs(RUN_SECONDS)).await;

    println!("seed {seed}: burst {burst}, {behaviours:?}");
    let grants = timeline.during(ms(POLICY_CHANGE_MILLIS + 1)..);
    grants.assert_worst_burst(Rate::per_second(RATE), burst + RATE / 100 + MAX_REQUEST_TOKENS);
    let min_percentage =
        if behaviours.iter().any(|behaviour| behaviour.can_waste_tokens()) { 45 } else { 94 };
    let percentage = grants.total() * 100 / (RATE * RUN_SECONDS);
    assert!(percentage >= min_percentage, "seed {seed}: callers received {percentage}% of the rate");
}

#[test]
fn bound_and_rate_hold_where_callers_see_their_tokens() {
    for seed in seed_range(80) {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        LocalSet::new().block_on(&runtime, run_scenario(seed));
    }
}
