//! Exact limits, whose balance is stored in Redis.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_shaper::{DeniedKind, Policy, Rate};

use super::{connect_store, count_grants, new_exact_limiter};
use test_support::paused::{algorithm_policies, assert_loop_yields, ms, secs};
use test_support::redis_server::{Server, wait_until};

/// Asserts that `grant_count` is at least `burst`, and at most `burst` plus `rate` per second since `start`.
#[track_caller]
fn assert_grant_count(grant_count: usize, burst: usize, rate: f64, start: Instant) {
    let max_count = burst + (rate * start.elapsed().as_secs_f64()) as usize;
    assert!(
        (burst..=max_count).contains(&grant_count),
        "granted {grant_count}, expected {burst} to {max_count}"
    );
}

/// Decisions use only the server's clock, so two instances whose clocks differ by 10 s share one limit.
#[tokio::test]
async fn instances_with_clock_skew_share_one_limit() {
    let server = Server::start(&[]).await;
    let start = Instant::now();
    let first_grant_count =
        count_grants(&new_exact_limiter(&connect_store(&server).await, "a", "2/s,burst=4"), 3).await;
    tokio::time::pause();
    tokio::time::advance(secs(10)).await;
    tokio::time::resume();
    assert_grant_count(
        first_grant_count
            + count_grants(&new_exact_limiter(&connect_store(&server).await, "a", "2/s,burst=4"), 8).await,
        4,
        2.0,
        start,
    );
}

#[tokio::test]
async fn sub_second_ttl_does_not_round_to_zero() {
    let server = Server::start(&[]).await;
    let start = Instant::now();
    let store = connect_store(&server).await;
    let mut grant_count = 0;
    for _ in 0..10 {
        grant_count += count_grants(&new_exact_limiter(&store, "a", "3/s,burst=1"), 1).await;
    }
    assert_grant_count(grant_count, 1, 3.0, start);
}

#[tokio::test]
async fn script_is_reloaded_after_script_flush() {
    let server = Server::start(&[]).await;
    let limiter = new_exact_limiter(&connect_store(&server).await, "a", "1/min,burst=5");
    limiter.try_acquire(3).await.unwrap();
    server.run::<()>("SCRIPT FLUSH").await;
    assert_eq!(count_grants(&limiter, 3).await, 2);
    assert_eq!(limiter.stats().refusals_of(DeniedKind::Unavailable), 0);
}

#[tokio::test]
async fn concurrent_calls_are_exact_and_batched_and_denials_are_cached() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for (index, policy) in algorithm_policies(Rate::new(100, secs(86_400 * 3_650))).into_iter().enumerate() {
        let limiter = store.limiter(&index.to_string(), policy.clone()).unwrap();
        let initial_call_count = store.stats().calls;
        let results = join_all((0..1_000).map(|_| limiter.try_acquire(1))).await;
        assert_eq!(results.iter().filter(|result| result.is_ok()).count() as u64, policy.burst(), "{policy}");
        let call_count = store.stats().calls;
        assert!(call_count - initial_call_count < 50, "{} calls", call_count - initial_call_count);
        assert_eq!(count_grants(&limiter, 1_000).await, 0);
        assert!(limiter.try_acquire(policy.burst()).await.unwrap_err().retry_after() > Some(secs(3_600)));
        assert_eq!(limiter.try_acquire(101).await.unwrap_err().kind(), DeniedKind::TooLarge);
        assert_eq!(store.stats().calls, call_count);

        limiter.set_policy(algorithm_policies(Rate::new(107, secs(86_400 * 3_650)))[0].clone()).unwrap();
        assert_eq!(count_grants(&limiter, 200).await as u64, 107 - policy.burst(), "{policy}");
    }
}

#[tokio::test]
async fn extreme_rates_keep_precision() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for (policy, cost) in
        [("0.5/s,burst=1000", 1_000), ("1000000007/s,burst=2000000014000", 2_000_000_014_000)]
    {
        let limiter = new_exact_limiter(&store, policy, policy);
        let start = Instant::now();
        limiter.try_acquire(cost).await.unwrap();
        let retry_after = limiter.try_acquire(cost).await.unwrap_err().retry_after().unwrap();
        assert!((secs(2_000) - start.elapsed()..=secs(2_000)).contains(&retry_after), "{retry_after:?}");
    }
    for (policy, expected_text) in
        [("1/s,initial=1", "initial"), ("1/1500ns", "microseconds"), ("1/99999days", "35 years")]
    {
        assert!(store.limiter("a", policy.parse().unwrap()).unwrap_err().to_string().contains(expected_text));
    }
}

