//! Seeded random sequences of a caller's operations, checked by a reference model that shares no code with the limiter.
//!
//! Each sequence runs in virtual time, with the token caches disabled and enabled.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio::runtime::Builder;
use tokio::sync::Notify;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use super::threads::run_on_other_thread;
use crate::test::{Mock, Timeline};
use crate::{Limiter, Policy, Rate, Throttled};

/// The default slack of a bucket.
const SLACK_MS: u64 = 10;

thread_local!(static POLICY_CHANGED: Rc<Notify> = Rc::default());

#[derive(Clone, Copy)]
enum Event {
    TokensUsed(u64),
    /// `rate` is in tokens per second.
    PolicySet {
        rate: u64,
        burst: u64,
    },
}

#[derive(Clone, Copy)]
struct LogEntry {
    at_ms: u64,
    event: Event,
}

/// The events of one scenario. Clones share the entries.
#[derive(Clone)]
struct EventLog {
    started_at: Instant,
    entries: Rc<RefCell<Vec<LogEntry>>>,
}

impl EventLog {
    fn new() -> Self {
        Self { started_at: Instant::now(), entries: Rc::default() }
    }

    fn record_event(&self, event: Event) {
        let at_ms = self.started_at.elapsed().as_millis() as u64;
        self.entries.borrow_mut().push(LogEntry { at_ms, event });
    }

    fn record_usage(&self, tokens: u64) {
        self.record_event(Event::TokensUsed(tokens));
    }

    fn sum_used_tokens(&self) -> u64 {
        let used_tokens = |entry: &LogEntry| match entry.event {
            Event::TokensUsed(tokens) => tokens,
            Event::PolicySet { .. } => 0,
        };
        self.entries.borrow().iter().map(used_tokens).sum()
    }

    /// Replays the log through a reference bucket whose slack is always active.
    ///
    /// Panics if that bucket is overdrawn (promise 1), and returns the tokens that overflowed it (promise 2).
    fn replay_events(&self, seed: u64) -> u64 {
        // The amounts are in thousandths of a token, so `rate` of them accrue per millisecond.
        let mut rate = 0;
        let mut depth = u64::MAX;
        let mut balance = u64::MAX;
        let mut overflow = 0;
        let mut previous_ms = 0;
        // A policy change caps the limiter's balance at the burst, which is up to the slack below the reference balance.
        let mut overflow_tolerance = 0;
        for &LogEntry { at_ms, event } in self.entries.borrow().iter() {
            let uncapped_balance = balance.saturating_add(rate * (at_ms - previous_ms));
            balance = uncapped_balance.min(depth);
            overflow += uncapped_balance - balance;
            previous_ms = at_ms;
            match event {
                Event::TokensUsed(tokens) => {
                    assert!(
                        tokens * 1_000 <= balance,
                        "seed {seed}: {tokens} tokens used at {at_ms} ms, with a balance of {balance}/1000"
                    );
                    balance -= tokens * 1_000;
                }
                Event::PolicySet { rate: new_rate, burst } => {
                    let slack = new_rate * SLACK_MS;
                    overflow_tolerance += depth.min(balance).saturating_sub(burst * 1_000).min(slack);
                    rate = new_rate;
                    depth = burst * 1_000 + slack;
                    if at_ms == 0 {
                        // The initial policy starts with exactly its burst.
                        balance = balance.min(burst * 1_000);
                        overflow_tolerance = 0;
                    } else {
                        balance = balance.min(depth);
                    }
                }
            }
        }
        overflow.saturating_sub(overflow_tolerance) / 1_000
    }
}

/// Returns a random token bucket, and records it in `log`. With `is_large`, it is large enough for token caches.
fn generate_policy(rng: &mut Rng, log: &EventLog, is_large: bool) -> Policy {
    let rate = if is_large { rng.u64(100_000..10_000_000) } else { rng.u64(10..100) << rng.u32(..10) };
    let burst = if is_large { rng.u64(50_000..1_000_000) } else { rng.u64(1..10) << rng.u32(..10) };
    log.record_event(Event::PolicySet { rate, burst });
    Policy::token_bucket(Rate::per_second(rate), burst)
}

