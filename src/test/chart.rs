//! A text bar chart of a timeline, for the message of a failed assertion.

use std::fmt::Write;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::timeline::Timeline;

const COLUMN_COUNT: usize = 60;
const ROW_COUNT: u64 = 5;

/// Renders the tokens of `timeline` over time, with carets under `failed_interval`.
pub(super) fn render_chart(timeline: &Timeline, failed_interval: RangeInclusive<Duration>) -> String {
    let start = timeline.start();
    let end = timeline.end().max(start);
    let column_duration = ((end - start) / COLUMN_COUNT as u32).max(Duration::from_nanos(1));
    let to_column = |time: Duration| {
        (time.saturating_sub(start).div_duration_f64(column_duration) as usize).min(COLUMN_COUNT - 1)
    };
    let mut column_totals = [0_u64; COLUMN_COUNT];
    for event in timeline.events() {
        let total = &mut column_totals[to_column(event.at)];
        *total = total.saturating_add(event.amount);
    }
    let max_total = column_totals.into_iter().max().unwrap_or(0);

    let mut chart = String::new();
    for row in (0..ROW_COUNT).rev() {
        let reaches_row =
            |total: u64| u128::from(total) * u128::from(ROW_COUNT) > u128::from(max_total) * u128::from(row);
        let line = String::from_iter(column_totals.map(|total| if reaches_row(total) { '#' } else { ' ' }));
        _ = writeln!(chart, "  |{}", line.trim_end());
    }
    let failed_columns = to_column(*failed_interval.start())..=to_column(*failed_interval.end());
    let axis = String::from_iter(
        (0..COLUMN_COUNT).map(|column| if failed_columns.contains(&column) { '^' } else { '-' }),
    );
    _ = writeln!(chart, "  +{axis}");
    _ = write!(
        chart,
        "   {start:?} to {end:?}; the highest bar is {max_total} tokens in {column_duration:.1?}"
    );
    chart
}
