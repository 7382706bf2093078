//! Padding that prevents false sharing.

/// A value that is aligned and padded to a 64-byte cache line, so that it shares no line with another value.
#[repr(align(64))]
pub(crate) struct CachePadded<T>(pub(crate) T);
