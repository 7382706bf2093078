//! Parsing and formatting of a `Timetable`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::str::FromStr;
use std::{fmt, mem};

use super::bwlimit::{ZeroSize, parse_bwlimit, split_directions};
use super::input::parse_input;
use super::weekdays::{DASHES, Weekdays, abbreviate_weekday, is_day_separator, starts_with_weekday};
use crate::policy::definition::Policy;
use crate::policy::error::{ParseError, ParseErrorKind};
use crate::policy::time_zone::NamedTimeZone;
use crate::policy::timetable::{MINUTES_PER_DAY, Timetable, TimetableEntry};

/// In bytes. Sufficient for one entry per hour of the week.
const MAX_INPUT_LENGTH: usize = 16 << 10;

/// An entry whose limit is not yet parsed.
struct RawEntry {
    weekdays: Weekdays,
    minute_of_day: u16,
    limit_text: String,
}

/// A timetable whose limits are not yet parsed.
struct RawTimetable {
    /// In order of decreasing number of days, so that each entry follows those that it may override.
    entries: Vec<RawEntry>,
    zone: Option<NamedTimeZone>,
}

/// The parts of a word of the form `[DAYS-]HH:MM[,LIMIT]`.
struct EntryStart<'a> {
    weekdays_text: &'a str,
    hour_text: &'a str,
    minute_text: &'a str,
    text_after: &'a str,
}

fn add_timetable_context(cause: ParseError) -> ParseError {
    cause.with_context("the timetable", "entries such as Mon-Fri-08:00,512k 19:00,off zone=UTC")
}

fn timetable_error(kind: ParseErrorKind, cause: impl Into<String>) -> ParseError {
    add_timetable_context(ParseError::from_kind(kind, cause))
}

/// Fails unless `text`, which belongs to no entry, is empty.
fn reject_text_without_time(text: &str) -> Result<(), ParseError> {
    if text.is_empty() {
        return Ok(());
    }
    Err(timetable_error(ParseErrorKind::Syntax, format!("{:?} has no time", text.trim())))
}

fn format_time_of_day(minute_of_day: u16) -> String {
    format!("{:02}:{:02}", minute_of_day / 60, minute_of_day % 60)
}

impl<'a> EntryStart<'a> {
    /// Returns `None` if `word` does not start an entry.
    fn split(word: &'a str) -> Option<Self> {
        let is_digit = |character: char| character.is_ascii_digit();
        let (before_colon, after_colon) = word.split_once(':')?;
        let (weekdays_text, hour_text) = before_colon.split_at(before_colon.trim_end_matches(is_digit).len());
        let text_after = after_colon.trim_start_matches(is_digit);
        let minute_text = &after_colon[..after_colon.len() - text_after.len()];
        let is_time = !hour_text.is_empty()
            && !minute_text.is_empty()
            && weekdays_text.chars().next_back().is_none_or(is_day_separator)
            && text_after.chars().next().is_none_or(is_day_separator);
        // Such as `512:256`, which is a limit for each direction in KiB/s.
        let is_pair_of_limits =
            weekdays_text.is_empty() && text_after.is_empty() && hour_text.len().max(minute_text.len()) > 2;
        (is_time && !is_pair_of_limits).then_some(Self { weekdays_text, hour_text, minute_text, text_after })
    }

    /// Parses the days and the time. `earlier_weekdays_text` is the days that preceded this word, as in `Sat 10:00`.
    fn parse(&self, earlier_weekdays_text: &str) -> Result<RawEntry, ParseError> {
        let Self { weekdays_text, hour_text, minute_text, text_after } = *self;
        if text_after.starts_with(DASHES) {
            let cause = "an entry has only a start time, and lasts until the next entry";
            return Err(timetable_error(ParseErrorKind::Syntax, cause));
        }
        let minute_of_day = match (hour_text.parse::<u16>(), minute_text.parse::<u16>()) {
            (Ok(hour @ 0..24), Ok(minute @ 0..60)) if minute_text.len() == 2 => hour * 60 + minute,
            _ => {
                let cause = format!("\"{hour_text}:{minute_text}\" is not a time from 00:00 to 23:59");
                return Err(timetable_error(ParseErrorKind::OutOfRange, cause));
            }
        };
        let weekdays = match format!("{earlier_weekdays_text}{weekdays_text}").as_str() {
            "" => Weekdays::ALL,
            text => {
                Weekdays::parse(text.trim_end_matches(is_day_separator)).map_err(add_timetable_context)?
            }
        };
        Ok(RawEntry { weekdays, minute_of_day, limit_text: text_after.to_owned() })
    }
}

