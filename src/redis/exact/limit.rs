//! `ExactLimit`, the state that all keys and handles of one limit share, and the path that every operation takes.

use std::collections::HashMap;
use std::num::Wrapping;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use super::batcher::BatchError;
use super::denial_cache::{CacheLookup, DenialCache, Revalidation};
use super::script::{KeyOperation, Operation, ScriptReply, encode_signature};
use super::wait_queue::KeyWaitQueue;
use crate::denied::{Denied, DeniedKind};
use crate::keyed::Keyed;
use crate::limiter::Limiter;
use crate::policy::Policy;
use crate::redis::error::{Error, ErrorKind};
use crate::redis::key_names::KeyNames;
use crate::redis::outage::Outage;
use crate::redis::shared::StoreShared;
use crate::stats::Counters;
use crate::sys::lock;
use crate::time::{NEVER, to_nanos};

/// The retry time of an `Unavailable` denial. It is an estimate, because the length of an outage is unknown.
const OUTAGE_RETRY_DELAY: Duration = Duration::from_secs(1);

/// The retry time of an `Overloaded` denial, which is also an estimate.
const OVERLOAD_RETRY_DELAY: Duration = Duration::from_millis(100);

pub(super) fn unavailable_denial() -> Denied {
    Denied::new(DeniedKind::Unavailable, to_nanos(OUTAGE_RETRY_DELAY), 0)
}

/// The full name of a key in Redis.
pub(crate) type RedisKey = Arc<[u8]>;

pub(in crate::redis) struct ExactLimit {
    pub(in crate::redis) store: Arc<StoreShared>,
    pub(in crate::redis) key_names: KeyNames,
    outage: Option<Outage>,
    /// Decides calls when Redis does not. It is `None` if the outage policy denies them.
    fallback: Option<Keyed<Vec<u8>>>,
    /// Wakes the waiters when their retry times may have changed.
    pub(super) retry_times_changed: Notify,
    state: Mutex<ExactLimitState>,
}

/// A policy and its encoding for the script.
#[derive(Clone)]
pub(super) struct EncodedPolicy {
    pub(super) policy: Policy,
    /// `None` for an unlimited or a blocked policy, which has no state in Redis.
    signature: Option<Arc<str>>,
}

impl EncodedPolicy {
    pub(super) fn new(policy: Policy) -> Result<Self, Error> {
        Ok(Self { signature: encode_signature(&policy)?, policy })
    }
}

/// The mutable, process-local state of a limit.
pub(crate) struct ExactLimitState {
    pub(super) default_policy: EncodedPolicy,
    pub(super) key_policies: HashMap<RedisKey, EncodedPolicy>,
    pub(crate) denial_cache: DenialCache,
    /// Has an entry for each key with at least one waiter.
    pub(super) wait_queues: HashMap<RedisKey, Arc<KeyWaitQueue>>,
    pub(super) counters: Counters,
    pub(super) granted_tokens: Wrapping<u64>,
    pub(super) unsettled_tokens: Wrapping<u64>,
    pub(super) waiter_count: usize,
}

impl ExactLimitState {
    /// Returns the policy of `key`, or the default policy if it has none.
    pub(super) fn resolve_policy(&self, key: &[u8]) -> &EncodedPolicy {
        self.key_policies.get(key).unwrap_or(&self.default_policy)
    }
}

/// What the policy and the denial cache determine about an operation, without a Redis call.
pub(crate) enum LocalCheck {
    NeedsRedis(RemoteOperation),
    Unlimited,
    Denied(Denied),
}

/// An operation that only Redis can decide.
pub(crate) struct RemoteOperation {
    pub(super) key_operation: KeyOperation,
    /// Whether the caller must first call [`ExactLimit::revalidate_denial`].
    pub(super) has_stale_denial: bool,
}

/// Other callers with a stale denial of the same key wait until this is dropped.
pub(super) type RevalidationGuard = watch::Sender<()>;

