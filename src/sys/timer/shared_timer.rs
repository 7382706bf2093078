//! A timer with many entries, each of which wakes a waker or fires a target. Its driver is a runtime's task or a parked
//! thread.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;

use super::primitives::{Clock, Mutex, RuntimeId, lock};
use crate::deadline_queue::{DeadlineKey, DeadlineQueue};
use crate::prefetch::{PREFETCH_DISTANCE, WakeOrder, prefetch_task_header};
use crate::sys::cache_padded::CachePadded;
use crate::sys::timer::lag::LagEstimate;
use crate::time::{NEVER, Nanos, TimerResolution, WALL_CLOCK_POLL_INTERVAL, WallClockOffset};

/// The capacity of the buffer of expired actions that an idle timer retains, so that later waits do not allocate.
const MAX_IDLE_CAPACITY: usize = 8_192;

/// The callback of a timer entry.
pub(crate) trait TimerTarget: Send + Sync {
    /// Called when the entry's deadline is reached or `timer` is closed, and sometimes earlier. The caller holds no
    /// lock.
    fn fire(self: Arc<Self>, timer: &Timer);
}

/// What an entry does when it expires.
pub(crate) enum TimerAction {
    /// Wakes a sole waiter directly, which accesses no limiter.
    Wake(Waker),
    Fire(Arc<dyn TimerTarget>),
}

/// When an entry expires.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimerDeadline {
    pub(crate) at: Nanos,
    pub(crate) resolution: TimerResolution,
    /// Whether `at` was computed from the wall clock. If so, the entry also expires when that clock is set.
    pub(crate) uses_wall_clock: bool,
}

impl TimerDeadline {
    /// A deadline on the monotonic clock, with the resolution of Tokio's timer.
    pub(crate) fn new(at: Nanos) -> Self {
        Self { at, resolution: TimerResolution::Tick, uses_wall_clock: false }
    }
}

/// What a call to [`Timer::fire_expired`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fired {
    Nothing,
    OnlyWakers,
    Targets,
}

pub(crate) struct Timer {
    /// The runtime whose task drives this timer, or `None` if a parked thread drives it.
    pub(crate) runtime: Option<RuntimeId>,
    /// Only the driver's runtime or thread may read this. A reading in another paused runtime would shift its offset.
    pub(crate) clock: Clock,
    /// Padded, so that locking it does not invalidate `runtime` in the caches of other threads.
    state: CachePadded<Mutex<TimerState>>,
}

struct TimerState {
    /// The entries with [`TimerResolution::Tick`].
    tick_queue: DeadlineQueue<TimerEntry>,
    /// The entries with [`TimerResolution::High`].
    high_resolution_queue: DeadlineQueue<TimerEntry>,
    /// `None` while the driver is running or has been woken.
    sleeping_driver: Option<SleepingDriver>,
    wall_clock: WallClockWatch,
    /// The earliest deadline of the driver's current sleep, or [`NEVER`].
    sleep_deadline: Nanos,
    lag: LagEstimate,
    is_closed: bool,
}

struct TimerEntry {
    action: TimerAction,
    /// The address of the target that inserted it. A key is reused once its entry has expired, so a key alone may
    /// refer to another target's entry.
    owner_address: usize,
}

struct SleepingDriver {
    /// The deadlines until which the driver sleeps.
    deadlines: NextDeadlines,
    /// Makes the driver read the deadlines again.
    waker: Waker,
}

/// Detects a step of the wall clock on behalf of all entries, so that no entry has to poll it.
#[derive(Default)]
struct WallClockWatch {
    /// Whether an entry has used the wall clock since the timer was last empty.
    is_active: bool,
    /// The driver sets this when it first sleeps while the watch is active.
    next_poll_at: Option<Nanos>,
    last_offset: Option<WallClockOffset>,
    /// The offset before `last_offset`. Comparing with this one reports a step at two consecutive polls, which covers
    /// an entry that was computed before the step and inserted after the first poll.
    previous_offset: Option<WallClockOffset>,
}

impl WallClockWatch {
    /// Returns `true` if a poll is due at `now` and the wall clock may have been set.
    fn poll_for_step(&mut self, clock: &Clock, now: Nanos) -> bool {
        if self.next_poll_at.is_none_or(|poll_at| now < poll_at) {
            return false;
        }
        self.next_poll_at = Some(now.saturating_add(WALL_CLOCK_POLL_INTERVAL));
        let offset = Some(clock.wall_clock_offset(now));
        let has_stepped = offset != self.previous_offset || offset != self.last_offset;
        self.previous_offset = self.last_offset.or(offset);
        self.last_offset = offset;
        has_stepped
    }
}

impl TimerState {
    #[inline]
    fn queues_mut(&mut self) -> [&mut DeadlineQueue<TimerEntry>; 2] {
        [&mut self.tick_queue, &mut self.high_resolution_queue]
    }

