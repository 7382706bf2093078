//! The limiter of one rule, which is local or remote, and global or keyed.

use crate::client_key::ClientKey;
use crate::denied::Denied;
use crate::keyed::Keyed;
use crate::limiter::{Grant, Limiter, QuotaStatus};
#[cfg(feature = "redis")]
use crate::redis::{ExactKeyed, ExactLimiter};
use crate::sys::ClockReading;

#[derive(Clone, Debug)]
pub(super) enum RuleLimiter {
    Local(LocalLimiter),
    #[cfg(feature = "redis")]
    Remote(RemoteLimiter),
}

/// A limiter whose state is in this process.
#[derive(Clone, Debug)]
pub(super) enum LocalLimiter {
    Global(Limiter),
    Keyed(Keyed<ClientKey>),
}

/// A limiter whose state is on Redis.
#[cfg(feature = "redis")]
#[derive(Clone, Debug)]
pub(super) enum RemoteLimiter {
    Global(ExactLimiter),
    Keyed(ExactKeyed),
}

/// The key and the cost of one request under one rule. A global limiter ignores `key`.
#[derive(Clone, Copy)]
pub(super) struct Charge {
    pub(super) key: ClientKey,
    pub(super) cost: u64,
}

/// The limiter of the materialized key that was debited, which must also receive the refund. It is `None` for a compact
/// key and for a global limiter.
pub(super) struct RefundTarget(Option<Limiter>);

impl RuleLimiter {
    #[inline(always)]
    pub(super) fn as_local(&self) -> Option<&LocalLimiter> {
        match self {
            Self::Local(limiter) => Some(limiter),
            #[cfg(feature = "redis")]
            Self::Remote(_) => None,
        }
    }

    /// Returns the remote limiter that applies to `key`, or `None` if this limiter is local.
    #[cfg(feature = "redis")]
    pub(super) fn resolve_remote(&self, key: ClientKey) -> Option<ExactLimiter> {
        match self {
            Self::Local(_) => None,
            Self::Remote(RemoteLimiter::Global(limiter)) => Some(limiter.clone()),
            Self::Remote(RemoteLimiter::Keyed(keyed)) => Some(keyed.limiter(key)),
        }
    }
}

impl LocalLimiter {
    pub(super) fn is_global(&self) -> bool {
        matches!(self, Self::Global(_))
    }

    /// Debits tokens that will not be refunded.
    #[inline(always)]
    pub(super) fn try_acquire(&self, Charge { key, cost }: Charge) -> Result<(), Denied> {
        match self {
            Self::Global(limiter) => limiter.try_acquire(cost),
            Self::Keyed(keyed) => keyed.try_acquire(&key, cost),
        }
    }

    /// Debits tokens that the caller may [refund](Self::refund) immediately, if another rule denies the request.
    #[inline(always)]
    pub(super) fn try_debit(
        &self,
        Charge { key, cost }: Charge,
        now: ClockReading,
    ) -> Result<RefundTarget, Denied> {
        match self {
            Self::Global(limiter) => limiter.try_acquire(cost).map(|()| RefundTarget(None)),
            Self::Keyed(keyed) => {
                keyed.try_acquire_at(&key, cost, keyed.clock().time_at(now)).map(RefundTarget)
            }
        }
    }

    /// Debits tokens as a grant, which can be refunded at any later time.
    pub(super) fn try_reserve(&self, Charge { key, cost }: Charge) -> Result<Grant, Denied> {
        self.resolve_limiter(key).try_reserve(cost)
    }

    /// Reverts the call to [`try_debit`](Self::try_debit) that was made at `debited_at` and returned `target`.
    #[cold]
    pub(super) fn refund(
        &self,
        Charge { key, cost }: Charge,
        target: RefundTarget,
        debited_at: ClockReading,
    ) {
        match (self, &target.0) {
            (Self::Global(limiter), _) | (_, Some(limiter)) => {
                limiter.refund_cancelled(cost, limiter.clock().time_at(debited_at));
            }
            (Self::Keyed(keyed), None) => keyed.refund(&key, cost, keyed.clock().time_at(debited_at)),
        }
    }

    /// Returns the denial that a debit would give, if any. It debits nothing.
    #[inline(always)]
    pub(super) fn check_charge(&self, Charge { key, cost }: Charge, now: ClockReading) -> Option<Denied> {
        match self {
            Self::Global(limiter) => limiter.find_denial(cost),
            Self::Keyed(keyed) => keyed.find_denial(&key, cost, keyed.clock().time_at(now)),
        }
    }

    /// Returns a handle to the limiter that applies to `key`. This materializes a compact key.
    pub(super) fn resolve_limiter(&self, key: ClientKey) -> Limiter {
        match self {
            Self::Global(limiter) => limiter.clone(),
            Self::Keyed(keyed) => keyed.limiter(&key),
        }
    }

    /// Returns the most restrictive quota among the limiter and its ancestors.
    pub(super) fn compute_quota(&self, Charge { key, cost }: Charge) -> QuotaStatus {
        match self {
            Self::Global(limiter) => limiter.quota_status(cost),
            Self::Keyed(keyed) => keyed.quota_status(&key, cost),
        }
    }
}
