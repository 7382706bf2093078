//! [`Advice`], the rate-limit information in a response.

use std::cmp::Reverse;
use std::time::Duration;

use http::{HeaderMap, HeaderName, StatusCode};

use super::dialects::{CountSyntax, Dialect, Unit, find_dialects};
use super::header_parser::{
    Field, HeaderParser, SignedDelay, parse_count, parse_fields, parse_millis, parse_unused_count, split_list,
};

const IETF_HEADER: &str = "ratelimit";

/// How long a remaining quota applies if the response has no reset time. Most such limits are per minute.
pub(super) const DEFAULT_RESET_DELAY: Duration = Duration::from_secs(60);

/// The rate-limit information in one response. A [`Follower`](super::Follower) applies it to limiters.
///
/// ```
/// use std::time::Duration;
/// use axum::http::{HeaderMap, StatusCode};
/// use tokio_shaper::http::Advice;
///
/// let mut headers = HeaderMap::new();
/// headers.insert("retry-after", "0.5".parse().unwrap());
/// assert_eq!(Advice::read(StatusCode::TOO_MANY_REQUESTS, &headers).wait, Some(Duration::from_millis(500)));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "RateLimitInfo")]
pub struct Advice {
    /// Whether a rate limit denied the request. If the response gives no delay, a follower backs off exponentially.
    pub is_refusal: bool,
    /// The delay that the server requests before the next request. It takes precedence over any reset time.
    pub wait: Option<Duration>,
    /// The remaining quota of the limit on requests.
    pub requests: Option<Remainder>,
    /// The remaining quota of the limit on tokens, such as those of a language model.
    pub tokens: Option<Remainder>,
}

/// The remaining quota of one of a server's limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remainder {
    /// The number of requests or tokens that remain.
    pub left: u64,
    /// The delay until the quota is replenished. [Without one](crate::guide::apis#how-a-response-is-applied), `left`
    /// applies for a limited time.
    pub reset: Option<Duration>,
}

impl Advice {
    /// Parses the headers that the [guide](crate::guide::apis#supported-headers) lists. A value that is absent,
    /// malformed or expired is `None`. Each delay is relative to the time of this call.
    pub fn read(status: StatusCode, headers: &HeaderMap) -> Self {
        let parser = HeaderParser::new(headers);
        // With any other status, `Retry-After` refers to the availability of one resource, and not to a limit.
        let is_error = status.is_client_error() || status.is_server_error();
        let wait = if is_error { parse_retry_delay(&parser) } else { None };
        let mut advice =
            Self { is_refusal: status == StatusCode::TOO_MANY_REQUESTS, wait, ..Self::default() };
        for dialect in find_dialects(headers) {
            advice.merge_remainders(dialect.unit, parse_remainders(&parser, dialect, advice.is_refusal));
        }
        if headers.contains_key(const { HeaderName::from_static(IETF_HEADER) }) {
            advice.merge_remainders(Unit::Requests, parse_ietf_remainders(&parser));
        }
        advice
    }

    /// Retains the lowest remaining quota of `unit`, and among equal ones the latest reset.
    fn merge_remainders(&mut self, unit: Unit, remainders: Vec<Remainder>) {
        let lowest = match unit {
            Unit::Requests => &mut self.requests,
            Unit::Tokens => &mut self.tokens,
        };
        *lowest = remainders
            .into_iter()
            .chain(*lowest)
            .min_by_key(|remainder| (remainder.left, Reverse(remainder.reset)));
    }
}

/// Returns the longest retry delay. The headers in milliseconds take precedence over `Retry-After`.
fn parse_retry_delay(parser: &HeaderParser<'_>) -> Option<Duration> {
    let millis_values = parser.iter_values("retry-after-ms").chain(parser.iter_values("x-ms-retry-after-ms"));
    let precise_delay = millis_values.filter_map(parse_millis).max().map(|delay| parser.subtract_age(delay));
    let delay = precise_delay.or_else(|| parser.parse_delays("retry-after").into_iter().flatten().max())?;
    Some(delay.to_duration().unwrap_or_default())
}

