//! The boundaries of calendar periods in a time zone, as Unix times in nanoseconds.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Mutex, PoisonError};

use jiff::civil::Date;
use jiff::{Timestamp, ToSpan};

use crate::policy::error::ParseError;
use crate::policy::period::{BillingDay, Period};
use crate::policy::time_zone::NamedTimeZone;

const NANOS_PER_SECOND: i128 = 1_000_000_000;

/// Separates the zone's name from the billing day in a calendar's alignment.
#[cfg(feature = "redis")]
const BILLING_DAY_SEPARATOR: &str = ",day=";

/// A period in a time zone, and for a month, the day on which it starts.
///
/// Each combination is interned and never freed, so that this type is `Copy` and a policy owns no allocation.
/// The leak is bounded, because the database has a few hundred zones.
#[derive(Clone, Copy)]
pub(crate) struct Calendar(&'static InternedCalendar);

struct InternedCalendar {
    period: Period,
    zone: NamedTimeZone,
    billing_day: BillingDay,
}

impl Calendar {
    /// Whether this build has calendars. It is `false` in the stub that replaces this module.
    pub(crate) const IS_SUPPORTED: bool = true;

    /// Returns the interned calendar. `billing_day` must be the first unless `period` is a month.
    pub(super) fn intern(
        period: Period,
        zone_name: &str,
        billing_day: BillingDay,
    ) -> Result<Self, ParseError> {
        static INTERNED: Mutex<Vec<Calendar>> = Mutex::new(Vec::new());
        let mut interned = INTERNED.lock().unwrap_or_else(PoisonError::into_inner);
        let existing = interned.iter().find(|calendar| {
            calendar.period() == period
                && calendar.billing_day() == billing_day
                && calendar.zone_name().eq_ignore_ascii_case(zone_name)
        });
        if let Some(&calendar) = existing {
            return Ok(calendar);
        }
        let zone = NamedTimeZone::find(zone_name)?;
        let calendar = Self(Box::leak(Box::new(InternedCalendar { period, zone, billing_day })));
        interned.push(calendar);
        Ok(calendar)
    }

    /// Returns the calendar that has `period` and the [alignment](Self::format_alignment) `alignment`.
    #[cfg(feature = "redis")]
    pub(crate) fn from_alignment(period: Period, alignment: &str) -> Result<Self, ParseError> {
        match alignment.split_once(BILLING_DAY_SEPARATOR) {
            Some((zone_name, day_text)) => Self::intern(period, zone_name, day_text.parse()?),
            None => Self::intern(period, alignment, BillingDay::FIRST),
        }
    }

    /// Returns the alignment: the text that identifies this calendar among those of its period. It is the zone's
    /// name, followed by `,day=N` unless the billing day is the first. Redis stores it, so it must not change.
    #[cfg(feature = "redis")]
    pub(crate) fn format_alignment(self) -> String {
        match self.billing_day() {
            BillingDay::FIRST => self.zone_name().to_owned(),
            billing_day => format!("{}{BILLING_DAY_SEPARATOR}{billing_day}", self.zone_name()),
        }
    }

    pub(crate) fn period(self) -> Period {
        self.0.period
    }

    /// Returns the IANA name of the time zone.
    pub(super) fn zone_name(self) -> &'static str {
        &self.0.zone.name
    }

    pub(super) fn billing_day(self) -> BillingDay {
        self.0.billing_day
    }

    /// Returns the end of the period that contains `unix_nanos`, or `i128::MAX / 2` beyond the year 9999.
    pub(crate) fn end(self, unix_nanos: i128) -> i128 {
        self.checked_end(unix_nanos).unwrap_or(i128::MAX / 2)
    }

    fn checked_end(self, unix_nanos: i128) -> Option<i128> {
        let period = self.period();
        let zone = &self.0.zone.rules;
        let unix_seconds = unix_nanos.div_euclid(NANOS_PER_SECOND).try_into().ok()?;
        let timestamp = Timestamp::from_second(unix_seconds).ok()?;
        if let Period::Minute | Period::Hour = period {
            let period_nanos = period.mean_duration().as_nanos() as i128;
            let offset_nanos = i128::from(zone.to_offset(timestamp).seconds()) * NANOS_PER_SECOND;
            return Some(unix_nanos + period_nanos - (unix_nanos + offset_nanos).rem_euclid(period_nanos));
        }
        // If daylight saving time ends just after midnight, the next local midnight may already have occurred
        // once. The loop skips such a boundary.
        let mut date = zone.to_datetime(timestamp).date();
        loop {
            date = self.find_next_period_start(date)?;
            let end = zone.to_timestamp(date.into()).ok()?.as_nanosecond();
            if end > unix_nanos {
                return Some(end);
            }
        }
    }

    /// Returns the first day of the day, week or month after the one that contains `date`.
    fn find_next_period_start(self, date: Date) -> Option<Date> {
        match self.period() {
            Period::Month => {
                let start_in_same_month = self.find_billing_date(date)?;
                if start_in_same_month > date {
                    return Some(start_in_same_month);
                }
                self.find_billing_date(date.last_of_month().tomorrow().ok()?)
            }
            Period::Week => date.checked_add((7 - date.weekday().to_monday_zero_offset()).days()).ok(),
            _ => date.tomorrow().ok(),
        }
    }

    /// Returns the billing day in the month of `date`, or the last day of a month that is too short for it.
    fn find_billing_date(self, date: Date) -> Option<Date> {
        let day = date.days_in_month().min(self.billing_day().get());
        Date::new(date.year(), date.month(), day).ok()
    }
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        self.period() == other.period()
            && self.zone_name() == other.zone_name()
            && self.billing_day() == other.billing_day()
    }
}

impl Eq for Calendar {}

impl Hash for Calendar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.period(), self.zone_name(), self.billing_day()).hash(state);
    }
}

impl fmt::Debug for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} from day {} in {}", self.period(), self.billing_day(), self.zone_name())
    }
}
