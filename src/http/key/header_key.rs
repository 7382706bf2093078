//! Derives a key from a request header, so that equivalent spellings of the header have the same key.

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};

use super::key_error::KeyError;
use crate::client_key::ClientKey;

/// The canonical spellings of the `Authorization` schemes whose case and spacing are normalized.
const SCHEME_PREFIXES: [&[u8]; 2] = [b"Bearer ", b"Basic "];

/// Returns the key of the header `name`, which is [`ClientKey::MISSING`] if the header is absent or empty.
///
/// Fails if the header is repeated with different values, because a handler might use any of them.
#[inline]
pub(super) fn extract_header_key(name: &HeaderName, headers: &HeaderMap) -> Result<ClientKey, KeyError> {
    let mut values = headers.get_all(name).into_iter();
    let Some(first_value) = values.next() else { return Ok(ClientKey::MISSING) };
    let key = compute_value_key(name, first_value);
    if values.all(|value| compute_value_key(name, value) == key) {
        Ok(key)
    } else {
        Err(KeyError::ConflictingValues)
    }
}

#[inline]
fn compute_value_key(name: &HeaderName, value: &HeaderValue) -> ClientKey {
    match value.as_bytes().trim_ascii() {
        [] => ClientKey::MISSING,
        credentials if name == AUTHORIZATION => compute_credentials_key(credentials),
        text => ClientKey::of(text),
    }
}

/// A scheme is case-insensitive, and any number of spaces may follow it (RFC 9110, section 11).
fn compute_credentials_key(credentials: &[u8]) -> ClientKey {
    let normalize = |prefix: &[u8]| {
        let (scheme, token) = credentials.split_at_checked(prefix.len())?;
        let is_canonical = scheme == prefix && token == token.trim_ascii_start();
        (!is_canonical && scheme.eq_ignore_ascii_case(prefix))
            .then(|| [prefix, token.trim_ascii_start()].concat())
    };
    ClientKey::of(SCHEME_PREFIXES.into_iter().find_map(normalize).as_deref().unwrap_or(credentials))
}
