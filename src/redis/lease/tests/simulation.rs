//! A discrete-event simulation of real [`LeaseState`]s and the ledger model under seeded faults. Times are in
//! milliseconds.

use std::collections::BTreeMap;

use super::ledger_model::{LEASE_DURATION, LedgerModel, ScriptVersion, add_fractions, combine_fractions};
use crate::policy::PARTS_PER_MILLION;
use crate::redis::lease::state::{
    LeaseDemand, LeaseFractions, LeaseState, MIN_RENEWAL_INTERVAL, RenewReply, RenewRequest,
};

const NANOS_PER_MS: u64 = 1_000_000;
const CALL_TIMEOUT: u64 = 250;

/// Long enough for the shares of any number of instances to converge.
const CONVERGENCE_DURATION: u64 = 8_000;

pub(super) const SATURATED_DEMAND: LeaseDemand =
    LeaseDemand { rate: PARTS_PER_MILLION, burst: PARTS_PER_MILLION };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fault {
    /// Requests and replies are lost, or delayed by seconds.
    LossyNetwork,
    /// Redis is temporarily frozen, or rejects every write.
    Freeze,
    /// Redis restarts without its state.
    Restart,
    /// Redis restarts repeatedly, and is up for 250 ms in between.
    CrashLoop,
    /// A replica whose state is seconds old becomes the primary.
    StaleFailover,
    ClockStep,
    /// One instance cannot reach Redis.
    Partition,
    /// An instance crashes or releases its lease, and a new one starts.
    Churn,
}

/// An event at the server, recorded so that it can be replayed on a real one.
#[derive(Clone, Copy, Debug)]
pub(super) enum ServerEvent {
    StateLoss,
    Renewal { instance: usize, request: RenewRequest, clock: u64, reply: Option<RenewReply> },
}

enum SimulationEvent {
    SendRequest {
        instance: usize,
    },
    DeliverRequest {
        instance: usize,
        request: RenewRequest,
        requested_at: u64,
    },
    /// A `reply` of `None` is a timeout or an error.
    DeliverReply {
        instance: usize,
        sequence: u64,
        requested_at: u64,
        reply: Option<RenewReply>,
    },
    UpdateUsage {
        instance: usize,
    },
    InjectFault,
    LoseState,
    EndExcessAllowance {
        instance: usize,
        recovered_at: u64,
    },
}

struct SimulatedInstance {
    state: LeaseState,
    demand: LeaseDemand,
    is_running: bool,
    pending_sequence: Option<u64>,
    partitioned_until: u64,
    /// Whether the instance has lost contact while others had it, since the shares last converged.
    was_isolated: bool,
    /// Whether the instance has had a share, which is when `Store::lease` returns.
    has_started: bool,
    usage: LeaseFractions,
    /// The fallback fraction that this instance may use in excess of the limit, because its lease is or was expired.
    allowed_excess: u32,
    /// When its expired lease was last renewed, or `u64::MAX` while the lease is expired.
    recovered_at: u64,
}

pub(super) struct FleetSimulation {
    rng: fastrand::Rng,
    active_faults: Vec<Fault>,
    /// Returns the version that the instance with this index runs.
    select_version: fn(usize) -> ScriptVersion,
    now: u64,
    /// Ordered by time, and then by the order of scheduling.
    events: BTreeMap<(u64, u64), SimulationEvent>,
    scheduled_count: u64,
    instances: Vec<SimulatedInstance>,
    ledger: LedgerModel,
    replica: LedgerModel,
    /// The server's clock minus `now`.
    clock_offset: u64,
    server_down_until: u64,
    has_lost_state: bool,
    ledger_replaced_at: u64,
    /// For each recent ledger that could not know about the held shares, when it last granted shares.
    overcommit_times: Vec<u64>,
    total_usage: LeaseFractions,
    total_allowed_excess: u32,
    /// The sum of the fallback fractions of the instances with `was_isolated`.
    isolated_fallback: u32,
    pub(super) server_events: Vec<ServerEvent>,
    /// The extremes of the rate fractions in use, since the start of the latest `run_with_faults`.
    pub(super) min_total_rate: u32,
    pub(super) max_total_rate: u32,
    pub(super) min_instance_rate: u32,
}

