//! The limiters that documents have created, by name.

use std::collections::{BTreeMap, HashMap};
use std::{fmt, mem};

use super::document::{Document, KeyedEntry};
use super::error::{ConfigError, ConfigErrorKind};
use super::removed_override::RemovedOverride;
use super::timetable::{Timetable, TimetableTask};
use super::validate::{EntryPath, Overrides, ValidatedDocument, ValidatedKeyed, ValidatedLimiter};
use crate::client_key::ClientKey;
use crate::keyed::Keyed;
use crate::limiter::Limiter;
use crate::policy::Policy;

const NO_INITIAL_BALANCE: &str = "validation rejects a keyed policy that has `initial`";

/// The entries of the active document.
#[derive(Default)]
pub(crate) struct ActiveLimits {
    pub(crate) limiters: BTreeMap<String, ActiveEntry<Limiter>>,
    pub(crate) keyed: BTreeMap<String, ActiveEntry<Keyed<ClientKey>>>,
}

#[derive(Clone)]
pub(crate) struct ActiveEntry<T> {
    pub(crate) handle: T,
    /// Unique to each limiter that the registry creates. It changes if a name is removed and later bound to a new
    /// limiter, whose stats restart from zero.
    pub(crate) instance_id: u64,
}

impl<T: fmt::Debug> fmt::Debug for ActiveEntry<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (&self.handle, self.instance_id).fmt(f)
    }
}

/// The entries of the active document, and the removed entries that still have a handle or usage.
///
/// A removed entry is retained so that both carry over if a later document has its name again.
#[derive(Default)]
pub(super) struct Registry {
    limiters: HashMap<String, RegisteredLimiter>,
    keyed: HashMap<String, RegisteredKeyed>,
    last_instance_id: u64,
}

struct RegisteredLimiter {
    active_entry: ActiveEntry<Limiter>,
    parent: Option<String>,
    timetable: Option<AppliedTimetable>,
}

struct AppliedTimetable {
    timetable: Timetable,
    task: TimetableTask,
}

struct RegisteredKeyed {
    active_entry: ActiveEntry<Keyed<ClientKey>>,
    parent: Option<String>,
    max_keys: Option<usize>,
    overrides: Overrides,
    removed_overrides: HashMap<ClientKey, RemovedOverride>,
}

impl RegisteredKeyed {
    fn check_immutable_fields(&self, name: &str, entry: &KeyedEntry) -> Result<(), ConfigError> {
        check_unchanged(EntryPath::keyed(name), "parent", &self.parent, &entry.parent)?;
        check_unchanged(EntryPath::keyed(name), "max_keys", &self.max_keys, &entry.max_keys)
    }

    /// Sets the default policy to `policy`, and replaces the overrides with `overrides`.
    fn set_policies(&mut self, policy: &Policy, overrides: Overrides) {
        let keyed = &self.active_entry.handle;
        // Set the new overrides, then the default policy, then clear the removed overrides. In this order, a key
        // that gains or loses an override changes directly from its old policy to its new one.
        for (key, key_policy) in &overrides {
            if self.overrides.get(key) != Some(key_policy) {
                keyed.set_key_policy(key, key_policy.clone()).expect(NO_INITIAL_BALANCE);
                if let Some(removed_override) = self.removed_overrides.remove(key) {
                    removed_override.restore_usage();
                }
            }
        }
        keyed.set_policy(policy.clone()).expect(NO_INITIAL_BALANCE);
        for key in self.overrides.keys().filter(|key| !overrides.contains_key(key)) {
            if let Some(removed_override) = RemovedOverride::capture(keyed.limiter(key)) {
                self.removed_overrides.insert(*key, removed_override);
            }
            keyed.clear_key_policy(key);
        }
        self.overrides = overrides;
    }
}

impl RegisteredLimiter {
    /// Starts, replaces or stops the timetable task, unless `timetable` is unchanged.
    fn set_timetable(&mut self, timetable: Option<&Timetable>) {
        if self.timetable.as_ref().map(|applied| &applied.timetable) == timetable {
            return;
        }
        // The new cap is set first, so that the limiter is never without one.
        let new_timetable = timetable.map(|timetable| AppliedTimetable {
            timetable: timetable.clone(),
            task: TimetableTask::start(timetable, &self.active_entry.handle),
        });
        if let Some(old_timetable) = mem::replace(&mut self.timetable, new_timetable) {
            old_timetable.task.stop();
        }
    }

    /// Stops the timetable task if the limiter has no child, and no handle but the registry's and the task's.
    fn stop_unused_timetable(&mut self) {
        let internal_handle_count = 1 + usize::from(self.timetable.is_some());
        if !self.active_entry.handle.is_shared_beyond(internal_handle_count) {
            self.set_timetable(None);
        }
    }

    /// Returns `true` if the limiter has no other handle or child, and has the same state as a new one.
    fn is_removable(&self) -> bool {
        self.active_entry.handle.is_removable()
    }
}

