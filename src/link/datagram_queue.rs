//! One direction of one datagram pair: its faults, its queue limit and its receive buffer.

use std::collections::VecDeque;
use std::task::Waker;

use smallvec::SmallVec;
use tokio::io::ReadBuf;

use super::datagram_stats::DatagramStats;
use super::io_attempt::IoAttempt;
use super::transmitter::{FlowId, Transmitter};
use crate::sys::WakeList;
use crate::time::{NEVER, Nanos, TICK};

/// The default queue limit is the bytes of this duration, and at least [`MIN_DEFAULT_QUEUE_LIMIT`].
const DEFAULT_QUEUE_DURATION: Nanos = 100 * TICK;
const MIN_DEFAULT_QUEUE_LIMIT: usize = 256 << 10;

/// The memory for datagrams that have arrived and are unread, unless the queue limit is higher.
const MIN_RECEIVE_BUFFER_BYTES: usize = 64 << 20;

/// The maximum time that a reordered datagram waits for a later one.
const REORDER_TIMEOUT: Nanos = 100 * TICK;

/// The settings and counts that all datagram pairs share in one direction.
#[derive(Debug, Default)]
pub(super) struct DatagramDirection {
    pub(super) loss_probability: f64,
    pub(super) duplicate_probability: f64,
    pub(super) reorder_probability: f64,
    /// `None` selects the default.
    pub(super) queue_limit: Option<usize>,
    pub(super) stats: DatagramStats,
}

#[derive(Debug)]
struct Datagram {
    payload: Vec<u8>,
    is_reordered: bool,
}

/// Each method takes the transmitter and the [`DatagramDirection`] of this queue's direction.
#[derive(Debug)]
pub(super) struct DatagramQueue {
    flow_id: FlowId,
    fault_rng: fastrand::Rng,
    /// The datagrams that are queued or in flight.
    in_transit: VecDeque<Datagram>,
    /// The number of bytes of the first datagram in transit that have arrived.
    arrived_bytes: usize,
    /// Reordered datagrams that have arrived. They are released, newest first, after the next datagram.
    held: Vec<Vec<u8>>,
    /// The local time at which `held` is released if no datagram arrives, or [`NEVER`] if it is empty.
    hold_deadline: Nanos,
    received: VecDeque<Vec<u8>>,
    /// The total [`compute_memory_size`] of `received`.
    received_size: usize,
    receiver_wakers: SmallVec<[Waker; 1]>,
}

/// An empty datagram counts as one byte, so that the rate and the queue limit apply to it.
fn compute_wire_len(payload: &[u8]) -> usize {
    payload.len().max(1)
}

fn compute_memory_size(payload: &[u8]) -> usize {
    payload.len() + size_of::<Vec<u8>>()
}

impl DatagramQueue {
    /// Forks `rng`, so that the faults and the jitter are independent of other traffic and of each other.
    pub(super) fn new(transmitter: &mut Transmitter, rng: &mut fastrand::Rng) -> Self {
        Self {
            flow_id: transmitter.open_flow(rng.fork()),
            fault_rng: rng.fork(),
            in_transit: VecDeque::new(),
            arrived_bytes: 0,
            held: Vec::new(),
            hold_deadline: NEVER,
            received: VecDeque::new(),
            received_size: 0,
            receiver_wakers: SmallVec::new(),
        }
    }

    /// Wakes the receivers, so that they recompute their retry times.
    pub(super) fn wake_receivers(&mut self, wakers: &mut WakeList) {
        while let Some(waker) = self.receiver_wakers.pop() {
            wakers.push(waker);
        }
    }

    pub(super) fn send_datagram(
        &mut self,
        transmitter: &mut Transmitter,
        direction: &mut DatagramDirection,
        payload: &[u8],
    ) {
        // This applies the receive buffer's limit even if the receiver never reads.
        self.record_arrivals(transmitter, direction);
        // One fork per datagram, so that no probability affects which datagrams the other faults select.
        let mut rng = self.fault_rng.fork();
        let mut sample_fault = |probability: f64| rng.f64() < probability;
        if sample_fault(direction.loss_probability) {
            direction.stats.lost += 1;
            return;
        }
        let is_duplicated = sample_fault(direction.duplicate_probability);
        let is_reordered = sample_fault(direction.reorder_probability);
        direction.stats.duplicated += u64::from(is_duplicated);
        let wire_len = compute_wire_len(payload);
        for _ in 0..1 + usize::from(is_duplicated) {
            if self.has_queue_capacity(transmitter, direction, wire_len) {
                transmitter.send_bytes(self.flow_id, wire_len);
                self.in_transit.push_back(Datagram { payload: payload.to_vec(), is_reordered });
            } else {
                direction.stats.dropped += 1;
            }
        }
    }

