//! Checks that every policy that parses round-trips through `Display`, and that a limiter can enforce it and
//! be reconfigured to it. The input has one policy per line. A bandwidth limit must also parse as a pair.
#![no_main]

use tokio_shaper::{Limiter, Policy};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(policy) = Policy::from_bwlimit(text) {
        assert_eq!(Policy::from_bwlimit_pair(text), Ok((policy.clone(), policy)));
    }
    let mut limiter = None;
    for policy in text.lines().filter_map(|line| line.parse::<Policy>().ok()) {
        assert_eq!(policy.to_string().parse().as_ref(), Ok(&policy));
        let limiter = limiter.get_or_insert_with(|| Limiter::new(policy.clone()));
        limiter.set_policy(policy.clone());
        assert!(limiter.available() <= policy.burst() || text.to_lowercase().contains("initial"));
        for tokens in [1, policy.burst() / 2, policy.burst()] {
            let _ = limiter.try_acquire(tokens);
        }
        limiter.charge(policy.burst().rotate_left(text.len() as u32));
    }
});
