//! `Timetable`: a weekly schedule of policies.

use std::time::SystemTime;

use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::policy::definition::Policy;
use crate::policy::time_zone::NamedTimeZone;

pub(super) const MINUTES_PER_DAY: u16 = 24 * 60;

/// A schedule of policies by time of day and day of the week. Requires the `calendar` feature.
///
/// # Text form
///
/// Each entry is a start time, a comma and a limit, which applies until the next entry starts. Spaces or
/// semicolons separate entries.
///
/// | Text | Meaning |
/// |---|---|
/// | `08:00,512k 19:00,off` | 512 KiB/s from 08:00 to 19:00, and otherwise unlimited |
/// | `Mon-08:00,10M Fri-18:00,off` | 10 MiB/s from Monday 08:00 to Friday 18:00 |
/// | `Mon-Fri-09:00,500k Sat,Sun-10:00,2M 17:00,off` | an entry on each day of a range or a list |
/// | `09:00,100/s,burst=10 17:00,blocked` | any [`Policy`] |
/// | `08:00,512k 19:00,off zone=Europe/Berlin` | times in that zone instead of the system's |
///
/// Of two entries with the same time, the one whose days are a subset of the other's applies on those days.
///
/// The syntax accepts rclone's timetables. As in rclone, a bare number is in KiB/s, `0` is `off`, and `10k/s` is
/// 10 KiB/s, not a count. [`from_bwlimit_pair`](Self::from_bwlimit_pair) parses those that have a limit for each
/// direction. Text longer than 16 KiB is rejected.
///
/// A size of zero in bytes or bits, such as `0MB`, is rejected as ambiguous: write `off` or `blocked`. In a deserialized
/// timetable, such as a document's, it is accepted as a rate of zero and stops all traffic.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), tokio_shaper::ParseError> {
/// use tokio_shaper::adaptive::Timetable;
/// use tokio_shaper::{Limiter, Policy};
///
/// let link = Limiter::new(Policy::unlimited());
/// let timetable: Timetable = "08:00,512k 19:00,off zone=UTC".parse()?;
/// tokio::spawn(timetable.steer(link.clone()));
/// # Ok(()) }
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Timetable {
    /// Sorted by `start_minute`, and never empty.
    pub(super) entries: Vec<TimetableEntry>,
    /// `None` selects the system's time zone.
    pub(super) zone: Option<NamedTimeZone>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) struct TimetableEntry {
    /// Minutes since Monday 00:00, local time.
    pub(super) start_minute: u16,
    pub(super) policy: Policy,
}

impl Timetable {
    /// Returns the policy that applies at the wall-clock time `time`.
    pub fn policy_at(&self, time: SystemTime) -> &Policy {
        self.policy_at_timestamp(time.try_into().unwrap_or_default())
    }

    pub(crate) fn policy_at_timestamp(&self, timestamp: Timestamp) -> &Policy {
        let zone = self.zone.as_ref().map_or_else(TimeZone::system, |zone| zone.rules.clone());
        let local_time = zone.to_datetime(timestamp);
        let weekday = local_time.weekday().to_monday_zero_offset() as u16;
        let minute_of_week =
            weekday * MINUTES_PER_DAY + local_time.hour() as u16 * 60 + local_time.minute() as u16;
        let started_count = self.entries.partition_point(|entry| entry.start_minute <= minute_of_week);
        // Before the first entry starts, the last entry of the previous week applies.
        let index = started_count.checked_sub(1).unwrap_or(self.entries.len() - 1);
        &self.entries[index].policy
    }
}
