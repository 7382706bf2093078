//! A model of renew.lua, with the same names. Times are in milliseconds.

use std::collections::HashMap;

use crate::policy::PARTS_PER_MILLION;
use crate::redis::lease::state::{LeaseDemand, LeaseFractions, RenewReply, RenewRequest};

pub(super) const LEASE_DURATION: u64 = 2_000;
const RETENTION_DURATION: u64 = 60_000;
const MAX_RENEWAL_GAP: u64 = 1_000;
pub(super) const PROVISIONAL_FALLBACK: u32 = PARTS_PER_MILLION / 16;

/// The version of the script that an instance runs. They differ only in the fallback fractions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ScriptVersion {
    V0_2,
    Current,
}

#[derive(Clone, Copy, Default)]
struct ModelEntry {
    joined_at: u64,
    renewed_at: u64,
    sequence: u64,
    recorded: LeaseFractions,
    demand: LeaseDemand,
}

/// A max-min division of the rate or the burst. An instance receives its demand plus `surplus`, up to `level`.
#[derive(Clone, Copy, Default)]
struct MaxMinDivision {
    level: u32,
    surplus: u32,
    min_fraction: u32,
}

impl MaxMinDivision {
    fn from_demands(mut demands: Vec<u32>) -> Self {
        let instance_count = demands.len() as u32;
        let min_fraction = (PARTS_PER_MILLION / 200 / instance_count).max(1);
        let mut remaining = PARTS_PER_MILLION;
        demands.sort_unstable();
        for (demand, unserved_count) in demands.into_iter().zip((1..=instance_count).rev()) {
            let demand = demand.max(min_fraction);
            if u64::from(demand) * u64::from(unserved_count) >= remaining.into() {
                return Self { level: remaining / unserved_count, surplus: 0, min_fraction };
            }
            remaining -= demand;
        }
        Self { level: PARTS_PER_MILLION, surplus: remaining / instance_count, min_fraction }
    }

    fn compute_fair_fraction(self, demand: u32) -> u32 {
        (demand.max(self.min_fraction) + self.surplus).min(self.level)
    }
}

#[derive(Clone, Copy)]
struct RenewalTime {
    server_clock: u64,
    ledger_time: u64,
}

#[derive(Clone, Default)]
pub(super) struct LedgerModel {
    entries: HashMap<usize, ModelEntry>,
    last_renewal: Option<RenewalTime>,
    created_at: u64,
    recomputed_at: Option<u64>,
    state_lost_at: u64,
    uncertain_at: u64,
    /// The fallback fractions that no instance reported after a loss of state.
    unreported_fallback: u32,
    instance_count: u32,
    reserved_rate: u32,
    reserved_burst: u32,
    /// Version 0.2 may subtract a fraction that the current version has not added.
    reserved_fallback: i64,
    rate_division: MaxMinDivision,
    burst_division: MaxMinDivision,
    fallback_level: u32,
}

impl LedgerModel {
    pub(super) fn has_detected_loss(&self) -> bool {
        self.state_lost_at != 0
    }

    /// Returns `None` if a request with a higher sequence number was already applied.
    pub(super) fn renew(
        &mut self,
        instance: usize,
        version: ScriptVersion,
        request: RenewRequest,
        clock: u64,
    ) -> Option<RenewReply> {
        let RenewRequest { sequence, held, demand } = request;
        let last_renewal =
            self.last_renewal.unwrap_or(RenewalTime { server_clock: clock, ledger_time: clock });
        let holds_share = held.rate + held.burst > 0;
        let clock_gap = clock.saturating_sub(last_renewal.server_clock);
        let now = last_renewal.ledger_time
            + clock_gap.min(if holds_share { LEASE_DURATION } else { RETENTION_DURATION });
        let stored_entry = self.entries.get(&instance).copied();
        let ModelEntry { renewed_at, sequence: recorded_sequence, recorded, .. } =
            stored_entry.unwrap_or_default();
        if recorded_sequence > sequence {
            return None;
        }
        let mut joined_at = stored_entry.map_or(now, |entry| entry.joined_at);
        if version == ScriptVersion::V0_2 {
            (self.created_at, joined_at) = (0, 0);
        } else if self.last_renewal.is_none() {
            self.created_at = now;
        }
        self.last_renewal = Some(RenewalTime { server_clock: clock, ledger_time: now });

        let holds_more_than_recorded =
            renewed_at + LEASE_DURATION > now && (held.rate > recorded.rate || held.burst > recorded.burst);
        if held.fallback > recorded.fallback || stored_entry.is_none() && holds_share {
            self.state_lost_at = now;
            self.uncertain_at = now;
        } else if clock_gap > MAX_RENEWAL_GAP || holds_more_than_recorded {
            self.uncertain_at = now;
        }
        if now >= self.state_lost_at + RETENTION_DURATION {
            self.unreported_fallback = 0;
        }

        self.entries.remove(&instance);
        let caller = ModelEntry {
            joined_at,
            renewed_at: now,
            sequence,
            recorded: held,
            demand: demand.unwrap_or_default(),
        };
        match self.recomputed_at {
            Some(recomputed_at) if now - recomputed_at < u64::from(self.instance_count / 4) => {
                if renewed_at + LEASE_DURATION > recomputed_at {
                    self.reserved_rate -= recorded.rate;
                    self.reserved_burst -= recorded.burst;
                }
                if renewed_at + LEASE_DURATION > recomputed_at || version == ScriptVersion::V0_2 {
                    self.reserved_fallback -= i64::from(recorded.fallback);
                }
            }
            _ => self.recompute_summary(caller, version, now),
        }
        let mut fractions = LeaseFractions::default();
        if let Some(demand) = demand {
            fractions = self.grant_fractions(demand, held, version, now);
            let recorded = combine_fractions(fractions, held, u32::max);
            self.reserved_rate += recorded.rate;
            self.reserved_burst += recorded.burst;
            self.reserved_fallback += i64::from(recorded.fallback);
            self.entries.insert(instance, ModelEntry { recorded, ..caller });
        }
        if now < self.state_lost_at + LEASE_DURATION {
            self.unreported_fallback = (i64::from(PARTS_PER_MILLION) - self.reserved_fallback).max(0) as u32;
        }
        let reply = RenewReply { fractions, instance_count: self.instance_count };
        if self.entries.is_empty() {
            *self = Self::default();
        }
        Some(reply)
    }

