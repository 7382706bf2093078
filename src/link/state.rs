//! The state of a link: two transmitters, and all connections and datagram pairs. It never reads a clock.

use std::io::ErrorKind;
use std::mem;
use std::task::Waker;

use slab::Slab;
use tokio::io::ReadBuf;

use super::connection::Connection;
use super::datagram_table::DatagramTable;
use super::direction::{Direction, Directions, UP};
use super::io_attempt::IoAttempt;
use super::transmitter::Transmitter;
use crate::sys::WakeList;
use crate::time::Nanos;

#[derive(Debug)]
pub(super) struct LinkState {
    /// Indexed by [`Direction`].
    pub(super) transmitters: [Transmitter; 2],
    connections: Slab<Box<Connection>>,
    next_serial_number: u64,
    /// Allocated on first use.
    datagrams: Option<Box<DatagramTable>>,
    pub(super) rng: fastrand::Rng,
    pub(super) scheduled_cut: Option<Box<ScheduledCut>>,
    wakers: WakeList,
}

/// Identifies a connection. `index` is reused after the connection is removed, but `serial_number` is not.
#[derive(Clone, Copy, Debug)]
pub(super) struct ConnectionId {
    index: usize,
    pub(super) serial_number: u64,
}

/// Every connection ends with an error of `kind` once `remaining_bytes` more have been written in `directions`.
#[derive(Debug)]
pub(super) struct ScheduledCut {
    pub(super) directions: Directions,
    pub(super) remaining_bytes: u64,
    pub(super) kind: ErrorKind,
}

impl LinkState {
    pub(super) fn new() -> Self {
        Self {
            transmitters: Default::default(),
            connections: Slab::with_capacity(1),
            next_serial_number: 0,
            datagrams: None,
            rng: fastrand::Rng::with_seed(0),
            scheduled_cut: None,
            wakers: WakeList::default(),
        }
    }

    /// Advances to `now` on the link's clock.
    pub(super) fn advance_to(&mut self, now: Nanos) {
        self.transmitters.iter_mut().for_each(|transmitter| transmitter.advance_to(now));
    }

    /// Returns the latest reading of the link's clock.
    pub(super) fn now(&self) -> Nanos {
        self.transmitters[UP].clock.link_now()
    }

    /// Returns the wakers of the tasks that must retry. It must be called after each operation.
    pub(super) fn take_wakers(&mut self) -> WakeList {
        if self.transmitters.each_mut().map(|transmitter| mem::take(&mut transmitter.was_rescheduled))
            != [false; 2]
        {
            self.wake_tasks(Connection::has_queued_bytes);
        }
        mem::take(&mut self.wakers)
    }

    /// Wakes the tasks of all datagram sockets, and of the connections for which `is_affected` returns `true`.
    pub(super) fn wake_tasks(&mut self, is_affected: impl Fn(&Connection, &[Transmitter; 2]) -> bool) {
        for (_, connection) in &mut self.connections {
            if is_affected(connection, &self.transmitters) {
                connection.wake_tasks(&mut self.wakers);
            }
        }
        if let Some(datagrams) = &mut self.datagrams {
            datagrams.wake_receivers(&mut self.wakers);
        }
    }

    /// Creates a connection with two ends.
    pub(super) fn add_connection(&mut self) -> ConnectionId {
        let serial_number = self.next_serial_number;
        self.next_serial_number += 1;
        let connection = Connection::new(&mut self.transmitters, &mut self.rng, serial_number);
        ConnectionId { index: self.connections.insert(Box::new(connection)), serial_number }
    }

    /// Returns the connections that have an open end, oldest first.
    pub(super) fn list_connections(&self) -> Vec<ConnectionId> {
        let mut connection_ids = Vec::from_iter(
            self.connections
                .iter()
                .map(|(index, connection)| ConnectionId { index, serial_number: connection.serial_number }),
        );
        connection_ids.sort_unstable_by_key(|connection_id| connection_id.serial_number);
        connection_ids
    }

