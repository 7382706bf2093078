//! A soak test of 10,000 loopback connections in two limiter trees, with reloads and a restart of Redis. Run
//! it with scripts/soak.
//!
//! One tree is configured by a watched file, and the root of the other is a lease. A third limiter runs
//! common Tokio usage patterns. The test panics if a checksum differs, a rate bound is exceeded, a limiter is
//! underutilized, a waiter starves, or the memory or the task count grows.

mod audit;
mod footprint;
mod receivers;
mod traffic;
mod usage_patterns;

use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_shaper::config::{self, Document, Limits};
use tokio_shaper::redis::{Outage, Store};
use tokio_shaper::{Limiter, Policy, Rate};

use self::audit::Audit;
use self::footprint::{assert_no_growth, sample_footprint};
use self::receivers::ReceiverProcess;
use self::traffic::*;
use test_support::redis_server::{Server, wait_until};

const TENANT_COUNT: usize = 8;
const LINK_RATES: [u64; 2] = [6_000_000, 9_000_000];
const LEASE_RATE: u64 = 2_000_000;
const PATTERN_RATE: u64 = 2_000_000;
/// The first tenant's rate limit in bytes per second, which is below its fair share.
const CAPPED_TENANT_RATE: u64 = 300_000;

fn write_document(path: &Path, round: usize) {
    let tenant = |index: usize| {
        let policy = if index == 0 { format!("{CAPPED_TENANT_RATE}B/s") } else { "unlimited".into() };
        let weight = 1 + (index + round) % 3;
        format!(
            "limiters.t{index} = {{ parent = 'link', policy = '{policy}', weight = {weight}, guaranteed = '200kB/s' }}\n"
        )
    };
    let text = format!(
        "limiters.link.policy = '{}B/s'\n{}",
        LINK_RATES[round % 2],
        String::from_iter((0..TENANT_COUNT).map(tenant))
    );
    std::fs::write(path.with_extension("new"), text).unwrap();
    std::fs::rename(path.with_extension("new"), path).unwrap();
}

