//! Extraction of a request's `ClientKey` from its peer address, headers or extensions.

mod forwarded;
mod header_key;
mod key_by;
mod key_error;
mod proxies;

pub use self::forwarded::Forwarding;
pub use self::key_by::KeyBy;
pub(super) use self::key_error::KeyError;
