//! [`BandwidthLayer`] and its service, which throttle request and response bodies.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::body::ThrottledBody;
use crate::client_key::ClientKey;
use crate::http::key::{KeyBy, KeyError};
use crate::http::response_body::ResponseBody;
use crate::keyed::Keyed;
use crate::limiter::Limiter;

/// A layer that throttles request bodies, response bodies or both, in a server or a client.
///
/// ```
/// use tokio_shaper::http::{BandwidthLayer, KeyBy};
/// use tokio_shaper::{Keyed, Limiter};
///
/// # fn main() -> Result<(), tokio_shaper::ParseError> {
/// let layer = BandwidthLayer::new()
///     .responses_by(Keyed::new("1MB/s".parse()?), KeyBy::address())
///     .requests(Limiter::new("10MB/s".parse()?));
/// let app: axum::Router = axum::Router::new().layer(layer);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
pub struct BandwidthLayer {
    request_source: Option<Arc<LimiterSource>>,
    response_source: Option<Arc<LimiterSource>>,
}

/// Selects the limiter for the bodies in one direction.
#[derive(Debug)]
enum LimiterSource {
    Shared(Limiter),
    Keyed(Keyed<ClientKey>, KeyBy),
}

impl LimiterSource {
    fn resolve_limiter(&self, request: &Parts) -> Result<Limiter, KeyError> {
        match self {
            Self::Shared(limiter) => Ok(limiter.clone()),
            Self::Keyed(keyed, key_by) => Ok(keyed.limiter(&key_by.extract_key(&request.into())?)),
        }
    }
}

/// The limiters for one request and its response. `None` leaves a body unthrottled.
struct BodyLimiters {
    request_limiter: Option<Limiter>,
    response_limiter: Option<Limiter>,
}

impl BandwidthLayer {
    /// Creates a layer that throttles neither direction.
    pub fn new() -> Self {
        Self::default()
    }

    /// Charges all request bodies to `limiter`, at one token per byte.
    #[must_use]
    pub fn requests(self, limiter: Limiter) -> Self {
        Self { request_source: Some(Arc::new(LimiterSource::Shared(limiter))), ..self }
    }

    /// Charges all response bodies to `limiter`, at one token per byte.
    #[must_use]
    pub fn responses(self, limiter: Limiter) -> Self {
        Self { response_source: Some(Arc::new(LimiterSource::Shared(limiter))), ..self }
    }

    /// Charges each request body to the key of `keyed` that `key_by` extracts.
    ///
    /// A request without a key is handled as in [`responses_by`](Self::responses_by).
    #[must_use]
    pub fn requests_by(self, keyed: Keyed<ClientKey>, key_by: KeyBy) -> Self {
        Self { request_source: Some(Arc::new(LimiterSource::Keyed(keyed, key_by))), ..self }
    }

    /// Charges each response body to the key of `keyed` that `key_by` extracts from the request.
    ///
    /// If `key_by` requires a peer address and the request has none, the layer responds with a 500 that explains how to
    /// supply it. If the header of `key_by` is repeated with different values, it responds with a 400.
    #[must_use]
    pub fn responses_by(self, keyed: Keyed<ClientKey>, key_by: KeyBy) -> Self {
        Self { response_source: Some(Arc::new(LimiterSource::Keyed(keyed, key_by))), ..self }
    }

    fn resolve_limiters(&self, request: &Parts) -> Result<BodyLimiters, KeyError> {
        let resolve_limiter = |source: &Option<Arc<LimiterSource>>| {
            source.as_ref().map(|source| source.resolve_limiter(request)).transpose()
        };
        Ok(BodyLimiters {
            request_limiter: resolve_limiter(&self.request_source)?,
            response_limiter: resolve_limiter(&self.response_source)?,
        })
    }
}

impl<S> Layer<S> for BandwidthLayer {
    type Service = Bandwidth<S>;

    fn layer(&self, inner: S) -> Bandwidth<S> {
        Bandwidth { inner, layer: self.clone() }
    }
}

/// The service that a [`BandwidthLayer`] creates.
#[derive(Clone, Debug)]
pub struct Bandwidth<S> {
    inner: S,
    layer: BandwidthLayer,
}

impl<S: Service<Request<ThrottledBody<In>>, Response = Response<Out>>, In, Out> Service<Request<In>>
    for Bandwidth<S>
{
    type Response = Response<ResponseBody<ThrottledBody<Out>>>;
    type Error = S::Error;
    type Future = BandwidthFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (parts, body) = request.into_parts();
        let state = match self.layer.resolve_limiters(&parts) {
            Ok(BodyLimiters { request_limiter, response_limiter }) => {
                let request = Request::from_parts(parts, ThrottledBody::new(body, request_limiter));
                BandwidthState::Forwarded { future: self.inner.call(request), response_limiter }
            }
            Err(error) => BandwidthState::Failed { error },
        };
        BandwidthFuture { state }
    }
}

pin_project! {
    /// The response future of a [`Bandwidth`].
    #[derive(Debug)]
    pub struct BandwidthFuture<F> {
        #[pin]
        state: BandwidthState<F>,
    }
}

pin_project! {
    #[project = BandwidthStateProjection]
    #[derive(Debug)]
    enum BandwidthState<F> {
        Forwarded { #[pin] future: F, response_limiter: Option<Limiter> },
        Failed { error: KeyError },
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for BandwidthFuture<F> {
    type Output = Result<Response<ResponseBody<ThrottledBody<B>>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(Ok(match self.project().state.project() {
            BandwidthStateProjection::Forwarded { future, response_limiter } => ready!(future.poll(cx))?
                .map(|body| ResponseBody::from_inner(ThrottledBody::new(body, response_limiter.take()))),
            BandwidthStateProjection::Failed { error } => error.into_response().map(ResponseBody::from_bytes),
        }))
    }
}