    #[inline]
    fn is_empty(&self) -> bool {
        self.tick_queue.is_empty() && self.high_resolution_queue.is_empty()
    }

    #[inline(always)]
    fn insert_entry(
        &mut self,
        owner_address: usize,
        deadline: TimerDeadline,
        create_action: impl FnOnce() -> TimerAction,
    ) -> Insertion {
        let queue = match deadline.resolution {
            TimerResolution::Tick => &mut self.tick_queue,
            TimerResolution::High => &mut self.high_resolution_queue,
        };
        let key = queue.insert(TimerEntry { action: create_action(), owner_address }, deadline.at);
        let starts_watch = deadline.uses_wall_clock && !self.wall_clock.is_active;
        if starts_watch {
            self.wall_clock.is_active = true;
        }
        let driver = self.sleeping_driver.take_if(|driver| {
            let wakes_at = match deadline.resolution {
                TimerResolution::Tick => driver.deadlines.earliest(),
                TimerResolution::High => driver.deadlines.high_resolution,
            };
            deadline.at < wakes_at || starts_watch
        });
        Insertion { key, driver_waker: driver.map(|driver| driver.waker) }
    }

    /// Removes the entry for `key`, if it exists and belongs to `owner_address`.
    #[inline(never)]
    fn remove_entry(&mut self, key: DeadlineKey, owner_address: usize) -> Option<TimerAction> {
        for queue in self.queues_mut() {
            if queue.get_mut(key).is_some_and(|entry| entry.owner_address == owner_address) {
                return Some(queue.remove(key).action);
            }
        }
        None
    }

    fn take_expired(&mut self, now: Nanos, actions: &mut Vec<TimerAction>) {
        let mut wake_order = WakeOrder::default();
        for queue in self.queues_mut() {
            queue.take_expired(now, |entry| {
                wake_order.push(entry.owner_address);
                actions.push(entry.action);
            });
        }
    }

    fn take_all(&mut self, actions: &mut Vec<TimerAction>) {
        for queue in self.queues_mut() {
            queue.take_all(|entry| actions.push(entry.action));
        }
    }
}

/// A lower bound on the earliest deadline for each [`TimerResolution`], or [`NEVER`] if it has no entries.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NextDeadlines {
    pub(crate) tick: Nanos,
    pub(crate) high_resolution: Nanos,
}

impl NextDeadlines {
    #[inline]
    pub(crate) fn earliest(self) -> Nanos {
        self.tick.min(self.high_resolution)
    }
}

/// The error for a timer whose driver has stopped.
#[derive(Debug)]
pub(super) struct TimerClosed;

/// The result of inserting an entry.
pub(super) struct Insertion {
    pub(super) key: DeadlineKey,
    /// To wake after all locks are released, because the driver must change its sleep.
    pub(super) driver_waker: Option<Waker>,
}

/// What the caller of [`Timer::replace_entry`] must handle after it has released all locks.
pub(super) struct Replacement {
    /// To drop.
    pub(super) removed_action: Option<TimerAction>,
    /// To wake, because the driver must change its sleep.
    pub(super) driver_waker: Option<Waker>,
}

impl Timer {
    pub(crate) fn new(runtime: Option<RuntimeId>, clock: Clock) -> Self {
        let state = TimerState {
            tick_queue: DeadlineQueue::default(),
            high_resolution_queue: DeadlineQueue::default(),
            sleeping_driver: None,
            wall_clock: WallClockWatch::default(),
            sleep_deadline: NEVER,
            lag: LagEstimate::default(),
            is_closed: false,
        };
        Self { runtime, clock, state: CachePadded(Mutex::new(state)) }
    }

    /// Removes the entry that `key` refers to, if it still belongs to `owner_address`. Then inserts an entry for the
    /// result of `create_action`, unless the deadline is [`NEVER`], and stores its key in `key`.
    ///
    /// `deadline` is on this timer's clock.
    #[inline(always)]
    pub(super) fn replace_entry(
        &self,
        key: &mut DeadlineKey,
        owner_address: usize,
        deadline: TimerDeadline,
        create_action: impl FnOnce() -> TimerAction,
    ) -> Result<Replacement, TimerClosed> {
        let state = &mut *lock(&self.state.0);
        if state.is_closed {
            return Err(TimerClosed);
        }
        let mut removed_action = None;
        if *key != DeadlineKey::NONE {
            removed_action = state.remove_entry(*key, owner_address);
            *key = DeadlineKey::NONE;
        }
        if deadline.at == NEVER {
            // An empty timer must cancel its sleep, or else Tokio would auto-advance a paused clock to its end.
            let is_empty = state.is_empty();
            let driver =
                state.sleeping_driver.take_if(|driver| is_empty && driver.deadlines.earliest() != NEVER);
            return Ok(Replacement { removed_action, driver_waker: driver.map(|driver| driver.waker) });
        }
        let Insertion { key: new_key, driver_waker } =
            state.insert_entry(owner_address, deadline, create_action);
        *key = new_key;
        Ok(Replacement { removed_action, driver_waker })
    }

