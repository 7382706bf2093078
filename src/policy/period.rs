//! The periods of a calendar quota.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::policy::error::{ParseError, ParseErrorKind};

/// The period of a [calendar quota](crate::Policy::calendar). Its boundaries are in the quota's time zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(not(feature = "calendar"), allow(unreachable_pub))]
#[non_exhaustive]
pub enum Period {
    /// Starts at each whole minute.
    Minute,
    /// Starts at each whole hour of local time.
    Hour,
    /// Starts at midnight.
    Day,
    /// Starts at 00:00 on Monday.
    Week,
    /// Starts at 00:00 on the first day of the month, or on a [billing day](crate::Policy::monthly).
    Month,
}

impl Period {
    /// Returns the period whose mean duration is exactly `duration`.
    pub(crate) fn from_mean_duration(duration: Duration) -> Option<Self> {
        [Self::Minute, Self::Hour, Self::Day, Self::Week, Self::Month]
            .into_iter()
            .find(|period| period.mean_duration() == duration)
    }

    /// Returns the mean duration. A month is one twelfth of a Gregorian year of 365.2425 days.
    pub(crate) fn mean_duration(self) -> Duration {
        Duration::from_secs(match self {
            Self::Minute => 60,
            Self::Hour => 3_600,
            Self::Day => 86_400,
            Self::Week => 7 * 86_400,
            Self::Month => 2_629_746,
        })
    }

    /// Returns the unit that denotes this period in a policy's text form.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Minute => "min",
            Self::Hour => "h",
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
        }
    }
}

/// The day of the month, from 1 to 31, on which a monthly quota resets.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct BillingDay(i8);

impl BillingDay {
    pub(super) const FIRST: Self = Self(1);

    pub(super) fn get(self) -> i8 {
        self.0
    }
}

impl FromStr for BillingDay {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.parse() {
            Ok(day @ 1..=31) => Ok(Self(day)),
            _ => {
                let message = format!("`day` must be a number from 1 to 31, got {text:?}");
                Err(ParseError::from_kind(ParseErrorKind::OutOfRange, message))
            }
        }
    }
}

impl fmt::Display for BillingDay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.get().fmt(f)
    }
}
