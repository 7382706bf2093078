//! Measures limits on Redis. The peer requires Redis 7.2 or later, or Valkey. `REDIS_SERVER` names the
//! executable.

use std::hint::black_box;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use tokio::time::sleep;
use tokio_shaper::redis::Store;
use tokio_shaper::{Limiter, Policy, Rate};
use trypema::hybrid::{HybridRateLimiterProvider, SyncInterval};
use trypema::redis::{RedisKey, RedisRateLimiterProvider};
use trypema::{RateLimit, RateLimitDecision, RateLimiterBuilder, WindowSize};

use crate::measure::*;
use test_support::redis_server::Server;

/// The limit that eight processes share, in calls per second. `DEMANDS` has the request rate of each process.
const LIMIT: u64 = 100_000;
const DEMANDS: [u64; 8] = [0, 1_000, 2_000, 5_000, 10_000, 50_000, 200_000, 200_000];
const DURATION_SECS: usize = 12;

enum InstanceLimiter {
    Ours(Limiter),
    Theirs(Arc<HybridRateLimiterProvider>),
}

fn is_allowed(decision: RateLimitDecision) -> bool {
    matches!(decision, RateLimitDecision::Allowed)
}

async fn connect_manager(url: &str) -> trypema::redis::ConnectionManager {
    redis::Client::open(url).unwrap().get_connection_manager().await.unwrap()
}

async fn connect_hybrid(url: &str) -> Arc<HybridRateLimiterProvider> {
    let builder = HybridRateLimiterProvider::builder(connect_manager(url).await)
        .window_size(WindowSize::seconds_or_panic(1));
    builder.sync_interval(SyncInterval::milliseconds_or_panic(10)).build().unwrap()
}

/// Runs `call` from 256 tasks, and returns the number of calls per second that return `true`.
async fn measure_throughput<F: Future<Output = bool> + Send>(
    call: impl Fn(usize) -> F + Send + Sync + 'static,
) -> f64 {
    let call = Arc::new(call);
    let completed_count = Arc::new(AtomicU64::new(0));
    let mut callers = tokio::task::JoinSet::new();
    for caller in 0..256 {
        let call = Arc::clone(&call);
        let completed_count = Arc::clone(&completed_count);
        callers.spawn(async move {
            for index in (caller..).step_by(256) {
                completed_count.fetch_add(call(index).await.into(), Relaxed);
            }
        });
    }
    sleep(Duration::from_millis(300)).await;
    let start = Instant::now();
    let before = completed_count.load(Relaxed);
    sleep(Duration::from_millis(1_500)).await;
    (completed_count.load(Relaxed) - before) as f64 / start.elapsed().as_secs_f64()
}

fn measure_our_decisions(
    url: &str,
    thread_count: usize,
    key_count: usize,
    policy: &str,
    expects_grant: bool,
) -> f64 {
    runtime(thread_count).block_on(async {
        let keyed = Store::connect(url).await.unwrap().keyed(policy, policy.parse().unwrap()).unwrap();
        let keys: &[_] = Vec::leak((0..key_count).map(|key| keyed.limiter(format!("key{key}"))).collect());
        measure_throughput(move |index| async move {
            keys[index % key_count].try_acquire(1).await.is_ok() == expects_grant
        })
        .await
    })
}

fn compare_exact_limits(url: &str, key_count: usize) {
    let ours = || measure_our_decisions(url, 1, key_count, "1/h,burst=1000000000", true);
    let theirs = || {
        runtime(1).block_on(async {
            let provider: &_ = Box::leak(Box::new(
                RedisRateLimiterProvider::builder(connect_manager(url).await).build().unwrap(),
            ));
            let keys: &[_] = Vec::leak(
                (0..key_count).map(|key| RedisKey::try_from(format!("key{key}")).unwrap()).collect(),
            );
            let rate = RateLimit::per_second_or_panic(1e8);
            measure_throughput(move |index| async move {
                provider.absolute().inc(&keys[index % key_count], &rate, 1).await.is_ok_and(is_allowed)
            })
            .await
        })
    };
    let (ours, theirs) = run_alternately(3, ours, theirs);
    let label = format!("exact decisions per second, 256 callers, {key_count} keys");
    row(&label, &format!("{ours:.0}"), "trypema", &format!("{theirs:.0}"), &format!("{:.2}x", ours / theirs));
}

