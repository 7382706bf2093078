//! Operations that apply the limits that a remote server reports to the local limiter of its client.

use std::num::Wrapping;
use std::time::Duration;

use super::super::guard::TreeGuard;
use super::super::handle::Limiter;
use crate::policy::{Policy, PolicyKind};
use crate::scheduler::TokenRequest;
use crate::time::{Nanos, TICK, saturate_to_u64};

/// The maximum refill time that one pause can permanently remove from a bucket.
const MAX_LOST_REFILL_DURATION: Nanos = 300_000 * TICK;

/// After a pause, a long-term quota may admit one request and suspend its other tokens for at least this long.
const PROBE_TIMEOUT: Nanos = 5_000 * TICK;

/// The error of a reset delay, which servers round to whole seconds.
const RESET_TOLERANCE: Nanos = 1_000 * TICK;

/// A limiter's balance and counters at the time a request was sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BalanceCheckpoint {
    recorded_at: Nanos,
    balance: i128,
    used_tokens: Wrapping<u64>,
    refunded_tokens: Wrapping<u64>,
}

fn is_window(policy: &Policy) -> bool {
    matches!(policy.kind, PolicyKind::Window { .. })
}

/// Whether `policy` is a window, or a bucket that takes over [`MAX_LOST_REFILL_DURATION`] to fill. Such a policy may
/// represent a longer limit, such as a daily quota, than the one that a response describes.
fn is_long_term_quota(policy: &Policy) -> bool {
    let Some(rate) = policy.rate() else { return false };
    let accrued_tokens = rate.tokens_accrued_in(Duration::from_nanos(MAX_LOST_REFILL_DURATION));
    is_window(policy) || accrued_tokens < policy.burst().saturating_sub(1)
}

impl Limiter {
    /// Records the state that [`clamp_to_reported_balance`](Self::clamp_to_reported_balance) compares with.
    pub(crate) fn checkpoint_balance(&self) -> BalanceCheckpoint {
        self.build_checkpoint(&mut self.lock())
    }

    /// Debits one token and records a checkpoint under the same lock, if `acquire(1)` would not have to wait.
    pub(crate) fn try_debit_with_checkpoint(&self) -> Option<BalanceCheckpoint> {
        let mut guard = self.lock();
        guard.try_debit(TokenRequest::exactly(1))?;
        Some(self.build_checkpoint(&mut guard))
    }

    /// Reverts the call to [`try_debit_with_checkpoint`](Self::try_debit_with_checkpoint) that just returned `checkpoint`.
    pub(crate) fn refund_checkpoint(&self, checkpoint: BalanceCheckpoint) {
        self.refund_cancelled(1, checkpoint.recorded_at);
    }

    #[inline]
    fn build_checkpoint(&self, guard: &mut TreeGuard<'_>) -> BalanceCheckpoint {
        let scheduler = guard.scheduler_mut();
        let node = scheduler.node(self.node());
        BalanceCheckpoint {
            recorded_at: scheduler.now(),
            balance: node.meter.primary_balance(scheduler.now()),
            used_tokens: node.net_debited_tokens(),
            refunded_tokens: node.refunded_tokens,
        }
    }

    /// Lowers the balance to `reported_tokens`, minus the tokens used since `checkpoint`.
    ///
    /// The removed tokens are discarded if the limiter regains them within `reset_delay`. Otherwise they are suspended for
    /// that long.
    pub(crate) fn clamp_to_reported_balance(
        &self,
        checkpoint: BalanceCheckpoint,
        reported_tokens: u64,
        reset_delay: Nanos,
    ) {
        let id = self.node();
        let mut guard = self.lock();
        let mut scheduler = guard.scheduler_mut();
        let node = scheduler.node(id);
        // A report that is no lower than the local balance may describe a window that has since ended.
        let refunded_since = (node.refunded_tokens - checkpoint.refunded_tokens).0;
        if i128::from(reported_tokens) >= checkpoint.balance + i128::from(refunded_since) {
            return;
        }
        let used_since = ((node.net_debited_tokens() - checkpoint.used_tokens).0 as i64).max(0) as u64;
        let max_tokens = reported_tokens.saturating_sub(used_since);
        let excess_tokens =
            saturate_to_u64(node.meter.primary_balance(scheduler.now()) - i128::from(max_tokens));
        let is_regained_by_reset = if is_window(&node.policy) {
            node.meter.estimate_max_wait(node.policy.burst()) <= reset_delay
        } else {
            node.meter.estimate_max_wait(excess_tokens) <= reset_delay.saturating_add(RESET_TOLERANCE)
        };
        if is_regained_by_reset {
            scheduler.clamp_balance(id, max_tokens);
        } else {
            scheduler.suspend_tokens(id, max_tokens, reset_delay);
        }
    }

    /// Pauses for `min(pause, max_pause)`, and keeps the waiters from all passing when the pause ends.
    pub(crate) fn pause_with_gradual_resume(&self, pause: Nanos, max_pause: Nanos) {
        let id = self.node();
        let mut guard = self.lock();
        let mut scheduler = guard.scheduler_mut();
        scheduler.pause_for(id, pause.min(max_pause));
        let policy = &scheduler.node(id).policy;
        if !is_long_term_quota(policy) {
            scheduler.drain_until_pause_ends(id);
        } else if !is_window(policy) {
            scheduler.suspend_tokens(id, 1, pause.clamp(PROBE_TIMEOUT, MAX_LOST_REFILL_DURATION));
        } else if pause > max_pause {
            scheduler.suspend_tokens(id, 1, PROBE_TIMEOUT);
        }
    }
}
