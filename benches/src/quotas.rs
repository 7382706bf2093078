//! Measures calendar quotas, multi-acquire and snapshots.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use tokio_shaper::{Keyed, Limiter, Policy, Snapshot, reserve_all};

use crate::low_call_rate::time_spaced_calls;
use crate::measure::*;

struct Timing<T> {
    outcome: T,
    elapsed_millis: f64,
    /// The duration of the slowest concurrent call.
    max_latency_millis: f64,
}

/// Runs `operation` while another thread calls `keyed`, and times both.
fn time_under_traffic<T>(keyed: &Keyed<String>, operation: impl FnOnce() -> T) -> Timing<T> {
    let is_done = AtomicBool::new(false);
    let millis_since = |start: Instant| start.elapsed().as_secs_f64() * 1e3;
    std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            let keys =
                (0..).map(|index| format!("user-{}", index % 99_991)).take_while(|_| !is_done.load(Relaxed));
            keys.map(|key| {
                let start = Instant::now();
                _ = keyed.try_acquire(&key, 1);
                start
            })
            .map(millis_since)
            .fold(0.0, f64::max)
        });
        let start = Instant::now();
        let outcome = operation();
        let elapsed_millis = millis_since(start);
        is_done.store(true, Relaxed);
        Timing { outcome, elapsed_millis, max_latency_millis: caller.join().unwrap() }
    })
}

pub fn run() {
    let policies = ["zone=Europe/Berlin", "fixed-window"]
        .map(|option| format!("1000000000000/day,{option}").parse::<Policy>().unwrap());
    let [calendar, fixed] = policies.clone().map(Limiter::new);
    let [by_calendar, by_window] = policies.map(Keyed::new);
    let peer = "our fixed window";
    let ours = || calendar.try_acquire(1).is_ok();
    let theirs = || fixed.try_acquire(1).is_ok();
    compare_times(
        "a calendar quota, one call every 100 µs",
        peer,
        || time_spaced_calls(ours),
        || time_spaced_calls(theirs),
    );
    compare_times(
        "a decision under a calendar quota",
        peer,
        || time_per_call(1, |_| ours()),
        || time_per_call(1, |_| theirs()),
    );
    let keyed = |keyed: &Keyed<usize>| time_per_call(1, |call| keyed.try_acquire(&(call % 1_000), 1).is_ok());
    compare_times("the same on 1,000 keys", peer, || keyed(&by_calendar), || keyed(&by_window));

    let first = bucket(MAX_RATE, MAX_RATE);
    let second = bucket(MAX_RATE, MAX_RATE);
    compare_times(
        "`reserve_all` of two, settled",
        "our `reserve`, twice",
        || {
            time_per_step!(
                reserve_all(&[(&first, 1), (&second, 9)])
                    .await
                    .unwrap()
                    .into_iter()
                    .for_each(|grant| grant.settle(1))
            )
        },
        || time_per_step!((first.reserve(1..=1).await.settle(1), second.reserve(9..=9).await.settle(1))),
    );

    for (policy, key_count) in [
        ("1000/day", 100_000),
        ("1000/day", 1_000_000),
        ("1000/day,calendar", 1_000_000),
        ("1000/day,sliding-log", 1_000_000),
    ] {
        let [original, restored] = [(); 2].map(|()| Keyed::<String>::new(policy.parse().unwrap()));
        (0..key_count).for_each(|index| original.try_acquire(&format!("user-{index}"), 9).unwrap());
        let save = time_under_traffic(&original, || original.snapshot().to_string());
        let text = save.outcome;
        let restore =
            time_under_traffic(&restored, || restored.restore(&text.parse::<Snapshot>().unwrap()).unwrap());
        assert_eq!(restored.len(), key_count);
        let ours = format!(
            "{:.0} ms and {:.0} ms; the slowest call {:.1} ms",
            save.elapsed_millis,
            restore.elapsed_millis,
            save.max_latency_millis.max(restore.max_latency_millis)
        );
        row(
            &format!("a snapshot of {key_count} keys of {policy} as text, and its restore from text"),
            &ours,
            "",
            "",
            "",
        );
    }
}
