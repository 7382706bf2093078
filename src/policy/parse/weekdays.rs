//! Parsing and formatting of the days in a timetable's entry: `Mon`, `Mon-Fri`, `Sat,Sun`.

use crate::policy::error::{ParseError, ParseErrorKind};

const WEEKDAY_NAMES: [&str; 7] =
    ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];

/// The hyphen, and the en dash with which word processors replace it.
pub(super) const DASHES: [char; 2] = ['-', '\u{2013}'];

/// A set of days of the week, as a bit for each day. Monday is day 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Weekdays(u8);

impl Weekdays {
    pub(super) const ALL: Self = Self(0b111_1111);
    pub(super) const MONDAY: Self = Self(1);

    /// Parses a comma-separated list of days and ranges. A range may continue past Sunday, as `Fri-Mon` does.
    pub(super) fn parse(text: &str) -> Result<Self, ParseError> {
        let mut bits = 0;
        for range_text in text.split(',') {
            let (first_name, last_name) = range_text.split_once(DASHES).unwrap_or((range_text, range_text));
            if last_name.contains(DASHES) {
                let cause = format!("{range_text:?} is not a range of days, such as Mon-Fri");
                return Err(ParseError::from_kind(ParseErrorKind::Syntax, cause));
            }
            let first_day = parse_weekday(first_name)?;
            let last_day = parse_weekday(last_name)?;
            for offset in 0..=(last_day + 7 - first_day) % 7 {
                bits |= 1 << ((first_day + offset) % 7);
            }
        }
        Ok(Self(bits))
    }

    pub(super) fn iter(self) -> impl Iterator<Item = u16> {
        (0..7).filter(move |day| self.0 & (1 << day) != 0)
    }

    pub(super) fn day_count(self) -> u32 {
        self.0.count_ones()
    }

    pub(super) fn is_strict_subset_of(self, other: Self) -> bool {
        self != other && self.0 & !other.0 == 0
    }
}

/// Returns `true` if `text` begins with the name of a day, up to its first comma or dash.
pub(super) fn starts_with_weekday(text: &str) -> bool {
    text.split(is_day_separator).find(|name| !name.is_empty()).and_then(find_weekday).is_some()
}

pub(super) fn is_day_separator(character: char) -> bool {
    character == ',' || DASHES.contains(&character)
}

/// Returns the three-letter name of `day`.
pub(super) fn abbreviate_weekday(day: u16) -> &'static str {
    &WEEKDAY_NAMES[usize::from(day)][..3]
}

/// Returns the day that has the full or three-letter name `name`.
fn find_weekday(name: &str) -> Option<u16> {
    (0..7).find(|&day| {
        WEEKDAY_NAMES[usize::from(day)].eq_ignore_ascii_case(name)
            || abbreviate_weekday(day).eq_ignore_ascii_case(name)
    })
}

fn parse_weekday(name: &str) -> Result<u16, ParseError> {
    find_weekday(name).ok_or_else(|| {
        ParseError::from_kind(ParseErrorKind::Syntax, format!("{name:?} is not a day of the week"))
    })
}
