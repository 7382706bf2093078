//! Removal of a document's text from a deserializer's error message. Any of that text may be a misplaced secret key.

/// The errors of serde that quote the input, and then state what was expected.
const QUOTING_ERRORS: [&str; 3] = ["unknown field", "invalid type", "invalid value"];

/// Returns `message` without the names of unknown fields, the values, and the keys of overrides.
pub(super) fn redact_message(message: &str) -> String {
    let message = strip_override_path(message);
    let quoting_error = QUOTING_ERRORS.into_iter().filter_map(|name| Some((message.find(name)?, name))).min();
    match quoting_error.zip(message.rsplit_once(", expected ")) {
        Some(((index, name), (_, expectation))) => {
            redact_quotations(&format!("{}{name}, expected {expectation}", &message[..index]))
        }
        None => redact_quotations(message),
    }
}

/// Removes the prefix `keyed.NAME.overrides.KEY: `, which a YAML deserializer adds.
fn strip_override_path(message: &str) -> &str {
    let Some((_, key_and_cause)) =
        message.split_once(".overrides.").filter(|_| message.starts_with("keyed."))
    else {
        return message;
    };
    // The key may itself contain the separator, so the cause is identified by its first words.
    let cause_index = QUOTING_ERRORS
        .into_iter()
        .chain(["cannot parse"])
        .filter_map(|name| key_and_cause.find(name))
        .min()
        .or_else(|| key_and_cause.rfind(": ").map(|index| index + 2));
    cause_index.map_or("invalid override", |index| &key_and_cause[index..])
}

/// Replaces the contents of each string that is quoted as `Debug` quotes it.
fn redact_quotations(message: &str) -> String {
    let mut redacted = String::new();
    let mut characters = message.chars();
    while let Some(character) = characters.next() {
        redacted.push(character);
        // The TOML parser names an expected quotation mark between backticks.
        if character != '"' || redacted.ends_with("`\"") {
            continue;
        }
        while let Some(quoted_character) = characters.next().filter(|&character| character != '"') {
            if quoted_character == '\\' {
                characters.next();
            }
        }
        redacted.push_str("...\"");
    }
    redacted
}
