//! Parsing and formatting of durations: `s`, `10s`, `1.5 hours`, `1h30m`.

use std::fmt;
use std::time::Duration;

use super::error::SyntaxError;
use super::fraction::{Fraction, Quantity, parse_quantity};

const NANOS_PER_SECOND: u128 = 1_000_000_000;
const NANOS_PER_DAY: u128 = 86_400 * NANOS_PER_SECOND;

struct TimeUnit {
    nanos: u128,
    /// The accepted names. Formatting uses the first.
    names: &'static [&'static str],
}

const SECOND: TimeUnit =
    TimeUnit { nanos: NANOS_PER_SECOND, names: &["s", "sec", "secs", "second", "seconds"] };

/// In descending order of `nanos`.
const TIME_UNITS: [TimeUnit; 7] = [
    TimeUnit { nanos: NANOS_PER_DAY, names: &["day", "d", "days"] },
    TimeUnit { nanos: 3_600 * NANOS_PER_SECOND, names: &["h", "hr", "hrs", "hour", "hours"] },
    TimeUnit { nanos: 60 * NANOS_PER_SECOND, names: &["min", "m", "mins", "minute", "minutes"] },
    SECOND,
    TimeUnit { nanos: 1_000_000, names: &["ms", "msec", "millisecond", "milliseconds"] },
    TimeUnit { nanos: 1_000, names: &["us", "µs", "μs", "microsecond", "microseconds"] },
    TimeUnit { nanos: 1, names: &["ns", "nanosecond", "nanoseconds"] },
];

/// Parses a duration into nanoseconds.
///
/// It may have several components, as in `1h30m`. The components after each unit must total less than that unit.
pub(super) fn parse_nanos(text: &str) -> Result<Fraction, SyntaxError> {
    let unit_start = text.find(char::is_alphabetic).filter(|&index| index > 0).unwrap_or(text.len());
    let Some(unit_length) = text[unit_start..].find(|character: char| character.is_ascii_digit()) else {
        return parse_component(text);
    };
    let (first_component, remainder) = text.split_at(unit_start + unit_length);
    let first_nanos = parse_component(first_component.trim_end())?;
    let unit_nanos = parse_component(first_component[unit_start..].trim_end())?;
    let remainder_nanos = parse_nanos(remainder)?;
    if remainder_nanos.to_integer() >= unit_nanos.numerator {
        let cause = format!("the components of the duration {text:?} are out of order");
        return Err(SyntaxError::malformed(cause, "the longest first, as in 1h30m"));
    }
    first_nanos.try_add(remainder_nanos)
}

/// Parses one number and its unit into nanoseconds. The number defaults to 1, and zero needs no unit.
fn parse_component(text: &str) -> Result<Fraction, SyntaxError> {
    const HINT: &str = "a duration in ms, s, min, h or day, as in 5/10s";
    let Quantity { number, unit } = parse_quantity(text)?;
    if unit == "M" {
        return Err(SyntaxError::ambiguous(r#""M" could mean minutes or months"#, "5/min or 5/30days"));
    }
    let number = number.unwrap_or(Fraction::ONE);
    let lowercase_unit = unit.to_lowercase();
    if let Some(time_unit) =
        TIME_UNITS.iter().find(|time_unit| time_unit.names.contains(&lowercase_unit.as_str()))
    {
        return number.try_scale(time_unit.nanos, 1);
    }
    match lowercase_unit.as_str() {
        "week" | "weeks" => number.try_scale(7 * NANOS_PER_DAY, 1),
        "" if number.is_zero() => Ok(Fraction::ZERO),
        "" => Err(SyntaxError::malformed(format!("the duration {text:?} has no unit"), HINT)),
        name if name.starts_with("month") => Err(SyntaxError::ambiguous(
            "a month is not a fixed unit of time",
            "5/30days, or the policy 5/month",
        )),
        _ => Err(SyntaxError::malformed(format!("{unit:?} is not a known unit of time"), HINT)),
    }
}

/// Parses a duration that starts with a digit, such as `6m0s`.
///
/// The result is rounded up to a nanosecond, and saturates at `u64::MAX` nanoseconds.
#[cfg(feature = "tower")]
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    if !text.starts_with(|character: char| character.is_ascii_digit()) {
        return None;
    }
    let nanos = super::input::parse_input(text, parse_nanos).ok()?;
    Some(Duration::from_nanos(nanos.numerator.div_ceil(nanos.denominator).try_into().unwrap_or(u64::MAX)))
}

/// Converts `nanos` exactly. Fails if it is fractional or exceeds `Duration::MAX`.
pub(super) fn to_duration(nanos: Fraction) -> Result<Duration, SyntaxError> {
    if !nanos.is_integer() {
        return Err(SyntaxError::out_of_range(
            "the duration is finer than a nanosecond",
            "a duration such as 10ms",
        ));
    }
    let seconds = u64::try_from(nanos.numerator / NANOS_PER_SECOND).map_err(|_| SyntaxError::overflow())?;
    Ok(Duration::new(seconds, (nanos.numerator % NANOS_PER_SECOND) as u32))
}

/// Formats a duration as an integer multiple of the largest unit that divides it. Zero is `0s`.
pub(super) struct DurationDisplay {
    unit_count: u128,
    unit_name: &'static str,
}

impl DurationDisplay {
    pub(super) fn new(duration: Duration) -> Self {
        let nanos = duration.as_nanos();
        let unit =
            TIME_UNITS.iter().find(|unit| nanos >= unit.nanos && nanos % unit.nanos == 0).unwrap_or(&SECOND);
        Self { unit_count: nanos / unit.nanos, unit_name: unit.names[0] }
    }

    /// Formats the duration as the period of a rate, which omits a count of 1: `s` for `1s`.
    pub(super) fn to_period_string(&self) -> String {
        if self.unit_count == 1 { self.unit_name.to_owned() } else { self.to_string() }
    }
}

impl fmt::Display for DurationDisplay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit_name = if self.unit_name == "day" && self.unit_count != 1 { "days" } else { self.unit_name };
        write!(f, "{}{unit_name}", self.unit_count)
    }
}
