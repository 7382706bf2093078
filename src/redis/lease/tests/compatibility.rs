//! Leases respect the shares that version 0.1 stored, and form one limit with running instances of version 0.2.

use std::sync::LazyLock;

use test_support::redis_server::Server;

use super::faults::REPLAYABLE_FAULTS;
use super::ledger_model::{ScriptVersion, add_fractions};
use super::simulation::{Fault, FleetSimulation, SATURATED_DEMAND, ServerEvent, generate_demands};
use crate::policy::PARTS_PER_MILLION;
use crate::redis::Store;
use crate::redis::client::Script;
use crate::redis::lease::script::{LedgerEntry, RENEW_SCRIPT};
use crate::redis::lease::state::{LeaseDemand, LeaseFractions, LeaseState};
use crate::redis::tests::{connect_store, restore_0_1_values};

static RENEW_SCRIPT_0_2: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("../../../../tests/fixtures/0.2/renew.lua")));

/// An instance that runs one version of the script.
struct TestInstance {
    script: &'static Script,
    entry: LedgerEntry,
    state: LeaseState,
}

impl TestInstance {
    fn new(store: &Store, script: &'static Script, instance_id: String) -> Self {
        Self {
            script,
            entry: LedgerEntry::new(&store.key_names("link"), instance_id),
            state: LeaseState::new(true),
        }
    }

    /// Renews at the server time `clock`. The local time stays at 0, so the lease never expires locally.
    async fn renew(&mut self, store: &Store, demand: Option<LeaseDemand>, clock: u64) {
        let request = self.state.create_request(demand, 0);
        let reply =
            self.entry.run_script(&store.shared.client, self.script, request, Some(clock)).await.unwrap();
        self.state.apply_reply(reply, 0);
    }

    fn fractions(&self) -> LeaseFractions {
        self.state.usable_fractions(0)
    }
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn share_stored_by_0_1_stays_reserved_until_expiry() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let stored_at = restore_0_1_values(&server).await / 1_000;
    let mut instance = TestInstance::new(&store, &RENEW_SCRIPT, "new".into());
    for (elapsed, expected_rate) in [(0, 0), (700, 0), (1_400, 0), (2_100, PARTS_PER_MILLION)] {
        instance.renew(&store, Some(LeaseDemand::default()), stored_at + elapsed).await;
        assert_eq!(instance.fractions().rate, expected_rate);
    }
}

/// Replaces 24 instances of 0.2 one at a time, and then rolls all of them back.
#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn lease_stays_within_limit_during_rolling_deploy_from_0_2_and_rollback() {
    const INSTANCE_COUNT: usize = 24;
    // A round takes about 84 ms, so the share of a killed instance expires before the next replacement.
    const ROUNDS_PER_REPLACEMENT: usize = 32;
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut clock = 1_800_000_000_000;
    let demands: [_; INSTANCE_COUNT] = std::array::from_fn(|index| {
        if index % 2 == 0 { SATURATED_DEMAND } else { LeaseDemand { rate: 10_000, burst: 20_000 } }
    });
    let mut instances: [_; INSTANCE_COUNT] =
        std::array::from_fn(|index| TestInstance::new(&store, &RENEW_SCRIPT_0_2, format!("initial{index}")));
    for step in 0..=2 * INSTANCE_COUNT {
        if let Some(replacement_index) = step.checked_sub(1) {
            let instance = &mut instances[replacement_index % INSTANCE_COUNT];
            let is_killed = replacement_index % 3 == 0;
            if !is_killed {
                instance.renew(&store, None, clock).await;
            }
            let script = if replacement_index < INSTANCE_COUNT { &RENEW_SCRIPT } else { &RENEW_SCRIPT_0_2 };
            *instance = TestInstance::new(&store, script, format!("replacement{replacement_index}"));
        }
        for _ in 0..ROUNDS_PER_REPLACEMENT {
            for index in 0..INSTANCE_COUNT {
                clock += rng.u64(..8);
                instances[index].renew(&store, Some(demands[index]), clock).await;
                let total = instances.iter().map(TestInstance::fractions).reduce(add_fractions).unwrap();
                assert!(
                    total.rate.max(total.burst).max(total.fallback) <= PARTS_PER_MILLION,
                    "step {step}: {total:?}"
                );
            }
        }
        for (instance, demand) in instances.iter().zip(demands) {
            let fractions = instance.fractions();
            assert!(fractions.rate >= demand.rate.min(60_000), "step {step}: {fractions:?} for {demand:?}");
            if std::ptr::eq(instance.script, &*RENEW_SCRIPT) {
                assert!(fractions.fallback >= 30_000, "step {step}: {fractions:?}");
            }
        }
    }
}

/// The simulation asserts the usage bound on the model's replies, so equal replies show that it holds for both versions
/// together.
#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn replies_match_model_under_faults_when_half_of_instances_run_0_2() {
    let select_version = |instance| [ScriptVersion::V0_2, ScriptVersion::Current][instance % 2];
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for (seed, instance_count, duration) in
        [(1, 2, 90_000), (2, 3, 150_000), (3, 10, 80_000), (4, 150, 8_000)]
    {
        let key_names = store.key_names(&seed.to_string());
        let mut simulation =
            FleetSimulation::with_versions(seed, generate_demands(seed, instance_count), select_version);
        simulation.run_with_faults(&[Fault::LossyNetwork, Fault::Partition, Fault::Churn], duration);
        simulation.run_with_faults(&REPLAYABLE_FAULTS, duration);
        // While the share list is missing, 0.2 recomputes its sums on every renewal, which the model does not, so keep
        // an empty list in place. The rolling deploy test covers a missing list.
        let list_key = String::from_utf8(key_names.legacy_share_list_key()).unwrap();
        let create_list = async || {
            server.run::<()>(&format!("HSET {list_key} format 1")).await;
            server.run::<()>(&format!("PEXPIRE {list_key} 60000")).await;
        };
        create_list().await;
        for (index, event) in simulation.server_events.into_iter().enumerate() {
            let ServerEvent::Renewal { instance, request, clock, reply: expected } = event else {
                server.run::<()>("FLUSHALL").await;
                create_list().await;
                continue;
            };
            let script = if select_version(instance) == ScriptVersion::V0_2 {
                &RENEW_SCRIPT_0_2
            } else {
                &RENEW_SCRIPT
            };
            let entry = LedgerEntry::new(&key_names, instance.to_string());
            let actual = entry.run_script(&store.shared.client, script, request, Some(clock)).await;
            assert_eq!(actual.ok(), expected, "seed {seed}, event {index}: {event:?}");
            if request.demand.is_none() {
                create_list().await;
            }
        }
    }
}