    /// Calls `update` and wakes the connection's tasks, if it still exists. Removes it if that closed its last end.
    pub(super) fn update_connection(
        &mut self,
        ConnectionId { index, serial_number }: ConnectionId,
        update: impl FnOnce(&mut Connection, &mut [Transmitter; 2]),
    ) {
        let connection = self.connections.get_mut(index);
        if let Some(connection) = connection.filter(|connection| connection.serial_number == serial_number) {
            update(connection, &mut self.transmitters);
            connection.wake_tasks(&mut self.wakers);
            if connection.end_count == 0 {
                self.connections.remove(index);
            }
        }
    }

    /// Calls `update` for each connection, and wakes its tasks.
    pub(super) fn update_all_connections(&mut self, update: impl Fn(&mut Connection, &mut [Transmitter; 2])) {
        for connection_id in self.list_connections() {
            self.update_connection(connection_id, &update);
        }
    }

    /// Writes a prefix of `bytes`, or stores `waker`. A write that reaches the scheduled cut is truncated and triggers it.
    pub(super) fn try_write(
        &mut self,
        connection_id: ConnectionId,
        direction: Direction,
        bytes: &[u8],
        waker: &Waker,
    ) -> IoAttempt<usize> {
        let cut = self
            .scheduled_cut
            .as_mut()
            .filter(|cut| cut.directions.contains(&direction) && !bytes.is_empty());
        let max_len =
            cut.as_ref().map_or(bytes.len(), |cut| cut.remaining_bytes.min(bytes.len() as u64) as usize);
        let connection = &mut self.connections[connection_id.index];
        let attempt = connection.try_write(
            &mut self.transmitters,
            direction,
            &bytes[..max_len],
            waker,
            &mut self.wakers,
        );
        let (Some(cut), IoAttempt::Ready(Ok(written_len))) = (cut, attempt) else { return attempt };
        cut.remaining_bytes -= written_len as u64;
        if cut.remaining_bytes > 0 {
            return attempt;
        }
        let kind = cut.kind;
        self.scheduled_cut = None;
        self.update_all_connections(|connection, transmitters| {
            connection.disconnect_after_delivery(transmitters, kind);
        });
        IoAttempt::Ready(if written_len == 0 { Err(kind) } else { Ok(written_len) })
    }

    /// Reads the bytes that have arrived into `buf`, or stores `waker`.
    pub(super) fn try_read(
        &mut self,
        connection_id: ConnectionId,
        direction: Direction,
        buf: &mut ReadBuf<'_>,
        waker: &Waker,
    ) -> IoAttempt<()> {
        let connection = &mut self.connections[connection_id.index];
        connection.try_read(&mut self.transmitters, direction, buf, waker, &mut self.wakers)
    }

    /// Returns the number of unread bytes that are known to have arrived.
    pub(super) fn arrived_bytes(&self, connection_id: ConnectionId, direction: Direction) -> usize {
        self.connections[connection_id.index].arrived_bytes(direction)
    }

    /// Returns `true` if a write in `direction` could be read, and stores `waker`.
    pub(super) fn check_peer_open(
        &mut self,
        connection_id: ConnectionId,
        direction: Direction,
        waker: &Waker,
    ) -> bool {
        self.connections[connection_id.index].check_peer_open(direction, waker)
    }

    /// Returns the datagram table, and the other arguments of its methods.
    pub(super) fn borrow_datagrams(&mut self) -> (&mut DatagramTable, &mut [Transmitter; 2], &mut WakeList) {
        (self.datagrams.get_or_insert_default(), &mut self.transmitters, &mut self.wakers)
    }

    /// Returns `true` if an unread datagram is known to have arrived.
    pub(super) fn has_received_datagram(&self, pair_id: usize, direction: Direction) -> bool {
        self.datagrams.as_ref().is_some_and(|datagrams| datagrams.has_received(pair_id, direction))
    }

    /// Creates a datagram pair, and returns its ID.
    pub(super) fn add_datagram_pair(&mut self) -> usize {
        self.datagrams.get_or_insert_default().add_pair(&mut self.transmitters, &mut self.rng)
    }
}