/// Parses a limit as a bandwidth limit, in which a bare number is in KiB/s, or else as any policy.
fn parse_limit(text: &str, zero_size: ZeroSize) -> Result<Policy, ParseError> {
    let text = text.trim_matches([' ', ',']);
    let is_bare_number = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let implied_unit = if is_bare_number { "k" } else { "" };
    let policy = match parse_input(&format!("{text}{implied_unit}"), |text| parse_bwlimit(text, zero_size)) {
        Ok(policy) => policy,
        Err(bwlimit_error) => text.parse().map_err(|policy_error| {
            // A slash indicates that the text was meant as a policy, unless it is a pair.
            let is_single_limit = split_directions(text) == Ok((text, text));
            if text.contains('/') && is_single_limit { policy_error } else { bwlimit_error }
        })?,
    };
    if policy.initial.is_some() {
        let cause = format!("the limit {text:?} must not have `initial`");
        return Err(timetable_error(ParseErrorKind::Conflict, cause));
    }
    Ok(policy)
}

/// Returns the zone name if `word` is `zone=NAME`.
fn parse_zone_option(word: &str) -> Option<&str> {
    let (option_name, zone_name) = word.split_once('=')?;
    option_name.eq_ignore_ascii_case("zone").then_some(zone_name)
}

impl RawTimetable {
    fn parse(text: &str) -> Result<Self, ParseError> {
        if text.len() > MAX_INPUT_LENGTH {
            let cause = format!("its length of {} bytes is over 16 KiB", text.len());
            return Err(timetable_error(ParseErrorKind::TooLong, cause));
        }
        let mut entries = Vec::<RawEntry>::new();
        let mut zone = None;
        // The words of a limit that precede the first start time.
        let mut leading_text = String::new();
        // The days that have been read, and whose time has not.
        let mut weekdays_text = String::new();
        let is_word_separator =
            |character: char| character.is_whitespace() || matches!(character, ';' | '\u{feff}');
        for word in text.split(is_word_separator).filter(|word| !word.is_empty()) {
            if let Some(zone_name) = parse_zone_option(word) {
                if zone.is_some() {
                    return Err(timetable_error(ParseErrorKind::Conflict, "`zone` is given twice"));
                }
                zone = Some(NamedTimeZone::find(zone_name).map_err(add_timetable_context)?);
            } else if let Some(start) = EntryStart::split(word) {
                entries.push(start.parse(&mem::take(&mut weekdays_text))?);
            } else if starts_with_weekday(word)
                || (!weekdays_text.is_empty() && word.chars().all(is_day_separator))
            {
                weekdays_text.push_str(word);
            } else {
                reject_text_without_time(&weekdays_text)?;
                let limit_text = entries.last_mut().map_or(&mut leading_text, |entry| &mut entry.limit_text);
                limit_text.extend([" ", word]);
            }
        }
        reject_text_without_time(&weekdays_text)?;
        if !entries.is_empty() {
            reject_text_without_time(&leading_text)?;
        } else if leading_text.is_empty() {
            return Err(timetable_error(ParseErrorKind::Syntax, "it has no entry"));
        } else {
            // A single limit without a start time applies to the whole week.
            entries.push(RawEntry { weekdays: Weekdays::MONDAY, minute_of_day: 0, limit_text: leading_text });
        }
        entries.sort_by_key(|entry| Reverse(entry.weekdays.day_count()));
        Ok(Self { entries, zone })
    }