/// Returns `None` if the window that the count describes has ended.
fn build_remainder(parser: &HeaderParser<'_>, left: u64, reset: Option<SignedDelay>) -> Option<Remainder> {
    let unexpired_delay = reset.unwrap_or_else(|| parser.subtract_age(DEFAULT_RESET_DELAY)).to_duration()?;
    Some(Remainder { left, reset: reset.and(Some(unexpired_delay)) })
}

/// Parses the headers of `dialect`, each of which may be a list with one member per limit.
///
/// A denial that has one reset time and no remaining count implies a remaining quota of zero.
fn parse_remainders(parser: &HeaderParser<'_>, dialect: &Dialect, is_denial: bool) -> Vec<Remainder> {
    let reset_delays = dialect
        .reset_headers
        .iter()
        .map(|name| parser.parse_delays(name))
        .find(|delays| delays.iter().any(Option::is_some))
        .unwrap_or_default();
    let members = Vec::from_iter(parser.iter_values(dialect.count_header).flat_map(split_list));
    if let ([], [reset], true) = (&members[..], &reset_delays[..], is_denial) {
        return Vec::from_iter(build_remainder(parser, 0, *reset));
    }
    let padded_reset_delays = reset_delays.into_iter().chain(std::iter::repeat(None));
    members
        .into_iter()
        .zip(padded_reset_delays)
        .filter_map(|(member, reset)| parse_remainder(parser, dialect, member, reset))
        .collect()
}

/// Parses one list member of a count header, such as `76`, `76;w=21600` or `api-usage=18/15000`.
fn parse_remainder(
    parser: &HeaderParser<'_>,
    dialect: &Dialect,
    member: &str,
    reset: Option<SignedDelay>,
) -> Option<Remainder> {
    let fields = parse_fields(member);
    let (count, parameters) = fields.split_first()?;
    let count_text = if count.value.is_empty() { count.key } else { count.value };
    let left = match dialect.count_syntax {
        CountSyntax::Remaining => parse_count(count_text)?,
        CountSyntax::UsedOfLimit => parse_unused_count(count_text)?,
    };
    let reset = reset
        .or_else(|| parser.parse_delay(parameters.iter().find(|field| field.key == "w")?.value))
        .or_else(|| dialect.short_window.map(|window| parser.subtract_age(window)));
    build_remainder(parser, left, reset)
}

/// Parses the IETF `RateLimit` header. It has one list member per policy in drafts 8 to 12, and one per number in
/// draft 7.
fn parse_ietf_remainders(parser: &HeaderParser<'_>) -> Vec<Remainder> {
    let members = Vec::from_iter(parser.iter_values(IETF_HEADER).flat_map(split_list).map(parse_fields));
    let is_draft_7 = members.iter().all(|fields| fields.len() == 1);
    if is_draft_7 {
        return Vec::from_iter(parse_ietf_remainder(parser, &members.concat()));
    }
    members
        .iter()
        .filter(|fields| !has_non_request_unit(parser, fields.first()))
        .filter_map(|fields| parse_ietf_remainder(parser, fields))
        .collect()
}

/// Parses the fields of one policy, under the keys of any draft.
fn parse_ietf_remainder(parser: &HeaderParser<'_>, fields: &[Field<'_>]) -> Option<Remainder> {
    let find_value =
        |keys: [&str; 3]| fields.iter().find(|field| keys.contains(&field.key)).map(|field| field.value);
    let reset = find_value(["t", "w", "reset"]).and_then(|value| parser.parse_delay(value));
    let left = find_value(["r", "a", "remaining"]).and_then(parse_count)?;
    build_remainder(parser, left, reset)
}

/// Whether `RateLimit-Policy` gives the policy `policy_name` a quota unit other than requests.
fn has_non_request_unit(parser: &HeaderParser<'_>, policy_name: Option<&Field<'_>>) -> bool {
    let policies = parser.iter_values("ratelimit-policy").flat_map(split_list).map(parse_fields);
    policies
        .filter(|fields| fields.first() == policy_name)
        .flatten()
        .any(|field| field.key == "qu" && !field.value.starts_with("request"))
}
