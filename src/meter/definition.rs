//! [`Meter`], the balance of one limiter under any policy, with its balance queries and debits.

use super::bucket::{BucketMeter, BucketParams, Depth, PeakHistory, PlainBucket, WrappingTatParams};
use super::initial_credit::InitialCredit;
use super::window::{WindowMeter, WindowParams};
use crate::policy::{Policy, PolicyKind};
use crate::time::{NEVER, Nanos};

/// The balance of an unlimited meter. It exceeds any request, and adding token counts to it cannot overflow.
pub(super) const UNLIMITED_BALANCE: i128 = 1 << 100;

/// The balance of one limiter under any policy.
///
/// A meter can hold a *secondary meter*, from which every token is debited too. Methods with `primary` in their
/// name ignore it. A secondary meter never has a secondary meter of its own.
#[derive(Debug)]
pub(crate) struct Meter {
    pub(super) kind: MeterKind,
    /// Allocated on first use, since most limiters never need it.
    pub(super) extras: Option<Box<MeterExtras>>,
}

/// The algorithm of a [`Meter`], with its parameters and state.
#[derive(Debug)]
pub(super) enum MeterKind {
    Unlimited,
    Blocked,
    Bucket(BucketMeter),
    Window(Box<WindowMeter>),
}

/// The rarely used state of a [`Meter`].
#[derive(Debug, Default)]
pub(super) struct MeterExtras {
    pub(super) initial_credit: InitialCredit,
    /// The number of grants that can still be settled with a refund.
    pub(super) open_grant_count: usize,
    /// The tokens of the open grants, plus those that requests above the burst have accumulated so far.
    pub(super) unsettled_tokens: u64,
    /// Valid only while `open_grant_count` is above 0. It then covers the time since `peak_history_started_at`.
    pub(super) peak_history: PeakHistory,
    pub(super) peak_history_started_at: Nanos,
    /// A debit before this time was made against a state that has since been replaced, so it is not refunded.
    pub(super) refund_cutoff_at: Nanos,
    pub(super) secondary_meter: Option<Meter>,
    pub(super) suspension: Suspension,
    /// Whether a bucket was put in debt only so that it is empty at the end of a pause.
    pub(super) is_empty_after_pause: bool,
}

/// A part of the primary balance that cannot be debited before `expires_at`.
#[derive(Debug, Default)]
pub(super) struct Suspension {
    pub(super) tokens: u64,
    pub(super) expires_at: Nanos,
}

impl MeterExtras {
    /// Returns the peak history, or `None` if no grant is open.
    pub(super) fn active_peak_history(&mut self) -> Option<&mut PeakHistory> {
        (self.open_grant_count > 0).then_some(&mut self.peak_history)
    }
}

impl MeterKind {
    /// Creates the state for `policy` with a balance of `min(balance, burst)`. The first window starts at `origin`.
    pub(super) fn new(policy: &Policy, balance: i128, origin: Nanos, now: Nanos) -> Self {
        let balance = balance.min(policy.burst().into());
        match policy.kind {
            PolicyKind::Unlimited => Self::Unlimited,
            PolicyKind::Blocked => Self::Blocked,
            _ if policy.burst() == 0 => Self::Blocked,
            PolicyKind::Window { rate, kind } => {
                let params = WindowParams::new(rate, kind, origin);
                Self::Window(Box::new(WindowMeter::new(kind, params, balance, now)))
            }
            PolicyKind::Bucket { rate, burst, slack } => {
                Self::Bucket(BucketMeter::new(BucketParams::new(rate, burst, slack), balance, now))
            }
        }
    }
}

impl Meter {
    /// Creates a meter with the initial balance of `policy`. The first window starts at `now`.
    pub(crate) fn new(policy: &Policy, now: Nanos) -> Self {
        let initial_tokens = policy.initial.unwrap_or(policy.burst());
        let mut meter = Self::from_kind(MeterKind::new(policy, initial_tokens.into(), now, now));
        meter.set_initial_credit(initial_tokens.saturating_sub(policy.burst()));
        meter
    }

