//! Parsing and validation of a snapshot's text.

use std::fmt;
use std::str::FromStr;

use super::definition::Snapshot;
use super::error::{SnapshotError, SnapshotErrorKind};
use super::format::{MAGIC, SnapshotKind, VERSION, check_length, format_checksum_line, parse_unix_nanos};
use super::stamp::Stamp;
use crate::time::{START, WallClockOffset};

/// The number of leading bytes that [`check_header`] needs.
pub(super) const HEADER_PROBE_LENGTH: usize = 256;

impl FromStr for Snapshot {
    type Err = SnapshotError;

    fn from_str(text: &str) -> Result<Self, SnapshotError> {
        check_header(text)?;
        check_length(text.len() as u64)?;
        Self::from_text(text.to_owned())
    }
}

impl Snapshot {
    /// Validates `text`, which must have passed [`check_header`], and keeps it without making a copy.
    pub(super) fn from_text(mut text: String) -> Result<Self, SnapshotError> {
        normalize_text(&mut text);
        let mut lines = text.lines().skip(1);
        let kind = lines
            .next()
            .and_then(|line| SnapshotKind::from_name(line.strip_prefix("of ")?))
            .ok_or_else(|| corrupt_error("expected `of Limiter` or `of Keyed` on line 2"))?;
        let origin_unix_nanos = lines
            .next()
            .and_then(|line| parse_unix_nanos(line.strip_prefix("origin ")?))
            .ok_or_else(|| corrupt_error("expected `origin` and a Unix time on line 3"))?;
        verify_checksum(text.trim_end())?;
        let date_texts = lines.filter_map(|line| line.strip_prefix("date "));
        let stamp = date_texts.clone().next().and_then(Stamp::parse);
        let latest_unix_nanos = date_texts.filter_map(parse_unix_nanos).fold(origin_unix_nanos, i128::max);
        let stamp = stamp.unwrap_or(Stamp::from_unix_nanos(latest_unix_nanos));
        let snapshot = Self { text, kind, origin_unix_nanos, latest_unix_nanos, stamp };

        // Validate every record now, so that a later restore cannot fail after it has changed some state.
        let mut record_count = 0_usize;
        snapshot.restore_records(WallClockOffset(0), START, |_| record_count += 1)?;
        if kind == SnapshotKind::Limiter && record_count != 1 {
            return Err(corrupt_error(format_args!(
                "expected 1 `state` record for a Limiter, found {record_count}"
            )));
        }
        Ok(snapshot)
    }
}

#[cfg(feature = "serde")]
crate::policy::parse::impl_serde_as_text!(Snapshot);

pub(super) fn corrupt_error(cause: impl fmt::Display) -> SnapshotError {
    let message = format!("snapshot is truncated or corrupt, or was changed after it was saved: {cause}");
    SnapshotError::new(SnapshotErrorKind::Corrupt, message)
}

fn trim_start(text: &str) -> &str {
    text.trim_start_matches('\u{feff}').trim_start()
}

/// Removes the byte-order mark, the surrounding whitespace and all carriage returns, and ends the last line.
fn normalize_text(text: &mut String) {
    text.truncate(text.trim_end().len());
    text.replace_range(..text.len() - trim_start(text).len(), "");
    if text.contains('\r') {
        text.retain(|character| character != '\r');
    }
    // `push` alone would double the capacity of a full string.
    text.reserve_exact(1);
    text.push('\n');
}

/// Returns `true` if the letters of [`MAGIC`] are near the start of `text`, as they are in a snapshot whose
/// whitespace, case or encoding was changed.
fn resembles_snapshot(text: &str) -> bool {
    let extract_letters = |text: &str| -> String {
        let letters = text.chars().take(HEADER_PROBE_LENGTH).filter(char::is_ascii_alphabetic);
        letters.map(|letter| letter.to_ascii_lowercase()).collect()
    };
    extract_letters(text).contains(&extract_letters(MAGIC))
}

/// Checks that the first line of `text` is [`MAGIC`] followed by [`VERSION`].
pub(super) fn check_header(text: &str) -> Result<(), SnapshotError> {
    let text = trim_start(text).trim_end();
    match text.lines().next().and_then(|line| line.strip_prefix(MAGIC)?.parse::<u64>().ok()) {
        Some(VERSION) => Ok(()),
        Some(version @ 1..) => {
            let message = format!(
                "snapshot has version {version}, which is newer than the supported version {VERSION}"
            );
            Err(SnapshotError::new(SnapshotErrorKind::UnsupportedVersion, message))
        }
        None if MAGIC.starts_with(text) => Err(corrupt_error("the first line is incomplete")),
        _ if resembles_snapshot(text) => {
            Err(corrupt_error(format_args!("expected exactly `{MAGIC}{VERSION}` on line 1, in UTF-8")))
        }
        _ => {
            let message = format!("not a snapshot: expected `{MAGIC}{VERSION}` on line 1");
            Err(SnapshotError::new(SnapshotErrorKind::NotASnapshot, message))
        }
    }
}

/// Checks that the last line of `text` holds the checksum of the preceding lines.
fn verify_checksum(text: &str) -> Result<(), SnapshotError> {
    let (body, actual_line) = text.split_at(text.rfind('\n').map_or(0, |index| index + 1));
    let expected_line = format_checksum_line(body);
    if actual_line == expected_line {
        return Ok(());
    }
    // The last line of a truncated snapshot may contain a key, so only a well-formed checksum is quoted.
    match (extract_checksum(&expected_line), extract_checksum(actual_line)) {
        (Some(expected), Some(actual)) => {
            Err(corrupt_error(format_args!("expected checksum {expected}, found {actual}")))
        }
        _ => Err(corrupt_error("expected `end` and a checksum on the last line")),
    }
}

fn extract_checksum(line: &str) -> Option<&str> {
    line.strip_prefix("end ")
        .filter(|digits| digits.len() == 16 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()))
}
