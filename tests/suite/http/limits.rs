//! The rules, modes, circuit breaker and denial responses of `RateLimitLayer`.

use axum::http::{Response, StatusCode};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_shaper::http::{KeyBy, Mode, RateLimitLayer, Rule};
use tokio_shaper::{Keyed, Limiter, Policy, Rate, Share};

use test_support::http::{build_request, fetch_status, get_header, new_keyed_rule, send_request};
use test_support::paused::*;

const PEER_A: &str = "192.0.2.1";
const PEER_B: &str = "192.0.2.2";

#[tokio::test(start_paused = true)]
async fn retry_after_is_rounded_up_and_omitted_for_permanent_denial() {
    let layer = RateLimitLayer::new(new_keyed_rule("1/2s", KeyBy::address()));
    assert_eq!(fetch_status(&layer, PEER_A).await, 200);
    for (delay_ms, expected) in [(500, "2"), (1_200, "1")] {
        sleep(ms(delay_ms)).await;
        let response = send_request(&layer, build_request(PEER_A, &[])).await;
        assert_eq!(
            (response.status().as_u16(), get_header(&response, "retry-after")),
            (429, Some(expected.into()))
        );
    }
    for rule in
        [new_keyed_rule("blocked", KeyBy::address()), new_keyed_rule("5/s", KeyBy::address()).cost(|_| 6)]
    {
        let response = send_request(
            &RateLimitLayer::new(rule).status(StatusCode::SERVICE_UNAVAILABLE),
            build_request(PEER_A, &[]),
        )
        .await;
        assert_eq!((response.status().as_u16(), get_header(&response, "retry-after")), (503, None));
    }
}

#[tokio::test(start_paused = true)]
async fn layer_clones_and_services_share_limit() {
    let layers = vec![RateLimitLayer::new(new_keyed_rule("5/min", KeyBy::address())); 4];
    let statuses = join_all((0..20).map(|index| fetch_status(&layers[index % 4], PEER_A))).await;
    assert_eq!(
        (statuses.iter().filter(|&&status| status == 200).count(), layers[0].stats().refused),
        (5, 15)
    );
}

#[tokio::test(start_paused = true)]
async fn single_client_that_obeys_retry_after_is_not_denied_twice() {
    for policy in algorithm_policies(Rate::new(3, ms(7_300))) {
        let layer = RateLimitLayer::new(new_keyed_rule("2/3s", KeyBy::address()))
            .rule(Rule::global(Limiter::new(policy)));
        for _ in 0..50 {
            if let Some(retry_after) =
                get_header(&send_request(&layer, build_request(PEER_A, &[])).await, "retry-after")
            {
                sleep(secs(retry_after.parse().unwrap())).await;
                assert_eq!(fetch_status(&layer, PEER_A).await, 200);
            }
        }
        assert!(layer.stats().refused > 10);
    }
}

