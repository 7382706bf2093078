//! The controller that caps a limiter according to a `Timetable`.

use std::ops::ControlFlow;
use std::time::Duration;

use jiff::Timestamp;

use crate::limiter::{Limiter, RateCap};
use crate::policy::{CapKind, Timetable};
use crate::sys::{Clock, wall_clock};
use crate::time::WALL_CLOCK_POLL_INTERVAL;

const NANOS_PER_MINUTE: i128 = 60_000_000_000;

impl Timetable {
    /// Caps `limiter` immediately, and returns a future that updates the cap as the wall clock advances. Spawn
    /// the future.
    ///
    /// The cap has its own balance, and a request needs tokens from both the cap and the limiter's policy. A quota
    /// therefore retains its balance during the hours in which it is capped or blocked.
    ///
    /// The future completes once `limiter` has no other handle and no child.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future removes the cap.
    #[doc(alias = "control")]
    pub fn steer(self, limiter: Limiter) -> impl Future<Output = ()> + Send + 'static {
        let mut controller = TimetableController::new(self, limiter);
        run_timetable_loop(move || controller.update_cap())
    }

    fn current_cap(&self) -> CapKind {
        let timestamp = Timestamp::from_nanosecond(Clock::new().unix_now()).unwrap_or_default();
        CapKind::Policy(self.policy_at_timestamp(timestamp).clone())
    }
}

/// A timetable and the cap that it holds on a limiter. Dropping it removes the cap.
pub(crate) struct TimetableController {
    timetable: Timetable,
    rate_cap: RateCap,
}

impl TimetableController {
    /// Caps `limiter` at the policy that currently applies.
    pub(crate) fn new(timetable: Timetable, limiter: Limiter) -> Self {
        Self { rate_cap: RateCap::new(limiter, timetable.current_cap()), timetable }
    }

    /// Sets the cap to the policy that currently applies, or breaks if the limiter is no longer in use.
    pub(crate) fn update_cap(&mut self) -> ControlFlow<()> {
        if !self.rate_cap.is_limiter_in_use() {
            return ControlFlow::Break(());
        }
        self.rate_cap.set_cap(Some(self.timetable.current_cap()));
        ControlFlow::Continue(())
    }
}

/// Calls `update` at the first poll, and whenever another entry of a timetable may apply, until it breaks.
pub(crate) async fn run_timetable_loop(mut update: impl FnMut() -> ControlFlow<()>) {
    while update().is_continue() {
        wait_for_next_update().await;
    }
}

/// Waits until the next minute starts or a test sets the wall clock.
///
/// Unless time is paused, it waits for at most [`WALL_CLOCK_POLL_INTERVAL`], because timers detect neither a
/// system suspend nor a change of the wall clock.
async fn wait_for_next_update() {
    let clock = Clock::new();
    let wall_clock_changed = wall_clock::OVERRIDE_CHANGED.notified();
    let mut timeout_nanos = (NANOS_PER_MINUTE - clock.unix_now().rem_euclid(NANOS_PER_MINUTE)) as u64;
    if !clock.is_paused() {
        timeout_nanos = timeout_nanos.min(WALL_CLOCK_POLL_INTERVAL);
    }
    _ = tokio::time::timeout(Duration::from_nanos(timeout_nanos), wall_clock_changed).await;
}
