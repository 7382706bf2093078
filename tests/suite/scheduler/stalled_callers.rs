//! Callers that stall between a request and its use, and callers that cannot wait.

use std::io::{self, Read};
use std::pin::pin;
use std::sync::mpsc;

use futures_util::{FutureExt, StreamExt, poll, stream};
use tokio::time::sleep;
use tokio_shaper::adaptive::{Aimd, Load};
use tokio_shaper::test::Timeline;
use tokio_shaper::{
    DeniedKind, Keyed, Limiter, Policy, Rate, Share, acquire_all, blocking, reserve_all, try_acquire_all,
};

use test_support::paused::*;

/// Runs 2,000 calls, 1,000 at a time, for a consumer that pauses after 150 of them. The limit is 1,000 per minute.
async fn assert_paused_consumer_keeps_bound(acquire_one: impl AsyncFn()) {
    let timeline = Timeline::new();
    let calls = stream::repeat(()).map(|()| acquire_one().map(|()| timeline.record(1)));
    let mut calls = pin!(calls.take(2_000).buffer_unordered(1_000).enumerate());
    while let Some((index, ())) = calls.next().await {
        if index == 150 {
            sleep(secs(61)).await;
        }
    }
    timeline.assert_most_in(secs(60), 1_000);
    assert!(timeline.events()[1_999].at <= secs(122), "{:?}", timeline.events()[1_999].at);
}

#[tokio::test(start_paused = true)]
async fn calls_that_yield_to_cooperative_budget_hold_no_tokens() {
    let policy = || Policy::sliding_log(Rate::per_minute(1_000));
    let limiter = Limiter::new(policy());
    assert_paused_consumer_keeps_bound(async || limiter.acquire(1).await).await;
    let limiter = Limiter::new(policy());
    assert_paused_consumer_keeps_bound(async || limiter.acquire_within(1, secs(200)).await.unwrap()).await;
    let limiter = Limiter::new(policy());
    assert_paused_consumer_keeps_bound(async || limiter.reserve(1..=1).await.settle(1)).await;
    let limiter = Limiter::new(policy());
    assert_paused_consumer_keeps_bound(async || acquire_all(&[(&limiter, 1)]).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn keyed_calls_that_yield_to_cooperative_budget_hold_no_tokens() {
    let create_keyed = || Keyed::<u8>::new(Policy::sliding_log(Rate::per_minute(1_000)));
    let keyed = create_keyed();
    assert_paused_consumer_keeps_bound(async || keyed.acquire(&0, 1).await).await;
    let keyed = create_keyed();
    assert_paused_consumer_keeps_bound(async || keyed.acquire_within(&0, 1, secs(200)).await.unwrap()).await;
}

/// Makes 600 calls of `try_call` on a child with `share`, beside a busy sibling of priority -1, and counts the grants.
async fn count_grants_beside_busy_sibling(share: Share, try_call: fn(&Limiter) -> bool) -> usize {
    let root = parse_limiter("1000/s");
    let busy_caller =
        spawn_acquire_loops(&root.child_with(Policy::unlimited(), Share::default().priority(-1)), 1, 1);
    let child = root.child_with(Policy::unlimited(), share);
    let mut grant_count = 0;
    for _ in 0..600 {
        sleep(ms(100)).await;
        grant_count += usize::from(try_call(&child));
    }
    root.set_policy(Policy::blocked());
    assert!(busy_caller.total() as usize + grant_count >= 60_000, "{}", busy_caller.total());
    grant_count
}

#[tokio::test(start_paused = true)]
async fn immediate_calls_with_priority_or_unused_guarantee_are_not_starved() {
    let try_alone: fn(&Limiter) -> bool = |child| child.try_acquire(1).is_ok();
    let try_with_another: fn(&Limiter) -> bool =
        |child| try_acquire_all(&[(child, 1), (&Limiter::new(Policy::unlimited()), 1)]).is_ok();
    let guarantee = |rate| Share::default().guaranteed(Rate::per_second(rate));
    for (share, try_call, expected_range) in [
        (guarantee(500).priority(1), try_alone, 570..=600),
        (Share::default(), try_with_another, 570..=600),
        (guarantee(500).priority(-2), try_alone, 570..=600),
        (guarantee(2).priority(-2), try_alone, 114..=125),
        (Share::default().priority(-1), try_alone, 0..=0),
    ] {
        let grant_count = count_grants_beside_busy_sibling(share, try_call).await;
        assert!(expected_range.contains(&grant_count), "{share:?}: {grant_count}");
    }
}

#[tokio::test(start_paused = true)]
async fn poller_that_returns_every_10_s_waits_at_most_36_times_that() {
    let limiter = parse_limiter("10/s,leaky-bucket");
    let busy_caller = spawn_acquire_loops(&limiter, 1, 1);
    let start = tokio::time::Instant::now();
    for _ in 0..3 {
        let mut call = pin!(limiter.acquire(1));
        let mut poll_count = 0;
        while poll!(&mut call).is_pending() {
            poll_count += 1;
            sleep(ms(10_030)).await;
        }
        assert!(poll_count <= 36, "{poll_count} polls");
    }
    assert!(busy_caller.total() >= start.elapsed().as_secs() * 95 / 10, "{}", busy_caller.total());
}

#[tokio::test(start_paused = true)]
async fn multi_acquire_waits_for_cost_above_burst_that_controller_has_lowered() {
    let tokens = parse_limiter("30k TPM");
    let requests = parse_limiter("500/min");
    let controller = Aimd::new(Rate::per_minute(600), Rate::per_minute(30_000));
    tokio::spawn(controller.steer(tokens.clone(), secs(1), || Load::Heavy));
    sleep(secs(60)).await;
    assert!(tokens.effective_policy().burst() < 1_000);
    let grants = reserve_all(&[(&requests, 1), (&tokens, 2_000)]).await.unwrap();
    assert_eq!(grants[1].amount(), 2_000);
    assert_eq!(reserve_all(&[(&tokens, 30_001)]).await.unwrap_err().kind(), DeniedKind::TooLarge);
}

/// Reports that a read has begun, and then blocks until the test ends.
struct SilentSocket {
    started_sender: mpsc::Sender<()>,
    end_receiver: mpsc::Receiver<()>,
}

impl Read for SilentSocket {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        self.started_sender.send(()).unwrap();
        _ = self.end_receiver.recv();
        Ok(0)
    }
}

#[test]
fn blocking_reads_on_silent_sockets_hold_no_tokens() {
    let quota = parse_limiter("1000000/day");
    let (started_sender, started_receiver) = mpsc::channel();
    let _end_senders = [(); 16].map(|()| {
        let (end_sender, end_receiver) = mpsc::channel();
        let socket = SilentSocket { started_sender: started_sender.clone(), end_receiver };
        let mut socket = blocking::Throttled::new(socket).limit_reads(quota.clone());
        std::thread::spawn(move || socket.read(&mut [0; 65_536]));
        started_receiver.recv_timeout(secs(10)).unwrap();
        end_sender
    });
    assert_eq!(quota.available(), 1_000_000);
    let mut reader = blocking::Throttled::new(&[0; 1_000][..]).limit_reads(quota.clone());
    assert_eq!(reader.read(&mut [0; 65_536]).unwrap(), 1_000);
    assert_eq!(quota.stats().granted, 1_000);
}
