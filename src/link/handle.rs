//! The public `Link`, and the `Handle` that reconfigures it while it is in use.

use std::fmt;
use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite};

use super::datagram_queue::DatagramDirection;
use super::datagram_socket::DatagramSocket;
use super::datagram_stats::DatagramStats;
use super::direction::{BOTH_DIRECTIONS, DOWN, Directions, UP};
use super::end::{ConnectionHandle, End};
use super::listener::{Connector, Listener, create_listener};
use super::relay::relay_stream;
use super::shared::LinkShared;
use super::state::{LinkState, ScheduledCut};
use super::trace::Trace;
use super::transmitter::Transmitter;
use crate::policy::Rate;
use crate::time::to_nanos;

/// A simulated network link. The delivery time of a message is its size divided by the rate, plus the latency.
///
/// All connections and datagram pairs of a link share its rate, and those that are backlogged get equal shares. Each
/// direction has the full rate. Clones refer to the same link.
///
/// A write to a connection waits in two cases:
///
/// - The connection's untransmitted bytes have reached their limit, which is at most 30 ms of its share of the rate, or
///   three packets if that is more.
/// - Its unread bytes exceed the link's in-flight capacity by 64 KiB. With a latency and no rate, that capacity is 8 MiB.
///
/// Bytes arrive on a tick of Tokio's timer, in packets of at most 1,460 bytes, or 1 ms of the rate if that is more.
#[derive(Clone)]
pub struct Link {
    shared: Arc<LinkShared>,
}

/// Reconfigures a [`Link`] while it is in use, in one direction or in both.
#[derive(Clone)]
pub struct Handle {
    shared: Arc<LinkShared>,
    directions: Directions,
}

impl Link {
    /// Creates a link with an unlimited rate and no latency.
    pub fn new() -> Self {
        Self { shared: Arc::new(LinkShared::new()) }
    }

    /// Sets the rate of each direction, in bytes. There is no initial burst.
    #[must_use]
    pub fn rate(self, rate: Rate) -> Self {
        self.handle().set_rate(rate);
        self
    }

    /// Sets the one-way delay of each direction. A round trip takes twice `latency`.
    #[must_use]
    pub fn latency(self, latency: Duration) -> Self {
        self.handle().set_latency(latency);
        self
    }

    /// Adds a random delay between zero and `jitter` to each packet. It never reorders bytes or datagrams.
    #[must_use]
    pub fn jitter(self, jitter: Duration) -> Self {
        self.handle().set_jitter(jitter);
        self
    }

