//! `Keyed` on real threads.

use std::time::{Duration, Instant};

use tokio_shaper::{Keyed, Policy, Rate};

use crate::threads::sum_over_threads;

#[test]
fn concurrent_key_flood_evicts_no_denied_key_and_preserves_counts() {
    let keyed = Keyed::builder(Policy::token_bucket(Rate::per_hour(1), 3)).max_keys(5_000).build().unwrap();
    let match_count = sum_over_threads(4, |thread_index| {
        // Returns `true` for the first grant to one of the 50 repeated keys, which is followed by a denial,
        // and for any denial of a new key. Only the former is expected.
        let run_step = |step: &u64| {
            let repeated_key = step / 8 % 50;
            let new_key = (thread_index as u64 + 1) << 32 | step;
            match step % 8 {
                0 => {
                    keyed.try_acquire(&repeated_key, 3).is_ok()
                        && keyed.try_acquire(&repeated_key, 3).is_err()
                }
                1 => keyed.limiter(&new_key).try_acquire(1).is_err(),
                _ => keyed.try_acquire(&new_key, 1).is_err(),
            }
        };
        (0..80_000).filter(run_step).count() as u64
    });
    let stats = keyed.stats();
    assert_eq!(match_count, 50);
    assert_eq!(stats.total.granted, 50 * 3 + 4 * 70_000);
    assert!((4_990..=5_000).contains(&stats.keys), "{stats:?}");
}

#[test]
fn blocking_acquire_waits_only_for_its_own_key() {
    let keyed = Keyed::new(Policy::leaky_bucket(Rate::per_second(50)));
    let start = Instant::now();
    keyed.pause_for(&2, Duration::from_secs(3_600));
    for _ in 0..4 {
        keyed.blocking_acquire(&1, 1);
    }
    assert!(start.elapsed() >= Duration::from_millis(59));
    assert_eq!(keyed.stats().total.granted, 4);
}

#[tokio::test]
async fn keyed_acquire_loop_yields_to_other_tasks() {
    let keyed = Keyed::new(Policy::token_bucket(Rate::per_second(1), 1 << 24));
    let other_task = tokio::spawn(async {});
    for _ in 0..1_000_000 {
        keyed.acquire(&1, 1).await;
    }
    assert!(other_task.is_finished());
}
