//! Metrics have the expected values, and counters never decrease.

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::time::sleep;
use tokio_shaper::config::{Document, Limits};
use tokio_shaper::metrics::Collector;
use tokio_shaper::{Keyed, Policy};

use test_support::paused::*;

struct Scraper {
    collector: Collector,
    recorder: PrometheusRecorder,
}

impl Scraper {
    fn new(collector: Collector) -> Self {
        Self { collector, recorder: PrometheusBuilder::new().build_recorder() }
    }

    /// Collects, and returns the value of `metric` for the limiter or queue called `name`.
    fn scrape_metric(&self, metric: &str, name: &str) -> f64 {
        let label = if metric.starts_with("queue") { "queue" } else { "limiter" };
        metrics::with_local_recorder(&self.recorder, || self.collector.collect());
        let exposition = self.recorder.handle().render();
        let series_prefix = format!("tokio_shaper_{metric}{{{label}=\"{name}\"}} ");
        exposition
            .lines()
            .find_map(|line| line.strip_prefix(&series_prefix))
            .unwrap_or_else(|| panic!("no line starts with {series_prefix:?}"))
            .parse()
            .unwrap()
    }
}

#[tokio::test(start_paused = true)]
async fn granted_tokens_count_only_when_not_refundable() {
    let parent = new_bucket(1_000, 1_000);
    let keyed = Keyed::<u8>::builder(bucket_policy(1_000, 1_000)).parent(parent.clone()).build().unwrap();
    let scraper =
        Scraper::new(Collector::new().limiter("parent", parent.clone()).keyed("keyed", keyed.clone()));
    let scrape_granted_tokens =
        || ["parent", "keyed"].map(|name| scraper.scrape_metric("granted_tokens_total", name));

    let grant = keyed.reserve(&1, 900..=900).await;
    assert_eq!((scrape_granted_tokens(), parent.stats().granted), ([0.0; 2], 900));
    grant.settle(10);
    keyed.try_acquire(&1, 5).unwrap();
    drop(keyed.reserve(&1, 5..=5).await);
    assert_eq!(scrape_granted_tokens(), [20.0; 2]);

    let _blocked_sibling = spawn_acquire_loops(&parent.child(Policy::blocked()), 1, 1);
    let cancelled_waiter = spawn_waiter(&keyed.limiter(&1), 9_000).await;
    let completed_waiter = spawn_waiter(&keyed.limiter(&2), 3_000).await;
    sleep(secs(2)).await;
    assert_eq!(scrape_granted_tokens(), [20.0; 2]);
    cancelled_waiter.abort();
    completed_waiter.await.unwrap();
    assert_eq!((scrape_granted_tokens(), parent.stats().unsettled), ([3_020.0; 2], 0));
}

#[tokio::test(start_paused = true)]
async fn waited_seconds_reports_subsecond_wait() {
    let limiter = new_drained_bucket(10, 4);
    limiter.acquire(4).await;
    assert_eq!(
        Scraper::new(Collector::new().limiter("a", limiter)).scrape_metric("waited_seconds", "a"),
        0.4
    );
}

#[tokio::test(start_paused = true)]
async fn counters_continue_when_name_is_removed_and_added_again() {
    let build_document = |name| {
        Document::from_toml(&format!("limiters.{name}.policy = '9/s'\nkeyed.k{name}.policy = '9/s'")).unwrap()
    };
    let limits = Limits::new(&build_document("a")).unwrap();
    let scraper = Scraper::new(Collector::new().limits(limits.clone()));
    for (tokens, expected_total) in [(9, 9.0), (2, 11.0), (3, 14.0)] {
        limits.limiter("a").unwrap().try_acquire(tokens).unwrap();
        limits.keyed("ka").unwrap().try_acquire(&"ada".into(), tokens).unwrap();
        assert_eq!(
            ["a", "ka"].map(|name| scraper.scrape_metric("granted_tokens_total", name)),
            [expected_total; 2]
        );
        sleep(secs(2)).await;
        limits.apply(&build_document("b")).and(limits.apply(&build_document("a"))).unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn queue_reports_depth_cost_age_and_rejections() {
    let (sender, _receiver) = tokio_shaper::queue::Builder::new(2).cost(|_| 7).paced(new_bucket(1, 1));
    let scraper = Scraper::new(Collector::new().queue("a", sender.monitor()));
    for item in 0..3 {
        _ = sender.try_send(item);
    }
    sleep(ms(500)).await;
    let values = ["depth", "cost_tokens", "age_seconds", "rejected_total"]
        .map(|name| scraper.scrape_metric(&format!("queue_{name}"), "a"));
    assert_eq!(values, [2.0, 14.0, 0.5, 1.0]);
}

#[tokio::test(start_paused = true)]
async fn queue_reports_items_in_flight() {
    let (sender, receiver) =
        tokio_shaper::queue::Builder::new(9).fair_with_permits(Keyed::new(Policy::unlimited()), 2);
    let scraper = Scraper::new(Collector::new().queue("a", receiver.monitor()));
    sender.try_send(0_u8, ()).unwrap();
    let received = receiver.recv().await;
    assert_eq!(scraper.scrape_metric("queue_in_flight", "a"), 1.0);
    drop(received);
    assert_eq!(scraper.scrape_metric("queue_in_flight", "a"), 0.0);
}