/// Runs one of the eight processes. It makes evenly spaced requests at the rate `demand`, and prints the
/// number granted in each second.
pub fn run_instance(args: &[String]) {
    let [kind, url, demand, start] = args else {
        panic!("`--instance` takes 4 arguments (kind, url, demand, start), got {}", args.len())
    };
    let demand = demand.parse::<f64>().unwrap();
    let start = SystemTime::UNIX_EPOCH + Duration::from_millis(start.parse().unwrap());
    runtime(1).block_on(async {
        let key = RedisKey::try_from("shared").unwrap();
        let rate = RateLimit::per_second_or_panic(LIMIT as f64);
        let limiter = match kind.as_str() {
            "ours" => {
                InstanceLimiter::Ours(open_lease(&Store::connect(url).await.unwrap(), "shared", LIMIT).await)
            }
            _ => InstanceLimiter::Theirs(connect_hybrid(url).await),
        };
        let mut granted = [0; DURATION_SECS];
        let mut attempt_count = 0.0;
        loop {
            let elapsed_secs = start.elapsed().unwrap_or_default().as_secs_f64();
            let Some(granted) = granted.get_mut(elapsed_secs as usize) else { break };
            while attempt_count < demand * elapsed_secs {
                attempt_count += 1.0;
                *granted += u64::from(match &limiter {
                    InstanceLimiter::Ours(ours) => ours.try_acquire(1).is_ok(),
                    InstanceLimiter::Theirs(theirs) => {
                        theirs.absolute().inc(&key, &rate, 1).await.is_ok_and(is_allowed)
                    }
                });
            }
            sleep(Duration::from_millis(1)).await;
        }
        granted.iter().for_each(|granted| println!("{granted}"));
    });
}

async fn open_lease(store: &Store, name: &str, rate: u64) -> Limiter {
    store.lease(name, Policy::token_bucket(Rate::per_second(rate), rate / 10)).await.unwrap()
}

fn run_eight_processes(kind: &str, url: &str) -> String {
    let start = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() + 500).to_string();
    let instances = DEMANDS.map(|demand| {
        let mut instance = Command::new(std::env::current_exe().unwrap());
        instance
            .args(["--instance", kind, url, &demand.to_string(), &start])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap()
    });
    let mut seconds = [0.0; DURATION_SECS];
    for mut instance in instances {
        for (sum, line) in seconds.iter_mut().zip(BufReader::new(instance.stdout.take().unwrap()).lines()) {
            *sum += line.unwrap().parse::<f64>().unwrap() / LIMIT as f64 * 100.0;
        }
        assert!(instance.wait().unwrap().success());
    }
    let mean = seconds[2..].iter().sum::<f64>() / (DURATION_SECS - 2) as f64;
    let max = seconds.into_iter().fold(0.0, f64::max);
    format!("{mean:.1}%; {max:.0}% in the busiest second")
}

fn spawn_acquire_loop(limiter: &Limiter) {
    let limiter = limiter.clone();
    tokio::spawn(async move {
        loop {
            limiter.acquire(100).await;
        }
    });
}

async fn measure_lease_renewal(url: &str) {
    let stores = [Store::connect(url).await.unwrap(), Store::connect(url).await.unwrap()];
    let measure_call_rate = async || {
        let before = stores[0].stats().calls;
        sleep(Duration::from_secs(2)).await;
        (stores[0].stats().calls - before) as f64 / 2.0
    };
    let first = open_lease(&stores[0], "joining", 10_000_000).await;
    let idle = measure_call_rate().await;
    spawn_acquire_loop(&first);
    let ours = format!("{idle:.1} idle, {:.1} at 100,000 calls per second", measure_call_rate().await);
    row("calls to Redis per second, under a lease", &ours, "", "", "");

    let start = Instant::now();
    let second = open_lease(&stores[1], "joining", 10_000_000).await;
    spawn_acquire_loop(&second);
    loop {
        let sample_start = Instant::now();
        let before = second.stats().granted;
        sleep(Duration::from_millis(100)).await;
        if (second.stats().granted - before) as f64 / sample_start.elapsed().as_secs_f64() >= 4_750_000.0 {
            break;
        }
    }
    row(
        "a new saturated instance reaches 95% of its share",
        &format!("{:.2} s", start.elapsed().as_secs_f64()),
        "",
        "",
        "",
    );
}

