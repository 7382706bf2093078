//! Common usage patterns in which some waiters are not polled when they are woken (promise 5).

use std::future::ready;

use futures_util::{FutureExt, StreamExt, poll, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt, Share, Throttled, acquire_all};

use test_support::paused::*;

/// The transfers of one connection.
struct ConnectionTimelines {
    reads: Timeline,
    writes: Timeline,
}

/// Spawns a connection whose `select!` loop reads incoming data and writes 1 KiB messages.
///
/// The peer sends 4 bytes every `peer_interval_seconds`, or is silent if that is `None`.
fn spawn_select_loop(
    link: &Limiter,
    is_biased: bool,
    peer_interval_seconds: Option<u64>,
) -> ConnectionTimelines {
    let (local, mut peer) = duplex(64);
    let reads = Timeline::new();
    let writes = Timeline::new();
    let socket = tokio::io::join(reads.watch(local), writes.watch(Mock::new()));
    let mut socket = Throttled::new(socket).limit_reads(link.clone()).limit_writes(link.clone());
    tokio::spawn(async move {
        loop {
            sleep(secs(peer_interval_seconds.unwrap_or(1_000_000))).await;
            peer.write_all(b"ping").await.unwrap();
        }
    });
    tokio::spawn(async move {
        let mut buffer = [0; 8_192];
        loop {
            let message = if is_biased {
                tokio::select! {
                    biased;
                    _ = socket.read(&mut buffer) => continue,
                    message = ready([0; 1_024]) => message,
                }
            } else {
                tokio::select! {
                    _ = socket.read(&mut buffer) => continue,
                    message = ready([0; 1_024]) => message,
                }
            };
            socket.write_all(&message).await.unwrap();
        }
    });
    ConnectionTimelines { reads, writes }
}

#[tokio::test(start_paused = true)]
async fn select_loops_with_silent_peers_saturate_link() {
    for (rate, is_biased, minute_count) in [(MB, true, 2), (100_000, false, 5), (100_000, true, 2)] {
        let link = Limiter::new(Policy::bandwidth(Rate::per_second(rate)));
        let write_timelines: Vec<_> =
            (0..300).map(|_| spawn_select_loop(&link, is_biased, None).writes).collect();
        sleep(secs(60 * minute_count)).await;
        link.set_policy(Policy::blocked());
        let merged = Timeline::merge(&write_timelines);
        for minute in 0..minute_count {
            merged
                .during(secs(60 * minute)..secs(60 * minute + 60))
                .assert_rate(Rate::per_second(rate), 0.02);
        }
        merged.assert_obeys(&Policy::bandwidth(Rate::per_second(rate)));
    }
}

#[tokio::test(start_paused = true)]
async fn select_loop_with_backlogged_writes_still_reads_from_peer() {
    let link = parse_limiter("1MB/s");
    let read_timelines: Vec<_> = (0..300).map(|_| spawn_select_loop(&link, true, Some(5)).reads).collect();
    sleep(secs(31)).await;
    // One round of writes by all connections takes 0.3 s, and a read may wait for several rounds.
    for timeline in &read_timelines {
        timeline.during(..secs(31)).assert_longest_gap(ms(7_000));
    }
}

#[tokio::test(start_paused = true)]
async fn slow_buffer_unordered_consumer_gets_its_rate_and_others_get_remainder() {
    for policy in ["100/s,burst=10", "100/s,leaky-bucket", "100/s,sliding-log"] {
        let limiter = parse_limiter(policy);
        let backlogged = Timeline::new();
        let slow_consumer = Timeline::new();
        tokio::spawn(backlogged.watch(stream::repeat(()).throttled(limiter.clone())).count());
        let acquires = stream::repeat(limiter.clone()).map(|limiter| async move { limiter.acquire(1).await });
        tokio::spawn(slow_consumer.watch(acquires.buffer_unordered(1_000)).for_each(|()| sleep(ms(500))));
        sleep(secs(70)).await;
        limiter.set_policy(Policy::blocked());
        let backlogged_tokens = backlogged.during(secs(10)..secs(70)).total();
        let slow_tokens = slow_consumer.during(secs(10)..secs(70)).total();
        assert!(
            backlogged_tokens >= 93 * 60,
            "{policy}: backlogged stream acquired {backlogged_tokens} in 60 s"
        );
        assert!(slow_tokens >= 114, "{policy}: slow consumer acquired {slow_tokens} in 60 s");
    }
}

