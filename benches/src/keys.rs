//! Measures keyed limiters: decisions, memory, eviction and worst-case latency.

use std::cell::Cell;
use std::hash::Hash;
use std::time::{Duration, Instant};

use allocation_counter::measure;
use governor::{DefaultKeyedRateLimiter, RateLimiter};
use tokio_shaper::{Keyed, Limiter, Policy, Rate};

use crate::low_call_rate::time_spaced_calls;
use crate::measure::*;

/// Builds our keyed limiter and governor's with a low rate and a large burst, so that every call is granted
/// and no key refills and is removed.
fn build_keyed_pair<K: Hash + Eq + Clone>() -> (Keyed<K>, DefaultKeyedRateLimiter<K>) {
    (Keyed::new(Policy::token_bucket(Rate::per_second(1), MAX_RATE)), RateLimiter::keyed(quota(1, MAX_RATE)))
}

fn compare_decisions<K: Hash + Eq + Clone + Send + Sync>(kind: &str, count: usize, key: fn(u64) -> K) {
    // Scatter the keys, so that the access order is unrelated to the storage order.
    let keys: Vec<_> = (0..count as u64).map(|index| key(scatter(index))).collect();
    let (ours, theirs) = build_keyed_pair();
    keys.iter().for_each(|key| assert!(ours.try_acquire(key, 1).is_ok() && theirs.check_key(key).is_ok()));
    let select_key = |call: usize| &keys[(call + call / 2_000_000 * (count / 2)) % count];
    for (thread_count, name) in [(1, ""), (2, ", 2 threads")] {
        compare_times(
            &format!("a keyed decision, {count} {kind} keys{name}"),
            "governor",
            || time_per_call(thread_count, |call| ours.try_acquire(select_key(call), 1).is_ok()),
            || time_per_call(thread_count, |call| theirs.check_key(select_key(call)).is_ok()),
        );
    }
}

struct ChurnResult {
    max_latency_millis: f64,
    max_key_count: usize,
}

/// Calls `call` with 10,000,000 distinct keys at 1,000,000 per second. Returns the duration of the slowest
/// call in milliseconds, and the maximum number of stored keys.
fn measure_key_churn(call: impl Fn(u64), len: impl Fn() -> usize) -> ChurnResult {
    let start = Instant::now();
    let mut max_latency = Duration::ZERO;
    let mut max_key_count = 0;
    for key in 0..10_000_000 {
        let mut before = Instant::now();
        while before - start < Duration::from_micros(key) {
            before = Instant::now();
        }
        call(key);
        max_latency = max_latency.max(before.elapsed());
        if key % 10_000 == 9_999 {
            max_key_count = max_key_count.max(len());
        }
    }
    ChurnResult { max_latency_millis: max_latency.as_secs_f64() * 1e3, max_key_count }
}

/// Returns the duration of the slowest of `call_count` calls in milliseconds, as the median of three runs.
fn measure_max_latency<F: Fn(u64)>(call_count: u64, build_call: impl Fn() -> F) -> f64 {
    let time = |call: F| {
        let timed = |key| {
            let start = Instant::now();
            call(key);
            start.elapsed()
        };
        (0..call_count).map(timed).max().unwrap().as_secs_f64() * 1e3
    };
    median((0..3).map(|_| time(build_call())).collect())
}

fn build_bounded_keyed<K: Hash + Eq>(max_keys: usize) -> Keyed<K> {
    Keyed::builder(Policy::token_bucket(Rate::per_minute(1), 1_000_000)).max_keys(max_keys).build().unwrap()
}

fn scatter(index: u64) -> u64 {
    index.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16
}

/// Measures a continuous stream of new keys into a table that is at `max_keys`.
fn measure_at_max_keys() {
    for max_keys in [20_000, 2_000_000] {
        let churning = build_bounded_keyed(max_keys);
        let known = build_bounded_keyed(max_keys);
        let next = Cell::new(0);
        let time_keys = |keyed: &Keyed<u64>, first: u64, count: u64| {
            time_per_call(1, |call| keyed.try_acquire(&scatter(first + call as u64 % count), 1).is_ok())
        };
        let time_new_keys = || time_keys(&churning, next.replace(next.get() + 2_000_000), 2_000_000);
        time_new_keys();
        time_keys(&known, 0, max_keys as u64);
        compare_times(
            &format!("a new key at a `max_keys` of {max_keys}"),
            "ours, a known key",
            time_new_keys,
            || time_keys(&known, 0, max_keys as u64),
        );
    }
    let integer_millis = measure_max_latency(6_000_000, || {
        let keyed = build_bounded_keyed(2_000_000);
        move |key| keyed.try_acquire(&key, 1).unwrap()
    });
    let string_millis = measure_max_latency(6_000_000, || {
        let keyed = build_bounded_keyed(2_000_000);
        move |key| keyed.try_acquire(&format!("account-{key}"), 1).unwrap()
    });
    let handle_millis = measure_max_latency(6_000_000, || {
        let keyed = build_bounded_keyed(2_000_000);
        move |key| keyed.limiter(&key).try_acquire(1).unwrap()
    });
    let label = "the slowest call as 6,000,000 keys are inserted with a `max_keys` of 2,000,000: \
                 integers, strings, handles";
    row(label, &format!("{integer_millis:.2}, {string_millis:.2}, {handle_millis:.2} ms"), "", "", "");

    for parent in [None, Some(Limiter::new(Policy::unlimited()))] {
        let time_each_key_once = |count: u64| {
            let builder = Keyed::builder(Policy::token_bucket(Rate::per_hour(1), 5));
            let builder = match &parent {
                Some(parent) => builder.parent(parent.clone()),
                None => builder,
            };
            let keyed = builder.build().unwrap();
            let start = Instant::now();
            (0..count).for_each(|key| keyed.limiter(&key).try_acquire(1).unwrap());
            start.elapsed().as_nanos() as f64 / count as f64
        };
        let label = format!(
            "each of 2,000,000 keys once through a handle{}",
            parent.as_ref().map_or("", |_| ", under a parent")
        );
        compare_times(
            &label,
            "ours, 200,000 keys",
            || time_each_key_once(2_000_000),
            || time_each_key_once(200_000),
        );
    }
}

