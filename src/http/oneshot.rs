//! Support for services that call their inner service from a future, after a wait.

use std::future::poll_fn;
use std::pin::Pin;

use tower_service::Service;

pub(super) type BoxFuture<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// Waits until `service` is ready, and calls it once.
///
/// A delayed request passes a clone that is not yet ready, so that it holds none of the service's capacity during the
/// delay.
pub(super) async fn call_when_ready<S: Service<R>, R>(
    mut service: S,
    request: R,
) -> Result<S::Response, S::Error> {
    poll_fn(|cx| service.poll_ready(cx)).await?;
    service.call(request).await
}
