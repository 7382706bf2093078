//! Several limiters in one direction of a wrapper.

use std::io::{Read, Write};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, repeat, sink};
use tokio::time::sleep;
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, Rate, Share, Throttled, blocking};

use test_support::paused::*;

fn spawn_writer_under(limiters: &[&Limiter], buffer_size: usize, is_packet_mode: bool) -> Timeline {
    let timeline = Timeline::new();
    let socket = Throttled::new(timeline.watch(Mock::new()));
    let socket = limiters.iter().fold(socket, |socket, &limiter| socket.limit_writes(limiter.clone()));
    let mut socket = if is_packet_mode { socket.whole_packets() } else { socket };
    tokio::spawn(async move { while socket.write_all(&vec![0; buffer_size]).await.is_ok() {} });
    timeline
}

#[tokio::test(start_paused = true)]
async fn slowest_limiter_applies_in_either_order_and_all_are_charged() {
    for policies in [["100kB/s", "1MB/s"], ["1MB/s", "100kB/s"]] {
        let limiters = || policies.map(parse_limiter);
        let [first, second] = limiters();
        let mut writer = Throttled::new(sink()).limit_writes(first.clone()).limit_writes(second.clone());
        assert_duration_near(measure_duration(writer.write_all(&[0; 1_000_000])).await, 9_900, 2);
        assert_eq!((first.stats().granted, second.stats().granted), (MB, MB));

        let [first, second] = limiters();
        let mut reader = Throttled::new(repeat(0)).limit_reads(first).limit_reads(second);
        assert_duration_near(measure_duration(reader.read_exact(&mut [0; 1_000_000])).await, 9_900, 2);

        let [first, second] = limiters();
        let source = BufReader::new(repeat(0).take(MB));
        let mut reader = Throttled::new(source).limit_reads(first.clone()).limit_reads(second.clone());
        assert_duration_near(measure_duration(tokio::io::copy_buf(&mut reader, &mut sink())).await, 9_900, 2);
        assert_eq!((first.stats().granted, second.stats().granted), (MB, MB));
    }
}

#[tokio::test(start_paused = true)]
async fn writer_that_waits_for_one_limiter_debits_nothing_from_another() {
    let [open, blocked] = [parse_limiter("1000/day"), Limiter::new(Policy::blocked())];
    let timeline = spawn_writer_under(&[&open, &blocked], 100, false);
    sleep(secs(1)).await;
    assert_eq!((open.available(), timeline.total()), (1_000, 0));
    blocked.set_policy(Policy::unlimited());
    sleep(secs(1)).await;
    assert_eq!(timeline.total(), 1_000);
}

#[tokio::test(start_paused = true)]
async fn setter_replaces_all_limiters_and_refunds_peeked_bytes() {
    let limiters = [(); 2].map(|()| parse_limiter("1000/day"));
    let mut reader =
        Throttled::new(&[0; 5_000][..]).limit_reads(limiters[0].clone()).limit_reads(limiters[1].clone());
    assert_eq!(reader.fill_buf().await.unwrap().len(), 1_000);
    AsyncBufReadExt::consume(&mut reader, 300);
    reader.fill_buf().await.unwrap();
    reader.set_read_limiter(None);
    assert_eq!(reader.fill_buf().await.unwrap().len(), 4_700);
    assert_eq!(limiters.map(|limiter| limiter.available()), [700, 700]);
}

#[tokio::test(start_paused = true)]
async fn packets_above_both_bursts_get_slower_rate() {
    let limiters = [parse_limiter("100kB/s"), parse_limiter("120kB/s")];
    let timeline = spawn_writer_under(&[&limiters[0], &limiters[1]], 100_000, true);
    sleep(secs(60)).await;
    assert!(timeline.total() >= 5_900_000, "{}", timeline.total());
    timeline.assert_worst_burst(Rate::per_second(100_000), 111_000);
}

