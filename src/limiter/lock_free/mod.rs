//! The two lock-free paths to a root's tokens. Both are disabled while any waiter is queued in its tree.
//!
//! The atomic bucket serves a root bucket from its first call. Once it reports that the limiter is *hot*, with over
//! 1,000 calls in a millisecond, the calling thread also gets a token cache.

mod atomic_bucket;
mod token_cache;

pub(super) use self::atomic_bucket::{AtomicBucket, FastPathResult};
pub(super) use self::token_cache::{LocalTokenCache, TokenCaches};
use super::sys;
