//! `FromStr` and `Display` for `Policy`.

use std::fmt::{self, Write};
use std::str::FromStr;
use std::time::Duration;

use super::amount::{AmountDisplay, parse_integer_amount};
use super::calendar::{
    BILLING_DAY_HINT, CALENDAR_HINT, expand_month, parse_billing_day, parse_calendar_window,
};
use super::duration::{DurationDisplay, parse_nanos, to_duration};
use super::error::SyntaxError;
use super::fraction::Fraction;
use super::input::parse_input;
use super::rate::{ParsedRate, parse_rate};
use crate::policy::definition::{DEFAULT_SLACK, MAX_SEGMENTS, Policy, PolicyKind, WindowKind};
use crate::policy::error::ParseError;
use crate::policy::period::{BillingDay, Period};
use crate::policy::rate::{Rate, Unit};

#[derive(Clone, Copy, PartialEq)]
enum AlgorithmName {
    Unlimited,
    Blocked,
    TokenBucket,
    Bandwidth,
    LeakyBucket,
    Window(WindowKind),
    Calendar,
}

#[derive(Clone, Copy)]
enum Keyword {
    Algorithm(AlgorithmName),
    Burst,
    Initial,
    Slack,
    Segments,
    Zone,
    Day,
}

/// A segmented window with a placeholder count, which the `segments` option replaces.
const SEGMENTED_WINDOW: AlgorithmName = AlgorithmName::Window(WindowKind::Segmented(0));

/// Matching is case-insensitive, and a hyphen also matches an underscore or a space.
const KEYWORDS: [(&str, Keyword); 17] = [
    ("unlimited", Keyword::Algorithm(AlgorithmName::Unlimited)),
    ("blocked", Keyword::Algorithm(AlgorithmName::Blocked)),
    ("token-bucket", Keyword::Algorithm(AlgorithmName::TokenBucket)),
    ("bandwidth", Keyword::Algorithm(AlgorithmName::Bandwidth)),
    ("leaky-bucket", Keyword::Algorithm(AlgorithmName::LeakyBucket)),
    ("leaky", Keyword::Algorithm(AlgorithmName::LeakyBucket)),
    ("fixed-window", Keyword::Algorithm(AlgorithmName::Window(WindowKind::Fixed))),
    ("segmented-window", Keyword::Algorithm(SEGMENTED_WINDOW)),
    ("sliding-window", Keyword::Algorithm(AlgorithmName::Window(WindowKind::Sliding))),
    ("sliding-log", Keyword::Algorithm(AlgorithmName::Window(WindowKind::Log))),
    ("calendar", Keyword::Algorithm(AlgorithmName::Calendar)),
    ("zone", Keyword::Zone),
    ("day", Keyword::Day),
    ("segments", Keyword::Segments),
    ("burst", Keyword::Burst),
    ("initial", Keyword::Initial),
    ("slack", Keyword::Slack),
];

const OPTIONS_HINT: &str = "a rate, then any of burst=50, initial=0, slack=10ms, and one of leaky-bucket, \
    fixed-window, sliding-window, sliding-log, calendar and segmented-window,segments=6";

const DEFAULT_ZONE: &str = "UTC";

/// The parser for the rate within a policy. `Policy::from_bwlimit` supplies its own.
type RateParser = fn(&str) -> Result<ParsedRate, SyntaxError>;

/// The fields of a policy's text, which may appear in any order.
#[derive(Default)]
struct PolicyFields<'a> {
    rate: Option<&'a str>,
    algorithm: Option<AlgorithmName>,
    burst: Option<u64>,
    initial: Option<u64>,
    slack: Option<Duration>,
    segments: Option<u64>,
    zone: Option<&'a str>,
    billing_day: Option<BillingDay>,
}

struct KeywordMatch<'a> {
    text_before: &'a str,
    keyword: Keyword,
    text_after: &'a str,
}