#[tokio::test(start_paused = true)]
async fn slowly_polled_streams_all_progress_without_spare_burst() {
    for (policy, stream_count, seconds) in [("100/s,leaky-bucket", 20, 30), ("10/s,leaky-bucket", 40, 300)] {
        let limiter = parse_limiter(policy);
        let backlogged = spawn_acquire_loops(&limiter, 1, 1);
        let slow_pollers: Vec<_> = (0..stream_count)
            .map(|_| {
                let timeline = Timeline::new();
                let mut items = timeline.watch(stream::repeat(()).throttled(limiter.clone()));
                tokio::spawn(async move {
                    loop {
                        let _ = poll!(items.next());
                        sleep(ms(100)).await;
                    }
                });
                timeline
            })
            .collect();
        sleep(secs(seconds)).await;
        assert!(slow_pollers.iter().all(|timeline| timeline.total() > 0), "{policy}");
        let merged = Timeline::merge(slow_pollers.iter().chain([&backlogged]));
        merged.during(..secs(seconds)).assert_rate(limiter.policy().rate().unwrap(), 0.05);
        merged.assert_obeys(&limiter.policy());
        limiter.set_policy(Policy::blocked());
    }
}

#[tokio::test(start_paused = true)]
async fn unresponsive_waiter_retains_queue_position() {
    let limiter = new_drained_bucket(1, 1);
    let mut unresponsive = Box::pin(limiter.acquire(1));
    assert!(poll!(&mut unresponsive).is_pending());
    let responsive = spawn_acquire_loops(&limiter, 10, 1);
    sleep(ms(5_500)).await;
    assert_eq!((responsive.total(), measure_duration(unresponsive).await.as_secs()), (5, 0));
}

#[tokio::test(start_paused = true)]
async fn account_with_1000_pending_multi_acquires_does_not_slow_other_accounts() {
    let shared_limiter = parse_limiter("100/s,sliding-window");
    let spawn_account = |policy, task_count| {
        let account = parse_limiter(policy);
        let timeline = Timeline::new();
        for _ in 0..task_count {
            let account = account.clone();
            let shared_limiter = shared_limiter.clone();
            let timeline = timeline.clone();
            tokio::spawn(async move {
                while acquire_all(&[(&account, 1), (&shared_limiter, 1)]).await.is_ok() {
                    timeline.record(1);
                }
            });
        }
        timeline
    };
    let backlogged_account = spawn_account("2/s", 1_000);
    let other_accounts: Vec<_> = (0..20).map(|_| spawn_account("10/s", 1)).collect();
    sleep(secs(40)).await;
    let other_tokens = Timeline::merge(&other_accounts).during(secs(10)..secs(40)).total();
    let backlogged_tokens = backlogged_account.during(secs(10)..secs(40)).total();
    assert!(other_tokens >= 90 * 30, "other accounts acquired {other_tokens} tokens in 30 s");
    assert!(backlogged_tokens >= 50, "backlogged account acquired {backlogged_tokens} tokens in 30 s");
}

#[tokio::test(start_paused = true)]
async fn stream_throttled_twice_under_one_root_does_not_starve_direct_acquires() {
    // If the burst holds both tokens of an item, the stream counts as up to two of the three flows.
    for (burst, min_acquire_count, min_item_count) in [(1, 250, 0), (2, 250, 2), (5, 195, 140)] {
        let root = new_bucket(1, burst);
        let items = Timeline::new();
        let new_child = || root.child(Policy::unlimited());
        tokio::spawn(items.watch(stream::repeat(()).throttled(new_child()).throttled(new_child())).count());
        let direct_acquires = spawn_acquire_loops(&root, 1, 1);
        sleep(secs(600)).await;
        root.set_policy(Policy::blocked());
        let acquire_count = direct_acquires.total();
        let item_count = items.total();
        let context = format!("burst {burst}: {acquire_count} acquires, {item_count} items");
        assert!(acquire_count >= min_acquire_count, "{context}");
        assert!(item_count >= min_item_count, "{context}");
        assert!(acquire_count + 2 * item_count >= 570, "{context}");
    }
}

#[tokio::test(start_paused = true)]
async fn uncontended_stream_throttled_twice_gets_half_rate() {
    for (rate, burst) in [(1, 2), (10, 2), (100, 10), (10_000, 1)] {
        let limiter = new_drained_bucket(rate, burst);
        let items = stream::iter(0..50 * rate).throttled(limiter.clone()).throttled(limiter);
        assert_duration_near(measure_duration(timeout(secs(1_000), items.count())).await, 100_000, 2_000);
    }
}

