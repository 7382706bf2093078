//! A TCP relay to a Redis server, with fault injection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU16, AtomicU64, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use test_support::redis_server::Server;

pub(super) struct Relay {
    pub(super) port: u16,
    faults: Arc<RelayFaults>,
}

#[derive(Default)]
struct RelayFaults {
    /// The port to which new connections are forwarded.
    server_port: AtomicU16,
    drops_replies: AtomicBool,
    drops_next_script_reply: AtomicBool,
    /// Requests are discarded on a connection if this value has changed since the connection was opened.
    generation: AtomicBool,
    reply_delay_ms: AtomicU64,
}

impl Relay {
    pub(super) async fn start(server: &Server) -> Self {
        let relay = Self::listen().await;
        relay.set_server(server);
        relay
    }

    /// Starts a relay that has no server until `set_server` is called.
    pub(super) async fn listen() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), faults: Arc::default() };
        let faults = Arc::clone(&relay.faults);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay_connection(client, Arc::clone(&faults)));
            }
        });
        relay
    }

    pub(super) fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    /// Forwards new connections to `server`, as a changed DNS record does. Open connections are not affected.
    pub(super) fn set_server(&self, server: &Server) {
        self.faults.server_port.store(server.port, SeqCst);
    }

    /// Closes each connection when a reply arrives, without forwarding the reply.
    pub(super) fn drop_replies(&self) {
        self.faults.drops_replies.store(true, SeqCst);
    }

    /// Delays each reply by `delay`.
    pub(super) fn set_reply_delay(&self, delay: std::time::Duration) {
        self.faults.reply_delay_ms.store(delay.as_millis() as u64, SeqCst);
    }

    /// Reverts `drop_replies`.
    pub(super) fn forward_replies(&self) {
        self.faults.drops_replies.store(false, SeqCst);
    }

    /// Closes the connection that carries the next script call when its reply arrives.
    pub(super) fn drop_next_script_reply(&self) {
        self.faults.drops_next_script_reply.store(true, SeqCst);
    }

    /// Silently discards all requests on the currently open connections, as a firewall does after an idle
    /// timeout.
    pub(super) fn blackhole_open_connections(&self) {
        self.faults.generation.fetch_not(SeqCst);
    }
}

async fn relay_connection(mut client: TcpStream, faults: Arc<RelayFaults>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", faults.server_port.load(SeqCst))).await?;
    let generation = faults.generation.load(SeqCst);
    let mut request = [0; 4_096];
    let mut reply = [0; 4_096];
    let mut drops_reply = false;
    loop {
        tokio::select! {
            byte_count = client.read(&mut request) => match &request[..byte_count?] {
                [] => return Ok(()),
                _ if faults.generation.load(SeqCst) != generation => {}
                request => {
                    if request.windows(4).any(|window| window == b"EVAL") {
                        let is_requested = faults.drops_next_script_reply.swap(false, SeqCst);
                        drops_reply |= is_requested;
                    }
                    server.write_all(request).await?;
                }
            },
            byte_count = server.read(&mut reply) => match &reply[..byte_count?] {
                [] => return Ok(()),
                _ if drops_reply || faults.drops_replies.load(SeqCst) => return Ok(()),
                reply => {
                    let delay = test_support::paused::ms(faults.reply_delay_ms.load(SeqCst));
                    tokio::time::sleep(delay).await;
                    client.write_all(reply).await?;
                }
            },
        }
    }
}
