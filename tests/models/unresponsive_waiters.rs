//! Promises 1, 2 and 5 together: seeded mixes of responsive callers with every kind of unresponsive waiter.

use std::pin::pin;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{Either, LocalBoxFuture, select};
use futures_util::{FutureExt, StreamExt, poll, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Builder;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt, Share, Throttled, acquire_all};

use test_support::paused::*;

/// The duration over which the rate is measured, after the warm-up.
const MEASUREMENT_DURATION: Duration = Duration::from_secs(60);
/// The initial interval, which contains the initial burst and is not measured.
const WARM_UP_DURATION: Duration = Duration::from_secs(5);

/// One caller's limiter, its request size in tokens, and the timeline of its grants.
#[derive(Clone)]
struct Caller {
    limiter: Limiter,
    request_tokens: u64,
    /// Whether the caller's flows write bytes. Otherwise they yield messages of one token each.
    is_byte_flow: bool,
    timeline: Timeline,
}

impl Caller {
    async fn acquire_once(self) {
        self.limiter.acquire(self.request_tokens).await;
        self.timeline.record(self.request_tokens);
    }

    /// Creates a separate flow, which yields one item per write or message.
    fn create_flow(&self) -> stream::LocalBoxStream<'static, ()> {
        let Self { limiter, timeline, request_tokens, .. } = self.clone();
        if !self.is_byte_flow {
            return timeline.watch(stream::repeat(())).throttled(limiter).boxed_local();
        }
        let mut socket = Throttled::new(timeline.watch(Mock::new())).limit_writes(limiter);
        let buffer = vec![0; 4 * request_tokens as usize];
        stream::poll_fn(move |cx| pin!(socket.write(&buffer)).poll(cx).map(|_| Some(()))).boxed_local()
    }
}

type Behaviour = fn(Caller, Rng) -> LocalBoxFuture<'static, ()>;