impl FleetSimulation {
    /// Starts one instance for each of `demands`, and runs until their shares converge.
    pub(super) fn new(seed: u64, demands: impl IntoIterator<Item = LeaseDemand>) -> Self {
        Self::with_versions(seed, demands, |_| ScriptVersion::Current)
    }

    pub(super) fn with_versions(
        seed: u64,
        demands: impl IntoIterator<Item = LeaseDemand>,
        select_version: fn(usize) -> ScriptVersion,
    ) -> Self {
        let mut simulation = Self {
            rng: fastrand::Rng::with_seed(seed),
            active_faults: Vec::new(),
            select_version,
            now: 0,
            events: BTreeMap::new(),
            scheduled_count: 0,
            instances: Vec::new(),
            ledger: LedgerModel::default(),
            replica: LedgerModel::default(),
            clock_offset: 1_800_000_000_000,
            server_down_until: 0,
            has_lost_state: false,
            ledger_replaced_at: 0,
            overcommit_times: Vec::new(),
            total_usage: LeaseFractions::default(),
            total_allowed_excess: 0,
            isolated_fallback: 0,
            server_events: Vec::new(),
            min_total_rate: 0,
            max_total_rate: 0,
            min_instance_rate: 0,
        };
        for demand in demands {
            simulation.add_instance(demand);
        }
        simulation.assert_convergence();
        simulation
    }

    pub(super) fn with_random_demands(seed: u64, instance_count: usize) -> Self {
        Self::new(seed, generate_demands(seed, instance_count))
    }

    /// Runs for `duration` while injecting `faults`, and asserts the usage bound after every event.
    pub(super) fn run_with_faults(&mut self, faults: &[Fault], duration: u64) {
        self.active_faults = faults.to_vec();
        self.min_total_rate = PARTS_PER_MILLION;
        self.max_total_rate = 0;
        self.min_instance_rate = PARTS_PER_MILLION;
        self.schedule_event(0, SimulationEvent::InjectFault);
        self.run_until(self.now + duration);
        self.active_faults.clear();
    }

    /// Runs until all faults have ended and the shares have converged, and asserts that they are max-min fair.
    pub(super) fn assert_convergence(&mut self) {
        let faults_end_at = self
            .instances
            .iter()
            .map(|instance| instance.partitioned_until)
            .fold(self.server_down_until.max(self.now), u64::max);
        self.run_until(faults_end_at + CONVERGENCE_DURATION);
        self.isolated_fallback = 0;
        for instance in &mut self.instances {
            instance.was_isolated = false;
        }
        self.assert_usage_bound();
        let running_instances = Vec::from_iter(self.instances.iter().filter(|instance| instance.is_running));
        let max_rate = running_instances.iter().map(|instance| instance.usage.rate).max().unwrap();
        let equal_share = PARTS_PER_MILLION / running_instances.len() as u32;
        for SimulatedInstance { usage, demand, .. } in running_instances {
            assert!(
                usage.rate >= demand.rate.min(max_rate - max_rate / 100).max(1),
                "the rate of {usage:?} is too low for {demand:?}"
            );
            assert!(
                usage.burst >= demand.burst.min(equal_share) * 7 / 8,
                "the burst of {usage:?} is too low for {demand:?}"
            );
        }
        assert!(
            self.total_usage.rate >= PARTS_PER_MILLION - PARTS_PER_MILLION / 500,
            "only {:?} is in use",
            self.total_usage
        );
    }

    pub(super) fn partition_instance(&mut self, instance: usize, duration: u64) {
        self.instances[instance].partitioned_until = self.now + duration;
        self.mark_isolated(instance);
    }

    fn mark_isolated(&mut self, index: usize) {
        let instance = &mut self.instances[index];
        if !std::mem::replace(&mut instance.was_isolated, true) {
            self.isolated_fallback += instance.usage.fallback;
        }
    }

