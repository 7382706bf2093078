//! The response headers that report a client's remaining quota.

use std::cmp::Reverse;
use std::time::Duration;

use http::response::Parts;
use http::{HeaderMap, HeaderName};

use super::denial_response::round_up_to_seconds;
use super::field_buffer::{FieldBuffer, MAX_FIELD_INTEGER};
use crate::limiter::QuotaStatus;

const LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");
const IETF_POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const IETF_STATUS: HeaderName = HeaderName::from_static("ratelimit");

/// A version of draft-ietf-httpapi-ratelimit-headers. The syntax differs between versions, so select the one that your
/// clients parse.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IetfDraft {
    /// `RateLimit: "20-in-5s";r=7;t=2`
    V10,
    /// The same syntax as [`V10`](Self::V10).
    V11,
    /// `RateLimit: "20-in-5s";a=7;w=2`
    V12,
}

/// The formats of quota headers that a layer sends.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct QuotaHeaderFormats {
    pub(super) has_x_ratelimit: bool,
    pub(super) ietf_draft: Option<IetfDraft>,
}

impl QuotaHeaderFormats {
    /// Whether at least one format is enabled.
    #[inline]
    pub(super) fn is_enabled(self) -> bool {
        self.has_x_ratelimit || self.ietf_draft.is_some()
    }

    /// Reports `quota` in each enabled format. `retry_after` is the retry delay if `response` is a denial.
    pub(super) fn write_headers(
        self,
        response: &mut Parts,
        quota: QuotaStatus,
        retry_after: Option<Duration>,
    ) {
        if self.has_x_ratelimit {
            write_x_ratelimit_headers(response, quota);
        }
        if let Some(draft) = self.ietf_draft {
            append_ietf_headers(&mut response.headers, draft, quota, retry_after);
        }
    }
}

/// A response extension with the request's cost under the limit that the `X-RateLimit-*` headers report. An outer layer
/// uses it to convert their tokens to requests. If it is absent, the cost is 1.
#[derive(Clone, Copy)]
struct ReportedCost(u64);

/// A sort key that is lowest for the most restrictive limit: the fewest requests, and then the latest reset.
#[derive(PartialEq, PartialOrd)]
struct Headroom {
    request_count: u64,
    reset_seconds: Reverse<u64>,
}

impl Headroom {
    fn new(request_count: u64, reset_seconds: Option<u64>) -> Self {
        Self { request_count, reset_seconds: Reverse(reset_seconds.unwrap_or(u64::MAX)) }
    }
}

/// Writes the `X-RateLimit-*` headers. They can describe only one limit, so existing values from an inner layer or an
/// upstream server are retained unless `quota` is more restrictive.
fn write_x_ratelimit_headers(response: &mut Parts, quota: QuotaStatus) {
    let Parts { headers, extensions, .. } = response;
    let reported_cost = extensions.get().map_or(1, |&ReportedCost(cost)| cost);
    let reset_seconds = quota.reset_delay.map(round_up_to_seconds);
    let parse_header = |name| headers.get(name)?.to_str().ok()?.parse::<u64>().ok();
    if let Some(reported_tokens) = parse_header(REMAINING) {
        let reported_headroom = Headroom::new(reported_tokens / reported_cost, parse_header(RESET));
        if reported_headroom <= Headroom::new(quota.remaining / quota.cost, reset_seconds) {
            return;
        }
    }
    if quota.cost != reported_cost {
        extensions.insert(ReportedCost(quota.cost));
    }
    headers.insert(LIMIT, quota.limit.into());
    headers.insert(REMAINING, quota.remaining.into());
    match reset_seconds {
        Some(seconds) => headers.insert(RESET, seconds.into()),
        None => headers.remove(RESET),
    };
}

/// Appends an item to `RateLimit-Policy` and to `RateLimit`. Both are lists, with one item from each layer.
fn append_ietf_headers(
    headers: &mut HeaderMap,
    draft: IetfDraft,
    quota: QuotaStatus,
    retry_after: Option<Duration>,
) {
    let IetfPolicy { tokens, window_seconds } = IetfPolicy::from_quota(quota);
    let mut item = FieldBuffer::new();
    item.push_text(b"\"");
    let token_digits = item.push_integer(tokens);
    let mut window_digits = None;
    if let Some(seconds) = window_seconds {
        item.push_text(b"-in-");
        window_digits = Some(item.push_integer(seconds));
        item.push_text(b"s");
    }
    item.push_text(b"\"");
    let name_len = item.len();

    item.push_text(b";q=");
    item.push_copy(token_digits);
    if let Some(window_digits) = window_digits {
        item.push_text(b";w=");
        item.push_copy(window_digits);
    }
    headers.append(IETF_POLICY, item.to_header_value());

    item.truncate(name_len);
    item.push_text(if draft == IetfDraft::V12 { b";a=" } else { b";r=" });
    item.push_integer(quota.remaining);
    // The draft specifies that the window of a denial ends no later than its `Retry-After`.
    if let Some(reset_delay) = retry_after.or(quota.reset_delay).filter(|delay| !delay.is_zero()) {
        item.push_text(if draft == IetfDraft::V12 { b";w=" } else { b";t=" });
        item.push_integer(round_up_to_seconds(reset_delay));
    }
    headers.append(IETF_STATUS, item.to_header_value());
}

/// A limit in the form of `RateLimit-Policy`: a number of tokens per window.
struct IetfPolicy {
    tokens: u64,
    /// `None` if the limit accrues no tokens.
    window_seconds: Option<u64>,
}

impl IetfPolicy {
    /// The window is the time in which the burst accrues, rounded up to whole seconds, and `tokens` is what accrues in
    /// that window. This preserves the rate, and `tokens` is never less than the balance.
    fn from_quota(QuotaStatus { limit, rate, .. }: QuotaStatus) -> Self {
        let Some(rate) = rate.filter(|rate| rate.amount() > 0) else {
            return Self { tokens: limit, window_seconds: None };
        };
        let refill_nanos =
            rate.period().as_nanos().saturating_mul(limit.into()).div_ceil(rate.amount().into());
        let window_seconds = refill_nanos.div_ceil(1_000_000_000).clamp(1, MAX_FIELD_INTEGER.into()) as u64;
        let accrued_tokens = rate.tokens_accrued_in(Duration::from_secs(window_seconds));
        Self { tokens: accrued_tokens.max(limit), window_seconds: Some(window_seconds) }
    }
}
