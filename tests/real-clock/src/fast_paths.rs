//! Each API on each path that only the real clock enables: the thread-local token cache, the cycle counter, and the
//! lock-free and steady-state paths under them.

use std::pin::Pin;
use std::time::{Duration, Instant};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;
use tokio_shaper::{Keyed, Limiter, Policy, Rate, Throttled, acquire_all, queue, try_acquire_all};

const CALL_TOKENS: u64 = 10;
const BUFFER: [u8; CALL_TOKENS as usize] = [0; CALL_TOKENS as usize];

/// Uses exactly `call_count * CALL_TOKENS` tokens of the limiter.
type RunCalls = fn(Limiter, u64) -> Pin<Box<dyn Future<Output = ()> + Send>>;

macro_rules! api {
    ($name:literal, |$limiter:ident| $(let $state:pat = $start:expr;)? => $call:expr) => {
        ($name, |$limiter, call_count| {
            Box::pin(async move {
                $(let $state = $start;)?
                for _ in 0..call_count {
                    $call;
                }
            })
        })
    };
}

fn new_unlimited() -> Limiter {
    Limiter::new(Policy::unlimited())
}

const APIS: &[(&str, RunCalls)] = &[
    api!("try_acquire", |limiter| => while let Err(denied) = limiter.try_acquire(CALL_TOKENS) {
        tokio::time::sleep(denied.retry_after().unwrap()).await;
    }),
    api!("try_acquire_all", |limiter| let other = new_unlimited();
    => while let Err(denied) = try_acquire_all(&[(&other, 1), (&limiter, CALL_TOKENS)]) {
        tokio::time::sleep(denied.retry_after().unwrap()).await;
    }),
    api!("acquire", |limiter| => limiter.acquire(CALL_TOKENS).await),
    api!("acquire_all", |limiter| let other = new_unlimited();
        => acquire_all(&[(&other, 1), (&limiter, CALL_TOKENS)]).await.unwrap()),
    api!("reserve", |limiter| => limiter.reserve(CALL_TOKENS..=2 * CALL_TOKENS).await.settle(CALL_TOKENS)),
    api!("charge", |limiter| => (limiter.ready().await, limiter.charge(CALL_TOKENS))),
    api!("Acquirer", |limiter| let mut acquirer = limiter.acquirer(); => acquirer.acquire(CALL_TOKENS).await),
    api!("write", |limiter| let mut writer = Throttled::new(tokio::io::sink()).limit_writes(limiter);
        => writer.write_all(&BUFFER).await.unwrap()),
    api!("write under two limiters", |limiter|
        let mut writer = Throttled::new(tokio::io::sink()).limit_writes(new_unlimited()).limit_writes(limiter);
        => writer.write_all(&BUFFER).await.unwrap()),
    api!("short read", |limiter| => {
        let mut reader = Throttled::new(&BUFFER[..]).limit_reads(limiter.clone());
        let mut read_len = 0;
        while read_len < BUFFER.len() {
            read_len += reader.read(&mut [0; 3 * BUFFER.len()]).await.unwrap();
        }
    }),
    api!("packet read", |limiter|
        let mut reader = Throttled::new(tokio::io::repeat(0)).limit_reads(limiter).whole_packets();
        => assert_eq!(reader.read(&mut { BUFFER }).await.unwrap(), BUFFER.len())),
    api!("queue", |limiter| let (sender, mut receiver) = queue::channel_by(limiter, 1, |&tokens| tokens);
        => (sender.try_send(CALL_TOKENS).unwrap(), receiver.recv().await.unwrap())),
];

fn new_runtimes() -> [Runtime; 2] {
    [Builder::new_current_thread(), Builder::new_multi_thread()]
        .map(|mut builder| builder.worker_threads(2).enable_time().build().unwrap())
}

fn run_tasks(runtime: &Runtime, run_calls: RunCalls, limiters: &[Limiter], call_count: u64) {
    runtime.block_on(async {
        JoinSet::from_iter(limiters.iter().map(|limiter| run_calls(limiter.clone(), call_count)))
            .join_all()
            .await;
    });
}

#[test]
fn tight_loops_consume_exactly_their_tokens() {
    const BURST: u64 = 1_000_000_000;
    const CALL_COUNT: u64 = 50_000;
    for runtime in &new_runtimes() {
        for &(name, run_calls) in APIS {
            // Less than one token accrues during the test.
            let limiter = Limiter::new(Policy::token_bucket(Rate::per_hour(1), BURST));
            run_tasks(runtime, run_calls, &[limiter.clone(), limiter.clone()], CALL_COUNT);
            let used_tokens = 2 * CALL_COUNT * CALL_TOKENS;
            assert_eq!(limiter.stats().granted, used_tokens, "{name}");
            // A policy change returns the tokens of every thread's cache.
            limiter.set_policy(Policy::token_bucket(Rate::per_hour(2), BURST));
            assert_eq!(limiter.available(), BURST - used_tokens, "{name}");
        }
    }
}

/// Creates one empty limiter per task. Together they grant the given rate.
type BuildLimiters = fn(u64) -> Vec<Limiter>;

/// The slack is long enough that a stalled machine loses no tokens.
fn create_bucket(rate: u64) -> Policy {
    Policy::token_bucket(Rate::per_second(rate), rate / 50).slack(Duration::from_secs(5))
}

fn drain(limiter: Limiter) -> Limiter {
    limiter.charge(limiter.available());
    limiter
}

const TOPOLOGIES: [(&str, BuildLimiters); 4] = [
    ("a sole waiter", |rate| vec![drain(Limiter::new(create_bucket(rate)))]),
    ("a shared limiter", |rate| vec![drain(Limiter::new(create_bucket(rate))); 10]),
    ("children of an ample parent", |rate| {
        let parent = Limiter::new(create_bucket(100 * rate));
        Vec::from_iter((0..10).map(|_| drain(parent.child(create_bucket(rate / 10)))))
    }),
    ("keys of a saturated parent", |rate| {
        let parent = drain(Limiter::new(create_bucket(rate)));
        let keyed = Keyed::builder(create_bucket(rate)).parent(parent).build().unwrap();
        Vec::from_iter((0..10).map(|key| keyed.limiter(&key)))
    }),
];

#[test]
fn waiting_callers_receive_rate_and_stay_within_it() {
    const RATE: u64 = 100_000;
    const TOTAL_TOKENS: u64 = RATE / 10;
    let expected = Duration::from_millis(100);
    for runtime in &new_runtimes() {
        for (topology, build_limiters) in TOPOLOGIES {
            for &(name, run_calls) in APIS {
                let measure_duration = || {
                    let start = Instant::now();
                    let limiters = build_limiters(RATE);
                    run_tasks(
                        runtime,
                        run_calls,
                        &limiters,
                        TOTAL_TOKENS / CALL_TOKENS / limiters.len() as u64,
                    );
                    let elapsed = start.elapsed();
                    // `charge` and a packet read may leave each task one call in debt.
                    assert!(elapsed >= expected * 98 / 100, "{name} on {topology} took only {elapsed:?}");
                    elapsed
                };
                // A stall delays one run, whereas a lost rate delays all.
                let has_rate = (0..20).any(|_| measure_duration() < expected * 3 / 2);
                assert!(has_rate, "{name} on {topology} received under two thirds of the rate in 20 runs");
            }
        }
    }
}
