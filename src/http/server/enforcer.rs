//! Applies a layer's rules and settings to each request and to its response.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, StatusCode};
use tokio::time::{Instant, sleep};

use super::breaker::{Breaker, BreakerSettings};
use super::delay_permit::DelayPermit;
use super::denial_response::{
    add_retry_after, build_grpc_denial, build_http_denial, is_denial, mark_as_denial,
};
use super::mode::Mode;
use super::pending_grants::{LocalGrants, PendingGrants, RuleGrant};
use super::quota_headers::QuotaHeaderFormats;
use super::remote::{RemoteGrants, RemoteWaiters};
use super::rule::RequestPredicate;
use super::rule_limiter::Charge;
use super::rules::{Charges, MergedDenial, Rules};
use crate::denied::{Denied, DeniedKind};
use crate::http::key::KeyError;
use crate::http::text_response::forbid_caching;
use crate::limiter::QuotaStatus;
use crate::sys::lock;

type DenialResponder = dyn Fn(&Parts, Denied) -> Response<Bytes> + Send + Sync;
type FallbackResponder = dyn Fn(&Parts) -> Response<Bytes> + Send + Sync;

/// The rules, settings and state of a [`RateLimitLayer`](super::RateLimitLayer), which all of its services share.
#[derive(Clone)]
pub(super) struct Enforcer {
    pub(super) rules: Rules,
    pub(super) mode: Mode,
    pub(super) denial_status: StatusCode,
    pub(super) sends_grpc_status: bool,
    pub(super) header_formats: QuotaHeaderFormats,
    pub(super) exempt_predicate: Option<Arc<RequestPredicate>>,
    pub(super) denial_responder: Option<Arc<DenialResponder>>,
    pub(super) breaker_config: Option<BreakerConfig>,
    pub(super) state: Arc<EnforcerState>,
    /// Whether [`Rules::try_fast_path`] alone can admit a request. It is derived from the fields above.
    pub(super) has_fast_path: bool,
}

#[derive(Clone)]
pub(super) struct BreakerConfig {
    pub(super) settings: BreakerSettings,
    pub(super) fallback_responder: Arc<FallbackResponder>,
}

/// The state that requests update. Clones of a layer share it, even after their settings diverge.
#[derive(Default)]
pub(super) struct EnforcerState {
    pub(super) denial_count: AtomicU64,
    pub(super) fallback_count: AtomicU64,
    /// The number of [`DelayPermit`]s that exist.
    pub(super) waiting_count: AtomicUsize,
    /// One for each local global rule, in order. It grows on demand.
    breakers: Mutex<Vec<Breaker>>,
}

/// What the service must do with a request.
pub(super) enum Disposition {
    /// Call the inner service.
    Forward,
    /// Return this response without calling the inner service.
    Respond(Response<Bytes>),
    /// Call the inner service, and pass its response to [`Enforcer::finish_local_response`].
    ForwardAndInspect(AdmittedRequest),
    /// Call [`Enforcer::wait_for_admission`], because the request needs a delay or a call to Redis.
    Wait { charges: Charges, local_result: Result<PendingGrants, Denied> },
}

/// The charges of an admitted request, and the local grants that its response may refund. Dropping this refunds nothing.
pub(super) struct AdmittedRequest {
    charges: Charges,
    local_grants: LocalGrants,
}

impl Enforcer {
    /// Creates an enforcer with the default settings and no rules.
    pub(super) fn new() -> Self {
        Self {
            rules: Rules::default(),
            mode: Mode::Refuse,
            denial_status: StatusCode::TOO_MANY_REQUESTS,
            sends_grpc_status: false,
            header_formats: QuotaHeaderFormats::default(),
            exempt_predicate: None,
            denial_responder: None,
            breaker_config: None,
            state: Arc::default(),
            has_fast_path: false,
        }
    }

    /// Applies `update` to the rules or the settings, and recomputes `has_fast_path`.
    pub(super) fn reconfigure(&mut self, update: impl FnOnce(&mut Self)) {
        update(self);
        self.has_fast_path = self.mode == Mode::Refuse
            && !self.header_formats.is_enabled()
            && self.breaker_config.is_none()
            && self.exempt_predicate.is_none()
            && self.rules.supports_fast_path();
    }

