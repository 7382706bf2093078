//! The parameters of a window algorithm, and the window boundaries that they define.

use super::calendar_window::CalendarWindow;
use crate::policy::{Calendar, Rate, WindowKind};
use crate::time::{Nanos, WallClockOffset, to_nanos};

/// The parameters of a window. Any number of states can share them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowParams {
    /// The tokens allowed in one window. It is greater than 0.
    pub(in crate::meter) limit: u64,
    pub(in crate::meter) period: Nanos,
    pub(super) segment_count: u32,
    /// The start of the first window.
    pub(super) origin: Nanos,
    /// If set, it defines the window boundaries instead of `period` and `origin`.
    pub(super) calendar_window: Option<CalendarWindow>,
}

impl WindowParams {
    pub(crate) fn new(rate: Rate, kind: WindowKind, origin: Nanos) -> Self {
        Self {
            limit: rate.amount(),
            period: to_nanos(rate.period()),
            segment_count: kind.segment_count(),
            origin,
            calendar_window: kind.calendar().map(CalendarWindow::new),
        }
    }

    /// Returns the start of the window that contains `time`. Not valid for a calendar window.
    pub(super) fn window_start(&self, time: Nanos) -> Nanos {
        match time.checked_sub(self.origin) {
            Some(elapsed) => time - elapsed % self.period,
            None => time.saturating_sub(self.period - 1 - (self.origin - time - 1) % self.period),
        }
    }

    /// Returns the end of the window that contains `time`.
    pub(super) fn window_end(&self, time: Nanos) -> Nanos {
        match &self.calendar_window {
            Some(calendar_window) => calendar_window.window_end(time),
            None => self.window_start(time).saturating_add(self.period),
        }
    }

    /// Returns `time` plus `window_count` periods. For a calendar window, see [`CalendarWindow::add_windows`].
    pub(super) fn add_windows(&self, time: Nanos, window_count: u64) -> Nanos {
        match &self.calendar_window {
            Some(calendar_window) => calendar_window.add_windows(time, window_count),
            None => time.saturating_add(window_count.saturating_mul(self.period)),
        }
    }

    /// Returns the number of windows from `start` to `end`, rounded up.
    pub(super) fn count_windows(&self, start: Nanos, end: Nanos) -> u64 {
        if end == start {
            return 0;
        }
        match &self.calendar_window {
            Some(calendar_window) => calendar_window.count_windows(start, end),
            None => (end - start).div_ceil(self.period),
        }
    }

    /// Returns `true` if `other` has the same period, and the same calendar if either has one.
    pub(super) fn has_same_period(&self, other: &Self) -> bool {
        self.period == other.period && self.calendar() == other.calendar()
    }

    pub(super) fn calendar(&self) -> Option<Calendar> {
        self.calendar_window.map(|window| window.calendar)
    }

    /// Returns `true` for a calendar window.
    #[inline]
    pub(crate) fn uses_wall_clock(&self) -> bool {
        self.calendar_window.is_some()
    }

    /// Changes a calendar window's wall-clock offset, and returns the number of windows that the change has ended.
    /// Returns `None` if this is not a calendar window, or if `offset` is unchanged.
    #[inline]
    pub(crate) fn set_wall_clock_offset(&mut self, offset: WallClockOffset, now: Nanos) -> Option<u64> {
        let calendar_window = self.calendar_window.as_mut()?;
        if calendar_window.has_offset(offset) {
            return None;
        }
        Some(calendar_window.set_wall_clock_offset(offset, now))
    }

    /// Returns the limit minus `used_tokens`.
    #[inline]
    pub(super) fn balance_after(&self, used_tokens: u64) -> i128 {
        i128::from(self.limit) - i128::from(used_tokens)
    }
}
