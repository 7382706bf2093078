//! Validation of a document, so that applying it cannot fail partway.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;

use super::document::{Document, KeyedEntry, LimiterEntry};
use super::error::{ConfigError, ConfigErrorKind};
use super::location::locate_override;
use super::size_limits::{
    MAX_KEYED_COUNT, MAX_LIMITER_COUNT, MAX_OVERRIDE_COUNT, MAX_TREE_DEPTH, format_entry_limits_exceeded,
};
use crate::client_key::{ClientKey, extract_embedded_ipv4};
use crate::keyed::InitialBalanceError;
use crate::policy::{Policy, Share};

pub(super) type Overrides = HashMap<ClientKey, Policy>;

/// A document whose parents exist and form trees, and whose keyed policies have no `initial`.
pub(super) struct ValidatedDocument<'a> {
    /// Sorted by depth, so that each parent precedes its children.
    pub(super) limiters: Vec<ValidatedLimiter<'a>>,
    pub(super) keyed: Vec<ValidatedKeyed<'a>>,
}

pub(super) struct ValidatedLimiter<'a> {
    pub(super) name: &'a str,
    pub(super) entry: &'a LimiterEntry,
    ancestor_count: usize,
}

pub(super) struct ValidatedKeyed<'a> {
    pub(super) name: &'a str,
    pub(super) entry: &'a KeyedEntry,
    pub(super) overrides: Overrides,
}

/// The location of an entry in a document, for error messages.
#[derive(Clone, Copy)]
pub(super) struct EntryPath<'a> {
    table: &'static str,
    name: &'a str,
}

impl<'a> EntryPath<'a> {
    pub(super) fn limiter(name: &'a str) -> Self {
        Self { table: "limiters", name }
    }

    pub(super) fn keyed(name: &'a str) -> Self {
        Self { table: "keyed", name }
    }

    /// Creates an error whose location is `TABLE.NAME.FIELD`.
    pub(super) fn field_error(
        self,
        kind: ConfigErrorKind,
        field: &str,
        cause: impl fmt::Display,
    ) -> ConfigError {
        ConfigError::from_kind(kind, format!("{}.{}.{field}", self.table, self.name.escape_debug()), cause)
    }

    fn invalid_field_error(self, field: &str, cause: impl fmt::Display) -> ConfigError {
        self.field_error(ConfigErrorKind::Invalid, field, cause)
    }
}

impl<'a> ValidatedDocument<'a> {
    /// Validates `document`. With the `toml_text` that it was parsed from, an error in an override has its line.
    pub(super) fn new(document: &'a Document, toml_text: Option<&str>) -> Result<Self, ConfigError> {
        check_version(document)?;
        check_entry_counts(document)?;

        let mut limiters = Vec::with_capacity(document.limiters.len());
        for (name, entry) in &document.limiters {
            let entry_path = EntryPath::limiter(name);
            if entry.parent.is_none() && entry.share() != Share::default() {
                let cause = "the field is missing, and `weight`, `priority` and `guaranteed` require it";
                return Err(entry_path.invalid_field_error("parent", cause));
            }
            let ancestor_count = count_ancestors(document, entry_path, entry.parent.as_deref())?;
            limiters.push(ValidatedLimiter { name, entry, ancestor_count });
        }
        limiters.sort_by_key(|limiter| limiter.ancestor_count);

        let mut keyed = Vec::with_capacity(document.keyed.len());
        for (name, entry) in &document.keyed {
            let entry_path = EntryPath::keyed(name);
            count_ancestors(document, entry_path, entry.parent.as_deref())?;
            check_no_initial_balance(entry_path, "policy", &entry.policy)?;
            let overrides =
                normalize_overrides(entry_path, entry).map_err(|OverrideError { key_text, error }| {
                    match toml_text.and_then(|text| locate_override(text, name, key_text)) {
                        Some(location) => error.with_location(location),
                        None => error,
                    }
                })?;
            keyed.push(ValidatedKeyed { name, entry, overrides });
        }
        Ok(Self { limiters, keyed })
    }
}

fn check_version(document: &Document) -> Result<(), ConfigError> {
    match document.version {
        None | Some(1) => Ok(()),
        Some(version) => {
            let cause = format!("this release supports only version 1, got {version}");
            Err(ConfigError::from_kind(ConfigErrorKind::Invalid, "version", cause))
        }
    }
}

