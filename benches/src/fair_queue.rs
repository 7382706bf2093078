//! Compares the fair queue with a hand-built equivalent: a task, a channel and a governor per tenant, which
//! feed one worker pool. For an in-flight limit, it also has a semaphore per tenant.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cpu_time::ProcessTime;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::sleep;
use tokio_shaper::queue::{Builder, FairSender};
use tokio_shaper::{Keyed, Policy, Rate};

use crate::measure::*;

const WORKER_COUNT: usize = 8;
const BURST: u64 = 4;
const PERMIT_COUNT: usize = 4;

/// The send time, for a message whose delay is measured.
type Message = Option<Instant>;

/// The implementation to measure.
#[derive(Clone, Copy)]
struct Subject {
    is_ours: bool,
    has_permits: bool,
}

enum QueueSender {
    Ours(FairSender<u64, Message>),
    Theirs {
        tenants: HashMap<u64, mpsc::Sender<Message>>,
        pool: async_channel::Sender<(Message, Option<OwnedSemaphorePermit>)>,
        has_permits: bool,
        rate: u64,
        capacity: usize,
    },
}

#[derive(Default)]
struct ReceiveStats {
    count: AtomicU64,
    delays: Mutex<Vec<Duration>>,
}

impl ReceiveStats {
    fn record(&self, message: Message) {
        self.count.fetch_add(1, Relaxed);
        if let Some(sent_at) = message {
            self.delays.lock().unwrap().push(sent_at.elapsed());
        }
    }
}

impl QueueSender {
    fn start(subject: Subject, rate: u64, capacity: usize, worker_count: usize) -> (Self, Arc<ReceiveStats>) {
        let stats = Arc::<ReceiveStats>::default();
        if subject.is_ours {
            let keyed = Keyed::new(Policy::token_bucket(Rate::per_second(rate), BURST.max(rate / 100)));
            let builder = Builder::new(usize::MAX).capacity_a_key(capacity);
            if subject.has_permits {
                let (sender, receiver) = builder.fair_with_permits(keyed, PERMIT_COUNT);
                for (receiver, stats) in vec![(receiver, Arc::clone(&stats)); worker_count] {
                    tokio::spawn(async move {
                        while let Some((_, message, _permit)) = receiver.recv().await {
                            stats.record(message);
                        }
                    });
                }
                return (Self::Ours(sender), stats);
            }
            let (sender, receiver) = builder.fair(keyed);
            for (receiver, stats) in vec![(receiver, Arc::clone(&stats)); worker_count] {
                tokio::spawn(async move {
                    while let Some((_, message)) = receiver.recv().await {
                        stats.record(message);
                    }
                });
            }
            return (Self::Ours(sender), stats);
        }
        let (pool, receiver) = async_channel::bounded(WORKER_COUNT * 16);
        for (receiver, stats) in vec![(receiver, Arc::clone(&stats)); worker_count] {
            tokio::spawn(async move {
                while let Ok((message, _permit)) = receiver.recv().await {
                    stats.record(message);
                }
            });
        }
        (
            Self::Theirs { tenants: HashMap::new(), pool, has_permits: subject.has_permits, rate, capacity },
            stats,
        )
    }

    fn try_send(&mut self, tenant: u64, message: Message) -> bool {
        match self {
            Self::Ours(sender) => sender.try_send(tenant, message).is_ok(),
            Self::Theirs { tenants, pool, has_permits, rate, capacity } => {
                let start = || {
                    let (sender, mut messages) = mpsc::channel(*capacity);
                    let pool = pool.clone();
                    let limiter = governor(*rate, BURST.max(*rate / 100));
                    let semaphore = has_permits.then(|| Arc::new(Semaphore::new(PERMIT_COUNT)));
                    tokio::spawn(async move {
                        while let Some(message) = messages.recv().await {
                            let permit = match &semaphore {
                                Some(semaphore) => Arc::clone(semaphore).acquire_owned().await.ok(),
                                None => None,
                            };
                            limiter.until_ready().await;
                            _ = pool.send((message, permit)).await;
                        }
                    });
                    sender
                };
                tenants.entry(tenant).or_insert_with(start).try_send(message).is_ok()
            }
        }
    }
}

/// Returns the process's CPU nanoseconds per message received while `workload` runs.
async fn measure_cpu_per_message(stats: &ReceiveStats, workload: impl Future) -> f64 {
    let start = ProcessTime::now();
    let before = stats.count.load(Relaxed);
    workload.await;
    start.elapsed().as_nanos() as f64 / (stats.count.load(Relaxed) - before) as f64
}