    /// Creates a meter whose balance is the burst of `policy`. The first window starts at `origin`.
    pub(crate) fn full(policy: &Policy, origin: Nanos, now: Nanos) -> Self {
        Self::from_kind(MeterKind::new(policy, UNLIMITED_BALANCE, origin, now))
    }

    pub(super) fn from_kind(kind: MeterKind) -> Self {
        Self { kind, extras: None }
    }

    #[inline]
    pub(super) fn secondary_meter(&self) -> Option<&Self> {
        self.extras.as_ref()?.secondary_meter.as_ref()
    }

    #[inline]
    pub(super) fn secondary_meter_mut(&mut self) -> Option<&mut Self> {
        self.extras.as_mut()?.secondary_meter.as_mut()
    }

    /// Applies `query` to this meter and to the secondary meter, if any, and merges the results with `combine`.
    #[inline(always)]
    pub(super) fn combine_with_secondary<T>(
        &self,
        query: impl Fn(&Self) -> T,
        combine: impl FnOnce(T, T) -> T,
    ) -> T {
        let primary_result = query(self);
        match self.secondary_meter() {
            None => primary_result,
            Some(secondary) => combine(primary_result, query(secondary)),
        }
    }

    /// Returns the tokens that are suspended at `now`.
    #[inline]
    fn suspended_tokens(&self, now: Nanos) -> u64 {
        match &self.extras {
            Some(extras) if now < extras.suspension.expires_at => extras.suspension.tokens,
            _ => 0,
        }
    }

    /// Returns the earliest debit time for which a refund is accepted.
    pub(crate) fn refund_cutoff_at(&self) -> Nanos {
        self.extras.as_ref().map_or(0, |extras| extras.refund_cutoff_at)
    }