#[tokio::test(start_paused = true)]
async fn request_too_large_to_fit_beside_guarantee_is_granted_and_guarantee_holds_on_average() {
    for policy in window_policies(Rate::per_second(1_000)) {
        let root = Limiter::new(policy.clone());
        let new_child = |share| root.child_with(Policy::unlimited(), share);
        let guaranteed_flow = spawn_acquire_loops(
            &new_child(Share::default().priority(-1).guaranteed(Rate::per_second(200))),
            1,
            1,
        );
        let large_flow = spawn_acquire_loops(&new_child(Share::default()), 1, 850);
        let small_flow = spawn_acquire_loops(&new_child(Share::default()), 1, 1);
        sleep(secs(120)).await;
        root.set_policy(Policy::blocked());
        println!("{policy}");
        for flow in [&large_flow, &small_flow] {
            flow.during(..secs(120)).assert_longest_gap(secs(5));
        }
        guaranteed_flow.during(secs(10)..secs(120)).assert_rate(Rate::per_second(200), 0.05);
        Timeline::merge([&guaranteed_flow, &large_flow, &small_flow]).assert_obeys(&policy);
    }
}

#[tokio::test(start_paused = true)]
async fn request_too_large_to_fit_beside_higher_priority_gets_remaining_rate() {
    let root = parse_limiter("1000/s,sliding-log");
    let high_priority_flow =
        spawn_acquire_loops(&root.child_with(bucket_policy(200, 200), Share::default().priority(1)), 1, 1);
    let large_flow = spawn_acquire_loops(&root.child(Policy::unlimited()), 1, 850);
    sleep(secs(120)).await;
    large_flow.during(..secs(120)).assert_longest_gap(secs(5));
    high_priority_flow.during(secs(10)..secs(120)).assert_rate(Rate::per_second(200), 0.05);
}

