//! Typed indices of classes, flows and waiters.

use std::num::NonZeroU32;

/// The panic message for a lookup by an id whose item was removed.
pub(super) const STALE_ID_MESSAGE: &str = "an id must not be used after its item is removed";

/// A slab index plus one, so that `Option<Id>` is 4 bytes. `KIND` makes the ids of each slab a distinct type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Id<const KIND: char>(NonZeroU32);

pub(crate) type ClassId = Id<'c'>;
pub(crate) type FlowId = Id<'f'>;
pub(crate) type WaiterId = Id<'w'>;

impl<const KIND: char> Id<KIND> {
    /// The id of the first item that is inserted into a new slab.
    pub(super) const FIRST: Self = Self(NonZeroU32::MIN);

    #[inline]
    pub(super) fn from_index(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    #[inline]
    pub(super) fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}