/// Measures one call every 100 µs, each on a random key out of 100,000.
fn compare_low_call_rate() {
    let (ours, theirs) = build_keyed_pair();
    assert!((0..100_000).all(|key| ours.try_acquire(&key, 1).is_ok() && theirs.check_key(&key).is_ok()));
    compare_times(
        "a keyed call every 100 µs, 100000 integer keys",
        "governor",
        || time_spaced_calls(|| ours.try_acquire(&fastrand::u64(..100_000), 1).is_ok()),
        || time_spaced_calls(|| theirs.check_key(&fastrand::u64(..100_000)).is_ok()),
    );
}

/// Compares each other keyed operation with `try_acquire`.
fn compare_operations() {
    let baseline = build_keyed_pair().0;
    let keyed = build_keyed_pair().0;
    let with_parent =
        Keyed::builder(keyed.policy()).parent(Limiter::new(Policy::unlimited())).build().unwrap();
    let key = || fastrand::u64(..1_000);
    let compare_with_baseline = |name: &str, ours: &dyn Fn() -> f64| {
        let label = format!("a keyed {name}, 1000 integer keys");
        compare_times(&label, "our `try_acquire`", ours, || {
            time_per_step!(baseline.try_acquire(&key(), 1).unwrap())
        });
    };
    compare_with_baseline("`try_acquire` under a parent", &|| {
        time_per_step!(with_parent.try_acquire(&key(), 1).unwrap())
    });
    compare_with_baseline("`charge`", &|| time_per_step!(keyed.charge(&key(), 1)));
    compare_with_baseline("`ready`", &|| time_per_step!(keyed.ready(&key()).await));
    compare_with_baseline("`reserve` and `settle`", &|| {
        time_per_step!(keyed.reserve(&key(), 2..=2).await.settle(1))
    });
}

pub fn run() {
    compare_low_call_rate();
    for count in [1_000, 1_000_000] {
        compare_decisions("integer", count, |index| index);
        compare_decisions("string", count, |index| format!("account-{index}"));
    }

    let (ours, theirs) = build_keyed_pair();
    let mut keys = (0..1_000u64).cycle();
    compare_times(
        "a keyed `acquire`, 1000 integer keys",
        "governor",
        || time_per_step!(ours.acquire(&keys.next().unwrap(), 1).await),
        || {
            let mut keys = (0..1_000).cycle();
            time_per_step!(theirs.until_key_ready(&keys.next().unwrap()).await)
        },
    );
    let bucket_key = build_keyed_pair().0;
    let time_try_acquire =
        |keyed: &Keyed<usize>| time_per_call(1, |call| keyed.try_acquire(&(call % 1_000), 1).is_ok());
    for window in ["fixed-window", "segmented-window,segments=10", "sliding-window", "sliding-log"] {
        let ours = Keyed::new(format!("{MAX_RATE}/s,{window}").parse().unwrap());
        let name = window.split(',').next().unwrap();
        compare_times(
            &format!("a keyed decision, {name}"),
            "our bucket",
            || time_try_acquire(&ours),
            || time_try_acquire(&bucket_key),
        );
    }

    let (ours, theirs) = build_keyed_pair();
    let measure_bytes_per_key =
        |call: &dyn Fn(u64) -> bool| measure(|| assert!((0..1_000_000).all(call))).bytes_current / 1_000_000;
    let [ours, theirs] = [
        measure_bytes_per_key(&|key| ours.try_acquire(&key, 1).is_ok()),
        measure_bytes_per_key(&|key| theirs.check_key(&key).is_ok()),
    ];
    row(
        "memory per key, 1000000 integer keys",
        &format!("{ours} bytes"),
        "governor",
        &format!("{theirs} bytes"),
        "",
    );

    let ours = Keyed::new(Policy::token_bucket(Rate::per_second(10), 10));
    let theirs = RateLimiter::keyed(quota(10, 10));
    let ours = measure_key_churn(|key| ours.try_acquire(&key, 1).unwrap(), || ours.len());
    let check_and_sweep = |key| {
        theirs.check_key(&key).unwrap();
        if key % 100_000 == 0 {
            theirs.retain_recent();
        }
    };
    let theirs = measure_key_churn(check_and_sweep, || theirs.len());
    let format_result = |ChurnResult { max_latency_millis, max_key_count }| {
        format!("{max_latency_millis:.2} ms; {max_key_count} keys at most")
    };
    let peer = "governor, `retain_recent` every 100 ms";
    let ratio = format!("{:.2}x", theirs.max_latency_millis / ours.max_latency_millis);
    row(
        "the slowest call as 10,000,000 keys pass",
        &format_result(ours),
        peer,
        &format_result(theirs),
        &ratio,
    );

    measure_at_max_keys();
    compare_operations();
}
