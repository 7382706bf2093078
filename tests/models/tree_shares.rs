//! Compares the rates in random trees with a fluid model of weighted max-min fairness, which has no queues or
//! dispatches.

use fastrand::Rng;
use tokio::runtime::Builder;
use tokio::time::sleep;
use tokio_shaper::test::Timeline;
use tokio_shaper::{Limiter, Policy, Rate, Share};

use test_support::paused::*;

/// The rate of the root, in tokens per second.
const LINK_RATE: u64 = 100_000;

struct ModelNode {
    limiter: Limiter,
    ceiling: f64,
    weight: f64,
    priority: i16,
    guarantee: f64,
    children: Vec<ModelNode>,
    /// The flows of a leaf. Empty for an idle leaf and for an interior node.
    flows: Vec<Timeline>,
}

/// Builds a random subtree under `parent`, and spawns the flows of its leaves.
fn build_subtree(rng: &mut Rng, parent: &Limiter, depth: u32) -> ModelNode {
    let ceiling = rng.bool().then(|| rng.u64(LINK_RATE / 20..LINK_RATE));
    // A node with a ceiling needs enough burst or slack to accrue tokens while its siblings are dispatched.
    let policy = ceiling.map_or(Policy::unlimited(), |rate| match rng.usize(..3) {
        0 => bucket_policy(rate, 1).slack(ms(50)),
        1 => bucket_policy(rate, rate / 25),
        _ => bucket_policy(rate, rate / 10),
    });
    let weight = rng.u32(1..6);
    let priority = [0, 0, 0, 1, -1][rng.usize(..5)];
    let guarantee = if rng.u8(..4) == 0 { rng.u64(LINK_RATE / 50..LINK_RATE / 2) } else { 0 };
    let share = Share::default().weight(weight).priority(priority).guaranteed(Rate::per_second(guarantee));
    let limiter = parent.child_with(policy, share);
    let mut children = Vec::new();
    let mut flows = Vec::new();
    match rng.u8(..if depth < 3 { 10 } else { 6 }) {
        0 => {}
        1..4 => flows.push(spawn_writer(&limiter, 40)),
        4 => flows.extend((0..5).map(|_| spawn_writer(&limiter, 8 * KIB))),
        5 => flows.push(spawn_acquire_loops(&limiter, 20, 20)),
        _ => children
            .extend((0..rng.u8(1..4)).map(|_| build_subtree(rng, &limiter, depth + 1)).collect::<Vec<_>>()),
    }
    let ceiling = ceiling.map_or(f64::MAX, |rate| rate as f64);
    ModelNode {
        limiter,
        ceiling,
        weight: weight.into(),
        priority,
        guarantee: guarantee as f64,
        children,
        flows,
    }
}

/// Water-filling: bisects for the highest level at which the rates from `rates_at_level` sum to at most
/// `supplied_rate`, and returns those rates.
fn allocate_rates(supplied_rate: f64, rates_at_level: impl Fn(f64) -> Vec<f64>) -> Vec<f64> {
    let mut low = 0.0;
    let mut high = 1e7;
    for _ in 0..80 {
        let level = (low + high) / 2.0;
        if rates_at_level(level).iter().sum::<f64>() > supplied_rate {
            high = level;
        } else {
            low = level;
        }
    }
    rates_at_level(low)
}

impl ModelNode {
    /// Returns the rate that this subtree would consume under an unlimited parent.
    fn compute_demand(&self) -> f64 {
        let child_demand: f64 = self.children.iter().map(Self::compute_demand).sum();
        self.ceiling.min(if self.flows.is_empty() { child_demand } else { 1e6 })
    }

    /// Merges the timelines of all flows in this subtree.
    fn merge_timelines(&self) -> Timeline {
        let child_timelines: Vec<_> = self.children.iter().map(Self::merge_timelines).collect();
        Timeline::merge(child_timelines.iter().chain(&self.flows))
    }

    /// Asserts that this node's rate is within 2% of `expected_rate`, then divides that rate among the children as
    /// the model specifies and checks each of them.
    fn assert_rates(&self, expected_rate: f64, path: &str) {
        let timeline = self.merge_timelines();
        let rate = timeline.during(secs(5)..secs(35)).total() as f64 / 30.0;
        assert!(
            (rate - expected_rate).abs() <= 0.02 * expected_rate.max(LINK_RATE as f64 / 100.0),
            "{path}: measured {rate:.0}/s, expected {expected_rate:.0}/s"
        );
        timeline.assert_obeys(&self.limiter.policy());

        let children = &self.children;
        // Allocate the guarantees first, then the remainder by weight in descending order of priority.
        let mut allocated_rates = allocate_rates(expected_rate, |level| {
            children.iter().map(|node| (node.guarantee * level.min(1.0)).min(node.compute_demand())).collect()
        });
        for priority in [1, 0, -1] {
            allocated_rates = allocate_rates(expected_rate, |level| {
                let compute_rate = |(node, &min_rate): (&ModelNode, &f64)| {
                    if node.priority == priority {
                        (node.weight * level).max(min_rate).min(node.compute_demand())
                    } else {
                        min_rate
                    }
                };
                children.iter().zip(&allocated_rates).map(compute_rate).collect()
            });
        }
        for (index, (node, expected_rate)) in children.iter().zip(allocated_rates).enumerate() {
            node.assert_rates(expected_rate, &format!("{path}/{index}"));
        }
    }
}

#[test]
fn random_tree_rates_match_max_min_model() {
    for seed in seed_range(100) {
        Builder::new_current_thread().enable_time().start_paused(true).build().unwrap().block_on(async {
            let mut rng = Rng::with_seed(seed);
            let limiter = new_bucket(LINK_RATE, [1, LINK_RATE / 50, LINK_RATE / 10][rng.usize(..3)]);
            let children = (0..rng.u8(2..5)).map(|_| build_subtree(&mut rng, &limiter, 1)).collect();
            let root = ModelNode {
                limiter,
                ceiling: LINK_RATE as f64,
                weight: 1.0,
                priority: 0,
                guarantee: 0.0,
                children,
                flows: Vec::new(),
            };
            sleep(secs(35)).await;
            root.assert_rates(root.compute_demand(), &format!("seed {seed}: root"));
        });
    }
}
