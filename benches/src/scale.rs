//! Runs each workload at a typical size and at ten times that size. The time and the memory per item should
//! not grow.

use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use futures_util::FutureExt;
use tokio::io::AsyncWriteExt;
use tokio_shaper::{Keyed, Limiter, Policy, Rate, Share, Throttled, acquire_all, queue, try_acquire_all};

use crate::measure::*;

/// The median time and the peak memory of a workload, divided by its size.
struct ItemCost {
    nanos: f64,
    bytes: u64,
}

fn measure_scaling(label: &str, base_size: usize, workload: impl Fn(usize)) {
    let runtime = runtime(1);
    let _runtime_guard = runtime.enter();
    let [small, large] = [base_size, 10 * base_size].map(|size| {
        let time_run = |_| {
            let start = Instant::now();
            workload(size);
            start.elapsed().as_nanos() as f64 / size as f64
        };
        let nanos = median((0..5).map(time_run).collect());
        let bytes = allocation_counter::measure(|| workload(size)).bytes_max / size as u64;
        ItemCost { nanos, bytes }
    });
    let format_cost = |ItemCost { nanos, bytes }| format!("{nanos:.0} ns, {bytes} bytes each");
    let label = format!("{label}: {}", 10 * base_size);
    let ratio = format!("{:.2}x", small.nanos / large.nanos);
    row(&label, &format_cost(large), &format!("ours, {base_size}"), &format_cost(small), &ratio);
}

/// Enqueues every call, drops half of them, removes the limit of `root`, and completes the other half.
fn enqueue_and_complete<F: Future>(root: &Limiter, calls: impl Iterator<Item = F>) {
    let mut calls = Vec::from_iter(calls.map(Box::pin));
    let mut cx = Context::from_waker(Waker::noop());
    assert!(calls.iter_mut().all(|call| call.as_mut().poll(&mut cx).is_pending()));
    calls.truncate(calls.len() / 2);
    root.set_policy(Policy::unlimited());
    assert!(calls.iter_mut().all(|call| call.as_mut().poll(&mut cx).is_ready()));
}

/// Prints the CPU use of 100,000 tasks that wait for the next day of their calendar quotas.
fn measure_idle_calendar_waiters() {
    let policy: Policy = "1/day,calendar,initial=0".parse().unwrap();
    let cpu_fraction = runtime(1).block_on(async {
        for limiter in (0..100_000).map(|_| Limiter::new(policy.clone())) {
            tokio::spawn(async move { limiter.acquire(1).await });
        }
        tokio::time::sleep(Duration::from_millis(3_500)).await;
        let cpu_start = ProcessTime::now();
        tokio::time::sleep(Duration::from_secs(3)).await;
        cpu_start.elapsed().as_secs_f64() / 3.0
    });
    let text = format!("{:.3}% of a core", cpu_fraction * 100.0);
    row("100,000 idle waiters on calendar quotas", &text, "", "", "");
}

/// Returns the duration of the longest call, in milliseconds, while 32 threads each repeat `call` for a second.
fn measure_longest_call(call: impl Fn() + Sync) -> f64 {
    let deadline = Instant::now() + Duration::from_secs(1);
    let repeat_call = || {
        let mut longest = Duration::ZERO;
        let mut start = Instant::now();
        while start < deadline {
            call();
            let end = Instant::now();
            longest = longest.max(end - start);
            start = end;
        }
        longest.as_secs_f64() * 1e3
    };
    std::thread::scope(|scope| {
        let threads = Vec::from_iter((0..32).map(|_| scope.spawn(repeat_call)));
        threads.into_iter().map(|thread| thread.join().unwrap()).fold(0.0, f64::max)
    })
}

fn compare_contended_key() {
    let keyed = Keyed::new(Policy::token_bucket(Rate::per_second(1_000), 1_000));
    let last_call = std::sync::Mutex::new(Instant::now());
    let (ours, theirs) = run_alternately(
        3,
        || measure_longest_call(|| _ = keyed.try_acquire(&0, 1)),
        || measure_longest_call(|| *last_call.lock().unwrap() = Instant::now()),
    );
    let label = "longest call of 32 threads on one key";
    row(
        label,
        &format!("{ours:.0} ms"),
        "std's `Mutex`",
        &format!("{theirs:.0} ms"),
        &format!("{:.2}x", theirs / ours),
    );
}

