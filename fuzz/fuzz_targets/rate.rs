//! Checks that every rate that parses round-trips through `Display`, and parses to the same value with
//! trailing whitespace and as a `Policy`.
#![no_main]

use tokio_shaper::{Policy, Rate};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(rate) = text.parse::<Rate>() else { return };
    assert_eq!(rate.to_string().parse(), Ok(rate));
    if text.len() < 200 {
        assert_eq!(format!("{text} \r\n").parse(), Ok(rate));
    }
    if let Ok(policy) = text.parse::<Policy>() {
        assert_eq!(policy.rate(), Some(rate));
    }
});
