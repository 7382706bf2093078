//! Which waiters are woken, and when.

use super::harness::{Harness, MS, ROOT, parse_policy};
use crate::scheduler::{TokenRequest, WaiterKind};
use crate::time::NEVER;
use crate::{DeniedKind, Share};

/// An empty bucket that accrues one token per millisecond.
const EMPTY_BUCKET: &str = "1000/s,burst=100,initial=0";

#[test]
fn wakes_are_batched_only_if_grants_are_under_one_tick_apart() {
    for (root_policy, caller_count, expected_deadline_us) in [
        ("100000/s,burst=9000", 500, 4_000),
        ("100000/s,burst=1", 500, 2_000),
        ("100000/s,burst=9000", 399, 10),
        ("2000/s", 500, 4_000),
        ("1000/s", 500, 1_000),
    ] {
        let mut harness = Harness::new(&format!("{root_policy},initial=0"));
        for _ in 0..caller_count {
            harness.add_direct_acquire(1);
        }
        harness.scheduler.charge(ROOT, 0);
        assert_eq!(
            harness.next_deadline(),
            expected_deadline_us * 1_000,
            "{caller_count} callers on {root_policy}"
        );
    }
}

#[test]
fn batched_offers_match_sequential_offers() {
    let mut harness = Harness::new(EMPTY_BUCKET);
    let ranges = [(2, 2), (3, 3), (1, 2), (1, 1), (3, 3), (1, 1), (0, 0), (0, 0)];
    let callers = ranges.map(|(min_tokens, max_tokens)| {
        harness.add_waiter(ROOT, WaiterKind::DirectAcquire, TokenRequest::between(min_tokens, max_tokens))
    });
    assert_eq!(harness.fire_timer(10 * MS), callers[..4]);
    assert_eq!([0, 1, 2, 3].map(|caller| harness.claim_tokens(caller)), [2, 3, 2, 1]);
    assert_eq!(harness.fire_timer(11 * MS), [4]);
    assert_eq!(harness.fire_timer(12 * MS), [5, 6]);
}

#[test]
fn zero_cost_wakes_start_at_one_and_add_two_per_ended_offer() {
    let mut harness = Harness::new(EMPTY_BUCKET);
    harness.scheduler.charge(ROOT, 5);
    for _ in 0..10 {
        harness.add_direct_acquire(0);
    }
    assert_eq!(harness.fire_timer(5 * MS), [0]);
    harness.claim_tokens(0);
    assert_eq!(harness.fire_timer(5 * MS), [1, 2]);
    harness.claim_tokens(1);
    harness.scheduler.charge(ROOT, 5);
    assert!(harness.poll(2).is_none());
    assert_eq!(harness.fire_timer(10 * MS), [2]);
    // An unresponsive waiter blocks the others only until its offer expires.
    assert_eq!(harness.fire_timer(35 * MS), [3, 4]);
}

#[test]
fn stats_measure_wait_from_enqueue_and_count_exhaustion_only_at_exhausted_node() {
    let mut harness = Harness::new("1000/s");
    harness.fire_timer(7 * MS);
    let child = harness.add_child(EMPTY_BUCKET, Share::default());
    assert!(
        harness.scheduler.try_debit(child, 101).is_err_and(|denied| denied.kind() == DeniedKind::TooLarge)
    );
    assert_eq!(harness.scheduler.stats(child).ran_dry, 0);
    harness.scheduler.charge(ROOT, 997);
    assert!(harness.scheduler.try_debit(child, 3).is_err());
    assert_eq!([child, ROOT].map(|node| harness.scheduler.stats(node).ran_dry), [1, 0]);
    harness.add_adapter(child, 3);
    harness.fire_timer(10 * MS);
    assert_eq!(harness.scheduler.stats(child).waited.as_millis(), 3);
}

#[test]
fn wait_estimate_includes_remaining_backlog() {
    let mut harness = Harness::new(EMPTY_BUCKET);
    let estimate_wait_ms = |harness: &mut Harness| {
        harness.scheduler.compute_timeout_denial(ROOT, 1).retry_after().unwrap().as_millis()
    };
    let caller = harness.add_direct_acquire(1_000);
    harness.poll(caller);
    assert_eq!(estimate_wait_ms(&mut harness), 1_001);
    harness.run_for(400);
    assert_eq!(estimate_wait_ms(&mut harness), 601);
}

