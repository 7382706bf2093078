//! The value that is stored for a compact key: an algorithm's state and a denial count.

use crate::meter::{CompactState, PackedTat};

/// The value at which a denial count saturates, so that it fits in the tag of a [`PackedTat`].
pub(super) const MAX_DENIAL_COUNT: u8 = PackedTat::MAX_TAG;

/// A key's state, and the count of its recent denials, which protects it from eviction.
pub(super) trait CompactEntry {
    type State: CompactState;

    fn new(state: Self::State, denial_count: u8) -> Self;
    fn state_mut(&mut self) -> &mut Self::State;
    fn into_state(self) -> Self::State;
    fn denial_count(&self) -> u8;
    fn set_denial_count(&mut self, denial_count: u8);

    /// Increments the denial count, up to [`MAX_DENIAL_COUNT`].
    #[inline]
    fn record_denial(&mut self) {
        if self.denial_count() < MAX_DENIAL_COUNT {
            self.set_denial_count(self.denial_count() + 1);
        }
    }
}

/// The denial count is stored in the tag, so that the entry is 8 bytes.
impl CompactEntry for PackedTat {
    type State = Self;

    #[inline]
    fn new(state: Self, denial_count: u8) -> Self {
        state.with_tag(denial_count)
    }

    #[inline]
    fn state_mut(&mut self) -> &mut Self {
        self
    }

    fn into_state(self) -> Self {
        self
    }

    #[inline]
    fn denial_count(&self) -> u8 {
        self.tag()
    }

    #[inline]
    fn set_denial_count(&mut self, denial_count: u8) {
        *self = self.with_tag(denial_count);
    }
}

/// The entry for a state that has no unused bits for the denial count.
pub(super) struct UnpackedEntry<S> {
    state: S,
    denial_count: u8,
}

impl<S: CompactState> CompactEntry for UnpackedEntry<S> {
    type State = S;

    fn new(state: S, denial_count: u8) -> Self {
        Self { state, denial_count }
    }

    fn state_mut(&mut self) -> &mut S {
        &mut self.state
    }

    fn into_state(self) -> S {
        self.state
    }

    fn denial_count(&self) -> u8 {
        self.denial_count
    }

    fn set_denial_count(&mut self, denial_count: u8) {
        self.denial_count = denial_count;
    }
}
