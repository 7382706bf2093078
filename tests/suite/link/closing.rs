//! Closes, half-closes and resets, and the bandwidth that they release.

use std::io::ErrorKind::{self, BrokenPipe, ConnectionReset, NotConnected, WouldBlock};
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufWriter};
use tokio::time::{Instant, sleep};
use tokio_shaper::Rate;
use tokio_shaper::link::{End, Link};

use test_support::paused::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Read,
    Write,
    Shutdown,
    Drop,
}

/// The index of an end, and the operation on it.
type Step = (usize, Operation);

/// The byte count or the error of each step.
type Outcomes = Vec<Result<usize, ErrorKind>>;

/// Returns every sequence of `step_count` steps, each followed by reads and writes on the ends that are still open.
fn generate_scripts(step_count: usize) -> Vec<Vec<Step>> {
    use Operation::*;
    let append_step = |script: &Vec<Step>, step: Step| {
        (!script.contains(&(step.0, Drop))).then(|| [&script[..], &[step]].concat())
    };
    let steps =
        [0, 1].map(|index| [Read, Write, Shutdown, Drop].map(|operation| (index, operation))).concat();
    let mut scripts = vec![Vec::new()];
    for _ in 0..step_count {
        scripts = Vec::from_iter(
            scripts.iter().flat_map(|script| steps.iter().filter_map(|&step| append_step(script, step))),
        );
    }
    for script in &mut scripts {
        for index in [0, 1] {
            if !script.contains(&(index, Drop)) {
                script.extend([Read, Read, Write, Write, Read].map(|operation| (index, operation)));
            }
        }
    }
    scripts
}

fn run_on_loopback(listener: &TcpListener, script: &[Step], step_delay: Duration) -> Outcomes {
    let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let mut sockets = [client, listener.accept().unwrap().0].map(|socket| {
        socket.set_nonblocking(true).unwrap();
        socket.set_nodelay(true).unwrap();
        Some(socket)
    });
    let run_step = |&(index, operation): &Step| {
        std::thread::sleep(step_delay);
        let socket = sockets[index].as_mut().unwrap();
        match operation {
            Operation::Read => return socket.read(&mut [0; 99]),
            Operation::Write => return socket.write(&[0; 7]),
            // Tokio's `TcpStream` also ignores `NotConnected`.
            Operation::Shutdown => match socket.shutdown(Shutdown::Write) {
                Err(error) if error.kind() != NotConnected => return Err(error),
                _ => {}
            },
            Operation::Drop => sockets[index] = None,
        }
        Ok(0)
    };
    script.iter().map(run_step).map(|result| result.map_err(|error| error.kind())).collect()
}

async fn run_on_link(link: &Link, script: &[Step], step_delay: Duration) -> Outcomes {
    let mut ends = <[End; 2]>::from(link.pair()).map(Some);
    let mut outcomes = Vec::new();
    for &(index, operation) in script {
        tokio::time::advance(step_delay).await;
        let end = ends[index].as_mut().unwrap();
        let result: io::Result<usize> = match operation {
            Operation::Read => end.read(&mut [0; 99]).now_or_never().unwrap_or(Err(WouldBlock.into())),
            Operation::Write => end.write(&[0; 7]).await,
            Operation::Shutdown => end.shutdown().await.map(|()| 0),
            Operation::Drop => {
                ends[index] = None;
                Ok(0)
            }
        };
        outcomes.push(result.map_err(|error| error.kind()));
    }
    outcomes
}

