//! The error that returns a rejected item to its sender.

use std::error::Error;
use std::fmt;
use std::time::Duration;

/// An item that a queue rejected, and the reason.
#[derive(Clone, PartialEq, Eq)]
pub struct Rejected<T> {
    pub(crate) item: T,
    pub(crate) kind: RejectedKind,
    pub(crate) retry_after: Option<Duration>,
}

/// The reason why a queue rejected an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RejectedKind {
    /// The item's key, or the queue as a whole, currently has no capacity for it.
    Full,
    /// The item's cost exceeds the maximum cost of the queue or of one key.
    TooLarge,
    /// The queue was closed, or all receivers were dropped.
    Closed,
}

impl<T> Rejected<T> {
    /// Returns the rejected item.
    pub fn into_inner(self) -> T {
        self.item
    }

    /// Returns the reason for the rejection.
    pub fn kind(&self) -> RejectedKind {
        self.kind
    }

    /// Returns the estimated time until the queue has capacity, or `None` if a retry cannot succeed.
    ///
    /// If the key is full and exhausted, this is the time until its next item has its tokens. Otherwise it is based on
    /// the recent interval between received items.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }
}

impl<T> fmt::Display for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            RejectedKind::Full => "the queue is full",
            RejectedKind::TooLarge => "the item's cost exceeds `max_cost` or `max_cost_a_key`",
            RejectedKind::Closed => "the queue is closed",
        })?;
        self.retry_after.map_or(Ok(()), |delay| write!(f, "; retry in {delay:?}"))
    }
}

impl<T> fmt::Debug for Rejected<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rejected")
            .field("kind", &self.kind)
            .field("retry_after", &self.retry_after)
            .finish_non_exhaustive()
    }
}

impl<T> Error for Rejected<T> {}
