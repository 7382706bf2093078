//! Loading a `Document` from TOML text or a TOML file.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::document::{Document, DocumentFields};
use super::error::{ConfigError, ConfigErrorKind};
use super::location::format_location;
use super::precheck::precheck_toml;
use super::redact::redact_message;
use super::size_limits::MAX_DOCUMENT_LENGTH;
use super::validate::ValidatedDocument;

impl Document {
    /// Parses and validates TOML.
    ///
    /// # Errors
    ///
    /// Returns an error if `text` is [too large](crate::guide::production#the-document), is empty, or is not a valid
    /// document.
    pub fn from_toml(text: &str) -> Result<Self, ConfigError> {
        check_length(text.len(), "the document")?;
        let text = text.trim_start_matches('\u{feff}');
        precheck_toml(text).map_err(|error| {
            ConfigError::from_kind(error.kind, format_location(text, error.offset), error.cause)
        })?;
        let document = toml::Deserializer::parse(text)
            .and_then(DocumentFields::deserialize)
            .map_err(|error| redact_toml_error(text, &error))?;
        ValidatedDocument::new(&document, Some(text))?;
        Ok(document)
    }

    /// Reads, parses and validates the TOML file at `path`. This function blocks.
    ///
    /// # Errors
    ///
    /// Returns an error if the file cannot be read, and in the same cases as [`from_toml`](Self::from_toml).
    pub fn read(path: impl AsRef<Path>) -> Result<Self, ConfigError> {
        let path = path.as_ref();
        let bytes = File::open(path)
            .and_then(|mut file| read_bounded(&mut file))
            .map_err(|error| ConfigError::from_io(path.display(), error))?;
        Self::from_bytes(&bytes, path.display())
    }

    /// Parses `bytes` as TOML. `location` identifies their origin in an error.
    pub(super) fn from_bytes(bytes: &[u8], location: impl fmt::Display) -> Result<Self, ConfigError> {
        check_length(bytes.len(), &location)?;
        let text = std::str::from_utf8(bytes).map_err(|error| {
            ConfigError::from_kind(
                ConfigErrorKind::Syntax,
                &location,
                format!("the text is not UTF-8: {error}"),
            )
            .with_source(error)
        })?;
        Self::from_toml(text).map_err(|error| error.with_location(location))
    }
}

/// Reads at most one byte more than [`MAX_DOCUMENT_LENGTH`], which is enough to detect an oversized file.
pub(super) fn read_bounded(file: &mut File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(MAX_DOCUMENT_LENGTH as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn check_length(length: usize, location: impl fmt::Display) -> Result<(), ConfigError> {
    if length > MAX_DOCUMENT_LENGTH {
        // Reads are bounded, so `length` is only a lower bound.
        let cause = format!("the length must be at most 4 MiB, got at least {length} bytes");
        return Err(ConfigError::from_kind(ConfigErrorKind::TooLarge, location, cause));
    }
    Ok(())
}

/// Converts `error` without the text that may be a secret key. The `Display` and `Debug` output of `error` quote the
/// input, so it is not attached as the source.
fn redact_toml_error(text: &str, error: &toml::de::Error) -> ConfigError {
    let location = format_location(text, error.span().map_or(0, |span| span.start));
    ConfigError::from_kind(ConfigErrorKind::Syntax, location, redact_message(error.message()))
}
