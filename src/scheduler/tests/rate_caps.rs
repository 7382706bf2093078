//! The policy that results from a controller's rate cap or from a lease.

use super::harness::{Harness, MS, ROOT, parse_policy};
use crate::policy::{CapKind, LeaseCap};
use crate::time::NEVER;

#[test]
fn controller_cap_never_raises_rate() {
    for (configured_policy, max_rate, expected_policy) in [
        ("unlimited", "500/s", "500/s,burst=50"),
        ("100/s,burst=40", "25/s", "25/s,burst=10"),
        ("100/s,burst=40", "6000/min", "100/s,burst=40"),
        ("120/min,sliding-log", "1/s", "60/min,sliding-log"),
        ("120/min,sliding-log", "3/s", "120/min,sliding-log"),
        ("120/min,sliding-log,initial=0", "2/s", "120/min,sliding-log,initial=0"),
        ("blocked", "1/s", "blocked"),
    ] {
        let mut scheduler = Harness::new(configured_policy).scheduler;
        scheduler.set_rate_cap(ROOT, 0, max_rate.parse().ok().map(CapKind::Rate));
        assert_eq!(scheduler.node(ROOT).policy, parse_policy(expected_policy));
        assert_eq!(scheduler.policy(ROOT), &parse_policy(configured_policy));
    }
}

#[test]
fn local_lease_applies_lower_rate_and_lower_burst_until_deadline() {
    for (lease_policy, expected_policy) in [
        ("50/s,burst=90", "50/s,burst=40"),
        ("200/s,burst=9", "100/s,burst=9"),
        ("6000/min", "100/s,burst=40"),
    ] {
        let mut scheduler = Harness::new("100/s,burst=40").scheduler;
        scheduler.set_lease(LeaseCap::Local(parse_policy(lease_policy)), vec![(7 * MS, LeaseCap::Ended)]);
        assert_eq!(scheduler.node(ROOT).policy, parse_policy(expected_policy));
        assert_eq!(scheduler.lease_deadline(), 7 * MS);
        scheduler.advance_lease();
        assert_eq!(scheduler.node(ROOT).policy, parse_policy("blocked"));
        assert_eq!(scheduler.lease_deadline(), NEVER);
    }
}

#[test]
fn leased_root_applies_new_bucket_policy_and_rejects_window_policy() {
    let mut scheduler = Harness::new("1000/s").scheduler;
    scheduler.set_lease(LeaseCap::Fraction { rate: 100_000, burst: 500_000 }, Vec::new());
    for new_policy in ["100/s", "5/s,sliding-log"] {
        scheduler.set_policy(ROOT, parse_policy(new_policy));
        let capped_policy = &scheduler.node(ROOT).policy;
        assert_eq!(capped_policy.rate().unwrap().as_per_second(), 10.0);
        assert_eq!(capped_policy.burst(), 50);
    }
    assert_eq!(scheduler.policy(ROOT), &parse_policy("100/s"));
    assert_eq!(scheduler.take_rejected_policy(), Some(parse_policy("5/s,sliding-log")));
}
