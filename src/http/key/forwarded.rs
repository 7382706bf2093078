//! Parsers for the headers in which proxies report the client's address.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use http::{HeaderMap, HeaderName};

/// The header in which trusted proxies report the client's address.
///
/// All other forwarding headers are ignored, because clients can forge them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Forwarding {
    /// `X-Forwarded-For`, to which each proxy appends the address of its peer.
    XForwardedFor,
    /// `Forwarded`, as specified in RFC 7239.
    Forwarded,
    /// A header that the proxy sets to the client's address, such as `X-Real-IP` or `CF-Connecting-IP`.
    Header(HeaderName),
}

/// The address of a client or a proxy on a request's path.
///
/// It holds integers because they stay in registers, whereas an `IpAddr` is copied through memory in parts.
#[derive(Clone, Copy)]
pub(super) enum Hop {
    V4(u32),
    V6(u128),
    UnixSocket,
}

impl From<IpAddr> for Hop {
    #[inline(always)]
    fn from(address: IpAddr) -> Self {
        match address.to_canonical() {
            IpAddr::V4(address) => Self::V4(address.into()),
            IpAddr::V6(address) => Self::V6(address.into()),
        }
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::V4(bits) => Ipv4Addr::from(bits).fmt(f),
            Self::V6(bits) => Ipv6Addr::from(bits).fmt(f),
            Self::UnixSocket => f.write_str("unix:"),
        }
    }
}

/// The syntax of the entries in a forwarding header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum EntrySyntax {
    Address,
    /// Each entry ends with a port. An IPv6 address has no brackets, so the port can resemble its last segment.
    AddressAndPort,
    Rfc7239,
}

/// The name and the entry syntax of a forwarding header.
#[derive(Clone, Debug)]
pub(super) struct ForwardingHeader {
    pub(super) name: HeaderName,
    syntax: EntrySyntax,
}

impl From<Forwarding> for ForwardingHeader {
    fn from(header: Forwarding) -> Self {
        let name = match header {
            Forwarding::XForwardedFor => HeaderName::from_static("x-forwarded-for"),
            Forwarding::Forwarded => http::header::FORWARDED,
            Forwarding::Header(name) => name,
        };
        let syntax = match name.as_str() {
            "forwarded" => EntrySyntax::Rfc7239,
            "cloudfront-viewer-address" => EntrySyntax::AddressAndPort,
            _ => EntrySyntax::Address,
        };
        Self { name, syntax }
    }
}

impl ForwardingHeader {
    /// Iterates over the entries in all lines of the header, from last to first.
    #[inline]
    pub(super) fn iter_entries_reversed<'a>(&self, headers: &'a HeaderMap) -> impl Iterator<Item = &'a [u8]> {
        headers.get_all(&self.name).into_iter().rev().flat_map(|line| rsplit_unquoted(line.as_bytes(), b','))
    }

    /// Parses one entry. The most common form, a plain IPv4 address, is tried first and inline.
    #[inline(always)]
    pub(super) fn parse_entry(&self, entry: &[u8]) -> Option<Hop> {
        let value = if self.syntax == EntrySyntax::Rfc7239 { find_for_parameter(entry)? } else { entry };
        match parse_plain_ipv4(value) {
            Some(bits) => Some(Hop::V4(bits)),
            None => self.parse_hop(std::str::from_utf8(value).ok()?),
        }
    }

    /// Parses an address with optional quotes, brackets, zone and port, or the `unix:` that nginx writes for a Unix socket.
    fn parse_hop(&self, text: &str) -> Option<Hop> {
        let text = text.strip_prefix('"').and_then(|text| text.strip_suffix('"')).unwrap_or(text);
        if text.starts_with("unix:") {
            return Some(Hop::UnixSocket);
        }
        let without_port = text.rsplit_once(':').filter(|(_, port)| is_port(port)).map(|(host, _)| host);
        let candidates = match self.syntax {
            EntrySyntax::AddressAndPort => [without_port, Some(text)],
            _ => [Some(text), without_port],
        };
        candidates.into_iter().flatten().find_map(parse_address).map(Hop::from)
    }
}

/// Accepts the same text as `Ipv4Addr::from_str`, but needs no UTF-8 validation and is several times as fast.
#[inline(always)]
fn parse_plain_ipv4(mut text: &[u8]) -> Option<u32> {
    let mut bits = 0;
    for index in 0..4 {
        if index > 0 {
            text = text.strip_prefix(b".")?;
        }
        let to_value = |digit: &u8| u32::from(digit - b'0');
        let (octet, rest) = match text {
            [hundreds @ b'1'..=b'2', tens @ b'0'..=b'9', ones @ b'0'..=b'9', rest @ ..] => {
                (to_value(hundreds) * 100 + to_value(tens) * 10 + to_value(ones), rest)
            }
            [tens @ b'1'..=b'9', ones @ b'0'..=b'9', rest @ ..] => {
                (to_value(tens) * 10 + to_value(ones), rest)
            }
            [ones @ b'0'..=b'9', rest @ ..] => (to_value(ones), rest),
            _ => return None,
        };
        bits = bits << 8 | u32::from(u8::try_from(octet).ok()?);
        text = rest;
    }
    text.is_empty().then_some(bits)
}

/// Splits `list` from the right at each `separator` that is outside a quoted string. Empty parts are skipped.
#[inline]
fn rsplit_unquoted(list: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let mut index = list.len();
    let parts = list.rsplit(move |&byte| {
        index -= 1;
        if byte != b'"' {
            return byte == separator && !is_quoted;
        }
        // A proxy that quotes the client's `Host` escapes the quotes in that value with backslashes.
        let backslash_count = list[..index].iter().rev().take_while(|&&byte| byte == b'\\').count();
        if backslash_count % 2 == 0 {
            is_quoted = !is_quoted;
        }
        false
    });
    parts.map(<[u8]>::trim_ascii).filter(|part| !part.is_empty())
}

/// Returns the value of the last `for` parameter in an RFC 7239 `element`.
fn find_for_parameter(element: &[u8]) -> Option<&[u8]> {
    let mut pairs = rsplit_unquoted(element, b';').filter_map(|pair| pair.split_at_checked(4));
    pairs.find(|(name, _)| name.eq_ignore_ascii_case(b"for=")).map(|(_, value)| value)
}

/// Whether `text` is a port number, or an obfuscated port as in RFC 7239.
fn is_port(text: &str) -> bool {
    text.parse::<u16>().is_ok() || text.starts_with('_')
}

/// Parses an IP address with optional brackets and zone.
fn parse_address(host: &str) -> Option<IpAddr> {
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    host.split_once('%').map_or(host, |(address, _zone)| address).parse().ok()
}
