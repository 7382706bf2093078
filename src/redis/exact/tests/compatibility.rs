//! Exact limits continue from the values that earlier versions stored.

use test_support::redis_server::Server;

use super::{ScriptVersion, TestKey};
use crate::Policy;
use crate::redis::exact::script::DebitKind::Final;
use crate::redis::exact::script::Operation;
use crate::redis::tests::{connect_store, restore_0_1_values};

const ALGORITHMS: [&str; 5] =
    ["burst=10", "fixed-window", "segmented-window,segments=4", "sliding-window", "sliding-log"];

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn exact_limits_continue_from_0_1_values() {
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    let now = restore_0_1_values(&server).await;
    for algorithm in ALGORITHMS {
        let name = &algorithm[..9.min(algorithm.len())];
        let policy: Policy = format!("10/day,{algorithm}").parse().unwrap();
        let single_limiter = store.limiter(name, policy.clone()).unwrap();
        let key_limiter = store.group("api").keyed(name, policy.clone()).unwrap().limiter("ada");
        for limiter in [single_limiter, key_limiter] {
            let key = TestKey::new(&store, &limiter.key, &policy);
            let reply =
                key.run_operation(ScriptVersion::Current, Operation::debit_exactly(1, Final), 10, now).await;
            assert_eq!(reply.granted_count, 3, "{algorithm}");
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server; scripts/test runs it"]
async fn exact_limits_continue_from_0_2_values() {
    const NOW: u64 = 1_800_000_000_000_000;
    let server = Server::start(&[]).await;
    let store = connect_store(&server).await;
    for algorithm in ALGORITHMS {
        let policy: Policy = format!("10/day,{algorithm}").parse().unwrap();
        let key = TestKey::new(&store, &store.key_names(algorithm).single_limit_key(), &policy);
        key.run_operation(ScriptVersion::V0_2, Operation::debit_exactly(1, Final), 7, NOW).await;
        let reply =
            key.run_operation(ScriptVersion::Current, Operation::debit_exactly(1, Final), 10, NOW + 1).await;
        assert_eq!(reply.granted_count, 3, "{algorithm}");
    }
}
