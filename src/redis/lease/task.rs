//! `LeaseTask`, which acquires, renews and releases one lease on the store's runtime.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout_at};

use super::demand::{DemandEstimator, IntervalTiming};
use super::script::LedgerEntry;
use super::state::{LeaseDemand, LeaseState, MIN_RENEWAL_INTERVAL};
use crate::limiter::{Limiter, WeakLimiter};
use crate::policy::{LeaseCap, PARTS_PER_MILLION, Policy, PolicyKind};
use crate::redis::client::Failure;
use crate::redis::error::{Error, ErrorKind};
use crate::redis::key_names::KeyNames;
use crate::redis::outage::Outage;
use crate::redis::shared::StoreShared;
use crate::sys::Clock;
use crate::time::Nanos;

/// How long a new instance waits for a nonzero share. It is enough for every instance to renew after Redis has lost
/// its state, and then to release part of its share.
const FIRST_SHARE_TIMEOUT: Duration = Duration::from_secs(3);

struct LeaseTask {
    store: Arc<StoreShared>,
    entry: LedgerEntry,
    limiter: WeakLimiter,
    clock: Clock,
    outage: Option<Outage>,
    state: LeaseState,
    /// Whether this lease is counted in `store.expired_lease_count`.
    is_reported_expired: bool,
}

/// Spawns the task of a new lease, and returns its limiter once the task has acquired a share.
pub(in crate::redis) async fn start_lease(
    store: &Arc<StoreShared>,
    key_names: &KeyNames,
    policy: Policy,
    outage: Option<Outage>,
) -> Result<Limiter, Error> {
    let context = format!("cannot lease {policy}");
    // Subscribe before checking the signal, so that a concurrent `Store::leave` waits for this lease.
    let release_signal = store.release_signal.subscribe();
    if !is_supported(&policy, outage.as_ref()) {
        let message = "a lease requires a token-bucket `policy` without `initial`, and a token-bucket `Outage::Local` policy";
        return Err(Error::new(ErrorKind::UnsupportedPolicy, message).with_context(context));
    }
    if *release_signal.borrow() {
        let message = "`Store::leave` was called, so this store has left the fleet";
        return Err(Error::new(ErrorKind::LeasesReleased, message).with_context(context));
    }
    let limiter = Limiter::new(policy);
    limiter.set_lease(LeaseCap::Ended, []);
    let task = LeaseTask {
        store: Arc::clone(store),
        entry: LedgerEntry::new(key_names, generate_instance_id()),
        limiter: limiter.downgrade(),
        clock: limiter.clock().clone(),
        state: LeaseState::new(outage != Some(Outage::Refuse)),
        outage,
        is_reported_expired: false,
    };
    store.lease_count.fetch_add(1, Relaxed);
    let (start_sender, start_receiver) = oneshot::channel();
    store.client.runtime().spawn(task.run(start_sender, release_signal));
    let max_wait = store.client.timeout.saturating_add(2 * FIRST_SHARE_TIMEOUT);
    let failure = match store.client.wait_for_task(max_wait, start_receiver).await {
        Some(Ok(Ok(()))) => return Ok(limiter),
        Some(Ok(Err(failure))) => failure,
        Some(Err(_)) | None => Failure::runtime_stopped(),
    };
    Err(failure.error.with_context(context))
}

fn is_supported(policy: &Policy, outage: Option<&Outage>) -> bool {
    let is_window = |policy: &Policy| matches!(policy.kind, PolicyKind::Window { .. });
    let has_window_fallback = matches!(outage, Some(Outage::Local(fallback)) if is_window(fallback));
    !is_window(policy) && !has_window_fallback && policy.initial.is_none()
}

/// Returns 32 random hexadecimal digits.
fn generate_instance_id() -> String {
    let random = RandomState::new();
    format!("{:016x}{:016x}", random.hash_one(0), random.hash_one(1))
}

impl LeaseTask {
    async fn run(
        mut self,
        start_sender: oneshot::Sender<Result<(), Failure>>,
        mut release_signal: watch::Receiver<bool>,
    ) {
        let result = self.acquire_first_share().await;
        let has_started = result.is_ok();
        let is_caller_waiting = start_sender.send(result).is_ok();
        if has_started && is_caller_waiting {
            self.renew_until_released(&mut release_signal).await;
        }
        if let Some(limiter) = self.limiter.upgrade() {
            limiter.set_lease(LeaseCap::Ended, []);
        }
        // If the release fails, the share expires in Redis.
        let request = self.state.create_request(None, self.clock.now());
        _ = self.entry.renew(&self.store.client, request).await;
        // `Store::leave` returns when the receiver is dropped, so update the lease counts first.
        drop(self);
        drop(release_signal);
    }

