//! Parsing of the bandwidth limit syntax of curl, rsync, rclone and pv.

use super::amount::parse_amount;
use super::error::SyntaxError;
use super::fraction::{Fraction, Quantity, parse_quantity};
use super::input::{MAX_INPUT_LENGTH, parse_input};
use super::policy::{ends_with_label, parse_policy};
use super::rate::{ParsedRate, parse_rate};
use crate::policy::definition::Policy;
use crate::policy::error::ParseError;
use crate::policy::rate::Unit;

const BWLIMIT_HINT: &str = "512k for KiB/s, 1.5M for MiB/s, a rate such as 500kB/s or 8Mbit/s, or off";

/// The meaning of zero with a unit of bytes or bits and no period, such as `0MB`. Other zeros, such as `0` and `0M`,
/// always mean no limit.
#[derive(Clone, Copy)]
#[cfg_attr(
    not(all(feature = "calendar", feature = "serde")),
    expect(dead_code, reason = "only timetables use the other meanings")
)]
pub(super) enum ZeroSize {
    Unlimited,
    /// A rate of zero, as in the stored form of a timetable.
    ZeroRate,
    Ambiguous,
}

impl Policy {
    /// Parses a bandwidth limit in the syntax of curl, rsync, rclone and pv, for a flag such as `--bwlimit`.
    ///
    /// | Text | Meaning |
    /// |---|---|
    /// | `512k`, `1.5M`, `2G`, `500K/s`, `10Mi`, `10MiB` | bytes per second, in powers of 1,024 |
    /// | `10MB`, `8Mbit` | in powers of 1,000 |
    /// | `off`, `0`, `0M`, `0MB` | [`unlimited`](Self::unlimited) |
    /// | `1MB/s`, `100Mbps`, `1M,burst=64KiB` | any policy in bytes, with its options |
    ///
    /// # Errors
    ///
    /// Returns an error if `text` has none of these forms. A bare number is rejected, because curl interprets it
    /// as bytes and rsync as KiB. So is a zero rate such as `0MB/s`, which could mean `off` or `blocked`, and a
    /// [pair](Self::from_bwlimit_pair) of limits.
    ///
    /// ```
    /// use tokio_shaper::Policy;
    ///
    /// assert_eq!(Policy::from_bwlimit("512k"), "512KiB/s".parse());
    /// assert_eq!(Policy::from_bwlimit("off"), Ok(Policy::unlimited()));
    /// assert!(Policy::from_bwlimit("512").is_err());
    /// ```
    pub fn from_bwlimit(text: &str) -> Result<Self, ParseError> {
        parse_input(text, |text| {
            let policy = parse_bwlimit(text, ZeroSize::Unlimited)?;
            if policy.rate().is_some_and(|rate| rate.amount() == 0) {
                return Err(ambiguous_zero_error());
            }
            Ok(policy)
        })
    }

    /// Parses rclone's `UPLOAD:DOWNLOAD` pair, and returns the upload policy and the download policy, in that order.
    ///
    /// Each side is a [bandwidth limit](Self::from_bwlimit) with its own options. A single limit applies to each
    /// direction.
    ///
    /// # Errors
    ///
    /// Returns an error if either side is missing or is not a bandwidth limit.
    ///
    /// ```
    /// use tokio_shaper::Policy;
    ///
    /// let (upload, download) = Policy::from_bwlimit_pair("10M:off")?;
    /// assert_eq!((upload, download), ("10MiB/s".parse()?, Policy::unlimited()));
    /// # Ok::<(), tokio_shaper::ParseError>(())
    /// ```
    pub fn from_bwlimit_pair(text: &str) -> Result<(Self, Self), ParseError> {
        let (upload_text, download_text) = split_directions(text)?;
        Ok((Self::from_bwlimit(upload_text)?, Self::from_bwlimit(download_text)?))
    }
}

/// Returns the index of the colon between an upload and a download limit, if `text` has one.
fn find_direction_separator(text: &str) -> Option<usize> {
    let colon_indices = text.match_indices(':').map(|(index, _)| index);
    colon_indices
        .take_while(|&index| index <= MAX_INPUT_LENGTH)
        .find(|&index| !ends_with_label(&text[..index]))
}

