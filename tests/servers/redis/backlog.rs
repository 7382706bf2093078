//! A burst of calls or a blocked runtime must not be treated as an outage.

use futures_util::future::join_all;
use tokio::task::JoinSet;
use tokio_shaper::DeniedKind;
use tokio_shaper::redis::Outage;

use super::faults::connect_with_timeout;
use super::{connect_store, new_exact_limiter};
use test_support::paused::ms;
use test_support::redis_server::{Server, wait_until};

#[tokio::test]
async fn burst_of_calls_is_granted_exactly_limit() {
    let server = Server::start(&[]).await;
    let store = connect_with_timeout(250, &server.url()).await.on_outage(Outage::Allow);
    let keyed = store.keyed("a", "1/day,sliding-log".parse().unwrap()).unwrap();
    let limiters = (0..100_000).map(|index| keyed.limiter(index % 10_000));
    let calls = JoinSet::from_iter(limiters.map(|limiter| async move { limiter.try_acquire(1).await }));
    let grant_count = calls.join_all().await.iter().flatten().count();
    assert_eq!(grant_count, 10_000);
    assert!(store.stats().healthy);
}

#[tokio::test]
async fn runtime_blocked_beyond_timeout_still_receives_replies() {
    let server = Server::start(&[]).await;
    let limiter = new_exact_limiter(
        &connect_with_timeout(250, &server.url()).await.on_outage(Outage::Allow),
        "a",
        "1/day",
    );
    for yield_count in 0..6 {
        let block_runtime = async {
            for _ in 0..yield_count {
                tokio::task::yield_now().await;
            }
            std::thread::sleep(ms(300));
        };
        let (available, ()) = tokio::join!(limiter.available(), block_runtime);
        assert_eq!(available, Ok(1));
    }
}

#[tokio::test]
async fn backlog_is_bounded_and_counted_and_waiting_calls_succeed() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await.on_outage(Outage::Allow);
    let limiter = new_exact_limiter(&store, "a", "1000000/day");
    server.send_signal("STOP");
    let acquire_when_overloaded = async {
        wait_until("over 1000 calls are denied as overloaded", async || store.stats().overloaded > 1_000)
            .await;
        assert_eq!(store.stats().backlog, 65_536);
        let resume_server = async {
            wait_until("the `acquire` call is queued", async || limiter.stats().waiters == 1).await;
            server.send_signal("CONT");
        };
        tokio::join!(limiter.acquire(1), resume_server).0
    };
    let (results, acquire_result) =
        tokio::join!(join_all((0..70_000).map(|_| limiter.try_acquire(1))), acquire_when_overloaded);
    let grant_count = results.iter().flatten().count() as u64;
    let denial_count = limiter.stats().refusals_of(DeniedKind::Overloaded);
    assert!(grant_count >= 65_536, "{grant_count} granted, {denial_count} denied");
    assert_eq!(grant_count + denial_count, 70_000, "{grant_count} granted, {denial_count} denied");
    assert!(acquire_result.is_ok(), "{grant_count} granted, {denial_count} denied");
    let stats = store.stats();
    assert!(stats.healthy, "{stats:?}");
    assert_eq!(stats.backlog, 0, "{stats:?}");
    assert!(stats.overloaded > denial_count, "{stats:?}");
}