    /// Stops `instance` without releasing its lease.
    pub(super) fn kill_instance(&mut self, instance: usize) {
        self.instances[instance].is_running = false;
        self.instances[instance].pending_sequence = None;
        self.update_usage(instance);
    }

    pub(super) fn stop_server(&mut self, duration: u64) {
        self.server_down_until = self.now + duration;
    }

    /// Runs until `instance` has a share.
    pub(super) fn wait_for_start(&mut self, instance: usize) {
        let deadline = self.now + CONVERGENCE_DURATION;
        while !self.instances[instance].has_started {
            assert!(self.now < deadline, "instance {instance} receives no share");
            self.run_until(self.now + 1);
        }
    }

    /// Stops the server until all leases have expired, and returns the rate of each running instance.
    pub(super) fn measure_outage_rates(&mut self) -> Vec<u32> {
        self.stop_server(4_000);
        self.run_until(self.now + 3_500);
        self.instances
            .iter()
            .filter(|instance| instance.is_running)
            .map(|instance| instance.usage.rate)
            .collect()
    }

    pub(super) fn lose_server_state(&mut self) {
        self.ledger = LedgerModel::default();
        self.has_lost_state = true;
        self.ledger_replaced_at = self.now;
        self.server_events.push(ServerEvent::StateLoss);
    }

    /// Starts an instance, and returns its index.
    pub(super) fn add_instance(&mut self, demand: LeaseDemand) -> usize {
        self.instances.push(SimulatedInstance {
            state: LeaseState::new(true),
            demand,
            is_running: true,
            pending_sequence: None,
            partitioned_until: 0,
            was_isolated: false,
            has_started: false,
            usage: LeaseFractions::default(),
            allowed_excess: 0,
            recovered_at: 0,
        });
        let delay = self.rng.u64(..200);
        let instance = self.instances.len() - 1;
        self.schedule_event(delay, SimulationEvent::SendRequest { instance });
        instance
    }

    /// Records that the current ledger may have granted shares that are already held.
    fn record_overcommit(&mut self) {
        self.overcommit_times.retain(|&time| time < self.ledger_replaced_at);
        self.overcommit_times.push(self.now);
    }

    fn schedule_event(&mut self, delay: u64, event: SimulationEvent) {
        self.scheduled_count += 1;
        self.events.insert((self.now + delay, self.scheduled_count), event);
    }

