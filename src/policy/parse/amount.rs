//! Parsing and formatting of token amounts: `500`, `20 requests`, `30k tokens`, `1.5MiB`, `8kbit`.

use std::fmt;

use super::error::SyntaxError;
use super::fraction::{Fraction, Quantity, parse_quantity};
use crate::policy::rate::Unit;

/// The units that denote a plain count. Each may also have a trailing `s`.
const COUNT_UNITS: [&str; 15] = [
    "r",
    "req",
    "request",
    "msg",
    "message",
    "item",
    "op",
    "operation",
    "call",
    "query",
    "queries",
    "token",
    "event",
    "line",
    "packet",
];

/// An SI or IEC prefix of a byte or bit unit.
struct UnitPrefix {
    symbol: &'static str,
    multiplier: u64,
    name: &'static str,
}

/// In ascending order of `multiplier`.
const UNIT_PREFIXES: [UnitPrefix; 11] = [
    UnitPrefix { symbol: "", multiplier: 1, name: "" },
    UnitPrefix { symbol: "k", multiplier: 1_000, name: "kilo" },
    UnitPrefix { symbol: "Ki", multiplier: 1 << 10, name: "kibi" },
    UnitPrefix { symbol: "M", multiplier: 1_000_000, name: "mega" },
    UnitPrefix { symbol: "Mi", multiplier: 1 << 20, name: "mebi" },
    UnitPrefix { symbol: "G", multiplier: 1_000_000_000, name: "giga" },
    UnitPrefix { symbol: "Gi", multiplier: 1 << 30, name: "gibi" },
    UnitPrefix { symbol: "T", multiplier: 1_000_000_000_000, name: "tera" },
    UnitPrefix { symbol: "Ti", multiplier: 1 << 40, name: "tebi" },
    UnitPrefix { symbol: "P", multiplier: 1_000_000_000_000_000, name: "peta" },
    UnitPrefix { symbol: "Pi", multiplier: 1 << 50, name: "pebi" },
];

/// An amount of tokens, with bits converted to bytes.
pub(super) struct ParsedAmount {
    pub(super) tokens: Fraction,
    pub(super) unit: Unit,
}

pub(super) fn parse_amount(text: &str) -> Result<ParsedAmount, SyntaxError> {
    let Quantity { number: Some(number), unit } = parse_quantity(text)? else {
        return Err(SyntaxError::malformed("a number is missing", "one first, as in 10MiB/s or 5/min"));
    };
    let lowercase_unit = unit.to_ascii_lowercase();
    if lowercase_unit.is_empty() || is_count_unit(&lowercase_unit) {
        return Ok(ParsedAmount { tokens: number, unit: Unit::Count });
    }
    for (prefix, multiplier) in [('k', 1_000), ('m', 1_000_000)] {
        if lowercase_unit.strip_prefix(prefix).is_some_and(|base_unit| is_count_unit(base_unit.trim_start()))
        {
            return Ok(ParsedAmount { tokens: number.try_scale(multiplier, 1)?, unit: Unit::Count });
        }
    }
    for UnitPrefix { symbol, multiplier, name } in UNIT_PREFIXES {
        for prefix in [symbol.to_ascii_lowercase().as_str(), name] {
            let Some(base_unit) = lowercase_unit.strip_prefix(prefix) else { continue };
            let units_per_byte = match base_unit {
                "byte" | "bytes" => 1,
                "bit" | "bits" => 8,
                "b" if unit.ends_with('B') => 1,
                // The mixed case of `Mb` is deliberate, so it means bits. `mb` and `Mib` often mean bytes.
                "b" if unit.len() == 2 && unit.starts_with(char::is_uppercase) => 8,
                "b" => return Err(bits_or_bytes_error(unit)),
                "" => {
                    let cause = format!("{unit:?} does not specify bytes, bits or a count");
                    return Err(SyntaxError::ambiguous(cause, "10MB/s, 10Mbit/s or 10000000/s"));
                }
                _ => continue,
            };
            let tokens = number.try_scale(multiplier.into(), units_per_byte)?;
            return Ok(ParsedAmount { tokens, unit: Unit::Bytes });
        }
    }
    Err(SyntaxError::malformed(
        format!("{unit:?} is not a known unit"),
        "10MiB/s, 250kB/s, 100Mbit/s or 5/min",
    ))
}

fn is_count_unit(lowercase_unit: &str) -> bool {
    COUNT_UNITS.contains(&lowercase_unit)
        || lowercase_unit.strip_suffix('s').is_some_and(|singular| COUNT_UNITS.contains(&singular))
}

pub(super) fn bits_or_bytes_error(unit: &str) -> SyntaxError {
    SyntaxError::ambiguous(
        format!("{unit:?} could mean bits or bytes"),
        "10MB/s for bytes or 10Mbit/s for bits",
    )
}

/// Parses an amount that must be a whole number of tokens.
pub(super) fn parse_integer_amount(text: &str) -> Result<u64, SyntaxError> {
    let tokens = parse_amount(text)?.tokens;
    if !tokens.is_integer() {
        let cause = format!("{text:?} is not a whole number of tokens");
        return Err(SyntaxError::out_of_range(cause, "one such as 50 or 64KiB"));
    }
    u64::try_from(tokens.numerator).map_err(|_| SyntaxError::overflow())
}

/// Formats an amount. A byte amount uses the prefix that gives the shortest exact text.
pub(super) struct AmountDisplay {
    tokens: u64,
    unit: Unit,
}

impl AmountDisplay {
    pub(super) fn new(tokens: u64, unit: Unit) -> Self {
        Self { tokens, unit }
    }
}

impl fmt::Display for AmountDisplay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.unit == Unit::Count {
            return write!(f, "{}", self.tokens);
        }
        let candidates = UNIT_PREFIXES.iter().rev().filter_map(|prefix| format_bytes(self.tokens, prefix));
        f.write_str(&candidates.min_by_key(String::len).unwrap_or_default())
    }
}

/// Formats `byte_count` with `prefix`, as in `1.5MiB` or `1.25MB`.
///
/// Returns `None` if the number needs more than two decimals, or is below 1 with a non-empty prefix.
fn format_bytes(byte_count: u64, prefix: &UnitPrefix) -> Option<String> {
    let scaled_count = u128::from(byte_count) * 100;
    let multiplier = u128::from(prefix.multiplier);
    if scaled_count % multiplier != 0 || (byte_count < prefix.multiplier && multiplier > 1) {
        return None;
    }
    let hundredths = scaled_count / multiplier;
    let number = format!("{}.{:02}", hundredths / 100, hundredths % 100);
    Some(format!("{}{}B", number.trim_end_matches('0').trim_end_matches('.'), prefix.symbol))
}
