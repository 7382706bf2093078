//! Checks that a request is keyed by the address that a trusted proxy appends, for any forwarding header
//! value that the client sends.
#![no_main]

use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::LazyLock;

use http::{HeaderValue, Request, Response};
use tokio_shaper::http::{Forwarding, KeyBy, RateLimitLayer, Rule};
use tokio_shaper::{ClientKey, Keyed};
use tower::{Layer, Service, service_fn};

const CLIENT_IP: [u8; 4] = [198, 51, 100, 7];

static KEYED_LIMITER: LazyLock<Keyed<ClientKey>> = LazyLock::new(|| Keyed::new("1/day".parse().unwrap()));

/// Sends a request from a trusted proxy with the header `name: value`, and returns whether it is charged to
/// `CLIENT_IP`. Returns `None` if `value` is not a valid header value.
fn is_charged(forwarding: &Forwarding, name: &str, value: &[u8]) -> Option<bool> {
    let key = KeyBy::address_behind(forwarding.clone(), ["10.0.0.0/8".parse().unwrap()]);
    let inner = service_fn(|_| std::future::ready(Ok::<_, Infallible>(Response::new(()))));
    let request = Request::get("/").header(name, HeaderValue::from_bytes(value).ok()?);
    let request = request.extension(SocketAddr::from(([10, 0, 0, 1], 1))).body(()).unwrap();
    let client = ClientKey::from(IpAddr::from(CLIENT_IP));
    KEYED_LIMITER.reset(&client);
    drop(RateLimitLayer::new(Rule::keyed(KEYED_LIMITER.clone(), key)).layer(inner).call(request));
    Some(KEYED_LIMITER.available(&client) == 0)
}

libfuzzer_sys::fuzz_target!(|client_value: &[u8]| {
    // A proxy also quotes the client's own `Host`, with its quotes and backslashes escaped.
    let escaped_host = Vec::from_iter(client_value.iter().flat_map(|byte| match byte {
        b'"' | b'\\' => vec![b'\\', *byte],
        _ => vec![*byte],
    }));
    for (forwarding, name, proxy_suffix) in [
        (Forwarding::XForwardedFor, "x-forwarded-for", b", 198.51.100.7:443, 10.0.0.2".to_vec()),
        (
            Forwarding::Forwarded,
            "forwarded",
            b", for=\"198.51.100.7:443\";proto=https, for=10.0.0.2".to_vec(),
        ),
        (
            Forwarding::Forwarded,
            "forwarded",
            [b", for=198.51.100.7;host=\"", &escaped_host[..], b"\""].concat(),
        ),
    ] {
        is_charged(&forwarding, name, client_value);
        assert_ne!(
            is_charged(&forwarding, name, &[client_value, &proxy_suffix].concat()),
            Some(false),
            "{name}"
        );
    }
});
