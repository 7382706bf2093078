//! Assertions on timelines. They share no arithmetic with the meters, so that they are an independent check.

use std::time::Duration;

use super::chart::render_chart;
use super::timeline::Timeline;
use crate::policy::{Policy, PolicyKind, Rate, WindowKind};

/// An interval of a timeline, and the total amount of its events.
#[derive(Clone, Copy, Default)]
struct IntervalTotal {
    start: Duration,
    end: Duration,
    tokens: u128,
}

impl Timeline {
    /// Asserts that the average rate from [`start`](Self::start) to [`end`](Self::end) is close to `rate`.
    ///
    /// `tolerance` is relative: 0.01 allows 1% in either direction. The initial burst is included, unless
    /// [`during`](Self::during) excludes it.
    ///
    /// # Panics
    ///
    /// If the average is outside the tolerance, or the timeline's duration is zero.
    #[track_caller]
    pub fn assert_rate(&self, rate: Rate, tolerance: f64) {
        let start = self.start();
        let end = self.end();
        let total = self.total();
        let actual_rate = self.per_second();
        let expected_rate = rate.as_per_second();
        assert!(
            end > start && (actual_rate - expected_rate).abs() <= expected_rate * tolerance,
            "{total} tokens moved from {start:?} to {end:?}: {actual_rate:.3}/s is not within {}% of {rate}\n{}",
            tolerance * 100.0,
            render_chart(self, start..=end),
        );
    }

    /// Asserts that no interval of length `t` has more than `burst + rate × t` tokens.
    ///
    /// # Panics
    ///
    /// If an interval exceeds that bound. The message reports the interval with the largest excess.
    #[track_caller]
    pub fn assert_worst_burst(&self, rate: Rate, burst: u64) {
        self.assert_bucket_bound(rate, burst, Duration::ZERO);
    }

    /// Asserts that no interval has more tokens than `policy` allows, including its slack and initial balance.
    ///
    /// For a window policy, the bound is the worst case that its constructor documents.
    ///
    /// # Panics
    ///
    /// If an interval exceeds that bound. The message reports the interval.
    #[track_caller]
    pub fn assert_obeys(&self, policy: &Policy) {
        let burst = policy.burst().max(policy.initial.unwrap_or(0));
        match policy.kind {
            PolicyKind::Unlimited => {}
            PolicyKind::Blocked => self.assert_bucket_bound(Rate::per_second(0), 0, Duration::ZERO),
            PolicyKind::Bucket { rate, slack, .. } => self.assert_bucket_bound(rate, burst, slack),
            PolicyKind::Window { rate, kind } => {
                // The shortest calendar days and months are up to 10% shorter than the average.
                let min_period =
                    if kind.calendar().is_some() { rate.period() / 10 * 9 } else { rate.period() };
                let adjacent_window_tokens = if kind == WindowKind::Log { 0 } else { rate.amount() };
                self.assert_most_in(min_period, burst.saturating_add(adjacent_window_tokens));
                if let WindowKind::Segmented(segment_count) = kind {
                    self.assert_most_in(rate.period() / segment_count * (segment_count - 1), burst);
                }
            }
        }
    }

    /// Asserts that the events in any interval shorter than `period` total at most `max_tokens`.
    ///
    /// # Panics
    ///
    /// If an interval exceeds `max_tokens`. The message reports the first such interval.
    #[track_caller]
    pub fn assert_most_in(&self, period: Duration, max_tokens: u64) {
        if period.is_zero() {
            return;
        }
        let events = self.events();
        let mut first_index = 0;
        let mut tokens = 0;
        for event in &events {
            tokens += u128::from(event.amount);
            while event.at - events[first_index].at >= period {
                tokens -= u128::from(events[first_index].amount);
                first_index += 1;
            }
            let start = events[first_index].at;
            let end = event.at;
            assert!(
                tokens <= max_tokens.into(),
                "{tokens} tokens moved from {start:?} to {end:?}, but the maximum is {max_tokens} per {period:?}\n{}",
                render_chart(self, start..=end),
            );
        }
    }

    /// Asserts that no interval of length `t` has more than `burst + rate × (t + slack)` tokens.
    #[track_caller]
    fn assert_bucket_bound(&self, rate: Rate, burst: u64, slack: Duration) {
        // Token amounts are multiplied by the rate's period in nanoseconds, so that the arithmetic is exact.
        let scale_tokens = |tokens: u128| tokens.saturating_mul(rate.period().as_nanos());
        let scale_accrual = |duration: Duration| duration.as_nanos().saturating_mul(rate.amount().into());
        // This is a maximum-subarray search: the interval with the largest excess over the rate never starts with a
        // prefix that has no excess.
        let mut current = IntervalTotal::default();
        let mut worst = IntervalTotal::default();
        let mut max_excess = 0;
        for event in self.events() {
            if scale_tokens(current.tokens) <= scale_accrual(event.at - current.start) {
                current.start = event.at;
                current.tokens = 0;
            }
            current.end = event.at;
            current.tokens += u128::from(event.amount);
            let excess = scale_tokens(current.tokens) - scale_accrual(current.end - current.start);
            if excess > max_excess {
                max_excess = excess;
                worst = current;
            }
        }
        let IntervalTotal { start, end, tokens } = worst;
        assert!(
            max_excess <= scale_tokens(burst.into()).saturating_add(scale_accrual(slack)),
            "{tokens} tokens moved from {start:?} to {end:?}, but {rate} with a burst of {burst} allows {}\n{}",
            burst.saturating_add(rate.tokens_accrued_in((end - start).saturating_add(slack))),
            render_chart(self, start..=end),
        );
    }

