//! The accessors that every wrapper type has.

/// Defines `get_ref`, `get_mut` and `get_pin_mut` for a wrapper whose pinned field is named `inner`.
macro_rules! impl_accessors {
    ($inner:ty) => {
        /// Returns a reference to the wrapped value.
        pub fn get_ref(&self) -> &$inner {
            &self.inner
        }

        /// Returns a mutable reference to the wrapped value. Operations on it bypass the wrapper.
        pub fn get_mut(&mut self) -> &mut $inner {
            &mut self.inner
        }

        /// Returns a pinned mutable reference to the wrapped value. Operations on it bypass the wrapper.
        pub fn get_pin_mut(self: std::pin::Pin<&mut Self>) -> std::pin::Pin<&mut $inner> {
            self.project().inner
        }
    };
}
pub(crate) use impl_accessors;
