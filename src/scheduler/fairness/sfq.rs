//! Start-time fair queueing (SFQ), with strict priorities.
//!
//! Each member has a *virtual start*: the tokens that it has been charged, divided by its weight. Its
//! *virtual finish* adds the cost of its *size*, which is its request limited to one minimum quantum. The
//! member with the lowest virtual finish is first, so busy members of equal weight receive equal amounts,
//! whatever the sizes of their requests.
//!
//! A member is *busy* if it has been charged since it was enqueued, or was enqueued with an allowed lag.
//! Otherwise it is *new*. A new member starts one size before the virtual finish of the member that was last
//! served. It therefore precedes all busy members until it has received that much, like a new flow in
//! fq_codel.
//!
//! A member that leaves after only a few dispatches advances the start of later new members by its service. Otherwise a
//! sequence of such members could all start at the same virtual time, and starve a backlogged one.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::sorted_deque::SortedDeque;
use crate::time::Nanos;

/// The virtual time that one token costs a member of weight 1.
const UNIT_WEIGHT_TOKEN_COST: f64 = (1u64 << 48) as f64;

/// A new member is *short-lived* until it has received this many times the largest size. One that receives more advances
/// the clock's floor by most of its service.
const SHORT_LIVED_SIZE_COUNT: i128 = 4;

/// A member's state in a [`StartTimeQueue`]. The member owns it, and keeps it while it is not queued.
#[derive(Debug)]
pub(crate) struct SfqEntry {
    /// Valid only if `has_virtual_start`, which is set by the first `enqueue` or `charge_unqueued`.
    virtual_start: i128,
    has_virtual_start: bool,
    /// The value of `virtual_start` when the member was last enqueued.
    enqueued_start: i128,
    /// The member is short-lived while `virtual_start` is below this.
    short_lived_until: i128,
    /// The virtual time that one token costs. It is inversely proportional to the weight.
    token_cost: u64,
    /// A higher priority is served first, regardless of virtual time.
    priority: i32,
    /// The tokens of the current request, limited to one minimum quantum.
    size: u64,
    /// `None` while the member is not queued.
    position: Option<QueuePosition>,
    /// Until when the member is expected to make another request after it was served. Zero if it never was.
    pub(crate) busy_until: Nanos,
}

/// The sort key of a queued member. The fields are compared in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(Rust, packed(8))]
struct QueuePosition {
    priority: Reverse<i32>,
    virtual_finish: i128,
    /// At equal virtual finish, a new member precedes a busy one.
    is_busy: bool,
    /// Unique within the queue.
    sequence: u64,
}

impl SfqEntry {
    pub(super) fn new(weight: f64, priority: i32) -> Self {
        Self {
            virtual_start: 0,
            has_virtual_start: false,
            enqueued_start: 0,
            short_lived_until: i128::MIN,
            token_cost: ((UNIT_WEIGHT_TOKEN_COST / weight) as u64).clamp(1, 1 << 62),
            priority,
            size: 0,
            position: None,
            busy_until: 0,
        }
    }

    pub(super) fn is_queued(&self) -> bool {
        self.position.is_some()
    }

    /// Applies `update` to the virtual start. An entry that has none begins at that of a new member of
    /// `clock`.
    fn update_virtual_start(&mut self, clock: &VirtualClock, update: impl FnOnce(i128) -> i128) {
        let current_start = if self.has_virtual_start { self.virtual_start } else { clock.new_member_start };
        self.virtual_start = update(current_start);
        self.has_virtual_start = true;
    }

    /// Converts `tokens` to virtual time.
    fn cost_of(&self, tokens: u64) -> i128 {
        (u128::from(tokens) * u128::from(self.token_cost)) as i128
    }
}

/// The virtual time of the members of one priority.
#[derive(Debug, Default)]
struct VirtualClock {
    /// A lower bound on the virtual start of every member that is not lagging.
    floor: i128,
    /// The virtual start of a new member. It advances beyond `floor` while only new members are served, so
    /// that an unbounded sequence of new members cannot starve a busy one.
    new_member_start: i128,
    /// A lower bound on `new_member_start`. It is at least the start of the last new member, or later ones would overtake
    /// that member, and delay the busy members by a second round.
    min_new_member_start: i128,
    /// The virtual time that the service of short-lived members accounts for. It has no effect while it is near or below `floor`.
    short_lived_time: i128,
    /// The maximum cost of a member's size since the queue was last empty.
    max_size_cost: i128,
    /// The maximum cost of a dispatch, decaying by 1/64 per dispatch.
    recent_quantum_cost: i128,
}

