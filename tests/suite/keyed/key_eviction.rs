//! Key eviction when a `Keyed` reaches `max_keys`.

use std::ops::Range;

use tokio::time::{advance, sleep};
use tokio_shaper::{Keyed, Limiter, Policy, Rate};

use super::keys::{count_key_grants, sweep_all_shards};
use test_support::paused::*;

/// A key that has exhausted its limit. Evicting it would reset its balance.
const EXHAUSTED_KEY: u64 = u64::MAX - 1;

fn new_bounded_keyed(policy: Policy, max_keys: usize) -> Keyed<u64> {
    Keyed::builder(policy).max_keys(max_keys).build().unwrap()
}

fn new_hourly_policy(amount: u64) -> Policy {
    Policy::token_bucket(Rate::per_hour(amount), amount)
}

/// Requests one token `attempt_count` times for each of `keys`, and returns the total number of grants.
fn flood_keys(keyed: &Keyed<u64>, keys: Range<u64>, attempt_count: usize) -> usize {
    keys.map(|key| count_key_grants(keyed, key, attempt_count)).sum()
}

#[tokio::test(start_paused = true)]
async fn flood_limits_new_keys_and_retains_exhausted_key() {
    let windows = window_policies(Rate::per_hour(5));
    for policy in windows.into_iter().chain([new_hourly_policy(5)]) {
        let keyed = new_bounded_keyed(policy.clone(), 20_000);
        assert_eq!(count_key_grants(&keyed, EXHAUSTED_KEY, 5), 5);
        assert_eq!(flood_keys(&keyed, 0..40_000, 1), 40_000, "{policy}");
        sleep(secs(600)).await;
        assert_eq!(flood_keys(&keyed, 40_000..41_000, 9), 5_000, "{policy}");
        assert_eq!(count_key_grants(&keyed, EXHAUSTED_KEY, 1), 0, "{policy}");
        let stats = keyed.stats();
        assert_eq!((stats.keys, stats.overflowed, stats.total.granted), (20_000, 21_001, 45_005));
    }
}