#[tokio::main]
async fn main() {
    if std::env::args().nth(1).is_some_and(|argument| argument == receivers::ARGUMENT) {
        return receivers::run().await;
    }
    let minutes: usize =
        std::env::args().nth(1).map_or(15, |text| text.parse().expect("`minutes` must be an integer"));
    assert!(minutes > 0, "`minutes` must be at least 1, got 0");
    let directory = tempfile::tempdir().unwrap();
    let mut redis = Server::start(&[]).await;
    let path = directory.path().join("limits.toml");
    write_document(&path, 0);
    let limits = Limits::new(&Document::read(&path).unwrap()).unwrap();
    tokio::spawn(limits.clone().follow(config::watch(&path).unwrap()));
    let link = limits.limiter("link").unwrap();
    let store = Store::connect(&redis.url()).await.unwrap();
    let lease = store.lease("soak", Policy::bandwidth(Rate::per_second(LEASE_RATE))).await.unwrap();
    let connect_limiter =
        store.on_outage(Outage::Allow).keyed("opens", "10/s,burst=2".parse().unwrap()).unwrap();
    let receiver_process = ReceiverProcess::start();
    let idle_tasks = sample_footprint().task_count;

    let [link_audit, capped_tenant_audit, lease_audit] =
        [LINK_RATES[0], CAPPED_TENANT_RATE, LEASE_RATE].map(Audit::new);
    let mut connections = JoinSet::new();
    for index in 0..10_000 {
        let (parent, audits) = match index % 10 {
            0 => (limits.limiter("t0").unwrap(), vec![link_audit.clone(), capped_tenant_audit.clone()]),
            tenant @ 1..TENANT_COUNT => {
                (limits.limiter(&format!("t{tenant}")).unwrap(), vec![link_audit.clone()])
            }
            _ => (lease.clone(), vec![lease_audit.clone()]),
        };
        connections.spawn(run_connection_loop(
            receiver_process.addresses[index % receiver_process.addresses.len()],
            parent,
            audits,
            connect_limiter.clone(),
        ));
    }

    let pattern_root = Limiter::new(Policy::bandwidth(Rate::per_second(PATTERN_RATE)));
    let mut programs = JoinSet::new();
    let patterns = usage_patterns::start(&pattern_root, &mut programs);
    let mut utilization_per_minute = Vec::new();
    let mut minute_started_at = Instant::now();
    let mut granted_before_minute = 0;

    let start = Instant::now();
    let rounds = minutes * 12;
    let mut samples = Vec::new();
    let mut allowed_bytes = 0.0;
    for round in 1..=rounds {
        let round_started_at = Instant::now();
        if round == rounds / 2 {
            redis.kill();
        }
        tokio::time::sleep_until((start + Duration::from_secs(5) * round as u32).into()).await;
        if round == rounds / 2 {
            redis.restart().await;
        }
        link_audit.set_rate(LINK_RATES[1]);
        write_document(&path, round);
        let rate = Rate::per_second(LINK_RATES[round % 2]);
        wait_until("the document applies", async || link.policy().rate() == Some(rate)).await;
        link_audit.set_rate(rate.amount());
        allowed_bytes += LINK_RATES[1 - round % 2] as f64 * round_started_at.elapsed().as_secs_f64();
        samples.push(sample_footprint());
        assert!(connections.try_join_next().is_none(), "a connection failed");
        assert!(programs.try_join_next().is_none(), "a program failed");
        if round % 12 == 0 {
            let now = Instant::now();
            let granted = pattern_root.stats().granted;
            let elapsed_secs = minute_started_at.elapsed().as_secs_f64();
            utilization_per_minute
                .push((granted - granted_before_minute) as f64 / elapsed_secs / PATTERN_RATE as f64);
            minute_started_at = now;
            granted_before_minute = granted;
        }
    }
    let utilization = link_audit.total_bytes() as f64 / allowed_bytes;
    let lease_throughput = lease_audit.total_bytes() as f64 / start.elapsed().as_secs_f64();

    let compute_throughput = |(name, child): &(_, Limiter)| {
        (*name, child.stats().granted as f64 / start.elapsed().as_secs_f64() / 1e3)
    };
    println!("kB/s per usage pattern: {:.0?}", Vec::from_iter(patterns.iter().map(compute_throughput)));
    println!("utilization of the usage patterns' limiter per minute: {utilization_per_minute:.3?}");
    programs.shutdown().await;
    STOP.store(true, Relaxed);
    timeout(Duration::from_secs(60), connections.join_all())
        .await
        .expect("connections did not finish within 60 s of the stop signal");
    wait_until("only the idle tasks are left", async || sample_footprint().task_count <= idle_tasks + 2.0)
        .await;

    let [checked, cancelled, dropped, max_wait_ms] =
        [&CHECKED, &CANCELLED, &DROPPED, &MAX_WAIT_MS].map(|count| count.load(Relaxed));
    let max_excess_ratio = [&link_audit, &capped_tenant_audit, &lease_audit].map(Audit::max_excess_ratio);
    println!("{checked} checksums, {cancelled} calls cancelled, {dropped} connections dropped in a wait");
    println!(
        "{} reloads, {} failed calls to Redis, a longest wait of {max_wait_ms} ms",
        limits.stats().applied,
        store.stats().failures
    );
    println!(
        "{:.1}% of the link and {:.1}% of the lease were used",
        utilization * 100.0,
        lease_throughput / LEASE_RATE as f64 * 100.0
    );
    println!(
        "maximum fraction of the burst and slack used in any interval: {max_excess_ratio:.4?} \
         on the link, a tenant and the lease"
    );
    assert_no_growth("the senders", &samples);
    receiver_process.finish();
    assert!(
        max_excess_ratio.iter().all(|&max_excess_ratio| max_excess_ratio <= 1.0),
        "a rate bound was exceeded: {max_excess_ratio:.4?}"
    );
    assert!(
        utilization_per_minute
            .into_iter()
            .chain([utilization, lease_throughput / LEASE_RATE as f64])
            .all(|utilization| utilization >= 0.95),
        "the utilization of a limiter was below 95%"
    );
    assert!(max_wait_ms < 30_000, "a write waited for {max_wait_ms} ms, expected under 30000 ms");
    assert!(
        [link, lease].iter().all(|limiter| limiter.stats().waiters == 0),
        "a waiter is still queued after all connections closed"
    );
    assert!(
        store.stats().failures > 0 && store.stats().healthy,
        "the store must record failures during the Redis outage and be healthy after the restart"
    );
    println!("passed");
}
