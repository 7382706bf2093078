//! Datagram pairs: boundaries, timing, the queue limit and faults.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadBuf};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::Rate;
use tokio_shaper::link::{DatagramSocket, Handle, Link};
use tokio_shaper::test::{Timeline, assert_fair_shares};

use super::pairs::{new_link, spawn_transfer};
use test_support::paused::*;

/// Returns the sequence number of each datagram that has arrived.
fn drain_sequence_numbers(socket: &DatagramSocket) -> Vec<u32> {
    let mut buffer = [0; 4];
    Vec::from_iter(std::iter::from_fn(|| {
        socket.try_recv(&mut buffer).ok().map(|_| u32::from_be_bytes(buffer))
    }))
}

/// Sends the numbers below `datagram_count`, and returns those that arrive within a second.
async fn transfer_numbers(
    sender: &DatagramSocket,
    receiver: &DatagramSocket,
    datagram_count: u32,
) -> Vec<u32> {
    for number in 0..datagram_count {
        sender.try_send(&number.to_be_bytes()).unwrap();
    }
    sleep(secs(1)).await;
    drain_sequence_numbers(receiver)
}

/// Spawns tasks that send `count_per_ms` datagrams of `size` bytes in each millisecond and receive them. Returns the
/// timeline of received bytes.
pub(super) fn spawn_datagram_transfer(
    (sender, receiver): (DatagramSocket, DatagramSocket),
    size: usize,
    count_per_ms: usize,
) -> Timeline {
    let timeline = Timeline::new();
    let receiver_timeline = timeline.clone();
    tokio::spawn(async move {
        let payload = vec![0; size];
        loop {
            for _ in 0..count_per_ms {
                sender.send(&payload).await.unwrap();
            }
            sleep(ms(1)).await;
        }
    });
    tokio::spawn(async move {
        let mut buffer = vec![0; size];
        loop {
            receiver_timeline.record(receiver.recv(&mut buffer).await.unwrap() as u64);
        }
    });
    timeline
}

#[track_caller]
fn assert_binomial(actual_count: usize, trial_count: u32, probability: f64) {
    let mean = f64::from(trial_count) * probability;
    let tolerance = 3.0 * (mean * (1.0 - probability)).sqrt();
    assert!(
        (actual_count as f64 - mean).abs() <= tolerance,
        "expected {mean} ± {tolerance}, got {actual_count}"
    );
}

#[tokio::test(start_paused = true)]
async fn boundaries_are_kept_and_short_buffer_truncates() {
    for link in [Link::new(), new_link(100_000, 5).jitter(ms(50))] {
        let (client, server) = link.datagram_pair();
        let sizes = [3, 0, 65_507, 1, 1_461, 0];
        for size in sizes.into_iter().chain([9, 9, 2]) {
            assert_eq!(client.send(&random_bytes(size)).await.unwrap(), size);
        }
        let mut buffer = vec![0; 70_000];
        for size in sizes {
            let len = server.recv(&mut buffer).await.unwrap();
            assert!(buffer[..len] == random_bytes(size));
        }
        assert_eq!(server.recv(&mut buffer[..4]).await.unwrap(), 4);
        assert_eq!(buffer[..4], random_bytes(9)[..4]);
        assert_eq!(server.recv(&mut []).await.unwrap(), 0);
        let mut read_buf = ReadBuf::new(&mut buffer);
        poll_fn(|cx| server.poll_recv(cx, &mut read_buf)).await.unwrap();
        assert_eq!(read_buf.filled(), random_bytes(2));
        assert_eq!(server.try_recv(&mut buffer).unwrap_err().kind(), ErrorKind::WouldBlock);

        let error = client.send(&buffer[..65_508]).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(error.to_string(), "a datagram must be at most 65507 bytes, got 65508 bytes");
    }
}

