//! Iteration over the `state` lines of a snapshot.

use std::borrow::Cow;
use std::rc::Rc;

use super::definition::Snapshot;
use super::error::{SnapshotError, SnapshotErrorKind};
use super::format::{HEADER_LINE_COUNT, parse_unix_nanos, unescape_key};
use crate::policy::Policy;

/// One `state` line.
pub(crate) struct StateRecord<'a> {
    /// The escaped key and the numbers, separated by spaces.
    text: &'a str,
    pub(super) context: Rc<RecordContext>,
}

/// The values of the most recent `policy` and `date` lines before a record.
pub(super) struct RecordContext {
    pub(super) policy: Policy,
    pub(super) saved_unix_nanos: i128,
}

impl<'a> StateRecord<'a> {
    fn fields(&self) -> impl Iterator<Item = &'a str> {
        // For fields this short, an array pattern is faster than a `char` pattern.
        self.text.split([' '])
    }

    /// Returns the unescaped key, or `None` if it has an invalid escape sequence.
    pub(crate) fn key(&self) -> Option<Cow<'a, str>> {
        unescape_key(self.fields().next()?)
    }

    pub(super) fn number_fields(&self) -> impl Iterator<Item = &'a str> {
        self.fields().skip(1)
    }
}

impl Snapshot {
    /// Calls `visit` with each record. `visit` returns `None` if the record's key has the wrong type, which
    /// stops the iteration with a `TypeMismatch` error that has `mismatch_message`.
    pub(crate) fn try_for_each_record<'a>(
        &'a self,
        mismatch_message: &str,
        visit: impl FnMut(StateRecord<'a>) -> Option<()>,
    ) -> Result<(), SnapshotError> {
        self.visit_records(SnapshotErrorKind::TypeMismatch, mismatch_message, visit)
    }

    /// Calls `visit` with each record, and stops at the first invalid line. Errors include the line number.
    ///
    /// The error has `error_kind` and `error_message` if `visit` returns `None`, or if a record is not preceded
    /// by a valid `policy` line and `date` line.
    pub(super) fn visit_records<'a>(
        &'a self,
        error_kind: SnapshotErrorKind,
        error_message: &str,
        mut visit: impl FnMut(StateRecord<'a>) -> Option<()>,
    ) -> Result<(), SnapshotError> {
        let mut policy = None;
        let mut saved_unix_nanos = None;
        let mut context = None;
        for (line_number, line) in (1..).zip(self.text.lines()).skip(HEADER_LINE_COUNT) {
            let add_line_number =
                |error: SnapshotError| error.with_context(format_args!("line {line_number} of the snapshot"));
            if let Some(text) = line.strip_prefix("state ") {
                let outcome = context.clone().and_then(|context| visit(StateRecord { text, context }));
                if outcome.is_none() {
                    return Err(add_line_number(SnapshotError::new(error_kind, error_message)));
                }
                continue;
            }
            match line.split_once(' ') {
                Some(("policy", text)) => policy = Some(parse_policy(text).map_err(add_line_number)?),
                // The stamp's line has further fields, so it sets no time for the records.
                Some(("date", text)) => saved_unix_nanos = parse_unix_nanos(text),
                Some(("end", _)) => {}
                _ => {
                    let message = "unknown record type: expected `policy`, `date`, `state` or `end`";
                    return Err(add_line_number(SnapshotError::new(
                        SnapshotErrorKind::InvalidRecord,
                        message,
                    )));
                }
            }
            context = policy
                .clone()
                .zip(saved_unix_nanos)
                .map(|(policy, saved_unix_nanos)| Rc::new(RecordContext { policy, saved_unix_nanos }));
        }
        Ok(())
    }
}

fn parse_policy(text: &str) -> Result<Policy, SnapshotError> {
    text.parse::<Policy>()
        .map_err(|error| SnapshotError::from_source(SnapshotErrorKind::InvalidRecord, error))
}