/// Makes one write of up to `len` bytes, and records how many reached the inner writer.
async fn write_and_record(socket: &mut Throttled<Mock>, len: u64, log: &EventLog) {
    let written_len = socket.write(&vec![0; len as usize]).await.unwrap();
    log.record_usage(written_len as u64);
}

/// Calls `try_acquire(1)` `attempt_count` times at one instant, and returns the number of grants.
///
/// Over 1,024 attempts make the calling thread hot.
fn count_grants(limiter: &Limiter, attempt_count: usize) -> u64 {
    (0..attempt_count).filter(|_| limiter.try_acquire(1).is_ok()).count() as u64
}

/// Acquires and records `tokens`, unless `max_wait` elapses or the policy changes first.
///
/// A change may shrink the burst below `tokens`. Such a request counts as its tokens accrue, which the log cannot show.
async fn acquire_until_policy_change(limiter: Limiter, tokens: u64, max_wait: Duration, log: EventLog) {
    let initial_policy = limiter.policy();
    let policy_change = async {
        while limiter.policy() == initial_policy {
            POLICY_CHANGED.with(Rc::clone).notified().await;
        }
    };
    tokio::select! {
        biased;
        () = policy_change => {}
        Ok(()) = timeout(max_wait, limiter.acquire(tokens)) => log.record_usage(tokens),
    }
}

async fn run_scenario(seed: u64, create_limiter: fn(Policy) -> Limiter) {
    let mut rng = Rng::with_seed(seed);
    let has_large_policy = seed % 4 == 0;
    // With a backlogged writer, only the tokens that were offered to other callers and left unused may overflow.
    let has_backlogged_writer = seed % 2 == 1;
    let may_leave_offers_unused = seed % 4 != 1;

    let log = EventLog::new();
    let policy = generate_policy(&mut rng, &log, has_large_policy);
    let mut burst = policy.burst();
    let limiter = create_limiter(policy);
    let create_socket =
        |max_write_len| Throttled::new(Mock::new().at_most(max_write_len)).limit_writes(limiter.clone());
    let mut tasks = Vec::new();
    let mut unresponsive_sockets = Vec::new();
    let mut max_overflow_tokens = 0;
    if has_backlogged_writer {
        let mut socket = create_socket(usize::MAX);
        let log = log.clone();
        tasks.push(spawn_local(async move {
            loop {
                write_and_record(&mut socket, 3_000, &log).await;
            }
        }));
    }
    let operation_count = if may_leave_offers_unused { 20 } else { 14 };
    for _ in 0..200 {
        sleep(Duration::from_millis(rng.u64(1..10) << rng.u32(..5))).await;
        let tokens = rng.u64(1..=burst);
        let max_wait = Duration::from_millis(rng.u64(..500));
        let limiter = limiter.clone();
        let log = log.clone();
        match rng.u8(..operation_count) {
            0..4 if has_large_policy => {
                let grant_count = if rng.bool() {
                    run_on_other_thread(|| count_grants(&limiter, 3_000))
                } else {
                    count_grants(&limiter, 3_000)
                };
                log.record_usage(grant_count);
            }
            0..6 => {
                let result = limiter.try_acquire(tokens);
                if result.is_ok() {
                    log.record_usage(tokens);
                }
            }
            6..10 => tasks.push(spawn_local(acquire_until_policy_change(limiter, tokens, max_wait, log))),
            10..13 => {
                let mut socket = create_socket(rng.usize(1..2_000));
                tasks.push(spawn_local(async move {
                    _ = timeout(max_wait, write_and_record(&mut socket, tokens, &log)).await;
                }));
            }
            13 => {
                let policy = generate_policy(&mut rng, &log, has_large_policy);
                burst = policy.burst();
                limiter.set_policy(policy);
                POLICY_CHANGED.with(|notify| notify.notify_waiters());
            }
            14..16 => {
                let mut socket = create_socket(usize::MAX);
                _ = write_and_record(&mut socket, tokens, &log).now_or_never();
                unresponsive_sockets.push(socket);
                max_overflow_tokens += tokens;
            }
            16..18 => {
                let actual_cost = rng.u64(..=tokens);
                max_overflow_tokens += tokens;
                let Some(grant) = limiter.reserve(..=tokens).now_or_never() else { continue };
                let used_tokens = actual_cost.min(grant.amount());
                log.record_usage(used_tokens);
                tasks.push(spawn_local(async move {
                    sleep(max_wait).await;
                    grant.settle(used_tokens);
                }));
            }
            // The tokens that this call accumulates before its timeout are unused, and have no bound.
            _ if !has_backlogged_writer || seed % 8 == 3 => {
                max_overflow_tokens = u64::MAX / 2;
                tasks.push(spawn_local(async move {
                    _ = timeout(max_wait, limiter.acquire(u64::MAX)).await;
                }));
            }
            _ => {}
        }
    }
    sleep(Duration::from_secs(1)).await;
    for task in tasks {
        task.abort();
        assert!(task.await.err().is_none_or(|error| error.is_cancelled()));
    }
    let overflow_tokens = log.replay_events(seed);
    assert!(
        !has_backlogged_writer || overflow_tokens <= max_overflow_tokens,
        "seed {seed}: {overflow_tokens} tokens overflowed, expected at most {max_overflow_tokens}"
    );

    sleep(Duration::from_secs(100_000)).await;
    let stats = limiter.stats();
    let available_tokens = limiter.available();
    assert_eq!(stats.granted, log.sum_used_tokens(), "seed {seed}");
    assert_eq!(stats.waiters, 0, "seed {seed}");
    assert!(
        (burst - burst / 256..=burst).contains(&available_tokens),
        "seed {seed}: the idle limiter has {available_tokens} tokens, with a burst of {burst}"
    );
}

