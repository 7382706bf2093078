//! [`PaceLayer`] and its service, which pace a client's requests.

use std::borrow::Cow;
use std::fmt;
use std::future::poll_fn;
use std::hash::Hash;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::Duration;

use http::header::HOST;
use http::request::Parts;
use http::{HeaderMap, Request, Response, StatusCode};
use tower_layer::Layer;
use tower_service::Service;

use super::advice::Advice;
use super::follower::{FollowedLimits, FollowerSettings};
use super::key_histories::KeyHistories;
use crate::http::oneshot::BoxFuture;
use crate::keyed::Keyed;
use crate::limiter::{BalanceCheckpoint, Limiter};
use crate::sys::lock;

/// How long a request initially holds the inner service's readiness while it waits for a token. The time is bounded
/// because requests to other keys may need that capacity.
const INITIAL_READINESS_TIMEOUT: Duration = Duration::from_secs(1);

/// A layer that acquires a token before each request, and applies the limits that the server reports, as a
/// [`Follower`](super::Follower) does.
///
/// It never retries, so the caller still receives a 429. Put a retry layer outside it, so that each attempt is paced.
///
/// With the `reqwest` feature, it is also a middleware for `reqwest_middleware`. Add it after the retry middleware.
#[derive(Clone)]
pub struct PaceLayer(Arc<PaceConfig>);

#[derive(Clone)]
struct PaceConfig {
    scope: PaceScope,
    settings: FollowerSettings,
}

/// Which requests share a limiter and a response history.
#[derive(Clone)]
enum PaceScope {
    AllRequests(FollowedLimits),
    PerKey(Arc<LimitsResolver>),
}

type LimitsResolver = dyn Fn(&Parts) -> FollowedLimits + Send + Sync;

// The key function runs before any state is modified, so a panic in it cannot break an invariant.
impl UnwindSafe for PaceScope {}
impl RefUnwindSafe for PaceScope {}

impl PaceLayer {
    fn from_scope(scope: PaceScope) -> Self {
        Self(Arc::new(PaceConfig { scope, settings: FollowerSettings::default() }))
    }

    /// Creates a layer that charges the requests to all hosts to `limiter`.
    pub fn new(limiter: Limiter) -> Self {
        Self::from_scope(PaceScope::AllRequests(FollowedLimits::new(limiter, Arc::default())))
    }

    /// Creates a layer with one limit per host. A key is the lowercase host and the port, such as `example.com:443`.
    pub fn per_host(keyed: Keyed<String>) -> Self {
        Self::per_key(keyed, extract_host_key)
    }

    /// Creates a layer that charges each request to the key of `keyed` that `key_function` returns, such as a route.
    ///
    /// A response pauses or lowers only the key of its request. To limit all keys together as well, give `keyed` a parent.
    /// The [guide](crate::guide::apis#limits-per-route) has examples for GitHub and Discord.
    ///
    /// ```
    /// use tokio_shaper::Keyed;
    /// use tokio_shaper::http::PaceLayer;
    ///
    /// let layer = PaceLayer::per_key(Keyed::new("10/s".parse().unwrap()), |request| request.method.clone());
    /// ```
    pub fn per_key<K>(keyed: Keyed<K>, key_function: impl Fn(&Parts) -> K + Send + Sync + 'static) -> Self
    where
        K: Hash + Eq + Clone + Send + 'static,
    {
        let histories = Mutex::new(KeyHistories::new());
        Self::from_scope(PaceScope::PerKey(Arc::new(move |request| {
            let key = key_function(request);
            let limiter = keyed.limiter(&key);
            FollowedLimits::new(limiter, lock(&histories).get_or_insert(key))
        })))
    }

    /// Sets the [`max_pause`](super::Follower::max_pause) of the layer's follower.
    #[must_use]
    pub fn max_pause(mut self, max_pause: Duration) -> Self {
        Arc::make_mut(&mut self.0).settings.max_pause = max_pause;
        self
    }

    /// Parses responses with `parse_response` instead of [`Advice::read`], to which it may delegate.
    #[must_use]
    #[doc(alias = "header_parser")]
    pub fn dialect(
        mut self,
        parse_response: impl Fn(StatusCode, &HeaderMap) -> Advice + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).settings.parse_response = Arc::new(parse_response);
        self
    }
}

impl fmt::Debug for PaceLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PaceLayer").field("max_pause", &self.0.settings.max_pause).finish_non_exhaustive()
    }
}

impl<S> Layer<S> for PaceLayer {
    type Service = Pace<S>;

    fn layer(&self, inner: S) -> Pace<S> {
        Pace { inner, layer: self.clone() }
    }
}

/// The service that a [`PaceLayer`] creates.
///
/// A request consumes its token only when the inner service is ready for it. If its future is dropped before then, it
/// consumes nothing.
#[derive(Clone, Debug)]
pub struct Pace<S> {
    inner: S,
    layer: PaceLayer,
}

