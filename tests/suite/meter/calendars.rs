//! Calendar quotas: their text form, window boundaries and response to wall-clock changes.

use std::time::Duration;

use tokio::time::sleep;
use tokio_shaper::{Keyed, Limiter, Period, Policy};

use test_support::paused::*;

const HOUR_SECONDS: u64 = 3_600;
const DAY_SECONDS: u64 = 24 * HOUR_SECONDS;

/// Returns the retry delay for one token. Panics if `limiter` grants the token.
fn query_retry_after(limiter: &Limiter) -> Duration {
    limiter.try_acquire(1).unwrap_err().retry_after().unwrap()
}

/// One policy on each kind of limiter, all with exhausted balances.
struct ExhaustedLimiters {
    root: Limiter,
    child: Limiter,
    /// The handle of the materialized key 0 of `keyed`.
    key_handle: Limiter,
    /// Key 1 has no handle, and is used only through this collection.
    keyed: Keyed<u8>,
}

impl ExhaustedLimiters {
    /// Builds the limiters and acquires 10 tokens from each, which must be the limit of `policy`.
    fn new(policy: &str) -> Self {
        let keyed = Keyed::new(policy.parse().unwrap());
        let root = parse_limiter(policy);
        let child = parse_limiter("unlimited").child(keyed.policy());
        let key_handle = keyed.limiter(&0);
        let limiters = Self { root, child, key_handle, keyed };
        limiters.exhaust_balances();
        limiters
    }

    fn handles(&self) -> [&Limiter; 3] {
        [&self.root, &self.child, &self.key_handle]
    }

    /// Acquires 10 tokens from each limiter. Panics if any denies the request.
    fn exhaust_balances(&self) {
        for limiter in self.handles() {
            limiter.try_acquire(10).unwrap();
        }
        self.keyed.try_acquire(&1, 10).unwrap();
    }

    #[track_caller]
    fn assert_resets_in(&self, expected_seconds: u64) {
        let key_retry_after = self.keyed.try_acquire(&1, 1).unwrap_err().retry_after().unwrap();
        assert_eq!(self.handles().map(query_retry_after), [secs(expected_seconds); 3]);
        assert_eq!(key_retry_after, secs(expected_seconds));
    }
}

