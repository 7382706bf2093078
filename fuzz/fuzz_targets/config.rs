//! Checks that every document that parses can be built into `Limits` and then reapplied.
#![no_main]

use tokio_shaper::config::{Document, Limits};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(document) = Document::from_toml(text) else { return };
    Limits::new(&document).unwrap().apply(&document).unwrap();
});
