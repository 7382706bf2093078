//! `RateLimitLayer` with rules that are stored in Redis.

use futures_util::future::join_all;
use tokio_shaper::http::{KeyBy, Mode, RateLimitLayer, Rule};

use super::{connect_store, new_exact_limiter};
use test_support::http::{attempt_login, count_only_failures};
use test_support::http::{build_request, fetch_status, get_header, send_request};
use test_support::paused::{catch_panic_message, ms, new_bucket, secs};
use test_support::redis_server::Server;
use test_support::tower_stacks::{assert_responds_in_every_stack, with_rate_limit};

#[tokio::test]
async fn redis_rules_run_last_refund_local_rules_and_return_503_in_outage() {
    let mut server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let local_limiter = new_bucket(0, 100);
    let group = store.group("api");
    let clients = group.keyed("each", "2/day".parse().unwrap()).unwrap();
    let layer = RateLimitLayer::new(Rule::exact(new_exact_limiter(&group, "all", "3/day")))
        .rule(Rule::global(local_limiter.clone()))
        .rule(Rule::exact_keyed(clients, KeyBy::address()))
        .quota_headers();
    let first_response = send_request(&layer, build_request("192.0.2.1", &[])).await;
    assert_eq!(
        ["limit", "remaining"]
            .map(|name| get_header(&first_response, &format!("x-ratelimit-{name}")).unwrap()),
        ["2", "1"]
    );
    for (peer, expected) in [("192.0.2.1", 200), ("192.0.2.1", 429), ("192.0.2.2", 200), ("192.0.2.3", 429)] {
        assert_eq!(fetch_status(&layer, peer).await, expected);
    }
    assert_eq!(local_limiter.available(), 97);
    assert!(
        catch_panic_message(|| layer.clone().rule(Rule::exact(new_exact_limiter(&store, "other", "1/s"))))
            .contains("group")
    );

    let start = std::time::Instant::now();
    let mode = Mode::Delay { max_wait: secs(30), max_waiting: 9 };
    let delaying_layer = RateLimitLayer::new(Rule::exact(new_exact_limiter(&store, "paced", "10/s,leaky")))
        .rule(Rule::global(local_limiter.clone()))
        .mode(mode);
    assert_eq!(join_all([(); 3].map(|()| fetch_status(&delaying_layer, "192.0.2.1"))).await, [200; 3]);
    assert!(start.elapsed() >= ms(199));

    server.kill();
    // Wait for the retry time of the last denial: until then, the denial cache answers without calling
    // Redis.
    tokio::time::sleep(ms(200)).await;
    assert_eq!(fetch_status(&delaying_layer, "192.0.2.1").await, 503);
    assert_eq!(local_limiter.available(), 94);
}

#[tokio::test]
async fn retry_after_includes_redis_rules_and_local_denials_make_no_redis_call() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let group = store.group("api");
    let layer = RateLimitLayer::new(Rule::global(tokio_shaper::Limiter::new("1/min".parse().unwrap())))
        .rule(Rule::exact(new_exact_limiter(&group, "hourly", "1/h")))
        .rule(Rule::exact(new_exact_limiter(&group, "daily", "1/day")))
        .quota_headers();
    assert_eq!(fetch_status(&layer, "192.0.2.1").await, 200);
    let call_count = store.stats().calls;
    for _ in 0..20 {
        let retry_after =
            get_header(&send_request(&layer, build_request("192.0.2.1", &[])).await, "retry-after").unwrap();
        assert!(retry_after.parse::<u64>().unwrap() > 86_000);
    }
    assert_eq!(store.stats().calls, call_count);
}

#[tokio::test]
async fn string_key_matches_key_extracted_by_layer() {
    let server = Server::start(&[]).await;
    let accounts = connect_store(&server).await.keyed("accounts", "1/day".parse().unwrap()).unwrap();
    accounts.set_key_policy("premium", "3/day".parse().unwrap()).unwrap();
    let layer = RateLimitLayer::new(Rule::exact_keyed(accounts, KeyBy::header("X-Key")));
    for expected in [200, 200, 200, 429] {
        let request = build_request("192.0.2.1", &[("x-key", b"premium")]);
        assert_eq!(send_request(&layer, request).await.status(), expected);
    }
}

#[tokio::test]
async fn redis_rule_responds_in_every_tower_stack() {
    let server = Server::start(&[]).await;
    let layer =
        RateLimitLayer::new(Rule::exact(new_exact_limiter(&connect_store(&server).await, "all", "1000/day")));
    assert_responds_in_every_stack("redis", |inner| with_rate_limit(&layer, inner)).await;
}

#[tokio::test]
async fn redis_denial_consumes_no_local_tokens() {
    let server = Server::start(&[]).await;
    let clients = connect_store(&server).await.keyed("each", "1/day".parse().unwrap()).unwrap();
    let global_limiter = new_bucket(1, 1);
    clients.try_acquire("192.0.2.1".parse::<std::net::IpAddr>().unwrap(), 1).await.unwrap();
    let layer =
        RateLimitLayer::new(Rule::exact_keyed(clients, KeyBy::address())).rule(Rule::global(global_limiter));
    assert_eq!(
        [fetch_status(&layer, "192.0.2.1").await, fetch_status(&layer, "192.0.2.2").await],
        [429, 200]
    );
}