/// Finds the first keyword in `text` that is not adjacent to a letter, and is not a unit of time.
fn find_keyword(text: &str) -> Option<KeywordMatch<'_>> {
    // Normalization preserves byte offsets, so an index into `text` is valid in `normalized_text`.
    let normalized_text = text.to_ascii_lowercase().replace(['_', ' '], "-");
    text.char_indices().find_map(|(index, _)| {
        let &(name, keyword) =
            KEYWORDS.iter().find(|(name, _)| normalized_text[index..].starts_with(name))?;
        let text_before = &text[..index];
        let text_after = &text[index + name.len()..];
        if text_before.ends_with(char::is_alphabetic) || text_after.starts_with(char::is_alphabetic) {
            return None;
        }
        if matches!(keyword, Keyword::Day) && is_day_unit(text_before, text_after) {
            return None;
        }
        Some(KeywordMatch { text_before, keyword, text_after })
    })
}

/// Returns `true` if the word `day` between `text_before` and `text_after` is the unit of time, as in `5/day`, and
/// `false` if it is the option, as in `5/month day 17`.
fn is_day_unit(text_before: &str, text_after: &str) -> bool {
    let text_before = text_before.trim_end().to_ascii_lowercase();
    let is_unit_expected = text_before.ends_with("per")
        || text_before.ends_with(|character| matches!(character, '/' | '=' | '.' | '0'..='9'));
    is_unit_expected && !text_after.trim_start().starts_with('=')
}

/// Returns `true` if a colon after `text` belongs to the policy, as in `1MB/s,burst: 50` and `leaky-bucket: 1MB/s`.
pub(super) fn ends_with_label(text: &str) -> bool {
    let mut remainder = text;
    while let Some(KeywordMatch { text_before, keyword, text_after }) = find_keyword(remainder) {
        if text_after.trim().is_empty() {
            return match keyword {
                Keyword::Algorithm(AlgorithmName::Unlimited | AlgorithmName::Blocked) => false,
                Keyword::Algorithm(_) => remainder == text && text_before.is_empty(),
                _ => true,
            };
        }
        remainder = text_after;
    }
    false
}

/// Stores `value` in `field`, or fails if `field` is already set.
fn set_once<T>(field: &mut Option<T>, field_name: &str, value: T) -> Result<(), SyntaxError> {
    if field.is_some() {
        return Err(SyntaxError::conflict(
            format!("{field_name} is given twice"),
            "it once, as in 500/s,burst=50",
        ));
    }
    *field = Some(value);
    Ok(())
}

impl<'a> PolicyFields<'a> {
    fn parse(text: &'a str) -> Result<Self, SyntaxError> {
        let mut fields = Self::default();
        for mut remainder in text.split([',', ';']) {
            // The value of a keyword extends to the next keyword or separator.
            let mut current_keyword = None;
            while let Some(next_match) = find_keyword(remainder) {
                fields.set_field(current_keyword, next_match.text_before)?;
                current_keyword = Some(next_match.keyword);
                remainder = next_match.text_after;
            }
            fields.set_field(current_keyword, remainder)?;
        }
        Ok(fields)
    }

    /// Stores the `value` that follows `keyword`. A value that belongs to no option is the rate.
    fn set_field(&mut self, keyword: Option<Keyword>, value: &'a str) -> Result<(), SyntaxError> {
        let value = value.trim();
        let value = value.strip_prefix(['=', ':']).unwrap_or(value).trim();
        if let Some((text_before, _)) = value.split_once('=') {
            let option_name = text_before.split_whitespace().last().unwrap_or_default();
            return Err(SyntaxError::malformed(format!("{option_name:?} is not an option"), OPTIONS_HINT));
        }
        match keyword {
            Some(Keyword::Algorithm(algorithm)) => {
                set_once(&mut self.algorithm, "the algorithm", algorithm)?;
                self.set_field(None, value)
            }
            None if value.is_empty() => Ok(()),
            None if value.starts_with(char::is_alphabetic) => {
                let cause = format!("{value:?} is not a rate, an algorithm or an option");
                Err(SyntaxError::malformed(cause, OPTIONS_HINT))
            }
            None => set_once(&mut self.rate, "the rate", value),
            Some(_) if value.is_empty() => {
                Err(SyntaxError::malformed("an option has no value", OPTIONS_HINT))
            }
            Some(Keyword::Burst) => set_once(&mut self.burst, "`burst`", parse_integer_amount(value)?),
            Some(Keyword::Segments) => {
                set_once(&mut self.segments, "`segments`", parse_integer_amount(value)?)
            }
            Some(Keyword::Zone) => set_once(&mut self.zone, "`zone`", value),
            Some(Keyword::Day) => set_once(&mut self.billing_day, "`day`", parse_billing_day(value)?),
            Some(Keyword::Initial) => set_once(&mut self.initial, "`initial`", parse_integer_amount(value)?),
            Some(Keyword::Slack) => set_once(&mut self.slack, "`slack`", to_duration(parse_nanos(value)?)?),
        }
    }

