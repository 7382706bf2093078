//! The time at which each byte departs, at a constant rate or by a trace.

use std::time::Duration;

use super::trace::{OPPORTUNITY_BYTES, Trace};
use crate::meter::BucketParams;
use crate::policy::Rate;
use crate::time::{Nanos, TICK};

/// The TCP payload of an Ethernet frame.
const ETHERNET_PAYLOAD_BYTES: u64 = 1_460;

/// At a low rate, packets are shortened to this duration, so that a reader does not wait long for its first byte.
const MAX_PACKET_DURATION: Nanos = 10 * TICK;

/// Writes that depart within this interval are merged, so that tiny writes use little memory.
const COALESCE_INTERVAL: Nanos = TICK / 10;

/// A cursor in the capacity of one direction. Every time is computed from `origin`, so rounding does not accumulate.
#[derive(Debug)]
pub(super) struct Pacer {
    capacity: Capacity,
    origin: Nanos,
    /// The bytes of capacity since `origin` that are assigned or have passed unused.
    offset: u64,
    /// The constant rate, or the highest rate of the trace. Buffers are sized by it.
    peak_rate: Rate,
    /// The bytes that a flow transmits per turn.
    pub(super) packet_size: usize,
    /// The maximum total length of consecutive writes that are merged.
    pub(super) coalesce_size: usize,
}

#[derive(Debug)]
enum Capacity {
    Constant(BucketParams),
    Trace(Trace),
}

impl Pacer {
    /// Creates a pacer for `rate`, which must not be zero.
    pub(super) fn from_rate(rate: Rate, now: Nanos) -> Self {
        // A packet takes at least one tick, since the timer cannot separate smaller ones.
        let packet_size = count_bytes(rate, MAX_PACKET_DURATION)
            .min(ETHERNET_PAYLOAD_BYTES as usize)
            .max(count_bytes(rate, TICK))
            .max(1);
        Self {
            capacity: Capacity::Constant(BucketParams::new(rate, 0, Duration::ZERO)),
            origin: now,
            offset: 0,
            peak_rate: rate,
            packet_size,
            coalesce_size: count_bytes(rate, COALESCE_INTERVAL),
        }
    }

    pub(super) fn from_trace(trace: Trace, now: Nanos) -> Self {
        Self {
            peak_rate: trace.compute_peak_rate(),
            capacity: Capacity::Trace(trace),
            origin: now,
            offset: 0,
            packet_size: OPPORTUNITY_BYTES as usize,
            coalesce_size: 0,
        }
    }

    /// Returns the bytes that depart in `duration` at the peak rate.
    pub(super) fn count_peak_bytes(&self, duration: Nanos) -> usize {
        count_bytes(self.peak_rate, duration)
    }

    /// Returns a lower bound on the time that `byte_count` bytes take.
    pub(super) fn compute_min_duration(&self, byte_count: usize) -> Nanos {
        match &self.capacity {
            Capacity::Constant(params) => params.accrual_duration(byte_count as u64),
            Capacity::Trace(_) => 0,
        }
    }

    /// Skips the capacity before `now`. All assigned bytes must have departed.
    pub(super) fn skip_idle_time(&mut self, now: Nanos) {
        match &self.capacity {
            Capacity::Constant(_) => (self.origin, self.offset) = (now, 0),
            Capacity::Trace(trace) => {
                self.offset = self.offset.max(trace.count_bytes_before(now - self.origin))
            }
        }
    }

    /// Assigns the next capacity to `byte_count` bytes, which must not be zero. Returns when the last of them departs.
    pub(super) fn assign_bytes(&mut self, byte_count: usize) -> Nanos {
        self.offset = self.offset.saturating_add(byte_count as u64);
        self.origin.saturating_add(match &self.capacity {
            Capacity::Constant(params) => params.accrual_duration(self.offset),
            Capacity::Trace(trace) => trace.compute_opportunity_time((self.offset - 1) / OPPORTUNITY_BYTES),
        })
    }

    /// Releases the capacity of the last `assigned_bytes`, except for up to `max_departed_bytes` that have departed by
    /// `now`. Returns the number of those.
    pub(super) fn rewind(&mut self, assigned_bytes: usize, max_departed_bytes: usize, now: Nanos) -> usize {
        let elapsed = now - self.origin;
        let current_offset = match &self.capacity {
            Capacity::Constant(_) => self.peak_rate.tokens_accrued_in(Duration::from_nanos(elapsed)),
            Capacity::Trace(trace) => trace.count_bytes_before(elapsed.saturating_add(1)),
        };
        let start_offset = self.offset - assigned_bytes as u64;
        let departed_bytes = current_offset.saturating_sub(start_offset).min(max_departed_bytes as u64);
        self.offset = start_offset + departed_bytes;
        departed_bytes as usize
    }

    /// Continues the byte that `previous`, which was just rewound, had partly transmitted. Without this, frequent rate
    /// changes would stop a slow link.
    pub(super) fn continue_partial_byte(&mut self, previous: &Self, now: Nanos) {
        if let (Capacity::Constant(params), Capacity::Constant(previous_params)) =
            (&self.capacity, &previous.capacity)
        {
            let elapsed =
                (now - previous.origin).saturating_sub(previous_params.accrual_duration(previous.offset));
            let rate_ratio = previous.peak_rate.as_per_second() / self.peak_rate.as_per_second();
            let progress = ((elapsed as f64 * rate_ratio) as Nanos).min(params.accrual_duration(1));
            self.origin = now.saturating_sub(progress);
        }
    }
}

fn count_bytes(rate: Rate, duration: Nanos) -> usize {
    rate.tokens_accrued_in(Duration::from_nanos(duration)).try_into().unwrap_or(usize::MAX)
}
