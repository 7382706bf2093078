//! `Policy`: a rate limiting algorithm and its parameters.

use std::time::Duration;

use crate::policy::calendar::Calendar;
use crate::policy::rate::{Rate, Unit};

/// The default slack. It tolerates a timer that fires a few ticks late, and lets a fast link use large writes.
pub(crate) const DEFAULT_SLACK: Duration = Duration::from_millis(10);

/// The burst of a `bandwidth` policy is the tokens that accrue in this duration.
const BANDWIDTH_BURST_DURATION: Duration = Duration::from_millis(100);

/// Above this segment count, a segmented window costs more than a sliding log, which is exact.
pub(crate) const MAX_SEGMENTS: u32 = 1_024;

/// The algorithm and parameters with which a [`Limiter`](crate::Limiter) grants tokens.
///
/// The [guide](crate::guide::algorithms) compares the algorithms, and gives the most that each grants in one period.
///
/// # Text form
///
/// A policy is a [`Rate`] followed by options. Commas or spaces separate them, so a policy needs no quotes
/// on a command line. The output of [`Display`](std::fmt::Display) parses to an equal policy.
///
/// | Text | Policy |
/// |---|---|
/// | `10MiB/s` | [`bandwidth`](Self::bandwidth): a bare rate in bytes or bits |
/// | `5/min` | [`token_bucket`](Self::token_bucket) with a burst of 5: a bare count |
/// | `500/s,burst=50`, `1MB/s burst=64KiB` | [`token_bucket`](Self::token_bucket) |
/// | `100/s,leaky-bucket` | [`leaky_bucket`](Self::leaky_bucket) |
/// | `5/min,fixed-window`, `5/min,sliding-window`, `5/min,sliding-log` | the window of that name |
/// | `600/min,segmented-window,segments=6` | [`segmented_window`](Self::segmented_window) |
/// | `1000/day,calendar`, `1000/day,calendar,zone=Europe/Berlin`, `100GB/month` | a calendar quota, with the `calendar` feature |
/// | `100GB/month,day=17` | a monthly quota that resets on a billing day |
/// | `1MB/s,initial=0,slack=50ms` | with [`initial`](Self::initial) and [`slack`](Self::slack) |
/// | `unlimited`, `blocked` | [`unlimited`](Self::unlimited), [`blocked`](Self::blocked) |
///
/// [`from_bwlimit`](Self::from_bwlimit) also parses the bandwidth syntax of curl and rsync, such as `512k`.
///
/// ```
/// use tokio_shaper::{Policy, Rate};
///
/// let policy = Policy::token_bucket(Rate::per_second(500), 50);
/// assert_eq!(policy.to_string(), "500/s,burst=50");
/// assert_eq!("500 / sec, burst = 50".parse(), Ok(policy));
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Policy {
    pub(crate) kind: PolicyKind,
    /// The balance of a new limiter. `None` starts it full.
    pub(crate) initial: Option<u64>,
}

/// The algorithm and its parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PolicyKind {
    Unlimited,
    Blocked,
    /// Invariant: `burst` is zero only if the amount of `rate` is zero.
    Bucket {
        rate: Rate,
        burst: u64,
        slack: Duration,
    },
    Window {
        rate: Rate,
        kind: WindowKind,
    },
}

/// The algorithm of a window policy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WindowKind {
    Fixed,
    /// Holds the segment count.
    Segmented(u32),
    Sliding,
    Log,
    /// A fixed window aligned to calendar boundaries.
    Calendar(Calendar),
}

impl WindowKind {
    pub(crate) fn segment_count(self) -> u32 {
        if let Self::Segmented(segments) = self { segments } else { 1 }
    }

    pub(crate) fn calendar(self) -> Option<Calendar> {
        if let Self::Calendar(calendar) = self { Some(calendar) } else { None }
    }
}

impl Policy {
    pub(crate) const fn from_kind(kind: PolicyKind) -> Self {
        Self { kind, initial: None }
    }

    /// Creates a token bucket that accrues tokens continuously at `rate`, up to `burst`. It starts full.
    ///
    /// A `burst` of zero creates a [`leaky_bucket`](Self::leaky_bucket). With a zero `rate`, the limiter grants
    /// `burst` tokens in total.
    ///
    /// ```text
    /// 2/s, burst 3           0s      1s      2s
    /// backlogged caller      xxx x   x   x   x
    /// ```
    pub const fn token_bucket(rate: Rate, burst: u64) -> Self {
        let burst = if burst == 0 && rate.amount() > 0 { 1 } else { burst };
        Self::from_kind(PolicyKind::Bucket { rate, burst, slack: DEFAULT_SLACK })
    }

    /// Creates a token bucket for bytes, whose burst is the tokens that accrue at `rate` in 100 ms.
    pub fn bandwidth(rate: Rate) -> Self {
        Self::token_bucket(rate.with_unit(Unit::Bytes), rate.tokens_accrued_in(BANDWIDTH_BURST_DURATION))
    }

    /// Creates a token bucket with a burst of one, which spaces tokens evenly. A zero `rate` grants nothing.
    ///
    /// ```text
    /// 2/s                    0s      1s      2s
    /// backlogged caller      x   x   x   x   x
    /// ```
    pub const fn leaky_bucket(rate: Rate) -> Self {
        Self::token_bucket(rate, 0)
    }

