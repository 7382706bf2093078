//! One direction of a link: a round-robin scheduler of flows. It is given the time, and has no task.
//!
//! Each flow that has queued bytes has one *turn* in the schedule, with the departure times of up to one packet size of
//! them. When a turn has departed, the flow's next turn is appended. So only one round is ever committed, and a new
//! flow waits for at most that, however much the others have queued.

use std::collections::VecDeque;
use std::mem;

use slab::Slab;

use super::flow::{Arrival, Delay, Flow};
use super::local_clock::LocalClock;
use super::pacer::Pacer;
use super::trace::Trace;
use crate::policy::Rate;
use crate::time::{NEVER, Nanos, TICK};

/// The bytes that a connection buffers for a slow reader, in addition to those in flight.
pub(super) const RECEIVE_BUFFER_BYTES: usize = 64 << 10;

/// The maximum bytes in flight per connection, if there is a delay but no rate limit.
const UNLIMITED_WINDOW_BYTES: usize = 8 << 20;

/// The time to transmit the send buffers of all backlogged connections. A writer is woken when a third of its buffer is
/// free, so its timer may be 10 ms late without idling the link.
const SEND_BUFFER_DURATION: Nanos = 30 * TICK;

const MIN_SEND_BUFFER_PACKETS: usize = 3;

/// The window covers the delay and this duration, so that it does not limit a full send buffer.
const WINDOW_MARGIN: Nanos = SEND_BUFFER_DURATION + 10 * TICK;

/// The schedule is rebuilt once one in this many of its bytes belongs to a closed flow. The threshold keeps the cost of
/// closing all flows linear in their number.
const MAX_STALE_RATIO: usize = 16;

pub(super) type FlowId = usize;

/// All times are local.
#[derive(Debug, Default)]
pub(super) struct Transmitter {
    pub(super) clock: LocalClock,
    /// The delay of the bytes that are written from now on.
    pub(super) delay: Delay,
    /// `None` if the rate is unlimited.
    pacer: Option<Box<Pacer>>,
    flows: Slab<Flow>,
    /// In order of departure. The packets of one turn are adjacent.
    schedule: VecDeque<ScheduledPacket>,
    /// The total length of `schedule`.
    scheduled_bytes: usize,
    /// The part of `scheduled_bytes` that belongs to closed flows.
    stale_bytes: usize,
    /// The number of flows in `schedule`.
    turn_count: usize,
    /// Set when departures may have become earlier, so that waiting tasks must recompute their retry times.
    pub(super) was_rescheduled: bool,
}

/// The part of one write that is transmitted in one turn.
#[derive(Clone, Copy, Debug)]
struct ScheduledPacket {
    flow_id: FlowId,
    len: usize,
    departs_at: Nanos,
}

impl Transmitter {
    /// Advances to `link_now` on the link's clock, and puts the packets that have departed in flight.
    pub(super) fn advance_to(&mut self, link_now: Nanos) {
        self.clock.advance_to(link_now);
        self.record_departures();
    }

    fn record_departures(&mut self) {
        while let Some(&packet) = self.schedule.front() {
            if packet.departs_at > self.clock.now() || self.clock.is_stalled() {
                break;
            }
            self.schedule.pop_front();
            self.scheduled_bytes -= packet.len;
            let flow = &mut self.flows[packet.flow_id];
            flow.scheduled_bytes -= packet.len;
            flow.depart_queued(packet.len, packet.departs_at);
            if flow.is_closed {
                self.stale_bytes -= packet.len;
            }
            if flow.scheduled_bytes > 0 {
                flow.next_departure_at = self.schedule[0].departs_at;
            } else {
                self.turn_count -= 1;
                self.schedule_turn(packet.flow_id, packet.departs_at);
            }
        }
    }