    fn run_until(&mut self, end_at: u64) {
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= end_at) {
            let ((time, _), event) = entry.remove_entry();
            self.now = time;
            self.handle_event(event);
            self.assert_usage_bound();
        }
        self.now = end_at;
    }

    fn handle_event(&mut self, event: SimulationEvent) {
        match event {
            SimulationEvent::SendRequest { instance } if self.instances[instance].is_running => {
                self.send_request(instance, Some(self.instances[instance].demand));
            }
            SimulationEvent::DeliverRequest { instance, request, requested_at } => {
                self.deliver_request(instance, request, requested_at);
            }
            SimulationEvent::DeliverReply { instance, sequence, requested_at, reply }
                if self.instances[instance].pending_sequence == Some(sequence) =>
            {
                self.deliver_reply(instance, requested_at, reply);
            }
            SimulationEvent::UpdateUsage { instance } => self.update_usage(instance),
            SimulationEvent::InjectFault if !self.active_faults.is_empty() => self.inject_fault(),
            SimulationEvent::LoseState => self.lose_server_state(),
            SimulationEvent::EndExcessAllowance { instance, recovered_at }
                if self.instances[instance].recovered_at == recovered_at =>
            {
                let instance = &mut self.instances[instance];
                self.total_allowed_excess -= instance.allowed_excess;
                instance.allowed_excess = 0;
                instance.recovered_at = 0;
            }
            // The event is obsolete.
            _ => {}
        }
    }

    /// Asserts that the total usage is at most the limit plus the fallback fractions of the leases that are or recently
    /// were expired. Each overcommit allows the limit once more: for one lease duration, or for as long as further
    /// faults prevent renewals. Only isolated instances can raise the sum of the fallback fractions above the limit.
    fn assert_usage_bound(&mut self) {
        if self.active_faults.len() <= 1 && self.total_allowed_excess == 0 {
            self.overcommit_times.retain(|&time| self.now < time + LEASE_DURATION + CALL_TIMEOUT);
        }
        let LeaseFractions { rate, burst, fallback } = self.total_usage;
        let bound = PARTS_PER_MILLION * (1 + self.overcommit_times.len() as u32);
        assert!(
            rate.max(burst) <= bound + self.total_allowed_excess
                && fallback <= bound + self.isolated_fallback,
            "{:?} is in use at {} ms, with an allowed excess of {}",
            self.total_usage,
            self.now,
            self.total_allowed_excess
        );
        self.min_total_rate = self.min_total_rate.min(rate);
        self.max_total_rate = self.max_total_rate.max(rate);
    }

    /// Returns the delay of a message to or from `instance`, or `None` if it is lost.
    fn sample_network_delay(&mut self, instance: usize) -> Option<u64> {
        let outcome_count = if self.active_faults.contains(&Fault::LossyNetwork) { 20 } else { 1 };
        let outcome = self.rng.u8(..outcome_count);
        if self.now < self.instances[instance].partitioned_until.max(self.server_down_until) {
            return None;
        }
        match outcome {
            17 | 18 => None,
            19 => Some(self.rng.u64(..5_000)),
            _ => Some(self.rng.u64(..3)),
        }
    }

    fn send_request(&mut self, instance: usize, demand: Option<LeaseDemand>) {
        let requested_at = self.now;
        let request = self.instances[instance].state.create_request(demand, requested_at * NANOS_PER_MS);
        let sequence = request.sequence;
        self.instances[instance].pending_sequence = demand.is_some().then_some(sequence);
        // A crashed server refuses connections immediately.
        let has_crashed = self.now < self.server_down_until && !self.active_faults.contains(&Fault::Freeze);
        let timeout = if has_crashed { 0 } else { CALL_TIMEOUT };
        self.schedule_event(
            timeout,
            SimulationEvent::DeliverReply { instance, sequence, requested_at, reply: None },
        );
        if let Some(delay) = self.sample_network_delay(instance) {
            self.schedule_event(delay, SimulationEvent::DeliverRequest { instance, request, requested_at });
        }
    }

    fn deliver_request(&mut self, instance: usize, request: RenewRequest, requested_at: u64) {
        if self.now < self.server_down_until {
            return;
        }
        let clock = self.clock_offset + self.now;
        let reply = self.ledger.renew(instance, (self.select_version)(instance), request, clock);
        if self.has_lost_state && !self.ledger.has_detected_loss() {
            self.record_overcommit();
        }
        self.server_events.push(ServerEvent::Renewal { instance, request, clock, reply });
        if let Some(delay) = self.sample_network_delay(instance) {
            let sequence = request.sequence;
            self.schedule_event(
                delay,
                SimulationEvent::DeliverReply { instance, sequence, requested_at, reply },
            );
        }
    }

    fn deliver_reply(&mut self, instance: usize, requested_at: u64, reply: Option<RenewReply>) {
        self.instances[instance].pending_sequence = None;
        let mut renewal_delay = MIN_RENEWAL_INTERVAL;
        if let Some(reply) = reply {
            let state = &mut self.instances[instance].state;
            let has_shrunk = state.apply_reply(reply, requested_at * NANOS_PER_MS);
            renewal_delay = if has_shrunk { 0 } else { state.renewal_interval() };
            for time in state.transition_times() {
                let delay = (time / NANOS_PER_MS).saturating_sub(self.now);
                self.schedule_event(delay, SimulationEvent::UpdateUsage { instance });
            }
        }
        self.schedule_event(renewal_delay / NANOS_PER_MS, SimulationEvent::SendRequest { instance });
        self.update_usage(instance);
    }

    fn update_usage(&mut self, index: usize) {
        let instance = &mut self.instances[index];
        let now_nanos = self.now * NANOS_PER_MS;
        let usage = if instance.is_running {
            instance.state.usable_fractions(now_nanos)
        } else {
            LeaseFractions::default()
        };
        let other_usage = combine_fractions(self.total_usage, instance.usage, std::ops::Sub::sub);
        self.total_usage = add_fractions(other_usage, usage);
        if instance.was_isolated {
            self.isolated_fallback = self.isolated_fallback - instance.usage.fallback + usage.fallback;
        }
        instance.usage = usage;
        instance.has_started |= instance.state.has_share(now_nanos);
        let is_current_version = (self.select_version)(index) == ScriptVersion::Current;
        if instance.is_running && instance.has_started && is_current_version {
            assert!(usage.rate > 0, "instance {index} is blocked at {} ms", self.now);
        }
        if instance.is_running {
            self.min_instance_rate = self.min_instance_rate.min(usage.rate);
        }
        if instance.is_running && instance.state.is_expired(now_nanos) {
            self.total_allowed_excess += usage.fallback.saturating_sub(instance.allowed_excess);
            instance.allowed_excess = instance.allowed_excess.max(usage.fallback);
            instance.recovered_at = u64::MAX;
            if self.active_faults.contains(&Fault::LossyNetwork) {
                self.mark_isolated(index);
            }
        } else if instance.recovered_at == u64::MAX {
            // Within one lease duration, the other instances either reduce their shares or expire.
            instance.recovered_at = self.now;
            let event = SimulationEvent::EndExcessAllowance { instance: index, recovered_at: self.now };
            self.schedule_event(LEASE_DURATION + CALL_TIMEOUT, event);
        }
    }

    /// Injects one of the active faults, and schedules the next injection.
    fn inject_fault(&mut self) {
        let fault = self.active_faults[self.rng.usize(..self.active_faults.len())];
        let instance = self.rng.usize(..self.instances.len());
        let duration = self.rng.u64(50..6_000);
        let mut next_fault_delay = self.rng.u64(1_000..4_000);
        match fault {
            // `sample_network_delay` applies this fault.
            Fault::LossyNetwork => {}
            Fault::Freeze | Fault::Restart | Fault::CrashLoop => {
                self.stop_server(duration);
                next_fault_delay = duration + if fault == Fault::CrashLoop { 250 } else { next_fault_delay };
                if fault != Fault::Freeze {
                    self.schedule_event(duration - 1, SimulationEvent::LoseState);
                }
            }
            Fault::StaleFailover => {
                std::mem::swap(&mut self.ledger, &mut self.replica);
                self.ledger_replaced_at = self.now;
                self.record_overcommit();
            }
            Fault::ClockStep => self.clock_offset = self.clock_offset + self.rng.u64(..100_000) - 50_000,
            Fault::Partition => self.partition_instance(instance, duration * 2),
            Fault::Churn if self.instances[instance].is_running => {
                self.add_instance(self.instances[instance].demand);
                self.kill_instance(instance);
                let is_graceful = self.rng.bool();
                if is_graceful {
                    self.send_request(instance, None);
                }
            }
            Fault::Churn => {}
        }
        if self.rng.u8(..4) == 0 && self.active_faults.contains(&Fault::StaleFailover) {
            self.replica = self.ledger.clone();
        }
        if self.active_faults.len() > 1 {
            self.instances[instance].demand = generate_demand(&mut self.rng);
        }
        self.schedule_event(next_fault_delay, SimulationEvent::InjectFault);
    }
}

pub(super) fn generate_demands(seed: u64, instance_count: usize) -> Vec<LeaseDemand> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..instance_count).map(|_| generate_demand(&mut rng)).collect()
}

fn generate_demand(rng: &mut fastrand::Rng) -> LeaseDemand {
    match rng.u8(..4) {
        0 => SATURATED_DEMAND,
        1 => LeaseDemand::default(),
        _ => LeaseDemand {
            rate: rng.u32(..PARTS_PER_MILLION) >> rng.u32(..14),
            burst: rng.u32(..PARTS_PER_MILLION) >> rng.u32(..14),
        },
    }
}
