//! The workloads in which thousands of tasks wait, each with our limiter, its peers and a floor.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use governor::prelude::StreamRateLimitExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_shaper::{Keyed, Limiter, Policy, Rate, ShapeStreamExt, Throttled};

use super::floor::{FloorLimiter, FloorWriter, RoundRobin, RoundRobinFlow, SoleWaiterBucket, WakerWheel};
use super::harness::{Spawner, record_units};
use crate::adapters::{NullIo, ZEROS};
use crate::measure::{bucket, governor};
use crate::tokio_clock::TokioClock;

/// The bytes per second of each connection.
const CONNECTION_RATE: u64 = 100_000;

/// The rate of a parent per connection, which leaves the parent 60% unused.
const PARENT_RATE_PER_CONNECTION: u64 = 250_000;

/// The grants per second of each task that waits for single tokens.
const TASK_RATE: u64 = 25;

pub struct Workload {
    pub label: String,
    /// The name of the reported unit, and how many counted units it has.
    pub unit: (&'static str, f64),
    pub task_count: u32,
    /// The counted units per second that each task should complete.
    pub rate_per_task: u64,
    /// Ours is first.
    pub implementations: Vec<Implementation>,
}

pub struct Implementation {
    pub name: &'static str,
    /// Spawns the tasks. Shared rates are proportional to the task count, so a workload can be scaled down.
    pub start: Box<dyn Fn(&Spawner)>,
}

impl Implementation {
    fn new(name: &'static str, start: impl Fn(&Spawner) + 'static) -> Self {
        Self { name, start: Box::new(start) }
    }
}

#[derive(Clone, Copy)]
pub enum Topology {
    /// All connections use one saturated limiter.
    Shared,
    /// Each connection has a child of a parent that has tokens.
    Children,
    /// Like `Children`, with each child a key of a `Keyed`.
    Keys,
    /// Each connection has a root limiter.
    Independent,
}

#[derive(Clone, Copy)]
pub enum Transfer {
    Write { buffer_size: usize },
    Read { buffer_size: usize },
}

async fn write_forever(writer: impl AsyncWrite, buffer_size: usize) {
    let mut writer = pin!(writer);
    let mut remaining = buffer_size;
    while let Ok(written) = writer.write(&ZEROS[..remaining]).await {
        record_units(written);
        remaining = if written < remaining { remaining - written } else { buffer_size };
    }
}

async fn read_forever(reader: impl AsyncRead, buffer_size: usize) {
    let mut reader = pin!(reader);
    let mut buffer = vec![0; buffer_size];
    while let Ok(read_size) = reader.read(&mut buffer).await {
        record_units(read_size);
    }
}

fn spawn_transfers<T: AsyncRead + AsyncWrite + Send + 'static>(
    spawner: &Spawner,
    transfer: Transfer,
    mut open: impl FnMut() -> T,
) {
    match transfer {
        Transfer::Write { buffer_size } => spawner.spawn_tasks(|| write_forever(open(), buffer_size)),
        Transfer::Read { buffer_size } => spawner.spawn_tasks(|| read_forever(open(), buffer_size)),
    }
}

fn start_our_transfers(spawner: &Spawner, topology: Topology, transfer: Transfer) {
    let bandwidth = |rate| Policy::bandwidth(Rate::per_second(rate));
    let task_count = u64::from(spawner.task_count);
    let shared = Limiter::new(bandwidth(CONNECTION_RATE * task_count));
    let parent = Limiter::new(bandwidth(PARENT_RATE_PER_CONNECTION * task_count));
    let keyed = Keyed::builder(bandwidth(CONNECTION_RATE)).parent(parent.clone()).build().unwrap();
    let mut last_key = 0_u64;
    spawn_transfers(spawner, transfer, || {
        last_key += 1;
        let limiter = match topology {
            Topology::Shared => shared.clone(),
            Topology::Children => parent.child(bandwidth(CONNECTION_RATE)),
            Topology::Keys => keyed.limiter(&last_key),
            Topology::Independent => Limiter::new(bandwidth(CONNECTION_RATE)),
        };
        let socket = Throttled::new(NullIo(usize::MAX));
        match transfer {
            Transfer::Write { .. } => socket.limit_writes(limiter),
            Transfer::Read { .. } => socket.limit_reads(limiter),
        }
    });
}