#[tokio::test(start_paused = true)]
async fn writers_under_two_saturated_limiters_fill_both_without_starving() {
    let [global, peer] = [parse_limiter("1MB/s"), parse_limiter("300kB/s")];
    let under_both = spawn_writer_under(&[&global, &peer], 16_000, false);
    let under_peer = spawn_writer_under(&[&peer], 16_000, false);
    let under_global = spawn_writer_under(&[&global], 16_000, false);
    sleep(secs(60)).await;
    Timeline::merge([&under_both, &under_peer]).assert_obeys(&peer.policy());
    Timeline::merge([&under_both, &under_global]).assert_obeys(&global.policy());
    let totals = [&under_both, &under_peer, &under_global].map(Timeline::total);
    assert!(
        totals[0] >= 8 * MB && totals[0] + totals[1] >= 17_500_000 && totals[0] + totals[2] >= 58 * MB,
        "{totals:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn writer_gets_its_share_of_limiters_with_very_different_bursts() {
    for is_reversed in [false, true] {
        let mut limiters = [new_drained_bucket(100_000, MB), new_drained_bucket(120_000, 1_000)];
        if is_reversed {
            limiters.reverse();
        }
        let under_both = spawn_writer_under(&[&limiters[0], &limiters[1]], 65_536, false);
        for limiter in &limiters {
            spawn_writer(limiter, 65_536);
        }
        sleep(secs(5)).await;
        under_both.during(secs(2)..secs(5)).assert_rate(Rate::per_second(50_000), 0.15);
    }
}

#[tokio::test(start_paused = true)]
async fn limiter_on_several_paths_is_charged_once() {
    let cases: [&[usize]; 8] =
        [&[0, 0], &[0, 1], &[1, 0], &[1, 2], &[1, 2, 3], &[1, 3, 2], &[2, 1, 3], &[0, 2, 1, 2]];
    for indices in cases {
        for (buffer_size, is_packet_mode) in [(16_000, false), (8_000, true), (30_000, true)] {
            let link = new_drained_bucket(100_000, 10_000);
            let [user, host] = [(); 2].map(|()| link.child(bucket_policy(200_000, 20_000)));
            let file = host.child(Policy::unlimited());
            let limiters = [&link, &user, &host, &file];
            let selected = Vec::from_iter(indices.iter().map(|&index| limiters[index]));
            let timeline = spawn_writer_under(&selected, buffer_size, is_packet_mode);
            sleep(ms(1_250)).await;
            link.set_policy(Policy::blocked());
            let total = timeline.total();
            assert!((120_000..=125_000).contains(&total), "{indices:?}, {buffer_size}: {total}");
            for limiter in selected.iter().chain([&&link]) {
                // The count includes the tokens that the next packet has accumulated.
                let granted = limiter.stats().granted;
                assert!((total..=125_000).contains(&granted), "{indices:?}, {buffer_size}: {granted}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn writer_under_two_siblings_gets_its_share_of_parent_and_obeys_both() {
    for (host_rate, expected_rate) in [(90_000, 50_000), (20_000, 20_000)] {
        let link = new_drained_bucket(100_000, 10_000);
        let [user, host] = [80_000, host_rate].map(|rate| link.child(bucket_policy(rate, rate / 10)));
        let under_both = spawn_writer_under(&[&user, &host], 16_000, false);
        let under_link = spawn_writer_under(&[&link], 16_000, false);
        sleep(secs(10)).await;
        under_both.assert_rate(Rate::per_second(expected_rate), 0.03);
        under_both.assert_obeys(&host.policy());
        Timeline::merge([&under_both, &under_link]).assert_rate(Rate::per_second(100_000), 0.01);
    }
}

/// The bandwidth guide's recipe for a sync client.
#[tokio::test(start_paused = true)]
async fn foreground_transfer_gets_whole_rate_of_its_peer() {
    let global = parse_limiter("1MB/s");
    let peers = [(); 5].map(|()| parse_limiter("400kB/s"));
    let spawn_transfer = |peer: &Limiter, priority| {
        let share = Share::default().priority(priority);
        let limiters = [&global, peer].map(|limiter| limiter.child_with(Policy::unlimited(), share));
        spawn_writer_under(&[&limiters[0], &limiters[1]], 16_000, false)
    };
    let mut transfers = Vec::from_iter(peers.iter().chain(&peers).map(|peer| spawn_transfer(peer, 0)));
    sleep(secs(10)).await;
    let foreground = spawn_transfer(&peers[0], 1);
    sleep(secs(30)).await;
    assert!(foreground.total() >= 30 * 388_000, "{}", foreground.total());
    Timeline::merge([&foreground]).assert_obeys(&peers[0].policy());
    transfers.push(foreground);
    let granted = global.stats().granted;
    assert!((39 * MB..=40_110_000).contains(&granted), "{granted}");
    assert_eq!(transfers.iter().map(Timeline::total).sum::<u64>(), granted);
}

#[test]
fn blocking_wrapper_waits_for_every_limiter() {
    for slow_index in 0..2 {
        let mut limiters = [(); 2].map(|()| new_bucket(1_000 * MB, MB));
        limiters[slow_index] = new_drained_bucket(100_000, 1_000);
        let [first, second] = limiters.clone();
        let start = std::time::Instant::now();
        let mut writer = blocking::Throttled::new(std::io::sink())
            .limit_writes(first.clone())
            .limit_writes(second.clone());
        writer.write_all(&[0; 3_000]).unwrap();
        let mut reader = blocking::Throttled::new(std::io::repeat(0)).limit_reads(first).limit_reads(second);
        reader.read_exact(&mut [0; 3_000]).unwrap();
        assert!(start.elapsed() >= ms(58), "{:?}", start.elapsed());
        assert_eq!(limiters.map(|limiter| limiter.stats().granted), [6_000; 2]);
    }
}
