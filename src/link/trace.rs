//! A recorded network's delivery opportunities, and the parser for Mahimahi's format.

use std::error::Error;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::policy::{ParseErrorKind, Rate};
use crate::time::{Nanos, saturate_to_u64};

/// The bytes that one opportunity can deliver.
pub(super) const OPPORTUNITY_BYTES: u64 = 1_500;

const NANOS_PER_MILLI: Nanos = 1_000_000;

/// The interval over which the peak rate is measured.
const PEAK_INTERVAL_MS: u32 = 20;

/// The maximum number of characters of a line that an error quotes.
const MAX_QUOTED_CHARS: usize = 24;

/// The capacity of a recorded network over time, for [`Handle::replay`](super::Handle::replay).
///
/// It is a list of times, each an opportunity to transmit 1,500 bytes. Small packets share an opportunity, and a large
/// one takes several. An unused opportunity is lost. After its last timestamp the trace repeats. Clones are cheap.
#[derive(Clone, PartialEq, Eq)]
pub struct Trace {
    /// In ascending order. It is not empty, and its last element is greater than zero.
    timestamps_ms: Arc<[u32]>,
}

/// An error from [`Trace::from_mahimahi`]. The message states the line and the cause.
#[derive(Clone, PartialEq, Eq)]
pub struct TraceError {
    kind: ParseErrorKind,
    line: usize,
    cause: String,
}

impl Trace {
    /// The maximum length of a trace's text, in bytes: 64 MiB, or about ten million lines.
    pub const MAX_TEXT_LEN: usize = 64 << 20;

    /// Parses a trace in the format of Mahimahi's `mm-link`: one timestamp per line, in whole milliseconds from the
    /// start. A timestamp may repeat.
    ///
    /// A byte-order mark, blank lines and whitespace around a timestamp are ignored.
    ///
    /// ```
    /// use tokio_shaper::link::Trace;
    ///
    /// assert!(Trace::from_mahimahi("1").is_ok()); // 1,500 bytes in each millisecond: 12 Mbit/s.
    /// assert_eq!(
    ///     Trace::from_mahimahi("5\n9\n7\n").unwrap_err().to_string(),
    ///     "cannot parse line 3 of the trace: timestamp 7 is less than the previous timestamp, 9",
    /// );
    /// ```
    ///
    /// # Errors
    ///
    /// If a line is not an integer up to `u32::MAX`, a timestamp is less than the previous one, there is no timestamp
    /// greater than zero, or `text` is longer than [`MAX_TEXT_LEN`](Self::MAX_TEXT_LEN).
    pub fn from_mahimahi(text: &str) -> Result<Self, TraceError> {
        if text.len() > Self::MAX_TEXT_LEN {
            let line =
                1 + text.as_bytes()[..Self::MAX_TEXT_LEN].iter().filter(|&&byte| byte == b'\n').count();
            let cause = format!("the text exceeds the maximum length of {} bytes", Self::MAX_TEXT_LEN);
            return Err(TraceError { kind: ParseErrorKind::TooLong, line, cause });
        }
        let mut timestamps_ms = Vec::new();
        let mut last_timestamp_line = 1;
        for (line, field) in (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim)) {
            if !field.is_empty() {
                timestamps_ms.push(parse_timestamp(field, timestamps_ms.last().copied().unwrap_or(0), line)?);
                last_timestamp_line = line;
            }
        }
        let (kind, cause) = match timestamps_ms.last() {
            Some(1..) => return Ok(Self { timestamps_ms: timestamps_ms.into() }),
            Some(0) => {
                (ParseErrorKind::OutOfRange, "the last timestamp is the period, and must be greater than 0")
            }
            None => (ParseErrorKind::Syntax, "the trace is empty; expected a timestamp in milliseconds"),
        };
        Err(TraceError { kind, line: last_timestamp_line, cause: cause.to_owned() })
    }

    fn period_ms(&self) -> u64 {
        self.timestamps_ms[self.timestamps_ms.len() - 1].into()
    }

    fn opportunities_per_period(&self) -> u64 {
        self.timestamps_ms.len() as u64
    }

    /// Returns the time from the start to the opportunity at `index`, which may be in a repetition.
    pub(super) fn compute_opportunity_time(&self, index: u64) -> Nanos {
        let period_count = index / self.opportunities_per_period();
        let timestamp_ms = self.timestamps_ms[(index % self.opportunities_per_period()) as usize];
        let time_ms = i128::from(period_count) * i128::from(self.period_ms()) + i128::from(timestamp_ms);
        saturate_to_u64(time_ms * i128::from(NANOS_PER_MILLI))
    }

    /// Returns the total bytes of the opportunities that are less than `elapsed` after the start.
    pub(super) fn count_bytes_before(&self, elapsed: Nanos) -> u64 {
        let Some(last_ms) = elapsed.checked_sub(1).map(|last_nanos| last_nanos / NANOS_PER_MILLI) else {
            return 0;
        };
        let (period_count, remainder_ms) = (last_ms / self.period_ms(), last_ms % self.period_ms());
        let count_in_period =
            self.timestamps_ms.partition_point(|&time_ms| u64::from(time_ms) <= remainder_ms);
        period_count
            .saturating_mul(self.opportunities_per_period())
            .saturating_add(count_in_period as u64)
            .saturating_mul(OPPORTUNITY_BYTES)
    }

    /// Returns the rate of the busiest interval of [`PEAK_INTERVAL_MS`], or the mean rate if that is higher.
    pub(super) fn compute_peak_rate(&self) -> Rate {
        let intervals = self.timestamps_ms.chunk_by(|a, b| a / PEAK_INTERVAL_MS == b / PEAK_INTERVAL_MS);
        let max_count = intervals.map(<[u32]>::len).max().unwrap_or(0) as u64;
        let mean_count =
            (self.opportunities_per_period() * u64::from(PEAK_INTERVAL_MS)).div_ceil(self.period_ms());
        Rate::new(
            max_count.max(mean_count) * OPPORTUNITY_BYTES,
            Duration::from_millis(PEAK_INTERVAL_MS.into()),
        )
    }
}

