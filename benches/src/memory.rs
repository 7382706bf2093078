//! Measures the memory and the tasks that an idle connection retains.

use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio_shaper::Throttled;

use crate::measure::*;

pub fn run() {
    let runtime = runtime(1);
    let open = || {
        let mut socket = Throttled::new(tokio::io::sink()).limit_writes(bucket(1_000_000, 1_000));
        runtime.block_on(async {
            socket.write_all(&[0; 2_000]).await.unwrap();
            tokio::time::sleep(Duration::from_millis(1)).await;
        });
        socket
    };
    open();
    let mut sockets = Vec::new();
    let bytes =
        allocation_counter::measure(|| sockets = (0..100).map(|_| open()).collect()).bytes_current / 100;
    let ours = format!("{bytes} bytes, {} tasks", runtime.metrics().num_alive_tasks());
    row("an idle `Throttled` with its own limiter, after a wait", &ours, "", "", "");
}
