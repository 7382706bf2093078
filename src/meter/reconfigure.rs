//! Changes to a [`Meter`] other than debits and refunds: its policy, secondary meter, balance and wall-clock offset.

use super::definition::{Meter, MeterExtras, MeterKind, Suspension, UNLIMITED_BALANCE};
use super::initial_credit::InitialCredit;
use crate::policy::{Policy, PolicyKind};
use crate::time::{Nanos, WallClockOffset, saturate_to_u64};

impl Meter {
    /// Switches to `policy` and keeps the balance, clamped to the new burst. Between two windows, it keeps the
    /// usage instead. The first window starts at `origin`.
    pub(crate) fn change_policy(&mut self, policy: &Policy, origin: Nanos, now: Nanos) {
        let balance = match (&self.kind, policy.kind) {
            (MeterKind::Blocked, _) => 0,
            (MeterKind::Window(_), PolicyKind::Window { .. }) => UNLIMITED_BALANCE,
            _ => self.primary_balance(now),
        };
        let mut new_kind = MeterKind::new(policy, balance, origin, now);
        let initial_credit = self.initial_credit();
        match (&mut self.kind, &mut new_kind) {
            (MeterKind::Bucket(old), MeterKind::Bucket(new)) if initial_credit == 0 => {
                new.inherit_balance(old, now)
            }
            (MeterKind::Bucket(_), MeterKind::Window(new)) => new.spread_usage_linearly(now),
            (MeterKind::Window(old), MeterKind::Window(new)) => new.replace_window(old, now),
            _ => {}
        }
        let keeps_refunds = matches!(
            (&self.kind, &new_kind),
            (MeterKind::Bucket(_) | MeterKind::Window(_), MeterKind::Bucket(_))
                | (MeterKind::Window(_), MeterKind::Window(_))
        );

        // Record a peak under each policy, so that both bursts bound a later refund of a debit made up to `now`.
        self.record_peak(now, now + 1);
        let history = self.extras.as_deref_mut().and_then(MeterExtras::active_peak_history);
        if let (Some(history), MeterKind::Bucket(old), MeterKind::Bucket(new)) =
            (history, &self.kind, &new_kind)
        {
            history.convert_units(|units| new.params.convert_units(&old.params, units));
        }
        self.kind = new_kind;
        self.record_peak(now, now + 1);

        self.clear_credit_and_suspension();
        if !keeps_refunds {
            self.invalidate_refunds(now);
        }
    }

    /// Returns `true` if the primary meter is a window that still counts its debits in a window of another period.
    pub(crate) fn has_earlier_windows(&self, now: Nanos) -> bool {
        matches!(&self.kind, MeterKind::Window(window) if window.has_earlier_windows(now))
    }

    /// Makes the last [`change_policy`](Self::change_policy) final: a window that returns to an earlier period
    /// inherits only the current window's usage.
    pub(super) fn discard_earlier_windows(&mut self) {
        if let MeterKind::Window(window) = &mut self.kind {
            window.discard_earlier_windows();
        }
    }

    /// Switches to `policy` a bucket that is in debt only so that it is empty at `drained_until`. That debt
    /// represents a duration, so it is recomputed for the new rate.
    pub(crate) fn change_policy_while_drained(
        &mut self,
        policy: &Policy,
        origin: Nanos,
        drained_until: Nanos,
        now: Nanos,
    ) {
        let max_balance = self.primary_balance(drained_until).min(1);
        self.refill(policy, origin, now);
        self.drain_until(max_balance, drained_until, now);
    }

    /// Sets the policy of the secondary meter, or removes that meter if `policy` is `None` or unlimited.
    /// A secondary meter that is new or was blocked starts full. The primary balance does not change.
    pub(crate) fn set_secondary_policy(&mut self, policy: Option<&Policy>, origin: Nanos, now: Nanos) {
        let previous = self.extras.as_mut().and_then(|extras| extras.secondary_meter.take());
        let Some(policy) = policy.filter(|policy| policy.kind != PolicyKind::Unlimited) else { return };
        let mut secondary = match previous {
            Some(secondary) if !secondary.is_blocked() => secondary,
            _ => self.create_secondary_meter(now),
        };
        secondary.change_policy(policy, origin, now);
        // The traffic of one entry of a timetable must not use up the quota of another.
        secondary.discard_earlier_windows();
        self.extras.get_or_insert_default().secondary_meter = Some(secondary);
    }

