//! Extraction of client keys with `KeyBy`.

use std::net::{IpAddr, SocketAddr};

use axum::http::{HeaderName, Request};
use http_body_util::BodyExt;
use tokio_shaper::http::{Forwarding, KeyBy, RateLimitLayer, Rule};
use tokio_shaper::{ClientKey, Keyed};

use test_support::http::{build_request, fetch_status, new_keyed_rule, send_request};
use test_support::paused::{catch_panic_message, secs};

fn parse_address_key(address: &str) -> ClientKey {
    address.parse::<IpAddr>().unwrap().into()
}

#[tokio::test(start_paused = true)]
async fn address_key_identifies_ipv4_address_or_ipv6_network() {
    let layer = RateLimitLayer::new(new_keyed_rule("1/min", KeyBy::address()));
    for (peer, expected) in [
        ("::ffff:192.0.2.1", 200),
        ("::ffff:192.0.2.2", 200),
        ("192.0.2.1", 429),
        ("2001:db8::1", 200),
        ("2001:db8::2", 429),
        ("2001:db8:0:1::1", 200),
        ("0:0:c000:201::", 200),
        ("::1", 200),
        ("0.0.0.1", 200),
        // NAT64 under a /48 and a /64, where the offset of the IPv4 address is unknown.
        ("64:ff9b:1:c000:2:100::", 200),
        ("64:ff9b:1:c000:2:200::", 200),
        ("64:ff9b:1:0:c0:2:100:0", 200),
        ("64:ff9b:1:0:c0:2:200:0", 200),
    ] {
        assert_eq!(fetch_status(&layer, peer).await, expected, "{peer}");
    }
    assert_eq!(
        send_request(&layer, build_request("192.0.2.1", &[("x-forwarded-for", b"192.0.2.9")])).await.status(),
        429
    );
}

#[test]
fn ipv6_address_with_embedded_ipv4_has_ipv4_key() {
    for address in [
        "::ffff:192.0.2.45",
        "::ffff:0:192.0.2.45",
        "::192.0.2.45",
        "64:ff9b::192.0.2.45",
        "64:ff9b:1:fffe::192.0.2.45",
        "2002:c000:22d:1234::1",
        "2001:0:4136:e378:8000:63bf:3fff:fdd2",
    ] {
        assert!(parse_address_key(address) == parse_address_key("192.0.2.45"), "{address}");
    }
    // A client controls the last 64 bits, so an IPv4 address in them is ignored.
    assert!(parse_address_key("2001:db8::5efe:192.0.2.45") == parse_address_key("2001:db8::1"));
}

#[tokio::test(start_paused = true)]
async fn shorter_ipv6_prefix_does_not_merge_ipv4_clients() {
    let clients = Keyed::new("1/min".parse().unwrap());
    clients.set_key_policy(&parse_address_key("2001:db8:0:200::"), "2/min".parse().unwrap()).unwrap();
    let layer = RateLimitLayer::new(Rule::keyed(clients, KeyBy::address().ipv6_prefix(56)));
    for (peer, expected) in [
        ("2001:db8:0:1::1", 200),
        ("2001:db8:0:ff::1", 429),
        ("2001:db8:0:100::1", 200),
        ("2001:db8:0:201::1", 200),
        ("2001:db8:0:202::1", 200),
        ("2001:db8:0:203::1", 429),
        ("64:ff9b::192.0.2.1", 200),
        ("64:ff9b::198.51.100.2", 200),
        ("198.51.100.2", 429),
    ] {
        assert_eq!(fetch_status(&layer, peer).await, expected, "{peer}");
    }
    let combined_layer = RateLimitLayer::new(new_keyed_rule(
        "1/min",
        KeyBy::header("a").and(KeyBy::address()).ipv6_prefix(48),
    ));
    assert_eq!(
        [
            fetch_status(&combined_layer, "2001:db8:0:1::").await,
            fetch_status(&combined_layer, "2001:db8:0:ff00::").await
        ],
        [200, 429]
    );
    assert_eq!(
        catch_panic_message(|| KeyBy::address().ipv6_prefix(65)),
        "`prefix_len` must be from 1 to 64, got 65"
    );
    assert_eq!(
        catch_panic_message(|| KeyBy::header("a").ipv6_prefix(48)),
        "`ipv6_prefix` requires a key that includes the client address"
    );
}

