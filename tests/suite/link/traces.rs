//! Parsing and replaying Mahimahi traces.

use tokio::time::{Instant, sleep};
use tokio_shaper::link::{DatagramSocket, Link, Trace};
use tokio_shaper::test::assert_fair_shares;
use tokio_shaper::{ParseErrorKind, Rate};

use super::datagrams::spawn_datagram_transfer;
use super::pairs::spawn_transfer;
use test_support::paused::*;

fn parse_trace(text: &str) -> Trace {
    Trace::from_mahimahi(text).unwrap()
}

/// Returns the timestamps of a trace of 2 s that has outages, bursts and steady periods.
fn generate_timestamps(seed: u64) -> Vec<u64> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut timestamps_ms = vec![0, 2_000];
    for _ in 0..12 {
        let start_ms = rng.u64(..1_800);
        let duration_ms = [0, 20, 200][rng.usize(..3)];
        timestamps_ms.extend((0..rng.usize(..100)).map(|_| start_ms + rng.u64(..=duration_ms)));
    }
    timestamps_ms.sort_unstable();
    timestamps_ms
}

/// Sends datagrams of `sizes` at once, and returns the time that each takes, in milliseconds.
async fn measure_arrivals(sender: &DatagramSocket, receiver: &DatagramSocket, sizes: &[usize]) -> Vec<u128> {
    let start = Instant::now();
    for &size in sizes {
        sender.send(&vec![0; size]).await.unwrap();
    }
    let mut arrivals_ms = Vec::new();
    for _ in sizes {
        receiver.recv(&mut []).await.unwrap();
        arrivals_ms.push(start.elapsed().as_millis());
    }
    arrivals_ms
}

#[test]
fn line_endings_byte_order_mark_and_whitespace_do_not_change_trace() {
    for text in ["0\n5\n5\n9\n", "\u{feff}0\r\n5\r\n5\r\n9\r\n", "\n\n0\n \n 5\t\r\n\r\n005\n9 \n\n"] {
        assert_eq!(parse_trace(text), parse_trace("0\n5\n5\n9"));
    }
    assert_ne!(parse_trace("0\n5\n9"), parse_trace("0\n5\n5\n9"));
}

#[test]
fn invalid_trace_is_rejected_with_line_and_cause() {
    use ParseErrorKind::*;
    let long_line = "é".repeat(9_999);
    for (text, kind, line, cause) in [
        ("5\r\n\r\n4\r\n", OutOfRange, 3, "timestamp 4 is less than the previous timestamp, 5"),
        ("", Syntax, 1, "the trace is empty"),
        ("\u{feff}\r\n \n", Syntax, 1, "the trace is empty"),
        ("0\n0\n\n", OutOfRange, 2, "must be greater than 0"),
        ("1\n2.5", Syntax, 2, "whole milliseconds, found \"2.5\""),
        ("-1", Syntax, 1, "found \"-1\""),
        ("1 2", Syntax, 1, "found \"1 2\""),
        ("1\n1700000000000", OutOfRange, 2, "exceeds the maximum of 4294967295 ms"),
        (&long_line, Syntax, 1, "éé\"..."),
    ] {
        let error = Trace::from_mahimahi(text).unwrap_err();
        let message = error.to_string();
        assert_eq!((error.kind(), error.line()), (kind, line), "{message}");
        assert!(message.contains(&format!("line {line} ")) && message.contains(cause), "{message}");
        assert!(message.len() < 160, "{message}");
    }
}

#[test]
fn oversized_trace_is_rejected_at_first_line_past_limit() {
    let error = Trace::from_mahimahi(&"1\n".repeat(Trace::MAX_TEXT_LEN / 2 + 1)).unwrap_err();
    assert_eq!((error.kind(), error.line()), (ParseErrorKind::TooLong, Trace::MAX_TEXT_LEN / 2 + 1));
    assert!(error.to_string().ends_with("maximum length of 67108864 bytes"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn opportunities_are_shared_spanned_lost_when_unused_and_repeated() {
    let link = Link::new();
    let (client, server) = link.datagram_pair();
    sleep(ms(7)).await;
    link.down().replay(parse_trace("10\n10\n30\n100"));
    assert_eq!(measure_arrivals(&client, &server, &[9_000]).await, [0]);
    assert_eq!(measure_arrivals(&server, &client, &[700, 700, 1_600, 1, 3_000]).await, [10, 10, 10, 30, 110]);
    // At 240 ms, the next opportunities are at 300 and 310 ms.
    sleep(ms(130)).await;
    assert_eq!(measure_arrivals(&server, &client, &[1_500, 1]).await, [60, 70]);
    // A stall at 320 ms pauses the trace, whose next opportunity is at 330 ms.
    sleep(ms(10)).await;
    link.down().stall_for(ms(1_005));
    assert_eq!(measure_arrivals(&server, &client, &[1]).await, [1_015]);
    link.down().set_rate(Rate::per_second(1_000));
    assert_eq!(measure_arrivals(&server, &client, &[3]).await, [3]);
}

#[tokio::test(start_paused = true)]
async fn saturated_replay_uses_every_opportunity_at_its_time() {
    for seed in seed_range(4) {
        let timestamps_ms = generate_timestamps(seed);
        let text = String::from_iter(timestamps_ms.iter().map(|timestamp_ms| format!("{timestamp_ms}\n")));
        let latency_ms = [0, 40][seed as usize / 2 % 2];
        let link = Link::new().latency(ms(latency_ms));
        link.up().replay(parse_trace(&text));
        let timeline = match seed % 2 {
            0 => spawn_transfer(link.pair(), 4_000),
            _ => spawn_datagram_transfer(link.datagram_pair(), 1_500, 1),
        };
        sleep(ms(4_001 + latency_ms)).await;
        // The second period starts with full queues.
        let period = timeline.during(ms(2_001 + latency_ms)..ms(4_000 + latency_ms));
        for interval_index in 0..20 {
            let interval_ms = (interval_index * 100).max(1)..(interval_index + 1) * 100;
            let expected_count =
                timestamps_ms.iter().filter(|&time_ms| interval_ms.contains(time_ms)).count();
            let [start, end] =
                [interval_ms.start, interval_ms.end].map(|time_ms| ms(2_000 + latency_ms + time_ms));
            assert_eq!(period.during(start..end).total(), 1_500 * expected_count as u64, "seed {seed}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn trace_of_one_line_is_12_mbit_per_second_shared_equally() {
    let link = Link::new().latency(ms(300));
    link.handle().replay(parse_trace("1"));
    let (client, server) = link.pair();
    let download = spawn_transfer((server, client), 65_536);
    let uploads = [spawn_transfer(link.pair(), 999), spawn_datagram_transfer(link.datagram_pair(), 1_200, 1)];
    sleep(secs(2)).await;
    download.during(secs(1)..secs(2)).assert_rate("12Mbit/s".parse().unwrap(), 0.0001);
    uploads[0].during(secs(1)..secs(2)).assert_rate("6Mbit/s".parse().unwrap(), 0.0001);
    assert_fair_shares(uploads.iter().zip([1; 2]), 0.01);
}