/// The result of [`ExactLimit::execute`].
pub(crate) enum ExactOutcome {
    /// Redis applied the operation.
    Redis(ScriptReply),
    /// The caller must apply the operation to this limiter, because the policy is unlimited or the outage policy
    /// is in effect.
    Local(Limiter),
    Denied(Denied),
}

impl ExactLimit {
    pub(in crate::redis) fn new(
        store: Arc<StoreShared>,
        key_names: KeyNames,
        outage: Option<Outage>,
        policy: Policy,
    ) -> Result<Arc<Self>, Error> {
        let state = ExactLimitState {
            default_policy: EncodedPolicy::new(policy)?,
            key_policies: HashMap::new(),
            denial_cache: DenialCache::new(),
            wait_queues: HashMap::new(),
            counters: Counters::default(),
            granted_tokens: Wrapping(0),
            unsettled_tokens: Wrapping(0),
            waiter_count: 0,
        };
        let fallback_policy = match &outage {
            None | Some(Outage::Refuse) => None,
            Some(Outage::Allow) => Some(Policy::unlimited()),
            Some(Outage::Local(policy)) => Some(policy.clone()),
        };
        let fallback =
            fallback_policy.map(|policy| Keyed::builder(policy).build()).transpose().map_err(|error| {
                Error::from_source(ErrorKind::UnsupportedPolicy, error)
                    .with_context("cannot use the outage policy")
            })?;
        Ok(Arc::new(Self {
            store,
            key_names,
            outage,
            fallback,
            retry_times_changed: Notify::new(),
            state: Mutex::new(state),
        }))
    }

