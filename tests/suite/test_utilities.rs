//! The `test` module: each assertion accepts a conforming timeline and panics on a violating one.

use futures_util::SinkExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::sleep;
use tokio_shaper::test::{Mock, Timeline, assert_fair_shares};
use tokio_shaper::{Policy, Rate};

use test_support::paused::*;

/// Returns the first line of the panic message of `assertion`, after checking that its chart marks an interval.
fn catch_panic_summary(assertion: impl FnOnce()) -> String {
    let message = catch_panic_message(assertion);
    assert!(message.contains("^"), "{message}");
    message.lines().next().unwrap().to_owned()
}

/// Records 10 tokens every 100 ms for 10 s, except none between 3 s and 4 s, and `extra_tokens` more at both
/// 7 s and 7.1 s.
async fn record_uneven_timeline(extra_tokens: u64) -> Timeline {
    let timeline = Timeline::new();
    for tick in 1..=100 {
        sleep(ms(100)).await;
        timeline.record(match tick {
            31..40 => 0,
            70 | 71 => 10 + extra_tokens,
            _ => 10,
        });
    }
    timeline
}

#[tokio::test(start_paused = true)]
async fn assert_rate_panics_outside_tolerance() {
    let timeline = record_uneven_timeline(45).await;
    timeline.assert_rate(Rate::per_second(100), 0.0);
    assert_eq!(
        catch_panic_summary(|| timeline.during(secs(2)..secs(5)).assert_rate(Rate::per_second(100), 0.1)),
        "210 tokens moved from 2s to 5s: 70.000/s is not within 10% of 100/s",
    );
    assert!(catch_panic_message(|| timeline.assert_rate(Rate::per_second(90), 0.1)).contains("100.000/s"));
    assert!(
        catch_panic_message(|| Timeline::new().assert_rate(Rate::per_second(1), 0.1)).contains("0 tokens")
    );
}

#[tokio::test(start_paused = true)]
async fn assert_worst_burst_panics_above_burst() {
    let timeline = record_uneven_timeline(45).await;
    timeline.assert_worst_burst(Rate::per_second(100), 100);
    timeline.assert_obeys(&bucket_policy(100, 99));
    assert_eq!(
        catch_panic_summary(|| timeline.assert_worst_burst(Rate::per_second(100), 99)),
        "110 tokens moved from 7s to 7.1s, but 100/s with a burst of 99 allows 109",
    );
    assert!(
        catch_panic_message(|| timeline.assert_obeys(&bucket_policy(100, 98))).contains("from 7s to 7.1s")
    );
    assert!(catch_panic_message(|| timeline.assert_obeys(&Policy::blocked())).contains("allows 0"));
}

#[tokio::test(start_paused = true)]
async fn assert_most_in_panics_above_period_limit() {
    let timeline = record_uneven_timeline(5).await;
    timeline.assert_most_in(secs(1), 110);
    timeline.assert_obeys(&Policy::fixed_window(Rate::per_second(55)));
    assert_eq!(
        catch_panic_summary(|| timeline.assert_obeys(&Policy::sliding_log(Rate::per_second(109)))),
        "110 tokens moved from 6.2s to 7.1s, but the maximum is 109 per 1s",
    );
}

#[tokio::test(start_paused = true)]
async fn assert_longest_gap_panics_above_max_gap() {
    let timeline = record_uneven_timeline(0).await;
    timeline.assert_longest_gap(secs(1));
    assert_eq!(
        catch_panic_summary(|| timeline.assert_longest_gap(ms(999))),
        "no tokens moved from 3s to 4s, but `max_gap` is 999ms"
    );
    assert!(
        catch_panic_message(|| timeline.during(..secs(20)).assert_longest_gap(secs(1)))
            .contains("from 10s to 20s")
    );
    assert!(catch_panic_message(|| Timeline::new().assert_longest_gap(secs(1))).contains("no tokens moved"));
}

#[tokio::test(start_paused = true)]
async fn assert_fair_shares_panics_outside_tolerance() {
    let (small, large) = tokio::join!(record_uneven_timeline(0), record_uneven_timeline(455));
    assert_fair_shares([(&small, 1), (&large, 2)], 0.0);
    assert_eq!(
        catch_panic_summary(|| assert_fair_shares([(&small, 1), (&small, 1), (&large, 1)], 0.3)),
        "timeline 2 moved 1820 tokens from 0ns to 10s, which is not within 30% of its share of 1213",
    );
    assert!(
        catch_panic_message(|| assert_fair_shares([(&Timeline::new(), 1)], 0.1)).contains("no tokens moved")
    );
}

#[tokio::test(start_paused = true)]
async fn assert_even_panics_on_uneven_interval_and_getters_report_rate_and_gaps() {
    let timeline = record_uneven_timeline(0).await;
    timeline.during(secs(4)..).assert_even(secs(1), 0.0);
    assert_eq!(
        catch_panic_summary(|| timeline.assert_even(ms(900), 0.5)),
        "0 tokens moved in 900ms from 3.000s, which is not within 50% of the average of 81.8"
    );
    assert!(catch_panic_message(|| timeline.assert_even(secs(60), 0.5)).contains("events that span more"));
    assert_eq!(timeline.per_second(), 91.0);
    assert_eq!(Timeline::new().per_second(), 0.0);
    assert_eq!(timeline.gaps()[28..31], [ms(100), secs(1), ms(100)]);
}

#[tokio::test(start_paused = true)]
async fn failure_message_charts_traffic_and_marks_violating_interval() {
    let timeline = record_uneven_timeline(40).await.during(secs(2)..secs(8));
    let message = catch_panic_message(|| timeline.assert_longest_gap(ms(500)));
    assert_eq!(
        Vec::from_iter(message.lines().skip(4)),
        [
            "  |                                                  ##",
            "  |###########         ########################################",
            "  +----------^^^^^^^^^^^---------------------------------------",
            "   2s to 8s; the highest bar is 50 tokens in 100.0ms",
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn timeline_records_each_direction_and_sink_items() {
    let [reads, writes, both, items, costs] = [(); 5].map(|()| Timeline::new());
    let mut socket = reads.watch_reads(writes.watch_writes(both.watch(Mock::new())));
    socket.write_all(&[0; 100]).await.unwrap();
    socket.read_exact(&mut [0; 7]).await.unwrap();
    let mut sink = items.watch(costs.watch_sink_by(Vec::new(), |text: &&str| text.len() as u64));
    sink.send("four").await.unwrap();
    sink.send("three").await.unwrap();
    assert_eq!([reads, writes, both, items, costs].map(|timeline| timeline.total()), [7, 100, 107, 2, 9]);
}

#[tokio::test(start_paused = true)]
async fn mock_delays_concurrent_reads_and_writes_independently() {
    let (reader, mut writer) = tokio::io::split(Mock::new().delay(ms(10)));
    let (reads, writes) = (Timeline::new(), Timeline::new());
    let (mut reader, task_writes) = (reads.watch(reader), writes.clone());
    tokio::spawn(async move { while reader.read_exact(&mut [0]).await.is_ok() {} });
    tokio::spawn(async move { while task_writes.watch(&mut writer).write_all(&[0]).await.is_ok() {} });
    sleep(ms(105)).await;
    assert_eq!([reads.total(), writes.total()], [10, 10]);
}
