//! The stateless value types that describe a limit, and their text forms.

#[cfg_attr(not(feature = "calendar"), path = "calendar/disabled.rs")]
mod calendar;
mod definition;
mod error;
pub(crate) mod parse;
mod period;
mod rate;
mod rate_cap;
mod share;
#[cfg(feature = "calendar")]
mod time_zone;
#[cfg(feature = "calendar")]
mod timetable;

pub(crate) use self::calendar::Calendar;
pub use self::definition::Policy;
pub(crate) use self::definition::{PolicyKind, WindowKind};
pub use self::error::{ParseError, ParseErrorKind};
#[cfg(feature = "calendar")]
pub use self::period::Period;
#[cfg(all(feature = "redis", not(feature = "calendar")))]
pub(crate) use self::period::Period;
pub use self::rate::Rate;
pub(crate) use self::rate::gcd;
#[cfg(feature = "redis")]
pub(crate) use self::rate_cap::PARTS_PER_MILLION;
pub(crate) use self::rate_cap::{CapKind, LeaseCap, clamp_policy, clamp_rate};
pub use self::share::Share;
#[cfg(feature = "calendar")]
pub use self::timetable::Timetable;
