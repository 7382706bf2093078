//! The [`RateLimit`] service and its response future.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::enforcer::{AdmittedRequest, Disposition, Enforcer};
use crate::denied::Denied;
use crate::http::oneshot::{BoxFuture, call_when_ready};
use crate::http::response_body::ResponseBody;

/// The service that a [`RateLimitLayer`](super::RateLimitLayer) creates.
///
/// It is ready when the inner service is ready. A request that is denied, is delayed or needs a call to Redis releases
/// that readiness, so it holds no permit of an inner `ConcurrencyLimit` or `Buffer`. If the request is admitted later,
/// it waits for readiness again.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) enforcer: Arc<Enforcer>,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    In: Send + 'static,
    Out: Send + 'static,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = RateLimitFuture<S::Future, Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let fast_path_result = if self.enforcer.has_fast_path {
            self.enforcer.rules.try_fast_path(&(&request).into())
        } else {
            None
        };
        let state = match fast_path_result {
            Some(Ok(())) => RateLimitState::Forwarded { future: self.inner.call(request), inspection: None },
            _ => self.call_slow_path(request, fast_path_result.and_then(Result::err)),
        };
        RateLimitFuture { state }
    }
}

impl<S: Clone> RateLimit<S> {
    /// Handles a request that the fast path did not admit. `fast_path_denial` is `None` if it made no decision.
    #[inline(never)]
    fn call_slow_path<In, Out>(
        &mut self,
        request: Request<In>,
        fast_path_denial: Option<Denied>,
    ) -> RateLimitState<S::Future, Out, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>> + Send + 'static,
        S::Future: Send,
        In: Send + 'static,
        Out: Send + 'static,
    {
        let (parts, body) = request.into_parts();
        let disposition = match fast_path_denial {
            // The charges are needed only for quota headers and remote rules, and the fast path has neither.
            Some(denied) => self
                .enforcer
                .deny_request(&parts, &[], denied)
                .map_or(Disposition::Forward, Disposition::Respond),
            None => self.enforcer.evaluate_request(&parts),
        };
        if matches!(disposition, Disposition::Respond(_) | Disposition::Wait { .. }) {
            // A clone is not ready, so replacing the service releases whatever `poll_ready` reserved.
            self.inner = self.inner.clone();
        }
        let future: BoxFuture<_> = match disposition {
            Disposition::Forward => {
                return RateLimitState::Forwarded {
                    inspection: None,
                    future: self.inner.call(Request::from_parts(parts, body)),
                };
            }
            Disposition::Respond(response) => Box::pin(async { Ok(response.map(ResponseBody::from_bytes)) }),
            Disposition::ForwardAndInspect(admitted) => {
                return RateLimitState::Forwarded {
                    inspection: Some(Box::new(Inspection { enforcer: Arc::clone(&self.enforcer), admitted })),
                    future: self.inner.call(Request::from_parts(parts, body)),
                };
            }
            Disposition::Wait { charges, local_result } => {
                let Self { inner, enforcer } = self.clone();
                Box::pin(async move {
                    // It is `None` for a denied request that a dry run forwards.
                    let admission = match enforcer.wait_for_admission(&charges, local_result).await {
                        Ok(admission) => Some(admission),
                        Err(denied) => match enforcer.deny_request(&parts, &charges, denied) {
                            Some(response) => return Ok(response.map(ResponseBody::from_bytes)),
                            None => None,
                        },
                    };
                    let request = Request::from_parts(parts, body);
                    let (mut response, body) = call_when_ready(inner, request).await?.into_parts();
                    if let Some((admitted, remote_grants)) = admission {
                        enforcer.finish_response(admitted, remote_grants, &mut response).await;
                    }
                    Ok(Response::from_parts(response, ResponseBody::from_inner(body)))
                })
            }
        };
        RateLimitState::Boxed { future }
    }
}

/// What [`Enforcer::finish_local_response`] needs once the inner service has responded.
struct Inspection {
    enforcer: Arc<Enforcer>,
    admitted: AdmittedRequest,
}

pin_project! {
    /// The response future of a [`RateLimit`]. Dropping it during a delay removes the request from the wait queue.
    pub struct RateLimitFuture<F, B, E> {
        #[pin]
        state: RateLimitState<F, B, E>,
    }
}

pin_project! {
    #[project = RateLimitStateProjection]
    enum RateLimitState<F, B, E> {
        // `inspection` is `None` if the response needs none, and the request then allocates nothing.
        Forwarded { #[pin] future: F, inspection: Option<Box<Inspection>> },
        Boxed { future: BoxFuture<Result<Response<ResponseBody<B>>, E>> },
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for RateLimitFuture<F, B, E> {
    type Output = Result<Response<ResponseBody<B>>, E>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            RateLimitStateProjection::Forwarded { future, inspection: None } => {
                future.poll(cx).map_ok(|response| response.map(ResponseBody::from_inner))
            }
            RateLimitStateProjection::Forwarded { future, inspection } => {
                poll_and_inspect(future, inspection, cx)
            }
            RateLimitStateProjection::Boxed { future } => future.as_mut().poll(cx),
        }
    }
}

/// Not inlined, so that the code for a response that needs no inspection stays small.
#[inline(never)]
fn poll_and_inspect<B, E>(
    future: Pin<&mut impl Future<Output = Result<Response<B>, E>>>,
    inspection: &mut Option<Box<Inspection>>,
    cx: &mut Context<'_>,
) -> Poll<Result<Response<ResponseBody<B>>, E>> {
    let result = ready!(future.poll(cx));
    let inspection = inspection.take();
    let (mut response, body) = result?.into_parts();
    if let Some(mut inspection) = inspection {
        inspection.enforcer.finish_local_response(&mut inspection.admitted, &mut response);
    }
    Poll::Ready(Ok(Response::from_parts(response, ResponseBody::from_inner(body))))
}

impl<F, B, E> fmt::Debug for RateLimitFuture<F, B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RateLimitFuture").finish_non_exhaustive()
    }
}
