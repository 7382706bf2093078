//! The limits on the size of a document.

/// The maximum length of the TOML text, in bytes.
pub(super) const MAX_DOCUMENT_LENGTH: usize = 4 << 20;

pub(super) const MAX_LIMITER_COUNT: usize = 100_000;

/// Lower than the other limits, because each keyed limit allocates all its shards before it has any keys.
pub(super) const MAX_KEYED_COUNT: usize = 1_000;

/// The maximum total over all keyed limits.
pub(super) const MAX_OVERRIDE_COUNT: usize = 100_000;

/// The maximum number of levels in a tree of limiters.
pub(super) const MAX_TREE_DEPTH: usize = 32;

/// Formats the cause of the error for a document with too many entries.
pub(super) fn format_entry_limits_exceeded() -> String {
    format!(
        "too many entries: the maximum is {MAX_LIMITER_COUNT} limiters, {MAX_KEYED_COUNT} keyed limits and \
         {MAX_OVERRIDE_COUNT} overrides"
    )
}