    /// Parses the part of each limit that `select_limit` returns, and expands each entry to all of its days.
    fn build_timetable(
        &self,
        zero_size: ZeroSize,
        select_limit: impl Fn(&str) -> Result<&str, ParseError>,
    ) -> Result<Timetable, ParseError> {
        let mut limit_by_minute = BTreeMap::<u16, (Weekdays, Policy)>::new();
        for &RawEntry { weekdays, minute_of_day, ref limit_text } in &self.entries {
            let policy = parse_limit(select_limit(limit_text.trim_start_matches([' ', ',']))?, zero_size)?;
            for day in weekdays.iter() {
                let start_minute = day * MINUTES_PER_DAY + minute_of_day;
                let Some((other_weekdays, other_policy)) =
                    limit_by_minute.insert(start_minute, (weekdays, policy.clone()))
                else {
                    continue;
                };
                if other_policy != policy && !weekdays.is_strict_subset_of(other_weekdays) {
                    let start = format!("{}-{}", abbreviate_weekday(day), format_time_of_day(minute_of_day));
                    let cause = format!("{start} has two limits, {other_policy} and {policy}");
                    return Err(timetable_error(ParseErrorKind::Conflict, cause));
                }
            }
        }
        let entries = limit_by_minute
            .into_iter()
            .map(|(start_minute, (_, policy))| TimetableEntry { start_minute, policy });
        Ok(Timetable { entries: entries.collect(), zone: self.zone.clone() })
    }
}

impl FromStr for Timetable {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        RawTimetable::parse(text)?.build_timetable(ZeroSize::Ambiguous, |limit_text| Ok(limit_text))
    }
}

impl Timetable {
    /// Parses a serialized timetable, in which a zero size is a rate of zero.
    #[cfg(feature = "serde")]
    pub(super) fn parse_stored(text: &str) -> Result<Self, ParseError> {
        RawTimetable::parse(text)?.build_timetable(ZeroSize::ZeroRate, |limit_text| Ok(limit_text))
    }

    /// Parses a timetable whose limits may be [`UPLOAD:DOWNLOAD` pairs](Policy::from_bwlimit_pair), and returns the
    /// upload timetable and the download timetable, in that order. A limit with no time applies all week.
    ///
    /// # Errors
    ///
    /// Returns an error if the timetable of either direction is invalid.
    ///
    /// ```
    /// use tokio_shaper::adaptive::Timetable;
    ///
    /// let (upload, download) = Timetable::from_bwlimit_pair("08:00,512k:10M 19:00,off")?;
    /// assert_eq!(upload, "08:00,512k 19:00,off".parse()?);
    /// assert_eq!(download, "08:00,10M 19:00,off".parse()?);
    /// # Ok::<(), tokio_shaper::ParseError>(())
    /// ```
    pub fn from_bwlimit_pair(text: &str) -> Result<(Self, Self), ParseError> {
        let raw_timetable = RawTimetable::parse(text)?;
        let upload = raw_timetable
            .build_timetable(ZeroSize::Ambiguous, |limit_text| Ok(split_directions(limit_text)?.0))?;
        let download = raw_timetable
            .build_timetable(ZeroSize::Ambiguous, |limit_text| Ok(split_directions(limit_text)?.1))?;
        Ok((upload, download))
    }

    /// Returns `true` if `policy` starts at `minute_of_day` on `day`.
    fn has_entry(&self, day: u16, minute_of_day: u16, policy: &Policy) -> bool {
        self.entries
            .binary_search_by_key(&(day * MINUTES_PER_DAY + minute_of_day), |entry| entry.start_minute)
            .is_ok_and(|index| self.entries[index].policy == *policy)
    }
}

impl fmt::Display for Timetable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut words = Vec::new();
        for TimetableEntry { start_minute, policy } in &self.entries {
            let first_day = start_minute / MINUTES_PER_DAY;
            let minute_of_day = start_minute % MINUTES_PER_DAY;
            let has_same_entry = |day: &u16| self.has_entry(*day, minute_of_day, policy);
            // Equal entries on consecutive days are written once, at the first of them.
            if first_day.checked_sub(1).as_ref().is_some_and(has_same_entry) {
                continue;
            }
            let last_day = (first_day..7).take_while(has_same_entry).last().unwrap_or(first_day);
            let weekdays_text = match last_day - first_day {
                0 => format!("{}-", abbreviate_weekday(first_day)),
                6 => String::new(),
                _ => format!("{}-{}-", abbreviate_weekday(first_day), abbreviate_weekday(last_day)),
            };
            words.push(format!("{weekdays_text}{},{policy}", format_time_of_day(minute_of_day)));
        }
        if let Some(zone) = &self.zone {
            words.push(format!("zone={}", zone.name));
        }
        f.pad(&words.join(" "))
    }
}

impl fmt::Debug for Timetable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Timetable({self})")
    }
}
