//! Export of limiter statistics through the `metrics` crate. Requires the `metrics` feature.
//!
//! Statistics are read at collection time, so metrics add no cost to a request. The
//! [guide](crate::guide::production) lists the metrics and the alert rules.
//!
//! ```
//! use tokio_shaper::Limiter;
//! use tokio_shaper::metrics::Collector;
//!
//! let link = Limiter::new("10MB/s".parse().unwrap());
//! let collector = Collector::new().limiter("link", link);
//! // In the handler of /metrics, before the exporter renders:
//! collector.collect();
//! ```

use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use metrics::{counter, describe_counter, describe_gauge, gauge};

use crate::denied::DeniedKind;
use crate::keyed::{Keyed, KeyedStats};
use crate::limiter::Limiter;
use crate::policy::Policy;
use crate::stats::Stats;

/// A set of limiters, queues and stores whose statistics are published as metrics.
///
/// A limiter's name is the value of the `limiter` label. A client key is never used as a label.
#[derive(Clone, Default)]
#[must_use]
pub struct Collector(Vec<Arc<dyn Fn() + Send + Sync>>);

/// Describes the counter or gauge `tokio_shaper_$name` with `$help`, and sets it to `$value`.
macro_rules! publish {
    (counter $name:literal, $help:literal, $value:expr $(, $label:literal => $label_value:expr)*) => {{
        describe_counter!(concat!("tokio_shaper_", $name), $help);
        counter!(concat!("tokio_shaper_", $name) $(, $label => $label_value.to_owned())*).absolute($value);
    }};
    (gauge $name:literal, $help:literal, $value:expr $(, $label:literal => $label_value:expr)*) => {{
        describe_gauge!(concat!("tokio_shaper_", $name), $help);
        gauge!(concat!("tokio_shaper_", $name) $(, $label => $label_value.to_owned())*).set($value as f64);
    }};
}

impl Collector {
    /// Creates an empty collector.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a callback that `collect` calls with `name`.
    fn with_publisher(mut self, name: &str, publish: impl Fn(&str) + Send + Sync + 'static) -> Self {
        let name = name.to_owned();
        self.0.push(Arc::new(move || publish(&name)));
        self
    }

    /// Adds `limiter`, with `name` as its `limiter` label.
    pub fn limiter(self, name: &str, limiter: Limiter) -> Self {
        self.with_publisher(name, move |name| {
            publish_stats(name, limiter.stats(), &limiter.effective_policy())
        })
    }

    /// Adds a keyed limit, with its statistics summed over all keys.
    pub fn keyed<K: Hash + Eq + Send + 'static>(self, name: &str, keyed: Keyed<K>) -> Self {
        self.with_publisher(name, move |name| publish_keyed_stats(name, keyed.stats(), &keyed.policy()))
    }

    /// Adds every entry of the active document, and the reload statistics.
    ///
    /// A keyed limit that has the same name as a limiter is published as `keyed.NAME`.
    #[cfg(feature = "config")]
    pub fn limits(self, limits: crate::config::Limits) -> Self {
        let stats_by_name =
            std::sync::Mutex::new(std::collections::HashMap::<String, CumulativeStats>::new());
        self.with_publisher("", move |_| {
            let active_limits = limits.active_limits();
            let reload_stats = limits.stats();
            let mut stats_by_name = crate::sys::lock(&stats_by_name);
            for (name, entry) in &active_limits.limiters {
                let stats = KeyedStats { total: entry.handle.stats(), ..KeyedStats::default() };
                let stats = stats_by_name.entry(name.clone()).or_default().update(entry.instance_id, stats);
                publish_stats(name, stats.total, &entry.handle.effective_policy());
            }
            for (name, entry) in &active_limits.keyed {
                let is_name_shared = active_limits.limiters.contains_key(name);
                let label = if is_name_shared { format!("keyed.{name}") } else { name.clone() };
                let cumulative_stats = stats_by_name.entry(label.clone()).or_default();
                let stats = cumulative_stats.update(entry.instance_id, entry.handle.stats());
                publish_keyed_stats(&label, stats, &entry.handle.policy());
            }
            publish_reload_stats(&reload_stats);
        })
    }

    /// Adds a queue, under the `queue` label. For token and wait metrics, also add its limiter.
    pub fn queue(self, name: &str, queue: crate::queue::Monitor) -> Self {
        self.with_publisher(name, move |name| {
            let stats = queue.stats();
            publish!(gauge "queue_depth", "Items that are queued.", stats.depth, "queue" => name);
            publish!(gauge "queue_cost_tokens", "Total cost of the queued items.", stats.cost, "queue" => name);
            publish!(gauge "queue_in_flight", "Received items whose permit has not been dropped.", stats.in_flight, "queue" => name);
            publish!(gauge "queue_age_seconds", "Age of the oldest queued item.", stats.age.as_secs_f64(), "queue" => name);
            publish!(counter "queue_rejected_total", "Items that were rejected and returned to the sender.", stats.rejected, "queue" => name);
            for (count, cause) in [(stats.expired, "expired"), (stats.displaced, "displaced")] {
                publish!(counter "queue_dropped_total", "Items that were dropped, by cause.", count, "queue" => name, "cause" => cause);
            }
        })
    }

    /// Adds the health and call statistics of a Redis store, under the `store` label.
    #[cfg(feature = "redis")]
    pub fn store(self, name: &str, store: crate::redis::Store) -> Self {
        self.with_publisher(name, move |name| {
            let stats = store.stats();
            publish!(gauge "redis_up", "Whether Redis can decide calls.", u8::from(stats.healthy), "store" => name);
            publish!(counter "redis_calls_total", "Script calls that were attempted.", stats.calls, "store" => name);
            publish!(counter "redis_failures_total", "Script calls that failed or timed out.", stats.failures, "store" => name);
            publish!(gauge "redis_backlog", "Calls that are queued in this process.", stats.backlog, "store" => name);
            publish!(counter "redis_overloaded_total", "Calls that were not sent because the backlog was full.", stats.overloaded, "store" => name);
            publish!(gauge "redis_lapsed_leases", "Leases that have expired.", stats.lapsed_leases, "store" => name);
        })
    }

    /// Adds this process's statistics for a limit in Redis. For a keyed limit, pass the handle of any key.
    #[cfg(feature = "redis")]
    pub fn exact(self, name: &str, limiter: crate::redis::ExactLimiter) -> Self {
        self.with_publisher(name, move |name| publish_stats(name, limiter.stats(), &limiter.policy()))
    }

    /// Publishes the current statistics to the installed recorder. Call it before each scrape, or periodically.
    pub fn collect(&self) {
        self.0.iter().for_each(|publish| publish());
    }
}