impl Registry {
    /// Fails if `document` changes the `parent` or `max_keys` of a registered entry.
    pub(super) fn check_immutable_fields(&self, document: &ValidatedDocument<'_>) -> Result<(), ConfigError> {
        for &ValidatedLimiter { name, entry, .. } in &document.limiters {
            if let Some(registered) = self.limiters.get(name) {
                check_unchanged(EntryPath::limiter(name), "parent", &registered.parent, &entry.parent)?;
            }
        }
        for &ValidatedKeyed { name, entry, .. } in &document.keyed {
            // A removed entry that is retained only for its usage is replaced instead.
            if let Some(registered) = self.keyed.get(name) {
                registered.check_immutable_fields(name, entry).or_else(|error| {
                    if registered.active_entry.handle.is_shared() { Err(error) } else { Ok(()) }
                })?;
            }
        }
        Ok(())
    }

    /// Creates or reconfigures each entry of `document`, which must have passed `check_immutable_fields`.
    pub(super) fn apply_document(&mut self, document: ValidatedDocument<'_>) -> ActiveLimits {
        let mut active = ActiveLimits::default();
        for limiter in document.limiters {
            self.apply_limiter(limiter, &mut active);
        }
        for keyed in document.keyed {
            self.apply_keyed(keyed, &mut active);
        }
        active
    }

    /// Creates or reconfigures one limiter, and adds it to `active`, which must contain its parent.
    fn apply_limiter(&mut self, validated: ValidatedLimiter<'_>, active: &mut ActiveLimits) {
        let ValidatedLimiter { name, entry, .. } = validated;
        let registered = self.limiters.entry(name.to_owned()).or_insert_with(|| {
            let limiter = match &entry.parent {
                Some(parent) => active.limiters[parent].handle.child(entry.policy.clone()),
                None => Limiter::new(entry.policy.clone()),
            };
            self.last_instance_id += 1;
            RegisteredLimiter {
                active_entry: ActiveEntry { handle: limiter, instance_id: self.last_instance_id },
                parent: entry.parent.clone(),
                timetable: None,
            }
        });
        registered.set_timetable(entry.timetable.as_ref());
        let limiter = &registered.active_entry.handle;
        limiter.set_policy(entry.policy.clone());
        limiter.set_share(entry.share());
        active.limiters.insert(name.to_owned(), registered.active_entry.clone());
    }

    /// Creates or reconfigures one keyed limit, and adds it to `active`, which must contain its parent.
    fn apply_keyed(&mut self, validated: ValidatedKeyed<'_>, active: &mut ActiveLimits) {
        let ValidatedKeyed { name, entry, overrides } = validated;
        if self
            .keyed
            .get(name)
            .is_some_and(|registered| registered.check_immutable_fields(name, entry).is_err())
        {
            self.keyed.remove(name);
        }
        let registered = self.keyed.entry(name.to_owned()).or_insert_with(|| {
            let mut builder = Keyed::builder(entry.policy.clone());
            if let Some(parent) = &entry.parent {
                builder = builder.parent(active.limiters[parent].handle.clone());
            }
            if let Some(max_keys) = entry.max_keys {
                builder = builder.max_keys(max_keys);
            }
            let keyed = builder.build().expect(NO_INITIAL_BALANCE);
            self.last_instance_id += 1;
            RegisteredKeyed {
                active_entry: ActiveEntry { handle: keyed, instance_id: self.last_instance_id },
                parent: entry.parent.clone(),
                max_keys: entry.max_keys,
                overrides: Overrides::new(),
                removed_overrides: HashMap::new(),
            }
        });
        registered.set_policies(&entry.policy, overrides);
        active.keyed.insert(name.to_owned(), registered.active_entry.clone());
    }

    /// Removes the entries that are not in `document` and have neither a handle nor usage.
    ///
    /// Drop the previous `ActiveLimits` first, because its handles count as uses.
    pub(super) fn remove_unused_entries(&mut self, document: &Document) {
        self.limiters.retain(|name, registered| {
            if document.limiters.contains_key(name) {
                return true;
            }
            registered.stop_unused_timetable();
            !registered.is_removable()
        });
        self.keyed.retain(|name, registered| {
            registered.removed_overrides.retain(|_, removed_override| removed_override.has_usage());
            let keyed = &registered.active_entry.handle;
            document.keyed.contains_key(name) || keyed.is_shared() || keyed.has_used_key()
        });
    }
}

fn check_unchanged<T: PartialEq + fmt::Debug>(
    entry_path: EntryPath<'_>,
    field: &str,
    old_value: &Option<T>,
    new_value: &Option<T>,
) -> Result<(), ConfigError> {
    if old_value == new_value {
        return Ok(());
    }
    let format_value =
        |value: &Option<T>| value.as_ref().map_or("unset".to_owned(), |value| format!("{value:?}"));
    let cause = format!(
        "`{field}` cannot change on reload, from {} to {}; rename the entry or restart the process",
        format_value(old_value),
        format_value(new_value)
    );
    Err(entry_path.field_error(ConfigErrorKind::ImmutableField, field, cause))
}
