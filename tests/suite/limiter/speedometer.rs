//! `Speedometer`, which estimates the recent rate of a limiter.

use tokio::time::sleep;
use tokio_shaper::Policy;

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn speedometer_reports_last_window_regardless_of_query_interval() {
    let link = new_drained_bucket(MB, MB / 10);
    let children = [(); 2].map(|()| link.child(Policy::unlimited()));
    let [link_speedometer, child_speedometer] =
        [&link, &children[0]].map(|limiter| limiter.speedometer(secs(2)));
    let assert_rates = |expected_rates: [f64; 2]| {
        let rates = [link_speedometer.per_second(), child_speedometer.per_second()];
        for (rate, expected) in rates.into_iter().zip(expected_rates) {
            assert!((rate - expected).abs() <= 0.03 * expected, "expected {expected_rates:?}, got {rates:?}");
        }
    };
    assert_rates([0.0; 2]);
    for child in &children {
        spawn_writer(child, 8 * KIB);
    }
    sleep(secs(1)).await;
    assert_rates([1e6, 5e5]);
    sleep(secs(60)).await;
    children[0].set_policy(Policy::blocked());
    sleep(secs(1)).await;
    assert_rates([1e6, 2.5e5]);
    link.set_policy(Policy::blocked());
    sleep(secs(60)).await;
    assert_rates([0.0; 2]);
}

#[tokio::test(start_paused = true)]
async fn speedometer_excludes_refunded_tokens_and_stops_task_on_drop() {
    let limiter = new_bucket(1_000, 1_000);
    let runtime_metrics = tokio::runtime::Handle::current().metrics();
    let speedometer = limiter.speedometer(secs(1));
    let grant = limiter.reserve(900..=900).await;
    sleep(ms(500)).await;
    assert_eq!(speedometer.per_second(), 0.0);
    grant.settle(100);
    assert_eq!(speedometer.per_second(), 200.0);
    drop(speedometer);
    sleep(ms(100)).await;
    assert_eq!(runtime_metrics.num_alive_tasks(), 0);
}

#[test]
fn speedometer_works_without_runtime() {
    let limiter = new_bucket(1_000, 1_000);
    let speedometer = limiter.speedometer(ms(100));
    limiter.try_acquire(1_000).unwrap();
    std::thread::sleep(ms(500));
    assert_eq!(speedometer.per_second(), 0.0);
}
