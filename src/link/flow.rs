//! The timing of one sender's bytes: queued, then in flight, then arrived. It holds their counts, not their contents.

use std::collections::VecDeque;

use crate::time::{NEVER, Nanos};

/// The time from a packet's departure to its arrival: `latency`, plus a random part of `jitter`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Delay {
    pub(super) latency: Nanos,
    pub(super) jitter: Nanos,
}

/// The part of a write that has not departed.
#[derive(Debug)]
struct QueuedWrite {
    len: usize,
    /// The delay that was set at the time of the write.
    delay: Delay,
}

/// Bytes that arrive at the same instant.
#[derive(Clone, Copy, Debug)]
pub(super) struct Arrival {
    pub(super) len: usize,
    pub(super) arrives_at: Nanos,
}

/// One direction of a connection or of a datagram pair. Its bytes arrive in order. All times are local.
#[derive(Debug)]
pub(super) struct Flow {
    queued: VecDeque<QueuedWrite>,
    /// The total length of `queued`.
    queued_bytes: usize,
    in_flight: VecDeque<Arrival>,
    last_departure_at: Nanos,
    jitter_rng: fastrand::Rng,
    /// The time of this flow's first packet in the transmitter's schedule, or [`NEVER`].
    pub(super) next_departure_at: Nanos,
    /// The total length of this flow's packets in the transmitter's schedule.
    pub(super) scheduled_bytes: usize,
    /// A closed flow remains only until its packets have left the schedule.
    pub(super) is_closed: bool,
}

impl Flow {
    pub(super) fn new(jitter_rng: fastrand::Rng) -> Self {
        Self {
            queued: VecDeque::new(),
            queued_bytes: 0,
            in_flight: VecDeque::new(),
            last_departure_at: 0,
            jitter_rng,
            next_departure_at: NEVER,
            scheduled_bytes: 0,
            is_closed: false,
        }
    }

    pub(super) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    /// Appends a write to the queue. It is merged with the previous one if their total is at most `coalesce_size`.
    pub(super) fn enqueue_write(&mut self, len: usize, delay: Delay, coalesce_size: usize) {
        self.queued_bytes += len;
        match self.queued.back_mut() {
            Some(last) if last.delay == delay && last.len + len <= coalesce_size => last.len += len,
            _ => self.queued.push_back(QueuedWrite { len, delay }),
        }
    }

    /// Returns the lengths of the queued writes, truncated to a total of `max_bytes`.
    pub(super) fn peek_write_lengths(&self, max_bytes: usize) -> impl Iterator<Item = usize> {
        self.queued.iter().scan(max_bytes, |remaining_bytes, write| {
            let len = write.len.min(*remaining_bytes);
            *remaining_bytes -= len;
            (len > 0).then_some(len)
        })
    }

    /// Moves `len` bytes of the first queued write into flight.
    pub(super) fn depart_queued(&mut self, len: usize, departs_at: Nanos) {
        let write = &mut self.queued[0];
        let delay = write.delay;
        write.len -= len;
        if write.len == 0 {
            self.queued.pop_front();
        }
        self.queued_bytes -= len;
        self.push_in_flight(len, delay, departs_at);
    }

    /// Puts `len` bytes in flight. Bytes that depart at the same instant arrive together, unless the latency was raised.
    pub(super) fn push_in_flight(&mut self, len: usize, delay: Delay, departs_at: Nanos) {
        let min_arrives_at = departs_at.saturating_add(delay.latency);
        match self.in_flight.back_mut() {
            Some(last) if self.last_departure_at == departs_at && last.arrives_at >= min_arrives_at => {
                last.len += len;
            }
            last => {
                let arrives_at = min_arrives_at
                    .saturating_add(self.jitter_rng.u64(..=delay.jitter))
                    .max(last.map_or(0, |last| last.arrives_at));
                self.in_flight.push_back(Arrival { len, arrives_at });
            }
        }
        self.last_departure_at = departs_at;
    }

    /// Removes the first bytes in flight, if they have arrived by `now`.
    pub(super) fn pop_arrival(&mut self, now: Nanos) -> Option<Arrival> {
        let arrival = *self.in_flight.front().filter(|arrival| arrival.arrives_at <= now)?;
        self.in_flight.pop_front();
        if self.in_flight.is_empty() && self.queued.is_empty() {
            // An idle flow holds no memory.
            (self.queued, self.in_flight) = Default::default();
        }
        Some(arrival)
    }

    /// Returns a lower bound on the time of the next arrival, or [`NEVER`] if the flow is empty.
    pub(super) fn estimate_next_arrival(&self) -> Nanos {
        match (self.in_flight.front(), self.queued.front()) {
            (Some(arrival), _) => arrival.arrives_at,
            (None, Some(write)) => self.next_departure_at.saturating_add(write.delay.latency),
            (None, None) => NEVER,
        }
    }
}