impl<S, In, Out> Service<Request<In>> for Pace<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    In: Send + 'static,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = BoxFuture<Result<Response<Out>, S::Error>>;

    /// Always ready. Each response future polls a clone of the inner service for readiness once a token is available.
    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut inner = self.inner.clone();
        let config = Arc::clone(&self.layer.0);
        let (parts, body) = request.into_parts();
        Box::pin(async move {
            let limits = match &config.scope {
                PaceScope::AllRequests(limits) => Cow::Borrowed(limits),
                PaceScope::PerKey(resolve_limits) => Cow::Owned(resolve_limits(&parts)),
            };
            let limiter = &limits.request_limiter;
            // A loop of requests that never wait must still yield to other tasks.
            tokio::task::coop::consume_budget().await;
            let attempt = poll_fn(|cx| Poll::Ready(try_consume_token(&mut inner, limiter, cx))).await?;
            let checkpoint = match attempt {
                Ok(checkpoint) => checkpoint,
                Err(cause) => {
                    // The box keeps the state of a wait out of the future of a request that does not wait.
                    inner = Box::pin(wait_for_token_and_readiness(inner, limiter, cause)).await?;
                    limiter.checkpoint_balance()
                }
            };
            let record = limits.record_request(checkpoint);
            let response = inner.call(Request::from_parts(parts, body)).await?;
            limits.apply_response(&config.settings, &record, response.status(), response.headers());
            Ok(response)
        })
    }
}

/// Why a request cannot be sent yet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WaitCause {
    NoToken,
    ServiceNotReady,
}

/// Consumes one token of `limiter` if it is available now and `service` is ready now.
fn try_consume_token<S: Service<R>, R>(
    service: &mut S,
    limiter: &Limiter,
    cx: &mut Context<'_>,
) -> Result<Result<BalanceCheckpoint, WaitCause>, S::Error> {
    let Some(checkpoint) = limiter.try_debit_with_checkpoint() else { return Ok(Err(WaitCause::NoToken)) };
    let readiness = service.poll_ready(cx);
    if !matches!(readiness, Poll::Ready(Ok(()))) {
        limiter.refund_checkpoint(checkpoint);
    }
    Ok(if readiness?.is_ready() { Ok(checkpoint) } else { Err(WaitCause::ServiceNotReady) })
}

/// Returns `service`, or a clone of it, that is ready at the moment at which one token of `limiter` is consumed.
async fn wait_for_token_and_readiness<S: Service<R> + Clone, R>(
    mut service: S,
    limiter: &Limiter,
    mut cause: WaitCause,
) -> Result<S, S::Error> {
    let mut readiness_timeout = INITIAL_READINESS_TIMEOUT;
    loop {
        if cause == WaitCause::NoToken {
            // Wait for the token first, and refund it unless the service is ready immediately.
            let grant = limiter.reserve(1..=1).await;
            match poll_fn(|cx| Poll::Ready(service.poll_ready(cx))).await {
                Poll::Ready(Ok(())) => return Ok(service),
                Poll::Ready(Err(error)) => {
                    grant.settle(0);
                    return Err(error);
                }
                Poll::Pending => grant.settle(0),
            }
        }
        // Then wait in the opposite order, holding the readiness for at most `readiness_timeout`.
        poll_fn(|cx| service.poll_ready(cx)).await?;
        if limiter.acquire_within(1, readiness_timeout).await.is_ok() {
            return Ok(service);
        }
        // A clone is not ready, so replacing the service releases its capacity.
        service = service.clone();
        cause = WaitCause::NoToken;
        // Making a service ready may be expensive, so the timeout grows to limit the number of attempts.
        readiness_timeout = readiness_timeout.saturating_mul(4);
    }
}

/// Returns the key for the authority of the URI, or else for the `Host` header. It is empty if there is neither.
fn extract_host_key(request: &Parts) -> String {
    let parse_host_header = || request.headers.get(HOST)?.as_bytes().try_into().ok();
    let Some(authority) = request.uri.authority().cloned().or_else(parse_host_header) else {
        return String::new();
    };
    let default_port = if request.uri.scheme_str() == Some("https") { 443 } else { 80 };
    format!("{}:{}", authority.host().to_ascii_lowercase(), authority.port_u16().unwrap_or(default_port))
}

/// Calls `resolve_limits` with the parts of `request`. The headers and `extensions` are moved there and back.
#[cfg(feature = "reqwest")]
fn resolve_reqwest_limits(
    resolve_limits: &LimitsResolver,
    request: &mut reqwest_middleware::reqwest::Request,
    extensions: &mut http::Extensions,
) -> FollowedLimits {
    let (mut parts, ()) = Request::new(()).into_parts();
    parts.method = request.method().clone();
    // reqwest itself rejects a URL that is not a valid URI.
    parts.uri = request.url().as_str().parse().unwrap_or_default();
    parts.version = request.version();
    parts.headers = std::mem::take(request.headers_mut());
    parts.extensions = std::mem::take(extensions);
    let limits = resolve_limits(&parts);
    *request.headers_mut() = parts.headers;
    *extensions = parts.extensions;
    limits
}

#[cfg(feature = "reqwest")]
#[async_trait::async_trait]
impl reqwest_middleware::Middleware for PaceLayer {
    async fn handle(
        &self,
        mut request: reqwest_middleware::reqwest::Request,
        extensions: &mut http::Extensions,
        next: reqwest_middleware::Next<'_>,
    ) -> reqwest_middleware::Result<reqwest_middleware::reqwest::Response> {
        let limits = match &self.0.scope {
            PaceScope::AllRequests(limits) => Cow::Borrowed(limits),
            PaceScope::PerKey(resolve_limits) => {
                Cow::Owned(resolve_reqwest_limits(&**resolve_limits, &mut request, extensions))
            }
        };
        limits.request_limiter.acquire(1).await;
        let record = limits.record_request(limits.request_limiter.checkpoint_balance());
        let response = next.run(request, extensions).await?;
        limits.apply_response(&self.0.settings, &record, response.status(), response.headers());
        Ok(response)
    }
}