    /// Creates a window that grants the amount of `rate` in each period, counted from the limiter's creation.
    ///
    /// A backlogged caller receives the full amount in every window.
    ///
    /// ```text
    /// 3 in 2s                0s      2s      4s
    /// backlogged caller           xxxxxx     xxx
    /// ```
    pub const fn fixed_window(rate: Rate) -> Self {
        Self::from_kind(PolicyKind::Window { rate, kind: WindowKind::Fixed })
    }

    /// Creates a window that divides the period of `rate` into `segments`, and grants the amount of `rate` in
    /// any `segments` consecutive segments.
    ///
    /// A backlogged caller receives the full amount in every period.
    ///
    /// ```text
    /// 3 in 2s, 4 segments    0s      2s      4s
    /// backlogged caller             xxx    xxx
    /// ```
    ///
    /// # Panics
    ///
    /// Panics if `segments` is 0 or greater than 1,024.
    #[track_caller]
    pub const fn segmented_window(rate: Rate, segments: u32) -> Self {
        assert!(segments >= 1 && segments <= MAX_SEGMENTS, "`segments` must be from 1 to 1024");
        Self::from_kind(PolicyKind::Window { rate, kind: WindowKind::Segmented(segments) })
    }

    /// Creates a window whose usage is the count of the current period, plus the count of the previous period
    /// weighted by its overlap with the trailing period.
    ///
    /// It stores two counters, and assumes that usage in the previous period was uniform. A backlogged caller receives
    /// `amount - 1` tokens per period, or 255/256 of the amount if it writes bytes, and never less than half of the
    /// amount.
    ///
    /// ```text
    /// 4 in 2s                0s      2s      4s
    /// backlogged caller      xxxx      x x x x  x  x
    /// ```
    pub const fn sliding_window(rate: Rate) -> Self {
        Self::from_kind(PolicyKind::Window { rate, kind: WindowKind::Sliding })
    }

    /// Creates a window that grants at most the amount of `rate` in any interval of one period.
    ///
    /// It stores one entry per grant, and is exact up to 1,024 entries. Beyond that it merges adjacent entries,
    /// which delays an expiry by less than 1% of the period and reduces throughput by the same fraction.
    ///
    /// ```text
    /// 3 in 2s                0s      2s      4s
    /// backlogged caller             xxx     xxx
    /// ```
    pub const fn sliding_log(rate: Rate) -> Self {
        Self::from_kind(PolicyKind::Window { rate, kind: WindowKind::Log })
    }

    /// Creates a policy that grants every request immediately. The limiter still records stats and can be paused.
    pub const fn unlimited() -> Self {
        Self::from_kind(PolicyKind::Unlimited)
    }

    /// Creates a policy that grants nothing. Waiters remain queued until the policy changes.
    pub const fn blocked() -> Self {
        Self::from_kind(PolicyKind::Blocked)
    }

    /// Sets the balance of a new limiter to `tokens`. By default a limiter starts full.
    ///
    /// Tokens above the burst are a one-time credit. The setting applies only at creation:
    /// [`set_policy`](crate::Limiter::set_policy) ignores it, as do `unlimited` and `blocked`.
    #[must_use]
    pub const fn initial(mut self, tokens: u64) -> Self {
        if !matches!(self.kind, PolicyKind::Unlimited | PolicyKind::Blocked) {
            self.initial = Some(tokens);
        }
        self
    }

    /// Sets how late a waiter may be polled without losing tokens. The default is 10 ms.
    ///
    /// While a bucket has a waiter, and for `slack` afterwards, it holds up to `rate × slack` tokens beyond its
    /// burst. It therefore grants at most `burst + rate × (t + slack)` in any interval `t`, and exactly `burst`
    /// after an idle period. Only buckets have slack.
    ///
    /// A `slack` below 2 ms selects a timer with a higher resolution than Tokio's, so that a small burst
    /// [paces evenly](crate::guide::bandwidth#datagrams) above 1,000 per second. Each wait then costs a few more
    /// microseconds of CPU time, and the runtime gets one more thread. Paused time still advances in milliseconds.
    #[must_use]
    pub const fn slack(mut self, slack: Duration) -> Self {
        if let PolicyKind::Bucket { slack: bucket_slack, .. } = &mut self.kind {
            *bucket_slack = slack;
        }
        self
    }

    /// Returns `true` for a calendar quota, whose windows depend on the wall clock.
    #[inline]
    pub(crate) fn uses_wall_clock(&self) -> bool {
        matches!(self.kind, PolicyKind::Window { kind, .. } if kind.calendar().is_some())
    }

    /// Returns the rate, or `None` for `unlimited` and `blocked`.
    pub const fn rate(&self) -> Option<Rate> {
        match self.kind {
            PolicyKind::Unlimited | PolicyKind::Blocked => None,
            PolicyKind::Bucket { rate, .. } | PolicyKind::Window { rate, .. } => Some(rate),
        }
    }

    /// Returns the maximum number of tokens that an idle limiter grants at once.
    ///
    /// This is the amount of a window, `u64::MAX` for `unlimited`, and zero for `blocked`.
    pub const fn burst(&self) -> u64 {
        match self.kind {
            PolicyKind::Unlimited => u64::MAX,
            PolicyKind::Blocked => 0,
            PolicyKind::Bucket { burst, .. } => burst,
            PolicyKind::Window { rate, .. } => rate.amount(),
        }
    }
}