#[tokio::test]
async fn sliding_log_counts_grants_with_same_timestamp() {
    let server = Server::start(&[]).await;
    let codes =
        connect_store(&server).await.keyed("codes", Policy::sliding_log(Rate::per_minute(5))).unwrap();
    // Alternating the keys prevents calls on one key from being merged within one script invocation.
    let results = join_all((0..40).map(|index| codes.try_acquire(["ada", "grace"][index % 2], 1))).await;
    assert_eq!(results.iter().step_by(2).filter(|result| result.is_ok()).count(), 5);
}

#[tokio::test]
async fn redis_key_expires_when_balance_is_full() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for policy in algorithm_policies(Rate::new(5, ms(500))) {
        store.keyed(&policy.to_string(), policy).unwrap().try_acquire("ada", 1).await.unwrap();
    }
    assert!(server.run::<u64>("DBSIZE").await > 0);
    wait_until("all keys have expired", async || server.run::<Vec<Vec<u8>>>("KEYS *").await.is_empty()).await;
}

#[tokio::test]
async fn names_and_keys_do_not_collide_and_long_keys_are_hashed() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let long_text = "x".repeat(1_000_000);
    let texts =
        ["", "a", "a:k:b", "b", "a}:a", "{a}", "a:s", "%61", "a/00", "\0\r\n", &long_text, &long_text[1..]];
    for store in [store.clone(), store.group("a"), store.group("a}:a")] {
        for name in &texts[..10] {
            new_exact_limiter(&store, name, "1/day").try_acquire(1).await.unwrap();
            let keyed = store.keyed(name, "1/day".parse().unwrap()).unwrap();
            for key in texts {
                keyed.try_acquire(key, 1).await.unwrap();
            }
        }
    }
    let keys: Vec<Vec<u8>> = server.run("KEYS *").await;
    assert_eq!(keys.len(), 3 * 10 * 13);
    assert!(keys.iter().all(|key| key.len() < 100));
}

#[tokio::test]
async fn group_acquire_is_all_or_nothing() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let other_store = connect_store(&server).await;
    let group = store.group("api");
    let global_limiter = new_exact_limiter(&group, "all", "5/day");
    let per_user = group.keyed("each", "3/day,sliding-log".parse().unwrap()).unwrap();
    let mut outcomes = Vec::new();
    for user in ["ada", "ada", "ada", "ada", "bob", "bob", "bob"] {
        outcomes
            .push(group.try_acquire_all(&[(&global_limiter, 1), (&per_user.limiter(user), 1)]).await.is_ok());
    }
    assert_eq!(outcomes, [true, true, true, false, true, true, false]);
    assert_eq!(per_user.limiter("bob").available().await, Ok(1));
    let eve = per_user.limiter("eve");
    assert_eq!(
        group.try_acquire_all(&[(&eve, 2), (&eve, 2)]).await.unwrap_err().kind(),
        DeniedKind::TooLarge
    );
    assert_eq!(new_exact_limiter(&other_store.group("api"), "all", "5/day").available().await, Ok(0));
    assert!(
        tokio::spawn(async move { store.try_acquire_all(&[(&global_limiter, 1)]).await })
            .await
            .unwrap_err()
            .is_panic()
    );
}

#[tokio::test]
async fn exact_limiter_supports_acquire_reserve_charge_pause_and_reset() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let start = Instant::now();
    let limiter = new_exact_limiter(&store, "waits", "100/s,burst=10");
    join_all([5, 5, 5, 35].map(|tokens| limiter.acquire(tokens))).await.into_iter().for_each(Result::unwrap);
    assert!(start.elapsed() >= ms(400));
    assert!(store.stats().calls < 100);
    assert_eq!(limiter.stats().granted, 50);
    assert_eq!(limiter.stats().waiters, 0);

    let limiter = new_exact_limiter(&store, "slow", "10/day");
    let grant = limiter.reserve(1..=500).await.unwrap();
    assert_eq!(grant.amount(), 10);
    assert_eq!(limiter.reserve(..5).await.unwrap().amount(), 0);
    grant.settle(4).await.unwrap();
    assert_eq!(limiter.available().await, Ok(6));
    assert!(limiter.charge(16).await.unwrap() > secs(86_000));
    assert_eq!(limiter.acquire_within(1, secs(60)).await.unwrap_err().kind(), DeniedKind::TimedOut);
    let reset = async {
        sleep(ms(100)).await;
        limiter.reset().await
    };
    assert_eq!(tokio::join!(limiter.ready(), reset), (Ok(()), Ok(())));

    limiter.pause_for(secs(600)).await.unwrap();
    let denied =
        new_exact_limiter(&connect_store(&server).await, "slow", "10/day").try_acquire(1).await.unwrap_err();
    assert!(denied.kind() == DeniedKind::Paused);
    assert!(denied.retry_after() > Some(secs(500)));
    assert_eq!(
        new_exact_limiter(&store, "shut", "blocked").try_acquire(1).await.unwrap_err().kind(),
        DeniedKind::Blocked
    );
    assert_eq!(new_exact_limiter(&store, "open", "unlimited").acquire(u64::MAX).await, Ok(()));
}