    pub(crate) fn lock_state(&self) -> MutexGuard<'_, ExactLimitState> {
        lock(&self.state)
    }

    /// Runs `update`, which changes a policy, and invalidates all cached denials and retry times.
    pub(super) fn update_policies(&self, update: impl FnOnce(&mut ExactLimitState)) {
        let mut state = self.lock_state();
        update(&mut state);
        state.denial_cache = DenialCache::new();
        drop(state);
        self.retry_times_changed.notify_waiters();
    }

    pub(crate) fn check_locally(&self, key: &RedisKey, operation: Operation) -> LocalCheck {
        let state = self.lock_state();
        let EncodedPolicy { policy, signature } = state.resolve_policy(key);
        let Some(signature) = signature else {
            return if policy.burst() == 0 {
                LocalCheck::Denied(Denied::new(DeniedKind::Blocked, NEVER, 0))
            } else {
                LocalCheck::Unlimited
            };
        };
        let mut has_stale_denial = false;
        if let Operation::Debit { min_tokens, .. } = operation {
            if min_tokens > policy.burst() {
                return LocalCheck::Denied(Denied::new(DeniedKind::TooLarge, NEVER, 0));
            }
            match state.denial_cache.look_up(key, min_tokens) {
                CacheLookup::Denied(denied) => return LocalCheck::Denied(denied),
                CacheLookup::Stale => has_stale_denial = true,
                CacheLookup::Miss => {}
            }
        }
        let key_operation =
            KeyOperation { key: Arc::clone(key), signature: Arc::clone(signature), operation };
        LocalCheck::NeedsRedis(RemoteOperation { key_operation, has_stale_denial })
    }

    /// Returns a guard if the caller is the first to find the stale denial of `key`, and must call Redis while it holds
    /// the guard. Otherwise waits until that call has ended. Either way, the caller then repeats its local check.
    pub(super) async fn revalidate_denial(&self, key: &[u8]) -> Option<RevalidationGuard> {
        let revalidation = self.lock_state().denial_cache.join_revalidation(key)?;
        match revalidation {
            Revalidation::Leader(guard) => Some(guard),
            Revalidation::Follower(mut receiver) => {
                _ = receiver.changed().await;
                None
            }
        }
    }

    /// Sends `operation` to Redis unless it can be decided locally, and updates the denial cache from the reply.
    pub(crate) async fn execute(&self, key: &RedisKey, operation: Operation) -> ExactOutcome {
        // Without this, a loop of locally decided calls would never yield.
        tokio::task::coop::consume_budget().await;
        let mut local_check = self.check_locally(key, operation);
        let mut _revalidation_guard = None;
        if matches!(local_check, LocalCheck::NeedsRedis(RemoteOperation { has_stale_denial: true, .. })) {
            _revalidation_guard = Box::pin(self.revalidate_denial(key)).await;
            local_check = self.check_locally(key, operation);
        }
        let key_operation = match local_check {
            LocalCheck::NeedsRedis(RemoteOperation { key_operation, .. }) => key_operation,
            LocalCheck::Unlimited => return ExactOutcome::Local(self.store.unlimited_limiter.clone()),
            LocalCheck::Denied(denied) => return ExactOutcome::Denied(denied),
        };
        let signature = Arc::clone(&key_operation.signature);
        let reply = match self.store.batcher.submit_call([key_operation].into()).await {
            Ok(reply) => reply,
            Err(error) => {
                return self
                    .select_fallback_limiter(key, error)
                    .map_or_else(ExactOutcome::Denied, ExactOutcome::Local);
            }
        };
        match operation {
            Operation::Debit { min_tokens, .. } => {
                if let Some(denied) = reply.next_denial {
                    self.cache_denial(key, &signature, min_tokens, denied);
                }
            }
            Operation::Refund { .. } | Operation::Reset | Operation::Charge(_) => {
                self.lock_state().denial_cache.remove(key);
                self.retry_times_changed.notify_waiters();
            }
            Operation::Peek(_) | Operation::Pause { .. } => {}
        }
        ExactOutcome::Redis(reply)
    }

    /// Caches a denial that was computed under `signature`, unless the policy of `key` has changed since.
    pub(super) fn cache_denial(&self, key: &RedisKey, signature: &str, cost: u64, denied: Denied) {
        let mut state = self.lock_state();
        if state.resolve_policy(key).signature.as_deref() == Some(signature) {
            state.denial_cache.insert(Arc::clone(key), cost, denied);
        }
    }

    /// Returns the local limiter that decides a call for `key` after `error`, or the denial if there is none.
    pub(super) fn select_fallback_limiter(&self, key: &[u8], error: BatchError) -> Result<Limiter, Denied> {
        if error == BatchError::Overloaded {
            return Err(Denied::new(DeniedKind::Overloaded, to_nanos(OVERLOAD_RETRY_DELAY), 0));
        }
        let fallback = self.fallback.as_ref().ok_or_else(unavailable_denial)?;
        if self.outage == Some(Outage::Allow) {
            if error == BatchError::Outage {
                return Ok(self.store.unlimited_limiter.clone());
            }
            // An error reply is not an outage, so this process enforces the limit's own policy.
            self.copy_policies_to_fallback(fallback, key);
        }
        Ok(fallback.limiter(key))
    }

    fn copy_policies_to_fallback(&self, fallback: &Keyed<Vec<u8>>, key: &[u8]) {
        let state = self.lock_state();
        let default_policy = state.default_policy.policy.clone();
        let key_policy = state.key_policies.get(key).map(|encoded| encoded.policy.clone());
        drop(state);
        // The setters fail only for a policy with an initial balance, which `EncodedPolicy::new` has rejected.
        if fallback.policy() != default_policy {
            _ = fallback.set_policy(default_policy);
        }
        match key_policy {
            Some(policy) => _ = fallback.set_key_policy(key, policy),
            None => fallback.clear_key_policy(key),
        }
    }

    /// Records a grant of `tokens` in the statistics. `unsettled_tokens` of them may still be refunded.
    pub(crate) fn record_grant(&self, tokens: u64, unsettled_tokens: u64) {
        let mut state = self.lock_state();
        state.granted_tokens += tokens;
        state.unsettled_tokens += unsettled_tokens;
        state.counters.record_immediate_grant();
    }

    /// Records the denial of a request for `tokens` in the statistics, and returns `denied`.
    pub(crate) fn record_denial(&self, tokens: u64, denied: Denied) -> Denied {
        let counters = &mut self.lock_state().counters;
        counters.record_denials(denied.kind(), 1, tokens);
        if denied.kind() == DeniedKind::Exhausted {
            counters.record_exhaustion();
        }
        denied
    }
}
