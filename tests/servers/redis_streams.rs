//! The `consumer` example against a real Redis server, in real time.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Stdio;

use redis::streams::StreamPendingReply;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::examples::build_example_command;
use test_support::paused::*;
use test_support::redis_server::Server;

const FLOOD_COUNT: usize = 5_000;
const SLOW_COUNT: usize = 60;
const SPARSE_TENANT_COUNT: usize = 50;
const SPARSE_COUNT: usize = 4 * SPARSE_TENANT_COUNT;
const TENANT_RATE: f64 = 1_000.0;
const TENANT_BURST: f64 = 50.0;
const PERMIT_COUNT: usize = 3;
/// The example's maximum number of entries per fetch.
const BATCH_SIZE: usize = 100;

/// One line of the example's output. The times are in seconds.
struct ProcessedEntry {
    id: String,
    tenant: String,
    started_at: f64,
    ended_at: f64,
}

/// Runs the consumer until it drains the stream, or kills it after `max_lines` lines of output. Returns those lines and
/// its standard error.
async fn run_consumer(server: &Server, max_lines: usize) -> (Vec<ProcessedEntry>, String) {
    let mut consumer = build_example_command("consumer");
    consumer.args(["--server", &format!("redis://127.0.0.1:{}", server.port), "--stream", "jobs", "--drain"]);
    consumer.args(["--messages", "9000/s", "--tenants", &format!("{TENANT_RATE}/s,burst={TENANT_BURST}")]);
    consumer.args(["--permits", &PERMIT_COUNT.to_string()]).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut consumer = consumer.spawn().unwrap();
    let mut lines = BufReader::new(consumer.stdout.take().unwrap()).lines();
    let mut entries = Vec::new();
    while let Some(line) = lines.next_line().await.unwrap() {
        let fields = Vec::from_iter(line.split(' '));
        let [started_at, ended_at] =
            [fields[2], fields[3]].map(|micros| micros.parse::<f64>().unwrap() / 1e6);
        entries.push(ProcessedEntry { id: fields[0].into(), tenant: fields[1].into(), started_at, ended_at });
        if entries.len() == max_lines {
            consumer.start_kill().unwrap();
        }
    }
    let output = consumer.wait_with_output().await.unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success() || entries.len() >= max_lines, "{stderr}");
    (entries, stderr)
}

/// Asserts that no tenant exceeds its rate or its permits, and that the slow tenant uses all its permits.
fn assert_tenant_limits(entries: &[ProcessedEntry]) {
    let mut entries_by_tenant = BTreeMap::<_, Vec<_>>::new();
    entries.iter().for_each(|entry| entries_by_tenant.entry(&*entry.tenant).or_default().push(entry));
    for (tenant, mut entries) in entries_by_tenant {
        entries.sort_by(|left, right| left.started_at.total_cmp(&right.started_at));
        // The bound includes the slack of 10 ms, and the entries that were received but have no timestamp yet.
        let max_level = TENANT_BURST + 0.01 * TENANT_RATE + PERMIT_COUNT as f64;
        let mut bucket_level = 1.0;
        for pair in entries.windows(2) {
            bucket_level =
                f64::max(bucket_level - (pair[1].started_at - pair[0].started_at) * TENANT_RATE, 0.0) + 1.0;
            assert!(bucket_level <= max_level, "{tenant} exceeds its rate by {bucket_level} entries");
        }
        let mut end_times = Vec::new();
        let in_flight_counts = entries.iter().map(|entry| {
            end_times.retain(|&ended_at| ended_at > entry.started_at);
            end_times.push(entry.ended_at);
            end_times.len()
        });
        let max_in_flight = in_flight_counts.max().unwrap();
        assert!(max_in_flight <= PERMIT_COUNT, "{tenant} had {max_in_flight} entries in flight");
        assert!(tenant != "slow" || max_in_flight == PERMIT_COUNT);
    }
}

#[tokio::test]
async fn tenants_keep_their_limits_and_restart_loses_no_entries() {
    let server = Server::start(&[]).await;
    let add_backlog = format!(
        "for _ = 1, {FLOOD_COUNT} do redis.call('XADD', KEYS[1], '*', 'tenant', 'flood') end \
         for _ = 1, {SLOW_COUNT} do redis.call('XADD', KEYS[1], '*', 'tenant', 'slow', 'work_ms', 200) end"
    );
    server.send::<()>(redis::cmd("EVAL").arg(add_backlog).arg(1).arg("jobs")).await.unwrap();
    let publish_sparse = async {
        for index in 0..SPARSE_COUNT {
            server.run::<String>(&format!("XADD jobs * tenant sparse{}", index % SPARSE_TENANT_COUNT)).await;
            tokio::time::sleep(ms(10)).await;
        }
    };
    let run_twice = async { [run_consumer(&server, 1_500).await, run_consumer(&server, usize::MAX).await] };
    let both = tokio::time::timeout(secs(60), async { tokio::join!(publish_sparse, run_twice) }).await;
    let ((), [(first_run, _), (second_run, stderr)]) = both.unwrap();

    let entries = Vec::from_iter(first_run.iter().chain(&second_run));
    let entry_count = FLOOD_COUNT + SLOW_COUNT + SPARSE_COUNT;
    assert_eq!(BTreeSet::from_iter(entries.iter().map(|entry| &entry.id)).len(), entry_count);
    // Each of the 8 workers may have been killed between processing an entry and acknowledging it.
    assert!(entries.len() <= entry_count + 8, "{} entries were processed", entries.len());
    assert_eq!(server.run::<StreamPendingReply>("XPENDING jobs shaped").await.count(), 0);
    assert_tenant_limits(&first_run);
    assert_tenant_limits(&second_run);
    let sparse_count = first_run.iter().filter(|entry| entry.tenant.starts_with("sparse")).count();
    assert!(sparse_count > 0, "the sparse tenants waited for the backlog");

    let summary = stderr.lines().find_map(|line| line.strip_prefix("fetched ")).unwrap();
    let counts = Vec::from_iter(summary.split(' ').filter_map(|word| word.parse::<usize>().ok()));
    println!("fetched {summary}");
    assert!(counts[0] / counts[1] >= BATCH_SIZE / 2, "fetched {summary}");
}
