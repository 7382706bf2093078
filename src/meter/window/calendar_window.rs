//! Maps a calendar's days or months to windows on the monotonic clock.

use crate::policy::Calendar;
use crate::time::{Nanos, WallClockOffset, to_nanos};

/// The window boundaries of a calendar under the current wall-clock offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct CalendarWindow {
    pub(super) calendar: Calendar,
    /// `None`, which is treated as 0, before the first [`set_wall_clock_offset`](Self::set_wall_clock_offset).
    offset: Option<WallClockOffset>,
    prolonged: Option<ProlongedWindow>,
}

/// The window that was open when the wall clock changed without reaching its end. It keeps its end in Unix time,
/// so setting the clock back does not start a new window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct ProlongedWindow {
    ends_at: Nanos,
    /// The monotonic time at which the window would have ended under `original_offset`.
    original_ends_at: Nanos,
    original_offset: WallClockOffset,
}

impl CalendarWindow {
    pub(super) fn new(calendar: Calendar) -> Self {
        Self { calendar, offset: None, prolonged: None }
    }

    #[inline]
    pub(super) fn has_offset(&self, offset: WallClockOffset) -> bool {
        self.offset == Some(offset)
    }

    fn mean_period(&self) -> Nanos {
        to_nanos(self.calendar.period().mean_duration())
    }

    /// Returns the end of the window that contains `time`.
    pub(super) fn window_end(&self, time: Nanos) -> Nanos {
        match self.prolonged {
            Some(prolonged) if time < prolonged.ends_at => prolonged.ends_at,
            _ => {
                let offset = self.offset.unwrap_or(WallClockOffset(0));
                offset.to_monotonic_time(self.calendar.end(offset.to_unix_time(time)))
            }
        }
    }

    /// Returns the start of the window that is `window_count` after the one that contains `time`, or `time` itself
    /// if `window_count` is 0.
    pub(super) fn add_windows(&self, time: Nanos, window_count: u64) -> Nanos {
        match window_count {
            0 => time,
            1 => self.window_end(time),
            _ => {
                // Aim at the middle of the preceding window. The length of any sequence of windows differs from its
                // mean by less than half a period, so the estimate falls inside that window.
                let distance = (window_count - 1).saturating_mul(self.mean_period()) - self.mean_period() / 2;
                self.window_end(self.window_end(time).saturating_add(distance))
            }
        }
    }

    /// Counts the windows that end after `start` and no later than `end`, which must be the end of a window.
    pub(super) fn count_windows(&self, start: Nanos, end: Nanos) -> u64 {
        match end.checked_sub(self.window_end(start)) {
            Some(remainder) => 1 + remainder.saturating_add(self.mean_period() / 2) / self.mean_period(),
            None => 0,
        }
    }

    /// Changes the wall-clock offset, and returns the number of windows that the change has ended.
    pub(super) fn set_wall_clock_offset(&mut self, offset: WallClockOffset, now: Nanos) -> u64 {
        let previous = *self;
        self.offset = Some(offset);
        self.prolonged = None;
        let Some(previous_offset) = previous.offset else { return 0 };
        let open_window = match previous.prolonged {
            Some(prolonged) if now < prolonged.ends_at => prolonged,
            _ => ProlongedWindow {
                ends_at: 0,
                original_ends_at: previous.window_end(now),
                original_offset: previous_offset,
            },
        };

        // The monotonic time at which the new wall clock reaches the end of the open window.
        let ends_at =
            open_window.original_offset.to_unix_time(open_window.original_ends_at) - offset.to_unix_time(0);
        if ends_at <= now.into() {
            let period = i128::from(self.mean_period());
            return ((i128::from(self.window_end(now)) - ends_at + period / 2) / period) as u64;
        }
        // Bound the extension, so that correcting a clock that was years ahead does not block traffic for years.
        let max_ends_at =
            self.window_end(open_window.original_ends_at.saturating_add(self.mean_period() - 1));
        self.prolonged =
            Some(ProlongedWindow { ends_at: ends_at.min(max_ends_at.into()) as Nanos, ..open_window });
        0
    }
}
