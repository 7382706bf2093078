//! Parsing, applying and watching configuration documents.

use std::error::Error;
use std::io;
use std::net::IpAddr;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::Utf8Error;

use futures_util::stream;
use tokio::time::{sleep, timeout};
use tokio_shaper::config::{self, ConfigError, ConfigErrorKind, Document, Limits};
use tokio_shaper::{ClientKey, InitialBalanceError, Keyed, Policy, Rate, Share};

use test_support::paused::*;

/// A document in format version 1, which every later release must accept.
const VERSION_1_TOML: &str = r#"
[limiters.link]
policy = "100MiB/s"

[limiters.backup]
parent = "link"
policy = "50MiB/s"
guaranteed = "5MiB/s"
weight = 2
priority = -1

[keyed.client]
policy = "5/min"
max_keys = 1000
overrides = { "203.0.113.7" = "100/min", "2001:DB8::1" = "7/min", "premium" = "9/min" }
"#;

fn parse_toml(text: &str) -> Document {
    Document::from_toml(text).unwrap()
}

fn parse_address_key(text: &str) -> ClientKey {
    text.parse::<IpAddr>().unwrap().into()
}

#[tokio::test(start_paused = true)]
async fn document_builds_limiter_tree_and_overrides() {
    let limits = Limits::new(&parse_toml(VERSION_1_TOML)).unwrap();
    let backup = limits.limiter("backup").unwrap();
    let clients = limits.keyed("client").unwrap();
    assert_eq!(
        backup.share(),
        Some(Share::default().weight(2).priority(-1).guaranteed(Rate::per_second(5 << 20)))
    );
    backup.try_acquire(7).unwrap();
    assert_eq!(limits.limiter("link").unwrap().stats().granted, 7);
    let keys = [
        parse_address_key("::ffff:203.0.113.7"),
        parse_address_key("2001:db8::ffff"),
        ClientKey::of("premium"),
        parse_address_key("192.0.2.1"),
    ];
    assert_eq!(keys.map(|key| clients.available(&key)), [100, 7, 9, 5]);
    assert!(limits.limiter("client").unwrap_err().to_string().contains("limiters.client"));
}

#[test]
fn ipv4_override_takes_precedence_over_translated_addresses() {
    let overrides = "{ '192.0.2.1' = '7/h', '64:ff9b::192.0.2.1' = '8/h', '2002:c000:201::' = '9/h', '2002:c000:202::' = '3/h' }";
    let limits =
        Limits::new(&parse_toml(&format!("[keyed.k]\npolicy = '1/h'\noverrides = {overrides}"))).unwrap();
    assert_eq!(
        ["192.0.2.1", "192.0.2.2"]
            .map(|address| limits.keyed("k").unwrap().available(&parse_address_key(address))),
        [7, 3]
    );
}