#[tokio::test]
async fn count_when_charges_only_failures_for_single_rule_group_and_outage() {
    let mut server = Server::start(&[]).await;
    let outage = tokio_shaper::redis::Outage::Local("3/day".parse().unwrap());
    let group = connect_store(&server).await.on_outage(outage).group("logins");
    let new_failure_rule = |name: &str, policy: &str| {
        count_only_failures(Rule::exact_keyed(
            group.keyed(name, policy.parse().unwrap()).unwrap(),
            KeyBy::address(),
        ))
    };
    let assert_counts_failures = async |layer: RateLimitLayer| {
        for status in [200, 200, 200, 200, 401, 200, 200, 200] {
            assert_eq!(attempt_login(&layer, status, ms(1)).await, status, "{layer:?}");
        }
        for _ in 0..3 {
            let login_after = async |delay_ms| {
                tokio::time::sleep(ms(delay_ms)).await;
                attempt_login(&layer, 200, ms(20)).await
            };
            assert_eq!(tokio::join!(login_after(0), login_after(10)), (200, 200), "{layer:?}");
        }
        let mut statuses = join_all([401; 5].map(|status| attempt_login(&layer, status, ms(20)))).await;
        statuses.sort_unstable();
        assert_eq!(statuses, [401, 401, 429, 429, 429], "{layer:?}");
    };
    for (index, policy) in ["3/day", "3/day,sliding-log", "3/day,sliding-window"].into_iter().enumerate() {
        assert_counts_failures(RateLimitLayer::new(new_failure_rule(&format!("alone{index}"), policy))).await;
        let global_limiter = new_exact_limiter(&group, &format!("all{index}"), "100/day");
        let combined_layer = RateLimitLayer::new(Rule::exact(global_limiter.clone()))
            .rule(new_failure_rule(&format!("beside{index}"), policy));
        assert_counts_failures(combined_layer).await;
        assert_eq!(global_limiter.available().await, Ok(84));
    }
    server.kill();
    assert_counts_failures(RateLimitLayer::new(new_failure_rule("a", "9/day"))).await;
    assert_counts_failures(
        RateLimitLayer::new(new_failure_rule("b", "9/day")).rule(new_failure_rule("c", "9/day")),
    )
    .await;
}

#[tokio::test]
async fn cached_denial_expires_after_other_instance_refunds() {
    let server = Server::start(&[]).await;
    let new_instance = async || {
        let logins =
            connect_store(&server).await.keyed("logins", "1/day,sliding-log".parse().unwrap()).unwrap();
        (
            logins.clone(),
            RateLimitLayer::new(count_only_failures(Rule::exact_keyed(logins, KeyBy::address()))),
        )
    };
    let (other_instance, _) = new_instance().await;
    let (_, local_layer) = new_instance().await;
    let grant =
        other_instance.reserve("192.0.2.1".parse::<std::net::IpAddr>().unwrap(), 1..=1).await.unwrap();
    assert_eq!(attempt_login(&local_layer, 200, ms(1)).await, 429);
    grant.settle(0).await.unwrap();
    test_support::redis_server::wait_until("the login is admitted", async || {
        attempt_login(&local_layer, 200, ms(1)).await == 200
    })
    .await;
}

#[tokio::test]
async fn too_large_redis_denial_omits_remaining_header() {
    let server = Server::start(&[]).await;
    let layer = RateLimitLayer::new(
        Rule::exact(new_exact_limiter(&connect_store(&server).await, "all", "5/h")).cost(|_| 6),
    )
    .quota_headers();
    let response = send_request(&layer, build_request("192.0.2.1", &[])).await;
    assert_eq!(response.status().as_u16(), 429);
    assert_eq!(get_header(&response, "x-ratelimit-remaining"), None);
}

#[tokio::test]
async fn flooding_client_holds_only_delay_permits_servable_within_max_wait() {
    let server = Server::start(&[]).await;
    let group = connect_store(&server).await.group("api");
    let policies = ["1/min", "1/min,sliding-log", "1/min,burst=50"];
    for (index, policy) in policies.into_iter().cycle().take(6).enumerate() {
        let clients = group.keyed(&index.to_string(), policy.parse().unwrap()).unwrap();
        let layer = RateLimitLayer::new(Rule::exact_keyed(clients.clone(), KeyBy::address()));
        let layer = if index < 3 {
            layer
        } else {
            layer.rule(Rule::exact(new_exact_limiter(&group, "all", "9999/day")))
        };
        let layer = layer.mode(Mode::Delay { max_wait: secs(210), max_waiting: 1_000 });
        let mut requests = tokio::task::JoinSet::new();
        for layer in std::iter::repeat_n(layer, 900) {
            requests.spawn(async move { fetch_status(&layer, "192.0.2.1").await });
        }
        test_support::redis_server::wait_until(
            &format!("3 requests are waiting with policy {policy} in round {index}"),
            async || {
                while requests.try_join_next().is_some() {}
                requests.len() == 3
            },
        )
        .await;
        assert_eq!(clients.stats().waiters, 3);
    }
}

