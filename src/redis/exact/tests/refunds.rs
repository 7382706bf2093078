//! Late refunds to a bucket, compared with a bucket from which only the settled amounts were debited.

use std::time::Duration;

use test_support::redis_server::Server;

use super::{ScriptVersion, TestKey};
use crate::meter::Meter;
use crate::redis::exact::script::{DebitKind, Operation};
use crate::redis::tests::connect_store;
use crate::{Policy, Rate};

const START_MICROS: u64 = 1_800_000_000_000_000;

/// A granted debit. `tokens` is reduced by its refund.
struct PastDebit {
    tokens: u64,
    debited_at: u64,
}

/// Returns the balance at `now` of a bucket that has had exactly `debits`.
fn replay_debits(policy: &Policy, debits: &[PastDebit], now: u64) -> i128 {
    let mut meter = Meter::full(policy, 0, START_MICROS * 1_000);
    debits.iter().for_each(|debit| meter.debit(debit.tokens, debit.debited_at * 1_000));
    meter.balance(now * 1_000)
}

/// Runs a random timeline of debits and late refunds, and asserts that the balance never exceeds the exact one.
/// `final_version` makes the debits that are not refunded. Returns the largest deficit, as a fraction of the burst.
async fn measure_max_deficit(server: &Server, seed: u64, final_version: ScriptVersion) -> f64 {
    let store = connect_store(server).await;
    let mut rng = fastrand::Rng::with_seed(seed);
    let burst = rng.u64(100..1_000) << rng.u32(..20);
    let policy =
        Policy::token_bucket(Rate::new(burst, Duration::from_micros(rng.u64(500_000..20_000_000))), burst);
    let key = TestKey::new(&store, format!("p:{{{seed}}}:{final_version:?}").as_bytes(), &policy);
    let mut now = START_MICROS;
    let mut debits = Vec::<PastDebit>::new();
    let mut open_indices = Vec::new();
    let mut max_deficit = 0;
    for step in 0..200 {
        now += rng.u64(..200_000) >> rng.u32(..6);
        let reply = if rng.usize(..30) < open_indices.len() {
            let index: usize = open_indices.swap_remove(rng.usize(..open_indices.len()));
            let tokens = debits[index].tokens - rng.u64(..=debits[index].tokens / 2);
            debits[index].tokens -= tokens;
            let refund = Operation::Refund { tokens, debited_at: debits[index].debited_at };
            key.run_operation(ScriptVersion::Current, refund, 1, now).await
        } else {
            let tokens = rng.u64(1..burst / 20);
            let (version, kind) = match rng.u8(..5) {
                0 => (final_version, DebitKind::Final),
                _ => (ScriptVersion::Current, DebitKind::Refundable),
            };
            let reply = key.run_operation(version, Operation::debit_exactly(tokens, kind), 1, now).await;
            if reply.granted_count > 0 {
                open_indices.extend((kind == DebitKind::Refundable).then_some(debits.len()));
                debits.push(PastDebit { tokens, debited_at: now });
            }
            reply
        };
        let deficit = replay_debits(&policy, &debits, now) - i128::from(reply.available_tokens);
        assert!(deficit >= 0, "seed {seed}, step {step}, {final_version:?}: {} excess tokens", -deficit);
        max_deficit = max_deficit.max(deficit);
    }
    max_deficit as f64 / burst as f64
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn late_refund_restores_balance_of_settled_amounts() {
    let server = Server::start(&[]).await;
    for seed in 0..30 {
        // Merged peaks and rounded fractions cause the deficit.
        let max_deficit = measure_max_deficit(&server, seed, ScriptVersion::Current).await;
        assert!(max_deficit < 0.04, "seed {seed}: {max_deficit}");
    }
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn late_refund_never_exceeds_exact_balance_beside_earlier_versions() {
    let server = Server::start(&[]).await;
    for seed in 0..15 {
        measure_max_deficit(&server, seed, ScriptVersion::V0_1).await;
        measure_max_deficit(&server, seed, ScriptVersion::V0_2).await;
    }
}
