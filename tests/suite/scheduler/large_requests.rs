//! Requests above the burst: their bound, their shares, and what happens when they are cancelled or abandoned.

use std::pin::pin;

use futures_util::{StreamExt, poll, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt, Share, Throttled};

use test_support::paused::*;

/// Spawns a stream of items that each cost `item_size`, and returns the timeline of their costs.
fn spawn_item_stream(limiter: &Limiter, item_size: u64) -> Timeline {
    let timeline = Timeline::new();
    let task_timeline = timeline.clone();
    let items = stream::repeat(item_size).throttled_by(limiter.clone(), |&size| size);
    tokio::spawn(items.for_each(move |size| {
        task_timeline.record(size);
        async {}
    }));
    timeline
}

#[tokio::test(start_paused = true)]
async fn large_items_of_many_streams_complete_one_after_another() {
    let child_policies =
        [None, Some(Policy::unlimited()), Some(Policy::bandwidth(Rate::per_second(100_000)))];
    for child_policy in child_policies {
        let link = parse_limiter("1MB/s");
        let streams = Vec::from_iter((0..100).map(|_| {
            let limiter = child_policy.clone().map_or(link.clone(), |policy| link.child(policy));
            spawn_item_stream(&limiter, 200_000)
        }));
        sleep(secs(100)).await;
        link.set_policy(Policy::blocked());
        let all_items = Timeline::merge(&streams);
        all_items.assert_worst_burst(Rate::per_second(MB), 110_000 + 200_000);
        let steady_items = all_items.during(secs(25)..);
        steady_items.assert_longest_gap(ms(250));
        assert!(steady_items.total() >= 74 * MB, "{child_policy:?}: {}", steady_items.total());
        let item_counts = Vec::from_iter(streams.iter().map(|stream| stream.events().len()));
        assert!(item_counts.iter().all(|count| (3..=6).contains(count)), "{child_policy:?}: {item_counts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn large_and_small_requests_receive_weighted_shares() {
    let link = parse_limiter("1MB/s");
    let sizes_and_weights =
        [(1_000, 1), (150_000, 1), (150_000, 1), (150_000, 3), (400_000, 1), (1_000_000, 1)];
    let streams = sizes_and_weights.map(|(size, weight)| {
        spawn_item_stream(&link.child_with(Policy::unlimited(), Share::default().weight(weight)), size)
    });
    sleep(secs(200)).await;
    for (stream, (size, weight)) in streams.iter().zip(sizes_and_weights) {
        let expected_total = 25 * MB * u64::from(weight);
        assert!(stream.total().abs_diff(expected_total) <= expected_total / 20, "{size}: {}", stream.total());
    }
    Timeline::merge(&streams).assert_worst_burst(Rate::per_second(MB), 110_000 + MB);
}

#[tokio::test(start_paused = true)]
async fn capped_children_accumulate_concurrently_under_faster_parent() {
    let link = parse_limiter("1MB/s");
    let streams = [(); 5]
        .map(|()| spawn_item_stream(&link.child(Policy::bandwidth(Rate::per_second(100_000))), 200_000));
    sleep(secs(60)).await;
    for stream in &streams {
        assert!(stream.total() >= 5_600_000, "{}", stream.total());
    }
    Timeline::merge(&streams).assert_worst_burst(Rate::per_second(MB), 110_000 + 200_000);
}

#[tokio::test(start_paused = true)]
async fn lowering_limit_over_pending_writers_keeps_bound_and_rate() {
    let link = parse_limiter("100MB/s");
    let timeline = Timeline::new();
    let peers = Vec::from_iter((0..500).map(|_| {
        let (socket, peer) = tokio::io::duplex(16_384);
        let mut socket = Throttled::new(timeline.watch(socket)).limit_writes(link.clone());
        tokio::spawn(async move { while socket.write_all(&[0; 16_384]).await.is_ok() {} });
        peer
    }));
    sleep(secs(1)).await;
    link.set_policy("100kB/s".parse().unwrap());
    for mut peer in peers {
        tokio::spawn(async move { while let Ok(1..) = peer.read(&mut [0; 16_384]).await {} });
    }
    sleep(secs(100)).await;
    let writes = timeline.during(secs(1)..);
    writes.assert_most_in(secs(1), 111_000 + 16_384);
    writes.assert_longest_gap(ms(400));
    assert!(writes.total() >= 9_800_000, "{}", writes.total());
}

#[tokio::test(start_paused = true)]
async fn packets_that_wait_for_their_inner_writers_do_not_pass_together() {
    let link = parse_limiter("100kB/s");
    let timeline = Timeline::new();
    let mut peers = Vec::new();
    for _ in 0..20 {
        let (mut socket, peer) = tokio::io::duplex(20_000);
        socket.write_all(&[0; 20_000]).await.unwrap();
        let mut socket = Throttled::new(timeline.watch(socket)).limit_writes(link.clone()).whole_packets();
        tokio::spawn(async move { socket.write_all(&[0; 20_000]).await });
        peers.push(peer);
    }
    sleep(secs(10)).await;
    for peer in &mut peers {
        peer.read_exact(&mut [0; 20_000]).await.unwrap();
    }
    sleep(secs(4)).await;
    assert_eq!(timeline.total(), 400_000);
    timeline.assert_worst_burst(Rate::per_second(100_000), 11_000 + 20_000);
}

#[tokio::test(start_paused = true)]
async fn cancelled_large_acquires_leave_busy_caller_45_percent() {
    for loop_count in [1, 5] {
        let link = parse_limiter("1MB/s");
        for index in 0..loop_count {
            let link = link.clone();
            tokio::spawn(async move {
                sleep(ms(index * 170)).await;
                while timeout(secs(1), link.acquire(2 * MB)).await.is_err() {}
            });
        }
        let busy_caller = spawn_acquire_loops(&link, 1, 1_000);
        sleep(secs(60)).await;
        assert!(busy_caller.total() >= 27 * MB, "{loop_count} loops: {}", busy_caller.total());
    }
}

#[tokio::test(start_paused = true)]
async fn abandoned_large_acquire_delays_later_calls_by_at_most_one_second() {
    for (policy, idle_duration) in [("1MB/s", ms(0)), ("1MB/s", secs(30)), ("1000000/day", ms(0))] {
        let link = parse_limiter(policy);
        let mut abandoned = pin!(link.acquire(1_000 * MB));
        assert!(poll!(&mut abandoned).is_pending());
        sleep(idle_duration).await;
        let wait = measure_duration(link.acquire(1)).await;
        assert!(wait <= secs(1), "{policy}: {wait:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn abandoned_large_acquire_stops_denying_immediate_calls() {
    let link = parse_limiter("1MB/s");
    let mut abandoned = pin!(link.acquire(1_000 * MB));
    assert!(poll!(&mut abandoned).is_pending());
    assert!(link.try_acquire(1).is_err());
    sleep(secs(1)).await;
    assert_eq!(link.try_acquire(1), Ok(()));
}

#[tokio::test(start_paused = true)]
async fn responsive_large_acquire_stays_ahead_of_later_calls() {
    let link = new_drained_bucket(MB, 100_000);
    let large_call = spawn_waiter(&link, 5 * MB).await;
    let small_call = spawn_waiter(&link, 1_000).await;
    assert_duration_near(large_call.await.unwrap(), 5_000, 1);
    assert_duration_near(small_call.await.unwrap(), 5_001, 1);
}

#[tokio::test(start_paused = true)]
async fn large_acquires_that_are_polled_late_do_not_complete_together() {
    let link = new_drained_bucket(MB, 100_000);
    let timeline = Timeline::new();
    let mut calls = pin!(stream::repeat(()).map(|()| link.acquire(200_000)).take(50).buffer_unordered(50));
    assert!(poll!(calls.next()).is_pending());
    sleep(secs(20)).await;
    let duration = measure_duration(calls.for_each(async |()| timeline.record(200_000))).await;
    timeline.assert_worst_burst(Rate::per_second(MB), 110_000 + 200_000);
    assert!(duration <= secs(10), "{duration:?}");
}

#[tokio::test(start_paused = true)]
async fn slowly_polled_large_acquire_completes_beside_responsive_ones() {
    let link = new_drained_bucket(MB, 100_000);
    let streams = [(); 3].map(|()| spawn_item_stream(&link, 200_000));
    let mut call = pin!(link.acquire(300_000));
    let mut poll_count = 0;
    while poll!(&mut call).is_pending() {
        poll_count += 1;
        assert!(poll_count < 30);
        sleep(ms(730)).await;
    }
    Timeline::merge(&streams).assert_worst_burst(Rate::per_second(MB), 110_000 + 300_000);
}
