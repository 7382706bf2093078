//! The link utilization of common Tokio usage patterns.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::task::JoinSet;
use tokio_shaper::Throttled;
use tokio_shaper::test::Timeline;

use test_support::paused::*;
use test_support::usage_patterns::{Connect, Socket, USAGE_PATTERNS, UsagePattern};

/// Runs `programs` on a 100 kB/s link that their reads and writes share. Asserts that they obey `policy` and use at
/// least 95% of the rate.
fn assert_link_is_saturated(name: &str, programs: &[UsagePattern], policy: &str) {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        let link = parse_limiter(policy);
        let timeline = Timeline::new();
        let policy = link.policy();
        let connection_timeline = timeline.clone();
        let connect: Connect = Arc::new(move || {
            let (local, peer) = tokio::io::duplex(32_768);
            let local = Throttled::new(connection_timeline.watch(local))
                .limit_reads(link.clone())
                .limit_writes(link.clone());
            std::future::ready([Box::new(local) as Box<dyn Socket>, Box::new(peer)]).boxed()
        });
        let mut tasks = JoinSet::from_iter(programs.iter().map(|program| program(Arc::clone(&connect))));
        let join_result = tokio::time::timeout(secs(30), tasks.join_next()).await;
        assert!(join_result.is_err(), "{name}, under {policy}: a program ended with {join_result:?}");
        timeline.assert_obeys(&policy);
        let utilization_percent = [10, 20].map(|start_second| {
            timeline.during(secs(start_second)..secs(start_second + 10)).per_second() / 1e3
        });
        let summary = format!("{name}, {} under {policy}: {utilization_percent:.1?}%", programs.len());
        println!("{summary}");
        assert!(utilization_percent.iter().all(|&percent| percent >= 95.0), "{summary}");
    });
}

const POLICIES: [&str; 3] = ["100kB/s", "100kB/s,burst=1500", "10kB/100ms,sliding-window"];

#[test]
fn each_usage_pattern_saturates_link_at_low_and_high_concurrency() {
    for (name, program) in USAGE_PATTERNS {
        // One `buffer_unordered` program sleeps for half of the time, so it cannot saturate the link.
        let min_program_count = if name == "buffer_unordered" { 4 } else { 1 };
        for policy in POLICIES {
            assert_link_is_saturated(name, &vec![program; min_program_count], policy);
            assert_link_is_saturated(name, &[program; 20], policy);
        }
    }
}

#[test]
fn mixed_usage_patterns_saturate_link() {
    for policy in POLICIES {
        assert_link_is_saturated("all", &USAGE_PATTERNS.map(|(_, program)| program).repeat(2), policy);
    }
}