    /// Appends a turn for the flow, which must have none, if it has queued bytes. Removes the flow if it is closed.
    fn schedule_turn(&mut self, flow_id: FlowId, ready_at: Nanos) {
        let flow = &mut self.flows[flow_id];
        if flow.is_closed {
            self.flows.remove(flow_id);
            return;
        }
        let packet_size = self.pacer.as_ref().map_or(usize::MAX, |pacer| pacer.packet_size);
        let first_index = self.schedule.len();
        let mut turn_bytes = 0;
        for len in flow.peek_write_lengths(packet_size) {
            let departs_at =
                self.pacer.as_mut().map_or(ready_at, |pacer| pacer.assign_bytes(len).max(ready_at));
            self.schedule.push_back(ScheduledPacket { flow_id, len, departs_at });
            turn_bytes += len;
        }
        flow.next_departure_at = self.schedule.get(first_index).map_or(NEVER, |packet| packet.departs_at);
        flow.scheduled_bytes = turn_bytes;
        self.scheduled_bytes += turn_bytes;
        self.turn_count += usize::from(turn_bytes > 0);
    }

    /// Empties the schedule, after the transmitted part of its first packet has departed. Returns its flows in order.
    fn cancel_schedule(&mut self) -> Vec<FlowId> {
        let schedule = mem::take(&mut self.schedule);
        let mut flow_ids = Vec::from_iter(schedule.iter().map(|packet| packet.flow_id));
        flow_ids.dedup();
        if let (Some(first), Some(pacer)) = (schedule.front(), &mut self.pacer) {
            let departed_bytes = pacer.rewind(self.scheduled_bytes, first.len - 1, self.clock.now());
            if departed_bytes > 0 {
                self.flows[first.flow_id].depart_queued(departed_bytes, self.clock.compute_deadline(0));
                // This ends its turn. Otherwise frequent changes would starve the other flows.
                flow_ids.rotate_left(1);
            }
        }
        (self.scheduled_bytes, self.stale_bytes, self.turn_count) = (0, 0, 0);
        flow_ids
    }

    fn rebuild_schedule(&mut self, flow_ids: Vec<FlowId>) {
        for flow_id in flow_ids {
            self.schedule_turn(flow_id, self.clock.now());
        }
        self.was_rescheduled = true;
    }

    fn replace_pacer(&mut self, mut pacer: Option<Pacer>) {
        self.clock.set_zero_rate(false);
        let flow_ids = self.cancel_schedule();
        if let (Some(pacer), Some(previous), false) = (&mut pacer, &self.pacer, flow_ids.is_empty()) {
            pacer.continue_partial_byte(previous, self.clock.now());
        }
        self.pacer = pacer.map(Box::new);
        self.rebuild_schedule(flow_ids);
    }

    /// Sets the rate, also for the queued bytes. `None` means unlimited.
    pub(super) fn set_rate(&mut self, rate: Option<Rate>) {
        if rate.is_some_and(|rate| rate.amount() == 0) {
            self.clock.set_zero_rate(true);
        } else {
            self.replace_pacer(rate.map(|rate| Pacer::from_rate(rate, self.clock.now())));
        }
    }

    /// Replaces the rate with `trace`, which starts now.
    pub(super) fn replay_trace(&mut self, trace: Trace) {
        self.replace_pacer(Some(Pacer::from_trace(trace, self.clock.now())));
    }

    pub(super) fn open_flow(&mut self, jitter_rng: fastrand::Rng) -> FlowId {
        if self.flows.capacity() == 0 {
            // Most links have one flow.
            self.flows.reserve_exact(1);
        }
        self.flows.insert(Flow::new(jitter_rng))
    }

    /// Discards the flow's bytes, and releases its capacity to the other flows. `flow_id` is invalid afterwards.
    pub(super) fn close_flow(&mut self, flow_id: FlowId) {
        let flow = &mut self.flows[flow_id];
        if flow.scheduled_bytes == 0 {
            self.flows.remove(flow_id);
            return;
        }
        flow.is_closed = true;
        self.stale_bytes += flow.scheduled_bytes;
        if self.stale_bytes >= self.scheduled_bytes / MAX_STALE_RATIO {
            let flow_ids = self.cancel_schedule();
            self.rebuild_schedule(flow_ids);
        }
    }

