//! Constructors for fair and paced queues.

use std::fmt;
use std::hash::Hash;
use std::num::NonZeroU32;
use std::time::Duration;

use super::dropped::DropCause;
use super::fair::{FairReceiver, FairSender, PermitReceiver, create_queue, create_queue_with_permits};
use super::options::{CapacitySharing, ItemCallbacks, QueueOptions};
use super::paced::{PacedReceiver, PacedSender};
use crate::keyed::Keyed;
use crate::limiter::Limiter;
use crate::policy::Policy;
use crate::time::to_nanos;

/// Creates a queue per key behind one sender and receiver. Each item costs one token of its key in `keyed`.
///
/// A worker receives the next item whose key has tokens, so an exhausted key blocks no other key. The items of one key are
/// received in the order in which they were sent. Keys are scheduled according to their [shares](Keyed::set_key_share),
/// whether the bottleneck is the parent's rate or the workers. Shares require a parent limiter, which may be unlimited.
///
/// The queue holds at most `capacity_per_key` items of one key, and `total_capacity` items of all keys. A key with a
/// backlog leaves part of `total_capacity` free for the other keys, as the [guide](crate::guide::consumers#capacity)
/// describes. [`Builder`] has more options.
///
/// Each runtime that uses the queue needs its time driver. Without one, a task that the queue spawns panics.
///
/// # Panics
///
/// If `capacity_per_key` or `total_capacity` is zero.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use tokio_shaper::{Keyed, queue};
///
/// let (sender, receiver) = queue::fair(Keyed::new("1/s".parse().unwrap()), 100, 10_000);
/// for (tenant, job) in [("noisy", 1), ("noisy", 2), ("noisy", 3), ("quiet", 4)] {
///     sender.send(tenant, job).await.unwrap();
/// }
/// assert_eq!(receiver.recv().await, Some(("noisy", 1)));
/// assert_eq!(receiver.recv().await, Some(("quiet", 4)));
/// # }
/// ```
#[track_caller]
pub fn fair<K, T>(
    keyed: Keyed<K>,
    capacity_per_key: usize,
    total_capacity: usize,
) -> (FairSender<K, T>, FairReceiver<K, T>)
where
    K: Hash + Eq + Clone + Send + 'static,
    T: Send + 'static,
{
    Builder::new(total_capacity).capacity_a_key(capacity_per_key).fair(keyed)
}

/// Configures a queue with item costs, an in-flight limit, or one that drops items.
///
/// No item is dropped unless [`max_age`](Self::max_age) or [`drop_oldest`](Self::drop_oldest) is set.
///
/// ```
/// use std::time::Duration;
/// use tokio_shaper::{Limiter, queue};
///
/// let (sender, receiver) = queue::Builder::new(1_000)
///     .cost(|packet: &Vec<u8>| packet.len() as u64)
///     .max_cost(256_000)
///     .max_age(Duration::from_millis(200))
///     .drop_oldest()
///     .paced(Limiter::new("1MB/s".parse().unwrap()));
/// ```
#[must_use]
pub struct Builder<T> {
    options: QueueOptions,
    callbacks: ItemCallbacks<T>,
}