    /// Renews until the instance has a share or `FIRST_SHARE_TIMEOUT` passes. At a rate of zero, the limiter's denials
    /// would have no retry time. Fails if Redis fails before that and there is no outage policy.
    async fn acquire_first_share(&mut self) -> Result<(), Failure> {
        let started_at = Instant::now();
        let mut result = self.renew_lease(LeaseDemand::default()).await;
        if result.is_ok() {
            while !self.state.has_share(self.clock.now()) && started_at.elapsed() < FIRST_SHARE_TIMEOUT {
                sleep(Duration::from_nanos(self.state.renewal_interval() / 4)).await;
                result = self.renew_lease(LeaseDemand::default()).await;
            }
        }
        self.update_limiter();
        if self.outage.is_some() { Ok(()) } else { result.map(drop) }
    }

    /// Renews periodically, until `Store::leave` is called or the limiter is dropped.
    async fn renew_until_released(&mut self, release_signal: &mut watch::Receiver<bool>) {
        let mut estimator = DemandEstimator::default();
        let mut sampled_at = Instant::now();
        let mut interval = self.state.renewal_interval();
        loop {
            let released = release_signal.wait_for(|&is_released| is_released);
            let deadline = Instant::now() + Duration::from_nanos(interval);
            if timeout_at(deadline, released).await.is_ok() {
                return;
            }
            let Some(limiter) = self.limiter.upgrade() else { return };
            if let Some(policy) = limiter.take_rejected_policy() {
                tracing::error!(
                    key = %self.display_key(),
                    %policy,
                    "a lease requires a token-bucket policy; the limiter keeps its previous policy"
                );
            }
            let now = Instant::now();
            let timing = IntervalTiming { elapsed: now - sampled_at, timer_delay: now - deadline };
            sampled_at = now;
            let fractions = self.state.usable_fractions(self.clock.now());
            let demand = estimator.estimate_demand(
                limiter.stats(),
                limiter.is_contended(),
                &limiter.policy(),
                fractions,
                timing,
            );
            drop(limiter);
            let mut result = self.renew_lease(demand).await;
            let has_shrunk = matches!(result, Ok(true));
            if has_shrunk {
                result = self.renew_lease(demand).await;
            }
            interval = if result.is_ok() { self.state.renewal_interval() } else { MIN_RENEWAL_INTERVAL };
            self.report_expiry(self.state.is_expired(self.clock.now()));
        }
    }

    /// Renews once and applies the reply. Returns whether the share shrank, as [`LeaseState::apply_reply`] defines it.
    async fn renew_lease(&mut self, demand: LeaseDemand) -> Result<bool, Failure> {
        let requested_at = self.clock.now();
        let request = self.state.create_request(Some(demand), requested_at);
        let reply = self.entry.renew(&self.store.client, request).await?;
        let has_shrunk = self.state.apply_reply(reply, requested_at);
        self.update_limiter();
        Ok(has_shrunk)
    }

    /// Sets the limiter's current cap and schedules all future ones, so that the lease expires on time even if this
    /// task never runs again.
    fn update_limiter(&self) {
        if let Some(limiter) = self.limiter.upgrade() {
            let now = self.clock.now();
            let future_times = self.state.transition_times().into_iter().filter(|&time| time > now);
            limiter.set_lease(self.compute_cap(now), future_times.map(|time| (time, self.compute_cap(time))));
        }
    }

    fn compute_cap(&self, time: Nanos) -> LeaseCap {
        match &self.outage {
            Some(outage) if self.state.is_expired(time) => match outage {
                Outage::Refuse => LeaseCap::Local(Policy::blocked()),
                Outage::Allow => LeaseCap::Fraction { rate: PARTS_PER_MILLION, burst: PARTS_PER_MILLION },
                Outage::Local(policy) => LeaseCap::Local(policy.clone()),
            },
            _ => {
                let fractions = self.state.usable_fractions(time);
                LeaseCap::Fraction { rate: fractions.rate, burst: fractions.burst }
            }
        }
    }

    fn display_key(&self) -> impl std::fmt::Display {
        self.entry.ledger_key.escape_ascii()
    }

    /// Updates the store's count of expired leases and logs, if `is_expired` has changed.
    fn report_expiry(&mut self, is_expired: bool) {
        if is_expired == self.is_reported_expired {
            return;
        }
        self.is_reported_expired = is_expired;
        if is_expired {
            self.store.expired_lease_count.fetch_add(1, Relaxed);
            let fallback_ppm = self.state.usable_fractions(self.clock.now()).fallback;
            tracing::warn!(
                key = %self.display_key(),
                safe_part = f64::from(fallback_ppm) / f64::from(PARTS_PER_MILLION),
                "a lease has expired; the instance follows its outage policy"
            );
        } else {
            self.store.expired_lease_count.fetch_sub(1, Relaxed);
            tracing::info!(key = %self.display_key(), "an expired lease was renewed");
        }
    }
}

impl Drop for LeaseTask {
    fn drop(&mut self) {
        self.store.expired_lease_count.fetch_sub(self.is_reported_expired.into(), Relaxed);
        self.store.lease_count.fetch_sub(1, Relaxed);
    }
}
