//! When the atomic bucket and the token caches serve a call, measured by lock count, and how many tokens they lose.

use std::any::Any;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::task::coop::{has_budget_remaining, unconstrained};
use tokio::time::advance;

use super::threads::run_on_other_thread;
use crate::policy::LeaseCap;
use crate::sys::LOCK_COUNT;
use crate::test::Mock;
use crate::{DeniedKind, Keyed, Limiter, Policy, Throttled, try_acquire_all};

/// A policy whose token caches hold 1,000 tokens each.
const CACHED_POLICY: &str = "1000000/s,burst=1024000";

/// A policy whose burst is too small for a token cache.
const UNCACHED_POLICY: &str = "1000000/s,burst=1000";

fn create_caching_limiter(policy: &str) -> Limiter {
    Limiter::with_token_caches(policy.parse().unwrap())
}

/// Creates a limiter on which the calling thread is hot and has acquired one token.
fn create_hot_limiter(policy: &str) -> Limiter {
    let limiter = create_caching_limiter(policy);
    limiter.make_hot();
    limiter.try_acquire(1).unwrap();
    limiter
}

/// Returns how many locks the calling thread takes in `call_count` runs of `call`.
fn count_locks(call_count: usize, mut call: impl FnMut()) -> usize {
    let initial_lock_count = LOCK_COUNT.get();
    for _ in 0..call_count {
        call();
    }
    LOCK_COUNT.get() - initial_lock_count
}

fn count_try_acquire_locks(limiter: &Limiter, call_count: usize) -> usize {
    count_locks(call_count, || _ = limiter.try_acquire(1))
}

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[tokio::test(start_paused = true)]
async fn every_acquire_api_is_lock_free_on_hot_limiter() {
    for policy in [CACHED_POLICY, UNCACHED_POLICY] {
        let limiter = create_hot_limiter(policy);
        let mut socket = Throttled::new(Mock::new().at_most(1)).limit_writes(limiter.clone());
        let lock_count = count_locks(32, || {
            limiter.blocking_acquire(1);
            unconstrained(limiter.acquire(1)).now_or_never().unwrap();
            unconstrained(limiter.acquire_within(1, millis(1))).now_or_never().unwrap().unwrap();
            assert_eq!(unconstrained(socket.write(&[0; 3])).now_or_never().unwrap().unwrap(), 1);
        });
        assert_eq!(lock_count, 0, "{policy}");
        assert_eq!(limiter.stats().granted, 129, "{policy}");
    }
}

#[tokio::test(start_paused = true)]
async fn acquire_loop_on_hot_limiter_exhausts_coop_budget() {
    let limiter = create_hot_limiter(CACHED_POLICY);
    let mut call_count = 0;
    tokio::task::yield_now().await;
    while has_budget_remaining() && call_count < 10_000 {
        limiter.acquire(1).await;
        call_count += 1;
    }
    assert!((1_900..=128 * 16).contains(&call_count), "call_count = {call_count}");
}

