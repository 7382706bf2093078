//! The identifier of a node and of the path that is debited with it.

/// A node, and the number of its ancestors that are debited with it.
///
/// That is every ancestor, except in a [`PathSegment`](super::PathSegment) of a multi-acquire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct NodeId {
    /// The index in the tree's slab of child nodes, or `u32::MAX` for the root.
    pub(in crate::scheduler) index: u32,
    /// `u32::MAX` means all ancestors.
    pub(super) ancestor_count: u32,
}

impl NodeId {
    pub(crate) const ROOT: Self = Self::with_full_path(u32::MAX);

    /// The node at `index`, with all its ancestors.
    pub(in crate::scheduler) const fn with_full_path(index: u32) -> Self {
        Self { index, ancestor_count: u32::MAX }
    }

    /// The next id on this path, given its node's `parent_index`, or `None` at the root or at the end of a segment.
    #[inline(always)]
    pub(super) fn next_on_path(self, parent_index: u32) -> Option<Self> {
        if self.index == Self::ROOT.index || self.ancestor_count == 0 {
            return None;
        }
        Some(Self {
            index: parent_index,
            ancestor_count: self.ancestor_count - u32::from(!self.has_full_path()),
        })
    }

    #[inline(always)]
    pub(in crate::scheduler) fn has_full_path(self) -> bool {
        self.ancestor_count == u32::MAX
    }
}