    /// Reads the meter at `now`, if it is only a bucket and is within the range of a [`PlainBucket`].
    #[inline(always)]
    pub(crate) fn read_plain_bucket(&mut self, now: Nanos) -> Option<PlainBucket<'_>> {
        match (&mut self.kind, &self.extras) {
            (MeterKind::Bucket(bucket), None) => PlainBucket::read(bucket, now),
            _ => None,
        }
    }

    /// Returns `true` if the primary meter is blocked.
    pub(crate) fn is_blocked(&self) -> bool {
        matches!(self.kind, MeterKind::Blocked)
    }

    /// Returns `true` if the primary or the secondary meter is blocked.
    pub(crate) fn is_either_blocked(&self) -> bool {
        self.combine_with_secondary(Self::is_blocked, bool::max)
    }

    /// Returns `true` if the primary or the secondary meter is a calendar window.
    pub(crate) fn uses_wall_clock(&self) -> bool {
        self.combine_with_secondary(
            |meter| matches!(&meter.kind, MeterKind::Window(window) if window.params.uses_wall_clock()),
            bool::max,
        )
    }

    /// Returns `true` if the primary or the secondary meter is a window.
    pub(crate) fn has_window(&self) -> bool {
        self.combine_with_secondary(|meter| matches!(meter.kind, MeterKind::Window(_)), bool::max)
    }

    /// Returns the tokens of initial credit that remain.
    #[inline]
    pub(super) fn initial_credit(&self) -> u64 {
        self.extras.as_ref().map_or(0, |extras| extras.initial_credit.remaining_tokens)
    }

    /// Sets the initial credit to `tokens`. Does nothing if `tokens` is 0 or the meter is blocked.
    pub(super) fn set_initial_credit(&mut self, tokens: u64) {
        if tokens > 0 && !self.is_blocked() {
            self.extras.get_or_insert_default().initial_credit = InitialCredit::new(tokens);
        }
    }

    /// Returns `true` if a debit involves only `kind`: there is no initial credit, open grant, secondary meter
    /// or suspension.
    #[inline]
    fn has_no_active_extras(&self) -> bool {
        self.extras.as_ref().is_none_or(|extras| {
            extras.initial_credit.remaining_tokens == 0
                && extras.open_grant_count == 0
                && extras.secondary_meter.is_none()
                && extras.suspension.tokens == 0
        })
    }

    /// Returns `true` if conversion to a [`CompactState`](super::CompactState) would lose no information.
    pub(crate) fn fits_compact_state(&self, now: Nanos) -> bool {
        self.has_no_active_extras()
            && match &self.kind {
                MeterKind::Unlimited | MeterKind::Blocked => true,
                MeterKind::Bucket(bucket) => bucket.is_slack_inactive(now),
                MeterKind::Window(window) => window.is_debt_repaid(now) && !window.has_earlier_windows(now),
            }
    }

    /// Returns the size of the largest request that can be granted without waiting.
    #[inline(always)]
    pub(crate) fn max_immediate_tokens(&self) -> u64 {
        self.combine_with_secondary(Self::primary_max_immediate_tokens, u64::min)
    }

    #[inline(always)]
    fn primary_max_immediate_tokens(&self) -> u64 {
        let burst = match &self.kind {
            MeterKind::Unlimited | MeterKind::Blocked => u64::MAX,
            MeterKind::Bucket(bucket) => bucket.params.burst,
            MeterKind::Window(window) => window.params.limit,
        };
        burst.saturating_add(self.initial_credit())
    }

    /// Returns the whole tokens that can be debited at `now`. The result is negative in debt and when blocked.
    #[inline(always)]
    pub(crate) fn balance(&self, now: Nanos) -> i128 {
        if self.extras.is_none() { self.primary_balance(now) } else { self.balance_with_extras(now) }
    }

    fn balance_with_extras(&self, now: Nanos) -> i128 {
        self.combine_with_secondary(
            |meter| meter.primary_balance(now) - i128::from(meter.suspended_tokens(now)),
            i128::min,
        )
    }

    /// Returns the [`balance`](Self::balance), ignoring the secondary meter and any suspension.
    #[inline(always)]
    pub(crate) fn primary_balance(&self, now: Nanos) -> i128 {
        let balance = match &self.kind {
            MeterKind::Unlimited => UNLIMITED_BALANCE,
            MeterKind::Blocked => -1,
            MeterKind::Bucket(bucket) => bucket.balance(now),
            MeterKind::Window(window) => window.balance(now),
        };
        balance + i128::from(self.initial_credit())
    }

    /// Returns the balance for a waiter that has been accumulating since the last debit. A bucket's depth does
    /// not bound it, because that waiter consumes tokens as they accrue.
    pub(crate) fn accumulated_balance(&self, now: Nanos) -> i128 {
        let unbounded_balance = |meter: &Self| match &meter.kind {
            MeterKind::Bucket(bucket) => {
                bucket.params.balance(bucket.tat, Depth::UNBOUNDED, now) + i128::from(meter.initial_credit())
            }
            _ => meter.primary_balance(now),
        };
        self.combine_with_secondary(
            |meter| unbounded_balance(meter) - i128::from(meter.suspended_tokens(now)),
            i128::min,
        )
    }

    /// Returns the earliest time at which `tokens` are available. For a request above the burst, this assumes that
    /// tokens are debited as they accrue.
    #[inline(always)]
    pub(crate) fn available_at(&self, tokens: u64, now: Nanos) -> Nanos {
        match (&self.kind, &self.extras) {
            (MeterKind::Bucket(bucket), None) => {
                bucket.params.available_at(bucket.tat, tokens, bucket.depth(now), now)
            }
            _ => self.available_at_with_depth(tokens, |bucket| bucket.depth(now), now),
        }
    }

    /// Returns the earliest time at which the [`accumulated_balance`](Self::accumulated_balance) reaches `tokens`.
    pub(crate) fn accumulated_available_at(&self, tokens: u64, now: Nanos) -> Nanos {
        self.available_at_with_depth(tokens, |_| Depth::UNBOUNDED, now)
    }

    fn available_at_with_depth(
        &self,
        tokens: u64,
        depth: impl Fn(&BucketMeter) -> Depth,
        now: Nanos,
    ) -> Nanos {
        let primary_available_at = |meter: &Self, tokens: u64| {
            let tokens = tokens.saturating_sub(meter.initial_credit());
            match &meter.kind {
                MeterKind::Unlimited => now,
                MeterKind::Blocked => NEVER,
                MeterKind::Bucket(bucket) => {
                    bucket.params.available_at(bucket.tat, tokens, depth(bucket), now)
                }
                MeterKind::Window(window) => window.available_at(tokens, now),
            }
        };
        let Some(extras) = &self.extras else { return primary_available_at(self, tokens) };
        let available_at =
            self.combine_with_secondary(|meter| primary_available_at(meter, tokens), Nanos::max);

        // During a suspension, the request also waits until the suspension expires or the balance covers both.
        let required_tokens = tokens.saturating_add(self.suspended_tokens(now));
        if required_tokens == tokens {
            available_at
        } else if required_tokens > self.max_immediate_tokens() {
            available_at.max(extras.suspension.expires_at)
        } else {
            available_at.max(primary_available_at(self, required_tokens).min(extras.suspension.expires_at))
        }
    }

    /// Debits `tokens` if at least `held_tokens` remain afterwards, and returns whether it did.
    #[inline(always)]
    pub(crate) fn try_debit(&mut self, tokens: u64, held_tokens: u64, now: Nanos) -> bool {
        let has_no_extras = self.has_no_active_extras();
        let min_balance = tokens.checked_add(held_tokens);
        match (&mut self.kind, min_balance) {
            (MeterKind::Unlimited, _) if has_no_extras => true,
            (MeterKind::Bucket(bucket), Some(min_balance)) if has_no_extras => {
                let depth = bucket.depth(now);
                bucket.params.try_debit(&mut bucket.tat, tokens, min_balance, depth, now)
            }
            (MeterKind::Window(window), Some(min_balance)) if has_no_extras => {
                window.try_debit(tokens, min_balance, now)
            }
            _ => self.try_debit_with_extras(tokens, held_tokens, now),
        }
    }

    fn try_debit_with_extras(&mut self, tokens: u64, held_tokens: u64, now: Nanos) -> bool {
        let is_granted = self.balance(now) >= i128::from(tokens) + i128::from(held_tokens);
        if is_granted {
            self.debit(tokens, now);
        }
        is_granted
    }

    /// Debits `tokens` unconditionally. The balance can become negative.
    pub(crate) fn debit(&mut self, tokens: u64, now: Nanos) {
        if let Some(secondary) = self.secondary_meter_mut() {
            secondary.debit_primary(tokens, now);
        }
        self.debit_primary(tokens, now);
    }

    pub(super) fn debit_primary(&mut self, tokens: u64, now: Nanos) {
        let tokens = self.debit_extras(tokens, now);
        match &mut self.kind {
            MeterKind::Unlimited | MeterKind::Blocked => {}
            MeterKind::Bucket(bucket) => bucket.debit(tokens, now),
            MeterKind::Window(window) => window.debit(tokens, now),
        }
    }

    /// Debits `tokens` from the [`accumulated_balance`](Self::accumulated_balance), and clamps the remainder to the
    /// bucket's depth.
    pub(crate) fn debit_accumulated(&mut self, tokens: u64, now: Nanos) {
        if let Some(secondary) = self.secondary_meter_mut() {
            secondary.debit_primary_accumulated(tokens, now);
        }
        self.debit_primary_accumulated(tokens, now);
    }

    fn debit_primary_accumulated(&mut self, tokens: u64, now: Nanos) {
        let tokens = self.debit_extras(tokens, now);
        match &mut self.kind {
            MeterKind::Bucket(bucket) => {
                bucket.params.debit(&mut bucket.tat, tokens, Depth::UNBOUNDED, now);
                bucket.discard_overflow(now);
            }
            _ => self.debit_primary(tokens, now),
        }
    }

    /// Applies a debit to the extras: records the balance in the peak history, clears an expired suspension and
    /// spends initial credit. Returns the part of `tokens` that remains to be debited from `kind`.
    pub(super) fn debit_extras(&mut self, tokens: u64, now: Nanos) -> u64 {
        self.record_peak(now, now);
        let Some(extras) = &mut self.extras else { return tokens };
        if now >= extras.suspension.expires_at {
            extras.suspension.tokens = 0;
        }
        extras.initial_credit.debit(tokens, now)
    }

    /// Records a bucket's balance at `now`, if a grant is open. The peak bounds refunds of debits made before `peak_at`.
    pub(super) fn record_peak(&mut self, now: Nanos, peak_at: Nanos) {
        let history = self.extras.as_deref_mut().and_then(MeterExtras::active_peak_history);
        if let (Some(history), MeterKind::Bucket(bucket)) = (history, &self.kind) {
            history
                .record_peak(-bucket.params.units_below_depth(bucket.tat, bucket.depth(now), now), peak_at);
        }
    }

    /// Activates a bucket's slack. Call this when the first waiter is enqueued.
    #[inline(always)]
    pub(crate) fn start_waiting(&mut self, now: Nanos) {
        self.for_each_bucket(
            #[inline(always)]
            |bucket| bucket.activate_slack(now),
        );
    }

    /// Calls `apply` on the primary and the secondary meter, if they are buckets.
    #[inline(always)]
    fn for_each_bucket(&mut self, apply: impl Fn(&mut BucketMeter)) {
        if let Some(Self { kind: MeterKind::Bucket(bucket), .. }) = self.secondary_meter_mut() {
            apply(bucket);
        }
        if let MeterKind::Bucket(bucket) = &mut self.kind {
            apply(bucket);
        }
    }

    /// Schedules a bucket's slack to expire. Call this when the last waiter is dequeued, at `dequeued_at`.
    #[inline]
    pub(crate) fn stop_waiting(&mut self, dequeued_at: Nanos) {
        self.for_each_bucket(|bucket| bucket.schedule_slack_expiry(dequeued_at));
    }

    /// Returns `true` if the meter is unlimited with no secondary meter, or is a bucket with inactive slack and no
    /// active extras. [`export_wrapping_tat`](Self::export_wrapping_tat) fails for any other meter.
    #[inline]
    pub(crate) fn supports_wrapping_tat(&self, now: Nanos) -> bool {
        match &self.kind {
            MeterKind::Unlimited => self.secondary_meter().is_none(),
            MeterKind::Bucket(bucket) => self.has_no_active_extras() && bucket.is_slack_inactive(now),
            MeterKind::Blocked | MeterKind::Window(_) => false,
        }
    }

    /// Returns the parameters and the 64-bit state that represent the balance minus `held_tokens`, if there are any.
    /// The meter must not be used again before [`import_wrapping_tat`](Self::import_wrapping_tat).
    #[inline]
    pub(crate) fn export_wrapping_tat(
        &mut self,
        held_tokens: u64,
        now: Nanos,
    ) -> Option<(WrappingTatParams, u64)> {
        let is_supported = self.supports_wrapping_tat(now);
        match &mut self.kind {
            MeterKind::Unlimited if is_supported => Some((WrappingTatParams::UNLIMITED, 0)),
            MeterKind::Bucket(bucket) if is_supported => {
                bucket.discard_overflow(now);
                WrappingTatParams::export_state(&bucket.params, bucket.tat, held_tokens, now)
            }
            _ => None,
        }
    }

    /// Applies the debits and refunds made to `state` since it was exported with the same `held_tokens`.
    #[inline]
    pub(crate) fn import_wrapping_tat(&mut self, held_tokens: u64, state: u64) {
        if let MeterKind::Bucket(bucket) = &mut self.kind {
            WrappingTatParams::import_state(&bucket.params, &mut bucket.tat, held_tokens, state);
        }
    }
}
