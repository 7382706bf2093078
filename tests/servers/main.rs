//! Tests that start real servers or the examples on loopback, in real time. `scripts/test` installs and builds those.

mod broker;
mod examples;
mod http;
mod redis;
mod redis_streams;
mod sockets;
mod wall_clock;