/// Returns the upload limit and the download limit in `text`. Without a separator, each is all of `text`.
pub(super) fn split_directions(text: &str) -> Result<(&str, &str), ParseError> {
    let text = text.trim_start_matches('\u{feff}').trim();
    let Some(index) = find_direction_separator(text) else { return Ok((text, text)) };
    let (upload_text, download_text) = (&text[..index], &text[index + 1..]);
    if upload_text.is_empty() || download_text.is_empty() {
        let error = SyntaxError::malformed("one direction has no limit", "both, as in 10M:100k or 10M:off");
        return Err(error.into_parse_error(format_args!("{:?}", format!("{text:.MAX_INPUT_LENGTH$}"))));
    }
    Ok((upload_text, download_text))
}

/// Parses the bandwidth limit of one direction. Unlike [`Policy::from_bwlimit`], it accepts a zero rate.
pub(super) fn parse_bwlimit(text: &str, zero_size: ZeroSize) -> Result<Policy, SyntaxError> {
    if find_direction_separator(text).is_some() {
        return Err(SyntaxError::malformed("it has a limit for each direction", "one limit, such as 10M"));
    }
    let Quantity { number, unit } = parse_quantity(text)?;
    let is_zero = number.is_some_and(Fraction::is_zero);
    if (is_zero && is_short_unit(unit)) || text.eq_ignore_ascii_case("off") {
        return Ok(Policy::unlimited());
    }
    match (is_zero && is_size_unit(unit), zero_size) {
        (true, ZeroSize::Unlimited) => Ok(Policy::unlimited()),
        (true, ZeroSize::Ambiguous) => Err(ambiguous_zero_error()),
        (true, ZeroSize::ZeroRate) | (false, _) => parse_policy(text, parse_bwlimit_rate),
    }
}

fn ambiguous_zero_error() -> SyntaxError {
    SyntaxError::ambiguous(
        "a rate of zero could mean no limit or no traffic",
        "off for no limit, or blocked for no traffic",
    )
}

/// Returns `true` if `unit` is empty, or is a bare binary prefix such as `k` or `Mi/s`.
fn is_short_unit(unit: &str) -> bool {
    unit.is_empty() || parse_binary_prefix(unit.strip_suffix("/s").unwrap_or(unit).trim_end()).is_some()
}

/// Returns `true` if `unit` is a unit of bytes or bits with no period.
fn is_size_unit(unit: &str) -> bool {
    parse_amount(&format!("0{}", unit.to_ascii_uppercase())).is_ok_and(|amount| amount.unit == Unit::Bytes)
}

/// If `unit` is one of `KMGTP` with an optional `i`, in either case, returns that letter in uppercase.
fn parse_binary_prefix(unit: &str) -> Option<char> {
    let mut characters = unit.chars();
    let prefix = characters.next()?.to_ascii_uppercase();
    let is_valid = "KMGTP".contains(prefix) && matches!(characters.as_str(), "" | "i" | "I");
    is_valid.then_some(prefix)
}

/// Expands `text` to the text form of `Rate`, with a default period of one second, and parses that.
fn parse_bwlimit_rate(text: &str) -> Result<ParsedRate, SyntaxError> {
    let (amount, period) = match text.split_once('/') {
        Some((amount, period)) => (amount.trim_end(), Some(period)),
        None => (text, None),
    };
    let unit = parse_quantity(amount)?.unit;
    if unit.is_empty() {
        return Err(SyntaxError::ambiguous("a bare number is bytes to curl and KiB to rsync", BWLIMIT_HINT));
    }
    let number = &amount[..amount.len() - unit.len()];
    let lowercase_unit = unit.to_ascii_lowercase();
    let unit_has_period = lowercase_unit.ends_with("ps") || lowercase_unit.contains(" per ");
    let expanded_text = match (parse_binary_prefix(unit), period) {
        (Some(prefix), _) => format!("{number}{prefix}iB/{}", period.unwrap_or("s")),
        (None, None) if unit.len() == 2 && unit.ends_with('b') => {
            let cause = format!("{unit:?} is bytes to rsync and bits to others");
            return Err(SyntaxError::ambiguous(cause, BWLIMIT_HINT));
        }
        (None, None) if !unit_has_period => format!("{text}/s"),
        _ => text.to_owned(),
    };
    let parsed_rate = parse_rate(&expanded_text)?;
    if parsed_rate.rate.unit() == Unit::Count {
        return Err(SyntaxError::malformed("it is not a rate in bytes", BWLIMIT_HINT));
    }
    Ok(parsed_rate)
}
