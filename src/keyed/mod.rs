//! [`Keyed`]: a separate limit for each key, such as an account, an address or a URL.
//!
//! A call hashes its key and locks one shard (`shards`), which decides the request (`shard`). The shard stores each
//! key in one of two forms (`entries`):
//!
//! - A *compact* key is only an algorithm's state in a hash table (`compact_table`, `state_table`).
//! - A *materialized* key has its own [`Limiter`](crate::Limiter), to which the call is forwarded after the unlock.

mod acquire;
mod builder;
mod compact_entry;
mod compact_table;
mod context;
mod cursor_table;
mod entries;
mod error;
mod handle;
mod query;
mod shard;
mod shards;
mod snapshot;
mod state_table;

pub use self::builder::KeyedBuilder;
pub use self::error::InitialBalanceError;
pub use self::handle::{Keyed, KeyedStats};
