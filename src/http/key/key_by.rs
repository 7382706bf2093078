//! [`KeyBy`], which selects the part of a request that identifies its client.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use http::request::Parts;
use http::{Extensions, HeaderName};
use ipnet::IpNet;

use super::forwarded::{Forwarding, Hop};
use super::header_key::extract_header_key;
use super::key_error::KeyError;
use super::proxies::TrustedProxies;
use crate::client_key::ClientKey;
use crate::http::request_view::RequestView;

/// Specifies how to extract a [`ClientKey`] from a request.
///
/// Requests whose selected header is absent or empty share the key [`ClientKey::MISSING`].
#[derive(Clone)]
pub struct KeyBy(KeySource);

type ExtensionExtractor = dyn Fn(&Extensions) -> Result<ClientKey, KeyError> + Send + Sync;
type CustomExtractor = dyn Fn(&Parts) -> Option<ClientKey> + Send + Sync;

#[derive(Clone)]
enum KeySource {
    Address { proxies: Option<Arc<TrustedProxies>>, ipv6_prefix_len: u8 },
    Header(HeaderName),
    Extension(Arc<ExtensionExtractor>),
    Custom(Arc<CustomExtractor>),
    Pair(Box<[KeyBy; 2]>),
}

impl KeyBy {
    /// Keys requests by the peer's address. Forwarding headers are ignored.
    ///
    /// The address comes from a `SocketAddr` in the request's extensions, or from axum's `ConnectInfo<SocketAddr>` or
    /// `MockConnectInfo`. If there is none, a layer responds with a 500 that explains how to supply it.
    pub fn address() -> Self {
        Self::from_proxies(None)
    }

    fn from_proxies(proxies: Option<TrustedProxies>) -> Self {
        Self(KeySource::Address {
            proxies: proxies.map(Arc::new),
            ipv6_prefix_len: ClientKey::MAX_IPV6_PREFIX_LEN,
        })
    }

    /// Keys requests by the nearest address that is not in `trusted`. The search starts at the peer, and continues
    /// through the entries of `header` from right to left.
    ///
    /// The [guide](crate::guide::http#behind-a-proxy) lists the settings of common proxies, and covers a header that is
    /// missing or invalid.
    ///
    /// ```
    /// use tokio_shaper::http::{Forwarding, KeyBy};
    ///
    /// let key_by = KeyBy::address_behind(Forwarding::XForwardedFor, ["10.0.0.0/8".parse().unwrap()]);
    /// ```
    pub fn address_behind(header: Forwarding, trusted: impl IntoIterator<Item = IpNet>) -> Self {
        Self::from_proxies(Some(TrustedProxies::new(header, trusted)))
    }

    /// Like [`address_behind`](Self::address_behind), for a server whose proxy connects over a Unix socket.
    ///
    /// Every request without a peer address is assumed to come from that proxy. A server that also listens on TCP must
    /// therefore supply the addresses of its TCP peers, or they could impersonate any client. `trusted` lists any further
    /// proxies, and may be empty.
    ///
    /// ```
    /// use tokio_shaper::http::{Forwarding, KeyBy};
    ///
    /// let key_by = KeyBy::address_behind_unix_socket(Forwarding::XForwardedFor, []);
    /// ```
    pub fn address_behind_unix_socket(header: Forwarding, trusted: impl IntoIterator<Item = IpNet>) -> Self {
        let mut proxies = TrustedProxies::new(header, trusted);
        proxies.trusts_unix_sockets = true;
        Self::from_proxies(Some(proxies))
    }

    /// Keys IPv6 clients by the first `prefix_len` bits of their address, instead of the
    /// [default](crate::guide::http#the-clients-address).
    ///
    /// To set a policy for one such network, create the [`ClientKey`] from the network's first address.
    ///
    /// # Panics
    ///
    /// Panics if `prefix_len` is not in `1..=64`, or if no part of the key is an address.
    #[must_use]
    #[track_caller]
    pub fn ipv6_prefix(mut self, prefix_len: u8) -> Self {
        assert!(
            (1..=ClientKey::MAX_IPV6_PREFIX_LEN).contains(&prefix_len),
            "`prefix_len` must be from 1 to 64, got {prefix_len}"
        );
        let has_address = self.0.set_ipv6_prefix_len(prefix_len);
        assert!(has_address, "`ipv6_prefix` requires a key that includes the client address");
        self
    }

    /// Returns the number of requests in which a trusted proxy's header was missing or contained no address.
    ///
    /// Clones share the count.
    pub fn unreadable_headers(&self) -> u64 {
        match &self.0 {
            KeySource::Address { proxies: Some(proxies), .. } => proxies.invalid_header_count(),
            KeySource::Pair(pair) => pair.iter().map(Self::unreadable_headers).sum(),
            _ => 0,
        }
    }

    /// Keys requests by the value of the header `name`, such as an API key.
    ///
    /// A client can send a different value with each request, so validate the value in an earlier layer, or also limit by
    /// address. The [guide](crate::guide::http#what-a-client-controls) specifies how a value is normalized.
    ///
    /// # Panics
    ///
    /// Panics if `name` is not a valid header name.
    #[track_caller]
    pub fn header(name: impl AsRef<str>) -> Self {
        let Ok(name) = name.as_ref().parse::<HeaderName>() else {
            panic!("`name` must be a valid header name, got {:?}", name.as_ref());
        };
        Self(KeySource::Header(name))
    }

    /// Keys requests by the route that axum matched, such as `/users/{id}`.
    #[cfg(feature = "axum")]
    pub fn route() -> Self {
        Self(KeySource::Extension(Arc::new(|extensions| {
            let route = extensions.get::<axum::extract::MatchedPath>();
            Ok(route.map_or(ClientKey::MISSING, |route| ClientKey::of(route.as_str())))
        })))
    }

