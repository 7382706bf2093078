//! The one item that an adapter holds while it waits for tokens.

/// An item with its cost, which is computed only once.
pub(super) struct HeldItem<T> {
    pub(super) item: T,
    pub(super) cost: u64,
}
