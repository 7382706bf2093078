//! The elements of the snapshot format that the reader and the writer share.

use std::borrow::Cow;
use std::fmt::{self, Write};

use super::error::{SnapshotError, SnapshotErrorKind};

/// The first line is this prefix followed by the format version.
pub(super) const MAGIC: &str = "tokio-shaper snapshot ";
pub(super) const VERSION: u64 = 1;

/// The header consists of the version line, the `of` line and the `origin` line.
pub(super) const HEADER_LINE_COUNT: usize = 3;

/// The maximum length of a snapshot, in bytes.
pub(super) const MAX_LENGTH: u64 = 2 << 30;

/// The maximum count of numbers in a `state` line. The longest window has two for each of 1,024 entries.
pub(super) const MAX_RECORD_NUMBER_COUNT: usize = 4_096;

const FNV_OFFSET_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x100_0000_01b3;

/// The type whose state a snapshot holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SnapshotKind {
    Limiter,
    Keyed,
}

impl SnapshotKind {
    pub(super) fn from_name(name: &str) -> Option<Self> {
        [Self::Limiter, Self::Keyed].into_iter().find(|kind| kind.as_str() == name)
    }

    /// Returns the name in the `of` line.
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Limiter => "Limiter",
            Self::Keyed => "Keyed",
        }
    }
}

/// Fails if `length`, in bytes, exceeds [`MAX_LENGTH`].
pub(super) fn check_length(length: u64) -> Result<(), SnapshotError> {
    if length > MAX_LENGTH {
        let message = format!("a snapshot must be at most 2 GiB, got {length} bytes");
        return Err(SnapshotError::new(SnapshotErrorKind::TooLarge, message));
    }
    Ok(())
}

/// Formats the last line, which holds the FNV-1a hash of `body`.
///
/// The hash excludes carriage returns, because Git and editors may insert them.
pub(super) fn format_checksum_line(body: &str) -> String {
    let hash = body
        .bytes()
        .filter(|&byte| byte != b'\r')
        .fold(FNV_OFFSET_BASIS, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME));
    format!("end {hash:016x}")
}

/// Parses a Unix time in nanoseconds. Its magnitude must be below 2^70, so that arithmetic on it cannot overflow.
pub(super) fn parse_unix_nanos(text: &str) -> Option<i128> {
    text.parse::<i128>().ok().filter(|unix_nanos| unix_nanos.unsigned_abs() < 1 << 70)
}

/// Appends a key to a string as one field, by percent-encoding spaces, ASCII control characters and `%`.
pub(super) struct KeyEscaper<'a>(pub(super) &'a mut String);

impl Write for KeyEscaper<'_> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|character| match character {
            '\0'..=' ' | '%' | '\x7f' => write!(self.0, "%{:02X}", character as u8),
            _ => self.0.write_char(character),
        })
    }
}

/// Reverses [`KeyEscaper`]. Returns `None` for an invalid escape sequence.
pub(super) fn unescape_key(field: &str) -> Option<Cow<'_, str>> {
    let mut segments = field.split(['%']);
    let mut key = Cow::Borrowed(segments.next()?);
    for segment in segments {
        let (hex_digits, literal) = segment.split_at_checked(2)?;
        key.to_mut().push(u8::from_str_radix(hex_digits, 16).ok()?.into());
        key.to_mut().push_str(literal);
    }
    Some(key)
}
