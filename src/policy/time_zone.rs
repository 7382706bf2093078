//! The lookup of time zones by name.

use jiff::tz::{TimeZone, TimeZoneDatabase};

use crate::policy::error::{ParseError, ParseErrorKind};

/// The common IANA names whose offset is always zero. They need no database.
const UTC_NAMES: [&str; 4] = ["UTC", "Etc/UTC", "GMT", "Etc/GMT"];

/// A time zone and its IANA name, which the text forms and Redis store.
#[derive(Clone)]
pub(super) struct NamedTimeZone {
    pub(super) name: Box<str>,
    pub(super) rules: TimeZone,
}

impl NamedTimeZone {
    /// Looks up `name`, case-insensitively, in the system's time zone database.
    pub(super) fn find(name: &str) -> Result<Self, ParseError> {
        Self::find_in(jiff::tz::db(), name)
    }

    fn find_in(database: &TimeZoneDatabase, name: &str) -> Result<Self, ParseError> {
        if let Some(utc_name) = UTC_NAMES.into_iter().find(|utc_name| utc_name.eq_ignore_ascii_case(name)) {
            return Ok(Self { name: utc_name.into(), rules: TimeZone::UTC });
        }
        let create_error = || {
            let message = if database.is_definitively_empty() {
                format!("{name:?} requires a time zone database, and this system has none (install tzdata)")
            } else {
                format!("{name:?} is not a time zone in this system's database")
            };
            ParseError::from_kind(ParseErrorKind::UnknownTimeZone, message)
        };
        let rules = database.get(name).map_err(|error| create_error().with_source(error))?;
        Ok(Self { name: rules.iana_name().ok_or_else(create_error)?.into(), rules })
    }
}

impl PartialEq for NamedTimeZone {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for NamedTimeZone {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_utc_is_found_without_database() {
        let find_name = |name| NamedTimeZone::find_in(&TimeZoneDatabase::none(), name).map(|zone| zone.name);
        assert_eq!(
            ["utc", "ETC/UTC", "GMT"].map(find_name),
            ["UTC", "Etc/UTC", "GMT"].map(|name| Ok(name.into()))
        );
        assert!(find_name("Europe/Berlin").unwrap_err().to_string().contains("install tzdata"));
    }
}
