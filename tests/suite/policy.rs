//! Parsing and formatting of rates and policies.

use std::error::Error;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use tokio_shaper::adaptive::Timetable;
use tokio_shaper::{ClientKey, ParseError, ParseErrorKind, Period, Policy, Rate};

use test_support::paused::*;

#[test]
fn rate_parses_common_notations() {
    for (texts, amount, period) in [
        (&["10MiB/s", "10 mebibytes per second", "10MIB/S", "\u{feff}10MiB/s\r\n"][..], 10 << 20, secs(1)),
        (&["1.5 MiB / s", "1.50MiB/sec", "1536KiB/s", "1.5\u{a0}MiB/s"], 3 << 19, secs(1)),
        (
            &["250KB/sec", "250kB/s", "250_000 B/s", "250KBps", ".25MB/s", "+250 kilobytes/1s"],
            250_000,
            secs(1),
        ),
        (&["100Mbps", "100 mbps", "100Mb/s", "100Mbit/s", "0.1 Gbps", "100 megabits/s"], 12_500_000, secs(1)),
        (&["8 kbit/s", "8kbps", "8Kbps", "8000bps"], 1_000, secs(1)),
        (
            &["30/Minute", "30/m", "30 per min", "30 requests/minute", "30r/m", "30rpm", "30/60s"],
            30,
            secs(60),
        ),
        (&["5/10s", "5 / 10 seconds", "5 per 10000ms"], 5, secs(10)),
        (&["0.5/s", "4bit/s"], 1, secs(2)),
        (&["1/0.25s", "1/250ms", "1/250000µs"], 1, ms(250)),
        (&["100qps", "100 IOPS", "100 ops/s"], 100, secs(1)),
        (&["2GB/day", "2GB/24h"], 2_000_000_000, secs(86_400)),
        (&["1/week"], 1, secs(7 * 86_400)),
        (&["0.1KiB/s"], 512, secs(5)),
        (&["0/s", "0.0MB/s"], 0, secs(1)),
        (&["18446744073709551615/s"], u64::MAX, secs(1)),
    ] {
        for text in texts {
            assert_eq!(text.parse(), Ok(Rate::new(amount, period)), "{text}");
        }
    }
}

#[test]
fn invalid_text_error_has_cause_and_hint() {
    let oversized_text = "1".repeat(1_000_000);
    for (texts, expected_cause) in [
        (&["1,5MB/s", "1,000/s"][..], "comma"),
        (&["10mb/s", "10kb/s", "10b/s", "10Mib/s", "10MBPS"], "bits or bytes"),
        (&["10M/s", "10k/s"], "bytes, bits or a count"),
        (&["10/0s", "10/0", "10/0.0min"], "period is zero"),
        (&["-1/s", "1/-1s", "−1/s"], "negative"),
        (&["18446744073709551616/s", "99999PB/s", "1/9999999999999999999days"], "too large"),
        (&["999999999999999999999999999999999999999999/s"], "too large"),
        (&["", "  \n"], "empty"),
        (&["10MB", "10", "10/"], "period is missing"),
        (&["10/5"], "no unit"),
        (&["10/M"], "minutes or months"),
        (&["10/2months", "10/s/s"], "unit of time"),
        (&["10 apples/s", "1e6/s", "10é/s"], "not a known unit"),
        (&["1.2.3/s", "./s"], "not a number"),
        (&["1 000/s"], "space in the number"),
        (&["/s"], "number is missing"),
        (&["1/0.5ns"], "finer than a nanosecond"),
        (&[oversized_text.as_str()], "over 256 bytes"),
    ] {
        for text in texts {
            for error in [text.parse::<Rate>().unwrap_err(), text.parse::<Policy>().unwrap_err()] {
                let message = error.to_string();
                assert!(message.contains(expected_cause) && message.contains("; write "), "{message}");
            }
        }
    }
}

