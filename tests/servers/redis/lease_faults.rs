//! Leases on real servers, under each fault in the table of docs/fleet.md.

use std::ops::RangeInclusive;
use std::time::Instant;

use futures_util::future::join_all;
use tokio::time::sleep;
use tokio_shaper::Limiter;
use tokio_shaper::redis::Store;

use super::connect_store;
use super::faults::connect_with_timeout;
use super::leases::lease_link;
use super::relay::Relay;
use test_support::paused::{KIB, MB, ms, secs, spawn_writer};
use test_support::redis_server::{Server, wait_until};

/// Instances that each request the entire limit.
struct Fleet {
    stores: Vec<Store>,
    limiters: Vec<Limiter>,
}

impl Fleet {
    /// Connects one instance to each of `urls`, and waits until their shares are equal.
    async fn start(urls: impl IntoIterator<Item = String>) -> Self {
        let stores = join_all(urls.into_iter().map(async |url| connect_with_timeout(700, &url).await)).await;
        let fleet = Self { limiters: join_all(stores.iter().map(lease_link)).await, stores };
        for limiter in &fleet.limiters {
            spawn_writer(limiter, KIB);
        }
        let equal_share = 1.0 / fleet.stores.len() as f64;
        wait_until("the shares are equal", async || {
            fleet.shares().all(|share| (share - equal_share).abs() < 0.001)
        })
        .await;
        // The fallback fractions are provisional for the first 2 s.
        sleep(ms(2_600)).await;
        fleet
    }

    /// Returns each instance's effective rate as a fraction of the limit.
    fn shares(&self) -> impl Iterator<Item = f64> {
        self.limiters.iter().map(|limiter| {
            limiter.effective_policy().rate().map_or(0.0, |rate| rate.as_per_second()) / MB as f64
        })
    }

    /// Asserts that no instance is blocked during `fault`, and returns the range of the sum of the shares.
    async fn measure_share_sum(&self, fault: impl Future<Output = ()>) -> RangeInclusive<f64> {
        let mut min_sum = f64::MAX;
        let mut max_sum = 0.0_f64;
        let monitor = async {
            loop {
                assert!(self.shares().all(|share| share > 0.0), "an instance has a rate of zero");
                let sum = self.shares().sum();
                min_sum = min_sum.min(sum);
                max_sum = max_sum.max(sum);
                sleep(ms(5)).await;
            }
        };
        tokio::select! { () = fault => {}, () = monitor => {} }
        min_sum..=max_sum
    }

    async fn assert_total_share_preserved(&self, fault: impl Future<Output = ()>) {
        let sums = self.measure_share_sum(fault).await;
        assert!(*sums.start() > 0.95, "sum of the shares: {sums:?}");
        assert!(*sums.end() < 1.000_001, "sum of the shares: {sums:?}");
    }

    async fn wait_for_expired_leases(&self, lease_count: usize) {
        let have_expired = async || {
            self.stores.iter().map(|store| store.stats().lapsed_leases).sum::<usize>() == lease_count
        };
        wait_until(&format!("{lease_count} leases have expired"), have_expired).await;
    }
}

#[tokio::test]
async fn out_of_memory_restart_and_crash_loop_preserve_total_share() {
    let mut server = Server::start(&[]).await;
    let fleet = Fleet::start(vec![server.url(); 10]).await;
    let faults = async {
        server.exhaust_memory().await;
        sleep(secs(5)).await;
        server.restart().await;
        sleep(secs(3)).await;
        for _ in 0..2 {
            server.kill();
            sleep(ms(2_600)).await;
            server.restart().await;
            sleep(ms(250)).await;
        }
        server.kill();
        sleep(ms(2_600)).await;
    };
    fleet.assert_total_share_preserved(faults).await;
}

