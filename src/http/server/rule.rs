//! [`Rule`], which combines a limiter with the key and the cost of a request.

use std::fmt;
use std::sync::Arc;

use http::request::Parts;

#[cfg(feature = "redis")]
use super::rule_limiter::RemoteLimiter;
use super::rule_limiter::{Charge, LocalLimiter, RuleLimiter};
use crate::client_key::ClientKey;
use crate::http::key::{KeyBy, KeyError};
use crate::http::request_view::RequestView;
use crate::keyed::Keyed;
use crate::limiter::Limiter;
#[cfg(feature = "redis")]
use crate::redis::{ExactKeyed, ExactLimiter};

/// One limit of a [`RateLimitLayer`](super::RateLimitLayer): a limiter, and how to compute a request's key and cost.
#[derive(Clone)]
pub struct Rule {
    pub(super) limiter: RuleLimiter,
    key_by: Option<KeyBy>,
    request_predicate: Option<Arc<RequestPredicate>>,
    cost_function: Option<Arc<CostFunction>>,
    response_predicate: Option<Arc<ResponsePredicate>>,
}

pub(super) type RequestPredicate = dyn Fn(&Parts) -> bool + Send + Sync;
type CostFunction = dyn Fn(&Parts) -> u64 + Send + Sync;
type ResponsePredicate = dyn Fn(&http::response::Parts) -> bool + Send + Sync;

impl Rule {
    fn new(limiter: RuleLimiter, key_by: Option<KeyBy>) -> Self {
        Self { limiter, key_by, request_predicate: None, cost_function: None, response_predicate: None }
    }

    /// Creates a rule that charges every request to `limiter`.
    pub fn global(limiter: Limiter) -> Self {
        Self::new(RuleLimiter::Local(LocalLimiter::Global(limiter)), None)
    }

    /// Creates a rule that charges each request to the key of `keyed` that `key_by` extracts.
    pub fn keyed(keyed: Keyed<ClientKey>, key_by: KeyBy) -> Self {
        Self::new(RuleLimiter::Local(LocalLimiter::Keyed(keyed)), Some(key_by))
    }

    /// Like [`global`](Self::global), for a limit that all instances share through Redis.
    #[cfg(feature = "redis")]
    pub fn exact(limiter: ExactLimiter) -> Self {
        Self::new(RuleLimiter::Remote(RemoteLimiter::Global(limiter)), None)
    }

    /// Like [`keyed`](Self::keyed), for limits that all instances share through Redis.
    #[cfg(feature = "redis")]
    pub fn exact_keyed(keyed: ExactKeyed, key_by: KeyBy) -> Self {
        Self::new(RuleLimiter::Remote(RemoteLimiter::Keyed(keyed)), Some(key_by))
    }

    /// Applies this rule only to the requests for which `predicate` returns `true`, such as those of one plan.
    ///
    /// For any other request, the rule computes no key or cost, charges nothing and is not reported in the quota headers.
    /// If this is called several times, every predicate must return `true`. The [guide](crate::guide::http#plans) has an
    /// example with free and paid plans.
    ///
    /// ```
    /// use tokio_shaper::Keyed;
    /// use tokio_shaper::http::{KeyBy, Rule};
    ///
    /// let writes = Rule::keyed(Keyed::new("10/min".parse().unwrap()), KeyBy::address())
    ///     .when(|request| !request.method.is_safe());
    /// ```
    #[must_use]
    pub fn when(self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        let request_predicate: Arc<RequestPredicate> = match self.request_predicate {
            Some(previous) => Arc::new(move |request| previous(request) && predicate(request)),
            None => Arc::new(predicate),
        };
        Self { request_predicate: Some(request_predicate), ..self }
    }

    /// Charges each request the number of tokens that `compute_cost` returns. The default is one token.
    ///
    /// A cost of zero exempts the request from this rule.
    #[must_use]
    pub fn cost(self, compute_cost: impl Fn(&Parts) -> u64 + Send + Sync + 'static) -> Self {
        Self { cost_function: Some(Arc::new(compute_cost)), ..self }
    }

    /// Counts only the requests for whose response `predicate` returns `true`, such as failed logins.
    ///
    /// Every request is charged before it is served, and refunded if `predicate` returns `false`. Concurrent attempts
    /// therefore cannot exceed the limit, and the number of requests in flight is bounded by the available tokens. A
    /// request that ends without a response, for example because its client disconnects, stays charged.
    ///
    /// ```
    /// use tokio_shaper::Keyed;
    /// use tokio_shaper::http::{KeyBy, Rule};
    ///
    /// let failures = Rule::keyed(Keyed::new("5/h".parse().unwrap()), KeyBy::address())
    ///     .count_when(|response| response.status == 401);
    /// ```
    #[must_use]
    pub fn count_when(
        self,
        predicate: impl Fn(&http::response::Parts) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self { response_predicate: Some(Arc::new(predicate)), ..self }
    }

    pub(super) fn is_local_global(&self) -> bool {
        self.limiter.as_local().is_some_and(LocalLimiter::is_global)
    }

    #[inline]
    pub(super) fn has_response_predicate(&self) -> bool {
        self.response_predicate.is_some()
    }

    /// Whether the request that produced `response` stays charged.
    pub(super) fn counts_response(&self, response: &http::response::Parts) -> bool {
        self.response_predicate.as_ref().is_none_or(|predicate| predicate(response))
    }

    /// Whether [`compute_charge`](Self::compute_charge) calls [`RequestView::parts`].
    pub(super) fn needs_parts(&self) -> bool {
        self.request_predicate.is_some()
            || self.cost_function.is_some()
            || self.key_by.as_ref().is_some_and(KeyBy::needs_parts)
    }

    /// Computes the cost of `request`, which is zero if the rule does not apply, and extracts its key unless it is zero.
    #[inline(always)]
    pub(super) fn compute_charge(&self, request: &RequestView<'_>) -> Result<Charge, KeyError> {
        let cost = match (&self.request_predicate, &self.cost_function) {
            (Some(predicate), _) if !predicate(request.parts()) => 0,
            (_, Some(compute_cost)) => compute_cost(request.parts()),
            (_, None) => 1,
        };
        let key = match &self.key_by {
            Some(key_by) if cost > 0 => key_by.extract_key(request)?,
            _ => ClientKey::MISSING,
        };
        Ok(Charge { key, cost })
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rule").field("limit", &self.limiter).finish_non_exhaustive()
    }
}
