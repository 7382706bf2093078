//! [`RateLimitLayer`] and its builder methods.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{Response, StatusCode};
use tower_layer::Layer;

use super::breaker::BreakerSettings;
use super::enforcer::{BreakerConfig, Enforcer};
use super::mode::Mode;
use super::quota_headers::IetfDraft;
use super::rule::Rule;
use super::service::RateLimit;
use crate::denied::Denied;

/// A layer that limits the rate of requests.
///
/// A request that exceeds a limit receives a 429 with `Retry-After`, and does not reach the inner service. The header
/// is rounded up to whole seconds, and omitted if the request cannot succeed after any wait. A denial because Redis is
/// unavailable is a 503. For a gRPC server, see [`grpc_status`](Self::grpc_status). Every denial has
/// `Cache-Control: no-store`.
///
/// All services that are created from a layer or from its clones share the same limits.
#[derive(Clone)]
pub struct RateLimitLayer(Arc<Enforcer>);

/// The request counts of a [`RateLimitLayer`]. For token counts, use the statistics of each rule's limiter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerStats {
    /// The number of requests that were denied, or that a dry run would have denied.
    pub refused: u64,
    /// The number of requests that found a circuit breaker open.
    pub fallbacks: u64,
    /// The number of requests that are currently delayed.
    pub waiting: usize,
}

impl RateLimitLayer {
    /// Creates a layer that enforces `rule`.
    pub fn new(rule: Rule) -> Self {
        Self(Arc::new(Enforcer::new())).rule(rule)
    }

    /// Applies `update` to this layer only. Existing clones and services retain their settings.
    fn reconfigure(mut self, update: impl FnOnce(&mut Enforcer)) -> Self {
        Arc::make_mut(&mut self.0).reconfigure(update);
        self
    }

    /// Adds a rule. A request is charged to all of the rules or to none.
    ///
    /// The rules on Redis are charged last, in one atomic step. If they deny the request, the local rules are refunded.
    ///
    /// # Panics
    ///
    /// Panics if the layer has several rules on Redis that are not all in one group, or has more than 12 of them.
    #[must_use]
    #[track_caller]
    pub fn rule(self, rule: Rule) -> Self {
        let layer = self.reconfigure(|enforcer| enforcer.rules.push(rule));
        layer.0.rules.assert_single_remote_group();
        layer
    }

    /// Sets how a request that exceeds a limit is handled. The default is [`Mode::Refuse`].
    #[must_use]
    pub fn mode(self, mode: Mode) -> Self {
        self.reconfigure(|enforcer| enforcer.mode = mode)
    }

    /// Exempts the requests for which `predicate` returns `true`, such as health checks, from every rule.
    #[must_use]
    pub fn exempt(self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.reconfigure(|enforcer| enforcer.exempt_predicate = Some(Arc::new(predicate)))
    }

    /// Sets the status of a denial, for example to 503. The default is 429.
    #[must_use]
    pub fn status(self, status: StatusCode) -> Self {
        self.reconfigure(|enforcer| enforcer.denial_status = status)
    }

    /// Denies gRPC calls with `RESOURCE_EXHAUSTED`, or with `UNAVAILABLE` if Redis is down, and a retry pushback.
    ///
    /// A gRPC call is a `POST` whose content type starts with `application/grpc`. Other requests get the usual
    /// denial. The protocol requires the HTTP status 200, which is [unsafe on some endpoints](crate::guide::http#tonic).
    #[must_use]
    pub fn grpc_status(self) -> Self {
        self.reconfigure(|enforcer| enforcer.sends_grpc_status = true)
    }

    /// Builds the response to a denied request with `build_response`. The layer adds `Retry-After` and
    /// `Cache-Control: no-store` if they are absent.
    #[must_use]
    pub fn respond_with(
        self,
        build_response: impl Fn(&Parts, Denied) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        self.reconfigure(|enforcer| enforcer.denial_responder = Some(Arc::new(build_response)))
    }

    /// Adds `X-RateLimit-Limit`, `-Remaining` and `-Reset` to each response, for the most restrictive limit.
    ///
    /// That limit is the rule or ancestor limiter with the fewest remaining requests. The headers report its burst, its
    /// balance, and the seconds until it is full. If an inner layer denied the request or reported a more restrictive
    /// limit, its headers are retained. A dry run adds no headers.
    ///
    /// For a rule on Redis, the headers cost each admitted request a second round trip. A denial by such a rule has no
    /// reset time, and has no quota headers if the request's cost is greater than 1.
    #[must_use]
    pub fn quota_headers(self) -> Self {
        self.reconfigure(|enforcer| enforcer.header_formats.has_x_ratelimit = true)
    }

    /// Adds the IETF `RateLimit-Policy` and `RateLimit` headers, in the syntax of `draft`.
    ///
    /// They report the same limit as [`quota_headers`](Self::quota_headers), and a layer may send both sets. A bucket's
    /// policy is reported as its burst per refill time, scaled up to whole seconds, so `4/s,burst=20` is
    /// `"20-in-5s";q=20;w=5`. The time in `RateLimit` is the time until the limit is full, or a denial's `Retry-After`.
    #[must_use]
    pub fn ietf_headers(self, draft: IetfDraft) -> Self {
        self.reconfigure(|enforcer| enforcer.header_formats.ietf_draft = Some(draft))
    }

    /// Adds a circuit breaker to each [global](Rule::global) rule. It opens once requests have found that rule's limit
    /// exhausted for `trip_delay`.
    ///
    /// While a breaker is open, every request that its rule would charge immediately receives the response that `fallback`
    /// builds. The first such request after `cooldown` is a probe: if its tokens are available the breaker closes, and
    /// otherwise it stays open for another `cooldown`. A keyed rule has no breaker, so a client that exhausts its own limit
    /// does not affect other clients.
    #[must_use]
    pub fn breaker(
        self,
        trip_delay: Duration,
        cooldown: Duration,
        fallback: impl Fn(&Parts) -> Response<Bytes> + Send + Sync + 'static,
    ) -> Self {
        let config = BreakerConfig {
            settings: BreakerSettings { trip_delay, cooldown },
            fallback_responder: Arc::new(fallback),
        };
        self.reconfigure(|enforcer| enforcer.breaker_config = Some(config))
    }

    /// Returns the request counts, which the layer shares with its clones.
    pub fn stats(&self) -> LayerStats {
        let state = &self.0.state;
        LayerStats {
            refused: state.denial_count.load(Relaxed),
            fallbacks: state.fallback_count.load(Relaxed),
            waiting: state.waiting_count.load(Relaxed),
        }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit { inner, enforcer: Arc::clone(&self.0) }
    }
}

impl fmt::Debug for RateLimitLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
