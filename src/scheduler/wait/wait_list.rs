//! The queued waiters of one flow, in order of arrival.

use std::collections::BTreeMap;

use crate::scheduler::ids::WaiterId;

/// A doubly linked list whose links are stored in [`WaitListLinks`], so that it needs no allocation per waiter.
#[derive(Debug, Default)]
pub(super) struct WaitList {
    head: Option<WaiterId>,
    tail: Option<WaiterId>,
    /// The waiters that left the front of the list and were queued again, by arrival sequence number. They
    /// precede all the linked waiters.
    requeued: BTreeMap<u64, WaiterId>,
}

/// The links of all the wait lists of one dispatcher, indexed by waiter id.
///
/// They are separate from the waiters, so that following them misses the cache less often.
#[derive(Debug, Default)]
pub(super) struct WaitListLinks(Vec<Neighbors>);

#[derive(Clone, Copy, Debug, Default)]
struct Neighbors {
    previous: Option<WaiterId>,
    next: Option<WaiterId>,
}

impl WaitList {
    #[inline]
    pub(super) fn first(&self) -> Option<WaiterId> {
        if self.requeued.is_empty() { self.head } else { self.requeued.values().next().copied() }
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.head.is_none() && self.requeued.is_empty()
    }

    pub(super) fn iter<'a>(&'a self, links: &'a WaitListLinks) -> impl Iterator<Item = WaiterId> {
        let linked_ids = std::iter::successors(self.head, |id| links.0[id.index()].next);
        self.requeued.values().copied().chain(linked_ids)
    }

    #[inline(always)]
    pub(super) fn push_back(&mut self, links: &mut WaitListLinks, id: WaiterId) {
        if links.0.len() <= id.index() {
            links.0.resize(id.index() + 1, Neighbors::default());
        }
        links.0[id.index()] = Neighbors { previous: self.tail, next: None };
        match self.tail {
            Some(tail_id) => links.0[tail_id.index()].next = Some(id),
            None => self.head = Some(id),
        }
        self.tail = Some(id);
    }

    /// Returns a waiter that has left the front of the list to its original position.
    pub(super) fn requeue(&mut self, id: WaiterId, arrival_sequence: u64) {
        self.requeued.insert(arrival_sequence, id);
    }

    /// Removes the waiter `id`, which must be in this list.
    #[inline(always)]
    pub(super) fn remove(&mut self, links: &mut WaitListLinks, id: WaiterId, arrival_sequence: u64) {
        if !self.requeued.is_empty() && self.requeued.remove(&arrival_sequence).is_some() {
            return;
        }
        let Neighbors { previous, next } = links.0[id.index()];
        match previous {
            Some(previous_id) => links.0[previous_id.index()].next = next,
            None => self.head = next,
        }
        match next {
            Some(next_id) => links.0[next_id.index()].previous = previous,
            None => self.tail = previous,
        }
    }
}
