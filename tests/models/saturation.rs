//! Writers under a parent that moves in and out of saturation, beside writers that stop in the middle of an offer.

use tokio::io::AsyncWriteExt;
use tokio::time::sleep;
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use test_support::paused::*;

fn bandwidth(rate: u64) -> Policy {
    Policy::bandwidth(Rate::per_second(rate))
}

/// Asserts that the total of `timeline` has grown from `initial_total` by `expected` tokens, within `tolerance`.
#[track_caller]
fn assert_recent_total(
    timeline: &Timeline,
    initial_total: u64,
    expected: u64,
    tolerance: u64,
    context: &str,
) {
    let actual = timeline.total() - initial_total;
    assert!(
        actual.abs_diff(expected) <= tolerance,
        "{context}: expected {expected} ± {tolerance} tokens, got {actual}"
    );
}

#[tokio::test(start_paused = true)]
async fn children_get_max_min_shares_as_parent_enters_and_leaves_saturation() {
    for seed in seed_range(12) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut child_rates = Vec::from_iter((0..rng.usize(2..12)).map(|_| rng.u64(20_000..400_000)));
        child_rates.sort_unstable();
        let demand: u64 = child_rates.iter().sum();
        let parent = Limiter::new(bandwidth(2 * demand));
        let children = Vec::from_iter(child_rates.iter().map(|&rate| parent.child(bandwidth(rate))));
        let timelines = Vec::from_iter(children.iter().map(|child| spawn_writer(child, 512 << rng.u32(..6))));

        for phase in 0..6 {
            let percent = if phase % 2 == 0 { rng.u64(110..300) } else { rng.u64(20..95) };
            let parent_rate = demand * percent / 100;
            parent.set_policy(bandwidth(parent_rate));
            sleep(secs(1)).await;
            let initial_totals = Vec::from_iter(timelines.iter().map(Timeline::total));
            sleep(secs(4)).await;

            let mut remaining_rate = parent_rate;
            for (index, &child_rate) in child_rates.iter().enumerate() {
                let share = child_rate.min(remaining_rate / (child_rates.len() - index) as u64);
                remaining_rate -= share;
                let context = format!(
                    "seed {seed}, phase {phase}, child {index} of {child_rates:?} under {parent_rate}"
                );
                assert_recent_total(&timelines[index], initial_totals[index], 4 * share, share / 5, &context);
            }
        }
        for (timeline, &rate) in timelines.iter().zip(&child_rates) {
            timeline.assert_obeys(&bandwidth(rate));
        }
        parent.set_policy(Policy::blocked());
    }
}

/// Spawns a writer that makes runs of up to 100 consecutive writes, and pauses after each run.
fn spawn_intermittent_writer(limiter: &Limiter, timeline: &Timeline, mut rng: fastrand::Rng) {
    let mut socket = Throttled::new(timeline.watch(Mock::new())).limit_writes(limiter.clone());
    tokio::spawn(async move {
        let buffer = vec![0; rng.usize(200..4_000)];
        loop {
            for _ in 0..rng.u32(1..100) {
                socket.write_all(&buffer).await.unwrap();
            }
            sleep(ms(rng.u64(1..40))).await;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn writers_that_stop_within_offer_cost_no_rate_and_break_no_bound() {
    const RATE: u64 = 50 * MB;
    for seed in seed_range(12) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let burst = [RATE / 200, RATE / 10][seed as usize % 2];
        let policy = bucket_policy(RATE, burst).initial(0);
        let limiter = Limiter::new(policy.clone());
        let timeline = Timeline::new();
        for _ in 0..rng.usize(1..40) {
            spawn_intermittent_writer(&limiter, &timeline, rng.fork());
        }
        let backlogged_timelines = [1_000, 3_000, 64_000].map(|buffer_size| {
            let own_timeline = Timeline::new();
            let mut socket =
                Throttled::new(timeline.watch(own_timeline.watch(Mock::new()))).limit_writes(limiter.clone());
            tokio::spawn(async move {
                let buffer = vec![0; buffer_size];
                while socket.write_all(&buffer).await.is_ok() {}
            });
            own_timeline
        });
        sleep(secs(3)).await;
        limiter.set_policy(Policy::blocked());

        let context = format!("seed {seed}");
        assert_recent_total(&timeline, 0, 3 * RATE, 3 * RATE / 100, &context);
        timeline.assert_obeys(&policy);
        let mean_total = backlogged_timelines.iter().map(Timeline::total).sum::<u64>() / 3;
        for own_timeline in &backlogged_timelines {
            assert_recent_total(own_timeline, 0, mean_total, mean_total / 20, &context);
        }
    }
}
