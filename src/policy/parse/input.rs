//! The input checks that rates and policies share.

use super::error::SyntaxError;
use crate::policy::error::{ParseError, ParseErrorKind};

/// In bytes. Far above the longest output of `Display`, and short enough to quote in an error.
pub(super) const MAX_INPUT_LENGTH: usize = 256;

const RATE_HINT: &str = "a rate such as 10MiB/s or 5/min";

/// Checks and trims `text`, runs `parser` on it, and quotes the trimmed text in a resulting error.
pub(super) fn parse_input<T>(
    text: &str,
    parser: impl FnOnce(&str) -> Result<T, SyntaxError>,
) -> Result<T, ParseError> {
    if text.len() > MAX_INPUT_LENGTH {
        let cause = format!("its length of {} bytes is over {MAX_INPUT_LENGTH} bytes", text.len());
        return Err(SyntaxError::new(ParseErrorKind::TooLong, cause, RATE_HINT).into_parse_error("the text"));
    }
    let text = text.trim_start_matches('\u{feff}').trim();
    let result = if text.is_empty() {
        Err(SyntaxError::malformed("the text is empty", RATE_HINT))
    } else if has_comma_between_digits(text) {
        Err(SyntaxError::ambiguous(
            "a comma in a number could mark decimals or thousands",
            "1.5MB/s or 1500/s",
        ))
    } else {
        parser(text)
    };
    result.map_err(|error| error.into_parse_error(format_args!("{text:?}")))
}

fn has_comma_between_digits(text: &str) -> bool {
    text.as_bytes().windows(3).any(|bytes| matches!(bytes, [b'0'..=b'9', b',', b'0'..=b'9']))
}