#[test]
fn policy_parses_valid_options_and_rejects_invalid_options() {
    let rate = Rate::per_second(100);
    for (texts, expected_policy) in [
        (&["10MiB/s", "bandwidth 10485760/s"][..], bucket_policy(10 << 20, 1 << 20)),
        (&["8Mbps"], Policy::bandwidth(Rate::per_second(MB))),
        (&["5/min", "token_bucket 5/min"], Policy::token_bucket(Rate::per_minute(5), 5)),
        (&["2.5/s"], Policy::token_bucket(Rate::new(5, secs(2)), 2)),
        (&["0.333/s"], Policy::token_bucket(Rate::new(333, secs(1_000)), 1)),
        (
            &["100/s,burst=50", "100/s burst 50", "Burst: 50; 100/s", "100/s, burst = 50,"],
            bucket_policy(100, 50),
        ),
        (
            &["100/s,leaky-bucket", "leaky_bucket 100/s", "100/s Leaky Bucket", "100/s,burst=0"],
            Policy::leaky_bucket(rate),
        ),
        (
            &["1MB/s burst=64KiB initial=1MB slack=0.05s"],
            bucket_policy(MB, 64 * KIB).initial(MB).slack(ms(50)),
        ),
        (&["100/s,slack=0"], bucket_policy(100, 100).slack(Duration::ZERO)),
        (&["unlimited", " Unlimited\n"], Policy::unlimited()),
        (&["blocked"], Policy::blocked()),
        (&["100/s,fixed-window", "fixed_window 100/s"], Policy::fixed_window(rate)),
        (&["100/s sliding window"], Policy::sliding_window(rate)),
        (&["100/s,sliding-log,initial=0"], Policy::sliding_log(rate).initial(0)),
        (&["100/s,segmented-window,segments=6"], Policy::segmented_window(rate, 6)),
    ] {
        for text in texts {
            assert_eq!(text.parse(), Ok(expected_policy.clone()), "{text}");
        }
    }
    for (text, expected_cause) in [
        ("5/s,brust=3", r#""brust" is not an option"#),
        ("5/s brust=3", r#""brust" is not an option"#),
        ("5/s,fast", "not a rate, an algorithm or an option"),
        ("5/s,burst=1,burst=2", "given twice"),
        ("5/s, 6/s", "given twice"),
        ("5/s,burst=1.5", "whole number"),
        ("5/s,burst=1,000", "comma"),
        ("5/s,burst=", "no value"),
        ("5/s,slack=10", "no unit"),
        ("5/s,leaky,burst=3", "only a token bucket"),
        ("burst=3", "rate is missing"),
        ("5/s,sliding", "not a rate, an algorithm or an option"),
        ("5/s,sliding-log,fixed-window", "given twice"),
        ("5/s,sliding-log,slack=1s", "no slack"),
        ("2.5/s,fixed-window", "whole number"),
        ("5/s,segmented-window", "require each other"),
        ("5/s,segments=5", "require each other"),
        ("5/s,segmented-window,segments=0", "from 1 to 1024"),
        ("5/s,segmented-window,segments=4294967297", "from 1 to 1024"),
        ("unlimited,burst=3", "no rate or option"),
    ] {
        let message = text.parse::<Policy>().unwrap_err().to_string();
        assert!(message.contains(expected_cause), "{message}");
    }
}

#[test]
fn display_uses_canonical_notation() {
    for text in [
        "10MiB/s",
        "1.5MiB/s",
        "250kB/s",
        "5/min",
        "5/10s",
        "1/2days",
        "500/s,burst=50",
        "100/s,leaky-bucket",
        "1MB/s,burst=64KiB,slack=50ms,initial=0B",
        "unlimited",
    ] {
        assert_eq!(text.parse::<Policy>().unwrap().to_string(), text);
    }
}

#[test]
fn random_rates_and_policies_round_trip_through_display() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut generate_amount = move || match rng.u8(..4) {
        0 => [0, 1, 1_000, 1_024, u64::MAX][rng.usize(..5)],
        1 => rng.u64(..5_000) << (10 * rng.u32(..5)),
        _ => rng.u64(..) >> rng.u32(..64),
    };
    for round in 0..20_000 {
        let mut generate_duration =
            || [Duration::from_nanos(generate_amount()), secs(generate_amount()), Duration::MAX][round % 3];
        let period = generate_duration().max(Duration::from_nanos(1));
        let slack = generate_duration();
        let rate = Rate::new(generate_amount(), period);
        assert_eq!(rate.to_string().parse(), Ok(rate));
        for policy in [
            Policy::token_bucket(rate, generate_amount()),
            Policy::bandwidth(rate),
            Policy::leaky_bucket(rate),
            Policy::unlimited(),
            Policy::blocked(),
            window_policies(rate)[round % 4].clone(),
        ] {
            for policy in [policy.clone().initial(generate_amount()).slack(slack), policy] {
                assert_eq!(policy.to_string().parse(), Ok(policy));
            }
        }
    }
}

#[test]
fn random_text_never_panics_and_round_trips_if_valid() {
    let fragments = [
        "1",
        "0",
        "99999999999",
        ".",
        "/",
        "s",
        " ",
        ",",
        "=",
        "M",
        "İ",
        "B",
        "bps",
        "per",
        "burst",
        "slack",
        "leaky",
        "é",
        "_",
    ];
    let mut rng = fastrand::Rng::with_seed(2);
    let mut parsed_count = 0;
    for _ in 0..200_000 {
        let text: String = (0..rng.usize(..8)).map(|_| fragments[rng.usize(..fragments.len())]).collect();
        if let Ok(policy) = text.parse::<Policy>() {
            assert_eq!(policy.to_string().parse(), Ok(policy), "{text}");
            parsed_count += 1;
        }
    }
    assert!(parsed_count > 100, "only {parsed_count} inputs parsed");
}

#[test]
fn rate_with_zero_period_panics() {
    assert!(catch_panic_message(|| Rate::new(1, Duration::ZERO)).contains("must be greater than zero"));
}

#[test]
fn api_abbreviations_and_compound_periods_parse() {
    for (text, equivalent_text) in [
        ("1000 TPM", "1000/min"),
        ("30k TPM", "30000/min"),
        ("1.5M tokens/day", "1500000/day"),
        ("10k req/s", "10000/s"),
        ("200 RPD", "200/day"),
        ("50tps", "50/s"),
        ("100/1h30m", "100/90min"),
        ("100 per 1 day 12 hours, sliding-log", "100/36h,sliding-log"),
        ("5/1m30.5s,slack=1ms500us", "5/90500ms,slack=1500us"),
    ] {
        assert_eq!(text.parse::<Policy>(), Ok(equivalent_text.parse().unwrap()), "{text}");
    }
    for (text, expected_cause) in [
        ("1/30m1h", "out of order"),
        ("1/1h60m", "out of order"),
        ("1/1h30", "no unit"),
        ("1/1h1M", "months"),
        ("1MB TPM", "not a known unit"),
    ] {
        let message = text.parse::<Policy>().unwrap_err().to_string();
        assert!(message.contains(expected_cause), "{message}");
    }
}

#[test]
fn bwlimit_parses_curl_rsync_rclone_and_pv_syntax() {
    for (equivalent_text, texts) in [
        ("512KiB/s", &["512k", "512K", " 512 k\r\n", "512K/s", "512Ki", "512KiB", "0.5m", "512 k / sec"][..]),
        ("1.5MiB/s", &["1.5M", "1.5m", "1536k"]),
        ("2GiB/s", &["2G", "2g"]),
        (
            "1MB/s",
            &[
                "1MB",
                "1000kB",
                "1000KB",
                "1MB/s",
                "8Mbit",
                "8Mbps",
                "8Mb/s",
                "1MBps",
                "1000000B",
                "1MB per second",
            ],
        ),
        ("1MiB/min", &["1M/min"]),
        ("1MiB/s,burst=64KiB,slack=1ms", &["1M,burst=64KiB,slack=1ms"]),
        ("unlimited", &["off", "OFF", "0", "0k", "0.0M", "0K/s", "unlimited"]),
        ("unlimited", &["0MB", "0B", "0 kB", "0.0GiB", "0Mbit", "0 bytes", "0mb", "0Mb"]),
        ("blocked", &["blocked"]),
    ] {
        for text in texts {
            assert_eq!(Policy::from_bwlimit(text), Ok(equivalent_text.parse().unwrap()), "{text}");
        }
    }
    for (text, expected_cause) in [
        ("500", "bytes to curl and KiB to rsync"),
        ("500/s", "bytes to curl and KiB to rsync"),
        ("0/s", "bytes to curl and KiB to rsync"),
        ("10Mb", "bytes to rsync and bits to others"),
        ("10mb/s", "bits or bytes"),
        ("10M:100k", "each direction"),
        ("off:10M", "each direction"),
        ("10M:off", "each direction"),
        ("1MB/s:2MB/s", "each direction"),
        ("0MB/s", "off for no limit, or blocked"),
        ("0Mbps", "off for no limit, or blocked"),
        ("0M/min", "off for no limit, or blocked"),
        ("0M,burst=64KiB", "off for no limit, or blocked"),
        ("0X", "not a known unit"),
        ("5 rps", "not a rate in bytes"),
        ("1,5M", "comma"),
        ("-1M", "negative"),
        ("10X", "not a known unit"),
        ("", "empty"),
        ("k", "not a rate"),
        ("99999999P", "too large"),
    ] {
        let message = Policy::from_bwlimit(text).unwrap_err().to_string();
        assert!(message.contains(expected_cause), "{message}");
    }
}

#[test]
fn bwlimit_pair_has_policy_for_each_direction() {
    for (text, upload_text, download_text) in [
        ("10M:100k", "10MiB/s", "100KiB/s"),
        ("\u{feff} 10M : 100k\r\n", "10MiB/s", "100KiB/s"),
        ("off:10M", "unlimited", "10MiB/s"),
        ("8Mbps:0", "1MB/s", "unlimited"),
        ("blocked:unlimited", "blocked", "unlimited"),
        ("10M", "10MiB/s", "10MiB/s"),
        ("1M,burst:2KiB", "1MiB/s,burst=2KiB", "1MiB/s,burst=2KiB"),
        ("leaky-bucket: 1M", "1MiB/s,leaky-bucket", "1MiB/s,leaky-bucket"),
        ("1M,burst:2KiB:3M", "1MiB/s,burst=2KiB", "3MiB/s"),
        ("1M,leaky-bucket:3M,slack=1ms", "1MiB/s,leaky-bucket", "3MiB/s,slack=1ms"),
        ("1GB/day:9GB/month,day:17", "1GB/day", "9GB/month,day=17"),
    ] {
        let expected_pair = (upload_text.parse().unwrap(), download_text.parse().unwrap());
        assert_eq!(Policy::from_bwlimit_pair(text), Ok(expected_pair), "{text}");
    }
    for (text, expected_cause) in [
        ("10M:", "one direction has no limit"),
        (":10M", "one direction has no limit"),
        ("1M:2M:3M", "write one limit"),
        ("10M:500", "bytes to curl and KiB to rsync"),
        (&"burst:".repeat(999_999), "over 256 bytes"),
    ] {
        let message = Policy::from_bwlimit_pair(text).unwrap_err().to_string();
        assert!(message.contains(expected_cause), "{message}");
    }
}

#[test]
fn parse_error_kind_classifies_cause() {
    for (text, expected_kind) in [
        ("", ParseErrorKind::Syntax),
        ("10 apples/s", ParseErrorKind::Syntax),
        ("10mb/s", ParseErrorKind::Ambiguous),
        ("1,5MB/s", ParseErrorKind::Ambiguous),
        ("10/0s", ParseErrorKind::OutOfRange),
        ("5/s,segmented-window,segments=0", ParseErrorKind::OutOfRange),
        ("5/s,burst=1,burst=2", ParseErrorKind::Conflict),
        ("5/s,sliding-log,slack=1s", ParseErrorKind::Conflict),
        (&"1".repeat(257), ParseErrorKind::TooLong),
    ] {
        let error = text.parse::<Policy>().unwrap_err();
        assert_eq!(error.kind(), expected_kind, "{error}");
        assert!(error.source().is_none(), "{error}");
    }
    for (text, expected_kind) in [
        ("Mo-08:00,1M", ParseErrorKind::Syntax),
        ("08:00,10mb/s", ParseErrorKind::Ambiguous),
        ("24:00,1M", ParseErrorKind::OutOfRange),
        ("08:00,1M 08:00,2M", ParseErrorKind::Conflict),
        (&"08:00,1M ".repeat(9_999), ParseErrorKind::TooLong),
    ] {
        let error = text.parse::<Timetable>().unwrap_err();
        assert_eq!(error.kind(), expected_kind, "{error}");
    }
}

#[test]
fn unknown_time_zone_error_has_source_and_self_contained_message() {
    for error in [
        "5/day,zone=Mars/Olympus".parse::<Policy>().unwrap_err(),
        "08:00,1M zone=Mars/Olympus".parse::<Timetable>().unwrap_err(),
        Policy::calendar(5, Period::Day, "Mars/Olympus").unwrap_err(),
    ] {
        assert_eq!(error.kind(), ParseErrorKind::UnknownTimeZone);
        assert!(error.to_string().contains(r#""Mars/Olympus" is not a time zone"#), "{error}");
        let cloned_error = error.clone();
        assert!(cloned_error.source().is_some());
        assert_eq!(cloned_error, error);
    }
}

#[test]
fn client_key_parse_error_omits_input() {
    let error = "hunter2".parse::<ClientKey>().unwrap_err();
    assert_eq!(error.kind(), ParseErrorKind::Syntax);
    assert!(error.source().is_none());
    assert!(!format!("{error} {error:?}").contains("hunter2"));
}

#[test]
fn parse_error_implements_clone_eq_and_auto_traits() {
    fn assert_traits<T: Error + Clone + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    assert_traits::<ParseError>();
}
