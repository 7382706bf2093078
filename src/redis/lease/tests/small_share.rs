//! Requests that fit the limit's burst, but not this instance's current share of it.

use std::time::Duration;

use tokio::time::timeout;

use crate::policy::{LeaseCap, Policy};
use crate::{DeniedKind, Limiter, acquire_all};

const IDLE_SHARE: LeaseCap = LeaseCap::Fraction { rate: 2_500, burst: 2_500 };

fn create_idle_limiter() -> Limiter {
    let limiter = Limiter::new("1000/s".parse().unwrap());
    limiter.set_lease(IDLE_SHARE, []);
    limiter
}

#[tokio::test(start_paused = true)]
async fn request_above_share_has_retry_time_unless_it_exceeds_configured_burst() {
    let root = create_idle_limiter();
    for limiter in [&root, &root.child(Policy::unlimited())] {
        let denied = limiter.try_acquire(10).unwrap_err();
        assert_eq!(
            (denied.kind(), denied.retry_after()),
            (DeniedKind::Exhausted, Some(Duration::from_secs(1)))
        );
        assert_eq!(limiter.try_acquire(1_001).unwrap_err().kind(), DeniedKind::TooLarge);
    }
    let small_child = root.child("5/s".parse().unwrap());
    assert_eq!(small_child.try_acquire(10).unwrap_err().kind(), DeniedKind::TooLarge);
}

#[tokio::test(start_paused = true)]
async fn multi_acquire_above_share_waits_and_stays_within_share() {
    let leased = create_idle_limiter();
    let other = Limiter::new("10/s".parse().unwrap());
    let start = tokio::time::Instant::now();
    for _ in 0..3 {
        other.charge(50);
        let costs = [(&leased, 10), (&other, 10)];
        timeout(Duration::from_secs(60), acquire_all(&costs)).await.unwrap().unwrap();
    }
    assert_eq!(leased.stats().granted, 30);
    assert!(start.elapsed().as_secs_f64() >= 28.0 / 2.5, "{:?}", start.elapsed());
}
