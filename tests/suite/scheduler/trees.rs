//! Limiter trees: shares among children, and all-or-nothing debits along a path (promise 8).

use futures_util::{FutureExt, StreamExt, stream};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::{Timeline, assert_fair_shares};
use tokio_shaper::{DeniedKind, Limiter, Policy, Rate, ShapeStreamExt, Share, acquire_all, try_acquire_all};

use test_support::paused::*;

fn new_unlimited_child(parent: &Limiter, share: Share) -> Limiter {
    parent.child_with(Policy::unlimited(), share)
}

fn new_guaranteed_share(rate: u64) -> Share {
    Share::default().guaranteed(Rate::per_second(rate))
}

/// Sleeps for `seconds`, and asserts that each timeline's rate in that interval is within 1% plus 100 B/s of its
/// entry in `expected_rates`, which is in kB/s.
async fn assert_rates<const N: usize>(seconds: u64, timelines: [&Timeline; N], expected_rates: [u64; N]) {
    let initial_totals = timelines.map(Timeline::total);
    sleep(secs(seconds)).await;
    let rates: [u64; N] =
        std::array::from_fn(|index| (timelines[index].total() - initial_totals[index]) / seconds);
    let is_within_tolerance = rates
        .iter()
        .zip(expected_rates)
        .all(|(rate, expected)| rate.abs_diff(expected * 1_000) <= expected * 10 + 100);
    assert!(is_within_tolerance, "expected {expected_rates:?} kB/s, measured {rates:?} B/s");
}

