//! Fair sharing of one limiter among flows (promise 4).

use futures_util::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tokio_shaper::test::{Mock, Timeline, assert_fair_shares};
use tokio_shaper::{Limiter, Policy, Rate, ShapeStreamExt, Share, Throttled};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn writers_get_equal_shares_regardless_of_buffer_size() {
    for (rate, burst, seconds) in [(MB, 64 * KIB, 30), (100 * MB, MB, 2), (MB, 1, 10)] {
        let limiter = new_bucket(rate, burst);
        let writers = [1, 16, 64].map(|buffer_kib| spawn_writer(&limiter, buffer_kib * KIB));
        sleep(secs(seconds)).await;
        limiter.pause_for(secs(1_000));
        assert_fair_shares(writers.iter().map(|writer| (writer, 1)), 0.01);
        Timeline::merge(&writers).assert_rate(Rate::per_second(rate), 0.006);
        Timeline::merge(&writers).assert_obeys(&limiter.policy());
    }
}

#[tokio::test(start_paused = true)]
async fn direct_acquires_share_one_flow() {
    let limiter = new_drained_bucket(100_000, 1_000);
    let items = Timeline::new();
    let throttled_stream = stream::repeat(()).throttled(limiter.clone());
    tokio::spawn(items.watch(throttled_stream).count());
    let flows = [spawn_acquire_loops(&limiter, 500, 1), spawn_writer(&limiter, 4 * KIB), items];
    sleep(secs(3)).await;
    assert_fair_shares(flows.iter().map(|flow| (flow, 1)), 0.01);
    Timeline::merge(&flows).assert_rate(Rate::per_second(100_000), 0.002);
}

#[tokio::test(start_paused = true)]
async fn request_above_burst_shares_rate_with_other_flows() {
    let limiter = new_drained_bucket(10_000, 1_000);
    let writer = spawn_writer(&limiter, KIB);
    assert_duration_near(measure_duration(limiter.acquire(50_000)).await, 10_000, 60);
    writer.assert_longest_gap(ms(100));
}

#[tokio::test(start_paused = true)]
async fn sparse_flow_has_low_latency_beside_1000_backlogged_flows() {
    let limiter = Limiter::new(Policy::bandwidth(Rate::per_second(MB)));
    let downloads: Vec<_> =
        (0..1_000).map(|index| spawn_writer(&limiter, if index == 9 { 3 } else { 64 * KIB })).collect();
    let (local, mut peer) = tokio::io::duplex(1_024);
    let mut terminal = Throttled::new(local).limit_writes(limiter.clone()).limit_reads(limiter.clone());
    for round in 0..100 {
        sleep(ms(37)).await;
        let elapsed = measure_duration(async {
            terminal.write_all(b"\x1b[").await.unwrap();
            terminal.write_all(b"A").await.unwrap();
        })
        .await;
        assert!(elapsed <= ms(3));
        // The size of a read is unknown in advance, so it is queued among the first dispatches of the downloads.
        if round > 15 {
            peer.write_all(b"x").await.unwrap();
            let elapsed = measure_duration(terminal.read(&mut [0; 8_192])).await;
            assert!(elapsed < ms(50), "read took {elapsed:?} in round {round}");
        }
    }
    Timeline::merge(&downloads).assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn continuous_new_flows_do_not_starve_backlogged_flow() {
    let limiter = new_drained_bucket(100_000, 10_000);
    let download = spawn_writer(&limiter, 64 * KIB);
    for _ in 0..9 {
        let limiter = limiter.clone();
        tokio::spawn(async move {
            let new_socket = || Throttled::new(Mock::new()).limit_writes(limiter.clone());
            while new_socket().write_all(&[0; 100]).await.is_ok() {}
        });
    }
    sleep(secs(20)).await;
    // An equal share is 10,000 B/s, but each competing write is a new flow, which is dispatched first.
    download.assert_rate(Rate::per_second(7_500), 0.4);
    download.assert_longest_gap(ms(200));
}

#[tokio::test(start_paused = true)]
async fn short_flows_with_several_writes_do_not_starve_backlogged_flow() {
    let cases: [(&[usize], u32); 7] = [
        (&[100; 2], 1),
        (&[50; 4], 1),
        (&[256; 2], 1),
        (&[512, 8], 1),
        (&[8, 512], 1),
        (&[8, 512, 512, 512, 512], 1),
        (&[500; 4], 10),
    ];
    for (write_lens, weight) in cases {
        let limiter = new_drained_bucket(20_000, 2_000);
        let download = spawn_writer(&limiter, 64 * KIB);
        for _ in 0..3 {
            let limiter = limiter.clone();
            tokio::spawn(async move {
                loop {
                    let child = limiter.child_with(Policy::unlimited(), Share::default().weight(weight));
                    let mut socket = Throttled::new(Mock::new()).limit_writes(child);
                    for &len in write_lens {
                        socket.write_all(&[0; 512][..len]).await.unwrap();
                    }
                }
            });
        }
        sleep(secs(6)).await;
        limiter.set_policy(Policy::blocked());
        let fair_tokens = 5 * 20_000 / u64::from(1 + 3 * weight);
        let tokens = download.during(secs(1)..).total();
        assert!(tokens >= fair_tokens * 4 / 10, "{write_lens:?}: {tokens} of {fair_tokens} tokens");
    }
}

#[tokio::test(start_paused = true)]
async fn flow_that_yields_to_runtime_keeps_its_share_of_window() {
    let limiter = Limiter::new(Policy::fixed_window(Rate::per_second(100_000)).initial(0));
    // The first flow exhausts its task's cooperative budget several times per window.
    let flows = [50, 16_000].map(|buffer_size| {
        let timeline = Timeline::new();
        let mut socket = Throttled::new(timeline.watch(tokio::io::sink())).limit_writes(limiter.clone());
        tokio::spawn(async move { while socket.write_all(&vec![0; buffer_size]).await.is_ok() {} });
        timeline
    });
    sleep(ms(5_500)).await;
    assert_fair_shares(flows.iter().map(|flow| (flow, 1)), 0.05);
    assert_eq!(Timeline::merge(&flows).total(), 500_000);
}

#[tokio::test(start_paused = true)]
async fn frequent_small_writes_do_not_slow_backlogged_flow() {
    let limiter = new_drained_bucket(MB, 10_000);
    let download = spawn_writer(&limiter, 64 * KIB);
    for _ in 0..10 {
        let mut socket = Throttled::new(Mock::new()).limit_writes(limiter.clone());
        tokio::spawn(async move {
            while socket.write_all(b"x").await.is_ok() {
                sleep(ms(1)).await;
            }
        });
    }
    sleep(secs(5)).await;
    download.assert_rate(Rate::per_second(990_000), 0.005);
}

#[tokio::test(start_paused = true)]
async fn early_and_late_flows_get_equal_shares() {
    let limiter = new_drained_bucket(100, 100);
    let spawn_stream = || {
        let timeline = Timeline::new();
        tokio::spawn(timeline.watch(stream::repeat(()).throttled(limiter.clone())).count());
        timeline
    };
    let early_flow = spawn_stream();
    sleep(secs(100)).await;
    let late_flow = spawn_stream();
    sleep(secs(1)).await;
    assert_fair_shares([(&early_flow.during(secs(100)..), 1), (&late_flow, 1)], 0.03);
}
