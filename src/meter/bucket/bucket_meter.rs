//! The token bucket of one limiter, whose depth includes the slack while the limiter has waiters.

use super::gcra::{BucketParams, Depth, Tat};
use crate::time::{NEVER, Nanos};

/// A bucket's parameters and state. The slack stores the tokens that accrue while a waiter's timer is late.
#[derive(Debug)]
pub(in crate::meter) struct BucketMeter {
    pub(in crate::meter) params: BucketParams,
    pub(in crate::meter) tat: Tat,
    /// The burst plus the slack, in tokens.
    pub(in crate::meter) capacity: u64,
    /// The time at which the slack becomes inactive. It is [`NEVER`] while the limiter has a waiter.
    slack_deadline: Nanos,
}

impl BucketMeter {
    /// Creates a bucket with `balance` tokens at `now`, and inactive slack.
    pub(in crate::meter) fn new(params: BucketParams, balance: i128, now: Nanos) -> Self {
        let capacity = params.burst.saturating_add(params.tokens_accrued_in(params.slack));
        Self { params, tat: params.tat_with_balance(balance, now), capacity, slack_deadline: 0 }
    }

    #[inline]
    pub(in crate::meter) fn depth(&self, now: Nanos) -> Depth {
        if self.is_slack_inactive(now) { self.params.burst_depth() } else { self.params.depth_with_slack() }
    }

    #[inline]
    pub(in crate::meter) fn is_slack_inactive(&self, now: Nanos) -> bool {
        now >= self.slack_deadline
    }

    /// Returns the balance in tokens, rounded down. It is negative in debt.
    #[inline]
    pub(in crate::meter) fn balance(&self, now: Nanos) -> i128 {
        self.params.balance(self.tat, self.depth(now), now)
    }

    /// Debits `tokens` unconditionally. The balance can become negative.
    pub(in crate::meter) fn debit(&mut self, tokens: u64, now: Nanos) {
        let depth = self.depth(now);
        self.params.debit(&mut self.tat, tokens, depth, now);
    }

    /// Advances `tat` past the tokens that accrued beyond the current depth. The balance does not change.
    #[inline]
    pub(in crate::meter) fn discard_overflow(&mut self, now: Nanos) {
        self.tat.0 = i128::max(self.tat.0, self.params.tat_with_units(self.depth(now).0, now).0);
    }

    /// See [`BucketParams::refund_with_margin`].
    #[inline]
    pub(in crate::meter) fn refund_with_margin(&mut self, tokens: u64, margin_tokens: u64, now: Nanos) {
        let depth = self.depth(now);
        self.params.refund_with_margin(&mut self.tat, tokens, margin_tokens, depth, now);
    }

    /// Lowers the balance so that it is at most `max_balance` tokens at `drained_until`.
    pub(in crate::meter) fn drain_until(&mut self, max_balance: i128, drained_until: Nanos) {
        // At a zero rate the drained tokens would never accrue again.
        if !self.params.has_zero_rate() {
            let drained_tat = self.params.tat_with_balance(max_balance, drained_until);
            self.tat.0 = i128::max(self.tat.0, drained_tat.0);
        }
    }

    /// Copies the balance of `old`, including any fraction of a token, up to the new depth. Active slack stays active.
    pub(in crate::meter) fn inherit_balance(&mut self, old: &Self, now: Nanos) {
        self.slack_deadline = match old.slack_deadline {
            NEVER => NEVER,
            deadline => deadline.min(now.saturating_add(self.params.slack)),
        };
        let old_units = old.params.balance_units(old.tat, old.depth(now), now);
        let new_units = self.params.convert_units(&old.params, old_units).min(self.depth(now).0);
        self.tat = self.params.tat_with_units(new_units, now);
    }

    /// Returns the duration from `now` until the balance reaches the depth and accrued tokens start to overflow.
    pub(in crate::meter) fn duration_until_full(&self, now: Nanos) -> Nanos {
        let missing_units = self.params.units_below_depth(self.tat, self.depth(now), now);
        u64::try_from(missing_units)
            .ok()
            .and_then(|units| units.checked_div(self.params.units_per_nanosecond))
            .unwrap_or(NEVER)
    }

    /// Adds the slack to the depth, until [`schedule_slack_expiry`](Self::schedule_slack_expiry) is called.
    #[inline]
    pub(in crate::meter) fn activate_slack(&mut self, now: Nanos) {
        // Tokens that overflowed the smaller depth must not reappear under the larger one.
        self.discard_overflow(now);
        self.retain_slack();
    }

    /// Like [`activate_slack`](Self::activate_slack), for a bucket that has no overflow to discard.
    #[inline]
    pub(super) fn retain_slack(&mut self) {
        self.slack_deadline = NEVER;
    }

    /// The largest request that waits for a single debit. The other half of the capacity holds the tokens that accrue
    /// while a timer is late.
    #[inline]
    pub(in crate::meter) fn max_atomic_tokens(&self) -> u64 {
        self.params.burst.max(self.capacity / 2)
    }

    /// Makes the slack inactive one slack duration after `dequeued_at`.
    #[inline]
    pub(in crate::meter) fn schedule_slack_expiry(&mut self, dequeued_at: Nanos) {
        self.slack_deadline = dequeued_at.saturating_add(self.params.slack);
    }
}
