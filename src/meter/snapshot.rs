//! Encodes a [`Meter`] as a list of integers, and decodes it. `docs/snapshot-format.md` specifies the list.

use super::definition::{Meter, MeterKind};
use super::window::{WindowAlgorithm, WindowMeter, WindowState, dispatch_window};
use crate::policy::{Policy, PolicyKind, WindowKind};
use crate::time::{Nanos, WallClockOffset, saturate_to_u64};

/// A limiter's state from a snapshot, with its times converted to this process's monotonic clock.
///
/// A calendar window has the snapshot's wall-clock offset. Whoever installs the meter sets the current offset.
#[derive(Debug)]
pub(crate) struct RestoredState {
    pub(crate) policy: Policy,
    pub(crate) meter: Meter,
    /// The start of the first window.
    pub(crate) origin: Nanos,
    pub(crate) paused_until: Nanos,
    saved_at: Nanos,
    /// The wall-clock offset under which `saved_at` is the snapshot's Unix time.
    offset: WallClockOffset,
}

impl Meter {
    /// Calls `emit` with each integer that encodes the primary meter and the pause. Times are relative to `now`.
    pub(crate) fn encode_snapshot(&self, paused_until: Nanos, now: Nanos, mut emit: impl FnMut(i128)) {
        emit(paused_until.saturating_sub(now).into());
        emit(self.initial_credit().into());
        match &self.kind {
            MeterKind::Unlimited | MeterKind::Blocked => {}
            MeterKind::Bucket(bucket) => {
                emit(bucket.params.balance_units(bucket.tat, bucket.params.burst_depth(), now))
            }
            MeterKind::Window(window) => encode_window(window, now, emit),
        }
    }
}

/// Emits the duration until the debt is repaid, then the time and the tokens of each debit that still counts.
fn encode_window(window: &WindowMeter, now: Nanos, mut emit: impl FnMut(i128)) {
    let state_time = now.max(window.debt_repaid_at);
    emit((state_time - now).into());
    dispatch_window!(&window.state, state => {
        for debit in state.unexpired_debits(&window.params, state_time) {
            if debit.tokens > 0 {
                emit(i128::from(debit.debited_at) - i128::from(now));
                emit(debit.tokens.into());
            }
        }
    })
}

/// Replaces the state of `window` with the one that [`encode_window`] encoded as `values` at `saved_at`.
/// Returns `None` if `values` is not a valid encoding.
fn decode_window(window: &mut WindowMeter, kind: WindowKind, values: &[i128], saved_at: Nanos) -> Option<()> {
    let (&debt_duration, debits) = values.split_first()?;
    if debits.len() % 2 != 0 {
        return None;
    }
    window.debt_repaid_at = decode_deadline(debt_duration, saved_at)?;
    window.state = WindowState::new(kind, &window.params);
    let mut previous_debit_at = 0;
    for debit in debits.chunks(2) {
        let debited_at = saturate_to_u64(debit[0].saturating_add(saved_at.into()));
        let tokens = u64::try_from(debit[1]).ok()?;
        if !(previous_debit_at..=window.debt_repaid_at).contains(&debited_at) {
            return None;
        }
        previous_debit_at = debited_at;
        dispatch_window!(&mut window.state, state => state.replay_debit(&window.params, tokens, debited_at));
    }
    Some(())
}

/// Returns `saved_at + duration`, saturating, or `None` if `duration` is outside the range of [`Nanos`].
fn decode_deadline(duration: i128, saved_at: Nanos) -> Option<Nanos> {
    Some(saved_at.saturating_add(duration.try_into().ok()?))
}

impl RestoredState {
    /// Decodes the `values` that [`Meter::encode_snapshot`] emitted at `saved_at`, on a clock with the wall-clock
    /// `offset`. Returns `None` if they are not a valid encoding for `policy`.
    pub(crate) fn new(
        policy: &Policy,
        values: &[i128],
        origin: Nanos,
        offset: WallClockOffset,
        saved_at: Nanos,
    ) -> Option<Self> {
        let (&[pause_duration, initial_credit], values) = values.split_first_chunk()?;
        let mut meter = Meter::full(policy, origin, saved_at);
        meter.set_wall_clock_offset(offset, saved_at);
        match (&mut meter.kind, values, policy.kind) {
            (MeterKind::Unlimited | MeterKind::Blocked, [], _) => {}
            (MeterKind::Bucket(bucket), &[units], _) if units <= bucket.params.burst_depth().0 => {
                bucket.tat = bucket.params.tat_with_units(units, saved_at);
            }
            (MeterKind::Window(window), _, PolicyKind::Window { kind, .. }) => {
                decode_window(window, kind, values, saved_at)?;
            }
            _ => return None,
        }
        meter.set_initial_credit(initial_credit.try_into().ok()?);
        let paused_until = decode_deadline(pause_duration, saved_at)?;
        Some(Self { policy: policy.clone(), meter, origin, paused_until, saved_at, offset })
    }

    /// Returns `true` if the meter is a bucket that is both paused and in debt. A pause that a server requested
    /// leaves a bucket in that state, and the snapshot does not store the flag itself.
    pub(crate) fn is_empty_after_pause(&self, now: Nanos) -> bool {
        now < self.paused_until
            && matches!(self.meter.kind, MeterKind::Bucket(_))
            && self.meter.balance(now) < 0
    }

    /// If both the saved policy and `policy` are windows, converts the state to `policy` at the time of the snapshot.
    /// A fixed window stores no times, so a later conversion would count its usage as new.
    pub(crate) fn change_window_policy(&mut self, policy: &Policy) {
        let is_window = |policy: &Policy| matches!(policy.kind, PolicyKind::Window { .. });
        if policy.kind != self.policy.kind && is_window(policy) && is_window(&self.policy) {
            self.meter.change_policy(policy, self.origin, self.saved_at);
            self.meter.discard_earlier_windows();
            self.meter.set_wall_clock_offset(self.offset, self.saved_at);
            self.policy = policy.clone();
        }
    }

    /// Converts the state to `policy`, by the same rules as `Limiter::set_policy`.
    pub(crate) fn change_policy(&mut self, policy: &Policy, now: Nanos) {
        self.change_window_policy(policy);
        if policy.kind == self.policy.kind {
            return;
        }
        if self.is_empty_after_pause(now) {
            self.meter.change_policy_while_drained(policy, self.origin, self.paused_until, now);
        } else {
            self.meter.change_policy(policy, self.origin, now);
        }
        self.policy = policy.clone();
    }
}