    fn has_numeric_option(&self) -> bool {
        self.burst.is_some() || self.initial.is_some() || self.segments.is_some() || self.slack.is_some()
    }

    fn into_policy(mut self, rate_parser: RateParser) -> Result<Policy, SyntaxError> {
        let monthly_rate = self.rate.and_then(expand_month);
        if self.billing_day.is_some() && monthly_rate.is_none() {
            return Err(SyntaxError::conflict("only a monthly quota takes `day`", BILLING_DAY_HINT));
        }
        // A monthly period or a zone implies `calendar`.
        if monthly_rate.is_some() || self.zone.is_some() {
            if self.algorithm.is_some_and(|algorithm| algorithm != AlgorithmName::Calendar) {
                return Err(SyntaxError::conflict(
                    "only a calendar has months and zones",
                    "100GB/month, 1000/day,calendar,zone=UTC or 5/30days,sliding-log",
                ));
            }
            self.algorithm = Some(AlgorithmName::Calendar);
        }
        match self.algorithm {
            Some(AlgorithmName::Unlimited | AlgorithmName::Blocked)
                if self.rate.is_some() || self.has_numeric_option() =>
            {
                return Err(SyntaxError::conflict(
                    "unlimited and blocked take no rate or option",
                    "the word alone",
                ));
            }
            Some(AlgorithmName::Unlimited) => return Ok(Policy::unlimited()),
            Some(AlgorithmName::Blocked) => return Ok(Policy::blocked()),
            _ => {}
        }
        let Some(rate_text) = monthly_rate.as_deref().or(self.rate) else {
            return Err(SyntaxError::malformed("the rate is missing", OPTIONS_HINT));
        };
        let mut policy = self.build_algorithm(rate_parser(rate_text)?)?;
        if let Some(initial) = self.initial {
            policy = policy.initial(initial);
        }
        Ok(policy.slack(self.slack.unwrap_or(DEFAULT_SLACK)))
    }

    /// Builds the bucket or window, without `initial` and `slack`.
    fn build_algorithm(&self, parsed_rate: ParsedRate) -> Result<Policy, SyntaxError> {
        let ParsedRate { rate, literal_amount } = parsed_rate;
        if self.segments.is_some() != (self.algorithm == Some(SEGMENTED_WINDOW)) {
            return Err(SyntaxError::conflict(
                "`segmented-window` and `segments` require each other",
                "600/min,segmented-window,segments=6",
            ));
        }
        match (self.algorithm, self.burst) {
            (None | Some(AlgorithmName::TokenBucket), Some(burst)) => Ok(Policy::token_bucket(rate, burst)),
            (_, Some(_)) => Err(SyntaxError::conflict("only a token bucket takes a burst", "500/s,burst=50")),
            (Some(AlgorithmName::Bandwidth), None) => Ok(Policy::bandwidth(rate)),
            (Some(AlgorithmName::LeakyBucket), None) => Ok(Policy::leaky_bucket(rate)),
            (Some(AlgorithmName::Window(kind)), None) => self.build_window(kind, rate, literal_amount),
            (Some(AlgorithmName::Calendar), None) => {
                let Some(period) = Period::from_mean_duration(rate.period()) else {
                    let cause = "a calendar counts whole tokens in one minute, hour, day, week or month";
                    return Err(SyntaxError::out_of_range(cause, CALENDAR_HINT));
                };
                let billing_day = self.billing_day.unwrap_or(BillingDay::FIRST);
                let kind = parse_calendar_window(period, self.zone.unwrap_or(DEFAULT_ZONE), billing_day)?;
                self.build_window(kind, rate, literal_amount)
            }
            (_, None) => Ok(build_default_bucket(rate, literal_amount.to_integer() as u64)),
        }
    }

