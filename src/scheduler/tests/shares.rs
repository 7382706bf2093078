//! Which tokens are charged to a flow's share.

use super::harness::{Harness, MS, ROOT};
use crate::scheduler::{Batching, Debit, NodeId, TokenRequest, WaiterHandle, WaiterKind};
use crate::{Rate, Share};

const ROOT_POLICY: &str = "1000/s,burst=400,initial=0";

/// Creates two backlogged flows: caller 0 makes direct acquires, and caller 1 is an adapter.
fn create_competing_flows() -> Harness {
    let mut harness = Harness::new(ROOT_POLICY);
    harness.add_direct_acquire(10);
    harness.add_adapter(ROOT, 10);
    harness.assert_shares(1_000, &[500, 500]);
    harness
}

/// Creates two unlimited children with `shares`, each with one backlogged adapter.
fn create_siblings(shares: [Share; 2]) -> (Harness, [NodeId; 2]) {
    let mut harness = Harness::new(ROOT_POLICY);
    let children = shares.map(|share| harness.add_child("unlimited", share));
    for child in children {
        harness.add_adapter(child, 10);
    }
    (harness, children)
}

fn create_guaranteed_share(tokens_per_second: u64) -> Share {
    Share::default().guaranteed(Rate::per_second(tokens_per_second))
}

#[test]
fn charge_counts_towards_direct_flow_and_adapter_settlement_does_not() {
    let mut harness = create_competing_flows();
    harness.scheduler.charge(ROOT, 400);
    harness.assert_shares(1_000, &[100, 500]);
    harness.scheduler.settle(ROOT, WaiterKind::Adapter, &WaiterHandle::NONE, Debit::ZERO, 400);
    harness.assert_shares(1_000, &[300, 300]);
}

#[test]
fn uncontended_charge_counts_towards_no_share() {
    let mut harness = create_competing_flows();
    harness.cancel_caller(0);
    harness.cancel_caller(1);
    harness.scheduler.charge(ROOT, 400);
    assert!(harness.poll(0).is_none());
    assert!(harness.poll(1).is_none());
    harness.assert_shares(1_000, &[300, 300]);
}

#[test]
fn share_is_charged_for_settled_amount() {
    let mut harness = create_competing_flows();
    harness.callers[0].max_used_tokens = 2;
    harness.assert_shares(1_000, &[500, 500]);
    // An immediate debit was never charged to the share, so its refund is not credited.
    harness.scheduler.settle(
        ROOT,
        WaiterKind::DirectAcquire,
        &WaiterHandle::NONE,
        Debit::immediate(300, 0),
        0,
    );
    harness.assert_shares(1_000, &[650, 650]);
}

#[test]
fn share_is_not_charged_for_expired_unclaimed_or_refunded_tokens_but_for_cancelled_accumulation() {
    type Action = fn(&mut Harness);
    let cases: [(&str, u64, u64, Action); 4] = [
        ("expired", 300, 0, |harness| {
            harness.fire_timer(harness.scheduler.now() + 25 * MS);
        }),
        ("partly claimed", 300, 150, |harness| {
            harness.callers[0].request = TokenRequest::exactly(150);
            harness.claim_tokens(0);
        }),
        ("refunded", 300, 0, |harness| {
            let debit = harness.poll(0).unwrap();
            harness.scheduler.refund_cancelled(ROOT, debit);
        }),
        ("cancelled", 5_000, 0, |harness| harness.cancel_caller(0)),
    ];
    for (case_name, requested_tokens, expected_granted_tokens, action) in cases {
        let mut harness = Harness::new(ROOT_POLICY);
        harness.add_direct_acquire(requested_tokens);
        harness.fire_timer(300 * MS);
        harness.add_adapter(ROOT, 390);
        action(&mut harness);
        let granted_tokens = harness.scheduler.stats(ROOT).granted;
        assert_eq!(granted_tokens, expected_granted_tokens);
        let mut initial_totals = [granted_tokens, 0];
        for caller in [0, 1] {
            harness.callers[caller].request = TokenRequest::exactly(10);
            while let Some(debit) = harness.poll(caller) {
                initial_totals[caller] += debit.tokens;
            }
        }
        let later_totals = harness.run_for(2_000);
        let lead_tokens =
            (initial_totals[0] + later_totals[0]) as i64 - (initial_totals[1] + later_totals[1]) as i64;
        // The 300 tokens that accrued before the cancellation may stay charged to the share.
        let expected_lead = if requested_tokens > 400 { -300..=-40 } else { -40..=340 };
        assert!(expected_lead.contains(&lead_tokens), "{case_name}: caller 0 leads by {lead_tokens} tokens");
    }
}

#[test]
fn paused_child_recovers_about_parent_capacity() {
    let mut harness = Harness::new(ROOT_POLICY);
    let child = harness.add_child("unlimited", Share::default());
    harness.add_adapter(child, 1);
    for _ in 0..20 {
        harness.add_direct_acquire(1);
    }
    harness.run_for(500);
    harness.scheduler.pause_for(child, 1_000 * MS);
    harness.assert_shares(1_000, &[0]);
    harness.assert_shares(1_000, &[410 + 590 / 2]);
}

#[test]
fn guarantee_is_lower_bound_on_used_tokens() {
    for (shares, expected) in [
        ([create_guaranteed_share(200), Share::default()], [1_000, 1_000]),
        ([create_guaranteed_share(200).priority(-1), Share::default()], [400, 1_600]),
        ([create_guaranteed_share(700), Share::default()], [1_400, 600]),
        ([create_guaranteed_share(1_000), create_guaranteed_share(3_000)], [500, 1_500]),
    ] {
        for max_used_tokens in [10, 3] {
            let (mut harness, _) = create_siblings(shares);
            harness.callers[0].max_used_tokens = max_used_tokens;
            harness.assert_shares(2_000, &expected);
        }
    }
}

#[test]
fn share_change_applies_to_queued_waiters() {
    let (mut harness, [first_child, _]) = create_siblings([Share::default(); 2]);
    for (share, expected) in
        [(Share::default().weight(3), [750, 250]), (create_guaranteed_share(100).priority(-1), [100, 900])]
    {
        harness.scheduler.set_share(first_child, share);
        assert_eq!(harness.scheduler.share(first_child), Some(share));
        assert_eq!(harness.scheduler.share(ROOT), None);
        harness.assert_shares(1_000, &expected);
    }
}

#[test]
fn offer_is_limited_to_quantum_with_two_flows() {
    let mut harness = Harness::new("1000000/s,burst=390000,initial=0");
    let request = TokenRequest::up_to(1 << 30, Batching::Quantum);
    let first_caller = harness.add_waiter(ROOT, WaiterKind::Adapter, request);
    harness.add_waiter(ROOT, WaiterKind::Adapter, request);
    harness.fire_timer(390 * MS);
    assert_eq!(harness.claim_tokens(first_caller), 400_000 / 4 / 2);
}

#[test]
fn guarantee_refund_is_limited_to_last_dispatch() {
    let (mut harness, _) = create_siblings([create_guaranteed_share(200).priority(-1), Share::default()]);
    let debit = loop {
        harness.fire_timer(harness.scheduler.now() + 5 * MS);
        harness.poll(1);
        if let Some(debit) = harness.poll(0) {
            break debit;
        }
    };
    for _ in 0..30 {
        harness.settle_debit(0, debit, 0);
    }
    let dispatch_count = std::iter::from_fn(|| harness.poll(0)).count();
    assert!(dispatch_count <= 1, "expected at most 1 more dispatch, got {dispatch_count}");
}