macro_rules! behaviours {
    ($($name:literal => |$caller:ident, $rng:ident| $body:expr,)*) => {
        &[$(($name, |$caller, #[allow(unused_mut)] mut $rng| async move { $body }.boxed_local())),*]
    };
}

/// Callers that are polled whenever they are woken.
const RESPONSIVE_BEHAVIOURS: &[(&str, Behaviour)] = behaviours! {
    "direct acquires" => |caller, _rng| loop {
        caller.clone().acquire_once().await;
    },
    "backlogged flow" => |caller, _rng| caller.create_flow().for_each(async |()| {}).await,
};

/// Callers that are usually unresponsive, and must still acquire tokens.
const SLOW_POLLER_BEHAVIOURS: &[(&str, Behaviour)] = behaviours! {
    "slowly polled acquire" => |caller, rng| loop {
        let mut acquire = pin!(caller.clone().acquire_once());
        while poll!(&mut acquire).is_pending() {
            sleep(ms(rng.u64(50..300))).await;
        }
        sleep(ms(300)).await;
    },
    "slowly polled flow" => |caller, rng| {
        let mut flow = caller.create_flow();
        let poll_interval = ms(rng.u64(50..1_500));
        loop {
            let _ = poll!(flow.next());
            sleep(poll_interval).await;
        }
    },
    "flow cancelled by select!" => |caller, rng| {
        let mut flow = caller.create_flow();
        loop {
            if let Either::Right(_) = select(flow.next(), pin!(sleep(ms(rng.u64(..20))))).await {
                sleep(ms(rng.u64(..200))).await;
            }
            sleep(ms(100)).await;
        }
    },
    "buffer_unordered with slow consumer" => |caller, rng| {
        let concurrency = rng.usize(1..150);
        let acquires = stream::repeat(caller).map(Caller::acquire_once).buffer_unordered(concurrency);
        let processing_duration = ms(rng.u64(300..2_000));
        acquires.for_each(|()| sleep(processing_duration)).await;
    },
    "multi-acquires throttled by second limiter" => |caller, rng| {
        let second_limiter = Limiter::new(Policy::leaky_bucket(Rate::per_minute(rng.u64(10..100))));
        let costs = [(&caller.limiter, caller.request_tokens), (&second_limiter, 1)];
        let acquires = stream::repeat(())
            .map(|()| acquire_all(&costs).map(|_| caller.timeline.record(caller.request_tokens)));
        acquires.buffer_unordered(rng.usize(1..30)).count().await;
    },
};

/// Callers that may never acquire tokens, because they are not polled again or cannot use them.
const ABANDONING_BEHAVIOURS: &[(&str, Behaviour)] = behaviours! {
    "acquires that are never polled again" => |caller, rng| {
        let mut abandoned = Vec::new();
        loop {
            for _ in 0..rng.usize(..200) {
                let mut acquire = Box::pin(tokio::task::unconstrained(caller.clone().acquire_once()));
                let _ = poll!(&mut acquire);
                abandoned.push(acquire);
            }
            sleep(secs(rng.u64(1..10))).await;
        }
    },
    "flows that time out and stay open" => |caller, rng| {
        let mut abandoned = Vec::new();
        loop {
            let mut flow = caller.create_flow();
            let _ = timeout(ms(rng.u64(..3)), flow.next()).await;
            abandoned.push(flow);
            sleep(ms(rng.u64(200..1_000))).await;
        }
    },
    "acquires that time out" => |caller, rng| loop {
        let _ = timeout(ms(rng.u64(..30)), caller.clone().acquire_once()).await;
        sleep(ms(rng.u64(100..500))).await;
    },
    "idle reads in one task" => |caller, rng| {
        let pipes: Vec<_> = (0..rng.usize(1..20)).map(|_| tokio::io::duplex(1)).collect();
        let (local_ends, _peer_ends): (Vec<_>, Vec<_>) = pipes.into_iter().unzip();
        let read = async |pipe_end| {
            Throttled::new(pipe_end).limit_reads(caller.limiter.clone()).read(&mut [0; 999]).await
        };
        let mut reads = pin!(futures_util::future::join_all(local_ends.into_iter().map(read)));
        loop {
            assert!(timeout(ms(rng.u64(100..1_000)), &mut reads).await.is_err());
        }
    },
    "multi-acquire with paused second limiter" => |caller, _rng| {
        let second_limiter = new_bucket(1_000, 1);
        second_limiter.pause_for(Duration::MAX);
        acquire_all(&[(&caller.limiter, caller.request_tokens), (&second_limiter, 1)]).await.unwrap();
    },
};

/// The limiters of one scenario.
struct LimiterTree {
    /// The only limiter whose balance is exhausted.
    bottleneck: Limiter,
    /// The limiters that callers use: the bottleneck and its descendants.
    caller_limiters: Vec<Limiter>,
}

/// Builds a random tree whose bottleneck has `policy`.
fn build_tree(rng: &mut Rng, policy: &Policy) -> LimiterTree {
    let new_fast_bucket = || new_bucket(1_000 * MB, 1_000 * MB);
    let bottleneck = match rng.u8(..4) {
        0 => new_fast_bucket().child(policy.clone()),
        _ => Limiter::new(policy.clone()),
    };
    let mut caller_limiters = vec![bottleneck.clone()];
    for _ in 0..rng.usize(..2) * rng.usize(1..5) {
        let child_policy = if rng.bool() { Policy::unlimited() } else { new_fast_bucket().policy() };
        let parent = &caller_limiters[rng.usize(..caller_limiters.len())];
        caller_limiters.push(parent.child_with(child_policy, Share::default().weight(rng.u32(1..4))));
    }
    LimiterTree { bottleneck, caller_limiters }
}

async fn run_scenario(seed: u64) {
    let mut rng = Rng::with_seed(seed);
    let is_byte_flow = seed / 8 % 2 == 1;
    let requests_per_second = [100, 250, 1_000][rng.usize(..3)];
    let request_tokens = if is_byte_flow { rng.u64(50..500) } else { 1 };
    let rate = Rate::per_second(requests_per_second * request_tokens);
    let policy = match seed % 8 {
        policy_index @ 0..4 => Policy::token_bucket(
            rate,
            request_tokens * [1, 2, rng.u64(3..20), requests_per_second][policy_index as usize],
        ),
        policy_index => window_policies(rate)[policy_index as usize - 4].clone(),
    };
    let LimiterTree { bottleneck, caller_limiters } = build_tree(&mut rng, &policy);
    let mut scenario_description =
        format!("seed {seed}: {policy} with {} children", caller_limiters.len() - 1);
    let mut spawn_callers = |behaviours: &[(&str, Behaviour)], count_range: std::ops::Range<usize>| {
        Vec::from_iter((0..rng.usize(count_range)).map(|_| {
            let (name, behaviour) = behaviours[rng.usize(..behaviours.len())];
            let limiter = caller_limiters[rng.usize(..caller_limiters.len())].clone();
            let timeline = Timeline::new();
            scenario_description += &format!("; {name}");
            spawn_local(behaviour(
                Caller { limiter, request_tokens, is_byte_flow, timeline: timeline.clone() },
                rng.fork(),
            ));
            timeline
        }))
    };
    let responsive = spawn_callers(RESPONSIVE_BEHAVIOURS, 1..4);
    let slow_pollers = spawn_callers(SLOW_POLLER_BEHAVIOURS, 0..7);
    let abandoning = spawn_callers(ABANDONING_BEHAVIOURS, 0..5);
    sleep(WARM_UP_DURATION + MEASUREMENT_DURATION).await;

    let count_tokens = |callers: &[Timeline]| {
        Timeline::merge(callers).during(WARM_UP_DURATION..WARM_UP_DURATION + MEASUREMENT_DURATION).total()
    };
    // A sliding window grants a backlogged caller one request fewer than its limit in each period.
    let supplied_tokens =
        (requests_per_second - u64::from(seed % 8 == 6)) * request_tokens * MEASUREMENT_DURATION.as_secs();
    let remaining_tokens =
        supplied_tokens.saturating_sub(count_tokens(&slow_pollers) + count_tokens(&abandoning));
    let min_utilization = if slow_pollers.is_empty() && abandoning.is_empty() { 0.995 } else { 0.95 };
    let responsive_tokens = count_tokens(&responsive);
    assert!(
        responsive_tokens as f64 >= min_utilization * remaining_tokens as f64,
        "{scenario_description}: responsive callers acquired {responsive_tokens} of {remaining_tokens} tokens"
    );

    let mut waited_seconds = 0;
    while let Some(starved_index) =
        slow_pollers.iter().position(|timeline| timeline.during(WARM_UP_DURATION..).total() == 0)
    {
        assert!(
            waited_seconds < 300,
            "{scenario_description}: slow poller {starved_index} acquired no tokens"
        );
        sleep(secs(1)).await;
        waited_seconds += 1;
    }
    println!("{scenario_description}");
    Timeline::merge(responsive.iter().chain(&slow_pollers).chain(&abandoning))
        .assert_obeys(&bottleneck.policy());
}

#[test]
fn responsive_callers_get_unused_rate_and_slow_pollers_are_not_starved() {
    for seed in seed_range(160) {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        LocalSet::new().block_on(&runtime, run_scenario(seed));
    }
}
