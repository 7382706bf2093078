//! Timetables: policies by time of day and day of the week.

use tokio::time::sleep;
use tokio_shaper::adaptive::Timetable;

use test_support::paused::*;

#[test]
fn timetable_parses_rclone_syntax_and_policies() {
    let weekly_text = "Mon-00:00,512 Fri-23:59,10M; saturday-10:00,100/s, burst = 5\r\nSun-20:00,off 12:00,1.5M zone=Europe/Berlin";
    for (text, time, expected_policy) in [
        ("08:00,512k 19:00,off zone=UTC", "2027-01-04T07:59:59Z", "unlimited"),
        ("8:00,512k 19:00,0 zone=UTC", "2027-01-04T08:00Z", "512KiB/s"),
        ("10M", "2027-01-04T08:00Z", "10MiB/s"),
        ("Tue-08:00,blocked 08:00,5/min,sliding-log zone=UTC", "2027-01-05T09:00Z", "blocked"),
        (weekly_text, "2027-01-03T23:00Z", "512KiB/s"),
        (weekly_text, "2027-01-09T08:59Z", "10MiB/s"),
        (weekly_text, "2027-07-10T08:59Z", "100/s,burst=5"),
        (weekly_text, "2027-01-10T18:00Z", "1.5MiB/s"),
    ] {
        let timetable: Timetable = text.parse().unwrap();
        assert_eq!(timetable.policy_at(parse_system_time(time)), &expected_policy.parse().unwrap(), "{text}");
        assert_eq!(timetable.to_string().parse(), Ok(timetable));
    }
    for (text, expected_cause) in [
        (" ", "no entry"),
        ("24:00,1M", "not a time"),
        ("Mo-08:00,1M", "not a day"),
        ("08:00,10M:100k", "each direction"),
        ("1M 08:00,2M", "has no time"),
        ("08:00,", "empty"),
        ("08:00,1M 08:00,2M", "two limits"),
        ("08:00,1M zone=Berlin", "not a time zone"),
        (&"08:00,1M ".repeat(9_999), "16 KiB"),
    ] {
        let error = text.parse::<Timetable>().unwrap_err().to_string();
        assert!(error.contains(expected_cause), "{error}");
    }
}