#[tokio::test(start_paused = true)]
async fn each_datagram_arrives_after_its_transmission_time_and_latency() {
    let (client, server) = new_link(100_000, 50).datagram_pair();
    for (sender, receiver) in [(&client, &server), (&server, &client)] {
        let start = Instant::now();
        for size in [100, 200, 5_000, 100] {
            sender.send(&vec![0; size]).await.unwrap();
        }
        assert_eq!(start.elapsed(), ms(0));
        for expected_ms in [51, 53, 103, 104] {
            receiver.recv(&mut []).await.unwrap();
            assert_eq!(start.elapsed(), ms(expected_ms));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn datagram_floods_and_stream_get_equal_shares_of_whole_rate() {
    let link = new_link(300_000, 20);
    let timelines = [
        spawn_datagram_transfer(link.datagram_pair(), 100, 2),
        spawn_datagram_transfer(link.datagram_pair(), 9_000, 1),
        spawn_transfer(link.pair(), 4_096),
    ];
    sleep(secs(5)).await;
    assert_fair_shares(timelines.iter().zip([1; 3]), 0.03);
    Timeline::merge(&timelines).during(ms(20)..).assert_rate(Rate::per_second(300_000), 0.01);
}

#[tokio::test(start_paused = true)]
async fn newest_datagrams_are_dropped_beyond_queue_limit() {
    let link = new_link(1_000, 50).queue_limit(43);
    let (client, server) = link.datagram_pair();
    for _ in 0..2 {
        assert_eq!(transfer_numbers(&client, &server, 25).await, Vec::from_iter(0..10));
    }
    let stats = link.up().datagram_stats();
    assert_eq!([stats.sent, stats.delivered, stats.dropped, stats.lost], [50, 20, 30, 0]);
    assert_eq!(link.down().datagram_stats(), Default::default());

    link.handle().clear_rate();
    assert_eq!(transfer_numbers(&client, &server, 25).await.len(), 25);
    link.handle().stall();
    assert_eq!(transfer_numbers(&client, &server, 25).await, [0; 0]);
    link.handle().resume();
    assert_eq!(measure_duration(server.recv(&mut [])).await, ms(50));
    assert_eq!(drain_sequence_numbers(&server), Vec::from_iter(1..10));
}

#[tokio::test(start_paused = true)]
async fn default_limits_bound_queue_and_unread_datagrams() {
    let payload = vec![0; 50_000];
    for (link, expected_count) in [(new_link(MB, 0), 5), (new_link(100 * MB, 0), 200), (Link::new(), 1_341)] {
        let (client, _server) = link.datagram_pair();
        for _ in 0..1_400 {
            client.try_send(&payload).unwrap();
        }
        sleep(secs(1)).await;
        let stats = link.handle().datagram_stats();
        assert_eq!([stats.delivered, stats.dropped], [expected_count, 1_400 - expected_count]);
    }
}

#[tokio::test(start_paused = true)]
async fn lost_fraction_matches_probability() {
    let link = Link::new().loss(0.02);
    let (client, server) = link.datagram_pair();
    let lost_count = 100_000 - transfer_numbers(&client, &server, 100_000).await.len();
    assert_binomial(lost_count, 100_000, 0.02);
    assert_eq!(link.handle().datagram_stats().lost, lost_count as u64);
}

#[tokio::test(start_paused = true)]
async fn duplicated_and_reordered_fractions_match_probabilities() {
    for link in [Link::new(), new_link(MB, 30).jitter(ms(10))] {
        let (client, server) = link.datagram_pair();
        link.handle().set_duplicate(0.1);
        let mut numbers = transfer_numbers(&client, &server, 10_000).await;
        assert_binomial(numbers.len() - 10_000, 10_000, 0.1);
        assert_eq!(link.handle().datagram_stats().duplicated, numbers.len() as u64 - 10_000);
        numbers.dedup();
        assert!(numbers.into_iter().eq(0..10_000));

        link.handle().set_duplicate(0.0);
        link.handle().set_reorder(0.25);
        let mut numbers = transfer_numbers(&client, &server, 10_000).await;
        assert_binomial(numbers.windows(2).filter(|pair| pair[0] == pair[1] + 1).count(), 10_000, 0.25);
        numbers.sort_unstable();
        assert!(numbers.into_iter().eq(0..10_000));
    }
}

#[tokio::test(start_paused = true)]
async fn reordered_datagram_waits_at_most_100_ms_for_next() {
    let link = Link::new().latency(ms(50)).reorder(1.0);
    let (client, server) = link.datagram_pair();
    client.send(&[]).await.unwrap();
    assert_eq!(measure_duration(server.recv(&mut [])).await, ms(150));
    for (gap_ms, expected_numbers) in [(99, [1, 0]), (101, [0, 1])] {
        link.up().set_reorder(1.0);
        client.send(&0_u32.to_be_bytes()).await.unwrap();
        link.up().set_reorder(0.0);
        sleep(ms(gap_ms)).await;
        client.send(&1_u32.to_be_bytes()).await.unwrap();
        sleep(secs(1)).await;
        assert_eq!(drain_sequence_numbers(&server), expected_numbers);
    }
}

#[tokio::test(start_paused = true)]
async fn faults_depend_on_seed_and_not_on_other_traffic() {
    let run_transfer = async |seed, has_other_traffic| {
        let link = Link::new().jitter(ms(9)).loss(0.1).duplicate(0.1).reorder(0.1).seed(seed);
        let (client, server) = link.datagram_pair();
        if has_other_traffic {
            transfer_numbers(&server, &client, 99).await;
            let (other_client, other_server) = link.datagram_pair();
            transfer_numbers(&other_client, &other_server, 99).await;
        }
        transfer_numbers(&client, &server, 1_000).await
    };
    let numbers = run_transfer(1, false).await;
    assert!(numbers == run_transfer(1, true).await);
    assert!(numbers != run_transfer(2, false).await);
}

#[tokio::test(start_paused = true)]
async fn loss_changes_per_direction_and_spares_streams() {
    let link = Link::new().latency(ms(5)).loss(1.0).duplicate(1.0);
    let (client, server) = link.datagram_pair();
    link.down().set_loss(0.0);
    assert_eq!(transfer_numbers(&client, &server, 2).await, [0; 0]);
    assert_eq!(transfer_numbers(&server, &client, 2).await, [0, 0, 1, 1]);
    let (mut writer, mut reader) = link.pair();
    writer.write_all(b"intact").await.unwrap();
    drop(writer);
    let mut text = String::new();
    reader.read_to_string(&mut text).await.unwrap();
    assert_eq!(text, "intact");
}

#[test]
fn invalid_probability_panics_with_name_and_value() {
    type Setter = fn(&Handle, f64);
    let setters: [(&str, Setter); 3] =
        [("loss", Handle::set_loss), ("duplicate", Handle::set_duplicate), ("reorder", Handle::set_reorder)];
    for (name, set_probability) in setters {
        for probability in [-0.1, 2.0, f64::NAN] {
            assert_eq!(
                catch_panic_message(|| set_probability(&Link::new().up(), probability)),
                format!(
                    "the {name} `probability` must be between 0 and 1, such as 0.02 for 2%, got {probability}"
                )
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn dropped_sender_delivers_its_queue_and_dropped_receiver_releases_bandwidth() {
    let link = new_link(100_000, 0);
    let (first_client, first_server) = link.datagram_pair();
    let (second_client, second_server) = link.datagram_pair();
    first_client.send(&[0; 50_000]).await.unwrap();
    second_client.send(&[0; 2_000]).await.unwrap();
    drop((first_server, second_client));
    assert_eq!(measure_duration(second_server.recv(&mut [])).await, ms(20));
    first_client.send(&[]).await.unwrap();
    let stats = link.handle().datagram_stats();
    assert_eq!([stats.sent, stats.delivered, stats.dropped], [3, 1, 2]);
}

#[tokio::test(start_paused = true)]
async fn concurrent_receivers_each_get_one_datagram_despite_cancellation() {
    let (client, server) = new_link(1_000, 50).datagram_pair();
    let server = Arc::new(server);
    let tasks = [(); 3].map(|()| {
        let server = Arc::clone(&server);
        tokio::spawn(async move { server.recv(&mut [0; 9]).await.unwrap() })
    });
    sleep(ms(1)).await;
    for size in 1..=3 {
        client.send(&vec![0; size]).await.unwrap();
    }
    timeout(ms(10), server.recv(&mut [])).await.unwrap_err();
    let sizes = timeout(ms(47), futures_util::future::try_join_all(tasks)).await.unwrap().unwrap();
    assert_eq!(sizes.iter().sum::<usize>(), 6);
}

#[tokio::test(start_paused = true)]
async fn send_and_receive_loops_yield() {
    let (client, server) = Link::new().datagram_pair();
    assert_loop_yields(async || client.send(&[]).await.unwrap()).await;
    assert_loop_yields(async || server.recv(&mut []).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn counts_and_payloads_are_consistent_under_random_reconfiguration() {
    for seed in seed_range(30) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let link = new_link(50_000, 20).loss(0.1).duplicate(0.1).reorder(0.1).queue_limit(9_000).seed(seed);
        let (client, server) = link.datagram_pair();
        let receiver = tokio::spawn(async move {
            let mut buffer = [0; 3_000];
            let mut received_count = 0;
            while let Ok(result) = timeout(secs(60), server.recv(&mut buffer)).await {
                let len = result.unwrap();
                assert!(buffer[..len] == random_bytes(len), "seed {seed}");
                received_count += 1;
            }
            received_count
        });
        for _ in 0..100 {
            let (mut writer, _reader) = link.pair();
            writer.write_all(&[0; 30]).await.unwrap();
            client.send(&random_bytes(rng.usize(..3_000))).await.unwrap();
            sleep(ms(rng.u64(..20))).await;
            super::pairs::reconfigure_randomly(&link.handle(), &mut rng);
        }
        let received_count = receiver.await.unwrap();
        let stats = link.handle().datagram_stats();
        assert_eq!(stats.delivered, received_count, "seed {seed}");
        assert_eq!(100 + stats.duplicated, stats.delivered + stats.lost + stats.dropped, "seed {seed}");
    }
}
