//! Both directions of one connection, and how closing one end affects the other.

use std::io::ErrorKind;
use std::task::Waker;

use tokio::io::ReadBuf;

use super::direction::{BOTH_DIRECTIONS, DOWN, Direction, UP, reverse_direction};
use super::io_attempt::IoAttempt;
use super::stream_queue::{StreamEnd, StreamQueue};
use super::transmitter::Transmitter;
use crate::sys::WakeList;
use crate::time::{NEVER, Nanos};

/// All arrays are indexed by the [`Direction`] in which the bytes travel.
#[derive(Debug)]
pub(super) struct Connection {
    /// The number of connections that the link created before this one.
    pub(super) serial_number: u64,
    /// The number of `End`s that have not been dropped.
    pub(super) end_count: u8,
    queues: [StreamQueue; 2],
    write_failures: [Option<Box<WriteFailure>>; 2],
    reader_wakers: [Option<Waker>; 2],
    writer_wakers: [Option<Waker>; 2],
}

/// The error that writes get once each direction has reached its deadline, which is a local time.
#[derive(Clone, Copy, Debug)]
struct WriteFailure {
    deadlines: [Nanos; 2],
    kind: ErrorKind,
}

impl WriteFailure {
    /// Returns the time on the link's clock at which writes start to fail, or `None` if they already do.
    fn check_deadlines(&self, transmitters: &[Transmitter; 2]) -> Option<Nanos> {
        BOTH_DIRECTIONS
            .filter_map(|direction| transmitters[direction].clock.check_deadline(self.deadlines[direction]))
            .max()
    }
}

impl Connection {
    /// Each flow gets a fork of `rng`, so that its jitter is independent of other traffic.
    pub(super) fn new(
        transmitters: &mut [Transmitter; 2],
        rng: &mut fastrand::Rng,
        serial_number: u64,
    ) -> Self {
        Self {
            serial_number,
            end_count: 2,
            queues: [UP, DOWN]
                .map(|direction| StreamQueue::new(transmitters[direction].open_flow(rng.fork()))),
            write_failures: [None, None],
            reader_wakers: [None, None],
            writer_wakers: [None, None],
        }
    }

    /// Wakes all readers and writers, so that they recompute their retry times.
    pub(super) fn wake_tasks(&mut self, wakers: &mut WakeList) {
        wakers.extend(self.reader_wakers.iter_mut().chain(&mut self.writer_wakers).filter_map(Option::take));
    }

    pub(super) fn has_queued_bytes(&self, transmitters: &[Transmitter; 2]) -> bool {
        self.queues.iter().zip(transmitters).any(|(queue, transmitter)| queue.has_queued_bytes(transmitter))
    }

    pub(super) fn arrived_bytes(&self, direction: Direction) -> usize {
        self.queues[direction].arrived_bytes()
    }

    /// Writes a prefix of `bytes`, or stores `waker`.
    pub(super) fn try_write(
        &mut self,
        transmitters: &mut [Transmitter; 2],
        direction: Direction,
        bytes: &[u8],
        waker: &Waker,
        wakers: &mut WakeList,
    ) -> IoAttempt<usize> {
        let fails_at = match self.check_writable(transmitters, direction) {
            Ok(fails_at) => fails_at,
            Err(kind) => return IoAttempt::Ready(Err(kind)),
        };
        if bytes.is_empty() {
            return IoAttempt::Ready(Ok(0));
        }
        let queue = &mut self.queues[direction];
        if !queue.can_deliver() {
            // The closed peer replies with a reset.
            let round_trip = transmitters[UP].delay.latency.saturating_add(transmitters[DOWN].delay.latency);
            let deadlines =
                transmitters.each_ref().map(|transmitter| transmitter.clock.compute_deadline(round_trip));
            self.write_failures[direction]
                .get_or_insert_with(|| Box::new(WriteFailure { deadlines, kind: ErrorKind::BrokenPipe }));
        }
        // A reader that waits for earlier bytes already has a timer.
        if !queue.has_unread_bytes() {
            wakers.extend(self.reader_wakers[direction].take());
        }
        match queue.try_write(&mut transmitters[direction], bytes) {
            IoAttempt::RetryAt(retry_at) => {
                self.writer_wakers[direction] = Some(waker.clone());
                IoAttempt::RetryAt(retry_at.min(fails_at))
            }
            ready => {
                self.writer_wakers[direction] = None;
                ready
            }
        }
    }

