//! Keeps the calendar windows of a tree synchronized with the wall clock.

use crate::meter::Meter;
use crate::policy::Calendar;
use crate::time::{Nanos, WallClockOffset};

/// A tree's [`WallClockSync`]. In a build without calendars the array is empty, so the slot has no size and
/// every method compiles to a constant.
#[derive(Debug, Default)]
pub(super) struct WallClockSlot([WallClockSync; Calendar::IS_SUPPORTED as usize]);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum WallClockSync {
    /// No node has ever had a calendar window.
    #[default]
    Unused,
    /// A node has received the tree's first calendar window, and the offset has not been set yet.
    OffsetRequired,
    /// Every calendar window uses this offset.
    Synchronized(WallClockOffset),
}

impl WallClockSlot {
    #[inline]
    pub(super) fn is_used(&self) -> bool {
        self.0.iter().any(|&sync| sync != WallClockSync::Unused)
    }

    #[inline]
    pub(super) fn is_offset_required(&self) -> bool {
        self.0.contains(&WallClockSync::OffsetRequired)
    }

    #[inline]
    pub(super) fn has_offset(&self, offset: WallClockOffset) -> bool {
        self.0.contains(&WallClockSync::Synchronized(offset))
    }

    /// Stores `offset`. The caller must apply it to every meter.
    pub(super) fn set_offset(&mut self, offset: WallClockOffset) {
        self.0.fill(WallClockSync::Synchronized(offset));
    }

    /// Applies the offset to a new `meter`. If there is none yet, records whether the meter requires one.
    pub(super) fn register_meter(&mut self, meter: &mut Meter, now: Nanos) {
        for sync in &mut self.0 {
            match *sync {
                WallClockSync::Synchronized(offset) => meter.set_wall_clock_offset(offset, now),
                _ if meter.uses_wall_clock() => *sync = WallClockSync::OffsetRequired,
                _ => {}
            }
        }
    }
}
