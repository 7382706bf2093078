//! Runs many waiting tasks, and measures their CPU time, their rate and their wakes.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use tokio::time::sleep;

use crate::measure::runtime;

/// The tasks start at even intervals over this duration, so that their timers are out of phase.
const START_DURATION: Duration = Duration::from_millis(400);

/// The time from the first task's start to the measurement.
const WARM_UP_DURATION: Duration = Duration::from_millis(800);

/// The totals of one thread. Only that thread writes them, so counting needs no atomic addition.
#[derive(Default)]
#[repr(align(128))]
struct ThreadCounts {
    unit_count: AtomicU64,
    poll_count: AtomicU64,
}

static ALL_THREAD_COUNTS: Mutex<Vec<&'static ThreadCounts>> = Mutex::new(Vec::new());

thread_local! {
    static THREAD_COUNTS: &'static ThreadCounts = {
        let counts = Box::leak(Box::default());
        ALL_THREAD_COUNTS.lock().unwrap().push(counts);
        counts
    };
}

fn increment(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed) + amount, Relaxed);
}

/// Counts bytes, items or grants that the current task has completed.
pub fn record_units(unit_count: usize) {
    THREAD_COUNTS.with(|counts| increment(&counts.unit_count, unit_count as u64));
}

fn sum_counts(select: fn(&ThreadCounts) -> &AtomicU64) -> u64 {
    ALL_THREAD_COUNTS.lock().unwrap().iter().map(|counts| select(counts).load(Relaxed)).sum()
}

/// Spawns the tasks of one run.
pub struct Spawner {
    pub task_count: u32,
}

impl Spawner {
    /// Spawns `task_count` results of `create_task`, and counts their polls.
    pub fn spawn_tasks<F: Future<Output = ()> + Send + 'static>(&self, mut create_task: impl FnMut() -> F) {
        for index in 0..self.task_count {
            let start_delay = Box::pin(sleep(START_DURATION * index / self.task_count));
            let mut start_delay = Some(start_delay);
            let mut task = Some(create_task());
            tokio::spawn(async move {
                start_delay.take().unwrap().await;
                let mut task = pin!(task.take().unwrap());
                poll_fn(|cx| {
                    THREAD_COUNTS.with(|counts| increment(&counts.poll_count, 1));
                    task.as_mut().poll(cx)
                })
                .await
            });
        }
    }
}

#[derive(Clone, Copy)]
pub struct Measurement {
    pub unit_count: f64,
    pub poll_count: f64,
    pub cpu_nanos: f64,
    pub seconds: f64,
}

/// Calls `start` in a new runtime of `thread_count` threads, and measures its tasks for `duration`.
pub fn measure_tasks(
    thread_count: usize,
    task_count: u32,
    duration: Duration,
    start: &dyn Fn(&Spawner),
) -> Measurement {
    runtime(thread_count).block_on(async {
        start(&Spawner { task_count });
        sleep(WARM_UP_DURATION).await;
        let initial_unit_count = sum_counts(|counts| &counts.unit_count);
        let initial_poll_count = sum_counts(|counts| &counts.poll_count);
        let cpu_start = ProcessTime::now();
        let start_time = Instant::now();
        sleep(duration).await;
        Measurement {
            cpu_nanos: cpu_start.elapsed().as_nanos() as f64,
            seconds: start_time.elapsed().as_secs_f64(),
            unit_count: (sum_counts(|counts| &counts.unit_count) - initial_unit_count) as f64,
            poll_count: (sum_counts(|counts| &counts.poll_count) - initial_poll_count) as f64,
        }
    })
}
