//! `DenialCache`, which repeats a denial without calling Redis, until its retry time and for one second at most.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::key_map::{KeyMap, create_key_map};
use crate::denied::Denied;
use crate::time::{NEVER, to_nanos};

/// The number of keys in each of the two generations. When the current one is full, it replaces the previous one.
const GENERATION_CAPACITY: usize = 16_384;

/// An older denial is stale, because another instance may have refunded tokens or reset the limit.
const MAX_DENIAL_AGE: Duration = Duration::from_secs(1);

struct CachedDenial {
    cost: u64,
    denied: Denied,
    cached_at: Instant,
    /// Set when a call starts to revalidate this denial, and closed when that call ends.
    revalidation: Option<watch::Receiver<()>>,
}

pub(super) enum CacheLookup {
    /// If the cached denial was for fewer tokens, its retry time is a lower bound.
    Denied(Denied),
    /// There is a denial whose retry time has not passed, but it is too old to repeat.
    Stale,
    Miss,
}

/// A caller's part in revalidating a stale denial, for which concurrent callers share one Redis call.
pub(super) enum Revalidation {
    /// The caller calls Redis, and drops the sender after it has cached any denial.
    Leader(watch::Sender<()>),
    /// The caller waits until the channel is closed.
    Follower(watch::Receiver<()>),
}

pub(crate) struct DenialCache {
    current_generation: KeyMap<CachedDenial>,
    previous_generation: KeyMap<CachedDenial>,
}

impl DenialCache {
    pub(super) fn new() -> Self {
        Self { current_generation: create_key_map(0), previous_generation: create_key_map(0) }
    }

    fn get_entry(&self, key: &[u8]) -> Option<&CachedDenial> {
        self.current_generation.get(key).or_else(|| self.previous_generation.get(key))
    }

    /// Looks up a denial of `key` that was for at most `cost` tokens.
    pub(super) fn look_up(&self, key: &[u8], cost: u64) -> CacheLookup {
        let Some(entry) = self.get_entry(key).filter(|entry| entry.cost <= cost) else {
            return CacheLookup::Miss;
        };
        let age = entry.cached_at.elapsed();
        let retry_delay = entry.denied.retry_after();
        if retry_delay.is_some_and(|retry_delay| age >= retry_delay) {
            CacheLookup::Miss
        } else if age >= MAX_DENIAL_AGE {
            CacheLookup::Stale
        } else {
            CacheLookup::Denied(Denied::new(
                entry.denied.kind(),
                retry_delay.map_or(NEVER, to_nanos),
                to_nanos(age),
            ))
        }
    }

    /// Returns the time until the denial of `key` is stale, or the maximum age if there is no fresh one.
    pub(super) fn compute_time_until_stale(&self, key: &[u8]) -> Duration {
        self.get_entry(key)
            .and_then(|entry| MAX_DENIAL_AGE.checked_sub(entry.cached_at.elapsed()))
            .unwrap_or(MAX_DENIAL_AGE)
    }

    /// Starts or joins the revalidation of the stale denial of `key`. Returns `None` if none is needed any more.
    pub(super) fn join_revalidation(&mut self, key: &[u8]) -> Option<Revalidation> {
        let entry = self.current_generation.get_mut(key).or_else(|| self.previous_generation.get_mut(key))?;
        match &entry.revalidation {
            None if entry.cached_at.elapsed() < MAX_DENIAL_AGE => None,
            None => {
                let (sender, receiver) = watch::channel(());
                entry.revalidation = Some(receiver);
                Some(Revalidation::Leader(sender))
            }
            Some(receiver) if receiver.has_changed().is_ok() => {
                Some(Revalidation::Follower(receiver.clone()))
            }
            // The leader has ended without a new denial.
            Some(_) => {
                self.remove(key);
                None
            }
        }
    }

    pub(super) fn insert(&mut self, key: Arc<[u8]>, cost: u64, denied: Denied) {
        if self.current_generation.len() >= GENERATION_CAPACITY {
            self.previous_generation = std::mem::replace(&mut self.current_generation, create_key_map(0));
        }
        self.current_generation
            .insert(key, CachedDenial { cost, denied, cached_at: Instant::now(), revalidation: None });
    }

    pub(super) fn remove(&mut self, key: &[u8]) {
        self.current_generation.remove(key);
        self.previous_generation.remove(key);
    }
}
