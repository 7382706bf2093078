//! Per-key limits: equivalence to `Limiter`, key lifetime, and per-key policies and shares.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tokio::time::{advance, sleep};
use tokio_shaper::test::{Timeline, assert_fair_shares};
use tokio_shaper::{DeniedKind, Keyed, Limiter, Policy, Rate, Share};

use test_support::paused::*;

/// Requests one token for `key` `attempt_count` times, and returns the number of grants.
pub(crate) fn count_key_grants(keyed: &Keyed<u64>, key: u64, attempt_count: usize) -> usize {
    (0..attempt_count).filter(|_| keyed.try_acquire(&key, 1).is_ok()).count()
}

/// Queries an otherwise unused key often enough for the incremental sweep to cover every shard.
pub(crate) fn sweep_all_shards(keyed: &Keyed<u64>) {
    for _ in 0..200 {
        keyed.available(&u64::MAX);
    }
}

#[tokio::test(start_paused = true)]
async fn each_key_matches_independent_limiter() {
    for seed in 0..120 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let policy =
            algorithm_policies(Rate::new(rng.u64(1..20), ms(rng.u64(1..3_000))))[seed as usize % 6].clone();
        let has_parent = seed % 12 >= 6;
        let mut builder = Keyed::<u64>::builder(policy.clone());
        let models = if has_parent {
            builder = builder.parent(new_bucket(9, 15));
            let model_parent = new_bucket(9, 15);
            [(); 4].map(|()| model_parent.child(policy.clone()))
        } else {
            [(); 4].map(|()| Limiter::new(policy.clone()))
        };
        let keyed = builder.build().unwrap();
        for _ in 0..300 {
            advance(ms(rng.u64(..3_000) >> rng.u32(..8))).await;
            let key = rng.u64(..4);
            let tokens = rng.u64(..22) >> rng.u32(..4);
            let model = &models[key as usize];
            let handle = (rng.u8(..10) == 0).then(|| keyed.limiter(&key));
            assert_eq!(keyed.available(&key), model.available(), "seed {seed}");
            let result = match handle {
                Some(handle) => handle.try_acquire(tokens),
                None => keyed.try_acquire(&key, tokens),
            };
            assert_eq!(result, model.try_acquire(tokens), "seed {seed}");
        }
        let keyed_stats = keyed.stats().total;
        let model_stats = models.each_ref().map(Limiter::stats);
        assert_eq!(keyed_stats.granted, model_stats.iter().map(|stats| stats.granted).sum::<u64>());
        assert_eq!(keyed_stats.refusals(), model_stats.iter().map(|stats| stats.refusals()).sum::<u64>());
    }
}

#[tokio::test(start_paused = true)]
async fn key_count_stabilizes_under_churn_and_falls_after_flood() {
    let keyed = Keyed::new(bucket_policy(10, 10));
    for key in 0..1_000_000u64 {
        keyed.try_acquire(&key, 1).unwrap();
        assert!(keyed.len() <= 1_200);
        if key % 10 == 9 {
            advance(ms(10)).await;
        }
    }
    for key in 0..300_000 {
        keyed.try_acquire(&key, 1).unwrap();
    }
    sleep(secs(2)).await;
    keyed.available(&0);
    assert!(keyed.len() > 290_000, "the sweep is not incremental: one call left {} keys", keyed.len());
    sweep_all_shards(&keyed);
    assert!(keyed.is_empty());
}