#[test]
fn day_ranges_and_lists_expand_to_single_days() {
    let working_days = "Mon-09:00,1M Tue-09:00,1M Wed-09:00,1M Thu-09:00,1M Fri-09:00,1M 17:00,off";
    for (texts, equivalent_text) in [
        (
            &[
                "Mon-Fri-09:00,1M 17:00,off",
                "monday-FRIDAY-9:00,1M 17:00,off",
                "17:00,off Mon-Fri 09:00,1M",
                "Mon - Fri 09:00, 1M; 17:00, off",
                "Mon\u{2013}Fri 09:00,1M 17:00,off",
                "Mon-Wed,Thu,Fri-09:00,1M 17:00,off",
                "Mon, Tue-Fri 09:00,1M 17:00,off",
            ][..],
            working_days,
        ),
        (&["Sat-Mon-10:00,1M", "Sat,Sun,Mon-10:00,1M"], "Sat-10:00,1M Sun-10:00,1M Mon-10:00,1M"),
        (&["Mon-Sun-10:00,1M", "Wed-Tue-10:00,1M"], "10:00,1M"),
        (&["Tue 10:00,1M", "Tue-Tue-10:00,1M"], "Tue-10:00,1M"),
        (&["Sun-10:00,3M Fri-Sun-10:00,2M 10:00,1M"], "10:00,1M Fri-10:00,2M Sat-10:00,2M Sun-10:00,3M"),
        (&["08:00,0M 09:00,0 10:00,0MB/s"], "08:00,off 09:00,off 10:00,0B/s"),
    ] {
        let expected: Timetable = equivalent_text.parse().unwrap();
        for text in texts.iter().copied().chain([expected.to_string().as_str()]) {
            assert_eq!(text.parse().as_ref(), Ok(&expected), "{text}");
        }
    }
    assert_eq!(
        working_days.parse::<Timetable>().unwrap().to_string(),
        "Mon-Fri-09:00,1MiB/s 17:00,unlimited"
    );
    for (text, expected_cause) in [
        ("Mon-Wed-09:00,1M Wed-Sun-09:00,2M", "Wed-09:00 has two limits"),
        ("Mon-Wed-Fri-09:00,1M", "range of days"),
        ("Mon-Fry-09:00,1M", r#""Fry" is not a day"#),
        ("Mon Fri 09:00,1M", "not a day"),
        ("09:00,1M Sat-Sun", "has no time"),
        ("09:00-17:00,1M", "only a start time"),
        ("Mon-Fri 09:00-17:00,1M", "only a start time"),
        ("08:00,off:10M", "each direction"),
        ("08:00,0MB", "off for no limit, or blocked"),
        ("0B", "off for no limit, or blocked"),
    ] {
        let error = text.parse::<Timetable>().unwrap_err().to_string();
        assert!(error.contains(expected_cause), "{error}");
    }
}

#[test]
fn timetable_pair_has_timetable_for_each_direction() {
    for (text, upload_text, download_text) in [
        ("10M:100k", "10M", "100k"),
        ("666:333", "666k", "333k"),
        (
            "10:20,64:32 12:00, 512:off 13:00,1M",
            "10:20,64k 12:00,512k 13:00,1M",
            "10:20,32k 12:00,off 13:00,1M",
        ),
        ("Mon-Fri-09:00,off:5/s zone=UTC", "Mon-Fri-09:00,off zone=UTC", "Mon-Fri-09:00,5/s zone=UTC"),
    ] {
        let expected_pair = (upload_text.parse().unwrap(), download_text.parse().unwrap());
        assert_eq!(Timetable::from_bwlimit_pair(text), Ok(expected_pair), "{text}");
    }
    for text in ["10:20", "08:00,1M:0MB", "08:00,1M:", "08:00,:1M", "08:00,1M:2M 08:00,1M:3M"] {
        assert!(Timetable::from_bwlimit_pair(text).is_err(), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_direction_gets_its_rate_from_timetable_pair() {
    set_wall_clock("2027-01-08T23:59Z");
    let (upload, download) =
        Timetable::from_bwlimit_pair("Mon-Fri-00:00,1kB:2kB Sat,Sun-00:00,3kB:4kB zone=UTC").unwrap();
    let timelines = [upload, download].map(|timetable| {
        let limiter = parse_limiter("unlimited");
        tokio::spawn(timetable.steer(limiter.clone()));
        spawn_writer(&limiter, 1_000)
    });
    sleep(secs(120)).await;
    let measure_kilobytes_per_second = |start_seconds| {
        let interval = secs(start_seconds)..secs(start_seconds + 50);
        timelines.each_ref().map(|timeline| (timeline.during(interval.clone()).total() + 500) / 50_000)
    };
    assert_eq!([5, 65].map(measure_kilobytes_per_second), [[1, 2], [3, 4]]);
}

#[tokio::test(start_paused = true)]
async fn timetable_caps_limiter_by_wall_clock_and_preserves_policy() {
    set_wall_clock("2027-01-04T07:59:30Z");
    let limiter = new_bucket(100, 1);
    let timetable = "08:00,10/s 08:01,blocked 08:02,1000/s 19:00,off zone=UTC";
    let controller = tokio::spawn(timetable.parse::<Timetable>().unwrap().steer(limiter.clone()));
    let timeline = spawn_acquire_loops(&limiter, 1, 1);
    sleep(secs(210)).await;
    // The 10/s cap starts with a full burst, which adds 10 tokens.
    for (start_seconds, end_seconds, expected) in
        [(0, 30, 3_000), (30, 90, 610), (90, 150, 0), (150, 210, 6_000)]
    {
        assert!(
            timeline.during(secs(start_seconds)..secs(end_seconds)).total().abs_diff(expected) <= 1,
            "from {start_seconds} s"
        );
    }
    set_wall_clock("2027-01-09T08:00:10Z");
    sleep(ms(1)).await;
    assert_eq!((limiter.policy(), limiter.effective_policy()), (bucket_policy(100, 1), bucket_policy(10, 1)));
    controller.abort();
    sleep(ms(1)).await;
    assert_eq!(limiter.effective_policy(), bucket_policy(100, 1));
}

#[test]
fn document_timetable_applies_inside_and_outside_runtime() {
    use tokio_shaper::config::{Document, Limits};
    let parse_document = |extra_fields: &str| {
        Document::from_toml(&format!("[limiters.link]\npolicy = 'unlimited'\n{extra_fields}"))
    };
    let limits = Limits::new(&parse_document("timetable = '1M'").unwrap()).unwrap();
    let get_effective_policy = || limits.limiter("link").unwrap().effective_policy().to_string();
    assert_eq!(get_effective_policy(), "1MiB/s");
    assert!(parse_document("timetable = '25:00,1M'").unwrap_err().to_string().contains("not a time"));
    tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(
        async {
            set_wall_clock("2027-01-04T07:00Z");
            limits.apply(&parse_document("timetable = '08:00,2M 19:00,3M zone=UTC'").unwrap()).unwrap();
            assert_eq!(get_effective_policy(), "3MiB/s");
            sleep(secs(3_601)).await;
            assert_eq!(get_effective_policy(), "2MiB/s");
            limits.apply(&parse_document("").unwrap()).unwrap();
            assert_eq!(get_effective_policy(), "unlimited");
        },
    );
}

#[tokio::test(start_paused = true)]
async fn document_timetable_outlives_limits_until_limiter_is_dropped() {
    use tokio_shaper::config::{Document, Limits};
    set_wall_clock("2027-01-04T07:59Z");
    let text = "limiters.link = { policy = 'unlimited', timetable = '08:00,2M 19:00,3M zone=UTC' }";
    let limiter = Limits::new(&Document::from_toml(text).unwrap()).unwrap().limiter("link").unwrap();
    assert_eq!(limiter.effective_policy().to_string(), "3MiB/s");
    sleep(secs(61)).await;
    assert_eq!(limiter.effective_policy().to_string(), "2MiB/s");
    drop(limiter);
    sleep(secs(61)).await;
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn quota_retains_balance_under_timetable_and_both_limits_apply() {
    for (quota, expected) in [
        ("1000/day,calendar", 2_000),
        ("1000/month", 1_000),
        ("1000/day,sliding-log", 2_000),
        // Tokens accrue from the first 09:00 to the second 17:00.
        ("1000/30days", 1_000 + 1_000 * 32 / 720),
    ] {
        set_wall_clock("2027-01-04T00:00Z");
        let limiter = parse_limiter(quota);
        tokio::spawn(
            "09:00,10/s 17:00,blocked zone=UTC".parse::<Timetable>().unwrap().steer(limiter.clone()),
        );
        assert_eq!(limiter.try_acquire(1).unwrap_err().kind(), tokio_shaper::DeniedKind::Blocked);
        let timelines = [spawn_acquire_loops(&limiter, 3, 1), spawn_writer(&limiter, 77)];
        sleep(secs(48 * 3_600)).await;
        let timeline = tokio_shaper::test::Timeline::merge(&timelines);
        timeline.assert_obeys(&bucket_policy(10, 10));
        assert!(
            timeline.total().abs_diff(expected) <= 3 && timeline.during(..secs(9 * 3_600)).total() == 0,
            "{quota}: {}",
            timeline.total()
        );
    }
}