fn start_peer_transfers<C>(
    spawner: &Spawner,
    topology: Topology,
    transfer: Transfer,
    create_limiter: fn(f64) -> async_speed_limit::Limiter<C>,
) where
    C: async_speed_limit::clock::Clock<Instant: Send, Delay: Send> + Send + Sync + 'static,
{
    let task_count = f64::from(spawner.task_count);
    let rate = CONNECTION_RATE as f64;
    let socket = || NullIo(usize::MAX);
    match topology {
        Topology::Shared => {
            let shared = create_limiter(rate * task_count);
            spawn_transfers(spawner, transfer, || shared.clone().limit(socket()));
        }
        Topology::Children | Topology::Keys => {
            let parent = create_limiter(PARENT_RATE_PER_CONNECTION as f64 * task_count);
            spawn_transfers(spawner, transfer, || create_limiter(rate).limit(parent.clone().limit(socket())));
        }
        Topology::Independent => spawn_transfers(spawner, transfer, || create_limiter(rate).limit(socket())),
    }
}

fn start_floor_writes(spawner: &Spawner, topology: Topology, buffer_size: usize) {
    if let Topology::Shared = topology {
        // Our minimum quantum is about 100 µs of the shared rate.
        let quantum = CONNECTION_RATE * u64::from(spawner.task_count) / 10_000;
        let limiter = RoundRobin::spawn(10_000);
        return spawner
            .spawn_tasks(|| write_forever(FloorWriter(RoundRobinFlow::new(&limiter, quantum)), buffer_size));
    }
    let parent = (!matches!(topology, Topology::Independent)).then(Arc::default);
    let wheel = WakerWheel::spawn(4);
    spawner.spawn_tasks(|| {
        write_forever(
            FloorWriter(SoleWaiterBucket::new(CONNECTION_RATE, parent.clone(), &wheel)),
            buffer_size,
        )
    });
}

/// 4,000 connections that each transfer [`CONNECTION_RATE`] bytes per second in memory.
pub fn create_transfer_workload(topology: Topology, transfer: Transfer) -> Workload {
    let limits = match topology {
        Topology::Shared => "on one 400 MB/s",
        Topology::Children => "each on a 100 kB/s child of 1 GB/s",
        Topology::Keys => "each on a 100 kB/s key under 1 GB/s",
        Topology::Independent => "each on its own 100 kB/s",
    };
    let mut implementations = vec![
        Implementation::new("ours", move |spawner| start_our_transfers(spawner, topology, transfer)),
        Implementation::new("async-speed-limit", move |spawner| {
            start_peer_transfers(spawner, topology, transfer, <async_speed_limit::Limiter>::new)
        }),
        Implementation::new("async-speed-limit, tuned", move |spawner| {
            start_peer_transfers(spawner, topology, transfer, TokioClock::create_tuned_limiter)
        }),
    ];
    let label = match transfer {
        Transfer::Read { buffer_size } => format!("4,000 readers of {buffer_size} B {limits}"),
        Transfer::Write { buffer_size } => {
            let start_floor = move |spawner: &Spawner| start_floor_writes(spawner, topology, buffer_size);
            implementations.push(Implementation::new("the floor", start_floor));
            format!("4,000 writers of {buffer_size} B {limits}")
        }
    };
    Workload { label, unit: ("kB", 1e3), task_count: 4_000, rate_per_task: CONNECTION_RATE, implementations }
}

/// Expands to a task that evaluates `$state`, and then awaits `$wait` and counts one unit, forever.
macro_rules! wait_forever {
    ($state:expr, |$name:ident| $wait:expr) => {{
        #[allow(unused_mut)]
        let mut $name = $state;
        async move {
            loop {
                _ = $wait.await;
                record_units(1);
            }
        }
    }};
}

