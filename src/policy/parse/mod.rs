//! Parsing and formatting of the text forms of rates, policies and timetables.

mod amount;
mod bwlimit;
mod calendar;
mod duration;
mod error;
mod fraction;
mod input;
mod policy;
mod rate;
#[cfg(feature = "serde")]
mod serde;
#[cfg(feature = "calendar")]
mod timetable;
#[cfg(feature = "calendar")]
mod weekdays;

#[cfg(feature = "tower")]
pub(crate) use self::duration::parse_duration;
#[cfg(feature = "serde")]
pub(crate) use self::serde::impl_serde_as_text;