#[test]
fn equivalent_formats_and_encodings_parse_to_equal_documents() {
    let expected_document = parse_toml(VERSION_1_TOML);
    assert_eq!(parse_toml(&format!("\u{feff}{}", VERSION_1_TOML.replace('\n', "\r\n"))), expected_document);
    assert_eq!(
        parse_toml(&VERSION_1_TOML.replace("100MiB/s", " 102400 KiB / sec").replace("5/min", "5 per Minute")),
        expected_document
    );
    let json = serde_json::to_string(&expected_document).unwrap();
    assert!(json.contains(r#""policy":"100MiB/s""#));
    assert_eq!(serde_json::from_str::<Document>(&json).unwrap(), expected_document);
    assert_eq!(
        serde_norway::from_str::<Document>(&serde_norway::to_string(&expected_document).unwrap()).unwrap(),
        expected_document
    );
    assert_eq!(
        serde_norway::from_str::<Document>("limiters:\n  a:\n    policy: 5/s\n").unwrap(),
        parse_toml("limiters.a.policy = '5/s'")
    );
}

#[test]
fn invalid_document_error_has_location_and_cause() {
    let initial_balance_error = Keyed::<u8>::builder(bucket_policy(1, 1).initial(0)).build().unwrap_err();
    let deep_tree: String = (0..40)
        .map(|index| format!("limiters.l{index} = {{ policy = '1/s', parent = 'l{}' }}\n", index + 1))
        .collect();
    for (text, expected) in [
        (
            VERSION_1_TOML.replace("weight", "wieght"),
            "line 9, column 1: unknown field, expected one of `policy`, `parent`, `weight`",
        ),
        (
            VERSION_1_TOML.replace("50MiB", "50mb"),
            "line 7, column 10: cannot parse \"...\": \"...\" could mean bits or bytes",
        ),
        (VERSION_1_TOML.replace("weight = 2", "weight = 0"), "line 9, column 10"),
        (
            VERSION_1_TOML.replace("= \"link\"", "= \"lnik\""),
            "limiters.backup.parent: there is no limiter named \"lnik\"",
        ),
        (VERSION_1_TOML.replace("[limiters.link]", "[limiters.link]\nparent = 'backup'"), "cycle"),
        (VERSION_1_TOML.replace("parent = \"link\"", ""), "limiters.backup.parent: the field is missing"),
        (
            VERSION_1_TOML.replace("\"5/min", "\"5/min,initial=1"),
            &format!("keyed.client.policy: {initial_balance_error}"),
        ),
        (VERSION_1_TOML.replace("premium", "2001:db8::2"), "the same client as another"),
        (VERSION_1_TOML.replace("premium", "10.0.0.0/8"), "not one client"),
        (format!("version = 2\n{VERSION_1_TOML}"), "only version 1, got 2"),
        ("# nothing\n".into(), "it is empty"),
        (deep_tree + "limiters.l40.policy = '1/s'", "32 levels"),
        ("#".repeat(5 << 20), "4 MiB"),
        (format!("a = {}", "[".repeat(100_000)), "line 1"),
    ] {
        let message = Document::from_toml(&text).unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains("premium"), "{message}");
    }
}

#[tokio::test(start_paused = true)]
async fn apply_is_atomic_and_preserves_balances_and_handles() {
    let build_document = |policy_a: &str, other_entries: &str| {
        parse_toml(&format!("limiters.a.policy = '{policy_a}'\n{other_entries}"))
    };
    let limits = Limits::new(&build_document(
        "1/s,burst=10",
        "limiters.b.policy = '3/s'\nkeyed.k = { policy = '5/h', overrides.x = '9/h' }",
    ))
    .unwrap();
    let limiter_a = limits.limiter("a").unwrap();
    let limiter_b = limits.limiter("b").unwrap();
    let keyed = limits.keyed("k").unwrap();
    limiter_a.try_acquire(10).unwrap();
    keyed.try_acquire(&ClientKey::of("y"), 2).unwrap();
    let waiter = spawn_waiter(&limiter_a, 10).await;
    sleep(secs(1)).await;

    let parent_change_error =
        limits.apply(&build_document("100/s", "limiters.b = { policy = '9/s', parent = 'a' }")).unwrap_err();
    assert!(parent_change_error.to_string().starts_with("limiters.b.parent"));
    assert_eq!(
        (limiter_a.policy(), limiter_b.policy(), limits.stats().error),
        (bucket_policy(1, 10), bucket_policy(3, 3), Some(parent_change_error))
    );

    limits.apply(&build_document("100/s,burst=10", "keyed.k.policy = '6/h'")).unwrap();
    assert_eq!((waiter.await.unwrap(), limiter_b.policy()), (ms(1_090), bucket_policy(3, 3)));
    assert_eq!(["x", "y", "z"].map(|key| keyed.available(&ClientKey::of(key))), [6, 3, 6]);
    assert!(limits.limiter("b").is_err());

    let source = [
        Err(ConfigError::new("etcd", "connection refused")),
        Ok(build_document("blocked", "limiters.b.policy = 'unlimited'")),
    ];
    limits.clone().follow(stream::iter(source)).await;
    let stats = limits.stats();
    assert_eq!(
        (limiter_b.policy(), stats.applied, stats.failed, stats.error),
        (Policy::unlimited(), 3, 2, None)
    );
}

#[tokio::test]
async fn watch_reports_empty_or_missing_file_and_ignores_sibling_files() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.toml");
    std::fs::write(&path, VERSION_1_TOML).unwrap();
    let mut changes = config::watch(&path).unwrap();
    assert_eq!(changes.recv().await, Ok(parse_toml(VERSION_1_TOML)));
    std::fs::write(directory.path().join("log"), "noise").unwrap();
    assert!(timeout(ms(800), changes.recv()).await.is_err());

    let started_at = std::time::Instant::now();
    std::fs::write(&path, "").unwrap();
    assert!(
        changes.recv().await.unwrap_err().to_string().contains("it is empty")
            && started_at.elapsed() >= ms(200)
    );
    std::fs::remove_file(&path).unwrap();
    assert!(changes.recv().await.unwrap_err().to_string().contains("limits.toml"));
    std::fs::write(&path, VERSION_1_TOML).unwrap();
    assert_eq!(changes.recv().await, Ok(parse_toml(VERSION_1_TOML)));
    assert!(config::watch(directory.path().join("no/such.toml")).is_err());
}

