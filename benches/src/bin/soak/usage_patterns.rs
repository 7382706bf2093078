//! Runs common Tokio usage patterns over loopback, under a separate limiter.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_shaper::{Limiter, Policy, Throttled};

use test_support::usage_patterns::{Connect, Socket, USAGE_PATTERNS};

const TASKS_PER_PATTERN: usize = 10;

/// Spawns `TASKS_PER_PATTERN` tasks for each pattern on `tasks`. Returns each pattern's name and its child of
/// `link`.
pub fn start(link: &Limiter, tasks: &mut JoinSet<()>) -> Vec<(&'static str, Limiter)> {
    let start = |(name, program): (_, test_support::usage_patterns::UsagePattern)| {
        let child = link.child(Policy::unlimited());
        let limiter = child.clone();
        let connect: Connect = Arc::new(move || connect_pair(limiter.clone()).boxed());
        (0..TASKS_PER_PATTERN).for_each(|_| _ = tasks.spawn(program(Arc::clone(&connect))));
        (name, child)
    };
    USAGE_PATTERNS.map(start).into()
}

async fn connect_pair(limiter: Limiter) -> [Box<dyn Socket>; 2] {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (client, (server, _)) =
        tokio::try_join!(TcpStream::connect(listener.local_addr().unwrap()), listener.accept()).unwrap();
    [Box::new(Throttled::new(client).limit_reads(limiter.clone()).limit_writes(limiter)), Box::new(server)]
}
