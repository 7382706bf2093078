//! The table of the headers with which servers report their limits.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use http::HeaderMap;

use self::Unit::{Requests, Tokens};

/// What a limit counts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unit {
    Requests,
    Tokens,
}

/// How a header states the remaining quota.
#[derive(Clone, Copy)]
pub(super) enum CountSyntax {
    /// `8`
    Remaining,
    /// `32/40`
    UsedOfLimit,
}

/// The headers that report one limit.
pub(super) struct Dialect {
    pub(super) unit: Unit,
    pub(super) count_header: &'static str,
    pub(super) count_syntax: CountSyntax,
    /// The headers for the reset time, in order of preference.
    pub(super) reset_headers: &'static [&'static str],
    /// The reset delay of a response that states none. It is set only for a window that is shorter than a minute: a
    /// longer one may end long before its length has elapsed.
    pub(super) short_window: Option<Duration>,
}

impl Dialect {
    const fn new(unit: Unit, count_header: &'static str, reset_headers: &'static [&'static str]) -> Self {
        Self { unit, count_header, count_syntax: CountSyntax::Remaining, reset_headers, short_window: None }
    }

    const fn with_window_seconds(self, seconds: u64) -> Self {
        Self { short_window: Some(Duration::from_secs(seconds)), ..self }
    }

    const fn with_syntax(self, count_syntax: CountSyntax) -> Self {
        Self { count_syntax, ..self }
    }
}

const DIALECTS: &[Dialect] = &[
    // GitHub, Discord, Reddit, Laravel, Datadog, Jira and many more.
    Dialect::new(Requests, "x-ratelimit-remaining", &["x-ratelimit-reset-after", "x-ratelimit-reset"]),
    Dialect::new(Requests, "x-rate-limit-remaining", &["x-rate-limit-reset"]),
    // GitLab, Docker Hub, and IETF drafts up to 6.
    Dialect::new(Requests, "ratelimit-remaining", &["ratelimit-reset"]),
    // OpenAI and Azure.
    Dialect::new(Requests, "x-ratelimit-remaining-requests", &["x-ratelimit-reset-requests"]),
    Dialect::new(Tokens, "x-ratelimit-remaining-tokens", &["x-ratelimit-reset-tokens"]),
    Dialect::new(Requests, "x-rate-limit-remaining-requests", &["x-rate-limit-reset-requests"]),
    Dialect::new(Tokens, "x-rate-limit-remaining-tokens", &["x-rate-limit-reset-tokens"]),
    // Azure Resource Graph.
    Dialect::new(Requests, "x-ms-user-quota-remaining", &["x-ms-user-quota-resets-after"]),
    // Anthropic.
    Dialect::new(Requests, "anthropic-ratelimit-requests-remaining", &["anthropic-ratelimit-requests-reset"]),
    Dialect::new(Tokens, "anthropic-ratelimit-tokens-remaining", &["anthropic-ratelimit-tokens-reset"]),
    // Cerebras and Mistral.
    Dialect::new(Requests, "x-ratelimit-remaining-requests-minute", &["x-ratelimit-reset-requests-minute"]),
    Dialect::new(Requests, "x-ratelimit-remaining-requests-hour", &["x-ratelimit-reset-requests-hour"]),
    Dialect::new(Requests, "x-ratelimit-remaining-requests-day", &["x-ratelimit-reset-requests-day"]),
    Dialect::new(Requests, "x-ratelimit-remaining-req-10-second", &[]).with_window_seconds(10),
    Dialect::new(Requests, "x-ratelimit-remaining-req-minute", &[]),
    Dialect::new(Tokens, "x-ratelimit-remaining-tokens-minute", &["x-ratelimit-reset-tokens-minute"]),
    Dialect::new(Tokens, "x-ratelimit-remaining-tokens-hour", &["x-ratelimit-reset-tokens-hour"]),
    Dialect::new(Tokens, "x-ratelimit-remaining-tokens-day", &["x-ratelimit-reset-tokens-day"]),
    Dialect::new(Tokens, "x-ratelimit-remaining-tokens-month", &[]),
    // Kong.
    Dialect::new(Requests, "x-ratelimit-remaining-second", &[]).with_window_seconds(1),
    Dialect::new(Requests, "x-ratelimit-remaining-minute", &[]),
    Dialect::new(Requests, "x-ratelimit-remaining-hour", &[]),
    Dialect::new(Requests, "x-ratelimit-remaining-day", &[]),
    Dialect::new(Requests, "x-ratelimit-remaining-month", &[]),
    // Linear and RapidAPI.
    Dialect::new(Requests, "x-ratelimit-requests-remaining", &["x-ratelimit-requests-reset"]),
    // Sentry.
    Dialect::new(Requests, "x-sentry-rate-limit-remaining", &["x-sentry-rate-limit-reset"]),
    // HubSpot.
    Dialect::new(Requests, "x-hubspot-ratelimit-secondly-remaining", &[]).with_window_seconds(1),
    Dialect::new(Requests, "x-hubspot-ratelimit-remaining", &[]).with_window_seconds(10),
    Dialect::new(Requests, "x-hubspot-ratelimit-daily-remaining", &[]),
    // Contentful.
    Dialect::new(Requests, "x-contentful-ratelimit-second-remaining", &["x-contentful-ratelimit-reset"]),
    Dialect::new(Requests, "x-contentful-ratelimit-hour-remaining", &["x-contentful-ratelimit-reset"]),
    // Xero.
    Dialect::new(Requests, "x-minlimit-remaining", &[]),
    Dialect::new(Requests, "x-appminlimit-remaining", &[]),
    Dialect::new(Requests, "x-daylimit-remaining", &[]),
    // Shopify.
    Dialect::new(Requests, "x-shopify-shop-api-call-limit", &[]).with_syntax(CountSyntax::UsedOfLimit),
    // Salesforce.
    Dialect::new(Requests, "sforce-limit-info", &[]).with_syntax(CountSyntax::UsedOfLimit),
];

/// A set of indices into [`DIALECTS`], with one bit for each.
type DialectMask = u64;

const _: () = assert!(DIALECTS.len() <= DialectMask::BITS as usize);

/// The dialects that use each header name.
static MASKS_BY_HEADER: LazyLock<HashMap<&str, DialectMask>> = LazyLock::new(|| {
    let mut masks = HashMap::new();
    for (index, dialect) in DIALECTS.iter().enumerate() {
        for &name in dialect.reset_headers.iter().chain([&dialect.count_header]) {
            *masks.entry(name).or_default() |= 1 << index;
        }
    }
    masks
});

/// Iterates over the dialects of which `headers` has a header. Its cost does not depend on the size of the table.
pub(super) fn find_dialects(headers: &HeaderMap) -> impl Iterator<Item = &'static Dialect> {
    let masks = headers.keys().filter_map(|name| MASKS_BY_HEADER.get(name.as_str()));
    let mut remaining_mask = masks.fold(0, |union, mask| union | mask);
    std::iter::from_fn(move || {
        let dialect = DIALECTS.get(remaining_mask.trailing_zeros() as usize)?;
        // Clear the lowest set bit.
        remaining_mask &= remaining_mask - 1;
        Some(dialect)
    })
}
