//! The grants of a request that has not been admitted yet.

use smallvec::SmallVec;

use crate::limiter::Grant;

/// A local or a remote grant, with the index of the rule that issued it.
pub(super) struct RuleGrant<G> {
    pub(super) rule_index: usize,
    pub(super) grant: G,
}

/// The grants that the local rules issued to one request.
pub(super) type LocalGrants = SmallVec<[RuleGrant<Grant>; 1]>;

/// The local grants of a request that a later rule may still deny. Dropping this refunds them in reverse order.
#[derive(Default)]
pub(super) struct PendingGrants(LocalGrants);

impl PendingGrants {
    #[inline]
    pub(super) fn push(&mut self, rule_index: usize, grant: Grant) {
        self.0.push(RuleGrant { rule_index, grant });
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the grants of an admitted request. From then on, dropping a grant leaves its tokens charged.
    #[inline]
    pub(super) fn into_admitted(mut self) -> LocalGrants {
        std::mem::take(&mut self.0)
    }
}

impl Drop for PendingGrants {
    #[inline]
    fn drop(&mut self) {
        while let Some(RuleGrant { grant, .. }) = self.0.pop() {
            grant.settle(0);
        }
    }
}
