//! The rate of leased instances during an outage that follows a restart, of an instance or of Redis.

use tokio::runtime::Runtime;
use tokio::time::sleep;
use tokio_shaper::Limiter;
use tokio_shaper::redis::{Error, ErrorKind, Store};

use super::relay::Relay;
use test_support::paused::{ms, secs, spawn_acquire_loops};
use test_support::redis_server::{Server, wait_until};

/// An instance with a lease of `1000/s` and its own runtime. Dropping it does not release the lease, like a crash.
struct Instance {
    limiter: Limiter,
    runtime: Option<Runtime>,
}

async fn lease_api(url: String) -> Result<Limiter, Error> {
    Store::connect(&url).await?.lease("api", "1000/s".parse().unwrap()).await
}

impl Instance {
    async fn start(url: String) -> Self {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { limiter: runtime.spawn(lease_api(url)).await.unwrap().unwrap(), runtime: Some(runtime) }
    }

    fn rate(&self) -> f64 {
        self.limiter.effective_policy().rate().map_or(0.0, |rate| rate.as_per_second())
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        self.runtime.take().unwrap().shutdown_background();
    }
}

/// Kills `server`, and waits until every instance uses its fallback fraction.
async fn start_outage(server: &mut Server) {
    server.kill();
    sleep(ms(2_400)).await;
}

#[tokio::test]
async fn only_instance_keeps_rate_in_outage_after_restart_without_leave() {
    let mut server = Server::start(&[]).await;
    let crashed = Instance::start(server.url()).await;
    sleep(ms(2_300)).await;
    drop(crashed);
    let instance = Instance::start(server.url()).await;
    start_outage(&mut server).await;
    assert!((500.0..=1_000.0).contains(&instance.rate()), "{}/s", instance.rate());
    let timeline = spawn_acquire_loops(&instance.limiter, 2, 10);
    sleep(secs(1)).await;
    assert!(timeline.total() >= 450, "{} tokens", timeline.total());
}

#[tokio::test]
async fn instance_keeps_rate_in_outage_after_other_instance_restarts_repeatedly() {
    let mut server = Server::start(&[]).await;
    let stable = Instance::start(server.url()).await;
    let mut restarting = Instance::start(server.url()).await;
    for _ in 0..3 {
        sleep(ms(2_400)).await;
        drop(restarting);
        restarting = Instance::start(server.url()).await;
    }
    start_outage(&mut server).await;
    let rates = [stable.rate(), restarting.rate()];
    assert!(rates[0] >= 330.0 && rates[1] >= 160.0 && rates[0] + rates[1] <= 1_000.0, "{rates:?}");
}

#[tokio::test]
async fn first_instance_on_empty_server_adds_little_to_next_outage() {
    let mut server = Server::start(&[]).await;
    let relay = Relay::start(&server).await;
    let old_instance = Instance::start(relay.url()).await;
    sleep(ms(2_400)).await;
    relay.drop_replies();
    server.restart().await;
    let new_instance = Instance::start(server.url()).await;
    start_outage(&mut server).await;
    let rates = [old_instance.rate(), new_instance.rate()];
    assert!(rates[0] == 1_000.0 && rates[1] > 0.0 && rates[1] <= 100.0, "{rates:?}");
}

#[tokio::test]
async fn lease_fails_if_outage_starts_before_first_share() {
    let mut server = Server::start(&[]).await;
    drop(Instance::start(server.url()).await);
    let lease = tokio::spawn(lease_api(server.url()));
    wait_until("the new instance is in the ledger", async || {
        server.run::<u64>("HLEN shaper:{n=api}:api:m").await == 3
    })
    .await;
    server.kill();
    assert_eq!(lease.await.unwrap().unwrap_err().kind(), ErrorKind::Unavailable);
}
