//! `Document`: the schema of the configuration format, which `docs/production.md` specifies.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

use super::redact::redact_message;
use super::timetable::Timetable;
use crate::policy::{Policy, Rate, Share};

/// A description of named limiters and keyed limits. Parse it from TOML, or deserialize it from any serde format.
///
/// An error in any format gives the location and the cause, and omits the text, which may be a secret key.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct Document {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) version: Option<u32>,
    pub(super) limiters: BTreeMap<String, LimiterEntry>,
    pub(super) keyed: BTreeMap<String, KeyedEntry>,
}

/// Deserializes a [`Document`] with the deserializer's own errors, which the caller must redact.
#[derive(Deserialize)]
#[serde(remote = "Document", rename = "Document", deny_unknown_fields, expecting = "a table")]
pub(super) struct DocumentFields {
    #[serde(default)]
    version: Option<u32>,
    #[serde(default)]
    limiters: BTreeMap<String, LimiterEntry>,
    #[serde(default)]
    keyed: BTreeMap<String, KeyedEntry>,
}

impl<'de> Deserialize<'de> for Document {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DocumentFields::deserialize(deserializer).map_err(|error| {
            let message = error.to_string();
            let redacted_message = redact_message(&message);
            if redacted_message == message { error } else { D::Error::custom(redacted_message) }
        })
    }
}

impl Document {
    /// Returns `true` if this document has a limiter, a timetable, a keyed limit or an override that `other` lacks.
    pub(super) fn has_entry_missing_from(&self, other: &Self) -> bool {
        let is_limiter_missing = self.limiters.iter().any(|(name, entry)| {
            other
                .limiters
                .get(name)
                .is_none_or(|other| entry.timetable.is_some() && other.timetable.is_none())
        });
        is_limiter_missing
            || self.keyed.iter().any(|(name, entry)| {
                other
                    .keyed
                    .get(name)
                    .is_none_or(|other| entry.overrides.keys().any(|key| !other.overrides.contains_key(key)))
            })
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct LimiterEntry {
    pub(super) policy: Policy,
    pub(super) parent: Option<String>,
    pub(super) weight: Option<NonZeroU32>,
    pub(super) priority: Option<i16>,
    pub(super) guaranteed: Option<Rate>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) timetable: Option<Timetable>,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table")]
pub(super) struct KeyedEntry {
    pub(super) policy: Policy,
    pub(super) parent: Option<String>,
    pub(super) max_keys: Option<usize>,
    #[serde(default)]
    pub(super) overrides: BTreeMap<String, Policy>,
}

impl LimiterEntry {
    /// Returns the share that `weight`, `priority` and `guaranteed` describe, with defaults for absent fields.
    pub(super) fn share(&self) -> Share {
        let share =
            Share::default().weight(self.weight.map_or(1, Into::into)).priority(self.priority.unwrap_or(0));
        self.guaranteed.map_or(share, |rate| share.guaranteed(rate))
    }
}

impl fmt::Debug for Document {
    /// Omits the overrides, whose keys may be secrets.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Document")
            .field("limiters", &self.limiters.keys())
            .field("keyed", &self.keyed.keys())
            .finish()
    }
}
