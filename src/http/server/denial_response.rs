//! The HTTP and gRPC responses to a denied request.

use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode};

use crate::denied::{Denied, DeniedKind};
use crate::http::text_response::{build_text_response, forbid_caching};

const GRPC_RESOURCE_EXHAUSTED: i32 = 8;
const GRPC_UNAVAILABLE: i32 = 14;

/// A response extension that identifies a denial whose status is not 429 to outer layers.
#[derive(Clone)]
struct DenialMarker;

/// Converts `duration` to whole seconds. It rounds up, so that a client that waits this long does not retry early.
pub(super) fn round_up_to_seconds(duration: Duration) -> u64 {
    duration.as_secs().saturating_add((duration.subsec_nanos() > 0).into())
}

/// Whether the cause of the denial is the limiter's backend, and not the client's rate.
fn is_unavailable(denied: Denied) -> bool {
    matches!(denied.kind(), DeniedKind::Unavailable | DeniedKind::Overloaded)
}

/// Builds a trailers-only gRPC response, whose HTTP status is 200. Returns `None` unless `request` is a gRPC call.
pub(super) fn build_grpc_denial(request: &Parts, denied: Denied) -> Option<Response<Bytes>> {
    let content_type = request.headers.get(CONTENT_TYPE)?;
    if request.method != Method::POST || !content_type.as_bytes().starts_with(b"application/grpc") {
        return None;
    }
    let (code, message) = if is_unavailable(denied) {
        (GRPC_UNAVAILABLE, "the rate limit is unavailable")
    } else {
        (GRPC_RESOURCE_EXHAUSTED, "too many requests")
    };
    // A negative pushback means that the client must not retry.
    let pushback_ms = denied
        .retry_after()
        .map_or(-1, |delay| delay.as_nanos().div_ceil(1_000_000).min(i32::MAX as u128) as i32);
    let mut response = Response::new(Bytes::new());
    response.headers_mut().extend([
        (CONTENT_TYPE, content_type.clone()),
        (HeaderName::from_static("grpc-status"), code.into()),
        (HeaderName::from_static("grpc-message"), HeaderValue::from_static(message)),
        (HeaderName::from_static("grpc-retry-pushback-ms"), pushback_ms.into()),
    ]);
    forbid_caching(response.headers_mut());
    Some(response)
}

/// Builds a plain-text denial with `status`, or with 503 if the limiter's backend is unavailable.
pub(super) fn build_http_denial(status: StatusCode, denied: Denied) -> Response<Bytes> {
    let mut response = if is_unavailable(denied) {
        build_text_response(StatusCode::SERVICE_UNAVAILABLE, "The rate limit is unavailable.\n")
    } else {
        build_text_response(status, "Too many requests.\n")
    };
    add_retry_after(response.headers_mut(), denied);
    response
}

/// Adds a `Retry-After` of at least one second, unless `headers` has one or `denied` has no retry time.
pub(super) fn add_retry_after(headers: &mut HeaderMap, denied: Denied) {
    if let Some(delay) = denied.retry_after() {
        headers.entry(RETRY_AFTER).or_insert_with(|| round_up_to_seconds(delay).max(1).into());
    }
}

/// Makes [`is_denial`] true for `response`, whatever its status.
pub(super) fn mark_as_denial<B>(response: &mut Response<B>) {
    if response.status() != StatusCode::TOO_MANY_REQUESTS {
        response.extensions_mut().insert(DenialMarker);
    }
}

/// Whether `response` is a 429, or an inner layer has marked it as a denial.
pub(super) fn is_denial(response: &http::response::Parts) -> bool {
    response.status == StatusCode::TOO_MANY_REQUESTS || response.extensions.get::<DenialMarker>().is_some()
}
