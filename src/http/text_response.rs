//! Plain-text responses that a layer generates without calling the inner service.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};

pub(super) fn build_text_response(status: StatusCode, text: &'static str) -> Response<Bytes> {
    let mut response = Response::new(Bytes::from_static(text.as_bytes()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, const { HeaderValue::from_static("text/plain") });
    forbid_caching(response.headers_mut());
    response
}

/// Adds `Cache-Control: no-store`, unless `headers` has a `Cache-Control`.
///
/// A generated response applies to one client, and a shared cache can be configured to store any status.
pub(super) fn forbid_caching(headers: &mut HeaderMap) {
    headers.entry(CACHE_CONTROL).or_insert(const { HeaderValue::from_static("no-store") });
}
