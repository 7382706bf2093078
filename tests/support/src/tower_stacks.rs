//! Service stacks that combine a layer under test with one of tower's layers.

use axum::body::Body;
use axum::http::{Request, Response};
use futures_util::stream::{FuturesOrdered, StreamExt};
use tokio::time::{sleep, timeout};
use tokio_shaper::http::RateLimitLayer;
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, Service, ServiceBuilder, ServiceExt, service_fn};

use crate::http::build_request;
use crate::paused::{ms, secs};

pub type Stack = BoxCloneService<Request<()>, Response<Body>, BoxError>;

pub const CLIENT_ADDRESS: &str = "192.0.2.1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TowerLayer {
    ConcurrencyLimit,
    Buffer,
    Timeout,
    /// Wraps a `ConcurrencyLimit`, because `LoadShed` has no effect on a service that is always ready.
    LoadShed,
}

impl TowerLayer {
    pub fn wrap(self, inner: Stack) -> Stack {
        match self {
            Self::ConcurrencyLimit => Stack::new(ServiceBuilder::new().concurrency_limit(1).service(inner)),
            Self::Buffer => Stack::new(ServiceBuilder::new().buffer(1).service(inner)),
            Self::Timeout => Stack::new(ServiceBuilder::new().timeout(secs(30)).service(inner)),
            Self::LoadShed => {
                Stack::new(ServiceBuilder::new().load_shed().concurrency_limit(1).service(inner))
            }
        }
    }
}

pub fn new_inner_service() -> Stack {
    Stack::new(service_fn(|_| async {
        sleep(ms(10)).await;
        Ok(Response::new(Body::empty()))
    }))
}

pub fn with_rate_limit(layer: &RateLimitLayer, inner: Stack) -> Stack {
    Stack::new(layer.layer(inner).map_response(|response| response.map(Body::new)))
}

/// Calls `stack`, or a clone of it if `uses_clone` is set. The returned future yields the status, or 0 for an
/// error.
pub async fn call_stack(
    stack: &mut Stack,
    uses_clone: bool,
    peer: &str,
) -> impl Future<Output = u16> + use<> {
    let mut clone = stack.clone();
    let service = if uses_clone { &mut clone } else { stack };
    let response = service.ready().await.unwrap().call(build_request(peer, &[]));
    // Spawn the response future, as a server does, so that it is polled while the next request waits for
    // readiness.
    let task = tokio::spawn(async { response.await.map_or(0, |response| response.status().as_u16()) });
    async { task.await.unwrap() }
}

/// Asserts that `wrap_under_test`, above or below each `TowerLayer`, serves three sequential requests and
/// then three concurrent ones. Only `LoadShed` may fail some of the concurrent requests.
pub async fn assert_responds_in_every_stack(name: &str, wrap_under_test: impl Fn(Stack) -> Stack) {
    for tower_layer in
        [TowerLayer::ConcurrencyLimit, TowerLayer::Buffer, TowerLayer::Timeout, TowerLayer::LoadShed]
    {
        for (is_above, uses_clone) in [(true, true), (true, false), (false, true), (false, false)] {
            let case = format!("{name}, {tower_layer:?}, is_above: {is_above}, uses_clone: {uses_clone}");
            let mut stack = if is_above {
                wrap_under_test(tower_layer.wrap(new_inner_service()))
            } else {
                tower_layer.wrap(wrap_under_test(new_inner_service()))
            };
            let send_requests = async {
                for _ in 0..3 {
                    assert_eq!(call_stack(&mut stack, uses_clone, CLIENT_ADDRESS).await.await, 200, "{case}");
                }
                let mut responses = FuturesOrdered::new();
                for _ in 0..3 {
                    responses.push_back(call_stack(&mut stack, uses_clone, CLIENT_ADDRESS).await);
                }
                let statuses: Vec<_> = responses.collect().await;
                let is_served =
                    |&status: &u16| status == 200 || status == 0 && tower_layer == TowerLayer::LoadShed;
                assert!(statuses.contains(&200), "{case}: {statuses:?}");
                assert!(statuses.iter().all(is_served), "{case}: {statuses:?}");
            };
            timeout(secs(60), send_requests).await.unwrap_or_else(|_| panic!("timed out after 60 s: {case}"));
        }
    }
}
