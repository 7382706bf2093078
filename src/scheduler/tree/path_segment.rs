//! Splits the paths of a multi-acquire into disjoint segments.
//!
//! If two paths with a common ancestor waited separately, each could be offered some of the ancestor's tokens
//! and wait indefinitely for the rest. So each run of nodes that lies on the same set of paths is one
//! segment, which makes one request for the sum of those paths' costs.

use std::cmp::Reverse;

use smallvec::SmallVec;

use super::limiter_tree::Tree;
use super::node_id::NodeId;
use crate::time::Nanos;

#[derive(Clone, Copy, Debug)]
pub(crate) struct PathSegment {
    /// The segment's deepest node, with the number of ancestors that belong to the segment.
    pub(crate) node: NodeId,
    pub(crate) cost: u64,
    /// An estimate of the maximum wait for `cost`, once the request is first in the wait queue.
    pub(crate) max_wait_duration: Nanos,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct NodeCost {
    id: NodeId,
    /// The sum of the costs of the paths that include the node.
    tokens: u64,
    path_count: usize,
}

/// The total cost at each node that is on some path of a multi-acquire, sorted by node id.
pub(crate) struct NodeCosts(SmallVec<[NodeCost; 4]>);

impl NodeCosts {
    fn index_of(&self, id: NodeId) -> usize {
        self.0.partition_point(|node_cost| node_cost.id < id)
    }

    /// The total cost at the node `id`, which must be on one of the paths.
    pub(crate) fn cost(&self, id: NodeId) -> u64 {
        self.0[self.index_of(id)].tokens
    }
}

impl Tree {
    /// Sums `costs` at each node, where each cost applies to the whole path of its node.
    pub(crate) fn sum_node_costs(&self, costs: impl Iterator<Item = (NodeId, u64)>) -> NodeCosts {
        let mut node_costs = SmallVec::from_iter(costs.flat_map(|(start_id, tokens)| {
            self.path_ids(start_id).map(move |id| NodeCost { id, tokens, path_count: 1 })
        }));
        node_costs.sort_unstable();
        node_costs.dedup_by(|next: &mut NodeCost, retained: &mut NodeCost| {
            let is_same_node = next.id == retained.id;
            if is_same_node {
                retained.tokens = retained.tokens.saturating_add(next.tokens);
                retained.path_count += 1;
            }
            is_same_node
        });
        NodeCosts(node_costs)
    }

    /// Splits the paths of `costs` into segments, and returns them deepest first. No cost may be zero.
    ///
    /// Each segment adds a reference to its node, as a handle does, which the caller must release.
    pub(crate) fn split_into_segments(&mut self, costs: &[(NodeId, u64)]) -> Vec<PathSegment> {
        let node_costs = self.sum_node_costs(costs.iter().copied());
        let mut has_segment = vec![false; node_costs.0.len()];
        let mut segments_with_depth: Vec<(usize, PathSegment)> = Vec::new();
        for &(start_id, _) in costs {
            let path =
                Vec::from_iter(self.path_ids(start_id).map(|id| &node_costs.0[node_costs.index_of(id)]));
            let mut depth = path.len();
            for run in path.chunk_by(|child, parent| child.path_count == parent.path_count) {
                let NodeCost { id: mut node, tokens: cost, .. } = *run[0];
                let node_index = node_costs.index_of(node);
                if has_segment[node_index] {
                    // An earlier path has already produced this segment and those above it.
                    break;
                }
                has_segment[node_index] = true;
                let max_wait = run
                    .iter()
                    .map(|node_cost| self[node_cost.id].meter.estimate_max_wait(cost))
                    .max()
                    .unwrap_or(0);
                if run.len() < depth {
                    node.ancestor_count = run.len() as u32 - 1;
                }
                segments_with_depth.push((depth, PathSegment { node, cost, max_wait_duration: max_wait }));
                depth -= run.len();
            }
        }
        segments_with_depth.sort_by_key(|&(depth, _)| Reverse(depth));
        for (_, segment) in &segments_with_depth {
            self.add_reference(segment.node);
        }
        segments_with_depth.into_iter().map(|(_, segment)| segment).collect()
    }
}
