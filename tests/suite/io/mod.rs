//! The I/O wrappers.

mod acquirers;
mod blocking;
mod ecosystem;
mod packets;
pub(crate) mod real_io;
mod several_limiters;
mod throttled;
