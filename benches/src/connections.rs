//! Measures the CPU cost at the limit of TCP connections that each have their own limiter.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cpu_time::{ProcessTime, ThreadTime};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;
use tokio_shaper::{Limiter, Policy, Rate, Throttled};

use crate::adapters::ZEROS;
use crate::measure::*;
use crate::tokio_clock::TokioClock;

const BUFFER_SIZE: usize = 16_000;

/// The totals of all tasks in one run. The tasks share a thread, so a load and a store replace an atomic
/// addition.
#[derive(Default)]
struct Counts {
    amount: AtomicU64,
    step_count: AtomicU64,
}

impl Counts {
    fn add(&self, amount: usize) {
        self.amount.store(self.amount.load(Relaxed) + amount as u64, Relaxed);
        self.step_count.store(self.step_count.load(Relaxed) + 1, Relaxed);
    }

    fn load(&self) -> [f64; 2] {
        [&self.amount, &self.step_count].map(|count| count.load(Relaxed) as f64)
    }
}

#[derive(Clone, Copy)]
struct Cost {
    /// CPU nanoseconds per byte.
    cpu_nanos: f64,
    /// Units per second per task.
    rate: f64,
    amount_per_step: f64,
}

/// Spawns `task_count` tasks over 100 ms, so that their timers are out of phase, and measures them for 2 s.
/// The CPU time that `excluded_cpu_time` reports belongs to other threads and is subtracted.
fn run_tasks<F: Future<Output = ()> + Send + 'static>(
    task_count: usize,
    excluded_cpu_time: impl Fn() -> Duration,
    task: impl AsyncFn(Arc<Counts>) -> F,
) -> Cost {
    let counts = Arc::new(Counts::default());
    runtime(1).block_on(async {
        for index in 0..task_count {
            tokio::spawn(task(Arc::clone(&counts)).await);
            if index % task_count.div_ceil(50) == 0 {
                sleep(Duration::from_millis(1)).await;
            }
        }
        sleep(Duration::from_millis(700)).await;
        let read_cpu_time = || ProcessTime::now().as_duration() - excluded_cpu_time();
        let cpu_at_start = read_cpu_time();
        let start = Instant::now();
        let before = counts.load();
        sleep(Duration::from_secs(2)).await;
        let seconds = start.elapsed().as_secs_f64();
        let [amount, step_count] = [0, 1].map(|index| counts.load()[index] - before[index]);
        Cost {
            cpu_nanos: (read_cpu_time() - cpu_at_start).as_nanos() as f64 / amount,
            rate: amount / seconds / task_count as f64,
            amount_per_step: amount / step_count,
        }
    })
}

const ROUND_COUNT: usize = 7;

/// Runs each of `runs` [`ROUND_COUNT`] times, interleaved, and returns for each the result with the median CPU cost.
fn run_for_medians<const N: usize>(runs: [&dyn Fn() -> Cost; N]) -> [Cost; N] {
    let rounds = [(); ROUND_COUNT].map(|()| runs.map(|run| run()));
    std::array::from_fn(|index| {
        let mut costs = rounds.map(|round| round[index]);
        costs.sort_by(|a, b| a.cpu_nanos.total_cmp(&b.cpu_nanos));
        costs[ROUND_COUNT / 2]
    })
}

async fn write_forever(mut socket: impl AsyncWrite + Unpin, counts: Arc<Counts>) {
    let mut remaining = BUFFER_SIZE;
    while let Ok(written) = socket.write(&ZEROS[..remaining]).await {
        counts.add(written);
        remaining = if written < remaining { remaining - written } else { BUFFER_SIZE };
    }
}

/// Prints two rows for writers that are each limited to `rate` bytes per second: one with both libraries' defaults,
/// and one with the tuned peer and equal worst-case bursts.
#[expect(clippy::async_yields_async, reason = "the closures open a connection, and return the task to spawn")]
fn compare_writers<W: AsyncWrite + Unpin + Send + 'static>(
    label: &str,
    task_count: usize,
    rate: u64,
    excluded_cpu_time: impl Fn() -> Duration + Copy,
    open: impl AsyncFn() -> W,
) {
    let run_ours = |policy: Policy| {
        run_tasks(task_count, excluded_cpu_time, async |counts| {
            write_forever(Throttled::new(open().await).limit_writes(Limiter::new(policy.clone())), counts)
        })
    };
    // The tuned peer can write its refill of 50 ms, and then one whole buffer.
    let peer_burst = rate / 20 + BUFFER_SIZE as u64;
    let [our_default, their_default, our_equal_burst, their_tuned] = run_for_medians([
        &|| run_ours(Policy::bandwidth(Rate::per_second(rate))),
        &|| {
            run_tasks(task_count, excluded_cpu_time, async |counts| {
                write_forever(<async_speed_limit::Limiter>::new(rate as f64).limit(open().await), counts)
            })
        },
        &|| run_ours(Policy::token_bucket(Rate::per_second(rate), peer_burst)),
        &|| {
            run_tasks(task_count, excluded_cpu_time, async |counts| {
                write_forever(TokioClock::create_tuned_limiter(rate as f64).limit(open().await), counts)
            })
        },
    ]);
    let format_cost = |cost: Cost| {
        format!(
            "{:.0} ns per kB, in writes of {:.0} B, at {:.1}% of the rate",
            cost.cpu_nanos * 1e3,
            cost.amount_per_step,
            cost.rate / rate as f64 * 100.0
        )
    };
    for (suffix, ours, peer, theirs) in [
        ("", our_default, "async-speed-limit", their_default),
        (", equal bursts", our_equal_burst, "async-speed-limit, tuned", their_tuned),
    ] {
        let ratio = format!("{:.2}x", theirs.cpu_nanos / ours.cpu_nanos);
        row(&format!("{label}{suffix}"), &format_cost(ours), peer, &format_cost(theirs), &ratio);
    }
}

pub fn run_over_tcp() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let receiver_runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let listener = receiver_runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let address = listener.local_addr().unwrap();
    receiver_runtime.spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(1..) = socket.read(&mut buffer).await {}
            });
        }
    });
    let excluded_cpu_time = || {
        let (sender, receiver) = std::sync::mpsc::channel();
        receiver_runtime.spawn(async move { sender.send(ThreadTime::now().as_duration()) });
        receiver.recv().unwrap()
    };
    for (label, task_count, rate) in [
        ("2,000 TCP connections at 10 kB/s", 2_000, 10_000),
        ("1,000 TCP connections at 100 kB/s", 1_000, 100_000),
        ("200 TCP connections at 1 MB/s", 200, 1_000_000),
    ] {
        compare_writers(
            &format!("CPU per byte: {label} each, buffers of 16 kB"),
            task_count,
            rate,
            excluded_cpu_time,
            async || {
                let socket = TcpStream::connect(address).await.unwrap();
                socket.set_nodelay(true).unwrap();
                socket
            },
        );
    }
}