/// Returns the CPU nanoseconds per message below the limit. Messages are sent in batches of `batch_size`, to
/// tenants in a scattered order.
fn measure_below_limit(subject: Subject, tenants: u64, worker_count: usize, batch_size: u64) -> f64 {
    runtime(1).block_on(async {
        let (mut queue_sender, stats) = QueueSender::start(subject, 100_000_000, 64, worker_count);
        let mut send = async |count: u64| {
            for index in 0..count {
                while !queue_sender.try_send(index * 7_919 % tenants, None) {
                    tokio::task::yield_now().await;
                }
                if index % batch_size == 0 {
                    tokio::task::yield_now().await;
                }
            }
        };
        send(tenants).await;
        measure_cpu_per_message(&stats, send(batch_size.min(20) * 20_000)).await
    })
}

/// Returns the CPU nanoseconds per message when every tenant has a backlog and their rates total 100,000 per
/// second. Sending is not timed.
fn measure_at_limit(subject: Subject, tenants: u64) -> f64 {
    runtime(1).block_on(async {
        let rate = 100_000 / tenants;
        let (mut queue_sender, stats) = QueueSender::start(subject, rate, usize::MAX >> 4, WORKER_COUNT);
        (0..tenants * (3 * rate + BURST))
            .for_each(|index| assert!(queue_sender.try_send(index % tenants, None)));
        sleep(Duration::from_millis(1_000)).await;
        measure_cpu_per_message(&stats, sleep(Duration::from_secs(1))).await
    })
}

fn measure_bytes_per_tenant(subject: Subject) -> f64 {
    runtime(1).block_on(async {
        let (mut queue_sender, _stats) = QueueSender::start(subject, 10, 64, WORKER_COUNT);
        allocation_counter::measure(|| {
            (0..100_000).for_each(|tenant| assert!(queue_sender.try_send(tenant, None)))
        })
        .bytes_current as f64
            / 1e5
    })
}

/// When the sparse tenant's messages are sent.
#[derive(Clone, Copy)]
enum Arrival {
    /// On the timer tick that also releases the backlogged tenants' tokens.
    OnTimerTick,
    /// At random times from another thread, like messages from a socket.
    Random,
}

/// Returns the 99th percentile of a sparse tenant's delay, in microseconds, while 100 other tenants have a
/// total backlog of 1,000,000 messages.
fn measure_sparse_tenant_delay(subject: Subject, arrival: Arrival) -> f64 {
    runtime(1).block_on(async {
        let (mut queue_sender, stats) = QueueSender::start(subject, 1_000, 10_000, WORKER_COUNT);
        (0..1_000_000).for_each(|index| assert!(queue_sender.try_send(index % 100, None)));
        assert!(queue_sender.try_send(100, None));
        match arrival {
            Arrival::OnTimerTick => {
                for _ in 0..1_000 {
                    sleep(Duration::from_millis(1)).await;
                    assert!(queue_sender.try_send(100, Some(Instant::now())));
                }
            }
            Arrival::Random => {
                let send = move || {
                    for _ in 0..1_000 {
                        std::thread::sleep(Duration::from_micros(fastrand::u64(1_000..3_000)));
                        assert!(queue_sender.try_send(100, Some(Instant::now())));
                    }
                };
                tokio::task::spawn_blocking(send).await.unwrap();
            }
        }
        let mut delays = std::mem::take(&mut *stats.delays.lock().unwrap());
        delays.sort();
        delays[delays.len() * 99 / 100].as_secs_f64() * 1e6
    })
}

fn compare_queues(label: &str, has_permits: bool, unit: &str, measure: impl Fn(Subject) -> f64) {
    let [ours, theirs] = [true, false].map(|is_ours| Subject { is_ours, has_permits });
    let (ours, theirs) = run_alternately(3, || measure(ours), || measure(theirs));
    let [our_text, their_text] = [ours, theirs].map(|value| format!("{value:.0} {unit}"));
    row(label, &our_text, "a task per tenant", &their_text, &format!("{:.2}x", theirs / ours));
}

pub fn run() {
    for tenants in [100, 10_000, 100_000] {
        let label = format!("CPU per message, {tenants} tenants at their limits, with permits");
        compare_queues(&label, true, "ns", |subject| measure_at_limit(subject, tenants));
        for (has_permits, suffix) in [(true, "with permits"), (false, "without permits")] {
            let label = format!("CPU per message, {tenants} tenants below them, {suffix}");
            compare_queues(&label, has_permits, "ns", |subject| {
                measure_below_limit(subject, tenants, WORKER_COUNT, 100)
            });
        }
    }
    for worker_count in [WORKER_COUNT, 1_000] {
        let label = format!("the same for 100, when each message finds {worker_count} workers idle");
        compare_queues(&label, false, "ns", |subject| measure_below_limit(subject, 100, worker_count, 1));
    }
    compare_queues(
        "memory for each of 100,000 tenants with one message",
        false,
        "bytes",
        measure_bytes_per_tenant,
    );
    for (description, arrival) in
        [("at any time", Arrival::Random), ("on the timer's tick", Arrival::OnTimerTick)]
    {
        let label = format!(
            "a sparse tenant's delay beside a million messages, at the 99th percentile, sent {description}"
        );
        compare_queues(&label, false, "µs", |subject| measure_sparse_tenant_delay(subject, arrival));
    }
}
