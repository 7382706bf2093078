//! Queue statistics, and a handle that reads them.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

/// The current contents of a queue, and the counts of dropped and rejected items.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueStats {
    /// The number of queued items.
    pub depth: usize,
    /// The total cost of the queued items, in tokens.
    pub cost: u64,
    /// The number of keys that have queued items, or senders that are waiting.
    pub keys: usize,
    /// The number of received items whose [`Permit`](super::Permit) has not been dropped.
    pub in_flight: usize,
    /// How long the oldest item has been queued.
    pub age: Duration,
    /// The number of items that were dropped because they exceeded the maximum age.
    pub expired: u64,
    /// The number of items that were dropped to free capacity for newer items.
    pub displaced: u64,
    /// The number of items that were rejected because the queue was full or their cost was too large.
    pub rejected: u64,
}

/// A handle that reads a queue's statistics, for example to export metrics.
///
/// It counts as neither a sender nor a receiver, so it does not keep the queue open.
#[derive(Clone)]
pub struct Monitor(pub(crate) Arc<dyn Fn() -> QueueStats + Send + Sync>);

impl Monitor {
    /// Returns the current statistics, or zeros once all senders, receivers and permits have been dropped.
    ///
    /// The running time is linear in the number of keys that have items.
    pub fn stats(&self) -> QueueStats {
        self.0()
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
