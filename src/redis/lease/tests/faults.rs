//! The total usage of a lease under each fault, and the agreement of renew.lua with its model.

use test_support::redis_server::Server;

use super::simulation::{Fault, FleetSimulation, SATURATED_DEMAND, ServerEvent};
use crate::policy::PARTS_PER_MILLION;
use crate::redis::lease::script::{LedgerEntry, RENEW_SCRIPT};
use crate::redis::tests::connect_store;

/// The faults that can be replayed on a real server.
pub(super) const REPLAYABLE_FAULTS: [Fault; 7] = [
    Fault::LossyNetwork,
    Fault::Freeze,
    Fault::Restart,
    Fault::CrashLoop,
    Fault::ClockStep,
    Fault::Partition,
    Fault::Churn,
];

/// Prints the description of a scenario if it is dropped during a panic.
pub(super) struct ScenarioGuard(pub(super) String);

impl Drop for ScenarioGuard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("failed scenario: {}", self.0);
        }
    }
}

#[test]
fn usage_is_bounded_under_random_faults_and_shares_converge_afterwards() {
    for seed in 0..600 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let instance_count = if seed % 150 == 0 { 1_000 } else { [1, 2, 3, 5, 10, 30][rng.usize(..6)] };
        let mut faults = Vec::new();
        for fault in REPLAYABLE_FAULTS {
            if rng.bool() {
                faults.push(fault);
            }
        }
        if faults.is_empty() || seed % 10 == 9 {
            faults.push(Fault::StaleFailover);
        }
        let _guard = ScenarioGuard(format!("seed {seed}, {instance_count} instances, {faults:?}"));
        let mut simulation = FleetSimulation::with_random_demands(seed, instance_count);
        for _ in 0..2 {
            simulation.run_with_faults(&faults, 30_000);
            simulation.assert_convergence();
        }
    }
}

#[test]
fn server_faults_block_no_instance_and_keep_usage_within_limit() {
    for (seed, instance_count) in (0..60).zip([1, 2, 10, 30].into_iter().cycle()).chain([(60, 1_000)]) {
        for fault in [Fault::Freeze, Fault::Restart, Fault::ClockStep] {
            let _guard = ScenarioGuard(format!("seed {seed}, {instance_count} instances, {fault:?}"));
            let mut simulation = FleetSimulation::with_random_demands(seed, instance_count);
            simulation.run_with_faults(&[fault], 30_000);
            assert!(
                simulation.max_total_rate <= PARTS_PER_MILLION,
                "total rate {}",
                simulation.max_total_rate
            );
            assert!(simulation.min_instance_rate > 0);
        }
    }
}

#[test]
fn saturated_instances_use_whole_limit_during_crash_loop() {
    for (seed, instance_count) in (0..20).zip([1, 2, 10, 30].into_iter().cycle()).chain([(20, 1_000)]) {
        let mut simulation = FleetSimulation::new(seed, vec![SATURATED_DEMAND; instance_count]);
        simulation.run_with_faults(&[Fault::CrashLoop], 100_000);
        let FleetSimulation { min_total_rate, max_total_rate, .. } = simulation;
        assert!(
            max_total_rate <= PARTS_PER_MILLION
                && min_total_rate >= PARTS_PER_MILLION - PARTS_PER_MILLION / 100,
            "total rate from {min_total_rate} to {max_total_rate}"
        );
    }
}

#[test]
fn each_partitioned_instance_adds_equal_fraction_to_usage() {
    for instance_count in [2, 5, 10] {
        let mut simulation = FleetSimulation::new(0, vec![SATURATED_DEMAND; instance_count]);
        for partitioned_count in 1..instance_count {
            simulation.partition_instance(partitioned_count, 100_000);
            // The fleet's size must be remembered across a restart.
            if partitioned_count == 3 {
                simulation.lose_server_state();
            }
            simulation.run_with_faults(&[], 6_000);
            let expected_rate =
                PARTS_PER_MILLION + PARTS_PER_MILLION / instance_count as u32 * partitioned_count as u32;
            assert!(
                (expected_rate - 10..=expected_rate).contains(&simulation.max_total_rate),
                "total rate {} with {partitioned_count} of {instance_count} instances partitioned",
                simulation.max_total_rate
            );
        }
    }
}

#[test]
fn undetected_state_loss_briefly_allows_twice_limit() {
    let mut max_total_rate = 0;
    for (seed, instance_count) in (0..100).zip([1, 2, 10, 30].into_iter().cycle()) {
        let _guard = ScenarioGuard(format!("seed {seed}, {instance_count} instances"));
        let mut simulation = FleetSimulation::with_random_demands(seed, instance_count);
        simulation.lose_server_state();
        simulation.add_instance(SATURATED_DEMAND);
        simulation.run_with_faults(&[], 500);
        max_total_rate = max_total_rate.max(simulation.max_total_rate);
        simulation.run_with_faults(&[], 3_000);
        assert!(simulation.max_total_rate <= PARTS_PER_MILLION, "total rate {}", simulation.max_total_rate);
        simulation.run_with_faults(&[Fault::StaleFailover], 20_000);
    }
    assert_eq!(max_total_rate, 2 * PARTS_PER_MILLION);
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn script_replies_match_model() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for (seed, instance_count, duration) in
        [(0, 1, 90_000), (1, 2, 90_000), (2, 3, 150_000), (3, 10, 80_000), (4, 150, 8_000)]
    {
        let key_names = store.key_names(&seed.to_string());
        let mut simulation = FleetSimulation::with_random_demands(seed, instance_count);
        simulation.run_with_faults(&[Fault::LossyNetwork, Fault::Partition, Fault::Churn], duration);
        simulation.run_with_faults(&REPLAYABLE_FAULTS, duration);
        for (index, event) in simulation.server_events.into_iter().enumerate() {
            let ServerEvent::Renewal { instance, request, clock, reply: expected } = event else {
                server.run::<()>("FLUSHALL").await;
                continue;
            };
            let entry = LedgerEntry::new(&key_names, instance.to_string());
            let actual = entry.run_script(&store.shared.client, &RENEW_SCRIPT, request, Some(clock)).await;
            assert_eq!(actual.ok(), expected, "seed {seed}, event {index}: {event:?}");
        }
    }
}
