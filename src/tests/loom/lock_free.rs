//! Races between the lock-free paths and the locked path. The clock does not advance, so no tokens accrue.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use super::limiter::Requester;
use super::sys::AtomicBool;
use super::{Limiter, create_limiter, model, spawn_with_limiter};
use crate::Policy;
use crate::scheduler::TokenRequest;

/// A policy whose token caches hold four tokens each.
const CACHED_POLICY: &str = "1000000/s,burst=4096";

/// A policy whose burst is too small for a token cache.
const UNCACHED_POLICY: &str = "1000/s,burst=5";

/// Tries to acquire one token as a hot thread, and returns the tokens granted.
fn acquire_as_hot_thread(limiter: &Limiter) -> u64 {
    limiter.make_hot();
    count_granted_tokens(limiter, 1, 1)
}

/// Calls `try_acquire(tokens)` `attempt_count` times, and returns the total of the tokens granted.
fn count_granted_tokens(limiter: &Limiter, tokens: u64, attempt_count: u64) -> u64 {
    (0..attempt_count).filter(|_| limiter.try_acquire(tokens).is_ok()).count() as u64 * tokens
}

/// Creates a limiter on which the calling thread has acquired two tokens, the second without the lock.
fn create_hot_limiter(policy: &str) -> Limiter {
    let limiter = create_limiter(policy);
    acquire_as_hot_thread(&limiter);
    assert!(Requester::new(&limiter).try_acquire_lock_free(TokenRequest::exactly(1)).is_some());
    limiter
}

#[test]
fn cache_invalidation_racing_cached_debits_stays_within_burst() {
    model(|| {
        let limiter = create_hot_limiter(CACHED_POLICY);
        let other_thread = spawn_with_limiter(&limiter, |limiter| {
            count_granted_tokens(&limiter, 4_091, 1) + count_granted_tokens(&limiter, 2, 1)
        });
        let mut granted_tokens = 2 + count_granted_tokens(&limiter, 1, 4);
        granted_tokens += other_thread.join().unwrap();
        granted_tokens += count_granted_tokens(&limiter, 1, 3);
        assert!(granted_tokens <= 4_096, "granted_tokens = {granted_tokens}");
        assert_eq!(limiter.stats().granted, granted_tokens);
    });
}

#[test]
fn cache_invalidation_racing_cached_refund_loses_at_most_one_cache() {
    model(|| {
        let limiter = create_hot_limiter(CACHED_POLICY);
        let requester = Requester::new(&limiter);
        let debit = requester.try_acquire_lock_free(TokenRequest::exactly(2)).unwrap();
        let other_thread = spawn_with_limiter(&limiter, |limiter| {
            count_granted_tokens(&limiter, 4_092, 1) + count_granted_tokens(&limiter, 4_091, 1)
        });
        requester.settle(debit, 1);
        let granted_tokens = 3 + other_thread.join().unwrap();
        assert!((4_096 - 4..=4_096).contains(&(granted_tokens + limiter.available())));
        assert_eq!(limiter.stats().granted, granted_tokens);
    });
}

#[test]
fn atomic_bucket_is_exact_with_two_threads_and_locked_query() {
    model(|| {
        let limiter = create_hot_limiter(UNCACHED_POLICY);
        let other_thread = spawn_with_limiter(&limiter, |limiter| count_granted_tokens(&limiter, 1, 2));
        let query_thread = spawn_with_limiter(&limiter, |limiter| limiter.available());
        assert_eq!(count_granted_tokens(&limiter, 1, 2) + other_thread.join().unwrap(), 3);
        assert!(query_thread.join().unwrap() <= 3);
        assert_eq!(limiter.stats().granted, 5);
        assert_eq!(limiter.stats().refusals(), 1);
        assert_eq!(limiter.available(), 0);
    });
}

#[test]
fn atomic_bucket_refund_racing_other_thread_is_exact() {
    model(|| {
        let limiter = create_hot_limiter(UNCACHED_POLICY);
        let requester = Requester::new(&limiter);
        let debit = requester.try_acquire_lock_free(TokenRequest::exactly(2)).unwrap();
        let other_thread = spawn_with_limiter(&limiter, |limiter| count_granted_tokens(&limiter, 1, 1));
        requester.settle(debit, 0);
        assert_eq!(other_thread.join().unwrap(), 1);
        assert_eq!(limiter.available(), 2);
        assert_eq!(limiter.stats().granted, 3);
    });
}

#[test]
fn atomic_bucket_debit_racing_parameter_change_is_exact() {
    model(|| {
        let limiter = create_hot_limiter(UNCACHED_POLICY);
        let other_thread = spawn_with_limiter(&limiter, |limiter| {
            limiter.set_policy("7/s,burst=4".parse().unwrap());
            acquire_as_hot_thread(&limiter)
        });
        assert_eq!(count_granted_tokens(&limiter, 1, 1), 1);
        assert_eq!(other_thread.join().unwrap(), 1);
        assert_eq!(limiter.available(), 1);
    });
}

/// Runs `apply_change` on another thread. Asserts that every `try_acquire` that happens after it, on any path, succeeds
/// exactly if `expects_grant`.
fn assert_change_is_visible(limiter: &Limiter, apply_change: fn(&Limiter), expects_grant: bool) {
    let is_applied = Arc::new(AtomicBool::new(false));
    let other_thread = spawn_with_limiter(limiter, {
        let is_applied = Arc::clone(&is_applied);
        move |limiter| {
            apply_change(&limiter);
            is_applied.store(true, Release);
        }
    });
    for _ in 0..2 {
        let is_after_change = is_applied.load(Acquire);
        assert!(limiter.try_acquire(1).is_ok() == expects_grant || !is_after_change);
    }
    other_thread.join().unwrap();
    assert_eq!(limiter.try_acquire(1).is_ok(), expects_grant);
}

#[test]
fn block_pause_and_debt_apply_to_atomic_bucket_and_token_caches() {
    fn assert_change_denies(apply_change: fn(&Limiter)) {
        for policy in [CACHED_POLICY, UNCACHED_POLICY] {
            model(move || assert_change_is_visible(&create_hot_limiter(policy), apply_change, false));
        }
    }
    assert_change_denies(|limiter| limiter.set_policy(Policy::blocked()));
    assert_change_denies(|limiter| limiter.pause_for(Duration::from_secs(1)));
    assert_change_denies(|limiter| _ = limiter.charge(5_000));
}

#[test]
fn policy_change_ends_denials_by_atomic_bucket() {
    model(|| {
        let limiter = create_limiter("1/s,initial=0");
        assert_eq!(acquire_as_hot_thread(&limiter), 0);
        assert_change_is_visible(&limiter, |limiter| limiter.set_policy(Policy::unlimited()), true);
    });
}

#[test]
fn atomic_bucket_denials_racing_lock_are_all_counted() {
    model(|| {
        let limiter = create_limiter("1/s,initial=0");
        let other_thread = spawn_with_limiter(&limiter, |limiter| count_granted_tokens(&limiter, 1, 1));
        let query_thread = spawn_with_limiter(&limiter, |limiter| limiter.stats().refusals());
        assert_eq!(count_granted_tokens(&limiter, 1, 1) + other_thread.join().unwrap(), 0);
        assert!(query_thread.join().unwrap() <= 2);
        assert_eq!(limiter.stats().refusals(), 2);
        assert_eq!(limiter.stats().ran_dry, 1);
    });
}
