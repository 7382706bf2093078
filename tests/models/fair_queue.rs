//! A fair queue that is full, with flooding, blocked and slow keys, mixed costs, permits and a runtime that stalls.
//!
//! No bound is exceeded, every item leaves the queue exactly once, and a key below its limit is admitted and served.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::runtime::Runtime;
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::queue::{Builder, FairSender, PermitReceiver};
use tokio_shaper::test::Timeline;
use tokio_shaper::{Keyed, Policy};

use test_support::paused::*;

const MAX_COST: u64 = 10_000;
const MAX_SMALL_COST: u64 = 40;
const KEY_RATE: u64 = 400;
const KEY_BURST: u64 = 80;
const WORKER_COUNT: usize = 32;
const SPARSE_KEY: usize = 100;
const LARGE_KEY: usize = 101;

#[derive(Clone, Copy, Debug)]
enum KeyBehavior {
    Sends,
    TriesToSend,
    CancelsSends,
    WaitsForCapacity,
}

#[derive(Clone, Copy, Debug)]
struct FloodingKey {
    behavior: KeyBehavior,
    is_blocked: bool,
    service_ms: u64,
}

#[derive(Debug)]
struct Scenario {
    capacity: usize,
    capacity_per_key: usize,
    max_in_flight: usize,
    max_age: Duration,
    parent_policy: &'static str,
    flooding_keys: Vec<FloodingKey>,
    /// The cost of each item of `LARGE_KEY`, if it sends any.
    large_cost: Option<u64>,
    has_stalling_runtime: bool,
}

impl Scenario {
    fn generate(rng: &mut fastrand::Rng) -> Self {
        use KeyBehavior::*;
        let capacity = [200, 2_000][rng.usize(..2)];
        Self {
            capacity,
            capacity_per_key: [capacity, 50][rng.usize(..2)],
            max_in_flight: rng.usize(1..=3),
            max_age: [secs(3), Duration::MAX, Duration::MAX][rng.usize(..3)],
            parent_policy: ["unlimited", "20000/s,burst=10000", "2000/s,burst=100"][rng.usize(..3)],
            flooding_keys: Vec::from_iter((0..rng.usize(1..=8)).map(|_| FloodingKey {
                behavior: [Sends, TriesToSend, CancelsSends, WaitsForCapacity][rng.usize(..4)],
                is_blocked: rng.u8(..3) == 0,
                service_ms: [0, 5, 700][rng.usize(..3)],
            })),
            large_cost: rng.bool().then(|| rng.u64(500..=MAX_COST / 2)),
            has_stalling_runtime: rng.bool(),
        }
    }
}

struct Job {
    id: u64,
    cost: u64,
    service_ms: u64,
}

/// The jobs that are in the queue or being sent, and what the workers have observed of each key.
struct Ledger {
    last_id: u64,
    pending_ids: BTreeSet<u64>,
    last_received_ids: [u64; LARGE_KEY + 1],
    in_flight_counts: [usize; LARGE_KEY + 1],
}

#[derive(Clone)]
struct SharedLedger(Arc<Mutex<Ledger>>);

impl SharedLedger {
    fn new() -> Self {
        Self(Arc::new(Mutex::new(Ledger {
            last_id: 0,
            pending_ids: BTreeSet::new(),
            last_received_ids: [0; LARGE_KEY + 1],
            in_flight_counts: [0; LARGE_KEY + 1],
        })))
    }

    /// Locks the ledger. An assertion that fails under the lock poisons it, and so fails the test from any task.
    fn lock(&self) -> std::sync::MutexGuard<'_, Ledger> {
        self.0.lock().unwrap()
    }

    fn create_job(&self, cost: u64, service_ms: u64) -> Job {
        let ledger = &mut *self.lock();
        ledger.last_id += 1;
        ledger.pending_ids.insert(ledger.last_id);
        Job { id: ledger.last_id, cost, service_ms }
    }

    fn record_exit(&self, job: &Job) {
        let mut ledger = self.lock();
        assert!(ledger.pending_ids.remove(&job.id), "job {} left the queue twice", job.id);
    }

    fn record_start(&self, key: usize, job: &Job, max_in_flight: usize) {
        self.record_exit(job);
        let mut ledger = self.lock();
        assert!(ledger.last_received_ids[key] < job.id, "key {key} is out of order");
        assert!(ledger.in_flight_counts[key] < max_in_flight, "key {key} exceeds its permits");
        ledger.last_received_ids[key] = job.id;
        ledger.in_flight_counts[key] += 1;
    }

    fn record_end(&self, key: usize) {
        self.lock().in_flight_counts[key] -= 1;
    }
}

async fn flood_key(
    sender: FairSender<usize, Job>,
    ledger: SharedLedger,
    key: usize,
    settings: FloodingKey,
    mut rng: fastrand::Rng,
) {
    loop {
        if let KeyBehavior::WaitsForCapacity = settings.behavior {
            sender.wait_for_capacity(&key, rng.usize(1..20)).await;
        }
        let job = ledger.create_job(rng.u64(0..=MAX_SMALL_COST), settings.service_ms);
        let result = match settings.behavior {
            KeyBehavior::Sends | KeyBehavior::WaitsForCapacity => sender.send(key, job).await,
            KeyBehavior::TriesToSend => sender.try_send(key, job),
            KeyBehavior::CancelsSends => {
                timeout(ms(rng.u64(1..200)), sender.send(key, job)).await.unwrap_or(Ok(()))
            }
        };
        if let Err(rejected) = result {
            ledger.record_exit(&rejected.into_inner());
            sleep(ms(50)).await;
        }
    }
}

