//! The segmented window: the period is divided into segments, and the usage is the sum of the latest ones.
//!
//! It is implemented as a sliding log whose entries have the start time of their segment, so it stores only the
//! segments that have usage.

use super::sliding_log::SlidingLog;
use super::usage::UsageEntry;
use super::window_algorithm::WindowAlgorithm;
use super::window_params::WindowParams;
use crate::meter::algorithm::Algorithm;
use crate::meter::arithmetic::divide_floor;
use crate::meter::debit_record::DebitRecord;
use crate::time::Nanos;

#[derive(Clone, Debug, Default)]
pub(crate) struct SegmentedWindow {
    log: SlidingLog,
    /// The segment of the latest debit. Caching it avoids a division on most calls.
    current_segment: Segment,
}

/// The bounds of one segment. The lengths of two segments differ by at most 1 ns.
#[derive(Clone, Copy, Debug, Default)]
struct Segment {
    starts_at: Nanos,
    ends_at: Nanos,
}

impl Segment {
    /// Returns the segment that contains `time`.
    fn from_time(params: &WindowParams, time: Nanos) -> Self {
        let window_start = params.window_start(time);
        let segment_count = u128::from(params.segment_count);
        let index = divide_floor(u128::from(time - window_start) * segment_count, params.period);
        let start_offset = |index: u128| {
            divide_floor(index * u128::from(params.period) + segment_count - 1, params.segment_count.into())
                as u64
        };
        Self {
            starts_at: window_start + start_offset(index),
            ends_at: window_start.saturating_add(start_offset(index + 1)),
        }
    }
}

impl SegmentedWindow {
    /// Advances `current_segment` to the one that contains `now`, and returns its start.
    #[inline]
    fn advance_segment(&mut self, params: &WindowParams, now: Nanos) -> Nanos {
        if now >= self.current_segment.ends_at {
            self.current_segment = Segment::from_time(params, now);
        }
        self.current_segment.starts_at
    }
}

impl Algorithm for SegmentedWindow {
    type Params = WindowParams;

    fn full(_: &WindowParams, _: Nanos) -> Self {
        Self::default()
    }

    fn balance(&self, params: &WindowParams, now: Nanos) -> i128 {
        self.log.balance(params, now)
    }

    #[inline]
    fn try_debit(&mut self, params: &WindowParams, tokens: u64, min_balance: u64, now: Nanos) -> bool {
        let segment_start = self.advance_segment(params, now);
        self.log.try_debit_backdated(params, tokens, min_balance, segment_start, now)
    }

    fn refund(&mut self, params: &WindowParams, tokens: u64, debited_at: Nanos, now: Nanos) {
        self.log.refund(params, tokens, self.round_down_debit_time(params, debited_at), now);
    }

    fn available_at(&self, params: &WindowParams, tokens: u64, now: Nanos) -> Nanos {
        self.log.available_at(params, tokens, now)
    }
}

impl WindowAlgorithm for SegmentedWindow {
    fn debit(&mut self, params: &WindowParams, tokens: u64, now: Nanos) {
        let segment_start = self.advance_segment(params, now);
        self.log.debit_backdated(params, tokens, segment_start, now);
    }

    fn round_down_debit_time(&self, params: &WindowParams, debited_at: Nanos) -> Nanos {
        Segment::from_time(params, debited_at).starts_at
    }

    fn to_usage(&self, params: &WindowParams, now: Nanos) -> Vec<UsageEntry> {
        self.log.to_usage(params, now)
    }

    /// The entries keep their exact times. Rounding them to a segment boundary at every policy change would
    /// repeatedly advance or delay their expiry.
    fn from_usage(usage: &[UsageEntry], params: &WindowParams, now: Nanos) -> Self {
        Self {
            log: SlidingLog::from_usage(usage, params, now),
            current_segment: Segment::from_time(params, now),
        }
    }

    fn unexpired_debits(&self, params: &WindowParams, now: Nanos) -> impl Iterator<Item = DebitRecord> {
        self.log.unexpired_debits(params, now)
    }

    /// The entry keeps its saved time, which is not always the start of a segment.
    fn replay_debit(&mut self, params: &WindowParams, tokens: u64, debited_at: Nanos) {
        self.log.debit(params, tokens, debited_at);
    }
}
