//! Times every acquire API with every kind of limiter, below the limit and at it. The tables expose outliers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use tokio_shaper::{Keyed, Limiter, Policy, Rate};

use crate::acquire_apis::{ACQUIRE_APIS, AcquireApi, Progress};
use crate::measure::*;

/// The cost of a small request. No burst is lower, or `acquire_all` would fail instead of waiting.
const SMALL_COST: u64 = 3;

/// Builds a limiter with the given rate in tokens per second.
type BuildLimiter = fn(u64) -> Limiter;

/// Converts `rate` per second to a window of 10 ms, so that a short run spans many windows.
fn window_rate(rate: u64) -> Rate {
    Rate::new(rate / 100, Duration::from_millis(10))
}

fn bucket_policy(rate: u64) -> Policy {
    Policy::token_bucket(Rate::per_second(rate), rate / 10)
}

/// The mean cost of one step of a loop.
struct StepTime {
    wall_nanos: f64,
    cpu_nanos: f64,
}

const LIMITERS: [(&str, BuildLimiter); 8] = [
    ("bucket", |rate| Limiter::new(bucket_policy(rate))),
    ("small burst", |rate| bucket(rate, (rate / 100_000_000).max(SMALL_COST))),
    ("fixed", |rate| Limiter::new(Policy::fixed_window(window_rate(rate)))),
    ("segmented", |rate| Limiter::new(Policy::segmented_window(window_rate(rate), 10))),
    ("sliding", |rate| Limiter::new(Policy::sliding_window(window_rate(rate)))),
    ("log", |rate| Limiter::new(Policy::sliding_log(window_rate(rate)))),
    ("child", |rate| Limiter::new(bucket_policy(rate)).child(bucket_policy(rate))),
    ("key's handle", |rate| Keyed::new(bucket_policy(rate)).limiter(&0)),
];

/// Runs `task_count` loops of `api` on `thread_count` threads, and measures them for `duration` after a
/// warm-up of half that.
fn time_api(
    api: &AcquireApi,
    limiter: &Limiter,
    tokens: u64,
    thread_count: usize,
    task_count: usize,
    duration: Duration,
) -> StepTime {
    let progress = Arc::new(Progress::default());
    let batch_size = if task_count > thread_count { 1 } else { 256 };
    std::thread::scope(|scope| {
        for _ in 0..thread_count {
            scope.spawn(|| {
                runtime(1).block_on(async {
                    let start_loop =
                        |_| (api.run)(limiter.clone(), tokens, batch_size, Arc::clone(&progress));
                    let mut loops =
                        tokio::task::JoinSet::from_iter((0..task_count / thread_count).map(start_loop));
                    loops.join_next().await;
                });
            });
        }
        sleep(duration / 2);
        let start = Instant::now();
        let cpu_start = ProcessTime::now();
        let before = progress.step_count.load(Relaxed);
        sleep(duration);
        let step_count = (progress.step_count.load(Relaxed) - before) as f64;
        let times = StepTime {
            wall_nanos: start.elapsed().as_nanos() as f64 / step_count,
            cpu_nanos: cpu_start.elapsed().as_nanos() as f64 / step_count,
        };
        progress.should_stop.store(true, Relaxed);
        times
    })
}

fn print_table(title: &str, is_at_limit: bool, measure_cell: impl Fn(&AcquireApi, BuildLimiter) -> Vec<f64>) {
    let names: Vec<_> = LIMITERS.iter().map(|(name, _)| *name).collect();
    println!("\n| {title} | {} |\n{}|", names.join(" | "), "|---".repeat(names.len() + 1));
    for api in ACQUIRE_APIS.iter().filter(|api| api.can_wait || !is_at_limit) {
        let format_cell =
            |times: Vec<f64>| Vec::from_iter(times.iter().map(|nanos| format!("{nanos:.0}"))).join(", ");
        let cells: Vec<_> =
            LIMITERS.iter().map(|&(_, build)| format_cell(measure_cell(api, build))).collect();
        println!("| {} | {} |", api.name, cells.join(" | "));
    }
}

pub fn run_below_limit() {
    print_table("Below the limit, ns: 3 tokens, 30,000, and 3 on two threads", false, |api, build| {
        let cases = [(SMALL_COST, 1), (30_000, 1), (SMALL_COST, 2)].map(|(tokens, thread_count)| {
            let limiter = build(10 * MAX_RATE * tokens);
            time_api(api, &limiter, tokens, thread_count, thread_count, Duration::from_millis(20)).wall_nanos
                * thread_count as f64
        });
        cases.to_vec()
    });
}

pub fn run_at_limit() {
    print_table("At the limit, ns of CPU: 100 tasks, 1,000, and 100 on two threads", true, |api, build| {
        let cases = [(100, 1), (1_000, 1), (100, 2)].map(|(task_count, thread_count)| {
            let limiter = build(300_000);
            limiter.charge(limiter.available());
            time_api(api, &limiter, SMALL_COST, thread_count, task_count, Duration::from_millis(80)).cpu_nanos
        });
        cases.to_vec()
    });
}