async fn run_worker(
    receiver: PermitReceiver<usize, Job>,
    ledger: SharedLedger,
    timelines: Arc<[Timeline]>,
    max_in_flight: usize,
) {
    while let Some((key, job, _permit)) = receiver.recv().await {
        ledger.record_start(key, &job, max_in_flight);
        timelines[key].record(job.cost);
        if job.service_ms > 0 {
            sleep(ms(job.service_ms)).await;
        }
        ledger.record_end(key);
    }
}

fn new_paused_runtime() -> Runtime {
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
}

fn check_scenario(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let scenario = Scenario::generate(&mut rng);
    let description = format!("seed {seed}: {scenario:?}");
    let (runtime, stalling_runtime) = (new_paused_runtime(), new_paused_runtime());
    let ledger = SharedLedger::new();
    let key_policy = bucket_policy(KEY_RATE, KEY_BURST);

    let (sender, receiver, timelines) = runtime.block_on(async {
        let keyed =
            Keyed::builder(key_policy.clone()).parent(parse_limiter(scenario.parent_policy)).build().unwrap();
        keyed.set_key_policy(&LARGE_KEY, Policy::unlimited()).unwrap();
        let drop_ledger = ledger.clone();
        let (sender, receiver) = Builder::new(scenario.capacity)
            .capacity_a_key(scenario.capacity_per_key)
            .cost(|job: &Job| job.cost)
            .max_cost(MAX_COST)
            .max_age(scenario.max_age)
            .on_drop(move |job, _| drop_ledger.record_exit(&job))
            .fair_with_permits(keyed.clone(), scenario.max_in_flight);
        let timelines = Arc::<[Timeline]>::from_iter((0..=LARGE_KEY).map(|_| Timeline::new()));
        for _ in 0..WORKER_COUNT {
            tokio::spawn(run_worker(
                receiver.clone(),
                ledger.clone(),
                Arc::clone(&timelines),
                scenario.max_in_flight,
            ));
        }
        for (key, &settings) in scenario.flooding_keys.iter().enumerate() {
            if settings.is_blocked {
                keyed.set_key_policy(&key, Policy::blocked()).unwrap();
            }
            tokio::spawn(flood_key(sender.clone(), ledger.clone(), key, settings, rng.fork()));
            sleep(ms(rng.u64(0..20))).await;
        }
        if let Some(cost) = scenario.large_cost {
            let (sender, ledger) = (sender.clone(), ledger.clone());
            tokio::spawn(async move {
                while sender.send(LARGE_KEY, ledger.create_job(cost, 0)).await.is_ok() {
                    sleep(secs(3)).await;
                }
            });
        }
        (sender, receiver, timelines)
    });

    let mut unresponsive_calls = Vec::new();
    for _ in 0..20 {
        let job = ledger.create_job(rng.u64(1..=MAX_SMALL_COST), 0);
        let job_id = job.id;
        runtime.block_on(async {
            sleep(ms(rng.u64(200..800))).await;
            // A large item may use all free capacity until it is received, so only then may the sparse key have to wait.
            let result = match scenario.large_cost {
                None => Ok(sender.try_send(SPARSE_KEY, job)),
                Some(_) => timeout(secs(10), sender.send(SPARSE_KEY, job)).await,
            };
            assert!(matches!(result, Ok(Ok(()))), "{result:?} with {:?}; {description}", sender.stats());
        });
        if scenario.has_stalling_runtime && rng.bool() {
            // This runtime receives what is ready, makes the other keys wait on its timer, and stalls with a pending call.
            stalling_runtime.block_on(async {
                let mut call = Box::pin(receiver.recv());
                while let Some(Some((key, job, _permit))) = call.as_mut().now_or_never() {
                    ledger.record_start(key, &job, scenario.max_in_flight);
                    ledger.record_end(key);
                    call = Box::pin(receiver.recv());
                }
                unresponsive_calls.push(call);
                tokio::task::yield_now().await;
            });
        }
        runtime.block_on(async {
            let start = Instant::now();
            while ledger.lock().last_received_ids[SPARSE_KEY] != job_id {
                assert!(start.elapsed() < ms(300), "the sparse key is not served; {description}");
                sleep(ms(10)).await;
            }
            let stats = sender.stats();
            assert!(stats.depth <= scenario.capacity && stats.cost <= MAX_COST, "{stats:?}; {description}");
            assert_eq!(
                stats.in_flight,
                ledger.lock().in_flight_counts.iter().sum::<usize>(),
                "{description}"
            );
        });
    }

    for (timeline, settings) in timelines.iter().zip(&scenario.flooding_keys) {
        timeline.assert_obeys(&key_policy);
        assert!(!settings.is_blocked || timeline.total() == 0, "{description}");
        let is_limited_by_own_rate =
            !settings.is_blocked && settings.service_ms < 700 && !scenario.parent_policy.starts_with("2000/");
        if is_limited_by_own_rate && scenario.large_cost.is_none() && !scenario.has_stalling_runtime {
            let rate = timeline.per_second();
            assert!(rate >= 0.9 * KEY_RATE as f64, "{settings:?} received {rate}/s; {description}");
        }
    }
    for key in 0..scenario.flooding_keys.len() / 2 {
        sender.drain_key(&key).iter().for_each(|job| ledger.record_exit(job));
    }
    drop(unresponsive_calls);
    drop((runtime, stalling_runtime, sender, receiver));
    assert_eq!(ledger.lock().pending_ids, BTreeSet::new(), "{description}");
}

#[test]
fn key_below_its_limit_is_admitted_and_served_and_no_item_is_lost() {
    seed_range(150).for_each(check_scenario);
}
