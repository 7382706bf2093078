//! Requests and rules for tests that call the HTTP layer directly.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;
use tokio::time::sleep;

use axum::body::Body;
use axum::http::{Request, Response};
use tokio_shaper::Keyed;
use tokio_shaper::http::{KeyBy, RateLimitLayer, ResponseBody, Rule};
use tower::{Layer, ServiceExt, service_fn};

pub fn build_request(peer: &str, headers: &[(&str, &[u8])]) -> Request<()> {
    let builder = Request::get("/").extension(SocketAddr::new(peer.parse().unwrap(), fastrand::u16(..)));
    headers.iter().fold(builder, |builder, &(name, value)| builder.header(name, value)).body(()).unwrap()
}

pub async fn send_request(layer: &RateLimitLayer, request: Request<()>) -> Response<ResponseBody<Body>> {
    let service = service_fn(|_| async { Ok::<_, Infallible>(Response::new(Body::from("hello"))) });
    layer.layer(service).oneshot(request).await.unwrap()
}

pub async fn fetch_status(layer: &RateLimitLayer, peer: &str) -> u16 {
    send_request(layer, build_request(peer, &[])).await.status().as_u16()
}

pub fn get_header<B>(response: &Response<B>, name: &str) -> Option<String> {
    response.headers().get(name).map(|value| value.to_str().unwrap().to_owned())
}

pub fn new_keyed_rule(policy: &str, key: KeyBy) -> Rule {
    Rule::keyed(Keyed::new(policy.parse().unwrap()), key)
}

pub fn count_only_failures(rule: Rule) -> Rule {
    rule.count_when(|response| response.status == 401)
}

/// Sends a request to a service that responds with `status` after `delay`. A `status` of 0 makes the service
/// fail, in which case this returns `None`.
pub async fn send_delayed_request(
    layer: &RateLimitLayer,
    status: u16,
    delay: Duration,
) -> Option<Response<()>> {
    let server = service_fn(move |_| async move {
        sleep(delay).await;
        Response::builder().status(status).body(Body::empty())
    });
    Some(layer.layer(server).oneshot(build_request("192.0.2.1", &[])).await.ok()?.map(drop))
}

/// Calls `send_delayed_request` and returns the response's status, or 0 if the service failed.
pub async fn attempt_login(layer: &RateLimitLayer, status: u16, delay: Duration) -> u16 {
    send_delayed_request(layer, status, delay).await.map_or(0, |response| response.status().as_u16())
}