#[test]
fn accumulating_request_is_debited_once_if_burst_grows() {
    let mut harness = Harness::new(EMPTY_BUCKET);
    let caller = harness.add_direct_acquire(300);
    harness.run_for(200);
    harness.scheduler.set_policy(ROOT, parse_policy("1000/s,burst=500"));
    assert_eq!(harness.fire_timer(300 * MS), [caller]);
    assert_eq!(harness.claim_tokens(caller), 300);
    assert_eq!(harness.scheduler.available_tokens(ROOT), 0);
    assert_eq!(harness.scheduler.stats(ROOT).granted, 300);
}

#[test]
fn new_policy_activates_slack_only_with_waiters() {
    for (has_waiter, expected_tokens) in [(true, 11), (false, 1)] {
        let mut harness = Harness::new("1/s,initial=0");
        if has_waiter {
            harness.add_waiter(ROOT, WaiterKind::DirectAcquire, TokenRequest::between(1, 99));
        }
        harness.scheduler.set_policy(ROOT, parse_policy("1000/s,burst=1"));
        assert_eq!(harness.scheduler.node(ROOT).unheld_tokens(500 * MS), expected_tokens);
    }
}

#[test]
fn anticipation_waits_for_tokens_of_last_dispatch() {
    let mut harness = Harness::new("100000/s,burst=100,initial=0");
    let first_caller = harness.add_adapter(ROOT, 10);
    harness.add_adapter(ROOT, 90);
    assert_eq!(harness.fire_timer(100_000), [first_caller]);
    harness.claim_tokens(first_caller);
    assert!(harness.fire_timer(100_000).is_empty());
    assert_eq!(harness.next_deadline(), 200_000);
    harness.fire_timer(200_000);
    assert_eq!(harness.next_deadline(), 100_000 + MS);
}

#[test]
fn path_segment_estimates_max_wait() {
    for (root_policy, expected_duration) in
        [("50/s", 100 * MS), ("50/s,fixed-window", 1_000 * MS), ("0/s,burst=9", NEVER)]
    {
        let segments = Harness::new(root_policy).scheduler.split_into_segments(&[(ROOT, 5)]);
        assert_eq!(segments[0].max_wait_duration, expected_duration);
    }
}

#[test]
fn time_saturates_below_never() {
    let mut harness = Harness::new("blocked");
    harness.add_direct_acquire(1);
    assert!(harness.fire_timer(NEVER).is_empty());
    assert_eq!(harness.scheduler.now(), NEVER - 1);
}

#[test]
fn accumulating_requests_share_accrued_balance_by_quantum() {
    let mut harness = Harness::new("1000/s,burst=400,initial=0");
    let first_caller = harness.add_adapter(ROOT, 1_000);
    let second_caller = harness.add_adapter(ROOT, 1_000);
    harness.fire_timer(400 * MS);
    assert_eq!(harness.scheduler.stats(ROOT).granted, 3 * 103);
    harness.cancel_caller(second_caller);
    assert_eq!(harness.scheduler.stats(ROOT).granted, 3 * 103, "the first caller must keep the pool");
    harness.cancel_caller(first_caller);
    assert_eq!(harness.scheduler.stats(ROOT).granted, 0);
}

#[test]
fn child_with_exactly_enough_tokens_waits_at_parent() {
    let mut harness = Harness::new(EMPTY_BUCKET);
    let child = harness.add_child("1/s,burst=5", Share::default());
    harness.add_adapter(child, 5);
    assert_eq!([child, ROOT].map(|node| harness.scheduler.stats(node).ran_dry), [0, 1]);
    assert_eq!(harness.next_deadline(), 5 * MS);
}

#[test]
fn anticipation_does_not_count_as_exhaustion() {
    let mut harness = Harness::new("100000/s,burst=100,initial=0");
    harness.add_adapter(ROOT, 10);
    harness.fire_timer(150_000);
    harness.scheduler.try_debit(ROOT, 1).unwrap();
    harness.fire_timer(150_000);
    assert_eq!(harness.scheduler.stats(ROOT).ran_dry, 1);
}