    /// Returns the error that a write gets, or else the time on the link's clock at which writes start to fail.
    fn check_writable(
        &mut self,
        transmitters: &[Transmitter; 2],
        direction: Direction,
    ) -> Result<Nanos, ErrorKind> {
        let fails_at = match &self.write_failures[direction] {
            Some(failure) => failure.check_deadlines(transmitters).ok_or_else(|| {
                self.queues[reverse_direction(direction)].take_reset().unwrap_or(failure.kind)
            })?,
            None => NEVER,
        };
        if self.queues[direction].is_writer_closed() { Err(ErrorKind::BrokenPipe) } else { Ok(fails_at) }
    }

    /// Reads the bytes that have arrived into `buf`, or stores `waker`.
    pub(super) fn try_read(
        &mut self,
        transmitters: &mut [Transmitter; 2],
        direction: Direction,
        buf: &mut ReadBuf<'_>,
        waker: &Waker,
        wakers: &mut WakeList,
    ) -> IoAttempt<()> {
        let queue = &mut self.queues[direction];
        let attempt = queue.try_read(&mut transmitters[direction], buf);
        self.reader_wakers[direction] = (!attempt.is_ready()).then(|| waker.clone());
        if attempt.is_ready() && queue.is_window_full {
            wakers.extend(self.writer_wakers[direction].take());
        }
        attempt
    }

    /// Returns `true` if a write in `direction` could be read. It stores `waker`, as a pending write does.
    pub(super) fn check_peer_open(&mut self, direction: Direction, waker: &Waker) -> bool {
        self.writer_wakers[direction] = Some(waker.clone());
        self.queues[direction].can_deliver() && self.write_failures[direction].is_none()
    }

    /// Closes the write side of `direction`. The reader gets `end` after the written bytes.
    pub(super) fn close_writer(
        &mut self,
        transmitters: &[Transmitter; 2],
        direction: Direction,
        end: StreamEnd,
    ) {
        self.queues[direction].close_writer(&transmitters[direction], end);
    }

    /// Closes the read side of `direction`. Writes fail with `kind` after the latency of the reverse direction.
    pub(super) fn abort_reader(
        &mut self,
        transmitters: &mut [Transmitter; 2],
        direction: Direction,
        kind: ErrorKind,
    ) {
        self.queues[direction].close_reader(&mut transmitters[direction]);
        let reverse = reverse_direction(direction);
        let mut deadlines = [0; 2];
        deadlines[reverse] = transmitters[reverse].compute_signal_arrival();
        self.write_failures[direction].get_or_insert_with(|| Box::new(WriteFailure { deadlines, kind }));
    }

    /// Closes the end that writes in `write_direction`, and sends a reset to the other end.
    pub(super) fn reset_end(&mut self, transmitters: &mut [Transmitter; 2], write_direction: Direction) {
        self.close_writer(transmitters, write_direction, StreamEnd::Reset);
        self.abort_reader(transmitters, reverse_direction(write_direction), ErrorKind::BrokenPipe);
    }

    /// Closes the end that writes in `write_direction`. As in TCP, that is a reset if it leaves bytes unread.
    pub(super) fn close_end(&mut self, transmitters: &mut [Transmitter; 2], write_direction: Direction) {
        let read_direction = reverse_direction(write_direction);
        if self.queues[read_direction].has_unread_bytes() {
            self.reset_end(transmitters, write_direction);
        } else {
            self.close_writer(transmitters, write_direction, StreamEnd::Eof);
            self.queues[read_direction].close_reader(&mut transmitters[read_direction]);
        }
    }

    /// Makes writes fail with `kind` immediately, and reads after all written bytes.
    pub(super) fn disconnect_after_delivery(&mut self, transmitters: &[Transmitter; 2], kind: ErrorKind) {
        for direction in BOTH_DIRECTIONS {
            self.close_writer(transmitters, direction, StreamEnd::Error(kind));
            let failure = &mut self.write_failures[direction];
            if failure.as_ref().is_none_or(|failure| failure.check_deadlines(transmitters).is_some()) {
                *failure = Some(Box::new(WriteFailure { deadlines: [0; 2], kind }));
            }
        }
    }

    /// Makes writes fail with `kind` immediately, and reads after the bytes that have arrived. The others are lost.
    pub(super) fn disconnect(&mut self, transmitters: &mut [Transmitter; 2], kind: ErrorKind) {
        for direction in BOTH_DIRECTIONS {
            self.queues[direction].disconnect(&mut transmitters[direction], kind);
        }
        self.disconnect_after_delivery(transmitters, kind);
    }
}