    /// Applies the exemption, the breaker and the local rules to `request`. It neither waits nor calls Redis.
    #[inline]
    pub(super) fn evaluate_request(&self, request: &Parts) -> Disposition {
        if self.exempt_predicate.as_ref().is_some_and(|is_exempt| is_exempt(request)) {
            return Disposition::Forward;
        }
        let mut charges = Charges::new();
        if let Err(error) = self.rules.compute_charges(&request.into(), &mut charges) {
            return self.reject_keyless_request(error);
        }
        if let Some(fallback_response) = self.apply_breaker(request, &charges) {
            return Disposition::Respond(fallback_response);
        }
        // A request that will be delayed skips the debit, which the limiters would count as a denial.
        let local_result = match self.predict_delay(&charges) {
            Some(denied) => Err(denied),
            None => self.rules.try_charge_local(&charges),
        };
        match local_result {
            Err(denied) if !self.can_delay(denied) => self
                .deny_request(request, &charges, denied)
                .map_or(Disposition::Forward, Disposition::Respond),
            Ok(pending_grants) if !self.rules.has_remote() => {
                if pending_grants.is_empty() && !self.sends_quota_headers() {
                    Disposition::Forward
                } else {
                    Disposition::ForwardAndInspect(self.admit_request(charges, pending_grants))
                }
            }
            local_result => Disposition::Wait { charges, local_result },
        }
    }

    /// Handles a request whose key cannot be extracted. It counts as a denial if the client is the cause.
    #[cold]
    fn reject_keyless_request(&self, error: KeyError) -> Disposition {
        if error == KeyError::ConflictingValues {
            self.state.denial_count.fetch_add(1, Relaxed);
        }
        if self.mode == Mode::DryRun {
            Disposition::Forward
        } else {
            Disposition::Respond(error.into_response())
        }
    }

    /// Returns the denial that the local rules would give, if the mode delays such a request. It debits nothing.
    #[inline]
    fn predict_delay(&self, charges: &[Charge]) -> Option<Denied> {
        if !matches!(self.mode, Mode::Delay { .. }) {
            return None;
        }
        self.rules.check_local(charges).filter(|&denied| self.can_delay(denied))
    }

    fn can_delay(&self, denied: Denied) -> bool {
        matches!(self.mode, Mode::Delay { max_wait, .. } if can_retry_within(denied, max_wait))
    }

    fn sends_quota_headers(&self) -> bool {
        self.header_formats.is_enabled() && self.mode != Mode::DryRun
    }

    /// Records `request` in the breaker of each global rule that charges it, if the layer has breakers. Returns the
    /// fallback response if any of those is open, except in a dry run.
    #[inline]
    fn apply_breaker(&self, request: &Parts, charges: &[Charge]) -> Option<Response<Bytes>> {
        let config = self.breaker_config.as_ref()?;
        let mut is_open = false;
        for (global_index, denial) in self.rules.check_global_rules(charges) {
            // A denial without a retry time would occur at any load, so it is no evidence of an overload.
            let retry_delay = denial.and_then(|denied| denied.retry_after());
            let mut breakers = lock(&self.state.breakers);
            if breakers.len() <= global_index {
                breakers.resize(global_index + 1, Breaker::Closed);
            }
            is_open |= breakers[global_index].record_request(config.settings, Instant::now(), retry_delay);
        }
        if !is_open {
            return None;
        }
        self.state.fallback_count.fetch_add(1, Relaxed);
        if self.mode == Mode::DryRun {
            return None;
        }
        let mut response = (config.fallback_responder)(request);
        forbid_caching(response.headers_mut());
        mark_as_denial(&mut response);
        Some(response)
    }

    /// Counts a denial and builds its response. Returns `None` in a dry run, in which the request must be forwarded.
    ///
    /// It does not call Redis, but the response's retry time also covers the cached denials of the remote rules.
    pub(super) fn deny_request(
        &self,
        request: &Parts,
        charges: &[Charge],
        denied: Denied,
    ) -> Option<Response<Bytes>> {
        self.state.denial_count.fetch_add(1, Relaxed);
        if self.mode == Mode::DryRun {
            return None;
        }
        let MergedDenial { denied, remote_quota } = self.rules.merge_cached_denials(charges, denied);
        let mut response = match &self.denial_responder {
            Some(build_response) => {
                let mut response = build_response(request, denied);
                add_retry_after(response.headers_mut(), denied);
                forbid_caching(response.headers_mut());
                response
            }
            None if self.sends_grpc_status => build_grpc_denial(request, denied)
                .unwrap_or_else(|| build_http_denial(self.denial_status, denied)),
            None => build_http_denial(self.denial_status, denied),
        };
        mark_as_denial(&mut response);
        // A limit that has enough tokens for the request did not cause the denial, so it is not reported.
        let exhausted_quota =
            self.select_reported_quota(charges, remote_quota).filter(|quota| quota.remaining < quota.cost);
        if let Some(quota) = exhausted_quota {
            let (mut parts, body) = response.into_parts();
            self.header_formats.write_headers(&mut parts, quota, denied.retry_after());
            return Some(Response::from_parts(parts, body));
        }
        Some(response)
    }

    /// Returns the most restrictive of the local rules' quotas and `remote_quota`, if the layer sends quota headers.
    fn select_reported_quota(
        &self,
        charges: &[Charge],
        remote_quota: Option<QuotaStatus>,
    ) -> Option<QuotaStatus> {
        if !self.sends_quota_headers() {
            return None;
        }
        let local_quota = self.rules.compute_local_quota(charges);
        local_quota.into_iter().chain(remote_quota).reduce(QuotaStatus::min_by_remaining)
    }

