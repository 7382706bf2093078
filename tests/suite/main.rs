//! Tests of the public API that need no server, grouped as `src/` is. They are one binary, so they link once.

mod adaptive;
mod config;
mod http;
mod io;
mod keyed;
mod limiter;
mod link;
mod meter;
mod metrics;
mod policy;
mod queue;
mod scheduler;
mod snapshot;
mod stream;
mod sys;
mod test_utilities;
