//! All datagram pairs of a link.

use std::task::Waker;

use slab::Slab;
use tokio::io::ReadBuf;

use super::datagram_queue::{DatagramDirection, DatagramQueue};
use super::datagram_stats::DatagramStats;
use super::direction::{DOWN, Direction, UP};
use super::io_attempt::IoAttempt;
use super::transmitter::Transmitter;
use crate::sys::WakeList;

/// All arrays are indexed by the [`Direction`] in which the datagrams travel.
#[derive(Debug, Default)]
pub(super) struct DatagramTable {
    /// A queue is `None` once its receiver has been dropped.
    pairs: Slab<[Option<DatagramQueue>; 2]>,
    pub(super) directions: [DatagramDirection; 2],
}

impl DatagramTable {
    /// Creates a pair, and returns its ID.
    pub(super) fn add_pair(&mut self, transmitters: &mut [Transmitter; 2], rng: &mut fastrand::Rng) -> usize {
        self.pairs
            .insert([UP, DOWN].map(|direction| Some(DatagramQueue::new(&mut transmitters[direction], rng))))
    }

    pub(super) fn wake_receivers(&mut self, wakers: &mut WakeList) {
        for queue in self.pairs.iter_mut().flat_map(|(_, pair)| pair).flatten() {
            queue.wake_receivers(wakers);
        }
    }

    pub(super) fn send_datagram(
        &mut self,
        transmitters: &mut [Transmitter; 2],
        pair_id: usize,
        direction: Direction,
        payload: &[u8],
        wakers: &mut WakeList,
    ) {
        self.directions[direction].stats.sent += 1;
        match &mut self.pairs[pair_id][direction] {
            Some(queue) => {
                queue.send_datagram(&mut transmitters[direction], &mut self.directions[direction], payload);
                queue.wake_receivers(wakers);
            }
            None => self.directions[direction].stats.dropped += 1,
        }
    }

    pub(super) fn has_received(&self, pair_id: usize, direction: Direction) -> bool {
        self.pairs[pair_id][direction].as_ref().is_some_and(DatagramQueue::has_received)
    }

    pub(super) fn try_receive(
        &mut self,
        transmitters: &mut [Transmitter; 2],
        pair_id: usize,
        direction: Direction,
        buf: &mut ReadBuf<'_>,
        waker: Option<&Waker>,
    ) -> IoAttempt<()> {
        let queue =
            self.pairs[pair_id][direction].as_mut().expect("a queue exists until its receiver is dropped");
        queue.try_receive(&mut transmitters[direction], &mut self.directions[direction], buf, waker)
    }

    /// Closes the receiver of `direction`, and removes the pair if the other receiver is closed too.
    pub(super) fn close_receiver(
        &mut self,
        transmitters: &mut [Transmitter; 2],
        pair_id: usize,
        direction: Direction,
    ) {
        let pair = &mut self.pairs[pair_id];
        if let Some(queue) = pair[direction].take() {
            queue.close(&mut transmitters[direction], &mut self.directions[direction]);
        }
        if pair.iter().all(Option::is_none) {
            self.pairs.remove(pair_id);
        }
    }

    pub(super) fn collect_stats(
        &mut self,
        transmitters: &mut [Transmitter; 2],
        direction: Direction,
    ) -> DatagramStats {
        for queue in self.pairs.iter_mut().filter_map(|(_, pair)| pair[direction].as_mut()) {
            queue.record_arrivals(&mut transmitters[direction], &mut self.directions[direction]);
        }
        self.directions[direction].stats
    }
}
