//! `Denied`: the error for a denied request, with its retry delay.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use crate::time::{NEVER, Nanos};

/// The error for a denied request. No tokens were debited for the request.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::time::Duration;
/// use tokio_shaper::{DeniedKind, Limiter, Policy, Rate};
///
/// let limiter = Limiter::new(Policy::leaky_bucket(Rate::per_second(1)));
/// limiter.try_acquire(1).unwrap();
///
/// let denied = limiter.try_acquire(1).unwrap_err();
/// assert_eq!(denied.kind(), DeniedKind::Exhausted);
/// assert_eq!(denied.retry_after(), Some(Duration::from_secs(1)));
/// # }
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Denied {
    kind: DeniedKind,
    /// `NEVER` if the request cannot succeed under the current policy.
    retry_delay: Nanos,
}

/// The reason that a request was denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeniedKind {
    /// The balance is currently below the request.
    Exhausted,
    /// Earlier waiters are queued for the same tokens, and take precedence.
    Queued,
    /// The cost exceeds the burst, so the balance can never cover it at once.
    TooLarge,
    /// The limiter is [paused](crate::Limiter::pause_for).
    Paused,
    /// The policy grants no tokens.
    Blocked,
    /// The tokens were not available, or could not become available, within the maximum wait.
    TimedOut,
    /// The limit is stored in Redis, which did not reply in time. The retry delay is an estimate.
    Unavailable,
    /// The limit is stored in Redis, and this process has more pending calls than it can send. The retry delay is
    /// an estimate.
    Overloaded,
}

impl DeniedKind {
    pub(crate) const COUNT: usize = Self::Overloaded as usize + 1;
}

impl Denied {
    /// Creates a denial at `now` of tokens that are available at `available_at`, which may be `NEVER`.
    #[inline]
    pub(crate) fn new(kind: DeniedKind, available_at: Nanos, now: Nanos) -> Self {
        let retry_delay = if available_at == NEVER { NEVER } else { available_at.saturating_sub(now) };
        Self { kind, retry_delay }
    }

    /// Returns the time at which the tokens are available, given that the denial occurred at `denied_at`.
    pub(crate) fn available_at(self, denied_at: Nanos) -> Nanos {
        denied_at.saturating_add(self.retry_delay)
    }

    /// Returns the more restrictive of two denials, or `self` if they rank equally.
    #[inline]
    pub(crate) fn max_by_retry_delay(self, other: Self) -> Self {
        if other.is_more_restrictive_than(self) { other } else { self }
    }

    /// Returns `true` if `self` has the longer retry delay. For equal delays, `TooLarge` ranks above other kinds.
    #[inline]
    pub(crate) fn is_more_restrictive_than(self, other: Self) -> bool {
        let sort_key = |denied: Self| (denied.retry_delay, denied.kind == DeniedKind::TooLarge);
        sort_key(self) > sort_key(other)
    }

    /// Returns the delay after the denial at which the same request succeeds, if no other caller takes tokens.
    ///
    /// Without other waiters, it is the minimum such delay. With other waiters, it is an estimate. It is `None`
    /// if the request cannot succeed under the current policy.
    #[inline]
    pub fn retry_after(&self) -> Option<Duration> {
        if self.retry_delay == NEVER { None } else { Some(Duration::from_nanos(self.retry_delay)) }
    }

    /// Returns the reason that the request was denied.
    #[inline]
    pub fn kind(&self) -> DeniedKind {
        self.kind
    }
}

impl fmt::Display for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            DeniedKind::Exhausted => "the rate limit is exhausted",
            DeniedKind::Queued => "earlier requests are queued on the rate limit",
            DeniedKind::TooLarge => "the cost exceeds the rate limit's `burst`",
            DeniedKind::Paused => "the rate limiter is paused",
            DeniedKind::Blocked => "the rate limiter is blocked",
            DeniedKind::TimedOut => "the wait for tokens exceeds `max_wait`",
            DeniedKind::Unavailable => "the rate limit's Redis store is unavailable",
            DeniedKind::Overloaded => "this process has too many calls queued for Redis",
        })?;
        match self.retry_after() {
            Some(retry_delay) => write!(f, "; retry in {retry_delay:?}"),
            None => f.write_str("; the request cannot succeed under the current policy"),
        }
    }
}

impl fmt::Debug for Denied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Denied").field("kind", &self.kind).field("retry_after", &self.retry_after()).finish()
    }
}

impl Error for Denied {}