fn run_all_seeds(create_limiter: fn(Policy) -> Limiter) {
    for seed in 0..600 {
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
        LocalSet::new().block_on(&runtime, run_scenario(seed, create_limiter));
    }
}

#[test]
fn throughput_is_never_over_and_never_under_limit() {
    run_all_seeds(Limiter::new);
}

#[test]
fn throughput_is_never_over_and_never_under_limit_with_token_caches() {
    run_all_seeds(Limiter::with_token_caches);
}

#[tokio::test(start_paused = true)]
async fn unsettled_cache_of_other_thread_loses_at_most_one_256th_of_burst_once() {
    let policy = Policy::token_bucket(Rate::per_second(1_000_000), 256_000);
    let limiter = Limiter::with_token_caches(policy.clone());
    let timeline = Timeline::new();
    timeline.record(run_on_other_thread(|| count_grants(&limiter, 2_100)));
    sleep(Duration::from_secs(1)).await;
    assert!(limiter.available() < 256_000, "no token cache was filled");
    timeline.record(count_grants(&limiter, 300_000));
    assert!(timeline.total() >= 2_100 + 255_000);
    timeline.assert_worst_burst(policy.rate().unwrap(), policy.burst());
    sleep(Duration::from_secs(1)).await;
    assert_eq!(limiter.available(), 256_000);
}

#[tokio::test(start_paused = true)]
async fn changes_apply_to_token_caches_and_atomic_bucket() {
    let changes: [fn(&Limiter); 3] = [
        |limiter| limiter.set_policy(Policy::blocked()),
        |limiter| limiter.pause_for(Duration::from_secs(1)),
        |limiter| _ = limiter.charge(2_000_000),
    ];
    for apply_change in changes {
        let limiter =
            Limiter::with_token_caches(Policy::token_bucket(Rate::per_second(1_000_000), 1_000_000));
        limiter.make_hot();
        count_grants(&limiter, 2);
        run_on_other_thread(|| apply_change(&limiter));
        assert!(limiter.try_acquire(1).is_err());
    }

    let limiter = Limiter::with_token_caches(Policy::leaky_bucket(Rate::per_second(1)));
    assert_eq!(count_grants(&limiter, 5_000), 1);
    sleep(Duration::from_millis(400)).await;
    assert_eq!(limiter.try_acquire(1).unwrap_err().retry_after(), Some(Duration::from_millis(600)));
    assert_eq!(limiter.stats().refusals(), 5_000);
    assert_eq!(limiter.stats().refused, 5_000);
    count_grants(&limiter, 10);
    limiter.set_policy(Policy::unlimited());
    assert_eq!(limiter.try_acquire(1), Ok(()));
}
