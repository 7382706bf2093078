//! The `Aimd` and `WarmUp` controllers.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::time::sleep;
use tokio_shaper::adaptive::{Aimd, Load, WarmUp};
use tokio_shaper::{Limiter, Policy, Rate};

use test_support::paused::*;

fn get_effective_rate(limiter: &Limiter) -> f64 {
    limiter.effective_policy().rate().unwrap().as_per_second()
}

#[test]
fn aimd_rate_stays_between_floor_and_ceiling() {
    let mut aimd = Aimd::new(Rate::per_second(30), Rate::per_second(100)).cut(0.5).step(Rate::per_second(40));
    let loads = [0.9, 0.9, f64::NAN, 0.8, 0.1].map(|cpu| Load::above(cpu, 0.8));
    assert_eq!(loads.map(|load| aimd.update(load).as_per_second()), [50.0, 30.0, 30.0, 70.0, 100.0]);
    assert!(catch_panic_message(|| Aimd::new(Rate::per_second(2), Rate::per_second(1))).contains("floor"));
    assert!(catch_panic_message(|| aimd.cut(20.0)).contains("between 0 and 1"));
}

#[tokio::test(start_paused = true)]
async fn aimd_converges_when_capacity_halves_and_recovers() {
    for policy in algorithm_policies(Rate::per_second(1_000)).into_iter().chain([Policy::unlimited()]) {
        let limiter = Limiter::new(Policy::unlimited()).child(policy);
        let capacity = Arc::new(AtomicU64::new(0));
        let signal = {
            let limiter = limiter.clone();
            let capacity = Arc::clone(&capacity);
            let mut previous_total = 0;
            move || {
                let granted_total = limiter.stats().granted;
                let granted_tokens = granted_total - previous_total;
                previous_total = granted_total;
                Load::above(granted_tokens, capacity.load(Relaxed))
            }
        };
        let aimd = Aimd::new(Rate::per_second(10), Rate::per_second(1_000));
        let controller = tokio::spawn(aimd.steer(limiter.clone(), secs(1), signal));
        let timeline = spawn_acquire_loops(&limiter, 1, 1);
        for (phase, capacity_per_second) in [800, 400, 800].into_iter().enumerate() {
            capacity.store(capacity_per_second, Relaxed);
            sleep(secs(80)).await;
            let end = secs(80 * (phase as u64 + 1));
            timeline.during(end - secs(20)..end).assert_rate(Rate::per_second(capacity_per_second), 0.15);
        }
        limiter.set_policy(Policy::blocked());
        controller.abort();
    }
}

#[test]
fn aimd_converges_to_capacity_far_below_ceiling() {
    for capacity in [5.0, 50.0, 500.0, 5_000.0, 50_000.0] {
        let mut aimd = Aimd::new(Rate::per_second(1), Rate::per_second(100_000));
        let mut rate = 1e5;
        for sample_index in 0..400 {
            rate = aimd.update(Load::above(rate, capacity)).as_per_second();
            assert!(sample_index < 100 || (rate / capacity - 1.0).abs() < 0.15, "{rate} for {capacity}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn lowest_of_policy_and_two_rate_caps_applies() {
    let limiter = new_bucket(1_000, 100);
    let create_steady_controller = |rate| {
        Aimd::new(Rate::per_second(1), Rate::per_second(rate))
            .steer(limiter.clone(), secs(1), || Load::Steady)
    };
    let higher_controller = create_steady_controller(500);
    let lower_controller = create_steady_controller(200);
    assert_eq!(
        (get_effective_rate(&limiter), limiter.available(), limiter.policy()),
        (200.0, 20, bucket_policy(1_000, 100))
    );
    limiter.set_policy(bucket_policy(2_000, 100));
    assert_eq!(get_effective_rate(&limiter), 200.0);
    limiter.set_policy(bucket_policy(50, 100));
    assert_eq!(get_effective_rate(&limiter), 50.0);
    limiter.set_policy(bucket_policy(2_000, 100));
    drop(lower_controller);
    assert_eq!(get_effective_rate(&limiter), 500.0);
    drop(higher_controller);
    assert_eq!(limiter.effective_policy(), bucket_policy(2_000, 100));
}

#[tokio::test(start_paused = true)]
async fn warm_up_ramps_new_or_idle_limiter_over_duration() {
    let limiter = new_bucket(1_000, 10);
    tokio::spawn(
        WarmUp::new(Rate::per_second(100), Rate::per_second(1_000), secs(10)).steer(limiter.clone()),
    );
    for _ in 0..2 {
        sleep(secs(60)).await;
        assert_eq!(get_effective_rate(&limiter), 100.0);
        // The 10 s ramp grants 5,500 tokens, and the remaining 2,000 take 2 s at the ceiling.
        assert_duration_near(measure_duration(limiter.acquire(7_500)).await, 12_000, 150);
        assert_eq!(get_effective_rate(&limiter), 1_000.0);
    }
}

#[tokio::test(start_paused = true)]
async fn warm_up_ramps_under_sparse_try_acquire_calls() {
    let limiter = new_bucket(10, 10);
    tokio::spawn(WarmUp::new(Rate::per_second(1), Rate::per_second(10), secs(10)).steer(limiter.clone()));
    let mut grant_count = 0;
    for round in 0..90 {
        grant_count += count_grants(&limiter, 1) * usize::from(round >= 30);
        sleep(ms(333)).await;
    }
    assert_eq!(grant_count, 60);
}

#[tokio::test(start_paused = true)]
async fn controllers_exit_when_limiter_has_no_handle_or_child() {
    let floor = Rate::per_second(1);
    let ceiling = Rate::per_second(9);
    let root = new_bucket(9, 9);
    for limiter in [new_bucket(9, 9), root.child(Policy::unlimited())] {
        let aimd = tokio::spawn(Aimd::new(floor, ceiling).steer(limiter.clone(), secs(1), || Load::Light));
        let warm_up = tokio::spawn(WarmUp::new(floor, ceiling, secs(9)).steer(limiter.clone()));
        let check_tasks_finished = async || {
            sleep(secs(3)).await;
            [&aimd, &warm_up].map(|task| task.is_finished())
        };
        assert_eq!(check_tasks_finished().await, [false; 2]);
        let child = limiter.child(Policy::unlimited());
        drop(limiter);
        assert_eq!(check_tasks_finished().await, [false; 2]);
        drop(child);
        assert_eq!(check_tasks_finished().await, [true; 2]);
    }
}