    fn compute_fallback_capacity(&self, now: u64) -> u32 {
        let is_provisional = self.state_lost_at == 0 && now < self.created_at + LEASE_DURATION;
        if is_provisional { PROVISIONAL_FALLBACK } else { PARTS_PER_MILLION }
    }

    /// Recomputes the sums over all instances except the caller, and the levels from all demands.
    fn recompute_summary(&mut self, caller: ModelEntry, version: ScriptVersion, now: u64) {
        self.entries.retain(|_, entry| entry.renewed_at + RETENTION_DURATION > now);
        let (active_entries, expired_entries): (Vec<&ModelEntry>, Vec<_>) =
            self.entries.values().partition(|entry| entry.renewed_at + LEASE_DURATION > now);
        let sum_fractions = |entries: &[&ModelEntry]| {
            entries.iter().map(|entry| entry.recorded).fold(LeaseFractions::default(), add_fractions)
        };
        let demands = || active_entries.iter().map(|entry| entry.demand).chain([caller.demand]);
        let reserved = sum_fractions(&active_entries);
        self.recomputed_at = Some(now);
        self.instance_count = active_entries.len() as u32 + 1;
        self.reserved_rate = reserved.rate;
        self.reserved_burst = reserved.burst;
        self.reserved_fallback = reserved.fallback.into();
        self.rate_division = MaxMinDivision::from_demands(demands().map(|demand| demand.rate).collect());
        self.burst_division = MaxMinDivision::from_demands(demands().map(|demand| demand.burst).collect());
        let reported_fallback = PARTS_PER_MILLION.saturating_sub(self.unreported_fallback);
        if version == ScriptVersion::V0_2 {
            let expired_fallback = sum_fractions(&expired_entries).fallback;
            self.reserved_fallback += i64::from(expired_fallback);
            self.fallback_level = reported_fallback.saturating_sub(expired_fallback) / self.instance_count;
            return;
        }
        let all_entries = || self.entries.values().chain([&caller]);
        let mut join_times = Vec::from_iter(all_entries().map(|entry| entry.joined_at));
        let mut end_times = Vec::from_iter(expired_entries.iter().map(|entry| entry.renewed_at));
        join_times.sort_unstable();
        end_times.sort_unstable();
        let count_running = |&time: &u64| {
            let joined_count = join_times.partition_point(|&joined_at| joined_at <= time);
            (joined_count - end_times.partition_point(|&ended_at| ended_at < time)) as u32
        };
        let fleet_size = end_times.iter().map(count_running).fold(self.instance_count, u32::max);
        let reported_level = reported_fallback.max(PROVISIONAL_FALLBACK) / fleet_size;
        let max_level = all_entries().map(|entry| entry.recorded.fallback).fold(reported_level, u32::max);
        self.fallback_level = max_level.min(self.compute_fallback_capacity(now) / fleet_size);
    }

    fn grant_fractions(
        &self,
        demand: LeaseDemand,
        held: LeaseFractions,
        version: ScriptVersion,
        now: u64,
    ) -> LeaseFractions {
        let is_confirm_only = now < self.uncertain_at + LEASE_DURATION;
        let grant_fraction = |fair: u32, held: u32, reserved: i64| {
            let unreserved = i64::from(PARTS_PER_MILLION) - reserved;
            if !is_confirm_only {
                fair.min(unreserved.max(held.into()) as u32)
            } else if i64::from(held) <= unreserved {
                held
            } else {
                held.min(fair)
            }
        };
        let fair_rate = self.rate_division.compute_fair_fraction(demand.rate);
        let fair_burst = self.burst_division.compute_fair_fraction(demand.burst);
        let capacity = self.compute_fallback_capacity(now);
        let (fair_fallback, withheld_fallback) = match version {
            ScriptVersion::V0_2 => {
                (self.fallback_level, if is_confirm_only { 0 } else { self.unreported_fallback })
            }
            ScriptVersion::Current => (
                self.fallback_level.max(held.fallback.min(capacity / self.instance_count)),
                PARTS_PER_MILLION - capacity,
            ),
        };
        LeaseFractions {
            rate: grant_fraction(fair_rate, held.rate, self.reserved_rate.into()),
            burst: grant_fraction((7 * fair_burst + fair_rate) / 8, held.burst, self.reserved_burst.into()),
            fallback: grant_fraction(
                fair_fallback,
                held.fallback,
                self.reserved_fallback + i64::from(withheld_fallback),
            ),
        }
    }
}

/// Applies `operator` to each pair of corresponding fields.
pub(super) fn combine_fractions(
    left: LeaseFractions,
    right: LeaseFractions,
    operator: fn(u32, u32) -> u32,
) -> LeaseFractions {
    LeaseFractions {
        rate: operator(left.rate, right.rate),
        burst: operator(left.burst, right.burst),
        fallback: operator(left.fallback, right.fallback),
    }
}

pub(super) fn add_fractions(left: LeaseFractions, right: LeaseFractions) -> LeaseFractions {
    combine_fractions(left, right, std::ops::Add::add)
}