impl VirtualClock {
    /// Records that the short-lived member of `entry` is leaving a queue of `member_count` members.
    fn record_short_lived_service(&mut self, entry: &SfqEntry, member_count: usize) {
        let advance = entry.virtual_start.saturating_sub(entry.enqueued_start).max(0) / member_count as i128;
        // The upper bound matters for a member of low weight, whose service would advance the time too far.
        let max_time = entry.virtual_start.max(self.floor.saturating_add(self.max_size_cost));
        // Service that has already advanced `floor` must not count twice.
        let time = self.short_lived_time.max(self.floor.min(entry.enqueued_start));
        self.short_lived_time = time.saturating_add(advance).min(max_time).max(time);
        // Below a quarter of a round, new members of any size keep their precedence over the busy ones.
        if self.short_lived_time.saturating_sub(self.floor) >= self.max_size_cost / 4 {
            self.min_new_member_start = self.min_new_member_start.max(self.short_lived_time);
            self.new_member_start = self.new_member_start.max(self.short_lived_time);
        }
    }

    /// The virtual time by which `entry` may lag or lead: the cost of `tokens`, plus four recent quanta for
    /// the difference between members that quantization alone causes.
    fn max_skew(&self, entry: &SfqEntry, tokens: u64) -> i128 {
        entry.cost_of(tokens).saturating_add(self.recent_quantum_cost.saturating_mul(4))
    }
}

/// One clock for each priority that has been enqueued.
#[derive(Debug, Default)]
struct PriorityClocks {
    /// The first priority. Most queues have no other, and a map would allocate 800 bytes for it.
    first: Option<Box<(i32, VirtualClock)>>,
    others: BTreeMap<i32, VirtualClock>,
}

impl PriorityClocks {
    #[inline]
    fn get(&self, priority: i32) -> Option<&VirtualClock> {
        match self.first.as_deref()? {
            (first_priority, clock) if *first_priority == priority => Some(clock),
            _ => self.others.get(&priority),
        }
    }

    #[inline]
    fn get_or_insert(&mut self, priority: i32) -> &mut VirtualClock {
        let (first_priority, clock) =
            &mut **self.first.get_or_insert_with(|| Box::new((priority, VirtualClock::default())));
        if *first_priority == priority { clock } else { self.others.entry(priority).or_default() }
    }
}

/// A fair queue of members that are identified by values of `M`.
#[derive(Debug)]
pub(crate) struct StartTimeQueue<M> {
    /// The first member. It is stored outside `tail`, because most queues have one member.
    head: Option<(QueuePosition, M)>,
    tail: SortedDeque<QueuePosition, M>,
    clocks: PriorityClocks,
    last_sequence: u64,
}