    /// Sets the probability that a datagram is lost, in each direction. A lost datagram uses no bandwidth.
    ///
    /// # Panics
    ///
    /// If `probability` is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn loss(self, probability: f64) -> Self {
        self.handle().set_loss(probability);
        self
    }

    /// Sets the probability that a datagram is transmitted twice, in each direction.
    ///
    /// # Panics
    ///
    /// If `probability` is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn duplicate(self, probability: f64) -> Self {
        self.handle().set_duplicate(probability);
        self
    }

    /// Sets the probability that a datagram is delivered just after the next one, in each direction.
    ///
    /// It waits at most 100 ms for the next one to arrive, and is then delivered anyway.
    ///
    /// # Panics
    ///
    /// If `probability` is not between 0 and 1.
    #[must_use]
    #[track_caller]
    pub fn reorder(self, probability: f64) -> Self {
        self.handle().set_reorder(probability);
        self
    }

    /// Sets the maximum bytes that each [`DatagramSocket`] may have waiting for transmission. A datagram that would
    /// exceed it is dropped.
    ///
    /// The default is 100 ms of the rate, or 256 KiB if that is more. Datagrams wait only for a rate, a trace or a stall,
    /// so those in flight do not count.
    #[must_use]
    pub fn queue_limit(self, max_bytes: usize) -> Self {
        self.handle().set_queue_limit(max_bytes);
        self
    }

    /// Sets the random seed for the connections and datagram pairs that are created afterwards. The default is zero.
    ///
    /// The seed determines the jitter, and which datagrams are lost, duplicated and reordered.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        self.shared.with_state(|state| state.rng.seed(seed));
        self
    }

    /// Creates a connection and returns both ends, like Tokio's `duplex`.
    ///
    /// The first end writes [up](Self::up), and the second [down](Self::down).
    pub fn pair(&self) -> (End, End) {
        End::new_pair(&self.shared, self.shared.with_state(LinkState::add_connection))
    }

    /// Creates a listener, and a connector that opens connections to it with a handshake.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> std::io::Result<()> {
    /// use std::time::Duration;
    /// use tokio_shaper::link::Link;
    ///
    /// let (connector, listener) = Link::new().latency(Duration::from_millis(50)).listen();
    /// let start = tokio::time::Instant::now();
    /// let client = connector.connect().await?;
    /// assert_eq!(start.elapsed().as_millis(), 100);
    /// let server = listener.accept().await?;
    /// # Ok(()) }
    /// ```
    pub fn listen(&self) -> (Connector, Listener) {
        create_listener(&self.shared)
    }

    /// Creates two datagram sockets that are connected to each other.
    ///
    /// The first sends [up](Self::up), and the second [down](Self::down).
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> std::io::Result<()> {
    /// let (client, server) = tokio_shaper::link::Link::new().datagram_pair();
    /// client.send(b"ping").await?;
    /// assert_eq!(server.recv(&mut [0; 1_500]).await?, 4);
    /// # Ok(()) }
    /// ```
    pub fn datagram_pair(&self) -> (DatagramSocket, DatagramSocket) {
        DatagramSocket::new_pair(&self.shared)
    }

    /// Returns a handle for each connection that has an open end, oldest first.
    pub fn connections(&self) -> Vec<ConnectionHandle> {
        let connection_ids = self.shared.with_state(|state| state.list_connections());
        connection_ids
            .into_iter()
            .map(|connection_id| ConnectionHandle::new(&self.shared, connection_id))
            .collect()
    }

    /// Creates a connection with `stream` at its far end, and returns the near end.
    ///
    /// Writes travel [up](Self::up) to `stream`, and reads travel [down](Self::down) from it.
    ///
    /// A spawned task copies the bytes, so bytes in flight are still delivered after the end is dropped, while the
    /// runtime is running. An error from `stream` is delivered after the preceding bytes, with the same [`ErrorKind`].
    ///
    /// # Panics
    ///
    /// If called outside a Tokio runtime.
    #[track_caller]
    pub fn wrap(&self, stream: impl AsyncRead + AsyncWrite + Send + 'static) -> End {
        let (near_end, far_end) = self.pair();
        tokio::spawn(relay_stream(far_end, stream));
        near_end
    }

    /// Returns a handle for both directions.
    pub fn handle(&self) -> Handle {
        Handle { shared: Arc::clone(&self.shared), directions: BOTH_DIRECTIONS }
    }

    /// Returns a handle for the direction from the first end of each pair to the second.
    ///
    /// ```
    /// # fn main() -> Result<(), tokio_shaper::ParseError> {
    /// let dsl = tokio_shaper::link::Link::new().rate("16Mbit/s".parse()?);
    /// dsl.up().set_rate("1Mbit/s".parse()?);
    /// # Ok(()) }
    /// ```
    pub fn up(&self) -> Handle {
        Handle { shared: Arc::clone(&self.shared), directions: UP..UP + 1 }
    }

    /// Returns a handle for the direction from the second end of each pair to the first.
    pub fn down(&self) -> Handle {
        Handle { shared: Arc::clone(&self.shared), directions: DOWN..DOWN + 1 }
    }
}

impl Handle {
    fn update_transmitters(&self, update: impl Fn(&mut Transmitter)) {
        self.shared
            .reconfigure(|state| state.transmitters[self.directions.clone()].iter_mut().for_each(update));
    }

    fn update_datagram_settings(&self, update: impl Fn(&mut DatagramDirection)) {
        self.shared.with_state(|state| {
            let (datagrams, ..) = state.borrow_datagrams();
            datagrams.directions[self.directions.clone()].iter_mut().for_each(update);
        });
    }

    /// Sets the rate, also for bytes that are written but not yet transmitted. A `rate` of zero acts as a stall.
    pub fn set_rate(&self, rate: Rate) {
        self.update_transmitters(|transmitter| transmitter.set_rate(Some(rate)));
    }

    /// Removes the rate limit or the trace.
    pub fn clear_rate(&self) {
        self.update_transmitters(|transmitter| transmitter.set_rate(None));
    }

    /// Replaces the rate with `trace`, which starts now and repeats until [`set_rate`](Self::set_rate) or
    /// [`clear_rate`](Self::clear_rate). A stall pauses it.
    ///
    /// Each of this handle's directions has the trace's full capacity. Buffers are sized for its busiest 20 ms.
    pub fn replay(&self, trace: Trace) {
        self.update_transmitters(|transmitter| transmitter.replay_trace(trace.clone()));
    }