#[tokio::test(start_paused = true)]
async fn client_is_nearest_untrusted_hop_despite_forged_entries() {
    let x_forwarded_for = "x-forwarded-for";
    let forwarded = "forwarded";
    let cloudfront = "cloudfront-viewer-address";
    // Each case is the header's name, the peer, the header's lines and the expected client.
    let cases: &[(&str, &str, &[&[u8]], &str)] = &[
        (x_forwarded_for, "10.0.0.1", &[b"192.0.2.1, 192.0.2.3"], "192.0.2.3"),
        (x_forwarded_for, "10.0.0.1", &[b"192.0.2.2,192.0.2.3:4711"], "192.0.2.3"),
        (
            x_forwarded_for,
            "::ffff:10.0.0.1",
            &[b"192.0.2.1", b"192.0.2.3, 10.1.1.1,", b"10.2.2.2"],
            "192.0.2.3",
        ),
        (x_forwarded_for, "10.0.0.1", &[b"\xff\xfe\", \xc3\xa9, 192.0.2.3"], "192.0.2.3"),
        (x_forwarded_for, "10.0.0.1", &[b"10.9.9.9, [2001:db8::7]:80"], "2001:db8::1"),
        (x_forwarded_for, "10.0.0.1", &[b"192.0.2.1, unknown"], "10.0.0.1"),
        (x_forwarded_for, "10.0.0.1", &[b"192.0.2.1, \xff"], "10.0.0.1"),
        (x_forwarded_for, "10.0.0.1", &[], "10.0.0.1"),
        (x_forwarded_for, "192.0.2.9", &[b"192.0.2.1"], "192.0.2.9"),
        (
            forwarded,
            "10.0.0.1",
            &[b"for=192.0.2.1, proto=http;For=\"[2001:db8::7]:80\";by=10.0.0.1"],
            "2001:db8::1",
        ),
        (forwarded, "10.0.0.1", &[b"for=\"192.0.2.1, for=192.0.2.3"], "192.0.2.3"),
        (forwarded, "10.0.0.1", &[b"for=192.0.2.3;host=\"x,for=192.0.2.1;y=\""], "192.0.2.3"),
        (forwarded, "10.0.0.1", &[b"for=192.0.2.3;host=\"\\\",for=192.0.2.1;y=\\\"\""], "192.0.2.3"),
        (forwarded, "10.0.0.1", &[b"for=192.0.2.1, for=192.0.2.3;host=\"a\\\\\""], "192.0.2.3"),
        (forwarded, "10.0.0.1", &[b"for=192.0.2.1, for=_hidden"], "10.0.0.1"),
        (forwarded, "10.0.0.1", &[b"for=\"192.0.2.1:_a\""], "192.0.2.1"),
        // HAProxy, and nginx with a bare `for=$remote_addr`.
        (forwarded, "10.0.0.1", &[b"proto=https;for=\"[2001:db8::7]:_9F3a\""], "2001:db8::1"),
        (forwarded, "10.0.0.1", &[b"for=2001:db8::7;proto=https"], "2001:db8::1"),
        // Proxies written in Go, such as Traefik, have included the IPv6 zone.
        (x_forwarded_for, "10.0.0.1", &[b"fe80::7%eth0"], "fe80::1"),
        (x_forwarded_for, "10.0.0.1", &[b"[fe80::7%vEthernet (Default Switch)]:64692"], "fe80::1"),
        // NetScaler, and some hosts on Azure.
        (x_forwarded_for, "10.0.0.1", &[b"[::ffff:c000:203]"], "192.0.2.3"),
        (x_forwarded_for, "10.0.0.1", &[b"::ffff:192.0.2.3:50123"], "192.0.2.3"),
        (x_forwarded_for, "10.0.0.1", &[b"2001:db8::7:50123"], "2001:db8::1"),
        // Google Cloud's load balancer appends its own address.
        (x_forwarded_for, "10.0.0.1", &[b"192.0.2.1,192.0.2.3,10.7.7.7"], "192.0.2.3"),
        (x_forwarded_for, "10.0.0.1", &[b"192.0.2.1, 192.0.2.3:http"], "10.0.0.1"),
        // A 6to4 address that embeds a trusted IPv4 address is not trusted.
        (x_forwarded_for, "2002:a00:1::", &[b"192.0.2.1"], "10.0.0.1"),
        (x_forwarded_for, "172.16.0.1", &[b"192.0.2.3"], "192.0.2.3"),
        (cloudfront, "10.0.0.1", &[b"192.0.2.3:46532"], "192.0.2.3"),
        (cloudfront, "10.0.0.1", &[b"2001:db8::a:b:c:d:443"], "2001:db8::1"),
        (cloudfront, "10.0.0.1", &[b"2001:db8:0:0:a:b:c:d:443"], "2001:db8::1"),
        ("x-real-ip", "10.0.0.1", &[b"192.0.2.1", b" 192.0.2.3 "], "192.0.2.3"),
    ];
    for &(name, peer, lines, expected_client) in cases {
        let header = match name {
            "x-forwarded-for" => Forwarding::XForwardedFor,
            "forwarded" => Forwarding::Forwarded,
            _ => Forwarding::Header(name.parse().unwrap()),
        };
        let clients = Keyed::new("1/min".parse().unwrap());
        let key_by = KeyBy::address_behind(
            header,
            ["10.0.0.0/8", "::ffff:172.16.0.0/108"].map(|network| network.parse().unwrap()),
        );
        let layer = RateLimitLayer::new(Rule::keyed(clients.clone(), key_by));
        let mut headers = Vec::from_iter(lines.iter().map(|&line| (name, line)));
        headers.push((if name == x_forwarded_for { forwarded } else { x_forwarded_for }, b"192.0.2.77"));
        assert_eq!(send_request(&layer, build_request(peer, &headers)).await.status(), 200);
        assert_eq!(clients.available(&parse_address_key(expected_client)), 0, "{lines:?}");
        assert_eq!(send_request(&layer, build_request(peer, &headers)).await.status(), 429);
    }
}

