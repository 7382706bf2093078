//! Refunds to a [`Meter`], and the tracking of open grants that makes a late refund exact.

use super::accumulated::AccumulatedTokens;
use super::definition::{Meter, MeterExtras, MeterKind};
use crate::time::Nanos;

impl Meter {
    /// Registers a grant that may be refunded later. The meter records its peak history until every such grant
    /// is [closed](Self::close_grant).
    pub(crate) fn open_grant(&mut self, now: Nanos) {
        let extras = self.extras.get_or_insert_default();
        if extras.open_grant_count == 0 {
            extras.peak_history.clear();
            extras.peak_history_started_at = now;
        }
        extras.open_grant_count += 1;
        if let Some(secondary) = &mut extras.secondary_meter {
            secondary.open_grant(now);
        }
    }

    /// Unregisters an [open grant](Self::open_grant) that has been refunded or never will be.
    pub(crate) fn close_grant(&mut self) {
        if let Some(extras) = &mut self.extras {
            extras.open_grant_count -= 1;
            if let Some(secondary) = &mut extras.secondary_meter {
                secondary.close_grant();
            }
        }
    }

    /// Returns the tokens that have been debited and may still be refunded.
    pub(crate) fn unsettled_tokens(&self) -> u64 {
        self.extras.as_ref().map_or(0, |extras| extras.unsettled_tokens)
    }

    /// Adds `tokens` to the [`unsettled_tokens`](Self::unsettled_tokens), with wrapping.
    pub(crate) fn record_unsettled(&mut self, tokens: u64) {
        let extras = self.extras.get_or_insert_default();
        extras.unsettled_tokens = extras.unsettled_tokens.wrapping_add(tokens);
    }

    /// Subtracts `tokens` from the [`unsettled_tokens`](Self::unsettled_tokens), with wrapping.
    pub(crate) fn record_settled(&mut self, tokens: u64) {
        self.record_unsettled(tokens.wrapping_neg());
    }

    /// Refunds `tokens` that were debited at `debited_at`. The balance becomes at most what it would have been
    /// without that debit.
    ///
    /// If a grant has been [open](Self::open_grant) since `debited_at`, a bucket's peak history bounds the refund.
    /// Otherwise the refund is reduced by the tokens that accrue in `untracked_duration`, all of which might have
    /// overflowed. `untracked_duration` is 0 for a refund within the poll that made the debit.
    #[inline]
    pub(crate) fn refund(
        &mut self,
        mut tokens: u64,
        debited_at: Nanos,
        mut untracked_duration: Nanos,
        now: Nanos,
    ) {
        if let Some(secondary) = self.secondary_meter_mut() {
            secondary.refund(tokens, debited_at, untracked_duration, now);
        }
        if let Some(extras) = &mut self.extras {
            if debited_at < extras.refund_cutoff_at {
                return;
            }
            tokens = extras.initial_credit.refund(tokens, debited_at);
        }
        match &mut self.kind {
            MeterKind::Unlimited | MeterKind::Blocked => {}
            MeterKind::Bucket(bucket) => {
                let mut units = bucket.params.tokens_to_units(tokens);
                let depth = bucket.depth(now);
                let history = self
                    .extras
                    .as_deref_mut()
                    .filter(|extras| debited_at >= extras.peak_history_started_at)
                    .and_then(MeterExtras::active_peak_history);
                if let Some(history) = history {
                    units = history.clamp_refund(units, debited_at);
                    untracked_duration = 0;
                }
                bucket.params.refund_units(&mut bucket.tat, units, untracked_duration, depth, now);
            }
            MeterKind::Window(window) => window.refund(tokens, debited_at, now),
        }
    }

    /// Refunds the tokens that a waiter had `accumulated` while other callers debited `concurrent_tokens`.
    ///
    /// Without that waiter, a bucket might have been full just before those debits. The refund therefore raises its
    /// balance to at most `concurrent_tokens` below the depth.
    pub(crate) fn refund_accumulated(
        &mut self,
        accumulated: &AccumulatedTokens,
        concurrent_tokens: u64,
        now: Nanos,
    ) {
        if let Some(secondary) = self.secondary_meter_mut() {
            secondary.refund_primary_accumulated(accumulated, concurrent_tokens, now);
        }
        self.refund_primary_accumulated(accumulated, concurrent_tokens, now);
    }

    fn refund_primary_accumulated(
        &mut self,
        accumulated: &AccumulatedTokens,
        concurrent_tokens: u64,
        now: Nanos,
    ) {
        let mut tokens = accumulated.total_tokens;
        if let Some(extras) = &mut self.extras {
            tokens = extras.initial_credit.refund(tokens, accumulated.started_at);
            if let (Some(history), MeterKind::Bucket(bucket)) = (extras.active_peak_history(), &self.kind) {
                history.raise_peaks(bucket.params.tokens_to_units(tokens), accumulated.started_at);
            }
        }
        match &mut self.kind {
            MeterKind::Unlimited | MeterKind::Blocked => {}
            MeterKind::Bucket(bucket) => bucket.refund_with_margin(tokens, concurrent_tokens, now),
            MeterKind::Window(window) => {
                for debit in accumulated.recent_debits.iter().rev() {
                    window.refund(debit.tokens.min(tokens), debit.debited_at, now);
                    tokens = tokens.saturating_sub(debit.tokens);
                }
            }
        }
    }
}
