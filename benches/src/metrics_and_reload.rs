//! Measures the overhead of metrics collection, and configuration reloads under traffic.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::io::AsyncWriteExt;
use tokio_shaper::config::{self, Document, Limits};
use tokio_shaper::metrics::Collector;
use tokio_shaper::{Limiter, Throttled};

use crate::measure::*;

/// Runs `workload` while another thread calls `background` in a loop.
fn run_with_background<T>(mut background: impl FnMut() + Send, workload: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                background();
            }
        });
        let result = workload();
        is_done.store(true, Relaxed);
        result
    })
}

fn format_document(limiter_count: usize, rate: u64) -> String {
    let children = (1..limiter_count)
        .map(|index| format!("limiters.l{index} = {{ parent = 'link', policy = '{rate}GB/s' }}\n"));
    format!("limiters.link.policy = '{rate}GB/s'\n{}", children.collect::<String>())
}

pub fn run() {
    metrics_exporter_prometheus::PrometheusBuilder::new().install_recorder().unwrap();
    let admit: fn(&Limiter) -> f64 =
        |limiter| time_per_call(1, |_| black_box(limiter).try_acquire(1).is_ok());
    let write: fn(&Limiter) -> f64 = |limiter| {
        let mut socket = Throttled::new(tokio::io::sink()).limit_writes(limiter.clone());
        time_per_step!(assert_eq!(socket.write(&[0; 64]).await.unwrap(), 64))
    };
    for (name, workload) in [("an admit", admit), ("a write", write)] {
        let with_metrics = bucket(100 * MAX_RATE, 10 * MAX_RATE);
        let without_metrics = bucket(100 * MAX_RATE, 10 * MAX_RATE);
        let collector = Collector::new().limiter("watched", with_metrics.clone());
        let scrape = || {
            collector.collect();
            std::thread::sleep(Duration::from_millis(5));
        };
        let name = format!("{name}, with metrics collected every 5 ms");
        compare_times(
            &name,
            "metrics off",
            || run_with_background(scrape, || workload(&with_metrics)),
            || workload(&without_metrics),
        );
    }

    for count in [1_000, 10_000] {
        let documents = [1, 2].map(|rate| Document::from_toml(&format_document(count, rate)).unwrap());
        let limits = Limits::new(&documents[0]).unwrap();
        let limiter = limits.limiter("l1").unwrap();
        let mut max_latency = Duration::ZERO;
        let traffic = || {
            let start = Instant::now();
            limiter.try_acquire(1).unwrap();
            max_latency = max_latency.max(start.elapsed());
        };
        let apply = |round: usize| {
            let start = Instant::now();
            limits.apply(&documents[round % 2]).unwrap();
            start.elapsed().as_secs_f64() * 1e3
        };
        let elapsed = run_with_background(traffic, || median((1..=9).map(apply).collect()));
        let ours = format!("{elapsed:.1} ms; the slowest call {:.2} ms", max_latency.as_secs_f64() * 1e3);
        row(&format!("applying a document of {count} limiters under traffic"), &ours, "", "", "");
    }

    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.toml");
    std::fs::write(&path, format_document(1, 1)).unwrap();
    let elapsed = runtime(1).block_on(async {
        let mut changes = config::watch(&path).unwrap();
        changes.recv().await.unwrap();
        let start = Instant::now();
        std::fs::write(&path, format_document(1, 2)).unwrap();
        changes.recv().await.unwrap();
        start.elapsed()
    });
    row("an edit to a watched file is read", &format!("{} ms", elapsed.as_millis()), "", "", "");
}
