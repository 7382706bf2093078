//! The senders that are waiting for capacity, and their send permits.
//!
//! A *send permit* is capacity that is set aside for a sender that has been woken. It expires after
//! [`SEND_PERMIT_TIMEOUT`], so that an unresponsive sender cannot block the others.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::task::Waker;

use crate::queue::options::Occupancy;
use crate::time::{Nanos, TICK};

/// How long a send permit is valid.
const SEND_PERMIT_TIMEOUT: Nanos = 2 * TICK;

/// Identifies one waiting call to `send` or `wait_for_capacity`. IDs are ordered by key queue, and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct SenderId {
    pub(super) queue_index: usize,
    /// Increases with each waiting sender of any key.
    pub(super) sequence: u64,
}

impl SenderId {
    /// Returns the range of all IDs of one key queue.
    fn range_for_queue(queue_index: usize) -> Range<Self> {
        Self { queue_index, sequence: 0 }..Self { queue_index: queue_index + 1, sequence: 0 }
    }
}

pub(super) struct QueuedSender {
    pub(super) cost: u64,
    pub(super) waker: Waker,
}

/// A sender, and the cost of its item.
#[derive(Clone, Copy)]
pub(super) struct SendRequest {
    pub(super) sender: SenderId,
    pub(super) cost: u64,
}

/// A key queue that has capacity for its first queued sender, which therefore waits only for total capacity.
///
/// Candidates are ordered by the occupancy of their key queues, and then by arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PermitCandidate {
    queue_cost: u64,
    queue_item_count: usize,
    /// The [`SenderId::sequence`] of the first sender.
    pub(super) sequence: u64,
    pub(super) queue_index: usize,
    /// The cost of the first sender's item.
    pub(super) request_cost: u64,
}

impl PermitCandidate {
    pub(super) fn new(request: SendRequest, queue_occupancy: Occupancy) -> Self {
        let SendRequest { sender: SenderId { queue_index, sequence }, cost: request_cost } = request;
        let Occupancy { item_count: queue_item_count, cost: queue_cost } = queue_occupancy;
        Self { queue_cost, queue_item_count, sequence, queue_index, request_cost }
    }

    fn is_queue_empty(&self) -> bool {
        self.queue_item_count == 0
    }
}

struct PermitDeadline {
    deadline: Nanos,
    sender: SenderId,
}

/// A sender is in at most one of `wait_queue` and `send_permits`. It is in neither before its first poll, and from the
/// loss of its permit until its next poll.
#[derive(Default)]
pub(super) struct WaitingSenders {
    /// The senders that have no permit yet.
    pub(super) wait_queue: BTreeMap<SenderId, QueuedSender>,
    /// The senders that have been woken, each with the cost that its permit covers.
    pub(super) send_permits: BTreeMap<SenderId, u64>,
    /// In ascending order of deadline. It may include permits that have already been used.
    permit_deadlines: VecDeque<PermitDeadline>,
    candidates: BTreeSet<PermitCandidate>,
    /// The candidates whose key queues are empty, by `request_cost`.
    empty_candidates_by_cost: BTreeSet<(u64, PermitCandidate)>,
    last_sequence: u64,
}

impl WaitingSenders {
    #[inline]
    pub(super) fn allocate_id(&mut self, queue_index: usize) -> SenderId {
        self.last_sequence += 1;
        SenderId { queue_index, sequence: self.last_sequence }
    }

    /// Returns `true` if a sender is queued, or was until the latest change to its key queue.
    #[inline]
    pub(super) fn has_queued_sender(&self) -> bool {
        !self.wait_queue.is_empty() || !self.candidates.is_empty()
    }

    pub(super) fn insert_candidate(&mut self, candidate: PermitCandidate) {
        self.candidates.insert(candidate);
        if candidate.is_queue_empty() {
            self.empty_candidates_by_cost.insert((candidate.request_cost, candidate));
        }
    }

    pub(super) fn remove_candidate(&mut self, candidate: PermitCandidate) {
        self.candidates.remove(&candidate);
        self.empty_candidates_by_cost.remove(&(candidate.request_cost, candidate));
    }

    #[inline]
    pub(super) fn shortest_candidate(&self) -> Option<PermitCandidate> {
        self.candidates.first().copied()
    }

    #[inline]
    pub(super) fn earliest_empty_candidate(&self) -> Option<PermitCandidate> {
        self.shortest_candidate().filter(PermitCandidate::is_queue_empty)
    }

    pub(super) fn cheapest_empty_candidate(&self) -> Option<PermitCandidate> {
        self.empty_candidates_by_cost.first().map(|&(_, candidate)| candidate)
    }

    /// Returns `true` if an item of the key queue would overtake the earliest candidate whose key queue is empty.
    #[inline]
    pub(super) fn is_overtaken_by(&self, queue_index: usize) -> bool {
        self.earliest_empty_candidate().is_some_and(|candidate| candidate.queue_index != queue_index)
    }

    /// Returns the request of a key queue's earliest sender that has no permit.
    pub(super) fn first_request(&self, queue_index: usize) -> Option<SendRequest> {
        let (&sender, queued) = self.wait_queue.range(SenderId::range_for_queue(queue_index)).next()?;
        Some(SendRequest { sender, cost: queued.cost })
    }

    /// Returns `true` if any sender of the key queue holds a permit.
    pub(super) fn has_permit(&self, queue_index: usize) -> bool {
        self.send_permits.range(SenderId::range_for_queue(queue_index)).next().is_some()
    }

    /// Gives the sender of `candidate` a permit at `now`, removes it from `wait_queue`, and returns its waker.
    pub(super) fn grant_permit(&mut self, candidate: PermitCandidate, now: Nanos) -> Option<Waker> {
        let sender = SenderId { queue_index: candidate.queue_index, sequence: candidate.sequence };
        self.send_permits.insert(sender, candidate.request_cost);
        self.permit_deadlines.push_back(PermitDeadline { deadline: now + SEND_PERMIT_TIMEOUT, sender });
        self.wait_queue.remove(&sender).map(|queued| queued.waker)
    }

    /// Removes the permit of `sender`, if it has one, and returns the cost that the permit covered.
    pub(super) fn remove_permit(&mut self, sender: SenderId) -> Option<u64> {
        let cost = self.send_permits.remove(&sender);
        if self.send_permits.is_empty() {
            self.permit_deadlines.clear();
        }
        cost
    }

    #[inline]
    pub(super) fn next_permit_deadline(&self) -> Option<Nanos> {
        self.permit_deadlines.front().map(|entry| entry.deadline)
    }

    /// Removes the earliest permit deadline if it is at or before `now`, and returns its sender.
    #[inline]
    pub(super) fn pop_expired_deadline(&mut self, now: Nanos) -> Option<SenderId> {
        if self.next_permit_deadline()? > now {
            return None;
        }
        self.permit_deadlines.pop_front().map(|entry| entry.sender)
    }
}
