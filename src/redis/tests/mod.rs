//! Tests of the error type, and helpers for the tests of `exact` and `lease`.

mod error;

use std::time::Duration;

use test_support::redis_server::Server;

use super::store::Store;

/// Connects with a timeout that even an overloaded machine does not exceed.
pub(super) async fn connect_store(server: &Server) -> Store {
    Store::server(&server.url()).deadline(Duration::from_secs(60)).connect().await.unwrap()
}

/// Stores the values that version 0.1 wrote, and returns the time at which they were captured, in microseconds.
pub(super) async fn restore_0_1_values(server: &Server) -> u64 {
    let (captured_at, commands) =
        include_str!("../../../tests/fixtures/0.1/values.txt").split_once('\n').unwrap();
    for line in commands.lines() {
        let arguments =
            line.split(' ').map(|word| Vec::from_iter(percent_encoding::percent_decode_str(word)));
        server.send::<()>(redis::Cmd::new().arg(Vec::from_iter(arguments))).await.unwrap();
    }
    captured_at.parse().unwrap()
}
