//! `Throttled` over in-memory readers and writers.

use std::io::{Cursor, ErrorKind, IoSlice, SeekFrom};
use std::pin::Pin;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncSeekExt, AsyncWrite, AsyncWriteExt, BufReader, ReadBuf,
    duplex,
};
use tokio::time::{sleep, timeout};
use tokio_shaper::test::{Mock, Timeline};
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn large_write_matches_rate_without_long_gaps() {
    let limiter = new_bucket(100 * KIB, 16 * KIB);
    let timeline = Timeline::new();
    let mut socket = Throttled::new(timeline.watch(Vec::new())).limit_writes(limiter.clone());
    let data = random_bytes(4 << 20);
    assert_eq!(measure_duration(socket.write_all(&data)).await, ms(40_800));
    timeline.assert_longest_gap(ms(160));
    timeline.assert_obeys(&limiter.policy());
    assert!(socket.into_inner().into_inner() == data);
}

#[tokio::test(start_paused = true)]
async fn single_writer_averages_at_least_eighth_of_burst_per_write() {
    for (rate, burst) in [(MB, 100_000), (1_000, 64 * KIB), (100 * MB, MB)] {
        for buffer_size in [burst * 3 / 10, burst, 10 * burst] {
            let limiter = new_drained_bucket(rate, burst);
            let timeline = spawn_writer(&limiter, buffer_size);
            sleep(ms(burst * 30_000 / rate)).await;
            limiter.set_policy(Policy::blocked());
            assert!(timeline.total() / timeline.events().len() as u64 >= burst / 8);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn empty_io_flush_and_shutdown_complete_on_blocked_limiter() {
    let blocked = Limiter::new(Policy::blocked());
    let (local, mut peer) = duplex(8);
    let mut socket = Throttled::new(local).limit_writes(blocked.clone());
    assert_eq!(socket.write(&[]).now_or_never().unwrap().unwrap(), 0);
    assert_eq!(socket.write_vectored(&[IoSlice::new(&[])]).now_or_never().unwrap().unwrap(), 0);
    assert!(socket.write(b"x").now_or_never().is_none());
    socket.flush().now_or_never().unwrap().unwrap();
    socket.shutdown().now_or_never().unwrap().unwrap();
    assert_eq!(peer.read(&mut [0; 8]).await.unwrap(), 0);

    let mut source = Throttled::new(Mock::new()).limit_reads(blocked);
    assert_eq!(source.read(&mut []).now_or_never().unwrap().unwrap(), 0);
    assert!(source.read(&mut [0]).now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn only_transferred_bytes_are_charged() {
    let cases: [(fn() -> Mock, u64); 4] = [
        (|| Mock::new().at_most(30), 30),
        (|| Mock::new().delay(secs(1)), 0),
        (|| Mock::new().fail_after(0, ErrorKind::BrokenPipe), 0),
        (|| Mock::new().end_after(0), 0),
    ];
    for (new_mock, transferred_bytes) in cases {
        let limiter = Limiter::new(bucket_policy(1, 100).initial(500));
        let new_socket =
            || Throttled::new(new_mock()).limit_writes(limiter.clone()).limit_reads(limiter.clone());
        let _ = new_socket().write(&[0; 5_000]).now_or_never();
        let _ = new_socket().write_vectored(&[IoSlice::new(&[0; 20]); 300]).now_or_never();
        let _ = new_socket().read(&mut [0; 5_000]).now_or_never();
        assert_eq!(limiter.available(), 500 - 3 * transferred_bytes);
        assert_eq!(limiter.stats().granted, 3 * transferred_bytes);
    }
}

#[tokio::test(start_paused = true)]
async fn zero_rate_grants_entire_burst() {
    let timeline = spawn_writer(&new_bucket(0, 1_001), 100);
    sleep(secs(1)).await;
    assert_eq!(timeline.total(), 1_001);
}

#[tokio::test(start_paused = true)]
async fn vectored_writes_are_truncated_in_order() {
    let data = random_bytes(50_000);
    let limiter = new_bucket(10_000, 1_000);
    let timeline = Timeline::new();
    let mut socket = Throttled::new(timeline.watch(Vec::new())).limit_writes(limiter.clone());
    assert!(socket.is_write_vectored());
    let mut slices = vec![IoSlice::new(&[]); 100];
    slices.extend(data.chunks(7).flat_map(|chunk| [IoSlice::new(chunk), IoSlice::new(&[])]));
    let mut remaining = &mut slices[..];
    while !remaining.is_empty() {
        let written = socket.write_vectored(remaining).await.unwrap();
        assert!(written > 0);
        IoSlice::advance_slices(&mut remaining, written);
    }
    assert_duration_near(timeline.end(), 4_900, 30);
    timeline.assert_obeys(&limiter.policy());
    assert!(socket.into_inner().into_inner() == data);
}

#[tokio::test(start_paused = true)]
async fn read_appends_to_partially_filled_buffer() {
    let limiter = new_bucket(1, 4);
    let mut source = Throttled::new(&b"abcdefgh"[..]).limit_reads(limiter.clone());
    let mut storage = [0; 16];
    let mut buf = ReadBuf::new(&mut storage);
    buf.put_slice(b"123");
    std::future::poll_fn(|cx| Pin::new(&mut source).poll_read(cx, &mut buf)).await.unwrap();
    assert_eq!(buf.filled(), &b"123abcd"[..]);
    assert_eq!(limiter.stats().granted, 4);
}

#[tokio::test(start_paused = true)]
async fn cancelled_reads_and_writes_lose_no_data() {
    let data = random_bytes(20_000);
    let (writer, reader) = duplex(333);
    let mut writer = Throttled::new(writer).limit_writes(new_bucket(10_000, 500));
    let mut reader = Throttled::new(reader).limit_reads(new_bucket(7_000, 300));
    let mut remaining = &data[..];
    let mut received = Vec::<u8>::new();
    let mut cancelled_count = 0;
    let mut rng = fastrand::Rng::with_seed(5);
    while received.len() < data.len() {
        let size = rng.usize(1..400);
        let call_timeout = ms(rng.u64(..15));
        match timeout(call_timeout, writer.write(&remaining[..size.min(remaining.len())])).await {
            Ok(written) => remaining = &remaining[written.unwrap()..],
            Err(_) => cancelled_count += 1,
        }
        let mut buffer = vec![0; rng.usize(1..400)];
        match timeout(call_timeout, reader.read(&mut buffer)).await {
            Ok(result) => {
                let byte_count = result.unwrap();
                assert!(byte_count > 0);
                received.extend(&buffer[..byte_count]);
            }
            Err(_) => cancelled_count += 1,
        }
    }
    assert!(received == data);
    assert!(cancelled_count > 20);
}

#[tokio::test(start_paused = true)]
async fn read_error_is_reported_at_next_dispatch() {
    let source = Mock::new().fail_after(3_000, ErrorKind::ConnectionReset);
    let mut source = Throttled::new(source).limit_reads(new_bucket(1_000, 1_000));
    let mut received = Vec::new();
    let read_all = measure_duration(async {
        assert_eq!(source.read_to_end(&mut received).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    });
    assert_duration_near(read_all.await, 2_130, 130);
    assert_eq!(received.len(), 3_000);
}

#[tokio::test(start_paused = true)]
async fn buffered_read_is_charged_for_consumed_bytes() {
    let limiter = new_bucket(100, 100);
    let data = random_bytes(1_000);
    let mut source = Throttled::new(&data[..]).limit_reads(limiter.clone());
    for _ in 0..3 {
        assert_eq!(source.fill_buf().await.unwrap(), &data[..100]);
    }
    source.consume(10);
    source.consume(5);
    assert_eq!(limiter.available(), 85);
    assert_eq!(limiter.stats().granted, 15);
    source.fill_buf().await.unwrap();
    assert_eq!(source.read_u8().await.unwrap(), data[15]);
    assert_eq!(limiter.available(), 84);
    source.fill_buf().await.unwrap();
    drop(source);
    assert_eq!(limiter.available(), 84);
}

#[tokio::test(start_paused = true)]
async fn buffered_lines_match_rate_with_slow_reader() {
    let text = "123456789\n".repeat(1_100);
    let limiter = new_bucket(1_000, 1_000);
    let timeline = Timeline::new();
    let mut source =
        Throttled::new(timeline.watch(BufReader::new(text.as_bytes()))).limit_reads(limiter.clone());
    let peeked_bytes = source.fill_buf().await.unwrap().len();
    sleep(secs(5)).await;
    source.consume(peeked_bytes);
    let mut lines = source.lines();
    while let Some(line) = lines.next_line().await.unwrap() {
        assert_eq!(line, "123456789");
    }
    assert_eq!(timeline.end(), secs(15));
    timeline.assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn seek_consumes_no_tokens() {
    let mut file = Throttled::new(Cursor::new(b"0123456789")).limit_reads(new_bucket(1, 2));
    assert_eq!(measure_duration(file.seek(SeekFrom::End(-2))).await, Duration::ZERO);
    assert_eq!(file.read_u16().now_or_never().unwrap().unwrap().to_be_bytes(), *b"89");
}

#[tokio::test(start_paused = true)]
async fn limiter_replaced_during_wait_applies_immediately() {
    let old_limiter = new_drained_bucket(1, 1_000);
    let new_limiter = new_drained_bucket(1_000, 1_000);
    let mut socket =
        Throttled::new(Mock::new()).limit_writes(old_limiter.clone()).limit_reads(old_limiter.clone());
    assert!(socket.write(&[0; 100]).now_or_never().is_none());
    assert!(socket.read(&mut [0; 100]).now_or_never().is_none());
    socket.set_write_limiter(new_limiter.clone());
    socket.set_read_limiter(None);
    assert_eq!(old_limiter.stats().waiters, 0);
    assert_eq!(measure_duration(socket.write_all(&[0; 2_000])).await, secs(2));
    assert_eq!(measure_duration(socket.read_exact(&mut [0; 2_000])).await, Duration::ZERO);
    assert_eq!(socket.write_limiter().unwrap().policy(), new_limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn split_halves_in_two_tasks_share_one_limiter() {
    let limiter = new_drained_bucket(10_000, 1_000);
    let socket = Throttled::new(Mock::new()).limit_reads(limiter.clone()).limit_writes(limiter);
    let (mut reader, mut writer) = tokio::io::split(socket);
    let read_task = tokio::spawn(async move { measure_duration(reader.read_exact(&mut [0; 50_000])).await });
    let write_task = tokio::spawn(async move { measure_duration(writer.write_all(&[0; 50_000])).await });
    assert_duration_near(read_task.await.unwrap(), 9_970, 30);
    assert_duration_near(write_task.await.unwrap(), 9_970, 30);
}

#[tokio::test(start_paused = true)]
async fn copy_bidirectional_throttles_each_direction() {
    let (client, client_side) = duplex(4_096);
    let (mut server_side, server) = duplex(4_096);
    let mut client_side = Throttled::new(client_side)
        .limit_reads(new_drained_bucket(10_000, 1_000))
        .limit_writes(new_drained_bucket(50_000, 5_000));
    let exchange = async |stream, send_size: usize, expected_size: usize| {
        let (mut reader, mut writer) = tokio::io::split(stream);
        let mut received = Vec::new();
        let sending = async {
            writer.write_all(&random_bytes(send_size)).await.unwrap();
            writer.shutdown().await.unwrap();
        };
        let ((), elapsed) = tokio::join!(sending, measure_duration(reader.read_to_end(&mut received)));
        assert!(received == random_bytes(expected_size));
        elapsed
    };
    let (copied, download_duration, upload_duration) = tokio::join!(
        tokio::io::copy_bidirectional(&mut client_side, &mut server_side),
        exchange(client, 30_000, 100_000),
        exchange(server, 100_000, 30_000),
    );
    assert_eq!(copied.unwrap(), (30_000, 100_000));
    assert_duration_near(download_duration, 2_000, 1);
    assert_duration_near(upload_duration, 3_030, 30);
}

#[tokio::test(start_paused = true)]
async fn one_hour_transfer_matches_rate() {
    let limiter = Limiter::new("10kB/s".parse().unwrap());
    let timeline = spawn_writer(&limiter, 8 * KIB);
    sleep(secs(3_600)).await;
    timeline.assert_rate(Rate::per_second(10_000), 0.000_1);
    timeline.assert_obeys(&limiter.policy());
}

#[tokio::test(start_paused = true)]
async fn pending_write_is_retried_with_same_length_up_to_16_kib() {
    for (first_size, retry_size, expected) in
        [(5_000, 9_000, 5_000), (50_000, 50_000, 16_384), (5_000, 70, 70)]
    {
        for replacement_policy in [Some(bucket_policy(1_000, 100).initial(0)), None] {
            let limiter = new_bucket(1_000, first_size as u64);
            let mut socket = Throttled::new(Mock::new().delay(ms(1))).limit_writes(limiter.clone());
            assert!(socket.write(&vec![0; first_size]).now_or_never().is_none());
            match replacement_policy {
                Some(policy) => socket.set_write_limiter(Limiter::new(policy)),
                None => limiter.try_acquire(first_size as u64).unwrap(),
            }
            let written = socket.write_vectored(&[IoSlice::new(&vec![0; retry_size])]).await.unwrap();
            assert!(
                (expected..expected + 10).contains(&written),
                "wrote {written} bytes after a pending write of {first_size}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn backlogged_writer_wakes_once_per_half_burst() {
    for buffer_size in [100, 2_000, 16_000] {
        let parent = new_bucket(MB, MB);
        let policy = Policy::bandwidth(Rate::per_second(100_000));
        let _sibling = spawn_waiter(&parent.child(Policy::blocked()), 1).await;
        for limiter in [Limiter::new(policy.clone()), parent.child(policy.clone())] {
            let timeline = spawn_writer(&limiter, buffer_size);
            sleep(secs(11)).await;
            limiter.set_policy(Policy::blocked());
            let mut wake_times = event_times_ms(&timeline.during(secs(1)..));
            wake_times.dedup();
            assert!(
                (180..=250).contains(&wake_times.len()),
                "{} wakes with a buffer of {buffer_size} bytes",
                wake_times.len()
            );
            timeline.during(secs(1)..secs(11)).assert_rate(Rate::per_second(100_000), 0.006);
        }
    }
}