    /// Asserts that no interval without events is longer than `max_gap`, from [`start`](Self::start) to
    /// [`end`](Self::end).
    ///
    /// # Panics
    ///
    /// If a gap exceeds `max_gap`, in which case the message reports the longest, or if there are no events.
    #[track_caller]
    pub fn assert_longest_gap(&self, max_gap: Duration) {
        let mut times = vec![self.start()];
        times.extend(self.events().iter().map(|event| event.at));
        assert!(times.len() > 1, "no tokens moved after {:?}", self.start());
        times.push(self.end());
        let longest_gap = times.windows(2).max_by_key(|pair| pair[1] - pair[0]).unwrap_or(&times);
        let start = longest_gap[0];
        let end = longest_gap[1];
        assert!(
            end - start <= max_gap,
            "no tokens moved from {start:?} to {end:?}, but `max_gap` is {max_gap:?}\n{}",
            render_chart(self, start..=end)
        );
    }

    /// Asserts that all intervals of length `duration`, from the first event to the last, have similar totals.
    ///
    /// `tolerance` is relative: 0.1 allows each total to differ from the average by 10%. Events are indivisible, so
    /// choose a `duration` that contains many of them.
    ///
    /// # Panics
    ///
    /// If a total is outside the tolerance, in which case the message reports the worst, or if `duration` is zero or
    /// is not shorter than the time from the first event to the last.
    #[track_caller]
    pub fn assert_even(&self, duration: Duration, tolerance: f64) {
        let events = self.events();
        let first_at = events.first().map_or(Duration::ZERO, |event| event.at);
        let last_at = events.last().map_or(Duration::ZERO, |event| event.at);
        let span = last_at - first_at;
        assert!(
            !duration.is_zero() && span > duration,
            "`duration` must be greater than zero, with events that span more than it; got {duration:?} and a span of {span:?}"
        );
        let mut prefix_sums = vec![0];
        for (index, event) in events.iter().enumerate() {
            prefix_sums.push(prefix_sums[index] + u128::from(event.amount));
        }
        let sum_before = |time: Duration| prefix_sums[events.partition_point(|event| event.at < time)];
        let average = sum_before(last_at) as f64 * duration.div_duration_f64(span);
        // The interval with the largest total starts at an event, and the one with the smallest starts just after one.
        let intervals = events
            .iter()
            .flat_map(|event| [event.at, event.at + Duration::from_nanos(1)])
            .filter(|&start| start + duration <= last_at)
            .map(|start| {
                let end = start + duration;
                IntervalTotal { start, end, tokens: sum_before(end) - sum_before(start) }
            });
        let compute_error = |tokens: u128| (tokens as f64 - average).abs();
        let worst = intervals
            .max_by(|left, right| compute_error(left.tokens).total_cmp(&compute_error(right.tokens)));
        if let Some(IntervalTotal { start, end, tokens }) = worst {
            assert!(
                compute_error(tokens) <= average * (tolerance + 1e-9),
                "{tokens} tokens moved in {duration:?} from {start:.3?}, which is not within {}% of the average of {average:.1}\n{}",
                tolerance * 100.0,
                render_chart(self, start..=end),
            );
        }
    }
}

/// The deviation of one timeline's total from its weighted share.
struct ShareDeviation<'a> {
    index: usize,
    timeline: &'a Timeline,
    expected_tokens: f64,
    relative_error: f64,
}

/// Asserts that the totals of the timelines are proportional to their weights.
///
/// `tolerance` is relative: 0.01 allows each total to differ from its own share by 1%.
///
/// # Panics
///
/// If a total is outside the tolerance, in which case the message reports the worst, or if no timeline has events.
#[track_caller]
pub fn assert_fair_shares<'a>(
    weighted_timelines: impl IntoIterator<Item = (&'a Timeline, u32)>,
    tolerance: f64,
) {
    let weighted_timelines: Vec<_> = weighted_timelines.into_iter().collect();
    let total_tokens: f64 = weighted_timelines.iter().map(|(timeline, _)| timeline.total() as f64).sum();
    let total_weight: f64 = weighted_timelines.iter().map(|&(_, weight)| f64::from(weight)).sum();
    assert!(total_tokens > 0.0, "no tokens moved on any of the timelines");
    let deviations = weighted_timelines.iter().enumerate().map(|(index, &(timeline, weight))| {
        let expected_tokens = total_tokens * f64::from(weight) / total_weight;
        let relative_error =
            (timeline.total() as f64 - expected_tokens).abs() / expected_tokens.max(f64::MIN_POSITIVE);
        ShareDeviation { index, timeline, expected_tokens, relative_error }
    });
    let worst = deviations.max_by(|left, right| left.relative_error.total_cmp(&right.relative_error));
    if let Some(ShareDeviation { index, timeline, expected_tokens, relative_error }) = worst {
        assert!(
            relative_error <= tolerance,
            "timeline {index} moved {} tokens from {:?} to {:?}, which is not within {}% of its share of {expected_tokens:.0}\n{}",
            timeline.total(),
            timeline.start(),
            timeline.end(),
            tolerance * 100.0,
            render_chart(timeline, timeline.start()..=timeline.end()),
        );
    }
}