#[tokio::test(start_paused = true)]
async fn multiple_rules_charge_all_or_none() {
    let global = new_bucket(0, 3);
    let clients = Keyed::new(Policy::sliding_log(Rate::per_minute(2)));
    let layer = RateLimitLayer::new(Rule::global(global.clone()))
        .rule(Rule::keyed(clients.clone(), KeyBy::address()));
    let statuses =
        join_all([PEER_A, PEER_A, PEER_A, PEER_A, PEER_B, PEER_B].map(|peer| fetch_status(&layer, peer)))
            .await;
    assert_eq!((statuses, clients.stats().total.granted), (vec![200, 200, 429, 429, 200, 429], 3));

    // Each rule alone would admit the request, but their shared parent has only one token.
    let parent = new_bucket(0, 1);
    let build_rule = || {
        Rule::keyed(
            Keyed::builder(bucket_policy(1, 5)).parent(parent.clone()).build().unwrap(),
            KeyBy::address(),
        )
    };
    assert_eq!(
        (
            fetch_status(&RateLimitLayer::new(build_rule()).rule(build_rule()), PEER_A).await,
            parent.available()
        ),
        (429, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn cost_exemption_custom_response_and_quota_headers_combine() {
    let layer = RateLimitLayer::new(
        new_keyed_rule("10/min", KeyBy::address()).cost(|request| 4 * request.headers.len() as u64),
    )
    .rule(Rule::global(new_bucket(100, 100)))
    .exempt(|request| request.headers.contains_key("health"))
    .respond_with(|_, _| Response::builder().status(418).body("later".into()).unwrap())
    .quota_headers();
    let mut summaries = Vec::new();
    for name in ["a", "a", "a", "health"] {
        let response = send_request(&layer, build_request(PEER_A, &[(name, b"")])).await;
        let names = ["x-ratelimit-limit", "x-ratelimit-remaining", "x-ratelimit-reset", "retry-after"];
        summaries.push(format!(
            "{} {}",
            response.status().as_u16(),
            names.map(|name| get_header(&response, name).unwrap_or("-".into())).join(" ")
        ));
    }
    assert_eq!(summaries, ["200 10 6 24 -", "200 10 2 48 -", "418 10 2 48 12", "200 - - - -"]);
    assert_eq!(fetch_status(&layer, PEER_A).await, 200);
}

#[tokio::test(start_paused = true)]
async fn dry_run_counts_denials_and_forwards_requests() {
    let layer = RateLimitLayer::new(new_keyed_rule("2/min", KeyBy::address())).mode(Mode::DryRun);
    assert_eq!(
        (join_all([PEER_A; 5].map(|peer| fetch_status(&layer, peer))).await, layer.stats().refused),
        (vec![200; 5], 3)
    );
}

#[tokio::test(start_paused = true)]
async fn delay_mode_enforces_max_wait_and_max_waiting() {
    for (max_wait, max_waiting) in [(secs(2), 100), (secs(100), 2)] {
        let clients = Keyed::new(bucket_policy(1, 1));
        let layer = RateLimitLayer::new(Rule::keyed(clients.clone(), KeyBy::address()))
            .mode(Mode::Delay { max_wait, max_waiting });
        let started_at = tokio::time::Instant::now();
        let outcomes = join_all(
            [PEER_A, PEER_A, PEER_A, PEER_A, PEER_B]
                .map(async |peer| (fetch_status(&layer, peer).await, started_at.elapsed().as_secs())),
        )
        .await;
        assert_eq!(outcomes, [(200, 0), (200, 1), (200, 2), (429, 0), (200, 0)]);
        assert_eq!(clients.stats().total.refusals(), 1);

        assert!(timeout(ms(500), fetch_status(&layer, PEER_A)).await.is_err());
        assert_eq!(
            (layer.stats().waiting, measure_duration(fetch_status(&layer, PEER_A)).await),
            (0, ms(500))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn breaker_opens_under_sustained_overload_and_closes_after_recovery() {
    let limiter = new_bucket(10, 10);
    let layer = RateLimitLayer::new(Rule::global(limiter.clone()))
        .rule(new_keyed_rule("1/min", KeyBy::address()).cost(|request| request.headers.len() as u64))
        .breaker(secs(2), secs(5), |_| Response::builder().status(203).body("cached".into()).unwrap());
    // Sends a request every 20 ms for `duration_ms`, and returns the number of fallback responses.
    let count_fallbacks = async |duration_ms: u64, headers: &[(&str, &[u8])]| {
        let mut fallback_count = 0;
        for _ in 0..duration_ms / 20 {
            fallback_count +=
                u64::from(send_request(&layer, build_request(PEER_A, headers)).await.status() == 203);
            sleep(ms(20)).await;
        }
        fallback_count
    };
    assert_eq!(
        count_fallbacks(10_000, &[("greedy", b"")]).await,
        0,
        "a keyed rule must not open the breaker"
    );
    assert_eq!(count_fallbacks(2_000, &[]).await, 0);
    sleep(secs(2)).await;
    assert_eq!(count_fallbacks(2_000, &[]).await, 0, "an idle interval must end the saturation");
    assert!((30..50).contains(&count_fallbacks(1_000, &[]).await));

    limiter.charge(60);
    sleep(secs(5)).await;
    assert_eq!(fetch_status(&layer, PEER_B).await, 203);
    sleep(secs(5)).await;
    assert_eq!(fetch_status(&layer, PEER_B).await, 200);
    assert!(layer.stats().fallbacks > 30);
}

#[tokio::test(start_paused = true)]
async fn breaker_affects_only_requests_of_overloaded_rule() {
    let free_limiter = new_bucket(10, 10);
    let new_plan_rule = |limiter, plan: &'static str| {
        Rule::global(limiter).when(move |request| request.headers["plan"] == plan)
    };
    let layer = RateLimitLayer::new(new_plan_rule(free_limiter.clone(), "free"))
        .rule(new_plan_rule(new_bucket(10, 10), "paid"))
        .breaker(secs(2), secs(5), |_| Response::builder().status(203).body("cached".into()).unwrap());
    let fetch_statuses = async || {
        let requests =
            ["paid", "unlimited", "free"].map(|plan| build_request(PEER_A, &[("plan", plan.as_bytes())]));
        join_all(requests.map(async |request| send_request(&layer, request).await.status().as_u16())).await
    };
    free_limiter.charge(200);
    for second in 0..15 {
        assert_eq!(fetch_statuses().await, [200, 200, if second < 2 { 429 } else { 203 }], "at {second} s");
        sleep(secs(1)).await;
    }
    sleep(secs(10)).await;
    assert_eq!(fetch_statuses().await, [200; 3]);
}

#[tokio::test(start_paused = true)]
async fn denial_has_status_200_only_for_grpc_post_with_grpc_status_enabled() {
    let build_layer = || RateLimitLayer::new(new_keyed_rule("blocked", KeyBy::address()));
    for (layer, method, content_type, expected_status) in [
        (build_layer(), "GET", "application/grpc", 429),
        (build_layer(), "POST", "application/grpc", 429),
        (build_layer().grpc_status(), "GET", "application/grpc", 429),
        (build_layer().grpc_status(), "HEAD", "application/grpc", 429),
        (build_layer().grpc_status(), "POST", "application/json", 429),
        (build_layer().grpc_status(), "POST", "application/grpc", 200),
        (build_layer().grpc_status(), "POST", "application/grpc+proto", 200),
    ] {
        let mut request = build_request("192.0.2.1", &[("content-type", content_type.as_bytes())]);
        *request.method_mut() = method.parse().unwrap();
        let response = send_request(&layer, request).await;
        assert_eq!(response.status(), expected_status, "{method} {content_type}");
        if expected_status == 200 {
            assert_eq!(get_header(&response, "grpc-status").as_deref(), Some("8"));
            assert_eq!(get_header(&response, "cache-control").as_deref(), Some("no-store"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn denial_is_not_cacheable_unless_its_responder_says_so() {
    let build_layer = || RateLimitLayer::new(new_keyed_rule("blocked", KeyBy::address()));
    let cacheable_response =
        || Response::builder().header("cache-control", "max-age=1").body("".into()).unwrap();
    for (layer, expected) in [
        (build_layer(), "no-store"),
        (build_layer().status(StatusCode::SERVICE_UNAVAILABLE), "no-store"),
        (build_layer().respond_with(|_, _| Response::default()), "no-store"),
        (build_layer().respond_with(move |_, _| cacheable_response()), "max-age=1"),
        (RateLimitLayer::new(new_keyed_rule("1/s", KeyBy::extension(|&id: &u64| id.into()))), "no-store"),
    ] {
        let response = send_request(&layer, build_request(PEER_A, &[])).await;
        assert_eq!(get_header(&response, "cache-control").as_deref(), Some(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn rule_applies_only_when_every_predicate_holds() {
    let limiter = new_bucket(0, 100);
    let rule = Rule::global(limiter.clone())
        .when(|request| request.headers.contains_key("a"))
        .cost(|request| request.headers["a"].len() as u64)
        .when(|request| request.headers.contains_key("b"));
    // This rule would fail with a 500 if it extracted its key.
    let unused_rule = new_keyed_rule("blocked", KeyBy::extension(|&id: &u64| id.into())).when(|_| false);
    let layer = RateLimitLayer::new(rule).rule(unused_rule);
    for (names, expected_balance) in [(["a", "c"], 100), (["b", "c"], 100), (["a", "b"], 97)] {
        let response =
            send_request(&layer, build_request(PEER_A, &names.map(|name| (name, &b"abc"[..])))).await;
        assert_eq!((response.status().as_u16(), limiter.available()), (200, expected_balance));
    }
}

#[tokio::test(start_paused = true)]
async fn requests_with_priority_pass_beside_busy_waiter() {
    for has_second_rule in [false, true] {
        let root = parse_limiter("200/s");
        spawn_acquire_loops(&root.child_with(Policy::unlimited(), Share::default().priority(-1)), 1, 1);
        let layer = RateLimitLayer::new(Rule::global(root.child(Policy::unlimited())));
        let layer =
            if has_second_rule { layer.rule(new_keyed_rule("100/s", KeyBy::address())) } else { layer };
        for _ in 0..200 {
            sleep(ms(100)).await;
            fetch_status(&layer, PEER_A).await;
        }
        assert!(layer.stats().refused <= 10, "{} of 200 were denied", layer.stats().refused);
        root.set_policy(Policy::blocked());
    }
}
