//! `DemandEstimator`, which derives an instance's demand from its recent traffic. It does no I/O and reads no clock.

use std::collections::VecDeque;
use std::time::Duration;

use super::state::{LeaseDemand, LeaseFractions};
use crate::policy::{PARTS_PER_MILLION, Policy};
use crate::stats::Stats;

/// The factors by which an unsaturated instance requests more than it uses, so that its callers seldom wait.
const RATE_HEADROOM: f64 = 1.03;
const BURST_HEADROOM: f64 = 1.5;

/// How long samples are retained, so that an instance with intermittent calls keeps a share between them.
const HISTORY_SECONDS: f64 = 6.0;

/// After this long in continuous exhaustion the history is discarded, so that the instance releases its whole share as
/// soon as its traffic stops.
const SUSTAINED_EXHAUSTION_SECONDS: f64 = 1.0;

/// An instance is saturated if its callers waited and used at least this part of its rate.
const SATURATION_THRESHOLD: f64 = 0.85;

/// The factor by which an instance raises its rate in its first saturated interval. From the second consecutive one, it
/// requests the whole limit.
const SATURATION_GROWTH: f64 = 1.1;

/// The most consecutive intervals that are discarded because the process may have been descheduled in them.
const MAX_DISCARDED_INTERVALS: u32 = 5;

/// A renewal timer that fires this late shows that the process was descheduled.
const LATE_TIMER_THRESHOLD: Duration = Duration::from_millis(20);

/// The timing of the interval between two estimates.
#[derive(Clone, Copy)]
pub(super) struct IntervalTiming {
    pub(super) elapsed: Duration,
    /// How long after its deadline the renewal timer fired.
    pub(super) timer_delay: Duration,
}

/// The traffic of one renewal interval.
#[derive(Clone, Copy, Default)]
struct DemandSample {
    seconds: f64,
    /// The tokens that were granted or denied.
    requested_tokens: f64,
}

impl DemandSample {
    fn rate(self) -> f64 {
        self.requested_tokens / self.seconds.max(1e-3)
    }
}

#[derive(Default)]
pub(super) struct DemandEstimator {
    previous_stats: Stats,
    last_sample: DemandSample,
    /// The recent samples, starting at the oldest one that has any requests.
    history: VecDeque<DemandSample>,
    /// The number of consecutive saturated intervals.
    saturated_count: u32,
    /// The total length of the consecutive intervals in which callers waited or were denied.
    exhausted_seconds: f64,
    /// The number of consecutive intervals in which the process may have been descheduled.
    suspect_interval_count: u32,
    last_demand: LeaseDemand,
}

