//! Lenient parsers for the counts, times and lists in servers' rate-limit headers.

use std::time::Duration;

use http::HeaderMap;
use http::header::AGE;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;

use crate::sys::Clock;
use crate::sys::wall_clock::to_unix_nanos;
use crate::time::{saturate_to_u64, to_nanos};

/// The minimum number that is interpreted as a Unix time in seconds, and not as a delay. It is a time in 2001.
const MIN_UNIX_SECONDS: f64 = 1e9;

/// The minimum number that is interpreted as a Unix time in milliseconds.
const MIN_UNIX_MILLIS: f64 = MIN_UNIX_SECONDS * 1e3;

/// The maximum number of lines that are parsed per header, and of items per list.
const MAX_ITEM_COUNT: usize = 32;

/// Parses the headers of one response.
pub(super) struct HeaderParser<'a> {
    headers: &'a HeaderMap,
}

/// The time from now until a time that a header states, in nanoseconds. It is negative if that time has passed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SignedDelay(i128);

impl SignedDelay {
    /// Returns `None` if the time has passed.
    pub(super) fn to_duration(self) -> Option<Duration> {
        (self.0 >= 0).then(|| Duration::from_nanos(saturate_to_u64(self.0)))
    }
}

/// One `;`-separated part of a list member: its name, or a parameter. `value` is empty if the part has none.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Field<'a> {
    pub(super) key: &'a str,
    pub(super) value: &'a str,
}

impl<'a> HeaderParser<'a> {
    pub(super) fn new(headers: &'a HeaderMap) -> Self {
        Self { headers }
    }

    /// Iterates over the trimmed lines of the header `name`, skipping those that are not visible ASCII.
    pub(super) fn iter_values(&self, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let values = self.headers.get_all(name).into_iter().take(MAX_ITEM_COUNT);
        values.filter_map(|value| Some(value.to_str().ok()?.trim()))
    }

    /// Parses each time in the header `name` with [`parse_delay`](Self::parse_delay).
    ///
    /// A proxy may join two values with a comma, but a date also contains one. A line is therefore split only if it
    /// does not parse as a whole and starts with a digit.
    pub(super) fn parse_delays(&self, name: &str) -> Vec<Option<SignedDelay>> {
        let parse_line = |line| match self.parse_delay(line) {
            None if line.starts_with(|first: char| first.is_ascii_digit()) => {
                split_list(line).map(|member| self.parse_delay(member)).collect()
            }
            delay => vec![delay],
        };
        self.iter_values(name).flat_map(parse_line).collect()
    }

    /// Parses a number of seconds, a duration such as `6m0s` or `00:06:00`, a Unix time or a date.
    ///
    /// An absolute time is measured from the `Date` header, or from the local wall clock if there is none.
    pub(super) fn parse_delay(&self, text: &str) -> Option<SignedDelay> {
        let target_unix_nanos = match parse_number(text) {
            Some(seconds) if seconds < MIN_UNIX_SECONDS => {
                return Some(self.subtract_age(Duration::from_secs_f64(seconds)));
            }
            Some(seconds) if seconds < MIN_UNIX_MILLIS => (seconds * 1e3).round() as i128 * 1_000_000,
            Some(millis) => (millis as i128).saturating_mul(1_000_000),
            None => match parse_date(text) {
                Some(nanos) => nanos,
                None => return parse_duration(text).map(|delay| self.subtract_age(delay)),
            },
        };
        let now_unix_nanos = match self.iter_values("date").find_map(parse_date) {
            Some(date_unix_nanos) => date_unix_nanos + self.parse_age_nanos(),
            None => Clock::new().unix_now(),
        };
        Some(SignedDelay(target_unix_nanos.saturating_sub(now_unix_nanos)))
    }

    /// Converts a `delay` from the time at which the server generated the response to a delay from now.
    pub(super) fn subtract_age(&self, delay: Duration) -> SignedDelay {
        SignedDelay(i128::from(to_nanos(delay)) - self.parse_age_nanos())
    }

    /// Returns how long the response has been in a cache.
    fn parse_age_nanos(&self) -> i128 {
        let seconds = self.headers.get(AGE).and_then(|value| parse_count(value.to_str().ok()?.trim()));
        i128::from(seconds.unwrap_or(0)) * 1_000_000_000
    }
}

/// Parses a duration with units, or in the form `hh:mm:ss`.
fn parse_duration(text: &str) -> Option<Duration> {
    match Vec::from_iter(text.splitn(4, ':').map(parse_number))[..] {
        [Some(hours), Some(minutes), Some(seconds)] => {
            Duration::try_from_secs_f64(hours * 3_600.0 + minutes * 60.0 + seconds).ok()
        }
        _ => crate::policy::parse::parse_duration(text),
    }
}

/// Parses digits with an optional decimal point. It rejects a sign, as in the `-1` that Azure sends.
fn parse_number(text: &str) -> Option<f64> {
    let is_decimal = text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    if is_decimal { text.parse().ok() } else { None }
}

/// Parses a count, truncating any fraction.
pub(super) fn parse_count(text: &str) -> Option<u64> {
    parse_number(text).map(|count| count as u64)
}

/// Parses `used/limit`, and returns the count that remains.
pub(super) fn parse_unused_count(text: &str) -> Option<u64> {
    let (used, limit) = text.split_once('/')?;
    Some(parse_count(limit.trim())?.saturating_sub(parse_count(used.trim())?))
}

/// Parses a number of milliseconds, saturating at `Duration::MAX`.
pub(super) fn parse_millis(text: &str) -> Option<Duration> {
    Some(Duration::try_from_secs_f64(parse_number(text)? / 1e3).unwrap_or(Duration::MAX))
}

/// Parses an HTTP, RFC 3339 or RFC 2822 date into a Unix time in nanoseconds.
fn parse_date(text: &str) -> Option<i128> {
    static RFC_2822_PARSER: DateTimeParser = DateTimeParser::new().relaxed_weekday(true);
    if let Ok(time) = httpdate::parse_http_date(text) {
        return Some(to_unix_nanos(time));
    }
    let with_numeric_offset =
        || text.strip_suffix("UTC").map_or(text.to_owned(), |prefix| format!("{prefix}+0000"));
    text.parse()
        .or_else(|_| RFC_2822_PARSER.parse_timestamp(with_numeric_offset()))
        .or_else(|_| with_numeric_offset().replace(" +", "+").parse())
        .ok()
        .map(Timestamp::as_nanosecond)
}

/// Splits `text` at each `separator` that is outside a quoted string, and trims the parts.
fn split_unquoted(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let is_separator = move |character| {
        if character == '"' && !is_escaped {
            is_quoted = !is_quoted;
        }
        is_escaped = character == '\\' && !is_escaped;
        character == separator && !is_quoted
    };
    text.split(is_separator).map(str::trim).take(MAX_ITEM_COUNT)
}

/// Splits a comma-separated list into its members.
pub(super) fn split_list(text: &str) -> impl Iterator<Item = &str> {
    split_unquoted(text, ',')
}

/// Parses a list member into its name and its parameters.
pub(super) fn parse_fields(member: &str) -> Vec<Field<'_>> {
    let fields = split_unquoted(member, ';').map(|field| match field.split_once('=') {
        // An equals sign in a quoted name does not start a value.
        Some((key, value)) if !field.starts_with('"') => {
            Field { key: key.trim_end(), value: value.trim_start().trim_matches('"') }
        }
        _ => Field { key: field, value: "" },
    });
    fields.collect()
}
