//! Limits on real Redis servers, in real time. Bounds are computed from the measured elapsed time.

mod backlog;
mod cluster;
mod config_reload;
mod connections;
mod denial_cache;
mod document_polling;
mod exact;
mod faults;
mod health;
mod layer;
mod lease_faults;
mod lease_restarts;
mod leases;
mod relay;
mod sentinel;
mod tls;

use std::time::{Duration, Instant};

use tokio_shaper::redis::{ExactLimiter, Store};

use test_support::paused::secs;
use test_support::redis_server::{Server, wait_until};

/// Connects to `server` with a 30 s timeout, which is long enough for an overloaded machine.
async fn connect_store(server: &Server) -> Store {
    Store::server(&server.url()).deadline(secs(30)).connect().await.unwrap()
}

/// Requests one token `attempt_count` times, and returns the number of grants.
async fn count_grants(limiter: &ExactLimiter, attempt_count: usize) -> usize {
    let mut grant_count = 0;
    for _ in 0..attempt_count {
        grant_count += usize::from(limiter.try_acquire(1).await.is_ok());
    }
    grant_count
}

fn new_exact_limiter(store: &Store, name: &str, policy: &str) -> ExactLimiter {
    store.limiter(name, policy.parse().unwrap()).unwrap()
}

/// Waits until `condition` returns `true`, and asserts that this took less than `max_duration`.
async fn assert_within(max_duration: Duration, description: &str, condition: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    wait_until(description, condition).await;
    assert!(start.elapsed() < max_duration, "waited {:?} until {description}", start.elapsed());
}

/// Starts a replica of `primary` with the lines of `config`, and waits until it is synchronized.
async fn start_replica(primary: &Server, config: &str) -> Server {
    primary.run::<()>("CONFIG SET repl-diskless-sync-delay 0").await;
    let replica = Server::start(&[&format!("replicaof 127.0.0.1 {}", primary.port), config]).await;
    wait_for_replication(&replica).await;
    replica
}

async fn wait_for_replication(replica: &Server) {
    wait_until("the replica is connected to its primary", async || {
        replica.run::<String>("INFO replication").await.contains("link_status:up")
    })
    .await;
}