#[tokio::test(start_paused = true)]
async fn missing_header_shares_one_key_and_debug_omits_secrets() {
    let accounts = Keyed::new("1/min".parse().unwrap());
    accounts.set_key_policy(&ClientKey::of("premium"), "2/min".parse().unwrap()).unwrap();
    let layer = RateLimitLayer::new(Rule::keyed(accounts, KeyBy::header(HeaderName::from_static("key"))))
        .quota_headers();
    let long_value = vec![b'x'; 100_000];
    let cases: [(&[&[u8]], u16); 9] = [
        (&[], 200),
        (&[], 429),
        (&[b""], 429),
        (&[&long_value], 200),
        (&[&long_value], 429),
        (&[&long_value[1..]], 200),
        (&[b"premium"], 200),
        (&[b"premium"], 200),
        (&[b"premium"], 429),
    ];
    for (values, expected) in cases {
        let response = send_request(
            &layer,
            build_request("192.0.2.1", &Vec::from_iter(values.iter().map(|&value| ("key", value)))),
        )
        .await;
        assert_eq!(response.status(), expected);
        assert!(!format!("{response:?} {layer:?}").contains("premium"));
    }
}

#[tokio::test(start_paused = true)]
async fn combined_key_distinguishes_each_pair() {
    let layer = RateLimitLayer::new(new_keyed_rule(
        "1/min",
        KeyBy::address().and(KeyBy::header(HeaderName::from_static("device"))),
    ));
    for (peer, device, expected) in [
        ("192.0.2.1", b"a", 200),
        ("192.0.2.1", b"b", 200),
        ("192.0.2.2", b"a", 200),
        ("192.0.2.1", b"a", 429),
    ] {
        assert_eq!(send_request(&layer, build_request(peer, &[("device", device)])).await.status(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn missing_peer_address_returns_500_with_instructions() {
    let response =
        send_request(&RateLimitLayer::new(new_keyed_rule("1/min", KeyBy::address())), Request::new(())).await;
    assert_eq!(response.status(), 500);
    let text = response.into_body().collect().await.unwrap().to_bytes();
    assert!(String::from_utf8_lossy(&text).contains("into_make_service_with_connect_info"));
}

#[tokio::test(start_paused = true)]
async fn bandwidth_layer_returns_500_without_peer_address() {
    use tower::{Layer, ServiceExt};
    let layer = tokio_shaper::http::BandwidthLayer::new()
        .responses_by(Keyed::new("1/s".parse().unwrap()), KeyBy::address());
    let service = layer.layer(tower::service_fn(|_| async { Ok::<_, ()>(axum::http::Response::new(())) }));
    assert_eq!(service.oneshot(Request::new(())).await.unwrap().status(), 500);
}

#[tokio::test(start_paused = true)]
async fn extension_identifies_client_and_missing_extension_returns_500() {
    let accounts = Keyed::new("1/min".parse().unwrap());
    accounts.set_key_policy(&ClientKey::of("42"), "2/min".parse().unwrap()).unwrap();
    let layer = RateLimitLayer::new(Rule::keyed(accounts, KeyBy::extension(|&id: &u64| id.into())));
    for (id, expected) in [(1u64, 200), (1, 429), (42, 200), (42, 200), (42, 429)] {
        assert_eq!(
            send_request(&layer, Request::get("/").extension(id).body(()).unwrap()).await.status(),
            expected
        );
    }
    let response = send_request(&layer, Request::new(())).await;
    assert_eq!(response.status(), 500);
    assert!(
        String::from_utf8_lossy(&response.into_body().collect().await.unwrap().to_bytes())
            .contains("must run first")
    );
    assert_eq!(
        catch_panic_message(|| KeyBy::header("a b")),
        "`name` must be a valid header name, got \"a b\""
    );
}

#[tokio::test(start_paused = true)]
async fn unix_socket_proxy_is_trusted_only_when_configured() {
    let build_unix_request = |hops: &str| Request::get("/").header("x-forwarded-for", hops).body(()).unwrap();
    let clients = Keyed::new("1/min".parse().unwrap());
    let trusted = ["10.0.0.0/8".parse().unwrap()];
    let key_by = KeyBy::address_behind_unix_socket(Forwarding::XForwardedFor, trusted);
    let layer = RateLimitLayer::new(Rule::keyed(clients.clone(), key_by));
    for (request, client) in [
        (build_unix_request("192.0.2.9, 192.0.2.1"), parse_address_key("192.0.2.1")),
        (build_unix_request("192.0.2.2, 10.0.0.1, unix:"), parse_address_key("192.0.2.2")),
        (build_request("192.0.2.3", &[("x-forwarded-for", b"192.0.2.9")]), parse_address_key("192.0.2.3")),
        (Request::new(()), ClientKey::MISSING),
    ] {
        assert_eq!(
            (send_request(&layer, request).await.status().as_u16(), clients.available(&client)),
            (200, 0)
        );
    }
    let layer = RateLimitLayer::new(new_keyed_rule(
        "1/min",
        KeyBy::address_behind(Forwarding::XForwardedFor, trusted),
    ));
    assert_eq!(send_request(&layer, build_unix_request("192.0.2.1")).await.status(), 500);
    let build_unix_hop_request =
        |client: &[u8]| build_request("10.0.0.1", &[("x-forwarded-for", &[client, b", unix:"].concat())]);
    assert_eq!(send_request(&layer, build_unix_hop_request(b"192.0.2.1")).await.status(), 200);
    assert_eq!(send_request(&layer, build_unix_hop_request(b"192.0.2.2")).await.status(), 429);
}

#[tokio::test(start_paused = true)]
async fn mock_connect_info_supplies_peer_address() {
    use axum::extract::connect_info::MockConnectInfo;
    use tower::ServiceExt;
    let app = axum::Router::new().route("/", axum::routing::get(""));
    let app = app.layer(RateLimitLayer::new(new_keyed_rule("1/min", KeyBy::address())));
    for (host, expected) in [(1, 200), (2, 200), (1, 429)] {
        let app = app.clone().layer(MockConnectInfo(SocketAddr::from(([192, 0, 2, host], 1))));
        assert_eq!(app.oneshot(Request::new(axum::body::Body::empty())).await.unwrap().status(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn invalid_header_from_trusted_proxy_is_counted_and_logged_once_per_minute() {
    use tracing_subscriber::util::SubscriberInitExt;
    let log = tempfile::NamedTempFile::new().unwrap();
    let _subscriber_guard =
        tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish().set_default();
    let key_by = KeyBy::address_behind(Forwarding::XForwardedFor, ["10.0.0.0/8".parse().unwrap()]);
    let layer = RateLimitLayer::new(new_keyed_rule("unlimited", key_by.clone()));
    let invalid_entry = [&b"\xff"[..], &[b'x'; 10_000]].concat();
    for _ in 0..90 {
        for (peer, hops) in
            [("10.0.0.1", &invalid_entry[..]), ("10.0.0.1", b"10.0.0.2"), ("192.0.2.1", b"unknown")]
        {
            send_request(&layer, build_request(peer, &[("x-forwarded-for", hops)])).await;
        }
        send_request(&layer, build_request("10.0.0.1", &[("x-real-ip", b"192.0.2.1")])).await;
        send_request(&layer, build_request("10.0.0.1", &[("x-forwarded-for", b"192.0.2.1, unix:")])).await;
        tokio::time::advance(secs(1)).await;
    }
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert_eq!((key_by.unreadable_headers(), log.lines().count()), (270, 2), "{log}");
    assert!(
        log.len() < 1_000 && ["10.0.0.1", "x-forwarded-for", "10001"].iter().all(|text| log.contains(text)),
        "{log}"
    );
}

#[tokio::test(start_paused = true)]
async fn blocked_key_is_denied_in_every_spelling_of_its_header() {
    let cases: [(&str, &[&str], u16); 12] = [
        ("x-api-key", &["abuser"], 429),
        ("x-api-key", &["abuser", "abuser"], 429),
        ("x-api-key", &[" abuser\t"], 429),
        ("x-api-key", &["abuser", "other"], 400),
        ("x-api-key", &["other", "other", "abuser"], 400),
        ("x-api-key", &["", "abuser"], 400),
        ("x-api-key", &["other", "other"], 200),
        ("x-api-key", &["bearer abuser"], 200),
        ("authorization", &["Bearer abuser"], 429),
        ("authorization", &["bEARER   abuser"], 429),
        ("authorization", &["basic YWJ1c2Vy", "BASIC YWJ1c2Vy"], 429),
        ("authorization", &["Bearer ABUSER"], 200),
    ];
    for (name, values, expected) in cases {
        let accounts = Keyed::new("9/min".parse().unwrap());
        for key in ["abuser", "Bearer abuser", "Basic YWJ1c2Vy"] {
            accounts.set_key_policy(&ClientKey::of(key), "blocked".parse().unwrap()).unwrap();
        }
        let layer = RateLimitLayer::new(Rule::keyed(accounts, KeyBy::header(name)));
        let headers = Vec::from_iter(values.iter().map(|value| (name, value.as_bytes())));
        let dry_run_layer = layer.clone().mode(tokio_shaper::http::Mode::DryRun);
        for (layer, expected) in
            [(&layer, expected), (&layer.clone().quota_headers(), expected), (&dry_run_layer, 200)]
        {
            let response = send_request(layer, build_request("192.0.2.1", &headers)).await;
            assert_eq!(response.status(), expected, "{values:?}");
        }
        assert_eq!(layer.stats().refused, if expected == 200 { 0 } else { 3 }, "{values:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn bandwidth_layer_returns_400_for_conflicting_header_values() {
    use tower::{Layer, ServiceExt};
    let layer = tokio_shaper::http::BandwidthLayer::new()
        .responses_by(Keyed::new("1/s".parse().unwrap()), KeyBy::header("key"));
    let service = layer.layer(tower::service_fn(|_| async { Ok::<_, ()>(axum::http::Response::new(())) }));
    let request = build_request("192.0.2.1", &[("key", b"a"), ("key", b"b")]);
    assert_eq!(service.oneshot(request).await.unwrap().status(), 400);
}

#[tokio::test(start_paused = true)]
async fn forwarded_ipv4_address_parses_as_in_std() {
    let octets = (0..=300)
        .map(|octet| octet.to_string())
        .chain(["", "00", "01", "012", "1000", "1.1", "1x"].map(String::from));
    let clients = Keyed::new("1/min".parse().unwrap());
    let key_by = KeyBy::address_behind(Forwarding::XForwardedFor, ["10.0.0.1/32".parse().unwrap()]);
    let layer = RateLimitLayer::new(Rule::keyed(clients.clone(), key_by));
    for text in octets.flat_map(|octet| [format!("{octet}.20.3.4"), format!("192.0.2.{octet}")]) {
        let expected_key = text.parse::<IpAddr>().map_or(parse_address_key("10.0.0.1"), ClientKey::from);
        clients.reset(&expected_key);
        send_request(&layer, build_request("10.0.0.1", &[("x-forwarded-for", text.as_bytes())])).await;
        assert_eq!(clients.available(&expected_key), 0, "{text}");
    }
}