fn parse_timestamp(field: &str, previous_ms: u32, line: usize) -> Result<u32, TraceError> {
    let quote_field = || match field.char_indices().nth(MAX_QUOTED_CHARS) {
        Some((end, _)) => format!("{:?}...", &field[..end]),
        None => format!("{field:?}"),
    };
    let (kind, cause) = match field.parse::<u32>() {
        Ok(timestamp_ms) if timestamp_ms >= previous_ms => return Ok(timestamp_ms),
        Ok(timestamp_ms) => (
            ParseErrorKind::OutOfRange,
            format!("timestamp {timestamp_ms} is less than the previous timestamp, {previous_ms}"),
        ),
        Err(_) if field.bytes().all(|byte| byte.is_ascii_digit()) => (
            ParseErrorKind::OutOfRange,
            format!("timestamp {} exceeds the maximum of {} ms from the start", quote_field(), u32::MAX),
        ),
        Err(_) => (
            ParseErrorKind::Syntax,
            format!("expected one timestamp in whole milliseconds, found {}", quote_field()),
        ),
    };
    Err(TraceError { kind, line, cause })
}

impl fmt::Debug for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trace")
            .field("opportunities", &self.opportunities_per_period())
            .field("period", &Duration::from_millis(self.period_ms()))
            .finish()
    }
}

impl TraceError {
    /// Returns the category of this error.
    pub fn kind(&self) -> ParseErrorKind {
        self.kind
    }

    /// Returns the number of the line that has the error. The first line is 1.
    pub fn line(&self) -> usize {
        self.line
    }
}

impl fmt::Display for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cannot parse line {} of the trace: {}", self.line, self.cause)
    }
}

// `main` and `unwrap` print `Debug` to end users, so it shows the message without escaping.
impl fmt::Debug for TraceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TraceError({self})")
    }
}

impl Error for TraceError {}
