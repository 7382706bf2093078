//! A single fair queue with guarantees, for a resource other than tokens, such as the workers of a work
//! queue.

use std::collections::BTreeSet;
use std::time::Duration;

use super::guarantee::ChildEntry;
use super::sfq::StartTimeQueue;
use crate::policy::Share;
use crate::time::{NEVER, Nanos};

/// A guarantee accrues credit for at most this long while its member is not served.
const MAX_CREDIT_DURATION: Duration = Duration::from_secs(1);

/// Orders members by their [`Share`]. A member is identified by an index, and owns its [`ShareEntry`].
#[derive(Debug)]
pub(crate) struct ShareQueue {
    queue: StartTimeQueue<usize>,
    /// The activation time and the member of each inactive guarantee.
    guarantee_activations: BTreeSet<(Nanos, usize)>,
}

/// One member's state in a [`ShareQueue`].
#[derive(Debug)]
pub(crate) struct ShareEntry {
    child_entry: ChildEntry,
    /// `None` for the default share.
    custom_share: Option<Box<CustomShare>>,
    progress: Progress,
}

/// What has happened to a member since it was last enqueued without resuming.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Progress {
    New,
    /// It has resumed before being served, and has size zero. It therefore precedes the new members. If they could take
    /// the tokens that a limiter has offered to it, that limiter's virtual clock would not advance, and its busy flows
    /// would starve.
    Resumed,
    Served,
}

#[derive(Debug)]
struct CustomShare {
    share: Share,
    /// When its inactive guarantee becomes active. Otherwise `NEVER`.
    activates_at: Nanos,
}

impl ShareEntry {
    pub(crate) fn new(share: Share, now: Nanos) -> Self {
        Self {
            child_entry: ChildEntry::new(share, now),
            custom_share: (share != Share::default())
                .then(|| Box::new(CustomShare { share, activates_at: NEVER })),
            progress: Progress::New,
        }
    }

    /// Whether the entry has no state that must be reset while its member is idle.
    #[inline]
    pub(crate) fn has_default_share(&self) -> bool {
        self.custom_share.is_none()
    }

    fn share(&self) -> Share {
        self.custom_share.as_deref().map(|custom| custom.share).unwrap_or_default()
    }

    fn max_credit_tokens(&self) -> u64 {
        self.share().guaranteed.map_or(0, |rate| rate.tokens_accrued_in(MAX_CREDIT_DURATION)).max(1)
    }
}

impl ShareQueue {
    pub(crate) fn new() -> Self {
        Self { queue: StartTimeQueue::new(), guarantee_activations: BTreeSet::new() }
    }

    /// The member to serve next.
    #[inline]
    pub(crate) fn first(&self) -> Option<usize> {
        self.queue.first()
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }

    /// Enqueues `member`. If it `is_resuming` after a short wait, it may recover the service that it missed.
    #[inline]
    pub(crate) fn enqueue(&mut self, member: usize, entry: &mut ShareEntry, is_resuming: bool) {
        let max_lag_tokens = is_resuming.then_some(1);
        entry.progress = match entry.progress {
            Progress::Served if is_resuming || self.queue.is_ahead(&entry.child_entry.weighted) => {
                Progress::Served
            }
            _ if is_resuming => Progress::Resumed,
            _ => Progress::New,
        };
        let size = u64::from(entry.progress != Progress::Resumed);
        self.queue.enqueue(member, entry.child_entry.active_entry(), Some(size), max_lag_tokens);
    }

    /// Removes the member that owns `entry` from the queue. It keeps its virtual start and its guarantee's
    /// credit.
    #[inline]
    pub(crate) fn dequeue(&mut self, entry: &mut ShareEntry) {
        self.queue.remove(entry.child_entry.active_entry());
    }

    /// Whether the member has received more than its share, so that replacing `entry` by a new one would
    /// favor it.
    #[inline]
    pub(crate) fn is_ahead(&self, entry: &ShareEntry, now: Nanos) -> bool {
        let is_guarantee_in_debt = entry
            .custom_share
            .as_deref()
            .is_some_and(|custom| (now + 1..NEVER).contains(&custom.activates_at));
        is_guarantee_in_debt || self.queue.is_ahead(&entry.child_entry.weighted)
    }

    /// Removes every reference to `member`. Call this before dropping `entry`.
    pub(crate) fn remove_member(&mut self, member: usize, entry: &mut ShareEntry) {
        self.dequeue(entry);
        self.set_activation_time(member, entry, NEVER);
    }

    /// Charges `member`, which must be queued, for a dispatch of `tokens`.
    #[inline]
    pub(crate) fn charge_dispatch(&mut self, member: usize, entry: &mut ShareEntry, tokens: u64, now: Nanos) {
        self.queue.charge_dispatch(member, entry.child_entry.active_entry(), tokens);
        if entry.progress == Progress::Resumed {
            self.queue.enqueue(member, entry.child_entry.active_entry(), Some(1), None);
        }
        entry.progress = Progress::Served;
        if entry.child_entry.has_guarantee() {
            let capacity = entry.max_credit_tokens().max(tokens);
            entry.child_entry.charge_guarantee(&self.queue, tokens, capacity, now);
            // A limiter tree may have granted these tokens under the same guarantee, which must not apply
            // twice.
            entry.child_entry.charge_inactive_guarantee(tokens, (capacity / 4).max(tokens), now);
            self.update_guarantee(member, entry, now);
        }
    }

    /// A member whose guarantee is due to become active by `now`. The caller must call `update_guarantee` for
    /// it.
    #[inline]
    pub(crate) fn next_due_guarantee(&self, now: Nanos) -> Option<usize> {
        let &(activates_at, member) = self.guarantee_activations.first()?;
        (activates_at <= now).then_some(member)
    }

    /// Activates or deactivates the guarantee of `member` according to its credit at `now`.
    pub(crate) fn update_guarantee(&mut self, member: usize, entry: &mut ShareEntry, now: Nanos) {
        let max_lag_tokens = entry.max_credit_tokens();
        let activates_at =
            entry.child_entry.update_active_entry(&mut self.queue, member, max_lag_tokens, now);
        self.set_activation_time(member, entry, activates_at.unwrap_or(NEVER));
    }

    /// Changes the share of `member`. If `share` differs from its current share, it continues as a new
    /// member.
    pub(crate) fn set_share(&mut self, member: usize, entry: &mut ShareEntry, share: Share, now: Nanos) {
        if share != entry.share() {
            self.set_activation_time(member, entry, NEVER);
            let mut old_entry = std::mem::replace(entry, ShareEntry::new(share, now));
            entry.progress = old_entry.progress;
            self.queue.transfer_entry(
                member,
                old_entry.child_entry.active_entry(),
                entry.child_entry.active_entry(),
                None,
            );
        }
    }

    #[inline]
    fn set_activation_time(&mut self, member: usize, entry: &mut ShareEntry, activates_at: Nanos) {
        let Some(custom) = entry.custom_share.as_deref_mut() else { return };
        if custom.activates_at == activates_at {
            return;
        }
        self.guarantee_activations.remove(&(custom.activates_at, member));
        custom.activates_at = activates_at;
        if activates_at != NEVER {
            self.guarantee_activations.insert((activates_at, member));
        }
    }
}
