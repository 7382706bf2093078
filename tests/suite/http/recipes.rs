//! The recipes of the guides. Each file in `recipes/` is the text of one code block.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{Request, Response};
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_shaper::http::PaceLayer;
use tower::{Layer, ServiceExt, service_fn};

use test_support::paused::*;

#[test]
fn guides_contain_tested_recipes() {
    let api_guide = include_str!("../../../docs/apis.md");
    assert!(include_str!("../../../docs/http.md").contains(include_str!("recipes/plans.rs")));
    assert!(api_guide.contains(include_str!("recipes/github.rs")));
    assert!(api_guide.contains(include_str!("recipes/discord.rs")));
}

/// A server with one fixed window per bucket, which starts at the bucket's first request.
#[derive(Clone, Default)]
struct MockServer(Arc<Mutex<HashMap<&'static str, BucketState>>>);

#[derive(Clone, Copy)]
struct BucketState {
    window_ends_at: Instant,
    used_count: u64,
    success_count: u64,
    denial_count: u64,
}

/// The name, the limit and the window of a bucket.
type Bucket = (&'static str, u64, Duration);

impl MockServer {
    fn respond(&self, (name, limit, window): Bucket) -> Response<()> {
        let now = Instant::now();
        let mut buckets = self.0.lock().unwrap();
        let unused_state =
            BucketState { window_ends_at: now, used_count: 0, success_count: 0, denial_count: 0 };
        let state = buckets.entry(name).or_insert(unused_state);
        if now >= state.window_ends_at {
            state.window_ends_at = now + window;
            state.used_count = 0;
        }
        let is_admitted = state.used_count < limit;
        state.used_count += u64::from(is_admitted);
        state.success_count += u64::from(is_admitted);
        state.denial_count += u64::from(!is_admitted);
        let response = Response::builder()
            .status(if is_admitted { 200 } else { 429 })
            .header("x-ratelimit-remaining", limit - state.used_count)
            .header("x-ratelimit-reset", (state.window_ends_at - now).as_secs_f64().to_string());
        response.body(()).unwrap()
    }

    /// Sends one request through `layer`. It reaches `bucket` after 10 ms, and its response takes 10 ms more.
    async fn send_request(&self, layer: &PaceLayer, path: &str, bucket: Bucket) {
        let server = self.clone();
        let service = service_fn(move |_| {
            let server = server.clone();
            async move {
                sleep(ms(10)).await;
                let response = server.respond(bucket);
                sleep(ms(10)).await;
                Ok::<_, Infallible>(response)
            }
        });
        layer.layer(service).oneshot(Request::get(path).body(()).unwrap()).await.unwrap();
    }

    /// Runs one loop of requests for each of `workers`, and cancels them after `duration`.
    async fn run_workers(&self, layer: &PaceLayer, workers: &[(&str, Bucket)], duration: Duration) {
        let loops = workers.iter().map(async |&(path, bucket)| {
            loop {
                self.send_request(layer, path, bucket).await;
            }
        });
        timeout(duration, join_all(loops)).await.unwrap_err();
    }

    /// Returns the numbers of successes and denials of the bucket `name`.
    fn get_counts(&self, name: &str) -> (u64, u64) {
        let state = self.0.lock().unwrap()[name];
        (state.success_count, state.denial_count)
    }
}

mod plans {
    use test_support::http::{get_header, send_request};

    use super::{Request, secs, sleep};

    include!("recipes/plans.rs");

    /// Returns the status of one request, and the limit that its response reports.
    async fn fetch_status_and_limit(layer: &RateLimitLayer, id: u64, is_paid: bool) -> (u16, u64) {
        let request = Request::get("/").extension(Account { id, is_paid }).body(()).unwrap();
        let response = send_request(layer, request).await;
        (response.status().as_u16(), get_header(&response, "x-ratelimit-limit").unwrap().parse().unwrap())
    }

    #[tokio::test(start_paused = true)]
    async fn plan_change_applies_to_next_request() {
        let layer =
            build_plan_layer(Keyed::new("2/min".parse().unwrap()), Keyed::new("5/min".parse().unwrap()));
        for (is_paid, limit) in [(false, 2), (true, 5)] {
            for _ in 0..limit {
                assert_eq!(fetch_status_and_limit(&layer, 1, is_paid).await, (200, limit));
            }
            assert_eq!(fetch_status_and_limit(&layer, 1, is_paid).await, (429, limit));
        }
        assert_eq!(fetch_status_and_limit(&layer, 1, false).await, (429, 2));
        assert_eq!(fetch_status_and_limit(&layer, 2, false).await, (200, 2));
        sleep(secs(12)).await;
        assert_eq!(fetch_status_and_limit(&layer, 1, true).await, (200, 5));
        assert_eq!(send_request(&layer, Request::new(())).await.status(), 500);
    }

    #[tokio::test(start_paused = true)]
    async fn keys_of_idle_accounts_are_freed() {
        let [free_accounts, paid_accounts] = ["60/min", "600/min"]
            .map(|policy| Keyed::builder(policy.parse().unwrap()).max_keys(1_000).build().unwrap());
        let layer = build_plan_layer(free_accounts.clone(), paid_accounts.clone());
        for id in 0..4_000 {
            assert_eq!(fetch_status_and_limit(&layer, id, id % 2 == 0).await.0, 200);
        }
        assert!(free_accounts.len() + paid_accounts.len() <= 2_000);
        sleep(secs(86_400)).await;
        for is_paid in [false, true] {
            fetch_status_and_limit(&layer, 0, is_paid).await;
        }
        assert_eq!((free_accounts.len(), paid_accounts.len()), (1, 1));
    }
}

mod github {
    use super::{Bucket, Duration, MockServer, join_all, measure_duration, ms, secs};

    include!("recipes/github.rs");

    const CORE: Bucket = ("core", 5_000, Duration::from_secs(3_600));
    const SEARCH: Bucket = ("search", 30, Duration::from_secs(60));
    const CODE_SEARCH: Bucket = ("code_search", 10, Duration::from_secs(60));

    #[tokio::test(start_paused = true)]
    async fn report_for_search_does_not_delay_other_routes() {
        let layer = build_github_layer().unwrap();
        let server = MockServer::default();
        server.send_request(&layer, "/search/issues?q=a", SEARCH).await;
        let requests = (0..100).map(|_| server.send_request(&layer, "/repos/a/search/issues", CORE));
        assert_eq!(measure_duration(join_all(requests)).await, ms(20));
    }

    #[tokio::test(start_paused = true)]
    async fn each_resource_gets_its_remaining_quota_without_denials() {
        let layer = build_github_layer().unwrap();
        let server = MockServer::default();
        // Another program has used most of this hour's quota.
        for _ in 0..4_900 {
            server.respond(CORE);
        }
        let workers = [("/user", CORE), ("/search/issues", SEARCH), ("/search/code", CODE_SEARCH)].repeat(4);
        server.run_workers(&layer, &workers, secs(590)).await;
        let counts = ["core", "search", "code_search"].map(|name| server.get_counts(name));
        assert_eq!(counts, [(5_000, 0), (300, 0), (100, 0)]);
    }
}

mod discord {
    use super::super::clients::measure_request_ms;
    use super::{MockServer, Request, join_all, measure_duration, secs};

    include!("recipes/discord.rs");

    #[test]
    fn route_retains_only_top_level_id() {
        for (path, expected) in [
            ("/api/v10/channels/1/messages/2?limit=3", "GET/api/v10/channels/1/messages/*"),
            ("/channels/1/messages/2/reactions/%F0/@me", "GET/channels/1/messages/*/reactions/*/@me"),
            ("/guilds/1/members/2", "GET/guilds/1/members/*"),
            ("/webhooks/1/token", "GET/webhooks/1/token"),
        ] {
            assert_eq!(extract_route(&Request::get(path).body(()).unwrap().into_parts().0), expected);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn each_channel_gets_its_rate_without_denials() {
        let layer = build_discord_layer().unwrap();
        let server = MockServer::default();
        let workers = [
            ("/channels/1/messages/7", ("first", 5, secs(5))),
            ("/channels/1/messages/8", ("first", 5, secs(5))),
            ("/channels/2/messages/9", ("second", 2, secs(10))),
        ];
        server.run_workers(&layer, &workers, secs(99)).await;
        assert_eq!([server.get_counts("first"), server.get_counts("second")], [(100, 0), (20, 0)]);
    }

    #[tokio::test(start_paused = true)]
    async fn global_limit_and_global_denial_apply_to_every_route() {
        let layer = build_discord_layer().unwrap();
        let paths = Vec::from_iter((0..150).map(|channel| format!("/channels/{channel}")));
        let requests = paths.iter().map(|path| measure_request_ms(&layer, path, 200, &[]));
        assert_eq!(measure_duration(join_all(requests)).await.as_secs(), 2);

        measure_request_ms(&layer, "/channels/1", 429, &[("retry-after", "30")]).await;
        assert_eq!(measure_request_ms(&layer, "/channels/2", 200, &[]).await, 0);
        measure_request_ms(
            &layer,
            "/channels/3",
            429,
            &[("retry-after", "7"), ("x-ratelimit-global", "true")],
        )
        .await;
        assert_eq!(measure_request_ms(&layer, "/channels/4", 200, &[]).await, 7_000);
    }
}
