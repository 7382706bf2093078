//! The error for a request whose key cannot be extracted.

use std::sync::Once;

use bytes::Bytes;
use http::{Response, StatusCode};

use crate::http::text_response::build_text_response;

const NO_PEER_ADDRESS_MESSAGE: &str = "tokio-shaper cannot limit by client address, because the request has no peer \
    address. With axum, serve `app.into_make_service_with_connect_info::<SocketAddr>()` and turn on this crate's \
    `axum` feature. Otherwise, put the peer's `SocketAddr` into the request's extensions in an earlier layer. \
    Behind a proxy on a Unix socket, use `KeyBy::address_behind_unix_socket`.";

const NO_EXTENSION_MESSAGE: &str = "tokio-shaper cannot find the client, because the request lacks the extension that \
    `KeyBy::extension` names. The layer that inserts it must run first: with axum's `Router`, add that layer last.";

const CONFLICTING_VALUES_MESSAGE: &str =
    "The header that identifies the client is repeated with different values.\n";

/// Why a request has no key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::http) enum KeyError {
    /// The server did not supply the peer address.
    NoPeerAddress,
    /// The server did not supply the extension that the key requires.
    NoExtension,
    /// The client repeated the key's header with different values.
    ConflictingValues,
}

impl KeyError {
    /// Returns [`Self::NoPeerAddress`], and logs it once per process.
    #[cold]
    pub(super) fn report_no_peer_address() -> Self {
        static LOGGED: Once = Once::new();
        LOGGED.call_once(|| tracing::error!("{NO_PEER_ADDRESS_MESSAGE}"));
        Self::NoPeerAddress
    }

    /// Returns [`Self::NoExtension`], and logs it once per process.
    #[cold]
    pub(super) fn report_no_extension() -> Self {
        static LOGGED: Once = Once::new();
        LOGGED.call_once(|| tracing::error!("{NO_EXTENSION_MESSAGE}"));
        Self::NoExtension
    }

    /// Builds a response whose body explains the error.
    pub(in crate::http) fn into_response(self) -> Response<Bytes> {
        match self {
            Self::NoPeerAddress => {
                build_text_response(StatusCode::INTERNAL_SERVER_ERROR, NO_PEER_ADDRESS_MESSAGE)
            }
            Self::NoExtension => build_text_response(StatusCode::INTERNAL_SERVER_ERROR, NO_EXTENSION_MESSAGE),
            Self::ConflictingValues => {
                build_text_response(StatusCode::BAD_REQUEST, CONFLICTING_VALUES_MESSAGE)
            }
        }
    }
}
