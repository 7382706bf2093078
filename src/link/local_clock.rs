//! The *local time* of one direction, which follows the link's clock but does not advance during a stall.

use crate::time::{NEVER, Nanos};

/// A time that is on the link's clock, and not local, has `link` in its name.
#[derive(Debug, Default)]
pub(super) struct LocalClock {
    /// The latest reading of the link's clock. It never decreases.
    link_now: Nanos,
    /// The local time at the start of the latest stall.
    stalled_at: Nanos,
    /// The end of the latest explicit stall.
    link_stall_deadline: Nanos,
    /// A zero rate acts as an indefinite stall.
    has_zero_rate: bool,
}

impl LocalClock {
    pub(super) fn advance_to(&mut self, link_now: Nanos) {
        self.link_now = self.link_now.max(link_now);
    }

    pub(super) fn link_now(&self) -> Nanos {
        self.link_now
    }

    /// Returns the time on the link's clock at which the local time continues from `stalled_at`.
    fn link_resume_time(&self) -> Nanos {
        if self.has_zero_rate { NEVER } else { self.link_stall_deadline }
    }

    pub(super) fn now(&self) -> Nanos {
        self.stalled_at + self.link_now.saturating_sub(self.link_resume_time())
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.link_now < self.link_resume_time()
    }

    /// Returns the local time after `delay`. During a stall it is in the future, even if `delay` is zero.
    pub(super) fn compute_deadline(&self, delay: Nanos) -> Nanos {
        self.now().saturating_add(delay.max(self.is_stalled().into()))
    }

    /// Returns the time on the link's clock at which `local_time`, which must not be in the past, is reached.
    pub(super) fn to_link_time(&self, local_time: Nanos) -> Nanos {
        match local_time {
            NEVER => NEVER,
            _ => self.link_resume_time().saturating_add(local_time - self.stalled_at),
        }
    }

    /// Returns the time on the link's clock at which `deadline` is reached, or `None` if it has been.
    pub(super) fn check_deadline(&self, deadline: Nanos) -> Option<Nanos> {
        (deadline > self.now()).then(|| self.to_link_time(deadline))
    }

    /// Stops the local time for `duration`, replacing any earlier stall.
    pub(super) fn stall_for(&mut self, duration: Nanos) {
        self.stalled_at = self.now();
        self.link_stall_deadline = self.link_now.saturating_add(duration);
    }

    pub(super) fn set_zero_rate(&mut self, has_zero_rate: bool) {
        self.stall_for(self.link_stall_deadline.saturating_sub(self.link_now));
        self.has_zero_rate = has_zero_rate;
    }
}
