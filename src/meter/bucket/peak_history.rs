//! The maximum balance that a bucket has had since any past time.
//!
//! A refund must not raise a bucket above the balance that it would have had without the debit. Without the debit,
//! the bucket might have overflowed, so the refund is bounded by the minimum free capacity since then.

use crate::time::Nanos;

/// The maximum number of peaks. Beyond it, two adjacent peaks merge, which can only overestimate a past balance.
const MAX_PEAKS: usize = 16;

/// The balances that no later balance has reached, in order of increasing time and decreasing height.
#[derive(Debug, Default)]
pub(in crate::meter) struct PeakHistory(Vec<Peak>);

#[derive(Debug, Clone, Copy)]
struct Peak {
    reached_at: Nanos,
    /// The balance minus the depth at that time, so 0 is a full bucket. It is in the bucket's units, because a
    /// refund includes fractions of a token.
    height: i128,
}

impl PeakHistory {
    pub(in crate::meter) fn clear(&mut self) {
        self.0.clear();
    }

    /// Converts the peaks to other units. `convert` receives the non-negative free capacity at each peak.
    pub(in crate::meter) fn convert_units(&mut self, convert: impl Fn(i128) -> i128) {
        for peak in &mut self.0 {
            peak.height = -convert((-peak.height).max(0));
        }
    }

    /// Records the `height` of the balance just before a debit at `now`.
    pub(in crate::meter) fn record_peak(&mut self, height: i128, now: Nanos) {
        let peaks = &mut self.0;
        let reached_at = peaks.last().map_or(now, |peak| peak.reached_at.max(now));
        while peaks.last().is_some_and(|peak| peak.height <= height) {
            peaks.pop();
        }
        if peaks.last().is_none_or(|peak| peak.reached_at < reached_at) {
            peaks.push(Peak { reached_at, height });
        }
        if peaks.len() > MAX_PEAKS {
            // Merge the pair with the closest heights into one peak with the greater height and the later time.
            let merge_index = (0..MAX_PEAKS)
                .min_by_key(|&index| peaks[index].height.saturating_sub(peaks[index + 1].height))
                .unwrap_or(0);
            let later_peak = peaks.remove(merge_index + 1);
            peaks[merge_index].reached_at = later_peak.reached_at;
        }
    }

    /// Clamps a refund of `units` to the minimum free capacity after `debited_at`, and returns the result.
    /// Raises the peaks after `debited_at` by that amount.
    pub(in crate::meter) fn clamp_refund(&mut self, units: i128, debited_at: Nanos) -> i128 {
        let Some(highest_peak) = self.0.iter().find(|peak| peak.reached_at > debited_at) else {
            return units;
        };
        let refunded_units = (-highest_peak.height).clamp(0, units);
        self.raise_peaks(refunded_units, debited_at);
        refunded_units
    }

    /// Raises the peaks after `debited_at` by `units`, and removes the earlier peaks that they then reach.
    pub(in crate::meter) fn raise_peaks(&mut self, units: i128, debited_at: Nanos) {
        let first_index = self.0.partition_point(|peak| peak.reached_at <= debited_at);
        for peak in &mut self.0[first_index..] {
            peak.height = peak.height.saturating_add(units);
        }
        if let Some(&highest_peak) = self.0.get(first_index) {
            self.0.retain(|peak| peak.reached_at > debited_at || peak.height > highest_peak.height);
        }
    }
}
