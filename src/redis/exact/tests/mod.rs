//! Tests that run the script directly, with an injected clock.

mod compatibility;
mod parity;
mod refunds;

use std::sync::{Arc, LazyLock};

use super::limit::RedisKey;
use super::script::{
    DECIDE_SCRIPT, KeyOperation, Operation, ScriptArguments, ScriptReply, encode_signature, parse_replies,
};
use crate::Policy;
use crate::redis::Store;
use crate::redis::client::Script;

static DECIDE_SCRIPT_0_1: LazyLock<Script> = LazyLock::new(|| {
    Script::new(concat!(
        include_str!("../../../../tests/fixtures/0.1/meters.lua"),
        include_str!("../../../../tests/fixtures/0.1/decide.lua")
    ))
});

static DECIDE_SCRIPT_0_2: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("../../../../tests/fixtures/0.2/decide.lua")));

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ScriptVersion {
    V0_1,
    V0_2,
    Current,
}

/// One key of an exact limit, on which a test runs any version of the script.
struct TestKey<'a> {
    store: &'a Store,
    key: RedisKey,
    signature: Arc<str>,
}

impl<'a> TestKey<'a> {
    fn new(store: &'a Store, key: &[u8], policy: &Policy) -> Self {
        Self { store, key: key.into(), signature: encode_signature(policy).unwrap().unwrap() }
    }

    /// Runs `repeat_count` equal operations at the server time `now_micros`. Only the current version can refund.
    async fn run_operation(
        &self,
        version: ScriptVersion,
        operation: Operation,
        repeat_count: u16,
        now_micros: u64,
    ) -> ScriptReply {
        let mut arguments = ScriptArguments::with_capacity(1);
        arguments.clock_override = Some(now_micros);
        let key_operation =
            KeyOperation { key: Arc::clone(&self.key), signature: Arc::clone(&self.signature), operation };
        arguments.push_call(&[key_operation], repeat_count);
        if version != ScriptVersion::Current {
            // After the log's index, earlier versions expect the 16-bit index of a key that only a refund uses.
            arguments.packed_calls.splice(10..10, [0, 0]);
        }
        let script = match version {
            ScriptVersion::V0_1 => &DECIDE_SCRIPT_0_1,
            ScriptVersion::V0_2 => &DECIDE_SCRIPT_0_2,
            ScriptVersion::Current => &DECIDE_SCRIPT,
        };
        let client = &self.store.shared.client;
        let packed_replies: Vec<u8> =
            client.run_script(script, &self.key, |command| arguments.append_to(command)).await.unwrap();
        parse_replies(&packed_replies).next().unwrap().unwrap()
    }
}
