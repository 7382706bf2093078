//! Decimal numbers, parsed as exact fractions.

use super::error::SyntaxError;
use crate::policy::rate::gcd;

/// A non-negative fraction in lowest terms. `denominator` is never zero.
#[derive(Clone, Copy)]
pub(super) struct Fraction {
    pub(super) numerator: u128,
    pub(super) denominator: u128,
}

/// Text split into its leading number, if any, and the trimmed remainder.
pub(super) struct Quantity<'a> {
    pub(super) number: Option<Fraction>,
    pub(super) unit: &'a str,
}

/// Parses the decimal number at the start of `text`. Underscores between digits are ignored.
pub(super) fn parse_quantity(text: &str) -> Result<Quantity<'_>, SyntaxError> {
    if text.starts_with(['-', '\u{2212}']) {
        return Err(SyntaxError::out_of_range("the number is negative", "zero or more, such as 1/s"));
    }
    let text = text.strip_prefix('+').unwrap_or(text);
    let number_length =
        text.find(|character| !matches!(character, '0'..='9' | '.' | '_')).unwrap_or(text.len());
    let (literal, unit) = text.split_at(number_length);
    let unit = unit.trim();
    if literal.is_empty() {
        return Ok(Quantity { number: None, unit });
    }
    let digits = literal.replace('_', "");
    let (integer_digits, decimal_digits) = digits.split_once('.').unwrap_or((&digits, ""));
    if decimal_digits.contains('.') || (integer_digits.is_empty() && decimal_digits.is_empty()) {
        return Err(SyntaxError::malformed(format!("{literal:?} is not a number"), "1.5MB/s or 1500/s"));
    }
    if unit.starts_with(|character: char| character.is_ascii_digit()) {
        return Err(SyntaxError::malformed("there is a space in the number", "1500/s or 1_500/s"));
    }
    let decimal_digits = decimal_digits.trim_end_matches('0');
    let numerator = format!("0{integer_digits}{decimal_digits}").parse().ok();
    let denominator = 10u128.checked_pow(decimal_digits.len() as u32);
    match (numerator, denominator) {
        (Some(numerator), Some(denominator)) => {
            Ok(Quantity { number: Some(Fraction::new(numerator, denominator)), unit })
        }
        _ if decimal_digits.is_empty() => Err(SyntaxError::overflow()),
        _ => Err(SyntaxError::out_of_range("the number has too many digits", "fewer, such as 1.5MB/s")),
    }
}

impl Fraction {
    pub(super) const ZERO: Self = Self { numerator: 0, denominator: 1 };
    pub(super) const ONE: Self = Self { numerator: 1, denominator: 1 };

    fn new(numerator: u128, denominator: u128) -> Self {
        let divisor = gcd(numerator, denominator);
        Self { numerator: numerator / divisor, denominator: denominator / divisor }
    }

    pub(super) fn is_zero(self) -> bool {
        self.numerator == 0
    }

    pub(super) fn is_integer(self) -> bool {
        self.denominator == 1
    }

    /// Returns the value rounded down.
    pub(super) fn to_integer(self) -> u128 {
        self.numerator / self.denominator
    }

    pub(super) fn try_add(self, other: Self) -> Result<Self, SyntaxError> {
        let left = multiply_checked(self.numerator, other.denominator)?;
        let right = multiply_checked(other.numerator, self.denominator)?;
        let numerator = left.checked_add(right).ok_or_else(SyntaxError::overflow)?;
        Ok(Self::new(numerator, multiply_checked(self.denominator, other.denominator)?))
    }

    /// Multiplies by `numerator / denominator`.
    pub(super) fn try_scale(self, numerator: u128, denominator: u128) -> Result<Self, SyntaxError> {
        Ok(Self::new(
            multiply_checked(self.numerator, numerator)?,
            multiply_checked(self.denominator, denominator)?,
        ))
    }
}

fn multiply_checked(left: u128, right: u128) -> Result<u128, SyntaxError> {
    left.checked_mul(right).ok_or_else(SyntaxError::overflow)
}