    fn build_window(
        &self,
        kind: WindowKind,
        rate: Rate,
        literal_amount: Fraction,
    ) -> Result<Policy, SyntaxError> {
        if !literal_amount.is_integer() {
            return Err(SyntaxError::out_of_range(
                "a window holds a whole number of tokens",
                "5/2s, not 2.5/s",
            ));
        }
        if self.slack.is_some() {
            return Err(SyntaxError::conflict("a window has no slack", "5/min,sliding-log"));
        }
        let Some(segments) = self.segments else {
            return Ok(Policy::from_kind(PolicyKind::Window { rate, kind }));
        };
        match u32::try_from(segments) {
            Ok(segments @ 1..=MAX_SEGMENTS) => Ok(Policy::segmented_window(rate, segments)),
            _ => {
                let cause = format!("`segments` must be from 1 to {MAX_SEGMENTS}, got {segments}");
                Err(SyntaxError::out_of_range(cause, "segments=6"))
            }
        }
    }
}

pub(super) fn parse_policy(text: &str, rate_parser: RateParser) -> Result<Policy, SyntaxError> {
    PolicyFields::parse(text)?.into_policy(rate_parser)
}

/// Builds the policy that `rate` denotes without options. `count_burst` is the burst unless `rate` is in bytes.
fn build_default_bucket(rate: Rate, count_burst: u64) -> Policy {
    match rate.unit() {
        Unit::Bytes => Policy::bandwidth(rate),
        Unit::Count => Policy::token_bucket(rate, count_burst),
    }
}

impl FromStr for Policy {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        parse_input(text, |text| parse_policy(text, parse_rate))
    }
}

fn write_window(output: &mut String, rate: Rate, kind: WindowKind) -> fmt::Result {
    match kind {
        WindowKind::Fixed => write!(output, "{rate},fixed-window"),
        WindowKind::Segmented(segments) => write!(output, "{rate},segmented-window,segments={segments}"),
        WindowKind::Sliding => write!(output, "{rate},sliding-window"),
        WindowKind::Log => write!(output, "{rate},sliding-log"),
        WindowKind::Calendar(calendar) => {
            let amount = AmountDisplay::new(rate.amount(), rate.unit());
            write!(output, "{amount}/{},calendar", calendar.period().as_str())?;
            if calendar.billing_day() != BillingDay::FIRST {
                write!(output, ",day={}", calendar.billing_day())?;
            }
            if calendar.zone_name() != DEFAULT_ZONE {
                write!(output, ",zone={}", calendar.zone_name())?;
            }
            Ok(())
        }
    }
}

/// Writes `rate`, and each option that differs from its default.
fn write_bucket(output: &mut String, rate: Rate, burst: u64, slack: Duration) -> fmt::Result {
    write!(output, "{rate}")?;
    if burst != build_default_bucket(rate, rate.amount()).burst() {
        if burst == Policy::leaky_bucket(rate).burst() {
            output.push_str(",leaky-bucket");
        } else {
            write!(output, ",burst={}", AmountDisplay::new(burst, rate.unit()))?;
        }
    }
    if slack != DEFAULT_SLACK {
        write!(output, ",slack={}", DurationDisplay::new(slack))?;
    }
    Ok(())
}

impl fmt::Display for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::new();
        match self.kind {
            PolicyKind::Unlimited => text.push_str("unlimited"),
            PolicyKind::Blocked => text.push_str("blocked"),
            PolicyKind::Window { rate, kind } => write_window(&mut text, rate, kind)?,
            PolicyKind::Bucket { rate, burst, slack } => write_bucket(&mut text, rate, burst, slack)?,
        }
        if let (Some(initial), Some(rate)) = (self.initial, self.rate()) {
            write!(text, ",initial={}", AmountDisplay::new(initial, rate.unit()))?;
        }
        f.pad(&text)
    }
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Policy({self})")
    }
}
