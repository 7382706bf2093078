//! `Acquirer`, in virtual time and on real sockets.

use std::future::poll_fn;
use std::io::ErrorKind;

use futures_util::FutureExt;
use tokio::time::sleep;
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Rate};

use test_support::paused::*;

/// Spawns the bandwidth guide's datagram sender, without its socket.
fn spawn_datagram_sender(limiter: &Limiter) -> Timeline {
    let timeline = Timeline::new();
    let task_timeline = timeline.clone();
    let mut acquirer = limiter.acquirer();
    tokio::spawn(async move {
        loop {
            acquirer.acquire(1_200).await;
            task_timeline.record(1_200);
        }
    });
    timeline
}

#[tokio::test(start_paused = true)]
async fn datagram_senders_and_writers_receive_equal_shares() {
    let link = new_drained_bucket(MB, 100_000);
    let mut flows = Vec::from_iter((0..16).map(|_| spawn_datagram_sender(&link)));
    flows.extend((0..4).map(|_| spawn_writer(&link, 64 * KIB)));
    sleep(secs(20)).await;
    for flow in &flows {
        assert!(flow.total().abs_diff(MB) <= MB / 50, "{}", flow.total());
    }
    Timeline::merge(&flows).assert_obeys(&link.policy());
}

#[tokio::test(start_paused = true)]
async fn transfers_are_as_large_as_writes() {
    let link = parse_limiter("1MB/s");
    let mut acquirer = link.acquirer();
    let timeline = Timeline::new();
    while let remaining @ 1.. = 2_100_000 - timeline.total() as usize {
        let sent_len = acquirer.transfer(remaining, Ok::<_, ErrorKind>).await.unwrap();
        timeline.record(sent_len as u64);
    }
    assert!(timeline.events().len() <= 45, "{} transfers", timeline.events().len());
    assert_duration_near(timeline.events().last().unwrap().at, 2_000, 1);
    timeline.assert_worst_burst(Rate::per_second(MB), 110_000);
}

#[tokio::test(start_paused = true)]
async fn transfer_is_settled_for_its_result() {
    let quota = parse_limiter("1000/day");
    let mut acquirer = quota.acquirer();
    assert_eq!(acquirer.transfer(5_000, |_| Err(ErrorKind::WouldBlock)).await, Err(ErrorKind::WouldBlock));
    assert_eq!(quota.available(), 1_000);
    assert_eq!(acquirer.transfer(5_000, |len| Ok::<_, ErrorKind>(len / 4)).await, Ok(250));
    assert_eq!(acquirer.transfer(0, Ok::<_, ErrorKind>).await, Ok(0));
    assert_eq!(acquirer.limiter().available(), 750);
}

#[tokio::test(start_paused = true)]
async fn cancelled_call_resumes_and_dropped_acquirer_leaves_queue() {
    let link = new_drained_bucket(1_000, 100);
    let mut acquirer = link.acquirer();
    assert!(tokio::time::timeout(ms(400), acquirer.acquire(1_000)).await.is_err());
    assert_eq!(measure_duration(acquirer.acquire(1_000)).await, ms(600));
    assert!(poll_fn(|cx| acquirer.poll_acquire(cx, 50)).now_or_never().is_none());
    assert_eq!(link.stats().waiters, 1);
    drop(acquirer);
    assert_eq!((link.stats().waiters, link.stats().granted), (0, 1_000));
}

#[tokio::test(start_paused = true)]
async fn loop_of_acquires_yields_to_other_tasks() {
    let mut acquirer = new_bucket(1, MB).acquirer();
    assert_loop_yields(async || acquirer.acquire(1).await).await;
    assert_loop_yields(async || acquirer.transfer(1, Ok::<_, ErrorKind>).await).await;
}
