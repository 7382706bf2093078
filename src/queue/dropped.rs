//! The cause of a dropped item, and the callback that receives it.

/// The reason why a queue dropped an item. See [`Builder::on_drop`](super::Builder::on_drop).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DropCause {
    /// The item was queued for longer than [`max_age`](super::Builder::max_age).
    Expired,
    /// [`drop_oldest`](super::Builder::drop_oldest) freed the item's capacity for a newer item.
    Displaced,
    /// The future of `send` was dropped before it had enqueued the item.
    SendCancelled,
    /// The item was still queued when the last sender, receiver and [`Permit`](super::Permit) were dropped.
    QueueDropped,
}

/// Receives each item that a queue drops.
pub(crate) type DropFn<T> = Box<dyn Fn(T, DropCause) + Send + Sync>;
