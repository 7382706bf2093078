//! `Rate`: an amount of tokens per period.

use std::hash::{Hash, Hasher};
use std::time::Duration;

/// An amount of tokens per period, such as bytes per second or requests per minute.
///
/// Two rates are equal if both their amounts and their periods are equal. 60 per minute differs from 1 per
/// second, because a window treats them differently.
///
/// # Text form
///
/// | Text | Meaning |
/// |---|---|
/// | `500/s`, `30/Minute`, `5 per hour`, `20 req/s`, `100qps`, `30k TPM` | a count |
/// | `5/10s`, `1/250ms`, `100/1h30m` | a count in a longer or shorter period |
/// | `0.5/s` | one in two seconds: fractions are exact |
/// | `250kB/s`, `250KB/sec`, `2GB/day` | bytes, in powers of 1,000 |
/// | `10MiB/s`, `1.5 MiB / s` | bytes, in powers of 1,024 |
/// | `100Mbps`, `100Mb/s`, `8 kbit/s` | bits, converted to bytes |
///
/// Ambiguous text, such as `10mb/s`, `10M/s` or `1,5MB/s`, is an error, as is text longer than 256 bytes. The
/// output of [`Display`](std::fmt::Display) parses to an equal rate.
///
/// ```
/// use std::time::Duration;
/// use tokio_shaper::Rate;
///
/// assert_eq!("100Mbps".parse(), Ok(Rate::per_second(12_500_000)));
/// assert_eq!("0.5/s".parse(), Ok(Rate::new(1, Duration::from_secs(2))));
/// assert!("10mb/s".parse::<Rate>().is_err());
/// ```
#[derive(Clone, Copy)]
pub struct Rate {
    amount: u64,
    // The period is stored as two fields, so that `unit` occupies what would be padding in a `Duration`.
    seconds: u64,
    nanos: u32,
    unit: Unit,
}

/// The unit of a rate's tokens. It affects only the text form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unit {
    Count,
    Bytes,
}

impl Rate {
    /// Creates a rate of `amount` tokens per `period`.
    ///
    /// # Panics
    ///
    /// Panics if `period` is zero.
    #[track_caller]
    pub const fn new(amount: u64, period: Duration) -> Self {
        assert!(!period.is_zero(), "`period` must be greater than zero");
        Self { amount, seconds: period.as_secs(), nanos: period.subsec_nanos(), unit: Unit::Count }
    }

    /// Creates a rate of `amount` tokens per second.
    pub const fn per_second(amount: u64) -> Self {
        Self::new(amount, Duration::from_secs(1))
    }

    /// Creates a rate of `amount` tokens per minute.
    pub const fn per_minute(amount: u64) -> Self {
        Self::new(amount, Duration::from_secs(60))
    }

    /// Creates a rate of `amount` tokens per hour.
    pub const fn per_hour(amount: u64) -> Self {
        Self::new(amount, Duration::from_secs(3_600))
    }

    /// Creates a rate of `amount` tokens per 24 hours.
    pub const fn per_day(amount: u64) -> Self {
        Self::new(amount, Duration::from_secs(86_400))
    }

    /// Returns the number of tokens per period.
    pub const fn amount(&self) -> u64 {
        self.amount
    }

    /// Returns the period, which is never zero.
    pub const fn period(&self) -> Duration {
        Duration::new(self.seconds, self.nanos)
    }

    /// Returns the rate in tokens per second, rounded to an `f64` for reporting.
    pub fn as_per_second(&self) -> f64 {
        self.amount as f64 / self.period().as_secs_f64()
    }

    /// Returns the tokens that accrue in `duration`, rounded down and saturating at `u64::MAX`.
    pub(crate) fn tokens_accrued_in(&self, duration: Duration) -> u64 {
        let scaled = u128::from(self.amount).saturating_mul(duration.as_nanos());
        u64::try_from(scaled / self.period().as_nanos()).unwrap_or(u64::MAX)
    }

    pub(crate) const fn unit(&self) -> Unit {
        self.unit
    }

    pub(crate) const fn with_unit(self, unit: Unit) -> Self {
        Self { unit, ..self }
    }
}

impl PartialEq for Rate {
    fn eq(&self, other: &Self) -> bool {
        self.amount == other.amount && self.period() == other.period()
    }
}

impl Eq for Rate {}

impl Hash for Rate {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.amount, self.period()).hash(state);
    }
}

/// Returns the greatest common divisor of `a` and `b`, by Euclid's algorithm.
pub(crate) fn gcd(mut a: u128, mut b: u128) -> u128 {
    while b != 0 {
        (a, b) = (b, a % b);
    }
    a
}
