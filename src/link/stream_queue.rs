//! One direction of one connection: the bytes that have been written and not yet read, and the end of the stream.

use std::io::ErrorKind;

use tokio::io::ReadBuf;

use super::byte_queue::ByteQueue;
use super::io_attempt::IoAttempt;
use super::transmitter::{FlowId, RECEIVE_BUFFER_BYTES, Transmitter};
use crate::time::{NEVER, Nanos};

/// What the reader gets after the last byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StreamEnd {
    Eof,
    /// As on Linux, one read or write fails with `ConnectionReset`, and later reads return end of file.
    Reset,
    /// Every read fails.
    Error(ErrorKind),
}

/// Each method takes the transmitter of this queue's direction.
#[derive(Debug)]
pub(super) struct StreamQueue {
    /// `None` once no more bytes can arrive, because the reader is closed or the connection is cut.
    flow_id: Option<FlowId>,
    bytes: ByteQueue,
    /// The length of the prefix of `bytes` that has arrived.
    arrived_bytes: usize,
    /// The number of bytes that were written after the reader was closed, up to [`RECEIVE_BUFFER_BYTES`].
    discarded_bytes: u32,
    end: Option<StreamEnd>,
    /// The local time at which `end` arrives.
    end_arrives_at: Nanos,
    /// Whether the last write found the window full, so that only a read can unblock the writer.
    pub(super) is_window_full: bool,
}

impl StreamQueue {
    pub(super) fn new(flow_id: FlowId) -> Self {
        Self {
            flow_id: Some(flow_id),
            bytes: ByteQueue::default(),
            arrived_bytes: 0,
            discarded_bytes: 0,
            end: None,
            end_arrives_at: NEVER,
            is_window_full: false,
        }
    }

    pub(super) fn arrived_bytes(&self) -> usize {
        self.arrived_bytes
    }

    pub(super) fn has_unread_bytes(&self) -> bool {
        self.bytes.len() > 0
    }

    pub(super) fn has_queued_bytes(&self, transmitter: &Transmitter) -> bool {
        self.flow_id.is_some_and(|flow_id| transmitter.queued_bytes(flow_id) > 0)
    }

    pub(super) fn is_writer_closed(&self) -> bool {
        self.end.is_some()
    }

    pub(super) fn can_deliver(&self) -> bool {
        self.flow_id.is_some()
    }

    /// Accepts as much of `bytes`, which must not be empty, as the window and the send buffer allow.
    pub(super) fn try_write(&mut self, transmitter: &mut Transmitter, bytes: &[u8]) -> IoAttempt<usize> {
        let Some(flow_id) = self.flow_id else {
            let write_len = bytes.len().min(RECEIVE_BUFFER_BYTES - self.discarded_bytes as usize);
            self.discarded_bytes += write_len as u32;
            return if write_len > 0 { IoAttempt::Ready(Ok(write_len)) } else { IoAttempt::RetryAt(NEVER) };
        };
        let free_window = transmitter.compute_window_size().saturating_sub(self.bytes.len());
        self.is_window_full = free_window == 0;
        if self.is_window_full {
            return IoAttempt::RetryAt(NEVER);
        }
        let free_buffer =
            transmitter.compute_send_buffer_size().saturating_sub(transmitter.queued_bytes(flow_id));
        if free_buffer == 0 {
            return IoAttempt::RetryAt(
                transmitter.clock.to_link_time(transmitter.estimate_refill_time(flow_id)),
            );
        }
        let write_len = bytes.len().min(free_window).min(free_buffer);
        self.bytes.push_bytes(&bytes[..write_len]);
        transmitter.send_bytes(flow_id, write_len);
        IoAttempt::Ready(Ok(write_len))
    }

    fn record_arrivals(&mut self, transmitter: &mut Transmitter) {
        while let Some(arrival) = self.flow_id.and_then(|flow_id| transmitter.pop_arrival(flow_id)) {
            self.arrived_bytes += arrival.len;
        }
    }

    /// Copies the bytes that have arrived into `buf`. As with `AsyncRead`, a success with no bytes means end of file.
    pub(super) fn try_read(&mut self, transmitter: &mut Transmitter, buf: &mut ReadBuf<'_>) -> IoAttempt<()> {
        self.record_arrivals(transmitter);
        if self.arrived_bytes > 0 || buf.remaining() == 0 {
            let read_len = self.arrived_bytes.min(buf.remaining());
            self.arrived_bytes -= read_len;
            self.bytes.pop_into(buf, read_len);
            return IoAttempt::Ready(Ok(()));
        }
        if let Some(flow_id) = self.flow_id.filter(|_| self.has_unread_bytes()) {
            return IoAttempt::RetryAt(
                transmitter.clock.to_link_time(transmitter.estimate_next_arrival(flow_id)),
            );
        }
        if let Some(retry_at) = transmitter.clock.check_deadline(self.end_arrives_at) {
            return IoAttempt::RetryAt(retry_at);
        }
        IoAttempt::Ready(match self.end {
            Some(StreamEnd::Error(kind)) => Err(kind),
            _ => self.take_reset().map_or(Ok(()), Err),
        })
    }

    /// Returns the error for a reset that has not been reported yet, and marks it as reported.
    pub(super) fn take_reset(&mut self) -> Option<ErrorKind> {
        let end = self.end.as_mut().filter(|end| **end == StreamEnd::Reset)?;
        *end = StreamEnd::Eof;
        Some(ErrorKind::ConnectionReset)
    }

    /// Sends `end` after the written bytes, unless an end has already been sent.
    pub(super) fn close_writer(&mut self, transmitter: &Transmitter, end: StreamEnd) {
        if self.end.is_none() {
            self.end = Some(end);
            self.end_arrives_at = transmitter.compute_signal_arrival();
        }
    }

    /// Discards all unread bytes, and those that are written later.
    pub(super) fn close_reader(&mut self, transmitter: &mut Transmitter) {
        if let Some(flow_id) = self.flow_id.take() {
            transmitter.close_flow(flow_id);
        }
        self.bytes = ByteQueue::default();
        self.arrived_bytes = 0;
    }

    /// Discards the bytes that have not arrived. Reads fail with `kind` after the others, unless the end had arrived.
    pub(super) fn disconnect(&mut self, transmitter: &mut Transmitter, kind: ErrorKind) {
        self.record_arrivals(transmitter);
        let now = transmitter.clock.now();
        if self.arrived_bytes < self.bytes.len() || self.end_arrives_at > now {
            self.bytes.truncate(self.arrived_bytes);
            self.end = Some(StreamEnd::Error(kind));
            self.end_arrives_at = now;
        }
        if let Some(flow_id) = self.flow_id.take() {
            transmitter.close_flow(flow_id);
        }
    }
}
