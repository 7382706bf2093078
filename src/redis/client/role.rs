//! Checks the role of a server with `HELLO`, which unlike `ROLE` requires no permission.

use std::collections::HashMap;

use redis::{Value, from_redis_value_ref};

use super::failure::{Failure, FailureKind};
use crate::redis::error::{Error, ErrorKind};

/// Fails if `hello_reply` is from a Sentinel, or from a replica outside a cluster. A cluster's replica redirects calls.
///
/// An error reply passes, because `HELLO` may be disabled. A read-only replica then rejects the first write.
pub(super) fn check_role(hello_reply: &Value) -> Result<(), Failure> {
    let fields: HashMap<String, Value> = from_redis_value_ref(hello_reply).unwrap_or_default();
    let has_field = |name, expected: &str| {
        fields.get(name).and_then(|value| from_redis_value_ref::<String>(value).ok()).as_deref()
            == Some(expected)
    };
    if has_field("mode", "sentinel") {
        let error = Error::new(ErrorKind::InvalidUrl, "the server is a Sentinel; use `Store::sentinel`");
        Err(Failure { kind: FailureKind::NotServing, error })
    } else if has_field("role", "replica") && !has_field("mode", "cluster") {
        Err(Failure::new(FailureKind::NotServing, "the server is a replica, and limits require the primary"))
    } else {
        Ok(())
    }
}
