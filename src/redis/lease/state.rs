//! `LeaseState`, which computes the fractions of a limit that an instance may use. It does no I/O and reads no clock.

use crate::time::Nanos;

const MILLISECOND: Nanos = 1_000_000;

/// How long an instance uses a share, measured from before its request. Redis reserves the share for 2 s, and the
/// difference covers clock drift.
const LOCAL_LEASE_DURATION: Nanos = 1_800 * MILLISECOND;

/// The time between renewals in a small fleet, and after a failed renewal.
pub(super) const MIN_RENEWAL_INTERVAL: Nanos = 200 * MILLISECOND;

/// A large fleet renews less often, to reduce the load on Redis. A lease still outlasts two failed renewals.
const MAX_RENEWAL_INTERVAL: Nanos = 600 * MILLISECOND;

/// Fractions of a limit, in parts per million. Each instance applies them to its own policy, so instances with
/// different policies cannot together exceed the largest one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct LeaseFractions {
    pub(super) rate: u32,
    pub(super) burst: u32,
    /// The fraction of both the rate and the burst that the instance may use after its lease expires. The fallback
    /// fractions of the instances that renew sum to at most the whole limit.
    pub(super) fallback: u32,
}

/// The fractions of the rate and of the burst that an instance requests, in parts per million.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct LeaseDemand {
    pub(super) rate: u32,
    pub(super) burst: u32,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct RenewRequest {
    /// Increases with each request, so that Redis can reject one that arrives out of order.
    pub(super) sequence: u64,
    /// The fractions that the instance may still be using.
    pub(super) held: LeaseFractions,
    /// `None` releases the lease.
    pub(super) demand: Option<LeaseDemand>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct RenewReply {
    pub(super) fractions: LeaseFractions,
    pub(super) instance_count: u32,
}

#[derive(Debug)]
pub(super) struct LeaseState {
    last_reply: RenewReply,
    expires_at: Nanos,
    sequence: u64,
    /// Whether the instance grants any tokens after `expires_at`.
    continues_after_expiry: bool,
}

impl LeaseState {
    pub(super) fn new(continues_after_expiry: bool) -> Self {
        Self { last_reply: RenewReply::default(), expires_at: 0, sequence: 0, continues_after_expiry }
    }

    pub(super) fn renewal_interval(&self) -> Nanos {
        (Nanos::from(self.last_reply.instance_count) * 2 * MILLISECOND)
            .clamp(MIN_RENEWAL_INTERVAL, MAX_RENEWAL_INTERVAL)
    }

    /// Whether the instance has a rate now, and will have one after its lease expires.
    pub(super) fn has_share(&self, now: Nanos) -> bool {
        let fractions = self.usable_fractions(now);
        fractions.rate > 0 && fractions.fallback > 0
    }

    pub(super) fn is_expired(&self, now: Nanos) -> bool {
        now >= self.expires_at
    }

    /// The time by which the leases of all other instances have expired too, if Redis failed for all of them at once.
    fn all_expired_at(&self) -> Nanos {
        self.expires_at + self.renewal_interval() + MIN_RENEWAL_INTERVAL + 100 * MILLISECOND
    }

    /// The times at which [`usable_fractions`](Self::usable_fractions) changes if no renewal succeeds, in order.
    pub(super) fn transition_times(&self) -> [Nanos; 2] {
        [self.expires_at, self.all_expired_at()]
    }

    pub(super) fn usable_fractions(&self, now: Nanos) -> LeaseFractions {
        let LeaseFractions { rate, burst, fallback } = self.last_reply.fractions;
        if !self.is_expired(now) {
            self.last_reply.fractions
        } else if !self.continues_after_expiry {
            LeaseFractions::default()
        } else if now < self.all_expired_at() {
            // Do not increase yet: an instance that renewed later may still use more than its fallback fraction.
            LeaseFractions { rate: rate.min(fallback), burst: burst.min(fallback), fallback }
        } else {
            LeaseFractions { rate: fallback, burst: fallback, fallback }
        }
    }

    pub(super) fn create_request(&mut self, demand: Option<LeaseDemand>, now: Nanos) -> RenewRequest {
        self.sequence += 1;
        RenewRequest { sequence: self.sequence, held: self.usable_fractions(now), demand }
    }

    /// Applies the reply to the latest request, which was created at `requested_at`.
    ///
    /// Returns `true` if a fraction shrank by more than 1/16. The caller should then renew immediately, which frees the
    /// difference for other instances one interval earlier.
    pub(super) fn apply_reply(&mut self, reply: RenewReply, requested_at: Nanos) -> bool {
        let old = self.usable_fractions(requested_at);
        let new = reply.fractions;
        self.last_reply = reply;
        self.expires_at = requested_at + LOCAL_LEASE_DURATION;
        let has_shrunk =
            |old_fraction: u32, new_fraction: u32| new_fraction < old_fraction - old_fraction / 16;
        has_shrunk(old.rate, new.rate)
            || has_shrunk(old.burst, new.burst)
            || has_shrunk(old.fallback, new.fallback)
    }
}
