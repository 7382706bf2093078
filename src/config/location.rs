//! Locations in TOML text, for error messages.

use toml::de::DeTable;

/// Formats the one-based line and column of the byte `offset` in `text`.
pub(super) fn format_location(text: &str, offset: usize) -> String {
    let preceding_text = &text[..offset];
    let line_number = preceding_text.matches('\n').count() + 1;
    let column_number = preceding_text.rsplit('\n').next().map_or(0, |line| line.chars().count()) + 1;
    format!("line {line_number}, column {column_number}")
}

/// Formats the location of the override for `key` in the keyed limit `name`. It parses all of `text` again.
pub(super) fn locate_override(text: &str, name: &str, key: &str) -> Option<String> {
    let root = DeTable::parse(text).ok()?;
    let overrides = ["keyed", name, "overrides"]
        .into_iter()
        .try_fold(root.get_ref(), |table, field| table.get(field)?.get_ref().as_table())?;
    let (spanned_key, _) = overrides.get_key_value(key)?;
    Some(format_location(text, spanned_key.span().start))
}