pub fn run() {
    measure_idle_calendar_waiters();
    compare_contended_key();
    let build_blocked_limiter = || Limiter::new(Policy::blocked());
    measure_scaling("calls that wait, then complete or are dropped", 10_000, |size| {
        let root = build_blocked_limiter();
        enqueue_and_complete(&root, (0..size).map(|_| root.acquire(1)));
    });
    measure_scaling("the same for writers, each on a child", 10_000, |size| {
        let root = build_blocked_limiter();
        let open = |_| Throttled::new(tokio::io::sink()).limit_writes(root.child(Policy::unlimited()));
        enqueue_and_complete(
            &root,
            (0..size).map(open).map(async |mut socket| socket.write(&[0; 100]).await),
        );
    });
    measure_scaling("the same for keys under a parent", 10_000, |size| {
        let root = build_blocked_limiter();
        let keyed = &Keyed::builder("1/s".parse().unwrap()).parent(root.clone()).build().unwrap();
        enqueue_and_complete(&root, (0..size).map(async |key| keyed.acquire(&key, 1).await));
    });
    measure_scaling("levels of a path, built and waited on", 2_000, |size| {
        let root = build_blocked_limiter();
        let leaf = (0..size).fold(root.clone(), |parent, _| parent.child(Policy::unlimited()));
        enqueue_and_complete(&root, (0..10).map(|_| leaf.acquire(1)));
    });
    measure_scaling("the same with a guarantee at each level", 2_000, |size| {
        let root = build_blocked_limiter();
        let share = Share::default().guaranteed(Rate::per_second(1));
        let leaf = (0..size).fold(root.clone(), |parent, _| parent.child_with(Policy::unlimited(), share));
        enqueue_and_complete(&root, (0..10).map(|_| leaf.acquire(1)));
    });
    measure_scaling("waiting children with distinct priorities", 3_000, |size| {
        let root = build_blocked_limiter();
        // Descending, because the calls are polled in this order, and each is dispatched after the higher ones.
        let add_child =
            |index| root.child_with(Policy::unlimited(), Share::default().priority(-(index as i16)));
        enqueue_and_complete(&root, (0..size).map(add_child).map(async |child| child.acquire(1).await));
    });
    measure_scaling("keys, stored and moved to a new policy", 100_000, |size| {
        let keyed = Keyed::new("1/h".parse().unwrap());
        (0..size).for_each(|key| keyed.try_acquire(&key, 1).unwrap());
        keyed.set_policy("2/h,sliding-window".parse().unwrap()).unwrap();
    });
    for (name, policy) in [
        ("bucket", Policy::token_bucket(Rate::per_hour(1), MAX_RATE)),
        ("log", Policy::sliding_log(Rate::per_hour(MAX_RATE))),
    ] {
        measure_scaling(&format!("open grants on a {name}, settled in order"), 10_000, |size| {
            let limiter = Limiter::new(policy.clone());
            let grants = Vec::from_iter((0..size).map(|_| limiter.reserve(2..=2).now_or_never().unwrap()));
            grants.into_iter().for_each(|grant| grant.settle(1));
        });
    }
    measure_scaling("limiters in one multi-acquire", 4, |size| {
        let root = build_blocked_limiter();
        let limiters = Vec::from_iter((0..size).map(|_| root.child(Policy::unlimited())));
        let costs = Vec::from_iter(limiters.iter().map(|limiter| (limiter, 1)));
        enqueue_and_complete(&root, (0..10).map(|_| acquire_all(&costs)));
        try_acquire_all(&costs).unwrap();
    });
    measure_scaling("queued items, received 100 at a time", 100_000, |size| {
        let window = Policy::fixed_window(Rate::new(MAX_RATE, Duration::from_secs(1)));
        let (sender, mut queue) = queue::channel(Limiter::new(window), size);
        let mut batch = Vec::new();
        (0..size).for_each(|item| sender.try_send(item).unwrap());
        while queue.recv_many(&mut batch, 100).now_or_never().is_some() {}
        assert_eq!(batch.len(), size);
    });
}
