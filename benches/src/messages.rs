//! Measures queues, sinks and the window algorithms.

use std::hint::black_box;
use std::time::{Duration, Instant};

use futures_util::{SinkExt, Stream, StreamExt, sink};
use governor::prelude::{SinkRateLimitExt, StreamRateLimitExt};
use tokio::sync::mpsc;
use tokio_shaper::{Limiter, Policy, Rate, ShapeSinkExt, queue};
use tokio_stream::wrappers::ReceiverStream;

use crate::measure::*;

/// Returns the nanoseconds to send and receive one item, in batches of 64.
fn time_send_and_receive(sender: mpsc::Sender<u64>, mut receiver: impl Stream + Unpin) -> f64 {
    let mut step = 0;
    time_per_step!({
        if step % 64 == 0 {
            (0..64).for_each(|item| sender.try_send(item).unwrap());
        }
        step += 1;
        assert!(black_box(receiver.next().await).is_some());
    })
}

/// Consumes the stream that `pace` builds for 2 s. Formats its rate error relative to 100,000 items per
/// second, and the median, 99.9th percentile and maximum gap between items.
fn measure_pacing<S: Stream>(pace: impl FnOnce(mpsc::Receiver<u64>) -> S) -> String {
    let (sender, receiver) = mpsc::channel(1_024);
    measure_stream(sender, || pace(receiver))
}

fn measure_stream<S: Stream>(sender: mpsc::Sender<u64>, paced: impl FnOnce() -> S) -> String {
    let times: Vec<Instant> = runtime(1).block_on(async {
        tokio::spawn(async move { while sender.send(0).await.is_ok() {} });
        let end = tokio::time::sleep(Duration::from_secs(2));
        paced().take_until(end).map(|_| Instant::now()).collect().await
    });
    let rate = (times.len() - 1) as f64 / (times[times.len() - 1] - times[0]).as_secs_f64();
    let mut gaps: Vec<_> = times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64() * 1e6).collect();
    gaps.sort_by(f64::total_cmp);
    let [median, p999, max] =
        [0.5, 0.999, 1.0].map(|quantile| gaps[((gaps.len() - 1) as f64 * quantile) as usize]);
    format!("{:+.2}%; gaps {median:.1}, {p999:.0}, {max:.0} µs", (rate / 1e5 - 1.0) * 100.0)
}

pub fn run() {
    for (name, burst) in [("ample burst", MAX_RATE), ("burst of 100", 100)] {
        compare_times(
            &format!("an item through the queue, {name}"),
            "`mpsc` behind governor",
            || {
                let (sender, receiver) = queue::channel(bucket(MAX_RATE, burst), 64);
                time_send_and_receive(sender, receiver)
            },
            || {
                let (sender, receiver) = mpsc::channel(64);
                time_send_and_receive(
                    sender,
                    ReceiverStream::new(receiver).ratelimit_stream(&governor(MAX_RATE, burst)),
                )
            },
        );
        compare_times(
            &format!("a sink item, {name}"),
            "governor",
            || {
                let mut sink = sink::drain().throttled_sink(bucket(MAX_RATE, burst));
                time_per_step!(sink.send(black_box(1u64)).await.unwrap())
            },
            || {
                let limiter = governor(MAX_RATE, burst);
                let mut sink = sink::drain().ratelimit_sink(&limiter);
                time_per_step!(sink.send(black_box(1u64)).await.unwrap())
            },
        );
    }

    let (sender, receiver) =
        queue::channel(Limiter::new(Policy::leaky_bucket(Rate::per_second(100_000))), 1_024);
    let ours = measure_stream(sender, || receiver);
    let label = "a leaky queue at 100,000/s: error; median, 99.9th and longest gap";
    // leaky-bucket refills on a timer. A late timer loses fewer tokens with an interval of 10 ms than with 1
    // ms.
    let leaky = leaky_bucket::RateLimiter::builder()
        .interval(Duration::from_millis(10))
        .refill(1_000)
        .max(2_000)
        .build();
    let theirs = measure_pacing(|items| ReceiverStream::new(items).then(|_| leaky.acquire_one()));
    row(label, &ours, "leaky-bucket", &theirs, "");
    let theirs = measure_pacing(|items| {
        tokio_stream::StreamExt::throttle(ReceiverStream::new(items), Duration::from_micros(10))
    });
    row("the same", &ours, "tokio-stream's `throttle`", &theirs, "");

    type Window = fn(Rate) -> Policy;
    let windows: [(&str, Window); 4] = [
        ("fixed window", Policy::fixed_window),
        ("segmented window", |rate| Policy::segmented_window(rate, 10)),
        ("sliding window", Policy::sliding_window),
        ("sliding log", Policy::sliding_log),
    ];
    for (name, window) in windows {
        for limit in [10, 1_000_000] {
            // The window lasts 5 ns per token, so a tight loop uses much of the limit and every call is
            // admitted.
            let ours = Limiter::new(window(Rate::new(limit, Duration::from_nanos(5 * limit))));
            let bucket = bucket(MAX_RATE, 100);
            let admit = |limiter: &Limiter| time_per_call(1, |_| black_box(limiter).try_acquire(1).is_ok());
            compare_times(
                &format!("admit, {name} of {limit}"),
                "our bucket, burst of 100",
                || admit(&ours),
                || admit(&bucket),
            );
        }
        let ours = Limiter::new(window(Rate::per_hour(1_000_000)));
        while ours.try_acquire(1).is_ok() {}
        let bucket = Limiter::new(Policy::leaky_bucket(Rate::per_hour(1)));
        let deny = |limiter: &Limiter| time_per_call(1, |_| black_box(limiter).try_acquire(1).is_err());
        compare_times(&format!("deny, {name} of 1000000"), "our bucket", || deny(&ours), || deny(&bucket));
    }
}