impl DemandEstimator {
    /// Records an interval, and returns the demand for the next renewal.
    ///
    /// `stats` are the limiter's cumulative statistics, `is_exhausted` is whether its callers lack tokens now, and
    /// `fractions` is the instance's current share of `policy`.
    pub(super) fn estimate_demand(
        &mut self,
        stats: Stats,
        is_exhausted: bool,
        policy: &Policy,
        fractions: LeaseFractions,
        timing: IntervalTiming,
    ) -> LeaseDemand {
        let previous_stats = std::mem::replace(&mut self.previous_stats, stats);
        let Some(rate) = policy.rate().filter(|rate| rate.amount() > 0) else {
            return LeaseDemand::default();
        };
        let total_rate = rate.as_per_second();
        let total_burst = policy.burst() as f64;
        let seconds = timing.elapsed.as_secs_f64();
        let (granted_tokens, denied_tokens) = stats.tokens_since(&previous_stats);
        let has_waited = is_exhausted || stats.waited > previous_stats.waited;

        // The statistics do not show how many more tokens waiters would use, so detect saturation instead. Tokens that
        // are accruing for the next dispatch count as used.
        let leased_rate = total_rate * ppm_to_ratio(fractions.rate);
        let accruing_tokens =
            if is_exhausted { total_burst * ppm_to_ratio(fractions.burst) + 1.0 } else { 0.0 };
        let is_saturated = has_waited
            && granted_tokens as f64 + accruing_tokens >= SATURATION_THRESHOLD * leased_rate * seconds;

        // A process that was descheduled, for example by a CPU quota, has used few tokens although its demand is
        // unchanged. If that ended before the renewal timer, the only sign is that its callers are still waiting.
        let has_backlog = self.is_persistently_saturated() && (has_waited || stats.waiters > 0);
        let is_suspect = !is_saturated && (has_backlog || timing.timer_delay >= LATE_TIMER_THRESHOLD);
        self.suspect_interval_count =
            if is_suspect { self.suspect_interval_count.saturating_add(1) } else { 0 };
        if (1..=MAX_DISCARDED_INTERVALS).contains(&self.suspect_interval_count) {
            return self.last_demand;
        }

        self.saturated_count = if is_saturated { self.saturated_count + 1 } else { 0 };
        self.exhausted_seconds =
            if has_waited || denied_tokens > 0 { self.exhausted_seconds + seconds } else { 0.0 };

        let requested_tokens =
            (granted_tokens as f64 + denied_tokens as f64).min(total_rate * seconds + total_burst);
        let sample = DemandSample { seconds, requested_tokens };
        let steady_rate = self.last_sample.rate().min(sample.rate()) * RATE_HEADROOM;
        self.record_sample(sample);
        self.last_demand = if self.is_persistently_saturated() {
            LeaseDemand { rate: PARTS_PER_MILLION, burst: PARTS_PER_MILLION }
        } else {
            let growth_rate = if is_saturated { leased_rate * SATURATION_GROWTH } else { 0.0 };
            let required_rate = self.compute_history_rate().max(steady_rate).max(growth_rate);
            let required_burst = self.compute_required_burst(required_rate) * BURST_HEADROOM;
            LeaseDemand {
                rate: ratio_to_ppm(required_rate / total_rate),
                burst: ratio_to_ppm(required_burst / total_burst),
            }
        };
        self.last_demand
    }

    /// Whether the last two intervals were both saturated.
    fn is_persistently_saturated(&self) -> bool {
        self.saturated_count >= 2
    }

    /// Appends `sample` to the history, and removes the leading samples that are too old or have no requests.
    fn record_sample(&mut self, sample: DemandSample) {
        self.last_sample = sample;
        self.history.push_back(sample);
        let max_age_seconds =
            if self.exhausted_seconds < SUSTAINED_EXHAUSTION_SECONDS { HISTORY_SECONDS } else { 0.0 };
        let mut age_seconds = self.history.iter().map(|sample| sample.seconds).sum::<f64>();
        while let Some(&oldest) = self.history.front() {
            age_seconds -= oldest.seconds;
            if oldest.requested_tokens > 0.0 && age_seconds + 1e-6 < max_age_seconds {
                break;
            }
            self.history.pop_front();
        }
    }

    /// Returns the mean rate of the history with its largest sample counted twice. That adds little for steady traffic,
    /// and enough headroom for bursty traffic.
    fn compute_history_rate(&self) -> f64 {
        let mut total_tokens = 0.0;
        let mut peak_tokens: f64 = 0.0;
        let mut total_seconds: f64 = 0.0;
        for sample in &self.history {
            total_tokens += sample.requested_tokens;
            peak_tokens = peak_tokens.max(sample.requested_tokens);
            total_seconds += sample.seconds;
        }
        (total_tokens + peak_tokens) / total_seconds.max(1.0)
    }

    /// Returns the burst that a bucket of `rate` needs to grant the history, if each sample's requests arrive at once.
    fn compute_required_burst(&self, rate: f64) -> f64 {
        let mut deficit_tokens = 0.0;
        let mut required_burst = self.last_sample.requested_tokens;
        for sample in &self.history {
            deficit_tokens = (deficit_tokens - rate * sample.seconds).max(0.0) + sample.requested_tokens;
            required_burst = required_burst.max(deficit_tokens);
        }
        required_burst
    }
}

fn ppm_to_ratio(parts_per_million: u32) -> f64 {
    f64::from(parts_per_million) / f64::from(PARTS_PER_MILLION)
}

/// Converts to parts per million, rounding up and clamping to the whole.
fn ratio_to_ppm(ratio: f64) -> u32 {
    (ratio.min(1.0) * f64::from(PARTS_PER_MILLION)).ceil() as u32
}