    /// Returns `true` if bytes depart at the instant of their write, and so are never queued.
    pub(super) fn departs_immediately(&self) -> bool {
        self.pacer.is_none() && !self.clock.is_stalled()
    }

    /// Appends `len` bytes, which must not be zero, to the flow.
    pub(super) fn send_bytes(&mut self, flow_id: FlowId, len: usize) {
        let now = self.clock.now();
        if self.departs_immediately() {
            self.flows[flow_id].push_in_flight(len, self.delay, now);
            return;
        }
        let flow = &mut self.flows[flow_id];
        flow.enqueue_write(
            len,
            self.delay,
            self.pacer.as_ref().map_or(usize::MAX, |pacer| pacer.coalesce_size),
        );
        if flow.scheduled_bytes == 0 {
            if let (Some(pacer), true) = (&mut self.pacer, self.schedule.is_empty()) {
                pacer.skip_idle_time(now);
            }
            self.schedule_turn(flow_id, now);
        }
    }

    /// Returns the number of the flow's bytes that have not departed.
    pub(super) fn queued_bytes(&self, flow_id: FlowId) -> usize {
        self.flows[flow_id].queued_bytes()
    }

    /// Removes the flow's next bytes, if they have arrived.
    pub(super) fn pop_arrival(&mut self, flow_id: FlowId) -> Option<Arrival> {
        self.flows[flow_id].pop_arrival(self.clock.now())
    }

    /// Returns a lower bound on the time of the flow's next arrival, or [`NEVER`] if it is empty.
    pub(super) fn estimate_next_arrival(&self, flow_id: FlowId) -> Nanos {
        self.flows[flow_id].estimate_next_arrival()
    }

    /// Returns the time at which a writer whose send buffer is full should retry.
    pub(super) fn estimate_refill_time(&self, flow_id: FlowId) -> Nanos {
        let flow = &self.flows[flow_id];
        let min_duration =
            self.pacer.as_ref().map_or(0, |pacer| pacer.compute_min_duration(flow.queued_bytes() / 3));
        flow.next_departure_at.max(self.clock.now().saturating_add(min_duration))
    }

    /// Returns the arrival time of a handshake or close that is sent now. These use no bandwidth and have no jitter.
    pub(super) fn compute_signal_arrival(&self) -> Nanos {
        self.clock.compute_deadline(self.delay.latency)
    }

    /// Returns the bytes that depart in `duration` at the peak rate, or `None` if the rate is unlimited.
    pub(super) fn count_peak_bytes(&self, duration: Nanos) -> Option<usize> {
        Some(self.pacer.as_ref()?.count_peak_bytes(duration))
    }

    /// Returns the maximum that one connection has written and that has not departed.
    pub(super) fn compute_send_buffer_size(&self) -> usize {
        self.pacer.as_ref().map_or(usize::MAX, |pacer| {
            let equal_share = pacer.count_peak_bytes(SEND_BUFFER_DURATION) / self.turn_count.max(1);
            equal_share.max(pacer.packet_size.saturating_mul(MIN_SEND_BUFFER_PACKETS))
        })
    }

    /// Returns the maximum that one connection has written and that has not been read.
    pub(super) fn compute_window_size(&self) -> usize {
        let max_delay = self.delay.latency.saturating_add(self.delay.jitter);
        self.count_peak_bytes(max_delay.saturating_add(WINDOW_MARGIN))
            .unwrap_or(if max_delay > 0 { UNLIMITED_WINDOW_BYTES } else { 0 })
            .saturating_add(RECEIVE_BUFFER_BYTES)
    }
}
