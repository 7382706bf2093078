//! The Lua meters give the same results as the Rust meters on random timelines.
//!
//! As in a rolling deploy, the script of 0.1 decides some calls on half of the timelines, and that of 0.2 on a quarter.

use std::time::Duration;

use test_support::redis_server::Server;

use super::{ScriptVersion, TestKey};
use crate::meter::Meter;
use crate::redis::exact::script::DebitKind::Final;
use crate::redis::exact::script::Operation;
use crate::redis::tests::connect_store;
use crate::time::NEVER;
use crate::{Policy, Rate};

/// A realistic value of the server's clock, in microseconds.
const START_MICROS: u64 = 1_800_000_000_000_000;

/// The parts of a reply that must be equal in both implementations.
#[derive(Debug, PartialEq)]
struct Outcome {
    granted_tokens: Option<u64>,
    wait_micros: Option<u128>,
    available_tokens: u64,
}

struct PastDebit {
    tokens: u64,
    debited_at: u64,
}

fn apply_to_meter(meter: &mut Meter, operation: Operation, now_nanos: u64) -> Outcome {
    let mut granted_tokens = None;
    let mut available_at = NEVER;
    match operation {
        Operation::Debit { min_tokens, max_tokens, .. } if meter.balance(now_nanos) >= min_tokens.into() => {
            let tokens = meter.balance(now_nanos).min(max_tokens.into()) as u64;
            meter.debit(tokens, now_nanos);
            granted_tokens = Some(tokens);
        }
        Operation::Debit { min_tokens, .. } => available_at = meter.available_at(min_tokens, now_nanos),
        Operation::Charge(tokens) => {
            meter.debit(tokens, now_nanos);
            available_at = meter.available_at(0, now_nanos);
        }
        Operation::Refund { tokens, debited_at } => {
            meter.refund(tokens, debited_at * 1_000, 0, now_nanos);
        }
        _ => unreachable!("the timelines do not contain {operation:?}"),
    }
    Outcome {
        granted_tokens,
        wait_micros: (available_at != NEVER).then(|| u128::from(available_at - now_nanos).div_ceil(1_000)),
        available_tokens: meter.balance(now_nanos).max(0) as u64,
    }
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn script_matches_meter_for_each_algorithm() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for seed in 0..240 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let algorithm_index = seed % 6;
        // The last few logs get enough entries to be merged, at an interval that is a whole number of microseconds.
        let is_dense_log = seed >= 222 && algorithm_index == 5;
        let max_shift = [12, 36][seed as usize / 12 % 2];
        let amount = if is_dense_log { 3_000 } else { rng.u64(1..100) << rng.u32(..max_shift) | 1 };
        let period = if is_dense_log { 128 * 4_000 } else { rng.u64(1..1_000) << rng.u32(..28) };
        let rate = Rate::new(amount, Duration::from_micros(period));
        let policy = match algorithm_index {
            0 => Policy::token_bucket(rate, rng.u64(1..=amount * 3)),
            1 => Policy::leaky_bucket(rate),
            2 => Policy::fixed_window(rate),
            3 => Policy::segmented_window(rate, rng.u32(1..30)),
            4 => Policy::sliding_window(rate),
            _ => Policy::sliding_log(rate),
        };
        let key = TestKey::new(&store, format!("p:{{{seed}}}:s").as_bytes(), &policy);
        let mut now = START_MICROS + rng.u64(..period);
        let mut meter = Meter::full(&policy, 0, now * 1_000);
        let mut last_debit = None;
        for step in 0..if is_dense_log { 5_000 } else { 150 } {
            now += if is_dense_log { rng.u64(..300) } else { rng.u64(..2 * period) >> rng.u32(..10) };
            let tokens =
                if is_dense_log { 1 } else { rng.u64(1..=policy.burst()).div_ceil(1 << rng.u32(..6)) };
            let operation = match (rng.u8(..if is_dense_log { 1 } else { 20 }), last_debit.take()) {
                (16, _) => Operation::Debit { min_tokens: tokens, max_tokens: 2 * tokens, kind: Final },
                (17, _) => Operation::Charge(tokens * rng.u64(1..4)),
                (18.., Some(PastDebit { tokens, debited_at })) => {
                    Operation::Refund { tokens: rng.u64(1..=tokens), debited_at }
                }
                _ => Operation::debit_exactly(tokens, Final),
            };
            let version = if matches!(operation, Operation::Refund { .. }) {
                ScriptVersion::Current
            } else if seed % 12 < 6 && rng.bool() {
                ScriptVersion::V0_1
            } else if seed % 48 >= 24 && seed % 12 >= 6 && step % 3 == 0 {
                ScriptVersion::V0_2
            } else {
                ScriptVersion::Current
            };
            let reply = key.run_operation(version, operation, 1, now).await;
            let actual = Outcome {
                granted_tokens: (reply.granted_count > 0).then_some(reply.granted_tokens),
                wait_micros: reply
                    .denial()
                    .and_then(|denied| denied.retry_after())
                    .map(|wait| wait.as_micros()),
                available_tokens: reply.available_tokens,
            };
            let expected = apply_to_meter(&mut meter, operation, now * 1_000);
            assert_eq!(actual, expected, "seed {seed}, step {step}: {operation:?} under {policy}");
            last_debit = expected.granted_tokens.map(|tokens| PastDebit { tokens, debited_at: now });
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn clock_step_or_lost_state_grants_at_most_one_extra_burst() {
    const DAY: u64 = 86_400_000_000;
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for policy in ["5/h", "5/h,fixed-window", "5/h,sliding-window", "5/h,sliding-log"] {
        let limiter = store.limiter(policy, policy.parse().unwrap()).unwrap();
        let key = TestKey::new(&store, &limiter.key, &limiter.policy());
        let count_grants = async |now| {
            key.run_operation(ScriptVersion::Current, Operation::debit_exactly(1, Final), 99, now)
                .await
                .granted_count
        };
        let mut grant_counts = Vec::new();
        for now in
            [START_MICROS, START_MICROS + 9 * DAY, START_MICROS - DAY, START_MICROS - DAY + 1, START_MICROS]
        {
            grant_counts.push(count_grants(now).await);
        }
        assert_eq!(grant_counts, [5, 5, 0, 0, 5], "{policy}");

        server.run::<()>("FLUSHALL").await;
        assert_eq!(count_grants(START_MICROS).await, 5, "{policy}");
        assert_eq!(count_grants(START_MICROS).await, 0, "{policy}");
    }
}

#[cfg(feature = "calendar")]
#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn script_matches_meter_for_calendar_windows() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for (seed, policy_text) in (0..).zip([
        "9/min,calendar",
        "9/h,zone=Asia/Kolkata",
        "9/day,zone=Europe/Berlin",
        "9/week,zone=America/Havana",
        "9/month",
    ]) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let policy = policy_text.parse::<Policy>().unwrap();
        let period = policy.rate().unwrap().period().as_micros() as u64;
        let key = TestKey::new(&store, format!("p:{{{seed}}}:s").as_bytes(), &policy);
        let mut now = START_MICROS;
        let mut meter = Meter::full(&policy, 0, now * 1_000);
        meter.set_wall_clock_offset(crate::time::WallClockOffset(0), now * 1_000);
        for step in 0..1_200 {
            now += rng.u64(..period * 2 / 3);
            let now_nanos = now * 1_000;
            let tokens = rng.u64(1..9);
            let is_charge = rng.u8(..20) == 0;
            let operation = if is_charge {
                Operation::Charge(tokens * 4)
            } else {
                Operation::debit_exactly(tokens, Final)
            };
            let reply = key.run_operation(ScriptVersion::Current, operation, 1, now).await;
            if is_charge {
                meter.debit(tokens * 4, now_nanos);
            }
            let is_granted = !is_charge && meter.try_debit(tokens, 0, now_nanos);
            let expected_wait = meter.available_at(if is_charge { 0 } else { tokens }, now_nanos) - now_nanos;
            assert_eq!(
                (reply.granted_count > 0, reply.next_denial.map_or(0, |denied| denied.available_at(0))),
                (is_granted, expected_wait),
                "{policy_text}, step {step}"
            );
        }
    }
}
