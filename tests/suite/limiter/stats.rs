//! The counters that `Limiter::stats` reports.

use std::time::Duration;

use tokio::io::AsyncReadExt;
use tokio::time::sleep;
use tokio_shaper::test::Mock;
use tokio_shaper::{DeniedKind, Limiter, Throttled};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn stats_count_grants_denials_waits_and_exhaustions() {
    let limiter = new_bucket(10, 10);
    assert_eq!(count_grants(&limiter, 13), 10);
    limiter.try_acquire(50).unwrap_err();
    let waiters = [spawn_waiter(&limiter, 5).await, spawn_waiter(&limiter, 5).await];
    limiter.try_acquire(2).unwrap_err();
    assert_eq!(limiter.stats().waiters, 2);
    for waiter in waiters {
        waiter.await.unwrap();
    }

    let stats = limiter.stats();
    assert_eq!((stats.granted, stats.refused, stats.refusals(), stats.ran_dry), (20, 55, 5, 1));
    let kinds = [DeniedKind::Exhausted, DeniedKind::TooLarge, DeniedKind::Queued, DeniedKind::Paused];
    assert_eq!(kinds.map(|kind| stats.refusals_of(kind)), [3, 1, 1, 0]);
    assert_eq!((stats.waited, stats.waiters), (ms(1_500), 0));

    sleep(secs(1)).await;
    limiter.acquire(10).await;
    limiter.acquire(10).await;
    assert_eq!(limiter.stats().ran_dry, 2);
}

#[tokio::test(start_paused = true)]
async fn slow_source_does_not_count_as_wait_time() {
    let limiter = Limiter::new("1MB/s".parse().unwrap());
    let source = Mock::new().at_most(100).delay(secs(1)).end_after(6_000);
    Throttled::new(source).limit_reads(limiter.clone()).read_to_end(&mut Vec::new()).await.unwrap();
    let stats = limiter.stats();
    assert_eq!((stats.waited, stats.ran_dry, stats.granted), (Duration::ZERO, 0, 6_000));
}