/// 20,000 tasks that acquire single tokens from one limiter of 100,000 per second.
pub fn create_shared_acquire_workload() -> Workload {
    const RATE_PER_TASK: u64 = 5;
    let total_rate = |spawner: &Spawner| RATE_PER_TASK * u64::from(spawner.task_count);
    let implementations = vec![
        Implementation::new("ours", move |spawner| {
            let shared = bucket(total_rate(spawner), total_rate(spawner) / 100);
            spawner.spawn_tasks(|| wait_forever!(shared.clone(), |limiter| limiter.acquire(1)));
        }),
        Implementation::new("throttle-net", move |spawner| {
            let rate = total_rate(spawner) as u32;
            let shared =
                Arc::new(throttle_net::Throttle::builder().per_second(rate).burst(rate / 100).build());
            spawner.spawn_tasks(|| wait_forever!(Arc::clone(&shared), |throttle| throttle.acquire()));
        }),
        Implementation::new("the floor", move |spawner| {
            let shared = RoundRobin::spawn(total_rate(spawner));
            spawner.spawn_tasks(|| {
                wait_forever!(RoundRobinFlow::new(&shared, 1), |flow| poll_fn(|cx| flow.poll_tokens(cx, 1)))
            });
        }),
    ];
    let label = "20,000 waiters on one 100,000/s".to_owned();
    Workload {
        label,
        unit: ("grant", 1.0),
        task_count: 20_000,
        rate_per_task: RATE_PER_TASK,
        implementations,
    }
}

/// 4,000 tasks that each acquire single tokens from a limiter of their own.
pub fn create_independent_acquire_workload() -> Workload {
    let implementations = vec![
        Implementation::new("ours", |spawner| {
            spawner.spawn_tasks(|| wait_forever!(bucket(TASK_RATE, 1), |limiter| limiter.acquire(1)));
        }),
        Implementation::new("Tokio's `interval`", |spawner| {
            let period = Duration::from_millis(1_000 / TASK_RATE);
            // The interval starts in its task, so that the tasks are out of phase.
            spawner.spawn_tasks(|| async move {
                wait_forever!(tokio::time::interval(period), |interval| interval.tick()).await
            });
        }),
        Implementation::new("governor", |spawner| {
            spawner.spawn_tasks(|| wait_forever!(governor(TASK_RATE, 1), |limiter| limiter.until_ready()));
        }),
        Implementation::new("the floor", |spawner| {
            let wheel = WakerWheel::spawn(1);
            spawner.spawn_tasks(|| {
                wait_forever!(SoleWaiterBucket::new(TASK_RATE, None, &wheel), |bucket| {
                    poll_fn(|cx| bucket.poll_tokens(cx, 1))
                })
            });
        }),
    ];
    let label = "4,000 tasks, each on its own 25/s".to_owned();
    Workload { label, unit: ("wait", 1.0), task_count: 4_000, rate_per_task: TASK_RATE, implementations }
}

/// 4,000 streams that share one limiter of 100,000 items per second, with a burst of 100 ms.
pub fn create_shared_stream_workload() -> Workload {
    let total_rate = |spawner: &Spawner| TASK_RATE * u64::from(spawner.task_count);
    let implementations = vec![
        Implementation::new("ours", move |spawner| {
            let shared = bucket(total_rate(spawner), total_rate(spawner) / 10);
            spawner.spawn_tasks(|| {
                wait_forever!(stream::repeat(()).throttled(shared.clone()), |items| items.next())
            });
        }),
        Implementation::new("governor", move |spawner| {
            let shared = Arc::new(governor(total_rate(spawner), total_rate(spawner) / 10));
            spawner.spawn_tasks(|| {
                let limiter = Arc::clone(&shared);
                async move {
                    wait_forever!(stream::repeat(()).ratelimit_stream(&limiter), |items| items.next()).await
                }
            });
        }),
    ];
    let label = "4,000 streams on one 100,000/s".to_owned();
    Workload { label, unit: ("item", 1.0), task_count: 4_000, rate_per_task: TASK_RATE, implementations }
}
