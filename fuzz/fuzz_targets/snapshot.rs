//! Checks that every snapshot that parses can be restored under any policy, used, and serialized again.
//! A valid checksum line is appended to the input.
#![no_main]

use tokio_shaper::{Keyed, Limiter, Policy, Snapshot};

libfuzzer_sys::fuzz_target!(|text: &str| {
    _ = text.parse::<Snapshot>();
    let checksum = text
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    let Ok(snapshot) = format!("{text}end {checksum:016x}").parse::<Snapshot>() else { return };
    let stored_policies = text.lines().filter_map(|line| line.strip_prefix("policy "));
    for policy in stored_policies.take(2).chain(["9/s", "9/h,sliding-window", "9/min,sliding-log", "9/month"])
    {
        let Ok(policy) = policy.parse::<Policy>() else { continue };
        let limiter = Limiter::new(policy.clone());
        if limiter.restore(&snapshot).is_ok() {
            _ = limiter.try_acquire(1);
            _ = limiter.charge(99);
            limiter.snapshot().to_string().parse::<Snapshot>().unwrap();
        } else if let Ok(keyed) = Keyed::<String>::builder(policy).max_keys(4).build() {
            keyed.restore(&snapshot).unwrap();
            _ = keyed.try_acquire("a", 1);
            _ = keyed.charge("a", 99);
            keyed.snapshot().to_string().parse::<Snapshot>().unwrap();
        }
    }
});
