//! The error for text that fails to parse.

use std::error::Error;
use std::fmt;

use crate::error_source::ErrorSource;

/// An error from parsing a [`Rate`](crate::Rate), a [`Policy`](crate::Policy), a timetable or a client key.
///
/// The message states the cause and gives an example of valid input. Two errors are equal if their kinds and
/// messages are equal.
///
/// ```
/// use tokio_shaper::{ParseErrorKind, Rate};
///
/// let error = "10mb/s".parse::<Rate>().unwrap_err();
/// assert_eq!(error.kind(), ParseErrorKind::Ambiguous);
/// assert_eq!(
///     error.to_string(),
///     r#"cannot parse "10mb/s": "mb" could mean bits or bytes; write 10MB/s for bytes or 10Mbit/s for bits"#,
/// );
/// ```
#[derive(Clone)]
pub struct ParseError {
    kind: ParseErrorKind,
    message: String,
    source: Option<ErrorSource>,
}

/// The category of a [`ParseError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ParseErrorKind {
    /// The text is empty or malformed, or has an unknown unit or option.
    Syntax,
    /// The text has more than one plausible meaning, such as `10mb/s` or `1,5MB/s`.
    Ambiguous,
    /// A value is outside its valid range, such as a negative amount, a zero period or a fractional burst.
    OutOfRange,
    /// An option is repeated, or is incompatible with the algorithm or with another option.
    Conflict,
    /// The text exceeds the maximum length.
    TooLong,
    /// The time zone is not in the system's time zone database.
    UnknownTimeZone,
    /// The text requires a Cargo feature that is disabled.
    FeatureDisabled,
}

impl ParseError {
    /// Returns the category of this error.
    pub fn kind(&self) -> ParseErrorKind {
        self.kind
    }

    pub(super) fn from_kind(kind: ParseErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), source: None }
    }

    /// Creates the error for malformed text of a `ClientKey`. `message` must not contain that text.
    #[cfg(any(feature = "config", feature = "redis", feature = "tower"))]
    pub(crate) fn invalid_client_key(message: impl Into<String>) -> Self {
        Self::from_kind(ParseErrorKind::Syntax, message)
    }

    #[cfg(feature = "calendar")]
    pub(super) fn with_source(self, source: impl Error + Send + Sync + 'static) -> Self {
        Self { source: Some(ErrorSource::new(source)), ..self }
    }

    /// Prefixes the message with `subject`, and appends `hint`, which completes the sentence "write ...".
    pub(super) fn with_context(self, subject: impl fmt::Display, hint: &str) -> Self {
        Self { message: format!("cannot parse {subject}: {}; write {hint}", self.message), ..self }
    }
}

impl PartialEq for ParseError {
    fn eq(&self, other: &Self) -> bool {
        self.kind == other.kind && self.message == other.message
    }
}

impl Eq for ParseError {}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` and `unwrap` print `Debug` to end users, so it shows the message without escaping.
impl fmt::Debug for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ParseError({})", self.message)
    }
}

impl Error for ParseError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_ref().map(ErrorSource::as_error)
    }
}