    /// Sets the latency of the bytes that are written afterwards.
    pub fn set_latency(&self, latency: Duration) {
        self.update_transmitters(|transmitter| transmitter.delay.latency = to_nanos(latency));
    }

    /// Sets the jitter of the bytes that are written afterwards.
    pub fn set_jitter(&self, jitter: Duration) {
        self.update_transmitters(|transmitter| transmitter.delay.jitter = to_nanos(jitter));
    }

    /// Sets the [`loss`](Link::loss) probability of the datagrams that are sent afterwards.
    ///
    /// # Panics
    ///
    /// If `probability` is not between 0 and 1.
    #[track_caller]
    pub fn set_loss(&self, probability: f64) {
        assert_probability("loss", probability);
        self.update_datagram_settings(|direction| direction.loss_probability = probability);
    }

    /// Sets the [`duplicate`](Link::duplicate) probability of the datagrams that are sent afterwards.
    ///
    /// # Panics
    ///
    /// If `probability` is not between 0 and 1.
    #[track_caller]
    pub fn set_duplicate(&self, probability: f64) {
        assert_probability("duplicate", probability);
        self.update_datagram_settings(|direction| direction.duplicate_probability = probability);
    }

    /// Sets the [`reorder`](Link::reorder) probability of the datagrams that are sent afterwards.
    ///
    /// # Panics
    ///
    /// If `probability` is not between 0 and 1.
    #[track_caller]
    pub fn set_reorder(&self, probability: f64) {
        assert_probability("reorder", probability);
        self.update_datagram_settings(|direction| direction.reorder_probability = probability);
    }

    /// Sets the [`queue_limit`](Link::queue_limit). Datagrams that are already queued are kept.
    pub fn set_queue_limit(&self, max_bytes: usize) {
        self.update_datagram_settings(|direction| direction.queue_limit = Some(max_bytes));
    }

    /// Returns the counts of the datagrams in this handle's directions, for all pairs of the link.
    pub fn datagram_stats(&self) -> DatagramStats {
        self.shared.with_state(|state| {
            let (datagrams, transmitters, _) = state.borrow_datagrams();
            let stats =
                self.directions.clone().map(|direction| datagrams.collect_stats(transmitters, direction));
            stats.fold(DatagramStats::default(), DatagramStats::add_counts)
        })
    }

    /// Suspends transmission and delivery until [`resume`](Self::resume).
    ///
    /// Bytes that have already arrived can still be read. Nothing is lost, except for datagrams beyond the
    /// [`queue_limit`](Link::queue_limit).
    pub fn stall(&self) {
        self.stall_for(Duration::MAX);
    }

    /// [Stalls](Self::stall) for `duration` from now, replacing any earlier stall.
    pub fn stall_for(&self, duration: Duration) {
        self.update_transmitters(|transmitter| transmitter.clock.stall_for(to_nanos(duration)));
    }

    /// Ends a stall.
    pub fn resume(&self) {
        self.stall_for(Duration::ZERO);
    }

    /// Breaks every open connection immediately, in both directions. Later connections and datagrams are unaffected.
    ///
    /// Bytes in flight are lost. Writes fail with `kind`, and so do reads, after the bytes that had already arrived.
    /// [`ConnectionHandle::cut`] breaks one connection.
    #[doc(alias = "disconnect")]
    pub fn cut(&self, kind: ErrorKind) {
        self.shared.with_state(|state| {
            state.update_all_connections(|connection, transmitters| connection.disconnect(transmitters, kind))
        });
    }

    /// Breaks every open connection once `byte_count` more bytes have been written in this handle's directions.
    ///
    /// All of those bytes are delivered, followed by an error of `kind`. The cut happens once, and replaces any pending
    /// cut from an earlier call.
    pub fn cut_after(&self, byte_count: u64, kind: ErrorKind) {
        self.shared.with_state(|state| {
            state.scheduled_cut = Some(Box::new(ScheduledCut {
                directions: self.directions.clone(),
                remaining_bytes: byte_count,
                kind,
            }))
        });
    }
}

#[track_caller]
fn assert_probability(name: &str, probability: f64) {
    assert!(
        (0.0..=1.0).contains(&probability),
        "the {name} `probability` must be between 0 and 1, such as 0.02 for 2%, got {probability}"
    );
}

impl Default for Link {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").finish_non_exhaustive()
    }
}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Handle").field(&&["up", "down"][self.directions.clone()]).finish()
    }
}
