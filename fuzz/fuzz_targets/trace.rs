//! Checks that an error names a line of the text, and that a trace that parses equals its normalized text and can be
//! replayed.
#![no_main]

use tokio_shaper::link::{Link, Trace};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let trace = match Trace::from_mahimahi(text) {
        Ok(trace) => trace,
        Err(error) => {
            assert!((1..=text.lines().count().max(1)).contains(&error.line()), "{error}");
            assert!(error.to_string().len() < 400, "{error}");
            return;
        }
    };
    let fields = text.trim_start_matches('\u{feff}').split_whitespace();
    let timestamps = Vec::from_iter(fields.map(|field| field.parse::<u32>().unwrap()));
    assert!(timestamps.is_sorted());
    let normalized = String::from_iter(timestamps.iter().map(|timestamp| format!("{timestamp}\r\n")));
    assert_eq!(Trace::from_mahimahi(&normalized), Ok(trace.clone()));

    let link = Link::new();
    let (client, _server) = link.datagram_pair();
    for _ in 0..2 {
        link.up().replay(trace.clone());
        client.try_send(&[0; 9_000]).unwrap();
    }
    link.up().clear_rate();
    assert_eq!(link.up().datagram_stats().delivered, 2);
});