#[tokio::test(start_paused = true)]
#[cfg_attr(not(target_os = "linux"), ignore = "the link reports errors as Linux does")]
async fn every_sequence_of_four_operations_matches_loopback_tcp() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let slow_link = Link::new().rate(Rate::per_second(10_000)).latency(ms(50));
    for script in generate_scripts(4) {
        let actual = run_on_link(&Link::new(), &script, ms(0)).await;
        // A busy kernel may defer a loopback packet, so a mismatch is confirmed with a delay between steps.
        if actual != run_on_loopback(&listener, &script, ms(0)) {
            assert_eq!(actual, run_on_loopback(&listener, &script, ms(50)), "{script:?}");
        }
        assert_eq!(run_on_link(&slow_link, &script, ms(101)).await, actual, "{script:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn drop_with_unread_bytes_resets_peer_after_latency_and_after_data() {
    for delay_before_drop in [ms(0), secs(1)] {
        let (mut client, mut server) = Link::new().latency(ms(50)).pair();
        client.write_all(b"request").await.unwrap();
        sleep(delay_before_drop).await;
        server.write_all(b"denied").await.unwrap();
        drop(server);
        let start = Instant::now();
        let mut received = Vec::new();
        assert_eq!(client.read_to_end(&mut received).await.unwrap_err().kind(), ConnectionReset);
        assert_eq!((&received[..], start.elapsed()), (&b"denied"[..], ms(50)));
    }
}

#[tokio::test(start_paused = true)]
async fn write_to_dropped_peer_fails_after_round_trip_and_stall_in_either_direction() {
    for select_direction in [Link::up, Link::down, Link::handle] {
        let link = Link::new().latency(ms(50));
        let (mut client, _) = link.pair();
        sleep(secs(9)).await;
        select_direction(&link).stall_for(secs(1));
        let start = Instant::now();
        assert_eq!(client.write_all(&[0; 100_000]).await.unwrap_err().kind(), BrokenPipe);
        assert_eq!(start.elapsed(), ms(1_100));
    }
}

#[tokio::test(start_paused = true)]
async fn backlog_of_other_connection_does_not_delay_byte_after_rate_is_lowered() {
    // If the reader remains, one of its packets of 10 ms goes first.
    for (drops_writer, drops_reader, expected_ms) in
        [(true, true, 51), (false, true, 51), (true, false, 61), (false, false, 61)]
    {
        for lowers_rate_first in [false, true] {
            let link = Link::new().rate("1Gbit/s".parse().unwrap()).latency(ms(50));
            let lower_rate = || link.handle().set_rate("100kbit/s".parse().unwrap());
            let (mut writer, reader) = link.pair();
            writer.write_all(&vec![0; 2_500_000]).await.unwrap();
            if lowers_rate_first {
                lower_rate();
            }
            let _open_ends = [(!drops_writer).then_some(writer), (!drops_reader).then_some(reader)];
            if !lowers_rate_first {
                lower_rate();
            }
            let (mut client, mut server) = link.pair();
            client.write_u8(1).await.unwrap();
            assert_eq!(measure_duration(server.read_u8()).await, ms(expected_ms));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_connection_takes_over_bandwidth_of_dropped_connections() {
    for connection_count in [1, 1_000] {
        let link = Link::new().rate(Rate::per_second(100_000));
        let mut pairs = Vec::from_iter((0..connection_count).map(|_| link.pair()));
        for (writer, _) in &mut pairs {
            writer.write_all(&[0; 2_000]).await.unwrap();
        }
        let (mut client, mut server) = link.pair();
        client.write_all(&[0; 100]).await.unwrap();
        let (elapsed, ()) = tokio::join!(biased; measure_duration(server.read_u8()), async {
            sleep(ms(2)).await;
            drop(pairs);
        });
        assert_eq!(elapsed, ms(3), "{connection_count} connections");
    }
}

#[tokio::test(start_paused = true)]
async fn wrapped_stream_is_flushed_when_end_is_dropped_with_unread_bytes() {
    let (local, mut peer) = tokio::io::duplex(64);
    let mut local = Link::new().latency(ms(50)).wrap(BufWriter::new(local));
    peer.write_all(b"unread").await.unwrap();
    sleep(secs(1)).await;
    local.write_all(&random_bytes(1_000)).await.unwrap();
    drop(local);
    let mut received = Vec::new();
    peer.read_to_end(&mut received).await.unwrap();
    assert_eq!(received, random_bytes(1_000));
}
