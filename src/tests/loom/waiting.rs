//! Races between waiters and timers. A lost wakeup makes a model deadlock, which loom reports.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use loom::future::block_on;

use super::sys::{self, Clock, RuntimeId, START};
use super::{Limiter, create_limiter, model, spawn_with_limiter};
use crate::Policy;

const EMPTY_POLICY: &str = "1000/s,burst=1,initial=0";

type BoxedAcquire = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Returns an acquire of `tokens` that has been polled once and is queued.
fn enqueue_acquire(limiter: &Limiter, tokens: u64) -> BoxedAcquire {
    let limiter = limiter.clone();
    let mut acquire = Box::pin(async move { limiter.acquire(tokens).await });
    assert!(acquire.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    acquire
}

/// Polls `acquire` once on a new thread. The returned closure joins that thread, and returns a future for the rest of
/// the acquire.
fn spawn_single_poll(mut acquire: BoxedAcquire) -> impl FnOnce() -> BoxedAcquire {
    let thread =
        sys::spawn_thread(move || match acquire.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(()) => Box::pin(async {}),
            Poll::Pending => acquire,
        });
    || thread.join().unwrap()
}

/// Asserts that exactly `expected_tokens` were granted, no faster than one per millisecond, and that no waiter remains.
#[track_caller]
fn assert_final_state(limiter: &Limiter, expected_tokens: u64) {
    let stats = limiter.stats();
    assert_eq!(stats.granted, expected_tokens);
    assert_eq!(stats.waiters, 0);
    assert!(Clock.now() - START >= expected_tokens * 1_000_000);
}

#[test]
fn grant_racing_cancel_reaches_next_waiter() {
    model(|| {
        let limiter = create_limiter(EMPTY_POLICY);
        let first_acquire = enqueue_acquire(&limiter, 1);
        let cancel_thread = sys::spawn_thread(move || drop(first_acquire));
        block_on(limiter.acquire(1));
        cancel_thread.join().unwrap();
        assert_final_state(&limiter, 1);
    });
}

#[test]
fn expired_offer_passes_to_next_waiter() {
    model(|| {
        let limiter = create_limiter("1000/s,burst=1,initial=0,slack=0");
        let _never_polled = enqueue_acquire(&limiter, 1);
        block_on(limiter.acquire(1));
        assert_final_state(&limiter, 1);
    });
}

#[test]
fn claim_racing_offer_expiry_grants_both_waiters() {
    model(|| {
        let limiter = create_limiter("1000/s,burst=1,initial=0,slack=0");
        let join_poll = spawn_single_poll(enqueue_acquire(&limiter, 1));
        block_on(limiter.acquire(1));
        block_on(join_poll());
        assert_final_state(&limiter, 2);
    });
}

#[test]
fn accumulation_racing_cancel_grants_next_waiter() {
    model(|| {
        let limiter = create_limiter("1000/s,burst=1,initial=0,slack=0");
        let first_acquire = enqueue_acquire(&limiter, 2);
        let second_thread = spawn_with_limiter(&limiter, |limiter| block_on(limiter.acquire(1)));
        drop(first_acquire);
        second_thread.join().unwrap();
        assert_final_state(&limiter, 1);
    });
}

#[test]
fn refund_racing_cancel_reaches_remaining_waiter() {
    model(|| {
        let limiter = create_limiter("0/s,burst=1");
        let grant = block_on(limiter.reserve(1..=1));
        let first_acquire = enqueue_acquire(&limiter, 1);
        let refund_thread = sys::spawn_thread(|| grant.settle(0));
        let cancel_thread = sys::spawn_thread(move || drop(first_acquire));
        block_on(limiter.acquire(1));
        refund_thread.join().unwrap();
        cancel_thread.join().unwrap();
        assert_eq!(limiter.stats().granted, 1);
        assert_eq!(limiter.available(), 0);
    });
}

#[test]
fn policy_change_wakes_waiter_in_every_interleaving() {
    model(|| {
        let limiter = create_limiter("1/h,initial=0");
        let change_thread =
            spawn_with_limiter(&limiter, |limiter| limiter.set_policy(EMPTY_POLICY.parse().unwrap()));
        block_on(limiter.acquire(1));
        change_thread.join().unwrap();
        assert_final_state(&limiter, 1);
    });
}

#[test]
fn block_racing_grant_leaves_waiter_pending_until_unblocked() {
    model(|| {
        let limiter = create_limiter(EMPTY_POLICY);
        let mut acquire = enqueue_acquire(&limiter, 1);
        limiter.set_policy(Policy::blocked());
        assert!(acquire.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
        let unblock_thread = spawn_with_limiter(&limiter, |limiter| limiter.set_policy(Policy::unlimited()));
        block_on(acquire);
        unblock_thread.join().unwrap();
        assert_eq!(limiter.stats().granted, 1);
    });
}

#[test]
fn arrival_racing_inline_waiter_grant_grants_both() {
    model(|| {
        let limiter = create_limiter(EMPTY_POLICY);
        let handle = limiter.clone();
        let join_poll = spawn_single_poll(Box::pin(async move { handle.acquire(1).await }));
        block_on(limiter.acquire(1));
        block_on(join_poll());
        assert_final_state(&limiter, 2);
    });
}

#[test]
fn waiter_registers_new_timer_after_runtime_shutdown() {
    model(|| {
        let limiter = create_limiter(EMPTY_POLICY);
        let mut acquire = pin!(limiter.acquire(1));
        sys::enter_runtime(RuntimeId::ShuttingDown);
        block_on(poll_fn(|cx| {
            let poll = acquire.as_mut().poll(cx);
            sys::enter_runtime(RuntimeId::Healthy);
            poll
        }));
        assert_final_state(&limiter, 1);
    });
}

#[test]
fn next_blocking_waiter_drives_timer_after_first_returns() {
    model(|| {
        let limiter = create_limiter(EMPTY_POLICY);
        let other_thread = spawn_with_limiter(&limiter, |limiter| limiter.blocking_acquire(1));
        limiter.blocking_acquire(1);
        other_thread.join().unwrap();
        assert_final_state(&limiter, 2);
    });
}

#[test]
fn child_removal_racing_sibling_wait_grants_sibling() {
    model(|| {
        let limiter = create_limiter(EMPTY_POLICY);
        let first_acquire = enqueue_acquire(&limiter.child(Policy::unlimited()), 1);
        let cancel_thread = sys::spawn_thread(move || drop(first_acquire));
        block_on(limiter.child(Policy::unlimited()).acquire(1));
        cancel_thread.join().unwrap();
        assert_final_state(&limiter, 1);
    });
}
