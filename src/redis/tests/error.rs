//! The kind, the source and the traits of `Error`, and that it never exposes a password.

use std::error::Error as _;
use std::panic::{RefUnwindSafe, UnwindSafe};

use test_support::redis_server::{Server, find_free_port};

use super::connect_store;
use crate::redis::{Error, ErrorKind, Outage, Store};

/// Asserts that `secret` is in neither the `Display` nor the `Debug` output of `error` or of any of its sources.
#[track_caller]
fn assert_secret_absent(error: &Error, secret: &str) {
    let error: &dyn std::error::Error = error;
    for cause in std::iter::successors(Some(error), |&cause| cause.source()) {
        let text = format!("{cause} {cause:?} {cause:#?}");
        assert!(!text.contains(secret), "{text}");
    }
}

fn create_unreachable_store() -> Store {
    Store::server(&format!("redis://127.0.0.1:{}", find_free_port())).connect_lazily().unwrap()
}

#[test]
fn error_implements_standard_and_auto_traits() {
    fn assert_traits<T>()
    where
        T: std::error::Error + Clone + Eq + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe + 'static,
    {
    }
    assert_traits::<Error>();
}

#[tokio::test]
async fn invalid_url_has_no_source_and_omits_password() {
    for url in ["http://:hunter2@127.0.0.1", "redis//:hunter2@127.0.0.1", "redis://:hunter2@127.0.0.1:port"] {
        let error = Store::connect(url).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidUrl);
        assert!(error.source().is_none());
        assert_secret_absent(&error, "hunter2");
    }
}

#[tokio::test]
async fn invalid_root_certificate_is_invalid_tls_config() {
    let builder = Store::server(&format!("rediss://:hunter2@127.0.0.1:{}", find_free_port()));
    let error = builder.root_certificate("junk").connect().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidTlsConfig);
    assert_secret_absent(&error, "hunter2");
}

#[tokio::test]
async fn closed_port_is_unavailable_with_io_error_as_source() {
    let url = format!("redis://:hunter2@127.0.0.1:{}", find_free_port());
    let error = Store::connect(&url).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    let source = error.source().unwrap().downcast_ref::<std::io::Error>().unwrap();
    assert_eq!(source.kind(), std::io::ErrorKind::ConnectionRefused);
    assert_secret_absent(&error, "hunter2");

    assert!(error.clone().source().is_some());
    assert_eq!(error, Store::connect(&url).await.unwrap_err());
    assert_ne!(error, Store::connect("").await.unwrap_err());
}

#[tokio::test]
async fn unsupported_policies_are_rejected_without_redis() {
    let store = create_unreachable_store();
    let fallback_with_initial = store.on_outage(Outage::Local("1/s,initial=1".parse().unwrap()));
    let fallback_error = fallback_with_initial.limiter("a", "1/s".parse().unwrap()).unwrap_err();
    assert!(fallback_error.source().is_some());
    for error in [
        fallback_error,
        store.limiter("a", "1/s,initial=1".parse().unwrap()).unwrap_err(),
        store.lease("a", "1/s,sliding-log".parse().unwrap()).await.unwrap_err(),
    ] {
        assert_eq!(error.kind(), ErrorKind::UnsupportedPolicy, "{error}");
    }
}

#[tokio::test]
async fn lease_error_distinguishes_outage_from_released_store() {
    let store = create_unreachable_store();
    let error = store.lease("a", "1/s".parse().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.source().is_some());

    store.leave().await;
    let error = store.lease("a", "1/s".parse().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::LeasesReleased);
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn rejected_login_and_missing_permission_are_permission_denied() {
    let server = Server::start(&[]).await;
    server.run::<()>("ACL SETUSER shaper on >hunter2 ~* +@all -mget -select").await;
    let connect = async |password: &str, database: u8| {
        let url = format!("redis://shaper:{password}@127.0.0.1:{}/{database}", server.port);
        Store::connect(&url).await.unwrap_err()
    };
    let wrong_password_error = connect("hunter3", 0).await;
    assert!(wrong_password_error.source().is_some());
    for error in [wrong_password_error, connect("hunter2", 0).await, connect("hunter2", 1).await] {
        assert_eq!(error.kind(), ErrorKind::PermissionDenied, "{error}");
        assert_secret_absent(&error, "hunter");
    }
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn reply_that_quotes_password_is_redacted() {
    let server = Server::start(&["rename-command AUTH \"\"", "rename-command HELLO \"\""]).await;
    // Redis truncates the second password in its reply.
    for password in ["hunter2".to_owned(), "hunter2".repeat(40)] {
        for query in ["", "?protocol=resp3"] {
            let url = format!("redis://:{password}@127.0.0.1:{}/{query}", server.port);
            assert_secret_absent(&Store::connect(&url).await.unwrap_err(), "hunter");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn error_reply_has_redis_error_as_source() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    server.run::<()>("SET shaper:{n=link}:link:m text").await;
    let error = store.lease("link", "1/s".parse().unwrap()).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::ErrorReply);
    assert!(error.source().unwrap().to_string().contains("WRONGTYPE"), "{error}");
}

#[cfg(feature = "config")]
#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn missing_document_is_key_not_found() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let error =
        store.read_if_changed("limits", &mut crate::redis::Fingerprint::default(), 100).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::KeyNotFound);
}
