//! The counts of a link's datagrams.

/// The counts of a link's datagrams since its creation, from [`Handle::datagram_stats`](super::Handle::datagram_stats).
///
/// Once no datagram is in transit, `sent + duplicated` equals `delivered + lost + dropped`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DatagramStats {
    /// The number of successful sends.
    pub sent: u64,
    /// The number of copies that [`duplicate`](super::Link::duplicate) added.
    pub duplicated: u64,
    /// The number of datagrams that reached the receiver's buffer, whether or not they have been read.
    pub delivered: u64,
    /// The number of datagrams that [`loss`](super::Link::loss) discarded.
    pub lost: u64,
    /// The number of datagrams that were discarded because the [queue](super::Link::queue_limit) or the receiver's
    /// buffer was full, or because the receiver was closed.
    pub dropped: u64,
}

impl DatagramStats {
    pub(super) fn add_counts(self, other: Self) -> Self {
        Self {
            sent: self.sent + other.sent,
            duplicated: self.duplicated + other.duplicated,
            delivered: self.delivered + other.delivered,
            lost: self.lost + other.lost,
            dropped: self.dropped + other.dropped,
        }
    }
}
