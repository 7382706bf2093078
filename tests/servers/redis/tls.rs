//! TLS, passwords and client certificates.

use futures_util::future::join_all;
use tokio_shaper::redis::{Outage, Store};

use super::cluster::{add_slots, join_cluster};
use super::{count_grants, new_exact_limiter};
use test_support::paused::secs;
use test_support::redis_server::{Server, find_free_port, wait_until};

/// A TLS server, with the PEM certificate and key that it presents and also accepts from clients.
struct TlsServer {
    server: Server,
    certificate: String,
    key: String,
}

/// Returns a self-signed certificate for `names` and its key, in PEM format.
fn generate_identity(names: &[&str]) -> (String, String) {
    let mut parameters =
        rcgen::CertificateParams::new(Vec::from_iter(names.iter().map(|&name| name.into()))).unwrap();
    parameters.distinguished_name.push(rcgen::DnType::CommonName, names.join(" "));
    let key = rcgen::KeyPair::generate().unwrap();
    (parameters.self_signed(&key).unwrap().pem(), key.serialize_pem())
}

/// Starts a server that presents `certificate` and trusts `roots`.
async fn start_with_identity(certificate: &str, key: &str, roots: &str, config: &str) -> Server {
    let directory = tempfile::tempdir().unwrap();
    let files = [("cert", certificate), ("ca-cert", roots), ("key", key)].map(|(name, pem)| {
        std::fs::write(directory.path().join(name), pem).unwrap();
        format!("tls-{name}-file {}", directory.path().join(name).display())
    });
    Server::start(&[config, &files.join("\n")]).await
}

/// Starts a server with the lines of `extra_config` added to its configuration.
async fn start_tls_server(extra_config: &str) -> TlsServer {
    let (certificate, key) = generate_identity(&["127.0.0.1"]);
    let config = format!("port 0\ntls-port PORT\n{extra_config}");
    let server = start_with_identity(&certificate, &key, &certificate, &config).await;
    TlsServer { server, certificate, key }
}

/// Starts a TLS cluster with one server for each list of certificate names. The first server owns no slots.
/// Returns the servers, the TLS port of the first one, and the root certificates.
async fn start_tls_cluster(certificate_names: [&[&str]; 2]) -> (Vec<Server>, u16, String) {
    let identities = certificate_names.map(generate_identity);
    let roots = identities[0].0.clone() + &identities[1].0;
    let tls_ports = [find_free_port(), find_free_port()];
    let mut servers = Vec::new();
    for ((certificate, key), tls_port) in identities.iter().zip(tls_ports) {
        let config =
            format!("cluster-enabled yes\ntls-cluster yes\ntls-auth-clients no\ntls-port {tls_port}");
        servers.push(start_with_identity(certificate, key, &roots, &config).await);
    }
    add_slots(&servers[1], 0..16_384).await;
    join_cluster(&servers, tls_ports[0]).await;
    (servers, tls_ports[0], roots)
}

/// Asserts that the store enforces a limit under `Outage::Allow`, which would grant every failed call.
async fn assert_limit_enforced(store: Store) {
    let limiter = new_exact_limiter(&store.on_outage(Outage::Allow), "a", "5/day");
    assert_eq!(count_grants(&limiter, 100).await, 5);
}

#[tokio::test]
async fn password_authenticates_and_is_redacted_from_errors() {
    let TlsServer { server, certificate, .. } =
        start_tls_server("tls-auth-clients no\nrequirepass hunter2").await;
    let new_builder = |url_prefix: &str| {
        Store::server(&format!("{url_prefix}@127.0.0.1:{}", server.port)).deadline(secs(30))
    };

    let store =
        new_builder("rediss://:hunter2").root_certificate(certificate.clone()).connect().await.unwrap();
    assert_eq!(count_grants(&new_exact_limiter(&store, "a", "5/day"), 9).await, 5);
    assert!(!format!("{store:?} {:?}", new_builder("rediss://:hunter2")).contains("hunter"));
    for (builder, expected_text) in [
        (new_builder("rediss://:hunter3").root_certificate(certificate.clone()), "password"),
        (new_builder("rediss://:hunter2"), "cannot connect"),
        (new_builder("http://:hunter2"), "cannot parse the Redis URL"),
        (new_builder("redis//:hunter2"), "cannot parse the Redis URL"),
    ] {
        let message = format!("{:?}", builder.connect().await.unwrap_err());
        assert!(message.contains(expected_text), "{message}");
        assert!(!message.contains("hunter"), "{message}");
    }
}

#[tokio::test]
async fn client_certificate_is_presented_and_only_configured_roots_are_trusted() {
    let TlsServer { server, certificate, key } = start_tls_server("").await;
    let other_certificate = start_tls_server("").await.certificate;
    let builder_with_root = |root: &str| {
        Store::server(&format!("rediss://127.0.0.1:{}", server.port))
            .deadline(secs(30))
            .root_certificate(root)
    };
    let store = builder_with_root(&(other_certificate.clone() + &certificate))
        .client_certificate(&*certificate, &*key)
        .connect()
        .await
        .unwrap();
    assert_eq!(count_grants(&new_exact_limiter(&store, "a", "5/day"), 9).await, 5);
    for (builder, expected_text) in [
        (builder_with_root(&certificate), "cannot connect"),
        (
            builder_with_root(&other_certificate).client_certificate(&*certificate, &*key),
            "invalid peer certificate",
        ),
        (builder_with_root("junk"), "`root_certificate` contains no certificate"),
        (builder_with_root(&certificate).client_certificate(&*key, &*certificate), "no private key"),
    ] {
        let message = builder.connect().await.unwrap_err().to_string();
        assert!(message.contains(expected_text), "{message}");
    }
}

#[tokio::test]
async fn cluster_server_is_verified_by_announced_hostname() {
    let (servers, seed_port, roots) = start_tls_cluster([&["localhost"], &["shard.test"]]).await;
    let connect = || {
        let builder = Store::cluster([format!("rediss://localhost:{seed_port}")]);
        builder.root_certificate(&*roots).deadline(secs(30)).connect()
    };
    let message = connect().await.unwrap_err().to_string();
    assert!(message.contains("invalid peer certificate"), "{message}");

    if servers[1].is_redis_6().await {
        return eprintln!("skipped the rest of this test, because Redis 6 cannot announce a hostname");
    }
    servers[1].run::<()>("CONFIG SET cluster-announce-hostname shard.test").await;
    wait_until("the seed knows the hostname", async || {
        servers[0].run::<String>("CLUSTER NODES").await.contains("shard.test")
    })
    .await;
    assert_limit_enforced(connect().await.unwrap()).await;
}

#[tokio::test]
async fn cluster_server_is_verified_by_address_or_by_seed_hostname() {
    let checks = ["127.0.0.1", "localhost"].map(async |name| {
        let (_servers, seed_port, roots) = start_tls_cluster([&["localhost", "seed.test"], &[name]]).await;
        let builder = Store::cluster([format!("rediss://localhost:{seed_port}")]);
        assert_limit_enforced(builder.root_certificate(roots).deadline(secs(30)).connect().await.unwrap())
            .await;
    });
    join_all(checks).await;
}
