//! Builds a structured field (RFC 9651) on the stack. `format!` would cost ten times as much as a rate-limit decision.

use std::ops::Range;

use http::HeaderValue;

/// The maximum integer in a structured field.
pub(super) const MAX_FIELD_INTEGER: u64 = 999_999_999_999_999;

/// Enough for four integers of 15 digits, and 20 bytes of other text.
const CAPACITY: usize = 80;

/// Its methods panic if the text would exceed [`CAPACITY`].
pub(super) struct FieldBuffer {
    bytes: [u8; CAPACITY],
    len: usize,
}

impl FieldBuffer {
    pub(super) fn new() -> Self {
        Self { bytes: [0; CAPACITY], len: 0 }
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Appends `text`, which must be visible ASCII.
    #[inline]
    pub(super) fn push_text(&mut self, text: &[u8]) {
        self.bytes[self.len..][..text.len()].copy_from_slice(text);
        self.len += text.len();
    }

    /// Appends `min(integer, MAX_FIELD_INTEGER)` in decimal, and returns the range of its digits.
    pub(super) fn push_integer(&mut self, integer: u64) -> Range<usize> {
        let mut remaining_digits = integer.min(MAX_FIELD_INTEGER);
        let digit_count = remaining_digits.checked_ilog10().unwrap_or(0) as usize + 1;
        for digit in self.bytes[self.len..][..digit_count].iter_mut().rev() {
            *digit = b'0' + (remaining_digits % 10) as u8;
            remaining_digits /= 10;
        }
        self.len += digit_count;
        self.len - digit_count..self.len
    }

    /// Appends a copy of the text in `range`.
    pub(super) fn push_copy(&mut self, range: Range<usize>) {
        self.bytes.copy_within(range.clone(), self.len);
        self.len += range.len();
    }

    pub(super) fn to_header_value(&self) -> HeaderValue {
        HeaderValue::from_bytes(&self.bytes[..self.len]).expect("a field contains only visible ASCII")
    }
}