#[tokio::test]
async fn watch_loads_file_with_unchanged_mtime_or_frequent_rewrites() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.toml");
    let temp_path = directory.path().join("new");
    let format_toml = |rate: u32| format!("limiters.a.policy = '{rate}/s'");
    std::fs::write(&path, format_toml(1_000)).unwrap();
    let mut changes = config::watch(&path).unwrap();
    changes.recv().await.unwrap();

    let modified = path.metadata().unwrap().modified().unwrap();
    std::fs::write(&path, format_toml(1_001)).unwrap();
    std::fs::File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    assert_eq!(timeout(secs(10), changes.recv()).await, Ok(Ok(parse_toml(&format_toml(1_001)))));

    for (first_rate, uses_rename) in [(2_000, true), (3_000, false)] {
        let edits = async {
            for rate in first_rate..first_rate + 60 {
                std::fs::write(if uses_rename { &temp_path } else { &path }, format_toml(rate)).unwrap();
                _ = std::fs::rename(&temp_path, &path);
                sleep(ms(150)).await;
            }
        };
        let is_edited_document = |document| {
            (first_rate..first_rate + 60).any(|rate| document == Ok(parse_toml(&format_toml(rate))))
        };
        let load = async { while !is_edited_document(changes.recv().await) {} };
        tokio::select! { () = edits => panic!("no edited document was loaded during 60 edits"), () = load => {} }
    }
}

#[test]
fn precheck_rejects_excessive_depth_or_key_count() {
    let generate_lines =
        |line_count, format_line: fn(u32) -> String| (0..line_count).map(format_line).collect::<String>();
    let dotted_path = "a.".repeat(78);
    for (text, expected) in [
        (format!("a = {}1{}", format!("{{{dotted_path}a=").repeat(79), "}".repeat(79)), "nested too deeply"),
        (generate_lines(25_000, |index| format!("k{index}.{}a=1\n", "a.".repeat(75))), "nested too deeply"),
        (VERSION_1_TOML.replace("\"203.0.113.7\"", "203.0.113.7"), "that has dots in quotes"),
        (generate_lines(250_000, |index| format!("k{index}.a.a=1\n")), "line 17, column 1: unknown fields"),
        (
            generate_lines(180_000, |index| format!("limiters.k{index}.a=1\n")),
            "line 101001, column 10: too many entries",
        ),
        ("[[a]]\n".repeat(600_000), "not a document of limits"),
        (format!("a = [{}]", "{},".repeat(1_000_000)), "not a document of limits"),
        (".".repeat(4_000_000), "not a document of limits"),
    ] {
        let message = Document::from_toml(&text).unwrap_err().to_string();
        assert!(message.contains(expected), "{message}");
    }
    let max_limiters_toml =
        generate_lines(100_000, |index| format!("[limiters.'{index:x}']\npolicy='1/s'\n"));
    let overrides = generate_lines(100_000, |index| format!("{index}='1/s',"));
    let max_overrides_toml = format!(
        "keyed = {{ a = {{ policy = '1/s', overrides = {{ {} }} }} }}",
        overrides.trim_end_matches(',')
    );
    assert_eq!(
        [max_limiters_toml, max_overrides_toml].map(|text| Document::from_toml(&text).err()),
        [None, None]
    );
}

#[test]
fn document_error_kind_classifies_cause() {
    for (text, expected_kind) in [
        ("limiters.a.policy =", ConfigErrorKind::Syntax),
        ("limiters.a.policy = '10mb/s'", ConfigErrorKind::Syntax),
        ("", ConfigErrorKind::Invalid),
        ("limiters.a = { policy = '1/s', parent = 'a' }", ConfigErrorKind::Invalid),
        ("a.b.c.d.e = 1", ConfigErrorKind::TooLarge),
        (&"#".repeat(5 << 20), ConfigErrorKind::TooLarge),
    ] {
        let error = Document::from_toml(text).unwrap_err();
        assert_eq!(error.kind(), expected_kind, "{error}");
    }
    assert_eq!(ConfigError::new("etcd", "connection refused").kind(), ConfigErrorKind::Other);

    let error = Document::from_toml("keyed.k.policy = '1/s,initial=0'").unwrap_err();
    assert_eq!(error.kind(), ConfigErrorKind::Invalid);
    assert!(error.source().unwrap().is::<InitialBalanceError>());
}

