//! The rate caps that are in force in one tree.
//!
//! A lease or a controller sets a rate cap. Of the policy and all the rate caps, the lowest applies.

use std::collections::BTreeMap;

use super::node_id::NodeId;
use crate::policy::{CapKind, LeaseCap, Policy, clamp_policy, clamp_rate};
use crate::time::{NEVER, Nanos};

/// The rate caps of one tree. Few trees have any.
#[derive(Debug, Default)]
pub(crate) struct RateCaps {
    /// Only the nodes that have a lease or a controller.
    pub(crate) nodes: BTreeMap<NodeId, NodeRateCaps>,
    /// The future values of the root's lease with their start times, latest first.
    pub(crate) lease_changes: Vec<(Nanos, LeaseCap)>,
    /// The last window policy that was set on the leased root. It was not applied: only a bucket can be
    /// leased.
    pub(crate) rejected_policy: Option<Policy>,
}

impl RateCaps {
    /// The time of the next change to the root's lease, or `NEVER`.
    pub(crate) fn lease_deadline(&self) -> Nanos {
        self.lease_changes.last().map_or(NEVER, |&(starts_at, _)| starts_at)
    }
}

/// The rate caps of one node.
#[derive(Debug)]
pub(crate) struct NodeRateCaps {
    /// The policy that the user set. The node itself stores the [capped
    /// policy](Self::compute_primary_policy).
    pub(crate) configured_policy: Policy,
    pub(crate) lease: Option<LeaseCap>,
    /// Each controller's id and rate cap.
    pub(crate) controller_caps: Vec<(u64, CapKind)>,
}

impl NodeRateCaps {
    /// Returns the configured policy as limited by the lease and by the lowest [`CapKind::Rate`].
    pub(crate) fn compute_primary_policy(&self) -> Policy {
        let leased_policy = match &self.lease {
            Some(lease) => lease.apply_to(&self.configured_policy),
            None => self.configured_policy.clone(),
        };
        let rates = self.controller_caps.iter().filter_map(|(_, cap)| match cap {
            CapKind::Rate(rate) => Some(*rate),
            CapKind::Policy(_) => None,
        });
        match rates.min_by(|left, right| left.as_per_second().total_cmp(&right.as_per_second())) {
            Some(max_rate) => clamp_rate(leased_policy, max_rate),
            None => leased_policy,
        }
    }

    /// Combines every [`CapKind::Policy`] into the policy of the secondary meter. Returns `None` if there are
    /// none.
    pub(crate) fn compute_secondary_policy(&self) -> Option<Policy> {
        let mut policies = self.controller_caps.iter().filter_map(|(_, cap)| match cap {
            CapKind::Policy(policy) => Some(policy),
            CapKind::Rate(_) => None,
        });
        let first_policy = policies.next()?;
        Some(policies.fold(first_policy.clone(), clamp_policy))
    }
}
