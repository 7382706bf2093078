//! Connections over a simulated `Link`, in paused time.

use std::io::ErrorKind::{BrokenPipe, ConnectionReset};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, split};
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::Rate;
use tokio_shaper::link::{End, Handle, Link, Trace};
use tokio_shaper::test::{Mock, Timeline, assert_fair_shares};

use test_support::paused::*;

pub(super) fn new_link(rate: u64, latency_ms: u64) -> Link {
    Link::new().rate(Rate::per_second(rate)).latency(ms(latency_ms))
}

/// Sends `len` bytes from `writer` to `reader`, checks them, and returns the time until the last one arrives.
async fn measure_transfer(writer: &mut End, reader: &mut End, len: usize) -> Duration {
    let sent = random_bytes(len);
    let mut received = vec![0; len];
    let elapsed = measure_duration(async {
        tokio::try_join!(writer.write_all(&sent), reader.read_exact(&mut received)).unwrap()
    })
    .await;
    assert!(sent == received);
    elapsed
}

/// Spawns tasks that write buffers of `size` bytes indefinitely and read them, and returns the timeline of
/// reads.
pub(super) fn spawn_transfer((mut writer, reader): (End, End), size: usize) -> Timeline {
    let timeline = Timeline::new();
    let mut reader = timeline.watch_reads(reader);
    tokio::spawn(async move { while writer.write_all(&vec![0; size]).await.is_ok() {} });
    tokio::spawn(async move { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await });
    timeline
}

pub(super) fn reconfigure_randomly(handle: &Handle, rng: &mut fastrand::Rng) {
    match rng.u8(..10) {
        0..3 => handle.set_rate(Rate::per_second(rng.u64(1_000..300_000))),
        3..5 => handle.set_latency(ms(rng.u64(..200))),
        5 => handle.set_jitter(ms(rng.u64(..50))),
        6 => handle.clear_rate(),
        7 => handle.replay(Trace::from_mahimahi("0\n9\n9\n40").unwrap()),
        _ => handle.stall_for(ms(rng.u64(..99))),
    }
}

#[tokio::test(start_paused = true)]
async fn transfer_takes_size_over_rate_plus_latency_regardless_of_idle_time() {
    for (rate, latency_ms, len) in
        [(100_000, 50, 5_000), (10, 0, 7), (1_000, 3_000, 100_000), (1 << 30, 20, 1 << 25), (777, 9, 1)]
    {
        let (mut client, mut server) = new_link(rate, latency_ms).pair();
        let expected_ms = latency_ms + (len as u64 * 1_000).div_ceil(rate);
        for _ in 0..2 {
            assert_eq!(
                [
                    measure_transfer(&mut client, &mut server, len).await,
                    measure_transfer(&mut server, &mut client, len).await
                ],
                [ms(expected_ms); 2]
            );
            sleep(secs(9)).await;
        }
    }
    let (mut client, mut server) = Link::new().pair();
    assert_eq!(measure_transfer(&mut client, &mut server, 1 << 20).await, ms(0));
}

#[tokio::test(start_paused = true)]
async fn directions_have_independent_rates_and_latencies() {
    let link = new_link(100_000, 10);
    link.up().set_rate(Rate::per_second(10_000));
    link.down().set_latency(ms(300));
    spawn_transfer(link.pair(), 999);
    let (mut client, mut server) = link.pair();
    assert_eq!(measure_transfer(&mut server, &mut client, 50_000).await, ms(800));
    assert_duration_near(measure_transfer(&mut client, &mut server, 50_000).await, 10_010, 50);
}

#[tokio::test(start_paused = true)]
async fn jitter_preserves_order_stays_in_bounds_and_depends_on_seed() {
    let delays = async |seed| {
        let (mut client, mut server) = Link::new().latency(ms(50)).jitter(ms(10)).seed(seed).pair();
        let mut delays = Vec::new();
        for _ in 0..300 {
            delays.push(measure_transfer(&mut client, &mut server, 9).await);
        }
        delays
    };
    let first_delays = delays(1).await;
    assert!(first_delays == delays(1).await);
    assert!(first_delays != delays(2).await);
    assert_eq!([first_delays.iter().min(), first_delays.iter().max()], [Some(&ms(51)), Some(&ms(60))]);
    let (mut client, mut server) = new_link(MB, 50).jitter(ms(200)).pair();
    assert_duration_near(measure_transfer(&mut client, &mut server, 3_000_000).await, 3_150, 100);
}

#[tokio::test(start_paused = true)]
async fn latency_does_not_reduce_throughput_and_stalled_reader_blocks_only_its_writer() {
    let link = new_link(MB, 2_000);
    let (mut writer, _reader) = link.pair();
    let write_timeline = Timeline::new();
    let read_timeline = spawn_transfer(link.pair(), 100);
    assert!(
        timeout(secs(20), write_timeline.watch(&mut writer).write_all(&random_bytes(9_000_000)))
            .await
            .is_err()
    );
    assert!((2 * MB..2 * MB + 128 * KIB).contains(&write_timeline.total()), "{}", write_timeline.total());
    read_timeline.during(secs(8)..secs(20)).assert_rate(Rate::per_second(MB), 0.001);
    read_timeline.during(secs(8)..).assert_even(ms(100), 0.03);
}