#[test]
fn limits_errors_report_missing_name_and_immutable_field() {
    let limits = Limits::new(&parse_toml("keyed.k.policy = '1/s'")).unwrap();
    assert_eq!(limits.limiter("k").unwrap_err().kind(), ConfigErrorKind::NotFound);
    assert_eq!(limits.keyed("other").unwrap_err().kind(), ConfigErrorKind::NotFound);

    let error = limits.apply(&parse_toml("keyed.k = { policy = '1/s', max_keys = 9 }")).unwrap_err();
    assert_eq!(error.kind(), ConfigErrorKind::ImmutableField);
    assert!(error.to_string().contains("`max_keys` cannot change on reload, from unset to 9"), "{error}");
}

#[tokio::test]
async fn file_errors_have_underlying_error_as_source() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits.toml");
    for error in [
        Document::read(&path).unwrap_err(),
        config::watch(&path).unwrap().recv().await.unwrap_err(),
        config::watch(path.join("child.toml")).unwrap_err(),
    ] {
        assert_eq!(error.kind(), ConfigErrorKind::Io);
        let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
        assert_eq!(source.kind(), io::ErrorKind::NotFound);
        assert!(error.to_string().contains(&source.to_string()), "{error}");
        assert_eq!(error.clone(), error);
    }

    std::fs::write(&path, b"\xff").unwrap();
    let error = Document::read(&path).unwrap_err();
    assert_eq!(error.kind(), ConfigErrorKind::Syntax);
    assert!(error.source().unwrap().is::<Utf8Error>());
}

#[test]
fn document_error_and_source_omit_override_keys() {
    for fields in [
        "hunter2 = '9/s'",
        "overrides = { hunter2 = '10mb/s' }",
        "overrides = { hunter2 = '9/s,initial=0' }",
        "overrides = { hunter2 = '9/s', ' hunter2' = '8/s' }",
        "overrides = { hunter2 = '9/s', hunter2 = '8/s' }",
        "overrides = { hunter2 = '9/s'",
        "overrides = 'hunter2=100/min'",
        "overrides = 'a\", expected hunter2'",
        "overrides = hunter2",
        "overrides = 20022002",
        "overrides = ['hunter2']",
        "overrides = { '100/min' = 'hunter2' }",
        "overrides = { '100/min' = 20022002 }",
        "overrides = { a = '5/s,zone=hunter2' }",
        "overrides = { a = '5 \"hunter2/s' }",
        "overrides.hunter2.policy = '9/s'",
        "overrides = { '192.0.2.1/hunter2' = '9/s' }",
        "overrides = { '2002:1::1' = '9/s,initial=0' }",
        "overrides = { '2001:2002::1' = '9/s', '2001:2002::2' = '8/s' }",
        "max_keys = 'hunter2'",
        "[keyed.other]\npolicy = '5/s, hunter2=100/min'",
        "[keyed]\nother = 'hunter2'",
    ] {
        let error = Document::from_toml(&format!("[keyed.k]\npolicy = '1/s'\n{fields}")).unwrap_err();
        assert!(error.to_string().starts_with("line "), "{error}");
        assert_omits_keys(&error);
    }
}

