//! The parser's internal error.

use std::fmt;

use crate::policy::error::{ParseError, ParseErrorKind};

/// An error in one component of the input. It does not yet quote the whole input.
pub(super) struct SyntaxError {
    pub(super) cause: ParseError,
    /// An example of valid input, which completes the sentence "write ...".
    pub(super) hint: &'static str,
}

impl SyntaxError {
    pub(super) fn new(kind: ParseErrorKind, cause: impl Into<String>, hint: &'static str) -> Self {
        Self { cause: ParseError::from_kind(kind, cause), hint }
    }

    /// Creates an error of kind [`ParseErrorKind::Syntax`].
    pub(super) fn malformed(cause: impl Into<String>, hint: &'static str) -> Self {
        Self::new(ParseErrorKind::Syntax, cause, hint)
    }

    pub(super) fn ambiguous(cause: impl Into<String>, hint: &'static str) -> Self {
        Self::new(ParseErrorKind::Ambiguous, cause, hint)
    }

    pub(super) fn out_of_range(cause: impl Into<String>, hint: &'static str) -> Self {
        Self::new(ParseErrorKind::OutOfRange, cause, hint)
    }

    pub(super) fn conflict(cause: impl Into<String>, hint: &'static str) -> Self {
        Self::new(ParseErrorKind::Conflict, cause, hint)
    }

    pub(super) fn overflow() -> Self {
        Self::out_of_range("the number is too large", "one that fits 64 bits, such as 100GB/s")
    }

    /// Converts to the public error. `subject` identifies the input in its message.
    pub(super) fn into_parse_error(self, subject: impl fmt::Display) -> ParseError {
        self.cause.with_context(subject, self.hint)
    }
}