#[test]
fn offer_expires_only_after_timeout_and_second_timer_event() {
    let mut harness = Harness::new("10/s,burst=1,initial=0");
    let unresponsive_caller = harness.add_direct_acquire(1);
    let next_caller = harness.add_direct_acquire(1);
    harness.scheduler.set_time(100 * MS);
    // The offer timeout is half of the 10 ms slack.
    assert_eq!(harness.next_deadline(), 105 * MS);
    // The first timer event is late, but the runtime may not have polled the waiter yet.
    assert_eq!(harness.fire_timer(150 * MS), [unresponsive_caller]);
    assert_eq!(harness.fire_timer(150 * MS), [next_caller]);
    assert!(harness.scheduler.try_debit(ROOT, 1).is_err(), "the token must stay held");
    // Both are woken, and the earlier call is polled first.
    harness.claim_tokens(unresponsive_caller);
    assert!(harness.poll(next_caller).is_none());
}

#[test]
fn offer_on_stalled_runtime_expires_without_timer_event() {
    let mut harness = Harness::new("10/s,burst=1,initial=0");
    harness.add_direct_acquire(1);
    let available_tokens = [100, 204, 205].map(|now_ms| {
        harness.scheduler.set_time(now_ms * MS);
        harness.scheduler.available_tokens(ROOT)
    });
    assert_eq!(available_tokens, [0, 0, 1]);
}

#[test]
fn each_round_of_expired_offers_wakes_three_probes_per_offer() {
    let mut harness = Harness::new("1/s,burst=1,initial=0");
    for _ in 0..1_000 {
        harness.add_direct_acquire(1);
    }
    let wake_counts = (1_000..1_020).map(|now_ms| (now_ms, harness.fire_timer(now_ms * MS).len()));
    let rounds = Vec::from_iter(wake_counts.filter(|&(_, wake_count)| wake_count > 0));
    assert_eq!(
        rounds,
        [(1_000, 1), (1_005, 4), (1_007, 13), (1_008, 40), (1_009, 121), (1_010, 364), (1_011, 457)]
    );
}

#[test]
fn waiter_receives_unbacked_offer_after_two_expired_offers() {
    let mut harness = Harness::new("10/s,burst=1,initial=0");
    let slow_caller = harness.add_direct_acquire(1);
    let responsive_caller = harness.add_direct_acquire(1);
    for expects_single_wake in [true, true, false] {
        let now = harness.next_deadline();
        assert_eq!(harness.fire_timer(now).len() == 1, expects_single_wake, "at {now} ns");
        harness.fire_timer(now + 5 * MS);
        harness.claim_tokens(responsive_caller);
        assert!(harness.poll(responsive_caller).is_none());
        // A poll delay of 1.5 s exceeds the budget's overdraft, so there is no extended offer.
        harness.scheduler.pause_for(ROOT, 2_000 * MS);
        harness.fire_timer(now + 1_500 * MS);
        assert!(harness.poll(slow_caller).is_none());
    }
}

#[test]
fn anticipation_after_claim_lasts_one_tick() {
    let mut harness = Harness::new(EMPTY_BUCKET);
    let small_caller = harness.add_adapter(ROOT, 1);
    let large_caller = harness.add_adapter(ROOT, 20);
    assert_eq!(harness.fire_timer(50 * MS), [small_caller]);
    harness.scheduler.set_time(50 * MS + 500_000);
    harness.claim_tokens(small_caller);
    // Another request does not restart the timeout for the tokens that were already unheld.
    assert!(harness.poll(small_caller).is_some());
    assert!(harness.fire_timer(51 * MS - 1).is_empty());
    assert_eq!(harness.fire_timer(51 * MS), [large_caller]);
}

#[test]
fn dispatcher_is_released_after_idle_timeout() {
    let mut harness = Harness::new(EMPTY_BUCKET);
    let callers = [harness.add_direct_acquire(2), harness.add_direct_acquire(2)];
    harness.fire_timer(50 * MS);
    assert_eq!(callers.map(|caller| harness.claim_tokens(caller)), [2, 2]);
    assert_eq!(harness.next_deadline(), 60 * MS);
    assert!(harness.scheduler.is_idle());
    assert!(harness.scheduler.flushed_deadline().is_none());
    harness.fire_timer(60 * MS);
    assert!(harness.scheduler.flushed_deadline().is_some());
}
