//! The validation of a policy for keys, and its error.

use std::error::Error;
use std::fmt;

use crate::policy::Policy;

/// The error for a per-key policy that has an [`initial`](Policy::initial) balance.
///
/// A key is removed once it is full again, so its first use cannot be distinguished from a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InitialBalanceError;

impl fmt::Display for InitialBalanceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key always starts full, so a per-key policy must not set `initial`")
    }
}

impl Error for InitialBalanceError {}

pub(super) fn validate_key_policy(policy: &Policy) -> Result<(), InitialBalanceError> {
    if policy.initial.is_some() { Err(InitialBalanceError) } else { Ok(()) }
}
