//! `FromStr` and `Display` for `Rate`.

use std::fmt;
use std::str::FromStr;

use super::amount::{AmountDisplay, ParsedAmount, bits_or_bytes_error, parse_amount};
use super::duration::{DurationDisplay, parse_nanos, to_duration};
use super::error::SyntaxError;
use super::fraction::Fraction;
use super::input::parse_input;
use crate::policy::error::ParseError;
use crate::policy::rate::Rate;

/// Maps each abbreviation that API documentation uses, such as `rpm` for requests per minute, to its period.
const ABBREVIATIONS: [(&str, &str); 12] = [
    ("bps", "s"),
    ("iops", "s"),
    ("rps", "s"),
    ("qps", "s"),
    ("tps", "s"),
    ("pps", "s"),
    ("rpm", "min"),
    ("qpm", "min"),
    ("tpm", "min"),
    ("rph", "h"),
    ("rpd", "day"),
    ("tpd", "day"),
];

pub(super) struct ParsedRate {
    pub(super) rate: Rate,
    /// The amount as written. For `2.5/s` it is 2.5, while `rate` is 5 per 2 s.
    pub(super) literal_amount: Fraction,
}

/// The unparsed components of a rate.
struct RateFields<'a> {
    amount: String,
    period: &'a str,
}

pub(super) fn parse_rate(text: &str) -> Result<ParsedRate, SyntaxError> {
    let fields = split_rate(text)?;
    let ParsedAmount { tokens, unit } = parse_amount(fields.amount.trim())?;
    let period_text = fields.period.trim();
    if period_text.is_empty() {
        return Err(missing_period_error());
    }
    let period_nanos = parse_nanos(period_text)?;
    if period_nanos.is_zero() {
        return Err(SyntaxError::out_of_range(
            "the period is zero",
            "a period above zero, as in 10/s or 5/10s",
        ));
    }
    // Multiply the amount and the period by the amount's denominator, so that the amount is an integer.
    let period = to_duration(period_nanos.try_scale(tokens.denominator, 1)?)?;
    let amount = u64::try_from(tokens.numerator).map_err(|_| SyntaxError::overflow())?;
    Ok(ParsedRate { rate: Rate::new(amount, period).with_unit(unit), literal_amount: tokens })
}

/// Splits `text` at `/` or `per`, or expands a trailing abbreviation such as `Mbps`.
fn split_rate(text: &str) -> Result<RateFields<'_>, SyntaxError> {
    if let Some((amount, period)) = text.split_once('/') {
        return Ok(RateFields { amount: amount.to_owned(), period });
    }
    // ASCII lowercasing preserves byte offsets, so an index into `lowercase_text` is valid in `text`.
    let lowercase_text = text.to_ascii_lowercase();
    for (index, separator) in lowercase_text.match_indices("per") {
        let amount = &text[..index];
        if amount.ends_with(char::is_whitespace) {
            return Ok(RateFields { amount: amount.to_owned(), period: &text[index + separator.len()..] });
        }
    }
    let Some((abbreviation, period)) =
        ABBREVIATIONS.into_iter().find(|(abbreviation, _)| lowercase_text.ends_with(abbreviation))
    else {
        // An error in the amount is more informative than the missing period, so it takes precedence.
        parse_amount(text)?;
        return Err(missing_period_error());
    };
    let (amount, suffix) = text.split_at(text.len() - abbreviation.len());
    let unit = match suffix {
        "Bps" => "B",
        "bps" => "bit",
        _ if abbreviation == "bps" => return Err(bits_or_bytes_error(suffix)),
        _ => "token",
    };
    Ok(RateFields { amount: format!("{amount}{unit}"), period })
}

fn missing_period_error() -> SyntaxError {
    SyntaxError::malformed("the period is missing", "it after a slash, as in 10MiB/s or 5/min")
}

impl FromStr for Rate {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        Ok(parse_input(text, parse_rate)?.rate)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let amount = AmountDisplay::new(self.amount(), self.unit());
        let period = DurationDisplay::new(self.period()).to_period_string();
        f.pad(&format!("{amount}/{period}"))
    }
}

impl fmt::Debug for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rate({self})")
    }
}