impl<M: Copy> StartTimeQueue<M> {
    pub(super) fn new() -> Self {
        Self { head: None, tail: SortedDeque::new(), clocks: PriorityClocks::default(), last_sequence: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        usize::from(self.head.is_some()) + self.tail.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.head.is_none()
    }

    /// The member to serve next.
    pub(crate) fn first(&self) -> Option<M> {
        self.head.map(|(_, member)| member)
    }

    /// The priority of the member to serve next.
    pub(super) fn first_priority(&self) -> Option<i32> {
        self.head.map(|(position, _)| position.priority.0)
    }

    fn is_first(&self, position: QueuePosition) -> bool {
        self.head.is_some_and(|(head_position, _)| head_position.sequence == position.sequence)
    }

    /// Whether the queue has members, and `entry` has a later virtual start than a new member would have.
    #[inline]
    pub(super) fn is_ahead(&self, entry: &SfqEntry) -> bool {
        !self.is_empty()
            && entry.has_virtual_start
            && self
                .clocks
                .get(entry.priority)
                .is_some_and(|clock| entry.virtual_start > clock.new_member_start)
    }

    /// Enqueues `member`, or repositions it if it is queued with a different size.
    ///
    /// A `size` of `None` keeps the entry's previous size. `max_lag_tokens` is `None` for a new member. For a
    /// busy member that was out of the queue involuntarily, it bounds the missed service that the member may
    /// recover.
    pub(super) fn enqueue(
        &mut self,
        member: M,
        entry: &mut SfqEntry,
        size: Option<u64>,
        max_lag_tokens: Option<u64>,
    ) {
        let size = size.unwrap_or(entry.size);
        if entry.is_queued() && entry.size == size {
            return;
        }
        let clock = self.clocks.get_or_insert(entry.priority);
        let other_size_cost = if self.head.is_none() { 0 } else { clock.max_size_cost };
        clock.max_size_cost = entry.cost_of(size).max(other_size_cost);
        entry.size = size;
        if !entry.is_queued() {
            let max_lag = max_lag_tokens.map_or(0, |tokens| clock.max_skew(entry, tokens));
            let min_start = clock.new_member_start.saturating_sub(max_lag);
            entry.update_virtual_start(clock, |start| start.max(min_start));
            entry.enqueued_start = entry.virtual_start;
            if max_lag_tokens.is_none() {
                clock.min_new_member_start = clock.new_member_start;
                entry.short_lived_until = entry
                    .virtual_start
                    .saturating_add(clock.max_size_cost.saturating_mul(SHORT_LIVED_SIZE_COUNT));
            }
        }
        let is_busy = entry.position.map_or(max_lag_tokens.is_some(), |position| position.is_busy);
        self.reposition(member, entry, is_busy);
    }

    /// Removes the member that owns `entry`, if it is queued.
    pub(super) fn remove(&mut self, entry: &mut SfqEntry) {
        let member_count = self.len();
        if member_count > 1 && entry.is_queued() && entry.virtual_start < entry.short_lived_until {
            self.clocks.get_or_insert(entry.priority).record_short_lived_service(entry, member_count);
        }
        self.unlink(entry);
    }

    /// Removes the position of `entry`, if it has one, and leaves the clock unchanged.
    fn unlink(&mut self, entry: &mut SfqEntry) {
        match entry.position.take() {
            Some(position) if self.is_first(position) => self.head = self.tail.pop_first(),
            Some(position) => self.tail.remove(position),
            None => {}
        }
    }

    /// Makes `member` use `new_entry` in place of `old_entry`, and keeps it queued if it is.
    pub(super) fn transfer_entry(
        &mut self,
        member: M,
        old_entry: &mut SfqEntry,
        new_entry: &mut SfqEntry,
        max_lag_tokens: Option<u64>,
    ) {
        new_entry.size = old_entry.size;
        new_entry.busy_until = old_entry.busy_until;
        if old_entry.is_queued() {
            self.enqueue(member, new_entry, None, max_lag_tokens);
            self.unlink(old_entry);
        }
    }

    /// Charges `tokens` to an `entry` that is not queued, up to a lead of `max_lead_tokens` over its
    /// priority's clock.
    pub(super) fn charge_unqueued(&self, entry: &mut SfqEntry, tokens: u64, max_lead_tokens: u64) {
        let initial_clock = VirtualClock::default();
        let clock = self.clocks.get(entry.priority).unwrap_or(&initial_clock);
        let cost = entry.cost_of(tokens);
        let max_start = clock.new_member_start.saturating_add(clock.max_skew(entry, max_lead_tokens));
        entry.update_virtual_start(clock, |start| start.saturating_add(cost).min(max_start));
    }

    /// Charges `member` for a dispatch of `tokens`. If it is the first member, its priority's clock advances.
    pub(super) fn charge_dispatch(&mut self, member: M, entry: &mut SfqEntry, tokens: u64) {
        let head_position = entry.position.filter(|&position| self.is_first(position));
        if let Some(position) = head_position {
            let clock = self.clocks.get_or_insert(entry.priority);
            let cost = entry.cost_of(tokens);
            clock.recent_quantum_cost = cost.max(clock.recent_quantum_cost - clock.recent_quantum_cost / 64);
            clock.floor = clock.floor.max(position.virtual_finish.saturating_sub(clock.max_size_cost));
            clock.new_member_start = if position.is_busy {
                clock.floor.max(clock.min_new_member_start)
            } else {
                let member_count = self.tail.len() as i128 + 1;
                clock.new_member_start.max(clock.floor).saturating_add(cost / member_count)
            };
        }
        self.adjust_charge(member, entry, tokens.into());
    }

    /// Charges `tokens` to `member` without advancing the clock. A negative amount is a credit.
    pub(super) fn adjust_charge(&mut self, member: M, entry: &mut SfqEntry, tokens: i128) {
        entry.virtual_start = entry.virtual_start.saturating_add(tokens * i128::from(entry.token_cost));
        if entry.is_queued() {
            self.reposition(member, entry, true);
        }
    }

    /// Inserts `member` at its current virtual finish, and removes it from its previous position if it has
    /// one.
    fn reposition(&mut self, member: M, entry: &mut SfqEntry, is_busy: bool) {
        self.unlink(entry);
        self.last_sequence += 1;
        let position = QueuePosition {
            priority: Reverse(entry.priority),
            virtual_finish: entry.virtual_start.saturating_add(entry.cost_of(entry.size)),
            is_busy,
            sequence: self.last_sequence,
        };
        let tail_item = match self.head {
            Some((head_position, _)) if head_position < position => Some((position, member)),
            _ => self.head.replace((position, member)),
        };
        if let Some((tail_position, tail_member)) = tail_item {
            self.tail.insert(tail_position, tail_member);
        }
        entry.position = Some(position);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn max_skew_after_large_quantum_halves_in_44_dispatches() {
        let mut queue = StartTimeQueue::new();
        let mut entry = SfqEntry::new(1.0, 0);
        queue.enqueue((), &mut entry, Some(1), None);
        queue.charge_dispatch((), &mut entry, 1_000);
        let skew_tokens = [44, 1_000].map(|dispatch_count| {
            for _ in 0..dispatch_count {
                queue.charge_dispatch((), &mut entry, 1);
            }
            queue.clocks.get(0).unwrap().max_skew(&entry, 0) / entry.cost_of(1)
        });
        assert_eq!(skew_tokens, [2_000, 4]);
    }
}