#[test]
fn calendar_policy_text_round_trips_and_errors_report_cause() {
    for (texts, canonical_text) in [
        (
            &["1000/day,calendar", "calendar 1000 per day zone=utc", "1000/24h, Calendar"][..],
            "1000/day,calendar",
        ),
        (
            &["5/h,calendar,zone=Europe/Berlin", "5/hour zone = europe/berlin"],
            "5/h,calendar,zone=Europe/Berlin",
        ),
        (&["100GB/month", "100 GB per Month", "100GB/1month,calendar"], "100GB/month,calendar"),
        (
            &[
                "100GB/month,day=17",
                "100GB per month day 17",
                "Day: 17; 100GB/month",
                "100GB/month, day = 17",
            ],
            "100GB/month,calendar,day=17",
        ),
        (&["5/month zone=Asia/Tokyo day=31"], "5/month,calendar,day=31,zone=Asia/Tokyo"),
        (&["5/month,day=1"], "5/month,calendar"),
        (&["7/week,calendar,initial=0", "7/7days,initial=0,calendar"], "7/week,calendar,initial=0"),
    ] {
        for text in texts.iter().chain([&canonical_text]) {
            assert_eq!(text.parse::<Policy>().unwrap().to_string(), canonical_text, "{text}");
        }
    }
    assert_eq!(Policy::calendar(100_000_000_000, Period::Month, "UTC"), Policy::from_bwlimit("100GB/month"));
    for (text, expected_cause) in [
        ("5/s,calendar", "one minute, hour"),
        ("5/day,calendar,zone=Mars/Olympus", "not a time zone"),
        ("5/month,sliding-log", "only a calendar"),
        ("5/month,burst=2", "only a token bucket"),
        ("2.5/month", "whole"),
        ("5/month,day=0", "from 1 to 31"),
        ("5/month,day=32", "from 1 to 31"),
        ("5/month,day=1k", "from 1 to 31"),
        ("5/month,day=2,day=3", "twice"),
        ("5/week,calendar,day=2", "only a monthly quota"),
        ("5/day,day=2", "only a monthly quota"),
        ("unlimited,day=2", "only a monthly quota"),
    ] {
        assert!(text.parse::<Policy>().unwrap_err().to_string().contains(expected_cause), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn windows_end_at_calendar_boundaries() {
    for (policy, start_time, window_lengths) in [
        ("10/day,calendar", "2027-01-04T23:00Z", [HOUR_SECONDS, 24 * HOUR_SECONDS, 24 * HOUR_SECONDS]),
        ("10/min,calendar", "2027-01-04T23:00:58Z", [2, 60, 60]),
        ("10/h,zone=Asia/Kolkata", "2027-01-04T23:00Z", [HOUR_SECONDS / 2, HOUR_SECONDS, HOUR_SECONDS]),
        ("10/h,zone=Europe/Berlin", "2027-10-30T23:30Z", [HOUR_SECONDS / 2, HOUR_SECONDS, HOUR_SECONDS]),
        (
            "10/day,zone=Europe/Berlin",
            "2027-03-27T22:00Z",
            [HOUR_SECONDS, 23 * HOUR_SECONDS, 24 * HOUR_SECONDS],
        ),
        (
            "10/day,zone=Europe/Berlin",
            "2027-10-30T21:00Z",
            [HOUR_SECONDS, 25 * HOUR_SECONDS, 24 * HOUR_SECONDS],
        ),
        (
            "10/day,zone=America/Havana",
            "2027-03-14T04:00Z",
            [HOUR_SECONDS, 23 * HOUR_SECONDS, 24 * HOUR_SECONDS],
        ),
        (
            "10/week,calendar",
            "2027-01-03T00:00Z",
            [24 * HOUR_SECONDS, 168 * HOUR_SECONDS, 168 * HOUR_SECONDS],
        ),
        (
            "10/month",
            "2028-01-31T00:00Z",
            [24 * HOUR_SECONDS, 29 * 24 * HOUR_SECONDS, 31 * 24 * HOUR_SECONDS],
        ),
        ("10/month,day=17", "2027-12-16T00:00Z", [1, 31, 31].map(|days| days * DAY_SECONDS)),
        ("10/month,day=17", "2027-01-17T00:00Z", [31, 28, 31].map(|days| days * DAY_SECONDS)),
        // A day that February or April lacks means the last day of that month.
        ("10/month,day=31", "2027-01-31T00:00Z", [28, 31, 30].map(|days| days * DAY_SECONDS)),
        ("10/month,day=30", "2028-01-29T00:00Z", [1, 30, 30].map(|days| days * DAY_SECONDS)),
        (
            "10/month,day=17,zone=Europe/Berlin",
            "2027-03-16T22:00Z",
            [HOUR_SECONDS, 31 * DAY_SECONDS - HOUR_SECONDS, 30 * DAY_SECONDS],
        ),
    ] {
        set_wall_clock(start_time);
        let exhausted = ExhaustedLimiters::new(policy);
        let indebted = parse_limiter(policy);
        assert_eq!(indebted.charge(35), secs(window_lengths.iter().sum()), "{policy}");
        for window_length in window_lengths {
            exhausted.assert_resets_in(window_length);
            sleep(secs(window_length)).await;
            exhausted.exhaust_balances();
        }
        assert_eq!(indebted.available(), 5);
    }
}

#[tokio::test(start_paused = true)]
async fn multi_month_debt_is_repaid_on_first_day_of_month() {
    set_wall_clock("2027-01-31T00:00Z");
    for (month_count, end_date) in
        [(3, "2027-04-01"), (13, "2028-02-01"), (14, "2028-03-01"), (600, "2077-01-01")]
    {
        let expected_delay = parse_system_time(&format!("{end_date}T00:00Z"))
            .duration_since(parse_system_time("2027-01-31T00:00Z"))
            .unwrap();
        assert_eq!(
            parse_limiter("10/month").charge(10 * month_count + 5),
            expected_delay,
            "{month_count} months"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn forward_wall_clock_jump_advances_window_and_wakes_waiters() {
    set_wall_clock("2027-01-04T22:00Z");
    let exhausted = ExhaustedLimiters::new("10/day,calendar");
    let [with_one_waiter, with_two_waiters, indebted] = ["1/day,calendar,initial=0"; 3].map(parse_limiter);
    let bucket_waiter = spawn_waiter(&new_drained_bucket(1, 1), 9).await;
    let calendar_waiters =
        [spawn_waiter(&with_one_waiter, 1).await, spawn_waiter(&with_two_waiters, 1).await];
    let _second_waiter = spawn_waiter(&with_two_waiters, 1).await;
    indebted.charge(3);
    sleep(secs(5)).await;
    set_wall_clock("2027-01-04T23:00Z");
    exhausted.assert_resets_in(HOUR_SECONDS);
    set_wall_clock("2027-01-06T06:00Z");
    exhausted.exhaust_balances();
    exhausted.assert_resets_in(18 * HOUR_SECONDS);
    for waiter in calendar_waiters {
        assert_eq!(waiter.await.unwrap(), secs(5));
    }
    assert_eq!(
        (query_retry_after(&indebted), bucket_waiter.await.unwrap()),
        (secs(42 * HOUR_SECONDS), secs(9))
    );
}

#[tokio::test(start_paused = true)]
async fn backward_wall_clock_jump_grants_no_tokens_and_has_bounded_delay() {
    set_wall_clock("2027-01-05T00:30Z");
    let exhausted = ExhaustedLimiters::new("10/day,calendar");
    set_wall_clock("2027-01-04T23:30Z");
    sleep(secs(HOUR_SECONDS)).await;
    exhausted.assert_resets_in(23 * HOUR_SECONDS + HOUR_SECONDS / 2);
    set_wall_clock("2001-01-01T12:00Z");
    exhausted.assert_resets_in(60 * HOUR_SECONDS);
    set_wall_clock("2027-01-05T23:00Z");
    exhausted.assert_resets_in(HOUR_SECONDS);
    sleep(secs(HOUR_SECONDS)).await;
    exhausted.exhaust_balances();
}

#[tokio::test(start_paused = true)]
async fn usage_is_retained_across_policy_change() {
    set_wall_clock("2027-01-04T23:00Z");
    let exhausted = ExhaustedLimiters::new("10/day,fixed-window");
    for (policy, expected_reset_seconds) in [
        ("10/day,calendar", HOUR_SECONDS),
        ("4/day,calendar", HOUR_SECONDS),
        ("10/month", 649 * HOUR_SECONDS),
    ] {
        exhausted.root.set_policy(policy.parse().unwrap());
        exhausted.child.set_policy(policy.parse().unwrap());
        exhausted.keyed.set_policy(policy.parse().unwrap()).unwrap();
        exhausted.assert_resets_in(expected_reset_seconds);
    }
}

#[tokio::test(start_paused = true)]
async fn writers_consume_full_quota_each_day() {
    set_wall_clock("2027-01-04T12:00Z");
    let quota = parse_limiter("1MB/day,calendar");
    let writers =
        [100, 70_000].map(|buffer_size| spawn_writer(&quota.child("1kB/s".parse().unwrap()), buffer_size));
    sleep(secs(59 * HOUR_SECONDS)).await;
    let merged = tokio_shaper::test::Timeline::merge(&writers);
    assert_eq!(
        [0, 12, 36].map(|start_hour| merged
            .during(secs(start_hour * HOUR_SECONDS)..secs((start_hour + 1) * HOUR_SECONDS))
            .total()),
        [MB; 3]
    );
    assert_eq!(merged.total(), 3 * MB);
}