#[tokio::test(start_paused = true)]
async fn cache_is_invalidated_only_when_its_tokens_are_needed() {
    let limiter = run_on_other_thread(|| create_hot_limiter(CACHED_POLICY));
    let unheld_tokens = 1_024_000 - 1 - 1_000;
    try_acquire_all(&[(&limiter, unheld_tokens - 5)]).unwrap();
    limiter.charge(5);
    advance(millis(5_000)).await;
    assert_eq!(limiter.available(), 1_024_000 - 1_000);
    let retry_delay = limiter.try_acquire(1_024_000).unwrap_err().retry_after().unwrap();
    advance(retry_delay).await;
    assert_eq!(retry_delay, millis(1));
    assert_eq!(limiter.try_acquire(1_024_000), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn no_cache_is_filled_after_invalidation_until_bucket_is_full() {
    let limiter = run_on_other_thread(|| create_hot_limiter(CACHED_POLICY));
    limiter.pause_for(Duration::ZERO);
    let try_fill_cache = || {
        limiter.make_hot();
        limiter.try_acquire(2).unwrap();
        let available_on_other_thread = run_on_other_thread(|| limiter.available());
        available_on_other_thread < limiter.available()
    };
    assert!(!try_fill_cache());
    advance(Duration::from_micros(1_002)).await;
    assert!(!try_fill_cache());
    advance(Duration::from_micros(3)).await;
    assert!(try_fill_cache());
}

#[tokio::test(start_paused = true)]
async fn lease_expires_at_its_deadline_and_invalidates_caches() {
    let limiter = run_on_other_thread(|| create_hot_limiter(CACHED_POLICY));
    let build_policy = |burst: u64| format!("1000000/s,burst={burst}").parse().unwrap();
    for (burst, expected_tokens) in [(256_000, 256_000), (255_999, 255_999)] {
        limiter.set_lease(LeaseCap::Local(build_policy(burst)), []);
        advance(millis(1_000)).await;
        assert_eq!(limiter.available(), expected_tokens);
    }
    limiter.charge(limiter.available());
    limiter.set_lease(
        LeaseCap::Local(build_policy(255_999)),
        [(crate::time::START + 2_005_000_000, LeaseCap::Local("0/s,burst=9999".parse().unwrap()))],
    );
    assert!(!limiter.is_contended());
    assert_eq!(limiter.effective_policy(), build_policy(255_999));
    advance(millis(100)).await;
    assert_eq!(limiter.available(), 5_000);
    let mut acquire = Box::pin(limiter.acquire(6_000));
    assert!(acquire.as_mut().now_or_never().is_none());
    assert!(limiter.downgrade().upgrade().unwrap().is_contended());
}

#[tokio::test(start_paused = true)]
async fn try_reserve_grant_is_refunded_in_full() {
    let limiter = Limiter::new("1000/s,initial=50".parse().unwrap());
    let grant = limiter.try_reserve(50).unwrap();
    advance(millis(20)).await;
    grant.settle(0);
    assert_eq!(limiter.available(), 70);
}

#[tokio::test(start_paused = true)]
async fn denial_check_invalidates_other_threads_cache_only_if_tokens_are_missing() {
    for (tokens, expects_invalidation) in [(1_024_000 - 1_001, false), (1_024_000 - 1_000, true)] {
        let limiter = run_on_other_thread(|| create_hot_limiter(CACHED_POLICY));
        assert_eq!(limiter.find_denial(tokens).is_some(), expects_invalidation);
        advance(millis(5)).await;
        assert_eq!(limiter.available() == 1_024_000, expects_invalidation);
    }
}

#[tokio::test(start_paused = true)]
async fn write_on_hot_limiter_fills_cache() {
    let limiter = create_caching_limiter(CACHED_POLICY);
    limiter.make_hot();
    let mut socket = Throttled::new(Mock::new()).limit_writes(limiter.clone());
    assert_eq!(socket.write(&[0; 9]).await.unwrap(), 9);
    assert_eq!(run_on_other_thread(|| limiter.available()), 1_024_000 - 9 - 1_000);
}

#[tokio::test(start_paused = true)]
async fn late_drop_of_lock_free_acquire_refunds_no_tokens_that_accrued_since() {
    let limiter = create_hot_limiter(UNCACHED_POLICY);
    while has_budget_remaining() {
        tokio::task::coop::consume_budget().await;
    }
    let mut acquire = Box::pin(limiter.acquire_within(1, millis(1)));
    while acquire.as_mut().now_or_never().is_some() {
        acquire = Box::pin(limiter.acquire_within(1, millis(1)));
    }
    advance(millis(50)).await;
    limiter.try_acquire(1_000).unwrap();
    drop(acquire);
    assert_eq!(limiter.available(), 0);
}

#[tokio::test(start_paused = true)]
async fn root_bucket_grants_denies_and_counts_without_lock_from_first_call() {
    let limiter = Limiter::new("100/s,burst=5".parse().unwrap());
    for _ in 0..3 {
        assert_eq!(count_try_acquire_locks(&limiter, 8), 0);
        advance(millis(50)).await;
    }
    let lock_count = count_locks(1, || {
        _ = limiter.try_acquire(4);
        _ = limiter.try_acquire(3);
    });
    assert_eq!(lock_count, 0);
    let stats = limiter.stats();
    assert_eq!(stats.granted, 19);
    assert_eq!(stats.refusals_of(DeniedKind::Exhausted), 10);
    assert_eq!(stats.refused, 12);
    assert_eq!(stats.ran_dry, 4);
    assert_eq!(limiter.try_acquire(2).unwrap_err().retry_after(), Some(millis(10)));
    assert_eq!(limiter.stats().ran_dry, 4);
    assert_eq!(limiter.try_acquire(6).unwrap_err().kind(), DeniedKind::TooLarge);
    for limiter in [Limiter::new(Policy::unlimited()), Keyed::new(Policy::unlimited()).limiter(&0)] {
        assert_eq!(count_try_acquire_locks(&limiter, 1_000), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn finished_operation_leaves_later_calls_lock_free() {
    /// Runs an operation on the limiter, and returns any object that should stay alive afterwards.
    type Operation = fn(&Limiter) -> LocalBoxFuture<'_, Box<dyn Any>>;
    fn drop_output(_: impl Sized) -> Box<dyn Any> {
        Box::new(())
    }
    let operations: [Operation; 6] = [
        |limiter| limiter.reserve(1..=5).map(|grant| grant.settle(2)).map(drop_output).boxed_local(),
        |limiter| limiter.reserve(1..=5).map(drop_output).boxed_local(),
        |limiter| async { limiter.pause_for(millis(5)) }.map(drop_output).boxed_local(),
        |limiter| limiter.acquire(5_000).map(drop_output).boxed_local(),
        |limiter| {
            let mut file = Throttled::new(&b"one\ntwo\n"[..]).limit_reads(limiter.clone());
            async move {
                _ = file.read_line(&mut String::new()).await;
                Box::new(file) as _
            }
            .boxed_local()
        },
        |limiter| {
            limiter.charge(2_000);
            let mut socket = Throttled::new(Mock::new()).limit_reads(limiter.clone());
            assert!(socket.read(&mut [0; 100]).now_or_never().is_none());
            async { Box::new(socket) as _ }.boxed_local()
        },
    ];
    for (index, operation) in operations.into_iter().enumerate() {
        let limiter = Limiter::new(format!("{UNCACHED_POLICY},initial=1001").parse().unwrap());
        let _retained_object = operation(&limiter).await;
        limiter.try_acquire(1).ok();
        tokio::time::sleep(millis(200)).await;
        limiter.try_acquire(1).unwrap();
        assert_eq!(count_try_acquire_locks(&limiter, 500), 0, "operation {index}");
    }
}

#[tokio::test(start_paused = true)]
async fn cache_is_filled_after_1024_calls_per_millisecond_unless_clock_is_pausable() {
    let try_fill_cache = |limiter: &Limiter| {
        count_try_acquire_locks(limiter, 1_030);
        run_on_other_thread(|| limiter.available()) < 1_024_000 - 1_030
    };
    let slow_limiter = create_caching_limiter(CACHED_POLICY);
    advance(millis(2)).await;
    let fast_limiter = create_caching_limiter(CACHED_POLICY);
    let default_limiter = Limiter::new(CACHED_POLICY.parse().unwrap());
    assert!(try_fill_cache(&fast_limiter));
    assert!(!try_fill_cache(&slow_limiter));
    assert!(!try_fill_cache(&default_limiter));
}

#[tokio::test(start_paused = true)]
async fn cache_is_refilled_while_thread_is_hot_and_holds_at_most_10_ms_of_rate() {
    assert_eq!(count_try_acquire_locks(&create_hot_limiter(CACHED_POLICY), 10_010), 10);
    assert_eq!(count_try_acquire_locks(&create_hot_limiter("10000/s,burst=1024000"), 1_010), 10);
    // A cache holds the tokens of at least four calls. With a smaller burst, the atomic bucket serves every call.
    for (burst, expected_lock_count) in [(4_096, 10), (4_095, 0)] {
        let limiter = create_hot_limiter(&format!("1000000/s,burst={burst}"));
        assert_eq!(count_try_acquire_locks(&limiter, 50), expected_lock_count);
    }
    let limiter = create_hot_limiter(CACHED_POLICY);
    advance(millis(20)).await;
    assert_eq!(count_try_acquire_locks(&limiter, 1_001), 1);
    assert_eq!(run_on_other_thread(|| limiter.available()), 1_024_000 - 1_001);
}

#[tokio::test(start_paused = true)]
async fn atomic_bucket_grants_only_tokens_outside_other_threads_cache() {
    let limiter = run_on_other_thread(|| create_hot_limiter(CACHED_POLICY));
    assert_eq!(count_locks(1, || limiter.try_acquire(1_024_000 - 1 - 1_000).unwrap()), 0);
    assert!(limiter.try_acquire(1).is_err());
}

#[tokio::test(start_paused = true)]
async fn every_call_locks_while_tree_has_waiter() {
    let limiter = create_hot_limiter(CACHED_POLICY);
    let blocked_child = limiter.child(Policy::blocked());
    let mut acquire = Box::pin(blocked_child.acquire(1));
    assert!(acquire.as_mut().now_or_never().is_none());
    // The first call promotes the inline waiter, and so also locks the timer.
    assert_eq!(count_try_acquire_locks(&limiter, 1), 2);
    assert_eq!(count_try_acquire_locks(&limiter, 5), 5);
}

#[tokio::test(start_paused = true)]
async fn keyed_acquire_that_yields_leaves_key_compact() {
    let keyed = Keyed::new(CACHED_POLICY.parse().unwrap());
    for key in (0..200).flat_map(|_| 0..101) {
        keyed.acquire(&key, 1).await;
    }
    let materialized_count = (0..101).filter(|key| keyed.find_limiter(key).is_some()).count();
    assert_eq!(materialized_count, 0);
    assert_eq!(keyed.stats().total.granted, 200 * 101);
}