#[tokio::test]
async fn conflicting_policies_preserve_state_and_stay_within_larger_limit() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let period = secs(86_400 * 3_650);
    for small_policy in algorithm_policies(Rate::new(4, period)) {
        for large_policy in
            algorithm_policies(Rate::new(10, period)).into_iter().filter(|policy| policy.burst() == 10)
        {
            let name = format!("{small_policy} {large_policy}");
            let mut grant_count = 0;
            for policy in [&small_policy, &large_policy].repeat(12) {
                grant_count += count_grants(&store.limiter(&name, policy.clone()).unwrap(), 1).await;
            }
            assert_eq!(grant_count, 10, "{name}");
        }
    }

    // The smaller policy refills within 10 ms, which must not expire the state of the larger policy.
    new_exact_limiter(&store, "mixed", "1/day,burst=50").try_acquire(50).await.unwrap();
    new_exact_limiter(&store, "mixed", "100/s,burst=1").acquire(1).await.unwrap();
    sleep(ms(100)).await;
    assert_eq!(new_exact_limiter(&store, "mixed", "1/day,burst=50").available().await, Ok(0));
}

#[tokio::test]
async fn stored_format_1_is_parsed_and_newer_format_is_not_modified() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    // Format version 1: a bucket with a rate of zero and 3 of 9 tokens left, whose timestamp is ahead of the
    // server's clock.
    let stored = "{1,4e15,0,0,{'b/9/1/0',2^60,2^60,6,0,4e15,3,0,4e15}}";
    server
        .run::<()>(&format!(
            "EVAL redis.call('SET',KEYS[1],cmsgpack.pack({stored})) 1 shaper:{{n=old}}:old:s"
        ))
        .await;
    assert_eq!(count_grants(&new_exact_limiter(&store, "old", "0/s,burst=9"), 9).await, 3);

    server.run::<()>("EVAL redis.call('SET',KEYS[1],cmsgpack.pack({2})) 1 shaper:{n=new}:new:s").await;
    let new = new_exact_limiter(&store, "new", "5/s");
    let other = new_exact_limiter(&store, "other", "5/s");
    let (new_result, other_result) = tokio::join!(new.try_acquire(1), other.try_acquire(1));
    assert_eq!(new_result.unwrap_err().kind(), DeniedKind::Unavailable);
    assert_eq!(other_result, Ok(()));
    assert_eq!(server.run::<Vec<u8>>("GET shaper:{n=new}:new:s").await, [0x91, 2]);
}

#[tokio::test]
async fn client_key_is_stored_only_as_hash() {
    let server = Server::start(&[]).await;
    let keyed = connect_store(&server).await.keyed("api", "5/day".parse().unwrap()).unwrap();
    keyed.try_acquire("abc", 1).await.unwrap();
    assert_eq!(
        server.run::<Vec<String>>("KEYS *").await,
        ["shaper:{n=api/10}:api:k:ca07599306e80d7c17cbc343ad962ffb"]
    );
}

#[tokio::test]
async fn batched_calls_on_same_key_observe_earlier_debits() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for policy in ["10/day", "10/day,sliding-log"] {
        let keyed = store.keyed(policy, policy.parse().unwrap()).unwrap();
        let results = join_all((0..200u64).map(|index| keyed.try_acquire(index % 3, 1))).await;
        assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 30);
    }
}