    /// Keys requests by the extension of type `T` that an earlier layer inserted, such as the authenticated account.
    ///
    /// If the extension is absent, a layer responds with a 500, because the layers are probably in the wrong order. For
    /// an optional extension, use [`custom`](Self::custom).
    pub fn extension<T: Send + Sync + 'static>(
        to_key: impl Fn(&T) -> ClientKey + Send + Sync + 'static,
    ) -> Self {
        Self(KeySource::Extension(Arc::new(move |extensions| {
            extensions.get().map(&to_key).ok_or_else(KeyError::report_no_extension)
        })))
    }

    /// Keys requests by the result of `extract_key`. Requests for which it returns `None` share [`ClientKey::MISSING`].
    pub fn custom(extract_key: impl Fn(&Parts) -> Option<ClientKey> + Send + Sync + 'static) -> Self {
        Self(KeySource::Custom(Arc::new(extract_key)))
    }

    /// Keys requests by the combination of this key and `other`, such as an account and a route.
    #[must_use]
    pub fn and(self, other: Self) -> Self {
        Self(KeySource::Pair(Box::new([self, other])))
    }

    /// Whether [`extract_key`](Self::extract_key) calls [`RequestView::parts`].
    pub(in crate::http) fn needs_parts(&self) -> bool {
        match &self.0 {
            KeySource::Custom(_) => true,
            KeySource::Pair(pair) => pair.iter().any(Self::needs_parts),
            _ => false,
        }
    }

    /// Returns the key of `request`. The most common source, the peer address, is inlined so that its key stays in
    /// registers.
    #[inline(always)]
    pub(in crate::http) fn extract_key(&self, request: &RequestView<'_>) -> Result<ClientKey, KeyError> {
        let KeySource::Address { proxies: None, ipv6_prefix_len } = self.0 else {
            let key = self.extract_key_out_of_line(request)?;
            return Ok(key);
        };
        extract_peer_key(request, ipv6_prefix_len)
    }

    #[inline(never)]
    fn extract_key_out_of_line(&self, request: &RequestView<'_>) -> Result<ClientKey, KeyError> {
        match &self.0 {
            KeySource::Address { proxies: None, ipv6_prefix_len } => {
                extract_peer_key(request, *ipv6_prefix_len)
            }
            KeySource::Address { proxies: Some(proxies), ipv6_prefix_len } => {
                extract_forwarded_key(proxies, *ipv6_prefix_len, request)
            }
            KeySource::Header(name) => extract_header_key(name, request.headers),
            KeySource::Extension(extractor) => extractor(request.extensions),
            KeySource::Custom(extractor) => Ok(extractor(request.parts()).unwrap_or(ClientKey::MISSING)),
            KeySource::Pair(pair) => {
                let first_key = pair[0].extract_key_out_of_line(request)?;
                let second_key = pair[1].extract_key_out_of_line(request)?;
                Ok(first_key.and(second_key))
            }
        }
    }
}

impl KeySource {
    /// Sets the prefix length of every address in this source. Returns `false` if it contains no address.
    fn set_ipv6_prefix_len(&mut self, prefix_len: u8) -> bool {
        match self {
            Self::Address { ipv6_prefix_len, .. } => {
                *ipv6_prefix_len = prefix_len;
                true
            }
            Self::Pair(pair) => {
                let first_has_address = pair[0].0.set_ipv6_prefix_len(prefix_len);
                let second_has_address = pair[1].0.set_ipv6_prefix_len(prefix_len);
                first_has_address || second_has_address
            }
            Self::Header(_) | Self::Extension(_) | Self::Custom(_) => false,
        }
    }
}

#[inline(always)]
fn extract_peer_key(request: &RequestView<'_>, ipv6_prefix_len: u8) -> Result<ClientKey, KeyError> {
    match find_peer_address(request.extensions) {
        Some(SocketAddr::V4(peer)) => Ok(ClientKey::from_ipv4(*peer.ip())),
        Some(SocketAddr::V6(peer)) => Ok(ClientKey::from_ipv6(*peer.ip(), ipv6_prefix_len)),
        None => Err(KeyError::report_no_peer_address()),
    }
}

fn extract_forwarded_key(
    proxies: &TrustedProxies,
    ipv6_prefix_len: u8,
    request: &RequestView<'_>,
) -> Result<ClientKey, KeyError> {
    let peer = match find_peer_address(request.extensions) {
        Some(peer) => peer.ip().into(),
        None if proxies.trusts_unix_sockets => Hop::UnixSocket,
        None => return Err(KeyError::report_no_peer_address()),
    };
    Ok(match proxies.resolve_client(peer, request.headers) {
        Hop::V4(bits) => ClientKey::from_ipv4(bits.into()),
        Hop::V6(bits) => ClientKey::from_ipv6(bits.into(), ipv6_prefix_len),
        Hop::UnixSocket => ClientKey::MISSING,
    })
}

/// Looks for `ConnectInfo`, a plain `SocketAddr` and `MockConnectInfo`, in that order.
#[cfg(feature = "axum")]
#[inline(always)]
fn find_peer_address(extensions: &Extensions) -> Option<&SocketAddr> {
    use axum::extract::connect_info::{ConnectInfo, MockConnectInfo};
    extensions
        .get()
        .map(|ConnectInfo(peer)| peer)
        .or_else(|| extensions.get())
        .or_else(|| extensions.get().map(|MockConnectInfo(peer)| peer))
}

#[cfg(not(feature = "axum"))]
#[inline(always)]
fn find_peer_address(extensions: &Extensions) -> Option<&SocketAddr> {
    extensions.get()
}

impl fmt::Debug for KeyBy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyBy").finish_non_exhaustive()
    }
}