#[tokio::test]
async fn refunds_of_slow_successes_do_not_enlarge_burst_of_failures() {
    let server = Server::start(&[]).await;
    let group = connect_store(&server).await.group("logins");
    let count_failures = async |name: &str, success_ms: u64, has_second_rule: bool| {
        let mut layer =
            RateLimitLayer::new(count_only_failures(Rule::exact(new_exact_limiter(&group, name, "5/s"))));
        if has_second_rule {
            layer = layer.rule(Rule::exact(new_exact_limiter(&group, "all", "1000/day")));
        }
        let send_attempts = async |status, delay| {
            let statuses = join_all([status; 5].map(|status| attempt_login(&layer, status, delay))).await;
            statuses.into_iter().filter(|&actual| actual == status).count()
        };
        let send_early_failures = async {
            tokio::time::sleep(ms(success_ms - 50)).await;
            (std::time::Instant::now(), send_attempts(401, ms(1)).await)
        };
        let (success_count, (started_at, early_count)) =
            tokio::join!(send_attempts(200, ms(success_ms)), send_early_failures);
        let failure_count = early_count + send_attempts(401, ms(1)).await;
        let accrued_tokens = started_at.elapsed().as_millis() as usize / 200;
        assert!(
            success_count == 5 && (3..=5 + accrued_tokens).contains(&failure_count),
            "{name}: {failure_count}"
        );
    };
    tokio::join!(
        count_failures("full", 1_200, false),
        count_failures("partial", 700, false),
        count_failures("group", 1_200, true)
    );
}

#[tokio::test]
async fn overlapping_successes_on_several_instances_exceed_rate_of_failures() {
    let server = Server::start(&[]).await;
    let mut layers = Vec::new();
    for _ in 0..4 {
        let limiter = new_exact_limiter(&connect_store(&server).await, "errors", "20/s,burst=60");
        layers.push(RateLimitLayer::new(count_only_failures(Rule::exact(limiter))));
    }
    // These are 160 requests per second, and two tokens accrue during each.
    let run_user = async |user_index: usize| {
        tokio::time::sleep(ms(user_index as u64 * 6)).await;
        for _ in 0..15 {
            assert_eq!(attempt_login(&layers[user_index % 4], 200, ms(100)).await, 200);
        }
    };
    join_all((0..16).map(run_user)).await;
}

#[tokio::test]
async fn conditional_redis_rules_report_only_applicable_plan() {
    let server = Server::start(&[]).await;
    let group = connect_store(&server).await.group("plans");
    let [free_rule, paid_rule] = [("free", "1/day"), ("paid", "2/day")].map(|(plan, policy)| {
        Rule::exact_keyed(group.keyed(plan, policy.parse().unwrap()).unwrap(), KeyBy::header("key"))
            .when(move |request| request.headers["plan"] == plan)
    });
    let layer = RateLimitLayer::new(free_rule).rule(paid_rule).quota_headers();
    for (plan, status, limit) in [("free", 200, "1"), ("free", 429, "1"), ("paid", 200, "2")] {
        let request = build_request("192.0.2.1", &[("key", b"secret"), ("plan", plan.as_bytes())]);
        let response = send_request(&layer, request).await;
        assert_eq!(response.status(), status);
        assert_eq!(get_header(&response, "x-ratelimit-limit").unwrap(), limit);
    }
    assert!(!format!("{layer:?}").contains("secret"));
}

#[tokio::test]
async fn slow_successes_behind_fast_ones_do_not_enlarge_burst() {
    let server = Server::start(&[]).await;
    let limiter = new_exact_limiter(&connect_store(&server).await, "logins", "10/s,burst=20");
    let layer = RateLimitLayer::new(count_only_failures(Rule::exact(limiter)));
    let send_attempts = async |start_ms, attempt_count, status, duration_ms| {
        tokio::time::sleep(ms(start_ms)).await;
        let statuses =
            join_all((0..attempt_count).map(|_| attempt_login(&layer, status, ms(duration_ms)))).await;
        statuses.into_iter().filter(|&actual| actual == status).count()
    };
    let started_at = std::time::Instant::now();
    let (_, _, early_count) = tokio::join!(
        send_attempts(0, 10, 200, 40),
        send_attempts(20, 10, 200, 1_020),
        send_attempts(1_020, 20, 401, 1)
    );
    let failure_count = early_count + send_attempts(0, 20, 401, 1).await;
    let accrued_tokens = (started_at.elapsed().as_millis() as usize - 1_020).div_ceil(100);
    assert!((20..=20 + accrued_tokens).contains(&failure_count), "{failure_count}");
}

#[tokio::test]
async fn count_when_makes_one_redis_call_to_debit_and_one_to_refund() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let layer =
        RateLimitLayer::new(count_only_failures(Rule::exact(new_exact_limiter(&store, "logins", "5/s"))));
    let call_count = store.stats().calls;
    assert_eq!(attempt_login(&layer, 200, ms(1)).await, 200);
    assert_eq!(store.stats().calls - call_count, 2);
}
