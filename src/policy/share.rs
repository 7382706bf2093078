//! `Share`: the scheduling parameters of a child limiter.

use crate::policy::rate::Rate;

/// The weight, priority and guarantee of a [child](crate::Limiter::child_with) that contends with its siblings.
///
/// The [guide](crate::guide::layers#scheduling-among-children) gives the order in which children are dispatched. Each
/// flow on the parent itself competes with the children, with the default share.
///
/// Weights apply only to waiters. [Promise 4](crate::guide::promises) specifies when
/// [`try_acquire`](crate::Limiter::try_acquire) may pass them.
///
/// ```
/// use tokio_shaper::{Limiter, Policy, Share};
///
/// # fn main() -> Result<(), tokio_shaper::ParseError> {
/// let link = Limiter::new("100MB/s".parse()?);
/// let customers = link.child_with(Policy::unlimited(), Share::default().priority(1));
/// let backup = link.child_with("50MB/s".parse()?, Share::default().guaranteed("5MB/s".parse()?));
/// # Ok(()) }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    pub(crate) weight: u32,
    pub(crate) priority: i16,
    pub(crate) guaranteed: Option<Rate>,
}

impl Default for Share {
    /// Returns a weight of 1, a priority of 0, and no guarantee.
    fn default() -> Self {
        Self { weight: 1, priority: 0, guaranteed: None }
    }
}

impl Share {
    /// Sets the weight. Backlogged siblings of equal priority receive tokens in proportion to their weights,
    /// regardless of their connection counts.
    ///
    /// # Panics
    ///
    /// Panics if `weight` is zero. To give a child only unused tokens, give it a lower priority.
    #[must_use]
    #[track_caller]
    pub const fn weight(self, weight: u32) -> Self {
        assert!(weight > 0, "`weight` must be at least 1, got 0");
        Self { weight, ..self }
    }

    /// Sets the priority. A sibling of lower priority receives only its guarantee and the tokens that this child
    /// does not use.
    #[must_use]
    pub const fn priority(self, priority: i16) -> Self {
        Self { priority, ..self }
    }

    /// Sets the minimum `rate` that the child receives while it is backlogged, regardless of priorities.
    ///
    /// The guarantee is a lower bound and is not additive: a child whose weight yields more receives only that.
    /// It is served from the parent's tokens, so a parent with contending siblings needs its own guarantee. If
    /// the guarantees of the backlogged children exceed the parent's rate, they divide that rate in proportion to
    /// their guarantees, and other children receive nothing.
    #[must_use]
    pub const fn guaranteed(self, rate: Rate) -> Self {
        Self { guaranteed: if rate.amount() > 0 { Some(rate) } else { None }, ..self }
    }
}