#[tokio::test(start_paused = true)]
async fn small_write_does_not_wait_for_large_burst_to_accrue() {
    let mut socket = Throttled::new(Mock::new()).limit_writes(parse_limiter("1kB/s,burst=64KiB,initial=0"));
    let started_at = Instant::now();
    for written_bytes in (3..=300).step_by(3) {
        socket.write_all(b"abc").await.unwrap();
        assert!(
            started_at.elapsed() <= ms(written_bytes + 50),
            "{written_bytes} bytes took {:?}",
            started_at.elapsed()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn timed_out_read_does_not_delay_next_caller() {
    let limiter = new_drained_bucket(1_000, 100);
    let mut socket = Throttled::new(Mock::new()).limit_reads(limiter.clone());
    assert!(socket.read(&mut [0; 50]).now_or_never().is_none());
    sleep(secs(1)).await;
    assert_eq!((limiter.stats().waiters, limiter.available()), (0, 100));
    assert_eq!(measure_duration(limiter.acquire(100)).await, ms(0));
    assert_eq!(measure_duration(limiter.acquire(100)).await, ms(100));
}

/// Spawns a task that acquires `tokens` in a loop. It ignores wakeups, and polls once every `poll_interval_ms`.
fn spawn_slow_poller(limiter: &Limiter, tokens: u64, poll_interval_ms: u64) -> Timeline {
    let limiter = limiter.clone();
    let timeline = Timeline::new();
    let task_timeline = timeline.clone();
    tokio::spawn(async move {
        loop {
            let mut acquire = std::pin::pin!(limiter.acquire(tokens));
            while poll!(&mut acquire).is_pending() {
                sleep(ms(poll_interval_ms)).await;
            }
            task_timeline.record(tokens);
        }
    });
    timeline
}

#[tokio::test(start_paused = true)]
async fn slow_pollers_of_large_requests_progress_at_95_percent_utilization() {
    let rate = Rate::new(20, ms(100));
    for policy in window_policies(rate).into_iter().chain([Policy::token_bucket(rate, 20)]) {
        for poll_interval_ms in [130, 300, 1_030] {
            for request_sizes in [&[10][..], &[20], &[10, 20]] {
                let limiter = Limiter::new(policy.clone());
                let backlogged = spawn_acquire_loops(&limiter, 1, 1);
                let slow_pollers: Vec<_> = request_sizes
                    .iter()
                    .map(|&tokens| {
                        spawn_slow_poller(&limiter.child(Policy::unlimited()), tokens, poll_interval_ms)
                    })
                    .collect();
                sleep(secs(300)).await;
                limiter.set_policy(Policy::blocked());
                let merged = Timeline::merge(slow_pollers.iter().chain([&backlogged]));
                let context = format!("{policy}, {request_sizes:?} every {poll_interval_ms} ms");
                let supplied_tokens = if policy == Policy::sliding_window(rate) { 57_000 } else { 60_000 };
                assert!(
                    merged.total() >= supplied_tokens * 95 / 100,
                    "{context}: {} tokens granted",
                    merged.total()
                );
                assert!(
                    slow_pollers.iter().all(|timeline| timeline.during(secs(10)..).total() > 0),
                    "{context}"
                );
                merged.assert_obeys(&policy);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn slow_pollers_alternate_after_each_grant() {
    let limiter = parse_limiter("100/s,burst=1");
    let backlogged = spawn_acquire_loops(&limiter, 1, 1);
    sleep(secs(2)).await;
    let slow_pollers = [(); 2].map(|()| spawn_slow_poller(&limiter.child(Policy::unlimited()), 1, 500));
    sleep(secs(30)).await;
    assert!(backlogged.total() >= 3_200 * 95 / 100, "backlogged flow acquired {} tokens", backlogged.total());
    // Each slow poller acquires a token on at least a quarter of its 60 polls.
    let slow_totals = slow_pollers.each_ref().map(Timeline::total);
    assert!(slow_totals.iter().all(|&total| total >= 15), "slow pollers acquired {slow_totals:?} tokens");
}

#[tokio::test(start_paused = true)]
async fn window_withholds_no_tokens_for_large_requests_polled_once() {
    let rate = Rate::new(20, ms(100));
    for policy in window_policies(rate) {
        let limiter = Limiter::new(policy.clone());
        let backlogged = spawn_acquire_loops(&limiter, 1, 1);
        for _ in 0..50 {
            let mut acquire = Box::pin(limiter.acquire(20));
            _ = poll!(&mut acquire);
            sleep(ms(300)).await;
        }
        let supplied_tokens = if policy == Policy::sliding_window(rate) { 2_850 } else { 3_000 };
        assert!(
            backlogged.total() >= supplied_tokens * 98 / 100,
            "{policy}: {} tokens granted",
            backlogged.total()
        );
        backlogged.assert_obeys(&policy);
    }
}

#[tokio::test(start_paused = true)]
async fn reserve_with_zero_minimum_ignores_slow_poller_low_watermark() {
    let limiter = new_drained_bucket(100, 100);
    let _slow_poller = spawn_slow_poller(&limiter, 10, 1_500);
    let acquire_loop = async {
        loop {
            limiter.acquire(1).await
        }
    };
    assert!(timeout(ms(3_200), acquire_loop).await.is_err());
    sleep(ms(1_200)).await;
    assert_eq!(limiter.reserve(0..=50).await.amount(), 50);
}

#[tokio::test(start_paused = true)]
async fn writers_stalled_during_burst_reduction_waste_no_tokens() {
    let link = parse_limiter("1MB/s");
    let stalled_writers = [(); 3].map(|()| {
        let (local, peer) = duplex(1);
        let mut socket = Throttled::new(local).limit_writes(link.clone());
        let task = tokio::spawn(async move {
            let mut buffer = vec![0; 16_384];
            socket.write_u8(0).await.unwrap();
            while timeout(ms(500), socket.write(&buffer)).await.is_err() {
                buffer.push(0);
            }
        });
        (task, peer)
    });
    sleep(ms(10)).await;
    link.set_policy("10kB/s".parse().unwrap());
    let responsive_writer = spawn_writer(&link, KIB);
    sleep(secs(200)).await;
    responsive_writer.assert_rate(Rate::per_second(10_000), 0.03);
    for (task, mut peer) in stalled_writers {
        peer.read_u8().await.unwrap();
        // Each retry accumulates its 16 KiB at half of the rate, unless the pool already has them.
        timeout(secs(4), task).await.unwrap().unwrap();
    }
    assert_eq!(link.stats().granted, responsive_writer.total() + 6);
}

#[tokio::test(start_paused = true)]
async fn grant_times_match_promise_5_diagram() {
    let limiter = new_drained_bucket(10, 1);
    let started_at = Instant::now();
    let mut unresponsive = Box::pin(limiter.acquire(1));
    assert!(poll!(&mut unresponsive).is_pending());
    let responsive = spawn_acquire_loops(&limiter, 1, 1);
    sleep(ms(250)).await;
    unresponsive.await;
    assert_eq!((event_times_ms(&responsive), started_at.elapsed()), (vec![105, 200], ms(300)));
}