/// Returns the fraction of a core that Redis uses for `instance_count` instances, each with its own
/// connection. Every tenth instance is saturated.
async fn measure_redis_cpu(server: &Server, instance_count: usize) -> f64 {
    let mut joining = tokio::task::JoinSet::new();
    let url = server.url();
    for url in vec![url; instance_count] {
        joining.spawn(async move {
            let store = Store::connect(&url).await.unwrap();
            (open_lease(&store, "many", 100_000).await, store)
        });
        sleep(Duration::from_micros(500)).await;
    }
    let instances = joining.join_all().await;
    instances.iter().step_by(10).for_each(|(limiter, _)| spawn_acquire_loop(limiter));
    sleep(Duration::from_secs(3)).await;
    let read_cpu_seconds = async || {
        let info = server.run::<redis::InfoDict>("INFO cpu").await;
        ["used_cpu_user", "used_cpu_sys"].map(|name| info.get::<f64>(name).unwrap()).iter().sum::<f64>()
    };
    let start = Instant::now();
    let before = read_cpu_seconds().await;
    sleep(Duration::from_secs(4)).await;
    let core_fraction = (read_cpu_seconds().await - before) / start.elapsed().as_secs_f64();
    assert!(instances.iter().all(|(_, store)| store.stats().lapsed_leases == 0));
    for (_, store) in instances {
        store.leave().await;
    }
    core_fraction
}

pub fn run_many_instances() {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let background = runtime(2);
    let server = background.block_on(Server::start(&[]));
    let percentages = [10, 100, 300, 1_000].map(|instance_count| {
        format!("{:.1}%", 100.0 * runtime(1).block_on(measure_redis_cpu(&server, instance_count)))
    });
    row(
        "Redis's CPU for 10, 100, 300 and 1,000 lease instances, of a core",
        &percentages.join(", "),
        "",
        "",
        "",
    );
}

pub fn run_exact_limits() {
    let background = runtime(2);
    let server = background.block_on(Server::start(&[]));
    let url = &server.url();
    compare_exact_limits(url, 1);
    compare_exact_limits(url, 100_000);
    for (name, thread_count, policy, expects_grant) in [
        ("a bucket, 2 threads", 2, "2/h,burst=1000000000", true),
        ("a fixed window", 1, "1000000000/h,fixed-window", true),
        ("a segmented window", 1, "1000000000/h,segmented-window,segments=10", true),
        ("a sliding window", 1, "1000000000/h,sliding-window", true),
        ("a sliding log", 1, "1000000000/h,sliding-log", true),
        ("denials", 1, "1/h", false),
    ] {
        let [one, many] = [1, 10_000]
            .map(|key_count| measure_our_decisions(url, thread_count, key_count, policy, expects_grant));
        row(&format!("the same on 1 and 10000 keys, {name}"), &format!("{one:.0}; {many:.0}"), "", "", "");
    }
}

pub fn run_leased_limits() {
    let background = runtime(2);
    let server = background.block_on(Server::start(&[]));
    let url = &server.url();
    let key = RedisKey::try_from("hot").unwrap();
    let rate = RateLimit::per_second_or_panic(1e10);
    let (leased, theirs) = background.block_on(async {
        let leased = open_lease(&Store::connect(url).await.unwrap(), "hot", 10 * MAX_RATE).await;
        let theirs = connect_hybrid(url).await;
        theirs.absolute().inc(&key, &rate, 1).await.unwrap();
        sleep(Duration::from_millis(500)).await;
        (leased, theirs)
    });
    let local = bucket(10 * MAX_RATE, MAX_RATE);
    let admit = |limiter: &Limiter| time_per_call(1, |_| black_box(limiter).try_acquire(1).is_ok());
    compare_times("a leased admit", "our local admit", || admit(&leased), || admit(&local));
    let their_admit = |_| match theirs.absolute().try_inc(key.as_key_ref(), 1).unwrap() {
        Some(decision) => is_allowed(decision),
        None => background.block_on(theirs.absolute().inc(&key, &rate, 1)).is_ok_and(is_allowed),
    };
    compare_times("the same", "trypema, hybrid", || admit(&leased), || time_per_call(1, their_admit));
    drop((leased, theirs));

    let ours = run_eight_processes("ours", url);
    let theirs = run_eight_processes("theirs", url);
    row("8 processes with uneven demand, of the limit", &ours, "trypema, hybrid", &theirs, "");
    runtime(1).block_on(measure_lease_renewal(url));
}
