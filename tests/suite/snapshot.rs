//! Saving and restoring limiter state.

use std::error::Error;
use std::io;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::Path;

use tokio::time::sleep;
use tokio_shaper::{Keyed, Limiter, ParseError, Policy, Rate, Snapshot, SnapshotError, SnapshotErrorKind};

use test_support::paused::*;

fn round_trip_text(snapshot: Snapshot) -> Snapshot {
    snapshot.to_string().parse().unwrap()
}

fn list_policies() -> Vec<Policy> {
    algorithm_policies(Rate::new(20, secs(47)))
        .into_iter()
        .chain(["20/min,calendar".parse().unwrap(), Policy::unlimited(), Policy::blocked()])
        .collect()
}

/// Index 0 runs continuously. At random steps, index 1 is replaced by a new instance restored from a snapshot.
#[tokio::test(start_paused = true)]
async fn restored_limiter_matches_continuously_running_limiter() {
    for (seed, policy) in seed_range(400).zip(list_policies().into_iter().cycle()) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let build_keyed =
            |policy: &Policy| Keyed::<u8>::builder(policy.clone()).max_keys(99).build().unwrap();
        let mut limiters = [(); 2].map(|()| Limiter::new(policy.clone().initial(33)));
        let mut keyed_limits = [build_keyed(&policy), build_keyed(&policy)];
        for step in 0..60 {
            let tokens = rng.u64(1..9);
            let key = rng.u8(..2);
            let duration = ms(rng.u64(..99_000) >> rng.u8(..9));
            match rng.u8(..16) {
                0 => {
                    assert_eq!(
                        limiters[0].charge(tokens * 9),
                        limiters[1].charge(tokens * 9),
                        "seed {seed}, step {step}"
                    );
                    assert_eq!(
                        keyed_limits[0].charge(&key, tokens * 9),
                        keyed_limits[1].charge(&key, tokens * 9),
                        "seed {seed}, step {step}"
                    );
                }
                1 => {
                    for (limiter, keyed) in limiters.iter().zip(&keyed_limits) {
                        limiter.pause_for(duration);
                        keyed.pause_for(&key, duration);
                    }
                }
                2..6 => {
                    let limiter_snapshot = round_trip_text(limiters[1].snapshot());
                    let keyed_snapshot = round_trip_text(keyed_limits[1].snapshot());
                    sleep(duration).await;
                    limiters[1] = Limiter::new(policy.clone());
                    keyed_limits[1] = build_keyed(&policy);
                    limiters[1].restore(&limiter_snapshot).unwrap();
                    keyed_limits[1].restore(&keyed_snapshot).unwrap();
                }
                6..9 => sleep(duration).await,
                _ => {}
            }
            assert_eq!(
                limiters[0].try_acquire(tokens),
                limiters[1].try_acquire(tokens),
                "seed {seed}, step {step}"
            );
            assert_eq!(
                keyed_limits[0].try_acquire(&key, tokens),
                keyed_limits[1].try_acquire(&key, tokens),
                "seed {seed}, step {step}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn restore_under_different_policy_matches_set_policy() {
    for (old_policy, new_policy) in list_policies().into_iter().flat_map(|old_policy| {
        list_policies().into_iter().map(move |new_policy| (old_policy.clone(), new_policy))
    }) {
        let running = Limiter::new(old_policy.clone());
        sleep(secs(30)).await;
        count_grants(&running, 13);
        let snapshot = round_trip_text(running.snapshot());
        // One window replaces another at the time of the snapshot.
        let is_window = |policy: &Policy| {
            ["window", "log", "calendar"].iter().any(|name| policy.to_string().contains(name))
        };
        if is_window(&old_policy) && is_window(&new_policy) {
            running.set_policy(new_policy.clone());
        }
        sleep(secs(5)).await;
        let restored = Limiter::new(new_policy.clone());
        restored.restore(&snapshot).unwrap();
        running.set_policy(new_policy.clone());
        for _ in 0..9 {
            assert_eq!(running.available(), restored.available(), "{old_policy} to {new_policy}");
            sleep(secs(7)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn restored_usage_counts_in_window_that_contains_snapshot_time() {
    const BERLIN: &str = "96/day,zone=Europe/Berlin";
    const LOS_ANGELES: &str = "96/day,zone=America/Los_Angeles";
    for (old_policy, saved_at, new_policy, restored_at, expected_balance) in [
        (BERLIN, "09-01T01:32", LOS_ANGELES, "09-01T07:43", 96),
        (BERLIN, "09-01T01:32", LOS_ANGELES, "09-01T06:59", 0),
        (BERLIN, "09-01T21:00", LOS_ANGELES, "09-01T23:00", 0),
        (BERLIN, "09-01T01:32", "100/month", "09-20T00:00", 4),
        (BERLIN, "09-01T01:32", "96/6h,sliding-log", "09-01T07:43", 96),
        ("96/day,sliding-log", "09-01T23:00", "96/day,calendar", "09-02T00:00", 96),
        ("96/day,fixed-window", "09-01T01:32", "96/h,sliding-log", "09-01T07:43", 96),
        ("96/month", "09-16T12:00", "96/month,day=17", "09-17T00:00", 96),
        ("96/month,day=17", "09-20T12:00", "96/month,day=17", "10-16T23:59", 0),
        ("96/month,day=17", "09-20T12:00", "96/month,day=17", "10-17T00:00", 96),
        // The clock has been set back.
        (BERLIN, "09-01T07:43", LOS_ANGELES, "09-01T01:32", 0),
        (BERLIN, "09-01T07:43", BERLIN, "08-30T01:32", 0),
    ] {
        set_wall_clock(&format!("2027-{saved_at}Z"));
        let limiter = parse_limiter(old_policy);
        let keyed = Keyed::<u8>::new(limiter.policy());
        limiter.try_acquire(96).unwrap();
        (0..2).for_each(|key| keyed.try_acquire(&key, 96).unwrap());
        let [limiter_snapshot, keyed_snapshot] = [limiter.snapshot(), keyed.snapshot()].map(round_trip_text);

        set_wall_clock(&format!("2027-{restored_at}Z"));
        let limiter = parse_limiter(new_policy);
        let keyed = Keyed::<u8>::new(limiter.policy());
        let key_handle = keyed.limiter(&1);
        limiter.restore(&limiter_snapshot).unwrap();
        keyed.restore(&keyed_snapshot).unwrap();
        assert_eq!(
            [limiter.available(), keyed.available(&0), key_handle.available()],
            [expected_balance; 3],
            "{old_policy} at {saved_at} to {new_policy} at {restored_at}"
        );
    }
}

/// Returns the balance of a limiter on `policy` after it is restored from the file at `path`.
fn load_balance(path: &Path, policy: &str) -> u64 {
    let limiter = parse_limiter(policy);
    limiter.restore(&Snapshot::load(path).unwrap().unwrap()).unwrap();
    limiter.available()
}

#[test]
fn concurrent_saves_lose_no_usage() {
    const POLICY: &str = "100/day,sliding-log";
    for _ in 0..5 {
        let directory = tempfile::tempdir().unwrap();
        let [limiter_path, keyed_path] = ["limiter", "keyed"].map(|name| directory.path().join(name));
        let limiter = parse_limiter(POLICY);
        let [keyed, restored_keyed] = [(); 2].map(|()| Keyed::<u8>::new(limiter.policy()));
        let barrier = std::sync::Barrier::new(16);
        let acquire_and_save = |key| {
            barrier.wait();
            limiter.try_acquire(1).unwrap();
            limiter.snapshot().save(&limiter_path).unwrap();
            keyed.try_acquire(&key, 1).unwrap();
            keyed.snapshot().save(&keyed_path).unwrap();
        };
        std::thread::scope(|scope| (0..16).for_each(|key| _ = scope.spawn(move || acquire_and_save(key))));
        restored_keyed.restore(&Snapshot::load(&keyed_path).unwrap().unwrap()).unwrap();
        assert_eq!((load_balance(&limiter_path, POLICY), restored_keyed.len()), (84, 16));
    }
}

#[tokio::test(start_paused = true)]
async fn newer_snapshot_stays_in_file_for_any_save_order_and_clock_change() {
    const POLICY: &str = "100/day,sliding-log";
    for later_time in ["2027-01-04T12:00Z", "2027-01-04T13:00Z", "2027-01-04T11:00Z"] {
        for save_order in [[0, 1], [1, 0]] {
            let file = tempfile::NamedTempFile::new().unwrap();
            let limiter = parse_limiter(POLICY);
            let snapshots = ["2027-01-04T12:00Z", later_time].map(|time| {
                set_wall_clock(time);
                limiter.try_acquire(1).unwrap();
                round_trip_text(limiter.snapshot())
            });
            save_order.into_iter().for_each(|index| snapshots[index].save(file.path()).unwrap());
            assert_eq!(load_balance(file.path(), POLICY), 98, "{later_time}, {save_order:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn snapshot_of_another_process_is_retained_only_if_later_and_not_in_future() {
    // Another process took this snapshot at 13:15.
    let other_text = std::fs::read_to_string("tests/fixtures/snapshot-1/limiter.txt").unwrap();
    for (taken_at, saved_at, is_retained) in
        [("13:10", "13:20", true), ("13:16", "13:20", false), ("13:10", "13:10", false)]
    {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, &other_text).unwrap();
        set_wall_clock(&format!("2027-01-04T{taken_at}Z"));
        let snapshot = parse_limiter("1/s").snapshot();
        set_wall_clock(&format!("2027-01-04T{saved_at}Z"));
        snapshot.save(&file).unwrap();
        assert_eq!(std::fs::read_to_string(&file).unwrap() == other_text, is_retained, "{taken_at}");
    }
}

#[test]
fn edited_or_reencoded_snapshot_is_reported_as_changed() {
    let text = parse_limiter("5/min").snapshot().to_string();
    let file = tempfile::NamedTempFile::new().unwrap();
    let edited_texts = [
        text.replace('\n', " \n"),
        text.replacen('\n', "\t\n", 1),
        text.replace("Limiter", "Limiter "),
        text.replace('\n', "\n  "),
        text.replace('\n', "\n\n"),
        text.replace('\n', "\r"),
        text.replace(' ', "\u{a0}"),
        text.to_uppercase(),
        format!("# quota\n{text}"),
        format!("{text}# quota\n"),
        format!("{text:?}"),
    ];
    let utf16_bytes = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let invalid_bytes = [text.as_bytes(), b"\xff"].concat();
    for bytes in edited_texts.map(String::into_bytes).into_iter().chain([utf16_bytes, invalid_bytes]) {
        std::fs::write(&file, bytes).unwrap();
        let error = Snapshot::load(&file).unwrap_err();
        assert_eq!(error.kind(), SnapshotErrorKind::Corrupt, "{error}");
        assert!(error.to_string().contains("was changed"), "{error}");
    }
}

#[test]
fn file_above_size_limit_is_rejected_without_being_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let snapshot = parse_limiter("1/s").snapshot();
    std::fs::write(&file, snapshot.to_string()).unwrap();
    // The file is sparse.
    file.as_file().set_len((2 << 30) + 1).unwrap();
    for error in [Snapshot::load(&file).unwrap_err(), snapshot.save(&file).unwrap_err()] {
        assert_eq!(error.kind(), SnapshotErrorKind::TooLarge);
        assert!(error.to_string().contains("at most 2 GiB, got 2147483649 bytes"), "{error}");
    }
}

#[test]
fn record_with_more_numbers_than_any_window_is_rejected() {
    let build_log = |entry_count| {
        let entries = " 0 0".repeat(entry_count);
        build_snapshot_text(&format!("policy 5/s,sliding-log\ndate 0\nstate key 0 0 0{entries}"))
    };
    assert!(build_log(1_024).parse::<Snapshot>().is_ok());
    assert_eq!(build_log(9_999).parse::<Snapshot>().unwrap_err().kind(), SnapshotErrorKind::InvalidRecord);
}

#[tokio::test(start_paused = true)]
async fn restore_accrues_nothing_after_clock_rollback_and_wakes_waiters() {
    set_wall_clock("2027-01-04T12:00Z");
    let exhausted = parse_limiter("24/day,initial=0");
    let restored = parse_limiter("24/day");
    let exhausted_snapshot = exhausted.snapshot();
    let full_snapshot = restored.snapshot();
    set_wall_clock("2020-01-01T00:00Z");
    restored.restore(&exhausted_snapshot).unwrap();
    assert_eq!(restored.try_acquire(1).unwrap_err().retry_after(), Some(secs(3_600)));
    let waiter = spawn_waiter(&restored, 5).await;
    restored.restore(&full_snapshot).unwrap();
    assert_eq!(waiter.await.unwrap(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn restore_preserves_escaped_keys_and_rejects_mismatched_types() {
    let names = ["", " ", "a b\r\nend 0", "100%41", "Zoë\u{2028}", "premium"];
    let build_keyed = || {
        let keyed = Keyed::<String>::builder("10/day".parse().unwrap())
            .parent(parse_limiter("unlimited"))
            .build()
            .unwrap();
        keyed.set_key_policy("premium", "99/day".parse().unwrap()).unwrap();
        keyed
    };
    let original = build_keyed();
    let restored = build_keyed();
    for (tokens, name) in (1..).zip(names) {
        original.try_acquire(name, tokens).unwrap();
    }
    let snapshot: Snapshot =
        format!("\u{feff}{}", original.snapshot().to_string().replace('\n', "\r\n")).parse().unwrap();
    restored.restore(&snapshot).unwrap();
    assert_eq!((names.map(|name| restored.available(name)), restored.len()), ([9, 8, 7, 6, 5, 93], 6));

    let integer_keyed = Keyed::<u32>::new(original.policy());
    let error = integer_keyed.restore(&snapshot).unwrap_err();
    assert_eq!(error.kind(), SnapshotErrorKind::TypeMismatch);
    assert!(error.to_string().contains("key"), "{error}");
    assert!(integer_keyed.is_empty());

    let error = parse_limiter("1/s").restore(&snapshot).unwrap_err();
    assert_eq!(error.kind(), SnapshotErrorKind::TypeMismatch);
    assert!(error.to_string().contains("of a Limiter, found one of a Keyed"), "{error}");
}

#[test]
fn client_keys_round_trip_through_serde_without_plaintext() {
    let [original, restored] = [(); 2].map(|()| Keyed::new("10/day".parse().unwrap()));
    let key = tokio_shaper::ClientKey::of("secret");
    original.try_acquire(&key, 4).unwrap();
    let json = serde_json::to_string(&original.snapshot()).unwrap();
    restored.restore(&serde_json::from_str(&json).unwrap()).unwrap();
    assert!(restored.available(&key) == 6 && !json.contains("secret"));
}

#[test]
fn corrupt_unrelated_or_newer_file_is_rejected_and_unchanged() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("quota");
    let snapshot = parse_limiter("5/min,sliding-log,initial=2").snapshot();
    let text = snapshot.to_string();
    assert_eq!((Snapshot::load(&path), snapshot.save(&path)), (Ok(None), Ok(())));
    assert_eq!((snapshot.save(&path), Snapshot::load(&path)), (Ok(()), Ok(Some(snapshot.clone()))));
    assert!(Keyed::<u8>::new(Policy::blocked()).snapshot().save(&path).is_err());
    assert!((0..text.len() - 1).all(|length| {
        text[..length].parse::<Snapshot>().unwrap_err().to_string().contains("truncated or corrupt")
    }));
    for (bytes, expected_cause) in [
        (text[..99].into(), "truncated or corrupt"),
        (text.replace("5/min", "6/min").into_bytes(), "truncated or corrupt"),
        (text.replace("snapshot 1", "snapshot 2").into_bytes(), "version 2, which is newer"),
        (random_bytes(9_999), "not a snapshot"),
        (b"\n\n".to_vec(), "truncated or corrupt"),
    ] {
        std::fs::write(&path, &bytes).unwrap();
        for error in [Snapshot::load(&path).unwrap_err(), snapshot.save(&path).unwrap_err()]
            .map(|error| error.to_string())
        {
            assert!(error.contains(expected_cause) && error.contains("quota"), "{error}");
        }
        assert_eq!((std::fs::read(&path).unwrap(), directory.path().read_dir().unwrap().count()), (bytes, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn version_1_fixtures_restore() {
    let policies = [
        "10/h",
        "10/h,fixed-window",
        "10/h,segmented-window,segments=4",
        "10/h,sliding-window",
        "10/h,sliding-log",
        "10/day,zone=Europe/Berlin",
    ];
    let build_keyed = || {
        let keyed = Keyed::<String>::new(policies[0].parse().unwrap());
        policies[1..]
            .iter()
            .for_each(|policy| keyed.set_key_policy(*policy, policy.parse().unwrap()).unwrap());
        keyed
    };
    // The limiters were created at 12:00 and saved at 13:15. Each key acquired 3 tokens at 12:25, 12:50 and 13:15.
    set_wall_clock("2027-01-04T13:20Z");
    let keyed = build_keyed();
    let limiter = parse_limiter("1000/day");
    keyed.restore(&Snapshot::load("tests/fixtures/snapshot-1/keyed.txt").unwrap().unwrap()).unwrap();
    limiter.restore(&Snapshot::load("tests/fixtures/snapshot-1/limiter.txt").unwrap().unwrap()).unwrap();
    assert_eq!((policies.map(|key| keyed.available(key)), limiter.available()), ([7, 7, 4, 3, 1, 1], 1_400));
    let retry_delays =
        ["in debt", "paused 100%"].map(|key| keyed.try_acquire(key, 1).unwrap_err().retry_after());
    assert_eq!(retry_delays, [Some(secs(16 * 360 - 300)), Some(secs(699))]);
}

#[tokio::test(start_paused = true)]
async fn restore_does_not_refill_keys_absent_from_snapshot() {
    let build_keyed = || Keyed::<u8>::new("10/h,fixed-window".parse().unwrap());
    let snapshot = build_keyed().snapshot();
    sleep(secs(3_000)).await;
    let restored = build_keyed();
    restored.try_acquire(&1, 10).unwrap();
    sleep(secs(900)).await;
    restored.restore(&snapshot).unwrap();
    assert_eq!(restored.available(&1), 0);
}

#[cfg(unix)]
#[test]
fn save_through_dangling_symlink_preserves_symlink() {
    let directory = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("second-link", directory.path().join("link")).unwrap();
    std::os::unix::fs::symlink("target", directory.path().join("second-link")).unwrap();
    parse_limiter("1/s").snapshot().save(directory.path().join("link")).unwrap();
    assert!(
        directory.path().join("link").is_symlink()
            && Snapshot::load(directory.path().join("target")).unwrap().is_some()
    );
}

#[tokio::test(start_paused = true)]
async fn restore_beyond_max_keys_still_limits_new_keys() {
    let build_keyed = |max_keys| {
        Keyed::<u32>::builder(Policy::token_bucket(Rate::per_day(2), 2)).max_keys(max_keys).build().unwrap()
    };
    let original = build_keyed(100_000);
    let restored = build_keyed(4_096);
    (0..20_000).for_each(|key| original.try_acquire(&key, 1).unwrap());
    restored.restore(&round_trip_text(original.snapshot())).unwrap();
    assert_eq!(restored.len(), 4_096);
    let count_admitted_keys = || (50_000..50_200).filter(|key| restored.try_acquire(key, 2).is_ok()).count();
    assert_eq!([count_admitted_keys(), count_admitted_keys()], [200, 0]);
}

/// Builds the text of a `Keyed` snapshot that has `records` and a valid checksum.
fn build_snapshot_text(records: &str) -> String {
    let body = format!("tokio-shaper snapshot 1\nof Keyed\norigin 0\n{records}\n");
    let checksum = body
        .bytes()
        .fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    format!("{body}end {checksum:016x}\n")
}

#[test]
fn snapshot_error_kind_classifies_cause() {
    let valid_text = build_snapshot_text("policy 5/s");
    assert!(valid_text.parse::<Snapshot>().is_ok());
    for (text, expected_kind, expected_cause) in [
        ("[package]".to_owned(), SnapshotErrorKind::NotASnapshot, "line 1"),
        (valid_text.replace("snapshot 1", "snapshot 2"), SnapshotErrorKind::UnsupportedVersion, "version 2"),
        (valid_text.replace("5/s", "6/s"), SnapshotErrorKind::Corrupt, "expected checksum"),
        (build_snapshot_text("unknown 1"), SnapshotErrorKind::InvalidRecord, "line 4"),
        (build_snapshot_text("policy 5/s\ndate 0\nstate key x"), SnapshotErrorKind::InvalidRecord, "line 6"),
    ] {
        let error = text.parse::<Snapshot>().unwrap_err();
        assert_eq!(error.kind(), expected_kind, "{error}");
        assert!(error.to_string().contains(expected_cause), "{error}");
        assert!(error.source().is_none(), "{error}");
    }
}

#[test]
fn file_errors_have_underlying_error_as_source() {
    let directory = tempfile::tempdir().unwrap();
    let error = parse_limiter("1/s").snapshot().save(directory.path().join("missing/quota")).unwrap_err();
    assert_eq!(error.kind(), SnapshotErrorKind::Io);
    let source = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(source.kind(), io::ErrorKind::NotFound);
    assert!(error.to_string().contains(&source.to_string()), "{error}");
    assert_eq!(error.clone(), error);

    let path = directory.path().join("quota");
    std::fs::write(&path, build_snapshot_text("policy 10mb/s")).unwrap();
    let error = Snapshot::load(&path).unwrap_err();
    assert_eq!(error.kind(), SnapshotErrorKind::InvalidRecord);
    assert!(error.source().unwrap().is::<ParseError>());
    assert!(error.to_string().contains("bits or bytes"), "{error}");
}

#[test]
fn snapshot_errors_omit_keys() {
    let keyed = Keyed::<String>::new("10/day".parse().unwrap());
    keyed.try_acquire("hunter2", 1).unwrap();
    let snapshot = keyed.snapshot();
    let text = snapshot.to_string();

    let mut errors =
        Vec::from_iter((0..text.len() - 1).map(|length| text[..length].parse::<Snapshot>().unwrap_err()));
    errors.push(Keyed::<u32>::new(keyed.policy()).restore(&snapshot).unwrap_err());
    for records in ["hunter2", "policy 5/s\ndate 0\nstate hunter2 x"] {
        errors.push(build_snapshot_text(records).parse::<Snapshot>().unwrap_err());
    }
    for error in errors {
        assert!(!format!("{error} {error:?}").contains("hunter2"), "{error}");
        assert!(error.source().is_none(), "{error}");
    }
}

#[test]
fn snapshot_error_implements_clone_eq_and_auto_traits() {
    fn assert_traits<T: Error + Clone + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static>() {}
    assert_traits::<SnapshotError>();
}