#[tokio::test]
async fn writes_rejected_for_missing_replicas_preserve_total_share() {
    let server = Server::start(&[]).await;
    if server.is_redis_6().await {
        return eprintln!("skipped, because Redis 6 does not apply `min-replicas-to-write` to scripts");
    }
    let fleet = Fleet::start(vec![server.url(); 3]).await;
    let fault = async {
        for (replicas, expired_count) in [(1, 3), (0, 0)] {
            server.run::<()>(&format!("CONFIG SET min-replicas-to-write {replicas}")).await;
            fleet.wait_for_expired_leases(expired_count).await;
        }
    };
    fleet.assert_total_share_preserved(fault).await;
}

#[tokio::test]
async fn each_partitioned_instance_adds_at_most_equal_share() {
    let server = Server::start(&[]).await;
    let relays = join_all([&server; 5].map(Relay::start)).await;
    let fleet = Fleet::start(relays.iter().map(Relay::url)).await;
    for (partitioned_count, relay) in (1..=4).zip(&relays) {
        let bound = 1.0 + partitioned_count as f64 / 5.0;
        let fault = async {
            relay.drop_replies();
            wait_until("the other instances receive the partitioned instance's share", async || {
                fleet.shares().sum::<f64>() > bound - 0.01
            })
            .await;
            sleep(ms(500)).await;
        };
        let max_sum = *fleet.measure_share_sum(fault).await.end();
        assert!(
            max_sum < bound + 1e-6,
            "sum of the shares is {max_sum} with {partitioned_count} instances partitioned"
        );
    }
}

#[tokio::test]
async fn policy_change_applies_during_outage_and_window_policy_is_ignored() {
    let mut server = Server::start(&[]).await;
    let fleet = Fleet::start(vec![server.url(); 2]).await;
    server.kill();
    fleet.wait_for_expired_leases(2).await;
    for policy in ["100kB/s", "5/s,sliding-log"] {
        for limiter in &fleet.limiters {
            limiter.set_policy(policy.parse().unwrap());
        }
        assert_eq!(Vec::from_iter(fleet.shares()), [0.05; 2]);
    }
}

#[tokio::test]
async fn low_demand_instances_are_served_beside_saturated_instance() {
    let server = Server::start(&[]).await;
    let lease_api =
        async || connect_store(&server).await.lease("api", "1000/s".parse().unwrap()).await.unwrap();
    let saturated_timeline = test_support::paused::spawn_acquire_loops(&lease_api().await, 4, 1);
    let start = Instant::now();
    let measure_grant_ratio = async |cost: u64, next_delay_ms: fn() -> u64| {
        let limiter = lease_api().await;
        let mut outcomes = Vec::new();
        while start.elapsed() < secs(12) {
            let is_granted = limiter.try_acquire(cost).is_ok();
            if start.elapsed() > secs(5) {
                outcomes.push(f64::from(is_granted));
            }
            sleep(ms(next_delay_ms())).await;
        }
        outcomes.iter().sum::<f64>() / outcomes.len() as f64
    };
    let (periodic_ratio, poisson_ratio) = tokio::join!(
        measure_grant_ratio(50, || 1_000),
        measure_grant_ratio(1, || (-fastrand::f64().ln() * 50.0) as u64)
    );
    assert!(periodic_ratio >= 0.9, "the periodic instance's grant ratio is {periodic_ratio}");
    assert!(poisson_ratio >= 0.9, "the Poisson instance's grant ratio is {poisson_ratio}");
    let saturated_tokens = saturated_timeline.total();
    assert!(saturated_tokens > 9_000, "the saturated instance acquired {saturated_tokens} tokens");
}

#[tokio::test]
async fn lease_outlives_acquiring_runtime_and_is_renewed_on_store_runtime() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let acquire_lease = move || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
            .block_on(lease_link(&store))
    };
    let first_limiter = tokio::task::spawn_blocking(acquire_lease).await.unwrap();
    let fleet = Fleet {
        stores: Vec::new(),
        limiters: vec![first_limiter, lease_link(&connect_store(&server).await).await],
    };
    wait_until("both instances have half of the limit", async || {
        fleet.shares().all(|share| (share - 0.5).abs() < 0.001)
    })
    .await;
    fleet.assert_total_share_preserved(sleep(secs(3))).await;
}
