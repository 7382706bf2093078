//! The policy that applies while Redis is unavailable.

use crate::policy::Policy;

/// The behaviour of a limit while Redis is unavailable. See [`Store::on_outage`](super::Store::on_outage).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outage {
    /// An exact limit denies every call as [`Unavailable`](crate::DeniedKind::Unavailable). An instance whose lease
    /// has expired grants no tokens.
    Refuse,
    /// An exact limit grants every call. An instance whose lease has expired may use the whole limit.
    ///
    /// If Redis is reachable but replies with an error, for example because it is out of memory, each process
    /// enforces an exact limit's policy locally.
    Allow,
    /// Each process enforces this policy locally, for each key.
    Local(Policy),
}
