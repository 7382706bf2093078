//! Construction of calendar quotas from a time zone name and a billing day.

use super::error::SyntaxError;
use crate::policy::calendar::Calendar;
use crate::policy::definition::WindowKind;
use crate::policy::period::{BillingDay, Period};
#[cfg(feature = "calendar")]
use crate::policy::{
    definition::{Policy, PolicyKind},
    error::ParseError,
    rate::Rate,
};

pub(super) const CALENDAR_HINT: &str = "1000/day,calendar, or 100GB/month,zone=Europe/Berlin";
pub(super) const BILLING_DAY_HINT: &str = "100GB/month,day=17, or day=31 for the last day of each month";

#[cfg(feature = "calendar")]
impl Policy {
    /// Creates a quota of `amount` tokens per calendar `period` in the time zone `zone`, such as `UTC` or
    /// `Europe/Berlin`.
    ///
    /// It is a [fixed window](Self::fixed_window) on the wall clock, so it accounts for system suspend and
    /// daylight saving time. A waiter detects a change of the wall clock within one second. If the clock is set
    /// back, the current window is extended until the clock reaches its end, by less than two periods at most.
    ///
    /// # Errors
    ///
    /// Returns an error if `zone` is not in the system's time zone database. `UTC` needs no database.
    ///
    /// ```
    /// use tokio_shaper::{Period, Policy};
    ///
    /// assert_eq!(Policy::calendar(1_000, Period::Day, "UTC"), "1000/day,calendar".parse());
    /// ```
    pub fn calendar(amount: u64, period: Period, zone: &str) -> Result<Self, ParseError> {
        Self::from_calendar(amount, period, zone, BillingDay::FIRST)
    }

    /// Creates a [calendar](Self::calendar) quota of `amount` tokens per month, which resets at 00:00 on
    /// `billing_day` in the time zone `zone`. The [guide](crate::guide::algorithms#calendar-quotas) covers shorter months.
    ///
    /// # Errors
    ///
    /// Returns an error if `billing_day` is not from 1 to 31, or if `zone` is not in the system's time zone database.
    ///
    /// ```
    /// use tokio_shaper::Policy;
    ///
    /// assert_eq!(Policy::monthly(1_000, 17, "UTC"), "1000/month,day=17".parse());
    /// assert!(Policy::monthly(1_000, 32, "UTC").is_err());
    /// ```
    pub fn monthly(amount: u64, billing_day: u8, zone: &str) -> Result<Self, ParseError> {
        Self::from_calendar(amount, Period::Month, zone, billing_day.to_string().parse()?)
    }

    fn from_calendar(
        amount: u64,
        period: Period,
        zone: &str,
        billing_day: BillingDay,
    ) -> Result<Self, ParseError> {
        let kind = super::input::parse_input(zone, |zone_name| {
            parse_calendar_window(period, zone_name, billing_day)
        })?;
        Ok(Self::from_kind(PolicyKind::Window { rate: Rate::new(amount, period.mean_duration()), kind }))
    }
}

pub(super) fn parse_billing_day(text: &str) -> Result<BillingDay, SyntaxError> {
    text.parse().map_err(|cause| SyntaxError { cause, hint: BILLING_DAY_HINT })
}

pub(super) fn parse_calendar_window(
    period: Period,
    zone_name: &str,
    billing_day: BillingDay,
) -> Result<WindowKind, SyntaxError> {
    let hint = if cfg!(feature = "calendar") {
        CALENDAR_HINT
    } else {
        "a window such as 1000/day,fixed-window, or enable the feature"
    };
    Calendar::intern(period, zone_name, billing_day)
        .map(WindowKind::Calendar)
        .map_err(|cause| SyntaxError { cause, hint })
}

/// If the period of `rate_text` is one month, returns the text with a month's mean duration in seconds instead.
pub(super) fn expand_month(rate_text: &str) -> Option<String> {
    let month_start = rate_text.to_ascii_lowercase().strip_suffix("month")?.len();
    let prefix = rate_text[..month_start].trim_end();
    let prefix = prefix.strip_suffix('1').unwrap_or(prefix);
    if prefix.ends_with(|character: char| character.is_ascii_digit() || character == '.') {
        // The month count is not 1.
        return None;
    }
    Some(format!("{prefix} {}s", Period::Month.mean_duration().as_secs()))
}