#[tokio::test(start_paused = true)]
async fn denied_child_request_does_not_debit_parent() {
    // Index 1 is the leaky bucket, which has no burst to share, so the token bucket replaces it.
    for policy_index in [0, 0, 2, 3, 4, 5] {
        let build_policy = |limit| algorithm_policies(Rate::per_minute(limit))[policy_index].clone();
        let parent = Limiter::new(build_policy(10));
        let first = parent.child(build_policy(5));
        let second = parent.child(build_policy(5));
        let third = parent.child(build_policy(5));
        assert_eq!((count_grants(&first, 8), count_grants(&second, 5), count_grants(&third, 5)), (5, 5, 0));
        parent.set_policy(Policy::unlimited());
        assert_eq!((third.available(), third.stats().granted, parent.stats().granted), (5, 0, 10));
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_covers_every_node_on_path() {
    let root = new_drained_bucket(10, 10);
    let leaf = root.child(bucket_policy(1, 10).initial(0)).child(bucket_policy(5, 5).initial(0));
    assert_eq!(leaf.try_acquire(3).unwrap_err().retry_after(), Some(secs(3)));
    assert_eq!(leaf.try_acquire(6).unwrap_err().kind(), DeniedKind::TooLarge);
    root.pause_for(secs(7));
    assert_eq!(leaf.try_acquire(3).unwrap_err().retry_after(), Some(secs(7)));
    assert_eq!(measure_duration(leaf.acquire(3)).await, secs(7));
    assert_eq!(leaf.charge(12), secs(8));
}

#[tokio::test(start_paused = true)]
async fn settlement_and_cancellation_refund_every_node_on_path() {
    let root = new_bucket(100, 100);
    let child = root.child(bucket_policy(50, 50));
    child.reserve(1..).await.settle(10);
    assert_eq!((root.available(), child.available()), (90, 40));
    assert!(timeout(secs(3), child.acquire(10_000)).await.is_err());
    assert_eq!((root.available(), child.available(), root.stats().granted), (100, 50, 10));
    assert_duration_near(measure_duration(child.acquire(550)).await, 9_995, 5);
}

#[tokio::test(start_paused = true)]
async fn child_throttled_by_own_policy_does_not_block_sibling() {
    let stall_actions: [fn(&Limiter); 3] = [
        |child| child.set_policy(Policy::blocked()),
        |child| child.pause_for(secs(1_000)),
        |child| child.set_policy(Policy::leaky_bucket(Rate::per_hour(1))),
    ];
    for stall_child in stall_actions {
        let root = new_bucket(100, 100);
        let stalled_child = new_unlimited_child(&root, Share::default().priority(9));
        let sibling = new_unlimited_child(&root, Share::default());
        stall_child(&stalled_child);
        let _ = stalled_child.try_acquire(1);
        let waiter = spawn_waiter(&stalled_child, 1).await;
        sleep(secs(1)).await;
        assert_eq!(sibling.try_acquire(100), Ok(()));
        assert_duration_near(measure_duration(sibling.acquire(50)).await, 495, 5);
        assert!(!waiter.is_finished());
    }
}

#[tokio::test(start_paused = true)]
async fn try_acquire_overtakes_waiters_only_with_higher_priority_or_guarantee() {
    let root = new_drained_bucket(10, 10);
    let _waiter = spawn_waiter(&new_unlimited_child(&root, Share::default()), 10).await;
    sleep(ms(500)).await;
    let try_acquire =
        |share| new_unlimited_child(&root, share).try_acquire(1).map_err(|denied| denied.kind());
    assert_eq!(try_acquire(Share::default().weight(100)), Err(DeniedKind::Queued));
    assert_eq!(try_acquire(Share::default().priority(1)), Ok(()));
    assert_eq!(try_acquire(new_guaranteed_share(10)), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn child_share_depends_on_weight_not_connection_count() {
    let root = new_drained_bucket(MB, 100_000);
    let light_child = new_unlimited_child(&root, Share::default());
    let heavy_child = new_unlimited_child(&root, Share::default().weight(3));
    let light_writers: Vec<_> = (0..50).map(|_| spawn_writer(&light_child, 64 * KIB)).collect();
    let heavy_writer = spawn_writer(&heavy_child, 100);
    sleep(secs(10)).await;
    assert_fair_shares([(&Timeline::merge(&light_writers), 1), (&heavy_writer, 3)], 0.01);
    assert_fair_shares(light_writers.iter().map(|flow| (flow, 1)), 0.05);
}

#[tokio::test(start_paused = true)]
async fn rates_follow_priority_guarantee_and_ceiling_changes() {
    let root = new_drained_bucket(MB, 20_000);
    let high_priority = new_unlimited_child(&root, Share::default().priority(1));
    let low_priority = new_unlimited_child(&root, new_guaranteed_share(100_000).priority(-1));
    let flows = [
        &spawn_writer(&high_priority, 100),
        &spawn_acquire_loops(&new_unlimited_child(&root, Share::default()), 100, 100),
        &spawn_writer(&low_priority, 100),
    ];
    sleep(secs(1)).await;
    assert_rates(10, flows, [900, 0, 100]).await;
    high_priority.set_policy(bucket_policy(300_000, 10_000));
    assert_rates(10, flows, [300, 600, 100]).await;
    low_priority.set_share(new_guaranteed_share(100_000));
    assert_rates(10, flows, [300, 350, 350]).await;
    low_priority.set_share(new_guaranteed_share(500_000));
    assert_rates(10, flows, [300, 200, 500]).await;
    high_priority.set_share(new_guaranteed_share(1_500_000));
    high_priority.set_policy(Policy::unlimited());
    assert_rates(10, flows, [750, 0, 250]).await;
    high_priority.set_policy(Policy::blocked());
    low_priority.set_share(Share::default().weight(4));
    assert_rates(10, flows, [0, 200, 800]).await;
    assert_eq!((low_priority.share(), root.share()), (Some(Share::default().weight(4)), None));
    assert!(catch_panic_message(|| Share::default().weight(0)).contains("at least 1"));
}

#[tokio::test(start_paused = true)]
async fn shares_hold_under_every_algorithm() {
    for policy in algorithm_policies(Rate::per_second(100_000)) {
        let root = Limiter::new(policy.clone().initial(0));
        let shares =
            [Share::default().weight(3), Share::default(), new_guaranteed_share(20_000).priority(-1)];
        let [heavy_child, light_child, guaranteed_child] =
            shares.map(|share| new_unlimited_child(&root, share));
        let flows = [
            spawn_writer(&heavy_child, 50),
            spawn_acquire_loops(&light_child, 100, 50),
            spawn_writer(&guaranteed_child, 50),
        ];
        sleep(ms(60_500)).await;
        root.set_policy(Policy::blocked());
        println!("{policy}");
        assert_fair_shares(flows.iter().zip([3, 1, 1]), 0.03);
        Timeline::merge(&flows).assert_obeys(&policy);
    }
}

#[tokio::test(start_paused = true)]
async fn every_adapter_obeys_every_algorithm_at_any_tree_level() {
    crate::limiter::adapter_matrix::check_all_adapters(|policy| {
        Limiter::new(policy).child(Policy::unlimited())
    })
    .await;
    crate::limiter::adapter_matrix::check_all_adapters(|policy| {
        new_bucket(MB, MB).child(policy).child(Policy::sliding_log(Rate::per_second(MB)))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn deep_path_enforces_rate_after_ancestor_handles_are_dropped() {
    let leaf = (0..1_000).fold(new_drained_bucket(10, 1), |parent, _| parent.child(bucket_policy(1_000, 10)));
    assert_eq!(measure_duration(stream::iter(0..10).throttled(leaf).count()).await, secs(1));
}

#[tokio::test(start_paused = true)]
async fn root_sustains_rate_while_children_are_created_and_dropped() {
    let root = new_drained_bucket(100_000, 1_000);
    let steady_writer = spawn_writer(&new_unlimited_child(&root, Share::default()), KIB);
    let mut rng = fastrand::Rng::with_seed(6);
    for _ in 0..2_000 {
        let child = new_unlimited_child(&root, new_guaranteed_share(rng.u64(..3) * 10_000))
            .child(bucket_policy(rng.u64(..50_000), 100));
        let _ = timeout(ms(rng.u64(..10)), child.acquire(rng.u64(1..300))).await;
    }
    let stats = root.stats();
    assert_eq!(stats.waiters, 1);
    assert!(stats.granted.abs_diff(steady_writer.end().as_millis() as u64 * 100) < stats.granted / 50);
}

#[tokio::test(start_paused = true)]
async fn multi_acquire_costs_are_summed_at_shared_ancestor() {
    let root = new_drained_bucket(10, 10);
    let first = root.child(bucket_policy(100, 100));
    let second = root.child(bucket_policy(100, 100));
    assert_eq!(try_acquire_all(&[(&first, 3), (&second, 4)]).unwrap_err().retry_after(), Some(ms(700)));
    assert_eq!(
        acquire_all(&[(&first, 6), (&second, 5)]).now_or_never().unwrap().unwrap_err().kind(),
        DeniedKind::TooLarge
    );
    assert_eq!(measure_duration(acquire_all(&[(&first, 3), (&second, 4), (&root, 3)])).await, secs(1));
    assert_eq!([&root, &first, &second].map(|limiter| limiter.stats().granted), [10, 3, 4]);

    let forward_costs = [(&first, 5), (&second, 5)];
    let reversed_costs = [(&second, 5), (&first, 5)];
    let acquire_both =
        async { tokio::try_join!(acquire_all(&forward_costs), acquire_all(&reversed_costs)).unwrap() };
    assert!(measure_duration(acquire_both).await <= secs(3));
}

#[tokio::test(start_paused = true)]
async fn child_accumulates_no_tokens_while_parent_is_exhausted() {
    for parent_policy in [Policy::fixed_window(Rate::per_minute(1_000)), bucket_policy(1_000, 1_000)] {
        let root = Limiter::new(parent_policy.initial(0));
        // The fixed window starts empty for a minute. This debt exhausts the bucket for the same duration.
        let is_bucket = root.policy().rate() == Some(Rate::per_second(1_000));
        root.charge(if is_bucket { 60_000 } else { 0 });
        assert_duration_near(
            measure_duration(root.child(bucket_policy(10, 10)).acquire(500)).await,
            109_000,
            100,
        );
    }
}

#[test]
fn set_share_applies_to_child_and_not_to_root() {
    let root = new_bucket(1, 1);
    let share = Share::default().weight(3);
    let child = root.child(Policy::unlimited());
    root.set_share(share);
    child.set_share(share);
    assert_eq!((root.share(), child.share()), (None, Some(share)));
}