#[tokio::test]
async fn wait_queue_drains_in_batches_and_infeasible_wait_consumes_no_tokens() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let limiter = new_exact_limiter(&store, "a", "2000/day");
    assert_eq!(limiter.acquire_within(9_000, secs(60)).await.unwrap_err().kind(), DeniedKind::TimedOut);
    limiter.try_acquire(2_000).await.unwrap();
    let reset = async {
        wait_until("1000 calls are queued", async || limiter.stats().waiters == 1_000).await;
        limiter.reset().await.unwrap();
    };
    let (results, ()) = tokio::join!(join_all((0..1_000).map(|_| limiter.acquire(2))), reset);
    assert!(results.iter().all(Result::is_ok), "{:?}", store.stats());
    assert!(store.stats().calls < 200, "{:?}", store.stats());
}

#[tokio::test]
async fn loop_of_locally_decided_calls_yields_to_other_tasks() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await.group("g");
    let exhausted = new_exact_limiter(&store, "a", "1/day");
    let unlimited = new_exact_limiter(&store, "b", "unlimited");
    exhausted.try_acquire(1).await.unwrap();
    assert_loop_yields(async || exhausted.try_acquire(1).await.unwrap_err()).await;
    assert_loop_yields(async || exhausted.acquire_within(9, secs(1)).await.unwrap_err()).await;
    assert_loop_yields(async || store.try_acquire_all(&[(&exhausted, 1)]).await.unwrap_err()).await;
    assert_loop_yields(async || unlimited.try_acquire(1).await.unwrap()).await;
}

#[tokio::test]
async fn exact_keyed_supports_every_limiter_operation() {
    let server = Server::start(&[]).await;
    let keyed = connect_store(&server).await.keyed("words", "10/h".parse().unwrap()).unwrap();
    keyed.reserve("ada", 5..=8).await.unwrap().settle(3).await.unwrap();
    keyed.acquire_within("ada", 2, secs(1)).await.unwrap();
    keyed.ready("ada").await.unwrap();
    assert_eq!([keyed.available("ada").await, keyed.available("bob").await], [Ok(5), Ok(10)]);
    assert!((secs(3_500)..=secs(3_600)).contains(&keyed.charge("ada", 15).await.unwrap()));
    assert_eq!(keyed.acquire_within("ada", 1, secs(1)).await.unwrap_err().kind(), DeniedKind::TimedOut);

    keyed.reset("ada").await.unwrap();
    keyed.pause_for("bob", secs(600)).await.unwrap();
    assert_eq!([keyed.available("ada").await, keyed.available("bob").await], [Ok(10), Ok(0)]);
    keyed.limiter("ada").set_policy(Policy::blocked()).unwrap();
    assert_eq!([keyed.key_policy("ada"), keyed.key_policy("bob")], [Policy::blocked(), keyed.policy()]);
}

#[tokio::test]
async fn small_request_behind_almost_satisfied_large_request_is_granted() {
    let server = Server::start(&[]).await;
    let limiter = new_exact_limiter(&connect_store(&server).await, "a", "100/s,burst=10000");
    limiter.try_acquire(200).await.unwrap();
    let acquire_after = async |waiter_count, tokens| {
        wait_until("the earlier calls are queued", async || limiter.stats().waiters == waiter_count).await;
        limiter.acquire_within(tokens, secs(20)).await
    };
    assert_eq!(
        tokio::join!(acquire_after(0, 10_000), acquire_after(1, 1), acquire_after(2, 1)),
        (Ok(()), Ok(()), Ok(()))
    );
}

#[tokio::test]
async fn overestimated_grants_settled_late_get_full_rate_of_bucket() {
    let server = Server::start(&[]).await;
    let limiter = new_exact_limiter(&connect_store(&server).await, "words", "1000/s,burst=4000");
    limiter.try_acquire(4_000).await.unwrap();
    let started_at = Instant::now();
    sleep(ms(400)).await;
    // More tokens accrue during each call than its estimate.
    let run_calls = async |worker_index: u64| {
        sleep(ms(worker_index * 20)).await;
        for _ in 0..4 {
            let grant = limiter.reserve(80..=80).await.unwrap();
            sleep(ms(100)).await;
            grant.settle(10).await.unwrap();
        }
    };
    join_all((0..4).map(run_calls)).await;
    let expected_balance = (started_at.elapsed().as_millis() as u64 - 16 * 10).min(3_000);
    let balance = limiter.available().await.unwrap();
    assert!(balance >= expected_balance, "expected at least {expected_balance}, got {balance}");
}