    /// Creates an unlimited meter that has the open grants of this one, but refunds none of their debits.
    fn create_secondary_meter(&self, now: Nanos) -> Self {
        let extras = MeterExtras {
            open_grant_count: self.extras.as_ref().map_or(0, |extras| extras.open_grant_count),
            peak_history_started_at: now,
            refund_cutoff_at: now,
            ..MeterExtras::default()
        };
        Self { kind: MeterKind::Unlimited, extras: Some(Box::new(extras)) }
    }

    /// Suspends, until `expires_at`, the tokens by which the primary balance at `measured_at` exceeds `max_tokens`.
    /// It replaces any earlier suspension.
    pub(crate) fn suspend_excess_tokens(&mut self, max_tokens: u64, measured_at: Nanos, expires_at: Nanos) {
        if matches!(self.kind, MeterKind::Unlimited) {
            return;
        }
        let tokens = saturate_to_u64(self.primary_balance(measured_at) - i128::from(max_tokens));
        self.extras.get_or_insert_default().suspension = Suspension { tokens, expires_at };
    }

    /// Resets the primary meter to a full one under `policy`, discarding its usage and its debt.
    pub(crate) fn refill(&mut self, policy: &Policy, origin: Nanos, now: Nanos) {
        self.replace_state(Self::full(policy, origin, now), now);
    }

    /// Replaces the primary state and the initial credit with those of `source`. Open grants are no longer refunded.
    pub(crate) fn replace_state(&mut self, source: Self, now: Nanos) {
        self.clear_credit_and_suspension();
        self.invalidate_refunds(now);
        let initial_credit = source.initial_credit();
        self.kind = source.kind;
        self.set_initial_credit(initial_credit);
    }

    /// Debits the tokens by which the primary balance exceeds `max_tokens`.
    pub(crate) fn clamp_balance(&mut self, max_tokens: u64, now: Nanos) {
        let excess_tokens = saturate_to_u64(self.primary_balance(now) - i128::from(max_tokens));
        self.debit_primary(excess_tokens, now);
    }

    /// Returns `true` if the bucket was put in debt only so that it is empty at the end of a pause.
    pub(crate) fn is_empty_after_pause(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.is_empty_after_pause)
    }

    pub(crate) fn set_empty_after_pause(&mut self, is_empty_after_pause: bool) {
        // The comparison avoids allocating the extras only to store `false`.
        if is_empty_after_pause != self.is_empty_after_pause() {
            self.extras.get_or_insert_default().is_empty_after_pause = is_empty_after_pause;
        }
    }

    /// Spends a bucket's initial credit, and lowers its balance so that it is at most `max_balance` at
    /// `drained_until`. Does nothing to any other kind of meter.
    pub(crate) fn drain_until(&mut self, max_balance: i128, drained_until: Nanos, now: Nanos) {
        if matches!(self.kind, MeterKind::Bucket(_)) {
            self.debit_extras(u64::MAX, now);
        }
        if let MeterKind::Bucket(bucket) = &mut self.kind {
            bucket.drain_until(max_balance, drained_until);
        }
    }

    /// Aligns the calendar windows, if any, with the wall clock at `offset`.
    #[inline]
    pub(crate) fn set_wall_clock_offset(&mut self, offset: WallClockOffset, now: Nanos) {
        if let Some(secondary) = self.secondary_meter_mut() {
            secondary.set_primary_wall_clock_offset(offset, now);
        }
        self.set_primary_wall_clock_offset(offset, now);
    }

    #[inline]
    fn set_primary_wall_clock_offset(&mut self, offset: WallClockOffset, now: Nanos) {
        let MeterKind::Window(window) = &mut self.kind else { return };
        let ended_window_count = window.set_wall_clock_offset(offset, now);
        if ended_window_count.is_some_and(|count| count > 0) {
            self.clear_credit_and_suspension();
            self.invalidate_refunds(now);
        }
    }

    fn clear_credit_and_suspension(&mut self) {
        if let Some(extras) = &mut self.extras {
            extras.initial_credit = InitialCredit::default();
            extras.suspension = Suspension::default();
        }
    }

    /// If a grant is open, makes every debit up to and including `now` non-refundable.
    fn invalidate_refunds(&mut self, now: Nanos) {
        if let Some(extras) = &mut self.extras {
            if extras.open_grant_count > 0 {
                extras.refund_cutoff_at = now + 1;
            }
        }
    }
}
