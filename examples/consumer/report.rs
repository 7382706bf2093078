//! The table of the busiest tenants, which is printed to standard error once per second.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime};

use tokio_shaper::queue::{Monitor, QueueStats};

/// One tenant's statistics since the last report.
#[derive(Default)]
struct TenantStats {
    message_count: u64,
    /// The maximum time from publishing a message to acknowledging it.
    max_delay: Duration,
}

#[derive(Clone, Default)]
pub(crate) struct Report(Arc<Mutex<BTreeMap<String, TenantStats>>>);

impl Report {
    /// Spawns the task that prints the report.
    pub(crate) fn start(queue: Monitor) -> Self {
        let report = Self::default();
        let task_report = report.clone();
        tokio::spawn(async move {
            loop {
                let start = Instant::now();
                tokio::time::sleep(Duration::from_secs(1)).await;
                task_report.print_and_reset(start.elapsed(), queue.stats());
            }
        });
        report
    }

    /// Records that a message of `tenant` has just been acknowledged.
    pub(crate) fn record_message(&self, tenant: String, published_at: SystemTime) {
        let mut stats_by_tenant = self.lock();
        let tenant_stats = stats_by_tenant.entry(tenant).or_default();
        tenant_stats.message_count += 1;
        tenant_stats.max_delay = tenant_stats.max_delay.max(published_at.elapsed().unwrap_or_default());
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<String, TenantStats>> {
        self.0.lock().expect("the statistics mutex is not poisoned")
    }

    /// Prints the ten busiest tenants of the last `report_interval`, and resets the statistics.
    fn print_and_reset(&self, report_interval: Duration, queue_stats: QueueStats) {
        let mut rows = Vec::from_iter(std::mem::take(&mut *self.lock()));
        rows.sort_by_key(|(_, tenant_stats)| std::cmp::Reverse(tenant_stats.message_count));
        let mut text = format!("{:<20} {:>10} {:>14}\n", "tenant", "per second", "max delay");
        for (tenant, TenantStats { message_count, max_delay }) in rows.iter().take(10) {
            text += &format!(
                "{:<20} {:>10.1} {max_delay:>14.1?}\n",
                tenant.escape_debug().to_string(),
                *message_count as f64 / report_interval.as_secs_f64()
            );
        }
        text += &format!(
            "{} tenants served; {} queued; {} in flight; {} rejected in total\n",
            rows.len(),
            queue_stats.depth,
            queue_stats.in_flight,
            queue_stats.rejected
        );
        // Clear the previous report, unless the messages are printed to the terminal too.
        let clear_sequence = if std::io::stderr().is_terminal() && !std::io::stdout().is_terminal() {
            "\x1b[2J\x1b[H"
        } else {
            ""
        };
        _ = writeln!(std::io::stderr(), "{clear_sequence}{text}");
    }
}
