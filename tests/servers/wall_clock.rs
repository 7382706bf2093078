//! Calendar quotas on the real wall clock, which a paused clock does not poll and which Redis always uses.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use tokio_shaper::Limiter;
use tokio_shaper::redis::Store;

use test_support::redis_server::Server;

#[derive(Default)]
struct WakeCounter(AtomicUsize);

impl Wake for WakeCounter {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, Relaxed);
    }
}

#[tokio::test]
async fn waiter_on_calendar_quota_is_not_woken_to_poll_wall_clock() {
    let limiter = Limiter::new("1/month,zone=UTC".parse().unwrap());
    // The debt outlasts the current month.
    limiter.charge(3);
    let wake_counter = Arc::new(WakeCounter::default());
    let waker = Waker::from(wake_counter.clone());
    let mut acquire = pin!(limiter.acquire(1));
    for _ in 0..3 {
        assert!(acquire.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        tokio::time::sleep(Duration::from_millis(1_200)).await;
    }
    // The timer's first poll has no earlier offset to compare with, so it reports a step.
    assert_eq!(wake_counter.0.load(Relaxed), 1);
}

#[tokio::test]
async fn monthly_quota_on_redis_resets_on_billing_day() {
    let server = Server::start(&[]).await;
    let store = Store::server(&server.url()).deadline(Duration::from_secs(30)).connect().await.unwrap();
    for (day, zone) in [(1, "UTC"), (17, "UTC"), (17, "America/Argentina/Buenos_Aires"), (31, "Asia/Tokyo")] {
        let policy = format!("10/month,day={day},zone={zone}").parse().unwrap();
        let limiter = store.limiter(&format!("{zone}-{day}"), policy).unwrap();
        limiter.try_acquire(10).await.unwrap();
        let retry_after = limiter.try_acquire(1).await.unwrap_err().retry_after().unwrap();

        // The margin covers the round trip, so that the result is shortly after the reset.
        let reset = (jiff::Timestamp::now() + retry_after + Duration::from_secs(60)).in_tz(zone).unwrap();
        assert_eq!((reset.day(), reset.hour()), (reset.days_in_month().min(day), 0), "{zone}");
        assert!(retry_after <= Duration::from_secs(31 * 86_400), "{retry_after:?}");
    }
}