/// The statistics published under one name, summed over all limiters that have had that name.
///
/// A reload may bind the name to a new limiter, whose statistics start at zero, but counters must not decrease.
#[cfg(feature = "config")]
#[derive(Default)]
struct CumulativeStats {
    /// Identifies the limiter that had the name at the last update.
    instance_id: u64,
    /// The sum over the limiters that had the name before that one.
    baseline: KeyedStats,
    last_published: KeyedStats,
}

#[cfg(feature = "config")]
impl CumulativeStats {
    /// Returns `stats`, which are those of the limiter `instance_id`, plus the counts of its predecessors.
    fn update(&mut self, instance_id: u64, mut stats: KeyedStats) -> KeyedStats {
        if self.instance_id != instance_id {
            self.instance_id = instance_id;
            self.baseline = self.last_published;
            // `waiters` is a gauge, so it does not carry over.
            self.baseline.total.waiters = 0;
        }
        stats.total.merge(&self.baseline.total);
        stats.overflowed += self.baseline.overflowed;
        self.last_published = stats;
        stats
    }
}

#[cfg(feature = "config")]
fn publish_reload_stats(stats: &crate::config::ReloadStats) {
    publish!(counter "reloads_total", "Documents of limits that were applied.", stats.applied);
    publish!(counter "reload_failures_total", "Documents of limits that were rejected or unreadable.", stats.failed);
    publish!(gauge "last_reload_successful", "Whether the latest document was applied.", u8::from(stats.error.is_none()));
}

fn publish_stats(name: &str, stats: Stats, policy: &Policy) {
    let tokens_per_second = match policy.rate() {
        Some(rate) => rate.as_per_second(),
        // Only `blocked` and `unlimited` have no rate.
        None if policy.burst() == 0 => 0.0,
        None => f64::INFINITY,
    };
    publish!(gauge "limit_tokens_per_second", "The effective rate, after any rate caps.", tokens_per_second, "limiter" => name);
    publish!(counter "granted_tokens_total", "Tokens that were granted, and can no longer be refunded.", stats.settled_tokens(), "limiter" => name);
    publish!(counter "refused_tokens_total", "Total cost of the denied requests.", stats.refused, "limiter" => name);
    publish!(counter "ran_dry_total", "Times that the balance became exhausted.", stats.ran_dry, "limiter" => name);
    // This is a gauge because the `metrics` crate's counters are integers.
    publish!(gauge "waited_seconds", "Total time that callers have waited. It never decreases.", stats.waited.as_secs_f64(), "limiter" => name);
    publish!(gauge "waiters", "Callers that are waiting.", stats.waiters, "limiter" => name);
    for (kind, label) in [
        (DeniedKind::Exhausted, "exhausted"),
        (DeniedKind::Queued, "queued"),
        (DeniedKind::TooLarge, "too_large"),
        (DeniedKind::Paused, "paused"),
        (DeniedKind::Blocked, "blocked"),
        (DeniedKind::TimedOut, "timed_out"),
        (DeniedKind::Unavailable, "unavailable"),
        (DeniedKind::Overloaded, "overloaded"),
    ] {
        publish!(counter "refusals_total", "Denied requests, by kind.", stats.refusals_of(kind), "limiter" => name, "kind" => label);
    }
}

fn publish_keyed_stats(name: &str, stats: KeyedStats, policy: &Policy) {
    publish_stats(name, stats.total, policy);
    publish!(gauge "keys", "Keys that are stored.", stats.keys, "limiter" => name);
    publish!(counter "overflowed_calls_total", "Calls for a new key while the key count was at max_keys.", stats.overflowed, "limiter" => name);
}

impl fmt::Debug for Collector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collector").finish_non_exhaustive()
    }
}
