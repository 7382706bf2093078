//! The rate that running instances keep in an outage, after other instances or Redis have restarted.

use super::faults::ScenarioGuard;
use super::ledger_model::PROVISIONAL_FALLBACK;
use super::simulation::{FleetSimulation, SATURATED_DEMAND};
use crate::policy::PARTS_PER_MILLION;

/// Runs `scenario` on several seeds for each of `instance_counts`, with a fleet whose shares have converged.
fn run_scenario(instance_counts: &[usize], scenario: impl Fn(&mut FleetSimulation, usize)) {
    for (seed, &instance_count) in (0..12).zip(instance_counts.iter().cycle()) {
        let _guard = ScenarioGuard(format!("seed {seed}, {instance_count} instances"));
        scenario(&mut FleetSimulation::with_random_demands(seed, instance_count), instance_count);
    }
}

/// Asserts that each of `rates` is at least the limit divided by `max_divisor`.
#[track_caller]
fn assert_min_rate(rates: &[u32], max_divisor: usize) {
    let min_rate = PARTS_PER_MILLION / max_divisor as u32;
    assert!(rates.iter().all(|&rate| rate >= min_rate), "expected at least {min_rate} each: {rates:?}");
}

#[test]
fn replacements_of_killed_fleet_keep_equal_parts_of_limit() {
    run_scenario(&[1, 2, 10], |simulation, instance_count| {
        (0..instance_count).for_each(|instance| simulation.kill_instance(instance));
        for _ in 0..instance_count {
            simulation.add_instance(SATURATED_DEMAND);
        }
        simulation.run_with_faults(&[], 2_500);
        assert_min_rate(&simulation.measure_outage_rates(), instance_count);
    });
}

/// A killed instance is indistinguishable from a running one until its lease expires.
#[test]
fn crash_loop_of_one_instance_costs_others_only_its_unexpired_leases() {
    for (uptime, unexpired_count) in [(4_000, 1), (1_000, 2), (300, 5)] {
        run_scenario(&[2, 3, 10], |simulation, instance_count| {
            let mut crashing_instance = instance_count - 1;
            for _ in 0..8 {
                simulation.run_with_faults(&[], uptime);
                simulation.kill_instance(crashing_instance);
                crashing_instance = simulation.add_instance(SATURATED_DEMAND);
                simulation.wait_for_start(crashing_instance);
            }
            let rates = simulation.measure_outage_rates();
            assert_min_rate(&rates[..instance_count - 1], instance_count + unexpired_count);
            simulation.assert_convergence();
            assert_min_rate(&simulation.measure_outage_rates(), instance_count);
        });
    }
}

#[test]
fn rolling_deploy_without_leave_keeps_rate_and_is_forgotten_after_one_minute() {
    run_scenario(&[1, 4, 10], |simulation, instance_count| {
        for old_instance in 0..instance_count {
            let new_instance = simulation.add_instance(SATURATED_DEMAND);
            simulation.wait_for_start(new_instance);
            simulation.run_with_faults(&[], 500);
            simulation.kill_instance(old_instance);
            simulation.run_with_faults(&[], 2_500);
        }
        assert_min_rate(&simulation.measure_outage_rates(), instance_count + 1);
        simulation.run_with_faults(&[], 62_000);
        assert_min_rate(&simulation.measure_outage_rates(), instance_count);
    });
}

#[test]
fn instances_that_restart_with_server_keep_equal_parts_of_limit() {
    run_scenario(&[1, 2, 10], |simulation, instance_count| {
        simulation.lose_server_state();
        for instance in instance_count / 10..instance_count {
            simulation.kill_instance(instance);
            simulation.add_instance(SATURATED_DEMAND);
        }
        simulation.run_with_faults(&[], 3_000);
        assert_min_rate(&simulation.measure_outage_rates(), instance_count);
    });
}

#[test]
fn new_instances_on_empty_server_add_provisional_fallback_to_next_outage() {
    run_scenario(&[1, 2, 10], |simulation, instance_count| {
        (0..instance_count).for_each(|instance| simulation.partition_instance(instance, 5_000));
        simulation.lose_server_state();
        for _ in 0..instance_count {
            simulation.add_instance(SATURATED_DEMAND);
        }
        simulation.run_with_faults(&[], 1_500);
        let rates = simulation.measure_outage_rates();
        assert_min_rate(&rates, 16 * instance_count);
        assert!(rates.iter().sum::<u32>() <= PARTS_PER_MILLION + PROVISIONAL_FALLBACK, "{rates:?}");
    });
}