impl<T: Send + 'static> Builder<T> {
    /// Creates a builder for a queue that holds at most `capacity` items across all keys. The
    /// [guide](crate::guide::consumers#capacity) describes how the keys of a fair queue share it.
    ///
    /// # Panics
    ///
    /// If `capacity` is zero.
    #[track_caller]
    pub fn new(capacity: usize) -> Self {
        Self { options: QueueOptions::new(capacity), callbacks: ItemCallbacks::NONE }.capacity_a_key(capacity)
    }

    /// Limits each key to `capacity` queued items.
    ///
    /// # Panics
    ///
    /// If `capacity` is zero.
    #[doc(alias = "capacity_per_key")]
    #[track_caller]
    pub fn capacity_a_key(mut self, capacity: usize) -> Self {
        assert!(capacity > 0, "queue `capacity` must be greater than 0");
        self.options.per_key.item_count = capacity;
        self
    }

    /// Charges each item `cost(&item)` tokens instead of one. A cost may exceed the burst. An item that costs zero needs
    /// no tokens, even under a blocked policy.
    pub fn cost(mut self, cost: impl Fn(&T) -> u64 + Send + Sync + 'static) -> Self {
        self.callbacks.cost = Some(Box::new(cost));
        self
    }

    /// Limits the total cost of all queued items to `max_cost`. A single item that costs more is rejected.
    pub fn max_cost(mut self, max_cost: u64) -> Self {
        self.options.total.cost = max_cost;
        self
    }

    /// Limits the total cost of each key's queued items to `max_cost`. A single item that costs more is rejected.
    #[doc(alias = "max_cost_per_key")]
    pub fn max_cost_a_key(mut self, max_cost: u64) -> Self {
        self.options.per_key.cost = max_cost;
        self
    }

    /// Drops an item once it has been queued for longer than `max_age`. A dropped item consumes no tokens.
    pub fn max_age(mut self, max_age: Duration) -> Self {
        self.options.max_age = to_nanos(max_age);
        self
    }

    /// Drops the oldest items when a new item does not fit, so that sending never waits.
    ///
    /// If the new item's key has capacity but the queue as a whole is full, the items are dropped from a key with a
    /// large backlog.
    pub fn drop_oldest(mut self) -> Self {
        self.options.sharing = CapacitySharing::DropOldest;
        self
    }

    /// Passes each item that the queue drops to `callback`, with the cause, for example to return it to its broker.
    ///
    /// Every item is then received, drained, returned in a [`Rejected`](super::Rejected), or passed to `callback`.
    ///
    /// `callback` runs outside the queue's lock, in any call on the queue or in the runtime's timer task, so it must not
    /// block. For async work, send the item to a channel. If it panics, the panic hook runs and the queue continues.
    pub fn on_drop(mut self, callback: impl Fn(T, DropCause) + Send + Sync + 'static) -> Self {
        self.callbacks.on_drop = Some(Box::new(callback));
        self
    }

    /// Builds a queue per key, limited by `keyed`. See [`fair`].
    pub fn fair<K: Hash + Eq + Clone + Send + 'static>(
        self,
        keyed: Keyed<K>,
    ) -> (FairSender<K, T>, FairReceiver<K, T>) {
        create_queue(keyed, self.options, self.callbacks)
    }

    /// Builds a [`fair`] queue in which each key has at most `max_in_flight_per_key` items in flight.
    ///
    /// An item is in flight from when it is received until its [`Permit`](super::Permit) is dropped. A key at this limit
    /// is skipped: it takes no tokens and occupies no further worker. With a limit of 1, the items of each key are
    /// processed strictly in order.
    ///
    /// # Panics
    ///
    /// If `max_in_flight_per_key` is zero.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use tokio_shaper::{Keyed, queue};
    ///
    /// let (sender, receiver) = queue::Builder::new(1_000).fair_with_permits(Keyed::new("10/s".parse().unwrap()), 1);
    /// sender.send("ada", 1).await.unwrap();
    /// sender.send("ada", 2).await.unwrap();
    /// let (_, _, first_permit) = receiver.recv().await.unwrap();
    ///
    /// sender.send("bob", 3).await.unwrap();
    /// assert!(matches!(receiver.recv().await, Some(("bob", 3, _))));
    /// drop(first_permit);
    /// assert!(matches!(receiver.recv().await, Some(("ada", 2, _))));
    /// # }
    /// ```
    #[track_caller]
    pub fn fair_with_permits<K: Hash + Eq + Clone + Send + 'static>(
        self,
        keyed: Keyed<K>,
        max_in_flight_per_key: usize,
    ) -> (FairSender<K, T>, PermitReceiver<K, T>) {
        let max_in_flight_per_key = NonZeroU32::new(max_in_flight_per_key.try_into().unwrap_or(u32::MAX))
            .expect("`max_in_flight_per_key` must be greater than 0");
        create_queue_with_permits(keyed, self.options, self.callbacks, max_in_flight_per_key)
    }

    /// Builds a single queue whose items are received at the rate of `limiter`.
    pub fn paced(mut self, limiter: Limiter) -> (PacedSender<T>, PacedReceiver<T>) {
        if self.options.sharing == CapacitySharing::DynamicThreshold {
            self.options.sharing = CapacitySharing::Complete;
        }
        let keyed = Keyed::builder(Policy::unlimited()).parent(limiter).max_keys(1).build();
        let (sender, receiver) =
            self.fair(keyed.expect("`build` cannot fail for a policy without `initial`"));
        (PacedSender(sender), PacedReceiver(receiver))
    }
}

impl<T> fmt::Debug for Builder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("options", &self.options).finish_non_exhaustive()
    }
}