    /// Inserts an entry that wakes `waker` at `deadline`, which is on this timer's clock and is not [`NEVER`].
    #[inline(always)]
    pub(super) fn insert_wake(
        &self,
        owner_address: usize,
        deadline: TimerDeadline,
        waker: &Waker,
    ) -> Result<Insertion, TimerClosed> {
        let state = &mut *lock(&self.state.0);
        if state.is_closed {
            return Err(TimerClosed);
        }
        Ok(state.insert_entry(owner_address, deadline, || TimerAction::Wake(waker.clone())))
    }

    /// Ends the driver's sleep, and runs every entry whose deadline has been reached. `actions` is a reusable buffer.
    pub(crate) fn fire_expired(&self, actions: &mut Vec<TimerAction>) -> Fired {
        let now = self.clock.now();
        let mut state = lock(&self.state.0);
        if state.wall_clock.poll_for_step(&self.clock, now) {
            state.take_all(actions);
        }
        state.take_expired(now, actions);
        if state.is_empty() && actions.is_empty() {
            actions.shrink_to(MAX_IDLE_CAPACITY);
        }
        // The waker is dropped after the unlock.
        let _driver = state.sleeping_driver.take();
        let slept_until = std::mem::replace(&mut state.sleep_deadline, NEVER);
        state.lag.record_poll(slept_until, now);
        drop(state);
        self.run_actions(actions)
    }

    /// Returns the deadlines until which the driver may sleep, and stores `waker`, which is woken if they change.
    pub(crate) fn begin_sleep(&self, waker: Waker) -> NextDeadlines {
        let mut state = lock(&self.state.0);
        if state.is_empty() {
            state.wall_clock.is_active = false;
            state.wall_clock.next_poll_at = None;
        } else if state.wall_clock.is_active && state.wall_clock.next_poll_at.is_none() {
            state.wall_clock.next_poll_at = Some(self.clock.now().saturating_add(WALL_CLOCK_POLL_INTERVAL));
        }
        let mut deadlines = NextDeadlines {
            tick: state.tick_queue.next_deadline(),
            high_resolution: state.high_resolution_queue.next_deadline(),
        };
        // Under a paused clock, only `test::set_wall_clock` sets the wall clock, and it fires every entry itself.
        if let Some(poll_at) = state.wall_clock.next_poll_at {
            if !self.clock.is_paused() {
                deadlines.tick = deadlines.tick.min(poll_at);
            }
        }
        state.sleep_deadline = deadlines.earliest();
        if !state.is_closed {
            // The previous waker is dropped after the unlock.
            let _previous_driver = state.sleeping_driver.replace(SleepingDriver { deadlines, waker });
            drop(state);
        }
        deadlines
    }

    /// How late the runtime has recently polled the driver task. `now` is on this timer's clock.
    pub(super) fn read_lag(&self, now: Nanos) -> Nanos {
        lock(&self.state.0).lag.read(now)
    }

    /// Rejects new entries and runs all existing ones, so that their waiters register with another timer.
    pub(crate) fn close(&self, actions: &mut Vec<TimerAction>) {
        let mut state = lock(&self.state.0);
        state.is_closed = true;
        state.take_all(actions);
        for queue in state.queues_mut() {
            *queue = DeadlineQueue::default();
        }
        // The waker is dropped after the unlock.
        let _driver = state.sleeping_driver.take();
        drop(state);
        self.run_actions(actions);
    }

    /// Runs every entry immediately, regardless of its deadline.
    #[cfg(feature = "test-util")]
    pub(super) fn fire_all(&self) {
        let mut actions = Vec::new();
        lock(&self.state.0).take_all(&mut actions);
        self.run_actions(&mut actions);
    }

    /// Removes and runs the actions in order, one at a time, so that the rest remain in `actions` if a waker panics.
    fn run_actions(&self, actions: &mut Vec<TimerAction>) -> Fired {
        let mut fired = if actions.is_empty() { Fired::Nothing } else { Fired::OnlyWakers };
        let mut wake_order = WakeOrder::default();
        actions.reverse();
        while let Some(action) = actions.pop() {
            if let Some(TimerAction::Wake(later_waker)) = actions.iter().nth_back(PREFETCH_DISTANCE) {
                prefetch_task_header(later_waker);
            }
            match action {
                TimerAction::Wake(waker) => {
                    wake_order.push_task(&waker);
                    waker.wake();
                }
                TimerAction::Fire(target) => {
                    fired = Fired::Targets;
                    target.fire(self);
                }
            }
        }
        fired
    }
}

impl fmt::Debug for Timer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Timer").field("runtime", &self.runtime).finish_non_exhaustive()
    }
}