#[test]
fn json_and_yaml_errors_omit_override_keys() {
    for fields in [
        r#""hunter2": "9/s""#,
        r#""overrides": "hunter2=100/min""#,
        r#""overrides": {"hunter2": "10mb/s"}"#,
        r#""overrides": {"hunter2": ["9/s"]}"#,
        r#""overrides": {"a: hunter2": "10mb/s"}"#,
        r#""overrides": {"100/min": "hunter2"}"#,
    ] {
        let text = format!(r#"{{"keyed": {{"k": {{"policy": "1/s", {fields}}}}}}}"#);
        let json_error = serde_json::from_str::<Document>(&text).unwrap_err();
        let yaml_error = serde_norway::from_str::<Document>(&text).unwrap_err();
        for error in [&json_error as &dyn Error, &yaml_error] {
            assert!(error.to_string().contains("at line 1 column"), "{error}");
            assert_omits_keys(error);
        }
    }
}

/// Asserts that neither `error` nor any of its sources contains `hunter2` or `2002`.
#[track_caller]
fn assert_omits_keys(error: &dyn Error) {
    for cause in std::iter::successors(Some(error), |&cause| cause.source()) {
        let text = format!("{cause} {cause:?}");
        assert!(!text.contains("hunter2") && !text.contains("2002"), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn override_that_is_removed_and_added_again_retains_usage() {
    let key = ClientKey::of("premium");
    for (default_policy, interim_tokens) in [
        ("5/min", 3),
        ("5/min,sliding-log", 0),
        ("500/day,fixed-window", 0),
        ("unlimited", 3),
        ("blocked", 0),
    ] {
        for key_policy in ["100000/30days", "100000/day,sliding-log", "100000/day,calendar"] {
            set_wall_clock("2027-01-04T12:00Z");
            let partial_text = format!("[keyed.k]\npolicy = '{default_policy}'\n");
            let complete = parse_toml(&format!("{partial_text}overrides.premium = '{key_policy}'"));
            let limits = Limits::new(&complete).unwrap();
            let keyed = limits.keyed("k").unwrap();
            keyed.try_acquire(&key, 99_990).unwrap();
            for _ in 0..2 {
                limits.apply(&parse_toml(&partial_text)).unwrap();
            }
            assert_eq!(keyed.key_policy(&key), keyed.policy());
            keyed.charge(&key, interim_tokens);
            sleep(ms(600)).await;
            limits.apply(&complete).unwrap();
            assert_eq!(keyed.available(&key), 10 - interim_tokens, "{key_policy} and {default_policy}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn entry_that_is_removed_and_added_again_retains_usage() {
    let key = ClientKey::of("ada");
    let partial_text = "limiters.first.policy = '1/s'\n";
    let complete_text = format!("{partial_text}limiters.a.policy = '9/day'\nkeyed.k.policy = '9/day'\n");
    let limits = Limits::new(&parse_toml(&complete_text)).unwrap();
    limits.limiter("a").unwrap().try_acquire(7).unwrap();
    limits.keyed("k").unwrap().try_acquire(&key, 7).unwrap();
    limits.apply(&parse_toml(partial_text)).unwrap();
    limits.apply(&parse_toml(&complete_text)).unwrap();
    assert_eq!(
        [limits.limiter("a").unwrap().available(), limits.keyed("k").unwrap().available(&key)],
        [2, 2]
    );

    // A removed keyed limit that has no handle may return with another `max_keys`, as a new limit.
    limits.apply(&parse_toml(partial_text)).unwrap();
    limits.apply(&parse_toml(&format!("{complete_text}keyed.k.max_keys = 99"))).unwrap();
    assert_eq!(limits.keyed("k").unwrap().available(&key), 9);
}

#[tokio::test(start_paused = true)]
async fn watch_skips_partial_document_of_stalled_writer() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, VERSION_1_TOML).unwrap();
    let mut changes = config::watch(file.path()).unwrap();
    changes.recv().await.unwrap();
    for (weight, stalled_at) in [(3, "overrides"), (4, "[keyed")] {
        let text = VERSION_1_TOML.replace("weight = 2", &format!("weight = {weight}"));
        std::fs::write(&file, &text[..text.find(stalled_at).unwrap()]).unwrap();
        sleep(ms(1_500)).await;
        std::fs::write(&file, &text).unwrap();
        assert_eq!(changes.recv().await, Ok(parse_toml(&text)));
    }

    // A removal that lasts is loaded.
    let text = &VERSION_1_TOML[..VERSION_1_TOML.find("overrides").unwrap()];
    std::fs::write(&file, text).unwrap();
    assert_eq!(timeout(secs(3), changes.recv()).await, Ok(Ok(parse_toml(text))));
}

#[test]
fn config_error_implements_clone_eq_and_auto_traits() {
    fn assert_traits<T: Error + Clone + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    assert_traits::<ConfigError>();
}

#[tokio::test(start_paused = true)]
async fn zero_size_in_version_1_timetable_blocks_traffic() {
    for (limit, is_blocked) in [("0MB", true), ("0B", true), ("0 KiB", true), ("0M", false), ("0", false)] {
        let text = format!("limiters.link = {{ policy = '1MB/s', timetable = '00:00,{limit} zone=UTC' }}");
        let limiter = Limits::new(&Document::from_toml(&text).unwrap()).unwrap().limiter("link").unwrap();
        assert_eq!(timeout(secs(60), limiter.acquire(1_000)).await.is_err(), is_blocked, "{limit}");
    }
}