#[tokio::test(start_paused = true)]
async fn key_is_retained_while_it_has_handle_child_debt_or_pause() {
    for parent in [None, Some(Limiter::new(Policy::unlimited()))] {
        let mut builder = Keyed::builder(bucket_policy(1, 1));
        if let Some(parent) = parent {
            builder = builder.parent(parent);
        }
        let keyed = builder.build().unwrap();
        let handle = keyed.limiter(&1);
        let child = keyed.limiter(&2).child(Policy::unlimited());
        keyed.limiter(&3).charge(100);
        keyed.limiter(&4).pause_for(secs(100));
        keyed.acquire(&5, 3).await;
        sleep(secs(10)).await;
        sweep_all_shards(&keyed);
        assert_eq!(keyed.len(), 4);
        handle.try_acquire(1).unwrap();
        child.try_acquire(1).unwrap();
        assert_eq!([1, 2, 3, 4, 5].map(|key| keyed.available(&key)), [0, 0, 0, 0, 1]);
        drop(handle);
        drop(child);
        sleep(secs(100)).await;
        sweep_all_shards(&keyed);
        assert_eq!((keyed.len(), keyed.stats().total.granted), (0, 105));
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_on_one_key_does_not_block_other_keys() {
    let keyed = Keyed::<String>::new(bucket_policy(1, 1));
    let wait_durations = tokio::join!(
        measure_duration(keyed.acquire("a", 1)),
        measure_duration(keyed.acquire("a", 1)),
        measure_duration(keyed.acquire("b", 1)),
        measure_duration(keyed.acquire("a", 2))
    );
    assert_eq!(wait_durations, (secs(0), secs(1), secs(0), secs(3)));
    assert_eq!(keyed.acquire_within("a", 1, ms(999)).await.unwrap_err().kind(), DeniedKind::TimedOut);
    assert_eq!(keyed.acquire_within("b", 1, secs(0)).await, Ok(()));
    assert_eq!((keyed.stats().total.refusals(), keyed.stats().total.waited), (1, secs(4)));
}

#[tokio::test(start_paused = true)]
async fn backlogged_keys_share_parent_equally_regardless_of_socket_count() {
    let keyed = Keyed::builder(bucket_policy(600_000, 10_000))
        .parent(new_drained_bucket(MB, 10_000))
        .build()
        .unwrap();
    let first_key_writer = spawn_writer(&keyed.limiter(&1), KIB);
    let second_key_writers: Vec<_> = (0..20).map(|_| spawn_writer(&keyed.limiter(&2), KIB)).collect();
    sleep(secs(5)).await;
    assert_fair_shares([(&first_key_writer, 1), (&Timeline::merge(&second_key_writers), 1)], 0.01);
}

#[tokio::test(start_paused = true)]
async fn reset_and_key_policy_apply_to_single_key() {
    let keyed = Keyed::new(bucket_policy(1, 2));
    assert_eq!((count_key_grants(&keyed, 1, 9), count_key_grants(&keyed, 2, 1)), (2, 1));
    keyed.reset(&1);
    assert_eq!(count_key_grants(&keyed, 1, 9), 2);
    let waiter = spawn_waiter(&keyed.limiter(&1), 2).await;
    keyed.reset(&1);
    assert_eq!(waiter.await.unwrap(), secs(0));

    keyed.set_key_policy(&2, bucket_policy(1, 50)).unwrap();
    keyed.set_key_policy(&3, bucket_policy(1, 50)).unwrap();
    assert_eq!((keyed.available(&2), keyed.available(&3)), (1, 50));
    keyed.set_policy(bucket_policy(1, 3)).unwrap();
    sleep(secs(100)).await;
    sweep_all_shards(&keyed);
    assert_eq!(([1, 2].map(|key| keyed.available(&key)), keyed.len()), ([3, 50], 2));
    keyed.clear_key_policy(&2);
    assert_eq!(count_key_grants(&keyed, 2, 99), 3);
}

#[tokio::test(start_paused = true)]
async fn policy_change_applies_to_compact_materialized_and_absent_keys() {
    for old_policy in algorithm_policies(Rate::per_minute(10)) {
        for new_policy in algorithm_policies(Rate::per_minute(20)) {
            let keyed = Keyed::new(old_policy.clone());
            let model = Limiter::new(old_policy.clone());
            let handles = [keyed.limiter(&2), keyed.limiter(&3)];
            assert_eq!(
                [count_key_grants(&keyed, 1, 4), count_grants(&handles[0], 4)],
                [count_grants(&model, 4); 2]
            );
            keyed.set_policy(new_policy.clone()).unwrap();
            model.set_policy(new_policy.clone());
            let expected_balances =
                [model.available(), model.available(), new_policy.burst(), new_policy.burst()];
            assert_eq!(
                [1, 2, 3, 4].map(|key| keyed.available(&key)),
                expected_balances,
                "{old_policy} to {new_policy}"
            );
            assert_eq!((keyed.policy(), keyed.len()), (new_policy, 3));
        }
    }
    let keyed = Keyed::new(Policy::blocked());
    assert_eq!(keyed.try_acquire(&1, 1).unwrap_err().kind(), DeniedKind::Blocked);
    let waiter = spawn_waiter(&keyed.limiter(&1), 1).await;
    keyed.set_policy(Policy::unlimited()).unwrap();
    assert_eq!((waiter.await.unwrap(), count_key_grants(&keyed, 2, 100), keyed.len()), (secs(0), 100, 1));
}

#[tokio::test(start_paused = true)]
async fn settings_made_through_handle_persist_until_cleared() {
    let keyed = Keyed::builder(bucket_policy(1, 1)).parent(new_bucket(100, 100)).build().unwrap();
    let share = Share::default().weight(3);
    keyed.limiter(&1).set_policy(Policy::blocked());
    keyed.limiter(&2).set_policy(bucket_policy(1, 1));
    keyed.limiter(&3).set_share(share);
    keyed.set_policy(bucket_policy(1, 5)).unwrap();
    sleep(secs(10)).await;
    sweep_all_shards(&keyed);
    assert_eq!([1, 2, 3].map(|key| keyed.available(&key)), [0, 1, 5]);
    assert_eq!(keyed.limiter(&3).share(), Some(share));
    assert_eq!(
        [1, 3, 4].map(|key| keyed.key_policy(&key)),
        [Policy::blocked(), bucket_policy(1, 5), bucket_policy(1, 5)]
    );

    keyed.clear_key_policy(&1);
    keyed.clear_key_policy(&2);
    keyed.limiter(&3).set_share(Share::default());
    sleep(secs(10)).await;
    sweep_all_shards(&keyed);
    assert_eq!(([1, 2, 3].map(|key| keyed.available(&key)), keyed.len()), ([5; 3], 0));
}

#[tokio::test(start_paused = true)]
async fn acquire_dropped_while_yielding_is_refunded_with_exact_stats() {
    for has_handle in [false, true] {
        let parent = new_bucket(0, 1_000);
        let keyed = Keyed::builder(bucket_policy(0, 1_000)).parent(parent.clone()).build().unwrap();
        let mut completed_count = 0;
        let handle = loop {
            let mut acquire = std::pin::pin!(keyed.acquire(&1, 1));
            if futures_util::poll!(&mut acquire).is_pending() {
                break has_handle.then(|| keyed.limiter(&1));
            }
            completed_count += 1;
        };
        assert_eq!([keyed.stats().total.granted, parent.stats().granted], [completed_count; 2]);
        assert_eq!([keyed.available(&1), parent.available()], [1_000 - completed_count; 2]);
        assert_eq!(handle.unwrap_or_else(|| keyed.limiter(&1)).stats().granted, 0);
        tokio::task::yield_now().await;
    }
}

#[tokio::test(start_paused = true)]
async fn key_operations_match_limiter_across_compaction_and_materialization() {
    for seed in seed_range(120) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let policy =
            algorithm_policies(Rate::new(rng.u64(1..20), ms(rng.u64(1..3_000))))[seed as usize % 6].clone();
        let keyed = Keyed::<u64>::builder(policy.clone()).max_keys(9).build().unwrap();
        let model = Limiter::new(policy);
        for step in 0..200 {
            advance(ms(rng.u64(..4_000) >> rng.u32(..8))).await;
            let tokens = rng.u64(..22) >> rng.u32(..4);
            let context = format!("seed {seed}, step {step}");
            match rng.u8(..6) {
                0 => assert_eq!(keyed.charge(&1, tokens), model.charge(tokens), "{context}"),
                1 => {
                    keyed.pause_for(&1, ms(tokens * 100));
                    model.pause_for(ms(tokens * 100));
                }
                2 => assert_eq!(keyed.try_acquire(&1, tokens), model.try_acquire(tokens), "{context}"),
                3 => {
                    let (actual, expected) =
                        tokio::join!(measure_duration(keyed.ready(&1)), measure_duration(model.ready()));
                    assert_eq!(actual, expected, "{context}");
                }
                4 => {
                    let (actual, expected) = tokio::join!(
                        measure_duration(keyed.acquire(&1, tokens)),
                        measure_duration(model.acquire(tokens))
                    );
                    assert_eq!(actual, expected, "{context}");
                }
                _ => {
                    let grants = [keyed.reserve(&1, ..=tokens).await, model.reserve(..=tokens).await];
                    assert_eq!(grants[0].amount(), grants[1].amount(), "{context}");
                    advance(ms(rng.u64(..2_000))).await;
                    for grant in grants {
                        grant.settle(tokens / 2);
                    }
                }
            }
            assert_eq!(keyed.available(&1), model.available(), "{context}");
        }
        assert_eq!(keyed.stats().total.granted, model.stats().granted, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn keyed_bucket_is_exact_for_large_parameters_and_long_durations() {
    let build_policy = |amount| Policy::token_bucket(Rate::per_second(amount), 600 * amount);
    for policy in [
        build_policy(7),
        build_policy(10_000_019),
        build_policy(1_000_000_007),
        Policy::token_bucket(Rate::per_hour(1), 1 << 40),
    ] {
        let keyed = Keyed::<u64>::new(policy.clone());
        let model = Limiter::new(policy.clone());
        let mut rng = fastrand::Rng::with_seed(0);
        for _ in 0..2_000 {
            advance(ms(rng.u64(..2_000_000) >> rng.u32(..12))).await;
            let tokens = rng.u64(..policy.burst()) >> rng.u32(..4);
            match rng.u8(..20) {
                0 => assert_eq!(keyed.charge(&1, tokens * 5), model.charge(tokens * 5), "{policy}"),
                _ => assert_eq!(keyed.try_acquire(&1, tokens), model.try_acquire(tokens), "{policy}"),
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn keys_share_parent_by_key_weight() {
    let keyed = Keyed::builder(Policy::unlimited()).parent(new_drained_bucket(MB, 10_000)).build().unwrap();
    keyed.set_key_share(&1, Share::default().weight(3));
    sleep(secs(10)).await;
    sweep_all_shards(&keyed);
    let writers = [1, 2].map(|key| spawn_writer(&keyed.limiter(&key), KIB));
    sleep(secs(5)).await;
    assert_fair_shares([(&writers[0], 3), (&writers[1], 1)], 0.01);
    assert_eq!(
        [1, 9].map(|key| keyed.key_share(&key)),
        [Some(Share::default().weight(3)), Some(Share::default())]
    );

    let parentless = Keyed::new(bucket_policy(1, 1));
    parentless.set_key_share(&1, Share::default().weight(3));
    assert_eq!((parentless.key_share(&1), parentless.len()), (None, 0));
}

/// A waker that locks every shard from another thread, and panics if that takes over 20 s.
struct ShardLockingWaker {
    keyed: Keyed<u64>,
    wake_count: AtomicUsize,
}

impl Wake for ShardLockingWaker {
    fn wake(self: Arc<Self>) {
        let (sender, receiver) = std::sync::mpsc::channel();
        let keyed = self.keyed.clone();
        std::thread::spawn(move || sender.send(keyed.stats()).ok());
        receiver.recv_timeout(secs(20)).expect("the waker was called while a shard was locked");
        self.wake_count.fetch_add(1, Relaxed);
    }
}

#[tokio::test(start_paused = true)]
async fn wakers_run_after_shard_unlock() {
    let operations: [fn(&Keyed<u64>); 8] = [
        |keyed| keyed.reset(&1),
        |keyed| keyed.set_policy(Policy::unlimited()).unwrap(),
        |keyed| keyed.set_key_policy(&1, Policy::unlimited()).unwrap(),
        |keyed| keyed.clear_key_policy(&1),
        |keyed| _ = keyed.try_acquire(&2, 1),
        |keyed| _ = keyed.available(&2),
        |keyed| _ = keyed.limiter(&2),
        |keyed| _ = keyed.stats(),
    ];
    for operation in operations {
        let keyed =
            Keyed::builder(bucket_policy(1, 1)).parent(new_drained_bucket(10_000, 1)).build().unwrap();
        let locking_waker =
            Arc::new(ShardLockingWaker { keyed: keyed.clone(), wake_count: AtomicUsize::new(0) });
        let waker = Waker::from(Arc::clone(&locking_waker));
        let handle = keyed.limiter(&1);
        let mut acquires = [Box::pin(handle.acquire(1)), Box::pin(handle.acquire(1))];
        for acquire in &mut acquires {
            assert!(acquire.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        }
        tokio::task::yield_now().await;
        // After 500 µs the parent has accrued the token, but its timer has not fired.
        advance(Duration::from_micros(500)).await;
        assert_eq!(locking_waker.wake_count.load(Relaxed), 0);
        operation(&keyed);
        assert!(locking_waker.wake_count.load(Relaxed) > 0);
    }
}

#[test]
fn policy_with_initial_balance_is_rejected() {
    let keyed = Keyed::<u64>::new(bucket_policy(1, 1));
    let policy_with_initial = bucket_policy(1, 1).initial(0);
    assert!(catch_panic_message(|| Keyed::<u64>::new(policy_with_initial.clone())).contains("starts full"));
    assert!(Keyed::<u64>::builder(policy_with_initial.clone()).build().is_err());
    assert!(keyed.set_policy(policy_with_initial.clone()).is_err());
    assert!(keyed.set_key_policy(&1, policy_with_initial).is_err());
    assert_eq!(keyed.policy(), bucket_policy(1, 1));
}

#[test]
fn panic_in_key_clone_leaves_other_keys_usable() {
    #[derive(PartialEq, Eq, Hash)]
    struct PanickingKey(u32);

    impl Clone for PanickingKey {
        fn clone(&self) -> Self {
            assert!(self.0 > 0, "a bad key");
            Self(self.0)
        }
    }

    let keyed = Keyed::new(bucket_policy(0, 1));
    assert_eq!(catch_panic_message(|| keyed.try_acquire(&PanickingKey(0), 1)), "a bad key");
    assert!((1..2_000).all(|key| keyed.try_acquire(&PanickingKey(key), 1).is_ok()));
}