fn check_entry_counts(document: &Document) -> Result<(), ConfigError> {
    let limiter_count = document.limiters.len();
    let keyed_count = document.keyed.len();
    let override_count: usize = document.keyed.values().map(|entry| entry.overrides.len()).sum();
    if limiter_count == 0 && keyed_count == 0 {
        let cause = "it is empty; expected at least one [limiters.NAME] or [keyed.NAME] table";
        return Err(ConfigError::from_kind(ConfigErrorKind::Invalid, "the document", cause));
    }
    if limiter_count > MAX_LIMITER_COUNT
        || keyed_count > MAX_KEYED_COUNT
        || override_count > MAX_OVERRIDE_COUNT
    {
        let cause = format!(
            "{}, got {limiter_count}, {keyed_count} and {override_count}",
            format_entry_limits_exceeded()
        );
        return Err(ConfigError::from_kind(ConfigErrorKind::TooLarge, "the document", cause));
    }
    Ok(())
}

fn check_no_initial_balance(
    entry_path: EntryPath<'_>,
    field: &str,
    policy: &Policy,
) -> Result<(), ConfigError> {
    if policy.initial.is_some() {
        return Err(entry_path
            .invalid_field_error(field, InitialBalanceError)
            .with_source(InitialBalanceError));
    }
    Ok(())
}

/// Counts the ancestors of the entry at `entry_path`, starting from its `parent`.
///
/// Fails if an ancestor does not exist, the ancestors form a cycle, or the tree exceeds [`MAX_TREE_DEPTH`].
fn count_ancestors<'a>(
    document: &'a Document,
    entry_path: EntryPath<'a>,
    mut parent: Option<&'a str>,
) -> Result<usize, ConfigError> {
    let mut ancestors = Vec::new();
    while let Some(parent_name) = parent {
        let Some(parent_entry) = document.limiters.get(parent_name) else {
            let child_path = ancestors.last().copied().map_or(entry_path, EntryPath::limiter);
            return Err(child_path
                .invalid_field_error("parent", format!("there is no limiter named {parent_name:?}")));
        };
        if ancestors.contains(&parent_name) {
            return Err(
                entry_path.invalid_field_error("parent", format!("the parents form a cycle: {ancestors:?}"))
            );
        }
        if ancestors.len() + 1 == MAX_TREE_DEPTH {
            let cause = format!("the tree exceeds the maximum depth of {MAX_TREE_DEPTH} levels");
            return Err(entry_path.field_error(ConfigErrorKind::TooLarge, "parent", cause));
        }
        ancestors.push(parent_name);
        parent = parent_entry.parent.as_deref();
    }
    Ok(ancestors.len())
}

/// An invalid override. The message of `error` omits the key, which is a client's address or secret.
struct OverrideError<'a> {
    key_text: &'a str,
    error: ConfigError,
}

/// Returns the overrides of `entry`, indexed by the same `ClientKey`s that the HTTP layer derives.
fn normalize_overrides<'a>(
    entry_path: EntryPath<'_>,
    entry: &'a KeyedEntry,
) -> Result<Overrides, OverrideError<'a>> {
    let mut direct_overrides = Overrides::new();
    let mut translated_overrides = Overrides::new();
    for (key_text, policy) in &entry.overrides {
        let reject = |cause: String| OverrideError {
            key_text,
            error: entry_path.invalid_field_error("overrides", cause),
        };
        let trimmed_text = key_text.trim();
        let (address_text, prefix_length) = trimmed_text.split_once('/').unwrap_or((trimmed_text, ""));
        let address = address_text.trim_start_matches('[').trim_end_matches(']').parse::<IpAddr>().ok();
        let key = match (address.map(|address| address.to_canonical()), prefix_length) {
            (None, _) => ClientKey::of(trimmed_text),
            (Some(address @ IpAddr::V4(_)), "" | "32") | (Some(address @ IpAddr::V6(_)), "" | "64") => {
                address.into()
            }
            _ => {
                return Err(reject(format!(
                    "the key for {policy} is not one client: expected an IPv4 address or an IPv6 /64"
                )));
            }
        };
        check_no_initial_balance(entry_path, "overrides", policy)
            .map_err(|error| OverrideError { key_text, error })?;
        if address.is_some_and(is_translated_ipv4) {
            // Version 1 allows different policies for a client's IPv4 address and its translated addresses, so
            // this is not a conflict. The IPv4 address takes precedence, and then the first translated address.
            translated_overrides.entry(key).or_insert_with(|| policy.clone());
            continue;
        }
        let previous_policy = direct_overrides.insert(key, policy.clone());
        if let Some(previous_policy) = previous_policy.filter(|previous_policy| previous_policy != policy) {
            return Err(reject(format!(
                "the key for {policy} is the same client as another override, which has {previous_policy}"
            )));
        }
    }
    translated_overrides.extend(direct_overrides);
    Ok(translated_overrides)
}

/// Returns `true` for a NAT64, 6to4 or Teredo address, each of which embeds an IPv4 address.
fn is_translated_ipv4(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(_) => false,
        IpAddr::V6(address) => address.to_ipv4_mapped().is_none() && extract_embedded_ipv4(address).is_some(),
    }
}
