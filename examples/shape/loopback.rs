//! A loopback TCP connection that sends as fast as its limiter allows, for measuring throughput.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Context;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_shaper::{Limiter, Throttled};

/// Both ends of a loopback connection. Dropping it aborts their tasks, which closes the sockets.
pub struct Connection {
    received_bytes: Arc<AtomicU64>,
    sender_poll_count: Arc<AtomicU64>,
    _tasks: JoinSet<()>,
}

impl Connection {
    /// Connects and starts sending messages of `message_size` bytes. `limiter` limits both the writes and the
    /// reads of the sending socket.
    pub async fn open(limiter: Limiter, message_size: usize) -> anyhow::Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.context("cannot listen on loopback")?;
        let sender =
            TcpStream::connect(listener.local_addr()?).await.context("cannot connect on loopback")?;
        let (mut receiver, _) = listener.accept().await.context("cannot accept on loopback")?;
        sender.set_nodelay(true)?;

        let mut sender = Throttled::new(sender).limit_reads(limiter.clone()).limit_writes(limiter);
        let received_bytes = Arc::new(AtomicU64::new(0));
        let mut tasks = JoinSet::new();
        let send_messages = async move {
            let message = vec![0; message_size];
            let mut read_buffer = [0; 1024];
            // A typical connection loop. The read is not polled during a write, so it is an unresponsive
            // waiter, which does not block other waiters.
            loop {
                let is_open = tokio::select! {
                    biased;
                    read_result = sender.read(&mut read_buffer) => matches!(read_result, Ok(1..)),
                    next_message = std::future::ready(&message) => sender.write_all(next_message).await.is_ok(),
                };
                if !is_open {
                    break;
                }
            }
        };
        let sender_poll_count = Arc::new(AtomicU64::new(0));
        let poll_counter = Arc::clone(&sender_poll_count);
        let mut send_messages = Box::pin(send_messages);
        tasks.spawn(std::future::poll_fn(move |cx| {
            poll_counter.fetch_add(1, Relaxed);
            send_messages.as_mut().poll(cx)
        }));
        let byte_counter = Arc::clone(&received_bytes);
        tasks.spawn(async move {
            let mut buffer = vec![0; 64 * 1024];
            while let Ok(byte_count @ 1..) = receiver.read(&mut buffer).await {
                byte_counter.fetch_add(byte_count as u64, Relaxed);
            }
        });
        Ok(Self { received_bytes, sender_poll_count, _tasks: tasks })
    }

    /// Returns how many times the sending task has been woken and polled.
    pub fn sender_poll_count(&self) -> u64 {
        self.sender_poll_count.load(Relaxed)
    }

    /// Returns the total number of bytes that the receiving socket has read.
    pub fn received_bytes(&self) -> u64 {
        self.received_bytes.load(Relaxed)
    }
}

/// Formats `rate`, in bytes per second, with a decimal unit prefix.
pub fn format_byte_rate(rate: f64) -> String {
    format!("{}/s", indicatif::DecimalBytes(rate.round() as u64))
}
