//! A log of token transfers and their times.

use std::ops::{Bound, RangeBounds};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::Instant;

/// One transfer of tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// The time since the timeline was created.
    pub at: Duration,
    /// The number of tokens, such as bytes or items.
    pub amount: u64,
}

/// A log of token transfers, timed by Tokio's clock. Clones share the same log.
#[derive(Clone, Debug)]
pub struct Timeline {
    /// The instant from which all times are measured.
    origin: Instant,
    starts_at: Duration,
    /// `None` if the timeline ends at its last event.
    ends_at: Option<Duration>,
    events: Arc<Mutex<Vec<Event>>>,
}

impl Timeline {
    /// Creates an empty timeline that starts now.
    pub fn new() -> Self {
        Self { origin: Instant::now(), starts_at: Duration::ZERO, ends_at: None, events: Arc::default() }
    }

    fn lock_events(&self) -> MutexGuard<'_, Vec<Event>> {
        crate::sys::lock(&self.events)
    }

    /// Records a transfer of `amount` tokens at the current time. An `amount` of zero is ignored.
    pub fn record(&self, amount: u64) {
        if amount > 0 {
            let mut events = self.lock_events();
            events.push(Event { at: self.origin.elapsed(), amount });
        }
    }

    /// Returns all events, in chronological order.
    pub fn events(&self) -> Vec<Event> {
        self.lock_events().clone()
    }

    /// Returns the total amount of all events.
    pub fn total(&self) -> u64 {
        self.lock_events().iter().fold(0, |sum, event| sum.saturating_add(event.amount))
    }

    /// Returns the start of the period that the timeline covers.
    pub fn start(&self) -> Duration {
        self.starts_at
    }

    /// Returns the end of the period: the time of the last event, unless [`during`](Self::during) set an end.
    pub fn end(&self) -> Duration {
        self.ends_at.or_else(|| Some(self.lock_events().last()?.at)).unwrap_or(self.starts_at)
    }

    /// Returns the average tokens per second from [`start`](Self::start) to [`end`](Self::end), or zero if there are no
    /// events.
    pub fn per_second(&self) -> f64 {
        match self.total() {
            0 => 0.0,
            total => total as f64 / (self.end() - self.start()).as_secs_f64(),
        }
    }

    /// Returns the intervals between consecutive events.
    pub fn gaps(&self) -> Vec<Duration> {
        self.lock_events().windows(2).map(|pair| pair[1].at - pair[0].at).collect()
    }

    /// Returns a copy that covers only `period`, for example to exclude the initial burst.
    pub fn during(&self, period: impl RangeBounds<Duration>) -> Self {
        let to_time = |bound: Bound<&Duration>| match bound {
            Bound::Included(&at) | Bound::Excluded(&at) => Some(at),
            Bound::Unbounded => None,
        };
        let events = self.lock_events().iter().filter(|event| period.contains(&event.at)).copied().collect();
        Self {
            origin: self.origin,
            starts_at: to_time(period.start_bound()).unwrap_or(self.starts_at),
            ends_at: to_time(period.end_bound()).or(self.ends_at),
            events: Arc::new(Mutex::new(events)),
        }
    }

    /// Returns a timeline with the events of all `timelines`. Times are relative to the creation of the oldest.
    pub fn merge<'a>(timelines: impl IntoIterator<Item = &'a Self>) -> Self {
        let timelines: Vec<_> = timelines.into_iter().collect();
        let origin = timelines.iter().map(|timeline| timeline.origin).min().unwrap_or_else(Instant::now);
        let mut events = Vec::new();
        for timeline in &timelines {
            let rebase_event = |event: &Event| Event { at: event.at + (timeline.origin - origin), ..*event };
            events.extend(timeline.lock_events().iter().map(rebase_event));
        }
        events.sort_by_key(|event| event.at);
        let starts_at = timelines
            .iter()
            .map(|timeline| timeline.starts_at + (timeline.origin - origin))
            .min()
            .unwrap_or_default();
        let ends_at = timelines.iter().map(|timeline| timeline.end() + (timeline.origin - origin)).max();
        Self { origin, starts_at, ends_at, events: Arc::new(Mutex::new(events)) }
    }
}

impl Default for Timeline {
    fn default() -> Self {
        Self::new()
    }
}
