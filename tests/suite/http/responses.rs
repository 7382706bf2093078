//! Rules that use `count_when` to count a request depending on its response.

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_shaper::http::{KeyBy, Mode, RateLimitLayer, Rule};
use tokio_shaper::{Keyed, Rate};

use test_support::http::{
    attempt_login, count_only_failures, get_header, new_keyed_rule, send_delayed_request,
};
use test_support::paused::*;

#[tokio::test(start_paused = true)]
async fn only_failures_count_and_concurrent_attempts_stay_within_limit() {
    for policy in window_policies(Rate::per_hour(3)).into_iter().chain(["3/h".parse().unwrap()]) {
        let clients = Keyed::new(policy.clone());
        let layer = RateLimitLayer::new(count_only_failures(Rule::keyed(clients.clone(), KeyBy::address())));
        for status in [200; 50].into_iter().chain([401]).chain([200; 50]) {
            assert_eq!(attempt_login(&layer, status, ms(200)).await, status, "{policy}");
        }
        let statuses = join_all((0..100).map(|_| attempt_login(&layer, 401, ms(200)))).await;
        assert_eq!(statuses, [&[401; 2][..], &[429; 98]].concat(), "{policy}");
        assert_eq!((attempt_login(&layer, 200, ms(0)).await, clients.stats().total.granted), (429, 3));
    }
}

#[tokio::test(start_paused = true)]
async fn overlapping_successes_do_not_drain_bucket() {
    let layer = RateLimitLayer::new(count_only_failures(new_keyed_rule("5/min", KeyBy::address())));
    let run_user = async |user_index: u64| {
        sleep(ms(user_index * 170)).await;
        for _ in 0..1_000 {
            assert_eq!(attempt_login(&layer, 200, secs(1)).await, 200);
        }
    };
    join_all((0..5).map(run_user)).await;
    assert_eq!(
        join_all([401; 6].map(|status| attempt_login(&layer, status, ms(1)))).await,
        [401, 401, 401, 401, 401, 429]
    );
}

#[tokio::test(start_paused = true)]
async fn attempt_without_response_stays_charged() {
    let layer = RateLimitLayer::new(count_only_failures(new_keyed_rule("2/h", KeyBy::address())));
    assert!(timeout(ms(100), attempt_login(&layer, 200, ms(200))).await.is_err());
    assert_eq!([attempt_login(&layer, 0, ms(1)).await, attempt_login(&layer, 200, ms(1)).await], [0, 429]);
}

#[tokio::test(start_paused = true)]
async fn other_rules_count_every_request_and_their_denials_are_not_failures() {
    let global_limiter = new_bucket(0, 3);
    let clients = Keyed::new("2/h".parse().unwrap());
    let layer = RateLimitLayer::new(Rule::global(global_limiter))
        .rule(count_only_failures(Rule::keyed(clients.clone(), KeyBy::address())))
        .quota_headers();
    let first_response = send_delayed_request(&layer, 200, ms(1)).await.unwrap();
    assert_eq!(get_header(&first_response, "x-ratelimit-remaining").unwrap(), "2");
    for (status, expected) in [(401, 401), (200, 200), (401, 429), (401, 429)] {
        assert_eq!(attempt_login(&layer, status, ms(1)).await, expected);
    }
    assert_eq!(clients.stats().total.granted, 1);
}

#[tokio::test(start_paused = true)]
async fn delayed_attempt_is_admitted_after_refund_or_token_accrual() {
    let mode = Mode::Delay { max_wait: secs(60), max_waiting: 10 };
    let layer =
        RateLimitLayer::new(count_only_failures(new_keyed_rule("1/10s", KeyBy::address()))).mode(mode);
    let durations =
        join_all([200, 401, 200, 200].map(|status| measure_duration(attempt_login(&layer, status, secs(1)))))
            .await;
    // The bucket's slack admits the waiters 10 ms early.
    assert_eq!(durations, [1_000, 2_000, 11_990, 12_990].map(ms));
}

#[tokio::test(start_paused = true)]
async fn attempt_waiting_for_its_key_holds_no_global_tokens() {
    let global_limiter = new_bucket(1, 10);
    let mode = Mode::Delay { max_wait: secs(60), max_waiting: 99 };
    let layer = RateLimitLayer::new(count_only_failures(Rule::global(global_limiter.clone())))
        .rule(new_keyed_rule("1/s", KeyBy::address()))
        .mode(mode);
    let sample_balance = async {
        sleep(ms(500)).await;
        global_limiter.available()
    };
    assert_eq!(
        tokio::join!(join_all([401; 30].map(|status| attempt_login(&layer, status, ms(1)))), sample_balance),
        (vec![401; 30], 9)
    );
}

#[tokio::test(start_paused = true)]
async fn dry_run_applies_response_predicate() {
    let layer =
        RateLimitLayer::new(count_only_failures(new_keyed_rule("1/h", KeyBy::address()))).mode(Mode::DryRun);
    for status in [200, 200, 401, 200] {
        assert_eq!(attempt_login(&layer, status, ms(1)).await, status);
    }
    assert_eq!(layer.stats().refused, 1);
}
