//! The stream and sink adapters.

mod sinks;
mod streams;