#[tokio::test(start_paused = true)]
async fn connections_share_rate_equally_regardless_of_buffer_size() {
    let link = new_link(200_000, 30);
    let timelines = [7, 500, 4_096, 1 << 20].map(|size| spawn_transfer(link.pair(), size));
    sleep(secs(20)).await;
    assert_fair_shares(timelines.iter().zip([1; 4]), 0.05);
    Timeline::merge(&timelines).assert_rate(Rate::per_second(200_000), 0.003);
    let (mut client, mut server) = link.pair();
    assert!(measure_transfer(&mut client, &mut server, 1).await <= ms(30 + 60));
}

#[tokio::test(start_paused = true)]
async fn eof_follows_data_and_reverse_direction_stays_open() {
    let (mut client, mut server) = new_link(100_000, 50).pair();
    let start = Instant::now();
    let mut received = Vec::new();
    client.write_all(&random_bytes(1_000)).await.unwrap();
    client.shutdown().await.unwrap();
    server.read_to_end(&mut received).await.unwrap();
    assert_eq!(received, random_bytes(1_000));
    assert_eq!(start.elapsed(), ms(60));
    assert_eq!(client.write(b"x").await.unwrap_err().kind(), BrokenPipe);
    assert_eq!(measure_transfer(&mut server, &mut client, 1_000).await, ms(60));

    drop(client);
    let failing_write = async {
        assert_eq!(server.write_all(&random_bytes(9_000_000)).await.unwrap_err().kind(), BrokenPipe)
    };
    assert_eq!(measure_duration(failing_write).await, ms(100));
}