#[tokio::test(start_paused = true)]
async fn denied_paused_and_indebted_keys_survive_flood_with_equal_usage() {
    for policy in algorithm_policies(Rate::per_hour(1)) {
        for max_keys in [4, 100, 5_000] {
            let keyed = new_bounded_keyed(policy.clone(), max_keys);
            assert_eq!(count_key_grants(&keyed, EXHAUSTED_KEY, 2), 1);
            keyed.limiter(&0).pause_for(secs(3_000));
            keyed.limiter(&1).charge(2);
            for round in 0..20 {
                advance(secs(1)).await;
                assert_eq!(flood_keys(&keyed, 2 + round * 1_000..1_002 + round * 1_000, 1), 1_000);
            }
            assert_eq!(
                [EXHAUSTED_KEY, 0, 1].map(|key| keyed.available(&key)),
                [0; 3],
                "{policy}, {max_keys} keys"
            );
            assert_eq!(keyed.len(), max_keys);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn repeatedly_denied_key_survives_flood_of_denied_keys() {
    for attempt_count in [2, 3, 6] {
        let keyed = new_bounded_keyed(new_hourly_policy(1), 2_000);
        assert_eq!(count_key_grants(&keyed, EXHAUSTED_KEY, 1), 1);
        for round in 0..2_000 {
            advance(ms(1)).await;
            assert_eq!(flood_keys(&keyed, round * 20..(round + 1) * 20, attempt_count), 20);
            assert_eq!(
                count_key_grants(&keyed, EXHAUSTED_KEY, 1),
                0,
                "{attempt_count} attempts, round {round}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn many_denied_keys_survive_flood() {
    let keyed = new_bounded_keyed(new_hourly_policy(1), 10_000);
    assert_eq!((flood_keys(&keyed, 0..4_000, 2), flood_keys(&keyed, 4_000..200_000, 1)), (4_000, 196_000));
    assert_eq!(flood_keys(&keyed, 0..4_000, 1), 0);
}

#[tokio::test(start_paused = true)]
async fn flood_through_handles_respects_max_keys_and_retains_denied_key() {
    for parent in [None, Some(Limiter::new(Policy::unlimited()))] {
        let mut builder = Keyed::builder(new_hourly_policy(5)).max_keys(1_000);
        if let Some(parent) = parent {
            builder = builder.parent(parent);
        }
        let keyed = builder.build().unwrap();
        assert_eq!(count_grants(&keyed.limiter(&EXHAUSTED_KEY), 6), 5);
        assert!((0..20_000).all(|key| count_grants(&keyed.limiter(&key), 5) == 5));
        assert_eq!((keyed.available(&EXHAUSTED_KEY), keyed.len()), (0, 1_000));
        assert_eq!(keyed.stats().total.granted, 100_005);
    }
}

#[tokio::test(start_paused = true)]
async fn new_keys_are_limited_and_bounded_among_paused_indebted_or_reconfigured_keys() {
    type RestrictKey = fn(&Keyed<u64>, u64);
    let cases: [(RestrictKey, u64, usize); 3] = [
        (|keyed, key| keyed.pause_for(&key, secs(600)), 1_000, 100),
        (|keyed, key| _ = keyed.charge(&key, 4_000_000), 1_000, 100),
        (|keyed, key| keyed.set_key_policy(&key, Policy::blocked()).unwrap(), 100, 108),
    ];
    for (restrict_key, restricted_count, expected_key_count) in cases {
        let keyed = new_bounded_keyed(new_hourly_policy(5), 100);
        for key in 0..restricted_count {
            restrict_key(&keyed, key);
        }
        assert_eq!((0..50).map(|_| flood_keys(&keyed, 5_000..5_003, 1)).sum::<usize>(), 15);
        assert_eq!(flood_keys(&keyed, 6_000..9_000, 1), 3_000);
        assert_eq!((flood_keys(&keyed, 5_000..5_003, 1), keyed.len()), (0, expected_key_count));
    }
}

#[tokio::test(start_paused = true)]
async fn too_large_denial_does_not_prevent_eviction() {
    let keyed = new_bounded_keyed(new_hourly_policy(100), 1_000);
    keyed.try_acquire(&EXHAUSTED_KEY, 100).unwrap();
    for key in 0..20_000 {
        assert!(keyed.try_acquire(&key, 1).is_ok());
        assert!(keyed.try_acquire(&key, 101).is_err());
    }
    assert_eq!(keyed.available(&EXHAUSTED_KEY), 0);
}

#[tokio::test(start_paused = true)]
async fn keys_with_handle_or_own_policy_are_not_evicted_and_new_keys_exceed_max_keys() {
    let keyed = new_bounded_keyed(new_hourly_policy(2), 3);
    let handles: Vec<_> = (0..5).map(|key| keyed.limiter(&key)).collect();
    assert!(handles.iter().all(|handle| count_grants(handle, 1) == 1));
    keyed.set_key_policy(&5, Policy::blocked()).unwrap();
    assert_eq!((flood_keys(&keyed, 10..1_000, 3), keyed.len()), (2 * 990, 7));
    assert_eq!((flood_keys(&keyed, 0..6, 3), keyed.stats().overflowed), (5, 993));

    drop(handles);
    assert_eq!((flood_keys(&keyed, 1_000..1_010, 1), keyed.len(), keyed.available(&5)), (10, 3, 0));
}

#[tokio::test(start_paused = true)]
async fn handle_created_at_max_keys_shares_balance_with_its_key() {
    let keyed = new_bounded_keyed(bucket_policy(1, 10), 2);
    flood_keys(&keyed, 0..2, 10);
    let handle = keyed.limiter(&7);
    sleep(secs(60)).await;
    sweep_all_shards(&keyed);
    assert_eq!(count_key_grants(&keyed, 7, 4) + count_grants(&handle, 99), 10);
    keyed.set_key_policy(&7, Policy::blocked()).unwrap();
    sleep(secs(60)).await;
    assert_eq!(count_grants(&handle, 1), 0);
}

#[tokio::test(start_paused = true)]
async fn denied_request_evicts_no_key() {
    let keyed = Keyed::builder(new_hourly_policy(5)).parent(new_bucket(0, 10)).max_keys(10).build().unwrap();
    assert_eq!(flood_keys(&keyed, 0..1_000, 1), 10);
    assert!(keyed.try_acquire(&EXHAUSTED_KEY, 6).is_err());
    assert_eq!(keyed.stats().overflowed, 0);
}

#[tokio::test(start_paused = true)]
async fn removing_refilled_keys_frees_capacity_without_overflow() {
    let keyed = new_bounded_keyed(bucket_policy(1_000, 1), 1_000);
    for round in 0..10 {
        assert_eq!(flood_keys(&keyed, round * 500..(round + 1) * 500, 1), 500);
        advance(ms(1)).await;
    }
    assert!(keyed.stats().overflowed < 50, "{:?}", keyed.stats());
}

#[tokio::test(start_paused = true)]
async fn eviction_is_deterministic_under_paused_time() {
    let collect_retained_keys = || {
        let keyed = new_bounded_keyed(new_hourly_policy(1), 500);
        flood_keys(&keyed, 0..2_000, 1);
        (0..2_000).filter(|key| keyed.available(key) == 0).collect::<Vec<_>>()
    };
    assert!(collect_retained_keys() == collect_retained_keys());
    assert!(collect_retained_keys().len() == 500);
}