    fn has_queue_capacity(
        &self,
        transmitter: &Transmitter,
        direction: &DatagramDirection,
        wire_len: usize,
    ) -> bool {
        let compute_default_limit =
            || transmitter.count_peak_bytes(DEFAULT_QUEUE_DURATION).unwrap_or(0).max(MIN_DEFAULT_QUEUE_LIMIT);
        transmitter.departs_immediately()
            || transmitter.queued_bytes(self.flow_id) + wire_len
                <= direction.queue_limit.unwrap_or_else(compute_default_limit)
    }

    /// Moves the datagrams that have arrived to the receive buffer.
    pub(super) fn record_arrivals(
        &mut self,
        transmitter: &mut Transmitter,
        direction: &mut DatagramDirection,
    ) {
        while let Some(arrival) = transmitter.pop_arrival(self.flow_id) {
            self.arrived_bytes += arrival.len;
            while let Some(Datagram { payload, is_reordered }) = self.pop_complete_datagram() {
                if self.hold_deadline < arrival.arrives_at {
                    self.release_held(direction);
                }
                if is_reordered {
                    self.held.push(payload);
                    self.hold_deadline =
                        self.hold_deadline.min(arrival.arrives_at.saturating_add(REORDER_TIMEOUT));
                } else {
                    self.deliver_payload(direction, payload);
                    self.release_held(direction);
                }
            }
        }
        if self.hold_deadline <= transmitter.clock.now() {
            self.release_held(direction);
        }
    }

    fn pop_complete_datagram(&mut self) -> Option<Datagram> {
        self.arrived_bytes =
            self.arrived_bytes.checked_sub(compute_wire_len(&self.in_transit.front()?.payload))?;
        self.in_transit.pop_front()
    }

    fn release_held(&mut self, direction: &mut DatagramDirection) {
        self.hold_deadline = NEVER;
        while let Some(payload) = self.held.pop() {
            self.deliver_payload(direction, payload);
        }
    }

    fn deliver_payload(&mut self, direction: &mut DatagramDirection, payload: Vec<u8>) {
        let received_size = self.received_size + compute_memory_size(&payload);
        if received_size > direction.queue_limit.unwrap_or(0).max(MIN_RECEIVE_BUFFER_BYTES) {
            direction.stats.dropped += 1;
            return;
        }
        direction.stats.delivered += 1;
        self.received_size = received_size;
        self.received.push_back(payload);
    }

    pub(super) fn has_received(&self) -> bool {
        !self.received.is_empty()
    }

    /// Moves the next datagram to `buf`, and discards the part that does not fit. If there is none, stores `waker`.
    pub(super) fn try_receive(
        &mut self,
        transmitter: &mut Transmitter,
        direction: &mut DatagramDirection,
        buf: &mut ReadBuf<'_>,
        waker: Option<&Waker>,
    ) -> IoAttempt<()> {
        self.record_arrivals(transmitter, direction);
        if let Some(payload) = self.received.pop_front() {
            self.received_size -= compute_memory_size(&payload);
            buf.put_slice(&payload[..payload.len().min(buf.remaining())]);
            return IoAttempt::Ready(Ok(()));
        }
        if let Some(waker) =
            waker.filter(|waker| !self.receiver_wakers.iter().any(|other| other.will_wake(waker)))
        {
            self.receiver_wakers.push(waker.clone());
        }
        let retry_at = transmitter.estimate_next_arrival(self.flow_id).min(self.hold_deadline);
        IoAttempt::RetryAt(transmitter.clock.to_link_time(retry_at))
    }

    /// Closes the receiver, which drops the datagrams that have not been delivered.
    pub(super) fn close(mut self, transmitter: &mut Transmitter, direction: &mut DatagramDirection) {
        self.record_arrivals(transmitter, direction);
        direction.stats.dropped += (self.in_transit.len() + self.held.len()) as u64;
        transmitter.close_flow(self.flow_id);
    }
}