#[tokio::test(start_paused = true)]
async fn reconfiguration_and_stall_apply_to_transfer_in_progress() {
    type Change = fn(&Link);
    let changes: [(Change, u64); 6] = [
        (|link| link.handle().set_rate(Rate::per_second(1_000)), 5_550),
        (|link| link.up().set_rate(Rate::per_second(50_000)), 650),
        (|link| link.handle().clear_rate(), 551),
        (|link| link.handle().stall_for(secs(3)), 4_050),
        (|link| link.down().stall(), 1_050),
        (|link| link.handle().set_latency(ms(500)), 1_500),
    ];
    for (change, expected_ms) in changes {
        let link = new_link(10_000, 50);
        let (mut client, mut server) = link.pair();
        let (elapsed, ()) = tokio::join!(measure_transfer(&mut client, &mut server, 10_000), async {
            sleep(ms(500)).await;
            change(&link);
        });
        assert_duration_near(elapsed, expected_ms, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn rate_change_in_every_millisecond_preserves_throughput_and_shares() {
    for rate in [100, 100_000] {
        let link = new_link(rate, 5);
        let timelines = [(); 2].map(|()| spawn_transfer(link.pair(), 999));
        for multiplier in [1, 1, 4].into_iter().cycle().take(2_000) {
            link.up().set_rate(Rate::per_second(multiplier * rate));
            sleep(ms(1)).await;
        }
        Timeline::merge(&timelines).assert_rate(Rate::per_second(2 * rate), 0.01);
        assert_fair_shares(timelines.iter().zip([1; 2]), 0.05);
    }
}

#[tokio::test(start_paused = true)]
async fn stall_or_zero_rate_blocks_transfer_without_data_loss() {
    for link in [Link::new(), new_link(1_000, 5)] {
        let (mut client, mut server) = link.pair();
        let handle = link.handle();
        handle.stall();
        client.write_all(b"ab").await.unwrap();
        assert!(timeout(secs(999), server.read_u8()).await.is_err());
        handle.set_rate(Rate::per_second(0));
        handle.resume();
        assert!(timeout(secs(999), server.read_u8()).await.is_err());
        handle.set_rate(Rate::per_second(1_000));
        assert_eq!(timeout(ms(8), server.read_u16()).await.unwrap().unwrap().to_be_bytes(), *b"ab");
    }
}

#[tokio::test(start_paused = true)]
async fn cut_fails_open_connections_but_not_later_ones() {
    let link = new_link(10_000, 50);
    let (mut client, mut server) = link.pair();
    let mut received = Vec::new();
    let disconnect = async {
        sleep(ms(550)).await;
        link.handle().cut(ConnectionReset);
    };
    let sent = random_bytes(99_999);
    let (write_result, read_result, ()) =
        tokio::join!(client.write_all(&sent), server.read_to_end(&mut received), disconnect);
    let errors = [write_result.unwrap_err(), read_result.unwrap_err(), client.read_u8().await.unwrap_err()];
    assert_eq!(errors.map(|error| error.kind()), [ConnectionReset; 3]);
    assert_eq!(&received[..], &sent[..5_000]);

    for byte_count in [0, 1_234] {
        link.down().cut_after(byte_count, ConnectionReset);
        let (mut client, mut server) = link.pair();
        let mut received = Vec::new();
        measure_transfer(&mut client, &mut server, 2_000).await;
        let (write_result, read_result) =
            tokio::join!(server.write_all(&sent), client.read_to_end(&mut received));
        assert_eq!([write_result.unwrap_err().kind(), read_result.unwrap_err().kind()], [ConnectionReset; 2]);
        assert_eq!(received, sent[..byte_count as usize]);
    }
    let (mut client, mut server) = link.pair();
    assert_eq!(measure_transfer(&mut server, &mut client, 2_000).await, ms(250));
}

#[tokio::test(start_paused = true)]
async fn wrapped_stream_delivers_all_data_and_propagates_errors() {
    let link = new_link(100_000, 50);
    let (local, mut peer) = tokio::io::duplex(64);
    let mut received = Vec::new();
    let mut local = link.wrap(local);
    let round_trip = async {
        local.write_all(&random_bytes(5_000)).await.unwrap();
        peer.read_exact(&mut [0; 5_000]).await.unwrap();
        peer.write_all(&random_bytes(5_000)).await.unwrap();
        local.read_exact(&mut [0; 5_000]).await.unwrap();
    };
    assert_eq!(measure_duration(round_trip).await, ms(200));
    local.write_all(&random_bytes(3_000)).await.unwrap();
    drop(local);
    peer.write_all(b"too late").await.unwrap();
    peer.read_to_end(&mut received).await.unwrap();
    sleep(secs(1)).await;
    assert_eq!(received, random_bytes(3_000));
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);

    let mut failing = link.wrap(Mock::new().fail_after(700, ConnectionReset));
    let mut received = Vec::new();
    assert_eq!(failing.read_to_end(&mut received).await.unwrap_err().kind(), ConnectionReset);
    assert_eq!(received.len(), 700);
    assert_eq!(failing.write_all(&random_bytes(99_999)).await.unwrap_err().kind(), ConnectionReset);
}

#[tokio::test(start_paused = true)]
async fn data_is_intact_under_random_reconfiguration_and_cancellation() {
    for seed in seed_range(60) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let link = new_link(50_000, 20).seed(seed);
        let sent = random_bytes(200_000);
        let (client, server) = link.pair();
        let handle = link.handle();
        let mut change_rng = rng.fork();
        let mut size_rng = rng.fork();
        let reconfigure_task = tokio::spawn(async move {
            loop {
                sleep(ms(change_rng.u64(1..90))).await;
                reconfigure_randomly(&handle, &mut change_rng);
            }
        });
        let (mut client_reader, mut client_writer) = split(client);
        let (mut echo_reader, mut echo_writer) = split(server);
        tokio::spawn(async move { tokio::io::copy(&mut echo_reader, &mut echo_writer).await });
        let mut remaining = &sent[..];
        let mut received = Vec::new();
        let write = async {
            while !remaining.is_empty() {
                let write = client_writer.write(&remaining[..remaining.len().min(size_rng.usize(1..3_000))]);
                if let Ok(result) = timeout(ms(3), write).await {
                    remaining = &remaining[result.unwrap()..];
                }
            }
            client_writer.shutdown().await.unwrap();
        };
        let read = async {
            loop {
                let result = timeout(ms(rng.u64(1..9)), client_reader.read_buf(&mut received)).await;
                // A timeout cancels the read, which is then retried.
                if let Ok(result) = result {
                    let byte_count = result.unwrap();
                    if byte_count == 0 {
                        break;
                    }
                }
            }
        };
        timeout(secs(60), async { tokio::join!(write, read) }).await.unwrap();
        assert!(received == sent, "seed {seed}");
        reconfigure_task.abort();
    }
}

#[tokio::test(start_paused = true)]
async fn cut_releases_bandwidth_and_lowered_rate_applies_without_gaps() {
    let link = new_link(100_000, 5);
    for _ in 0..100 {
        spawn_transfer(link.pair(), 9_999);
    }
    sleep(secs(1)).await;
    link.handle().cut(ConnectionReset);
    let (mut client, mut server) = link.pair();
    assert_eq!(measure_transfer(&mut client, &mut server, 100).await, ms(6));

    for initial_rate in [0, 100 * MB] {
        let link = new_link(initial_rate, 10);
        let timeline = spawn_transfer(link.pair(), 1 << 20);
        sleep(ms(50)).await;
        link.handle().set_rate(Rate::per_second(10_000));
        sleep(secs(30)).await;
        timeline.during(ms(100)..secs(30)).assert_rate(Rate::per_second(10_000), 0.01);
        timeline.during(ms(100)..secs(30)).assert_longest_gap(ms(11));
    }
}

#[tokio::test(start_paused = true)]
async fn dropped_wrapped_stream_closes_while_peer_is_writing() {
    let (local, peer) = tokio::io::duplex(4_096);
    let mut local = new_link(100_000, 50).wrap(local);
    let (mut echo_reader, mut echo_writer) = split(peer);
    let echo = tokio::spawn(async move { tokio::io::copy(&mut echo_reader, &mut echo_writer).await });
    local.write_all(&random_bytes(50_000)).await.unwrap();
    drop(local);
    _ = timeout(secs(1), echo).await.unwrap();
}
