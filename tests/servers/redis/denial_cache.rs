//! A cached denial protects Redis from a flood, and outlives a change by another instance for one second at most.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_shaper::redis::ExactLimiter;

use super::{connect_store, new_exact_limiter};
use test_support::paused::{ms, secs};
use test_support::redis_server::Server;

/// Returns the same limit on two instances.
async fn connect_two_instances(server: &Server, name: &str) -> [ExactLimiter; 2] {
    [connect_store(server).await, connect_store(server).await]
        .map(|store| new_exact_limiter(&store, name, "100000/month"))
}

#[tokio::test]
async fn denied_instance_passes_1_s_after_settle_or_reset_by_other_instance() {
    let server = Server::start(&[]).await;
    let checks = ["settle", "reset"].map(async |operation| {
        let [first, second] = connect_two_instances(&server, operation).await;
        let grant = first.reserve(100_000..=100_000).await.unwrap();
        assert!(second.try_acquire(1_000).await.unwrap_err().retry_after() > Some(secs(3_600)));
        if operation == "settle" { grant.settle(10).await } else { first.reset().await }.unwrap();
        sleep(secs(1)).await;
        assert_eq!(join_all((0..10).map(|_| second.try_acquire(1_000))).await, [Ok(()); 10], "{operation}");
    });
    join_all(checks).await;
}

#[tokio::test]
async fn waiter_is_granted_1_s_after_reset_by_other_instance() {
    let server = Server::start(&[]).await;
    let [first, second] = connect_two_instances(&server, "a").await;
    first.try_acquire(100_000).await.unwrap();
    second.try_acquire(1_000).await.unwrap_err();
    first.reset().await.unwrap();
    // The waiter starts with a cached denial that is about to expire.
    sleep(ms(800)).await;
    assert_eq!(timeout(ms(800), second.acquire(1_000)).await, Ok(Ok(())));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn flood_of_denied_calls_costs_one_call_per_second() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await.group("g");
    let single = new_exact_limiter(&store, "single", "1/day");
    let grouped = new_exact_limiter(&store, "grouped", "1/day");
    let start = Instant::now();
    single.try_acquire(1).await.unwrap();
    grouped.try_acquire(1).await.unwrap();
    let floods = (0..200).map(|index| {
        let (store, single, grouped) = (store.clone(), single.clone(), grouped.clone());
        tokio::spawn(async move {
            while start.elapsed() < ms(2_500) {
                let result = if index % 2 == 0 {
                    single.try_acquire(1).await
                } else {
                    store.try_acquire_all(&[(&grouped, 1)]).await
                };
                assert!(result.unwrap_err().retry_after() > Some(secs(3_600)));
                sleep(ms(index % 5)).await;
            }
        })
    });
    join_all(floods).await.into_iter().for_each(Result::unwrap);
    let call_count = store.stats().calls;
    // A caller that is preempted just as a denial becomes stale may make a call of its own.
    assert!((4..=2 * (2 + start.elapsed().as_secs())).contains(&call_count), "{call_count} calls");
}