    /// Charges the local rules, unless `local_result` shows that they are charged, and then the remote rules.
    ///
    /// If the request obtains a [`DelayPermit`], it waits and retries for up to `max_wait`. Otherwise the first denial
    /// is final.
    pub(super) async fn wait_for_admission(
        &self,
        charges: &Charges,
        mut local_result: Result<PendingGrants, Denied>,
    ) -> Result<(AdmittedRequest, RemoteGrants), Denied> {
        let permit = match self.mode {
            Mode::Delay { max_wait, max_waiting } => {
                DelayPermit::try_acquire(&self.state.waiting_count, max_waiting, max_wait)
            }
            Mode::Refuse | Mode::DryRun => None,
        };
        let remaining_wait = || permit.as_ref().map(DelayPermit::remaining_wait);
        let mut remote_waiters = RemoteWaiters::default();
        loop {
            let pending_grants = match (local_result, &permit) {
                (Ok(pending_grants), _) => pending_grants,
                (Err(_), Some(permit)) => self.rules.wait_for_local(charges, permit).await?,
                (Err(_), None) => self.rules.try_charge_local(charges)?,
            };
            let denied = match self.rules.charge_remote(charges, remaining_wait()).await {
                Ok(remote_grants) => {
                    return Ok((self.admit_request(charges.clone(), pending_grants), remote_grants));
                }
                Err(denied) => denied,
            };
            if !remaining_wait().is_some_and(|max_wait| can_retry_within(denied, max_wait)) {
                return Err(denied);
            }
            // Refund the local tokens, so that other requests can use them until the retry.
            drop(pending_grants);
            let max_wait = remaining_wait().unwrap_or_default();
            self.rules.join_remote_queues(charges, &mut remote_waiters, max_wait)?;
            sleep(denied.retry_after().unwrap_or_default()).await;
            local_result = Err(denied);
        }
    }

    /// Makes the local charges final, except those of rules with a response predicate, whose grants stay open.
    #[inline]
    fn admit_request(&self, charges: Charges, pending_grants: PendingGrants) -> AdmittedRequest {
        let mut local_grants = pending_grants.into_admitted();
        if self.rules.reserves_all() {
            local_grants.retain(|grant| self.rules[grant.rule_index].has_response_predicate());
        }
        AdmittedRequest { charges, local_grants }
    }

    /// Refunds the rules that do not count `response`, and then adds the quota headers to it.
    pub(super) async fn finish_response(
        &self,
        mut admitted: AdmittedRequest,
        remote_grants: RemoteGrants,
        response: &mut http::response::Parts,
    ) {
        self.refund_local(&mut admitted.local_grants, response);
        remote_grants.refund_if(|rule_index| !self.rules[rule_index].counts_response(response)).await;
        if self.reports_quota_in(response) {
            let remote_quota = self.rules.fetch_remote_quota(&admitted.charges).await;
            self.add_quota_headers(&admitted.charges, remote_quota, response);
        }
    }

    /// Like [`finish_response`](Self::finish_response), for a layer that has no remote rules.
    pub(super) fn finish_local_response(
        &self,
        admitted: &mut AdmittedRequest,
        response: &mut http::response::Parts,
    ) {
        self.refund_local(&mut admitted.local_grants, response);
        if self.reports_quota_in(response) {
            self.add_quota_headers(&admitted.charges, None, response);
        }
    }

    /// Closes each of `grants`, and refunds those whose rule does not count `response`.
    fn refund_local(&self, grants: &mut LocalGrants, response: &http::response::Parts) {
        while let Some(RuleGrant { rule_index, grant }) = grants.pop() {
            if !self.rules[rule_index].counts_response(response) {
                grant.settle(0);
            }
        }
    }

    /// If an inner limit denied the request, that limit is the most restrictive one, so this layer adds nothing.
    fn reports_quota_in(&self, response: &http::response::Parts) -> bool {
        self.sends_quota_headers() && !is_denial(response)
    }

    fn add_quota_headers(
        &self,
        charges: &[Charge],
        remote_quota: Option<QuotaStatus>,
        response: &mut http::response::Parts,
    ) {
        if let Some(quota) = self.select_reported_quota(charges, remote_quota) {
            self.header_formats.write_headers(response, quota, None);
        }
    }
}

/// Whether a retry of the denied request might succeed after a wait of at most `max_wait`.
fn can_retry_within(denied: Denied, max_wait: Duration) -> bool {
    !matches!(denied.kind(), DeniedKind::Unavailable | DeniedKind::TimedOut)
        && denied.retry_after().is_some_and(|delay| delay <= max_wait)
}

impl fmt::Debug for Enforcer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitLayer")
            .field("rules", &self.rules.as_slice())
            .field("mode", &self.mode)
            .finish_non_exhaustive()
    }
}
