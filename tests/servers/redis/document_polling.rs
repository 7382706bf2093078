//! `watch_redis` on a large document.

use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_shaper::config::watch_redis;
use tokio_shaper::redis::Store;

use super::{connect_store, count_grants, new_exact_limiter};
use test_support::paused::{ms, secs};
use test_support::redis_server::Server;

/// Stores a valid document of about `length` bytes, which ends with `policy`.
async fn store_document(server: &Server, length: usize, policy: &str) {
    let text = format!("#{}\n[limiters.link]\npolicy = '{policy}'\n", "x".repeat(length));
    server.send::<()>(redis::cmd("SET").arg("limits").arg(text)).await.unwrap();
}

#[tokio::test]
async fn polling_unchanged_large_document_is_cheap_and_fails_no_call() {
    const INSTANCE_COUNT: u32 = 10;
    let server = Server::start(&[]).await;
    let directory = tempfile::tempdir().unwrap();
    store_document(&server, 3_900_000, "1/s").await;
    let instances = join_all((0..INSTANCE_COUNT).map(async |index| {
        let store = Store::connect(&server.url()).await.unwrap();
        let mut changes = watch_redis(&store, "limits", directory.path().join(index.to_string()));
        changes.recv().await.unwrap();
        (store, changes)
    }))
    .await;
    let limiter = new_exact_limiter(&instances[0].0, "a", "1000/day");
    let count_failures = || instances.iter().map(|(store, _)| store.stats().failures).sum::<u64>();
    // Parsing the documents can starve the server of CPU time, so only later failures count.
    let initial_failure_count = count_failures();
    let start = Instant::now();
    let initial_cpu_time = server.fetch_cpu_time().await;
    for _ in 0..30 {
        assert_eq!(count_grants(&limiter, 1).await, 1);
        sleep(ms(50)).await;
    }
    let cpu_time = (server.fetch_cpu_time().await - initial_cpu_time) / INSTANCE_COUNT;
    assert!(cpu_time < start.elapsed() / 100, "{cpu_time:?} per instance in {:?}", start.elapsed());
    assert_eq!(count_failures(), initial_failure_count);
}

#[tokio::test]
async fn edit_of_large_document_is_reported_once_whether_or_not_length_changes() {
    let server = Server::start(&[]).await;
    let directory = tempfile::tempdir().unwrap();
    let local_copy = directory.path().join("copy");
    store_document(&server, 400_000, "1/s").await;
    let mut changes = watch_redis(&connect_store(&server).await, "limits", &local_copy);
    changes.recv().await.unwrap();
    for policy in ["2/s", "300/s", "4/s"] {
        store_document(&server, 400_000, policy).await;
        timeout(secs(3), changes.recv()).await.unwrap().unwrap();
        assert!(std::fs::read(&local_copy).unwrap() == server.run::<Vec<u8>>("GET limits").await, "{policy}");
    }
    assert!(timeout(ms(1_200), changes.recv()).await.is_err());
}

#[tokio::test]
async fn empty_binary_or_oversized_document_is_reported_once() {
    let server = Server::start(&[]).await;
    let directory = tempfile::tempdir().unwrap();
    store_document(&server, 0, "1/s").await;
    let mut changes = watch_redis(&connect_store(&server).await, "limits", directory.path().join("copy"));
    changes.recv().await.unwrap();
    for bytes in [vec![0xFF; 9], Vec::new(), vec![b'#'; 5 << 20]] {
        server.send::<()>(redis::cmd("SET").arg("limits").arg(bytes)).await.unwrap();
        timeout(secs(10), changes.recv()).await.unwrap().unwrap_err();
        assert!(timeout(ms(700), changes.recv()).await.is_err());
    }
}
